"""The kernels' Cholesky factorization reports failure for a matrix that is not finite."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastadv._backend.cython.dual_ridge import DualRidgeSolver
from fastadv._backend.protocol import FoldRegressions

RANK = 3


def solve_dual_system(matrix):
    """Solve ``matrix @ u = 1``. Return the minimum relative pivot, which is 0 on failure, and u."""
    solver = DualRidgeSolver(
        FoldRegressions(
            epsilon=0.1,
            noise_var=1.0,
            pseudo_labels=np.ones((1, RANK)),
            test_rows=np.empty((1, 0, RANK)),
            residual_projection=np.empty((1, 0, 0)),
            offsets=np.empty((1, 0)),
            min_pivots=np.empty((1, 0)),
            loss_offsets=np.zeros(1),
            loss_magnitudes=np.ones(1),
            covariance_scales=np.ones(1),
        )
    )
    lower = np.tril_indices(RANK)
    min_relative_pivot = solver.solve(matrix[lower], np.eye(RANK)[lower], np.empty((1, 2)))
    return min_relative_pivot, solver.duals[0]


def test_positive_definite_matrix_is_factorized():
    matrix = np.eye(RANK) + 0.5
    min_relative_pivot, solution = solve_dual_system(matrix)
    assert min_relative_pivot > 0
    assert_allclose(solution, np.linalg.solve(matrix, np.ones(RANK)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("index", list(zip(*np.tril_indices(RANK), strict=True)))
def test_nonfinite_entry_fails_the_factorization(index, value):
    matrix = np.eye(RANK) + 0.5
    matrix[index] = value
    min_relative_pivot, _ = solve_dual_system(matrix)
    assert min_relative_pivot == 0
