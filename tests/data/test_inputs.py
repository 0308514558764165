"""Every supported container gives the result of a float64 array, and invalid input raises a clear error."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from reference import make_data
from scipy import sparse
from sklearn.exceptions import UndefinedMetricWarning

from fastadv import TwoStageRegressor, TwoStageRegressorCV, cv_path
from fastadv._linalg import kernel
from fastadv._validation.arrays import to_numeric_array


def make_read_only(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


def make_unaligned(X):
    records = np.zeros(len(X), dtype=[("flag", "u1"), ("values", "f8", X.shape[1])])
    records["values"] = X
    return records["values"]


def make_csr_with_duplicates(X):
    half = sparse.csr_array(X / 2)
    return sparse.csr_array((half.data.repeat(2), half.indices.repeat(2), half.indptr * 2), shape=X.shape)


TABLES = {
    "float32": np.float32,
    "float16": np.float16,
    "integer": np.int64,
    "unsigned": np.uint8,
    "boolean": np.bool_,
    "object": lambda X: X.astype(object),
    "big-endian": lambda X: X.astype(">f8"),
    "lists": np.ndarray.tolist,
    "Fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": make_unaligned,
    "read-only": make_read_only,
    "masked": np.ma.masked_invalid,
    "CSR array": sparse.csr_array,
    "CSC matrix": sparse.csc_matrix,
    "boolean COO": lambda X: sparse.coo_array(X > 0),
    "duplicate entries": make_csr_with_duplicates,
    "pandas": pd.DataFrame,
    "nullable": lambda X: pd.DataFrame(X).astype("Float64").astype({0: "Int8", 1: "boolean", 2: bool}),
    "Arrow": lambda X: pd.DataFrame(X).astype("float64[pyarrow]"),
    "mixed pandas": lambda X: pd.DataFrame(X).astype({0: bool, 1: "uint8", 2: "float32"}),
    "category": lambda X: pd.DataFrame(X).astype({0: "category"}),
    "sparse pandas": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
    "pandas that omits ones": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 1)),
    "xarray": xr.DataArray,
    "Arrow table": lambda X: pa.table({str(k): column for k, column in enumerate(X.T)}),
    "Polars floats": lambda X: pl.DataFrame(X, orient="row"),
    "Polars": lambda X: pl.DataFrame(X, orient="row").with_columns(pl.nth(0).cast(pl.Boolean)),
}


@pytest.mark.parametrize("shape", [(2500, 6), (20, 45)])
@pytest.mark.parametrize("kind", TABLES)
def test_containers_match_float64_array(kind, shape, each_blocking):
    rng = np.random.default_rng(0)
    X = (rng.random(shape) < np.linspace(0.8, 0.03, shape[1])).astype(float)
    y = X @ rng.normal(size=shape[1]) + rng.normal(size=len(X)) / 4
    y[::4] = np.nan
    table, weight = TABLES[kind](X), make_read_only(rng.integers(1, 4, len(y)))
    expected, model = (TwoStageRegressorCV(0.01).fit(T, make_read_only(y), weight) for T in (X, table))
    assert_allclose(model.coef_, expected.coef_, rtol=1e-9, atol=1e-13)
    assert_allclose(model.cv_loss_, expected.cv_loss_, rtol=1e-9)
    assert_allclose(model.predict(table), expected.predict(X), rtol=1e-9)
    assert_allclose(model.score(table, y), expected.score(X, y), rtol=1e-9)


LABELS = {
    "None": lambda y: [None if np.isnan(value) else value for value in y],
    "pd.NA": lambda y: [pd.NA if np.isnan(value) else value for value in y],
    "Int64": lambda y: pd.Series(y).astype("Int64"),
    "Float32": lambda y: pd.Series(y).astype("Float32"),
    "object series": lambda y: pd.Series(y).astype("Int64").astype(object),
    "Polars": lambda y: pl.Series(y).fill_nan(None).cast(pl.Int32),
    "xarray": xr.DataArray,
    "Arrow": lambda y: pa.array(y, from_pandas=True).cast("int32"),
    "masked": lambda y: np.ma.array(np.nan_to_num(y).astype(int), mask=np.isnan(y)),
}


@pytest.mark.parametrize("kind", LABELS)
def test_missing_label_markers_match_nan(kind):
    X, y = make_data(30, 3, unlabeled=10)
    expected, model = (
        TwoStageRegressorCV(0.1).fit(X, labels) for labels in (y.round(), LABELS[kind](y.round()))
    )
    assert model.n_labeled_ == 30
    assert_allclose(model.coef_, expected.coef_)


@pytest.mark.parametrize("frame", [lambda data: pd.DataFrame(data).convert_dtypes(), pl.DataFrame])
def test_frames_keep_feature_names(frame):
    X, y = make_data(30, 2, unlabeled=4)
    model = TwoStageRegressor(0.1).fit(frame({"a": X[:, 0], "b": X[:, 1]}), frame({"u": y, "v": -y}))
    assert list(model.feature_names_in_) == ["a", "b"]
    assert_allclose(model.coef_[1], -TwoStageRegressor(0.1).fit(X, y).coef_)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame({"b": X[:, 1], "a": X[:, 0]}))
    with pytest.raises(ValueError, match="X contains NaN"):
        model.predict(frame({"a": [1, None], "b": [1, 2]}))


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("scale", [1, 1e5])
def test_wide_data_in_many_column_blocks(monkeypatch, container, scale):
    X, y = make_data(50, 200, unlabeled=5)
    X[np.random.default_rng(0).random(X.shape) > np.linspace(1, 0, 200) ** 4] = 0
    X[:, 0] *= scale
    X[1] = X[0]
    weight = np.linspace(1, 3, 55)
    expected = TwoStageRegressorCV(0.01, [1e-3]).fit(X, y, weight)
    monkeypatch.setattr(kernel, "LARGE_BLOCK_ENTRIES", 200)
    model = TwoStageRegressorCV(0.01, [1e-3]).fit(container(X), y, weight)
    assert_allclose(model.predict(X), expected.predict(X), rtol=1e-8)
    assert_allclose(model.best_loss_, expected.best_loss_, rtol=1e-8)


def replace_entries(array, index, value):
    array = np.array(array, dtype=float)
    array[index] = value
    return array


@pytest.mark.parametrize("shape", [(40, 3), (8, 3), (6, 20)])
@pytest.mark.parametrize("covariance", ["empirical", "identity"])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("row", ["labeled", "zero weight", "unlabeled"])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_x_must_be_finite(shape, covariance, container, row, value, cause):
    X, y = make_data(*shape, unlabeled=2)
    model = TwoStageRegressor(0.01, covariance=covariance).fit(X, y)
    invalid_X = container(
        replace_entries(X, ({"labeled": 2, "zero weight": 0, "unlabeled": -1}[row], 1), value)
    )
    for call in (
        lambda: model.fit(invalid_X, y, np.arange(len(y))),
        lambda: model.predict(invalid_X),
        lambda: model.score(invalid_X, y),
    ):
        with pytest.raises(ValueError, match=f"X contains {cause}"):
            call()


X, y = make_data(20, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[:, 0]}, "2D array"),
        ({"X": iter(X)}, "X is an iterator"),
        ({"X": (row for row in X)}, r"X is an iterator \(generator\)"),
        ({"y": map(float, y)}, "y is an iterator"),
        ({"X": pl.DataFrame(X).lazy()}, "X is a lazy LazyFrame"),
        ({"X": pd.DataFrame(X).assign(city="Oslo")}, "Column 'city' of X must hold numbers"),
        ({"X": pd.DataFrame(X).assign(z=1j)}, "Complex data not supported"),
        ({"X": X * 1e200}, "overflows"),
        ({"X": X * 1e100}, "change its units"),
        ({"y": y * 1e-100}, "change its units"),
        ({"y": y[1:]}, "y has 19 rows, but X has 20"),
        ({"y": y[:, None, None]}, "y must have shape"),
        ({"y": replace_entries(y, 0, np.inf)}, "y contains infinity"),
        ({"y": y * np.nan}, "y has no labeled row.*LabeledKFold"),
        ({"y": replace_entries(y, slice(1, None), np.nan)}, "y has too few labeled rows"),
        ({"sample_weight": -np.ones(20)}, "sample_weight must be finite and not negative"),
        ({"sample_weight": replace_entries(y**2, 0, np.nan)}, "sample_weight must be finite"),
        ({"sample_weight": np.ones(3)}, "sample_weight has 3 rows"),
        ({"sample_weight": np.zeros(20)}, "sample_weight of zero"),
        ({"epsilons": [-0.1]}, "epsilons must"),
        ({"ridge_alphas": []}, "ridge_alphas must"),
        ({"ridge_alphas": [np.inf]}, "ridge_alphas must"),
        ({"noise_var": -1}, "noise_var must"),
        ({"covariance": "full"}, "covariance must be 'empirical'"),
        ({"covariance": np.eye(2)}, r"covariance must .* \(3, 3\)"),
        ({"covariance": np.tri(3)}, "covariance must be symmetric"),
        ({"covariance": 2 - np.eye(3)}, "covariance must be positive semi-definite"),
        ({"covariance": -np.eye(3)}, "covariance must be positive semi-definite"),
        ({"covariance": np.eye(3) * np.nan}, "covariance contains NaN"),
        ({"method": "fast"}, "method must"),
        ({"method": "shortcut"}, "needs a given covariance"),
        ({"method": "shortcut", "covariance": "identity", "cv": 3}, "no cv or groups"),
        ({"cv": 1}, "cv must"),
        ({"cv": 21}, "too few labeled rows for cv=21"),
        ({"groups": np.zeros(20)}, "groups has 1 group"),
        ({"groups": np.arange(5)}, "groups must have shape"),
        ({"groups": ["a", "b", "c", None] * 5}, "groups is missing for 5 row.*row 3"),
        ({"groups": pd.array([1, 2, 3, None] * 5)}, "groups is missing"),
        ({"groups": [1.0, 2.0, 3.0, np.nan] * 5}, "groups is missing"),
        ({"fit_intercept": "no"}, "fit_intercept must"),
        ({"n_threads": 0}, "n_threads must"),
    ],
)
def test_invalid_input_raises_descriptive_error(change, message):
    with pytest.raises(ValueError, match=message):
        cv_path(**{"X": X, "y": y, "ridge_alphas": [1], "epsilons": [0.1]} | change)


@pytest.mark.parametrize(
    ("estimator", "name"),
    [
        *[(TwoStageRegressor, name) for name in ("epsilon", "ridge_alpha", "noise_var")],
        *[(TwoStageRegressorCV, name) for name in ("epsilon", "ridge_alphas", "max_clean_cost", "noise_var")],
    ],
)
@pytest.mark.parametrize("value", [-1, np.nan, "large"])
def test_invalid_parameters_raise_value_error(estimator, name, value):
    with pytest.raises(ValueError, match=name):
        estimator(**{"epsilon": 0.1, name: value}).fit(X, y)


def test_failed_fit_keeps_previous_model():
    model = TwoStageRegressor(0.1).fit(X, y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(np.full((20, 5), np.nan), y)
    assert (model.predict(X) == expected).all()


DAYS = np.arange(20).astype("timedelta64[D]").astype("timedelta64[us]")
DATES = pd.Series(np.datetime64("2020-01-01", "us") + DAYS)
TIMES = {
    "dates": DATES,
    "NaT": DATES.where(DATES.index > 0),
    "time zone": DATES.dt.tz_localize("UTC"),
    "periods": DATES.dt.to_period("D"),
    "category": DATES.astype("category"),
    "objects": DATES.dt.date,
    "NumPy scalars": pd.Series(list(DAYS), dtype=object),
    "on Arrow": DATES.astype("timestamp[us][pyarrow]"),
    "durations": pd.Series(DAYS),
    "Polars durations": pl.Series(DAYS).scatter(0, None),
    "Polars dates": pl.Series(DATES).dt.date(),
    "Polars times": pl.Series(DATES).dt.time(),
}


@pytest.mark.parametrize("kind", TIMES)
def test_error_for_dates_and_durations_names_the_column(kind):
    column = TIMES[kind]
    frame = pd.DataFrame if isinstance(column, pd.Series) else pl.DataFrame
    model = TwoStageRegressor(0.1).fit(frame({"a": X[:, 0], "when": X[:, 1]}), y)
    for call in (lambda table: model.fit(table, y), model.predict):
        with pytest.raises(ValueError, match="Column 'when' of X holds dates or durations"):
            call(frame({"a": X[:, 0], "when": column}))
    for labels in (column, column.to_numpy(), np.ma.array(column.to_numpy(), mask=np.arange(20) == 3)):
        with pytest.raises(ValueError, match="y holds dates or durations"):
            model.fit(X, labels)


def test_frame_conversion_avoids_copies_and_upcasts():
    assert np.shares_memory(to_numeric_array(pd.DataFrame(X, copy=False), "X"), X)
    for frame in (pd.DataFrame, pl.DataFrame):
        assert to_numeric_array(frame({"a": np.float32(y), "b": y > 0}), "X").dtype == np.float32


def test_one_labeled_row_has_no_score():
    model = TwoStageRegressor(0.1).fit(X, y)
    for rows, labels in [(X[:1], y[:1]), (X, replace_entries(y, slice(1, None), np.nan))]:
        with pytest.warns(UndefinedMetricWarning, match="less than two samples"):
            assert np.isnan(model.score(rows, labels))
