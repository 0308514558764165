"""A user's program, which ``make lint`` type-checks.

``warn_unused_ignores`` is on, so each ``type: ignore`` asserts that mypy rejects its line.
"""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import fastadv
from fastadv import AdversarialClassifierCV, Direction, Move, ThreatLike, TwoStageRegressorCV

type Floats = NDArray[np.float64]


def fit_regressor(X: Floats, y: Floats, threat: ThreatLike) -> None:
    model = TwoStageRegressorCV("auto", threat=threat, covariance=np.cov(X.T), method="exact").fit(X, y)
    assert_type(model, TwoStageRegressorCV)
    assert_type(model.predict(X), Floats)
    assert_type(model.score(X, y), float)
    assert_type(model.coef_, Floats)
    assert_type(model.ridge_alpha_, float | Floats)
    assert_type(model.best_loss_, float | Floats)
    assert_type(fastadv.cv_path(X, y, model.ridge_alphas_, [0.1]).loss, Floats)
    untuned = fastadv.TwoStageRegressor(model.epsilon_, model.ridge_alpha_, noise_var=model.noise_var_)
    assert_type(untuned.fit(X, y).clean_coef_, Floats)


def fit_classifier(X: Floats, y: list[str]) -> None:
    model = AdversarialClassifierCV(0.1, norm=np.inf, class_weight="balanced").fit(X, y)
    assert_type(model.predict(X), NDArray[Any])
    assert_type(model.predict_proba(X), Floats)
    assert_type(model.ridge_alpha_, float)
    assert_type(model.epsilon_, float)


def fit_pipeline(X: Floats, y: list[str], transformer: Any) -> None:
    model = fastadv.RobustPipeline(transformer, AdversarialClassifierCV(0.1)).fit(X, y)
    assert_type(model.predict(X), NDArray[Any])
    assert_type(model.decision_function(X), Floats)
    assert_type(model.predict_proba(X), Floats)
    assert_type(model.predict_log_proba(X), Floats)


def pass_each_kind_of_threat(X: Floats, y: Floats) -> None:
    fit_regressor(X, y, X.std(axis=0))
    fit_regressor(X, y, [0.1, 0, 2])
    fit_regressor(X, y, Direction(X[0]))
    fit_regressor(X, y, Move(0.1))
    fit_regressor(X, y, {"income": Move(up=0.3, relative=True), "age": 1.0})


def misspell_options() -> None:
    TwoStageRegressorCV("atuo")  # type: ignore[arg-type]
    TwoStageRegressorCV(method="exakt")  # type: ignore[arg-type]
    TwoStageRegressorCV(covariance="emprical")  # type: ignore[arg-type]
    AdversarialClassifierCV(0.1, class_weight="balance")  # type: ignore[arg-type]
