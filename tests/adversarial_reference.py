"""Test data for adversarial regression, with a reference objective and a CVXPY reference solver."""

import warnings

import numpy as np
from conic import load_cvxpy


def make_regression_data(n_rows, n_features, kind="gaussian", seed=0):
    """Generate X of shape (n_rows, n_features) and y. ``kind`` selects correlated features or the noise
    level.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    if kind == "spectra":
        peaks = np.exp(-((np.linspace(0, 1, n_features) - rng.random((10, 1))) ** 2) / 0.02)
        X = rng.random((n_rows, 10)) @ peaks + 1e-5 * X
    noise = {"exact": 0, "low noise": 0.003}.get(kind, 0.5)
    return X, X @ rng.normal(size=n_features) / np.sqrt(n_features) + 1 + noise * rng.normal(size=n_rows)


def compute_epsilon_max(X, y, norm, weight=None, fit_intercept=True):
    """Compute the smallest attack radius at which all coefficients are zero."""
    weight = np.ones(len(y)) if weight is None else weight
    if fit_intercept:
        heaviest_row = weight.argmax()
        X, y = X - X[heaviest_row], y - y[heaviest_row]
        y = y - np.average(y, weights=weight)
    return np.linalg.norm((weight * y) @ X, norm) / (weight @ np.abs(y))


def get_threat_matrix(model, X):
    threat = np.ones(X.shape[1]) if model.threat is None else model.threat
    return np.diag(threat) if threat.ndim == 1 else threat


def compute_objective(model, X, y, weight, coef, intercept):
    max_shift = model.epsilon * np.linalg.norm(
        get_threat_matrix(model, X) @ coef, 2 if model.norm == 2 else 1
    )
    return weight @ (np.abs(y - X @ coef - intercept) + max_shift) ** 2 + model.ridge_alpha * coef @ coef


def solve_with_clarabel(model, X, y, weight):
    cp = load_cvxpy()
    scaled_threat, intercept = model.epsilon * get_threat_matrix(model, X), cp.Variable()
    # Rescale the variables, because Clarabel fails on radii of 1e7.
    scales = 1 / np.abs(scaled_threat).max(0).clip(1)
    coef = cp.multiply(scales, cp.Variable(X.shape[1]))
    max_shift = cp.norm(scaled_threat @ coef, 2 if model.norm == 2 else 1)
    attacked_error = cp.abs(y - X @ coef - intercept * float(model.fit_intercept)) + max_shift
    loss = weight @ cp.square(attacked_error) + model.ridge_alpha * cp.sum_squares(coef)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # any point that it returns is an upper bound
        cp.Problem(cp.Minimize(loss / np.median(weight) / len(y))).solve(
            cp.CLARABEL, tol_gap_abs=1e-14, tol_gap_rel=1e-11, tol_feas=1e-11
        )
    return coef.value, float(intercept.value or 0) * model.fit_intercept
