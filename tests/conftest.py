import pytest
from hypothesis import settings
from sklearn.datasets import load_diabetes

from fastadv._backend.cython.cpu import get_instruction_sets
from fastadv._backend.numpy_backend import get_kernels
from fastadv._data import rows
from fastadv._two_stage import tuning
from fastadv._two_stage.cross_validation import downdate

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def diabetes():
    X, y = load_diabetes(return_X_y=True)
    return (X - X.mean(0)) / X.std(0), y


@pytest.fixture(params=["portable", "avx2", "avx512"])
def each_instruction_set(request, monkeypatch):
    if request.param not in get_instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("FASTADV_KERNELS", request.param)
    get_kernels.cache_clear()
    assert get_kernels().__name__.endswith(request.param)
    yield
    get_kernels.cache_clear()


@pytest.fixture
def no_refits(monkeypatch):
    """Fail if leave-one-out falls back on a refit, which would hide a fault in the kernels."""
    monkeypatch.setattr(downdate, "RefitEvaluator", lambda *_: pytest.fail("a row was refitted"))
    # As at high rank, where a search skips the very small penalties that need refits.
    monkeypatch.setattr(tuning, "MAX_CHEAP_REFIT_RANK", 0)


@pytest.fixture(params=["whole", "in blocks"])
def each_blocking(request, monkeypatch):
    """Run a test with a few thousand rows both as one block and, like large data, as several."""
    if request.param == "in blocks":
        monkeypatch.setattr(rows, "_MAX_SINGLE_BLOCK_ENTRIES", 0)
        monkeypatch.setattr(downdate, "_MAX_CACHED_ENTRIES", 0)
