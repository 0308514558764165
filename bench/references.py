"""The peers that fastadv is timed against, and independent checks of its fitted models."""

import numpy as np
from measurement import measure_time
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV
from workloads import make_penalty_grid

from fastadv import TwoStageRegressorCV

MEAN_ABS_NORMAL = np.sqrt(2 / np.pi)
# The largest relative violation of an optimality condition. A wrong model violates it by about 1.
OPTIMALITY_RTOL = 1e-6
# Checking every one of a thousand targets would take longer than the fit.
MAX_CHECKED_TARGETS = 5


def time_ridge_cv(X, y):
    """Return the `Timing` of `RidgeCV` over 50 penalties for each target, in its faster `gcv_mode`."""
    options = {"alphas": make_penalty_grid(len(y)), "alpha_per_target": y.ndim == 2}
    timings = [measure_time(RidgeCV(gcv_mode=mode, **options).fit, X, y) for mode in ("eigen", "svd")]
    return min(timings, key=lambda timing: timing.seconds)


def time_two_stage(X, y, groups=None, **options):
    """Return the `Timing` of `TwoStageRegressorCV(**options).fit`, after checking the fitted model."""
    timing = measure_time(TwoStageRegressorCV(**options).fit, X, y, groups=groups)
    check_two_stage(timing.result, X, y)
    return timing


def check_two_stage(model, X, y):
    """Assert that both stages of `model`, fitted with `standardize=False`, are optimal for X and y."""
    Y = y.reshape(len(y), -1)
    for target in range(min(Y.shape[1], MAX_CHECKED_TARGETS)):
        fitted = {
            name: getattr(model, f"{name}_")[target] if y.ndim == 2 else getattr(model, f"{name}_")
            for name in ("clean_coef", "coef", "ridge_alpha", "epsilon", "noise_var", "shrinkage")
        }
        is_labeled = ~np.isnan(Y[:, target])
        X_labeled = X if is_labeled.all() else X[is_labeled]
        check_ridge(X_labeled, Y[is_labeled, target], fitted["clean_coef"], fitted["ridge_alpha"])
        check_stage2(model, X if np.all(model.uses_pool_) else X_labeled, **fitted)


def check_ridge(X, y, coef, ridge_alpha):
    """Assert that `coef` solves the normal equations of ridge regression with an intercept."""
    residuals = y - X @ coef
    gradient = (residuals - residuals.mean()) @ X - ridge_alpha * coef
    assert np.linalg.norm(gradient) <= OPTIMALITY_RTOL * np.linalg.norm((y - y.mean()) @ X)


def check_stage2(model, X, clean_coef, coef, ridge_alpha, epsilon, noise_var, shrinkage):
    """Assert that `coef` is a stationary point of s² + 2c₀sN + N², in the notation of docs/method.md."""

    def multiply_by_b(vector):
        if not isinstance(model.covariance, str):
            return model.covariance @ vector
        predictions = X @ vector
        is_ball = model.threat is None and model.norm == 2
        return ((predictions - predictions.mean()) @ X + (0 if is_ball else ridge_alpha) * vector) / len(X)

    threat = epsilon * (np.ones_like(coef) if model.threat is None else model.threat)
    multiply_by_threat = np.multiply if threat.ndim == 1 else np.matmul
    sensitivity = multiply_by_threat(threat, coef)
    if epsilon == 0:
        assert_allclose(coef, clean_coef, atol=OPTIMALITY_RTOL * np.abs(clean_coef).max())
        return
    gradient = multiply_by_b(clean_coef - coef)
    residual_std = np.sqrt((clean_coef - coef) @ gradient + noise_var)
    max_shift = np.linalg.norm(sensitivity, 2 if model.norm == 2 else 1)
    multiplier = (MEAN_ABS_NORMAL * residual_std + max_shift) / (
        1 + MEAN_ABS_NORMAL * max_shift / residual_std
    )
    if model.norm != 2:
        zero_subgradient = np.clip(gradient / multiplier, -threat, threat)
        subgradient = np.where(coef == 0, zero_subgradient, threat * np.sign(coef))
    elif np.isfinite(shrinkage):
        subgradient = multiply_by_threat(threat.T, sensitivity) / max_shift
    else:  # An immune model has N = 0, where the subgradients are Dᵀu for any ‖u‖ ≤ 1.
        assert max_shift <= OPTIMALITY_RTOL * np.linalg.norm(multiply_by_threat(threat, clean_coef))
        unscaled = gradient / threat if threat.ndim == 1 else np.linalg.lstsq(threat.T, gradient)[0]
        subgradient = multiply_by_threat(threat.T, unscaled) / max(multiplier, np.linalg.norm(unscaled))
    violation = np.linalg.norm(gradient - multiplier * subgradient)
    assert violation <= OPTIMALITY_RTOL * np.linalg.norm(multiply_by_b(clean_coef))
