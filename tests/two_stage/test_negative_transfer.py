"""Unlabeled rows are dropped on negative transfer, and the check is skipped for ordinary data."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data

from fastadv import Direction, TwoStageRegressorCV, cv_path
from fastadv._two_stage import diagnostics


def make_two_instrument_spectra(n_labeled=60, n_unlabeled=200, n_features=80):
    """Return spectra of six compounds, y and the drift. The unlabeled rows have a different baseline."""
    rng = np.random.default_rng(0)
    wavelengths = np.linspace(0, 1, n_features)
    peaks = np.exp(-(((wavelengths - np.linspace(0.1, 0.9, 6)[:, None]) / 0.1) ** 2))
    amounts = rng.random((n_labeled + n_unlabeled, 6))
    X = amounts @ peaks + 0.01 * rng.normal(size=(len(amounts), n_features))
    drift = 0.3 * peaks[0] + 0.2 * wavelengths
    X[n_labeled:] += rng.normal(3, 1, (n_unlabeled, 1)) * drift
    y = amounts[:, 0] + 0.01 * rng.normal(size=len(amounts))
    y[n_labeled:] = np.nan
    return X, y, Direction(drift)


@pytest.mark.parametrize("case", ["plain", "standardize", "five folds", "groups", "weights"])
def test_drifted_unlabeled_rows_are_dropped(case):
    X, y, drift = make_two_instrument_spectra()
    options = {"standardize": {"standardize": True}, "five folds": {"cv": 5}}.get(case, {})
    fit_params = {
        "groups": {"groups": np.arange(len(y)) // 2},
        "weights": {"sample_weight": np.linspace(1, 3, len(y))},
    }.get(case, {})
    with pytest.warns(UserWarning, match="unlabeled rows were not used"):
        model = TwoStageRegressorCV(threat=drift, **options).fit(X, y, **fit_params)
    labeled = {name: values[:60] for name, values in fit_params.items()}
    labeled_only = TwoStageRegressorCV(threat=drift, **options).fit(X[:60], y[:60], **labeled)
    assert model.uses_pool_ is False
    assert_allclose(model.predict(X), labeled_only.predict(X), rtol=1e-6, atol=1e-8)
    assert_allclose(model.best_loss_, labeled_only.best_loss_, rtol=1e-7)
    all_rows_path = cv_path(X, y, np.logspace(-5, 3, 17), threat=drift, **options, **fit_params)
    assert all_rows_path.loss.min() > 1.5 * model.best_loss_


@pytest.mark.filterwarnings("ignore:epsilon=")
def test_unlabeled_rows_are_dropped_per_target():
    X, y, drift = make_two_instrument_spectra()
    noise = np.where(np.isnan(y), np.nan, np.random.default_rng(1).normal(size=len(y)))
    with pytest.warns(UserWarning, match="not used for target 1:"):
        model = TwoStageRegressorCV(threat=drift).fit(X, np.column_stack([noise, y]))
    assert_array_equal(model.uses_pool_, [True, False])
    assert_allclose(model.coef_[0], TwoStageRegressorCV(threat=drift).fit(X, noise).coef_, rtol=1e-6)
    assert_allclose(model.coef_[1], TwoStageRegressorCV(threat=drift).fit(X[:60], y[:60]).coef_, rtol=1e-6)


@pytest.mark.parametrize(("groups", "max_paired_rows"), [(None, 300), (None, 0), (np.arange(900) % 30, 300)])
def test_drifted_unlabeled_rows_are_dropped_with_dask(monkeypatch, groups, max_paired_rows):
    monkeypatch.setattr(diagnostics, "_MAX_PAIRED_ROWS", max_paired_rows)
    X, y, drift = make_two_instrument_spectra(300, 600, 20)
    with pytest.warns(UserWarning, match="unlabeled rows were not used"):
        model = TwoStageRegressorCV(threat=drift).fit(da.from_array(X, (250, -1)), y, groups=groups)
    labeled_only = TwoStageRegressorCV(threat=drift).fit(
        X[:300], y[:300], groups=None if groups is None else groups[:300]
    )
    assert_allclose(model.coef_, labeled_only.coef_, rtol=1e-6)


@pytest.mark.parametrize("epsilon", [0.05, 0.5, "auto"])
def test_ordinary_unlabeled_rows_are_kept_without_a_check(monkeypatch, epsilon):
    X, y = make_data(300, 6, noise=0.1, unlabeled=600)
    monkeypatch.setattr(diagnostics, "_compute_row_losses", lambda *_: pytest.fail("the transfer check ran"))
    assert TwoStageRegressorCV(epsilon).fit(X, y).uses_pool_ is True


def make_correlated_data(n_labeled, n_features, correlation, seed):
    """Return X and y with 1,000 unlabeled rows. y depends on the first two columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_labeled + 1000, 1)) * np.sqrt(correlation)
    X = X + np.sqrt(1 - correlation) * rng.normal(size=(len(X), n_features))
    y = X[:, 0] + 0.3 * X[:, 1] + 0.3 * rng.normal(size=len(X))
    y[n_labeled:] = np.nan
    return X, y


@pytest.mark.filterwarnings("ignore:epsilon=")
@pytest.mark.parametrize(
    ("shape", "correlation", "options"),
    [
        ((200, 5), 0.9, {"threat": [0.5, 0, 0, 0, 0]}),
        ((200, 5), 0.99, {"threat": [0.5, 0, 0, 0, 0], "epsilon": "auto"}),
        ((30, 80), 0, {"threat": 0.1 * np.eye(80)[0], "standardize": True}),
        ((30, 80), 0, {"threat": 0.5 * np.eye(80)[0], "standardize": True, "epsilon": "auto"}),
        ((30, 80), 0, {"epsilon": 0.2, "norm": np.inf}),
    ],
)
def test_unlabeled_rows_with_an_outlier_are_dropped(shape, correlation, options):
    X, y = make_correlated_data(*shape, correlation, seed=1)
    X[-1, 0] = -999
    with pytest.warns(UserWarning, match="unlabeled rows were not used"):
        model = TwoStageRegressorCV(**options).fit(X, y)
    expected = TwoStageRegressorCV(**options).fit(X[: shape[0]], y[: shape[0]])
    assert model.uses_pool_ is False
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_allclose(model.best_loss_, expected.best_loss_, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:epsilon=")
def test_auto_epsilon_drops_drifted_unlabeled_rows():
    X, y, drift = make_two_instrument_spectra()
    with pytest.warns(UserWarning, match="unlabeled rows were not used"):
        model = TwoStageRegressorCV("auto", threat=drift).fit(X, y)
    expected = TwoStageRegressorCV("auto", threat=drift).fit(X[:60], y[:60])
    assert_allclose(model.epsilon_, expected.epsilon_, rtol=1e-6)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-6)
