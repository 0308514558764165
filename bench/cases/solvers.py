"""Adversarial training on the sample, against clean fits, a general conic solver and a grid search."""

from itertools import combinations

import numpy as np
from measurement import Comparison, choose_size, measure_time, register_case
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits
from workloads import compute_radius, load_real_table, make_correlated_table

from fastadv import (
    AdversarialClassifier,
    AdversarialClassifierCV,
    AdversarialRegressor,
    AdversarialRegressorCV,
)
from fastadv.metrics import adversarial_mse, adversarial_scorer

NORM_NAMES = {2: "ℓ₂", np.inf: "ℓ∞"}


def load_classification_table(name):
    """Return X and integer labels. A numeric target of a real table is split at its median."""
    if name == "breast_cancer":
        X, y = load_breast_cancer(return_X_y=True)
        return X / X.std(axis=0), y
    if name == "digits":
        X, y = load_digits(return_X_y=True)
        return X[: choose_size(None, 200)] / 16, y[: choose_size(None, 200)]
    X, y = load_real_table(name)
    return X, (y if len(np.unique(y)) == 2 else y > np.median(y)).astype(int)


def compute_class_radius(X, y, norm):
    """Return a tenth of half the median distance between the means of two classes."""
    means = [X[y == label].mean(axis=0) for label in np.unique(y)]
    return 0.1 * np.median([np.linalg.norm(a - b, norm) / 2 for a, b in combinations(means, 2)])


def time_logistic_regression(X, y):
    """Return the time of `LogisticRegression(tol=1e-8)` with its fastest solver and BLAS thread count."""
    # L-BFGS alternates between NumPy's BLAS and SciPy's, and is many times slower with threads.
    settings = [
        ("lbfgs", 1),
        ("newton-cg", 1),
        ("newton-cg", None),
        ("newton-cholesky", 1),
        ("newton-cholesky", None),
    ]
    seconds = []
    for solver, n_threads in settings:
        with threadpool_limits(n_threads):
            seconds.append(
                measure_time(LogisticRegression(tol=1e-8, solver=solver, max_iter=100_000).fit, X, y).seconds
            )
    return min(seconds)


def compare_with_grid_search(name, X, y, tuned_class, estimator_class, epsilon, scorer):
    """Time `tuned_class` and `GridSearchCV` on the same 5 × 6 grid, and compare their choices."""
    penalties = np.geomspace(0.1, 1000, choose_size(5, 2))
    radii = epsilon * np.array([0.1, 0.25, 0.5, 1, 1.5, 2.5])[:: choose_size(1, 3)]
    seconds, model = measure_time(tuned_class(epsilon, penalties, train_epsilons=radii).fit, X, y)
    search = GridSearchCV(estimator_class(), {"ridge_alpha": penalties, "epsilon": radii}, scoring=scorer)
    search_seconds = measure_time(search.fit, X, y).seconds
    index = search.cv_results_["params"].index(
        {"ridge_alpha": model.ridge_alpha_, "epsilon": model.train_epsilon_}
    )
    assert_allclose(search.cv_results_["mean_test_score"][index], search.best_score_, rtol=1e-3)
    return Comparison(name, X.shape, "Tuning, ℓ₂", seconds, "GridSearchCV", search_seconds)


@register_case("regressor", ["diamonds", "grants", "ames", "pd_speech"])
def compare_regressor_with_ridge(name):
    X, y = load_real_table(name)
    ridge_seconds = measure_time(Ridge().fit, X, y).seconds
    for norm, norm_name in NORM_NAMES.items():
        seconds, model = measure_time(AdversarialRegressor(compute_radius(X, y, norm), norm=norm).fit, X, y)
        assert model.dual_gap_ <= 1e-8
        yield Comparison(name, X.shape, f"One fit, {norm_name}", seconds, "Ridge", ridge_seconds)


@register_case("regressor/conic")
def compare_regressor_with_cvxpy():
    import cvxpy as cp

    X, y = make_correlated_table(*choose_size((2000, 100), (100, 10)))
    for norm, norm_name in NORM_NAMES.items():
        epsilon = compute_radius(X, y, norm)

        def solve_conic_problem(norm=norm, epsilon=epsilon):
            coef, intercept = cp.Variable(X.shape[1]), cp.Variable()
            errors = cp.abs(y - X @ coef - intercept) + epsilon * cp.norm(coef, 2 if norm == 2 else 1)
            return cp.Problem(cp.Minimize(cp.sum(cp.square(errors)) / len(y))).solve(cp.CLARABEL)

        seconds, model = measure_time(AdversarialRegressor(epsilon, norm=norm).fit, X, y)
        conic_seconds, objective = measure_time(solve_conic_problem)
        assert_allclose(adversarial_mse(model, X, y), objective, rtol=1e-6)
        yield Comparison(
            "synthetic", X.shape, f"One fit, {norm_name}", seconds, "CVXPY with Clarabel", conic_seconds
        )


@register_case("regressor/tuning")
def compare_regressor_tuning():
    X, y = load_real_table("ames")
    epsilon = compute_radius(X, y)
    scorer = adversarial_scorer(epsilon)
    yield compare_with_grid_search(
        "ames", X, y, AdversarialRegressorCV, AdversarialRegressor, epsilon, scorer
    )


@register_case("classifier", ["breast_cancer", "digits", "diamonds", "ames", "pd_speech"])
def compare_classifier_with_logistic_regression(name):
    X, y = load_classification_table(name)
    n_classes = y.max() + 1
    peer_seconds = time_logistic_regression(X, y)
    for norm, norm_name in NORM_NAMES.items():
        seconds, model = measure_time(
            AdversarialClassifier(compute_class_radius(X, y, norm), norm=norm).fit, X, y
        )
        assert model.dual_gap_ <= (1e-8 if n_classes == 2 else 1e-5)
        task = f"One fit, {n_classes} classes, {norm_name}"
        yield Comparison(name, X.shape, task, seconds, "LogisticRegression", peer_seconds)


@register_case("classifier/tuning")
def compare_classifier_tuning():
    X, y = load_classification_table("pd_speech")
    epsilon = compute_class_radius(X, y, 2)

    def score_adversarial_log_loss(model, X, y):
        margins = (2 * y - 1) * model.decision_function(X) - epsilon * np.linalg.norm(model.coef_)
        return -np.mean(np.logaddexp(0, -margins))

    classes = AdversarialClassifierCV, AdversarialClassifier
    yield compare_with_grid_search("pd_speech", X, y, *classes, epsilon, score_adversarial_log_loss)
