"""Worst cases, in closed form, of a model whose outputs are affine in the columns that a threat can change.

A threat adds Dᵀu to a row, where the rows of D are its directions and ‖u‖ ≤ ε. For radii, D is diagonal.
The sensitivity Dθ of an output with slopes θ is its change along each direction, and the attack can change
the output by ε times the dual norm of Dθ. The slopes come from the model's coefficients, from the chain rule
through its transformers, or from finite differences.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.inputs import check_features, check_rows
from fastadv._data.prediction import predict_linear
from fastadv._data.rows import RowSource
from fastadv._data.tables import (
    add_to_columns,
    get_column_values,
    get_first_rows,
    iter_row_slices,
    map_row_batches,
    replace_columns,
    sum_row_batches,
    to_dense,
    to_table,
)
from fastadv._estimators.wrappers import transform_steps
from fastadv._linalg.limits import check_memory
from fastadv._threat import BoxThreat, RadiiThreat, RowwiseThreat, Threat, check_threat
from fastadv._threat.fitted_steps import has_breakpoints
from fastadv._threat.jacobian import (
    JacobianEstimator,
    NonlinearityError,
    adapt_to_missing_values,
    compute_compressed_changes,
    repeat_row,
)
from fastadv._threat.models import MissingValueThreat
from fastadv._types import Indices, Matrix, Vector
from fastadv._validation.arrays import is_dask, to_numeric_array
from fastadv._validation.devices import DeviceArray
from fastadv._validation.parameters import check_finite
from fastadv.metrics._models import UnwrappedModel

# With fewer directions than this, one finite difference per direction is as fast as a compressed Jacobian.
_MIN_COMPRESSED_DIRECTIONS = 128


class AttackDirections(NamedTuple):
    """Row i maximizes ``signs[i] * outputs @ objectives[indices[i]]``. A sign of 0 leaves it unchanged."""

    objectives: Matrix
    indices: Indices
    signs: Vector


@dataclass(frozen=True)
class AttackedModel(ABC):
    """The outputs of a model on X, and the largest changes that an attack can make to them.

    ``inputs`` has one row for each row of X, and a ``block`` is an in-memory batch of its rows.
    """

    inputs: Any

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """The number of targets or classes."""

    def make_rows(self, y: Any, sample_weight: Any, executor: ParallelExecutor) -> tuple[RowSource, bool]:
        """Return ``inputs`` with their labels and weights, and whether y has a target axis."""
        return check_rows(None, self.inputs, y, sample_weight, executor, reset=False)

    @abstractmethod
    def compute_outputs(self, block: Any, executor: ParallelExecutor | None = None) -> Matrix:
        """Return the outputs without an attack, of shape (n_rows, n_outputs)."""

    @abstractmethod
    def compute_max_changes(self, block: Any, epsilon: Any) -> tuple[Matrix, Matrix]:
        """Return the largest decrease and increase of each output, of shape (n_rows or 1, n_outputs).

        ``epsilon`` is a number, or has one value per output.
        """

    @abstractmethod
    def compute_margin_losses(self, block: Any, classes: Indices, epsilon: float) -> Matrix:
        """Return the most that each score can gain on that of the row's class, as (n_rows, n_classes)."""


@dataclass(frozen=True)
class AffineModel(AttackedModel):
    """A model that is affine along the threat.

    For a linear model without transformers, ``inputs`` is X, which is then read only once. Otherwise ``coef``
    is None, and the first columns of ``inputs`` are the outputs.
    """

    coef: Matrix | None
    intercept: Vector
    sensitivity: Matrix  # (n_outputs, n_directions)
    uses_finite_differences: bool
    threat: Threat | RowwiseThreat

    @property
    def n_outputs(self) -> int:
        return len(self.sensitivity)

    def compute_outputs(self, block: Any, executor: ParallelExecutor | None = None) -> Matrix:
        block = to_numeric_array(block, "X")
        if self.coef is None:
            return block[:, : self.n_outputs] + self.intercept
        return predict_linear(block, self.coef, self.intercept, executor or ParallelExecutor())

    def compute_radii(self, executor: ParallelExecutor) -> Vector:
        """Return the certified radius of each row of the in-memory ``inputs``."""
        scores = self.compute_outputs(self.inputs, executor)
        margins = scores.max(axis=1, keepdims=True) - scores
        return self._compute_required_epsilons(scores.argmax(axis=1), margins).min(axis=1)

    @abstractmethod
    def _compute_required_epsilons(self, classes: Indices, margins: Matrix) -> Matrix:
        """Return the ε above which ``compute_margin_losses`` exceeds ``margins``, (n_rows, n_classes)."""

    @abstractmethod
    def compute_contributions(self, objectives: Matrix, epsilon: Any) -> Matrix:
        """Split the largest change of ``outputs @ objective`` among the directions, for each objective."""

    @abstractmethod
    def perturb(self, X: Any, directions: AttackDirections, epsilon: float, n_copies: int) -> Any:
        """Return an attacked copy of the user's table X, if ``n_copies`` of it fit in memory."""


def _check_attack_memory(X: Any, n_columns: int, n_new_entries: float, n_copies: int) -> None:
    size = float(X.shape[0]) * X.shape[1]
    if sparse.issparse(X):  # an entry and its index take at most the space of two floats
        size = 2.0 * (X.nnz + n_new_entries)
    # The perturbation and the original columns are held besides the results.
    check_memory(
        size * (n_copies + 2), f"attack fills {n_columns:,} columns of X's {X.shape[0]:,} rows, which"
    )


@dataclass(frozen=True)
class UniformAffineModel(AffineModel):
    """An affine model under a threat that allows every row the same perturbations."""

    threat: Threat

    @cached_property
    def _unit_ball(self) -> Threat:
        """The threat in the coordinates u, whose methods take a sensitivity in place of coefficients."""
        return RadiiThreat(np.ones(self.sensitivity.shape[1]), self.threat.norm)

    @cached_property
    def _dual_norms(self) -> Vector:
        """‖Dθ‖ for each output."""
        return self._unit_ball.compute_dual_norm(self.sensitivity)

    @cached_property
    def _pairwise_dual_norms(self) -> Matrix:
        """‖D(θₖ − θₗ)‖ for each pair of classes."""
        metric = "euclidean" if self.threat.norm == 2 else "cityblock"
        return cdist(self.sensitivity, self.sensitivity, metric)

    def compute_max_changes(self, block: Any, epsilon: Any) -> tuple[Matrix, Matrix]:
        changes = epsilon * self._dual_norms[None]
        return changes, changes

    def compute_margin_losses(self, block: Any, classes: Indices, epsilon: float) -> Matrix:
        return (epsilon * self._pairwise_dual_norms)[classes]

    def _compute_required_epsilons(self, classes: Indices, margins: Matrix) -> Matrix:
        rates = self._pairwise_dual_norms[classes]
        return np.divide(margins, rates, out=np.full_like(margins, np.inf), where=rates > 0)

    def compute_contributions(self, objectives: Matrix, epsilon: Any) -> Matrix:
        sensitivity = objectives @ self.sensitivity
        if self.uses_finite_differences and is_dask(self.inputs):
            self.inputs.sum().compute()  # computing the outputs verifies the slopes on every row
        perturbation = self._unit_ball.compute_worst_case_perturbation(sensitivity)
        return np.reshape(epsilon, (-1, 1)) * sensitivity * perturbation

    def perturb(self, X: Any, directions: AttackDirections, epsilon: float, n_copies: int) -> Any:
        objectives, indices, signs = directions
        sensitivities = objectives @ self.sensitivity
        columns = self.threat.movable
        perturbation_coef = self._unit_ball.compute_worst_case_perturbation(sensitivities)
        perturbations = epsilon * self.threat.compute_perturbation(perturbation_coef)[:, columns]
        n_new_entries = np.count_nonzero(perturbations, axis=1)[indices] @ np.abs(signs)
        _check_attack_memory(X, len(columns), n_new_entries, n_copies)
        if sparse.issparse(X):
            perturbations = sparse.csr_array(perturbations)
        rows = np.flatnonzero(signs)
        shape = (len(signs), len(sensitivities))
        selection = sparse.csr_array((signs[rows], (rows, indices[rows])), shape=shape)
        return add_to_columns(X, columns, selection @ perturbations)


@dataclass(frozen=True)
class RowwiseAffineModel(AffineModel):
    """An affine model under a threat whose perturbations depend on the row.

    ``sensitivity`` holds the slopes of the movable columns. Unless ``inputs`` is X, it holds those columns
    after the outputs.
    """

    threat: RowwiseThreat

    def _get_movable_values(self, block: Any) -> Matrix:
        if self.coef is None:
            return to_dense(block)[:, len(self.intercept) :]
        return to_dense(get_column_values(block, self.threat.movable))

    def _iter_movable_values(self, block: Any) -> Iterator[tuple[slice, Matrix]]:
        """Yield the movable columns in batches of rows that are small enough to be dense."""
        for rows in iter_row_slices(block.shape[0], len(self.threat.movable)):
            yield rows, self._get_movable_values(block[rows])

    def compute_max_changes(self, block: Any, epsilon: Any) -> tuple[Matrix, Matrix]:
        epsilons = np.broadcast_to(epsilon, len(self.sensitivity))
        changes = np.empty((block.shape[0], len(epsilons), 2))
        for rows, values in self._iter_movable_values(block):
            for output, slopes in enumerate(self.sensitivity):
                both_signs = np.array([-slopes, slopes])
                changes[rows, output] = self.threat.compute_max_increase(values, both_signs, epsilons[output])
        return changes[..., 0], changes[..., 1]

    def compute_margin_losses(self, block: Any, classes: Indices, epsilon: float) -> Matrix:
        losses = np.empty((len(classes), len(self.sensitivity)))
        for rows, values in self._iter_movable_values(block):
            for label in np.unique(classes[rows]):
                in_class = classes[rows] == label
                slopes = self.sensitivity - self.sensitivity[label]
                losses[rows][in_class] = self.threat.compute_max_increase(values[in_class], slopes, epsilon)
        return losses

    def _compute_required_epsilons(self, classes: Indices, margins: Matrix) -> Matrix:
        epsilons = np.empty_like(margins)
        for rows, values in self._iter_movable_values(self.inputs):
            for label in np.unique(classes[rows]):
                in_class = classes[rows] == label
                for other, slopes in enumerate(self.sensitivity - self.sensitivity[label]):
                    epsilons[rows][in_class, other] = self.threat.compute_required_epsilon(
                        values[in_class], slopes, margins[rows][in_class, other]
                    )
        return epsilons

    def _sum_contributions(self, block: Any, sensitivity: Matrix, epsilons: Vector) -> Matrix:
        self.compute_outputs(block)  # raises an error for values that the model does not accept
        values = self._get_movable_values(block)
        pairs = zip(sensitivity, epsilons, strict=True)
        return np.array([self.threat.sum_contributions(values, slopes, epsilon) for slopes, epsilon in pairs])

    def compute_contributions(self, objectives: Matrix, epsilon: Any) -> Matrix:
        """Return the mean contributions over the rows."""
        sensitivity = objectives @ self.sensitivity
        epsilons = np.broadcast_to(epsilon, len(sensitivity))
        sum_block = partial(self._sum_contributions, sensitivity=sensitivity, epsilons=epsilons)
        total, n_rows = sum_row_batches(self.inputs, sum_block)
        return total / n_rows

    def perturb(self, X: Any, directions: AttackDirections, epsilon: float, n_copies: int) -> Any:
        objectives, indices, signs = directions
        sensitivities = objectives @ self.sensitivity
        columns = self.threat.movable
        find_worst_values = partial(self.threat.compute_worst_case_values, epsilon=epsilon)
        zeros = np.zeros_like(sensitivities)
        fills_zero = find_worst_values(zeros, sensitivities) != 0
        fills_zero |= find_worst_values(zeros, -sensitivities) != 0
        _check_attack_memory(X, len(columns), fills_zero.sum(axis=1)[indices] @ np.abs(signs), n_copies)
        batches = []
        for rows, values in self._iter_movable_values(self.inputs):
            attacked = find_worst_values(values, signs[rows, None] * sensitivities[indices[rows]])
            batches.append(sparse.csr_array(attacked) if sparse.issparse(X) else attacked)
        stacked = sparse.vstack(batches) if sparse.issparse(X) else np.vstack(batches)
        return replace_columns(X, columns, stacked)


@dataclass(frozen=True)
class _ModelJacobianEstimator(JacobianEstimator):
    """Finite differences of a regressor's predictions, or of a classifier's scores minus its first score."""

    model: UnwrappedModel

    def make_nonlinearity_error(self, cause: str) -> NonlinearityError:
        return NonlinearityError(
            "Under norm=2 the model must be affine (linear plus a constant) along the threat, but this "
            f"{self.model.name} is not. {cause} Use norm=np.inf, or remove from threat the columns in which "
            "it is nonlinear."
        )

    @property
    def intercept_size(self) -> float:
        linear_model = getattr(self.model.estimator, "regressor_", self.model.estimator)
        return float(np.abs(getattr(linear_model, "intercept_", 0.0)).max())

    def evaluate(self, X: Any, change: Any = None) -> Matrix:
        perturbed = add_to_columns(X, self.threat.movable, change)
        # A classifier is called twice, and a step may modify its input.
        perturbed_copy = add_to_columns(perturbed, self.threat.movable) if self.model.is_classifier else None
        try:
            with np.errstate(all="ignore"):
                outputs = self.model.compute_outputs(perturbed)
        except Exception as error:
            if change is None:
                self.model.predictor.predict(X)  # if X itself is invalid, raise the model's error
            cause = f"It failed on a perturbed row: {str(error).rstrip('.')}."
            raise self.make_nonlinearity_error(cause) from error
        if not np.isfinite(outputs).all():
            raise self.make_nonlinearity_error("Its output is not finite on every perturbed row.")
        if perturbed_copy is None:
            return outputs
        if not self.model.predicts_highest_score(perturbed_copy, outputs):
            raise self.make_nonlinearity_error("It does not predict the one class of highest score.")
        # Differences of scores determine the class, and only differences of log-probabilities are affine.
        return outputs - outputs[:, :1]

    def compute_output_changes(self, row: Any, start: Matrix, step_sizes: Vector, directions: Any) -> Matrix:
        changes = self._compute_compressed_changes(row, step_sizes, directions)
        return (
            super().compute_output_changes(row, start, step_sizes, directions) if changes is None else changes
        )

    def _compute_compressed_changes(self, row: Any, step_sizes: Vector, directions: Any) -> Matrix | None:
        """Compute the changes from ``compute_compressed_changes`` of the affine suffix's input, or None."""
        if len(step_sizes) < _MIN_COMPRESSED_DIRECTIONS:
            return None
        transformers, slopes = self.model.affine_suffix
        if slopes is None:
            return None

        def compute_features(change: Matrix) -> Matrix:
            table = add_to_columns(repeat_row(row, len(change)), self.threat.movable, change)
            with np.errstate(all="ignore"):
                return check_finite(to_dense(transform_steps(transformers, table)), "A perturbed row")

        try:
            feature_changes = compute_compressed_changes(
                compute_features, sparse.diags_array(step_sizes) @ directions
            )
        except Exception:  # the uncompressed finite differences report the cause
            return None
        if feature_changes is None:
            return None
        changes: Matrix = slopes @ feature_changes.T
        return changes - changes[:1] if self.model.is_classifier else changes


def _check_feature_count(X: Any, coef: Matrix) -> None:
    if X.shape[1] != coef.shape[1]:
        raise ValueError(f"X has {X.shape[1]} features, but the model has {coef.shape[1]}.")


def _compute_sensitivity(threat: Threat | RowwiseThreat, slopes: Matrix) -> Matrix:
    return threat.compute_sensitivity(slopes) if isinstance(threat, Threat) else slopes[:, threat.movable]


def _compute_float64_outputs(X: Any, model: UnwrappedModel, movable: Indices) -> Matrix:
    return model.compute_outputs(add_to_columns(X, movable))


def _append_movable_values(X: Any, compute_outputs: Callable[[Any], Matrix], movable: Indices) -> Matrix:
    return np.hstack([compute_outputs(X), to_dense(get_column_values(X, movable))])


def _get_enclosing_boxes(threat: Threat | RowwiseThreat) -> BoxThreat:
    if isinstance(threat, BoxThreat):
        return threat
    rowwise = MissingValueThreat(threat, threat.movable) if isinstance(threat, Threat) else threat
    return BoxThreat.from_radii(rowwise.get_enclosing_radii(np.ones(len(threat.movable))))


def _make_from_calls(
    model: UnwrappedModel, X: Any, epsilon: float, threat: Threat | RowwiseThreat
) -> AffineModel:
    """Build the ``AffineModel`` of a model that has to be called to compute its outputs."""
    slopes = model.get_input_slopes()
    compute_outputs: Callable[[Any], Matrix]
    if slopes is None:
        threat = adapt_to_missing_values(threat, X)
        first_rows = get_first_rows(X)
        jacobian = _ModelJacobianEstimator.from_rows(first_rows, threat, epsilon, model)
        sensitivity = jacobian.estimate_sensitivity(first_rows)
        # A tree is constant around most rows, and the verification may miss its nearest split.
        if not sensitivity.any() and (name := model.find_nonlinear_estimator(first_rows)):
            raise jacobian.make_nonlinearity_error(f"{name} is flat near the rows, but not affine.")
        if has_breakpoints(model.traced_steps, first_rows, _get_enclosing_boxes(threat), epsilon):
            raise jacobian.make_nonlinearity_error("A bin edge, knot, level or sentinel is within reach.")
        compute_outputs = partial(jacobian.evaluate_and_verify, sensitivity=sensitivity)
        if isinstance(threat, RowwiseThreat):
            sensitivity = jacobian.to_column_jacobian(sensitivity)
    else:
        _check_feature_count(X, slopes)
        sensitivity = _compute_sensitivity(threat, slopes)
        compute_outputs = partial(_compute_float64_outputs, model=model, movable=threat.movable)

    intercept = np.zeros(len(sensitivity))
    if isinstance(threat, Threat):
        outputs = map_row_batches(X, compute_outputs, len(sensitivity))
        return UniformAffineModel(outputs, None, intercept, sensitivity, slopes is None, threat)
    n_columns = len(sensitivity) + len(threat.movable)
    if not is_dask(X):
        description = f"A dense copy of X's {len(threat.movable):,} movable columns"
        check_memory(float(X.shape[0]) * n_columns, description)
    compute_inputs = partial(_append_movable_values, compute_outputs=compute_outputs, movable=threat.movable)
    inputs = map_row_batches(X, compute_inputs, n_columns)
    return RowwiseAffineModel(inputs, None, intercept, sensitivity, slopes is None, threat)


def _make_from_coef(
    estimator: Any, coef: Matrix, intercept: Vector, X: Any, threat: Threat | RowwiseThreat
) -> AffineModel:
    """Build the ``AffineModel`` of a linear model without transformers."""
    inputs = check_features(estimator if hasattr(estimator, "__sklearn_tags__") else None, X, reset=False)
    _check_feature_count(inputs, coef)
    sensitivity = _compute_sensitivity(threat, coef)
    if isinstance(threat, Threat):
        return UniformAffineModel(inputs, coef, intercept, sensitivity, False, threat)
    return RowwiseAffineModel(inputs, coef, intercept, sensitivity, False, threat)


def make_affine_model(model: UnwrappedModel, X: Any, epsilon: float, norm: Any, threat: Any) -> AffineModel:
    """Build the ``AffineModel`` for the user's ``threat``.

    Raise ``NonlinearityError``, for a Dask input when ``inputs`` is computed, unless the model is affine
    within ``epsilon`` of every row.
    """
    parameters = None if model.transformers else model.linear_parameters
    if parameters is None or not isinstance(X, DeviceArray):
        X = to_table(X)
    threshold = model.compute_score_threshold(X)
    threat = check_threat(threat, norm, X)
    if isinstance(threat, BoxThreat) and (threat.swaps or threat.has_conditions):
        raise NonlinearityError("A Swap, or a Move with where, is evaluated row by row.")
    if parameters is None:
        affine = _make_from_calls(model, X, epsilon, threat)
    else:
        affine = _make_from_coef(model.estimator, *parameters, X, threat)
    if threshold is None:
        return affine
    # After subtracting the threshold from the second score, the higher score again determines the class.
    return replace(affine, intercept=affine.intercept - [0, threshold])
