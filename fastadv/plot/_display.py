"""The base class of the displays, and the axis formatting that they share."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

from fastadv._validation.parameters import check_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# Curves often coincide, and a solid line would hide the one below it.
LINE_STYLES = ("-", "--", "-.", ":")
MARK: dict[str, Any] = {"color": "0.3", "linestyle": "--", "linewidth": 1}
# A logarithmic axis has three ticks per decade if the ratio of its limits is below this.
_MAX_DENSE_TICK_RATIO = 1e3
# The loss axis is logarithmic if the ratio of its limits is above this.
_MIN_LOG_LOSS_RATIO = 10


def _create_axes() -> Axes:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("fastadv.plot needs matplotlib: pip install 'fastadv[plot]'.") from error
    return plt.subplots(layout="constrained")[1]


def check_target(target: Any, n_outputs: int, kind: str = "targets") -> int:
    """Validate ``target``, the index of the output to show, and return it. ``kind`` names the outputs."""
    if target is None and n_outputs > 1:
        raise ValueError(f"The estimator has {n_outputs} {kind}: choose one with target=.")
    if target is not None and check_count(target, "target", 0) >= n_outputs:
        raise ValueError(f"target must be below {n_outputs}, got {target}.")
    return int(target or 0)


def label_log_axis(axis: Axis, minimum: float, maximum: float) -> None:
    """Label a logarithmic axis with decimal numbers, at 1, 2 and 5 in each decade if they fit."""
    from matplotlib.ticker import LogLocator, NullLocator

    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if maximum < _MAX_DENSE_TICK_RATIO * minimum else (1,)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")


def scale_loss_axis(ax: Axes, minimum: float, maximum: float) -> None:
    """Make the loss axis logarithmic if large losses would hide the differences between small ones."""
    if maximum > _MIN_LOG_LOSS_RATIO * minimum > 0:
        ax.set_yscale("log")
        label_log_axis(ax.yaxis, minimum, maximum)


class Display(ABC):
    """The base class of the displays, which implement ``_draw``."""

    @abstractmethod
    def _draw(self, ax: Axes, **line_style: Any) -> None: ...

    def _get_literal_labels(self) -> list[str]:
        """Return the legend labels that come from the user's data, and must be shown verbatim."""
        return []

    def _draw_legend(self, ax: Axes) -> None:
        """Draw the legend. By default Matplotlib omits a label that starts with "_", and parses "$...$"."""
        literal_labels = self._get_literal_labels()
        handles, _ = ax.get_legend_handles_labels()
        artists: list[Any] = [*ax.lines, *ax.containers]
        for artist in artists:
            if artist.get_label() in literal_labels and artist not in handles:
                handles.append(artist)
        legend = ax.legend(handles, [str(handle.get_label()) for handle in handles])
        for text in legend.get_texts():
            if text.get_text() in literal_labels:
                text.set(parse_math=False, usetex=False)

    def plot(self, ax: Axes | None = None, **line_style: Any) -> Self:
        """Draw the stored values, and set ``ax_`` and ``figure_``.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            The axes to draw on. The default is a new figure.
        **line_style : dict
            Matplotlib's properties for each curve or bar, such as ``linewidth``.

        Returns
        -------
        Self
            The display, after drawing.
        """
        self.ax_ = _create_axes() if ax is None else ax
        self.figure_ = self.ax_.figure
        self._draw(self.ax_, **line_style)
        self._draw_legend(self.ax_)
        return self
