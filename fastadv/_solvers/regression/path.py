"""Adversarial regression for every target, at each of a list of attack radii."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastadv._config import FitConfig
from fastadv._data.rows import (
    InMemoryRows,
    check_finite_features,
    check_has_labels,
    group_targets_by_label_mask,
)
from fastadv._linalg.limits import check_decomposition_size
from fastadv._solvers.design import Design
from fastadv._solvers.regression.preprocessing import PreprocessedDesign
from fastadv._solvers.regression.solver import TargetSolver
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# The smallest relative gap that float64 can certify on typical data, with a wide safety margin.
_DEFAULT_TOL = 1e-8


def get_tolerance(config: FitConfig) -> float:
    """Return the relative duality gap at which a fit on all rows stops."""
    return _DEFAULT_TOL if config.tol is None else config.tol


@dataclass(frozen=True)
class CertifiedPath:
    """The solutions along a path, with their relative duality gaps and iteration counts.

    ``coefs`` has shape (n_targets, n_radii, n_features), and ``epsilon_maxes`` has shape (n_targets,). The
    other arrays have shape (n_targets, n_radii).
    """

    coefs: Array
    intercepts: Matrix
    dual_gaps: Matrix
    n_iters: Indices
    epsilon_maxes: Vector


def preprocess_design(
    rows: InMemoryRows, row_indices: Indices, config: FitConfig, *, is_reused: bool = False
) -> PreprocessedDesign:
    """Build the preprocessed design of the rows ``row_indices``, whose weights must be positive."""
    uses_all_rows = np.array_equal(row_indices, np.arange(rows.shape[0]))
    X = rows.X if uses_all_rows else rows.X[row_indices]
    weight = np.ones(len(row_indices)) if rows.weight is None else rows.weight[row_indices].astype(np.float64)
    check_decomposition_size(min(X.shape), rows.shape)
    workers = replace(rows.workers, verbose=False)
    design = Design.from_rows(X, weight, config.has_intercept, workers, config.scales)
    return PreprocessedDesign(design, config.threat, is_reused=is_reused)


def _get_training_mask(rows: InMemoryRows) -> Mask:
    """Return a mask, of shape (n_targets, n_rows), of the labeled entries with a positive weight."""
    if rows.weight is None:
        return rows.get_label_mask().T
    return rows.get_label_mask().T & (rows.weight > 0)


def iter_target_solvers(rows: InMemoryRows, config: FitConfig) -> Iterator[tuple[int, TargetSolver]]:
    """Yield the index and solver of each target. Targets with the same labeled rows share a design."""
    is_used = _get_training_mask(rows)
    check_has_labels(bool(is_used.any(1).all()))
    if not is_used.all():
        check_finite_features(rows.X)
    for targets in group_targets_by_label_mask(rows):
        row_indices = np.flatnonzero(is_used[targets[0]])
        preprocessed = preprocess_design(rows, row_indices, config)
        for target in targets.tolist():
            yield (
                target,
                TargetSolver(
                    preprocessed, rows.y[row_indices, target], get_tolerance(config), config.max_iter
                ),
            )


def solve_paths(rows: InMemoryRows, penalties: Vector, epsilons: Matrix, config: FitConfig) -> CertifiedPath:
    """Solve each target at its entry of ``penalties`` and its row of ``epsilons`` (n_targets, n_radii).

    Entries with a radius of zero are skipped, because the caller solves them as ridge regression.
    """
    shape = epsilons.shape
    path = CertifiedPath(
        coefs=np.zeros((*shape, rows.shape[1])),
        intercepts=np.zeros(shape),
        dual_gaps=np.zeros(shape),
        n_iters=np.ones(shape, dtype=np.intp),
        epsilon_maxes=np.zeros(rows.n_targets),
    )
    serial_workers = rows.workers.as_serial()
    for target, solver in iter_target_solvers(rows, config):
        penalty = float(penalties[target])
        target_epsilons = epsilons[target]
        path.epsilon_maxes[target] = solver.compute_epsilon_max(penalty)
        # Use decreasing radii, so that the support of an ℓ∞ fit grows from the empty set.
        radii = np.unique(target_epsilons[target_epsilons > 0])[::-1].tolist()
        models = serial_workers.map(partial(solver.solve, penalty), radii, f"target {target}")
        for model, radius in zip(models, radii, strict=True):
            index = (target, target_epsilons == radius)
            path.coefs[index] = model.coef
            path.intercepts[index] = model.intercept
            path.dual_gaps[index] = model.gap
            path.n_iters[index] = model.n_iter
    return path
