"""Prediction intervals from a tuned model's held-out errors."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import check_is_fitted

from fastadv._data.inputs import check_column
from fastadv._estimators.held_out.models import CrossValidatedModel, HeldOutRows
from fastadv._estimators.held_out.pipeline import suppress_user_warnings
from fastadv._estimators.held_out.wrapped import (
    WrappedTuner,
    check_no_output_override,
)
from fastadv._estimators.propagator import ThreatPropagator
from fastadv._estimators.wrappers import iter_inner_estimators, may_read_y, transform_steps
from fastadv._threat import DirectionsThreat
from fastadv._threat.drift import DriftPairs
from fastadv._threat.propagation import propagate_threat
from fastadv._types import Array, ColumnLike, Indices, Matrix, TableLike, Vector
from fastadv._validation.devices import dispatch_arrays
from fastadv._validation.parameters import check_flag, check_probability

# The errors that selected a penalty are biased downward. That costs several points of coverage if there are
# fewer independent clusters (rows or groups) than this in all, or than the second constant for each column.
_MIN_CLUSTERS = 30
_MIN_CLUSTERS_PER_COLUMN = 3
# A cumulative mass that should equal the coverage may fall short of it by this relative rounding error.
_MASS_RTOL = 1e-12
# A transformed label may be out of order by this fraction of the range, which allows for rounding.
_MONOTONICITY_RTOL = 1e-9
# The direction of an inverse transform is measured over this fraction of the distance from the labels.
_OUTWARD_STEP_FRACTION = 1e-3


@dataclass(frozen=True)
class HeldOutDrift:
    """The ``pairs`` of a threat to ``X``, which is the input of a RobustPipeline's ``transformer``.

    A fit adapts to the pairs of a ``drift_threat``, so ‖Dθ‖ understates the shift of a new sample. The shift
    δᵢ·θ⁻ⁱ of each pair under the model that was refitted without it does not.
    """

    pairs: DriftPairs
    X: Any
    transformer: Any

    @classmethod
    def from_tuner(cls, tuner: WrappedTuner, X: Any) -> Self | None:
        """Return None unless the model's threat is a ``drift_threat``."""
        steps = tuner.all_steps
        propagator = steps.pop() if steps and isinstance(steps[-1], ThreatPropagator) else None
        pairs = DriftPairs.from_threat((tuner if propagator is None else propagator).estimator.threat)
        if pairs is None:
            return None
        return cls(pairs, transform_steps(steps, X), None if propagator is None else propagator.transformer)

    def _propagate(self, directions: Matrix, n_outputs: int) -> Array:
        """Restate directions over the pairs' columns as radii or directions over the estimator's."""
        directions = self.pairs.align_columns(directions, self.X)
        if self.transformer is None:
            return directions
        # The fit has verified that the transformer is affine as far as epsilon reaches.
        return propagate_threat(self.transformer, self.X, n_outputs, DirectionsThreat(directions), 0.0)

    def estimate_rms_shift(self, held_out: CrossValidatedModel) -> float:
        """Return the root mean square of ε δᵢ·θ⁻ⁱ, with each θ⁻ⁱ refitted at the chosen parameters."""
        n_features = held_out.rows.shape[1]
        sum_of_squares = 0.0
        for training_threat, test_drifts in self.pairs.split():
            coef = held_out.fit_coef(self._propagate(training_threat, n_features))
            drifts = self._propagate(test_drifts, n_features)
            shifts = drifts * coef if drifts.ndim == 1 else drifts @ coef
            sum_of_squares += shifts @ shifts
        return float(held_out.get_fitted("epsilon_") * np.sqrt(sum_of_squares / len(self.pairs.drifts)))


def _compute_calibration_rows(held_out: CrossValidatedModel) -> HeldOutRows:
    """Compute the held-out results, by nested cross-validation if the tuning would bias them."""
    n_clusters = len(np.unique(held_out.cluster_indices[held_out.is_counted]))
    min_clusters = max(_MIN_CLUSTERS, _MIN_CLUSTERS_PER_COLUMN * held_out.rows.shape[1])
    is_biased = n_clusters < min_clusters and held_out.has_several_candidates
    results = held_out.compute_nested_results() if is_biased else held_out.compute_row_results()
    if len(np.unique(results.row_indices)) < len(results.row_indices):
        raise ValueError("prediction_intervals needs a cv that holds each labeled row out at most once.")
    return results


def _compute_effective_count(weight: Vector) -> float:
    """Compute Kish's effective sample size, (Σw)²/Σw²."""
    fractions = weight / weight.sum()
    return float(1 / (fractions @ fractions))


def _compute_conformal_quantile(errors: Vector, mass: Vector, count: float, coverage: float) -> float:
    """Compute the quantile of ``errors`` from ``count`` clusters, and one more with an infinite error."""
    order = np.argsort(errors)
    cumulative_mass = mass[order].cumsum() / mass.sum() * count / (count + 1)
    index = int(np.searchsorted(cumulative_mass, coverage * (1 - _MASS_RTOL)))
    return float(errors[order[min(index, len(errors) - 1)]])


def _compute_half_width(
    errors: Vector, weight: Vector, clusters: Indices, coverage: float, cluster_name: str
) -> float:
    """Compute a half-width that covers new rows both with equal weights and with ``weight``.

    A weight may state the importance of a row or its precision. In the second case, a weighted quantile
    alone would cover only the precise rows.
    """
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    mass = 1 / sizes[clusters]
    count = len(sizes)
    effective_count = _compute_effective_count(np.bincount(clusters, mass * weight))
    min_count = coverage / (1 - coverage) * (1 - 1e-9)  # the last factor allows for rounding
    requirement = f"coverage={coverage:g} needs at least {np.ceil(min_count):.0f} held-out {cluster_name}"
    if count < min_count:
        raise ValueError(f"{requirement}, got {count}.")
    if effective_count < min_count:
        raise ValueError(
            f"{requirement}, but sample_weight is so unequal that these {count} count as "
            f"{effective_count:.3g}."
        )
    return max(
        _compute_conformal_quantile(errors, mass, count, coverage),
        _compute_conformal_quantile(errors, mass * weight, effective_count, coverage),
    )


def _calibrate_target(
    held_out: CrossValidatedModel, coverage: float, attacked: bool, drift: HeldOutDrift | None
) -> float:
    """Compute the half-width of one target's intervals."""
    rows, _, predictions, losses = _compute_calibration_rows(held_out)
    cluster_name = "labeled rows" if held_out.table.groups is None else "groups"
    calibration = held_out.weight[rows], held_out.cluster_indices[rows], coverage, cluster_name
    clean_half_width = _compute_half_width(np.abs(held_out.table.y[rows] - predictions)[:, 0], *calibration)
    if not attacked:
        return clean_half_width
    half_width = _compute_half_width(np.sqrt(losses[:, 0]), *calibration)
    if drift is None:
        return half_width
    t_quantile = stdtrit(len(drift.pairs.drifts), (1 + coverage) / 2)
    return max(half_width, np.hypot(clean_half_width, t_quantile * drift.estimate_rms_shift(held_out)))


@dataclass(frozen=True)
class _TargetTransform:
    """The fitted ``transformer`` of a TransformedTargetRegressor, which is monotone in each target."""

    transformer: Any
    values: Matrix  # the transformed training labels, (n_rows, n_targets)
    signs: Vector  # 1 for a target whose transform increases, and −1 for one whose transform decreases
    has_target_axis: bool

    @classmethod
    def from_labels(cls, transformer: Any, y: Any) -> Self:
        """Transform the training labels ``y``, and verify that their order is preserved or reversed."""
        labels = np.asarray(check_column(y, "y", is_dask_input=False), dtype=np.float64)
        table = labels.reshape(len(labels), -1)
        values = np.asarray(transformer.transform(table.copy()), dtype=np.float64).reshape(len(table), -1)
        if values.shape == table.shape:
            increments = np.diff(np.take_along_axis(values, table.argsort(axis=0), axis=0), axis=0)
            signs = np.where(increments.sum(axis=0) < 0, -1.0, 1.0)
            if (signs * increments >= -_MONOTONICITY_RTOL * np.ptp(values, axis=0)).all():
                return cls(transformer, values, signs, labels.ndim == 2)
        raise ValueError(
            "prediction_intervals needs a TransformedTargetRegressor whose transform is monotone in each "
            "target, but this one changes the order of y or mixes its columns."
        )

    def _invert(self, values: Matrix) -> Matrix:
        with np.errstate(all="ignore"), suppress_user_warnings():  # about values outside the domain
            inverse = self.transformer.inverse_transform(values.copy())
        return self.signs * np.asarray(inverse, dtype=np.float64).reshape(values.shape)

    def _invert_bound(self, bound: Array) -> Matrix:
        """Invert ``bound``. Where it lies beyond the values that the transform can take, it is infinite.

        There the inverse is NaN, or reverses its direction, as the square does below 0.
        """
        bound = np.reshape(bound, (len(bound), -1))
        nearest = bound.clip(self.values.min(axis=0), self.values.max(axis=0))
        side = np.sign(bound - nearest)
        further = bound + _OUTWARD_STEP_FRACTION * (bound - nearest)
        at_nearest, at_bound, at_further = map(self._invert, (nearest, bound, further))
        with np.errstate(invalid="ignore"):
            is_monotone = (side * (at_bound - at_nearest) >= 0) & (side * (at_further - at_bound) >= 0)
        return self.signs * np.where(is_monotone, at_bound, np.copysign(np.inf, side))

    def invert_bounds(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Map intervals for the transformed labels to intervals for y."""
        bounds = np.sort([self._invert_bound(low), self._invert_bound(high)], axis=0)
        low, high = bounds if self.has_target_axis else bounds[..., 0]
        return low, high


def _unwrap_target_transform(model: Any, y: Any) -> tuple[Any, Any, Any, _TargetTransform | None]:
    """Remove a final TransformedTargetRegressor from ``model``, if it has one.

    Return the remaining model, the labels of its estimator and those of its steps, and the transform.
    """
    *steps, last = list(iter_inner_estimators(model, keep_frozen_steps=True)) or [model]
    if not isinstance(last, TransformedTargetRegressor):
        return model, y, y, None
    check_is_fitted(last)
    inner = WrappedTuner.from_model(last.regressor_)
    outer_reads_y = any(map(may_read_y, steps))
    if outer_reads_y and inner.steps:
        raise ValueError(
            "Steps that read y must be all inside or all outside the TransformedTargetRegressor."
        )
    transform = _TargetTransform.from_labels(last.transformer_, y)
    labels = transform.values if inner.estimator.coef_.ndim == 2 else transform.values[:, 0]
    return make_pipeline(*steps, last.regressor_), labels, y if outer_reads_y else labels, transform


@dispatch_arrays
def prediction_intervals(
    model: BaseEstimator,
    X: TableLike,
    y: ColumnLike,
    X_new: TableLike,
    *,
    coverage: float = 0.9,
    attacked: bool = True,
    sample_weight: ColumnLike | float | None = None,
    groups: ColumnLike | None = None,
) -> tuple[Any, Any]:
    """Compute an interval around each new prediction, from the model's held-out errors on its training data.

    The half-width is the ⌈(n + 1)·coverage⌉-th smallest of those errors. It is the same for every row,
    and has no finite-sample guarantee. With ``groups``, n counts groups, and a group's rows share its
    mass. With weights, the intervals cover new rows whether those count equally or by weight, as long as
    none is much heavier than those of the fit.

    Each fold fits a pipeline's steps again from the first that may read y, unless that is frozen. With
    fewer than 30 labeled rows or groups, or than three for each column, each fold also tunes its own
    penalty. Either takes a fit for each fold, of which leave-one-out then makes at most 20.

    Under a :func:`drift_threat`, the intervals also cover the drift of a new sample. It is estimated from
    up to ten refits, each without some of the pairs.

    With a ``TransformedTargetRegressor``, whose transform must be monotone, the intervals are computed for
    the transformed labels and then mapped back. A bound beyond the transform's range becomes infinite.

    Parameters
    ----------
    model : estimator
        A fitted :class:`TwoStageRegressorCV` or :class:`AdversarialRegressorCV`, or a pipeline or a search
        that ends in one, possibly within a ``TransformedTargetRegressor``. Its ``cv`` must hold each row
        out at most once.
    X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
        The rows that it was fitted to. Dask needs two stages, and no step that reads y.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their labels.
    X_new : array, sparse matrix, data frame or Dask collection of shape (n_new, n_features)
        The rows to predict, as they were observed.
    coverage : float, default 0.9
        The fraction of new labels that the intervals should contain.
    attacked : bool, default True
        Whether they should do so even if the model's threat has moved ``X_new``.
    sample_weight : array-like of shape (n_samples,) or float, optional
        The weights of the fit.
    groups : array-like of shape (n_samples,), optional
        The groups of the fit.

    Returns
    -------
    low : ndarray of shape (n_new,) or (n_new, n_targets)
        The lower bounds.
    high : ndarray of shape (n_new,) or (n_new, n_targets)
        The upper bounds.

    Raises
    ------
    ValueError
        If the data is not that of the fit, or has too few rows or groups for the coverage: 90%
        needs nine. Unequal weights count as (Σw)²/Σw² rows.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressorCV, prediction_intervals
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = TwoStageRegressorCV(0.01).fit(X[:300], y[:300])
    >>> low, high = prediction_intervals(model, X[:300], y[:300], X[300:], attacked=False)
    >>> bool(0.85 < ((low <= y[300:]) & (y[300:] <= high)).mean() < 0.95)
    True
    """
    coverage = check_probability(coverage, "coverage")
    attacked = check_flag(attacked, "attacked")
    check_no_output_override(model)
    model, labels, steps_y, target_transform = _unwrap_target_transform(model, y)
    tuner = WrappedTuner.from_model(model)
    targets = tuner.bind_data(X, labels, sample_weight, groups, steps_y=steps_y)
    drift = HeldOutDrift.from_tuner(tuner, X) if attacked else None
    widths = [_calibrate_target(held_out, coverage, attacked, drift) for held_out in targets]
    predictions = model.predict(X_new)
    width = widths[0] if predictions.ndim == 1 else np.array(widths)
    if target_transform is not None:
        return target_transform.invert_bounds(predictions - width, predictions + width)
    return predictions - width, predictions + width
