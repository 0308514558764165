"""Risk against the number of features per labeled row."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import cycle
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastadv import theory
from fastadv._validation.parameters import check_grid
from fastadv.plot._display import LINE_STYLES, Display

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Curves = Mapping[str, tuple[ArrayLike, ArrayLike]]


@dataclass(eq=False)
class RiskCurveDisplay(Display):
    """Excess risk under attack against γ = d/n, the number of features per labeled row.

    The excess risk is a method's expected squared error under attack minus that of the best coefficients.
    Lines show its limit for large n and d, and points show simulations.

    Parameters
    ----------
    limits : dict
        For each method's name, ``(gammas, risks)``. An infinite risk leaves a gap in the line.
    simulations : dict
        For each method's name, ``(gammas, risks)`` with risks of shape (n_gammas, n_draws). A point is
        the mean of the draws, with a bar of one standard error. A name has the same color in both dicts.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes of the last call to ``plot``.
    figure_ : matplotlib Figure
        The figure that contains ``ax_``.

    Examples
    --------
    >>> from fastadv.plot import RiskCurveDisplay
    >>> list(RiskCurveDisplay.from_theory([0.25, 0.5, 2.0, 4.0], 0.3).limits)
    ['Ridge', 'Adversarial training', 'Two stages']
    """

    limits: Curves = field(default_factory=dict)
    simulations: Curves = field(default_factory=dict)

    @classmethod
    def from_theory(
        cls,
        gammas: ArrayLike,
        epsilon: float,
        *,
        lam: ArrayLike = 0.0,
        signal_norm: float = 1.0,
        noise_var: float = 1.0,
        simulations: Curves | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Plot the limits named "Ridge", "Adversarial training" and "Two stages", for uncorrelated features.

        Parameters
        ----------
        gammas : array of shape (n_gammas,)
            The numbers of features per labeled row.
        epsilon : float
            The radius of the ℓ₂ attack.
        lam : float or array of shape (n_gammas,), default 0.0
            The ridge penalty, or one for each γ. "Adversarial training" is not penalized.
        signal_norm : float, default 1.0
            The Euclidean norm of the true coefficients.
        noise_var : float, default 1.0
            The variance of the labels' noise.
        simulations : dict, optional
            Points to draw with the lines, in the format of the class's ``simulations`` parameter.
        ax : matplotlib Axes, optional
            The axes to draw on. The default is a new figure.

        Returns
        -------
        Self
            The display, after drawing.
        """
        ratios = check_grid(gammas, "gammas")
        parameters: dict[str, Any] = {"epsilon": epsilon, "signal_norm": signal_norm, "noise_var": noise_var}
        limits = {
            "Ridge": theory.ridge(ratios, lam, **parameters),
            "Adversarial training": theory.adversarial(ratios, **parameters),
            "Two stages": theory.two_stage(ratios, lam, **parameters),
        }
        curves = {name: (ratios, limit.excess_risk) for name, limit in limits.items()}
        return cls(curves, simulations or {}).plot(ax)

    def _get_literal_labels(self) -> list[str]:
        return [str(name) for name in [*self.limits, *self.simulations]]

    def _draw(self, ax: Axes, **line_style: Any) -> None:
        colors = {}
        for (name, (gammas, risks)), line_format in zip(self.limits.items(), cycle(LINE_STYLES)):
            order = np.argsort(gammas)
            (line,) = ax.plot(np.take(gammas, order), np.take(risks, order), line_format, label=name)
            line.set(**line_style)
            colors[name] = line.get_color()
        for (name, (gammas, risks)), marker in zip(self.simulations.items(), cycle("ox^+")):
            draws = np.asarray(risks, dtype=np.float64)
            if draws.ndim != 2 or len(draws) != np.size(gammas):
                raise ValueError(
                    f"simulations[{name!r}] needs risks of shape (gammas, draws), got {draws.shape}."
                )
            n_draws = draws.shape[1]
            std_error = draws.std(axis=1, ddof=1) / np.sqrt(n_draws) if n_draws > 1 else None
            style: dict[str, Any] = {"color": colors[name]} if name in colors else {"label": name}
            ax.errorbar(gammas, draws.mean(axis=1), std_error, fmt=marker, fillstyle="none", **style)
        ax.set(xlabel="Features per labeled row, γ = d/n", ylabel="Excess risk", xscale="log", yscale="log")
        ax.xaxis.set_major_formatter("{x:g}")
