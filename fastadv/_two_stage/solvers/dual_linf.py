"""Stage 2 on wide data under an ℓ∞ threat: an elastic net, solved in its dual by ``elastic_net.pyx``.

``dual`` defines the regressions and their matrix K. A Newton step costs one inner product for each feature
that it examines, and few features are near enough to their threshold to enter or leave the active set. So the
kernel examines only a working set. One matrix product with all features, for many folds at once, then checks
the optimality conditions of the others. A fold that violates them is solved again on a larger working set.
"""

from functools import cached_property, partial

import numpy as np

from fastadv._backend.blas import limit_blas_threads
from fastadv._backend.cython.elastic_net import ElasticNetSolver, FeatureTable
from fastadv._backend.parallel import ParallelExecutor, raise_if_cancelled
from fastadv._backend.protocol import FoldRegressions, LossSums, RidgeBatch, TestRowBatch
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.solvers.base import Stage2Solution
from fastadv._two_stage.solvers.dual import DualSolution, DualSolver, FoldSolutions
from fastadv._types import Array, Indices, Matrix, Vector

# Columns whose difference is below this fraction of their norm are duplicates.
_DUPLICATE_RTOL = 1e-13
# Each outer iteration of the full fit adds this many features per row, or triples the working set if more.
_WORKING_SET_FEATURES_PER_ROW = 2


class DistinctColumns:
    """The columns of K, with those that are equal up to sign merged into one.

    Duplicates tie, and at a small penalty rounding error would decide how their coefficient is divided. The
    exact solution divides it in proportion to the squared radii ρ², and equals that of one feature whose ρ²
    is the sum of theirs.
    """

    def __init__(self, columns: Matrix, radii: Vector) -> None:
        # Duplicates are adjacent when sorted by their inner product with a fixed generic vector.
        keys = columns @ np.cos(np.arange(columns.shape[1]) ** 2)
        order = np.argsort(np.abs(keys), kind="stable")
        signs = np.where(keys < 0, -1.0, 1.0)
        tolerances = _DUPLICATE_RTOL * np.sqrt(np.vecdot(columns, columns))[order[1:]]
        is_duplicate = np.diff(np.abs(keys[order])) <= tolerances
        first, second = order[:-1][is_duplicate], order[1:][is_duplicate]
        differences = columns[first] * signs[first, None] - columns[second] * signs[second, None]
        is_duplicate[is_duplicate] = np.linalg.norm(differences, axis=1) <= tolerances[is_duplicate]

        is_representative = np.append(True, ~is_duplicate)
        representative_of = np.empty_like(order)
        representative_of[order] = order[is_representative][np.cumsum(is_representative) - 1]
        representatives, merged_indices = np.unique(representative_of, return_inverse=True)
        self.merged_indices: Indices = merged_indices
        self.columns = np.ascontiguousarray(columns[representatives] if is_duplicate.any() else columns)
        self.radii_sq = np.bincount(merged_indices, radii**2)
        self.coef_fractions = signs * signs[representative_of] * radii**2 / self.radii_sq[merged_indices]
        self.norms_sq = np.vecdot(self.columns, self.columns)

    def make_feature_table(self, ridge: float, filter_factors: Vector) -> FeatureTable:
        norms_sq = self.norms_sq
        if filter_factors.min() < 1:
            norms_sq = np.einsum("ir,ir,r->i", self.columns, self.columns, filter_factors)
        return FeatureTable(self.columns, np.sqrt(filter_factors), np.sqrt(norms_sq), ridge / self.radii_sq)

    def expand_coefs(self, coefs: Matrix) -> Matrix:
        """Map ``coefs`` of shape (n_fits, n_distinct) to the coefficients of all movable features."""
        return coefs[:, self.merged_indices] * self.coef_fractions


class DualLinfSolution(DualSolution):
    """One elastic net for each candidate."""

    solver: DualLinfSolver

    def __init__(self, solver: DualLinfSolver, ridge: float, candidates: CandidateBatch) -> None:
        super().__init__(solver, ridge, candidates)
        self.columns = solver.distinct_columns.columns
        self.features = solver.distinct_columns.make_feature_table(
            ridge, solver.schur.compute_filter_factors(ridge)
        )
        with limit_blas_threads(1):  # The products are small, and alternate between NumPy's and SciPy's BLAS.
            solved = [self._solve_full(full) for full in self.full]
        self.nets = [net for net, _ in solved]
        self.gradients = [gradients for _, gradients in solved]
        self.norms = np.array([np.abs(net.get_coefs()).sum() for net in self.nets])
        l1_penalties = np.array([net.l1_penalty for net in self.nets])
        self.shrinkages = np.where(self.norms > 0, l1_penalties / candidates.epsilons, np.inf)

    @cached_property
    def sensitivities(self) -> Matrix:
        return self.solver.distinct_columns.expand_coefs(np.array([net.get_coefs() for net in self.nets]))

    def _solve_full(self, full: FoldRegressions) -> tuple[ElasticNetSolver, Vector]:
        """Solve the full fit, growing the working set until no other feature violates its condition.

        Return the solver, and each feature's gradient divided by the ℓ₁ penalty. Each iteration starts from θ
        = 0, because at a very small penalty the previous solution is a poor starting point.
        """
        in_working_set = np.zeros(len(self.columns), dtype=bool)
        n_added = _WORKING_SET_FEATURES_PER_ROW * self.columns.shape[1]
        while True:
            raise_if_cancelled()
            net = ElasticNetSolver(self.features, full)
            if not net.solve_full(in_working_set):
                raise FloatingPointError(
                    "The ℓ∞ active set did not converge because of rounding error: raise ridge_alpha."
                )
            gradients = self.columns @ net.get_scaled_dual()
            magnitudes = np.where(in_working_set, 0, np.abs(gradients))
            if magnitudes.max() <= 1:
                return net, gradients
            n_added = min(max(n_added, 2 * np.count_nonzero(in_working_set)), len(magnitudes))
            in_working_set[np.argpartition(magnitudes, -n_added)[-n_added:]] = True

    def evaluate_folds(
        self,
        rows: RidgeBatch,
        test_batch: TestRowBatch,
        samples: Array | None,
        sensitivities: Array | None = None,
    ) -> LossSums:
        solve = partial(self._solve_folds, returns_coefs=sensitivities is not None)
        return self._compute_loss_sums(solve, rows, test_batch, samples, sensitivities)

    def _solve_folds(self, index: int, folds: FoldRegressions, returns_coefs: bool = False) -> FoldSolutions:
        full = self.nets[index]
        net = ElasticNetSolver(self.features, folds)
        in_working_set = np.zeros((len(folds), len(self.columns)), dtype=bool)
        coefs = np.empty(in_working_set.shape) if returns_coefs else None
        unsolved = np.arange(len(folds))
        with limit_blas_threads(1):
            # One Newton step on the full fit's active set gives each fold's initial working set.
            gradients = net.step_folds(full) @ self.columns.T
            full.expand_working_sets(self.gradients[index], gradients, in_working_set, unsolved)
            while unsolved.size:
                raise_if_cancelled()
                duals = net.solve_folds(full, in_working_set, unsolved, coefs)
                gradients = np.matmul(duals, self.columns.T, out=gradients[: len(duals)])
                has_violation = full.expand_working_sets(
                    self.gradients[index], gradients, in_working_set, unsolved
                )
                unsolved = unsolved[has_violation]
        residuals, norms, l1_penalties = net.get_fold_results()
        return FoldSolutions(
            residuals,
            norms,
            np.where(norms > 0, l1_penalties * folds.covariance_scales / folds.epsilon, np.inf),
            None if coefs is None else self.solver.distinct_columns.expand_coefs(coefs),
        )


class DualLinfSolver(DualSolver):
    """The dual solver for per-feature radii under the ℓ∞ norm."""

    has_expensive_penalty_search = True
    # Large enough for an efficient product with all features, and small enough to divide among threads.
    preferred_batch_rows = 48

    @cached_property
    def distinct_columns(self) -> DistinctColumns:
        return DistinctColumns(self.schur.factor.T, self.schur.radii)

    def prepare(self, workers: ParallelExecutor) -> None:
        self.distinct_columns  # noqa: B018

    def _solve_at_shift(self, candidates: CandidateBatch, ridge: float) -> Stage2Solution:
        return DualLinfSolution(self, ridge, candidates)
