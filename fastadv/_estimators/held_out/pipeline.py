"""Refits of a pipeline's steps in each fold, for ``RobustPipeline``'s tuning and for held-out results."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import indexable
from sklearn.utils.metadata_routing import get_routing_for_object

from fastadv._data.boxes import RowBoxes
from fastadv._data.tables import take_rows
from fastadv._estimators.fold_preprocessing import RefittingCV
from fastadv._estimators.propagator import ThreatPropagator
from fastadv._estimators.wrappers import clone_supervised_steps, transform_steps
from fastadv._threat.specifications import Direction
from fastadv._types import Indices
from fastadv._validation.arrays import to_numeric_array
from fastadv._validation.frames import get_column_names, is_pandas, is_series


@contextmanager
def suppress_user_warnings() -> Iterator[None]:
    """Silence the warnings about grids and radii, which the original fit has already issued."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def _take_items(values: Any, indices: Indices) -> Any:
    """Index the first axis of a table, a column, or a list such as the documents of a text pipeline."""
    if values is None:
        return None
    if isinstance(values, list | tuple):
        return [values[index] for index in indices]
    if is_series(values) and not is_pandas(values):
        return nw.from_native(values, series_only=True)[indices].to_native()
    return take_rows(values, indices)


@dataclass(frozen=True)
class PipelineData:
    """The arguments of a fit at some point of a pipeline, in the user's containers.

    ``y`` has the labels of one target, and ``original_y`` all targets, as the steps received them. ``threat``
    is the estimator's, or the one that a ``ThreatPropagator`` has restated for this ``X``, which may be the
    ``RowBoxes`` of its rows. ``X`` itself is never moved to their centers.
    """

    X: Any
    y: Any
    original_y: Any
    weight: Any
    groups: Any
    threat: Any

    def take(self, indices: Indices) -> PipelineData:
        arguments = indexable(self.X, self.y, self.original_y, self.weight, self.groups)
        X, y, original_y, weight, groups = (_take_items(values, indices) for values in arguments)
        threat = self.threat.take_rows(indices) if isinstance(self.threat, RowBoxes) else self.threat
        return PipelineData(X, y, original_y, weight, groups, threat)

    def transform(self, steps: list[Any]) -> PipelineData:
        """Pass the rows through the fitted ``steps``, as new rows."""
        if not (steps and isinstance(steps[-1], ThreatPropagator)):
            return replace(self, X=transform_steps(steps, self.X))
        *earlier, propagator = steps
        X, boxes = propagator.transform_to_boxes(transform_steps(earlier, self.X))
        return replace(self, X=X, threat=boxes or propagator.threat_)

    def fit_transform(self, steps: list[Any]) -> PipelineData:
        """Fit ``steps`` in place. For some, such as TargetEncoder, the result differs from ``transform``."""
        if not steps:
            return self
        *earlier, last = steps
        if isinstance(last, ThreatPropagator):
            X, boxes = last.fit_transform_to_boxes(
                self.fit_transform(earlier).X, self.original_y, self.weight
            )
            return replace(self, X=X, threat=boxes or last.threat_)
        pipeline = make_pipeline(*steps)
        metadata = {}
        if get_config()["enable_metadata_routing"]:
            available = {"sample_weight": self.weight, "groups": self.groups}
            requested = get_routing_for_object(pipeline).consumes("fit_transform", available)
            metadata = {name: available[name] for name in requested if available[name] is not None}
        return replace(self, X=pipeline.fit_transform(self.X, self.original_y, **metadata))


def _append_movable_column(data: PipelineData) -> PipelineData:
    """Append a zero column of radius 1. It gets no coefficient, and makes an empty threat valid."""
    X = to_numeric_array(data.X, "The transformer's output")
    hstack = sparse.hstack if sparse.issparse(X) else np.hstack
    data = replace(data, X=hstack([X, np.zeros((X.shape[0], 1))]))
    if not isinstance(data.threat, RowBoxes):
        return replace(data, threat=np.append(data.threat, 1.0))
    boxes = data.threat.expand_columns(np.append(data.threat.columns, X.shape[1]))
    boxes.half_widths[:, -1] = 1
    return replace(data, threat=replace(boxes, n_features=X.shape[1] + 1))


@dataclass(frozen=True)
class PipelineRefitter:
    """Fits ``steps``, of which the first may read y, to a fold's training rows. ``data`` is their input.

    ``feature_names`` are the output columns of the steps as fitted to all rows, which a threat may name.
    """

    steps: list[Any]
    data: PipelineData
    feature_names: Sequence[str] = ()

    def clone_steps(self) -> list[Any]:
        """Return unfitted copies of ``steps``, in which the leading parts that ignore y are frozen."""
        if not self.steps:
            return []
        first, *later = self.steps
        if isinstance(first, ThreatPropagator):
            steps = [ThreatPropagator(clone_supervised_steps(first.transformer), first.estimator)]
        else:
            steps = [clone_supervised_steps(first), *(clone(step, safe=False) for step in later)]
        if isinstance(steps[-1], ThreatPropagator):
            steps[-1].set_params(is_fold=True)
        return steps

    def refit_fold(self, train: Indices, test: Indices) -> tuple[PipelineData, PipelineData]:
        """Fit the steps to the ``train`` rows, and return the transformed training and test rows."""
        steps = self.clone_steps()
        try:
            with suppress_user_warnings():
                train_data = self.data.take(train).fit_transform(steps)
                test_data = self.data.take(test).transform(steps)
        except Exception as error:
            error.add_note("A step that may read y was being fitted again, without the held-out rows.")
            raise
        if steps and isinstance(steps[-1], ThreatPropagator) and not steps[-1].threat_.any():
            return _append_movable_column(train_data), _append_movable_column(test_data)
        return self._restore_threatened_columns(train_data), self._restore_threatened_columns(test_data)

    def wrap_cv(self, cv: Any) -> RefittingCV:
        """Return a ``cv`` that makes a tuned estimator score its candidates on refitted steps."""
        return RefittingCV(cv, self.transform_fold)

    def transform_fold(self, train: Indices, test: Indices) -> tuple[Any, Any, Any, Any]:
        """Do ``refit_fold`` as a ``TransformFold``."""
        train_data, test_data = self.refit_fold(train, test)
        return train_data.X, test_data.X, train_data.threat, test_data.threat

    def _restore_threatened_columns(self, data: PipelineData) -> PipelineData:
        """Add zero columns, which get no coefficient, where the fold's steps dropped threatened ones."""
        threat = data.threat.vector if isinstance(data.threat, Direction) else data.threat
        named = threat.keys() if hasattr(threat, "keys") else get_column_names(threat) or []
        dropped = set(self.feature_names) - set(get_column_names(data.X) or [])
        zeros = {name: nw.lit(0.0) for name in named if name in dropped}
        if not zeros:
            return data
        return replace(data, X=nw.from_native(data.X).with_columns(**zeros).to_native())
