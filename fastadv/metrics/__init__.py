"""Metrics of fitted models under attack: error, accuracy, certified radii, attacked rows and population risk.

The threat applies to the X that is passed to the metric, so the model may be a pipeline or a search. With
``norm=2`` its output must be affine in the features that the threat can change. With ``norm=np.inf`` it may
be any sum of functions of one such feature each, such as logarithms, bins, splines and encoded categories,
followed by a monotone link function. It may depend on the other features in any way. Any other model raises
an error.
"""

from fastadv.metrics._attack import attack, vulnerability
from fastadv.metrics._population import population_risk, robust_optimum
from fastadv.metrics._scorer import (
    _AdversarialScorer as _AdversarialScorer,
)  # format 1 pickles import it here
from fastadv.metrics._scorer import adversarial_scorer
from fastadv.metrics._scores import adversarial_mse, certified_radius, robust_accuracy

__all__ = [
    "adversarial_mse",
    "adversarial_scorer",
    "attack",
    "certified_radius",
    "population_risk",
    "robust_accuracy",
    "robust_optimum",
    "vulnerability",
]

# A scorer is pickled as a call to this function, which must therefore have a public import path.
adversarial_scorer.__module__ = __name__
