"""Inspection of a fitted model: its steps, its outputs, its coefficients and the threat of its fit.

The outputs of a regressor are its predictions, one per target. The outputs of a classifier are its scores,
one per class, and it predicts the class with the highest score.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_selection import SelectorMixin
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    RobustScaler,
    StandardScaler,
)
from sklearn.utils.validation import check_is_fitted

from fastadv._data.tables import get_column_values, get_first_rows, replace_columns, take_rows, to_dense
from fastadv._estimators.base import LinearModel, has_output_override, is_overridden
from fastadv._estimators.robust_pipeline import RobustPipeline
from fastadv._estimators.wrappers import iter_inner_estimators, transform_steps
from fastadv._threat import check_epsilon, check_norm, has_directions, has_moves
from fastadv._types import Array, Matrix, Vector

_SCALERS = (StandardScaler, RobustScaler, MaxAbsScaler, MinMaxScaler)
# Scores within this relative tolerance are tied, so that rounding may select either class.
_SCORE_TIE_RTOL = 1e-9
# The outputs at which a model with coef_ is tested. The large ones reveal a link function or clipping.
_TEST_OUTPUTS = [0, 1, -1, 1e6, -1e6]
# Tolerances of that test, relative to the output and to the intercept. They accept float32 models.
_OUTPUT_RTOL = 1e-4
_INTERCEPT_RTOL = 1e-6
# The number of rows on which an estimator without coef_ is tested for affinity. Any one usually shows it.
_N_AFFINITY_TEST_ROWS = 32
# The tolerance of that test, which accepts float32 models.
_AFFINITY_RTOL = 1e-5
# A probability this close to the logistic function of the score equals it, up to float32 rounding.
_PROBA_ATOL = 1e-5
# A score equal to the decision threshold is positive, so the threshold is lowered by this rounding margin.
_THRESHOLD_RTOL = 1e-13
# Probability thresholds are clipped to this range, so that their log-odds are finite.
_PROBA_RANGE = (np.finfo(np.float64).tiny, 1 - np.finfo(np.float64).epsneg)


@dataclass(frozen=True)
class AttackConfig:
    """The parameters of an attack. ``threat`` is not parsed, and ``epsilon`` may be one per target."""

    epsilon: Any
    norm: float
    threat: Any


@dataclass(frozen=True)
class UnwrappedModel:
    """A fitted model, separated into the steps that its input passes through.

    Attributes
    ----------
    original : estimator
        The model as the user passed it.
    predictor : estimator
        The model without its decision threshold. It computes the outputs from the raw table.
    transformers : list of transformer
        The fitted steps before ``estimator``, without the pipelines and searches around them.
    estimator : estimator
        The last step.
    thresholder : estimator or None
        The ``FixedThresholdClassifier`` or ``TunedThresholdClassifierCV`` around the classifier, if any.
    robust_pipeline : RobustPipeline or None
        The pipeline that ``estimator`` was taken from, if any.
    """

    original: Any
    predictor: Any
    transformers: list[Any]
    estimator: Any
    thresholder: Any
    robust_pipeline: RobustPipeline | None

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Unwrap ``model``, and raise an error unless it is a fitted regressor or classifier."""
        predictor = model
        steps = list(iter_inner_estimators(model))
        thresholder = None
        while steps and isinstance(steps[-1], FixedThresholdClassifier | TunedThresholdClassifierCV):
            wrapper = steps.pop()
            thresholder = thresholder or wrapper  # only the outermost threshold determines the class
            # A fixed threshold around a fitted classifier does not have to be fitted itself.
            steps += iter_inner_estimators(getattr(wrapper, "estimator_", wrapper.estimator))
            predictor = make_pipeline(*steps) if len(steps) > 1 else steps[0]
        pipeline = steps.pop() if steps and isinstance(steps[-1], RobustPipeline) else None
        if pipeline is not None:
            check_is_fitted(pipeline, "estimator_")
            steps += [*iter_inner_estimators(pipeline.transformer_), pipeline.estimator_]
        estimator = steps.pop() if steps else None
        if isinstance(estimator, BaseEstimator):
            check_is_fitted(estimator)
        if not (hasattr(estimator, "predict") or hasattr(estimator, "coef_")):
            raise ValueError(f"model must be a fitted regressor or classifier, got {type(model).__name__}.")
        return cls(model, predictor, steps, estimator, thresholder, pipeline)

    @property
    def name(self) -> str:
        """The class name of the model, for error messages."""
        return type(self.predictor).__name__

    @property
    def is_classifier(self) -> bool:
        return hasattr(self.estimator, "classes_")

    @property
    def is_calibrated(self) -> bool:
        return isinstance(self.estimator, CalibratedClassifierCV)

    @cached_property
    def inner_models(self) -> list[UnwrappedModel]:
        """The models inside a ``TransformedTargetRegressor`` or a ``CalibratedClassifierCV``."""
        if isinstance(self.estimator, TransformedTargetRegressor):
            return [self.from_model(self.estimator.regressor_)]
        members = self.estimator.calibrated_classifiers_ if self.is_calibrated else []
        return [self.from_model(member.estimator) for member in members]

    @cached_property
    def has_link(self) -> bool:
        """Whether the outputs are a function of those of ``inner_models``, or of a GLM's linear predictor."""
        if has_output_override(self.predictor):
            return False
        is_glm = (
            hasattr(self.estimator, "coef_") and not self.is_classifier and self.linear_parameters is None
        )
        return is_glm or bool(self.inner_models)

    @cached_property
    def traced_steps(self) -> list[Any]:
        """``transformers``, and then those of ``inner_models`` as parallel branches."""
        pipelines = [Pipeline(list(enumerate(inner.traced_steps))) for inner in self.inner_models]
        return [*self.transformers, FeatureUnion(list(enumerate(pipelines)))]

    def find_nonlinear_estimator(self, X: Any) -> str | None:
        """Return the name of the final estimator, unless it is affine in its input up to a link function.

        An estimator without ``coef_`` is tested at the midpoints of segments that start at the rows of X.
        """
        if hasattr(self.estimator, "coef_"):
            return None
        features = transform_steps(
            self.transformers, take_rows(X, np.arange(X.shape[0])[:_N_AFFINITY_TEST_ROWS])
        )
        if self.inner_models:
            return self.inner_models[0].find_nonlinear_estimator(features)
        estimator = replace(self, predictor=self.estimator)
        columns = np.arange(features.shape[1])
        try:
            start = to_dense(get_column_values(features, columns))
            step = np.random.default_rng(0).random(start.shape) * (1 + 2 * np.abs(start).max(axis=0))
            outputs = np.array(
                [
                    estimator.compute_outputs(replace_columns(features, columns, start + k * step))
                    for k in range(3)
                ]
            )
        except Exception:  # for example, the estimator takes text
            return type(self.estimator).__name__
        increments = np.diff(outputs - outputs[..., :1] * self.is_classifier, axis=0)
        tolerance = _AFFINITY_RTOL * np.abs(increments).max()
        is_affine = np.abs(increments[1] - increments[0]).max() < tolerance
        return None if is_affine else type(self.estimator).__name__

    def get_classes(self) -> Array:
        """Return the classes of a classifier, in the order of its scores."""
        if hasattr(self.estimator, "decision_function_shape") and len(self.estimator.classes_) > 2:
            raise ValueError(
                f"model must predict the class with the highest score, but {type(self.estimator).__name__} "
                "predicts by votes between pairs of classes."
            )
        return np.asarray(self.estimator.classes_)

    def compute_outputs(self, X: Any) -> Matrix:
        """Return the outputs, (n_rows, n_outputs), in the model's dtype. The first of 2 classes scores 0."""
        if not self.is_classifier:
            return np.reshape(np.asarray(self.predictor.predict(X)), (X.shape[0], -1))
        if self.is_calibrated:  # halved, so that the difference of two scores is the probability minus 0.5
            return np.asarray(self.predictor.predict_proba(X)) / 2
        methods = [
            name for name in ("decision_function", "predict_log_proba") if hasattr(self.predictor, name)
        ]
        if not methods:
            raise ValueError("it has neither decision_function nor predict_log_proba")
        scores = np.reshape(np.asarray(getattr(self.predictor, methods[0])(X)), (X.shape[0], -1))
        return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores

    def predicts_highest_score(self, X: Any, scores: Matrix) -> bool:
        """Return whether ``predict`` gives each row of X one class, the one with the highest ``scores``."""
        predictions = np.asarray(self.predictor.predict(X))
        if predictions.shape != (len(scores),):
            return False
        is_below_max = scores < scores.max(axis=1, keepdims=True) - _SCORE_TIE_RTOL * np.abs(scores)
        is_predicted = predictions[:, None] == np.asarray(self.estimator.classes_)
        return not (is_below_max & is_predicted).any()

    def compute_score_threshold(self, X: Any) -> float | None:
        """Return the amount by which the second class's score must exceed the first's to be predicted.

        It is None without a ``thresholder``. X is used to check how probabilities depend on the scores.
        """
        wrapper = self.thresholder
        if wrapper is None:
            return None
        if is_overridden(wrapper, "predict"):
            raise ValueError(
                f"{type(wrapper).__name__} overrides predict, so its decision threshold is unknown."
            )
        method = wrapper.response_method
        is_proba = method == "predict_proba" or (
            method == "auto" and hasattr(self.predictor, "predict_proba")
        )
        if isinstance(wrapper, FixedThresholdClassifier):
            threshold = wrapper.threshold
            pos_label = wrapper.pos_label
        else:
            threshold = wrapper.best_threshold_
            pos_label = wrapper._curve_scorer._get_pos_label()  # scikit-learn has no public accessor
        if threshold == "auto":
            score = 0.0
        elif self.is_calibrated:
            score = float(threshold) - 0.5
        elif is_proba:
            score = float(logit(np.clip(float(threshold), *_PROBA_RANGE)))
        else:
            score = float(threshold)
        if is_proba and not self.is_calibrated:
            self._check_logistic_proba(X)

        score -= _THRESHOLD_RTOL * (1 + abs(score))
        is_first_positive = pos_label is not None and pos_label == self.estimator.classes_[0]
        return -score if is_first_positive else score

    def _check_logistic_proba(self, X: Any) -> None:
        # Each call gets a copy of the rows, because a step may modify its input.
        scores = self.compute_outputs(get_first_rows(X, copy=True))
        proba = self.predictor.predict_proba(get_first_rows(X, copy=True))[:, 1]
        if np.abs(expit(scores[:, 1] - scores[:, 0]) - proba).max() > _PROBA_ATOL:
            raise ValueError(
                f"The threshold is on a probability, but that of {type(self.estimator).__name__} is not the "
                "logistic function of its score. Set the threshold with response_method='decision_function'."
            )

    @cached_property
    def linear_parameters(self) -> tuple[Matrix, Vector] | None:
        """The coefficients, (n_outputs, n_features), and intercepts of ``estimator``, if it is linear."""
        estimator = self.estimator
        if not hasattr(estimator, "coef_") or has_output_override(self.predictor):
            return None
        coef, intercept = estimator.coef_, getattr(estimator, "intercept_", 0.0)
        if self.robust_pipeline is not None:  # its estimator may use another basis than transformer_
            coef, intercept = self.robust_pipeline._get_output_coef_and_intercept()
        coef = np.atleast_2d(to_dense(coef))
        is_binary = self.is_classifier and len(coef) == 1
        output_coef = np.vstack([np.zeros_like(coef), coef]) if is_binary else coef
        if type(estimator).__module__.partition(".")[0] == "fastadv" or not hasattr(estimator, "predict"):
            intercept = np.zeros(len(coef)) + intercept
            return output_coef, np.append(0.0, intercept) if is_binary else intercept
        measured_intercept = self._measure_intercept(output_coef)
        return None if measured_intercept is None else (output_coef, measured_intercept)

    def _measure_intercept(self, coef: Matrix) -> Vector | None:
        """Return the outputs of ``estimator`` minus ``X @ coef.T`` if that is constant, or else None.

        Having ``coef_`` does not imply linearity: a GLM has a link function, and the ``intercept_`` of PLS
        applies to centered rows.
        """
        estimator = copy.copy(self.estimator)
        vars(estimator).pop("feature_names_in_", None)  # so that it accepts an array without a warning
        last_step = replace(self, predictor=estimator)
        coef_norms = np.abs(coef).sum(axis=1)
        unit_step = np.sign(coef[coef_norms.argmax()]) / (coef_norms.max() or 1)
        test_rows = np.outer(_TEST_OUTPUTS, unit_step)
        expected = test_rows @ coef.T
        with np.errstate(all="ignore"):
            try:
                outputs = last_step.compute_outputs(test_rows)
                if self.is_classifier and not last_step.predicts_highest_score(test_rows, outputs):
                    return None
                offsets = outputs - expected
            except Exception:  # whatever the cause, the estimator is not a linear function of an array
                return None
        intercept: Vector = offsets[0]
        tolerance = _OUTPUT_RTOL * np.abs(expected).max(axis=1, keepdims=True)
        tolerance = tolerance + _INTERCEPT_RTOL * np.abs(intercept)
        return intercept if (np.abs(offsets - intercept) <= tolerance).all() else None

    def _get_estimator_slopes(self) -> Matrix | None:
        """Return the Jacobian of ``estimator`` if it is a linear model, whose target may be scaled."""
        if type(self.estimator) is not TransformedTargetRegressor:
            return None if self.linear_parameters is None else self.linear_parameters[0]
        target_transformer = self.estimator.transformer_
        is_scaler = type(target_transformer) in (*_SCALERS, FunctionTransformer)
        if not is_scaler or has_output_override(self.predictor):
            return None
        slopes = self.inner_models[0].get_input_slopes()
        target_scales = _apply_chain_rule(target_transformer, np.ones((1, 1)))
        if slopes is None or target_scales is None:
            return None
        return slopes / target_scales.T

    @cached_property
    def affine_suffix(self) -> tuple[list[Any], Matrix | None]:
        """The transformers up to the last one not known to be affine, and the Jacobian of all later steps.

        The Jacobian is None if ``estimator`` is not known to be linear.
        """
        transformers = list(self.transformers)
        slopes = self._get_estimator_slopes()
        while slopes is not None and transformers:
            input_slopes = _apply_chain_rule(transformers[-1], slopes)
            if input_slopes is None:
                break
            transformers.pop()
            slopes = input_slopes
        return transformers, slopes

    def get_input_slopes(self) -> Matrix | None:
        """Return the Jacobian, (n_outputs, n_features), if every step is known to be affine, or else None."""
        transformers, slopes = self.affine_suffix
        return None if transformers else slopes

    @cached_property
    def _fitted_attack(self) -> tuple[AttackConfig, list[Any]] | None:
        """The attack that the model was fitted against, and the transformers that precede its input."""
        if isinstance(self.estimator, TransformedTargetRegressor):
            inner = self.inner_models[0]._fitted_attack
            return None if inner is None else (inner[0], self.transformers + inner[1])
        if not isinstance(self.estimator, LinearModel):
            return None
        template: Any = self.estimator
        preceding = self.transformers
        if self.robust_pipeline is not None:
            template = self.robust_pipeline.estimator
            n_inner_steps = len(list(iter_inner_estimators(self.robust_pipeline.transformer_)))
            preceding = preceding[: len(preceding) - n_inner_steps]
        epsilon = np.asarray(self.estimator.epsilon_, dtype=np.float64)
        return AttackConfig(epsilon, check_norm(template.norm), template.threat), preceding

    @property
    def fitted_attack(self) -> AttackConfig | None:
        """The attack that the model was fitted against, if any. It may apply to transformed features."""
        return None if self._fitted_attack is None else self._fitted_attack[0]

    def get_default_attack(self) -> AttackConfig:
        """Return ``fitted_attack``, and raise an error unless there is one that applies to the raw table."""
        if self._fitted_attack is None:
            raise ValueError(
                f"epsilon is needed, unless a threat is given: this {self.name} was not fitted against one."
            )
        config, preceding = self._fitted_attack
        if preceding:
            raise ValueError(
                f"The model's threat is in the units of the output of {type(preceding[-1]).__name__}, but a "
                "metric attacks X. Pass epsilon or threat in the units of X, or fit a RobustPipeline, whose "
                "threat applies to its input."
            )
        return config


def _apply_chain_rule(transformer: Any, slopes: Matrix) -> Matrix | None:
    """Convert ``slopes`` from the transformer's output to its input, if it is known to be affine."""
    transformer_type = type(transformer)
    if transformer_type in _SCALERS and not getattr(transformer, "clip", False):
        scale = transformer.scale_ if transformer.scale_ is not None else 1.0
        return slopes * scale if transformer_type is MinMaxScaler else slopes / scale
    if transformer_type in (PCA, TruncatedSVD) and not getattr(transformer, "whiten", False):
        return slopes @ transformer.components_
    if transformer_type is FunctionTransformer and transformer.func is transformer.inverse_func is None:
        return slopes
    if isinstance(transformer, SelectorMixin):
        return np.asarray(transformer.inverse_transform(slopes))
    return None


def resolve_norm(models: list[UnwrappedModel], norm: Any, threat: Any) -> float:
    """Return ``norm`` if given, else the norm that ``threat`` implies, else that of ``models``, else 2."""
    if norm is not None:
        return check_norm(norm)
    if has_directions(threat):
        return 2.0
    if has_moves(threat):
        return np.inf
    norms = {model.fitted_attack.norm for model in models if model.fitted_attack is not None}
    if len(norms) > 1:
        raise ValueError("Some of these models were fitted with norm=2 and some with np.inf: pass norm.")
    return norms.pop() if norms else 2.0


def resolve_attack(model: UnwrappedModel, epsilon: Any, norm: Any, threat: Any) -> AttackConfig:
    """Fill in the defaults of an attack. ``epsilon`` and ``threat`` come from the model if both are None."""
    if epsilon is not None or threat is not None:
        return AttackConfig(check_epsilon(epsilon, threat), resolve_norm([model], norm, threat), threat)
    config = model.get_default_attack()
    return replace(config, norm=resolve_norm([model], norm, config.threat))
