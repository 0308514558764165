"""Calls on one estimator from several threads."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_data

from fastadv import TwoStageRegressor
from fastadv._estimators import two_stage

X, y = make_data(90, 4)
TIMEOUT = 30
# A call that is not blocked by the paused one completes within this many seconds.
OVERLAP_SECONDS = 0.2


def make_model():
    return TwoStageRegressor(0.1, noise_var=1.0, standardize=True)


def run_overlapping(monkeypatch, function_name, first_call, second_call):
    """Pause ``first_call`` at the named function, start ``second_call``, and return both futures."""
    original = getattr(two_stage, function_name)
    is_paused, may_resume = threading.Event(), threading.Event()

    def pause_once(*args):
        if not is_paused.is_set():
            is_paused.set()
            assert may_resume.wait(TIMEOUT)
        return original(*args)

    monkeypatch.setattr(two_stage, function_name, pause_once)
    with ThreadPoolExecutor(2) as executor:
        first = executor.submit(first_call)
        assert is_paused.wait(TIMEOUT)
        second = executor.submit(second_call)
        wait([second], OVERLAP_SECONDS)
        may_resume.set()
    return first, second


def assert_has_all_rows(model):
    assert model.n_labeled_ == len(y)
    assert_allclose(model.coef_, make_model().fit(X, y).coef_, rtol=1e-8)


def test_concurrent_partial_fit_keeps_all_rows(monkeypatch):
    model = make_model()
    run_overlapping(
        monkeypatch,
        "check_threat",
        lambda: model.partial_fit(X[:40], y[:40]),
        lambda: model.partial_fit(X[40:], y[40:]),
    )
    assert_has_all_rows(model)


def test_rollback_keeps_a_concurrent_batch(monkeypatch):
    model = make_model().partial_fit(X[:40], y[:40])
    failed, _ = run_overlapping(
        monkeypatch,
        "check_threat",
        lambda: model.partial_fit(np.full_like(X, np.nan), y),
        lambda: model.partial_fit(X[40:], y[40:]),
    )
    assert isinstance(failed.exception(), ValueError)
    assert_has_all_rows(model)


@pytest.mark.parametrize("read", [lambda model: model.predict(X), lambda model: model.coef_, pickle.dumps])
def test_deferred_solve_keeps_a_concurrent_batch(monkeypatch, read):
    model = make_model().partial_fit(X[:40], y[:40])
    reader, _ = run_overlapping(
        monkeypatch, "fit_models", lambda: read(model), lambda: model.partial_fit(X[40:], y[40:])
    )
    assert reader.exception() is None
    assert_has_all_rows(model)


def test_predict_is_not_blocked_while_a_batch_is_read():
    model = make_model().partial_fit(X, y)
    lazy_X = da.from_array(X, (30, 4))
    pseudo_labels = lazy_X.map_blocks(lambda block: model.predict(block), drop_axis=1, meta=np.empty(0))
    assert model.partial_fit(lazy_X, pseudo_labels).n_labeled_ == 2 * len(y)
