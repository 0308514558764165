"""The limits of ridge regression and of two-stage training, and the penalty that minimizes their risk.

In the limit, ridge regression on a sample with the penalty λ has the bias of ridge regression on the
population with a larger effective penalty κ. For Σ = I, κ follows from the Stieltjes transform of the
Marchenko–Pastur law. Stage 1 gives the ridge coefficients b, and stage 2 shrinks them further with the
parameter α. docs/theory.md has the formulas.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fastadv._backend.parallel import ParallelExecutor
from fastadv._types import Array, Indices, Matrix, Vector
from fastadv.theory._arguments import Population, check_arguments, evaluate_in_batches
from fastadv.theory._results import Limit, TwoStageLimit
from fastadv.theory._risk import (
    FitMoments,
    compute_filter_factors,
    compute_limit_fields,
    compute_min_risk,
    compute_shrinkage,
    compute_shrunk_moments,
)

# At λ = 0 and γ near 1, each step only halves κ, and γ − 1 has 53 bits. Each decade of the eigenvalue range
# adds a few steps.
_MAX_NEWTON_STEPS = 1000
_NEWTON_RTOL = 1e-14  # a smaller relative decrease of κ is rounding error


def _compute_discriminant_root(gamma: Array, lam: Array) -> Array:
    """Compute √((1 − γ + λ)² + 4γλ) as a sum of two squares, which avoids cancellation."""
    return np.hypot(1 - gamma - lam, 2 * np.sqrt(lam))


def _compute_stieltjes(gamma: Array, lam: Array) -> Array:
    # The positive root of γλm² + (1 − γ + λ)m = 1, in the form that avoids cancellation.
    linear = 1 - gamma + lam
    discriminant_root = _compute_discriminant_root(gamma, lam)
    if_positive = 2 / (discriminant_root + linear)
    if_negative = (discriminant_root - linear) / (2 * gamma * lam)
    return np.where(linear >= 0, if_positive, if_negative)


def stieltjes(gamma: ArrayLike, lam: ArrayLike) -> Array:
    """Compute the Stieltjes transform m(−λ) of the Marchenko–Pastur law.

    Parameters
    ----------
    gamma : float or array-like
        The ratio d/n of features to labeled rows.
    lam : float or array-like
        The penalty λ, which is not negative. It broadcasts with ``gamma``.

    Returns
    -------
    float or ndarray
        The limit of tr (XᵀX/n + λI)⁻¹ / d for Σ = I. It is infinite at λ = 0 when γ ≥ 1.

    Examples
    --------
    >>> from fastadv.theory import stieltjes
    >>> stieltjes([0.5, 2.0], 0.0)
    array([ 2., inf])
    """
    ratio, penalty = check_arguments(gamma=gamma, lam=lam)
    with np.errstate(all="ignore"):
        return _compute_stieltjes(ratio, penalty)[()]


def stieltjes_derivative(gamma: ArrayLike, lam: ArrayLike) -> Array:
    """Compute the derivative m′(z) of the Stieltjes transform at z = −λ.

    Parameters
    ----------
    gamma : float or array-like
        The ratio d/n of features to labeled rows.
    lam : float or array-like
        The penalty λ, which is not negative. It broadcasts with ``gamma``.

    Returns
    -------
    float or ndarray
        The limit of tr (XᵀX/n + λI)⁻² / d for Σ = I. It is positive.

    Examples
    --------
    >>> from fastadv.theory import stieltjes_derivative
    >>> stieltjes_derivative([0.5, 2.0], 0.0)
    array([ 8., inf])
    """
    ratio, penalty = check_arguments(gamma=gamma, lam=lam)
    with np.errstate(all="ignore"):
        transform = _compute_stieltjes(ratio, penalty)
        return transform * (1 + ratio * transform) / _compute_discriminant_root(ratio, penalty)


def _compute_residual_dof(gamma: Vector, filter_factors: Matrix, complements: Matrix) -> Vector:
    """Compute 1 − γ·mean(filter_factors²), which is zero at the interpolation threshold.

    The formula for γ < 2 avoids cancellation near that threshold.
    """
    one_minus_squares: Matrix = complements * (1 + filter_factors)  # 1 − filter_factors²
    near_threshold = 1 - gamma + gamma * one_minus_squares.mean(axis=0)
    scaled_squares: Matrix = gamma * filter_factors * filter_factors
    above_threshold = 1 - scaled_squares.mean(axis=0)
    return np.where(gamma < 2, near_threshold, above_threshold)


def _solve_effective_penalty(gamma: Vector, lam: Vector, eigenvalues: Vector) -> Vector:
    """Solve κ − λ = γκ·mean(μ/(μ + κ)) for the largest root κ, where μ are the ``eigenvalues``."""
    # With equal eigenvalues the equation is quadratic. Otherwise the root of that quadratic is an upper
    # bound, by Jensen's inequality.
    scale = eigenvalues.mean()
    scaled_lam = lam / scale
    linear = 1 - gamma - scaled_lam
    discriminant_root = _compute_discriminant_root(gamma, scaled_lam)
    # Of the two formulas for the root, use the one that avoids cancellation.
    if_positive = 2 * scaled_lam / (discriminant_root + linear)
    if_negative = (discriminant_root - linear) / 2
    penalty: Vector = scale * np.where(linear > 0, if_positive, if_negative)
    if len(eigenvalues) == 1:
        return penalty

    # The equation is convex, so the Newton iterates decrease monotonically to the root.
    for _ in range(_MAX_NEWTON_STEPS):
        filter_factors, complements = compute_filter_factors(penalty, eigenvalues)
        mean_product: Vector = (filter_factors * complements).mean(axis=0)
        numerator = lam + gamma * penalty * mean_product
        next_penalty = numerator / _compute_residual_dof(gamma, filter_factors, complements)
        is_decreasing = next_penalty < penalty * (1 - _NEWTON_RTOL)
        if not is_decreasing.any():
            return penalty
        penalty = np.where(is_decreasing, next_penalty, penalty)
    raise FloatingPointError("The effective penalty did not converge: the eigenvalues span too wide a range.")


def _compute_limits_batch(
    population: Population,
    apply_stage_two: bool,
    gamma: Vector,
    lam: Vector,
    epsilon: Vector,
    signal_norm: Vector,
    noise_var: Vector,
    *min_risks: Vector,
) -> list[Vector]:
    """Compute the fields of a ``TwoStageLimit`` for one batch. ``apply_stage_two=False`` gives ridge."""
    # In the eigenbasis of Σ, E bᵢ = filter_factorsᵢ·θ₀ᵢ and Var bᵢ = scaled_varianceᵢ / residual_dof.
    # Matrices have shape (n_eigenvalues, n_points).
    eigenvalues = population.eigenvalues
    eigenvalue_column = eigenvalues[:, None]
    gamma = gamma * population.rank_fraction
    signal = population.compute_signal(signal_norm)
    explained = eigenvalue_column * signal
    filter_factors, complements = compute_filter_factors(
        _solve_effective_penalty(gamma, lam, eigenvalues), eigenvalues
    )
    bias_sq: Matrix = explained * complements * complements
    residual_var = noise_var + bias_sq.sum(axis=0)
    variance_numerator: Matrix = gamma * filter_factors * residual_var * filter_factors
    scaled_variance = variance_numerator / (len(eigenvalue_column) * eigenvalue_column)
    # Without noise or bias the variance is zero, even at the interpolation threshold.
    residual_dof = np.where(residual_var > 0, _compute_residual_dof(gamma, filter_factors, complements), 1)

    shrinkage = np.zeros_like(gamma)
    if apply_stage_two:
        # Scaling b² and σ² by the same factor preserves α, and keeps b finite at the interpolation threshold.
        mean_sq: Matrix = residual_dof * filter_factors**2 * signal
        shrinkage = compute_shrinkage(
            mean_sq + scaled_variance, epsilon, residual_dof * noise_var, eigenvalues
        )
        stage_two_factors, stage_two_complements = compute_filter_factors(shrinkage, eigenvalues)
        complements = complements + filter_factors * stage_two_complements
        filter_factors = filter_factors * stage_two_factors
        scaled_variance = scaled_variance * stage_two_factors**2

    variance = np.where(scaled_variance > 0, scaled_variance / residual_dof, 0)
    variance_in_error = (eigenvalue_column * variance).sum(axis=0)
    mean = compute_shrunk_moments(eigenvalues, signal, filter_factors, complements)
    fit = FitMoments(
        error_sq=mean.error_sq + variance_in_error,
        norm_sq=mean.norm_sq + variance.sum(axis=0),
        error_change=mean.error_change + variance_in_error,
    )
    return [*compute_limit_fields(fit, epsilon, noise_var, *min_risks), shrinkage]


def _compute_limits(
    parameters: list[Array], population: Population, workers: ParallelExecutor, *, apply_stage_two: bool
) -> list[Array]:
    """Compute the fields of a ``TwoStageLimit`` at ``parameters`` = [γ, λ, ε, ‖θ₀‖, σ²]."""
    _, _, epsilon, signal_norm, noise_var = parameters
    min_risks = compute_min_risk(population, epsilon, signal_norm, noise_var, workers)
    return evaluate_in_batches(
        partial(_compute_limits_batch, population, apply_stage_two),
        [*parameters, *min_risks],
        n_results=5,
        workers=workers,
        entries_per_point=len(population.eigenvalues),
    )


def ridge(
    gamma: ArrayLike,
    lam: ArrayLike,
    epsilon: ArrayLike = 0.0,
    *,
    signal_norm: ArrayLike = 1.0,
    noise_var: ArrayLike = 1.0,
    eigenvalues: ArrayLike | None = None,
    signal_shares: ArrayLike | None = None,
    n_threads: int | None = None,
    verbose: bool = False,
) -> Limit:
    """Compute the limit of ridge regression, evaluated under an attack that training ignores.

    Parameters
    ----------
    gamma : float or array-like
        The ratio d/n of features to labeled rows.
    lam : float or array-like
        The penalty, ``ridge_alpha / n``. Zero is the minimum-norm fit, and infinity the zero model.
    epsilon : float or array-like, default 0.0
        The attack's ℓ₂ radius.
    signal_norm : float or array-like, default 1.0
        The norm ‖θ₀‖ of the true coefficients.
    noise_var : float or array-like, default 1.0
        The noise variance σ². It broadcasts with the preceding numeric arguments.
    eigenvalues : array-like of shape (k,), optional
        The spectrum of Σ: each entry is an eigenvalue of multiplicity d/k. The default is Σ = I.
    signal_shares : array-like of shape (k,), optional
        How ‖θ₀‖² divides among the eigenvalues, up to a factor: ``(eigenvectors.T @ true_coef) ** 2``.
        The default is a uniform distribution.
    n_threads : int, optional
        The number of threads for large arrays. The default is the number of available cores.
    verbose : bool, default False
        Show a progress bar.

    Returns
    -------
    Limit
        The error, the norm and the risk, each in the arguments' broadcast shape.

    Examples
    --------
    Without a penalty the error peaks where there are as many features as rows:

    >>> from fastadv.theory import ridge
    >>> ridge([0.5, 1.0, 2.0], 0.0).error_sq
    array([1. , inf, 1.5])
    """
    parameters = check_arguments(
        gamma=gamma, lam=lam, epsilon=epsilon, signal_norm=signal_norm, noise_var=noise_var
    )
    population = Population.create(eigenvalues, signal_shares)
    workers = ParallelExecutor.create(n_threads, verbose)
    *fields, _ = _compute_limits(parameters, population, workers, apply_stage_two=False)
    return Limit(*fields)


def two_stage(
    gamma: ArrayLike,
    lam: ArrayLike,
    epsilon: ArrayLike,
    *,
    signal_norm: ArrayLike = 1.0,
    noise_var: ArrayLike = 1.0,
    eigenvalues: ArrayLike | None = None,
    signal_shares: ArrayLike | None = None,
    n_threads: int | None = None,
    verbose: bool = False,
) -> TwoStageLimit:
    """Compute the limit of two-stage adversarial training, when stage 2 knows Σ and the noise variance.

    Parameters
    ----------
    gamma : float or array-like
        The ratio d/n of features to labeled rows.
    lam : float or array-like
        The penalty, ``ridge_alpha / n``. Zero is the minimum-norm fit, and infinity the zero model.
    epsilon : float or array-like
        The attack's ℓ₂ radius.
    signal_norm : float or array-like, default 1.0
        The norm ‖θ₀‖ of the true coefficients.
    noise_var : float or array-like, default 1.0
        The noise variance σ². It broadcasts with the preceding numeric arguments.
    eigenvalues : array-like of shape (k,), optional
        The spectrum of Σ: each entry is an eigenvalue of multiplicity d/k. The default is Σ = I.
    signal_shares : array-like of shape (k,), optional
        How ‖θ₀‖² divides among the eigenvalues, up to a factor: ``(eigenvectors.T @ true_coef) ** 2``.
        The default is a uniform distribution.
    n_threads : int, optional
        The number of threads for large arrays. The default is the number of available cores.
    verbose : bool, default False
        Show a progress bar.

    Returns
    -------
    TwoStageLimit
        The error, the norm, the risk and the shrinkage, each in the arguments' broadcast shape.

    References
    ----------
    Yue Xing, "Adversarial Training with Generated Data in High-Dimensional Regression: An Asymptotic
    Study", Theorem 1, which treats Σ = I.

    Examples
    --------
    >>> from fastadv.theory import two_stage
    >>> limit = two_stage(gamma=2.0, lam=0.5, epsilon=0.3)
    >>> print(f"{limit.risk:.6f} {limit.shrinkage:.6f}")
    2.158604 0.500223
    """
    parameters = check_arguments(
        gamma=gamma, lam=lam, epsilon=epsilon, signal_norm=signal_norm, noise_var=noise_var
    )
    population = Population.create(eigenvalues, signal_shares)
    workers = ParallelExecutor.create(n_threads, verbose)
    fields = _compute_limits(parameters, population, workers, apply_stage_two=True)
    return TwoStageLimit(*fields)


# The initial grid of log₁₀(λ / mean eigenvalue), which covers the precision of float64.
_LOG_PENALTY_GRID = np.linspace(-16, 16, 65)
_REFINEMENT_FACTOR = 4  # each refinement divides the grid spacing by this
_GRID_OFFSETS = np.linspace(-1, 1, 2 * _REFINEMENT_FACTOR + 1)
_N_REFINEMENTS = 11  # gives a spacing of 1e-7, within which the risk is constant up to rounding
_TIE_RTOL = 2e-15  # risks within this relative tolerance are tied


def _find_first_minimum(risks: Matrix) -> Indices:
    """Return the index of the first entry in each row of ``risks`` that is minimal up to rounding."""
    minimum = risks.min(axis=1, keepdims=True)
    is_tied = risks <= minimum * (1 + _TIE_RTOL)
    return np.argmax(is_tied, axis=1)


def _search_penalty(
    limit: Callable[..., Limit],
    scale: float,
    gamma: Vector,
    epsilon: Vector,
    signal_norm: Vector,
    noise_var: Vector,
) -> list[Vector]:
    """Minimize the excess risk of ``limit`` over λ by repeated grid refinement around ``scale``."""

    def compute_excess_risk(log_penalties: Matrix) -> Matrix:
        limits = limit(
            gamma[:, None],
            scale * 10**log_penalties,
            epsilon[:, None],
            signal_norm=signal_norm[:, None],
            noise_var=noise_var[:, None],
        )
        return limits.excess_risk

    # All large penalties give the zero model, and a narrow minimum can lie just below that constant region.
    # Ties select the first grid point of the region, so the refined grid contains the minimum.
    best_log_penalty = _LOG_PENALTY_GRID[_find_first_minimum(compute_excess_risk(_LOG_PENALTY_GRID))]
    spacing = _LOG_PENALTY_GRID[1] - _LOG_PENALTY_GRID[0]
    for _ in range(_N_REFINEMENTS):
        steps = spacing * _GRID_OFFSETS
        risks = compute_excess_risk(best_log_penalty[:, None] + steps)
        best_log_penalty += steps[_find_first_minimum(risks)]
        spacing /= _REFINEMENT_FACTOR

    # A penalty of 0 or infinity may be equally good.
    infinity = np.full_like(best_log_penalty, np.inf)
    candidates = np.column_stack([-infinity, best_log_penalty, infinity])
    best_indices = _find_first_minimum(compute_excess_risk(candidates))
    log_penalties = np.choose(best_indices, candidates.T)
    return [scale * 10**log_penalties]


def best_lam(
    gamma: ArrayLike,
    epsilon: ArrayLike,
    *,
    estimator: Literal["two_stage", "ridge"] = "two_stage",
    signal_norm: ArrayLike = 1.0,
    noise_var: ArrayLike = 1.0,
    eigenvalues: ArrayLike | None = None,
    signal_shares: ArrayLike | None = None,
    n_threads: int | None = None,
    verbose: bool = False,
) -> Vector:
    """Find the ``lam`` that minimizes the limiting risk of ``estimator``, to about five digits.

    Parameters
    ----------
    gamma : float or array-like
        The ratio d/n of features to labeled rows.
    epsilon : float or array-like
        The attack's ℓ₂ radius.
    estimator : {"two_stage", "ridge"}, default "two_stage"
        The estimator whose risk is minimized.
    signal_norm : float or array-like, default 1.0
        The norm ‖θ₀‖ of the true coefficients.
    noise_var : float or array-like, default 1.0
        The noise variance σ². It broadcasts with the preceding numeric arguments.
    eigenvalues : array-like of shape (k,), optional
        The spectrum of Σ: each entry is an eigenvalue of multiplicity d/k. The default is Σ = I.
    signal_shares : array-like of shape (k,), optional
        How ‖θ₀‖² divides among the eigenvalues, up to a factor: ``(eigenvectors.T @ true_coef) ** 2``.
        The default is a uniform distribution.
    n_threads : int, optional
        The number of threads for large arrays. The default is the number of available cores.
    verbose : bool, default False
        Show a progress bar.

    Returns
    -------
    float or ndarray
        The penalty, in the arguments' broadcast shape. Ties go to the smallest. It can be 0, or infinity
        where ridge does best to predict zero; both are valid values of ``lam``.

    Examples
    --------
    With no attack the answer is γσ²/‖θ₀‖². A moderate attack increases it:

    >>> from fastadv.theory import best_lam
    >>> best_lam(2.0, [0.0, 0.3]).round(3)
    array([2.   , 2.881])
    """
    limits = {"two_stage": two_stage, "ridge": ridge}
    if estimator not in limits:
        raise ValueError(f"estimator must be 'two_stage' or 'ridge', got {estimator!r}.")
    parameters = check_arguments(gamma=gamma, epsilon=epsilon, signal_norm=signal_norm, noise_var=noise_var)
    scale = Population.create(eigenvalues, signal_shares).eigenvalues.mean()
    limit = partial(limits[estimator], eigenvalues=eigenvalues, signal_shares=signal_shares, n_threads=1)
    workers = ParallelExecutor.create(n_threads, verbose)
    search = partial(_search_penalty, limit, scale)
    (penalty,) = evaluate_in_batches(
        search, parameters, n_results=1, workers=workers, entries_per_point=len(_LOG_PENALTY_GRID)
    )
    return penalty
