"""Groups of dates or durations whose partitions differ in time unit."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import make_data

from fastadv import cv_path
from fastadv._data.dask import metadata

X, y = make_data(120, 2)
DAYS = np.arange(120) % 5
UNITS = ["ns", "us", "ms"]
ROW_INDICES = np.split(np.arange(120), len(UNITS))


def assert_groups_equal_days(X_dask, y_dask, groups):
    with dask.config.set(scheduler="synchronous"):
        path = cv_path(X_dask, y_dask, [1], [0.1], groups=groups)
    expected = cv_path(X, y, [1], [0.1], groups=DAYS)
    assert_allclose([path.loss, path.std_error], [expected.loss, expected.std_error], rtol=1e-9)


@pytest.mark.parametrize(
    "times",
    [pd.to_datetime(DAYS, unit="D"), pd.to_datetime(DAYS, unit="D", utc=True), pd.to_timedelta(DAYS, "D")],
    ids=["naive", "utc", "duration"],
)
def test_parquet_files_with_different_time_units(tmp_path, times):
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(y=y)
    for index, (unit, rows) in enumerate(zip(UNITS, ROW_INDICES, strict=True)):
        frame.assign(day=times.as_unit(unit)).iloc[rows].to_parquet(tmp_path / f"{index}.parquet")
    frame = dd.read_parquet(tmp_path)
    assert_groups_equal_days(frame[["a", "b"]], frame.y, frame.day)


@pytest.mark.parametrize("is_hashed", [False, True])
def test_array_chunks_with_different_time_units(monkeypatch, is_hashed):
    if is_hashed:
        monkeypatch.setattr(metadata, "_MAX_CATEGORIES", 2)
    dates = DAYS.astype("datetime64[D]")
    graph = {
        ("dates", index): dates[rows].astype(f"datetime64[{unit}]")
        for index, (unit, rows) in enumerate(zip(UNITS, ROW_INDICES, strict=True))
    }
    groups = da.Array(graph, "dates", ((40, 40, 40),), dtype="datetime64[ns]")
    assert_groups_equal_days(da.from_array(X, (60, 2)), y, groups)
