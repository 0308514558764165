"""CVXPY, for the tests that compare with a general solver."""

import sys

import pytest


def load_cvxpy():
    """Import CVXPY. Skip the test on Python versions that cannot install it, and fail elsewhere."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip("cvxpy", reason="CVXPY needs osqp and qdldl, which have no build for 3.15")
    import cvxpy

    return cvxpy
