"""Worst cases under an ℓ∞ threat, by evaluating each row, for a model that is not affine in its input.

The model's output must be a monotone link function of a score that is additive in the movable columns.
``search_candidates`` finds the values of each column that minimize and maximize the score. The link is the
inverse transformation of a ``TransformedTargetRegressor``, that of a generalized linear model, or the
calibration of a binary classifier. It is applied by calling the whole model on the attacked rows.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize.elementwise import find_root

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.tables import get_first_rows, map_row_batches, take_rows, to_table
from fastadv._estimators.wrappers import transform_steps
from fastadv._threat import BoxThreat, RadiiThreat, check_threat
from fastadv._threat.candidates import CandidateSearch, collect_swap_levels, search_candidates
from fastadv._threat.fitted_steps import (
    MovableColumn,
    UndefinedOutputError,
    check_stated_levels,
    get_column_name,
    make_movable_columns,
)
from fastadv._threat.jacobian import NonlinearityError
from fastadv._types import Array, Indices, Matrix, Vector
from fastadv._validation.arrays import to_numeric_array
from fastadv.metrics._affine import AffineModel, AttackDirections, AttackedModel, make_affine_model
from fastadv.metrics._models import AttackConfig, UnwrappedModel

# Violations of a link's monotonicity, or of an attack's optimality, below this relative size are rounding.
_ROUNDING_RTOL = 1e-9
# Certified radii are bracketed at these attack sizes. Each is the square of the last, so that few are needed.
_BRACKET_EPSILONS = 2.0 ** np.array([0, 2, 4, 8, 16, 32, 64])
# The relative accuracy of a certified radius, which is always rounded down.
_RADIUS_RTOL = 1e-10
# A smaller certified radius is rounded down to 0.
_MIN_RADIUS = 2.0**-64
# The bisections that locate the end of a column's domain, such as 0 for a logarithm, to rounding error.
_N_DOMAIN_BISECTIONS = 64


def _compute_relative_scores(model: UnwrappedModel, X: Any) -> Matrix:
    """Return the outputs, for a classifier minus its first: only differences of its scores are additive."""
    outputs = model.compute_outputs(X)
    return outputs - outputs[:, :1] if model.is_classifier else outputs


def _make_class_contrasts(n_classes: int) -> Matrix:
    """Return the combinations of scores whose extremes the metrics need, starting with the scores."""
    identity = np.eye(n_classes)
    pairs = [first - second for first, second in combinations(identity[1:], 2)]
    return np.vstack([identity, *pairs, identity - 1 / n_classes])


def _compute_additive_scores(model: UnwrappedModel, X: Any) -> Matrix:
    """Return the outputs of ``model`` before its link function.

    A binary classifier has one for each calibrated member, and other classifiers have their class contrasts.
    """
    if not model.has_link:
        scores = _compute_relative_scores(model, X)
        if not model.is_classifier:
            return scores
        n_classes = scores.shape[1]
        return (
            scores[:, 1:]
            if n_classes == 2
            else scores @ _make_class_contrasts(n_classes).T.astype(scores.dtype)
        )
    features = transform_steps(model.transformers, X)
    if not model.inner_models:  # a generalized linear model
        return np.asarray(to_numeric_array(features, "X") @ np.atleast_2d(model.estimator.coef_).T)
    scores = np.hstack([_compute_additive_scores(inner, deepcopy(features)) for inner in model.inner_models])
    if not model.is_calibrated:
        return scores
    # Sigmoid calibration is 1 / (1 + exp(a·score + b)), which increases with the score if a is negative.
    members = model.estimator.calibrated_classifiers_
    return scores * [-np.sign(getattr(member.calibrators[0], "a_", -1)) for member in members]


@dataclass(frozen=True)
class AdditiveProblem:
    """A model and an ℓ∞ threat, with what must be the same for every batch of rows of X."""

    model: UnwrappedModel
    boxes: BoxThreat
    levels: list[list[Any] | None]
    irregular_step: str | None
    threshold: float | None

    @classmethod
    def create(cls, model: UnwrappedModel, X: Any, threat: Any) -> Self:
        if model.is_calibrated and len(model.get_classes()) > 2:
            raise ValueError(
                "A CalibratedClassifierCV must have two classes: with more, each class has its own link "
                "function. Attack the classifier before calibration."
            )
        boxes = check_threat(threat, np.inf, X)
        if isinstance(boxes, RadiiThreat):
            boxes = BoxThreat.from_radii(boxes)
        assert isinstance(boxes, BoxThreat)
        check_stated_levels(model.traced_steps, X, boxes)
        levels = collect_swap_levels(model.traced_steps, X, boxes)
        irregular_step = model.find_nonlinear_estimator(get_first_rows(X))
        return cls(model, boxes, levels, irregular_step, model.compute_score_threshold(X))

    def compute_outputs(self, X: Any) -> Matrix:
        """Return the outputs of the whole model, minus a classifier's first score and its threshold."""
        outputs = _compute_relative_scores(self.model, deepcopy(X))
        if not np.isfinite(outputs).all():
            raise ValueError(f"The output of {self.model.name} is not finite on every attacked row.")
        is_unverified = self.model.is_classifier and self.model.linear_parameters is None
        if is_unverified and not self.model.predicts_highest_score(deepcopy(X), outputs):
            raise ValueError(f"{self.model.name} does not predict the one class of highest score.")
        return outputs - (0.0 if self.threshold is None else np.array([0, self.threshold]))

    def search(self, X: Any, epsilon: Any) -> AdditiveModel:
        """Search the in-memory rows X. ``epsilon`` is a number, or has one value per row."""
        search = search_candidates(
            partial(_compute_additive_scores, self.model),
            self.model.traced_steps,
            X,
            self.boxes,
            epsilon,
            levels=self.levels,
            irregular_step=self.irregular_step,
        )
        return AdditiveModel(
            self.compute_outputs(search.evaluator.X).astype(np.float64), self, search, epsilon
        )


class _Extremes(NamedTuple):
    """The attacks that minimize and that maximize an objective, along the first axis."""

    selections: Array  # (2, n_columns, n_rows)
    changes: Matrix  # (2, n_rows): the absolute change in the objective
    contributions: Array  # (2, n_columns, n_rows): each column's part of it


@dataclass(frozen=True)
class AdditiveModel(AttackedModel):
    """The result of a search within ``epsilon``. ``inputs`` are the outputs, and a ``block`` is all rows."""

    problem: AdditiveProblem
    search: CandidateSearch
    epsilon: Any
    verifies_attacks: bool = True

    @property
    def n_outputs(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def _is_binary(self) -> bool:
        return self.problem.model.is_classifier and self.n_outputs == 2

    def compute_outputs(self, block: Any, executor: ParallelExecutor | None = None) -> Matrix:
        return np.array(block)

    def restrict(self, epsilon: Any) -> Self:
        """Return the model under a smaller attack. ``epsilon`` is a number, or has one value per row."""
        if np.array_equal(epsilon, self.epsilon):
            return self
        return replace(self, search=self.search.restrict(epsilon), epsilon=epsilon)

    def _select_maximizers(self, weights: Matrix) -> Array:
        """Return the selection that maximizes the sum of the additive scores with ``weights``."""
        n_rows, n_scores = self.search.baseline.shape
        padded = np.zeros((n_rows, n_scores))
        padded[:, : weights.shape[-1]] = weights
        selection = self.search.select_maximizers(padded)
        if self.verifies_attacks:
            self.search.check_additivity(selection)
        return selection

    def _check_members_agree(self, selection: Array, sign: float) -> None:
        """Raise ValueError unless ``selection`` is optimal for every member of a calibrated ensemble."""
        for column, changes in zip(self.search.columns, self.search.get_changes(selection), strict=True):
            maxima = column.compute_maxima(sign * column.changes)
            if (maxima - sign * changes > _ROUNDING_RTOL * np.abs(self.search.baseline).max()).any():
                name = get_column_name(self.search.evaluator.X, column.column)
                raise ValueError(
                    f"The extremes of the model along column {name!r} cannot be located: the members of the "
                    "CalibratedClassifierCV have them at different values. Fit it with ensemble=False."
                )

    def _apply_link(self, extremes: _Extremes, objective: Vector, scores: Vector) -> _Extremes:
        """Convert the ``extremes`` of the additive ``scores`` into those of the whole model's outputs."""
        selections, score_changes, contributions = extremes
        outputs = self.inputs @ objective
        tables = map(self.search.make_table, selections)
        lowest, highest = (self.problem.compute_outputs(table) @ objective for table in tables)
        if self.search.baseline.shape[1] == 1 or not self.problem.model.is_calibrated:
            order = np.argsort([*(scores - score_changes[0]), *scores, *(scores + score_changes[1])])
            sorted_outputs = np.concatenate([lowest, outputs, highest])[order]
            increments = np.diff(sorted_outputs)
            if min(increments.max(), -increments.min()) > _ROUNDING_RTOL * np.abs(sorted_outputs).max():
                raise ValueError(
                    f"The link function of {type(self.problem.model.estimator).__name__} must be monotone, "
                    "but is not within the attack's reach."
                )
        changes = np.abs([lowest - outputs, highest - outputs])
        scales = np.divide(changes, score_changes, out=np.zeros_like(changes), where=score_changes > 0)
        linked = _Extremes(selections, changes, contributions * scales[:, None])
        is_decreasing = (highest - lowest).sum() < 0
        return _Extremes(*(array[::-1] for array in linked)) if is_decreasing else linked

    def _find_extremes(self, objective: Vector) -> _Extremes:
        """Minimize and maximize ``outputs @ objective``, which is one target or a contrast of scores."""
        n_scores = self.search.baseline.shape[1]
        weights = np.ones(n_scores) if self._is_binary else np.pad(objective, (0, n_scores - len(objective)))
        selections = np.array([self._select_maximizers(sign * weights) for sign in (-1, 1)])
        contributions = np.abs([self.search.get_changes(selection) @ weights for selection in selections])
        extremes = _Extremes(selections, contributions.sum(axis=1), contributions)
        if self._is_binary and n_scores > 1:
            self._check_members_agree(selections[0], -1)
            self._check_members_agree(selections[1], 1)
        if not self.problem.model.has_link:
            return extremes
        return self._apply_link(extremes, objective, self.search.baseline @ weights)

    def _iter_extremes(self, objectives: Matrix, epsilon: Any) -> Iterator[_Extremes]:
        """Yield the extremes of each of the ``objectives``. ``epsilon`` may have one value for each."""
        for objective, size in zip(objectives, np.broadcast_to(epsilon, len(objectives)), strict=True):
            yield self.restrict(size)._find_extremes(objective)

    def compute_max_changes(self, block: Any, epsilon: Any) -> tuple[Matrix, Matrix]:
        changes = [extremes.changes for extremes in self._iter_extremes(np.eye(self.n_outputs), epsilon)]
        decrease, increase = np.stack(changes, axis=-1)
        return decrease, increase

    def compute_margin_losses(self, block: Any, classes: Indices, epsilon: Any) -> Matrix:
        restricted = self.restrict(epsilon)
        identity = np.eye(self.n_outputs)
        if self._is_binary:
            return restricted._find_extremes(identity[1]).changes.T * (1 - identity[classes])
        losses = np.zeros_like(self.inputs)
        for column in restricted.search.columns:
            class_changes = np.take_along_axis(column.changes, classes[column.rows, None], axis=1)
            losses += column.compute_maxima(column.changes[:, : self.n_outputs] - class_changes)
        strongest = np.where(identity[classes], -np.inf, self.inputs + losses).argmax(axis=1)
        restricted._select_maximizers(identity[strongest] - identity[classes])  # verifies the attacked rows
        return losses

    def sum_contributions(self, objectives: Matrix, epsilon: Any) -> Matrix:
        """Split the largest change of each objective among the features, and sum over the rows."""
        totals = np.zeros((len(objectives), self.problem.boxes.n_features))
        columns = [column.column for column in self.search.columns]
        for total, (_, changes, contributions) in zip(
            totals, self._iter_extremes(objectives, epsilon), strict=True
        ):
            total[columns] = np.where(changes[0] > changes[1], *contributions).sum(axis=1)
        return totals

    def perturb(self, X: Any, directions: AttackDirections, epsilon: float, n_copies: int) -> Any:
        """Return an attacked copy of X, which is the table that was searched."""
        restricted = self.restrict(epsilon)
        weights = directions.signs[:, None] * directions.objectives[directions.indices]
        if not self.problem.model.has_link:
            selection = restricted._select_maximizers(weights[:, 1:] if self._is_binary else weights)
            return restricted.search.make_table(selection)
        output = 1 if self._is_binary else directions.objectives[0].argmax()
        lowest, highest = restricted._find_extremes(np.eye(self.n_outputs)[output]).selections
        unchanged = np.array([column.starts for column in restricted.search.columns])
        signs = weights[:, output]
        return restricted.search.make_table(np.select([signs < 0, signs > 0], [lowest, highest], unchanged))

    def compute_worst_margins(self, epsilon: Any) -> Vector:
        """Return each row's smallest margin under attack, which is negative if the class can change."""
        classes = self.inputs.argmax(axis=1)
        scores = self.inputs + self.compute_margin_losses(self.inputs, classes, epsilon)
        is_stable = scores.argmax(axis=1) == classes
        scores[np.arange(len(classes)), classes] = -np.inf
        sizes = np.abs(self.inputs.max(axis=1) - scores.max(axis=1))
        # A tie goes to the first class, so a margin of zero needs a sign too.
        return np.where(is_stable, 1, -1) * np.maximum(sizes, np.sqrt(np.finfo(np.float64).tiny))


@dataclass(frozen=True)
class _TabulatedModel(AttackedModel):
    """An ``AdditiveModel`` reduced to a few numbers per row, so that X can be large or a Dask collection.

    ``inputs`` holds the outputs, and then for each of ``epsilons`` either a regressor's largest decreases and
    increases, or a classifier's margin losses for its predicted class.
    """

    epsilons: list[Any]
    is_classifier: bool

    @property
    def n_outputs(self) -> int:
        return int(self.inputs.shape[1]) // _count_table_parts(self.epsilons, self.is_classifier)

    def compute_outputs(self, block: Any, executor: ParallelExecutor | None = None) -> Matrix:
        return np.asarray(block)[:, : self.n_outputs]

    def _get_part(self, block: Any, epsilon: Any) -> Matrix:
        index = [np.array_equal(epsilon, size) for size in self.epsilons].index(True)
        return np.split(np.asarray(block)[:, self.n_outputs :], len(self.epsilons), axis=1)[index]

    def compute_max_changes(self, block: Any, epsilon: Any) -> tuple[Matrix, Matrix]:
        decrease, increase = np.split(self._get_part(block, epsilon), 2, axis=1)
        return decrease, increase

    def compute_margin_losses(self, block: Any, classes: Indices, epsilon: float) -> Matrix:
        """Return zeros for a row whose class is not the predicted one, which is wrong without an attack."""
        is_predicted = self.compute_outputs(block).argmax(axis=1) == classes
        return self._get_part(block, epsilon) * is_predicted[:, None]


def _count_table_parts(epsilons: list[Any], is_classifier: bool) -> int:
    return 1 + len(epsilons) * (1 if is_classifier else 2)


def _tabulate_batch(problem: AdditiveProblem, epsilons: list[Any], X: Any) -> Matrix:
    additive = problem.search(X, np.max(epsilons))
    outputs = additive.inputs
    parts = [outputs]
    for epsilon in epsilons:
        if problem.model.is_classifier:
            parts.append(additive.compute_margin_losses(outputs, outputs.argmax(axis=1), epsilon))
        else:
            parts.extend(additive.compute_max_changes(outputs, epsilon))
    return np.hstack(parts)


def tabulate_attacks(problem: AdditiveProblem, X: Any, epsilons: list[Any]) -> AttackedModel:
    """Search X in batches of rows, lazily if it is a Dask collection, for each of ``epsilons``."""
    is_classifier = problem.model.is_classifier
    n_outputs = problem.compute_outputs(take_rows(get_first_rows(X), slice(1))).shape[1]
    n_columns = n_outputs * _count_table_parts(epsilons, is_classifier)
    table = map_row_batches(X, partial(_tabulate_batch, problem, epsilons), n_columns)
    return _TabulatedModel(table, epsilons, is_classifier)


def dispatch_model[Result](
    model: UnwrappedModel,
    X: Any,
    config: AttackConfig,
    evaluate_affine: Callable[[AffineModel], Result],
    evaluate_additive: Callable[[AdditiveProblem], Result],
) -> Result:
    """Evaluate ``model`` in closed form if it is affine on every row of X, and otherwise row by row.

    The slopes are verified while the result is computed, because a Dask collection is only read then.
    """
    try:
        return evaluate_affine(
            make_affine_model(model, X, np.max(config.epsilon), config.norm, config.threat)
        )
    except NonlinearityError:
        if config.norm == 2:
            raise
    return evaluate_additive(AdditiveProblem.create(model, to_table(X), config.threat))


def _compute_domain_epsilons(problem: AdditiveProblem, X: Any, epsilon: Vector) -> Vector:
    """Return each row's ε below which the model is defined, by bisecting each column's range on one row."""
    boxes = problem.boxes
    values = boxes.read_values(X)
    limits = np.full(len(values), np.inf)

    def is_defined(column: MovableColumn, value: float) -> bool:
        try:
            with np.errstate(all="ignore"):
                problem.compute_outputs(column.make_table(column.rows[:1], np.array([value])))
        except ValueError:
            return False
        return True

    for index, column in enumerate(make_movable_columns(X, boxes, epsilon)):
        for sign, ends in ((-1, column.low), (1, column.high)) if len(column.rows) else ():
            valid, invalid = column.values[column.rows[0]], sign * np.nanmax(sign * ends)
            if is_defined(column, invalid):
                continue
            for _ in range(_N_DOMAIN_BISECTIONS):
                middle = (valid + invalid) / 2
                valid, invalid = (middle, invalid) if is_defined(column, middle) else (valid, middle)
            slopes = sign * np.eye(len(boxes.movable))[index]
            distances = np.nan_to_num(sign * (valid - column.values)) * (1 - _RADIUS_RTOL)
            # A value beyond the end of the domain, such as a sentinel, does not move through it.
            is_inside = sign * column.values <= sign * valid
            column_limits = boxes.compute_required_epsilon(values, slopes, distances)
            limits = np.minimum(limits, np.where(is_inside, column_limits, np.inf))
    return limits * (1 - _RADIUS_RTOL)


def _bracket_radii(problem: AdditiveProblem, X: Any) -> tuple[Vector, Vector]:
    """Return for each row an ε that keeps its class, and one that changes it or else NaN."""
    n_rows = X.shape[0]
    stable, unstable = np.zeros(n_rows), np.full(n_rows, np.nan)
    limits = np.full(n_rows, np.inf)
    previous_margins = np.full(n_rows, np.inf)
    rows = np.arange(n_rows)
    for bracket_epsilon in _BRACKET_EPSILONS:
        table = take_rows(X, rows)
        epsilons = np.minimum(bracket_epsilon, limits[rows])
        try:
            margins = problem.search(table, epsilons).compute_worst_margins(epsilons)
        except UndefinedOutputError:
            domain_limits: Vector = np.minimum(
                limits[rows], _compute_domain_epsilons(problem, table, epsilons)
            )
            limits[rows] = domain_limits
            epsilons = np.minimum(epsilons, limits[rows])
            margins = problem.search(table, epsilons).compute_worst_margins(epsilons)
        unstable[rows[margins < 0]] = epsilons[margins < 0]
        stable[rows[margins > 0]] = epsilons[margins > 0]
        is_active = (margins > 0) & (epsilons == bracket_epsilon)
        # The radius is infinite if the box has reached its bounds, or if the last step changes nothing.
        values = problem.boxes.read_values(table)
        bounds = problem.boxes.compute_bounds(values, bracket_epsilon)
        widest_bounds = problem.boxes.compute_bounds(values, _BRACKET_EPSILONS[-1])
        is_final = np.isclose(bounds, widest_bounds, rtol=0, atol=0, equal_nan=True).all(axis=(0, 2))
        if bracket_epsilon == _BRACKET_EPSILONS[-1]:
            is_final = margins >= (1 - _ROUNDING_RTOL) * previous_margins[rows]
        stable[rows[is_active & is_final]] = np.inf
        previous_margins[rows] = margins
        rows = rows[is_active & ~is_final]
        if not len(rows):
            break
    return stable, unstable


def compute_additive_radii(problem: AdditiveProblem, X: Any) -> Vector:
    """Return the certified radius of each row of X, as the root of its worst margin, which decreases in ε.

    If the model becomes undefined before the class changes, the radius ends there.
    """
    radii, unstable = _bracket_radii(problem, X)
    rows = np.flatnonzero(np.isfinite(unstable))
    if not len(rows):
        return radii
    upper = unstable[rows]
    additive = problem.search(take_rows(X, rows), upper)

    unverified = replace(additive, verifies_attacks=False)

    def compute_margins(trial_epsilons: Vector, positions: Any) -> Vector:
        positions = positions.astype(np.intp)
        epsilons = np.zeros(len(rows))
        epsilons[positions] = trial_epsilons
        return unverified.compute_worst_margins(epsilons)[positions]

    tolerances = {"xrtol": _RADIUS_RTOL, "fatol": 0}
    bracket = np.maximum(radii[rows], _MIN_RADIUS), upper
    result = find_root(compute_margins, bracket, args=(np.arange(len(rows)),), tolerances=tolerances)
    # The bracket is invalid if the smallest attack changes the class, as a Swap can. The radius is then 0.
    radii[rows] = np.where(result.success, result.bracket[0], radii[rows])
    additive.compute_worst_margins(radii[rows])  # verifies additivity on the final attack
    return radii
