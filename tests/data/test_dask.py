"""Dask inputs on a real cluster of two worker processes."""

import os
import signal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from reference import make_data, make_random_covariance

from fastadv import TwoStageRegressor, TwoStageRegressorCV, cv_path, metrics, prediction_intervals

X, y = make_data(2500, 6, unlabeled=500)
WEIGHT = np.random.default_rng(0).uniform(0, 2, 3000)
# Uneven, with an empty chunk, a single row, a wholly unlabeled chunk, and split columns.
CHUNKS = ((700, 0, 1, 1799, 500), (4, 2))
PENALTIES = np.logspace(-4, 4, 5)


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


def assert_same_fit(model, expected):
    for name in vars(expected):
        if name.endswith("_") and name != "feature_names_in_":
            assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-9, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"epsilon": 0.2, "covariance": "identity", "method": "shortcut"},
        {"epsilon": 0.2, "covariance": make_random_covariance(6), "fit_intercept": False},
        {"threat": [0.2, 0, 0.1, 0, 0.3, 0.1], "standardize": True},
        {"threat": [0.2, 0, 0.1, 0, 0.3, 0.1], "norm": np.inf},
        {"threat": np.tri(2, 6) / 10},
    ],
)
def test_dask_arrays_match_numpy(client, options):
    dask_data = da.from_array(X, CHUNKS), da.from_array(y, 1100), da.from_array(WEIGHT, 3000)
    model, expected = (
        TwoStageRegressorCV(**options).fit(*dask_data),
        TwoStageRegressorCV(**options).fit(X, y, WEIGHT),
    )
    assert_same_fit(model, expected)
    predictions = model.predict(dask_data[0])
    assert isinstance(predictions, da.Array)
    assert_allclose(predictions.compute(), expected.predict(X), rtol=1e-9)
    assert_allclose(model.score(*dask_data), expected.score(X, y, WEIGHT), rtol=1e-9)
    assert_allclose(
        metrics.adversarial_mse(model, *dask_data[:2], 0.2), metrics.adversarial_mse(expected, X, y, 0.2)
    )


def test_frames_with_unknown_chunk_sizes(client):
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(y=pd.array(y, dtype="Float64"))
    dask_data = dd.from_pandas(frame, npartitions=4)
    frame, dask_data = frame[frame.a > frame.a.median()], dask_data[dask_data.a > frame.a.median()]
    model = TwoStageRegressor(0.2).fit(dask_data.drop(columns="y"), dask_data.y.repartition(npartitions=3))
    assert list(model.feature_names_in_) == list("abcdef")
    assert_same_fit(model, TwoStageRegressor(0.2).fit(X[frame.index], y[frame.index]))
    assert_allclose(
        model.predict(dask_data.drop(columns="y")).compute(), model.predict(frame.drop(columns="y"))
    )


def test_merged_frame_matches_numpy(client):
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(y=y).reset_index()
    left, right = dd.from_pandas(frame.iloc[:, :4], 3), dd.from_pandas(frame.drop(columns=list("abc")), 4)
    merged = left.merge(right, on="index")
    model = TwoStageRegressor(0.2).fit(merged[list("abcdef")], merged.y)
    assert_same_fit(model, TwoStageRegressor(0.2).fit(X, y))


@pytest.mark.parametrize("kind", ["dominant rows", "duplicate columns", "few labels", "several targets"])
def test_ill_conditioned_inputs_match_numpy(client, kind):
    table, labels = X.copy(), y.copy()
    if kind == "dominant rows":
        table[[5, 2000]] *= 1e5
    elif kind == "duplicate columns":
        table[:, 1] = table[:, 0]
    elif kind == "few labels":
        labels[np.arange(3000) % 500 > 0] = np.nan
    else:
        labels = np.column_stack([y, y**2, np.where(np.arange(3000) == 900, np.nan, y)])
    path, expected = (cv_path(T, labels, [0, 1], [0, 0.1]) for T in (da.from_array(table, (250, 6)), table))
    assert_allclose([path.loss, path.std_error], [expected.loss, expected.std_error], rtol=1e-9)


@pytest.fixture(scope="module")
def parquet_frames(tmp_path_factory):
    """Return a frame with collinear dummies and shuffled groups, in memory and read from Parquet files."""
    sites = np.random.default_rng(0).integers(0, 50, 3000)
    frame = pd.DataFrame(np.hstack([X, np.eye(3)[sites % 3]])).add_prefix("x")
    frame = frame.assign(y=y + np.sin(sites), weight=WEIGHT, site=[f"site {site}" for site in sites])
    directory = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(frame, 4).to_parquet(directory)
    return frame, dd.read_parquet(directory)


def get_fit_arguments(frame):
    features = [name for name in frame.columns if name.startswith("x")]
    return {"X": frame[features], "y": frame.y, "sample_weight": frame.weight, "groups": frame.site}


@pytest.mark.parametrize("cv", [None, 5])
@pytest.mark.slow
def test_groups_from_parquet(client, parquet_frames, cv):
    frame, dask_data = map(get_fit_arguments, parquet_frames)
    model, expected = (TwoStageRegressorCV(0.1, PENALTIES, cv=cv).fit(**each) for each in (dask_data, frame))
    assert_same_fit(model, expected)
    if cv is not None:
        intervals = [prediction_intervals(model, X_new=frame["X"][:3], **each) for each in (dask_data, frame)]
        assert_allclose(*intervals, rtol=1e-9)


@pytest.mark.parametrize("cv", [None, 5])
@pytest.mark.slow
def test_fit_recovers_from_killed_worker(client, parquet_frames, tmp_path, cv):
    def read(partition, partition_info=None):
        # The worker dies in the pass for the first held-out errors, or for the moments of the folds.
        if partition_info["number"] == 2:
            count = len(list(tmp_path.iterdir()))
            (tmp_path / str(count)).touch()
            if count == 3 + (cv is not None):
                os.kill(os.getpid(), signal.SIGKILL)
        return partition

    frame, dask_data = parquet_frames
    tables = [
        get_fit_arguments(dask_data.map_partitions(read, meta=dask_data._meta)),
        get_fit_arguments(frame),
    ]
    if cv is None:
        tables = [each | {"groups": None} for each in tables]
    before = set(client.run(os.getpid).values())
    model, expected = (TwoStageRegressorCV(0.1, PENALTIES, cv=cv).fit(**each) for each in tables)
    client.wait_for_workers(2, timeout=120)
    assert set(client.run(os.getpid).values()) != before
    assert_same_fit(model, expected)


@pytest.mark.parametrize(
    ("model", "max_passes"),
    [
        (TwoStageRegressor(0.1, noise_var=1.0), 1),
        (TwoStageRegressor(0.1), 2),
        (TwoStageRegressorCV(0.1, [1.0]), 3),
        (TwoStageRegressorCV(0.1, [1.0], cv=5), 5),
        (TwoStageRegressorCV(0.1), 7),
        (TwoStageRegressorCV(), 12),
    ],
)
def test_pass_count_is_within_documented_limit(model, max_passes):
    reads = []
    dask_data = da.from_array(X, (1000, 6)).map_blocks(
        lambda block: (reads.append(None), block)[1], meta=X[:0]
    )
    with dask.config.set(scheduler="synchronous"):
        model.fit(dask_data, y)
    assert 0 < len(reads) <= 3 * max_passes


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_verbose_shows_progress_bar(client, capsys, scheduler):
    with dask.config.set(scheduler=client if scheduler == "cluster" else scheduler):
        TwoStageRegressor(0.1, verbose=True).fit(da.from_array(X, CHUNKS), y)
    assert "moments: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": "refit"}, "refit' cannot run on a Dask input"),
        ({"per_sample": True}, "per_sample cannot run on a Dask input"),
        ({"X": da.ones((3000, 3001))}, "more columns than rows"),
        ({"X": X, "y": da.from_array(y)}, "y is a Dask collection but X is not"),
        ({"X": da.from_array(X) * np.nan}, "X contains NaN"),
        ({"y": y[1:]}, "y has 2999 rows"),
        ({"y": y * np.inf}, "y contains infinity"),
    ],
)
def test_unsupported_dask_options_raise_value_error(overrides, message):
    with dask.config.set(scheduler="synchronous"), pytest.raises(ValueError, match=message):
        cv_path(**{"X": da.from_array(X), "y": y, "ridge_alphas": [1], "epsilons": [0.1]} | overrides)
