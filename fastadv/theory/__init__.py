"""Asymptotic error and risk as the numbers of features d and labeled rows n grow with d/n → γ.

The features are Gaussian with covariance Σ, y = x·θ₀ + noise, and the attack perturbs x by at most ε in the
ℓ₂ norm. In this module only, the penalty is ``lam = ridge_alpha / n``.
"""

from fastadv.theory._adversarial import adversarial
from fastadv.theory._results import Limit, TwoStageLimit
from fastadv.theory._ridge import best_lam, ridge, stieltjes, stieltjes_derivative, two_stage

__all__ = [
    "Limit",
    "TwoStageLimit",
    "adversarial",
    "best_lam",
    "ridge",
    "stieltjes",
    "stieltjes_derivative",
    "two_stage",
]
