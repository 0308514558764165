"""Conversion of fitted models to plain scikit-learn objects, which load without fastadv."""

from copy import copy, deepcopy
from typing import Any

from sklearn.base import BaseEstimator, is_classifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from fastadv._estimators.base import LinearModel, is_overridden
from fastadv._estimators.robust_pipeline import RobustPipeline
from fastadv._types import Array
from fastadv._validation.devices import dispatch_arrays

# The exported model computes these from the coefficients, so it cannot reproduce an override of one.
_PREDICTION_METHODS = ("predict", "decision_function", "predict_proba", "predict_log_proba")


def _check_no_override(model: Any) -> None:
    """Raise if ``model`` overrides a prediction method of its fastadv base class."""
    for name in _PREDICTION_METHODS:
        if is_overridden(model, name):
            raise ValueError(
                f"to_sklearn cannot export {type(model).__name__}, because it overrides {name} and a plain "
                "linear model would give other predictions."
            )


def _create_unfitted_model(model: Any) -> Any:
    """Return the unfitted scikit-learn linear model that has the same task as ``model``."""
    return LogisticRegression() if is_classifier(model) else LinearRegression()


def _export_linear_model(model: Any, coef: Array, intercept: Array | float) -> Any:
    """Return a scikit-learn model with this ``coef`` and ``intercept``, and the metadata of ``model``."""
    _check_no_override(model)
    exported = _create_unfitted_model(model)
    exported.coef_ = deepcopy(coef)
    exported.intercept_ = deepcopy(intercept)
    for name in ("classes_", "n_features_in_", "feature_names_in_"):
        if hasattr(model, name):
            setattr(exported, name, deepcopy(getattr(model, name)))
    return exported


def _export_robust_pipeline(model: RobustPipeline) -> Pipeline:
    """Return a ``Pipeline`` of a copy of the fitted transformer and a linear model of its output."""
    _check_no_override(model)
    estimator = _export_linear_model(model.estimator_, *model._get_output_coef_and_intercept())
    return Pipeline([("transformer", _export_object(model.transformer_)), ("estimator", estimator)])


def _export_object(value: Any) -> Any:
    """Return a copy of ``value`` in which every fastadv object, at any depth, is replaced."""
    if isinstance(value, RobustPipeline) and hasattr(value, "estimator_"):
        return _export_robust_pipeline(value)
    if isinstance(value, LinearModel) and hasattr(value, "coef_"):
        return _export_linear_model(value, value.coef_, value.intercept_)
    if isinstance(value, RobustPipeline | LinearModel):  # the template that a meta-estimator clones
        return _create_unfitted_model(value)
    if hasattr(value, "best_estimator_"):  # a search predicts with this estimator alone
        _check_no_override(value)
        return _export_object(value.best_estimator_)
    if type(value) in (list, tuple):
        return type(value)(map(_export_object, value))
    if isinstance(value, dict):
        mapping = copy(value)
        mapping.update({key: _export_object(entry) for key, entry in value.items()})
        return mapping

    package = type(value).__module__.partition(".")[0]
    if package == "fastadv":  # a splitter or a scorer, which only fit uses
        return None
    if isinstance(value, BaseEstimator) or (package == "sklearn" and hasattr(value, "__dict__")):
        exported = copy(value)
        vars(exported).update(_export_object(vars(value)))
        return exported
    return deepcopy(value)


@dispatch_arrays
def to_sklearn(model: BaseEstimator) -> BaseEstimator:
    """Export a fitted model as plain scikit-learn objects that give the same predictions.

    The result holds only what prediction needs, and loads without fastadv. It shares no state with
    ``model``. It does not know the threat, so calling ``fit`` on it trains an ordinary model.

    Parameters
    ----------
    model : estimator
        A fitted fastadv estimator or :class:`RobustPipeline`, or a fitted scikit-learn meta-estimator that
        contains one, such as a ``Pipeline`` or a ``GridSearchCV``.

    Returns
    -------
    estimator
        A ``LinearRegression`` for a regressor, a ``LogisticRegression`` for a classifier, and a ``Pipeline``
        for a :class:`RobustPipeline`. A search gives its best estimator. Any other meta-estimator keeps its
        class.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressorCV, to_sklearn
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = TwoStageRegressorCV(0.01).fit(X, y)
    >>> deployed = to_sklearn(model)
    >>> deployed
    LinearRegression()
    >>> np.allclose(deployed.predict(X), model.predict(X))
    True
    """
    check_is_fitted(model)
    return _export_object(model)
