"""Read and modify the rows and columns of a table, preserving the type of the user's container.

``columns`` is always an ascending array of column indices.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from fastadv._types import Array, Indices, Matrix
from fastadv._validation.arrays import is_dask, to_numeric_array, unwrap_xarray
from fastadv._validation.frames import is_dask_frame, is_frame, is_pandas, normalize_arrow

# A model is called on about this many entries at a time: 8 MB, which outweighs a pipeline's cost per call.
ENTRIES_PER_CALL = 1 << 20


def to_table(X: Any) -> Any:
    """Return a frame or a Dask collection unchanged, and any other ``X`` as an array or a CSR matrix.

    Columns may hold strings.
    """
    X = normalize_arrow(unwrap_xarray(X))
    if not (is_frame(X) or is_dask(X)):
        has_objects = isinstance(X, list | tuple | np.ndarray) and np.asarray(X).dtype.kind in "OUS"
        X = np.asarray(X, dtype=object) if has_objects else to_numeric_array(X, "X")
    if len(X.shape) != 2 or not X.shape[1] or not (is_dask(X) or X.shape[0]):
        raise ValueError(f"X must be a table of at least one row and one column, got shape {X.shape}.")
    return X


# pandas is indexed directly in this module, because Narwhals rejects duplicate column names.
def take_rows(X: Any, rows: Indices | slice) -> Any:
    """Return the ``rows`` of ``X``, selected by position."""
    if is_pandas(X):
        return X.iloc[rows]
    if is_frame(X):
        return nw.from_native(X, eager_only=True)[rows].to_native()
    return X[rows]


def take_columns(X: Any, columns: Indices) -> Any:
    """Return the ``columns`` of ``X``, selected by position."""
    if len(columns) == X.shape[1]:
        return X
    if is_pandas(X):
        return X.iloc[:, columns]
    if is_frame(X):
        return nw.from_native(X, eager_only=True)[:, columns].to_native()
    return X[:, columns]


def compute_rows_per_call(X: Any, is_dense: bool = False) -> int:
    """Return the number of rows of ``X`` per model call. ``is_dense`` also counts a sparse matrix's zeros."""
    n_columns = X.shape[1]
    if sparse.issparse(X) and not is_dense:
        n_columns = X.nnz // X.shape[0] + 1
    return max(1, ENTRIES_PER_CALL // n_columns)


def iter_row_slices(n_rows: int, n_columns: int) -> Iterator[slice]:
    """Yield slices that cover ``n_rows`` rows, each with about ``ENTRIES_PER_CALL`` entries."""
    batch_size = max(1, ENTRIES_PER_CALL // n_columns)
    return (slice(start, start + batch_size) for start in range(0, n_rows, batch_size))


def to_dense(values: Any) -> Matrix:
    """Return an array or a sparse matrix as a dense float64 array."""
    return np.asarray(values.toarray() if sparse.issparse(values) else values, dtype=np.float64)


def get_column_values(X: Any, columns: Indices) -> Any:
    """Return the ``columns`` of ``X`` in float64, as a sparse matrix if ``X`` is one."""
    values = to_numeric_array(take_columns(X, columns), "X")
    return values.astype(np.float64, copy=False) if sparse.issparse(X) else to_dense(values)


def _replace_pandas_columns(X: Any, columns: Indices, values: Matrix) -> Any:
    pandas = nw.dependencies.get_pandas()
    other_columns = np.setdiff1d(np.arange(X.shape[1]), columns)
    changed = pandas.DataFrame(values, index=X.index, copy=False)
    if len(other_columns):
        joined = pandas.concat([changed, X.iloc[:, other_columns]], axis=1)
        changed = joined.iloc[:, np.argsort([*columns, *other_columns])]
    changed.columns = X.columns
    changed.attrs = X.attrs
    return changed


def replace_columns(X: Any, columns: Indices, values: Any) -> Any:
    """Return a copy of ``X`` whose ``columns`` hold ``values``, which may be sparse if ``X`` is."""
    if sparse.issparse(X):
        zeroed = add_to_columns(X, columns, -get_column_values(X, columns))
        return add_to_columns(zeroed, columns, values)
    if is_pandas(X):
        return _replace_pandas_columns(X, columns, values)
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True)
        changed = nw.from_numpy(values, schema=frame[:, columns].columns, backend=frame.implementation)
        # A null was read as NaN, and becomes a null again.
        series = [
            each.fill_nan(None) if frame[each.name].null_count() else each for each in changed.iter_columns()
        ]
        return frame.with_columns(series).to_native()
    if len(columns) == X.shape[1]:
        return values
    array = np.array(X, dtype=object if X.dtype == object else np.float64)
    array[:, columns] = values
    return array


def replace_levels(X: Any, column: int, rows: Indices | slice, levels: Array) -> Any:
    """Return a copy of ``X`` with the object array ``levels``, which may be text, in ``rows`` of ``column``.

    The column of a frame keeps its dtype, unless that is an integer type and a level has a fraction.
    """
    columns = np.array([column])
    if not is_frame(X) and X.dtype != object:
        values = to_dense(get_column_values(X, columns)).copy()
        values[rows, 0] = levels
        return replace_columns(X, columns, values)
    if not is_frame(X):
        X = X.copy()
        X[rows, column] = levels
        return X
    distinct = list(dict.fromkeys(levels))
    has_fraction = any(isinstance(level, float) and level % 1 for level in distinct)
    series = X.iloc[:, column] if is_pandas(X) else nw.from_native(X, eager_only=True)[:, column]
    entries = np.array(series.to_list(), dtype=object)
    # The levels of a column with missing values may be floats, which its dtype does not accept.
    first_value = next((entry for entry in entries if isinstance(entry, str | int | float)), None)
    is_whole = isinstance(first_value, int) and not has_fraction
    entries[rows] = levels.astype(type(first_value)).tolist() if is_whole else levels
    if not is_pandas(X):
        dtype = nw.Float64() if has_fraction and series.dtype.is_integer() else series.dtype
        changed = nw.new_series(series.name, entries.tolist(), dtype, backend=series.implementation)
        return nw.from_native(X, eager_only=True).with_columns(changed).to_native()
    if series.dtype == "category":
        series = series.cat.add_categories(
            [level for level in distinct if level not in series.cat.categories]
        )
    dtype = np.float64 if has_fraction and series.dtype.kind in "iu" else series.dtype
    X = X.copy(deep=False)
    X.isetitem(column, type(series)(entries, index=X.index, dtype=object).astype(dtype))
    return X


def add_to_columns(X: Any, columns: Indices, change: Any = None) -> Any:
    """Return a copy of ``X`` whose ``columns`` are in float64, with ``change`` added to them.

    ``change`` may be sparse. A dense ``change`` is overwritten, which saves a copy as large as ``X``.
    """
    if sparse.issparse(X):
        if change is None:
            return X.astype(np.float64)
        part = sparse.csr_array(change)
        indices = columns[part.indices].astype(X.indices.dtype)
        return X + type(X)((part.data, indices, part.indptr), X.shape)
    if change is None:
        values = get_column_values(X, columns).copy(order="K")
    else:
        values = to_dense(change)
        values += get_column_values(X, columns)
    return replace_columns(X, columns, values)


def _get_delayed_chunks(X: Any) -> list[Any]:
    """Return the chunks of the Dask collection ``X`` as delayed objects, each with all the columns."""
    if is_dask_frame(X):
        return list(X.to_delayed())
    return list(X.rechunk({1: -1}).to_delayed().ravel())


def get_first_rows(X: Any, is_dense: bool = False, copy: bool = False) -> Any:
    """Return the first ``compute_rows_per_call`` rows of ``X``, in memory."""
    if is_dask(X):
        chunks = (part.compute() for part in _get_delayed_chunks(X))
        nonempty = (chunk for chunk in chunks if chunk.shape[0])
        X = to_table(next(nonempty, np.empty((0, X.shape[1]))))
    rows = take_rows(X, slice(compute_rows_per_call(X, is_dense)))
    return deepcopy(rows) if copy else rows


def _map_in_memory(X: Any, function: Callable[[Any], Matrix], n_columns: int) -> Matrix:
    out = np.empty((X.shape[0], n_columns))
    if len(out):
        X = to_table(X)
        batch_size = compute_rows_per_call(X)
        for start in range(0, len(out), batch_size):
            out[start : start + batch_size] = function(take_rows(X, slice(start, start + batch_size)))
    return out


def _map_partition(frame: Any, function: Callable[[Any], Matrix], n_columns: int) -> Any:
    return type(frame)(_map_in_memory(frame, function, n_columns), index=frame.index)


def map_row_batches(X: Any, function: Callable[[Any], Matrix], n_columns: int) -> Any:
    """Apply ``function`` to batches of rows of ``X``, and stack the results as (n_rows, n_columns).

    The result is a Dask collection if ``X`` is one.
    """
    if not is_dask(X):
        return _map_in_memory(X, function, n_columns)
    from fastadv._data.dask.isolation import isolate_function

    function = isolate_function(function)
    if is_dask_frame(X):
        return X.map_partitions(
            _map_partition, function, n_columns, meta=dict.fromkeys(range(n_columns), "float64")
        )
    X = X.rechunk({1: -1})
    return X.map_blocks(
        _map_in_memory, function, n_columns, chunks=(X.chunks[0], (n_columns,)), meta=np.empty((0, 0))
    )


def _sum_in_memory(X: Any, function: Callable[[Any], Any]) -> tuple[Any, int]:
    return sum(function(take_rows(X, rows)) for rows in iter_row_slices(*X.shape)), X.shape[0]


def sum_row_batches(X: Any, function: Callable[[Any], Any]) -> tuple[Any, int]:
    """Return the sum of ``function`` over batches of rows of ``X``, and the number of rows."""
    if not is_dask(X):
        return _sum_in_memory(X, function)
    import dask

    from fastadv._data.dask.isolation import isolate_function

    function = isolate_function(function)
    parts = dask.compute(*(dask.delayed(_sum_in_memory)(chunk, function) for chunk in _get_delayed_chunks(X)))
    return sum(total for total, _ in parts), sum(count for _, count in parts)
