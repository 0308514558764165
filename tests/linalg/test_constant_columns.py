"""A column that is constant up to rounding error gives the same fit as an exactly constant one."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from fastadv import (
    AdversarialClassifier,
    AdversarialRegressor,
    AdversarialRegressorCV,
    PseudoLabelRegressor,
    TwoStageRegressor,
    TwoStageRegressorCV,
    cv_path,
)


def make_tables(n_rows=90, n_features=4, dtype=np.float64):
    """Return X whose last column is a sum of fractions, X with exactly 1 there, y, and radii."""
    rng = np.random.default_rng(0)
    fractions = rng.random((n_rows, 40)).astype(dtype)
    fractions /= fractions.sum(axis=1, keepdims=True)
    exact = rng.normal(size=(n_rows, n_features)).astype(dtype)
    exact[:, -1] = 1
    rounded = exact.copy()
    rounded[:, -1] = sum(fractions.T)
    assert np.ptp(rounded[:, -1]) > 0
    y = exact[:, :3].sum(axis=1) + rng.normal(size=n_rows)
    return rounded, exact, y, np.append(np.full(n_features - 1, 0.1), 0)


def assert_same_model(model, expected):
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-6)


@pytest.mark.parametrize(
    ("container", "dtype"),
    [(np.asarray, np.float64), (np.asarray, np.float32), (sparse.csr_array, np.float32)],
)
@pytest.mark.parametrize("shape", [(90, 4), (20, 50)])
@pytest.mark.parametrize(
    "model",
    [
        AdversarialRegressor(),
        AdversarialRegressor(norm=np.inf, standardize=True),
        AdversarialRegressorCV(ridge_alphas=[0], train_epsilons=[1], cv=3),
        AdversarialClassifier(standardize=True),
        PseudoLabelRegressor(random_state=0),
        TwoStageRegressor(ridge_alpha=1, standardize=True),
        TwoStageRegressorCV(standardize=True),
    ],
    ids=repr,
)
def test_estimators_ignore_rounding_error(model, shape, container, dtype):
    rounded, exact, y, radii = make_tables(*shape, dtype)
    if isinstance(model, AdversarialClassifier):
        y = y > 0
    model.set_params(threat=radii)
    expected = clone(model).fit(container(exact), y)
    assert_same_model(model.fit(container(rounded), y), expected)


@pytest.mark.parametrize("container", [np.asarray, lambda X: da.from_array(X, (31, -1))])
@pytest.mark.parametrize("options", [{}, {"cv": 3}, {"groups": np.arange(90) // 30}])
@pytest.mark.parametrize("varying_row", [None, 0, 89])
def test_folds_ignore_rounding_error(container, options, varying_row):
    """With ``varying_row``, the column is constant only in one fold, or only in the labeled rows."""
    rounded, exact, y, _ = make_tables()
    y[80:] = np.nan
    if varying_row is not None:
        rounded[varying_row, -1] = exact[varying_row, -1] = 0.5
    path, expected = (cv_path(container(X), y, [0, 1], epsilons=0.1, **options) for X in (rounded, exact))
    assert_allclose(path.loss, expected.loss, rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("first_method", ["fit", "partial_fit"])
def test_partial_fit_ignores_rounding_error(dtype, standardize, first_method):
    rounded, exact, y, _ = make_tables(dtype=dtype)
    options = {"epsilon": 0.1, "ridge_alpha": float(standardize), "noise_var": 1, "standardize": standardize}
    model = getattr(TwoStageRegressor(**options), first_method)(rounded[:70], y[:70])
    for row in range(70, 90):
        model = pickle.loads(pickle.dumps(model)).partial_fit(rounded[[row]], y[[row]])
    assert_same_model(model, TwoStageRegressor(**options).fit(exact, y))


@pytest.mark.parametrize(("offset", "step"), [(1e6, 1), (1, 1e-11), (0, 1e-20)])
def test_columns_with_a_small_true_range_are_kept(offset, step):
    indicator = np.arange(40) % 2
    X = np.column_stack([offset + step * indicator, np.random.default_rng(0).normal(size=40)])
    for model in (TwoStageRegressor(0, ridge_alpha=0), AdversarialRegressor(threat=[0, 0.1])):
        assert_allclose(model.fit(X, indicator + 5 * X[:, 1]).coef_[0] * step, 1, rtol=1e-3)
