"""Performance cliffs: inputs that differ little from an ordinary one, and must not take much longer."""

import numpy as np
from measurement import Comparison, choose_size, measure_time, register_case
from numpy.testing import assert_allclose
from references import time_two_stage
from sklearn.preprocessing import StandardScaler
from workloads import load_r_frame, load_tablet_spectra

from fastadv import (
    AdversarialClassifierCV,
    RobustPipeline,
    TwoStageRegressorCV,
    drift_threat,
    prediction_intervals,
)

# Each case may take five times as long as its ordinary counterpart.
TARGET = 1 / 5


def make_gaussian_table(seed, n_rows, n_features):
    """Return independent Gaussian columns, and y from the first five plus noise."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    return X, X[:, :5].sum(axis=1) + rng.normal(size=n_rows)


@register_case("cliffs/three_classes")
def compare_three_classes_with_two():
    table = load_r_frame("wooldridge", "earns").dropna().to_numpy(dtype=float)[:30]
    X, values = table[:, : choose_size(-1, 2)], table[:, -1]
    for standardize in False, True:
        model = AdversarialClassifierCV(threat=0.2 * X.std(axis=0), standardize=standardize)
        seconds = {}
        for n_classes, max_dual_gap in (2, 1e-8), (3, 1e-5):
            y = np.searchsorted(np.quantile(values, np.arange(1, n_classes) / n_classes), values)
            seconds[n_classes] = measure_time(model.fit, X, y).seconds
            assert model.dual_gap_ <= max_dual_gap
        task = f"AdversarialClassifierCV, three classes, {standardize=}"
        yield Comparison("earns", X.shape, task, seconds[3], "two classes", seconds[2], TARGET)


@register_case("cliffs/wide_pipeline")
def compare_scaler_with_standardize():
    X, y = make_gaussian_table(0, 60, choose_size(5000, 300))
    seconds, pipeline = measure_time(RobustPipeline(StandardScaler(), TwoStageRegressorCV(0.1)).fit, X, y)
    model_seconds, model = measure_time(TwoStageRegressorCV(0.1, standardize=True).fit, X, y)
    assert_allclose(pipeline.predict(X), model.predict(X), atol=1e-6 * y.std())
    task = "RobustPipeline with StandardScaler"
    yield Comparison("Gaussian", X.shape, task, seconds, "standardize=True", model_seconds, TARGET)


@register_case("cliffs/linf_seeds")
def compare_slowest_seed_with_fastest():
    shape = choose_size((100, 5000), (30, 300))
    tables = [make_gaussian_table(seed, *shape) for seed in range(6)]
    seconds = [time_two_stage(X, y, epsilon=0.01, norm=np.inf).seconds for X, y in tables]
    task = "ℓ∞ at ε = 0.01, the slowest of six seeds"
    yield Comparison("Gaussian", shape, task, max(seconds), "the fastest seed", min(seconds), TARGET)


@register_case("cliffs/drift_intervals")
def compare_intervals_with_fit():
    first, second, assays = load_tablet_spectra()
    first, second = first[:, :: choose_size(1, 6)], second[:, :: choose_size(1, 6)]
    X, y = first[:35], assays[:35]
    model = TwoStageRegressorCV(threat=drift_threat(first[35:43], second[35:43]))
    fit_seconds = measure_time(model.fit, X, y).seconds
    seconds, (low, high) = measure_time(prediction_intervals, model, X, y, first[43:])
    assert_allclose((low + high) / 2, model.predict(first[43:]))
    assert np.all(low < high)
    task = "prediction_intervals with drift_threat"
    yield Comparison("tablets", X.shape, task, seconds, "the fit", fit_seconds, TARGET)
