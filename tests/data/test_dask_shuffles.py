"""After a shuffle, Dask inputs are either paired row by row or rejected."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

from fastadv import TwoStageRegressor, cv_path, metrics

rng = np.random.default_rng(0)
COLUMNS = list("abc")
X = rng.normal(size=(240, 3))
FRAME = pd.DataFrame(X, columns=COLUMNS).assign(y=X.sum(axis=1), id=rng.permutation(240))
SHUFFLE_ERROR = r"do not come from the same shuffles.*persist"


def fit_model(X, y, sample_weight=None):
    return TwoStageRegressor(0.01, ridge_alpha=1.0, noise_var=1.0).fit(X, y, sample_weight)


EXPECTED = fit_model(FRAME[COLUMNS], FRAME.y)


@pytest.fixture(scope="module")
def client():
    options = {
        "processes": False,
        "n_workers": 1,
        "threads_per_worker": 1,
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(params=["disk", "tasks", "p2p"])
def each_shuffle_method(request):
    scheduler = request.getfixturevalue("client") if request.param == "p2p" else "synchronous"
    with dask.config.set({"dataframe.shuffle.method": request.param, "scheduler": scheduler}):
        yield


@pytest.fixture(scope="module")
def parquet_frame(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(FRAME, 6).to_parquet(directory)
    return dd.read_parquet(directory)


def merge_labels(frame, broadcast):
    labels = dd.from_pandas(FRAME[["id", "y"]], 2)
    return frame.drop(columns="y").merge(labels, on="id", broadcast=broadcast)


SHUFFLES = {
    "drop_duplicates": lambda frame: frame.drop_duplicates("id"),
    "set_index": lambda frame: frame.assign(key=frame.id // 50).set_index("key"),
    "sort_values": lambda frame: frame.assign(key=frame.id // 50).sort_values("key"),
    "hash join": lambda frame: merge_labels(frame, broadcast=False),
    "broadcast join": lambda frame: merge_labels(frame, broadcast=True),
    "groupby": lambda frame: frame.groupby("id").mean(),
    "partitioned right table": lambda frame: dd.from_pandas(FRAME[["id"]], 1).merge(frame, on="id"),
    "sort of one partition": lambda frame: frame.repartition(npartitions=1).sort_values("id"),
}


@pytest.mark.usefixtures("each_shuffle_method")
@pytest.mark.parametrize(
    ("each_shuffle_method", "shuffle"),
    [
        ("disk", "sort_values"),
        ("disk", "broadcast join"),
        ("tasks", "drop_duplicates"),
        ("tasks", "set_index"),
        ("p2p", "set_index"),
        ("p2p", "hash join"),
        ("disk", "groupby"),
        ("disk", "partitioned right table"),
        ("disk", "sort of one partition"),
    ],
    indirect=["each_shuffle_method"],
)
def test_only_inputs_from_the_same_shuffle_are_paired(parquet_frame, shuffle):
    frame = SHUFFLES[shuffle](parquet_frame)
    assert_allclose(fit_model(frame[COLUMNS], frame.y).coef_, EXPECTED.coef_, rtol=1e-9)
    labels = frame.y.values
    for inputs in [
        (frame[COLUMNS].values, labels),
        (frame[COLUMNS], labels),
        (frame[COLUMNS], FRAME.y.to_numpy()),
        (frame[COLUMNS], frame.y, np.ones(240)),
        (da.from_array(X), labels),
    ]:
        with pytest.raises(ValueError, match=SHUFFLE_ERROR):
            fit_model(*inputs)


@pytest.mark.usefixtures("each_shuffle_method")
def test_series_from_another_shuffle_raises_value_error(parquet_frame):
    frame, other = (parquet_frame.shuffle(key, ignore_index=True) for key in ("id", "a"))
    with pytest.raises(ValueError, match=SHUFFLE_ERROR):
        fit_model(frame[COLUMNS], other.y)
    with pytest.raises(ValueError, match=SHUFFLE_ERROR):
        metrics.adversarial_mse(EXPECTED, frame[COLUMNS], other.y, 0.1)
    with pytest.raises(ValueError, match=f"X and groups {SHUFFLE_ERROR}"):
        cv_path(frame[COLUMNS], frame.y, [1], [0.1], cv=2, groups=other.id)


@pytest.mark.parametrize("how", ["left", "inner"])
def test_a_join_with_a_lookup_table_keeps_the_row_order(parquet_frame, how):
    frame = parquet_frame.drop(columns="y").merge(FRAME[["id", "y"]].sort_values("id"), on="id", how=how)
    for labels in (frame.y.values, FRAME.y.to_numpy()):
        assert_allclose(fit_model(frame[COLUMNS].values, labels).coef_, EXPECTED.coef_, rtol=1e-9)


def test_slices_of_one_array_and_persisted_frames_are_paired(parquet_frame):
    frame = parquet_frame.drop_duplicates("id")
    array = frame[[*COLUMNS, "y"]].values
    assert_allclose(fit_model(array[:, :3], array[:, 3]).coef_, EXPECTED.coef_, rtol=1e-9)
    frame = frame.persist()
    assert_allclose(fit_model(frame[COLUMNS].values, frame.y.values).coef_, EXPECTED.coef_, rtol=1e-9)


def test_array_indexing_and_rechunking_keep_the_row_order(client):
    order = FRAME.id.to_numpy()
    labels = FRAME.y.to_numpy()[order] + np.arange(240) / 100
    array = da.from_array(X, (120, 3))[order].rechunk((80, 3), method="p2p")
    with dask.config.set(scheduler=client):
        path = cv_path(array, labels, [1], [0.1], cv=2)
    assert_allclose(path.loss, cv_path(X[order], labels, [1], [0.1], cv=2).loss, rtol=1e-9)
