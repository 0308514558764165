"""Adversarially robust linear regression and classification for scikit-learn."""

from fastadv import datasets, metrics, plot, theory
from fastadv._estimators.adversarial import AdversarialPath, AdversarialRegressor, adversarial_path
from fastadv._estimators.adversarial_cv import AdversarialRegressorCV
from fastadv._estimators.classifier import AdversarialClassifier
from fastadv._estimators.classifier_cv import AdversarialClassifierCV
from fastadv._estimators.cv_path import CVPath, cv_path
from fastadv._estimators.export import to_sklearn
from fastadv._estimators.intervals import prediction_intervals
from fastadv._estimators.out_of_fold import (
    LossComparison,
    OutOfFoldResult,
    compare_losses,
    predict_out_of_fold,
)
from fastadv._estimators.pseudo_label import PseudoLabelRegressor
from fastadv._estimators.pseudo_label_classifier import PseudoLabelClassifier
from fastadv._estimators.robust_pipeline import RobustPipeline
from fastadv._estimators.two_stage import TwoStageRegressor
from fastadv._estimators.two_stage_cv import TwoStageRegressorCV
from fastadv._model_selection.splits import LabeledKFold
from fastadv._threat.drift import drift_threat
from fastadv._threat.specifications import Direction, Move, Swap
from fastadv._two_stage.shrinkage import solve_shrinkage
from fastadv._types import ThreatLike

__version__ = "0.4.0"

__all__ = [
    "AdversarialClassifier",
    "AdversarialClassifierCV",
    "AdversarialPath",
    "AdversarialRegressor",
    "AdversarialRegressorCV",
    "CVPath",
    "Direction",
    "LabeledKFold",
    "LossComparison",
    "Move",
    "OutOfFoldResult",
    "PseudoLabelClassifier",
    "PseudoLabelRegressor",
    "RobustPipeline",
    "Swap",
    "ThreatLike",
    "TwoStageRegressor",
    "TwoStageRegressorCV",
    "adversarial_path",
    "compare_losses",
    "cv_path",
    "datasets",
    "drift_threat",
    "metrics",
    "plot",
    "predict_out_of_fold",
    "prediction_intervals",
    "solve_shrinkage",
    "theory",
    "to_sklearn",
]
