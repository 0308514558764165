"""The ``Backend`` protocol for the per-row work of a fit, and its argument and result types.

Each cross-validation fold has ``fold_size`` test rows, and ``n_rows = fold_size * n_folds``. An array over
rows lists the first test row of every fold, then the second, and so on. Each row is multiplied by the square
root of its sample weight w. A candidate is one combination of target, ridge penalty, attack radius and noise
variance. Stage 1 is the ridge fit b, and stage 2 computes the robust coefficients θ from it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from fastadv._backend.interpolation import NodeSums, SpectrumInterpolation
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# A table of shape (n_candidates, 4), and the mask (n_folds,) of the folds that need a refit. With L a fold's
# weighted adversarial loss and w its weight, the columns are ΣL, the same without the attack, ΣL² and ΣwL.
type LossSums = tuple[Matrix, Mask]


@dataclass(frozen=True)
class TestRowBatch:
    """The test rows of a batch of folds, in the eigenbasis of a scatter matrix."""

    # z, (rank, n_rows). A kernel ignores any rows of this array beyond its rank.
    coords: Matrix
    sqrt_weight: Matrix  # (fold_size, n_folds)
    # I minus the test rows' block of the hat matrix, (fold_size, fold_size, n_folds).
    residual_projection: Array
    # (fold_size, n_folds). A smaller pivot of a fold's penalized system is dominated by rounding error.
    min_pivot: Matrix
    backend: Backend = field(kw_only=True)  # which can read these arrays

    @cached_property
    def fold_weights(self) -> Vector:
        """The total sample weight of each fold's test rows, of shape (n_folds,)."""
        return np.einsum("mj,mj->j", self.sqrt_weight, self.sqrt_weight)

    def select_folds(self, folds: Mask | Indices | slice) -> Self:
        """Return a copy with only the given ``folds``."""
        n_folds = self.residual_projection.shape[2]
        selected: dict[str, Any] = {}  # keyword arguments of ``replace``
        for entry in fields(self):
            array = getattr(self, entry.name)
            if isinstance(array, np.ndarray):
                columns = np.ascontiguousarray(array.reshape(-1, n_folds)[:, folds])
                n_columns = array.shape[-1] // n_folds * columns.shape[1]
                selected[entry.name] = columns.reshape(*array.shape[:-1], n_columns)
        return replace(self, **selected)


@dataclass(frozen=True)
class RidgeBatch(TestRowBatch):
    """Test rows in the labeled rows' eigenbasis. The last row of ``coords`` is √w, for the intercept."""

    ols_residuals: Matrix  # of least squares, (n_targets, n_rows)
    row_ids: Indices  # (fold_size, n_folds)
    # An unlabeled test row has zero weight in the other arrays. If there is one, this holds √w·(x̃, 1) for
    # every test row, with its true weight w and centered features x̃, in shape (n_features + 1, n_rows).
    # Otherwise its first dimension is 0.
    features: Matrix
    node_sums: NodeSums | None = None  # of all targets, if they are cached

    def select_folds(self, folds: Mask | Indices | slice) -> Self:
        # A caller needs the node sums of few targets, which cost less to compute than all of them to copy.
        return replace(super().select_folds(folds), node_sums=None)


class FoldRoute(Enum):
    """How a back end evaluates the ridge and ℓ₂ folds. All routes give the same results."""

    KERNELS = "fused loops over the eigenbasis, for each fold and candidate"
    PRODUCTS = "matrix products with the rows' coordinates; candidates come sorted by penalty"
    INTERPOLATION = "matrix products with the rows' node sums; candidates come sorted by target"


@dataclass(frozen=True)
class RidgeCandidates:
    """Stage 1 of a batch of candidates. ridge_folds.pxi derives the tables."""

    interpolation: SpectrumInterpolation  # of the labeled scatter matrix's eigenvalues s
    cross_products: Matrix  # Xᵀy in its eigenbasis, (n_targets, rank)
    target_indices: Indices  # (n_candidates,)
    penalties: Vector  # a > 0, (n_candidates,)
    route: FoldRoute = FoldRoute.KERNELS

    @property
    def eigenvalues(self) -> Vector:
        return self.interpolation.eigenvalues

    def compute_leverage_weights(self, penalties: Vector) -> Matrix:
        """Return a/(s(s + a)) for each a in ``penalties``, of shape (len(penalties), rank)."""
        return penalties[:, None] / (self.eigenvalues + penalties[:, None]) / self.eigenvalues

    @cached_property
    def leverage_weights(self) -> Matrix:
        return self.compute_leverage_weights(self.penalties)

    @cached_property
    def node_bias_factors(self) -> Matrix:
        """a/(ŝ + a) at the interpolation's nodes ŝ, of shape (n_candidates, n_nodes)."""
        return self.penalties[:, None] / (self.interpolation.nodes + self.penalties[:, None])

    @cached_property
    def residual_weights(self) -> Matrix:
        """The leverage weights times each candidate's cross products, of shape (n_candidates, rank)."""
        return self.leverage_weights * self.cross_products[self.target_indices]


@dataclass(frozen=True)
class L2Batch(TestRowBatch):
    """Test rows in the eigenbasis of stage 2's covariance. ``sqrt_weight`` is 0 for an unlabeled row."""

    covariance_scales: Vector  # (n_folds,), the factor by which each fold's downdated covariance is rescaled
    # (n_penalties, rank, n_rows), or None to use ``coords``. With the held-out residuals e, a fold's stage-1
    # coefficients are b⁻ = b − influence_scales ∘ Σ e·influence.
    influences: Array | None = None
    # (∂α/∂b)·A⁻¹x̃, (n_candidates, n_rows), where A is the ridge system's matrix. If given, each fold's α is
    # approximated to first order instead of solved for.
    shrinkage_gradients: Matrix | None = None


@dataclass(frozen=True)
class L2Candidates:
    """The full-data fits of a batch of candidates under an ℓ₂ threat, in stage 2's eigenbasis.

    l2_folds.pxi defines the symbols. The vectors from ``epsilons`` on have shape (n_candidates,).
    """

    eigenvalues: Vector  # μ, (rank,)
    inverse_eigenvalues: Vector  # 1/μ, or 0 where μ = 0
    eigenvalue_range: tuple[float, float]  # minimum and maximum of the positive eigenvalues
    is_identity: bool
    downdate_factor: float  # 1/(total sample weight), or 0 for a precomputed covariance
    coefs: Matrix  # the stage-1 coefficients b, (n_candidates, rank)
    influence_scales: Matrix  # (n_candidates, rank)
    influence_indices: Indices  # each candidate's index into ``L2Batch.influences``
    epsilons: Vector
    noise_vars: Vector
    shrinkages: Vector  # α
    min_norms_sq: Vector  # a smaller ‖b⁻‖² is dominated by cancellation error
    n_labeled: int
    # Returns the derivative of α − rhs(α) at each root, which only the fused kernels need.
    compute_slopes: Callable[[], Vector]
    cache: dict[str, Any] = field(default_factory=dict, init=False)  # for tables that a back end derives

    @property
    def equation_slopes(self) -> Vector:
        return self.compute_slopes()

    def select(self, indices: Indices) -> L2Candidates:
        """Return the candidates at ``indices``."""
        return replace(
            self,
            coefs=self.coefs[indices],
            influence_scales=self.influence_scales[indices],
            influence_indices=self.influence_indices[indices],
            epsilons=self.epsilons[indices],
            noise_vars=self.noise_vars[indices],
            shrinkages=self.shrinkages[indices],
            min_norms_sq=self.min_norms_sq[indices],
            compute_slopes=lambda: self.equation_slopes[indices],
        )


class TableauLike(Protocol):
    """One candidate's lasso, solved for the unknowns of one active set. lasso_folds.pxi has the symbols."""

    epsilon: float
    noise_var: float
    reference_coef: Vector  # the reference point of θ, which is 0 where ``signs`` is 0
    coef_offset: Vector  # b − reference_coef
    gradient: Vector  # M(b − reference_coef)
    quadratic_loss: float  # ΔᵀMΔ at an ℓ₁ penalty of 0
    sqrt_diagonal: Vector  # √Mᵢᵢ
    gradient_tolerance: float  # the rounding error of gᵢ/√Mᵢᵢ
    signs: Vector  # 0 for an inactive variable
    solution: Vector  # any θ with those signs
    l1_penalty: float
    constant_term: Vector  # the unknowns equal constant_term + l1_penalty·penalty_slope
    penalty_slope: Vector

    def get_column(self, variable: int) -> Vector: ...


@dataclass(frozen=True)
class LassoBatch:
    """The test rows of a batch of folds as additional variables of a lasso tableau.

    The first four arrays have shape (n_rows, n_variables). lasso_folds.pxi defines the symbols.
    """

    influence: Matrix  # a fold's b⁻ = b − Σ e·influence, for its held-out residuals e
    gradient_influence: Matrix  # M·influence
    swept_influence: Matrix  # a fold's constant term is constant_term − Σ e·swept_influence
    tableau_columns: Matrix  # the test rows' columns of the tableau
    tableau_block: Array  # the test rows' diagonal block of the tableau, (fold_size, fold_size, n_folds)
    initial_diagonal: Matrix  # that block's diagonal when no variable is active, (fold_size, n_folds)
    min_pivot: Matrix  # (fold_size, n_folds)
    covariance_scales: Vector  # (n_folds,)
    downdate_factor: float
    max_pivots: int


@dataclass(frozen=True)
class FoldRegressions:
    """Stage 2 of a batch of folds for one candidate, as regressions on pseudo-labels p.

    This form is used with more features than rows. Each test row is removed by giving it a free variable γ.
    With the design matrix L, the fold's quadratic loss is its covariance scale times the minimum over γ of

        J = ‖p − Lθ − Cγ‖² + γᵀHγ + 2γ·offsets + ridge·‖θ‖² − loss_offset.
    """

    epsilon: float
    noise_var: float
    pseudo_labels: Matrix  # p, (n_folds, rank), or (1, rank) if all folds share it
    test_rows: Array  # Cᵀ, (n_folds, fold_size, rank)
    residual_projection: Array  # H, (n_folds, fold_size, fold_size)
    offsets: Matrix  # (n_folds, fold_size)
    # (n_folds, fold_size). A smaller pivot of the system for γ is dominated by rounding error.
    min_pivots: Matrix
    loss_offsets: Vector  # (n_folds,), the constant that is subtracted in J
    loss_magnitudes: Vector  # (n_folds,), the magnitude of the terms that cancel in J
    covariance_scales: Vector  # (n_folds,)

    def __len__(self) -> int:
        return len(self.covariance_scales)

    def __getitem__(self, folds: Indices) -> FoldRegressions:
        return replace(
            self,
            pseudo_labels=self.pseudo_labels if len(self.pseudo_labels) == 1 else self.pseudo_labels[folds],
            test_rows=self.test_rows[folds],
            residual_projection=self.residual_projection[folds],
            offsets=self.offsets[folds],
            min_pivots=self.min_pivots[folds],
            loss_offsets=self.loss_offsets[folds],
            loss_magnitudes=self.loss_magnitudes[folds],
            covariance_scales=self.covariance_scales[folds],
        )


class Backend(Protocol):
    """The per-row work of a fit. A data source supplies the back end that can read its rows.

    Tables that do not depend on the rows are NumPy arrays, and so are the sums that come back. Arrays over
    rows belong to the back end. A back end is sent to Dask's workers, so it must be picklable.
    """

    @property
    def max_tile_fold_size(self) -> int:
        """The largest number of test rows in a fold that the back end solves many folds at a time."""
        ...

    @property
    def folds_per_tile(self) -> int:
        """The number of such folds that it solves together. A batch is best a multiple of this."""
        ...

    def sum_shifted_rows(self, parts: list[Any], weight: Vector | None, origin: Vector) -> Vector:
        """Return Σⱼ weightⱼ(xⱼ − origin), for the rows xⱼ of the dense ``parts`` side by side."""
        ...

    def center_rows(
        self, parts: list[Any], origin: Vector, offset: Vector, row_scales: Vector | None, use_workspace: bool
    ) -> Matrix:
        """Return row_scalesⱼ((xⱼ − origin) − offset) in float64, for the rows xⱼ of ``parts`` side by side.

        With ``use_workspace``, the result is valid only until this thread's next such call.
        """
        ...

    def project_rows(self, table: Matrix, rows: Matrix, workspace_name: str | None = None) -> Matrix:
        """Return table·rowsᵀ, for ``table`` (n_outputs, n_columns) and ``rows`` (n_rows, n_columns).

        With a ``workspace_name``, the result is valid only until this thread next uses that name.
        """
        ...

    def predict_rows(self, X: Any, coef: Matrix) -> Matrix:
        """Return X·coefᵀ in float64, for rows ``X`` of any numeric dtype."""
        ...

    def compute_fold_grams(self, coords: Matrix, factors: Vector, fold_size: int) -> Array:
        """Return Σᵢ factorsᵢ zᵢzᵢᵀ for each fold, of shape (fold_size, fold_size, n_folds).

        zᵢ holds the fold's entries in row i of ``coords``, which has at least ``len(factors)`` rows.
        """
        ...

    def sum_test_losses(self, residuals: Matrix, max_shifts: Matrix, sqrt_weight: Matrix) -> LossSums:
        """Sum the losses of ``residuals`` (n_candidates, n_rows), which hold √w·r.

        ``max_shifts`` is the largest adversarial change in a prediction, of shape (n_candidates, n_folds) or
        (n_candidates, 1). ``sqrt_weight`` has shape (fold_size, n_folds).
        """
        ...

    def choose_fold_route(
        self,
        candidates: RidgeCandidates,
        n_rows: int,
        fold_size: int,
        is_attacked: bool,
        node_sum_fraction: float,
    ) -> FoldRoute:
        """Return the route for one pass over ``n_rows`` test rows.

        The pass bears ``node_sum_fraction`` of the cost of the node sums, which other passes may share.
        If ``is_attacked``, the threat is an ℓ₂ ball and stage 2 shares the labeled eigenbasis.
        """
        ...

    def evaluate_ridge_folds(
        self, batch: RidgeBatch, candidates: RidgeCandidates, out: Matrix | None
    ) -> LossSums:
        """Sum the held-out losses of stage 1. ``out`` (n_candidates, n_rows) receives the residuals."""
        ...

    def evaluate_l2_folds(
        self,
        rows: RidgeBatch,
        ridge: RidgeCandidates,
        batch: L2Batch,
        candidates: L2Candidates,
        row_results: Array | None,
    ) -> LossSums:
        """Sum the held-out losses under an ℓ₂ threat. ``rows`` and ``ridge`` are stage 1 of the same folds.

        ``row_results`` (3, n_candidates, n_rows) receives the robust residuals, ‖θ⁻‖ and α⁻.
        """
        ...

    def solve_lasso_folds(
        self, tableau: TableauLike, batch: LassoBatch, residuals: Vector, out: Matrix, coefs: Matrix | None
    ) -> None:
        """Solve stage 2 of each fold under an ℓ∞ threat. ``out`` (3, n_rows) is as ``row_results`` above.

        ``coefs`` (n_folds, n_variables) receives each fold's solution.
        """
        ...
