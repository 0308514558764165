"""``to_sklearn`` gives plain scikit-learn objects with the same outputs, which other programs can load."""

import pickle

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, SplineTransformer, StandardScaler

import fastadv
from fastadv import AdversarialClassifier, LabeledKFold, RobustPipeline, Swap, TwoStageRegressor, to_sklearn
from fastadv.metrics import adversarial_scorer

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(60, 3)), columns=["a", "b", "c"])
y = X.to_numpy() @ [1, -2, 0.5] + rng.normal(size=60)
BINARY = np.where(y > 0, "high", "low")
MULTICLASS = np.digitize(y, [-1, 1])
TABLE = X.assign(level=rng.choice(["u", "v", "w"], 60))
SMALL_GRID = {"ridge_alphas": [1.0], "train_epsilons": [0.1], "cv": 2}
OPTIONS = {
    "TwoStageRegressor": {},
    "TwoStageRegressorCV": {},
    "AdversarialRegressor": {},
    "AdversarialRegressorCV": SMALL_GRID,
    "PseudoLabelRegressor": {},
    "AdversarialClassifier": {},
    "AdversarialClassifierCV": SMALL_GRID,
    "PseudoLabelClassifier": {"teacher": AdversarialClassifier(0.0)},
}


def fit_estimator(name, labels):
    return getattr(fastadv, name)(0.1, standardize=True, **OPTIONS[name]).fit(X, labels)


def fit_pipeline(estimator_class, labels):
    transformer = make_column_transformer((StandardScaler(), ["a", "b", "c"]), (OneHotEncoder(), ["level"]))
    return RobustPipeline(transformer, estimator_class(threat={"a": 0.2}, norm=np.inf)).fit(TABLE, labels)


def assert_same_outputs(exported, model, table):
    if not is_classifier(model):
        assert_allclose(exported.predict(table), model.predict(table), rtol=1e-12, strict=True)
        return
    assert_array_equal(exported.predict(table), model.predict(table))
    assert_array_equal(exported.classes_, model.classes_)
    for name in ("decision_function", "predict_proba"):
        if hasattr(model, name):
            assert_allclose(getattr(exported, name)(table), getattr(model, name)(table), rtol=1e-12)


def check_export(model, table):
    stored = pickle.dumps(to_sklearn(model))
    assert b"fastadv" not in stored
    exported = pickle.loads(stored)
    assert_same_outputs(exported, model, table)
    assert_array_equal(exported.feature_names_in_, table.columns)


@pytest.mark.parametrize("name", OPTIONS)
def test_every_estimator_keeps_its_outputs_and_feature_names(name):
    label_sets = [BINARY, MULTICLASS] if "Classifier" in name else [y, y[:, None], np.column_stack([y, -y])]
    for labels in label_sets:
        check_export(fit_estimator(name, labels), X)


@pytest.mark.parametrize(
    ("estimator_class", "labels"), [(TwoStageRegressor, y), (AdversarialClassifier, MULTICLASS)]
)
def test_robust_pipeline_round_trips_through_skops(estimator_class, labels):
    model = fit_pipeline(estimator_class, labels)
    check_export(model, TABLE)
    # With no list of trusted types, skops refuses every class outside scikit-learn, NumPy and SciPy.
    loaded = skops.io.loads(skops.io.dumps(to_sklearn(model)))
    assert_same_outputs(loaded, model, TABLE)


@pytest.mark.parametrize(
    ("estimator_class", "labels"),
    [(TwoStageRegressor, y), (AdversarialClassifier, BINARY), (AdversarialClassifier, MULTICLASS)],
)
def test_robust_pipeline_round_trips_through_onnx(estimator_class, labels):
    onnxruntime = pytest.importorskip("onnxruntime")
    skl2onnx = pytest.importorskip("skl2onnx")
    model = fit_pipeline(estimator_class, labels)
    options = {"zipmap": False} if is_classifier(model) else None
    graph = skl2onnx.to_onnx(to_sklearn(model), TABLE[:1].astype({"level": object}), options=options)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    outputs = session.run(None, {name: TABLE[[name]].to_numpy() for name in TABLE})
    # The ONNX operators for linear models compute in float32.
    if is_classifier(model):
        assert_array_equal(outputs[0], model.predict(TABLE))
        assert_allclose(outputs[1], model.predict_proba(TABLE), atol=1e-5)
    else:
        assert_allclose(outputs[0].ravel(), model.predict(TABLE), atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), TwoStageRegressor(0.1)),
        GridSearchCV(TwoStageRegressor(0.1), {"ridge_alpha": [1, 10]}, scoring=adversarial_scorer(0.1)),
        TransformedTargetRegressor(TwoStageRegressor(0.1), func=np.arcsinh, inverse_func=np.sinh),
        CalibratedClassifierCV(AdversarialClassifier(0.1), cv=LabeledKFold(2)),
        FixedThresholdClassifier(FrozenEstimator(AdversarialClassifier(0.1).fit(X, BINARY)), threshold=0.3),
    ],
    ids=lambda model: type(model).__name__,
)
def test_meta_estimators_are_exported_and_left_unchanged(model):
    model.fit(X, BINARY if is_classifier(model) else y)
    stored = pickle.dumps(model)
    check_export(model, X)
    assert pickle.dumps(model) == stored


def test_robust_pipeline_with_bins_and_splines_keeps_its_outputs():
    transformer = make_column_transformer(
        (KBinsDiscretizer(4), ["a"]), (SplineTransformer(), ["b"]), (OneHotEncoder(), ["level"])
    )
    estimator = TwoStageRegressor(threat={"a": 0.2, "b": 0.1, "level": Swap({"u": ["v"]})}, norm=np.inf)
    check_export(RobustPipeline(transformer, estimator).fit(TABLE, y), TABLE)


def test_export_is_as_small_as_ridge():
    wide_X = rng.normal(size=(220, 200))
    model = TwoStageRegressor(0.1).fit(wide_X, wide_X[:, 0])
    ridge_size = len(pickle.dumps(Ridge().fit(wide_X, wide_X[:, 0])))
    assert len(pickle.dumps(to_sklearn(model))) <= ridge_size < len(pickle.dumps(model)) / 100


def test_export_after_partial_fit_shares_no_array():
    model = TwoStageRegressor(0.1).partial_fit(X, y)
    exported = to_sklearn(model)
    assert_same_outputs(exported, model, X)
    assert not np.shares_memory(exported.coef_, model.coef_)


def test_unfitted_model_raises():
    for model in (TwoStageRegressor(0.1), RobustPipeline(StandardScaler(), TwoStageRegressor(0.1))):
        with pytest.raises(NotFittedError):
            to_sklearn(model)


def test_overridden_predict_raises():
    class Doubled(TwoStageRegressor):
        def predict(self, X):
            return 2 * super().predict(X)

    with pytest.raises(ValueError, match="Doubled, because it overrides predict"):
        to_sklearn(make_pipeline(StandardScaler(), Doubled(0.1)).fit(X, y))
