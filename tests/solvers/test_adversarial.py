"""The regression solver compared with CVXPY, for all shapes of X and for ill-conditioned inputs."""

import numpy as np
import pytest
from adversarial_reference import (
    compute_epsilon_max,
    compute_objective,
    make_regression_data,
    solve_with_clarabel,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import linprog
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from fastadv import AdversarialRegressor, adversarial_path
from fastadv._solvers.regression.program import ConeProgram, compute_lower_bound
from fastadv._solvers.regression.solver import TargetSolver
from fastadv._threat import RadiiThreat

each_norm = pytest.mark.parametrize("norm", [2, np.inf])


def assert_optimal(X, y, fraction, norm, weight=None, **options):
    """Fit at ``fraction`` of epsilon_max, and check the certified gap against Clarabel's solution."""
    weight = np.ones(len(y)) if weight is None else weight
    radius = compute_epsilon_max(X, y, norm, weight, options.get("fit_intercept", True))
    model = AdversarialRegressor(fraction * radius, norm=norm, **options).fit(X, y, weight)
    actual_objective = compute_objective(model, X, y, weight, model.coef_, model.intercept_)
    reference_objective = compute_objective(model, X, y, weight, *solve_with_clarabel(model, X, y, weight))
    assert model.dual_gap_ <= 1e-8
    assert actual_objective <= reference_objective * (1 + 1e-8)
    assert model.epsilon_max_ == pytest.approx(radius, rel=1e-9)
    return model


@pytest.fixture
def forbid_full_program(monkeypatch):
    """Fail if the solver falls back from a screening strategy to the full program."""
    monkeypatch.setattr(
        TargetSolver, "_solve_full_program", lambda *_, **__: pytest.raise_linalg_error("screening failed")
    )


@each_norm
@pytest.mark.parametrize("kind", ["gaussian", "spectra", "exact"])
@pytest.mark.parametrize("shape", [(150, 12), (30, 30), (20, 60)])
@pytest.mark.parametrize("fraction", [1e-5, 0.02, 0.4, 0.999])
def test_matches_clarabel(shape, kind, norm, fraction):
    assert_optimal(*make_regression_data(*shape, kind), fraction, norm)


@each_norm
@pytest.mark.parametrize("kind", ["gaussian", "spectra", "low noise"])
@pytest.mark.parametrize("fraction", [0.02, 0.4])
def test_tall_data_is_solved_by_row_screening(forbid_full_program, kind, norm, fraction):
    assert_optimal(*make_regression_data(1600, 12, kind), fraction, norm)


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.6])
def test_wide_data_is_solved_on_a_working_set(forbid_full_program, fraction):
    assert_optimal(*make_regression_data(30, 700), fraction, np.inf)


@each_norm
@pytest.mark.parametrize("shape", [(1600, 8), (60, 8), (20, 220)])
@pytest.mark.parametrize(("ridge_alpha", "fit_intercept"), [(5.0, True), (0.0, False), (1e-14, False)])
def test_weighted_and_penalized_fits_are_optimal(shape, norm, ridge_alpha, fit_intercept):
    weight = np.geomspace(1, 0.01, shape[0])
    model = assert_optimal(
        *make_regression_data(*shape), 0.2, norm, weight, ridge_alpha=ridge_alpha, fit_intercept=fit_intercept
    )
    assert fit_intercept or model.intercept_ == 0


@each_norm
@pytest.mark.parametrize("n_features", [18, 19, 20, 40])
@pytest.mark.parametrize("ridge_alpha", [0, 1e-14])
def test_nearly_square_designs_are_solved(n_features, norm, ridge_alpha):
    assert_optimal(*make_regression_data(20, n_features), 1e-3, norm, ridge_alpha=ridge_alpha)


@each_norm
@pytest.mark.parametrize("n_rows", [40, 1600])
@pytest.mark.parametrize(
    "case", ["unit leverage", "duplicates", "column scales", "huge row", "huge weight", "ties", "exact"]
)
def test_ill_conditioned_inputs_are_solved(case, n_rows, norm):
    (X, y), weight = make_regression_data(n_rows, 6, case), np.ones(n_rows)
    if case == "unit leverage":
        X[:, 0] = np.arange(n_rows) == 3
    elif case == "duplicates":
        X[:, 0], X[:, 1] = X[:, 2], 7.0
        X[:10], y[:10] = X[10:20], y[10:20]
    elif case == "column scales":
        X *= np.geomspace(1e-3, 1e3, 6)
    elif case == "huge row":
        X[0] *= 1e6
    elif case == "huge weight":
        weight[0] = 1e12
        X, y = X - X[0], y - y[0]  # avoids cancellation in the reference objective
    elif case == "ties":
        X, y = np.sign(X), np.round(y)
    assert_optimal(X, y, 0.01, norm, weight)


@each_norm
def test_underflowing_weights_are_negligible(norm):
    (X, y), weight = make_regression_data(10_000, 200), 0.9 ** np.arange(10_000)
    model = AdversarialRegressor(0.1 * compute_epsilon_max(X, y, norm, weight), norm=norm).fit(X, y, weight)
    truncated = clone(model).fit(X[:400], y[:400], weight[:400])  # the other weights are below 1e-18
    actual_objective, min_objective = (
        compute_objective(model, X, y, weight, fit.coef_, fit.intercept_) for fit in (model, truncated)
    )
    assert model.dual_gap_ <= 1e-8
    assert actual_objective == pytest.approx(min_objective, rel=1e-8)


@each_norm
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(150, 200), (200, 20), (1700, 10)])
def test_column_of_huge_scale_acts_as_fixed(shape, container, norm):
    X, y = make_regression_data(*shape)
    days = np.random.default_rng(1).random(len(y))
    y, y[0] = y + 3 * days, np.nan
    model = AdversarialRegressor(0.05, norm=norm).fit(container(np.column_stack([8.6e13 * days, X])), y)
    in_days = clone(model).set_params(threat=1.0 * (np.arange(shape[1] + 1) > 0))
    data = np.column_stack([days, X])[1:], y[1:], np.ones(len(y) - 1)
    actual_objective = compute_objective(
        in_days, *data, model.coef_ * np.where(in_days.threat, 1, 8.6e13), model.intercept_
    )
    assert model.dual_gap_ <= 1e-8
    assert actual_objective <= compute_objective(in_days, *data, *solve_with_clarabel(in_days, *data)) * (
        1 + 1e-8
    )


def test_many_constant_targets_warn_once():
    X, y = make_regression_data(50, 5)
    with pytest.warns(UserWarning, match=r"constant model for target 0 \(and 2 more\)") as caught:
        AdversarialRegressor(10.0).fit(X, np.column_stack([y, -y, y**2]))
    assert [warning.filename for warning in caught] == [__file__]


@each_norm
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e8), (np.float32, 1e4)])
def test_coefficients_are_invariant_to_column_offsets(norm, dtype, offset):
    X, y = make_regression_data(80, 5)
    offset_X = (X + offset).astype(dtype)
    model = AdversarialRegressor(0.1, norm=norm)
    assert_allclose(
        model.fit(offset_X, y).coef_, model.fit(offset_X.astype(float) - offset, y).coef_, atol=1e-8
    )


@each_norm
@pytest.mark.parametrize(("x_scale", "y_scale"), [(1e-30, 1e30), (1e30, 1e-100)])
def test_fit_is_equivariant_to_scaling(norm, x_scale, y_scale):
    X, y = make_regression_data(50, 6)
    scaled = AdversarialRegressor(0.1 * x_scale, norm=norm).fit(X * x_scale, y * y_scale)
    unscaled = AdversarialRegressor(0.1, norm=norm).fit(X, y)
    assert_allclose(scaled.coef_ * x_scale / y_scale, unscaled.coef_, atol=1e-8)


def test_a_small_l2_radius_gives_the_minimum_norm_interpolator():
    X, y = make_regression_data(20, 80)
    model = AdversarialRegressor(1e-3, fit_intercept=False).fit(X, y)
    assert_allclose(model.coef_, np.linalg.pinv(X) @ y, atol=1e-9)


def test_a_small_max_norm_radius_gives_basis_pursuit_with_its_exact_zeros():
    X, y = make_regression_data(20, 300)
    parts = linprog(np.ones(600), A_eq=np.hstack([X, -X]), b_eq=y).x
    model = AdversarialRegressor(1e-3, norm=np.inf, fit_intercept=False).fit(X, y)
    assert_allclose(model.coef_, parts[:300] - parts[300:], atol=1e-8)
    assert np.array_equal(model.coef_ != 0, parts[:300] != parts[300:])


@pytest.mark.parametrize("n_rows", [100, 1600])
def test_max_norm_zeros_are_exact_on_tall_data(n_rows):
    X, y = make_regression_data(n_rows, 20)
    model = assert_optimal(X, y, 0.4, np.inf)
    is_zero = np.abs(solve_with_clarabel(model, X, y, np.ones(n_rows))[0]) < 1e-7
    assert 0 < is_zero.sum() < 20
    assert np.array_equal(model.coef_ == 0, is_zero)


@pytest.mark.parametrize("shape", [(5000, 30), (400, 300)])
@pytest.mark.parametrize("tol", [1e-2, 1e-6])
def test_large_tol_preserves_sparsity(shape, tol):
    X, y = make_regression_data(*shape)
    model = AdversarialRegressor(0.99 * compute_epsilon_max(X, y, np.inf), norm=np.inf, tol=tol).fit(X, y)
    assert np.count_nonzero(model.coef_) <= 2


@each_norm
def test_model_is_constant_above_epsilon_max(norm):
    X, y = make_regression_data(50, 5)
    radius = assert_optimal(X, y, 0.99, norm).epsilon_max_
    assert AdversarialRegressor(0.99 * radius, norm=norm).fit(X, y).coef_.any()
    with pytest.warns(UserWarning, match=f"constant model.*{radius:.6g}"):
        model = assert_optimal(X, y, 1.001, norm)
    assert not model.coef_.any()
    assert model.intercept_ == pytest.approx(y.mean())


def test_constant_labels_or_features_give_the_mean_without_a_warning():
    X, y = make_regression_data(20, 3)
    assert_allclose(AdversarialRegressor(0.1).fit(X, np.full(20, 0.1)).predict(X), 0.1)
    assert_allclose(AdversarialRegressor(0.1).fit(np.full((20, 3), 0.1), y).predict(X), y.mean())


@pytest.mark.parametrize("shape", [(50, 5), (10, 30)])
def test_radius_zero_is_ridge_or_minimum_norm_least_squares(shape):
    X, y = make_regression_data(*shape)
    model, ridge = AdversarialRegressor(0, ridge_alpha=2.0).fit(X, y), Ridge(2.0).fit(X, y)
    assert_allclose(model.predict(X), ridge.predict(X), atol=1e-10)
    min_norm_coef = np.linalg.lstsq(X - X.mean(0), y - y.mean(), rcond=1e-10)[0]
    assert_allclose(AdversarialRegressor(0).fit(X, y).coef_, min_norm_coef, atol=1e-10)


@each_norm
@pytest.mark.parametrize("shape", [(1600, 12), (60, 20), (30, 300)])
def test_reaching_max_iter_warns_with_a_valid_gap(shape, norm):
    X, y = make_regression_data(*shape)
    model = AdversarialRegressor(0.3 * compute_epsilon_max(X, y, norm), norm=norm).fit(X, y)
    min_objective = compute_objective(model, X, y, np.ones(len(y)), model.coef_, model.intercept_)
    with pytest.warns(ConvergenceWarning, match="Raise max_iter") as caught:
        model.set_params(max_iter=3).fit(X, y)
    early_objective = compute_objective(model, X, y, np.ones(len(y)), model.coef_, model.intercept_)
    assert model.n_iter_ == 3
    assert f"{model.dual_gap_:.3g}" in str(caught[0].message)
    assert 0 < 1 - min_objective / early_objective <= model.dual_gap_


def test_gap_limited_by_rounding_warns():
    X, y = make_regression_data(20, 60)
    with pytest.warns(ConvergenceWarning, match="Rounding"):
        model = AdversarialRegressor(1e-13).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-12)


def test_cholesky_failure_falls_back_to_qr(monkeypatch):
    X, y = make_regression_data(60, 8)
    expected = AdversarialRegressor(0.1).fit(X, y).coef_

    def raise_linalg_error(_):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(np.linalg, "cholesky", raise_linalg_error)
    assert_allclose(AdversarialRegressor(0.1).fit(X, y).coef_, expected, atol=1e-7)


@given(st.integers(0, 10**6), st.sampled_from([2, np.inf]), st.sampled_from([0.0, 1e-3, 10.0]))
def test_any_multipliers_give_a_lower_bound(seed, norm, ridge):
    rng = np.random.default_rng(seed)
    X, y = make_regression_data(*rng.integers(2, 12, size=2), seed=seed)
    weight = rng.dirichlet(np.ones(len(y)))
    radius = rng.uniform(0.01, 0.9) * compute_epsilon_max(X, y, norm, weight, False)
    radii = rng.uniform(0.1, 1, X.shape[1]) ** rng.integers(2)
    model = AdversarialRegressor(radius, norm=norm, threat=radii, ridge_alpha=ridge, fit_intercept=False)
    model.fit(X, y, weight)
    dual = y - model.predict(X) + rng.choice([0.01, 1]) * rng.normal(size=len(y))
    program = ConeProgram(X, y, weight, radius, ridge, RadiiThreat(radii, norm), False, None, None, None)
    bound = compute_lower_bound(program, dual, (weight * dual) @ X)
    assert 0 <= bound <= compute_objective(model, X, y, weight, model.coef_, 0) * (1 + 1e-12)


@each_norm
@pytest.mark.parametrize("shape", [(1600, 10), (60, 10), (25, 250)])
def test_a_path_equals_separate_fits_in_the_order_given(shape, norm):
    X, y = make_regression_data(*shape)
    radii = compute_epsilon_max(X, y, norm) * np.array([0.3, 0, 0.01, 0.9, 0.3, 0.001, 0.1, 2])
    path = adversarial_path(X, y, radii, norm=norm)
    assert path.dual_gaps.max() <= 1e-8
    assert not path.coefs[-1].any()
    for radius, coef, intercept in zip(radii[:-1], path.coefs, path.intercepts, strict=False):
        model = AdversarialRegressor(radius, norm=norm).fit(X, y)
        assert_allclose(coef, model.coef_, atol=1e-7)
        assert intercept == pytest.approx(model.intercept_, abs=1e-7)
