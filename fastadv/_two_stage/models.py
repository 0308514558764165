"""Fitted models in X's units: both stages, ridge alone, and stage 2 alone for a known population.

b denotes the coefficients of stage 1 (ridge), and θ those of stage 2.
"""

from dataclasses import dataclass

import numpy as np

from fastadv._config import FitConfig
from fastadv._data.rows import RowSource
from fastadv._linalg.centering import CompensatedMean
from fastadv._linalg.spectrum import Spectrum
from fastadv._threat import Threat
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition
from fastadv._two_stage.problem import Problem, iter_problems, make_stage2_solver
from fastadv._types import Array, Indices, Matrix, Vector


@dataclass(frozen=True)
class TwoStageModels:
    """One model for each candidate. An estimator stores each field under its name plus an underscore."""

    coef: Matrix
    intercept: Vector
    clean_coef: Matrix
    clean_intercept: Vector
    shrinkage: Vector
    epsilon_max: Vector
    noise_var: Vector
    n_labeled: Indices


def compute_ridge_coefs(decomposition: GramDecomposition, candidates: CandidateBatch) -> Matrix:
    """Compute b for X / scales, with shape (n_candidates, n_features)."""
    return decomposition.solve_ridge(candidates) @ decomposition.labeled_spectrum.vectors.T


def compute_mean_offsets(
    decomposition: GramDecomposition, candidates: CandidateBatch, robust_coefs: Matrix
) -> Vector:
    """Compute the prediction at the labeled rows' mean minus their mean label, which is 0 for ridge."""
    if not decomposition.mean_shift.any():
        return np.zeros(len(candidates))
    return (robust_coefs - compute_ridge_coefs(decomposition, candidates)) @ decomposition.mean_shift


def fit_models(problem: Problem, candidates: CandidateBatch) -> TwoStageModels:
    """Fit both stages to all rows of ``problem``, for each of ``candidates``."""
    decomposition = problem.decomposition
    n_candidates = len(candidates)
    robust_coefs, _, shrinkages = problem.solver.solve_all(candidates)
    # θ is stacked on b, so that wide data is read once for both.
    coefs = decomposition.config.unscale(
        np.vstack([robust_coefs, compute_ridge_coefs(decomposition, candidates)])
    )
    mean, label_means = np.split(decomposition.mean.value, [coefs.shape[1]])
    label_means = label_means[candidates.targets]
    predictions_at_mean = np.concatenate(
        [label_means + compute_mean_offsets(decomposition, candidates, robust_coefs), label_means]
    )
    intercepts = predictions_at_mean - coefs @ mean
    if problem.reduction is not None:
        coefs, intercepts = problem.reduction.restore_coefs(coefs, intercepts)
    return TwoStageModels(
        coef=coefs[:n_candidates],
        intercept=intercepts[:n_candidates],
        clean_coef=coefs[n_candidates:],
        clean_intercept=intercepts[n_candidates:],
        shrinkage=shrinkages,
        epsilon_max=problem.solver.compute_epsilon_max(candidates),
        noise_var=candidates.noise_vars,
        n_labeled=np.full(n_candidates, decomposition.n_labeled),
    )


def compute_lost_gain_fractions(problem: Problem, candidates: CandidateBatch) -> Vector:
    """Compute each candidate's increase in training error over ridge, relative to the constant model's."""
    robust_coefs, _, _ = problem.solver.solve_all(candidates)
    return compute_cost_fractions(problem.decomposition, candidates, robust_coefs)


def compute_cost_fractions(
    decomposition: GramDecomposition, candidates: CandidateBatch, robust_coefs: Matrix
) -> Vector:
    """Compute ``compute_lost_gain_fractions`` from the stage-2 coefficients ``robust_coefs``."""
    ridge_coefs = decomposition.solve_ridge(candidates)

    def compute_error_increase(coef_difference: Matrix) -> Vector:
        """Compute the increase from b to b − ``coef_difference``. Ridge's residuals r satisfy X̃ᵀWr = ab."""
        square: Vector = np.square(coef_difference) @ decomposition.labeled_spectrum.values
        inner_product: Vector = np.vecdot(coef_difference, ridge_coefs)
        return square + 2 * candidates.penalties * inner_product

    ridge_gains = compute_error_increase(ridge_coefs)
    return compute_error_increase(
        ridge_coefs - robust_coefs @ decomposition.labeled_spectrum.vectors
    ) / np.where(ridge_gains > 0, ridge_gains, np.inf)


def fit_ridge(
    rows: RowSource, penalty: float, has_intercept: bool, scales: Vector | None = None
) -> tuple[Matrix, Vector]:
    """Fit ridge, and return the coefficients, of shape (n_targets, n_features), and the intercepts.

    A ``penalty`` of 0 gives the minimum-norm solution. With ``scales``, it applies to X / scales.
    """
    coefs = np.empty((rows.n_targets, rows.shape[1]))
    intercepts = np.empty(rows.n_targets)
    for problem in iter_problems(rows, FitConfig.for_ridge(rows.shape[1], has_intercept, scales)):
        n_targets = len(problem.targets)
        models = fit_models(
            problem, CandidateBatch.from_ridge(np.arange(n_targets), np.full(n_targets, penalty))
        )
        coefs[problem.targets] = models.coef
        intercepts[problem.targets] = models.intercept
    return coefs, intercepts


def _make_rank_one_decomposition(coef: Vector, config: FitConfig) -> GramDecomposition:
    """Construct a decomposition of rank one whose least-squares solution is ``coef``."""
    size = np.linalg.norm(coef)
    direction = coef / size if size else coef
    spectrum = Spectrum(np.ones(1), direction[:, None])
    zeros = np.zeros(len(coef))
    return GramDecomposition(
        config=config,
        labeled_spectrum=spectrum,
        cross_products=np.array([[size]]),
        mean=CompensatedMean(zeros, zeros),
        n_labeled=1,
        labeled_weight=1.0,
        label_squares=np.array([size**2]),
        all_rows_spectrum=spectrum,
        n_rows=1,
        total_weight=1.0,
        mean_shift=zeros,
    )


def solve_population_coefs(
    coef: Vector,
    covariance: Spectrum | None,
    threat: Threat,
    epsilon: Array | float,
    noise_var: Array | float,
) -> Array:
    """Compute the θ that minimizes the Gaussian adversarial risk, given the true coefficients ``coef``.

    A ``covariance`` of None means Σ = I. ``epsilon`` and ``noise_var`` broadcast to the leading axes.
    """
    decomposition = _make_rank_one_decomposition(
        coef, FitConfig(threat, scales=None, has_intercept=False, covariance=covariance or "identity")
    )
    epsilons, noise_vars = np.broadcast_arrays(
        np.asarray(epsilon, np.float64), np.asarray(noise_var, np.float64)
    )
    n_candidates = epsilons.size
    candidates = CandidateBatch(
        np.zeros(n_candidates, dtype=np.intp), np.zeros(n_candidates), epsilons.ravel(), noise_vars.ravel()
    )
    robust_coefs, _, _ = make_stage2_solver(decomposition).solve_all(candidates)
    return np.where(epsilons[..., None] == 0, coef, robust_coefs.reshape(*epsilons.shape, len(coef)))
