"""The limit of adversarial training on the labeled rows alone, for Σ = I.

In the limit, a training residual is a Gaussian with standard deviation s, soft-thresholded at ts and divided
by 1 + v. Given the threshold t, the proximal step size v solves a quadratic equation, and all other
quantities are explicit. The fixed point is therefore the root in t of ts = vεN, where N = ‖θ‖. docs/theory.md
has the formulas.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import erf, erfc, gammainc

from fastadv._backend.parallel import ParallelExecutor
from fastadv._two_stage.shrinkage import MEAN_ABS_NORMAL
from fastadv._types import Mask, Vector
from fastadv.theory._arguments import Population, check_arguments, evaluate_in_batches
from fastadv.theory._results import Limit
from fastadv.theory._ridge import ridge
from fastadv.theory._risk import FitMoments, compute_limit_fields, compute_min_risk

# Below this radius, in units of √γ, the fit equals the minimum-norm fit, unless the error of that fit is
# infinite.
_NEGLIGIBLE_RADIUS = 1e-40
# t lies between about γε and √γ/ε. The bracket [1e-150, 1e150] contains it, and t² does not overflow.
_MAX_THRESHOLD = 1e150
_N_BISECTIONS = 63  # log(1e300) / 2⁶³ is below the rounding of t
# A γ outside this range, or an ε below the minimum at γ = 1, would put t outside the bracket.
_MIN_ARGUMENT = 1e-100
_MAX_GAMMA = 1e200


class _NormalTails(NamedTuple):
    """The tail probabilities and the mean excess of a standard normal Z at a threshold t."""

    central_proba: Vector  # Pr(|Z| ≤ t)
    tail_proba: Vector  # P = Pr(|Z| > t)
    mean_excess: Vector  # ψ = E (|Z| − t)₊

    @classmethod
    def from_threshold(cls, threshold: Vector) -> _NormalTails:
        scaled = threshold / np.sqrt(2)
        tail_proba = erfc(scaled)
        density = MEAN_ABS_NORMAL * np.exp(-(threshold**2) / 2)  # of |Z|
        return cls(erf(scaled), tail_proba, density - threshold * tail_proba)


def _solve_step_size(threshold: Vector, gamma: Vector, epsilon: Vector, tails: _NormalTails) -> Vector:
    """Solve ε²(1 + ψ/t)v² + (1 − γ + ε²)v = γ − 1 + P for the positive root v."""
    quadratic = epsilon**2 * (1 + tails.mean_excess / threshold)
    linear = 1 - gamma + epsilon**2
    # γ minus the fraction of interpolated rows, which is at most γ. Each formula uses the smaller
    # probability, for accuracy.
    constant = np.where(threshold < 1, gamma - tails.central_proba, gamma - 1 + tails.tail_proba)
    constant = np.maximum(constant, 0)
    cross_term = 2 * np.sqrt(quadratic) * np.sqrt(constant)
    discriminant_root = np.hypot(linear, cross_term)
    # Of the two formulas for the root, use the one that avoids cancellation.
    if_positive = 2 * constant / (discriminant_root + linear)
    if_negative = (discriminant_root - linear) / (2 * quadratic)
    return np.where(linear > 0, if_positive, if_negative)


def _evaluate_threshold(
    threshold: Vector, gamma: Vector, epsilon: Vector, signal: Vector, noise_var: Vector
) -> tuple[FitMoments, Mask]:
    """Return the moments of the fit at t = ``threshold``, and whether t is below the root of ts = vεN."""
    tails = _NormalTails.from_threshold(threshold)
    central_proba, tail_proba, mean_excess = tails
    step_size = _solve_step_size(threshold, gamma, epsilon, tails)
    damping: Vector = 1 / (1 + step_size)
    damping_complement: Vector = step_size / (1 + step_size)

    filter_factor: Vector = (central_proba + step_size) * damping / gamma  # E θ = filter_factor · θ₀
    penalty_factor: Vector = 1 + damping_complement * mean_excess / threshold
    complement: Vector = step_size * epsilon**2 * penalty_factor / gamma  # 1 − filter_factor

    # The mean squared change that training makes to a standardized residual, and γ minus that value. Both are
    # sums of positive terms, which avoids cancellation.
    clipped_sq: Vector = gammainc(1.5, threshold**2 / 2) + threshold**2 * tail_proba  # E min(Z², t²)
    excess_term: Vector = (2 - damping_complement) * threshold * mean_excess
    tail_change_sq: Vector = damping_complement * (damping_complement * tail_proba + excess_term)
    change_sq = clipped_sq + tail_change_sq
    tail_term: Vector = threshold * mean_excess + step_size * tail_proba
    gamma_minus_change_sq: Vector = gamma * complement + tail_term * damping**2

    bias_sq = signal * complement**2
    variance: Vector = (noise_var + bias_sq) * change_sq / gamma_minus_change_sq
    mean_sq = signal * filter_factor**2
    explained: Vector = signal * filter_factor * (1 + complement)
    fit = FitMoments(
        error_sq=bias_sq + variance, norm_sq=mean_sq + variance, error_change=variance - explained
    )

    residual_std = np.sqrt(fit.error_sq + noise_var)
    shift = step_size * epsilon * np.sqrt(fit.norm_sq)
    return fit, threshold * residual_std < shift


def _solve_fixed_point(gamma: Vector, epsilon: Vector, signal: Vector, noise_var: Vector) -> FitMoments:
    """Find the fixed point by bisection of log t, and return the moments of the fit.

    Bisection needs only the sign of ts − vεN. At extreme arguments, such as γ = 1e-100, SciPy's ``find_root``
    on the log ratio of the two sides does not reproduce the moments.
    """
    low = np.full_like(gamma, 1 / _MAX_THRESHOLD)
    high = np.full_like(gamma, _MAX_THRESHOLD)
    for _ in range(_N_BISECTIONS):
        middle = np.sqrt(low * high)
        _, is_below = _evaluate_threshold(middle, gamma, epsilon, signal, noise_var)
        low = np.where(is_below, middle, low)
        high = np.where(is_below, high, middle)
    fit, _ = _evaluate_threshold(high, gamma, epsilon, signal, noise_var)
    return fit


def _compute_limits_batch(
    gamma: Vector,
    epsilon: Vector,
    signal_norm: Vector,
    noise_var: Vector,
    ridgeless_error_sq: Vector,
    ridgeless_norm_sq: Vector,
    *min_risks: Vector,
) -> list[Vector]:
    """Compute the fields of a ``Limit`` for one batch of points."""
    # The fit is proportional to the scale of y, so it is computed at a scale of 1.
    scale = np.hypot(signal_norm, np.sqrt(noise_var))
    safe_scale = np.where(scale > 0, scale, 1)
    signal = (signal_norm / safe_scale) ** 2
    noise = noise_var / safe_scale / safe_scale
    fixed_point = _solve_fixed_point(gamma, epsilon, signal, noise)

    # θ = 0 when ε ≥ ‖Xᵀy‖ / Σ|y|.
    attack_sq = (MEAN_ABS_NORMAL * epsilon) ** 2
    is_zero = (attack_sq >= signal + gamma) | (scale == 0)
    zero = FitMoments(signal, np.zeros_like(signal), np.zeros_like(signal))
    trained = np.where(is_zero, zero, fixed_point) * safe_scale * safe_scale

    ridgeless = FitMoments(ridgeless_error_sq, ridgeless_norm_sq, ridgeless_error_sq - signal_norm**2)
    is_tiny = epsilon < _NEGLIGIBLE_RADIUS * np.sqrt(gamma)
    is_negligible = is_tiny & (ridgeless_error_sq < np.inf)
    is_ridgeless = is_negligible | (epsilon == 0)
    fit = FitMoments(*np.where(is_ridgeless, ridgeless, trained))
    return compute_limit_fields(fit, epsilon, noise_var, *min_risks)


def adversarial(
    gamma: ArrayLike,
    epsilon: ArrayLike,
    *,
    signal_norm: ArrayLike = 1.0,
    noise_var: ArrayLike = 1.0,
    n_threads: int | None = None,
    verbose: bool = False,
) -> Limit:
    """Compute the limit of adversarial training on the labeled rows alone, with no penalty and Σ = I.

    At ``epsilon=0`` this is the minimum-norm fit.

    Parameters
    ----------
    gamma : float or array-like
        The ratio d/n of features to labeled rows.
    epsilon : float or array-like
        The ℓ₂ radius of the attack, in training and afterwards.
    signal_norm : float or array-like, default 1.0
        The norm ‖θ₀‖ of the true coefficients.
    noise_var : float or array-like, default 1.0
        The noise variance σ². It broadcasts with the preceding numeric arguments.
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
    >>> from fastadv.theory import adversarial
    >>> adversarial([0.5, 2.0], [0.3, 0.8]).error_sq.round(6)
    array([0.492435, 1.07604 ])
    """
    parameters = check_arguments(gamma=gamma, epsilon=epsilon, signal_norm=signal_norm, noise_var=noise_var)
    gamma, epsilon, signal_norm, noise_var = parameters
    is_extreme = (gamma < _MIN_ARGUMENT) | (gamma > _MAX_GAMMA)
    is_tiny = (epsilon > 0) & (epsilon < _MIN_ARGUMENT)
    is_tiny_at_threshold = is_tiny & (gamma == 1)
    if is_extreme.any() or is_tiny_at_threshold.any():
        raise ValueError(
            f"gamma must be from {_MIN_ARGUMENT} to {_MAX_GAMMA}. "
            f"At gamma=1, epsilon must be 0 or at least {_MIN_ARGUMENT}."
        )
    workers = ParallelExecutor.create(n_threads, verbose)
    ridgeless = ridge(gamma, 0.0, signal_norm=signal_norm, noise_var=noise_var, n_threads=n_threads)
    min_risks = compute_min_risk(Population.create(), epsilon, signal_norm, noise_var, workers)
    arguments = [*parameters, ridgeless.error_sq, ridgeless.norm_sq, *min_risks]
    return Limit(*evaluate_in_batches(_compute_limits_batch, arguments, n_results=4, workers=workers))
