"""The BLAS thread limit during a fit. threadpoolctl keeps global state, so this runs in a new process."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from fastadv import TwoStageRegressor
from fastadv._backend import blas
from fastadv._backend.blas import limit_blas_threads
from fastadv._backend.parallel import ParallelExecutor


def get_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def get_thread_counts_under_limit(limit):
    with threadpool_limits(limit, "blas"):
        return get_thread_counts()


def check_other_thread_can_set_limit_after_fit(other_thread):
    TwoStageRegressor(0).fit(np.eye(5), np.arange(5))
    assert other_thread.submit(get_thread_counts_under_limit, 1).result() == {1}


def check_limits_can_exit_in_entry_order(other_thread):
    before, second = (get_thread_counts(), other_thread.submit(get_thread_counts).result()), ExitStack()
    with limit_blas_threads(1):
        other_thread.submit(second.enter_context, limit_blas_threads(1)).result()
        assert get_thread_counts() == {1}
    assert other_thread.submit(get_thread_counts).result() == {1}
    other_thread.submit(second.close).result()
    assert (get_thread_counts(), other_thread.submit(get_thread_counts).result()) == before


def check_exit_order_inside_user_limit(other_thread):
    with threadpool_limits(2, "blas"):
        check_limits_can_exit_in_entry_order(other_thread)


def check_lower_user_limit_is_kept(_):
    with threadpool_limits(1, "blas"):
        with limit_blas_threads(2):
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {1}


def check_all_worker_threads_are_limited(_):
    barrier = threading.Barrier(3, timeout=60)
    assert (
        list(ParallelExecutor(3).map(lambda _: (barrier.wait(), get_thread_counts())[1], range(3), ""))
        == [{1}] * 3
    )


class FakeMKL:
    """MKL's thread counts: a thread-local count overrides the global one unless it is 0."""

    internal_api = "mkl"
    global_count = 8
    local_count = 0

    @property
    def num_threads(self):
        return self.local_count or self.global_count

    def set_num_threads(self, count):
        previous, self.local_count = self.local_count, count
        return previous


@pytest.mark.parametrize(("local_count", "expected"), [(0, 3), (6, 6)])
def test_mkl_thread_local_count_is_restored(monkeypatch, local_count, expected):
    mkl = FakeMKL()
    mkl.local_count = local_count
    monkeypatch.setattr(blas, "_get_libraries", lambda per_thread: [mkl] if per_thread else [])
    with limit_blas_threads(2):
        with limit_blas_threads(1):
            assert mkl.num_threads == 1
        assert mkl.num_threads == 2
    mkl.global_count = 3
    assert mkl.num_threads == expected


def test_limits_in_a_fresh_process():
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "2")
    result = subprocess.run(
        [sys.executable, __file__], env=os.environ | threads, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__" and get_thread_counts():  # Apple's Accelerate has no limit to set
    original = get_thread_counts()
    with ThreadPoolExecutor(1) as other_thread:
        for scenario in (
            check_other_thread_can_set_limit_after_fit,
            check_limits_can_exit_in_entry_order,
            check_exit_order_inside_user_limit,
            check_lower_user_limit_is_kept,
            check_all_worker_threads_are_limited,
        ):
            scenario(other_thread)
            assert get_thread_counts() == original, scenario.__name__
