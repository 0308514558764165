"""Predictions, metrics, peak memory, batches and Dask on tables with a million rows or more."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from measurement import Comparison, choose_size, measure_peak_megabytes, measure_time, register_case
from numpy.testing import assert_allclose
from references import check_ridge, time_two_stage
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler
from workloads import EPSILON, make_correlated_table

from fastadv import TwoStageRegressor, TwoStageRegressorCV
from fastadv.metrics import adversarial_mse


@register_case("metrics/affine")
def compare_metrics_with_predict():
    X, y = make_correlated_table(choose_size(1_000_000, 20_000), 50)
    model = TwoStageRegressor(EPSILON).fit(X, y)
    ridge = Ridge().fit(X[:10_000], y[:10_000])
    pipeline = make_pipeline(StandardScaler(), Ridge()).fit(X[:10_000], y[:10_000])

    seconds, predictions = measure_time(model.predict, X)
    assert_allclose(predictions, X @ model.coef_ + model.intercept_, atol=1e-10)
    yield Comparison(
        "synthetic", X.shape, "predict", seconds, "Ridge.predict", measure_time(ridge.predict, X).seconds
    )

    for task, audited, slopes in (
        ("adversarial_mse of Ridge", ridge, ridge.coef_),
        ("adversarial_mse of a pipeline with a scaler", pipeline, pipeline[-1].coef_ / pipeline[0].scale_),
    ):
        seconds, error = measure_time(adversarial_mse, audited, X, y, EPSILON)
        assert_allclose(
            error, np.mean((np.abs(y - audited.predict(X)) + EPSILON * np.linalg.norm(slopes)) ** 2)
        )
        yield Comparison(
            "synthetic", X.shape, task, seconds, "its score method", measure_time(audited.score, X, y).seconds
        )


@register_case("metrics/additive")
def compare_additive_audit_with_predict():
    X, y = make_correlated_table(choose_size(100_000, 1000), 6)
    pipeline = make_pipeline(KBinsDiscretizer(10), Ridge()).fit(X, y)
    radii = np.array([EPSILON, 0, 0, 0, 0, 0])
    seconds, error = measure_time(adversarial_mse, pipeline, X, y, threat=radii, norm=np.inf)
    # Every bin is wider than the interval, so the ends of a row's interval reach all of its bins.
    end_errors = [(y - pipeline.predict(X + sign * radii)) ** 2 for sign in (-1, 1)]
    assert_allclose(error, np.max(end_errors, axis=0).mean())
    task = "adversarial_mse of a pipeline with bins, one movable column"
    yield Comparison(
        "synthetic", X.shape, task, seconds, "its score method", measure_time(pipeline.score, X, y).seconds
    )


@register_case("memory")
def compare_peak_memory_with_input_size():
    X, y = make_correlated_table(choose_size(2_000_000, 50_000), 50, dtype=np.float32)
    models = {
        "Leave-one-out": TwoStageRegressorCV(EPSILON),
        "No arguments": TwoStageRegressorCV(),
        "Ten folds": TwoStageRegressorCV(EPSILON, cv=10),
    }
    for task, model in models.items():
        megabytes = measure_peak_megabytes(model.fit, X, y)[0]
        assert_allclose(np.std(y - X @ model.clean_coef_.astype(np.float32)), 1, rtol=0.05)  # the noise level
        yield Comparison(
            "synthetic float32", X.shape, task, megabytes, "the size of X", X.nbytes / 1e6, 4, "MB"
        )


@register_case("memory_map")
def compare_memory_map_with_array():
    rows, _ = make_correlated_table(choose_size(500_000, 10_000), 100, dtype=np.float32)
    n_copies = choose_size(44, 3)  # over 2³¹ entries, in a file of 9 GB
    signal = rows.mean(axis=1, dtype=float)
    y = np.tile(signal, n_copies) + np.random.default_rng(0).standard_normal(n_copies * len(rows))
    with tempfile.TemporaryDirectory() as directory:
        X = np.memmap(Path(directory, "X"), np.float32, "w+", shape=(len(y), rows.shape[1]))
        X.reshape(n_copies, *rows.shape)[:] = rows
        X.flush()
        seconds, model = measure_time(TwoStageRegressorCV(EPSILON).fit, X, y)
    # Ridge on repeated rows equals ridge on one copy, with the mean labels and a proportional penalty.
    check_ridge(
        rows.astype(float),
        y.reshape(n_copies, -1).mean(axis=0),
        model.clean_coef_,
        model.ridge_alpha_ / n_copies,
    )
    copy_seconds = measure_time(TwoStageRegressorCV(EPSILON).fit, rows, y[: len(rows)]).seconds
    reference = f"{n_copies} fits of {len(rows):,} rows in memory"
    yield Comparison(
        "synthetic float32", X.shape, "A memory map", seconds, reference, n_copies * copy_seconds
    )


@register_case("batches")
def compare_partial_fit_with_fit():
    X, y = make_correlated_table(choose_size(1_000_000, 30_000), 100)
    batch_size = 10_000

    def fit_in_batches():
        model = TwoStageRegressor(EPSILON, noise_var=1.0)
        for start in range(0, len(y), batch_size):
            model.partial_fit(X[start : start + batch_size], y[start : start + batch_size])
        return model.coef_  # the first access solves both stages

    seconds, coef = measure_time(fit_in_batches)
    fit_seconds, expected = measure_time(TwoStageRegressor(EPSILON, noise_var=1.0).fit, X, y)
    assert_allclose(coef, expected.coef_, atol=1e-8)
    yield Comparison(
        "synthetic", X.shape, f"partial_fit, {batch_size:,} rows at a time", seconds, "fit", fit_seconds
    )


@register_case("dask")
def compare_dask_workers_with_threads():
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    X, y = make_correlated_table(choose_size(1_000_000, 10_000), 100)
    tasks = {"Leave-one-out": None, "Five folds": 5}
    in_memory = {
        task: time_two_stage(X, y, epsilon=EPSILON, cv=cv, n_threads=2) for task, cv in tasks.items()
    }
    with (
        mock.patch.dict(os.environ),  # a cluster sets OMP_NUM_THREADS=1, which would slow the later cases
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        Client(cluster) as client,
    ):

        def scatter_rows(array):
            chunks = np.split(array, 10)
            futures = client.scatter(chunks)  # round robin over the workers
            return da.concatenate([da.from_delayed(future, chunks[0].shape, float) for future in futures])

        X_lazy, y_lazy = client.persist([scatter_rows(X), scatter_rows(y)])
        wait([X_lazy, y_lazy])
        TwoStageRegressor(EPSILON).fit(X_lazy, y_lazy)  # the workers import their libraries
        for task, cv in tasks.items():
            seconds, model = measure_time(TwoStageRegressorCV(EPSILON, cv=cv).fit, X_lazy, y_lazy)
            thread_seconds, expected = in_memory[task]
            assert_allclose(model.best_loss_, expected.best_loss_, rtol=1e-4)  # the searches may end apart
            yield Comparison(
                "synthetic", X.shape, f"{task}, two Dask workers", seconds, "two threads", thread_seconds
            )
