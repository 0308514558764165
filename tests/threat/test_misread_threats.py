"""Tables that were meant as radii are not read as directions."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from fastadv import Direction, RobustPipeline, TwoStageRegressorCV, prediction_intervals
from fastadv.metrics import adversarial_mse, attack, vulnerability

FRAME, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X, y = FRAME.to_numpy(), y.to_numpy()
CENTERED = X - X.mean(axis=0)
RIDGE = Ridge().fit(X, y)
FRAME_RIDGE = Ridge().fit(FRAME, y)
STD_FRAME = pl.from_pandas(FRAME).std()


@pytest.mark.parametrize(
    ("frame", "as_radii"),
    [
        (STD_FRAME, lambda threat: threat.row(0, named=True)),
        (FRAME.agg(["std"]), lambda threat: threat.iloc[0]),
        (STD_FRAME.to_arrow(), lambda threat: threat.to_pylist()[0]),
        (STD_FRAME.to_arrow().to_batches()[0], lambda threat: threat.to_pylist()[0]),
        (STD_FRAME.to_numpy(), np.ravel),
        (STD_FRAME.to_numpy().tolist(), np.ravel),
        (sparse.csr_array(STD_FRAME.to_numpy()), lambda threat: threat.toarray()[0]),
    ],
)
def test_one_row_table_raises_and_suggested_conversions_work(frame, as_radii):
    with pytest.raises(ValueError, match="radii or one direction"):
        vulnerability(FRAME_RIDGE, FRAME, threat=frame)
    sensitivity = FRAME_RIDGE.coef_ * X.std(axis=0, ddof=1)
    assert vulnerability(FRAME_RIDGE, FRAME, threat=as_radii(frame)).sum() == pytest.approx(
        np.hypot.reduce(sensitivity)
    )
    for direction in (Direction(frame), Direction(as_radii(frame)), -FRAME.agg(["std"])):
        assert vulnerability(FRAME_RIDGE, FRAME, threat=direction) == pytest.approx([abs(sensitivity.sum())])


@pytest.mark.parametrize("rows", [slice(None), slice(5), slice(1, None, 3)])
@pytest.mark.parametrize("table", [X, CENTERED, X.astype(np.float32), X.mean(axis=0) < X])
@pytest.mark.parametrize(
    "scaled", [lambda X: 0.1 * X, lambda X: 0.1 * abs(X), lambda X: X * np.linspace(0, -0.3, 10)]
)
def test_multiple_of_x_raises_on_any_row_subset(scaled, table, rows):
    with pytest.raises(ValueError, match="relative=True"):
        adversarial_mse(RIDGE, table[rows], y[rows], threat=scaled(table))


@pytest.mark.parametrize("table", [X, load_breast_cancer().data[:442, :10], CENTERED])
def test_multiple_of_training_rows_raises_on_test_rows(table):
    order = np.random.default_rng(0).permutation(len(table))
    train, test = order[:300], order[300:]
    with pytest.raises(ValueError, match="multiple of X"):
        adversarial_mse(RIDGE, table[test], y[test], threat=0.1 * abs(table[train]))


def test_multiple_of_x_raises_in_every_container():
    for model, table, threat in [
        (FRAME_RIDGE, FRAME, 0.1 * FRAME[["s1", "bmi"]]),
        (FRAME_RIDGE, pl.from_pandas(FRAME), pl.from_pandas(FRAME) * 0.1),
        (FRAME_RIDGE, FRAME, {"bmi": 0.1 * FRAME["bmi"]}),
        (RIDGE, sparse.csr_array(X), 0.1 * sparse.csr_array(X)),
        (RIDGE, da.from_array(X, chunks=100), 0.1 * X),
        (RIDGE, X.tolist(), 0.1 * X),
    ]:
        with pytest.raises(ValueError, match="relative=True"):
            adversarial_mse(model, table, y, threat=threat)


def test_valid_directions_are_accepted():
    random = np.random.default_rng(0)
    for table in (X, CENTERED):
        for threat in [
            table - table[random.permutation(len(table))],
            random.normal(size=table.shape),
            random.normal(5, 0.1, size=table.shape),
            table[:8],
            np.linalg.qr(table, mode="r"),
        ]:
            shift = np.linalg.norm(threat @ RIDGE.coef_)
            assert vulnerability(RIDGE, table, threat=threat).sum() == pytest.approx(shift)


@pytest.mark.parametrize("convert", [pa.table, pa.record_batch])
@pytest.mark.parametrize("steps", [[], [StandardScaler()], [FunctionTransformer(np.asarray)]])
def test_arrow_columns_are_matched_by_name(steps, convert):
    table = convert(FRAME)
    model = make_pipeline(*steps, Ridge()).fit(FRAME, y)
    directions = {"bp": [1.0, 2.0], "age": [-3.0, 0.0]}
    for threat, equivalent in [({"bp": 5, "age": 2},) * 2, (convert(directions), pd.DataFrame(directions))]:
        expected = adversarial_mse(model, FRAME, y, threat=equivalent)
        assert adversarial_mse(model, table, y, threat=threat) == pytest.approx(expected)
        moved = attack(model, table, y, threat=threat)
        pd.testing.assert_frame_equal(moved.to_pandas(), attack(model, FRAME, y, threat=equivalent))


@pytest.mark.parametrize("vector", [1.0, np.ones((2, 10)), np.ones((1, 1, 10))])
def test_direction_requires_one_row(vector):
    with pytest.raises(ValueError, match="Direction needs a vector"):
        vulnerability(RIDGE, X, threat=Direction(vector))


def test_direction_is_propagated_through_a_transformer_and_pickled():
    models = [
        RobustPipeline(StandardScaler(), TwoStageRegressorCV(threat=threat)).fit(FRAME, y)
        for threat in (Direction({"bp": 5, "bmi": 1}), pd.DataFrame({"bmi": [-1], "bp": [-5]}))
    ]
    serialized = pickle.dumps(models[0])
    assert b"fastadv._" not in serialized
    actual = prediction_intervals(pickle.loads(serialized), FRAME, y, FRAME[:3])
    np.testing.assert_allclose(actual, prediction_intervals(models[1], FRAME, y, FRAME[:3]))
