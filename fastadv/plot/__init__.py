"""Plots in the style of scikit-learn's displays. Drawing needs matplotlib: ``pip install fastadv[plot]``.

A display stores the plotted values. Its ``from_*`` method computes and draws them, and ``plot`` redraws them.
"""

from fastadv.plot._attack import AttackDisplay, VulnerabilityDisplay
from fastadv.plot._risk_curve import RiskCurveDisplay
from fastadv.plot._tuning import CVCurveDisplay, TradeoffDisplay

__all__ = ["AttackDisplay", "CVCurveDisplay", "RiskCurveDisplay", "TradeoffDisplay", "VulnerabilityDisplay"]
