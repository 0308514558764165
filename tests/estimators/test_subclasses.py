"""``score`` and the metrics of a subclass that overrides a prediction method."""

import dask.array as da
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from fastadv import (
    AdversarialClassifier,
    RobustPipeline,
    TwoStageRegressor,
    TwoStageRegressorCV,
    prediction_intervals,
)
from fastadv.metrics import adversarial_mse, certified_radius, population_risk, robust_accuracy

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
y = X @ [1.0, -2.0, 0.5] + rng.normal(size=200)
LABELS = np.where(y > 0, "yes", "no")
WEIGHT = rng.uniform(0.5, 2, size=200)
IS_LABELED = np.arange(200) % 5 > 0


class AffineMixin:
    def predict(self, X):
        return 3 * super().predict(X) + 1


class ThresholdMixin:
    def predict(self, X):
        return self.classes_[(self.predict_proba(X)[:, 1] > 0.7).astype(int)]


class ShiftedScoreMixin:
    def decision_function(self, X):
        return super().decision_function(X) - 2


class ShiftedPredictionMixin(ShiftedScoreMixin):
    def predict(self, X):
        return self.classes_[(self.decision_function(X) > 0).astype(int)]


class SquaredProbabilityMixin:
    def predict_proba(self, X):
        squares = super().predict_proba(X) ** 2
        return squares / squares.sum(axis=1, keepdims=True)


def make_subclass(mixin, base):
    return type("Subclass", (mixin, base), {})


def make_model(mixin, base, layout):
    if layout == "bare":
        return make_subclass(mixin, base)(0.1)
    if layout == "last step":
        return make_pipeline(StandardScaler(), make_subclass(mixin, base)(0.1))
    if layout == "Pipeline":
        return make_subclass(mixin, Pipeline)([("scaler", StandardScaler()), ("model", base(0.1))])
    return make_subclass(mixin, RobustPipeline)(StandardScaler(), base(0.1))


LAYOUTS = ["bare", "last step", "RobustPipeline"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_r2_uses_overridden_predict(layout):
    model = make_model(AffineMixin, TwoStageRegressor, layout).fit(X, y)
    expected = r2_score(y, model.predict(X), sample_weight=WEIGHT * IS_LABELED)
    assert model.score(X, np.where(IS_LABELED, y, np.nan), sample_weight=WEIGHT) == pytest.approx(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_accuracy_uses_overridden_predict(layout):
    model = make_model(ThresholdMixin, AdversarialClassifier, layout).fit(X, LABELS)
    expected = accuracy_score(LABELS, model.predict(X), sample_weight=WEIGHT * IS_LABELED)
    assert model.score(X, np.where(IS_LABELED, LABELS, None), sample_weight=WEIGHT) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mixin", "base", "target", "metric"),
    [
        (AffineMixin, TwoStageRegressor, y, r2_score),
        (ThresholdMixin, AdversarialClassifier, LABELS, accuracy_score),
    ],
)
def test_dask_score_uses_overridden_predict(mixin, base, target, metric):
    model = make_model(mixin, base, "bare").fit(X, target)
    lazy_score = model.score(da.from_array(X, (70, 3)), da.from_array(target, 70))
    assert lazy_score == pytest.approx(metric(target, model.predict(X)))


def test_score_reports_non_finite_predictions():
    model = TwoStageRegressor(0.1).fit(X, y)
    model.predict = lambda X: np.full(len(X), np.nan)
    with pytest.raises(ValueError, match=r"TwoStageRegressor\.predict returned NaN"):
        model.score(X, y)


@pytest.mark.parametrize("layout", [*LAYOUTS, "Pipeline"])
def test_adversarial_mse_uses_overridden_predict(layout):
    model = make_model(AffineMixin, TwoStageRegressor, layout).fit(X, y)
    slopes = model.predict(np.eye(3)) - model.predict(np.zeros((1, 3)))
    expected = np.mean((np.abs(y - model.predict(X)) + 0.2 * np.linalg.norm(slopes)) ** 2)
    assert adversarial_mse(model, X, y, 0.2) == pytest.approx(expected)
    with pytest.raises(ValueError, match="not known in X's units"):
        population_risk(model, np.ones(3), 0.2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_robust_accuracy_uses_overridden_decision_function(layout):
    model = make_model(ShiftedPredictionMixin, AdversarialClassifier, layout).fit(X, LABELS)
    slopes = model.decision_function(np.eye(3)) - model.decision_function(np.zeros((1, 3)))
    distances = np.where(LABELS == "yes", 1, -1) * model.decision_function(X) / np.linalg.norm(slopes)
    assert robust_accuracy(model, X, LABELS, 0.2) == pytest.approx(np.mean(distances > 0.2))
    assert certified_radius(model, X, threat=np.ones(3)) == pytest.approx(np.abs(distances))


@pytest.mark.parametrize(
    ("mixin", "base"),
    [
        (ThresholdMixin, AdversarialClassifier),
        (ThresholdMixin, LogisticRegression),
        (ShiftedScoreMixin, AdversarialClassifier),
    ],
)
def test_predict_that_contradicts_decision_function_raises(mixin, base):
    model = make_subclass(mixin, base)(**({"epsilon": 0.1} if base is AdversarialClassifier else {}))
    with pytest.raises(ValueError, match="class of highest score"):
        robust_accuracy(model.fit(X, LABELS), X, LABELS, 0.2)


@pytest.mark.parametrize("layout", ["bare", "RobustPipeline"])
def test_threshold_on_overridden_predict_proba_raises(layout):
    inner = make_model(SquaredProbabilityMixin, AdversarialClassifier, layout)
    model = FixedThresholdClassifier(inner, threshold=0.7).fit(X, LABELS)
    with pytest.raises(ValueError, match="not the logistic function"):
        robust_accuracy(model, X, LABELS, 0.2)


def test_threshold_classifier_with_overridden_predict_raises():
    model = make_subclass(ThresholdMixin, FixedThresholdClassifier)(AdversarialClassifier(0.1))
    with pytest.raises(ValueError, match="overrides predict"):
        robust_accuracy(model.fit(X, LABELS), X, LABELS, 0.2)


def test_prediction_intervals_with_overridden_predict_raise():
    model = make_model(AffineMixin, TwoStageRegressorCV, "bare").fit(X, y)
    with pytest.raises(ValueError, match="overrides predict"):
        prediction_intervals(model, X, y, X)
