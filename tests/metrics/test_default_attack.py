"""Omitted attack parameters are taken from the fitted model, and labels must be among its classes."""

import pickle

import dask.array as da
import numpy as np
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastadv
from fastadv import Direction
from fastadv.metrics import (
    adversarial_mse,
    adversarial_scorer,
    attack,
    certified_radius,
    population_risk,
    robust_accuracy,
    vulnerability,
)
from fastadv.plot import AttackDisplay, VulnerabilityDisplay

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3)) * [1, 2, 3]
y = X @ [1, -1, 0.5] + rng.normal(size=60)
RADII = [0.5, 1, 2]
ESTIMATORS = [
    getattr(fastadv, name) for name in fastadv.__all__ if "Regressor" in name or "Classifier" in name
]


@pytest.mark.parametrize("estimator_type", ESTIMATORS)
def test_default_attack_is_fitted_threat(estimator_type):
    is_classifier = "Classifier" in estimator_type.__name__
    labels = y > 0 if is_classifier else y
    metric = robust_accuracy if is_classifier else adversarial_mse
    model = estimator_type(0.2, threat=RADII, norm=np.inf, standardize=True).fit(X, labels)
    threat_options = {"epsilon": 0.2, "norm": np.inf, "threat": RADII}
    expected = metric(model, X, labels, **threat_options)
    assert metric(model, X, labels) == expected != metric(model, X, labels, 0.2, 2, threat=RADII)
    assert metric(model, X, labels, 0.2, threat=RADII) == expected
    assert abs(pickle.loads(pickle.dumps(adversarial_scorer()))(model, X, labels)) == expected
    assert_array_equal(attack(model, X, labels), attack(model, X, labels, **threat_options))
    assert_array_equal(vulnerability(model, X), vulnerability(model, X, **threat_options))
    if is_classifier:
        assert_array_equal(certified_radius(model, X), certified_radius(model, X, np.inf, threat=RADII))
    else:
        assert population_risk(model, [1, -1, 0.5]) == population_risk(model, [1, -1, 0.5], **threat_options)


def test_explicit_attack_inherits_only_the_norm():
    model = fastadv.TwoStageRegressor(0.2, threat=RADII, norm=np.inf).fit(X, y)
    assert_allclose(vulnerability(model, X, 0.3), 0.3 * np.abs(model.coef_))
    assert_allclose(vulnerability(model, X, threat=[1, 0, 0]), [abs(model.coef_[0]), 0, 0])
    assert_allclose(vulnerability(model, X, threat=Direction([1, 1, 0])), abs(model.coef_[:2].sum()))


def test_default_epsilon_is_per_target():
    Y = np.column_stack([y, X[:, 0] + 3 * rng.normal(size=60)])
    model = fastadv.TwoStageRegressorCV("auto").fit(X, Y)
    assert model.epsilon_[0] != model.epsilon_[1]
    shifts = model.epsilon_ * np.linalg.norm(model.coef_, axis=1)
    assert adversarial_mse(model, X, Y) == pytest.approx(np.mean((abs(Y - model.predict(X)) + shifts) ** 2))
    assert_allclose(vulnerability(model, X).sum(axis=1), shifts)
    assert_allclose(np.linalg.norm(attack(model, X, Y) - X, axis=2).mean(axis=1), model.epsilon_)


def test_default_attack_is_found_inside_wrappers():
    inner = fastadv.TwoStageRegressor(0.2, norm=np.inf)
    for model in (GridSearchCV(inner, {}), TransformedTargetRegressor(inner, transformer=StandardScaler())):
        assert adversarial_mse(model.fit(X, y), X, y) == adversarial_mse(model, X, y, 0.2, np.inf)


def test_fitted_threat_in_transformed_units_raises_value_error():
    model = make_pipeline(StandardScaler(), fastadv.AdversarialClassifier(0.2, threat=RADII)).fit(X, y > 0)
    for call in (lambda: robust_accuracy(model, X, y > 0), lambda: certified_radius(model, X)):
        with pytest.raises(ValueError, match="units of the output of StandardScaler"):
            call()
    with pytest.raises(ValueError, match="Ridge was not fitted against one"):
        adversarial_scorer()(Ridge().fit(X, y), X, y)


def test_displays_use_one_attack_for_all_models():
    robust = fastadv.TwoStageRegressor(0.2, threat=RADII, norm=np.inf).fit(X, y)
    models = {"ridge": Ridge().fit(X, y), "robust": robust}
    expected = adversarial_mse(models["ridge"], X, y, 0.4, np.inf, threat=RADII)
    for threat_options in ({}, {"epsilons": [0.4], "threat": RADII}):
        assert AttackDisplay.from_estimators(models, X, y, **threat_options).losses["ridge"][-1] == expected
    assert_allclose(VulnerabilityDisplay.from_estimator(robust, X).shares, 0.2 * abs(robust.coef_) * RADII)
    models["ball"] = fastadv.TwoStageRegressor(0.2).fit(X, y)
    with pytest.raises(ValueError, match="pass norm"):
        AttackDisplay.from_estimators(models, X, y, [0.4])
    plt.close("all")


def test_labels_without_known_class_raise_value_error():
    model = LogisticRegression().fit(X, np.where(y > 0, "yes", "no"))
    labels = np.where(y > 0, "accept", "reject")
    for call in (
        lambda: attack(model, X, labels, 0.1),
        lambda: robust_accuracy(model, X, labels, 0.1),
        lambda: robust_accuracy(model, da.from_array(X, chunks=20), da.from_array(labels, chunks=20), 0.1),
        lambda: adversarial_scorer(0.1)(model, X, labels),
        lambda: AttackDisplay.from_estimators({"model": model}, X, labels, [0.1]),
    ):
        with pytest.raises(ValueError, match="None of y's labels is a class"):
            call()
