"""The reachable values of Swap, and of Move with integer and where, against enumeration."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastadv import Move, Swap, TwoStageRegressor
from fastadv._threat import check_threat
from fastadv._threat.box_centers import compute_row_boxes

FRAME = pd.DataFrame(
    {
        "count": [0.0, 1.0, 5.0, 100.0, np.nan],
        "home": ["rent", "own", None, "family", "rent"],
        "verified": [False, True, False, False, True],
    }
)
CONTAINERS = [lambda frame: frame, pl.from_pandas]


def compute_bounds(move, table=FRAME, epsilon=1):
    threat = check_threat({"count": move}, np.inf, table)
    return np.ravel(threat.compute_bounds(threat.read_values(table), epsilon)).reshape(2, -1)


@pytest.mark.parametrize(
    ("move", "epsilon", "low", "high"),
    [
        (Move(down=2, bounds=(0, None), integer=True), 1, [0, 0, 3, 98], [0, 1, 5, 100]),
        (Move(2, 2, integer=True), 0.9, [-1, 0, 4, 99], [1, 2, 6, 101]),
        (Move(up=0.29, relative=True, integer=True), 1, [0, 1, 5, 100], [0, 1, 6, 129]),
        (Move(up=9, bounds=(None, 6.5), integer=True), 1, [0, 1, 5, 100], [6, 6, 6, 100]),
    ],
)
def test_integer_move_takes_whole_steps(move, epsilon, low, high):
    assert_array_equal(compute_bounds(move, epsilon=epsilon), [[*low, np.nan], [*high, np.nan]])


def test_required_epsilon_of_integer_move_is_the_first_sufficient_step():
    rng = np.random.default_rng(0)
    values = rng.integers(0, 9, size=(200, 3)).astype(float)
    moves = [Move(0.7, 2, bounds=(0, 9), integer=True), Move(0.3, relative=True, integer=True, bounds=(0, 9))]
    threat = check_threat([*moves, Move(up=0.5, bounds=(0, 9))], np.inf, values)
    slopes, required = np.array([1.0, -2.0, 0.5]), 20 * rng.random(200)
    epsilons = threat.compute_required_epsilon(values, slopes, required)
    is_finite = np.isfinite(epsilons)
    assert 0 < is_finite.sum() < 200

    def is_sufficient(epsilon):
        return threat.compute_max_increase(values, slopes[None], epsilon[:, None])[:, 0] > required

    assert not is_sufficient(np.where(is_finite, epsilons * (1 - 1e-9), 1e6)).any()
    assert is_sufficient(np.where(is_finite, epsilons * (1 + 1e-9), 0))[is_finite].all()


@pytest.mark.parametrize("convert", CONTAINERS)
@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ({"verified": False}, [0, 2, 3]),
        ({"home": ["own", "family"]}, [1, 3]),
        ({"home": {"rent", "own"}, "verified": True}, [1]),
        ({"home": None}, [2]),
        ({"home": [np.nan, "own"]}, [1, 2]),
    ],
)
def test_where_selects_the_rows_that_move(where, rows, convert):
    low, high = compute_bounds(Move(1, 1, where=where), convert(FRAME))
    assert_array_equal(np.flatnonzero(high > low), rows)


@pytest.mark.parametrize("convert", CONTAINERS)
@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (None, [{"own", "family"}, {"rent", "family"}, set(), {"own", "rent"}, {"own", "family"}]),
        (["own"], [{"own"}, set(), set(), {"own"}, {"own"}]),
        (
            {"rent": ["own", "boat"], "own": "rent"},
            [{"own", "boat"}, {"rent"}, set(), set(), {"own", "boat"}],
        ),
    ],
)
def test_swap_targets(levels, expected, convert):
    (swap,) = check_threat({"home": Swap(levels)}, np.inf, convert(FRAME)).swaps
    targets, is_allowed = swap.find_targets(convert(FRAME))
    assert [set(np.array(targets)[row]) for row in is_allowed] == expected


def test_estimator_trains_on_numeric_swaps_and_conditions_in_every_container():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=60), np.arange(60) // 20, np.arange(60) % 3, rng.random(60) < 0.5])
    y = X @ [2, 1, 3, 1] + rng.normal(size=60)
    model = TwoStageRegressor(threat=[Move(up=0.5, where={3: 0}), Swap(), Swap({0: 1}), 0], norm=np.inf)
    low, high = X.copy(), X.copy()
    high[:, 0] += 0.5 * (X[:, 3] == 0)
    low[:, 1], high[:, 1] = 0, 2
    high[X[:, 2] == 0, 2] = 1
    boxes = compute_row_boxes(check_threat(model.threat, np.inf, X), X, 1)
    assert_allclose(X[:, :3] + boxes.center_offsets, (low + high)[:, :3] / 2)
    assert_allclose(boxes.half_widths, (high - low)[:, :3] / 2)
    expected = model.fit(X, y).coef_
    assert expected[1] == 0 and expected[2] > 0
    for table in (sparse.csr_array(X), da.from_array(X, chunks=(20, 4))):  # each chunk has one level
        assert_allclose(model.fit(table, y).coef_, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Swap("own"), "levels must be a list"),
        (lambda: Swap([]), "nonempty list"),
        (lambda: Swap({"rent": []}), "nonempty list"),
        (lambda: Move(up=1, integer="yes"), "integer"),
        (lambda: Move(up=1, where="verified"), "where must be a dict"),
        (lambda: compute_bounds(Move(up=1, where={"Verified": False})), "where names an unknown column"),
        (lambda: compute_bounds(Move(up=1, where={"count": 0})), "where must name fixed columns"),
        (lambda: compute_bounds(Move(up=1, where={"verified": "False"})), "values such as False"),
        (lambda: check_threat({"home": Swap()}, 2, FRAME), "needs norm=np.inf"),
    ],
)
def test_invalid_specification_raises_value_error(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_specifications_are_hashable_and_pickled_by_public_name():
    for specification in (Swap({"rent": ["own"]}), Move(up=1, integer=True, where={"verified": False})):
        serialized = pickle.dumps(specification)
        assert b"fastadv." not in serialized
        assert {pickle.loads(serialized), eval(repr(specification))} == {specification}


def test_move_pickled_without_integer_and_where_gains_the_defaults():
    move = Move(up=1)
    del vars(move)["integer"], vars(move)["where"]
    assert pickle.loads(pickle.dumps(move)) == Move(up=1, integer=False, where=None)
