"""The classifier's optimum, against a conic solver, ``LogisticRegression`` and reference values."""

import numpy as np
import pytest
from classifier_reference import (
    assert_optimal,
    compute_conic_minimum,
    compute_margins,
    compute_objective,
    each_count,
    each_norm,
    make_classes,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import entr, expit
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from fastadv import AdversarialClassifier
from fastadv._backend.parallel import ParallelExecutor
from fastadv._solvers.classification.labels import WeightedLabels
from fastadv._solvers.multinomial.loss import SmoothedIterate
from fastadv._solvers.multinomial.solver import MultinomialSolver
from fastadv._threat import RadiiThreat
from fastadv.metrics import attack, robust_accuracy

# Clarabel sometimes stops just above its tolerance. Its objective is still checked as an upper and lower
# bound.
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


@pytest.mark.parametrize(
    ("data", "norm", "epsilon", "minimum", "n_robust"),
    [
        ("cancer", 2, 0.5, 93.70952004, 531),
        ("cancer", np.inf, 0.1, 83.40062639, 538),
        ("digits", 2, 0.5, 182.133484, 175),
        ("digits", np.inf, 0.1, 166.0951509, 178),
    ],
)
def test_objective_and_robust_count_match_reference_values(data, norm, epsilon, minimum, n_robust):
    X, y = (load_breast_cancer if data == "cancer" else load_digits)(return_X_y=True)
    X, y = ((X - X.mean(0)) / X.std(0), y) if data == "cancer" else (X[:200] / 16, y[:200])
    model, perturbations = AdversarialClassifier(epsilon, norm=norm).fit(X, y), epsilon * np.eye(X.shape[1])
    assert -1e-8 <= compute_objective(model, X, y, perturbations) / minimum - 1 <= model.dual_gap_ + 1e-9
    assert model.dual_gap_ <= (1e-8 if data == "cancer" else 1e-5)
    assert np.sum(compute_margins(model, X, y, perturbations).max(1) <= 0) == n_robust


@each_norm
@each_count
@pytest.mark.parametrize(
    ("shape", "kind"),
    [((90, 8), "noisy"), ((24, 60), "noisy"), ((60, 8), "separable"), ((60, 8), "collinear")],
)
@pytest.mark.parametrize(("ridge_alpha", "fit_intercept"), [(1.0, True), (1e-3, False)])
def test_objective_matches_conic_solver(shape, kind, n_classes, norm, ridge_alpha, fit_intercept):
    X, y = make_classes(*shape, n_classes, kind)
    weight = np.random.default_rng(1).uniform(0.2, 3, len(y))
    model = AdversarialClassifier(0.2, norm=norm, ridge_alpha=ridge_alpha, fit_intercept=fit_intercept)
    assert_optimal(model.fit(X, y, weight), X, y, 0.2 * np.eye(shape[1]), weight)
    assert fit_intercept or not model.intercept_.any()


@each_count
@pytest.mark.parametrize("shape", [(80, 8), (20, 40)])
@pytest.mark.parametrize("epsilon", [0.3, 20])
@pytest.mark.parametrize("kind", ["l2 radii", "linf radii", "directions"])
def test_per_feature_and_directional_threats_match_conic_solver(kind, epsilon, shape, n_classes):
    """At epsilon=20 the coefficients are orthogonal to every perturbation."""
    X, y = make_classes(*shape, n_classes)
    rng = np.random.default_rng(2)
    threat = rng.uniform(0.1, 2, shape[1]) * (np.arange(shape[1]) % 3 > 0)
    if kind == "directions":
        threat = rng.normal(size=(3, 2)) @ rng.normal(size=(2, shape[1])) * (threat > 0) / 3
    perturbations = epsilon * (threat if threat.ndim == 2 else np.diag(threat))
    model = AdversarialClassifier(epsilon, norm=np.inf if kind == "linf radii" else 2, threat=threat)
    assert_optimal(model.fit(X, y), X, y, perturbations)
    assert_optimal(model.fit(sparse.csr_array(X), y), X, y, perturbations)
    if epsilon == 20:
        assert np.abs(model.coef_ @ perturbations.T).max() < 1e-12 < np.abs(model.coef_).max()


@each_norm
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
@pytest.mark.parametrize("is_relative", [False, True])
def test_unscaled_data_matches_conic_solver(load, norm, is_relative):
    X, y = (array[::2] for array in load(return_X_y=True))
    radii = 0.1 * (X.std(0) if is_relative else np.ones(X.shape[1]))
    assert_optimal(AdversarialClassifier(norm=norm, threat=radii).fit(X, y), X, y, np.diag(radii))


@pytest.mark.parametrize("shape", [(300, 40), (60, 400)])
@pytest.mark.parametrize("epsilon", [0.02, 0.3])
def test_zero_coefficients_satisfy_kkt_conditions(shape, epsilon):
    """A coefficient is exactly zero if and only if its column's correlation is below the threshold."""
    X, y = make_classes(*shape)
    model = AdversarialClassifier(epsilon, norm=np.inf).fit(X, y)
    sign, coef = 2 * y - 1, model.coef_[0]
    error_proba = 1 / (1 + np.exp(sign * model.decision_function(X) - epsilon * np.abs(coef).sum()))
    excess = np.abs((error_proba * sign) @ X) - epsilon * error_proba.sum()
    # The gradient error that a relative duality gap of 1e-8 allows.
    kkt_tolerance = np.sqrt(2e-8 * compute_objective(model, X, y, epsilon * np.eye(shape[1])))
    assert 0 < np.count_nonzero(coef) < len(coef)
    assert excess[coef == 0].max() < kkt_tolerance
    assert excess[coef != 0].min() > -kkt_tolerance


@each_count
@pytest.mark.parametrize("class_weight", [None, {0: 3.0}])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_zero_epsilon_matches_logistic_regression(n_classes, class_weight, fit_intercept):
    X, y = make_classes(200, 6, n_classes)
    weight, common_params = (
        np.linspace(0.5, 2, 200),
        {"class_weight": class_weight, "fit_intercept": fit_intercept},
    )
    model = AdversarialClassifier(0, ridge_alpha=4, **common_params).fit(X, y, weight)
    expected = LogisticRegression(alpha=4, tol=1e-10, solver="newton-cg", **common_params).fit(X, y, weight)
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-4)
        assert getattr(model, name).shape == getattr(expected, name).shape
    for name in ("decision_function", "predict_proba", "predict_log_proba"):
        assert_allclose(getattr(model, name)(X), getattr(expected, name)(X), atol=1e-3)


@each_norm
def test_coefficients_vanish_when_epsilon_exceeds_half_the_class_mean_distance(norm):
    X, y = (array[:-1] for array in make_classes(100, 6))
    epsilon_max = np.linalg.norm(X[y == 1].mean(0) - X[y == 0].mean(0), norm) / 2
    assert AdversarialClassifier(0.999 * epsilon_max, norm=norm).fit(X, y).coef_.any()
    with pytest.warns(UserWarning, match="constant model"):
        model = AdversarialClassifier(1.001 * epsilon_max, norm=norm).fit(X, y)
    assert not model.coef_.any()
    assert_allclose(model.predict_proba(X)[:, 1], y.mean())


@each_norm
def test_large_epsilon_gives_constant_multinomial_model(norm):
    X, y = make_classes(100, 6, 3)
    with pytest.warns(UserWarning, match="constant model"):
        model = AdversarialClassifier(50, norm=norm).fit(X, y)
    assert_allclose(model.predict_proba(X[:1])[0], np.bincount(y) / 100, atol=1e-4)


@each_norm
@each_count
def test_reaching_max_iter_warns_and_reports_valid_gap(n_classes, norm):
    X, y = make_classes(90, 8, n_classes)
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        model = AdversarialClassifier(0.2, norm=norm, max_iter=2).fit(X, y)
    perturbations = 0.2 * np.eye(8)
    assert (
        1e-7
        < 1
        - compute_conic_minimum(model, X, y, perturbations) / compute_objective(model, X, y, perturbations)
        <= model.dual_gap_
    )
    assert model.n_iter_ == 2


def compute_binary_duality_gap(model, X, y):
    """Compute the relative duality gap from the fitted coefficients, independently of the solver."""
    sign, coef, epsilon, alpha = 2 * y - 1, model.coef_[0], model.epsilon, model.ridge_alpha
    margin = sign * model.decision_function(X) - epsilon * np.linalg.norm(coef, 2 if model.norm == 2 else 1)
    error_proba = expit(-margin)
    error_proba *= np.bincount(y, error_proba).min() / np.bincount(y, error_proba)[y]
    correlation, threshold = (error_proba * sign) @ X, epsilon * error_proba.sum()
    excess = np.maximum(
        (np.linalg.norm(correlation) if model.norm == 2 else np.abs(correlation)) - threshold, 0
    )
    dual_objective = np.sum(entr(error_proba) - (1 - error_proba) * np.log1p(-error_proba)) - np.sum(
        excess**2
    ) / (2 * alpha)
    return 1 - dual_objective / (np.logaddexp(0, -margin).sum() + alpha / 2 * coef @ coef)


@each_norm
@pytest.mark.parametrize("shape", [(3000, 120), (1000, 500), (150, 600), (450, 1500)])
@pytest.mark.parametrize(("epsilon_fraction", "ridge_alpha"), [(0.01, 1.0), (0.2, 0.01)])
def test_large_correlated_data_reaches_gap_tolerance(shape, norm, epsilon_fraction, ridge_alpha):
    """The cases cover every Hessian representation and every method for the lasso subproblem."""
    rng = np.random.default_rng(5)
    X = rng.normal(size=shape) * np.geomspace(1, 1e-3, shape[1]) @ rng.normal(size=(shape[1], shape[1]))
    X /= X.std(0)
    y = 1 * (X @ rng.normal(size=shape[1]) * 3 / np.sqrt(shape[1]) > rng.logistic(size=shape[0]))
    epsilon = epsilon_fraction * np.linalg.norm(X[y == 1].mean(0) - X[y == 0].mean(0), norm) / 2
    model = AdversarialClassifier(epsilon, norm=norm, ridge_alpha=ridge_alpha, n_threads=1).fit(X, y)
    assert -1e-12 < compute_binary_duality_gap(model, X, y) <= model.dual_gap_ + 1e-12 < 1.001e-8


@each_norm
def test_wide_data_with_column_scales_over_ten_decades_converges(norm):
    X, y = make_classes(40, 120)
    X = (X - X.mean(0)) * np.geomspace(1e-4, 1e6, 120)
    y[:6] = 1 - y[:6]
    model = AdversarialClassifier(10.0, norm=norm).fit(X, y)
    assert -1e-10 < compute_binary_duality_gap(model, X, y) < 1.01e-8


@each_norm
def test_failed_factorization_falls_back_to_accurate_hessians(monkeypatch, norm):
    X, y = make_classes(90, 8)
    cholesky, calls = np.linalg.cholesky, []

    def fail_first_three_calls(matrix):
        calls.append(matrix)
        if len(calls) <= 3:
            raise np.linalg.LinAlgError
        return cholesky(matrix)

    with monkeypatch.context() as patch:
        patch.setattr(np.linalg, "cholesky", fail_first_three_calls)
        model = AdversarialClassifier(0.2, norm=norm).fit(X, y)
    assert len(calls) > 3
    assert -1e-12 < compute_binary_duality_gap(model, X, y) < 1.01e-8


@each_norm
@each_count
def test_sparse_and_dense_inputs_give_same_objective(n_classes, norm):
    rng = np.random.default_rng(3)
    X = sparse.random(600, 400, 0.01, "csr", random_state=3)
    y = (X @ rng.normal(size=(400, n_classes)) + 0.1 * rng.normal(size=(600, n_classes))).argmax(1)
    model = AdversarialClassifier(0.02 if norm == 2 else 5e-4, norm=norm, n_threads=1)
    objectives = [
        compute_objective(model.fit(data, y), X, y, model.epsilon * np.eye(400)) for data in (X, X.toarray())
    ]
    assert_allclose(*objectives, rtol=1e-8 if n_classes == 2 else 1e-5)
    assert np.count_nonzero(model.coef_) > 200


@each_norm
@each_count
def test_attack_misclassifies_exactly_the_uncertified_rows(n_classes, norm):
    X, y = make_classes(200, 8, n_classes)
    model = AdversarialClassifier(0.2, norm=norm).fit(X, y)
    is_certified = compute_margins(model, X, y, 0.2 * np.eye(8)).max(1) <= 0
    assert 0 < is_certified.mean() < model.score(X, y)
    assert_array_equal(model.predict(attack(model, X, y, 0.2, norm)) == y, is_certified)
    assert_allclose(robust_accuracy(model, X, y, 0.2, norm), is_certified.mean())


def make_multinomial_solver(X, y):
    return MultinomialSolver(X, WeightedLabels(y, np.full(len(y), 1 / len(y))), True, ParallelExecutor())


@each_norm
def test_saturated_warm_start_needs_no_more_steps_than_cold_start(norm):
    """The solution for a tiny penalty and radius separates the classes with very large coefficients."""
    X, y = make_classes(24, 13, 3)
    X -= X.mean(0)
    threat = RadiiThreat(np.full(13, 0.3), norm)
    cold = make_multinomial_solver(X, y).solve(threat, 1.0, 1e-5, range(200))
    solver = make_multinomial_solver(X, y)
    solver.solve(RadiiThreat(np.full(13, 0.01), norm), 1e-9, 1e-5, range(200))
    warm = solver.solve(threat, 1.0, 1e-5, range(200))
    assert warm.gap <= 1e-5
    assert warm.n_iter <= cold.n_iter
    assert_allclose(warm.coef, cold.coef, atol=1e-2)


def test_line_search_backtracks_from_arbitrarily_long_steps():
    """A class with probabilities near 1e-26 gives its intercept a Newton step above 1e20."""
    X, y = make_classes(24, 4, 3)
    solver = make_multinomial_solver(X, y)
    loss = solver._build_loss(RadiiThreat(np.full(4, 0.1), 2), 1.0)
    coef = np.outer([20, 20, -40], np.eye(5)[-1])
    start = SmoothedIterate(loss, coef, coef @ loss.X.T, 0.01)
    step = -1e20 * coef
    decrement = -np.vdot(start.compute_gradient(solver.dual), step)
    assert start.search_line(step, decrement).objective < 0.9 * start.objective
