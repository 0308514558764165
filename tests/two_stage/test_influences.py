"""Folds whose covariance does not share the labeled Gram matrix's eigenbasis, against literal refits."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import make_data, make_random_covariance

from fastadv import cv_path


def assert_some_folds_equal_refits(X, y, penalties, checked, groups=None, **options):
    """Compare the folds of the first, middle and last labeled rows with refits, at ``penalties[checked]``."""
    path = cv_path(X, y, penalties, [0.2], groups=groups, noise_var=1.0, per_sample=True, **options)
    labeled, groups = np.flatnonzero(~np.isnan(y)), np.arange(len(y)) if groups is None else groups
    masks = [groups == group for group in groups[labeled[[0, len(labeled) // 2, -1]]]]
    splits = [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
    expected = reference.refits(X, y, penalties[checked], [0.2], splits=splits, noise_var=1.0, **options)
    rows = np.flatnonzero(np.any(masks, axis=0)[labeled])
    for name in ("predictions", "coef_norms", "shrinkages"):
        assert_allclose(getattr(path, name)[rows][:, checked], expected[name], rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("case", ["unlabeled", "matrix", "weights", "groups", "130 penalties"])
def test_long_penalty_grid_equals_refits(case, each_blocking, no_refits):
    X, y = make_data(1100, 140, unlabeled=0 if case == "matrix" else 300)
    X[:, :5] = np.eye(5)[np.arange(len(X)) % 5]
    rng = np.random.default_rng(1)
    options = {
        "matrix": {"covariance": make_random_covariance(140)},
        "weights": {"sample_weight": rng.uniform(0.2, 3, len(y))},
        "groups": {"groups": rng.permutation(len(y)) // 2},
    }.get(case, {})
    penalties = rng.permutation(np.geomspace(1e-2, 1e5, 130 if "130" in case else 50))
    assert_some_folds_equal_refits(X, y, penalties, [penalties.argmin(), 7], **options)


@pytest.mark.parametrize("case", ["plain", "weights", "no intercept", "groups", "a level without labels"])
@pytest.mark.parametrize(
    ("n", "d", "unlabeled"), [(260, 100, 1), (260, 100, 7), (110, 200, 1), (110, 200, 7)]
)
def test_few_unlabeled_rows_equal_refits(n, d, unlabeled, case, no_refits):
    (X, y), rng = make_data(n, d, unlabeled=unlabeled), np.random.default_rng(1)
    if "level" in case:
        X[:, 0] = np.isnan(y)
    groups = rng.permutation(len(y)) // 3
    groups[-1] = groups[0]
    options = {
        "weights": {"sample_weight": rng.uniform(0.2, 3, len(y))},
        "no intercept": {"fit_intercept": False},
        "groups": {"groups": groups},
    }.get(case, {})
    assert_some_folds_equal_refits(X, y, np.array([0.01, 20]), [0, 1], **options)


def test_outlying_unlabeled_row_loses_no_precision():
    X, y = make_data(260, 100, unlabeled=2)
    X[-1] *= 1e4
    assert_some_folds_equal_refits(X, y, np.array([0.01, 20]), [0, 1])
