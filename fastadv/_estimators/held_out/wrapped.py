"""Unwrapping of a fitted model, and verification of its training data, for the held-out results."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from fastadv._data.inputs import check_features
from fastadv._data.rows import InMemoryRows, RowSource, group_targets_by_label_mask, has_random_access
from fastadv._data.tables import to_table
from fastadv._estimators.adversarial_cv import AdversarialRegressorCV
from fastadv._estimators.base import has_output_override
from fastadv._estimators.classifier_cv import AdversarialClassifierCV
from fastadv._estimators.held_out.checksum import compute_checksum, find_mismatches
from fastadv._estimators.held_out.models import (
    AdversarialHeldOut,
    ClassifierHeldOut,
    CrossValidatedModel,
    TwoStageHeldOut,
)
from fastadv._estimators.held_out.pipeline import PipelineData, PipelineRefitter, suppress_user_warnings
from fastadv._estimators.inputs import check_inputs
from fastadv._estimators.propagator import ThreatPropagator, check_sample_weight, replace_zero_weight_rows
from fastadv._estimators.robust_pipeline import RobustPipeline
from fastadv._estimators.two_stage_cv import TwoStageRegressorCV
from fastadv._estimators.wrappers import iter_inner_estimators, may_read_y, transform_steps
from fastadv._model_selection.splits import SplitStrategy
from fastadv._threat import BoxThreat, check_threat, has_moves
from fastadv._types import Indices
from fastadv._validation.arrays import is_dask, to_numeric_array


def unwrap_model(model: Any) -> tuple[list[Any], Any]:
    """Return the transformers of ``model`` and its final estimator.

    The last transformer is a ``ThreatPropagator`` if ``model`` ends in a ``RobustPipeline``.
    """
    *steps, last = list(iter_inner_estimators(model, keep_frozen_steps=True)) or [model]
    if isinstance(last, RobustPipeline):
        check_is_fitted(last, "estimator_")
        return [*steps, ThreatPropagator(last.transformer_, last.estimator)], last.estimator_
    return steps, last


def _may_leak_labels(step: Any) -> bool:
    return may_read_y(step.transformer if isinstance(step, ThreatPropagator) else step)


def may_have_leaked_labels(model: Any) -> bool:
    """Return whether a step that may read y was fitted outside the folds of ``model``'s stored losses."""
    steps, _ = unwrap_model(model)
    *_, last = list(iter_inner_estimators(model)) or [model]
    if isinstance(last, RobustPipeline) and last.refits_transformer_:
        steps.pop()
    return any(map(_may_leak_labels, steps))


def _make_data_error(cause: str) -> ValueError:
    return ValueError(
        f"Pass the X, y, sample_weight and groups that the model was fitted to, in their order: {cause}."
    )


def _is_cross_fitted(steps: list[Any], data: PipelineData) -> bool:
    """Return whether ``fit_transform`` of ``steps`` differs from ``transform``, as TargetEncoder's does."""
    copies = PipelineRefitter(steps, data).clone_steps()
    with suppress_user_warnings():
        outputs = [
            to_numeric_array(each.X, "X") for each in (data.fit_transform(copies), data.transform(copies))
        ]
    return bool(
        find_mismatches(*(compute_checksum(InMemoryRows(X, np.zeros((X.shape[0], 1)))) for X in outputs))
    )


def check_no_output_override(model: Any) -> None:
    """Raise if ``model`` predicts anything but the linear function that its folds would fit."""
    if has_output_override(model):
        raise ValueError(
            "model overrides predict, but its held-out results are those of coef_ and intercept_. Use the "
            "base class, and apply the same transformation to the predictions or bounds."
        )


@dataclass(frozen=True)
class WrappedTuner:
    """A fitted, tuned estimator and the transformers before it.

    ``steps`` start with the first transformer that may read y. The ``fixed_steps`` before it are never
    refitted.
    """

    fixed_steps: list[Any]
    steps: list[Any]
    estimator: Any

    @classmethod
    def from_model(cls, model: Any, *, allow_classifier: bool = False) -> Self:
        steps, last = unwrap_model(model)
        alternatives = [AdversarialRegressorCV, AdversarialClassifierCV][: 1 + allow_classifier]
        if not isinstance(last, (TwoStageRegressorCV, *alternatives)):
            names = " or ".join(alternative.__name__ for alternative in alternatives)
            raise ValueError(
                f"The model must be a TwoStageRegressorCV, got {type(last).__name__}. It may also be an "
                f"{names}, or a pipeline or a search that ends in one of these."
            )
        check_is_fitted(last)
        first = next((index for index, step in enumerate(steps) if _may_leak_labels(step)), len(steps))
        return cls(steps[:first], steps[first:], last)

    @property
    def n_targets(self) -> int:
        return int(np.size(self.estimator.best_loss_))

    @property
    def all_steps(self) -> list[Any]:
        return [*self.fixed_steps, *self.steps]

    def _verify_data(self, rows: RowSource, data: PipelineData) -> None:
        """Raise unless ``rows``, the steps' output for ``data``, are the estimator's training data.

        A model from a pickle of format 3 or earlier has no checksum, and only its label count is verified.
        """
        estimator = self.estimator
        if rows.n_targets != self.n_targets:
            raise ValueError(f"y has {rows.n_targets} targets, but the model was fitted to {self.n_targets}.")
        if has_random_access(rows) and hasattr(estimator, "n_labeled_"):
            is_used = np.ones(rows.shape[0], dtype=bool) if rows.weight is None else rows.weight > 0
            counts = rows.get_label_mask()[is_used].sum(axis=0)
            for expected, count in zip(np.atleast_1d(estimator.n_labeled_), counts, strict=True):
                if count != expected:
                    raise _make_data_error(f"it had {expected} labels, and these have {count}")
        if estimator._data_checksum is None:
            return
        groups = SplitStrategy.from_arguments(None, data.groups, data.X, rows, False).groups
        mismatches = find_mismatches(estimator._data_checksum, compute_checksum(rows, groups))
        if mismatches == ["X"] and has_random_access(rows) and _is_cross_fitted(self.all_steps, data):
            return  # the features of the fit cannot be reproduced
        if mismatches:
            raise _make_data_error(f"the values of {' and '.join(mismatches)} differ")

    def _group_targets(self, rows: RowSource) -> list[Indices]:
        """Partition the targets of a two-stage model into sets that have the same folds and weights."""
        uses_pool = np.atleast_1d(self.estimator.uses_pool_)
        subsets = [
            targets[uses_pool[targets] == value]
            for targets in group_targets_by_label_mask(rows)
            for value in (True, False)
        ]
        return [targets for targets in subsets if len(targets)]

    def bind_data(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        *,
        shares_folds: bool = False,
        steps_y: Any = None,
    ) -> list[CrossValidatedModel]:
        """Verify that the arguments are those of the fit, and return each target's model with its data.

        With ``shares_folds``, targets that can share a decomposition have one model. ``steps_y`` is the y
        that the transformers were fitted to, if it is not the estimator's.
        """
        estimator = self.estimator
        if X is None or y is None:
            raise ValueError(f"Pass the X and y that the {type(estimator).__name__} was fitted to.")
        propagator = None
        if self.all_steps and isinstance(self.all_steps[-1], ThreatPropagator):
            *earlier, propagator = self.all_steps
            if is_dask(X):
                raise ValueError("The held-out results of a RobustPipeline need X in memory, not in Dask.")
            if sample_weight is not None and not earlier:
                table = to_table(X)
                X = replace_zero_weight_rows(table, check_sample_weight(sample_weight, table.shape[0]))
            propagator.fit_threat(transform_steps(earlier, X), y, sample_weight)
        data = PipelineData(X, y, y if steps_y is None else steps_y, sample_weight, groups, estimator.threat)
        steps_input = data.transform(self.fixed_steps)
        output = steps_input.transform(self.steps)

        is_two_stage = isinstance(estimator, TwoStageRegressorCV)
        check_features(estimator, output.X, reset=False)
        # Validation records the columns of X on the estimator, so it gets a copy.
        validator = copy.copy(estimator)
        validator.threat = output.threat
        memory_for = None if is_two_stage and not self.steps else "Refitting the folds"
        inputs = check_inputs(validator, output.X, y, sample_weight, memory_for=memory_for, groups=groups)
        if sample_weight is not None and has_random_access(inputs.rows):
            data, steps_input = (replace(each, weight=inputs.rows.weight) for each in (data, steps_input))
        self._verify_data(inputs.rows, data)

        has_centered_boxes = propagator is None or propagator.keeps_rows
        if propagator is None and has_moves(output.threat):
            threat = check_threat(output.threat, estimator.norm, output.X)
            has_centered_boxes = not isinstance(threat, BoxThreat) or threat.is_centered
        target_sets = list(np.arange(self.n_targets)[:, None])
        model_class: type[CrossValidatedModel] = (
            ClassifierHeldOut if is_classifier(estimator) else AdversarialHeldOut
        )
        if is_two_stage:
            model_class = TwoStageHeldOut
            target_sets = self._group_targets(inputs.rows) if shares_folds else target_sets
        return [
            model_class(estimator, targets, inputs, output.X, self.steps, steps_input, has_centered_boxes)
            for targets in target_sets
        ]
