"""The held-out results of a fitted, tuned estimator.

They come from the same drivers as the estimator's own losses: a ``CVEvaluator`` for two-stage training, and
a ``FoldScorer`` for the other estimators. Nested cross-validation, which tunes the estimator again in each
fold, is here too.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, cast

import numpy as np

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.inputs import check_in_memory
from fastadv._data.prediction import predict_linear
from fastadv._data.rows import (
    InMemoryRows,
    RowBlock,
    RowSource,
    TransformedRows,
    gather_rows,
    has_random_access,
    manage_fit_threads,
)
from fastadv._estimators.adversarial import AdversarialRegressor
from fastadv._estimators.classes import apply_class_weights
from fastadv._estimators.fold_preprocessing import check_splitting, create_fold_scorer, make_fold_table
from fastadv._estimators.held_out.pipeline import PipelineData, PipelineRefitter, suppress_user_warnings
from fastadv._estimators.inputs import FitInputs, check_options
from fastadv._linalg.limits import check_memory
from fastadv._model_selection.grid_search import FoldScorer, GridLosses, PreparedFold
from fastadv._model_selection.splits import Splits, SplitStrategy
from fastadv._solvers.classification import cross_validation as classification
from fastadv._solvers.regression import cross_validation as regression
from fastadv._threat import Threat, check_threat
from fastadv._threat.box_centers import EmptyThreatError
from fastadv._two_stage.cross_validation.evaluators import make_cv_evaluator
from fastadv._two_stage.cross_validation.scoring import CVEvaluator, allocate_row_results, gather_labels
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.diagnostics import zero_unlabeled_weights
from fastadv._two_stage.models import fit_ridge
from fastadv._two_stage.problem import Problem, iter_problems
from fastadv._two_stage.threat_refit import refit_against_threat
from fastadv._two_stage.tuning import score_grid
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# The number of inner folds of nested cross-validation, if none of the model's own splits can serve.
_N_INNER_FOLDS = 5
# The numbers that the client holds for each labeled row of a Dask input: its label, weight, group and
# errors, and the copies that sorting them needs.
_ENTRIES_PER_ROW = 20


def select_target(values: Any, target: int, ndim: int = 0) -> Any:
    """Return ``values[target]``, or ``values`` itself if it has only ``ndim`` axes and so no target axis."""
    return values[target] if np.ndim(values) > ndim else values


class HeldOutRows(NamedTuple):
    """The results of the chosen model on held-out rows. Each array has an entry for each test of a row."""

    row_indices: Indices  # into ``CrossValidatedModel.table``
    fold_indices: Indices
    predictions: Array  # at the unmoved rows: (n_tests, n_targets), or (n_tests, 1, n_classes)
    losses: Matrix  # (n_tests, n_targets), under the model's attack

    @classmethod
    def concatenate(cls, folds: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*folds, strict=True)))


def _is_in_clusters(block: RowBlock, clusters: Indices) -> Mask:
    return np.isin(block.row_ids if block.groups is None else block.groups, clusters)


def _hold_out_clusters(block: RowBlock, clusters: Indices, keeps_labels: bool) -> RowBlock:
    """Give the rows of ``clusters`` a weight of 0. If they keep their labels, the folds stay the same."""
    is_held_out = _is_in_clusters(block, clusters)
    y = block.y if keeps_labels else np.where(is_held_out[:, None], np.nan, block.y)
    return replace(block, y=y, weight=np.where(is_held_out, 0.0, block.get_weights()))


def _score_block(block: RowBlock, model: Any, threat: Threat, epsilon: float) -> RowBlock:
    """Replace the columns of X by the predictions of the fitted regressor ``model``, and its losses."""
    coef, intercept = model._get_coef_and_intercept()
    predictions = predict_linear(block.X, coef, intercept, ParallelExecutor())
    if block.boxes is None:
        offset_shifts, width_shifts = np.zeros(1), threat.compute_dual_norm(coef)
    else:
        offset_shifts, width_shifts = block.boxes.compute_shifts(coef)
    losses = np.square(np.abs(block.y - predictions) + epsilon * width_shifts)
    return replace(block, X=np.hstack([predictions - offset_shifts, losses]), boxes=None)


@dataclass(frozen=True)
class CrossValidatedModel(ABC):
    """Some ``targets`` of a fitted, tuned estimator, with its training data.

    Only ``compute_row_results`` supports several targets, which must share their folds. ``inputs`` are the
    estimator's validated arguments for all targets, and ``features`` is its X before validation. ``steps``
    are the fitted transformers from the first that may read y, which each fold refits, and ``data`` is their
    input. A row is counted if it has a label and a positive weight.
    """

    estimator: Any
    targets: Indices
    inputs: FitInputs[RowSource]
    features: Any
    steps: list[Any]
    data: PipelineData
    has_centered_boxes: bool  # whether every epsilon trains on the same rows

    @abstractmethod
    def compute_row_results(self) -> HeldOutRows:
        """Compute the held-out results of the counted rows at the chosen parameters."""

    @abstractmethod
    def compute_tuned_losses(self, penalties: Vector, epsilons: Vector) -> tuple[Matrix, Matrix]:
        """Compute the loss and the clean loss (n_penalties, n_epsilons) of the best model for each attack."""

    @abstractmethod
    def compute_loss_curves(self, penalties: Vector) -> GridLosses:
        """Compute the losses under the model's attack, with a column for each training radius."""

    @abstractmethod
    def fit_coef(self, threat: Any) -> Vector:
        """Fit a regressor to all rows at the chosen parameters against ``threat``, and return ``coef_``."""

    def get_fitted(self, name: str, ndim: int = 0) -> Any:
        """Return the first target's value of the fitted attribute ``name``, which has ``ndim`` axes."""
        return select_target(getattr(self.estimator, name), self.targets[0], ndim)

    @property
    def has_several_candidates(self) -> bool:
        """Whether the tuning had more than one model to choose from."""
        return bool(np.size(self.estimator.cv_loss_) > len(np.atleast_2d(self.estimator.coef_)))

    def _copy_estimator(self, threat: Any, **parameters: Any) -> Any:
        """Return a shallow copy of the estimator with this target's epsilon and the given parameters."""
        estimator = copy.copy(self.estimator)
        vars(estimator).update(parameters, threat=threat, epsilon=self.get_fitted("epsilon_"))
        return estimator

    @cached_property
    def _target_inputs(self) -> FitInputs[RowSource]:
        """The inputs for ``targets``, with the weights that the fit gave their rows."""
        rows = self.inputs.rows.select_targets(self.targets)
        config = self.inputs.config
        if not select_target(getattr(self.estimator, "uses_pool_", True), self.targets[0]):
            rows = zero_unlabeled_weights(rows)
            config = check_options(self.estimator, rows, self.features, config.threat)
        return replace(self.inputs, rows=rows, config=config)

    @property
    def rows(self) -> RowSource:
        """The estimator's validated input, with the labels of ``targets``."""
        return self._target_inputs.rows

    @cached_property
    def _refitter(self) -> PipelineRefitter:
        rows = check_in_memory(self.rows, "Refitting the folds")
        data = self.data
        if self.inputs.classes is None:  # nested cross-validation fits one target, without dropped rows
            data = replace(data, y=rows.y[:, 0], weight=rows.weight)
        return PipelineRefitter(self.steps, data, getattr(self.estimator, "feature_names_in_", ()))

    @cached_property
    def _splitting(self) -> SplitStrategy:
        cv = self._refitter.wrap_cv(self.estimator.cv) if self.steps else self.estimator.cv
        return check_splitting(self.estimator, cv, self.data.groups, self.features, self._target_inputs)

    @cached_property
    def _splits(self) -> Splits:
        """The splits of ``table``. The folds of a Dask input depend only on its labeled rows."""
        return replace(self._splitting, groups=self.table.groups).make_splits(self.table)

    @cached_property
    def table(self) -> InMemoryRows:
        """``rows`` with their groups. For a Dask input it has only the labeled rows, and no columns of X."""
        if has_random_access(self.rows):
            return replace(self.rows, groups=self._splitting.groups)
        n_labeled = int(self.get_fitted("n_labeled_"))
        check_memory(_ENTRIES_PER_ROW * n_labeled, f"Sorting the errors of {n_labeled:,} labeled rows")
        return InMemoryRows.from_block(gather_labels(self.rows))

    @cached_property
    def row_ids(self) -> Indices:
        """The index in X of each row of ``table``."""
        return np.arange(self.table.shape[0]) if self.table.row_ids is None else self.table.row_ids

    @cached_property
    def weight(self) -> Vector:
        if self.table.weight is None:
            return np.ones(self.table.shape[0])
        return np.asarray(self.table.weight, dtype=np.float64)

    @cached_property
    def is_counted(self) -> Mask:
        return self.table.has_label() & (self.weight > 0)

    @cached_property
    def cluster_indices(self) -> Indices:
        """Each row's group, or its own id if there are no groups."""
        return self.row_ids if self.table.groups is None else self.table.groups

    def _make_inner_cv(self, outer_splits: Splits, train: Indices) -> Any:
        """Return the ``cv`` for the rows ``train``: the ``outer_splits`` restricted to them, if possible."""
        if self.estimator.cv is None:
            return None
        is_counted = self.is_counted[train]
        inner_splits = []
        for fold, test in enumerate(outer_splits.tests):
            is_training = np.isin(train, outer_splits.get_train_indices(fold, len(self.row_ids)))
            is_tested = np.isin(train, test) & is_counted
            if is_tested.any() and is_counted[is_training].any():
                inner_splits.append((np.flatnonzero(is_training), np.flatnonzero(is_tested)))
        return inner_splits or min(_N_INNER_FOLDS, len(np.unique(self.cluster_indices[train][is_counted])))

    def _tune_fold(self, train: Indices, test: Indices, inner_cv: Any) -> RowBlock:
        """Tune on the rows ``train``, and return the block of ``_score_block`` for the rows ``test``."""
        train_data, test_data = self._refitter.refit_fold(train, test)
        rows, config = self.table, self._target_inputs.config
        # The validated threat caches its decomposition, which can cost far more than the rest of a fit.
        shares_threat = not self.steps and rows.boxes is None
        model = self._copy_estimator(config.threat if shares_threat else train_data.threat, cv=inner_cv)
        fit_params = {"sample_weight": train_data.weight, "groups": train_data.groups}
        try:
            model.fit(train_data.X, train_data.y, **fit_params)
        except EmptyThreatError:  # only held-out rows can move
            model.set_params(threat=None, epsilon=0).fit(train_data.X, train_data.y, **fit_params)
        if self.steps:
            tables = train_data.X, test_data.X, train_data.threat, test_data.threat
            rows, config = make_fold_table(model, lambda *_: tables, self.table, train, test)
        test_block = rows.take(test).get_block(0, len(test))
        return _score_block(test_block, model, config.threat, self.get_fitted("epsilon_"))

    def _tune_distributed_fold(self, test: Indices, inner_cv: Any) -> RowBlock:
        """Do ``_tune_fold`` through weights of 0, since a Dask input cannot be indexed."""
        clusters = np.unique(self.cluster_indices[test])
        keeps_folds = isinstance(inner_cv, list)
        hold_out = partial(_hold_out_clusters, clusters=clusters, keeps_labels=keeps_folds)
        training_rows = TransformedRows(self.rows, hold_out)
        threat = self.inputs.config.threat
        model = self._copy_estimator(self.data.threat)
        config = check_options(model, training_rows, self.features, threat)
        splitting = self._splitting if keeps_folds else replace(self._splitting, cv=inner_cv)
        model._fit_checked(training_rows, config, splitting, self.features)

        def score_block(block: RowBlock) -> RowBlock:
            test_block = block.select(_is_in_clusters(block, clusters)).select_labeled()
            return _score_block(test_block, model, threat, model.epsilon_)

        return gather_rows(self.rows, score_block)

    def compute_nested_results(self) -> HeldOutRows:
        """Compute the held-out results of folds that each tune the regressor on their training rows."""
        splits = replace(self._splitting, groups=self.table.groups, refits_steps=True).make_splits(self.table)
        folds = []
        for fold, test in enumerate(splits.tests):
            if not self.is_counted[test].any():
                continue
            train = splits.get_train_indices(fold, len(self.row_ids))
            inner_cv = self._make_inner_cv(splits, train)
            with suppress_user_warnings():
                if has_random_access(self.rows):
                    scores = self._tune_fold(train, test[self.is_counted[test]], inner_cv)
                else:
                    scores = self._tune_distributed_fold(test, inner_cv)
            row_indices = np.searchsorted(self.row_ids, scores.row_ids)
            folds.append(HeldOutRows(row_indices, np.full(len(scores), fold), *np.hsplit(scores.X, 2)))
        return HeldOutRows.concatenate(folds)


class TwoStageHeldOut(CrossValidatedModel):
    """The results of a ``TwoStageRegressorCV``, whose training radius is the radius of the attack."""

    @cached_property
    def _problem(self) -> Problem:
        (problem,) = iter_problems(self.rows, self._target_inputs.config)
        return problem

    @cached_property
    def _evaluator(self) -> CVEvaluator:
        return make_cv_evaluator(self._problem, self._splitting, self.estimator.method)

    @cached_property
    def _chosen_candidates(self) -> CandidateBatch:
        names = "ridge_alpha_", "epsilon_", "noise_var_"
        parameters = [np.atleast_1d(getattr(self.estimator, name))[self.targets] for name in names]
        return CandidateBatch(np.arange(len(self.targets)), *parameters)

    def _iter_disjoint_tests(self) -> Iterator[tuple[Splits | None, Indices, Indices]]:
        """Yield splits whose test sets are disjoint, with their counted test rows and those rows' folds."""
        if self._splitting.cv is None and not self.steps:  # a list of leave-one-out folds would be slow
            tested = np.flatnonzero(self.is_counted)
            yield None, tested, np.unique(self.cluster_indices[tested], return_inverse=True)[1]
            return
        splits = self._splits
        test_sets = {fold: test[self.is_counted[test]] for fold, test in enumerate(splits.tests)}
        test_sets = {fold: test for fold, test in test_sets.items() if len(test)}
        tested = np.concatenate(list(test_sets.values()))
        if np.bincount(tested).max() == 1:
            yield (
                splits,
                tested,
                np.repeat(np.arange(len(test_sets)), [len(test) for test in test_sets.values()]),
            )
            return
        # Explicit training rows give a fold its own column scales, as it has among the other folds.
        is_explicit = any(train is not None for train in splits.trains)
        for index, (fold, test) in enumerate(test_sets.items()):
            train = splits.get_train_indices(fold, len(self.row_ids)) if is_explicit else None
            yield Splits([splits.tests[fold]], [train]), test, np.full(len(test), index)

    def compute_row_results(self) -> HeldOutRows:
        candidates = self._chosen_candidates
        parts = []
        with manage_fit_threads(self.rows):
            for splits, tested, fold_indices in self._iter_disjoint_tests():
                splitting = replace(self._splitting, fixed_splits=splits)
                row_results = allocate_row_results(len(candidates), self.row_ids)
                make_cv_evaluator(self._problem, splitting, self.estimator.method).evaluate(
                    candidates, row_results
                )
                residuals, dual_norms, _ = row_results.values[:, :, tested].mT
                losses = np.square(np.abs(residuals) + candidates.epsilons * dual_norms)
                parts.append(HeldOutRows(tested, fold_indices, self.table.y[tested] - residuals, losses))
        return HeldOutRows.concatenate(parts)

    def _score_grid(self, penalties: Vector, epsilons: Vector) -> GridLosses:
        noise_var = self.estimator.noise_var
        with manage_fit_threads(self.rows):
            scores, _ = score_grid(self._problem, self._evaluator, penalties, epsilons, noise_var, None)
        return GridLosses(penalties, epsilons, *scores[:, 0])

    def compute_tuned_losses(self, penalties: Vector, epsilons: Vector) -> tuple[Matrix, Matrix]:
        losses = self._score_grid(penalties, epsilons)
        return losses.loss, losses.clean_loss

    def compute_loss_curves(self, penalties: Vector) -> GridLosses:
        return self._score_grid(penalties, np.array([self.get_fitted("epsilon_")]))

    def fit_coef(self, threat: Any) -> Vector:
        checked_threat = cast(Threat, check_threat(threat, self.estimator.norm, self.features))
        shrinkage = self.get_fitted("shrinkage_")
        with manage_fit_threads(self.rows):
            return refit_against_threat(self._problem, self._chosen_candidates, checked_threat, shrinkage)


class AdversarialHeldOut(CrossValidatedModel):
    """The results of an ``AdversarialRegressorCV``, which also tunes its training radius."""

    def _get_fold_preparer(self) -> Callable[..., PreparedFold]:
        return partial(regression.prepare_fold, fit_ridge=fit_ridge)

    @cached_property
    def _scorer(self) -> FoldScorer:
        prepare = partial(self._get_fold_preparer(), epsilon=self.get_fitted("epsilon_"))
        inputs = cast(FitInputs[InMemoryRows], self._target_inputs)
        n_outputs = len(np.atleast_2d(self.estimator.coef_)) // self.inputs.rows.n_targets
        return create_fold_scorer(
            prepare, inputs, self.table, self._splitting, self._splits, is_parallel=False, n_outputs=n_outputs
        )

    def compute_row_results(self) -> HeldOutRows:
        penalty, radius = (np.array([self.get_fitted(name)]) for name in ("ridge_alpha_", "train_epsilon_"))
        folds = []
        with manage_fit_threads(self.rows):
            for fold, (test, _, score_rows) in enumerate(self._scorer.iter_models(penalty, radius)):
                losses, _, predictions = score_rows()
                folds.append(
                    HeldOutRows(test, np.full(len(test), fold), predictions[:, None], losses[:, None])
                )
        return HeldOutRows.concatenate(folds)

    def compute_tuned_losses(self, penalties: Vector, epsilons: Vector) -> tuple[Matrix, Matrix]:
        radii = self.get_fitted("train_epsilons_", 1)
        if self.estimator.train_epsilons is None:
            radii = np.union1d(radii, epsilons)
        sums = np.zeros((len(penalties), len(radii), len(epsilons), 2))  # under attack, and clean
        with manage_fit_threads(self.rows):
            for test, (penalty, radius), score_rows in self._scorer.iter_models(penalties, radii):
                row_losses = np.array([score_rows(epsilon)[:2] for epsilon in epsilons])
                sums[np.outer(penalties == penalty, radii == radius)] += row_losses @ self.weight[test]
        means = sums / sum(self.weight[test].sum() for test in self._scorer.test_sets.values())
        best_radii = means[..., :1].argmin(axis=1, keepdims=True)
        best = np.take_along_axis(means, best_radii, axis=1)[:, 0]
        return best[..., 0], best[..., 1]

    def compute_loss_curves(self, penalties: Vector) -> GridLosses:
        with manage_fit_threads(self.rows):
            return self._scorer.evaluate_grid(penalties, self.get_fitted("train_epsilons_", 1))

    def fit_coef(self, threat: Any) -> Vector:
        names = "norm", "standardize", "fit_intercept", "tol", "max_iter", "n_threads"
        model = AdversarialRegressor(
            self.get_fitted("train_epsilon_"),
            ridge_alpha=self.get_fitted("ridge_alpha_"),
            threat=threat,
            **{name: getattr(self.estimator, name) for name in names},
        )
        with suppress_user_warnings():
            coef: Vector = model.fit(self.features, self.table.y[:, 0], self.table.weight).coef_
        return coef


class ClassifierHeldOut(AdversarialHeldOut):
    """The results of an ``AdversarialClassifierCV``. Its labels are indices into ``classes_``."""

    def _get_fold_preparer(self) -> Callable[..., PreparedFold]:
        return classification.prepare_fold

    @cached_property
    def table(self) -> InMemoryRows:
        """``rows`` with their groups, and with weights that include ``class_weight``."""
        rows = replace(cast(InMemoryRows, self.rows), groups=self._splitting.groups)
        return apply_class_weights(rows, self.inputs.classes, self.estimator.class_weight)[0]

    @cached_property
    def _splits(self) -> Splits:
        return classification.make_classifier_splits(self._splitting, self.table, self.estimator.classes_)
