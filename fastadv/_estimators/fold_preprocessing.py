"""The preprocessing that a fold repeats on its training rows: column scales, and steps that read y."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from fastadv._backend.parallel import ParallelExecutor
from fastadv._config import FitConfig
from fastadv._data.boxes import RowBoxes, stack_rows
from fastadv._data.rows import InMemoryRows, check_finite_features
from fastadv._estimators.inputs import FitInputs, check_options, uses_unlabeled_rows
from fastadv._model_selection.grid_search import FoldScorer, PreparedFold
from fastadv._model_selection.splits import Splits, SplitStrategy
from fastadv._threat import BoxThreat, Threat, check_threat
from fastadv._threat.box_centers import make_box_center_problem
from fastadv._types import Indices
from fastadv._validation.arrays import to_numeric_array

# Maps training and test row indices to their transformed tables, and then to the threat of each. The two
# threats differ only if they are ``RowBoxes``.
type TransformFold = Callable[[Indices, Indices], tuple[Any, Any, Any, Any]]


@dataclass(frozen=True)
class RefittingCV:
    """A value for ``cv``: the splits of ``self.cv``, each with the features that ``transform_fold`` gives."""

    cv: Any
    transform_fold: TransformFold


class TunesFirstStage:
    """A mixin for estimators that cross-validate a first stage of their own, with no attack.

    While a ``RobustPipeline`` fits one after steps that read y, it sets ``_transform_fold``.
    """

    _transform_fold: TransformFold | None = None

    def _wrap_stage_cv(self, cv: Any, row_indices: Indices | None = None) -> Any:
        """Return the ``cv`` of a first stage that is fitted to ``row_indices``, or to all rows."""
        transform_fold = self._transform_fold
        if transform_fold is None:
            return cv

        def transform_without_threat(train: Indices, test: Indices) -> tuple[Any, Any, None, None]:
            if row_indices is not None:
                train, test = row_indices[train], row_indices[test]
            X_train, X_test, _, _ = transform_fold(train, test)
            return X_train, X_test, None, None

        return RefittingCV(cv, transform_without_threat)


def _rescale_fold(
    model: Any, X: Any, inputs: FitInputs[Any], rows: InMemoryRows, train: Indices, test: Indices
) -> tuple[InMemoryRows, FitConfig]:
    """Return the rows with the validated X, and a configuration with the scales of the ``train`` rows."""
    rows = replace(rows, X=inputs.rows.X)
    return rows, check_options(model, rows.take(train), X, inputs.config.threat)


def make_fold_table(
    model: Any, transform_fold: TransformFold, rows: InMemoryRows, train: Indices, test: Indices
) -> tuple[InMemoryRows, FitConfig]:
    """Return ``rows`` with the fold's transformed X, and the configuration for its columns."""
    X_train, X_test, train_threat, test_threat = transform_fold(train, test)
    stacked = stack_rows([to_numeric_array(table, "The transformer's output") for table in (X_train, X_test)])
    check_finite_features(stacked)
    positions = np.zeros(rows.shape[0], dtype=np.intp)  # a row outside the fold is never read
    positions[np.concatenate([train, test])] = np.arange(stacked.shape[0])
    rows = replace(rows, X=stacked[positions], boxes=None)
    threat: Threat | BoxThreat | RowBoxes
    if isinstance(train_threat, RowBoxes):
        # A feature may be movable in only the training rows, or in only the test rows.
        columns = np.union1d(train_threat.columns, test_threat.columns)
        parts = [boxes.expand_columns(columns) for boxes in (train_threat, test_threat)]
        threat = RowBoxes.concatenate(parts).take_rows(positions)
    else:
        threat = check_threat(train_threat, model.norm, X_train)
    if isinstance(threat, BoxThreat | RowBoxes):
        train_weight = np.zeros(rows.shape[0])  # only the training rows determine the radii
        train_weight[train] = 1 if rows.weight is None else rows.weight[train]
        centers, threat = make_box_center_problem(
            replace(rows, weight=train_weight),
            threat,
            model.epsilon,
            uses_unlabeled_rows(model),
            keeps_boxes=True,
        )
        rows = replace(cast(InMemoryRows, centers), weight=rows.weight)
    return rows, check_options(model, rows.take(train), X_train, threat)


def check_splitting(model: Any, cv: Any, groups: Any, X: Any, inputs: FitInputs[Any]) -> SplitStrategy:
    """Validate ``cv`` and ``groups``, and attach the fold preprocessing that ``model`` needs."""
    refits_steps = isinstance(cv, RefittingCV)
    splitting = SplitStrategy.from_arguments(
        cv.cv if refits_steps else cv, groups, X, inputs.rows, inputs.has_target_axis
    )
    if refits_steps:
        preprocess = partial(make_fold_table, model, cv.transform_fold)
        return replace(splitting, preprocess=preprocess, refits_steps=True)
    if inputs.config.scales is not None:
        return replace(splitting, preprocess=partial(_rescale_fold, model, X, inputs))
    return splitting


def _prepare_split(
    prepare: Callable[..., PreparedFold],
    rows: InMemoryRows,
    config: FitConfig,
    preprocess: Callable[[Indices, Indices], tuple[InMemoryRows, FitConfig]] | None,
    train: Indices,
    test: Indices,
) -> PreparedFold:
    """Run ``preprocess`` on all ``train`` rows, then ``prepare`` on the labeled ones of positive weight."""
    if preprocess is not None:
        fold_rows, config = preprocess(train, test)
        rows = replace(rows, X=fold_rows.X, boxes=fold_rows.boxes)
    is_counted = rows.has_label() if rows.weight is None else rows.has_label() & (rows.weight > 0)
    return prepare(rows=rows, config=config, train=train[is_counted[train]], test=test)


def create_fold_scorer(
    prepare: Callable[..., PreparedFold],
    inputs: FitInputs[InMemoryRows],
    rows: InMemoryRows,
    splitting: SplitStrategy,
    splits: Splits,
    *,
    is_parallel: bool,
    n_outputs: int = 1,
) -> FoldScorer:
    """Create the scorer of ``splits``, for a solver's ``prepare(rows=, options=, train=, test=)``.

    ``rows`` has one target and includes any class weights. The column scales use the weights of ``inputs``.
    """
    preprocessor = splitting.get_preprocessor(splits)
    preprocess = None
    if preprocessor is not None:
        preprocess = partial(preprocessor, replace(inputs.rows, workers=ParallelExecutor()))
    # A user's step may not be thread-safe, and scikit-learn's configuration is thread-local.
    workers = rows.workers if is_parallel and not splitting.refits_steps else rows.workers.as_serial()
    prepare_split = partial(_prepare_split, prepare, rows, inputs.config, preprocess)
    return FoldScorer(prepare_split, rows, splits, splitting.groups, workers, n_outputs)
