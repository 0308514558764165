"""The null vectors of all rows replace the pass that refines the small eigenvalues of a subset."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold

from fastadv import cv_path
from fastadv._data.rows import InMemoryRows
from fastadv._linalg import gram
from fastadv._linalg.statistics import Moments, ScatterFormat


def make_one_hot_data(scale=1.0):
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(3)[rng.integers(3, size=90)], scale * rng.normal(size=(90, 3))])
    return X, X[:, 0] + X[:, 3] / scale + rng.normal(size=90)


def decompose(X, null_basis=None, may_read_rows=True):
    y = np.zeros((len(X), 1))
    moments = Moments.from_rows(X, y, None, True, ScatterFormat.GRAM)
    operator = gram.make_gram_operator(InMemoryRows(X, y), moments, True, None) if may_read_rows else None
    return gram.decompose_scatter(moments, 0, operator, null_basis)[0]


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("n_unlabeled", [0, 30])
def test_folds_equal_refits_after_one_refinement_pass(scale, n_unlabeled, monkeypatch):
    X, y = make_one_hot_data(scale)
    y[np.arange(n_unlabeled) * 3] = np.nan
    labels = []
    reduce = gram.reduce_without_transfer
    monkeypatch.setattr(
        gram, "reduce_without_transfer", lambda *args: labels.append(args[-1]) or reduce(*args)
    )
    folds = list(KFold(5).split(X))
    path = cv_path(X, y, [0, 1], [0, 0.1], cv=folds, per_sample=True)
    assert labels == ["small eigenvalues"]
    reference.assert_path_equals(path, reference.refits(X, y, [0, 1], [0, 0.1], splits=folds), 1e-7)


def test_additional_dependency_of_subset_needs_rows():
    X, _ = make_one_hot_data()
    X[10:, 4] = X[10:, 3]
    null_basis = decompose(X).null_basis
    assert len(decompose(X[5:], null_basis, may_read_rows=False).values) == 5
    with pytest.raises(gram.IllConditionedError):
        decompose(X[10:], null_basis, may_read_rows=False)
    assert len(decompose(X[10:], null_basis).values) == 4


def test_dependency_caused_by_dominant_row_is_not_reused():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 1)) + 1e-8 * rng.normal(size=(50, 2))
    X[0] = 1e9
    null_basis = decompose(X).null_basis
    assert null_basis.shape == (2, 1)
    expected = np.linalg.svdvals(X[1:] - X[1:].mean(axis=0))[::-1] ** 2
    assert_allclose(decompose(X[1:], null_basis).values, expected, rtol=1e-6)
