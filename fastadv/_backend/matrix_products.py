"""The ridge and ℓ₂ folds as matrix products, written against the array API standard.

Arrays over rows belong to the namespace ``xp``, on any device, and no function copies them to the host. The
tables of the candidates are NumPy arrays. ridge_folds.pxi and l2_folds.pxi derive the formulas.

Stage 1 is two products: one for the residuals, and one for the leverages, which all targets share.

Stage 2 of a single-row fold needs sums over the eigenvalues μ at the fold's own point p = α/k, where k is
its covariance scale. That point is close to the full fit's α, which is the expansion point p₀. Let
λ = p₀/(μ + p₀) and κ = 1 − λ be the bias and filter factors there, λ̄ and κ̄ the centers of their ranges, and
δ = λ − λ̄. Substitute

    p = p₀h/g,    g = 1 − λ̄u,    h = 1 + κ̄u,

so that p/(μ + p) = λh/(1 + δu) and μ/(μ + p) = κg/(1 + δu). Here |δ| ≤ 1/2, and p = ∞ is the finite
u = 1/λ̄. Let z be the row's coordinates, y its influence, e its held-out ridge residual, and b⁻ = b − ey.
Every sum follows from three functions and their derivatives:

    B(u) = Σ κb⁻²/(1 + δu),    R(u) = Σ λzb⁻/(1 + δu),    H(u) = Σ λz²/(μ(1 + δu)).

Expand 1/(1 + δu) in powers of u, and b⁻ in e. Each coefficient is then a product of y, y², z, yz or z² with a
table that does not depend on the row, and each fold finds its root on three polynomials in O(1) operations.
Write Bκ = κ̄B + hB′ and Bλ = λ̄B − gB′, and likewise for R and H. With the downdate factor ρ and the row's
residual projection ω, its residual's correction c, the norm N = gÑ of θ⁻ and the residual variance s² are

    c = hR/(ω + ρhH),    Ñ² = Bκ − ρc(2Rκ − ρcHκ)/p₀,    s² = σ² + kh(hp₀Bλ − hρcRλ + gρc(Rκ − ρcHκ)),

and α's equation, multiplied by g/p₀, is f(u) = kh − εs(c₀s + εN)/(p₀Ñ(s + c₀εN)) = 0, nearly linear in u.

With M terms and r = max|δu|, the truncation error of B is about rᴹB, and that of B′ about M·max|δ|·rᴹ⁻¹B. A
fold is accepted if these change Ñ² and s² by less than ``SERIES_RTOL``, its root has converged, and no
difference has cancelled. The caller gives the other folds to the fused kernels.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastadv._backend.protocol import L2Batch, L2Candidates, RidgeBatch, RidgeCandidates
from fastadv._types import Array, Indices, Matrix

type Namespace = Any  # a module that follows the array API standard
type DeviceArray = Any  # an array of that namespace

_MEAN_ABS_NORMAL = math.sqrt(2 / math.pi)  # c₀
_EPS = float(np.finfo(np.float64).eps)
# A larger α is expanded at this multiple of the largest eigenvalue, from where the series reaches α = ∞.
_MAX_EXPANSION_RATIO = 1e4
# The step in u of the finite difference that gives the full fit's slope. It only starts the secant search.
_SLOPE_STEP = 1e-4
# Nearly every fold changes the full fit by less than this divided by the number of labeled rows.
_FOLD_CHANGE_FACTOR = 16
# Two terms are the fewest with a derivative. Beyond the maximum, a second attempt for the few candidates
# that need it is cheaper.
_MIN_TERMS = 2
_MAX_TERMS = 8
# As in the kernels, a pivot below this fraction of its diagonal entry has fewer than nine correct digits.
_CANCELLATION_RTOL = 1e-7


def _take(xp: Namespace, array: DeviceArray, indices: Indices) -> DeviceArray:
    """Return the entries of ``array`` at ``indices`` on its first axis, as a view if they are consecutive."""
    if (np.diff(indices) == 1).all():
        return array[int(indices[0]) : int(indices[-1]) + 1, ...]
    return xp.take(array, xp.asarray(indices, device=array.device), axis=0)


def _multiply_by_index(
    xp: Namespace, tables: DeviceArray, factors: DeviceArray, indices: Indices
) -> DeviceArray:
    """Return tables[c]·factors[indices[c]] for each candidate c, of shape (n_candidates, n_terms, n_rows).

    Consecutive candidates with the same index share one product, if all such runs have a common length.
    """
    n_candidates, n_terms, rank = tables.shape
    run_length = int(np.gcd.reduce(np.flatnonzero(np.diff(indices)) + 1, initial=n_candidates))
    stacked = xp.reshape(tables, (n_candidates // run_length, run_length * n_terms, rank))
    product = stacked @ _take(xp, factors, indices[::run_length])
    return xp.reshape(product, (n_candidates, n_terms, factors.shape[2]))


def _solve_group_systems(
    xp: Namespace, batch: RidgeBatch, coords: DeviceArray, leverage_weights: DeviceArray, rhs: DeviceArray
) -> DeviceArray:
    """Solve stage 1's system of each fold at one penalty, for all rows of ``rhs`` (n_candidates, n_rows).

    ``coords`` has shape (n_folds, fold_size, rank). The solution of an imprecise system is NaN.
    """
    n_folds, fold_size, _ = coords.shape
    scaled = coords * xp.sqrt(leverage_weights)
    systems = xp.permute_dims(batch.residual_projection, (2, 0, 1)) + scaled @ scaled.mT
    # Equilibrate, since the diagonal of a row with unit leverage is of the order of the penalty.
    diagonal = xp.linalg.diagonal(systems)
    scales = 1 / xp.sqrt(diagonal)
    pair_scales = scales[:, :, None] * scales[:, None, :]
    inverses = xp.linalg.inv(systems * pair_scales) * pair_scales
    # This trace is below 1 only if the system stays positive definite after subtracting the error bounds.
    error_bounds = batch.min_pivot.mT + _CANCELLATION_RTOL * diagonal
    is_precise = xp.sum(error_bounds * xp.abs(xp.linalg.diagonal(inverses)), axis=1) < 1
    inverses = xp.where(is_precise[:, None, None], inverses, xp.nan)
    by_fold = xp.permute_dims(xp.reshape(rhs, (-1, fold_size, n_folds)), (2, 1, 0))
    by_fold = xp.reshape(xp.reshape(by_fold, (-1,)), by_fold.shape)  # a contiguous copy, which BLAS needs
    return xp.reshape(xp.permute_dims(inverses @ by_fold, (2, 1, 0)), rhs.shape)


def _compute_group_residuals(
    xp: Namespace,
    batch: RidgeBatch,
    leverage_weights: DeviceArray,
    penalty_indices: Indices,
    rhs: DeviceArray,
) -> DeviceArray:
    """Solve the systems of folds with several test rows, once for each run of candidates with one penalty."""
    fold_size, n_folds = batch.sqrt_weight.shape
    rank = leverage_weights.shape[1]
    by_fold = xp.permute_dims(xp.reshape(batch.coords[:rank, :], (rank, fold_size, n_folds)), (2, 1, 0))
    coords = xp.reshape(xp.reshape(by_fold, (-1,)), by_fold.shape)
    starts = np.flatnonzero(np.diff(penalty_indices, prepend=-1)).tolist()
    solutions = [
        _solve_group_systems(
            xp, batch, coords, leverage_weights[int(penalty_indices[start]), :], rhs[start:stop, :]
        )
        for start, stop in zip(starts, [*starts[1:], len(penalty_indices)], strict=True)
    ]
    return xp.concat(solutions)


@np.errstate(all="ignore")  # for namespaces that wrap NumPy
def compute_ridge_residuals(xp: Namespace, batch: RidgeBatch, candidates: RidgeCandidates) -> DeviceArray:
    """Return stage 1's held-out residuals (n_candidates, n_rows). They are NaN where a fold needs a refit."""
    coords = batch.coords[: len(candidates.eigenvalues), :]
    penalties, penalty_indices = np.unique(candidates.penalties, return_inverse=True)
    weights = xp.asarray(candidates.compute_leverage_weights(penalties), device=coords.device)
    residuals = xp.asarray(candidates.residual_weights, device=coords.device) @ coords
    residuals += _take(xp, batch.ols_residuals, candidates.target_indices)
    if batch.sqrt_weight.shape[0] > 1:
        return _compute_group_residuals(xp, batch, weights, penalty_indices, residuals)
    pivots = batch.residual_projection[0, ...] + weights @ (coords * coords)
    residuals *= _take(xp, 1 / xp.where(pivots > batch.min_pivot, pivots, xp.nan), penalty_indices)
    return residuals


@dataclass(frozen=True)
class L2Series:
    """The tables of the three power series, for a batch of candidates."""

    # A fold's relative truncation error, and the last step in u, must be below these.
    SERIES_RTOL: ClassVar = 1e-10
    STEP_RTOL: ClassVar = 1e-11
    # A shorter step in u is too short to estimate a slope.
    MIN_SECANT_STEP: ClassVar = 1e-9
    # A smaller g is the rounding error of a step to α = ∞.
    INFINITE_TOLERANCE: ClassVar = 16 * _EPS
    # From a fold's distance of 0.1, this many secant steps converge.
    MAX_STEPS: ClassVar = 6
    # A difference must keep this fraction of its first term, so that it amplifies errors little.
    MIN_REMAINING_FRACTION: ClassVar = 1 / 16

    downdate_factor: float
    # These have shape (n_candidates, 1).
    expansion_points: DeviceArray  # p₀, or NaN where the full fit's α is 0
    bias_centers: DeviceArray  # λ̄
    filter_centers: DeviceArray  # κ̄
    half_ranges: DeviceArray  # max|δ|
    epsilons: DeviceArray
    noise_vars: DeviceArray
    slopes: DeviceArray  # f′(0) of the full fit
    norm_constant: DeviceArray  # the full fit's coefficients of B, (n_candidates, n_terms)
    tables: SeriesTerms  # of shape (n_candidates, n_terms, rank or n_nodes)

    def to_device(self, xp: Namespace, device: Any) -> L2Series:
        """Return a copy whose arrays belong to ``xp``, on ``device``."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        arrays = {
            name: xp.asarray(value, device=device)
            for name, value in values.items()
            if isinstance(value, np.ndarray)
        }
        tables = SeriesTerms(*(xp.asarray(table, device=device) for table in self.tables))
        return replace(self, tables=tables, **arrays)


class SeriesTerms(NamedTuple):
    """The parts of the coefficients, each (n_candidates, n_terms, n_rows), or the tables that give them.

    B = norm_constant − 2e·norm_linear + e²·norm_quadratic, R = fit_constant − e·fit_linear, H = leverage.
    """

    norm_linear: DeviceArray  # from y
    norm_quadratic: DeviceArray  # from y²
    fit_constant: DeviceArray  # from z
    fit_linear: DeviceArray  # from yz
    leverage: DeviceArray  # from z²


class _Evaluation(NamedTuple):
    """The quantities of α's equation at a point u, each of shape (n_candidates, n_rows)."""

    equation: DeviceArray  # f
    pivot: DeviceArray  # ω + ρhH
    correction: DeviceArray  # c
    base_norm_sq: DeviceArray  # Bκ
    norm_sq: DeviceArray  # Ñ²
    base_loss: DeviceArray  # hp₀Bλ
    residual_var: DeviceArray  # s²
    total: DeviceArray  # B


def _evaluate_equation(
    xp: Namespace,
    series: L2Series,
    coefs: DeviceArray,
    point: DeviceArray,
    projection: DeviceArray,
    scales: DeviceArray,
) -> _Evaluation:
    """Evaluate at u = ``point``, given the ``coefs`` (3, n_candidates, n_terms, n_rows) of B, R and H."""
    n_terms = coefs.shape[2]
    derivatives = coefs[:, :, n_terms - 1, :]
    values = derivatives * point + coefs[:, :, n_terms - 2, :]
    for power in range(n_terms - 3, -1, -1):
        derivatives = derivatives * point + values
        values = values * point + coefs[:, :, power, :]
    g = 1 - series.bias_centers * point
    h = 1 + series.filter_centers * point
    total, fit, leverage = xp.unstack(values)
    base_norm_sq, cross_filter, leverage_filter = xp.unstack(series.filter_centers * values + h * derivatives)
    total_bias, cross_bias = xp.unstack(series.bias_centers * values[:2, ...] - g * derivatives[:2, ...])

    pivot = projection + series.downdate_factor * h * leverage
    correction = h * fit / pivot
    downdate = series.downdate_factor * correction
    remainder = cross_filter - downdate * leverage_filter
    norm_sq = base_norm_sq - downdate * (cross_filter + remainder) / series.expansion_points
    base_loss = h * series.expansion_points * total_bias
    scale = scales * h
    residual_var = series.noise_vars + scale * (base_loss + downdate * (g * remainder - h * cross_bias))
    product = xp.sqrt(norm_sq * residual_var)
    radius = series.epsilons * g
    ratio = (_MEAN_ABS_NORMAL * residual_var + radius * product) / (
        product + _MEAN_ABS_NORMAL * radius * norm_sq
    )
    equation = scale - series.epsilons / series.expansion_points * ratio
    return _Evaluation(equation, pivot, correction, base_norm_sq, norm_sq, base_loss, residual_var, total)


def _compute_factors(eigenvalues: Array, points: Matrix) -> tuple[Matrix, Matrix]:
    """Return λ and κ, of shape (n_candidates, n_eigenvalues). Neither is computed by a subtraction."""
    inverse = 1 / (eigenvalues + points)
    return points * inverse, eigenvalues * inverse


def _choose_term_count(relative_ranges: Matrix, n_labeled: int) -> int:
    """Return the number of terms at which most folds are accepted, given max|δ|/κ̄ of each candidate."""
    relative_range = float(np.nanmax(relative_ranges, initial=0))
    ratio = relative_range * _FOLD_CHANGE_FACTOR / n_labeled
    for n_terms in range(_MIN_TERMS, _MAX_TERMS):
        if n_terms * relative_range * ratio ** (n_terms - 1) <= L2Series.SERIES_RTOL:
            return n_terms
    return _MAX_TERMS


@np.errstate(all="ignore")  # a degenerate candidate gets NaN, and all of its folds are rejected
def make_l2_series(
    candidates: L2Candidates, n_terms: int | None = None, interpolated: RidgeCandidates | None = None
) -> L2Series:
    """Compute the tables of ``candidates`` on the host. By default ``n_terms`` follows the range of u.

    If ``interpolated`` holds the same candidates' stage 1, the tables multiply node sums, as in
    node_folds.pxi. Stage 2 must then share the labeled eigenbasis.
    """
    eigenvalues = candidates.eigenvalues
    points = np.minimum(candidates.shrinkages, _MAX_EXPANSION_RATIO * candidates.eigenvalue_range[1])
    points = np.where(points > 0, points, np.nan)[:, None]
    extreme_bias, extreme_filter = _compute_factors(np.array([eigenvalues.min(), eigenvalues.max()]), points)
    bias_centers = extreme_bias.mean(axis=1, keepdims=True)
    filter_centers = extreme_filter.mean(axis=1, keepdims=True)

    def compute_ratios(bias_factors: Matrix, filter_factors: Matrix) -> Matrix:
        """Return −δ, from whichever factors are the smaller."""
        return np.where(
            bias_centers < filter_centers, bias_centers - bias_factors, filter_factors - filter_centers
        )

    half_ranges = np.abs(compute_ratios(extreme_bias, extreme_filter)).max(axis=1, keepdims=True)
    n_terms = n_terms or _choose_term_count(half_ranges / filter_centers, candidates.n_labeled)
    bias_factors, filter_factors = _compute_factors(eigenvalues, points)
    ratios = compute_ratios(bias_factors, filter_factors)
    coefs = candidates.coefs
    norm_constant = np.empty((len(coefs), n_terms))
    weighted_coefs = filter_factors * coefs
    for power in range(n_terms):
        norm_constant[:, power] = np.vecdot(weighted_coefs, coefs)
        weighted_coefs *= ratios

    if interpolated is None:
        scales = candidates.influence_scales
        norm_linear = filter_factors * scales * coefs
        norm_quadratic = filter_factors * scales * scales
        fit_constant = bias_factors * coefs
        fit_linear = bias_factors * scales
        leverage = bias_factors * candidates.inverse_eigenvalues
    else:  # b = c/(s + a) and y = z/(s + a), and the node sums include a factor of 1/s
        nodes = interpolated.interpolation.nodes
        node_eigenvalues = (
            np.ones_like(nodes) if candidates.is_identity else nodes * candidates.downdate_factor
        )
        bias_factors, filter_factors = _compute_factors(node_eigenvalues, points)
        ratios = compute_ratios(bias_factors, filter_factors)
        scales = 1 / (nodes + interpolated.penalties[:, None])
        norm_linear = norm_quadratic = filter_factors * nodes * scales * scales
        fit_constant = fit_linear = bias_factors * nodes * scales
        leverage = bias_factors * nodes / node_eigenvalues
    powers = np.ones((len(coefs), n_terms, ratios.shape[1]))
    for power in range(1, n_terms):
        np.multiply(powers[:, power - 1], ratios, out=powers[:, power])
    factors = norm_linear, norm_quadratic, fit_constant, fit_linear, leverage
    series = L2Series(
        downdate_factor=candidates.downdate_factor,
        expansion_points=points,
        bias_centers=bias_centers,
        filter_centers=filter_centers,
        half_ranges=half_ranges,
        epsilons=candidates.epsilons[:, None],
        noise_vars=candidates.noise_vars[:, None],
        slopes=None,
        norm_constant=norm_constant,
        tables=SeriesTerms(*(factor[:, None] * powers for factor in factors)),
    )
    full_coefs = np.zeros((3, *norm_constant.shape, 1))
    full_coefs[0, :, :, 0] = norm_constant
    equation = _evaluate_equation(np, series, full_coefs, np.array([0, _SLOPE_STEP]), 1, 1).equation
    return replace(series, slopes=np.diff(equation) / _SLOPE_STEP)


def compute_series_terms(
    xp: Namespace, batch: L2Batch, series: L2Series, influence_indices: Indices
) -> SeriesTerms:
    """Multiply ``series.tables`` by the coordinates and influences of ``batch``'s single-row folds."""
    tables = series.tables
    rank = tables.leverage.shape[2]
    coords = batch.coords[None, :rank, :]
    squares = coords * coords
    if batch.influences is None:
        influences, influence_squares, products = coords, squares, squares
    else:
        influences = batch.influences[:, :rank, :]
        influence_squares = influences * influences
        products = influences * coords
    shared = np.zeros_like(influence_indices)
    return SeriesTerms(
        norm_linear=_multiply_by_index(xp, tables.norm_linear, influences, influence_indices),
        norm_quadratic=_multiply_by_index(xp, tables.norm_quadratic, influence_squares, influence_indices),
        fit_constant=_multiply_by_index(xp, tables.fit_constant, coords, shared),
        fit_linear=_multiply_by_index(xp, tables.fit_linear, products, influence_indices),
        leverage=_multiply_by_index(xp, tables.leverage, squares, shared),
    )


@np.errstate(all="ignore")  # for namespaces that wrap NumPy: a fold that overflows is rejected
def solve_series_roots(
    xp: Namespace, batch: L2Batch, series: L2Series, terms: SeriesTerms, residuals: DeviceArray
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Return the robust residuals, ‖θ⁻‖ and α⁻ of single-row folds, each of shape (n_candidates, n_rows).

    ``residuals`` holds stage 1's held-out residuals. The norm of a fold that the series does not accept is
    NaN. Each step reads one flag from the device, which costs far less than a needless step.
    """
    held_out = residuals[:, None, :]
    change = held_out * (held_out * terms.norm_quadratic - 2 * terms.norm_linear)
    fit = terms.fit_constant - held_out * terms.fit_linear
    coefs = xp.stack([series.norm_constant[:, :, None] + change, fit, terms.leverage])
    projection = batch.residual_projection[0, ...]
    scales = batch.covariance_scales
    max_point = 1 / series.bias_centers

    point = xp.zeros_like(residuals)
    slope = series.slopes
    result = _evaluate_equation(xp, series, coefs, point, projection, scales)
    step = xp.minimum(-result.equation / slope, max_point - point)
    for _ in range(series.MAX_STEPS):
        if not xp.any(xp.abs(step) > series.STEP_RTOL * (1 + series.filter_centers * point)):
            break
        point = point + step
        last_equation = result.equation
        result = _evaluate_equation(xp, series, coefs, point, projection, scales)
        slope = xp.where(
            xp.abs(step) > series.MIN_SECANT_STEP, (result.equation - last_equation) / step, slope
        )
        step = xp.minimum(-result.equation / slope, max_point - point)

    n_terms = coefs.shape[2]
    g = series.bias_centers * (max_point - point)
    g = xp.where(g > series.INFINITE_TOLERANCE, g, 0.0)
    h = 1 + series.filter_centers * point
    scale = scales * h
    ratio = series.half_ranges * xp.abs(point)
    power = ratio ** (n_terms - 1)
    value_error = power * ratio + _EPS
    derivative_error = n_terms * series.half_ranges * power
    norm_error = result.total * (series.filter_centers * value_error + h * derivative_error)
    bias_error = result.total * (series.bias_centers * value_error + g * derivative_error)
    has_converged = (xp.abs(step) <= series.STEP_RTOL * h) & (slope >= 0)
    is_precise = (
        (value_error <= series.SERIES_RTOL)
        & (norm_error <= series.SERIES_RTOL * result.norm_sq)
        & (scale * h * series.expansion_points * bias_error <= series.SERIES_RTOL * result.residual_var)
    )
    fraction = series.MIN_REMAINING_FRACTION
    has_no_cancellation = (
        (result.total >= fraction * series.norm_constant[:, :1])
        & (result.norm_sq >= fraction * result.base_norm_sq)
        & (result.residual_var >= fraction * scale * result.base_loss)
        & (result.pivot >= batch.min_pivot)
    )
    norms = xp.where(has_converged & is_precise & has_no_cancellation, g * xp.sqrt(result.norm_sq), xp.nan)
    return residuals + result.correction, norms, scale * series.expansion_points / g
