"""Displays of a tuned estimator's cross-validation loss, against the penalty and against the attack size."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier

from fastadv._estimators.held_out.models import CrossValidatedModel, TwoStageHeldOut, select_target
from fastadv._estimators.held_out.pipeline import suppress_user_warnings
from fastadv._estimators.held_out.wrapped import WrappedTuner, may_have_leaked_labels
from fastadv._estimators.robust_pipeline import RobustPipeline
from fastadv._estimators.wrappers import iter_inner_estimators, transform_steps
from fastadv._linalg.statistics import compute_column_scales
from fastadv._types import Array, ColumnLike, Matrix, TableLike, Vector
from fastadv._validation.devices import copy_arguments_to_host
from fastadv._validation.parameters import check_grid
from fastadv.metrics._models import UnwrappedModel
from fastadv.plot._display import MARK, Display, check_target, label_log_axis, scale_loss_axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Ridge is nearly constant at this multiple of the trace of the scatter matrix, which bounds its eigenvalues.
_MAX_PENALTY_TO_TRACE = 1e2
# The smallest penalty drawn is this fraction of the chosen one, or of a small multiple of the trace if that
# is less. Smaller penalties give nearly the same model.
_MIN_PENALTY_RATIO = 1e-4
_SMALL_PENALTY_TO_TRACE = 1e-2
# On a logarithmic axis, this multiple of the trace stands for a chosen penalty of zero.
_ZERO_PENALTY_TO_TRACE = 1e-8
# The number of penalties on an automatic curve, which is enough for it to look smooth.
_N_PENALTIES = 40
_CLASSIFIER_CURVE_LABEL = "Held-out log-loss under attack"
# A change below this fraction of both the loss and its range is too small to see.
_FLAT_RTOL = 0.01
# The axis extends to the chosen penalty if that is within this factor of the range where the loss varies.
_MAX_CHOSEN_PENALTY_RATIO = 100
# The number of attack sizes on an automatic curve. Each costs a search over the penalties.
_N_EPSILONS = 25
# The default attack sizes, as multiples of the estimator's, if each needs a whole fit.
_REFIT_EPSILON_FACTORS = np.linspace(0, 2, 9)
# The ε axis is logarithmic if the values of interest are below this fraction of the largest.
_LOG_AXIS_FRACTION = 0.1
# The collapse is the ε from which the model ignores the threatened features. It is located to within a factor
# of 2, and then of 1.2.
_COARSE_FACTORS = 2.0 ** np.arange(-2, 7)
_FINE_FACTORS = 2 ** np.linspace(-0.75, 0, 4)
# The model has collapsed if the attack adds less than this fraction to the loss.
_COLLAPSE_RTOL = 1e-3
# The curves extend to this multiple of the collapse, which shows that they stay together.
_COLLAPSE_MARGIN = 1.1
# The best penalty lies within this factor of the best on a grid with one penalty per decade.
_REFINEMENT_FACTOR = 5


def _make_log_grid(low: float, high: float, per_decade: int) -> Vector:
    return np.geomspace(low, high, 2 + int(per_decade * np.log10(high / low)))


@dataclass(frozen=True)
class _TunedTarget:
    """The cross-validation losses of one target of a tuned estimator, and the penalty grids to draw."""

    held_out: CrossValidatedModel

    @classmethod
    @copy_arguments_to_host
    def from_estimator(cls, model: Any, X: Any, y: Any, sample_weight: Any, groups: Any, target: Any) -> Self:
        """Select ``target`` of ``model``, which is a tuned estimator, alone or in a pipeline or search."""
        tuned = WrappedTuner.from_model(model, allow_classifier=True)
        target = check_target(target, tuned.n_targets)
        held_out = tuned.bind_data(X, y, sample_weight, groups)[target]
        return cls(held_out)

    @property
    def is_two_stage(self) -> bool:
        return isinstance(self.held_out, TwoStageHeldOut)

    @property
    def has_automatic_penalties(self) -> bool:
        """Whether the estimator searched adaptively, so that its penalties are too few to draw."""
        return self.is_two_stage and self.held_out.estimator.ridge_alphas is None

    def compute_competitive_losses(
        self, penalties: Vector, epsilons: Vector, best_known_loss: ArrayLike = np.inf
    ) -> tuple[Matrix, Matrix]:
        """Return the attacked and the clean loss, (n_penalties, n_epsilons), or infinity where not the best.

        An ℓ∞ fit with a large penalty keeps every feature, and so is slow. Above ridge's best penalty the
        second stage only adds bias, so ridge's clean loss is a lower bound. A fit is skipped if that bound
        exceeds ``best_known_loss`` or the lowest loss found so far.
        """
        held_out = self.held_out
        # If steps are refitted in each fold, evaluating one penalty at a time costs more than it saves.
        if held_out.estimator.norm == 2 or held_out.steps or not self.has_automatic_penalties:
            return held_out.compute_tuned_losses(penalties, epsilons)
        ridge_loss = held_out.compute_tuned_losses(penalties, np.zeros(1))[0][:, 0]
        lower_bounds = np.where(penalties > penalties[ridge_loss.argmin()], ridge_loss, 0)
        loss, clean_loss = np.full((2, len(penalties), len(epsilons)), np.inf)
        for index in np.argsort(penalties):
            is_competitive = lower_bounds[index] <= np.minimum(best_known_loss, loss.min(axis=0))
            if is_competitive.any():
                attacked, clean = held_out.compute_tuned_losses(penalties[[index]], epsilons[is_competitive])
                loss[index, is_competitive] = attacked[0]
                clean_loss[index, is_competitive] = clean[0]
        return loss, clean_loss

    def make_coarse_penalties(self) -> Vector:
        """Return the estimator's penalties, or one per decade from below the chosen one to the constant
        model.
        """
        held_out = self.held_out
        if not self.has_automatic_penalties:
            return np.asarray(held_out.get_fitted("ridge_alphas_", 1))
        rows = held_out.rows
        weight = rows.reduce(lambda block: float(block.get_weights().sum()), operator.add, "weights")
        variance = (
            rows.shape[1] if held_out.estimator.standardize else np.square(compute_column_scales(rows)).sum()
        )
        trace = weight * variance
        chosen = held_out.get_fitted("ridge_alpha_") or _ZERO_PENALTY_TO_TRACE * trace
        low = _MIN_PENALTY_RATIO * min(chosen, _SMALL_PENALTY_TO_TRACE * trace)
        return _make_log_grid(low, _MAX_PENALTY_TO_TRACE * max(chosen, trace), 1)


def _find_varying_range(penalties: Vector, losses: Array) -> tuple[float, float]:
    """Return the range of the ascending ``penalties``, without the ends where ``losses`` is flat.

    ``losses`` has shape (n_penalties, n_curves).
    """

    def differs_from(end: Vector) -> Any:
        return (np.abs(losses - end) > _FLAT_RTOL * np.minimum(end, np.ptp(losses))).any(axis=1)

    left = np.flatnonzero(differs_from(losses[0]))
    right = np.flatnonzero(differs_from(losses[-1]))
    if not (len(left) and len(right)):
        return penalties[0], penalties[-1]
    return penalties[left[0] - 1], penalties[right[-1] + 1]


def _choose_penalties(tuned: _TunedTarget) -> Vector:
    """Return the estimator's penalties, or after an adaptive search a grid over which the loss varies."""
    coarse = tuned.make_coarse_penalties()
    if not tuned.has_automatic_penalties:
        return coarse
    low, high = _find_varying_range(coarse, tuned.held_out.compute_loss_curves(coarse).loss)
    chosen = tuned.held_out.get_fitted("ridge_alpha_")
    if not low / _MAX_CHOSEN_PENALTY_RATIO <= chosen <= high * _MAX_CHOSEN_PENALTY_RATIO:
        return np.geomspace(low, high, _N_PENALTIES)
    return np.union1d(np.geomspace(min(low, chosen), max(high, chosen), _N_PENALTIES), [chosen])


@dataclass(eq=False)
class CVCurveDisplay(Display):
    """The cross-validation loss under attack against the ridge penalty, with a band of one standard error.

    Parameters
    ----------
    ridge_alphas : array of shape (n_alphas,)
        The penalties, in any order.
    loss, std_error : array of shape (n_alphas,) or (n_alphas, n_train_epsilons)
        The held-out loss and its standard error.
    ridge_alpha : float, optional
        The chosen penalty, which is marked.
    train_epsilons : array of shape (n_train_epsilons,), optional
        The attack size that each curve's model was trained for. Only the best curve has a band.
    ylabel : str, default "Held-out MSE under attack"
        The label of the vertical axis.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes of the last call to ``plot``.
    figure_ : matplotlib Figure
        The figure that contains ``ax_``.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressorCV
    >>> from fastadv.plot import CVCurveDisplay
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = TwoStageRegressorCV(0.01, [0.001, 0.1, 10.0]).fit(X, y)
    >>> CVCurveDisplay.from_estimator(model, X, y).loss.shape
    (3,)
    """

    ridge_alphas: ArrayLike
    loss: ArrayLike
    std_error: ArrayLike
    ridge_alpha: float | None = None
    train_epsilons: ArrayLike | None = None
    ylabel: str = "Held-out MSE under attack"

    @classmethod
    @copy_arguments_to_host
    def from_estimator(
        cls,
        estimator: Any,
        X: TableLike | None = None,
        y: ColumnLike | None = None,
        *,
        sample_weight: ColumnLike | None = None,
        groups: ColumnLike | None = None,
        target: int | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Plot a fitted estimator's cross-validation loss at each penalty, under the threat of its fit.

        Parameters
        ----------
        estimator : fitted estimator
            A ``TwoStageRegressorCV``, ``AdversarialRegressorCV`` or ``AdversarialClassifierCV``, alone or
            at the end of a pipeline. The last two store their curves, so X and y are optional. If they are
            given, each fold refits the pipeline from its first step that may use y.
            A stored curve is too optimistic after such a step, and its axis label then says so.
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The X that was passed to ``fit``.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The y that was passed to ``fit``.
        sample_weight, groups : array of shape (n_samples,), optional
            The weights and groups that were passed to ``fit``.
        target : int, optional
            The column of y to show, when there are several.
        ax : matplotlib Axes, optional
            The axes to draw on. The default is a new figure.

        Returns
        -------
        Self
            The display, after drawing.
        """
        final_estimator = UnwrappedModel.from_model(estimator).estimator
        may_leak = may_have_leaked_labels(estimator)
        if hasattr(final_estimator, "train_epsilons_") and not (may_leak and X is not None):
            display = cls._from_stored(final_estimator, target)
            if may_leak:
                display.ylabel += "\n(too low if an earlier step read y)"
            return display.plot(ax)
        tuned = _TunedTarget.from_estimator(estimator, X, y, sample_weight, groups, target)
        penalties = _choose_penalties(tuned)
        losses = tuned.held_out.compute_loss_curves(penalties)
        loss, std_error = losses.loss, losses.std_error
        chosen = tuned.held_out.get_fitted("ridge_alpha_")
        if tuned.is_two_stage:
            return cls(penalties, loss[:, 0], std_error[:, 0], chosen).plot(ax)
        train_epsilons = tuned.held_out.get_fitted("train_epsilons_", 1)
        ylabel = _CLASSIFIER_CURVE_LABEL if is_classifier(final_estimator) else cls.ylabel
        return cls(penalties, loss, std_error, chosen, train_epsilons, ylabel).plot(ax)

    @classmethod
    def _from_stored(cls, estimator: Any, target: int | None) -> Self:
        has_target_axis = np.ndim(estimator.cv_loss_) == 3
        target = check_target(target, len(estimator.cv_loss_) if has_target_axis else 1)
        display = cls(
            select_target(estimator.ridge_alphas_, target, 1),
            select_target(estimator.cv_loss_, target, 2),
            select_target(estimator.cv_std_error_, target, 2),
            select_target(estimator.ridge_alpha_, target),
            select_target(estimator.train_epsilons_, target, 1),
        )
        if is_classifier(estimator):
            display.ylabel = _CLASSIFIER_CURVE_LABEL
        return display

    def _draw(self, ax: Axes, **line_style: Any) -> None:
        order = np.argsort(self.ridge_alphas)
        penalties = np.take(self.ridge_alphas, order)
        losses = np.reshape(self.loss, (len(order), -1))[order]
        errors = np.reshape(self.std_error, (len(order), -1))[order]
        best = losses.min(axis=0).argmin()
        for index, (loss, error) in enumerate(zip(losses.T, errors.T, strict=True)):
            label = "Mean"
            if self.train_epsilons is not None:
                label = f"Trained for ε = {np.take(self.train_epsilons, index):.3g}"
            if index == best:
                label += " ± standard error"
            (line,) = ax.plot(penalties, loss, label=label)
            line.set(marker="." if len(order) < _N_PENALTIES / 2 else "")
            line.set(**line_style)
            if index == best:
                color = line.get_color()
                ax.fill_between(penalties, loss - error, loss + error, color=color, alpha=0.2, lw=0)
        self._scale_penalty_axis(ax, penalties, losses)
        if self.ridge_alpha is not None:
            label = f"Chosen penalty, {self.ridge_alpha:.3g}"
            left, right = ax.get_xlim()
            if ax.get_xscale() == "log" and not left < self.ridge_alpha < right:
                label += " (off the axis)"
            ax.axvline(self.ridge_alpha, label=label, **MARK)
        scale_loss_axis(ax, losses.min(), losses.max())
        ax.set(xlabel="ridge_alpha", ylabel=self.ylabel)

    def _scale_penalty_axis(self, ax: Axes, penalties: Vector, losses: Array) -> None:
        """Limit the axis to where the loss varies, and include the chosen penalty if it is drawn."""
        low, high = _find_varying_range(penalties, losses)
        chosen = self.ridge_alpha
        if low > 0:
            if chosen and penalties[0] <= chosen <= penalties[-1]:
                low, high = min(low, chosen), max(high, chosen)
            ax.set(xscale="log", xlim=(low / 2, high * 2))
        elif penalties[-1] > 0:  # a logarithmic axis cannot show a penalty of zero
            min_positive = penalties[penalties > 0][0]
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(min_positive)))
            ax.set_xlim(left=0)


def _select_best_losses(loss: Matrix, clean_loss: Matrix) -> tuple[Vector, Vector]:
    """Return both losses at the best penalty for each ε. They have shape (n_penalties, n_epsilons)."""
    best = loss.argmin(axis=0), np.arange(loss.shape[1])
    return loss[best], clean_loss[best]


def _find_collapse_epsilon(tuned: _TunedTarget, penalties: Vector) -> float:
    """Return the ε from which the attack no longer changes the predictions of the best model."""
    radius = tuned.held_out.get_fitted("epsilon_max_")
    if not 0 < radius < np.inf:
        radius = tuned.held_out.get_fitted("epsilon_") or 1
    if not tuned.is_two_stage:
        return float(radius)
    # epsilon_max_ is for the chosen penalty and all rows. Other penalties, and folds, can collapse later.
    for factors in _COARSE_FACTORS, _FINE_FACTORS:
        loss, clean_loss = _select_best_losses(*tuned.compute_competitive_losses(penalties, radius * factors))
        collapsed = factors[loss <= (1 + _COLLAPSE_RTOL) * clean_loss]
        radius *= collapsed[0] if len(collapsed) else factors[-1]
    return float(radius)


def _choose_epsilons(tuned: _TunedTarget, penalties: Vector) -> Vector:
    """Return a grid from zero to just past the collapse, which includes the estimator's ``epsilon_``."""
    chosen = tuned.held_out.get_fitted("epsilon_")
    end = _COLLAPSE_MARGIN * max(chosen, _find_collapse_epsilon(tuned, penalties))
    if 0 < chosen < _LOG_AXIS_FRACTION * end:
        return np.union1d(np.geomspace(chosen / 4, end, _N_EPSILONS), [0, chosen])
    return np.union1d(np.linspace(0, end, _N_EPSILONS), [chosen])


def _tune_in_shared_folds(tuned: _TunedTarget, penalties: Vector, epsilons: Vector) -> tuple[Vector, Vector]:
    """Return the attacked and the clean loss of the best model for each of ``epsilons``."""
    loss, clean_loss = tuned.compute_competitive_losses(penalties, epsilons)
    if tuned.has_automatic_penalties:  # refine the grid around the best penalties
        best_penalties = penalties[loss.argmin(axis=0)]
        low, high = best_penalties.min() / _REFINEMENT_FACTOR, best_penalties.max() * _REFINEMENT_FACTOR
        finer = np.append(_make_log_grid(low, high, per_decade=4), tuned.held_out.get_fitted("ridge_alpha_"))
        finer_loss, finer_clean_loss = tuned.compute_competitive_losses(finer, epsilons, loss.min(axis=0))
        loss = np.vstack([loss, finer_loss])
        clean_loss = np.vstack([clean_loss, finer_clean_loss])
    return _select_best_losses(loss, clean_loss)


def _tune_by_refitting(
    model: Any, X: Any, y: Any, sample_weight: Any, groups: Any, epsilons: Vector, target: int
) -> tuple[Vector, Vector]:
    """Do ``_tune_in_shared_folds`` with one fit for each ε, for boxes whose centers depend on ε."""
    if may_have_leaked_labels(model):
        raise ValueError(
            "Under a Swap, or a Move that is one-sided, bounded or integer, TradeoffDisplay cannot refit a "
            "step that may read y before the estimator. Put that step in a RobustPipeline."
        )
    *steps, last = iter_inner_estimators(model)
    features = transform_steps(steps, X)
    parameter = "estimator__epsilon" if isinstance(last, RobustPipeline) else "epsilon"
    losses = []
    for epsilon in epsilons:
        refit = clone(last).set_params(**{parameter: epsilon})
        with suppress_user_warnings():
            refit.fit(features, y, sample_weight=sample_weight, groups=groups)
        estimator = refit.estimator_ if isinstance(refit, RobustPipeline) else refit
        losses.append([select_target(loss, target) for loss in (estimator.best_loss_, estimator.clean_loss_)])
    loss, clean_loss = np.transpose(losses)
    return loss, clean_loss


@dataclass(eq=False)
class TradeoffDisplay(Display):
    """The cost of robustness: the loss with and without an attack, of the model tuned for each attack size.

    Parameters
    ----------
    epsilons : array of shape (n_epsilons,)
        The attack sizes, in ascending order.
    clean_loss, adversarial_loss : array of shape (n_epsilons,)
        The cross-validation loss of each model, without an attack and under the one that it is tuned for.
    epsilon : float, optional
        The estimator's attack size, which is marked.
    ylabel : str, default "Held-out MSE"
        The label of the vertical axis.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes of the last call to ``plot``.
    figure_ : matplotlib Figure
        The figure that contains ``ax_``.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressorCV
    >>> from fastadv.plot import TradeoffDisplay
    >>> X, y = load_diabetes(return_X_y=True)
    >>> display = TradeoffDisplay.from_estimator(TwoStageRegressorCV(0.01).fit(X, y), X, y)
    >>> display.clean_loss[[0, -1]].round(-2)
    array([3000., 6000.])
    """

    epsilons: ArrayLike
    clean_loss: ArrayLike
    adversarial_loss: ArrayLike
    epsilon: float | None = None
    ylabel: str = "Held-out MSE"

    @classmethod
    @copy_arguments_to_host
    def from_estimator(
        cls,
        estimator: Any,
        X: TableLike,
        y: ColumnLike,
        epsilons: ArrayLike | None = None,
        *,
        sample_weight: ColumnLike | None = None,
        groups: ColumnLike | None = None,
        target: int | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Tune the penalty for each attack size, with a fitted estimator's threat and other parameters.

        Parameters
        ----------
        estimator : fitted estimator
            A ``TwoStageRegressorCV``, ``AdversarialRegressorCV`` or ``AdversarialClassifierCV``, alone or
            at the end of a pipeline. The last two also tune the attack size that they train for, and a
            classifier's loss is the log-loss. Each fold refits the pipeline from its first step that may
            use y.
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The X that was passed to ``fit``.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            The y that was passed to ``fit``.
        epsilons : array of shape (n_epsilons,), optional
            The attack sizes, in the units of the estimator's ``epsilon``. The default is from zero to where
            the curves meet, because the model ignores the features that the threat can change. Under a
            ``Swap``, or a one-sided, bounded or integer ``Move``, each size needs a whole fit, and the
            default is nine sizes up to twice the estimator's.
        sample_weight, groups : array of shape (n_samples,), optional
            The weights and groups that were passed to ``fit``.
        target : int, optional
            The column of y to show, when there are several.
        ax : matplotlib Axes, optional
            The axes to draw on. The default is a new figure.

        Returns
        -------
        Self
            The display, after drawing.
        """
        tuned = _TunedTarget.from_estimator(estimator, X, y, sample_weight, groups, target)
        chosen = tuned.held_out.get_fitted("epsilon_")
        radii = None if epsilons is None else np.sort(check_grid(epsilons, "epsilons"))
        if tuned.held_out.has_centered_boxes:
            penalties = tuned.make_coarse_penalties()
            radii = _choose_epsilons(tuned, penalties) if radii is None else radii
            loss, clean_loss = _tune_in_shared_folds(tuned, penalties, radii)
        else:
            radii = (chosen or 1) * _REFIT_EPSILON_FACTORS if radii is None else radii
            loss, clean_loss = _tune_by_refitting(estimator, X, y, sample_weight, groups, radii, target or 0)
        ylabel = "Held-out log-loss" if is_classifier(tuned.held_out.estimator) else cls.ylabel
        return cls(radii, clean_loss, loss, chosen, ylabel).plot(ax)

    def _draw(self, ax: Axes, **line_style: Any) -> None:
        radii = np.asarray(self.epsilons)
        ax.plot(radii, self.adversarial_loss, **{"label": "Attacked at that radius", **line_style})
        ax.plot(radii, self.clean_loss, **{"label": "Not attacked", **line_style})
        if self.epsilon is not None:
            ax.axvline(self.epsilon, label=f"Chosen radius, {self.epsilon:.3g}", **MARK)
        positive = radii[radii > 0]
        if len(positive) and np.percentile(positive, 25) < _LOG_AXIS_FRACTION * positive.max():
            low, high = positive.min(), positive.max()
            ax.set_xscale("symlog", linthresh=low, linscale=0.2)
            label_log_axis(ax.xaxis, low, high)
            ticks = np.asarray(ax.xaxis.get_major_locator().tick_values(low, high))
            ax.set(xticks=[0, *ticks[(low <= ticks) & (ticks <= high)]], xlim=(0, high))
        scale_loss_axis(ax, np.asarray(self.clean_loss).min(), np.asarray(self.adversarial_loss).max())
        ax.set(xlabel="Radius ε that the model is tuned for", ylabel=self.ylabel)
