"""Downdates of groups that are too large for one kernel tile, against literal refits."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import assert_path_equals, make_data, make_random_covariance, make_threat_fitter
from scipy import sparse
from sklearn.model_selection import LeaveOneGroupOut

from fastadv import TwoStageRegressorCV, cv_path
from fastadv._two_stage.cross_validation import groups as grouping

KINDS = ["ball", "radii", "directions", "ℓ∞"]
# Each value is (n_features, group sizes).
SHAPES = {
    "compressed to one tile": (4, [17, 19, 20, 40, 3]),
    "compressed to several tiles": (18, [30, 17, 70, 75, 22]),
    "wide": (70, [17, 19, 20, 5]),
    "very wide": (100, [17, 19, 5]),
}


@pytest.fixture
def always_downdate(monkeypatch):
    monkeypatch.setattr(grouping, "_is_downdate_cheaper", lambda problem, sizes, *_: sizes > 0)


def make_threat(kind, d):
    """Return the keyword arguments for fastadv and for the reference."""
    rng = np.random.default_rng(0)
    if kind == "ball":
        return {}, {}
    radii = rng.uniform(0.3, 2, d) * (np.arange(d) % 3 != 1)
    threat = rng.normal(size=(2, d)) / np.sqrt(d) if kind == "directions" else radii
    norm = np.inf if kind == "ℓ∞" else 2
    return {"threat": threat, "norm": norm}, {"fit": make_threat_fitter(threat, norm)}


def make_shuffled_groups(sizes):
    return np.random.default_rng(1).permutation(np.repeat(np.arange(len(sizes)), sizes))


def assert_equals_refits(X, y, groups, kind, penalties=(0.3,), epsilons=(0, 0.1, 30), rtol=1e-9, **options):
    fastadv_options, reference_options = make_threat(kind, X.shape[1])
    path = cv_path(X, y, penalties, epsilons, groups=groups, per_sample=True, **fastadv_options, **options)
    splits = list(LeaveOneGroupOut().split(X, y, groups))
    if kind != "ball":
        options |= reference_options
    assert_path_equals(path, reference.refits(X, y, penalties, epsilons, splits=splits, **options), rtol)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("case", ["plain", "weights", "unlabeled", "no intercept", "identity", "matrix"])
def test_downdates_equal_refits(case, shape, kind, always_downdate, no_refits):
    d, sizes = SHAPES[shape]
    groups = make_shuffled_groups(sizes)
    unlabeled = len(groups) // 3 if case in ("unlabeled", "no intercept") else 0
    X, y = make_data(len(groups) - unlabeled, d, unlabeled=unlabeled)
    options = {
        "no intercept": {"fit_intercept": False},
        "identity": {"covariance": "identity"},
        "matrix": {"covariance": make_random_covariance(d)},
    }.get(case, {})
    if case != "plain":
        options["sample_weight"] = np.random.default_rng(2).lognormal(size=len(y))
    assert_equals_refits(X, y, groups, kind, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "unlabeled"), [(17, 0), (17, 900), (40, 0)])
def test_low_leverage_groups_equal_refits(size, unlabeled, kind, each_blocking, no_refits):
    """The linear systems of these groups are solved iteratively."""
    X, y = make_data(2400 - unlabeled, 17, unlabeled=unlabeled)
    groups = np.random.default_rng(1).permutation(len(y)) // size
    fastadv_options, reference_options = make_threat(kind, 17)
    path = cv_path(X, y, [0.3, 900], [0.1], groups=groups, noise_var=1.0, per_sample=True, **fastadv_options)
    splits = list(LeaveOneGroupOut().split(X, y, groups))[::50]
    expected = reference.refits(X, y, [0.3, 900], [0.1], splits=splits, noise_var=1.0, **reference_options)
    rows = (groups % 50 == 0)[~np.isnan(y)]
    for name in ("predictions", "coef_norms", "shrinkages"):
        assert_allclose(getattr(path, name)[rows], expected[name], rtol=1e-9, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "difficulty", ["a dummy for a group", "an outlier", "a heavy row", "copies", "an offset", "raw units"]
)
def test_ill_conditioned_groups_equal_refits(difficulty, shape, always_downdate):
    d, sizes = SHAPES[shape]
    groups = make_shuffled_groups(sizes)
    X, y = make_data(len(groups), d)
    weight = np.ones(len(y))
    group_rows = np.flatnonzero(groups == 2)
    if difficulty == "a dummy for a group":
        X[:, 0] = groups == 2
    elif difficulty == "an outlier":
        X[group_rows[3]] *= 1e6
    elif difficulty == "a heavy row":
        weight[group_rows[3]] = 1e9
    elif difficulty == "copies":
        X[group_rows] = X[group_rows[0]]
    elif difficulty == "an offset":
        X += 1e5
    else:
        X *= np.geomspace(1e-2, 1e2, d)
    assert_equals_refits(X, y, groups, "ball", [1e-9, 1e-4, 1], [0, 0.05], 1e-8, sample_weight=weight)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_several_targets_and_sizes_equal_the_refit_method(container, kind):
    groups = make_shuffled_groups([1, 16, 17, 21, 33, 100, 400])
    X, y = make_data(len(groups), 6)
    X = container(np.where(X > 0, X, 0) * np.geomspace(0.1, 10, 6))
    Y = np.column_stack([y, y**2, np.where(np.arange(len(y)) % 4, y, np.nan)])
    weight = np.arange(len(y)) % 5
    fastadv_options, _ = make_threat(kind, 6)
    updated, refitted = (
        TwoStageRegressorCV(0.02, [1, 10], standardize=True, method=method, **fastadv_options).fit(
            X, Y, weight, groups=groups
        )
        for method in ("exact", "refit")
    )
    assert_allclose(updated.cv_loss_, refitted.cv_loss_, rtol=1e-9)
    assert_allclose(updated.cv_std_error_, refitted.cv_std_error_, rtol=1e-8)


@pytest.mark.parametrize(("d", "size"), [(3, 10), (3, 40), (10, 40), (20, 40)])
@pytest.mark.parametrize("penalty", [1e-8, 1e-6, 1e-4])
def test_direction_spanned_by_one_group_equals_refits(d, size, penalty, always_downdate):
    """The last Cholesky pivot far exceeds the smallest eigenvalue, and would hide the loss of precision."""
    groups = np.arange(4 * size) // size
    for seed in range(6):
        X, y = make_data(4 * size, d, seed)
        X[size:, 0] = 0
        X[size - 1, 0] *= 1e-2
        assert_equals_refits(X, y, groups, "ball", [penalty], [0, 0.05], 1e-8)
