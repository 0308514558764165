"""The interface of the stage-2 solvers: full-data solutions for candidates, and the losses of their folds.

Stage 1 is the ridge fit b. Stage 2 computes the robust coefficients θ from it, under an attack that can
change a prediction by ε‖Dθ‖. A candidate is one combination of target, ridge penalty, radius ε and noise
variance σ².
"""

import sys
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Protocol

import numpy as np

from fastadv._backend.numpy_backend import get_kernels
from fastadv._backend.parallel import ParallelExecutor
from fastadv._backend.protocol import FoldRoute, LossSums, RidgeBatch, RidgeCandidates, TestRowBatch
from fastadv._threat import RadiiThreat
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition
from fastadv._two_stage.shrinkage import MEAN_ABS_NORMAL
from fastadv._two_stage.solvers.covariance import Covariance
from fastadv._types import Array, Indices, Matrix, Vector

# A solution holds about this many tables of each shape at once.
N_TABLES_PER_SOLUTION = 4
# Full fits are solved for at most this many candidates at a time, which bounds the size of their tables.
_MAX_CANDIDATES_PER_SOLVE = 1024


def make_ridge_tables(
    decomposition: GramDecomposition, candidates: CandidateBatch, route: FoldRoute = FoldRoute.KERNELS
) -> RidgeCandidates:
    """Return stage 1 of ``candidates`` for the back end."""
    penalties = decomposition.floor_penalties(candidates.penalties)
    cross_products = decomposition.cross_products
    return RidgeCandidates(decomposition.interpolation, cross_products, candidates.targets, penalties, route)


class Stage2Solution(ABC):
    """Both stages of the full-data fit, for a batch of candidates."""

    shrinkages: Vector  # α, or λ for ℓ∞
    norms: Vector  # ‖Dθ‖
    max_batch_rows = sys.maxsize  # for one call of ``evaluate_folds``
    route = FoldRoute.KERNELS  # an evaluator may set another before it calls ``evaluate_folds``

    def __init__(self, decomposition: GramDecomposition, candidates: CandidateBatch) -> None:
        self.decomposition = decomposition
        self.candidates = candidates

    @cached_property
    def ridge_coefs(self) -> Matrix:
        """b in the labeled eigenbasis, of shape (n_candidates, rank)."""
        return self.decomposition.solve_ridge(self.candidates)

    @abstractmethod
    def compute_coefs(self) -> Matrix:
        """Return θ, of shape (n_candidates, n_features)."""

    def factor_coefs(self) -> tuple[Matrix, Matrix | None]:
        """Return C and U with θ = CUᵀ, where U is the same for all of a solver's batches. None is U = I."""
        return self.compute_coefs(), None

    @abstractmethod
    def evaluate_folds(
        self, rows: RidgeBatch, covariance_rows: TestRowBatch, row_results: Array | None
    ) -> LossSums:
        """Sum the losses of the folds ``rows``. ``covariance_rows`` holds the same rows in Σ's eigenbasis.

        ``row_results`` (3, n_candidates, n_rows) receives √w·r for each test row's held-out residual r, and
        the ‖Dθ‖ and shrinkage of its fold.
        """

    def evaluate_folds_approximately(self, rows: RidgeBatch, covariance_rows: TestRowBatch) -> LossSums:
        """Approximate ``evaluate_folds``, at a much lower cost if the solver ``has_approximate_losses``."""
        return self.evaluate_folds(rows, covariance_rows, None)

    @cached_property
    def ridge_tables(self) -> RidgeCandidates:
        """Stage 1's tables for the back end."""
        return make_ridge_tables(self.decomposition, self.candidates, self.route)


class LinfCapableSolution(Protocol):
    """The solutions that occur under an ℓ∞ threat. They can also return the coefficients of each fold."""

    def evaluate_folds(
        self,
        rows: RidgeBatch,
        covariance_rows: TestRowBatch,
        row_results: Array | None,
        /,
        sensitivities: Array | None = None,
    ) -> LossSums:
        """Also write Dθ to ``sensitivities`` (n_candidates, n_folds, n_movable). It needs ``row_results``."""
        ...


class RidgeSolution(Stage2Solution):
    """Candidates with ε = 0, for which θ = b."""

    def __init__(self, decomposition: GramDecomposition, candidates: CandidateBatch) -> None:
        super().__init__(decomposition, candidates)
        self.shrinkages = np.zeros(len(candidates))

    @cached_property
    def norms(self) -> Vector:  # type: ignore[override]
        threat = self.decomposition.config.scaled_threat
        if threat.ball_radius is None:
            return threat.compute_dual_norm(self.compute_coefs())
        return threat.ball_radius * np.sqrt(np.vecdot(self.ridge_coefs, self.ridge_coefs))

    def compute_coefs(self) -> Matrix:
        return self.ridge_coefs @ self.decomposition.labeled_spectrum.vectors.T

    def factor_coefs(self) -> tuple[Matrix, Matrix]:
        return self.ridge_coefs, self.decomposition.labeled_spectrum.vectors

    def evaluate_folds(
        self,
        rows: RidgeBatch,
        covariance_rows: TestRowBatch,
        row_results: Array | None,
        sensitivities: Array | None = None,
    ) -> LossSums:
        if row_results is None:
            return rows.backend.evaluate_ridge_folds(rows, self.ridge_tables, None)
        residuals, norms, shrinkages = row_results
        sums, needs_refit = rows.backend.evaluate_ridge_folds(rows, self.ridge_tables, residuals)
        shrinkages[:] = 0
        spectrum = self.decomposition.labeled_spectrum
        threat = self.decomposition.config.scaled_threat
        fold_size = len(rows.row_ids)
        coords = rows.coords[:-1].reshape(len(spectrum.values), fold_size, -1)
        with np.errstate(invalid="ignore"):  # from the folds that will be refitted
            for index, penalty in enumerate(self.candidates.penalties):
                full_coefs = self.ridge_coefs[index]
                change = np.einsum("imj,mj->ji", coords, residuals[index].reshape(fold_size, -1))
                fold_coefs = full_coefs - change / (spectrum.values + penalty)
                feature_coefs = fold_coefs @ spectrum.vectors.T
                norms[index] = np.tile(threat.compute_dual_norm(feature_coefs), fold_size)
                if sensitivities is not None:
                    assert isinstance(threat, RadiiThreat)
                    sensitivities[index] = (feature_coefs * threat.radii)[:, threat.movable]
                # As in the kernels, fold coefficients far smaller than b are dominated by cancellation error.
                min_norm_sq = get_kernels().MIN_RELATIVE_NORM_SQ * (full_coefs @ full_coefs)
                needs_refit |= np.vecdot(fold_coefs, fold_coefs) < min_norm_sq
        return sums, needs_refit


class Stage2Solver(ABC):
    """Solves stage 2 for one training set and one threat."""

    needs_product_per_penalty = True  # whether each penalty costs the folds a matrix product
    depends_on_penalty = True  # whether stage 2's matrix depends on the ridge penalty
    has_approximate_losses = False
    supports_interpolation = False  # whether attacked single-row folds can take ``FoldRoute.INTERPOLATION``
    has_expensive_penalty_search = False  # whether the search for a radius should try one radius at a time
    preferred_batch_rows: int | None = None  # the best number of test rows per batch, if it matters

    def __init__(self, covariance: Covariance) -> None:
        self.covariance = covariance
        self.decomposition = covariance.decomposition

    @abstractmethod
    def _solve_attacked(self, candidates: CandidateBatch) -> Stage2Solution:
        """Solve ``candidates`` of positive radii. They share one penalty if ``depends_on_penalty``."""

    @abstractmethod
    def _compute_gradient_and_signal(self, candidates: CandidateBatch) -> tuple[Vector, Vector]:
        """Return ‖Mβ‖ in the attack's norm, and βᵀMβ, for stage 2's matrix M and β = Db."""

    def prepare(self, workers: ParallelExecutor) -> None:  # noqa: B027
        """Compute the tables that all attacked candidates share, before threads would each compute them."""

    def get_guiding_solver(self) -> Stage2Solver | None:
        """Return a solver whose losses on a subsample of single rows can guide the search for the penalty.

        None means that exact losses are so cheap that a search on approximate ones would save nothing.
        """
        return None

    def count_table_entries(self, n_candidates: int) -> int:
        """Estimate the number of floats that the solution of ``n_candidates`` candidates holds."""
        return N_TABLES_PER_SOLUTION * n_candidates * len(self.covariance.eigenvalues)

    def estimate_work_per_penalty(self) -> int:
        """Estimate the number of operations that it takes to set up stage 2's matrix for one penalty."""
        return self.count_table_entries(0)

    def compute_epsilon_max(self, candidates: CandidateBatch) -> Vector:
        """Return ε_max = ‖Mβ‖/(c₀√(βᵀMβ + σ²)), the smallest radius at which Dθ = 0."""
        gradient_norm, signal_var = self._compute_gradient_and_signal(candidates)
        total_var: Vector = np.where(gradient_norm > 0, signal_var + candidates.noise_vars, 1)
        return gradient_norm / np.sqrt(total_var) / MEAN_ABS_NORMAL

    def solve(self, candidates: CandidateBatch) -> Stage2Solution:
        """Solve one of the batches that ``batch_candidates`` returns."""
        if candidates.epsilons[0] == 0:
            return RidgeSolution(self.decomposition, candidates)
        return self._solve_attacked(candidates)

    def batch_candidates(
        self, candidates: CandidateBatch, max_candidates: int, max_penalties: int | None = None
    ) -> list[Indices]:
        """Split the indices of ``candidates`` into batches to solve together, by ascending penalty.

        A batch has at most ``max_candidates`` candidates, whose radii are all zero or all positive. If each
        penalty costs a matrix product, it also has at most ``max_penalties`` distinct penalties.
        """
        if self.depends_on_penalty:
            max_penalties = 1
        elif not self.needs_product_per_penalty:
            max_penalties = None
        order = candidates.penalties.argsort(kind="stable")
        is_attacked = candidates.epsilons[order] > 0
        attacked = order[is_attacked]
        groups = [order[~is_attacked]]
        if max_penalties is None or len(attacked) <= max_penalties:
            groups.append(attacked)
        else:
            penalty_starts = np.flatnonzero(np.diff(candidates.penalties[attacked])) + 1
            groups.extend(np.split(attacked, penalty_starts[max_penalties - 1 :: max_penalties]))
        return [
            group[start : start + max_candidates]
            for group in groups
            for start in range(0, len(group), max_candidates)
        ]

    def solve_all(self, candidates: CandidateBatch) -> tuple[Matrix, Vector, Vector]:
        """Return θ (n_candidates, n_features), ‖Dθ‖ and the shrinkage, for any ``candidates``."""
        coefs = np.empty((len(candidates), len(self.decomposition.mean_shift)))
        norms = np.empty(len(candidates))
        shrinkages = np.empty(len(candidates))
        for indices in self.batch_candidates(candidates, _MAX_CANDIDATES_PER_SOLVE):
            solution = self.solve(candidates[indices])
            coefs[indices] = solution.compute_coefs()
            norms[indices] = solution.norms
            shrinkages[indices] = solution.shrinkages
        return coefs, norms, shrinkages
