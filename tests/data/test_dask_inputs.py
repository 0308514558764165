"""Dask inputs on local schedulers: rows stay aligned with labels, and chunks are converted like arrays."""

import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data
from scipy import sparse

from fastadv import AdversarialClassifier, TwoStageRegressor, cv_path
from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.inputs import check_rows
from fastadv._data.rows import gather_rows

X, y = make_data(540, 3, unlabeled=60)
COLUMNS = list("abc")
FRAME = pd.DataFrame(X, columns=COLUMNS).assign(
    y=y, w=np.linspace(1, 3, 600), id=np.random.default_rng(0).permutation(600)
)


def compute_losses(X, y, weight=None):
    path = cv_path(X, y, [1], [0, 0.1], sample_weight=weight)
    return [path.loss, path.clean_loss]


@pytest.fixture(scope="module")
def parquet_frame(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(FRAME.assign(**{f"unused{k}": 0.0 for k in range(20)}), 6).to_parquet(directory)
    return dd.read_parquet(directory)


def merge_with_labels(frame):
    return frame[["id", "a", "b", "w"]].merge(dd.from_pandas(FRAME[["id", "c", "y"]], 4), on="id")


STEPS = {
    "read": lambda frame: frame,
    "merge": merge_with_labels,
    "set_index": lambda frame: frame.assign(key=frame.id // 50).set_index("key"),
    "shuffle": lambda frame: frame.shuffle("id"),
    "groupby": lambda frame: frame.groupby("id").mean(split_out=3),
}


@pytest.mark.parametrize("step", STEPS)
def test_rows_stay_aligned_with_labels(parquet_frame, step):
    frame, expected = STEPS[step](parquet_frame), TwoStageRegressor(0.1).fit(FRAME[COLUMNS], y)
    assert_allclose(
        compute_losses(frame[COLUMNS], frame.y, frame.w), compute_losses(X, y, FRAME.w), rtol=1e-9
    )
    assert_allclose(expected.score(frame[COLUMNS], frame.y), expected.score(FRAME[COLUMNS], y), rtol=1e-9)
    result = frame.assign(p=expected.predict(frame[COLUMNS]))[[*COLUMNS, "p"]].compute()
    assert len(result) == 600
    assert_allclose(result.p, expected.predict(result[COLUMNS]), rtol=1e-9)


def test_inputs_transformed_separately_after_merge(parquet_frame):
    frame, filtered = merge_with_labels(parquet_frame), FRAME[FRAME.w > 1.5]
    table, labels = frame[frame.w > 1.5][COLUMNS].fillna(0) * 2, (frame.y + frame.a)[frame.w > 1.5]
    assert_allclose(
        compute_losses(table, labels),
        compute_losses(filtered[COLUMNS] * 2, filtered.y + filtered.a),
        rtol=1e-9,
    )


def test_a_shuffled_row_has_the_same_id_in_every_pass(parquet_frame):
    frame = merge_with_labels(parquet_frame).map_partitions(lambda part: part.sample(frac=1))
    rows, _ = check_rows(None, frame[COLUMNS], frame.y, None, ParallelExecutor(), reset=True)
    first, second = (gather_rows(rows, lambda block: block) for _ in range(2))
    assert_array_equal(first.row_ids, np.arange(600))
    assert_array_equal(first.X, second.X)


def test_arrays_from_separate_shuffles_raise_value_error(parquet_frame):
    frame = merge_with_labels(parquet_frame)
    with pytest.raises(ValueError, match=r"same shuffles.*persist"):
        TwoStageRegressor(0.1, noise_var=1.0).fit(frame[COLUMNS].values, frame.y.values)


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_a_pass_computes_each_partition_once(kind):
    reads = []

    def read(part):
        reads.append(None)
        return part

    if kind == "array":
        table = da.from_array(FRAME.to_numpy(), (200, 6)).map_blocks(read, meta=np.empty((0, 0)))
        inputs = table[:, :3], table[:, 3], table[:, 4]
    else:
        table = dd.from_pandas(FRAME, 3).map_partitions(read, meta=FRAME[:0])
        inputs = table[COLUMNS], table.y, table.w
    TwoStageRegressor(0.1, noise_var=1.0).fit(*inputs)
    assert len(reads) == (3 if kind == "array" else 6)  # a frame's rows are counted first


CHANGES = {
    "row count": lambda part, call: part[: 100 + call],
    "rows": lambda part, call: part.sample(100, random_state=call),
    "order": lambda part, call: part.sample(frac=1, random_state=call),
    "one entry": lambda part, call: part.assign(b=part.b + call * (part.index == 7)),
    "labels": lambda part, call: part.assign(y=part.y.where(part.index != call)),
    "weights": lambda part, call: part.assign(w=part.w + call),
}


@pytest.mark.parametrize("change", CHANGES)
def test_error_for_changing_data_suggests_persist(change):
    calls = []
    frame = dd.from_pandas(FRAME, 2).map_partitions(
        lambda part: CHANGES[change](part, calls.append(None) or len(calls)), meta=FRAME[:0]
    )
    with pytest.raises(ValueError, match=r"changed between two passes.*persist\(\)"):
        compute_losses(frame[COLUMNS], frame.y, frame.w)
    frame = frame.persist()
    computed = frame.compute()
    assert_allclose(
        compute_losses(frame[COLUMNS], frame.y, frame.w),
        compute_losses(computed[COLUMNS], computed.y, computed.w),
        rtol=1e-9,
    )


def make_chunked_array(container, row_chunks, column_chunks=(3,), has_known_sizes=True):
    rows = [
        np.split(part, np.cumsum(column_chunks)[:-1], axis=1)
        for part in np.split(X, np.cumsum(row_chunks)[:-1])
    ]
    name = f"chunks-{uuid.uuid4()}"
    graph = {(name, i, j): container(rows[i][j]) for i, j in np.ndindex(len(row_chunks), len(column_chunks))}
    chunks = (row_chunks if has_known_sizes else (np.nan,) * len(row_chunks), column_chunks)
    return da.Array(graph, name, chunks, meta=np.empty((0, 0)))


@pytest.mark.parametrize("container", [sparse.csc_array, sparse.csr_matrix, sparse.coo_array, np.ma.array])
@pytest.mark.parametrize(("column_chunks", "has_known_sizes"), [((3,), True), ((3,), False), ((2, 1), True)])
def test_chunks_of_any_container(container, column_chunks, has_known_sizes):
    table, model = (
        make_chunked_array(container, (3, 0, 297, 300), column_chunks, has_known_sizes),
        TwoStageRegressor(0.1).fit(X, y),
    )
    assert_allclose(compute_losses(table, y, 2.0), compute_losses(X, y, 2.0), rtol=1e-9)
    assert_allclose(model.predict(table).compute(), model.predict(X), rtol=1e-9)


def test_masked_entries_are_missing():
    labels = da.ma.masked_array(da.from_array(np.nan_to_num(y, nan=99), 250), np.isnan(y))
    assert_allclose(compute_losses(da.from_array(X, 200), labels), compute_losses(X, y), rtol=1e-9)
    with pytest.raises(ValueError, match="X contains NaN"):
        compute_losses(da.ma.masked_greater(da.from_array(X, 200), 2), y)


def test_xarray_on_dask_stays_lazy():
    table, labels = xr.DataArray(X).chunk(200), xr.DataArray(y).chunk(250)
    assert_allclose(compute_losses(table, labels), compute_losses(X, y), rtol=1e-9)
    assert dask.is_dask_collection(TwoStageRegressor(0.1).fit(X, y).predict(table))


def test_several_targets_of_a_frame():
    frame, expected = dd.from_pandas(FRAME, 3), TwoStageRegressor(0.01).fit(FRAME[COLUMNS], FRAME[["y", "w"]])
    model = TwoStageRegressor(0.01).fit(frame[COLUMNS], frame[["y", "w"]])
    assert_allclose(model.predict(frame[COLUMNS]).compute(), expected.predict(FRAME[COLUMNS]), rtol=1e-9)


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_error_for_dates_names_the_column(zone):
    frame = dd.from_pandas(FRAME.assign(when=pd.date_range("2020", periods=600, tz=zone)), 2)
    with pytest.raises(ValueError, match="Column 'when' of X holds dates"):
        compute_losses(frame[["a", "when"]], frame.y)
    with pytest.raises(ValueError, match="y holds dates"):
        compute_losses(frame[COLUMNS], frame.when)


@pytest.mark.parametrize("classes", ["ab", "abc"])
def test_a_classifier_on_a_shuffled_frame(parquet_frame, classes):
    labels = np.array(list(classes))[X[:, : len(classes)].argmax(1)]
    model, frame = AdversarialClassifier(0.01).fit(FRAME[COLUMNS], labels), merge_with_labels(parquet_frame)
    result = frame.assign(p=model.predict(frame[COLUMNS])).compute()
    assert_array_equal(result.p, model.predict(result[COLUMNS]))
    for method in (model.decision_function, model.predict_proba):
        assert_allclose(method(parquet_frame[COLUMNS]).compute(), method(FRAME[COLUMNS]))
