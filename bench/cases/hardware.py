"""Parallel scaling: the time under the GIL, the speedup from threads, and fits on a GPU."""

import os
import sys
import tempfile
from pathlib import Path

import joblib
import sklearn
from measurement import Comparison, SkipCase, choose_size, measure_time, register_case, run_child
from numpy.testing import assert_allclose
from references import time_two_stage
from sklearn.linear_model import RidgeCV
from threadpoolctl import threadpool_limits
from workloads import (
    EPSILON,
    compute_radius,
    hide_half_of_labels,
    load_real_table,
    make_correlated_table,
    make_penalty_grid,
)

from fastadv import TwoStageRegressorCV

SAMPLES_PER_SECOND = 200
GPU_SHAPES = {
    "2000000x25": (2_000_000, 25),
    "500000x100": (500_000, 100),
    "2000000x100": (2_000_000, 100),
    "100000x1000": (100_000, 1000),
}


@register_case("gil")
def measure_time_under_gil():
    py_spy = Path(sys.executable).with_name("py-spy")
    if not py_spy.exists():
        raise SkipCase("py-spy is not installed")
    with tempfile.TemporaryDirectory() as directory:
        profile_path = Path(directory, "profile.txt")
        profiler = [py_spy, "record", "--gil", "--full-filenames"]
        profiler += ["--format=raw", f"--rate={SAMPLES_PER_SECOND}", f"--output={profile_path}", "--"]
        fits = run_child("repeat_fit", ["flights"], launcher=profiler)
        stacks = [line.rpartition(" ") for line in profile_path.read_text().splitlines()]
    # Count only the samples inside a fit, and not those from loading the table.
    sample_count = sum(
        int(count) for stack, _, count in stacks if "fit (" in stack.partition("repeat_fit")[2]
    )
    assert sample_count > 0, "py-spy recorded no sample in a fit"
    gil_seconds = sample_count / SAMPLES_PER_SECOND / fits["fit_count"]
    fit_seconds = fits["seconds"] / fits["fit_count"]
    task = "Time under the GIL, on one thread"
    yield Comparison(
        "flights", fits["shape"], task, gil_seconds, "the whole fit", fit_seconds, target=1 / 0.03
    )


def compare_with_one_thread(name, n_threads, target=None):
    """Time a tuned fit of flights or of a synthetic table on `n_threads` threads and on one."""
    if joblib.cpu_count() < n_threads:
        raise SkipCase(f"it needs {n_threads} cores, and there are {joblib.cpu_count()}")
    X, y = (
        load_real_table(name)
        if name == "flights"
        else make_correlated_table(choose_size(2_000_000, 20_000), 100)
    )
    epsilon = compute_radius(X, y)
    seconds, model = time_two_stage(X, y, epsilon=epsilon, n_threads=n_threads)
    with threadpool_limits(1):
        serial_seconds, expected = time_two_stage(X, y, epsilon=epsilon, n_threads=1)
    assert_allclose(model.best_loss_, expected.best_loss_, rtol=1e-9)
    return Comparison(name, X.shape, f"{n_threads} threads", seconds, "one thread", serial_seconds, target)


@register_case("threads/2/flights")
def compare_two_threads():
    yield compare_with_one_thread("flights", 2)


@register_case("threads/16", ["flights", "synthetic"])
def compare_sixteen_threads(name):
    yield compare_with_one_thread(name, 16, target=10)


@register_case("gpu", GPU_SHAPES)
def compare_with_ridge_cv_on_gpu(shape_name):
    import torch

    if not torch.cuda.is_available():
        raise SkipCase("PyTorch found no GPU")
    if os.environ.get("SCIPY_ARRAY_API") != "1":
        raise SkipCase("array API dispatch needs SCIPY_ARRAY_API=1 in the environment")

    def fit_and_synchronize(model, X, y):
        with sklearn.config_context(array_api_dispatch=True):
            model.fit(X, y)
        torch.cuda.synchronize()
        return model

    X, y = make_correlated_table(*choose_size(GPU_SHAPES[shape_name], (5000, 20)))
    X_device, y_device = torch.asarray(X, device="cuda"), torch.asarray(y, device="cuda")
    peers = [RidgeCV(make_penalty_grid(len(y)), gcv_mode=mode) for mode in ("eigen", "svd")]
    for model in (*peers, TwoStageRegressorCV(EPSILON)):  # the first calls load the CUDA kernels
        fit_and_synchronize(model, X_device[:5000], y_device[:5000])
    peer_seconds = min(measure_time(fit_and_synchronize, peer, X_device, y_device).seconds for peer in peers)

    for task, labels in ("All labeled", y), ("Half unlabeled", hide_half_of_labels(y)):
        labels_device = torch.asarray(labels, device="cuda")
        seconds, model = measure_time(
            fit_and_synchronize, TwoStageRegressorCV(EPSILON), X_device, labels_device
        )
        expected = TwoStageRegressorCV(EPSILON, [float(model.ridge_alpha_)]).fit(X, labels)
        assert_allclose(float(model.best_loss_), expected.best_loss_, rtol=1e-8)
        assert_allclose(model.coef_.cpu().numpy(), expected.coef_, atol=1e-8)
        yield Comparison("synthetic", X.shape, task, seconds, "RidgeCV on the GPU", peer_seconds, target=2)
