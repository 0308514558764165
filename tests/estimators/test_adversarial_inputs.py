"""The adversarial regressors give the same fit for every container, under threads and after a fork."""

import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info

from fastadv import AdversarialRegressor, PseudoLabelRegressor, adversarial_path

MODELS = [
    AdversarialRegressor(0.1),
    AdversarialRegressor(0.05, norm=np.inf, ridge_alpha=1.0),
    PseudoLabelRegressor(0.1, random_state=0),
]
each_shape = pytest.mark.parametrize("shape", [(1800, 6), (60, 6), (30, 210)])


@pytest.fixture(params=MODELS, ids=["l2", "max", "pseudo"])
def model(request):
    return clone(request.param)


def make_data(n=60, d=6):
    """Generate small integers, half of them zero, with every tenth row unlabeled."""
    rng = np.random.default_rng(0)
    X = (rng.integers(1, 5, (n, d)) * (rng.random((n, d)) < 0.5)).astype(float)
    y = X @ rng.normal(size=d) / np.sqrt(d) + rng.normal(size=n)
    y[::10] = np.nan
    return X, y


def assert_same_fit(model, first, second):
    first_fit, second_fit = clone(model).fit(*first), clone(model).fit(*second)
    assert first_fit.coef_.any()
    assert_allclose(first_fit.coef_, second_fit.coef_, atol=1e-7 * np.abs(first_fit.coef_).max())
    assert_allclose(first_fit.intercept_, second_fit.intercept_, rtol=1e-7, atol=1e-7)


@pytest.mark.filterwarnings("ignore:epsilon=.* leaves the constant model")  # some checks fit pure noise
@parametrize_with_checks(MODELS[:2])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(np.int8),
        lambda X: X.astype(np.float32),
        np.asfortranarray,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: np.broadcast_to(X, X.shape),
        lambda X: X.tolist(),
    ],
)
def test_array_layouts_give_the_same_fit(model, convert):
    X, y = make_data()
    assert_same_fit(model, (X, y), (convert(X), y))


def test_booleans_equal_zeros_and_ones(model):
    X, y = make_data()
    assert_same_fit(model, (np.sign(X), y), (X > 0, y))


@each_shape
@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_matrix])
def test_sparse_equals_dense(model, shape, container):
    X, y = make_data(*shape)
    X[:, 2] += 1e3  # a column that is stored in full
    stored = container(X)
    assert_same_fit(model, (X, y), (stored, y))
    assert_array_equal(stored.toarray(), X)


@pytest.mark.parametrize("shape", [(60_000, 200), (150, 80_000)])
@pytest.mark.parametrize("norm", [2, np.inf])
def test_sparse_input_is_never_densified_whole(shape, norm):
    rng = np.random.default_rng(0)
    X = sparse.random(*shape, density=0.005, format="csr", random_state=rng)
    y = X @ rng.normal(size=shape[1]) + rng.normal(size=shape[0])
    tracemalloc.start()
    model = AdversarialRegressor(0.003 if norm == 2 else 0.002, norm=norm).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.coef_.any()
    assert peak < 0.5 * 8 * shape[0] * shape[1]


def test_data_frames_equal_arrays(model):
    (X, y), names = make_data(), list("abcdef")
    frame = pd.DataFrame(X, columns=names).astype({"a": "Int64", "b": "Float64"})
    assert_same_fit(model, (X, y), (frame, pd.Series(y).astype("Float64")))
    assert_same_fit(model, (X, y), (pl.DataFrame(X, schema=names), pl.Series(y).fill_nan(None)))
    assert list(model.fit(frame, y).feature_names_in_) == names


@each_shape
def test_zero_weight_excludes_the_row(model, shape):
    X, y = make_data(*shape)
    weight = (np.arange(len(y)) % 4).astype(float)
    assert_same_fit(model, (X, y, weight), (X[weight > 0], y[weight > 0], weight[weight > 0]))


@each_shape
@pytest.mark.parametrize("model", MODELS[:2])
def test_integer_weights_repeat_rows_and_unlabeled_rows_are_skipped(model, shape):
    X, y = make_data(*shape)
    counts = np.arange(len(y)) % 3
    rows = np.repeat(np.arange(len(y)), counts * ~np.isnan(y))
    assert_same_fit(model, (X, y, counts), (X[rows], y[rows]))


def test_without_a_penalty_the_scale_of_the_weights_does_not_matter():
    X, y = make_data()
    assert_same_fit(MODELS[0], (X, y), (X, y, np.full(len(y), 1e11)))


@each_shape
def test_several_targets_equal_separate_fits(model, shape):
    X, y = make_data(*shape)
    Y = np.column_stack([y, np.roll(y, 1) + X[:, 0], X[:, 1] - y])
    joint = clone(model).fit(X, Y)
    for target in range(3):
        model.fit(X, Y[:, target])
        for name in ("coef_", "intercept_", "epsilon_max_"):
            assert_allclose(getattr(joint, name)[target], getattr(model, name), atol=1e-7)
    assert adversarial_path(X, Y, [0, 0.1]).coefs.shape == (3, 2, shape[1])


def test_read_only_inputs_are_accepted(model):
    X, y = make_data()
    weight = np.linspace(0, 2, len(y))
    for array in (X, y, weight):
        array.flags.writeable = False
    assert model.fit(X, y, weight).dual_gap_ <= 1e-8


@pytest.mark.parametrize(
    "option",
    [
        {"epsilon": -1},
        {"epsilon": np.nan},
        {"norm": 1},
        {"norm": "inf"},
        {"ridge_alpha": -1},
        {"fit_intercept": "yes"},
        {"tol": 0},
        {"max_iter": 0},
        {"n_threads": 0},
    ],
)
def test_error_names_the_invalid_parameter(model, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        model.set_params(**option).fit(*make_data())
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize("row", [0, 1], ids=["unlabeled", "labeled"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_x_must_be_finite(model, row, container, value, cause):
    X, y = make_data()
    X[row, 0] = value
    with pytest.raises(ValueError, match=f"X contains {cause}"):
        model.fit(container(X), y)


def test_unsupported_data_raises_value_error(model):
    X, y = make_data()
    with pytest.raises(ValueError, match="LabeledKFold"):
        model.fit(X, y * np.nan)
    for scale in (1e200, 1e-170):
        with pytest.raises(ValueError, match=r"overflows|beyond 1e±45"):
            model.fit(X * scale, y)
    with pytest.raises(ValueError, match="Dask"):
        model.fit(da.from_array(X), da.from_array(y))


def test_pickles_name_public_paths(model):
    X, y = make_data()
    for result in (adversarial_path(X, y, [0.1]), model.fit(X, y)):
        assert b"fastadv._" not in pickle.dumps(result)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def test_concurrent_fits_agree_and_restore_blas_limits(model):
    data, before = make_data(12_000, 50), threadpool_info()
    serial_coef = clone(model).set_params(n_threads=1).fit(*data).coef_
    with ThreadPoolExecutor(3) as executor:
        for fitted in executor.map(
            lambda count: clone(model).set_params(n_threads=count).fit(*data), [2, 1, 2]
        ):
            assert_allclose(fitted.coef_, serial_coef, atol=1e-9)
    assert threadpool_info() == before


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_fits_again(model):
    data = make_data(12_000, 50)
    expected = model.fit(*data).coef_
    with multiprocessing.get_context("fork").Pool(1) as executor:
        assert_allclose(executor.apply_async(model.fit, data).get(60).coef_, expected, atol=1e-9)


def test_verbose_shows_progress(capsys):
    adversarial_path(*make_data(), [0.1, 0.2], verbose=True)
    assert "2/2" in capsys.readouterr().err
