"""Threads, forks and interrupts of the application that calls fastadv."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_data
from threadpoolctl import threadpool_info, threadpool_limits

from fastadv import TwoStageRegressorCV, cv_path
from fastadv._backend.parallel import ParallelExecutor, raise_if_cancelled
from fastadv._two_stage.cross_validation import downdate as updates

X, y = make_data(6000, 10, unlabeled=500)
pytestmark = pytest.mark.usefixtures("each_blocking")


def fit(n_threads=2, **options):
    """Return the cross-validation losses, which would change if a single fold were wrong."""
    return TwoStageRegressorCV(n_threads=n_threads, **options).fit(X, y).cv_loss_


def get_blas_thread_counts():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


@pytest.mark.parametrize("cv", [None, 4, 30])
def test_results_do_not_depend_on_thread_count(cv):
    assert_allclose(fit(3, cv=cv), fit(1, cv=cv), rtol=1e-13)
    threaded, serial = (
        cv_path(X, y, [1, 100], [0, 0.2], cv=cv, per_sample=True, n_threads=n) for n in (3, 1)
    )
    for name in ("loss", "std_error", "predictions", "coef_norms"):
        assert_allclose(getattr(threaded, name), getattr(serial, name), rtol=1e-12, atol=1e-13, err_msg=name)


def test_concurrent_and_failed_fits_restore_blas_threads():
    expected = fit(1)
    with threadpool_limits(2, "blas"):
        before = get_blas_thread_counts()
        with ThreadPoolExecutor(4) as pool:
            assert_allclose(list(pool.map(fit, [1, 2, 3, 2] * 2)), [expected] * 8, rtol=1e-13)
        with pytest.raises(ValueError, match="NaN"):
            TwoStageRegressorCV(n_threads=2).fit(np.vstack([X[1:], X[:1] * np.nan]), y)
        assert get_blas_thread_counts() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fit_fork_and_fit_again():
    expected = fit()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_allclose(pool.apply_async(fit).get(timeout=60), expected, rtol=1e-13)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_keyboard_interrupt_stops_worker_threads(monkeypatch):
    calls, original = [], updates.raise_if_cancelled

    def interrupt_once(*args):
        calls.append(None)
        if len(calls) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return original(*args)

    monkeypatch.setattr(updates, "raise_if_cancelled", interrupt_once)
    threads, counts = set(threading.enumerate()), get_blas_thread_counts()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            cv_path(X, y, np.geomspace(1, 100, 200), np.linspace(0.1, 0.2, 64), n_threads=2)
    finally:
        signal.signal(signal.SIGINT, handler)
    # The traceback is still held, as it is at a prompt. One block alone makes 200 calls.
    assert caught.traceback and len(calls) < 200
    assert set(threading.enumerate()) <= threads and get_blas_thread_counts() == counts


def test_results_keep_their_order_and_every_thread_takes_tasks():
    barrier, threads = threading.Barrier(3, timeout=60), set()

    def square(number):
        if threading.current_thread() not in threads:
            threads.add(threading.current_thread())
            barrier.wait()
        return number**2

    assert list(ParallelExecutor(3).map(square, range(40), "")) == [number**2 for number in range(40)]
    assert len(threads) == 3 and threading.current_thread() in threads


def test_failed_pass_waits_for_worker_threads():
    workers, started, ended = ParallelExecutor(2), threading.Event(), []

    def raise_while_worker_runs(_):
        if threading.current_thread().name.startswith("fastadv"):
            started.set()
            try:
                for _ in range(600):
                    time.sleep(0.05)
                    raise_if_cancelled()
            finally:
                ended.append(True)
        assert started.wait(60)
        raise ZeroDivisionError

    with workers.share_thread_pool():
        with pytest.raises(ZeroDivisionError):
            list(workers.map(raise_while_worker_runs, range(9), ""))
        assert ended == [True]


def test_omp_num_threads_caps_the_default(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert ParallelExecutor.create().n_threads == 1 and ParallelExecutor.create(3).n_threads == 3


def test_a_cpu_quota_caps_the_default(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    assert ParallelExecutor.create().n_threads == 1


def test_progress_bar_requires_verbose(capsys):
    fit()
    assert capsys.readouterr() == ("", "")
    fit(verbose=True)
    assert "fold losses: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(("n_threads", "expected"), [(-1, 8), (-2, 7), (-100, 1)])
def test_negative_n_threads_counts_from_all_cores(monkeypatch, n_threads, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    assert ParallelExecutor.create(n_threads).n_threads == expected
