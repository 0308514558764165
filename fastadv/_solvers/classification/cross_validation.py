"""Splits, test losses and the initial radius grid for cross-validating a classifier.

Throughout, ``rows.y`` holds each row's class index, or NaN for an unlabeled row.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit, logsumexp, softmax
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from fastadv._backend.parallel import ParallelExecutor
from fastadv._config import FitConfig
from fastadv._data.boxes import RowBoxes
from fastadv._data.rows import InMemoryRows
from fastadv._model_selection.grid_search import RowScores
from fastadv._model_selection.splits import LabeledKFold, Splits, SplitStrategy
from fastadv._solvers.classification.labels import CertifiedSolution, WeightedLabels, get_class_indices
from fastadv._solvers.classification.trainer import ClassifierTrainer
from fastadv._threat import Threat
from fastadv._types import Indices, Matrix, Vector

# The initial training radii, as multiples of the evaluation radius. With few labeled rows the best multiple
# is often above 1.
_RADIUS_FACTORS = np.array([0.5, 0.7, 1, 1.4, 2, 2.8])


def make_initial_radii(epsilon: float) -> Vector:
    """Return the initial grid of training radii for the evaluation radius ``epsilon``."""
    return np.unique(epsilon * _RADIUS_FACTORS)


def _make_stratified_splits(n_splits: int, class_indices: Indices, groups: Indices | None) -> Splits:
    """Return ``n_splits`` stratified folds of the labeled rows.

    The only row of a class is never a test row, unless it belongs to a group that is held out.
    """
    class_counts = np.bincount(class_indices[class_indices >= 0])
    if class_counts.max() < n_splits:
        raise ValueError(
            f"y's largest class has {class_counts.max()} labeled row(s), too few for cv={n_splits}."
        )
    testable_rows = np.flatnonzero((class_indices >= 0) & (class_counts[class_indices] > 1))
    if groups is None:
        folds = StratifiedKFold(n_splits).split(testable_rows, class_indices[testable_rows])
        test_sets = [testable_rows[test] for _, test in folds]
    else:
        n_groups = len(np.unique(groups[testable_rows]))
        if n_groups < n_splits:
            raise ValueError(f"groups has {n_groups} group(s) with labeled rows, and {n_splits} are needed.")
        folds = StratifiedGroupKFold(n_splits).split(
            testable_rows, class_indices[testable_rows], groups[testable_rows]
        )
        test_sets = [np.flatnonzero(np.isin(groups, groups[testable_rows[test]])) for _, test in folds]
    return Splits(test_sets, [None] * len(test_sets))


def _drop_unseen_classes(splits: Splits, class_indices: Indices, classes: Any) -> Splits:
    """Drop test rows whose class is absent from their training fold, since no model could predict it.

    A fold whose training rows have a single class has no model, and is dropped entirely.
    """
    scorable_splits = Splits([], [])
    unseen_classes = []
    for train, test in zip(splits.trains, splits.tests, strict=True):
        train_rows = np.delete(np.arange(len(class_indices)), test) if train is None else train
        is_seen = np.isin(np.arange(len(classes)), class_indices[train_rows])
        if not is_seen.all():
            unseen_classes.append(classes.tolist()[is_seen.argmin()])
            train = train_rows
            test = test[np.isin(class_indices[test], np.flatnonzero(is_seen))]
        if is_seen.sum() > 1 and len(test):
            scorable_splits.tests.append(test)
            scorable_splits.trains.append(train)
    if not scorable_splits.tests:
        raise ValueError(
            f"No fold of cv can be scored: one has no training row of class {unseen_classes[0]!r}. "
            "Use stratified folds, and let each class span two groups or more."
        )
    return scorable_splits


def make_classifier_splits(splitting: SplitStrategy, rows: InMemoryRows, classes: Any) -> Splits:
    """Return the splits that ``splitting`` specifies. An integer ``cv`` gives stratified folds."""
    class_indices = get_class_indices(rows)
    if isinstance(splitting.cv, int):
        splits = _make_stratified_splits(splitting.cv, class_indices, splitting.groups)
    elif splitting.cv is None or isinstance(splitting.cv, LabeledKFold):
        splits = splitting.make_splits(rows)
    else:  # scikit-learn's splitters reject NaN in y
        splits = splitting.make_splits(replace(rows, y=class_indices[:, None]))
    return _drop_unseen_classes(splits, class_indices, classes)


def _compute_log_losses(scores: Matrix, labels: Indices, max_shifts: Matrix | float = 0) -> Vector:
    """Return each row's log loss, from the decision values ``scores`` and the class indices ``labels``.

    The attack raises each other class's score above the true class's by ``max_shifts``. Both matrices have
    shape (n_rows, n_classes), or (n_rows, 1) for two classes.
    """
    if scores.shape[1] == 1:
        margins = (2 * labels[:, None] - 1) * scores
        return np.logaddexp(0, max_shifts - margins)[:, 0]
    return logsumexp(scores - np.take_along_axis(scores, labels[:, None], 1) + max_shifts, axis=1)


def _compute_max_shifts(coef: Matrix, labels: Indices, threat: Threat, boxes: RowBoxes | None) -> Matrix:
    """Return the ``max_shifts`` at ε = 1: on each row's own box if there are ``boxes``."""
    max_shifts = np.empty((len(labels), len(coef)))
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        differences = coef if len(coef) == 1 else coef - coef[label]
        if boxes is None:
            max_shifts[rows] = threat.compute_dual_norm(differences)
        else:
            _, max_shifts[rows] = boxes.take_rows(rows).compute_shifts(differences)
    return max_shifts


def prepare_fold(
    rows: InMemoryRows, epsilon: float, config: FitConfig, train: Indices, test: Indices
) -> tuple[ClassifierTrainer, Callable[..., RowScores]]:
    """Return a trainer for the rows ``train``, and a function that evaluates a model on the rows ``test``.

    That function returns the adversarial log losses at radius ``epsilon``, the clean log losses, and
    the probabilities of all classes.
    """
    # A class may be absent from the training rows, so the classes are renumbered.
    train_classes, labels = np.unique(rows.y[train, 0], return_inverse=True)
    trainer = ClassifierTrainer(
        rows.X[train], WeightedLabels(labels, rows.weight[train]), config, ParallelExecutor(), is_fold=True
    )
    X = rows.X[test]
    test_labels = np.searchsorted(train_classes, rows.y[test, 0])
    boxes = rows.boxes and rows.boxes.take_rows(test)
    n_classes = int(np.nanmax(rows.y)) + 1

    def compute_test_losses(model: CertifiedSolution, epsilon: float = epsilon) -> RowScores:
        scores = X @ model.coef.T + model.intercept
        max_shifts = epsilon * _compute_max_shifts(model.coef, test_labels, config.threat, boxes)
        losses = _compute_log_losses(scores, test_labels, max_shifts)
        if boxes is not None:  # X has the centers of the boxes
            scores = scores - boxes.compute_shifts(model.coef)[0]
        proba = np.zeros((len(test), n_classes))
        proba[:, train_classes.astype(np.intp)] = (
            expit(scores * [-1, 1]) if len(model.coef) == 1 else softmax(scores, axis=1)
        )
        return RowScores(losses, _compute_log_losses(scores, test_labels), proba)

    return trainer, compute_test_losses
