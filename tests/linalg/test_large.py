"""Bounded memory, memory maps and the size limit."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastadv import TwoStageRegressor, TwoStageRegressorCV, cv_path
from fastadv._linalg import limits, spectrum


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_memory_map_is_never_copied(tmp_path, order):
    rng = np.random.default_rng(0)
    X = np.asarray(rng.standard_normal((300_000, 50), dtype=np.float32), order=order)
    y = X @ rng.normal(size=50) + rng.normal(size=len(X))
    np.save(tmp_path / "X.npy", X)
    mapped, model = np.load(tmp_path / "X.npy", mmap_mode="r"), TwoStageRegressorCV(0.1, [1.0], n_threads=2)
    for call in (lambda: model.fit(mapped, y), lambda: model.predict(mapped), lambda: model.score(mapped, y)):
        assert measure_peak_bytes(call) < X.nbytes / 4
    assert_allclose(model.coef_, TwoStageRegressor(0.1).fit(X.astype(float), y).coef_, rtol=1e-10)


@pytest.mark.parametrize("shape", [(200_000, 200), (200, 400_000)])
def test_sparse_data_is_never_densified_whole(shape):
    rng = np.random.default_rng(0)
    X, y = (
        sparse.random_array(shape, density=0.005, random_state=rng, format="csr"),
        rng.normal(size=shape[0]),
    )
    assert measure_peak_bytes(lambda: TwoStageRegressor(0).fit(X, y).predict(X)) < 8 * shape[0] * shape[1] / 4


@pytest.mark.parametrize(("has_lapack64", "order"), [(False, 23_170), (True, 46_341)])
def test_order_beyond_lapack_limit_raises_before_allocating(monkeypatch, has_lapack64, order):
    monkeypatch.setattr(np.testing, "HAS_LAPACK64", has_lapack64)
    for shape in [(50_000, order), (order, 50_000)]:
        X, y = np.broadcast_to(np.float32(1), shape), np.zeros(shape[0])

        def fit(X=X, y=y):
            with pytest.raises(ValueError, match=f"order {order:,}.*limit of {order - 1:,}"):
                TwoStageRegressorCV().fit(X, y)

        assert measure_peak_bytes(fit) < 1e7


def test_64_bit_numpy_is_limited_by_memory(monkeypatch):
    monkeypatch.setattr(np.testing, "HAS_LAPACK64", True)
    monkeypatch.setattr(limits, "get_physical_memory", lambda: 64 * 2**30)
    monkeypatch.setattr(limits, "read_cgroup_memory_limit", lambda: np.inf)
    limits.check_decomposition_size(30_000, (50_000, 30_000))
    monkeypatch.setattr(limits, "read_cgroup_memory_limit", lambda: 32 * 2**30)
    with pytest.raises(ValueError, match=r"40\.2 GiB.*32\.0 GiB"):
        limits.check_decomposition_size(30_000, (50_000, 30_000))


def test_jacobi_workspace_overflow_raises():
    with pytest.raises(ValueError, match=r"order 32,767.*limit of 32,766"):
        spectrum._compute_jacobi_svd(np.broadcast_to(1.0, (32_767, 32_767)))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 100}, 100),
        ("0::/", {"memory.max": "max"}, np.inf),
        ("0::/job/step", {"job/memory.max": 100, "job/step/memory.max": "max", "other/memory.max": 1}, 100),
        ("2:cpu:/a\n1:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 100}, 100),
        ("1:memory:/a", {"memory/memory.limit_in_bytes": 2**62, "memory/a/memory.limit_in_bytes": 100}, 100),
        (None, {}, np.inf),
    ],
)
def test_cgroup_memory_limit(tmp_path, membership, files, expected):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    if membership is not None:
        contents["proc/self/cgroup"] = membership
    for name, value in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert limits.read_cgroup_memory_limit(tmp_path) == expected


def test_problem_beyond_memory_limit_raises_value_error(monkeypatch):
    monkeypatch.setattr(limits, "get_physical_memory", lambda: 2**30)
    with pytest.raises(ValueError, match=r"order 10,000.*4\.5 GiB.*1\.0 GiB"):
        TwoStageRegressor(0.1).fit(np.broadcast_to(1.0, (20_000, 10_000)), np.zeros(20_000))
    with pytest.raises(ValueError, match=r"per_sample.*2\.2 GiB.*1\.0 GiB"):
        cv_path(np.zeros((10_000, 2)), np.zeros(10_000), np.ones(100), np.ones(100), per_sample=True)
