"""The result types of the limit functions. Pickles of these types name this module."""

from dataclasses import dataclass

from fastadv._types import Array


@dataclass(frozen=True)
class Limit:
    """The asymptotic error, norm and risk of the fitted coefficients θ.

    Each field has the broadcast shape of the arguments, and is a float if they are all scalars.

    Parameters
    ----------
    error_sq : float or ndarray
        The error (θ − θ₀)ᵀΣ(θ − θ₀). The clean mean squared error is this plus the noise variance.
    norm_sq : float or ndarray
        The squared norm ‖θ‖².
    risk : float or ndarray
        The mean squared error under attack, noise included.
    excess_risk : float or ndarray
        The risk minus the minimum risk of any linear model.

    Examples
    --------
    >>> from fastadv import theory
    >>> limit = theory.ridge(gamma=0.5, lam=0.0)
    >>> print(limit.error_sq, limit.risk)
    1.0 2.0
    """

    error_sq: Array
    norm_sq: Array
    risk: Array
    excess_risk: Array


@dataclass(frozen=True)
class TwoStageLimit(Limit):
    """A :class:`Limit` that also has the shrinkage parameter of stage 2.

    Parameters
    ----------
    error_sq, norm_sq, risk, excess_risk : float or ndarray
        As in :class:`Limit`.
    shrinkage : float or ndarray
        The α of stage 2. It is infinite where θ = 0.

    Examples
    --------
    >>> from fastadv import theory
    >>> theory.two_stage(gamma=2.0, lam=0.5, epsilon=[0.0, 5.0]).shrinkage
    array([ 0., inf])
    """

    shrinkage: Array
