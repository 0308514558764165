"""The adversarial risk of a fit, given its limiting error and norm, and the minimum risk of any linear model.

If the clean residual is Gaussian with variance s², and the attack shifts each prediction by N = ε‖θ‖, then
the risk is s² + 2c₀Ns + N², where c₀ = √(2/π). Matrices have shape (n_eigenvalues, n_points).
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastadv._backend.parallel import ParallelExecutor
from fastadv._two_stage.shrinkage import MEAN_ABS_NORMAL, solve_shrinkages
from fastadv._types import Array, Matrix, Vector
from fastadv.theory._arguments import Population, evaluate_in_batches


class FitMoments(NamedTuple):
    """The limiting error and norm of the fitted coefficients θ."""

    error_sq: Vector  # (θ − θ₀)ᵀΣ(θ − θ₀)
    norm_sq: Vector
    # error_sq − θ₀ᵀΣθ₀, computed separately because the subtraction cancels when θ is small.
    error_change: Vector


def compute_filter_factors(penalty: Vector, eigenvalues: Vector) -> tuple[Matrix, Matrix]:
    """Return the filter factors μ/(μ + penalty) of the eigenvalues μ, and their complements to 1.

    Both have shape (n_eigenvalues, n_points).
    """
    ratio = penalty / eigenvalues[:, None]
    filter_factors = 1 / (1 + ratio)
    complements = 1 / (1 + 1 / ratio)
    return filter_factors, complements


def compute_shrunk_moments(
    eigenvalues: Vector, signal: Matrix, filter_factors: Matrix, complements: Matrix
) -> FitMoments:
    """Compute the moments of θᵢ = filter_factorsᵢ·θ₀ᵢ, where ``signal`` is θ₀ᵢ².

    ``complements`` is 1 − ``filter_factors``.
    """
    explained = eigenvalues[:, None] * signal
    errors: Matrix = explained * complements * complements
    squares: Matrix = signal * filter_factors * filter_factors
    # This uses 1 − complement² = filter_factor·(1 + complement).
    error_reductions: Matrix = explained * filter_factors * (1 + complements)
    return FitMoments(errors.sum(axis=0), squares.sum(axis=0), -error_reductions.sum(axis=0))


def compute_shrinkage(coef_sq: Matrix, epsilon: Vector, noise_var: Vector, eigenvalues: Vector) -> Vector:
    """Compute the shrinkage α of stage 2 from the squared stage-1 coefficients ``coef_sq``."""
    return solve_shrinkages(np.sqrt(coef_sq).T, epsilon, noise_var, eigenvalues)


def compute_attack_cost(shift: Array, clean_error: Array) -> Array:
    """Compute the increase in risk, 2c₀Ns + N², for N = ``shift`` and s² = ``clean_error``."""
    mean_abs_error = MEAN_ABS_NORMAL * np.sqrt(clean_error)
    return shift * (2 * mean_abs_error + shift)


def _compute_fit_attack_cost(fit: FitMoments, epsilon: Vector, noise_var: Vector) -> Vector:
    shift = epsilon * np.sqrt(fit.norm_sq)
    cost = compute_attack_cost(shift, fit.error_sq + noise_var)
    return np.where(epsilon > 0, cost, 0)  # zero even if the norm is infinite


def _compute_min_risk_batch(
    population: Population, epsilon: Vector, signal_norm: Vector, noise_var: Vector
) -> list[Vector]:
    eigenvalues = population.eigenvalues
    signal = population.compute_signal(signal_norm)
    shrinkage = compute_shrinkage(signal, epsilon, noise_var, eigenvalues)
    filter_factors, complements = compute_filter_factors(shrinkage, eigenvalues)
    optimum = compute_shrunk_moments(eigenvalues, signal, filter_factors, complements)
    cost = _compute_fit_attack_cost(optimum, epsilon, noise_var)
    return [optimum.error_sq + cost, optimum.error_change + cost]


def compute_min_risk(
    population: Population, epsilon: Array, signal_norm: Array, noise_var: Array, workers: ParallelExecutor
) -> list[Array]:
    """Compute the minimum risk of any linear model, minus σ² and minus the risk of θ = 0 (two arrays)."""
    return evaluate_in_batches(
        partial(_compute_min_risk_batch, population),
        [epsilon, signal_norm, noise_var],
        n_results=2,
        workers=workers,
        entries_per_point=len(population.eigenvalues),
    )


def compute_limit_fields(
    fit: FitMoments,
    epsilon: Vector,
    noise_var: Vector,
    min_risk_minus_noise: Vector,
    min_risk_minus_null: Vector,
) -> list[Vector]:
    """Compute the fields of a ``Limit``, given the two results of ``compute_min_risk``."""
    cost = _compute_fit_attack_cost(fit, epsilon, noise_var)
    risk_minus_noise = fit.error_sq + cost
    risk_minus_null = fit.error_change + cost
    # Subtracting the baseline that is closer to the minimum risk minimizes cancellation.
    is_noise_closer = min_risk_minus_noise < -min_risk_minus_null
    excess = np.where(
        is_noise_closer, risk_minus_noise - min_risk_minus_noise, risk_minus_null - min_risk_minus_null
    )
    return [fit.error_sq, fit.norm_sq, risk_minus_noise + noise_var, np.maximum(excess, 0)]
