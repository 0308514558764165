"""The dual solvers for wide data, against literal refits and the optimality conditions."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import C0, assert_path_equals, make_data, make_threat_fitter
from scipy import sparse
from sklearn.model_selection import KFold, LeaveOneGroupOut

from fastadv import TwoStageRegressor, TwoStageRegressorCV, cv_path
from fastadv._backend.parallel import ParallelExecutor
from fastadv._two_stage import problem as problem_module
from fastadv._two_stage.cross_validation import batches
from fastadv._two_stage.solvers.chebyshev import WeightedGrams, pack_lower
from fastadv._two_stage.solvers.dual_l2 import DualRidge

pytestmark = pytest.mark.filterwarnings("ignore:epsilon=")
EACH_NORM = pytest.mark.parametrize("norm", [2, np.inf])


@pytest.fixture(autouse=True)
def only_dual_solvers(monkeypatch):
    """Make the primal solvers raise TypeError, and downdate unit-leverage rows even at these low ranks."""
    monkeypatch.setattr(problem_module, "WeightedL2Solver", None)
    monkeypatch.setattr(problem_module, "LinfSolver", None)
    monkeypatch.setattr(batches, "_MIN_RANK_FOR_DOMINANCE_TEST", 0)


def make_radii(d, log_range=1.0):
    return np.exp(log_range * np.random.default_rng(0).uniform(-1, 1, d))


def compute_epsilon_max(X, y, penalty, threat, norm, sample_weight=None, **options):
    model = TwoStageRegressor(0, penalty, threat=threat, norm=norm, **options)
    return model.fit(X, y, sample_weight).epsilon_max_


def assert_equals_refits(
    X, y, penalty, fractions, threat, norm, precise=False, cv=None, groups=None, **options
):
    """Compare every fold and the full fit with refits, at these ``fractions`` of ε_max."""
    epsilons = compute_epsilon_max(X, y, penalty, threat, norm, **options) * np.array(fractions)
    threat_options = {"threat": threat, "norm": norm}
    path = cv_path(
        X, y, [penalty], epsilons, per_sample=True, cv=cv, groups=groups, **threat_options, **options
    )
    splitter = cv or (None if groups is None else LeaveOneGroupOut())
    splits = splitter and list(splitter.split(X, y, groups))
    fit = make_threat_fitter(threat, norm, precise)
    expected = reference.refits(X, y, [penalty], epsilons, splits=splits, fit=fit, **options)
    assert_path_equals(path, expected, 1e-8)

    weight = options.pop("sample_weight", np.ones(len(y)))
    model = TwoStageRegressor(epsilons[0], penalty, **threat_options, **options).fit(X, y, weight)
    coef, intercept, shrinkage = fit(
        X, y, weight, penalty, epsilons[0], model.noise_var_, "empirical", model.fit_intercept
    )
    errors = (model.coef_ - coef.astype(float)) * X.std(axis=0)
    assert np.linalg.norm(errors) < 1e-8 * np.linalg.norm(model.coef_ * X.std(axis=0))
    assert_allclose([model.intercept_, model.shrinkage_], [float(intercept), shrinkage], rtol=1e-8)


CASES = ["weights", "unlabeled", "fixed", "duplicate rows", "duplicate columns", "groups", "no intercept"]


@EACH_NORM
@pytest.mark.parametrize("cases", [[], *([case] for case in CASES), CASES[:-1], CASES], ids="+".join)
def test_folds_equal_refits(cases, norm, no_refits):
    X, y = make_data(7, 30, unlabeled=3 * ("unlabeled" in cases))
    radii = make_radii(30)
    options = {"fit_intercept": "no intercept" not in cases}
    if "weights" in cases:
        options["sample_weight"] = np.random.default_rng(1).uniform(0.2, 3, len(y))
    if "fixed" in cases:
        radii[-3:] = 0
    if "duplicate rows" in cases:
        X[1] = X[0]
    if "duplicate columns" in cases:
        X[:, 8:16] = X[:, :8] * np.tile([1, -1], 4)
        radii[8:16] = radii[:8]
    if "groups" in cases:
        options["groups"] = np.arange(len(y)) % 4
    # Just below the full fit's ε_max, some folds are above their own ε_max and some below it.
    assert_equals_refits(X, y, 3.0, [0.02, 0.4, 0.97, 30], radii, norm, **options)


@EACH_NORM
def test_fixed_features_spanning_the_rows_equal_refits(norm, no_refits):
    X, y = make_data(6, 30)
    assert_equals_refits(X, y, 1e-3, [0.3], make_radii(30) * (np.arange(30) >= 10), norm)


@EACH_NORM
@pytest.mark.parametrize(("penalty", "unlabeled"), [(1e-10, 0), (1e-10, 1), (1e9, 0), (1e9, 1)])
def test_extreme_penalties_equal_precise_refits(penalty, unlabeled, norm, no_refits):
    X, y = make_data(4, 9, unlabeled=unlabeled)
    X[:, 1] = X[:, 0]
    radii = np.array([1, 1, 0, 2, 1, 3, 0.5, 1, 2])
    assert_equals_refits(X, y, penalty, [0.2], radii, norm, precise=True)


@EACH_NORM
@pytest.mark.parametrize("is_relative", [False, True])
@pytest.mark.slow
def test_badly_scaled_columns_equal_precise_refits(is_relative, norm, no_refits):
    X, y = make_data(4, 10)
    units = np.array([1e8, 1e4, 1, 1, 1, 1, 1, 1, 1e-3, 1e-6])
    radii = make_radii(10) * units if is_relative else make_radii(10)
    assert_equals_refits(X * units, y, 10.0, [0.01], radii, norm, precise=True)


def test_graded_radii_fall_back_from_cholesky(monkeypatch, no_refits):
    calls = []
    solve = DualRidge._solve_graded
    monkeypatch.setattr(DualRidge, "_solve_graded", lambda *args: calls.append(1) or solve(*args))
    X, y = make_data(5, 10)
    radii = np.array([1e-9, 1e-5, *make_radii(8)])
    assert_equals_refits(X, y, 1e-14, [1e-10], radii, 2, precise=True, noise_var=1.0)
    assert calls


@EACH_NORM
@pytest.mark.parametrize("duplicate_row", [0, 1])
def test_no_noise_gives_no_shrinkage_at_a_small_radius(duplicate_row, norm, no_refits):
    X, y = make_data(7, 30)
    X[duplicate_row] = X[0]
    options = {"threat": make_radii(30), "norm": norm, "noise_var": 0}
    epsilon_max = compute_epsilon_max(X, y, 3.0, **options)
    path = cv_path(X, y, [3.0], [0, 1e-3 * epsilon_max], per_sample=True, **options)
    assert_allclose(path.predictions[..., 1], path.predictions[..., 0], rtol=1e-10)
    assert path.shrinkages.max() < 1e-10
    assert_equals_refits(X, y, 3.0, [0.8], make_radii(30), norm, noise_var=0)


def test_lasso_converges_on_spectra_at_a_negligible_penalty(no_refits):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 400)).cumsum(axis=1).cumsum(axis=1) / 3000 + rng.normal(size=(40, 400)) / 100
    y = X[:, 100] - X[:, 300] + rng.normal(size=40) / 100
    epsilon = 1e-3 * compute_epsilon_max(X, y, 1, np.ones(400), np.inf)
    losses = cv_path(X, y, [1e-16, 1e-13, 1e-11], [epsilon], norm=np.inf, noise_var=1e-4).loss
    assert_allclose(losses, losses[-1, 0], rtol=1e-7)


@pytest.mark.parametrize("norm", [2, np.inf])
def test_tall_low_rank_data_uses_the_primal_solver(norm):
    X, y = make_data(40, 3)
    with pytest.raises(TypeError, match="not callable"):
        TwoStageRegressor(0.1, 1.0, threat=make_radii(12), norm=norm).fit(np.tile(X, 4), y)


@pytest.mark.parametrize("n_directions", [24, 30, 40])
def test_many_directions_equal_refits(n_directions, no_refits):
    X, y = make_data(7, 30, unlabeled=2)
    directions = np.random.default_rng(0).normal(size=(n_directions, 30))
    assert_equals_refits(X, y, 3.0, [0.3, 30], directions, 2)


@EACH_NORM
def test_k_fold_equals_refits(norm):
    X, y = make_data(9, 30)
    assert_equals_refits(X, y, 3.0, [0.3], make_radii(30), norm, cv=KFold(3))


@EACH_NORM
def test_result_is_independent_of_other_targets_threads_and_sparsity(norm):
    X, y = make_data(60, 400)
    X = np.maximum(X - 1, 0)
    labels = np.column_stack([y, X[:, :5].sum(axis=1) + 0.1 * y])
    model = TwoStageRegressorCV("auto", threat=make_radii(400), norm=norm, n_threads=1)
    multi_target_coef = model.fit(X, labels).coef_
    assert_array_equal(model.set_params(n_threads=3).fit(X, labels).coef_, multi_target_coef)
    assert_allclose(model.fit(sparse.csr_array(X), labels[:, 1]).coef_, multi_target_coef[1], atol=1e-9)


@EACH_NORM
@pytest.mark.parametrize("penalty", [1e-4, 30, 1e5])
def test_many_features_satisfy_optimality_conditions(norm, penalty, no_refits):
    """Smooth spectra give the lasso a small working set. There are too many features for the reference."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24, 3000)).cumsum(axis=1) / 30 + rng.normal(size=(24, 3000)) / 3
    y = X[:, 500] - X[:, 2000] + rng.normal(size=24) / 3
    options = {"threat": make_radii(3000, 3), "norm": norm, "noise_var": 0.1}
    epsilon = 0.03 * compute_epsilon_max(X, y, penalty, **options)
    path = cv_path(X, y, [penalty], [epsilon], per_sample=True, **options)
    for row in range(0, 24, 3):
        X_train = np.delete(X, row, axis=0)
        model = TwoStageRegressor(epsilon, penalty, **options).fit(X_train, np.delete(y, row))
        assert_is_minimum(model, X_train - X_train.mean(axis=0))
        assert_allclose(path.predictions[row, 0, 0], model.predict(X[row, None])[0], rtol=1e-8)


@pytest.mark.parametrize("groups", [None, np.arange(30) // 2])
@pytest.mark.parametrize("penalty", [1e-3, 1e-11])
def test_nearly_interpolating_lasso_folds_equal_full_fits(penalty, groups, no_refits):
    """These folds are solved by continuation in the ℓ₂ penalty, which the full fit does not use."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 600))
    y = X[:, :5].sum(axis=1) + rng.normal(size=30)
    options = {"norm": np.inf, "noise_var": 1.0}
    path = cv_path(X, y, [penalty], [0.01], groups=groups, per_sample=True, **options)
    for train, test in list(KFold(30 if groups is None else 15).split(X))[::3]:
        model = TwoStageRegressor(0.01, penalty, **options).fit(X[train], y[train])
        assert np.count_nonzero(model.coef_) > 0.8 * len(train)
        assert_allclose(path.predictions[test, 0, 0], model.predict(X[test]), rtol=1e-8)


def assert_is_minimum(model, centered):
    """Assert that B(b − θ) is ελ times a subgradient of ‖Dθ‖."""
    change = model.clean_coef_ - model.coef_
    gradient = (centered @ change @ centered + model.ridge_alpha * change) / len(centered)
    sensitivity = model.threat * model.coef_
    dual_norm = np.linalg.norm(sensitivity, 2 if model.norm == 2 else 1)
    residual_std = np.sqrt(model.noise_var + gradient @ change)
    max_shift = model.epsilon * dual_norm
    subgradient = (
        gradient
        / model.threat
        / (model.epsilon * residual_std)
        * (residual_std + C0 * max_shift)
        / (C0 * residual_std + max_shift)
    )
    if model.norm == 2:
        assert_allclose(subgradient, sensitivity / dual_norm, atol=1e-8)
    else:
        assert_allclose(subgradient[sensitivity != 0], np.sign(sensitivity[sensitivity != 0]), atol=1e-8)
        assert np.abs(subgradient).max() < 1 + 1e-8


@pytest.mark.parametrize("radii", [make_radii(2000, 0.6), make_radii(2000, 12), np.repeat([1, 1.5, 40], 700)])
def test_stored_grams_equal_direct_products(radii):
    columns = np.random.default_rng(0).normal(size=(len(radii), 5))
    grams = WeightedGrams(columns, radii, ParallelExecutor())
    assert len(grams.radii_sq) < len(radii) / 4
    for offset in np.geomspace(1e-12, 1e12, 25):
        for power in (1, 2):
            expected = pack_lower(columns.T / (offset + radii**2) ** power @ columns)
            (actual,) = grams.compute_sums((offset + grams.radii_sq[None]) ** -power)
            assert_allclose(actual, expected, atol=3e-10 * expected.max())
