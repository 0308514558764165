"""Attacks in which every row moves toward one class, and scores other than the accuracy."""

import itertools
import pickle

import dask.array as da
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import mean_absolute_error, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from fastadv import Move
from fastadv.metrics import adversarial_scorer, attack, robust_accuracy
from fastadv.plot import AttackDisplay

rng = np.random.default_rng(0)
X = rng.uniform(1, 3, (80, 3))
SCORE = X @ [1, -1, 0.5] + 0.3 * rng.normal(size=80)
STATUS = np.where(SCORE > 0.5, "repaid", "default")
THREAT = [Move(0.1, 0.3, relative=True), 0.4, 0]
CORNERS = np.array(
    [X * [factor, 1, 1] + [0, step, 0] for factor, step in itertools.product([0.9, 1.3], [-0.4, 0.4])]
)
each_model = pytest.mark.parametrize(
    "model", [LogisticRegression(), make_pipeline(FunctionTransformer(np.log), LogisticRegression())]
)


@each_model
@pytest.mark.parametrize(("target_class", "select"), [("repaid", np.max), ("default", np.min)])
def test_every_row_takes_best_corner_for_target_class(model, target_class, select):
    model.fit(X, STATUS)
    options = {"threat": THREAT, "target_class": target_class}
    expected = select([model.decision_function(corner) for corner in CORNERS], axis=0)
    assert_allclose(model.decision_function(attack(model, X, **options)), expected)
    accuracy = np.mean((expected > 0) == (STATUS == "repaid"))
    assert (
        robust_accuracy(model, X, STATUS, **options)
        == adversarial_scorer(**options)(model, X, STATUS)
        == accuracy
    )

    labels, weight = [None, *STATUS[1:]], np.linspace(1, 2, 80)
    scorer = pickle.loads(pickle.dumps(adversarial_scorer(scoring="roc_auc", **options)))
    auc = roc_auc_score(STATUS[1:], expected[1:], sample_weight=weight[1:])
    assert scorer(model, X, labels, weight) == pytest.approx(auc)
    display = AttackDisplay.from_estimators(
        {"": model},
        X,
        labels,
        [0, 1, 2],
        scoring="roc_auc",
        sample_weight=weight,
        ax=Figure().gca(),
        **options,
    )
    assert display.losses[""][1] == pytest.approx(auc)
    assert display.ax_.get_ylabel() == f"roc_auc when all rows move toward class {target_class}"


@each_model
def test_target_class_among_three_is_reached_where_a_corner_reaches_it(model):
    model.fit(X, np.digitize(SCORE, [0.5, 1.3]))
    for target_class in (0, 2):
        is_reachable = np.any([model.predict(corner) == target_class for corner in CORNERS], axis=0)
        attacked = attack(model, X, threat=THREAT, target_class=target_class)
        assert_array_equal(model.predict(attacked) == target_class, is_reachable)
    is_middle = model.predict(X) == 1
    assert (model.predict(attack(model, X, threat=THREAT, target_class=1))[is_middle] == 1).all()


def test_scoring_without_target_class_uses_the_worst_case_attack():
    model = Ridge().fit(X, SCORE)
    expected = -mean_absolute_error(SCORE, model.predict(attack(model, X, SCORE, 0.2)))
    scorer = adversarial_scorer(0.2, scoring="neg_mean_absolute_error")
    assert scorer(model, X, SCORE) == pytest.approx(expected)
    assert repr(scorer) == "adversarial_scorer(0.2, scoring='neg_mean_absolute_error')"


def test_invalid_target_class_or_scoring_raises_value_error():
    classifier, Y = LogisticRegression().fit(X, STATUS), X[:, :2]
    for call, cause in [
        (lambda: attack(classifier, X, epsilon=1), "y is needed"),
        (
            lambda: attack(classifier, X, epsilon=1, target_class="Repaid"),
            r"\['default', 'repaid'\], got 'Repaid'",
        ),
        (lambda: attack(classifier, X * np.nan, epsilon=1, target_class="repaid"), "NaN"),
        (lambda: attack(Ridge().fit(X, SCORE), X, epsilon=1, target_class=1), "needs a classifier"),
        (lambda: robust_accuracy(classifier, da.from_array(X), STATUS, 1, target_class="repaid"), "Dask"),
        (lambda: robust_accuracy(classifier, X, STATUS[1:], 1, target_class="repaid"), "79 rows"),
        (lambda: adversarial_scorer(1, scoring="auc"), "scoring"),
        (lambda: adversarial_scorer(1, scoring="r2")(Ridge().fit(X, Y), X, Y), "one target"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
