"""Validate X, y, ``sample_weight`` and ``groups``, and combine them into a source of rows."""

from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.device import DeviceRows, is_on_device
from fastadv._data.rows import (
    InMemoryRows,
    RowSource,
    check_row_count,
    check_target_and_weight,
    has_random_access,
)
from fastadv._validation.arrays import is_dask, to_numeric_array, unwrap_xarray
from fastadv._validation.devices import DeviceArray
from fastadv._validation.frames import (
    check_feature_names,
    check_index_order,
    is_dask_frame,
    is_frame,
    is_series,
    normalize_arrow,
)
from fastadv._validation.labels import encode_groups
from fastadv._validation.parameters import check_number


def _convert_input(data: Any, name: str) -> Any:
    """Convert in-memory ``data`` to numbers. Of a Dask collection, only check the dtypes."""
    if isinstance(data, DeviceArray):
        return data
    data = unwrap_xarray(data)
    if not is_dask(data):
        return to_numeric_array(data, name)
    to_numeric_array(data._meta, name)
    return data


def check_features(estimator: Any, X: Any, *, reset: bool) -> Any:
    """Return ``X`` as a 2-D array, a CSR matrix or a Dask collection, without checking for NaN.

    Unless ``estimator`` is None, it stores the feature names if ``reset`` is set, and otherwise they are
    checked against the stored ones. Passes over the rows call ``check_finite_features``.
    """
    checked = _convert_input(X, "X")
    if is_dask(checked):
        if checked.ndim != 2 or not checked.shape[1] > 0:
            raise ValueError(f"X must be 2-D with a known number of columns, got shape {checked.shape}.")
        # The feature names are read from an empty table with the same columns.
        X = X._meta if is_dask_frame(X) else np.empty((0, checked.shape[1]))
    elif checked.ndim != 2 or 0 in checked.shape:
        # Raise scikit-learn's own error messages for these shapes.
        check_array(checked, accept_sparse=True, ensure_all_finite=False, input_name="X")
    if estimator is not None:
        check_feature_names(estimator, X, reset=reset)
    return checked


def check_column(data: Any, name: str, *, is_dask_input: bool) -> Any:
    """Return y or ``sample_weight`` as a dense array. It may be a Dask collection if X is one."""
    values = _convert_input(data, name)
    if is_dask(values) and not is_dask_input:
        raise ValueError(f"{name} is a Dask collection but X is not. Pass both as Dask, or neither.")
    if sparse.issparse(data) or values.ndim == 0:
        raise ValueError(f"{name} must be a dense array with one entry for each row, got {data!r}.")
    return values.toarray() if sparse.issparse(values) else values


def _check_weight(sample_weight: Any, *, is_dask_input: bool) -> Any:
    """Return ``sample_weight`` as None, as one float for all rows, or as a 1-D column."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        return check_number(sample_weight, "sample_weight")
    weight = check_column(sample_weight, "sample_weight", is_dask_input=is_dask_input)
    if weight.ndim != 1:
        raise ValueError(f"sample_weight must be 1-D, got shape {weight.shape}.")
    return weight


def _check_dask_groups(groups: Any) -> Any:
    """Return the ``groups`` of a Dask X: a Dask column unchanged, or in-memory groups as integer codes."""
    if groups is None:
        return None
    column = unwrap_xarray(groups) if is_dask(groups) else encode_groups(groups)[1]
    if column.ndim != 1:
        raise ValueError(f"groups must be 1-D, got {column.ndim} dimensions.")
    return column


def check_rows(
    estimator: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    workers: ParallelExecutor,
    *,
    reset: bool,
    groups: Any = None,
) -> tuple[RowSource, bool]:
    """Return the source of rows, whose y has shape (n_rows, n_targets), and whether ``y`` is 2-D.

    ``estimator`` and ``reset`` are as in ``check_features``. Only a Dask source stores ``groups``: for
    in-memory data they are read by the cross-validation splits.
    """
    original_inputs = {"y": y, "sample_weight": sample_weight, "groups": groups}
    check_index_order(X, y=y, sample_weight=sample_weight)
    features = check_features(estimator, X, reset=reset)
    is_dask_input = is_dask(features)
    if y is None:
        raise ValueError("This call requires y to be passed, but the target y is None.")
    labels = check_column(y, "y", is_dask_input=is_dask_input)
    has_target_axis = labels.ndim == 2
    if labels.ndim > 2 or (has_target_axis and not labels.shape[1] > 0):  # Dask's unknown size is NaN
        raise ValueError(f"y must have shape (rows,) or (rows, targets), got {labels.shape}.")
    weight = _check_weight(sample_weight, is_dask_input=is_dask_input)
    if is_dask_input:
        from fastadv._data.dask.rows import DaskRows

        return DaskRows.align(
            features, labels, weight, _check_dask_groups(groups), workers, original_inputs
        ), has_target_axis

    n_rows = features.shape[0]
    check_row_count("y", len(labels), n_rows)
    if isinstance(weight, float):
        weight = np.full(n_rows, weight)
    elif weight is not None:
        check_row_count("sample_weight", len(weight), n_rows)
    if isinstance(features, DeviceArray):
        return DeviceRows.from_arrays(features, labels, weight, workers), has_target_axis
    check_target_and_weight(labels, weight)
    if not has_target_axis:
        labels = labels[:, None]
    original_y = normalize_arrow(y) if is_frame(y) or is_series(y) else None
    return InMemoryRows(features, labels, weight, workers, original_y=original_y), has_target_axis


def check_in_memory(rows: RowSource, feature: str) -> InMemoryRows:
    """Return ``rows`` if they are in memory, and otherwise raise ValueError that names ``feature``.

    Rows on a device are copied to the host.
    """
    if is_on_device(rows):
        return rows.to_host()
    if not has_random_access(rows):
        raise ValueError(f"{feature} cannot run on a Dask input: it would gather the data on one machine.")
    return rows
