"""Literal refits that share no code with the library, in float64 and in high precision."""

import mpmath
import numpy as np
import scipy.linalg
from scipy.optimize import brentq
from threadpoolctl import ThreadpoolController

from fastadv import cv_path

C0 = np.sqrt(2 / np.pi)


def make_data(n, d, seed=0, unlabeled=0, noise=1.0):
    """Return X, with correlated and uncentered columns, and y, whose last ``unlabeled`` values are NaN."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n + unlabeled, d)) @ (np.eye(d) + rng.normal(size=(d, d)) / np.sqrt(8 * d))
    X += rng.normal(size=d)
    y = X @ rng.normal(size=d) * 2 / np.sqrt(d) + 3 + noise * rng.normal(size=len(X))
    y[n:] = np.nan
    return X, y


def make_random_covariance(d, seed=0, rank=None):
    root = np.random.default_rng(seed).normal(size=(d, rank or 2 * d))
    return root @ root.T / root.shape[1]


def solve_shrinkage(coef, eigenvalues, epsilon, noise_var):
    """Return stage 2's root α by Brent's method, for ``coef`` in the eigenbasis of the covariance."""
    if epsilon == 0:
        return 0.0
    if epsilon * C0 * np.sqrt(eigenvalues @ coef**2 + noise_var) >= np.linalg.norm(eigenvalues * coef):
        return np.inf

    def compute_root_residual(log_alpha):
        alpha = np.exp(log_alpha)
        v = coef / (eigenvalues + alpha)
        u = np.sqrt(noise_var + alpha**2 * eigenvalues @ v**2) / np.linalg.norm(eigenvalues * v)
        return log_alpha - np.log(epsilon * u * (C0 * u + epsilon) / (u + C0 * epsilon))

    return (
        0.0
        if compute_root_residual(-120) >= 0
        else np.exp(brentq(compute_root_residual, -120, 120, xtol=1e-14, rtol=1e-15))
    )


def _center(X, w, intercept):
    if not intercept:
        return X, np.zeros(X.shape[1:])
    first = X[w.argmax()]
    mean = w @ (X - first) / w.sum()
    return X - first - mean, first + mean


def _compute_svd(X, w):
    U, s, Vt = np.linalg.svd(X * np.sqrt(w)[:, None], full_matrices=False)
    is_nonzero = s > 1e-13 * s[0]
    return U[:, is_nonzero], s[is_nonzero], Vt[is_nonzero]


def fit(X, y, w, penalty, epsilon, noise_var, covariance, intercept):
    """Fit both stages against an ℓ₂ ball. Return the coefficients θ, the intercept and the shrinkage α."""
    labeled = ~np.isnan(y)
    centered, mean = _center(X[labeled], w[labeled], intercept)
    labels, label_mean = _center(y[labeled], w[labeled], intercept)
    U, s, Vt = _compute_svd(centered, w[labeled])
    clean = Vt.T @ (s / (s**2 + penalty) * (U.T @ (labels * np.sqrt(w[labeled]))))
    if epsilon == 0:
        return clean, label_mean - mean @ clean, 0.0
    all_centered, overall_mean = _center(X, w, intercept)
    if isinstance(covariance, np.ndarray):
        eigenvalues, basis = np.linalg.eigh(covariance)
        eigenvalues = np.where(eigenvalues > 1e-13 * eigenvalues[-1], eigenvalues, 0)
    elif covariance == "identity":
        eigenvalues, basis = np.ones(len(clean)), np.eye(len(clean))
    else:
        _, s, Vt = _compute_svd(all_centered, w)
        eigenvalues, basis = s**2 / w.sum(), Vt.T
    basis, eigenvalues = basis[:, eigenvalues > 0], eigenvalues[eigenvalues > 0]
    alpha = solve_shrinkage(clean @ basis, eigenvalues, epsilon, noise_var)
    robust = basis @ (eigenvalues / (eigenvalues + alpha) * (clean @ basis))
    return robust, label_mean - mean @ clean + overall_mean @ (clean - robust), alpha


@mpmath.workdps(80)
def fit_in_high_precision(X, y, w, penalty, epsilon, noise_var, covariance, intercept):
    """Run ``fit`` in 80 digits, for an empirical or identity Σ. A penalty of 0 is replaced by 1e-40."""
    labeled = ~np.isnan(y)
    X, y, w = (np.vectorize(mpmath.mpf, otypes=[object])(a) for a in (X, np.nan_to_num(y), w))
    centered, mean = _center(X[labeled], w[labeled], intercept)
    labels, label_mean = _center(y[labeled], w[labeled], intercept)
    scatter = mpmath.matrix((centered.T * w[labeled]) @ centered) + (penalty or 1e-40) * mpmath.eye(
        X.shape[1]
    )
    clean = np.array(list(mpmath.lu_solve(scatter, list(centered.T @ (w[labeled] * labels)))))
    all_centered, overall_mean = _center(X, w, intercept)
    sigma = np.eye(len(clean)) if covariance == "identity" else (all_centered.T * w) @ all_centered / w.sum()
    eigenvalues, basis = mpmath.eigsy(mpmath.matrix(sigma))
    eigenvalues, basis = np.maximum(np.array(list(eigenvalues)), 1e-70), np.array(basis.tolist())
    alpha = solve_shrinkage((clean @ basis).astype(float), eigenvalues.astype(float), epsilon, noise_var)
    robust = basis @ (eigenvalues / (eigenvalues + alpha) * (clean @ basis)) if epsilon else clean
    return robust, label_mean - mean @ clean + overall_mean @ (clean - robust), alpha


def _solve(matrix, rhs):
    if matrix.dtype != object:
        return np.linalg.solve(matrix, rhs)
    return np.array(list(mpmath.lu_solve(mpmath.matrix(matrix), list(rhs)))) if len(rhs) else rhs


def _solve_lasso(B, clean, thresholds, signs):
    """Minimize ½(θ − b)ᵀB(θ − b) + Σ thresholdsᵢ|θᵢ| by Murty's rule: pivot on the first violation."""
    for _ in range(10_000):
        is_active, coef = (signs != 0) | (thresholds == 0), clean * 0
        coef[is_active] = _solve(B[np.ix_(is_active, is_active)], (B @ clean - thresholds * signs)[is_active])
        gradient = B @ (clean - coef)
        violations = np.flatnonzero(np.where(is_active, signs * coef < 0, np.abs(gradient) > thresholds))
        if not violations.size:
            return coef
        signs[violations[0]] = 0 if is_active[violations[0]] else 1 if gradient[violations[0]] > 0 else -1
    raise AssertionError("the reference lasso cycles")


def make_threat_fitter(D, norm, precise=False):
    """Return a function like ``fit`` for the threat D (radii or directions), from the normal equations."""
    radii, D = D, np.diag(D) if np.ndim(D) == 1 else D
    to_working_precision = np.vectorize(mpmath.mpf, otypes=[object]) if precise else np.asarray

    @mpmath.workdps(80)
    def fit(X, y, w, penalty, epsilon, noise_var, covariance, intercept):
        labeled, eye, threat_matrix = ~np.isnan(y), np.eye(X.shape[1]), to_working_precision(D)
        X, y, w = to_working_precision(X), to_working_precision(np.nan_to_num(y)), to_working_precision(w)
        centered, mean = _center(X[labeled], w[labeled], intercept)
        labels, label_mean = _center(y[labeled], w[labeled], intercept)
        coef = clean = _solve(
            (centered.T * w[labeled]) @ centered + penalty * eye, centered.T @ (w[labeled] * labels)
        )
        all_centered, overall_mean = _center(X, w, intercept)
        B = ((all_centered.T * w) @ all_centered + penalty * eye) / w.sum()
        B = (
            to_working_precision(covariance)
            if isinstance(covariance, np.ndarray)
            else to_working_precision(eye)
            if covariance == "identity"
            else B
        )
        signs, alpha = np.zeros(len(clean)), 0.0

        def solve_stage2(multiplier):
            if norm == 2:
                return _solve(B + multiplier * (threat_matrix.T @ threat_matrix), B @ clean)
            return _solve_lasso(B, clean, multiplier * epsilon * to_working_precision(radii), signs)

        def compute_root_residual(log_multiplier):
            coef = solve_stage2(np.exp(log_multiplier))
            s, N = (
                np.sqrt(float((coef - clean) @ B @ (coef - clean)) + noise_var),
                epsilon * compute_dual_norm(coef),
            )
            multiplier = s * (C0 * s + N) / (s + C0 * N)
            return log_multiplier - np.log(multiplier * epsilon**2 / N if norm == 2 else multiplier)

        def compute_dual_norm(coef):
            return np.linalg.norm((threat_matrix @ coef).astype(float), 2 if norm == 2 else 1)

        if epsilon:
            upper_bound = (
                np.log(epsilon**2) + (70 if precise else 13)
                if norm == 2
                else np.log(3 * np.sqrt(float(clean @ B @ clean) + noise_var))
            )
            if (
                norm == 2 and compute_root_residual(upper_bound) < 0
            ):  # immune: θ is confined to D's null space
                rows = D[D.any(axis=1)]
                null = to_working_precision(
                    scipy.linalg.null_space(rows / np.linalg.norm(rows, axis=1, keepdims=True))
                )
                coef, alpha = null @ _solve(null.T @ B @ null, null.T @ B @ clean) + 0 * clean, np.inf
            else:
                step = 40 if norm == 2 else 3
                while compute_root_residual(upper_bound - step) > 0:
                    upper_bound -= step
                alpha = np.exp(
                    brentq(compute_root_residual, upper_bound - step, upper_bound, xtol=1e-14, rtol=1e-15)
                )
                coef = solve_stage2(alpha)
                alpha = alpha if compute_dual_norm(coef) else np.inf
        return coef, label_mean - mean @ clean + overall_mean @ (clean - coef), alpha

    fit.compute_dual_norm = lambda coef: np.linalg.norm(
        (to_working_precision(D) @ coef).astype(float), 2 if norm == 2 else 1
    )
    return fit


# The matrices are small, and BLAS threads would only compete with the other test process for the cores.
@ThreadpoolController().wrap(limits=1, user_api="blas")
def refits(
    X, y, penalties, epsilons, *, splits=None, covariance="empirical", noise_var=None, fit_intercept=True,
    sample_weight=None, fit=fit,
):  # fmt: skip
    """Return the expected attributes of ``cv_path``'s result. The default splits are leave-one-out."""
    w = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, dtype=float)
    labeled = np.flatnonzero(~np.isnan(y))
    splits = splits or [(np.delete(np.arange(len(y)), j), np.array([j])) for j in labeled]
    splits = [(train[w[train] > 0], test[~np.isnan(y[test])]) for train, test in splits]
    tested = np.concatenate([test for _, test in splits])

    def predict_held_out(penalty, epsilon, variance):
        rows = []
        for train, test in splits:
            coef, intercept, alpha = fit(
                X[train], y[train], w[train], penalty, epsilon, variance, covariance, fit_intercept
            )
            dual_norm = (
                fit.compute_dual_norm(coef)
                if hasattr(fit, "compute_dual_norm")
                else np.linalg.norm(coef.astype(float))
            )
            dual_norm = 0 if alpha == np.inf else dual_norm
            rows += [(X[j] @ coef + intercept, dual_norm, alpha) for j in test]
        return np.array(rows, dtype=float).reshape(-1, 3).T

    def compute_mean(values):
        return np.average(values, axis=0, weights=w[tested])

    variances = [
        compute_mean((y[tested] - predict_held_out(a, 0, 0)[0]) ** 2) if noise_var is None else noise_var
        for a in penalties
    ]
    table = [[predict_held_out(a, e, v) for e in epsilons] for a, v in zip(penalties, variances, strict=True)]
    predictions, norms, shrinkages = np.transpose(table, (2, 3, 0, 1))
    errors, order = np.abs(y[tested, None, None] - predictions), np.argsort(tested)
    return {
        "loss": compute_mean((errors + np.asarray(epsilons) * norms) ** 2),
        "clean_loss": compute_mean(errors**2),
        "noise_vars": np.array(variances),
        "predictions": predictions[order],
        "coef_norms": norms[order],
        "shrinkages": shrinkages[order],
    }


def assert_path_equals(path, expected, rtol):
    for name, expected_values in expected.items():
        # A prediction is a label minus a residual, so even a zero prediction has their rounding error.
        atol = rtol * np.median(np.abs(expected_values)) + 1e-13 * np.sqrt(path.clean_loss.min())
        atol = atol if name == "predictions" else 0
        np.testing.assert_allclose(getattr(path, name), expected_values, rtol=rtol, atol=atol, err_msg=name)


def assert_equals_refits(X, y, penalties, epsilons, rtol=1e-9, fit=fit, **options):
    path = cv_path(X, y, penalties, epsilons, per_sample=True, **options)
    options.pop("method", None)
    assert_path_equals(path, refits(X, y, penalties, epsilons, fit=fit, **options), rtol)
    return path
