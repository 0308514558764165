"""The parts of cross-validation that are specific to regression: solvers, fold losses and initial radii."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastadv._backend.parallel import ParallelExecutor
from fastadv._config import FitConfig
from fastadv._data.rows import InMemoryRows
from fastadv._model_selection.grid_search import RowScores
from fastadv._solvers.design import Design, make_scale_error
from fastadv._solvers.regression.path import get_tolerance, preprocess_design
from fastadv._solvers.regression.preprocessing import compute_column_rms
from fastadv._solvers.regression.solver import CertifiedModel, TargetSolver
from fastadv._types import Indices, Matrix, Vector

# The closed-form solver for ε = 0. It maps (rows, penalty, has_intercept, scales) to (coefs, intercepts).
type RidgeFitter = Callable[[InMemoryRows, float, bool, Vector | None], tuple[Matrix, Vector]]

# The initial training radii are these multiples of the attack radius, plus a few larger radii.
_SMALL_RADIUS_FACTORS = np.array([0.4, 0.7, 1])
_N_LARGE_RADII = 4
# The larger radii span these multiples of the attack radius, or these fractions of the typical ε_max if that
# is larger.
_LARGE_RADIUS_FACTORS = np.array([1.4, 4])
_EPSILON_MAX_FRACTIONS = np.array([1 / 30, 0.7])
# Sampling noise in a test loss far exceeds the solver's error, so a fold's tolerance can be larger by this
# factor.
_FOLD_TOL_FACTOR = 1e3
# The scale of y must be within this factor of 1, because the standard error of the loss uses fourth powers.
_MAX_SCALE = 1e45


@dataclass(frozen=True)
class RegressionSolver:
    """The grid search's ``Solver`` for the single target in ``rows``. At radius zero it fits ridge."""

    target_solver: TargetSolver
    rows: InMemoryRows
    config: FitConfig
    fit_ridge: RidgeFitter
    train: Indices | None = None  # the training rows of a fold, or None for all rows

    def get_tolerance(self, radius: float) -> float:
        return self.target_solver.tol

    def solve(self, penalty: float, radius: float) -> CertifiedModel:
        if radius > 0:
            return self.target_solver.solve(penalty, radius)
        rows = self.rows
        if self.train is not None:
            weight = None if rows.weight is None else rows.weight[self.train]
            rows = InMemoryRows(rows.X[self.train], rows.y[self.train], weight)
        coefs, intercepts = self.fit_ridge(rows, penalty, self.config.has_intercept, self.config.scales)
        return CertifiedModel(coefs[0], float(intercepts[0]), 0.0, 1)


def prepare_fold(
    rows: InMemoryRows,
    epsilon: float,
    config: FitConfig,
    fit_ridge: RidgeFitter,
    train: Indices,
    test: Indices,
) -> tuple[RegressionSolver, Callable[..., RowScores]]:
    """Return the solver for the rows ``train``, and a function that computes losses on the rows ``test``.

    That function maps a model to its squared errors under an attack of radius ``epsilon``, and without an
    attack.
    """
    rows = replace(rows, workers=ParallelExecutor())
    tol = min(_FOLD_TOL_FACTOR * get_tolerance(config), get_tolerance(config) ** 0.5)
    preprocessed = preprocess_design(rows, train, config, is_reused=True)
    target = TargetSolver(preprocessed, rows.y[train, 0], tol, config.max_iter, cache_by_radius=True)
    if target.y_scale and not 1 / _MAX_SCALE < target.y_scale < _MAX_SCALE:
        raise make_scale_error("y")
    X = rows.X[test].astype(np.float64, copy=False)
    y = rows.y[test, 0]
    boxes = rows.boxes and rows.boxes.take_rows(test)

    def compute_losses(model: CertifiedModel, epsilon: float = epsilon) -> RowScores:
        products = X @ model.coef
        residuals = y - products - model.intercept
        offset_shifts: float | Vector
        width_shifts: float | Vector
        if boxes is None:
            offset_shifts, width_shifts = 0.0, config.threat.compute_dual_norm(model.coef)
        else:  # X has the centers of the boxes
            offset_shifts, width_shifts = boxes.compute_shifts(model.coef)
        losses = (np.abs(residuals) + epsilon * width_shifts) ** 2
        return RowScores(losses, (residuals + offset_shifts) ** 2, products + model.intercept - offset_shifts)

    return RegressionSolver(target, rows, config, fit_ridge, train), compute_losses


def _compute_column_std(design: Design) -> Vector:
    """Compute the standard deviation of each column, so that sparse and dense X give the same grid.

    A sparse design is not fully centered, so its mean is subtracted here.
    """
    variances = compute_column_rms(design) ** 2
    if design.has_intercept:
        variances = np.maximum(variances - design.mean**2, 0)
    return np.sqrt(variances)


def _estimate_typical_epsilon_max(solver: TargetSolver, penalty: float) -> float:
    """Estimate the radius at which the coefficient of a typical column vanishes. It is at most ε_max."""
    preprocessed = solver.preprocessed
    radii = preprocessed.max_radius * preprocessed.threat.radii
    column_std = _compute_column_std(preprocessed.design)
    is_used = radii * column_std > 0
    if not is_used.any():
        return solver.compute_epsilon_max(penalty)
    # One column of large scale can make ε_max far larger than the radius at which the typical coefficients
    # vanish.
    typical = np.median(column_std[is_used] / radii[is_used]) * np.linalg.norm(
        is_used, preprocessed.threat.norm
    )
    return min(solver.compute_epsilon_max(penalty), float(typical))


def choose_initial_radii(solver: TargetSolver, epsilon: float, penalty: float) -> Vector:
    """Choose the initial training radii: some near ``epsilon``, and some up to the typical ε_max.

    The larger radii are included because they also regularize the model.
    """
    typical_epsilon_max = _estimate_typical_epsilon_max(solver, penalty)
    if typical_epsilon_max == 0:  # the fixed columns interpolate y, so all radii are equivalent
        typical_epsilon_max = epsilon if epsilon > 0 else 1.0
    lowest, highest = np.maximum(
        epsilon * _LARGE_RADIUS_FACTORS, typical_epsilon_max * _EPSILON_MAX_FRACTIONS
    )
    return np.append(
        np.unique(epsilon * _SMALL_RADIUS_FACTORS), np.geomspace(lowest, highest, _N_LARGE_RADII)
    )
