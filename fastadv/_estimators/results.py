"""The fitted attributes and warnings of the estimators, and the base class of the cross-validated ones."""

import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.sparsefuncs import mean_variance_axis

from fastadv._config import FitConfig
from fastadv._data.rows import InMemoryRows
from fastadv._estimators.base import LinearModel, squeeze_target_axis
from fastadv._linalg.spectrum import compute_rank_tolerance
from fastadv._model_selection.grid_search import ConvergenceFailure, SearchResult
from fastadv._two_stage.problem import iter_problems
from fastadv._types import Array, Indices, PerTarget, Vector
from fastadv._validation.parameters import check_grid

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
# Radii within this relative distance differ only by rounding error.
_RADIUS_RTOL = 1e-12


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the first stack frame outside the package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def warn_not_converged(
    failure: ConvergenceFailure, max_iter: int, *, show_penalty: bool = False, is_fold: bool = False
) -> None:
    """Warn that a fit ended above its tolerance. Set ``show_penalty`` if the user gave the penalty."""
    location = f"epsilon={failure.radius:.6g}"
    if failure.n_iter >= max_iter:
        advice = "Raise max_iter."
    else:
        advice = "Rounding in float64 allows no smaller gap on this data at this radius."
    if show_penalty:
        location += f" and ridge_alpha={failure.penalty:.6g}"
        advice += " standardize=True or a larger ridge_alpha makes the problem easier."
    prefix = "A fold's fit stopped early. " if is_fold else ""
    warn(
        f"{prefix}The relative duality gap is {failure.gap:.3g} at {location} after {failure.n_iter} "
        f"iterations, above tol={failure.tol:g}. {advice}",
        ConvergenceWarning,
    )


def _concatenate_padded(parts: list[Array]) -> Array:
    """Concatenate along the first axis, padding shorter axes by repeating their last entry."""
    if len(parts) == 1:
        return parts[0]
    shape = np.max([part.shape for part in parts], axis=0)
    padded = []
    for part in parts:
        widths = [(0, int(missing)) for missing in shape[1:] - part.shape[1:]]
        padded.append(np.pad(part, [(0, 0), *widths], "edge"))
    return np.concatenate(padded)


@dataclass
class FitResult:
    """A regressor's fitted attributes and warnings, collected for one group of targets at a time."""

    has_target_axis: bool
    target_groups: list[Indices] = field(default_factory=list)
    attribute_groups: list[dict[str, Array]] = field(default_factory=list)
    # For each kind of warning and each affected target, a message template and its values.
    warnings: dict[str, dict[int, tuple[str, dict[str, float]]]] = field(default_factory=dict)

    def add(self, targets: Indices, attributes: dict[str, Any]) -> None:
        """Add ``attributes``, named without the trailing underscore, whose first axis is ``targets``."""
        self.target_groups.append(targets)
        self.attribute_groups.append(attributes)

    def add_warning(self, kind: str, target: int, template: str, **values: float) -> None:
        """Queue a warning. Each ``kind`` is issued once, and ``{targets}`` names the affected targets."""
        self.warnings.setdefault(kind, {})[target] = template, values

    def add_constant_model_warning(
        self, target: int, epsilon: float, is_constant: bool, epsilon_max: float
    ) -> None:
        """Queue the warning of a (nearly) constant model. ``epsilon_max`` is the maximum over penalties."""
        if not is_constant:
            text = (
                "nearly the constant model{targets}: it keeps less than 10% of ridge's reduction in held-out "
                "error. Check that epsilon is in X's units."
            )
        elif epsilon < epsilon_max * (1 - _RADIUS_RTOL):
            text = (
                "the constant model{targets}: every coefficient is zero. That model had the lowest "
                "cross-validation loss. The maximum epsilon_max_ over ridge_alphas_ is {epsilon_max:.6g}."
            )
        else:
            text = (
                "the constant model{targets}: every coefficient is zero. "
                "Nonzero coefficients require an epsilon below {epsilon_max:.6g}."
            )
        template = "epsilon={epsilon:.6g} leaves " + text
        self.add_warning("constant model", target, template, epsilon=epsilon, epsilon_max=epsilon_max)

    def _describe_targets(self, targets: list[int]) -> str:
        """Name the first of ``targets``, and count the others."""
        if not self.has_target_axis:
            return ""
        if len(targets) == 1:
            return f" for target {targets[0]}"
        return f" for target {min(targets)} (and {len(targets) - 1} more)"

    def store(self, estimator: Any) -> None:
        """Issue the warnings, and set the attributes of ``estimator`` with the targets in y's order."""
        for by_target in self.warnings.values():
            template, values = by_target[min(by_target)]
            warn(template.format(targets=self._describe_targets(list(by_target)), **values))
        order = np.argsort(np.concatenate(self.target_groups))
        for name in self.attribute_groups[0]:
            stacked = _concatenate_padded([attributes[name] for attributes in self.attribute_groups])
            if len(self.attribute_groups) > 1:
                stacked = stacked[order]
            setattr(estimator, name + "_", squeeze_target_axis(stacked, self.has_target_axis))


# A spectrum is computed if its eigenvectors have at most this many entries, which takes about a second.
_MAX_EIGENVECTOR_ENTRIES = 2e6


class TunedModel(LinearModel):
    """An estimator that chooses its penalty by the held-out loss under attack."""

    ridge_alpha_: PerTarget
    ridge_alphas_: Array
    cv_loss_: Array
    cv_std_error_: Array
    best_loss_: PerTarget
    clean_loss_: PerTarget

    def _check_optional_grid(self, name: str) -> Vector | None:
        values = getattr(self, name)
        return None if values is None else check_grid(values, name)

    def _get_migrated_attributes(self) -> dict[str, Any]:
        # At epsilon=0 the two losses are equal. Otherwise the clean loss would need the training data.
        clean_loss = np.where(np.atleast_1d(self.epsilon_) == 0, self.best_loss_, np.nan)
        return super()._get_migrated_attributes() | {
            "clean_loss_": squeeze_target_axis(clean_loss, np.ndim(self.best_loss_) == 1),
            "cv_std_error_": np.full(self.cv_loss_.shape, np.nan),
            "_data_checksum": None,
        }


def compute_eigenvalue_range(rows: InMemoryRows, has_intercept: bool, scales: Vector | None) -> Vector:
    """Compute the smallest positive and the largest eigenvalue of the scatter matrix of the labeled ``rows``.

    If that matrix is too large to decompose, return its smallest positive diagonal entry and its trace.
    """
    weight = np.ones(rows.shape[0]) if rows.weight is None else rows.weight
    labeled = np.flatnonzero(rows.has_label() & (weight > 0))
    n_features = rows.shape[1]
    X = rows.X if len(labeled) == rows.shape[0] else rows.X[labeled]
    rows = InMemoryRows(
        X, np.zeros((len(labeled), 1)), None if rows.weight is None else weight[labeled], rows.workers
    )
    if min(rows.shape) * n_features <= _MAX_EIGENVECTOR_ENTRIES:
        (problem,) = iter_problems(rows, FitConfig.for_ridge(n_features, has_intercept, scales))
        return problem.decomposition.labeled_spectrum.values[[0, -1]]
    diagonal = _compute_column_scatters(X, weight[labeled], has_intercept)
    if scales is not None:
        diagonal = diagonal / scales**2
    if not diagonal.any():
        return np.ones(2)
    return np.array([diagonal[diagonal > 0].min(), diagonal.sum()])


def _compute_column_scatters(X: Any, weight: Vector, has_intercept: bool) -> Vector:
    """Compute each column's weighted sum of squares, about its mean if ``has_intercept``."""
    if sparse.issparse(X):
        means, variances = mean_variance_axis(X.astype(np.float64), axis=0, weights=weight)
    else:
        means = np.average(X, axis=0, weights=weight)
        variances = np.average((X - means) ** 2, axis=0, weights=weight)
    if not has_intercept:
        return weight.sum() * (variances + means**2)
    # A column whose standard deviation is within its rounding error is constant.
    return weight.sum() * np.where(
        np.sqrt(variances) > compute_rank_tolerance(len(weight)) * np.abs(means), variances, 0
    )


def get_search_attributes(search: SearchResult[Any]) -> dict[str, Any]:
    """Return the fitted attributes of ``search``, named without the trailing underscore."""
    losses = search.losses
    penalty, radius = losses.best_candidate
    best = losses.get_score(*losses.best_index)
    return {
        "ridge_alphas": losses.penalties,
        "train_epsilons": losses.radii,
        "cv_loss": losses.loss,
        "cv_std_error": losses.std_error,
        "ridge_alpha": penalty,
        "train_epsilon": radius,
        "best_loss": best.loss,
        "clean_loss": best.clean_loss,
    }


def warn_searches_not_converged(
    searches: list[SearchResult[Any]], max_iter: int, are_penalties_given: bool
) -> None:
    """Warn of the largest duality gap among the folds, and of the largest among the final fits."""
    fold_failures = [
        search.fold_convergence_failure for search in searches if search.fold_convergence_failure is not None
    ]
    if fold_failures:
        warn_not_converged(max(fold_failures), max_iter, show_penalty=are_penalties_given, is_fold=True)
    final_failures = [
        search.convergence_failure for search in searches if search.convergence_failure is not None
    ]
    if final_failures:
        warn_not_converged(max(final_failures), max_iter, show_penalty=are_penalties_given)
