"""Displays of fitted models under attack: their scores against its size, and each feature's contribution."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from narwhals.stable.v2.dependencies import is_pandas_dataframe
from numpy.typing import ArrayLike
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from fastadv._backend.parallel import ParallelExecutor
from fastadv._estimators.base import LinearModel
from fastadv._threat import has_directions
from fastadv._types import ColumnLike, Indices, ScoringLike, TableLike, ThreatLike
from fastadv._validation.devices import copy_arguments_to_host
from fastadv._validation.frames import get_column_names
from fastadv._validation.parameters import check_count, check_grid
from fastadv.metrics._attack import compute_vulnerability
from fastadv.metrics._models import AttackConfig, UnwrappedModel, resolve_attack, resolve_norm
from fastadv.metrics._scores import compute_score_curve
from fastadv.plot._display import LINE_STYLES, Display, check_target

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ERROR_LABEL = "Mean squared error under attack"
# The default attack sizes, as multiples of the threat.
_DEFAULT_EPSILONS = np.linspace(0, 2, 21)
_REGRESSOR_LABEL = "Worst shift of the prediction, in y's units"
# A change below this fraction of the standard deviation of the predictions is zero within solver tolerance.
_SOLVER_RTOL = 1e-7
# A change below this fraction of the largest prediction is rounding error.
_ROUNDING_RTOL = 1e-13


def _get_score_label(
    model: UnwrappedModel, target_class: Hashable | None, scoring: ScoringLike | None
) -> str:
    if scoring is None and not model.is_classifier:
        return _ERROR_LABEL
    score_name = "Accuracy" if scoring is None else scoring if isinstance(scoring, str) else "Score"
    if target_class is None:
        return f"{score_name} under attack"
    return f"{score_name} when all rows move toward class {target_class}"


@dataclass(eq=False)
class AttackDisplay(Display):
    """Curves of the error or accuracy of several models against the size of the attack.

    Parameters
    ----------
    epsilons : array of shape (n_epsilons,)
        The attack sizes, in ascending order.
    losses : dict
        For each model's name, its mean squared error, accuracy or other score at each of ``epsilons``.
    ylabel : str, default "Mean squared error under attack"
        The label of the vertical axis.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes of the last call to ``plot``.
    figure_ : matplotlib Figure
        The figure that contains ``ax_``.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from fastadv.plot import AttackDisplay
    >>> X, y = [[-2.0], [-1.0], [1.0], [2.0]], ["no", "no", "yes", "yes"]
    >>> AttackDisplay.from_estimators({"Logistic": LogisticRegression().fit(X, y)}, X, y, [0, 1.5, 3]).losses
    {'Logistic': array([1. , 0.5, 0. ])}
    """

    epsilons: ArrayLike
    losses: Mapping[str, ArrayLike]
    ylabel: str = _ERROR_LABEL

    @classmethod
    @copy_arguments_to_host
    def from_estimators(
        cls,
        estimators: Mapping[str, Any],
        X: TableLike,
        y: ColumnLike,
        epsilons: ArrayLike | None = None,
        *,
        norm: float | None = None,
        threat: ThreatLike | None = None,
        target_class: Hashable | None = None,
        scoring: ScoringLike | None = None,
        sample_weight: ColumnLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Plot ``metrics.adversarial_mse`` or ``metrics.robust_accuracy`` of each model against ``epsilon``.

        Parameters
        ----------
        estimators : dict
            Fitted models by name: all regressors, or all classifiers.
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The test rows. The threat applies to these columns, before any transformer.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            Their targets or true classes.
        epsilons : array of shape (n_epsilons,), optional
            The attack sizes, as multiples of ``threat``. The default is from 0 to 2. If ``threat`` is also
            omitted, all models face the threat of the first that was fitted against one, at up to twice
            its ``epsilon_``.
        norm : {2, np.inf}, optional
            With 2, the changes to all features share one Euclidean budget. With ``np.inf``, every feature can
            change by its full radius at once. The default is the norm that the model was fitted against,
            or else 2.
        threat : array, dict, Series, data frame or Move, optional
            What the attacker can change: a radius, :class:`~fastadv.Move` or :class:`~fastadv.Swap` for each
            feature, by position or by name, or a 2-D array whose rows are directions. By default every
            feature has a radius of 1.
        target_class : label, optional
            A class that every row moves toward, whatever its true class, as loan applicants move toward
            approval. By default each row moves away from its true class.
        scoring : str or callable, optional
            A scikit-learn scorer, such as ``"roc_auc"``, to apply to the labeled rows that
            :func:`~fastadv.metrics.attack` returns. X must then be in memory.
        sample_weight : array of shape (n_samples,), optional
            The weight of each row in the mean.
        ax : matplotlib Axes, optional
            The axes to draw on. The default is a new figure.

        Returns
        -------
        Self
            The display, after drawing.
        """
        if not isinstance(estimators, Mapping) or not estimators:
            raise ValueError(f"estimators must be a dict from names to fitted models, got {estimators!r}.")
        models = [UnwrappedModel.from_model(estimator) for estimator in estimators.values()]
        if len({model.is_classifier for model in models}) > 1:
            raise ValueError("estimators mixes classifiers and regressors, which cannot share an axis.")
        if epsilons is None and threat is None:
            robust_model = next((model for model in models if model.fitted_attack is not None), models[0])
            config = resolve_attack(robust_model, None, norm, None)
            epsilons = np.max(config.epsilon) * _DEFAULT_EPSILONS
            norm = config.norm
            threat = config.threat
        elif epsilons is None:
            epsilons = _DEFAULT_EPSILONS
        radii = np.sort(check_grid(epsilons, "epsilons"))
        config = AttackConfig(radii.max(), resolve_norm(models, norm, threat), threat)
        arguments = X, y, config, radii.tolist(), sample_weight, ParallelExecutor.create(None)
        losses = {
            name: np.array(compute_score_curve(model, *arguments, target_class, scoring))
            for name, model in zip(estimators, models, strict=True)
        }
        return cls(radii, losses, _get_score_label(models[0], target_class, scoring)).plot(ax)

    def _get_literal_labels(self) -> list[str]:
        return [str(name) for name in self.losses]

    def _draw(self, ax: Axes, **line_style: Any) -> None:
        for (name, loss), line_format in zip(self.losses.items(), cycle(LINE_STYLES)):
            (line,) = ax.plot(self.epsilons, loss, line_format, label=name)
            line.set(**line_style)
        ax.set_xlabel("Attack radius ε")
        ax.set_ylabel(self.ylabel, parse_math=False)


def _get_direction_names(threat: Any, n_directions: int) -> dict[int, str]:
    labels = threat.index if is_pandas_dataframe(threat) else range(n_directions)
    return {
        index: label if isinstance(label, str) else f"Direction {label}" for index, label in enumerate(labels)
    }


def _get_feature_names(X: Any, movable: Indices) -> dict[int, str]:
    """Return the names of the movable features, by column index."""
    columns = get_column_names(X)
    return {index: f"x{index}" if columns is None else str(columns[index]) for index in movable.tolist()}


def _get_axis_label(model: UnwrappedModel) -> str:
    if not model.is_classifier:
        return _REGRESSOR_LABEL
    if len(model.estimator.classes_) > 2:
        return "Worst shift of the class's score minus the mean score"
    if model.is_calibrated:
        return "Worst shift of the probability"
    if isinstance(model.estimator, LinearModel | LogisticRegression | LinearDiscriminantAnalysis):
        return "Worst shift of the log-odds"
    return "Worst shift of the decision function"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.3g}"


@dataclass(eq=False)
class VulnerabilityDisplay(Display):
    """A bar chart of how much an attack on each feature or direction can change a prediction.

    Parameters
    ----------
    shares : array of shape (n_bars,)
        The contribution of each feature or direction, in the units of the prediction.
    names : list of str
        The name of each feature or direction.
    max_bars : int, default 20
        The number of largest contributions to draw. The legend gives the sum of the others.
    xlabel : str, default "Worst shift of the prediction, in y's units"
        The label of the horizontal axis.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes of the last call to ``plot``.
    figure_ : matplotlib Figure
        The figure that contains ``ax_``.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from fastadv.plot import VulnerabilityDisplay
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> display = VulnerabilityDisplay.from_estimator(Ridge().fit(X, y), X, threat={"bmi": 3, "bp": 15})
    >>> display.names, display.shares.round()
    (['bmi', 'bp'], array([12., 12.]))
    """

    shares: ArrayLike
    names: Sequence[str]
    max_bars: int = 20
    xlabel: str = _REGRESSOR_LABEL

    @classmethod
    @copy_arguments_to_host
    def from_estimator(
        cls,
        model: Any,
        X: TableLike,
        epsilon: float | None = None,
        norm: float | None = None,
        *,
        threat: ThreatLike | None = None,
        target: int | None = None,
        max_bars: int = 20,
        ax: Axes | None = None,
    ) -> Self:
        """Plot ``metrics.vulnerability`` for the features that can change, or for the threat's directions.

        A total that is within rounding error of zero, relative to the predictions, is shown as zero.

        Parameters
        ----------
        model : fitted estimator
            A linear model, alone or in a pipeline or a search. With ``norm=np.inf`` it may be nonlinear,
            as long as the features that can change do not interact: see :mod:`fastadv.metrics`.
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The input of the whole model. The bars are named after the columns of a data frame, or after
            the index of a ``threat`` of directions.
        epsilon : float, optional
            The size of the attack, as a multiple of ``threat``. It is 1 if only ``threat`` is given. If
            neither is given, both are those that the model was fitted against.
        norm : {2, np.inf}, optional
            With 2, the changes to all features share one Euclidean budget. With ``np.inf``, every feature can
            change by its full radius at once. The default is the norm that the model was fitted against,
            or else 2.
        threat : array, dict, Series, data frame or Move, optional
            What the attacker can change: a radius, :class:`~fastadv.Move` or :class:`~fastadv.Swap` for each
            feature, by position or by name, or a 2-D array whose rows are directions. By default every
            feature has a radius of 1.
        target : int, optional
            The column of y to show, or the index in ``classes_`` when there are more than two.
        max_bars : int, default 20
            The number of largest contributions to draw.
        ax : matplotlib Axes, optional
            The axes to draw on. The default is a new figure.

        Returns
        -------
        Self
            The display, after drawing.
        """
        model = UnwrappedModel.from_model(model)
        config = resolve_attack(model, epsilon, norm, threat)
        contributions, outputs, movable = compute_vulnerability(model, X, config)
        output = check_target(target, len(contributions), "classes" if model.is_classifier else "targets")
        shares = contributions[output]
        if (
            shares.sum()
            <= _SOLVER_RTOL * outputs[output].std() + _ROUNDING_RTOL * np.abs(outputs[output]).max()
        ):
            shares = np.zeros_like(shares)
        if has_directions(config.threat):
            names = _get_direction_names(config.threat, len(shares))
        else:
            names = _get_feature_names(X, movable)
        return cls(shares[list(names)], list(names.values()), max_bars, _get_axis_label(model)).plot(ax)

    def _draw(self, ax: Axes, **line_style: Any) -> None:
        shares = np.asarray(self.shares)
        largest = np.argsort(-shares, kind="stable")[: check_count(self.max_bars, "max_bars")]
        label = f"Total {_format_number(shares.sum())}"
        if not shares.any():
            label += ": the model is immune"
        elif len(largest) < len(shares):
            remainder = np.delete(shares, largest)
            label += f"\n({_format_number(remainder.sum())} in {len(remainder):,} more)"
        positions = -np.arange(len(largest))
        ax.barh(positions, shares[largest], **{"label": label, **line_style})
        # Without parse_math=False, a name that contains two "$" would be rendered as a formula.
        ax.set_yticks(positions, [self.names[index] for index in largest], parse_math=False, usetex=False)
        ax.set(xlabel=self.xlabel, xlim=(0, None if shares.any() else 1))
        ax.locator_params(axis="x", nbins=5)
