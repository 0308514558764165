"""Stage 2 of a decomposed problem against another threat, without decomposing the rows again.

A threat of many directions D costs an SVD of order d. On wide data a single candidate can do without it.
Let V be a basis of the centered rows, and write stage 2's matrix as B = Σ + τI. Then θ = (B + αDᵀD)⁻¹Bb, and
both Σθ and Bb lie in the span of V, so

    θ ∈ span((τI + αDᵀD)⁻¹V).

Restricted to any subspace that contains this one and V, the problem is small and has the same solution. The
shrinkage α is unknown, so each step adds the subspace of the current α to a basis, by one Cholesky
factorization, and solves the restricted problem for the next α. This is a rational Krylov method.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from fastadv._threat import DirectionsThreat, Threat
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition
from fastadv._two_stage.models import fit_models
from fastadv._two_stage.problem import Problem, make_stage2_solver
from fastadv._types import Matrix, Vector

# The subspace is used if both the features and the directions outnumber the rank of the rows by this factor.
_MIN_WIDTH_TO_RANK_RATIO = 8
# The iteration ends when the shrinkage changes by less than this fraction, or gives up after so many steps.
# The earlier steps' subspaces make the error of θ far smaller than that fraction.
_SHRINKAGE_RTOL = 1e-3
_MAX_STEPS = 6


def _restrict(decomposition: GramDecomposition, basis: Matrix, directions: Matrix) -> GramDecomposition:
    """Restate ``decomposition`` and the threat's ``directions`` in the orthonormal columns of ``basis``."""
    labeled, all_rows = decomposition.labeled_spectrum, decomposition.all_rows_spectrum
    new_labeled = replace(labeled, vectors=basis.T @ labeled.vectors)
    new_all_rows = (
        new_labeled if all_rows is labeled else replace(all_rows, vectors=basis.T @ all_rows.vectors)
    )
    return replace(
        decomposition,
        config=replace(decomposition.config, threat=DirectionsThreat(directions @ basis), scales=None),
        labeled_spectrum=new_labeled,
        all_rows_spectrum=new_all_rows,
        mean_shift=decomposition.mean_shift @ basis,
    )


def _solve_in_subspace(
    decomposition: GramDecomposition, candidate: CandidateBatch, directions: Matrix, shrinkage: float
) -> Vector | None:
    """Return θ for X / scales, starting from ``shrinkage``. Return None if the iteration fails."""
    basis = row_basis = decomposition.all_rows_spectrum.vectors
    gram = directions.T @ directions
    diagonal_shift = candidate.penalties[0] / decomposition.total_weight
    for _ in range(_MAX_STEPS):
        if not 0 < shrinkage < np.inf:
            return None
        matrix = shrinkage * gram
        np.fill_diagonal(matrix, matrix.diagonal() + diagonal_shift)
        try:
            solutions = cho_solve(cho_factor(matrix.T, overwrite_a=True), row_basis)
        except np.linalg.LinAlgError:
            return None
        basis, _ = np.linalg.qr(np.hstack([basis, solutions]))
        coefs, _, shrinkages = make_stage2_solver(_restrict(decomposition, basis, directions)).solve_all(
            candidate
        )
        if abs(shrinkages[0] - shrinkage) <= _SHRINKAGE_RTOL * shrinkage:
            return basis @ coefs[0]
        shrinkage = shrinkages[0]
    return None


def refit_against_threat(
    problem: Problem, candidate: CandidateBatch, threat: Threat, shrinkage: float
) -> Vector:
    """Return the coefficients of one ``candidate`` against ``threat``, in X's units.

    ``shrinkage`` is that of a similar threat. ``problem`` must not be reduced to the span of its rows.
    """
    config = replace(problem.decomposition.config, threat=threat)
    decomposition = replace(problem.decomposition, config=config)
    rank = len(decomposition.all_rows_spectrum.values)
    if isinstance(config.scaled_threat, DirectionsThreat) and config.estimates_covariance:
        directions = config.scaled_threat.directions
        if min(directions.shape) >= _MIN_WIDTH_TO_RANK_RATIO * rank:
            scaled_coef = _solve_in_subspace(decomposition, candidate, directions, shrinkage)
            if scaled_coef is not None:
                return config.unscale(scaled_coef)
    problem = replace(problem, decomposition=decomposition, solver=make_stage2_solver(decomposition))
    coef: Vector = fit_models(problem, candidate).coef[0]
    return coef
