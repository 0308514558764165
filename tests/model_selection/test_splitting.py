"""The arguments that splitters receive, and the errors for folds that cannot be used."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut, TimeSeriesSplit

from fastadv import LabeledKFold, TwoStageRegressorCV, cv_path
from fastadv._data.rows import InMemoryRows

X, y = make_data(48, 3, unlabeled=12)
GROUPS = np.arange(60) % 6


def compute_loss(labels=y, table=X, **options):
    return cv_path(table, labels, [1], [0, 0.1], **options).loss


@pytest.mark.parametrize("cv", [None, 3, GroupKFold(3), LeaveOneGroupOut()])
@pytest.mark.parametrize("container", [list, pl.Series, lambda values: pd.Series(values, dtype="Int64")])
def test_large_integer_groups_stay_distinct(cv, container):
    assert_array_equal(
        compute_loss(cv=cv, groups=container((GROUPS + 2**60).tolist())), compute_loss(cv=cv, groups=GROUPS)
    )


def test_integer_cv_equals_its_splitter_with_zero_weights():
    weight = np.where(np.arange(60) < 14, 0, np.linspace(1, 2, 60))  # the whole first fold, and more
    assert_allclose(
        compute_loss(cv=5, sample_weight=weight), compute_loss(cv=LabeledKFold(5), sample_weight=weight)
    )
    options = {"labels": np.nan_to_num(y), "sample_weight": weight, "groups": np.arange(60) // 7}
    assert_allclose(compute_loss(cv=3, **options), compute_loss(cv=GroupKFold(3), **options))


@pytest.mark.parametrize("library", [pd, pl])
def test_splitter_receives_original_containers(library):
    calls = []

    class RecordingKFold(LabeledKFold):
        def split(self, X, y, groups):
            calls.append((X, y, groups))
            return super().split(X, y)

    given = library.DataFrame(X), library.Series(y), library.Series(GROUPS)
    assert_allclose(
        compute_loss(given[1], given[0], groups=given[2], cv=RecordingKFold(4)), compute_loss(cv=4)
    )
    assert all(received is passed for received, passed in zip(calls[0], given, strict=True))
    targets = library.DataFrame({"some": y, "all": X[:, 0] ** 2})
    assert_allclose(compute_loss(targets, cv=RecordingKFold(4)), compute_loss(targets, cv=4))
    assert [list(labels.columns) for _, labels, _ in calls[1:]] == [["some"], ["all"]]


def test_exhausted_generator_raises_value_error():
    model = TwoStageRegressorCV(0.1, cv=LabeledKFold(3).split(X, y)).fit(X, y)
    with pytest.raises(ValueError, match="generator is used up") as error_info:
        model.fit(X, y)
    assert "LabeledKFold" not in str(error_info.value)


@pytest.mark.parametrize(
    ("labeled", "options", "is_advised"),
    [
        (slice(30, 60), {"cv": TimeSeriesSplit(3)}, False),
        (slice(0, 10), {"cv": TimeSeriesSplit(3)}, False),
        (slice(30, 60), {"cv": list(TimeSeriesSplit(2).split(X))}, False),
        (slice(0, 60, 6), {"cv": GroupKFold(3), "groups": GROUPS}, False),
        (slice(0, 10), {"cv": KFold(3)}, True),
    ],
)
def test_labeled_k_fold_is_recommended_only_if_it_cannot_leak(labeled, options, is_advised):
    labels = np.full(60, np.nan)
    labels[labeled] = X[labeled, 0]
    with pytest.raises(ValueError, match=r"cv .*no labeled row") as error_info:
        compute_loss(labels, **options)
    assert ("LabeledKFold" in str(error_info.value)) == is_advised


def test_nested_take_composes_indices():
    rows = InMemoryRows(X, y[:, None]).take(np.arange(59, 0, -2)).take(np.array([1, 20]))
    assert_array_equal(rows.get_block(0, 2).X, X[[57, 19]])
    assert rows.get_block(0, 2).row_ids.tolist() == [57, 19] and rows.has_label().tolist() == [False, True]
