"""Passes over many blocks: their sizes, their work arrays, and their independence of the thread count."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import make_data

from fastadv import TwoStageRegressorCV
from fastadv._backend.parallel import ParallelExecutor, get_workspace
from fastadv._data.rows import MAX_BLOCK_ROWS, compute_block_size


@pytest.mark.parametrize("shape", [(327_346, 146), (2_000_000, 101), (10_000_000, 3), (100_000, 2000)])
def test_large_tables_have_bounded_blocks_that_balance_sixteen_cores(shape):
    block_size = compute_block_size(*shape)
    assert len(range(0, shape[0], block_size)) % 16 == 0
    assert block_size <= MAX_BLOCK_ROWS and block_size * shape[1] <= 1 << 22


def test_tasks_reuse_work_arrays_except_those_of_a_running_task():
    workers = ParallelExecutor(1)

    def fill_workspace(value):
        workspace = get_workspace("rows", 2, 3)
        workspace[:] = value
        if value > 0:
            workers.reduce(fill_workspace, operator.add, [-1, -2], "")
        assert (workspace == value).all()
        return [workspace]

    first, second = workers.reduce(fill_workspace, operator.add, [1, 2], "")
    assert np.shares_memory(first, second)
    assert not workers.idle_workspaces


@pytest.mark.parametrize("options", [{}, {"threat": np.arange(10.0)}, {"norm": np.inf}])
def test_fit_is_bitwise_independent_of_the_thread_count(options, each_blocking):
    X, y = make_data(5000, 10, unlabeled=1000)
    serial, parallel = (TwoStageRegressorCV(0.02, n_threads=n, **options).fit(X, y) for n in (1, 5))
    assert_array_equal(parallel.cv_loss_, serial.cv_loss_)
    assert_array_equal(parallel.coef_, serial.coef_)
