"""K-fold, groups and other splitters against literal refits."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import assert_path_equals, make_data, make_random_covariance
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)

from fastadv import LabeledKFold, TwoStageRegressorCV, cv_path
from fastadv._data.rows import InMemoryRows
from fastadv._two_stage.cross_validation import refit

PENALTIES, EPSILONS = [0.1, 10], [0, 0.2, 30]


def make_shuffled_data(n, d, unlabeled):
    X, y = make_data(n, d, unlabeled=unlabeled)
    rng = np.random.default_rng(3)
    order = rng.permutation(len(y))
    return X[order], y[order], rng.uniform(0.5, 2, len(y))


@pytest.mark.parametrize("method", ["exact", "refit"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("covariance", ["empirical", "identity", "matrix"])
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(60, 5, 0), (60, 5, 20), (20, 40, 8), (20, 25, 30)])
@pytest.mark.parametrize("kind", ["integer", "KFold", "few groups", "many groups"])
def test_partitions_equal_refits(kind, n, d, unlabeled, covariance, intercept, method):
    X, y, weight = make_shuffled_data(n, d, unlabeled)
    groups = {"few groups": np.arange(len(y)) % 4, "many groups": np.arange(len(y)) % 19}.get(kind)
    cv = {"integer": 3, "KFold": KFold(3, shuffle=True, random_state=0)}.get(kind)
    splitter = LabeledKFold(3) if kind == "integer" else cv or LeaveOneGroupOut()
    covariance = make_random_covariance(d) if covariance == "matrix" else covariance
    options = {"covariance": covariance, "fit_intercept": intercept, "sample_weight": weight}
    path = cv_path(X, y, [1], EPSILONS, cv=cv, groups=groups, method=method, per_sample=True, **options)
    expected = reference.refits(X, y, [1], EPSILONS, splits=list(splitter.split(X, y, groups)), **options)
    assert_path_equals(path, expected, 1e-9)


@pytest.mark.parametrize(
    "cv",
    [
        ShuffleSplit(4, train_size=0.5, random_state=0),
        TimeSeriesSplit(3),
        RepeatedKFold(n_repeats=2, random_state=0),
    ],
)
@pytest.mark.parametrize("shape", [(60, 5), (20, 40)])
def test_other_splitters_equal_refits(shape, cv):
    X, y, weight = make_shuffled_data(*shape, 10)
    expected = reference.refits(X, y, PENALTIES, EPSILONS, splits=list(cv.split(X)), sample_weight=weight)
    expected = {name: expected[name] for name in ("loss", "clean_loss", "noise_vars")}
    for splits in (cv, cv.split(X)):
        assert_path_equals(
            cv_path(X, y, PENALTIES, EPSILONS, cv=splits, sample_weight=weight), expected, 1e-9
        )


def test_per_sample_needs_each_row_held_out_at_most_once():
    X, y = make_data(40, 3)
    predictions = cv_path(X, y, [1], [0.1], cv=TimeSeriesSplit(3), per_sample=True).predictions
    assert list(np.isnan(predictions[:, 0, 0])) == [True] * 10 + [False] * 30
    with pytest.raises(ValueError, match="at most once"):
        cv_path(X, y, [1], [0.1], cv=RepeatedKFold(), per_sample=True)


def test_equivalent_leave_one_out_options_agree():
    X, y, _ = make_shuffled_data(50, 4, 10)
    expected = cv_path(X, y, PENALTIES, EPSILONS)
    for options in ({"cv": LeaveOneOut()}, {"cv": 50}, {"groups": [f"row {j}" for j in range(60)]}):
        path = cv_path(X, y, PENALTIES, EPSILONS, **options)
        assert_allclose([path.loss, path.std_error], [expected.loss, expected.std_error], rtol=1e-9)


def test_integer_cv_does_not_split_groups():
    X, y = make_data(90, 4)
    groups = np.random.default_rng(0).integers(12, size=90)
    counted, split = (TwoStageRegressorCV(0.1, cv=cv).fit(X, y, groups=groups) for cv in (3, GroupKFold(3)))
    assert_allclose(counted.cv_loss_, split.cv_loss_)
    y[::5] = np.nan
    predictions = cv_path(X, y, [1], [0.1], cv=12, groups=groups, per_sample=True).predictions
    assert_allclose(predictions, cv_path(X, y, [1], [0.1], groups=groups, per_sample=True).predictions)


@pytest.mark.parametrize("cache_entries", [0, 1 << 26])
@pytest.mark.parametrize("size", [3, 20])
def test_many_groups_read_the_rows_a_fixed_number_of_times(monkeypatch, cache_entries, size):
    X, y = make_data(1200, 4)
    row_counts, read = [], InMemoryRows.get_block
    monkeypatch.setattr(refit, "_MAX_CACHE_ENTRIES", cache_entries)
    monkeypatch.setattr(
        InMemoryRows, "get_block", lambda *args: (block := read(*args), row_counts.append(len(block)))[0]
    )
    path = cv_path(X, y, [1], [0.1], groups=np.arange(1200) // size)
    assert sum(row_counts) <= 6 * len(y)
    splits = list(LeaveOneGroupOut().split(X, groups=np.arange(1200) // size))
    assert_allclose(path.loss, reference.refits(X, y, [1], [0.1], splits=splits)["loss"], rtol=1e-9)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("covariance", ["empirical", "identity", "matrix"])
@pytest.mark.parametrize(
    ("n", "d", "unlabeled"), [(136, 5, 0), (136, 5, 20), (36, 50, 0), (36, 50, 8), (36, 30, 30)]
)
def test_small_groups_need_no_refits(n, d, unlabeled, covariance, intercept, each_blocking, no_refits):
    X, y = make_data(n, d, unlabeled=unlabeled)
    rng = np.random.default_rng(0)
    order, weight = rng.permutation(len(y)), rng.uniform(0.5, 2, len(y))
    X, y, groups = X[order], y[order], np.repeat(np.arange(17), np.arange(1, 18))[: len(y)]
    groups = np.r_[groups[:n], np.full(unlabeled, 99)][order]  # of every size up to 16
    covariance = make_random_covariance(d) if covariance == "matrix" else covariance
    options = {"covariance": covariance, "fit_intercept": intercept, "sample_weight": weight}
    path = cv_path(X, y, PENALTIES, EPSILONS, groups=groups, per_sample=True, **options)
    splits = list(LeaveOneGroupOut().split(X, y, groups))
    assert_path_equals(path, reference.refits(X, y, PENALTIES, EPSILONS, splits=splits, **options), 1e-9)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(50, 5, 40), (20, 45, 15), (20, 25, 30)])
def test_groups_with_some_labels_need_no_refits(n, d, unlabeled, intercept, each_blocking, no_refits):
    X, y, weight = make_shuffled_data(n, d, unlabeled)
    groups, weight[:3] = np.arange(len(y)) % (len(y) // 4), 0
    options = {"fit_intercept": intercept, "sample_weight": weight}
    path = cv_path(X, y, PENALTIES, EPSILONS, groups=groups, per_sample=True, **options)
    expected = reference.refits(
        X, y, PENALTIES, EPSILONS, splits=list(LeaveOneGroupOut().split(X, y, groups)), **options
    )
    assert_allclose(path.loss, expected["loss"], rtol=1e-9)
    is_counted = weight[~np.isnan(y)] > 0
    assert_allclose(path.predictions[is_counted], expected["predictions"][is_counted], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("shape", [(15, 4), (10, 50)])
@pytest.mark.parametrize("kind", ["exact replicates", "close replicates", "a dummy for each group"])
def test_groups_with_unit_leverage_equal_refits(shape, kind, each_instruction_set):
    X, y = (values.repeat(3, axis=0) for values in make_data(*shape))
    groups, noise = np.arange(len(y)) // 3, np.random.default_rng(0).normal(size=X.shape)
    X = X + {"exact replicates": 0, "close replicates": 1e-4}.get(kind, 1) * noise
    X = np.hstack([X, np.eye(shape[0])[groups]]) if "dummy" in kind else X
    y, splits = y + noise[:, 0] / 3, list(LeaveOneGroupOut().split(X, y, groups))
    path = cv_path(X, y, [0, 1e-9, 1], [0, 0.2], groups=groups, per_sample=True)
    assert_path_equals(path, reference.refits(X, y, [0, 1e-9, 1], [0, 0.2], splits=splits), 1e-7)


@pytest.mark.parametrize("options", [{}, {"cv": 4}, {"method": "refit"}, {"cv": GroupKFold(3)}])
@pytest.mark.parametrize("size", [4, 25])
def test_the_standard_error_is_over_groups(size, options):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(300) // size)
    X, y = make_data(300, 3)
    y += 3 * rng.normal(size=300)[groups]
    path = cv_path(X, y, [1], [0.1], groups=groups, per_sample=True, **options)
    losses = (np.abs(y - path.predictions[:, 0, 0]) + 0.1 * path.coef_norms[:, 0, 0]) ** 2
    means = np.bincount(groups, losses) / size
    assert_allclose(path.std_error, means.std(ddof=1) / np.sqrt(len(means)), rtol=1e-9)


def test_zero_weight_fold_is_ignored():
    X, y = make_data(30, 3)
    weight, splits = np.arange(30) >= 10, list(KFold(3).split(X))
    expected = reference.refits(X, y, [1], [0.1], splits=splits, sample_weight=weight)
    assert_allclose(cv_path(X, y, [1], [0.1], cv=3, sample_weight=weight).loss, expected["loss"])


def test_labeled_k_fold_tests_only_labeled_rows():
    y = np.where(np.arange(20) % 3, np.arange(20.0), np.nan)
    splits = list(LabeledKFold(4, shuffle=True, random_state=0).split(np.zeros((20, 1)), y))
    assert sorted(np.concatenate([test for _, test in splits])) == list(np.flatnonzero(~np.isnan(y)))
    assert all(sorted([*train, *test]) == list(range(20)) for train, test in splits)
    with pytest.raises(ValueError, match="13 labeled rows"):
        next(LabeledKFold(14).split(y, y))
    with pytest.raises(ValueError, match="needs y"):
        next(LabeledKFold().split(y))


@pytest.mark.parametrize("splits", [[([0, 1, 2], [10, 11])], [([10, 11], [0, 1])]])
def test_a_fold_without_labels_points_to_labeled_k_fold(splits):
    with pytest.raises(ValueError, match="LabeledKFold"):
        TwoStageRegressorCV(0.1, cv=splits).fit(*make_data(10, 2, unlabeled=2))


@pytest.mark.parametrize("has_groups", [False, True])
def test_repeated_identical_splits_do_not_change_the_standard_error(has_groups):
    X, y = make_data(60, 4)
    groups = np.arange(60) // 3 if has_groups else None
    splits = list(KFold(4).split(X))
    weight = np.linspace(1, 2, 60)
    once, thrice = (
        cv_path(X, y, [1, 30], [0, 0.2], cv=cv, groups=groups, sample_weight=weight)
        for cv in (splits, 3 * splits)
    )
    assert_allclose([thrice.loss, thrice.std_error], [once.loss, once.std_error], rtol=1e-9)


def test_the_standard_error_of_repeated_splits_is_over_the_rows():
    X, y = make_data(40, 4)
    splits = list(RepeatedKFold(n_splits=4, n_repeats=5, random_state=0).split(X))
    means = np.zeros(40)
    for train, test in splits:
        means[test] += (y[test] - Ridge(2.0).fit(X[train], y[train]).predict(X[test])) ** 2 / 5
    assert_allclose(cv_path(X, y, [2.0], [0], cv=splits).std_error, means.std(ddof=1) / np.sqrt(40))
