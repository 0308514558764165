"""The splits of cross-validation, for data with unlabeled rows, weights and groups.

In memory, ``SplitStrategy`` lists the rows of each fold. For a Dask input, ``FoldAssignment`` describes the
same folds by a rule that each chunk applies to its own rows.
"""

import heapq
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any, cast

import numpy as np
from sklearn.model_selection import KFold, check_cv
from sklearn.utils.validation import check_consistent_length

from fastadv._config import FitConfig
from fastadv._data.rows import (
    LABELED_FOLDS_ADVICE,
    DistributedRows,
    InMemoryRows,
    RowBlock,
    RowSource,
    check_has_labels,
)
from fastadv._public import PublicType
from fastadv._types import ColumnLike, Indices, Mask, TableLike
from fastadv._validation.arrays import is_dask
from fastadv._validation.devices import copy_arguments_to_host
from fastadv._validation.frames import check_index_order
from fastadv._validation.labels import encode_groups, factorize
from fastadv._validation.parameters import check_count

# The fold index of a row that is never tested.
NO_FOLD = -1
_BOTH_SIDES_ADVICE = "Choose splits that have labeled rows of positive weight on both sides."


class LabeledKFold(KFold, metaclass=PublicType):
    """K-fold that tests on labeled rows only, and trains on the unlabeled ones in every fold.

    A row is unlabeled when all of its targets are missing: NaN, None, ``pd.NA``, a null or a masked
    entry. The labels may be numbers or classes. Like ``KFold``, it is
    for rows that have no groups and no order in time.

    Parameters
    ----------
    n_splits : int, default 5
        The number of folds, at least 2.
    shuffle : bool, default False
        Shuffle the labeled rows before they are divided.
    random_state : int or RandomState, optional
        The source of the shuffle.

    Examples
    --------
    >>> import numpy as np
    >>> from fastadv import LabeledKFold
    >>> y = [1.0, np.nan, 2.0, 3.0, np.nan, 4.0]
    >>> for train, test in LabeledKFold(2).split(np.zeros((6, 1)), y):
    ...     print(train, test)
    [1 3 4 5] [0 2]
    [0 1 2 4] [3 5]
    """

    @copy_arguments_to_host
    def split(
        self, X: TableLike, y: ColumnLike | None = None, groups: ColumnLike | None = None
    ) -> Iterator[tuple[Indices, Indices]]:
        """Divide the labeled rows into folds.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Only its number of rows is read.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The labels, which must be given.
        groups : array-like of shape (n_samples,), optional
            Ignored, as in ``KFold``.

        Yields
        ------
        train : ndarray of int
            The unlabeled rows, and the labeled rows of the other folds.
        test : ndarray of int
            This fold's labeled rows.
        """
        if y is None:
            raise ValueError("LabeledKFold needs y, to tell which rows are labeled.")
        check_consistent_length(X, y)
        check_index_order(X, y=y)
        _, labels = factorize(y)
        is_label = (labels >= 0).reshape(len(labels), -1)  # rows × targets
        labeled = np.flatnonzero(is_label.any(axis=1))
        if len(labeled) < self.n_splits:
            raise ValueError(f"y has {len(labeled)} labeled rows, too few for n_splits={self.n_splits}.")
        for _, test in super().split(labeled, groups=groups):
            is_training = np.ones(len(labels), dtype=bool)
            is_training[labeled[test]] = False
            yield np.flatnonzero(is_training), labeled[test]


def _ignores_groups(splitter: Any) -> bool:
    """Return whether ``splitter`` is known to ignore groups, and so would warn about them.

    scikit-learn's splitters can request groups only if they use them. A user's splitter always gets them.
    """
    is_known = type(splitter) is LabeledKFold or type(splitter).__module__.startswith("sklearn.")
    return is_known and not hasattr(splitter, "set_split_request")


def make_label_count_error(count: int, min_count: int, purpose: str) -> ValueError:
    return ValueError(
        f"y has too few labeled rows for {purpose}: {count} sample(s), and {min_count} are needed."
    )


def make_empty_training_error(fold: int, advice: str = _BOTH_SIDES_ADVICE) -> ValueError:
    return ValueError(f"Fold {fold} of cv has no labeled row to train on. {advice}")


def group_indices_by_label(labels: Indices) -> list[Indices]:
    """Return the indices at which each distinct value of ``labels`` occurs, in ascending order of value."""
    order = np.argsort(labels, kind="stable")
    starts = np.flatnonzero(np.diff(labels[order])) + 1
    edges = [0, *starts.tolist(), len(order)]
    return [order[start:stop] for start, stop in pairwise(edges)]


def _count_in_each(is_counted: Mask, index_sets: list[Indices]) -> Indices:
    """Count the rows of each of ``index_sets`` for which ``is_counted`` is true."""
    flags = is_counted[np.concatenate(index_sets)]
    cumulative_counts = np.cumulative_sum(flags, dtype=np.intp, include_initial=True)
    edges = np.cumsum([0, *map(len, index_sets)])
    return np.diff(cumulative_counts[edges])


def _to_indices(selection: Any, all_indices: Indices) -> Indices:
    """Convert a splitter's ``selection``, a mask or a list of indices, to non-negative indices."""
    selection = np.asarray(selection)
    if len(selection) == 0:
        return all_indices[:0]  # an empty list makes an array of floats, which cannot index
    return all_indices[selection]


# Maps a table and a fold's training and test indices to the fold's table, whose rows have the same indices,
# and its configuration.
type PreprocessFold = Callable[[InMemoryRows, Indices, Indices], tuple[InMemoryRows, FitConfig]]

# Leave-one-out is reduced to this many folds if each fold refits pipeline steps or tunes a model. Each then
# trains on 95% of the rows.
MAX_REFIT_FOLDS = 20


def merge_test_sets(tests: list[Indices]) -> list[Indices]:
    """Interleave the disjoint ``tests`` into at most ``MAX_REFIT_FOLDS`` test sets."""
    n_folds = min(len(tests), MAX_REFIT_FOLDS)
    return [np.concatenate(tests[fold::n_folds]) for fold in range(n_folds)]


@dataclass(frozen=True)
class Splits:
    """The test and training row indices of each fold. None in ``trains`` means all non-test rows."""

    tests: list[Indices]
    trains: list[Indices | None]

    def get_train_indices(self, fold: int, n_rows: int) -> Indices:
        """Return the training rows of ``fold`` explicitly, in a table of ``n_rows`` rows."""
        train = self.trains[fold]
        return np.delete(np.arange(n_rows), self.tests[fold]) if train is None else train

    @property
    def is_forecast(self) -> bool:
        """Whether the folds train on earlier rows only. The last of them may train on all the others."""
        if all(train is None for train in self.trains[:-1]):
            return False
        for train, test in zip(self.trains, self.tests, strict=True):
            if train is not None and (test <= train.max(initial=-1)).any():
                return False
        return True


def _make_row_test_sets(n_folds: int | None, has_label: Mask, is_counted: Mask) -> list[Indices]:
    """Return the test sets of LabeledKFold, which ignores weights, or of leave-one-out for None."""
    if n_folds is None:
        return list(np.flatnonzero(is_counted)[:, None])
    labeled = np.flatnonzero(has_label)
    if n_folds > len(labeled):
        raise make_label_count_error(len(labeled), n_folds, f"cv={n_folds}")
    return np.array_split(labeled, n_folds)


def assign_groups_to_folds(n_labeled: Indices, n_folds: int | None) -> Indices:
    """Return each group's fold, given its number of labeled rows ``n_labeled`` (n_groups,).

    The folds are those of GroupKFold, or one for each group if ``n_folds`` is None.
    """
    tested = np.flatnonzero(n_labeled)
    min_count = 2 if n_folds is None else n_folds
    if len(tested) < min_count:
        raise ValueError(f"groups has {len(tested)} group(s) with labeled rows, and {min_count} are needed.")
    folds = np.full(len(n_labeled), NO_FOLD)
    if n_folds is None:
        folds[tested] = np.arange(len(tested))
        return folds
    # The largest remaining group goes to the smallest fold. Ties are broken as in scikit-learn.
    largest_first = tested[np.argsort(n_labeled[tested], kind="stable")[::-1]]
    sizes_and_folds = [(0, fold) for fold in range(n_folds)]
    for group, count in zip(largest_first.tolist(), n_labeled[largest_first].tolist(), strict=True):
        size, fold = sizes_and_folds[0]
        heapq.heapreplace(sizes_and_folds, (size + count, fold))
        folds[group] = fold
    return folds


def _make_group_test_sets(n_folds: int | None, has_label: Mask, groups: Indices) -> list[Indices]:
    """Return test sets of whole groups. The groups without a label, if any, form an additional first set."""
    n_labeled = np.bincount(groups[has_label], minlength=groups.max() + 1)
    return group_indices_by_label(assign_groups_to_folds(n_labeled, n_folds)[groups])


@dataclass(frozen=True)
class SplitStrategy:
    """The validated ``cv`` and ``groups`` arguments. ``cv`` is None, a number of folds or a splitter.

    A row is counted if it has a label and a positive weight.
    """

    cv: Any = None
    groups: Indices | None = None  # each row's group index. None for Dask, whose rows carry their groups
    X: Any = None  # ``X`` and ``given_groups`` are in the user's containers, for a splitter to read
    given_groups: Any = None
    has_target_axis: bool = False
    preprocess: PreprocessFold | None = None
    refits_steps: bool = False  # whether ``preprocess`` fits steps that read y, or only the column scales
    fixed_splits: Splits | None = None  # if set, ``make_splits`` returns them, and does not shuffle again

    @classmethod
    def from_arguments(
        cls, cv: Any, groups: Any, X: Any, rows: RowSource, has_target_axis: bool
    ) -> SplitStrategy:
        if cv is not None:
            cv = check_count(cv, "cv", minimum=2) if isinstance(cv, Integral) else check_cv(cv)
        if rows.is_distributed:
            if not isinstance(cv, int | None):
                raise ValueError(
                    "On a Dask input cv must be None or a number of folds: a splitter would list every row "
                    "on one machine. To choose the folds yourself, pass each row's fold as groups."
                )
            return cls(cv, None, X, groups, has_target_axis)
        group_indices = None
        if groups is not None:
            if is_dask(groups):
                raise ValueError("groups is a Dask collection but X is not. Pass both as Dask, or neither.")
            check_index_order(X, groups=groups)
            values, group_indices = encode_groups(groups)
            if group_indices.shape != rows.shape[:1]:
                raise ValueError(
                    f"groups must have shape {rows.shape[:1]} to match X, got {group_indices.shape}."
                )
            # scikit-learn's splitters round large nullable integers. The indices give the same splits.
            if type(cv).__module__.startswith("sklearn."):
                groups = group_indices
            elif not hasattr(groups, "dtype"):
                groups = values[group_indices]
        return cls(cv, group_indices, X, groups, has_target_axis)

    @property
    def has_groups(self) -> bool:
        return self.groups is not None or self.given_groups is not None

    @property
    def is_leave_one_out(self) -> bool:
        return self.cv is None and not self.has_groups

    def get_preprocessor(self, splits: Splits) -> PreprocessFold | None:
        """Return the preprocessing that each fold of ``make_splits`` must repeat, if any.

        Folds that all train on every other row share the column scales of the whole table.
        """
        if self.refits_steps or any(train is not None for train in splits.trains):
            return self.preprocess
        return None

    def make_splits(self, rows: InMemoryRows) -> Splits:
        """Return the folds that test a labeled row. All targets of ``rows`` have the same labeled rows."""
        if self.fixed_splits is not None:
            return self.fixed_splits
        has_label = rows.has_label()
        is_counted = has_label if rows.weight is None else has_label & (rows.weight > 0)
        check_has_labels(bool(is_counted.any()))
        if self.cv is None or isinstance(self.cv, int):
            splits = self._make_default_splits(has_label, is_counted)
        else:
            splits = self._call_splitter(rows)
        test_counts = _count_in_each(is_counted, splits.tests)
        if not test_counts.any():
            raise ValueError(f"cv holds out no labeled row of positive weight. {self._get_advice(splits)}")

        scored_folds = np.flatnonzero(_count_in_each(has_label, splits.tests)).tolist()
        has_training_rows = (test_counts != np.count_nonzero(is_counted)).tolist()
        for fold in scored_folds:
            train = splits.trains[fold]
            can_train = has_training_rows[fold] if train is None else is_counted[train].any()
            if not can_train:
                raise make_empty_training_error(fold, self._get_advice(splits))
        return Splits(
            [splits.tests[fold] for fold in scored_folds], [splits.trains[fold] for fold in scored_folds]
        )

    def _get_advice(self, splits: Splits) -> str:
        """Recommend LabeledKFold only if it cannot leak across groups or from later rows to earlier ones."""
        if splits.is_forecast or self.groups is not None or isinstance(self.cv, int):
            return _BOTH_SIDES_ADVICE
        return LABELED_FOLDS_ADVICE

    def _call_splitter(self, rows: InMemoryRows) -> Splits:
        y = rows.original_y
        if y is None:
            y = rows.y if self.has_target_axis else rows.y[:, 0]
        all_indices = np.arange(rows.shape[0])
        splits = Splits([], [])
        groups = None if _ignores_groups(self.cv) else self.given_groups
        for given_train, given_test in self.cv.split(self.X, y, groups):
            train = _to_indices(given_train, all_indices)
            test = _to_indices(given_test, all_indices)
            use_counts = np.bincount(np.concatenate([train, test]), minlength=len(all_indices))
            is_complement = (use_counts == 1).all()
            splits.tests.append(test)
            splits.trains.append(None if is_complement else train)
        if not splits.tests:
            raise ValueError(
                "cv gave no splits. A generator is used up by one fit: pass the splitter or a list."
            )
        return splits

    def _make_default_splits(self, has_label: Mask, is_counted: Mask) -> Splits:
        if self.groups is None:
            tests = _make_row_test_sets(self.cv, has_label, is_counted)
        else:
            tests = _make_group_test_sets(self.cv, has_label, self.groups)
        if self.cv is None and self.refits_steps:
            tests = merge_test_sets([test for test in tests if is_counted[test].any()])
        return Splits(tests, [None] * len(tests))


# Each fold adds a d × d matrix to the result of every chunk, and needs its own decomposition.
_MAX_DASK_GROUP_FOLDS = 1200


@dataclass(frozen=True)
class FoldAssignment:
    """Folds of a Dask input. ``assign_folds`` maps a whole chunk to its rows' test folds, or NO_FOLD."""

    assign_folds: Callable[[RowBlock], Indices]
    n_folds: int
    n_groups: int = 0


def _count_labels(chunk: RowBlock) -> dict[int, int]:
    """Return the number of labeled rows in ``chunk``, keyed by the id of its first row."""
    if not len(chunk):
        return {}
    return {int(chunk.row_ids[0]): int(np.count_nonzero(chunk.has_label()))}


def _assign_row_folds(chunk: RowBlock, ends: Indices, labels_before: dict[int, int] | None) -> Indices:
    """Assign consecutive labeled rows to folds. ``ends`` is the cumulative size of the folds.

    ``labels_before`` maps a chunk's first row id to the number of labeled rows before it. It is None if every
    row is labeled.
    """
    if labels_before is None or not len(chunk):
        return np.searchsorted(ends, chunk.row_ids, side="right")
    has_label = chunk.has_label()
    ranks = labels_before[int(chunk.row_ids[0])] + has_label.cumsum() - 1
    return np.where(has_label, np.searchsorted(ends, ranks, side="right"), NO_FOLD)


def _make_row_assignment(rows: DistributedRows, n_folds: int, is_all_labeled: bool) -> FoldAssignment:
    n_labeled = rows.shape[0]
    labels_before = None
    if not is_all_labeled:
        labels_before = {}
        n_labeled = 0
        for first_id, count in sorted(rows.reduce_chunks(_count_labels, operator.or_, "labels").items()):
            labels_before[first_id] = n_labeled
            n_labeled += count
    if n_folds > n_labeled:
        raise make_label_count_error(n_labeled, n_folds, f"cv={n_folds}")
    size, n_larger = divmod(n_labeled, n_folds)
    sizes = np.full(n_folds, size)
    sizes[:n_larger] += 1
    return FoldAssignment(
        partial(_assign_row_folds, ends=sizes.cumsum(), labels_before=labels_before), n_folds
    )


def _count_group_labels(chunk: RowBlock) -> Indices:
    assert chunk.groups is not None
    return np.bincount(chunk.groups[chunk.has_label()], minlength=chunk.groups.max(initial=0) + 1)


def _add_counts(first: Indices, second: Indices) -> Indices:
    shorter, longer = sorted([first, second], key=len)
    total = longer.copy()
    total[: len(shorter)] += shorter
    return total


def _assign_group_folds(chunk: RowBlock, group_folds: Indices) -> Indices:
    return group_folds[chunk.groups]


def _make_group_assignment(rows: DistributedRows, n_folds: int | None) -> FoldAssignment:
    n_labeled = rows.reduce_chunks(_count_group_labels, _add_counts, "groups")
    if n_folds is None and np.count_nonzero(n_labeled) > _MAX_DASK_GROUP_FOLDS:
        raise ValueError(
            f"On a Dask input at most {_MAX_DASK_GROUP_FOLDS:,} groups can be left out one at a time, "
            "and there are more. Pass a number of folds, such as cv=5: each then holds out whole groups."
        )
    group_folds = assign_groups_to_folds(n_labeled, n_folds)
    assign_folds = partial(_assign_group_folds, group_folds=group_folds)
    return FoldAssignment(assign_folds, int(group_folds.max()) + 1, len(group_folds))


def make_fold_assignment(splitting: SplitStrategy, rows: RowSource, n_counted: int) -> FoldAssignment:
    """Assign the folds for targets that share their labeled rows, ``n_counted`` of positive weight."""
    chunks = cast(DistributedRows, rows)
    if splitting.has_groups:
        return _make_group_assignment(chunks, splitting.cv)
    return _make_row_assignment(chunks, splitting.cv, n_counted == rows.shape[0])
