"""Per-column radii, fixed features, directions and ``standardize``, compared with CVXPY and ``Ridge``."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from adversarial_reference import (
    compute_objective,
    get_threat_matrix,
    make_regression_data,
    solve_with_clarabel,
)
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, Ridge

from fastadv import AdversarialRegressor, adversarial_path

RADII_KINDS = ["radii", "span 1e8", "few fixed", "few movable"]
each_threat = pytest.mark.parametrize(
    ("kind", "norm"), [*((kind, norm) for kind in RADII_KINDS for norm in (2, np.inf)), ("directions", 2)]
)


def make_threat(kind, n_features):
    rng = np.random.default_rng(1)
    if kind == "directions":  # five directions of rank three, which are zero in the last column
        return (
            rng.normal(size=(5, 3))
            @ rng.normal(size=(3, n_features))
            * (np.arange(n_features) < n_features - 1)
        )
    radii = (
        rng.permutation(np.geomspace(1e-8, 1, n_features))
        if kind == "span 1e8"
        else rng.uniform(0.2, 2, n_features)
    )
    return radii * (np.arange(n_features) >= {"few fixed": 5, "few movable": n_features - 3}.get(kind, 0))


def make_model_at_fraction(fraction, X, y, weight=None, **options):
    """Return a model whose epsilon is ``fraction`` of epsilon_max, or 1 if epsilon_max is zero."""
    epsilon_max = AdversarialRegressor(0, **options).fit(X, y, weight).epsilon_max_
    return AdversarialRegressor(fraction * epsilon_max or 1, **options)


def assert_optimal(model, X, y, weight):
    actual_objective = compute_objective(model, X, y, weight, model.coef_, model.intercept_)
    assert model.dual_gap_ <= 1e-8
    assert (
        actual_objective
        <= compute_objective(model, X, y, weight, *solve_with_clarabel(model, X, y, weight)) * (1 + 1e-8)
        + 1e-20
    )


@each_threat
@pytest.mark.parametrize("shape", [(80, 10), (20, 50), (25, 210), (1600, 8)])
@pytest.mark.parametrize(("ridge_alpha", "fit_intercept", "fraction"), [(0, True, 0.2), (2.0, False, 0.01)])
def test_matches_clarabel(kind, norm, shape, ridge_alpha, fit_intercept, fraction):
    (X, y), weight = make_regression_data(*shape), np.linspace(0.5, 2, shape[0])
    options = {
        "threat": make_threat(kind, shape[1]),
        "ridge_alpha": ridge_alpha,
        "fit_intercept": fit_intercept,
    }
    assert_optimal(
        make_model_at_fraction(fraction, X, y, weight, norm=norm, **options).fit(X, y, weight), X, y, weight
    )


@pytest.mark.parametrize("norm", [2, np.inf])
@pytest.mark.parametrize("ridge_alpha", [0, 1e-12])
@pytest.mark.parametrize("n_rows", [60, 1600])
def test_dependent_fixed_columns_get_minimum_norm_coefficients(n_rows, ridge_alpha, norm):
    X, y = make_regression_data(n_rows, 9)
    X[:, :4], X[:, 4] = np.eye(4)[np.arange(n_rows) % 4], 7.0
    model = make_model_at_fraction(
        0.2, X, y, threat=make_threat("few fixed", 9), norm=norm, ridge_alpha=ridge_alpha
    ).fit(X, y)
    assert_optimal(model, X, y, np.ones(n_rows))
    assert_allclose([model.coef_[:4].sum(), model.coef_[4]], 0, atol=1e-10)


@pytest.mark.parametrize("ridge_alpha", [0, 5.0])
def test_fixed_column_that_is_a_scaled_sum_of_others_is_solved(ridge_alpha):
    X, y = make_regression_data(60, 9)
    X[:, 0] = 2.0**20 * X[:, 1:5].sum(1)
    model = make_model_at_fraction(
        0.2, X, y, threat=make_threat("few fixed", 9), ridge_alpha=ridge_alpha
    ).fit(X, y)
    assert_optimal(model, X, y, np.ones(60))


@each_threat
@pytest.mark.parametrize("shape", [(80, 10), (20, 50)])
def test_fit_above_epsilon_max_is_ridge_on_the_threat_null_space(kind, norm, shape):
    X, y = make_regression_data(*shape)
    options = {"threat": make_threat(kind, shape[1]), "norm": norm, "ridge_alpha": 3.0}
    below = make_model_at_fraction(0.99, X, y, **options).fit(X, y)
    D = get_threat_matrix(below, X)
    assert np.abs(D @ below.coef_).max() > 1e-12
    if kind not in ("radii", "span 1e8"):
        model = make_model_at_fraction(1.001, X, y, **options).fit(X, y)  # any warning is an error
        null_projection = np.eye(shape[1]) - np.linalg.pinv(D, 1e-10) @ D
        assert_allclose(model.coef_, Ridge(3.0).fit(X @ null_projection, y).coef_, atol=1e-10)
        assert_optimal(model, X, y, np.ones(len(y)))


def test_interpolating_fixed_columns_give_zero_epsilon_max():
    X, y = make_regression_data(20, 50)
    model = AdversarialRegressor(1e-6, threat=make_threat("few movable", 50)).fit(X, y)
    assert model.epsilon_max_ == 0
    assert_allclose(model.coef_, [*LinearRegression().fit(X[:, :47], y).coef_, 0, 0, 0], atol=1e-10)


@each_threat
def test_gap_at_max_iter_bounds_the_suboptimality(kind, norm):
    X, y = make_regression_data(60, 12)
    model = make_model_at_fraction(
        0.2, X, y, threat=make_threat(kind, 12), norm=norm, ridge_alpha=1.0, max_iter=3
    )
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    data = model, X, y, np.ones(60)
    excess = 1 - compute_objective(*data, *solve_with_clarabel(*data)) / compute_objective(
        *data, model.coef_, model.intercept_
    )
    assert 0 < excess <= model.dual_gap_


@each_threat
@pytest.mark.parametrize("shape", [(1600, 10), (25, 210)])
def test_a_sparse_path_of_two_targets_equals_dense_fits(kind, norm, shape):
    X, y = make_regression_data(*shape)
    X, Y = X * (X > 0.5), np.column_stack([y, np.where(np.arange(len(y)) % 7, y**2, np.nan)])
    options = {"threat": make_threat(kind, shape[1]), "norm": norm, "standardize": True}
    radii = [0.01, 0, 0.03]
    path = adversarial_path(sparse.csr_array(X), Y, radii, ridge_alpha=[1, 5], **options)
    for target, penalty in enumerate([1, 5]):
        for index, radius in enumerate(radii):
            model = AdversarialRegressor(radius, ridge_alpha=penalty, **options).fit(X, Y[:, target])
            assert_allclose(path.coefs[target, index], model.coef_, atol=1e-5)
            assert path.intercepts[target, index] == pytest.approx(model.intercept_, abs=1e-5)


@each_threat
@pytest.mark.parametrize("epsilon", [0, 0.05])
def test_standardize_uses_all_rows_and_returns_original_units(kind, norm, epsilon):
    X, y = make_regression_data(60, 10)
    scales, threat, y[40:] = np.geomspace(1e-4, 1e4, 10), make_threat(kind, 10), np.nan
    X /= X.std(0)
    prescaled = AdversarialRegressor(epsilon, norm=norm, threat=threat, ridge_alpha=20.0).fit(X, y)
    standardized = clone(prescaled).set_params(threat=threat * scales, standardize=True).fit(X * scales, y)
    assert_allclose(standardized.coef_ * scales, prescaled.coef_, atol=1e-7)
    assert standardized.epsilon_max_ == pytest.approx(prescaled.epsilon_max_)


@pytest.mark.parametrize("norm", [2, np.inf])
@pytest.mark.parametrize("shape", [(20_000, 200), (100, 40_000)])
def test_fixed_sparse_columns_stay_sparse(shape, norm):
    rng = np.random.default_rng(0)
    sparse_part = sparse.random(*shape, density=0.01, format="csr", random_state=rng)
    X = sparse.hstack(
        [dense_part := rng.normal(size=(shape[0], 4)) * [1, 1, 1, 1e9], sparse_part], format="csr"
    )
    y = (
        dense_part @ [1, 1, 1, 1e-9]
        + sparse_part @ rng.normal(size=shape[1]) / 10
        + rng.normal(size=shape[0])
    )
    model = AdversarialRegressor(0.1, norm=norm, threat=1.0 * (np.arange(X.shape[1]) < 3), ridge_alpha=100.0)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * 8 * shape[0] * shape[1]
    assert model.coef_[:3].all()
    assert_allclose(model.predict(X), clone(model).fit(X.toarray(), y).predict(X), atol=1e-6)


def test_underflow_and_overflow_raise_value_error():
    X, y = make_regression_data(20, 3)
    with pytest.raises(ValueError, match=r"fixed column .* beyond 1e±45"):
        AdversarialRegressor(threat=[0, 0.1, 0.1]).fit(X * [1e-170, 1, 1], y)
    with pytest.raises(ValueError, match="sample_weight overflows"):
        AdversarialRegressor(0.1).fit(X, y, np.full(20, 1e308))


def test_threat_by_column_name_defaults_to_epsilon_one():
    X, y = make_regression_data(50, 3)
    named = AdversarialRegressor(threat={"c": 0.2, "a": 0.1}).fit(pd.DataFrame(X, columns=list("abc")), y)
    assert_allclose(named.coef_, AdversarialRegressor(0.1, threat=[1, 0, 2]).fit(X, y).coef_, atol=1e-9)
    with pytest.raises(ValueError, match="epsilon is needed"):
        AdversarialRegressor().fit(X, y)
    with pytest.raises(ValueError, match="ridge_alpha has 2 entries"):
        AdversarialRegressor(0.1, ridge_alpha=[1, 2]).fit(X, y)
