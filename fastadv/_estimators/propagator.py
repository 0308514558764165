"""Convert a raw table and its threat to the features, and the radii or directions, that an estimator fits."""

from contextlib import suppress
from copy import deepcopy
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone

from fastadv._data.boxes import RowBoxes
from fastadv._data.rows import (
    InMemoryRows,
    check_finite_features,
    check_has_labels,
    check_row_count,
    check_target_and_weight,
)
from fastadv._data.tables import (
    replace_columns,
    take_rows,
    to_dense,
    to_table,
)
from fastadv._estimators.inputs import uses_unlabeled_rows
from fastadv._estimators.two_stage_cv import TwoStageRegressorCV
from fastadv._estimators.wrappers import fit_transform_weighted, may_read_y
from fastadv._threat import BoxThreat, check_epsilon, check_threat
from fastadv._threat.box_centers import (
    EmptyThreatError,
    check_nonzero_radii,
    compute_shared_radii,
)
from fastadv._threat.feature_basis import change_basis
from fastadv._threat.fitted_steps import check_stated_levels
from fastadv._threat.propagation import (
    BoxMap,
    check_nonzero_effect,
    propagate_training_threat,
)
from fastadv._types import Indices, Mask, Vector
from fastadv._validation.arrays import NonFiniteError, to_numeric_array
from fastadv._validation.frames import is_frame, is_pandas
from fastadv._validation.labels import factorize


def check_sample_weight(sample_weight: Any, n_rows: int) -> Vector | None:
    """Validate ``sample_weight``, and return it as a vector of length ``n_rows``, or None."""
    if sample_weight is None:
        return None
    weight = np.asarray(to_numeric_array(sample_weight, "sample_weight"), dtype=np.float64)
    if weight.ndim == 0:
        weight = np.full(n_rows, weight)
    if weight.ndim != 1:
        raise ValueError(f"sample_weight must be 1-D, got shape {weight.shape}.")
    check_row_count("sample_weight", len(weight), n_rows)
    check_target_and_weight(0, weight)
    if not weight.any():
        raise ValueError("sample_weight is zero for every row.")
    return weight


def replace_zero_weight_rows(table: Any, weight: Vector | None) -> Any:
    """Overwrite the rows of ``weight`` 0 with a row of positive weight, so that no step sees their values.

    Unlike dropping them, this keeps the row indices of a ``cv`` valid. ``table`` itself is not modified.
    """
    if weight is None or weight.all():
        return table
    replaced = take_rows(table, np.where(weight > 0, np.arange(len(weight)), weight.argmax()))
    return replaced.set_axis(table.index) if is_pandas(table) else replaced


def _compute_label_mask(y: Any, n_rows: int) -> Mask:
    """Return a mask of shape (n_rows, n_targets) that is true where ``y`` has a number or a class."""
    _, codes = factorize(y)
    check_row_count("y", len(codes), n_rows)
    return codes.reshape(n_rows, -1) >= 0


def _replace_rows(table: Any, rows: Indices, values: Any) -> Any:
    """Return a copy of the numeric ``table`` in which ``rows`` are replaced by ``values``."""
    n_rows, n_columns = table.shape
    order = np.arange(n_rows)
    order[rows] = n_rows + np.arange(len(rows))
    if sparse.issparse(table):
        return sparse.vstack([table, values], format="csr")[order]
    stacked = np.vstack([to_dense(to_numeric_array(source, "X")) for source in (table, values)])
    return replace_columns(table, np.arange(n_columns), stacked[order])


def _fit_transform(transformer: Any, X: Any, y: Any, weight: Any) -> Any:
    """Fit ``transformer`` and transform a copy of ``X``, since a step may work in place."""
    if not hasattr(transformer, "fit_transform"):  # FrozenEstimator has none
        return transformer.fit(deepcopy(X), y).transform(deepcopy(X))
    if weight is not None:
        return fit_transform_weighted(transformer, deepcopy(X), y, weight)
    return transformer.fit_transform(deepcopy(X), y)


def _fit_transformer(transformer: Any, X: Any, y: Any, weight: Any) -> Any:
    """Fit ``transformer`` in place to the rows of positive ``weight``, and return its output for all rows.

    A transformer that may read y is fitted to the labeled rows alone.
    """
    has_label = _compute_label_mask(y, X.shape[0]).all(axis=1)
    is_used = has_label if may_read_y(transformer) else np.ones_like(has_label)
    fit_indices = np.flatnonzero(is_used if weight is None else is_used & (weight > 0))
    if len(fit_indices) == X.shape[0]:
        return _fit_transform(transformer, X, y, weight)
    check_has_labels(len(fit_indices) > 0)
    labels = take_rows(y if is_pandas(y) or is_frame(y) else np.asarray(y), fit_indices)
    fit_weight = None if weight is None else weight[fit_indices]
    # Some steps, like TargetEncoder, give their training rows other values than ``transform`` does.
    fit_output = _fit_transform(transformer, take_rows(X, fit_indices), labels, fit_weight)
    return _replace_rows(to_table(transformer.transform(deepcopy(X))), fit_indices, fit_output)


def _check_finite_output(transformer: Any, output: Any) -> None:
    """Raise ``NonFiniteError`` with the name of the ``output`` column, whose index may differ from X's."""
    try:
        check_finite_features(to_numeric_array(output, "The transformer's output"))
    except NonFiniteError as error:
        _, index = error.args
        with suppress(AttributeError):  # X has no column names, or a step does not name its outputs
            error.args += (transformer.get_feature_names_out(transformer.feature_names_in_)[index],)
        raise


class ThreatPropagator(BaseEstimator):
    """A pipeline step that applies ``transformer`` to the rows and to the threat of ``estimator``.

    After fitting, ``threat_`` holds radii or directions for the step's output. If each row has its own box,
    ``boxes_`` computes those boxes, in the features of ``boxes_.basis``.
    With ``is_fold``, the rows are a subset of a validated table. They may then lack a level that the threat
    names, and ``threat_`` is zero if no feature of theirs can change.
    """

    boxes_: BoxMap | None

    def __init__(self, transformer: Any, estimator: Any, is_fold: bool = False) -> None:
        self.is_fold = is_fold
        self.transformer = transformer
        self.estimator = estimator

    def fit_transform_to_boxes(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, RowBoxes | None]:
        """Fit the transformer in place, as a pipeline does. Return the unperturbed features and the boxes."""
        X = to_table(X)
        output = _fit_transformer(self.transformer, X, y, sample_weight)
        try:
            return self._propagate(X, output, y, sample_weight)
        except EmptyThreatError:
            if not self.is_fold:
                raise
            self.boxes_ = None
            self.threat_ = np.zeros(np.shape(output)[1])
            return output, None

    def fit_threat(self, X: Any, y: Any, sample_weight: Any) -> Self:
        """Propagate the threat through a transformer that is already fitted to ``X``."""
        X = to_table(X)
        self._propagate(X, self._apply_transformer(X), y, check_sample_weight(sample_weight, X.shape[0]))
        return self

    def transform_to_boxes(self, X: Any) -> tuple[Any, RowBoxes | None]:
        """Return the unperturbed features of the raw table ``X``, and its boxes if each row has its own."""
        X = to_table(X)
        output = self._apply_transformer(X)
        if self.boxes_ is None:
            return output, None
        return change_basis(output, self.boxes_.basis), self.boxes_.compute_boxes(X)

    def make_estimator(self) -> Any:
        """Return an unfitted clone of the estimator, with the propagated threat."""
        estimator = clone(self.estimator).set_params(threat=self.threat_)
        if self.estimator.threat is None:  # with a threat set, epsilon=None would mean 1
            estimator.set_params(epsilon=self._get_epsilon())
        return estimator

    def _get_epsilon(self) -> Any:
        """Return the estimator's ``epsilon``, with None replaced by what it means."""
        estimator = self.estimator
        if estimator.epsilon is not None:
            return estimator.epsilon
        is_auto = estimator.threat is None and isinstance(estimator, TwoStageRegressorCV)
        return "auto" if is_auto else check_epsilon(None, estimator.threat)

    def _apply_transformer(self, X: Any) -> Any:
        return self.transformer.transform(deepcopy(X))

    def _propagate(self, X: Any, output: Any, y: Any, weight: Any) -> tuple[Any, RowBoxes | None]:
        """Set ``threat_`` and ``boxes_``. Return the features and boxes of ``X``, given its ``output``."""
        _check_finite_output(self.transformer, output)
        threat = check_threat(self.estimator.threat, self.estimator.norm, X)
        if isinstance(threat, BoxThreat) and not self.is_fold:
            check_stated_levels([self.transformer], X, threat)
        propagated = propagate_training_threat(
            self.transformer, X, output, threat, self._get_epsilon(), self.estimator.fit_intercept
        )
        if isinstance(propagated, np.ndarray):
            self.boxes_, self.threat_ = None, propagated
            return output, None

        self.boxes_, boxes = propagated, propagated.compute_boxes(X)
        features = change_basis(output, propagated.basis)
        labels = np.where(_compute_label_mask(y, X.shape[0]), 0.0, np.nan)
        rows = InMemoryRows(to_numeric_array(features, "The transformer's output"), labels, weight)
        self.threat_ = np.zeros(boxes.n_features)
        if len(boxes.columns):
            self.threat_ = compute_shared_radii(rows, boxes, 1.0, uses_unlabeled_rows(self.estimator))
        if not self.is_fold:  # a fold's test rows may move even if its training rows cannot
            check_nonzero_effect(len(boxes.columns) > 0)
            check_nonzero_radii(self.threat_)
        return features, boxes

    @property
    def keeps_rows(self) -> bool:
        """Whether each box is centered on its row at every ε."""
        return self.boxes_ is None or self.boxes_.is_centered
