"""Synthetic classification data, the adversarial objective, and its minimum computed by CVXPY.

The rows of ``perturbations`` (n_directions, n_features) are the attack's directions, scaled by epsilon.
"""

import numpy as np
import pytest
from conic import load_cvxpy
from scipy.special import logsumexp

each_norm = pytest.mark.parametrize("norm", [2, np.inf])
each_count = pytest.mark.parametrize("n_classes", [2, 3])


def make_classes(n_samples, n_features, n_classes=2, kind="noisy", seed=0):
    """Return X and y with balanced Gaussian classes. ``kind`` is "noisy", "separable" or "collinear"."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_samples) % n_classes
    centers = rng.normal(size=(n_classes, n_features)) * (4 if kind == "separable" else 0.7)
    X = centers[y] + rng.normal(size=(n_samples, n_features)) + rng.normal(size=(n_samples, 1)) + 1
    if kind == "collinear":
        X[:, 1], X[:, 2], X[:, 3] = X[:, 0], X[:, 4] - X[:, 5], 7.0
    return X, y


def compute_margins(model, X, y, perturbations):
    """Return each class's worst-case score minus the true class's score, shape (n_samples, n_classes)."""
    coef, intercept = model.coef_, model.intercept_
    if len(coef) == 1:
        coef, intercept = np.vstack([0 * coef, coef]), np.append(0, intercept)
    scores = X @ coef.T + intercept
    shifts = np.linalg.norm((coef[:, None] - coef) @ perturbations.T, 2 if model.norm == 2 else 1, axis=2)
    return scores - scores[np.arange(len(y)), y, None] + shifts[y]


def compute_objective(model, X, y, perturbations, weight=1.0):
    """Return the weighted adversarial log loss of ``model`` plus its ridge penalty."""
    losses = logsumexp(compute_margins(model, X, y, perturbations), axis=1)
    return np.sum(weight * losses) + model.ridge_alpha / 2 * np.sum(model.coef_**2)


def compute_conic_minimum(model, X, y, perturbations, weight=1.0):
    """Return the minimum of the objective for the parameters of ``model``, computed by Clarabel."""
    n_classes, dual_norm = y.max() + 1, 2 if model.norm == 2 else 1
    weight = np.broadcast_to(weight, len(y))
    # Clarabel needs columns of similar scale to reach its tolerance.
    X = X - model.fit_intercept * X.mean(0)
    cp = load_cvxpy()
    coef = cp.Variable((1 if n_classes == 2 else n_classes, X.shape[1])) @ np.diag(1 / (1 + X.std(0)))
    intercept = cp.Variable(coef.shape[0]) * float(model.fit_intercept)
    if n_classes == 2:
        margin = cp.multiply(2 * y - 1, X @ coef[0] + intercept[0]) - cp.norm(
            perturbations @ coef[0], dual_norm
        )
        total = weight @ cp.logistic(-margin)
    else:
        total = 0
        for true_class in range(n_classes):
            differences = [
                (coef[k] - coef[true_class], intercept[k] - intercept[true_class])
                for k in range(n_classes)
                if k != true_class
            ]
            logits = [
                X[y == true_class] @ coef_difference
                + offset
                + cp.norm(perturbations @ coef_difference, dual_norm)
                for coef_difference, offset in differences
            ]
            stacked = cp.vstack([np.zeros(np.sum(y == true_class)), *logits])
            total += weight[y == true_class] @ cp.log_sum_exp(stacked, axis=0)
    problem = cp.Problem(cp.Minimize(total + model.ridge_alpha / 2 * cp.sum_squares(coef)))
    return problem.solve(cp.CLARABEL)


def assert_optimal(model, X, y, perturbations, weight=1.0):
    """Assert that the objective matches the conic solver's, and that ``dual_gap_`` bounds the difference."""
    actual, expected = (
        compute_objective(model, X, y, perturbations, weight),
        compute_conic_minimum(model, X, y, perturbations, weight),
    )
    assert model.dual_gap_ <= (1e-8 if len(model.classes_) == 2 else 1e-5)
    assert -2e-7 <= (actual - expected) / max(actual, 1) <= model.dual_gap_ + 2e-7
