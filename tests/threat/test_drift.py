import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.preprocessing import FunctionTransformer

from fastadv import RobustPipeline, TwoStageRegressor, TwoStageRegressorCV, drift_threat, prediction_intervals
from fastadv.metrics import vulnerability

rng = np.random.default_rng(0)
FIRST = rng.normal(size=(12, 9))
SECOND = FIRST + 0.1 * rng.normal(size=(12, 9)).cumsum(axis=1)


def compute_reference_threat(drifts):
    n_pairs, n_features = drifts.shape
    cosines = np.cos(np.pi * np.outer(np.arange(n_features), np.arange(n_features) + 0.5) / n_features)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    residuals = 0.1 * drifts
    for index in range(n_pairs if n_pairs > 1 else 0):
        others = np.delete(drifts, index, axis=0).T
        residuals[index] = drifts[index] - others @ np.linalg.lstsq(others, drifts[index])[0]
    power = np.pad(np.mean((residuals @ cosines.T) ** 2, axis=0), 1, mode="edge")
    smooth = (power[:-2] + power[1:-1] + power[2:]) / 3
    return np.vstack([drifts / np.sqrt(n_pairs), np.sqrt(smooth)[:, None] * cosines])


@pytest.mark.parametrize("n_pairs", [1, 2, 5, 9, 12])
def test_threat_matches_holding_out_each_pair(n_pairs):
    first, second = FIRST[:n_pairs], SECOND[:n_pairs]
    assert_allclose(drift_threat(first, second), compute_reference_threat(second - first), atol=1e-12)


def test_linearly_dependent_drifts_match_reference():
    drifts = (SECOND - FIRST)[:4]
    drifts[3] = drifts[0] - 2 * drifts[1]
    assert_allclose(drift_threat(0 * drifts, drifts), compute_reference_threat(drifts), atol=1e-12)


@pytest.mark.parametrize("rows", [[0, 0], [0, 1, 2, 1, 0, 2]])
def test_repeated_pair_counts_once(rows):
    distinct = slice(max(rows) + 1)
    assert_array_equal(
        drift_threat(FIRST[rows], SECOND[rows]), drift_threat(FIRST[distinct], SECOND[distinct])
    )


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
def test_frame_keeps_type_and_column_names(convert):
    first, second = (
        convert(pd.DataFrame(samples[:3], columns=list("abcdefghi"))) for samples in (FIRST, SECOND)
    )
    threat = drift_threat(first, second)
    assert type(threat) is type(first) and list(threat.columns) == list("abcdefghi")
    assert_allclose(threat.to_numpy(), drift_threat(FIRST[:3], SECOND[:3]))


def test_fit_is_orthogonal_to_differences_but_not_to_drift_threat():
    X = rng.normal(size=(60, 9))
    y = 3 * X @ rng.normal(size=9) + rng.normal(size=60)
    first, second = 10 * FIRST[:2], 10 * SECOND[:2]
    for threat, is_orthogonal in [(second - first, True), (drift_threat(first, second) / 3, False)]:
        model = TwoStageRegressorCV(threat=threat).fit(X, y)
        assert model.coef_.any() and (vulnerability(model, X).sum() < 1e-9) == is_orthogonal


def test_invalid_pairs_raise_value_error():
    frame = pd.DataFrame(FIRST)
    for first, second, cause in [
        (FIRST, SECOND[1:], "paired"),
        (FIRST, FIRST, "no drift"),
        (FIRST, SECOND * np.nan, "second contains NaN"),
        (FIRST[:0], SECOND[:0], "at least one row"),
        (frame, frame.iloc[:, ::-1], "same columns"),
        (frame, frame[::-1] + 1, "index of second"),
    ]:
        with pytest.raises(ValueError, match=cause):
            drift_threat(first, second)


def test_peak_memory_is_that_of_the_result():
    first, second = rng.normal(size=(2, 3, 2500))
    tracemalloc.start()
    threat = drift_threat(first, second)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.25 * threat.nbytes


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports no memory limit")
def test_threat_beyond_memory_raises_value_error():
    with pytest.raises(ValueError, match="drift_threat of 1,000,000 columns"):
        drift_threat(np.zeros(10**6), np.ones(10**6))


def simulate_instruments(seed, n_pairs, n_features=20):
    """Return training data, pairs, and test data from a second instrument with Gaussian drift."""
    random = np.random.default_rng(seed)
    wavelengths = np.linspace(0, 1, n_features)
    peaks = np.exp(-(((wavelengths - random.random((4, 1))) / 0.1) ** 2))
    modes = 0.1 * np.exp(-(((wavelengths - random.random((12, 1))) / 0.15) ** 2))
    amounts = random.random((600, 4))
    first = amounts @ peaks + 0.003 * random.normal(size=(600, n_features))
    second = first + random.normal(size=(600, 12)) @ modes + 0.003 * random.normal(size=first.shape)
    y = amounts[:, 0] + 0.003 * random.normal(size=600)
    pairs = slice(70, 70 + n_pairs)
    return (first[:70], y[:70]), (first[pairs], second[pairs]), (second[100:], y[100:])


def compute_half_width(model, X, y, **options):
    low, high = prediction_intervals(model, X, y, X[:1], **options)
    return (high - low).item() / 2


@pytest.mark.parametrize("n_pairs", [1, 3, 6])
def test_intervals_cover_a_second_instrument(n_pairs):
    coverages = []
    for seed in range(12):
        training, pairs, (X_test, y_test) = simulate_instruments(seed, n_pairs)
        model = TwoStageRegressorCV(threat=drift_threat(*pairs)).fit(*training)
        low, high = prediction_intervals(model, *training, X_test)
        coverages.append(np.mean((low <= y_test) & (y_test <= high)))
    assert np.mean(coverages) >= 0.85


@pytest.mark.parametrize("variant", ["array", "scaled threat", "reordered frame", "pipeline"])
def test_half_width_matches_refits_without_each_pair(variant):
    (X, y), (first, second), _ = simulate_instruments(0, 3)
    threat = drift_threat(first, second)
    model = TwoStageRegressorCV(threat=threat, ridge_alphas=[0.01]).fit(X, y)
    shifts = []
    for index in range(3):
        training_threat = drift_threat(np.delete(first, index, axis=0), np.delete(second, index, axis=0))
        refit = TwoStageRegressor(threat=training_threat, ridge_alpha=0.01, noise_var=model.noise_var_)
        shifts.append((second - first)[index] @ refit.fit(X, y).coef_)
    drift_half_width = stats.t.ppf(0.95, 3) * np.sqrt(np.mean(np.square(shifts)))
    expected = np.hypot(compute_half_width(model, X, y, attacked=False), drift_half_width)

    if variant == "scaled threat":
        model.set_params(threat=threat / 4, epsilon=4)
    elif variant == "reordered frame":
        model.set_params(threat=pd.DataFrame(threat).add_prefix("nm"))
        X = pd.DataFrame(X).add_prefix("nm").iloc[:, ::-1]
    elif variant == "pipeline":
        model = RobustPipeline(FunctionTransformer(np.fliplr), model)
    assert compute_half_width(model.fit(X, y), X, y) == pytest.approx(expected, rel=1e-5)
