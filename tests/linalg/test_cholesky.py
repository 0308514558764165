"""A Cholesky factor with NaN is a failure, although OpenBLAS reports success."""

import numpy as np
import pytest

from fastadv._linalg.gram import _compute_cholesky_factor
from fastadv._linalg.statistics import Moments, ScatterFormat
from fastadv._two_stage.solvers.linf import _factorize_cholesky


def test_active_set_factorization_rejects_nan():
    with pytest.raises(FloatingPointError):
        _factorize_cholesky(np.array([[1, np.nan], [np.nan, 1]]))


def test_gram_factorization_rejects_nan():
    X = np.random.default_rng(0).normal(size=(20, 3))
    moments = Moments.from_rows(X, X[:, :1], None, intercept=True, form=ScatterFormat.GRAM)
    assert _compute_cholesky_factor(moments, np.ones(3)) is not None
    moments.scatter[0, 1] = moments.scatter[1, 0] = np.nan
    assert _compute_cholesky_factor(moments, np.ones(3)) is None
