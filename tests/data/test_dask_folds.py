"""Folds and groups on Dask's local scheduler, against the same table in memory and against refits."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from reference import make_data, make_random_covariance
from scipy import sparse
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut

from fastadv import Move, TwoStageRegressorCV, cv_path
from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.dask import metadata
from fastadv._data.inputs import check_rows
from fastadv._data.rows import gather_rows
from fastadv._two_stage.cross_validation import refit as held_out

rng = np.random.default_rng(0)
ORDER = rng.permutation(600)
X, y = (values[ORDER] for values in make_data(500, 4, unlabeled=100))
WEIGHT = rng.uniform(0, 2, 600) * (rng.random(600) > 0.1)
GROUPS = rng.integers(0, 24, 600)
GROUPS[np.isnan(y) & (GROUPS < 5)] = 99  # a group with no label
y += rng.normal(size=100)[GROUPS]
CHUNKS = ((170, 0, 1, 299, 130), (3, 1))
GRID = [0, 30], [0, 0.1]


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_same_path(path, expected, rtol=1e-9):
    for name in ("loss", "std_error", "clean_loss"):
        assert_allclose(getattr(path, name), getattr(expected, name), rtol=rtol, err_msg=name)


@pytest.mark.parametrize(("cv", "groups"), [(7, None), (4, GROUPS), (None, GROUPS)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariance": "identity"},
        {"covariance": make_random_covariance(4), "fit_intercept": False},
        {"threat": [2, 0, 1, 3], "standardize": True},
        {"threat": [2, 0, 1, 3], "norm": np.inf},
        {"threat": np.tri(2, 4)},
        {"threat": Move(up=1, down=0.5, relative=True), "norm": np.inf},
    ],
)
def test_dask_folds_match_in_memory_folds(cv, groups, options):
    grid = [0, 30], [0.1]
    expected = cv_path(X, y, *grid, sample_weight=WEIGHT, cv=cv, groups=groups, **options)
    dask_data = {
        "sample_weight": da.from_array(WEIGHT),
        "groups": None if groups is None else da.from_array(groups, 250),
    }
    assert_same_path(cv_path(da.from_array(X, CHUNKS), y, *grid, cv=cv, **dask_data, **options), expected)


@pytest.mark.parametrize(("splitter", "cv"), [(KFold(7), 7), (GroupKFold(4), 4), (LeaveOneGroupOut(), None)])
def test_folds_match_refits_on_sklearn_splits(splitter, cv):
    table, labels = make_data(600, 4)
    groups = None if isinstance(splitter, KFold) else GROUPS
    expected = reference.refits(table, labels, *GRID, splits=list(splitter.split(table, groups=groups)))
    path = cv_path(da.from_array(table, CHUNKS), labels, *GRID, cv=cv, groups=groups)
    assert_allclose(path.loss, expected["loss"], rtol=1e-9)


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_targets_with_different_label_masks_match_in_memory_fit(groups):
    labels = np.column_stack([y, X[:, 0] + y**2, np.where(np.arange(600) % 3, y, np.nan)])
    model = TwoStageRegressorCV(0.1, cv=3).fit(da.from_array(X, (300, 4)), labels, groups=groups)
    expected = TwoStageRegressorCV(0.1, cv=3).fit(X, labels, groups=groups)
    for name in ("coef_", "ridge_alphas_", "cv_loss_", "cv_std_error_"):
        assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-9, err_msg=name)


@pytest.mark.parametrize(
    "groups",
    [
        pd.Series(GROUPS).astype(str),
        pd.Series(GROUPS).astype(str).astype("category"),
        pd.Series(GROUPS + 2**60, dtype="Int64"),
        pd.Series(GROUPS / 4),
        pd.Series(GROUPS).astype("category"),
        pd.Series(GROUPS, dtype="int64[pyarrow]"),
        pd.Series(pd.to_datetime(GROUPS, unit="D").date),
        pd.Series(pd.to_datetime(GROUPS, unit="D")),
        pd.Series(pd.to_datetime(GROUPS, unit="D", utc=True)),
    ],
    ids=lambda groups: str(groups.dtype),
)
def test_group_dtypes_with_empty_partition(groups):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y, site=groups, row=np.arange(600))
    dask_data = dd.from_pandas(frame, 4)
    frame, dask_data = (each[(each.row < 150) | (each.row >= 300)] for each in (frame, dask_data))
    path, expected = (
        cv_path(each[list("abcd")], each.y, *GRID, cv=3, groups=each.site) for each in (dask_data, frame)
    )
    assert_same_path(path, expected)


def test_groups_stay_aligned_after_shuffle():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y, site=GROUPS, key=ORDER)
    dask_data = dd.from_pandas(frame, 3).shuffle("key")
    path = cv_path(dask_data[list("abcd")], dask_data.y, *GRID, cv=3, groups=dask_data.site)
    assert_same_path(path, cv_path(X, y, *GRID, cv=3, groups=GROUPS))


def test_index_is_accepted_as_groups():
    frame = pd.DataFrame(X, index=np.sort(GROUPS)).add_prefix("x")
    dask_data = dd.from_pandas(frame, 3)
    assert_same_path(
        cv_path(dask_data, y, *GRID, groups=dask_data.index), cv_path(X, y, *GRID, groups=frame.index)
    )


def test_groups_that_change_between_passes_raise_value_error():
    rng = np.random.default_rng(0)
    groups = da.from_array(GROUPS, 300).map_blocks(lambda part: rng.permutation(part), meta=GROUPS[:0])
    with pytest.raises(ValueError, match="changed between two passes"):
        cv_path(da.from_array(X, CHUNKS), y, *GRID, groups=groups)


def test_shuffled_partition_is_not_sorted_by_value():
    dask_data = dd.from_pandas(pd.DataFrame({"a": np.arange(600.0), "y": np.arange(600.0)}), 2).shuffle("a")
    rows, _ = check_rows(None, dask_data[["a"]], dask_data.y, None, ParallelExecutor(), reset=True)
    labels = gather_rows(rows, lambda block: block).y[:250, 0]
    assert abs(np.corrcoef(labels, np.arange(250))[0, 1]) < 0.2


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize(
    "kind", ["all dummies", "a dummy for each group", "nearly equal columns", "few labels"]
)
def test_collinear_columns_are_accurate_with_bounded_pass_count(kind, cv):
    labels = y.copy()
    table = X + 1e6
    if kind == "all dummies":
        table = np.hstack([table, np.eye(3)[ORDER % 3]])
    elif kind == "a dummy for each group":
        table = np.hstack([table, np.eye(24)[GROUPS % 24]])
    elif kind == "nearly equal columns":
        table = np.column_stack([X, X[:, 0] + 1e-5 * np.sin(ORDER)])
    else:
        labels[12:] = np.nan
    reads = []
    dask_data = da.from_array(table, (200, -1)).map_blocks(
        lambda block: (reads.append(0), block)[1], meta=table[:0]
    )
    path = cv_path(dask_data, labels, *GRID, cv=cv, groups=GROUPS)
    assert len(reads) <= 3 * 8
    assert_same_path(path, cv_path(table, labels, *GRID, cv=cv, groups=GROUPS, method="refit"), 1e-7)


def test_sparse_chunks():
    dask_data = da.from_array(X, (250, -1)).map_blocks(sparse.csr_array)
    assert_same_path(
        cv_path(dask_data, y, *GRID, cv=3, groups=GROUPS), cv_path(X, y, *GRID, cv=3, groups=GROUPS)
    )


def test_candidates_split_over_several_passes(monkeypatch):
    expected = cv_path(X, y, *GRID, cv=3, groups=GROUPS)
    monkeypatch.setattr(held_out, "_MAX_PASS_ENTRIES", 100)
    assert_same_path(cv_path(da.from_array(X, CHUNKS), y, *GRID, cv=3, groups=GROUPS), expected)


@pytest.mark.parametrize("max_categories", [3, 24])
def test_excess_groups_are_hashed_into_buckets(monkeypatch, max_categories):
    monkeypatch.setattr(metadata, "_MAX_CATEGORIES", max_categories)
    monkeypatch.setattr(metadata, "_N_BUCKETS", 10)
    groups = da.from_array(GROUPS, 100)
    dask_data = da.from_array(X, CHUNKS)
    rows, _ = check_rows(None, dask_data, y, None, ParallelExecutor(), reset=True, groups=groups)
    buckets = gather_rows(rows, lambda block: block).groups
    assert len(set(zip(GROUPS, buckets, strict=True))) == len(set(GROUPS)) > 10 >= len(set(buckets)) > 5
    assert_same_path(
        cv_path(dask_data, y, *GRID, cv=3, groups=groups), cv_path(X, y, *GRID, cv=3, groups=buckets)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cv": KFold(3)}, "pass each row's fold as groups"),
        ({"cv": 501}, "too few labeled rows for cv=501"),
        ({"cv": 25, "groups": GROUPS}, "24 group.s. with labeled rows, and 25 are needed"),
        ({"groups": GROUPS[1:]}, "groups has 599 rows"),
        ({"groups": da.from_array(X)}, "groups must be 1-D"),
        ({"groups": da.from_array(y, 100)}, "groups is missing"),
        ({"groups": dd.from_pandas(pd.Series(["a", "b", " "] * 200), 2)}, "groups is missing"),
        ({"groups": GROUPS, "sample_weight": GROUPS == 7}, "no labeled row to train on"),
        ({"groups": GROUPS, "method": "shortcut", "covariance": "identity"}, "takes no cv or groups"),
        ({"X": X, "groups": da.from_array(GROUPS)}, "groups is a Dask collection but X is not"),
        ({"X": da.arange(2000.0)[:, None], "y": np.ones(2000), "groups": da.arange(2000)}, "such as cv=5"),
    ],
)
def test_invalid_folds_raise_value_error(change, message):
    arguments = {"X": da.from_array(X, CHUNKS), "y": y, "ridge_alphas": [1], "epsilons": [0.1]}
    with pytest.raises(ValueError, match=message):
        cv_path(**arguments | change)


def test_groups_with_permuted_index_raise_value_error():
    dask_data = dd.from_pandas(pd.DataFrame(X), 3)
    with pytest.raises(ValueError, match="index of groups"):
        cv_path(dask_data, y, *GRID, groups=pd.Series(GROUPS, index=ORDER))
