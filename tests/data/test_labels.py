"""Classes, groups and covariance matrices are read identically from every container."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastadv import LabeledKFold
from fastadv._estimators.inputs import check_covariance
from fastadv._validation.labels import factorize

COLUMNS = {
    "None": list,
    "NaN": lambda values: [np.nan if value is None else value for value in values],
    "pd.NA": lambda values: np.array([pd.NA if value is None else value for value in values]),
    "nullable": lambda values: pd.Series(pd.array(values)),
    "category": lambda values: pd.Series(pd.array(values)).astype("category"),
    "pandas on Arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
    "Polars": pl.Series,
    "Arrow": pa.array,
    "masked": lambda values: np.ma.array(
        [values[0] if value is None else value for value in values], mask=[value is None for value in values]
    ),
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize(("low", "high"), [("a", "nan"), (False, True), (2**60, 2**60 + 1), (-1.0, 0.5)])
def test_missing_entries_and_distinct_values(kind, low, high):
    column = COLUMNS[kind]([high, None, low, high, None])
    values, codes = factorize(column)
    assert values.tolist() == [low, high] and type(values.tolist()[0]) is type(low)
    assert codes.tolist() == [1, -1, 0, 1, -1]
    assert [test.tolist() for _, test in LabeledKFold(3).split(np.zeros((5, 1)), column)] == [[0], [2], [3]]


@pytest.mark.parametrize("container", [np.array, pd.Series, pl.Series])
def test_dates_can_be_groups(container):
    days = np.array(["2020-01-02", "NaT", "2020-01-01"], dtype="datetime64[us]")
    assert factorize(container(days))[1].tolist() == [1, -1, 0]


def test_mixed_types_raise_value_error():
    with pytest.raises(ValueError, match="groups must hold values of one kind"):
        factorize([1, "1"], "groups")


FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 5)) * [1, 2, 3, 4, 5], columns=list("abcde"))
EXPECTED = np.cov(FRAME.to_numpy()[:, :4].T)


@pytest.mark.parametrize(
    "covariance",
    [
        FRAME[list("cdab")].cov(),
        FRAME.cov(),
        FRAME.cov().loc[list("badc"), list("cdab")],
        FRAME[list("cdab")].cov().reset_index(drop=True),
        pl.from_pandas(FRAME[list("cdab")].cov()),
        pd.DataFrame(EXPECTED),
        pl.DataFrame(EXPECTED),
        EXPECTED.tolist(),
    ],
)
def test_a_covariance_is_matched_by_its_labels(covariance):
    assert_allclose(check_covariance(covariance, 4, list("abcd")), EXPECTED)


def test_a_covariance_for_an_x_without_names():
    numbered = pd.DataFrame(EXPECTED).iloc[[2, 0, 1, 3], ::-1]
    assert_array_equal(check_covariance(numbered, 4, None), EXPECTED)
    assert_allclose(check_covariance(FRAME[list("abcd")].cov(), 4, None), EXPECTED)
    assert check_covariance(numbered.astype("float32"), 4, None).dtype == np.float32


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        (FRAME[list("abce")].cov(), "no column 'd'"),
        (FRAME.cov().loc[list("abce"), list("abcd")], "no row 'd'"),
        (FRAME[list("abcdd")].cov(), "'d' is repeated"),
        (np.ma.masked_less(EXPECTED, 0), "covariance contains NaN"),
        (np.eye(3), r"shape \(4, 4\), got shape \(3, 3\)"),
        ("full", "got 'full'"),
    ],
)
def test_mismatched_covariance_raises_value_error(covariance, message):
    with pytest.raises(ValueError, match=message):
        check_covariance(covariance, 4, list("abcd"))
