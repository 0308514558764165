"""Stage 2 for wide data, as a regression on pseudo-labels that needs no (n_features, n_features) matrix.

Stage 2 minimizes (θ − b)ᵀB(θ − b) plus a penalty on Dθ, where b is stage 1's ridge fit and D is the threat.
Its matrix is B = LᵀL + ridge·I, where L = diag(√μ)Vᵀ has ``rank`` rows, and μ and V are the nonzero
eigenvalues and the eigenvectors of the covariance. b lies in the span of V, so Bb = Lᵀp for the pseudo-labels
p = (μ + ridge)∘Vᵀb/√μ, and

    (θ − b)ᵀB(θ − b) = ‖p − Lθ‖² + ridge·‖θ‖² − loss_offset,
    loss_offset = p·u⁰,    u⁰ = p − Lb = ridge·Vᵀb/√μ.

Removing a row from a regression is equivalent to giving it a free variable γ. Let the columns of C be the
indicator vectors of a fold's test rows, projected to L's row basis, and let H be their residual projection:
the Gram matrix of the parts that this basis misses. With b the fold's own stage-1 fit, the fold's quadratic
form is its covariance scale times the minimum over γ of

    J = ‖p − Lθ − Cγ‖² + γᵀHγ + 2γ·offsets + ridge·‖θ‖² − loss_offset,    offsets = Cᵀu⁰.

The test rows' weighted residuals √w·r are then their stage-1 residuals plus γ√T, where T is the total weight.
The code shifts the origin of γ to where that sum is zero, which changes p, the offsets and the loss offset.
If every row is labeled, all folds then share one p.

The fixed part of θ is eliminated as in ``subspace``: the row basis is rotated by W, L becomes K, θ becomes
Dθ, and each squared residual is weighted by its filter factor. ``dual_l2`` and ``dual_linf`` solve these
regressions for the two norms.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastadv._backend.protocol import FoldRegressions, LossSums, RidgeBatch, TestRowBatch
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.projection import compute_covariance_scales
from fastadv._two_stage.solvers.base import N_TABLES_PER_SOLUTION, Stage2Solution
from fastadv._two_stage.solvers.subspace import SubspaceSolver
from fastadv._types import Array, Mask, Matrix, Vector

# A fold's J is a difference of terms of the order of the full fit's ‖b‖². The fold is refitted if its own
# ‖b‖² is below this fraction of that.
_MIN_RELATIVE_NORM_SQ = 1e-7


@dataclass(frozen=True)
class FoldSolutions:
    """The results of stage 2 for a batch of folds. A norm of NaN marks a fold that needs a refit."""

    residuals: Matrix  # γ, of shape (n_folds, fold_size)
    norms: Vector  # ‖Dθ‖
    shrinkages: Vector
    sensitivities: Matrix | None = None  # Dθ, of shape (n_folds, n_movable), if it was requested


class DualSolver(SubspaceSolver):
    """The base of the solvers for the empirical covariance and more movable coordinates than rows."""

    @cached_property
    def _from_labeled_basis(self) -> Matrix:
        """The matrix that maps row vectors from the labeled eigenbasis to the covariance's eigenbasis."""
        return self.covariance.to_labeled_basis(np.eye(len(self.covariance.eigenvalues))).T

    def compute_pseudo_labels(self, ridge_coefs: Matrix, ridge: float) -> tuple[Matrix, Matrix]:
        """Return p and u⁰ for each row b of ``ridge_coefs``, which is in the labeled eigenbasis."""
        if not self.covariance.is_labeled_eigenbasis:
            ridge_coefs = ridge_coefs @ self._from_labeled_basis
        whitened = ridge_coefs * self.schur.whitening
        return whitened * (self.covariance.eigenvalues + ridge), whitened * ridge

    def rotate_to_fixed_basis(self, vectors: Array) -> Array:
        """Rotate the last axis of ``vectors`` from L's row basis to K's."""
        rotation = self.schur.fixed_left_vectors
        if rotation is None:
            return np.ascontiguousarray(vectors)
        return (vectors.reshape(-1, len(rotation)) @ rotation).reshape(vectors.shape)

    def count_table_entries(self, n_candidates: int) -> int:
        rank, n_movable = self.schur.factor.shape
        return N_TABLES_PER_SOLUTION * n_candidates * (n_movable + rank**2)

    def estimate_work_per_penalty(self) -> int:
        rank, n_movable = self.schur.factor.shape
        return rank * (n_movable + rank**2)


class DualSolution(Stage2Solution):
    """The stage-2 fits of some candidates that share one penalty."""

    def __init__(self, solver: DualSolver, ridge: float, candidates: CandidateBatch) -> None:
        super().__init__(solver.decomposition, candidates)
        self.solver = solver
        self.ridge = ridge
        self.full = [self._make_full_regression(index) for index in range(len(candidates))]

    @property
    @abstractmethod
    def sensitivities(self) -> Matrix:
        """Dθ, of shape (n_candidates, n_movable)."""

    @abstractmethod
    def _solve_folds(self, index: int, folds: FoldRegressions) -> FoldSolutions: ...

    def compute_coefs(self) -> Matrix:
        schur = self.solver.schur
        coefs = np.zeros((len(self.candidates), len(self.decomposition.mean_shift)))
        if schur.fixed_svd is not None and schur.fixed_left_vectors is not None:
            # The fixed part of θ is the ridge fit to the pseudo-labels' residual after Dθ.
            values = schur.fixed_svd.values
            labels = np.vstack([full.pseudo_labels for full in self.full])
            label_residuals = labels[:, : len(values)] - self.sensitivities @ schur.factor[: len(values)].T
            coefs = schur.fixed_svd.expand(label_residuals * np.sqrt(values) / (self.ridge + values))
        return schur.replace_sensitivity(coefs, self.sensitivities)

    def _make_full_regression(self, index: int) -> FoldRegressions:
        """Return the full fit of candidate ``index``, as one fold without test rows."""
        labels, ridge_duals = self.solver.compute_pseudo_labels(self.ridge_coefs[index, None], self.ridge)
        loss_offsets = np.vecdot(labels, ridge_duals)
        return FoldRegressions(
            epsilon=self.candidates.epsilons[index],
            noise_var=self.candidates.noise_vars[index],
            pseudo_labels=self.solver.rotate_to_fixed_basis(labels),
            test_rows=np.empty((1, 0, labels.shape[1])),
            residual_projection=np.empty((1, 0, 0)),
            offsets=np.empty((1, 0)),
            min_pivots=np.empty((1, 0)),
            loss_offsets=loss_offsets,
            loss_magnitudes=loss_offsets,
            covariance_scales=np.ones(1),
        )

    def _make_fold_regressions(
        self, index: int, rows: RidgeBatch, test_batch: TestRowBatch, residuals: Matrix
    ) -> tuple[FoldRegressions, Mask]:
        """Build the folds' regressions from their stage-1 ``residuals`` √w·e, of shape (n_folds, fold_size).

        Also return a mask of the folds whose b has lost precision by cancellation.
        """
        solver = self.solver
        values = self.decomposition.labeled_spectrum.values
        n_folds, fold_size = residuals.shape
        labeled_coords = rows.coords[:-1].reshape(-1, fold_size, n_folds)
        ridge_coefs = self.ridge_coefs[index]
        changes = np.einsum("imf,fm->fi", labeled_coords, residuals) / (
            values + self.candidates.penalties[index]
        )
        fold_ridge_coefs = ridge_coefs - changes
        has_cancellation = np.vecdot(fold_ridge_coefs, fold_ridge_coefs) < _MIN_RELATIVE_NORM_SQ * (
            ridge_coefs @ ridge_coefs
        )
        labels, ridge_duals = solver.compute_pseudo_labels(fold_ridge_coefs, self.ridge)

        sqrt_total_weight = np.sqrt(self.decomposition.total_weight)
        whitening = solver.schur.whitening / sqrt_total_weight
        coords = test_batch.coords[: len(whitening)].reshape(-1, fold_size, n_folds)
        test_rows = np.multiply(coords.T, whitening, order="C")
        residual_projection = np.ascontiguousarray(test_batch.residual_projection.T)
        offsets = np.matvec(test_rows, ridge_duals)

        # Shift the origin of γ to where the held-out residuals are zero.
        origin = residuals / sqrt_total_weight
        projected_origin = np.matvec(residual_projection, origin)
        loss_offsets = np.vecdot(labels, ridge_duals) + np.vecdot(origin, 2 * offsets - projected_origin)
        if solver.covariance.is_labeled_eigenbasis:
            labels = self.full[index].pseudo_labels
        else:
            labels = solver.rotate_to_fixed_basis(labels + np.vecmat(origin, test_rows))
        folds = replace(
            self.full[index],
            pseudo_labels=labels,
            test_rows=solver.rotate_to_fixed_basis(test_rows),
            residual_projection=residual_projection,
            offsets=offsets - projected_origin,
            min_pivots=np.ascontiguousarray(test_batch.min_pivot.T),
            loss_offsets=loss_offsets,
            loss_magnitudes=np.abs(loss_offsets) + self.full[index].loss_offsets,
            covariance_scales=compute_covariance_scales(test_batch, solver.covariance.downdate_factor),
        )
        return folds, has_cancellation

    def evaluate_folds(self, rows: RidgeBatch, test_batch: TestRowBatch, samples: Array | None) -> LossSums:
        return self._compute_loss_sums(self._solve_folds, rows, test_batch, samples)

    def _compute_loss_sums(
        self,
        solve: Callable[[int, FoldRegressions], FoldSolutions],
        rows: RidgeBatch,
        test_batch: TestRowBatch,
        samples: Array | None,
        sensitivities: Array | None = None,
    ) -> LossSums:
        fold_size, n_folds = rows.row_ids.shape
        row_residuals = np.empty((len(self.candidates), rows.row_ids.size))
        _, needs_refit = rows.backend.evaluate_ridge_folds(rows, self.ridge_tables, row_residuals)
        clean_residuals = row_residuals.reshape(-1, fold_size, n_folds)
        clean_residuals[:, :, needs_refit] = 0

        results = np.full((3, len(self.candidates), fold_size, n_folds), np.nan)
        residuals, norms, shrinkages = results
        for index in range(len(self.candidates)):
            folds, has_cancellation = self._make_fold_regressions(
                index, rows, test_batch, clean_residuals[index].T
            )
            valid_folds = np.flatnonzero(~(needs_refit | has_cancellation))
            if valid_folds.size:
                solutions = solve(index, folds[valid_folds])
                residuals[index][:, valid_folds] = (
                    np.sqrt(self.decomposition.total_weight) * solutions.residuals.T
                )
                norms[index][:, valid_folds] = solutions.norms
                shrinkages[index][:, valid_folds] = solutions.shrinkages
                if sensitivities is not None:
                    sensitivities[index, valid_folds] = solutions.sensitivities
        residuals[:, rows.sqrt_weight == 0] = 0  # unlabeled test rows
        if samples is not None:
            samples[:] = results.reshape(samples.shape)
        max_shifts = self.candidates.epsilons[:, None] * norms[:, 0]
        return rows.backend.sum_test_losses(
            residuals.reshape(len(max_shifts), -1), max_shifts, rows.sqrt_weight
        )
