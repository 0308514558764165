"""Column labels and row labels are checked for the data frames of every library."""

import io
import pickle
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold

import fastadv
from fastadv import LabeledKFold, TwoStageRegressor, TwoStageRegressorCV, cv_path, metrics
from fastadv._validation.arrays import to_numeric_array
from fastadv._validation.labels import factorize, factorize_classes

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
y = X @ [3.0, 0.0, -1.0] + 0.1 * rng.normal(size=40)
SHUFFLE = rng.permutation(40)
EXPECTED = TwoStageRegressor(0.1).fit(X, y).predict(X)

LABELS = {
    "integers": [1100, 1102, 1104],
    "floats": [1100.5, 1102.0, 1103.5],
    "default": range(3),
    "dates": pd.date_range("2020-01-01", periods=3),
    "two levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "bins": pd.interval_range(0, 3),
}


@pytest.mark.parametrize("kind", LABELS)
def test_reordered_non_string_columns_raise_value_error(kind):
    frame = pd.DataFrame(X, columns=LABELS[kind])
    pickled = pickle.dumps(TwoStageRegressor(0.1).fit(frame, y))
    assert b"pandas" not in pickled
    model = pickle.loads(pickled)
    assert_allclose(model.predict(frame), EXPECTED)
    assert_allclose(model.predict(X), EXPECTED)
    assert_allclose(model.predict(pd.DataFrame(X)), EXPECTED)
    reordered = frame.iloc[:, ::-1]
    with pytest.raises(ValueError, match="columns of X are in another order"):
        model.predict(reordered)
    with pytest.raises(ValueError, match="columns of X are in another order"):
        model.score(reordered, y)
    with pytest.raises(ValueError, match="columns of X are in another order"):
        metrics.adversarial_mse(model, reordered, y, 0.1)


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_numbered_columns_after_a_csv_file_and_in_dask():
    frame = pd.DataFrame(X, columns=[1100.0, 1102.0, 1104.0])
    model = TwoStageRegressor(0.1).fit(frame, y)
    read = pd.read_csv(io.StringIO(frame.to_csv(index=False)))
    assert_allclose(model.predict(read), EXPECTED)
    assert_allclose(model.predict(frame.rename(columns=int)), EXPECTED)
    for reordered in (read.iloc[:, ::-1], dd.from_pandas(frame.iloc[:, ::-1])):
        with pytest.raises(ValueError, match="another order"):
            model.predict(reordered)


def test_different_numeric_labels_raise_unless_fit_had_no_labels():
    first = pd.DataFrame(X, columns=[1100, 1102, 1104])
    second = pd.DataFrame(X, columns=[1100, 1104, 1106])
    model = TwoStageRegressor(0.1).fit(first, y)
    with pytest.raises(ValueError, match="position 1 has 1104, and had 1102"):
        model.predict(second)
    for unnamed in (X, pd.DataFrame(X)):
        assert_allclose(model.fit(unnamed, y).predict(second), EXPECTED)


@pytest.mark.parametrize("container", [pa.table, pa.record_batch])
def test_arrow_feature_names_are_checked(container):
    table = container(dict(zip("abc", X.T, strict=True)))
    model = TwoStageRegressor(0.1).fit(table, y)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert_allclose(model.predict(table), EXPECTED)
    with pytest.raises(ValueError, match="same order"):
        model.predict(table.select(["c", "b", "a"]))


@pytest.mark.parametrize("container", [pa.table, pa.record_batch, pl.DataFrame])
def test_target_frame_with_different_missing_values(container):
    targets = np.column_stack([y, -y])
    targets[:5, 1] = np.nan
    table = container({"first": y, "second": [None] * 5 + list(-y[5:])})
    model = TwoStageRegressorCV(0.1, cv=KFold(3))
    assert_allclose(model.fit(X, table).predict(X), model.fit(X, targets).predict(X))


@pytest.mark.parametrize("container", [pa.table, pa.record_batch, pl.DataFrame, pd.DataFrame])
def test_factorize_accepts_a_frame(container):
    classes, codes = factorize(container({"label": ["b", None, "a"]}))
    assert classes.tolist() == ["a", "b"]
    assert codes.tolist() == [[1], [-1], [0]]


INDEXES = {
    "default": pd.RangeIndex(40),
    "text": pd.Index([f"row {k}" for k in range(40)]),
    "dates": pd.date_range("2020-01-01", periods=40),
    "repeated": pd.Index(np.arange(40) // 4),
    "with NaN": pd.Index([np.nan, *range(39)]),
    "two levels": pd.MultiIndex.from_product([range(8), list("abcde")]),
}


@pytest.mark.parametrize("kind", INDEXES)
@pytest.mark.parametrize("name", ["y", "sample_weight", "groups"])
def test_permuted_index_raises_value_error(kind, name):
    table = pd.DataFrame({"y": y, "sample_weight": 1.0, "groups": np.arange(40) % 5}, index=INDEXES[kind])
    columns = dict(table.items()) | {name: table[name].iloc[SHUFFLE]}
    with pytest.raises(ValueError, match=f"index of {name} is the index of X in another order"):
        TwoStageRegressorCV(0.1).fit(pd.DataFrame(X, index=table.index), **columns)


@pytest.mark.parametrize(
    "call",
    [
        fastadv.AdversarialRegressor(0.1).fit,
        fastadv.PseudoLabelRegressor(0.1).fit,
        TwoStageRegressor(0.1).fit(X, y).score,
        lambda X, y: cv_path(X, y, epsilons=[0.1], ridge_alphas=[1.0]),
        lambda X, y: list(LabeledKFold().split(X, y)),
    ],
)
def test_every_call_checks_the_index(call):
    with pytest.raises(ValueError, match="index of y"):
        call(pd.DataFrame(X), pd.DataFrame(y).iloc[SHUFFLE])


@pytest.mark.parametrize(
    "index",
    [SHUFFLE.astype(float), pd.Index(SHUFFLE, dtype="Int32"), SHUFFLE + 1, INDEXES["two levels"]],
)
def test_an_index_that_is_equal_or_unrelated_is_paired_by_position(index):
    model = TwoStageRegressor(0.1).fit(pd.DataFrame(X, index=SHUFFLE), pd.Series(y, index=index))
    assert_allclose(model.predict(X), EXPECTED)


@pytest.mark.parametrize("n_partitions", [None, 2, 3])
def test_dask_frame_index_order_is_checked(n_partitions):
    def to_container(series):
        return series if n_partitions is None else dd.from_pandas(series, n_partitions, sort=False)

    dask_frame = dd.from_pandas(pd.DataFrame(X), 2)
    assert_allclose(TwoStageRegressor(0.1).fit(dask_frame, to_container(pd.Series(y))).predict(X), EXPECTED)
    with pytest.raises(ValueError, match="index of y"):
        TwoStageRegressor(0.1).fit(dask_frame, to_container(pd.Series(y).iloc[SHUFFLE]))


@pytest.mark.parametrize(
    "container",
    [
        list,
        np.array,
        lambda values: np.array(values, dtype="T"),
        pd.Series,
        pd.Categorical,
        pl.Series,
        lambda values: pl.Series(values, dtype=pl.Categorical),
        pa.array,
        lambda values: pa.array(values).dictionary_encode(),
    ],
)
def test_a_blank_label_is_missing(container):
    classes, codes = factorize(container(["yes", "", "no", " \t", "\N{NO-BREAK SPACE}"]))
    assert classes.tolist() == ["no", "yes"]
    assert codes.tolist() == [1, -1, 0, -1, -1]


@pytest.mark.parametrize(
    "container",
    [
        lambda column: column,
        lambda column: column.chunk(0),
        lambda column: pa.table({"y": column}),
        lambda column: pd.Series(pd.arrays.ArrowExtensionArray(column)),
    ],
)
def test_a_null_in_an_arrow_dictionary_is_missing(container):
    for values in (["b", None, "a"], [2**60 + 1, None, 2**60]):
        classes, codes = factorize(container(pa.chunked_array([values]).dictionary_encode()))
        assert classes.tolist() == [values[2], values[0]]
        assert codes.ravel().tolist() == [1, -1, 0]
    numbers = to_numeric_array(container(pa.chunked_array([[2.0, None, 1.0]]).dictionary_encode()), "y")
    assert_allclose(numbers.ravel(), [2, np.nan, 1])


def test_empty_cells_read_by_arrow_are_unlabeled_rows():
    text = pd.DataFrame({"x": X[:, 0], "label": np.where(y > 0, "yes", "no")})
    text.loc[20:, "label"] = None
    table = pyarrow.csv.read_csv(io.BytesIO(text.to_csv(index=False).encode()))
    model = fastadv.AdversarialClassifier(0.1).fit(X, table["label"])
    assert model.classes_.tolist() == ["no", "yes"]
    assert_allclose(model.coef_, fastadv.AdversarialClassifier(0.1).fit(X[:20], y[:20] > 0).coef_)


def test_blank_text_among_numbers_is_an_unlabeled_row():
    text = ["", " ", *map(str, y[2:])]
    numbers = [np.nan, np.nan, *y[2:]]
    model = TwoStageRegressor(0.1)
    assert_allclose(model.fit(X, pa.array(text)).predict(X), model.fit(X, numbers).predict(X))


def test_warning_lists_classes_that_differ_in_case():
    with pytest.warns(UserWarning, match="'No' and 'no'; 'YES' and 'yes'") as caught:
        classes, _ = factorize_classes(["yes", "no", "YES", "No", "maybe"])
    assert len(classes) == 5
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="'yes' and 'YES'"):
        factorize_classes(["YES", "no"], known_classes=np.array(["no", "yes"]))


@pytest.mark.parametrize("container", [list, pd.Series, pl.Series, pa.array])
def test_decimals_are_classes_only_if_integral(container):
    classes, codes = factorize_classes(container([Decimal("1.0"), None, Decimal("0.0")]))
    assert classes.tolist() == [0, 1]
    assert codes.tolist() == [1, -1, 0]
    with pytest.raises(ValueError, match=r"continuous or infinite, with values such as 2\.5"):
        factorize_classes(container([Decimal("1.0"), Decimal("2.5")]))
