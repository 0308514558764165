"""Convert user input to numeric arrays, and report non-finite values in X.

In-memory tables and Dask chunks share this conversion. Every missing-value marker becomes NaN. Dates and
durations are rejected, because their numeric value depends on the unit in which they are stored.
"""

import datetime
from collections.abc import Callable, Iterator, Mapping, Set
from functools import wraps
from inspect import signature
from typing import Any, cast

import numpy as np
from narwhals import dependencies as libraries  # stable.v2 recognizes only its own narwhals frames
from scipy import sparse
from sklearn.utils.validation import check_array

from fastadv._validation.frames import (
    get_column_names,
    get_frame_columns,
    is_frame,
    is_pandas,
    normalize_arrow,
)
from fastadv._validation.labels import is_missing_value

# Arrays of floats, booleans and integers are not copied. They are cast to float64 one block at a time.
_NATIVE_DTYPES = [np.dtype(code) for code in "dfe?bBhHiIlLqQ"]
# Any combination of these Polars dtypes has a common dtype that NumPy also supports.
_POLARS_NUMERIC_DTYPES = {
    "Boolean",
    "Float32",
    "Float64",
    "Int8",
    "Int16",
    "Int32",
    "Int64",
    "UInt8",
    "UInt16",
    "UInt32",
}
_TEMPORAL_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def unwrap_xarray(data: Any) -> Any:
    """Return the NumPy or Dask array inside an ``xarray.DataArray``, and any other ``data`` unchanged."""
    return data.data if hasattr(type(data), "variable") else data


def is_dask(data: Any) -> bool:
    """Return whether ``data`` is a Dask collection, or an ``xarray.DataArray`` that wraps one."""
    return hasattr(type(unwrap_xarray(data)), "__dask_graph__")


def _convert_masked_array(array: Any, name: str) -> Any:
    """Convert ``array`` to a plain numeric array with NaN in the masked entries."""
    is_masked = np.ma.getmaskarray(array)
    entries = np.asarray(array)
    if not is_masked.any():
        return _convert_array(entries, name)
    numeric = np.full(entries.shape, np.nan)
    numeric[~is_masked] = _convert_array(entries[~is_masked], name)
    return numeric


def _convert_array(array: Any, name: str) -> Any:
    """Return ``array`` with a native dtype, copied to float64 if it has none. Errors mention ``name``."""
    if np.ma.isMaskedArray(array):
        return _convert_masked_array(array, name)
    array = np.asarray(array)
    if array.dtype in _NATIVE_DTYPES:
        return array
    element_types = set(map(type, array.flat)) if array.dtype == object else {array.dtype.type}
    if any(
        issubclass(element_type, _TEMPORAL_TYPES) or element_type.__name__ == "Period"
        for element_type in element_types
    ):
        raise ValueError(
            f"{name} holds dates or durations. Convert them to numbers in a unit of your choice, like days."
        )
    if any(issubclass(element_type, complex | np.complexfloating) for element_type in element_types):
        raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
    # NumPy reads None as NaN, but not pd.NA or blank text.
    if any(
        issubclass(element_type, str | bytes) or element_type.__name__ == "NAType"
        for element_type in element_types
    ):
        array = array.astype(object)
        array[np.vectorize(is_missing_value, otypes=[bool])(array)] = np.nan
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must hold numbers: {error}") from None


def _convert_pandas_frame(frame: Any, name: str) -> Any:
    """Convert all columns of ``frame`` in one call, or return None if their dtypes do not allow that."""
    dtypes = set(frame.dtypes.tolist())
    if all(isinstance(dtype, np.dtype) and dtype in _NATIVE_DTYPES for dtype in dtypes):
        return frame.to_numpy(np.result_type(*dtypes))
    fill_values = [getattr(dtype, "fill_value", None) for dtype in dtypes]  # of sparse columns
    if all(not is_missing_value(value) and value == 0 for value in fill_values):
        return to_numeric_array(frame.sparse.to_coo(), name)
    return None


def _convert_frame(frame: Any, name: str) -> Any:
    """Convert ``frame`` to an array: a view if it is backed by a single array, and otherwise one copy."""
    if frame.shape[1] == 0:
        return np.empty(frame.shape)
    if is_pandas(frame):
        numeric = _convert_pandas_frame(frame, name)
        if numeric is not None:
            return numeric
    elif libraries.is_polars_dataframe(frame):
        dtypes = {str(dtype) for dtype in set(frame.dtypes)}
        if dtypes <= _POLARS_NUMERIC_DTYPES:
            return _convert_array(frame.to_numpy(), name)
    labeled_columns = zip(get_column_names(frame) or [], get_frame_columns(frame), strict=True)
    columns = [_convert_array(column, f"Column {label!r} of {name}") for label, column in labeled_columns]
    return np.array(columns).T


def to_numeric_array(data: Any, name: str) -> Any:
    """Convert ``data`` to a real NumPy array or a CSR matrix, without checking for NaN or infinity.

    ``name`` is the parameter name that error messages use.
    """
    if isinstance(data, np.ndarray):
        return _convert_array(data, name)
    if sparse.issparse(data):
        return check_array(
            data,
            accept_sparse="csr",
            dtype=_NATIVE_DTYPES,
            ensure_all_finite=False,
            ensure_min_samples=0,
            ensure_min_features=0,  # the ``_meta`` of a Dask array has no columns
            input_name=name,
        )
    if is_frame(data):
        return _convert_frame(data, name)
    if not is_dask(data) and libraries.is_into_lazyframe(data):
        raise ValueError(f"{name} is a lazy {type(data).__name__}. Call its collect() first.")
    if isinstance(data, Iterator | Mapping | Set):
        description = "an iterator" if isinstance(data, Iterator) else "a collection without rows"
        raise ValueError(
            f"{name} is {description} ({type(data).__name__}), but its rows are read more than once, "
            "and in order. Pass an array or a data frame; for data that does not fit in memory, "
            "a memory map or a Dask collection."
        )
    return _convert_array(normalize_arrow(data), name)


class NonFiniteError(ValueError):
    """X contains NaN or infinity.

    ``args`` holds "NaN" or "infinity", the index of the column, and its name if that is known. The pass that
    raises this error has only the index, and ``name_nonfinite_column`` adds the name.
    """

    @classmethod
    def from_values(cls, X: Any) -> NonFiniteError:
        """Describe the first column of an array or sparse matrix with NaN, or else with infinity."""
        X = X.tocoo() if sparse.issparse(X) else X
        values = X.data if sparse.issparse(X) else X
        has_nan = np.isnan(values).any()
        is_invalid = np.isnan(values) if has_nan else np.isinf(values)
        index = X.col[is_invalid].min() if sparse.issparse(X) else is_invalid.any(axis=0).argmax()
        return cls("NaN" if has_nan else "infinity", int(index))

    def __str__(self) -> str:
        cause, index, *names = self.args
        location = f"column {names[0]!r}" if names else f"the column at index {index}"
        return (
            f"Input X contains {cause} in {location}. Only y may hold NaN, where it marks an unlabeled row."
        )


def _add_column_name(error: NonFiniteError, X: Any) -> None:
    """Name the column, unless the error comes from a transformer's output, whose columns are not X's."""
    _, index, *previous_names = error.args
    names = get_column_names(X)
    if previous_names or names is None or index >= len(names):
        return
    try:
        is_match = is_dask(X) or not np.isfinite(to_numeric_array(get_frame_columns(X)[index], "X")).all()
    except TypeError, ValueError:  # a column of text
        return
    if is_match:
        error.args = (*error.args, names[index])


def name_nonfinite_column[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function with a parameter ``X``, so that a ``NonFiniteError`` names the frame's column."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except NonFiniteError as error:
            _add_column_name(error, signature(function).bind(*args, **kwargs).arguments.get("X"))
            raise

    return cast(Function, wrapper)
