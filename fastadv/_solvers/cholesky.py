"""Cholesky factorization and triangular solves for the Newton systems of regression and classification."""

from typing import Any

import numpy as np
from scipy.linalg.blas import dtrsv

from fastadv._types import Array, Matrix


def get_diagonal_view(matrices: Array) -> Array:
    """Return a writable view of the diagonal of a matrix, or of each matrix in a stack."""
    return np.einsum("...ii->...i", matrices)


def compute_cholesky(matrix: Matrix) -> Any:
    """Return the upper triangular R with RᵀR = matrix, in the Fortran order that BLAS needs."""
    return np.linalg.cholesky(matrix.T).T


def solve_triangular(upper: Matrix, rhs: Array, transposed: bool = False) -> Array:
    """Solve Rx = rhs, or Rᵀx = rhs if ``transposed``, where R is ``upper``.

    ``rhs`` is a vector, or a matrix with one right-hand side per row.
    """
    # dtrsv is single-threaded, so SciPy's BLAS threads do not compete with NumPy's.
    if rhs.ndim == 2:
        return np.array([dtrsv(upper, row, trans=transposed) for row in rhs])
    return dtrsv(upper, rhs, trans=transposed)


def solve_cholesky(upper: Matrix, rhs: Array) -> Array:
    """Solve RᵀRx = rhs, where R is ``upper``. ``rhs`` is a vector, or has one right-hand side per row."""
    intermediate = solve_triangular(upper, rhs, transposed=True)
    return solve_triangular(upper, intermediate)
