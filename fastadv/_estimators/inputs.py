"""Validation of the data and options of every fit and path, including a user's covariance matrix."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin

from fastadv._backend.parallel import ParallelExecutor
from fastadv._config import FitConfig
from fastadv._data.boxes import RowBoxes
from fastadv._data.device import is_on_device
from fastadv._data.inputs import check_in_memory, check_rows
from fastadv._data.rows import InMemoryRows, RowSource, manage_fit_threads
from fastadv._estimators.classes import check_classes
from fastadv._linalg.gram import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE, decompose_covariance
from fastadv._linalg.limits import check_decomposition_size
from fastadv._linalg.spectrum import Spectrum
from fastadv._linalg.statistics import Moments, compute_column_moments, merge_moments, moments_to_scales
from fastadv._model_selection.splits import SplitStrategy
from fastadv._threat import BoxThreat, Threat, check_threat
from fastadv._threat.box_centers import make_box_center_problem
from fastadv._types import Matrix, TableLike, Vector
from fastadv._validation.arrays import to_numeric_array
from fastadv._validation.frames import get_column_names, get_row_labels
from fastadv._validation.parameters import (
    check_count,
    check_finite,
    check_flag,
    check_grid,
    check_number,
    check_tol,
)
from fastadv._validation.spelling import format_column_hint


@dataclass(frozen=True)
class FitInputs[Table: RowSource]:
    """The validated data and options of a fit."""

    rows: Table
    config: FitConfig
    has_target_axis: bool  # whether the user's y is 2-D
    classes: Any = None  # of a classifier. The rows' y is then an index into them, or NaN


def uses_unlabeled_rows(model: Any) -> bool:
    """Return whether ``model`` trains on unlabeled rows, as the two-stage and pseudo-label estimators do."""
    return hasattr(model, "covariance") or hasattr(model, "teacher")


def check_inputs(
    model: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    *,
    memory_for: str | None = None,
    groups: Any = None,
) -> FitInputs[RowSource]:
    """Validate the data, the threat and the options. Under a ``Move``, X becomes the centers of the boxes.

    ``model`` is an estimator, which records X's columns, or a namespace of a function's arguments.
    ``memory_for`` names a caller that does not support Dask. Only Dask rows store ``groups``.
    """
    rows: RowSource
    if isinstance(model, ClassifierMixin):
        rows, classes = check_classes(model, X, y, sample_weight)
        has_target_axis = False
    else:
        estimator = model if isinstance(model, BaseEstimator) else None
        workers = ParallelExecutor.create(model.n_threads, model.verbose)
        rows, has_target_axis = check_rows(estimator, X, y, sample_weight, workers, reset=True, groups=groups)
        classes = None
    if memory_for is not None:
        rows = check_in_memory(rows, memory_for)
    with manage_fit_threads(rows):
        # RobustPipeline passes the boxes that it has propagated through its transformer.
        threat = (
            model.threat
            if isinstance(model.threat, Threat | RowBoxes)
            else check_threat(model.threat, model.norm, X)
        )
        has_boxes = isinstance(threat, BoxThreat | RowBoxes)
        if is_on_device(rows) and (has_boxes or groups is not None or rows.shape[0] < rows.shape[1]):
            rows = rows.to_host()
        if isinstance(threat, BoxThreat | RowBoxes):
            rows, threat = make_box_center_problem(
                rows, threat, model.epsilon, uses_unlabeled_rows(model), keeps_boxes=hasattr(model, "cv")
            )
        config = check_options(model, rows, X, threat)
    return FitInputs(rows, config, has_target_axis, classes)


def check_in_memory_inputs(
    model: Any, X: Any, y: Any, sample_weight: Any, name: str
) -> FitInputs[InMemoryRows]:
    """Run ``check_inputs`` for the caller ``name``, which does not support Dask."""
    inputs = check_inputs(model, X, y, sample_weight, memory_for=name)
    return FitInputs(
        check_in_memory(inputs.rows, name), inputs.config, inputs.has_target_axis, inputs.classes
    )


def check_options(
    model: Any, rows: RowSource, X: TableLike, threat: Threat, earlier_moments: Moments | None = None
) -> FitConfig:
    """Validate the options among ``model``'s attributes. ``X`` is the user's input, for its column names.

    In ``partial_fit``, ``standardize`` also counts the earlier batches, through their ``earlier_moments``.
    """
    has_intercept = check_flag(model.fit_intercept, "fit_intercept")
    column_moments = None
    scales = None
    if check_flag(model.standardize, "standardize"):
        column_moments = merge_moments(earlier_moments, compute_column_moments(rows))
        scales = moments_to_scales(column_moments, rows.shape[1])
    config = FitConfig(threat, scales, has_intercept, column_moments=column_moments)
    if hasattr(model, "covariance"):
        covariance = model.covariance
        if not (isinstance(covariance, str) and covariance in ("empirical", "identity")):
            covariance = parse_covariance(covariance, rows.shape, get_column_names(X), scales)
        config = replace(config, covariance=covariance)
    if hasattr(model, "max_iter"):
        tol = None if model.tol is None else check_tol(model.tol)
        config = replace(config, tol=tol, max_iter=check_count(model.max_iter, "max_iter"))
    return config


def broadcast_to_targets(value: Any, name: str, n_targets: int) -> Vector:
    """Validate the parameter ``name``, a scalar or one number per target, and return shape (n_targets,)."""
    if np.ndim(value) == 0:
        return np.full(n_targets, check_number(value, name))
    values = check_grid(value, name)
    if len(values) != n_targets:
        raise ValueError(f"{name} has {len(values)} entries, but y has {n_targets} target(s).")
    return values


def check_method(method: Any, rows: RowSource, config: FitConfig, splitting: SplitStrategy) -> None:
    if not isinstance(method, str) or method not in ("exact", "shortcut", "refit"):
        raise ValueError(f"method must be 'exact', 'shortcut' or 'refit', got {method!r}.")
    if method == "shortcut" and config.scaled_threat.ball_radius is None:
        raise ValueError(
            "method='shortcut' supports only an ℓ₂ ball without standardize. "
            "Use method='exact' for this threat."
        )
    if method == "shortcut" and config.estimates_covariance:
        raise ValueError("method='shortcut' needs a given covariance: 'identity' or a matrix.")
    if method == "shortcut" and not splitting.is_leave_one_out:
        raise ValueError("method='shortcut' leaves out one row at a time, so it takes no cv or groups.")
    if method == "refit":
        check_in_memory(rows, "method='refit'")


def _are_default_labels(labels: list[Any]) -> bool:
    """Return whether ``labels`` are those that pandas or Polars generates for an unlabeled array."""
    positions = list(range(len(labels)))
    return labels == positions or labels == [f"column_{number}" for number in positions]


def _find_label_indices(labels: list[Any], requested: list[Any], axis: str) -> list[int]:
    """Find each ``requested`` label in ``labels``. Default labels that lack one keep their order."""
    counts = Counter(labels)
    if labels == requested or (_are_default_labels(labels) and not counts.keys() >= set(requested)):
        return list(range(len(labels)))
    for label, n_requests in Counter(requested).items():
        if label not in counts:
            raise ValueError(
                f"covariance is matched to X by its labels, but it has no {axis} {label!r}. "
                f"{format_column_hint(label, labels, 'covariance')} To match by position, pass an array."
            )
        if max(n_requests, counts[label]) > 1:
            raise ValueError(f"covariance cannot be matched to X: the label {label!r} is repeated.")
    index_of = {label: index for index, label in enumerate(labels)}
    return [index_of[label] for label in requested]


def _reorder_covariance(
    matrix: Matrix, index: list[Any] | None, labels: list[Any], columns: list[Any] | None
) -> Matrix:
    """Select X's ``columns`` from a square frame with the rows ``index`` and the columns ``labels``."""
    if index is not None:
        matrix = matrix[_find_label_indices(index, labels, "row")]
    if columns is None or (_are_default_labels(columns) and not set(labels) >= set(columns)):
        # X has no names. Labels 0, 1, … in any order are its positions, and others are in its order.
        positions = list(range(len(labels)))
        columns = positions if set(labels) == set(positions) else labels
    order = _find_label_indices(labels, columns, "column")
    return matrix[np.ix_(order, order)]


def check_covariance(covariance: Any, n_features: int, columns: list[Any] | None) -> Matrix:
    """Return ``covariance`` as a finite square array in the order of X's ``columns``. float32 is kept.

    A frame is matched by its labels, and may cover more columns than X has. If X has no names, the
    frame's own order counts. Rows without labels are in the order of the frame's columns.
    """
    expected = f"covariance must be 'empirical', 'identity' or of shape {(n_features, n_features)}"
    if covariance is None or np.isscalar(covariance):
        raise ValueError(f"{expected}, got {covariance!r}.")
    matrix = to_numeric_array(covariance, "covariance")
    if sparse.issparse(matrix):
        matrix = matrix.toarray()
    labels = get_column_names(covariance)
    if labels is not None and matrix.shape == (len(labels), len(labels)):
        matrix = _reorder_covariance(matrix, get_row_labels(covariance), labels, columns)
    if matrix.shape != (n_features, n_features):
        raise ValueError(f"{expected}, got shape {matrix.shape}.")
    if matrix.dtype != np.float32:
        matrix = np.asarray(matrix, np.float64)
    return check_finite(matrix, "covariance")


def parse_covariance(
    covariance: Any, shape: tuple[int, int], columns: list[Any] | None, scales: Vector | None = None
) -> Spectrum:
    """Validate and decompose ``covariance``, for an X of this ``shape`` that is divided by ``scales``."""
    matrix = check_covariance(covariance, shape[1], columns)
    check_decomposition_size(shape[1], shape)
    tolerance = FLOAT32_TOLERANCE if matrix.dtype == np.float32 else FLOAT64_TOLERANCE
    matrix = matrix.astype(np.float64, copy=False)
    if scales is not None:
        matrix = matrix / scales / scales[:, None]
    return decompose_covariance(matrix, tolerance)
