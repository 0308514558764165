"""The metrics under boxes, missing values and decision thresholds, against predictions at every corner."""

import itertools
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, make_scorer, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from fastadv import Move
from fastadv._data import tables
from fastadv.metrics import (
    adversarial_mse,
    attack,
    certified_radius,
    population_risk,
    robust_accuracy,
    vulnerability,
)
from fastadv.plot import AttackDisplay, VulnerabilityDisplay

rng = np.random.default_rng(0)
X = np.column_stack([rng.normal(1, 2, (90, 2)), rng.random(90) < 0.5, rng.normal(size=(90, 2))])
y = X @ [1, -1, 2, 0.5, 1] + rng.normal(size=90)
X_MISSING = np.where(rng.random(X.shape) < 0.15, np.nan, X)
X_MISSING[0, :2] = np.nan
CLASSES = {"two": np.where(y > 1, "yes", "no"), "three": np.digitize(y, [0, 2.5])}
MOVES = [Move(0.1, 0.3, relative=True), Move(down=1, bounds=(0, None)), Move(up=1, bounds=(0, 1)), 0.3, 0]
NAMES = list("abcde")


def enumerate_corners(table, epsilon, moves=MOVES):
    """Return the corners of each row's box, (n_corners, n_rows, n_features), from the definition of Move."""
    ends = np.stack([table, table])
    for (row, column), value in np.ndenumerate(table):
        move = moves[column] if isinstance(moves[column], Move) else Move(moves[column], moves[column])
        unit = epsilon * (abs(value) if move.relative else 1)
        low, high = value - move.down * unit, value + move.up * unit
        if move.bounds[0] is not None:
            low = min(value, max(low, move.bounds[0]))
        if move.bounds[1] is not None:
            high = max(value, min(high, move.bounds[1]))
        ends[:, row, column] = low, high
    choices = itertools.product([False, True], repeat=4)
    return np.array([np.where([*choice, False], ends[1], ends[0]) for choice in choices])


def evaluate_at_corners(function, table, epsilon, moves=MOVES):
    points = enumerate_corners(table, epsilon, moves)
    return function(points.reshape(-1, 5)).reshape(points.shape[:2])


def make_imputing_pipeline(estimator):
    return make_pipeline(SimpleImputer(add_indicator=True), estimator)


each_model_type = pytest.mark.parametrize(
    ("wrap", "table", "moves"),
    [
        (lambda estimator: estimator, X, MOVES),
        (lambda estimator: make_pipeline(StandardScaler(), estimator), X, MOVES),
        (lambda estimator: make_pipeline(FunctionTransformer(np.asarray), estimator), X, MOVES),
        (make_imputing_pipeline, X_MISSING, MOVES),
        (make_imputing_pipeline, X_MISSING, [0.3, 0.2, 0.1, 0.4, 0]),
    ],
    ids=["linear", "scaled", "finite differences", "imputed", "imputed radii"],
)


@each_model_type
@pytest.mark.parametrize("epsilon", [0.4, 1, 12])
def test_regression_matches_corner_enumeration(wrap, table, moves, epsilon, monkeypatch):
    monkeypatch.setattr(tables, "ENTRIES_PER_CALL", 200)
    model, weight = wrap(Ridge()).fit(table, y), np.linspace(0, 1, 90)
    threat_options = {"epsilon": epsilon, "norm": np.inf, "threat": moves}
    predictions = evaluate_at_corners(model.predict, table, epsilon, moves)
    worst = np.square(y - predictions).max(axis=0)
    error = adversarial_mse(model, table, y, **threat_options, sample_weight=weight)
    assert error == pytest.approx(np.average(worst, weights=weight), rel=1e-10)
    attacked = attack(model, table, y, **threat_options)
    assert_allclose(np.square(y - model.predict(attacked)), worst, rtol=1e-9)
    assert (
        np.isclose(attacked, enumerate_corners(table, epsilon, moves), equal_nan=True)
        .all(axis=2)
        .any(axis=0)
        .all()
    )
    shift = np.abs(predictions - model.predict(table)).max(axis=0).mean()
    assert vulnerability(model, table, **threat_options).sum() == pytest.approx(shift)


@each_model_type
@pytest.mark.parametrize("labels", CLASSES.values(), ids=CLASSES)
def test_classification_matches_corner_enumeration(wrap, table, moves, labels, monkeypatch):
    monkeypatch.setattr(tables, "ENTRIES_PER_CALL", 200)
    model = wrap(LogisticRegression()).fit(table, labels)
    assert_matches_corners(model, table, labels, moves)


def assert_matches_corners(model, table, labels, moves=MOVES):
    threat_options = {"norm": np.inf, "threat": moves}
    radii = certified_radius(model, table, **threat_options)
    for epsilon in (0, 0.4, 1, 3):
        predictions = evaluate_at_corners(model.predict, table, epsilon, moves)
        is_robust = (predictions == labels).all(axis=0)
        assert robust_accuracy(model, table, labels, epsilon, **threat_options) == pytest.approx(
            is_robust.mean()
        )
        assert_array_equal(
            model.predict(attack(model, table, labels, epsilon, **threat_options)) == labels, is_robust
        )
        assert_array_equal(radii >= epsilon, (predictions == model.predict(table)).all(axis=0))


def test_radius_is_exact_and_infinite_if_bounds_prevent_a_flip():
    moves = [Move(1, 2, bounds=(0, 1)), Move(1, 1, bounds=(1, 2)), Move(up=1, bounds=(0, 1)), 0, 0]
    model = LogisticRegression().fit(X, CLASSES["three"])
    radii = certified_radius(model, X, threat=moves)
    assert 0 < np.isinf(radii).mean() < 1
    for row, radius in zip(X[:30, None], radii, strict=False):
        for factor in (1 - 1e-9, 1 + 1e-9):
            is_unchanged = (
                evaluate_at_corners(model.predict, row, min(radius, 1e9) * factor, moves)
                == model.predict(row)
            ).all()
            assert is_unchanged == (factor < 1 or radius == np.inf)


@pytest.mark.parametrize("threat", [[0.3, 0.2, 0, 0.4, 0], [[1, 1, 0, 0, 0], [0, -1, 0, 2, 0.5]]])
def test_missing_value_uses_none_of_l2_budget(threat):
    model = make_pipeline(SimpleImputer(), Ridge()).fit(X_MISSING, y)
    moves = np.diag(threat) if np.ndim(threat) == 1 else np.array(threat)
    shifts = np.linalg.norm((~np.isnan(X_MISSING) * model[-1].coef_) @ moves.T, axis=1)
    expected = np.mean((np.abs(y - model.predict(X_MISSING)) + shifts) ** 2)
    for table in (X_MISSING, da.from_array(X_MISSING, chunks=(40, 5))):
        assert adversarial_mse(model, table, y, threat=threat) == pytest.approx(expected)
        assert vulnerability(model, table, threat=threat).sum() == pytest.approx(shifts.mean())
    attacked = attack(model, X_MISSING, y, threat=threat)
    assert np.mean((y - model.predict(attacked)) ** 2) == pytest.approx(expected)
    assert_array_equal(np.isnan(attacked), np.isnan(X_MISSING))


def test_unsupported_missing_values_raise_value_error():
    for function, data in [(adversarial_mse, (X_MISSING, y)), (vulnerability, (X_MISSING,))]:
        with pytest.raises(ValueError, match="NaN"):
            function(Ridge().fit(X, y), *data, threat=MOVES)
        with pytest.raises(ValueError, match="affine"):
            function(make_pipeline(KNNImputer(), Ridge()).fit(X_MISSING, y), *data, threat=MOVES)


def test_sparse_dask_and_polars_match_array():
    model = Ridge().fit(X, np.column_stack([y, -y]))
    Y = np.column_stack([y, np.where(y > 0, -y, np.nan)])
    for table in (sparse.csr_array(X), da.from_array(X, chunks=((0, 40, 50), 3))):
        for function, data in [(adversarial_mse, (Y,)), (vulnerability, ())]:
            assert_allclose(*(function(model, each, *data, threat=MOVES) for each in (table, X)))
    attacked = attack(model, sparse.csr_matrix(X), Y, threat=MOVES)
    assert_array_equal([each.toarray() for each in attacked], attack(model, X, Y, threat=MOVES))

    frame = pd.DataFrame(X_MISSING, columns=NAMES)
    model, named = (
        make_imputing_pipeline(Ridge()).fit(frame, y),
        dict(zip(NAMES[3::-1], MOVES[3::-1], strict=True)),
    )
    dask_frame = dd.from_pandas(frame.assign(y=y), npartitions=3)
    expected = adversarial_mse(model, frame, y, threat=MOVES)
    assert adversarial_mse(
        model, dask_frame[NAMES], dask_frame["y"], threat=pd.Series(named)
    ) == pytest.approx(expected)
    attacked = attack(model, pl.from_pandas(frame), y, threat=named)
    assert attacked.equals(pl.from_pandas(attack(model, frame, y, threat=MOVES)))


def test_nonlinearity_outside_boxes_is_accepted():
    encoder = make_column_transformer((OneHotEncoder(), [2]), remainder="passthrough")
    model = make_pipeline(encoder, Ridge()).fit(X, y)
    worst = np.square(y - evaluate_at_corners(model.predict, X, 1)).max(axis=0).mean()
    assert adversarial_mse(model, X, y, threat=MOVES) == pytest.approx(worst)

    pixels = rng.random((90, 5))
    model = make_pipeline(FunctionTransformer(lambda rows: rows.clip(0, 1)), Ridge()).fit(pixels, y)
    attacked = attack(model, pixels, y, threat=Move(0.3, 0.3, bounds=(0, 1)))
    assert attacked.min() == 0 and attacked.max() == 1
    beyond_clip = attack(model, pixels, y, threat=Move(0.3, 0.3, bounds=(0, 2)))
    assert_allclose(model.predict(beyond_clip), model.predict(attacked))


def test_displays_match_metrics():
    frame = pd.DataFrame(X, columns=NAMES)
    model = Ridge().fit(frame, y)
    curve = AttackDisplay.from_estimators(
        {"ridge": model}, frame, y, [0, 0.5, 2], threat=MOVES, ax=Figure().gca()
    )
    assert_allclose(
        curve.losses["ridge"],
        [adversarial_mse(model, frame, y, each, threat=MOVES) for each in curve.epsilons],
    )
    bars = VulnerabilityDisplay.from_estimator(model, frame, threat=MOVES, ax=Figure().gca())
    assert bars.names == NAMES[:4]
    assert_allclose(bars.shares, vulnerability(model, frame, threat=MOVES)[:4])


FITTED_CLASSIFIER = make_imputing_pipeline(LogisticRegression()).fit(X_MISSING, CLASSES["two"])


@pytest.mark.parametrize("moves", [MOVES, [0.3, 0.2, 0.1, 0.4, 0]])
@pytest.mark.parametrize(
    ("model", "table"),
    [
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.25), X),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.25, pos_label="no"), X),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0), X),
        (FixedThresholdClassifier(LogisticRegression(), threshold=1, response_method="decision_function"), X),
        (FixedThresholdClassifier(LinearSVC(), threshold=0.4, pos_label="no"), X),
        (FixedThresholdClassifier(FrozenEstimator(FITTED_CLASSIFIER), threshold=0.8), X_MISSING),
        (make_imputing_pipeline(FixedThresholdClassifier(LogisticRegression(), threshold=0.25)), X_MISSING),
        (TunedThresholdClassifierCV(make_imputing_pipeline(LogisticRegression()), cv=2), X_MISSING),
        (
            TunedThresholdClassifierCV(
                LogisticRegression(), scoring=make_scorer(f1_score, pos_label="no"), cv=2
            ),
            X,
        ),
    ],
)
def test_decision_threshold_matches_corner_enumeration(model, table, moves):
    assert_matches_corners(model.fit(table, CLASSES["two"]), table, CLASSES["two"], moves)


def test_attack_minimizes_auc():
    model, labels = FixedThresholdClassifier(FITTED_CLASSIFIER, threshold=0.25), CLASSES["two"]
    scores = evaluate_at_corners(FITTED_CLASSIFIER.decision_function, X_MISSING, 1)
    worst = np.where(labels == "yes", scores.min(axis=0), scores.max(axis=0))
    attacked = attack(model, X_MISSING, labels, threat=MOVES)
    assert roc_auc_score(labels, model.predict_proba(attacked)[:, 1]) == roc_auc_score(labels, worst)


def test_move_is_pickled_under_public_name():
    stored = pickle.dumps(MOVES)
    assert b"fastadv." not in stored and pickle.loads(stored) == MOVES
    assert repr(MOVES[2]) == "Move(up=1, bounds=(0, 1))"


def test_invalid_move_raises_value_error():
    for options, cause in [
        ({"down": -1}, "down"),
        ({"up": np.nan}, "up"),
        ({"relative": "yes"}, "relative"),
        ({"bounds": 1}, "pair"),
        ({"bounds": (0, "1")}, "pair"),
        ({"bounds": (1, 0)}, "minimum and then"),
        ({"bounds": (np.nan, 0)}, "minimum and then"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Move(**options)
    model = Ridge().fit(X, y)
    for options, cause in [
        ({"threat": MOVES, "norm": 2}, "needs norm=np.inf"),
        ({"threat": Move()}, "all zero"),
        ({"threat": MOVES[:3]}, "length 3"),
        ({"threat": [*MOVES[:4], -1]}, "radius"),
    ]:
        with pytest.raises(ValueError, match=cause):
            adversarial_mse(model, X, y, **options)
    with pytest.raises(ValueError, match="no closed form"):
        population_risk(model, np.ones(5), threat=MOVES)
