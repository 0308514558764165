"""Detect data frames and series of any library, and check their row and column labels.

Narwhals supports Arrow's tables and chunked arrays, but not the record batches and arrays of which they
consist. ``normalize_arrow`` converts the latter to the former.

X must have the same columns, in the same order, after fitting as during it. scikit-learn stores and checks
string labels as ``feature_names_in_``. Other labels, such as wavelengths or dates, are stored here as
``_column_labels``.
"""

from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies as libraries  # stable.v2 recognizes only its own narwhals frames
from sklearn.utils.validation import validate_data


def normalize_arrow(data: Any) -> Any:
    """Convert an Arrow record batch to a table, and an Arrow array to a chunked array of decoded values."""
    pyarrow = libraries.get_pyarrow()  # None unless the user has imported it
    if pyarrow is None:
        return data
    if isinstance(data, pyarrow.RecordBatch):
        return pyarrow.Table.from_batches([data])
    if isinstance(data, pyarrow.Array):
        data = pyarrow.chunked_array([data])
    if isinstance(data, pyarrow.ChunkedArray) and pyarrow.types.is_dictionary(data.type):
        return data.cast(data.type.value_type)  # otherwise NumPy would receive a dictionary value for a null
    return data


def is_frame(data: Any) -> bool:
    """Return whether ``data`` is an in-memory data frame, as opposed to a Dask frame or a lazy frame."""
    return libraries.is_into_dataframe(normalize_arrow(data))


def is_series(data: Any) -> bool:
    """Return whether ``data`` is a pandas or Polars series, or an Arrow array."""
    return libraries.is_into_series(normalize_arrow(data))


def is_pandas(data: Any) -> bool:
    """Return whether ``data`` is a pandas-like frame or series, which has an index."""
    return libraries.is_pandas_like_dataframe(data) or libraries.is_pandas_like_series(data)


def is_dask_frame(data: Any) -> bool:
    """Return whether ``data`` is a Dask frame, which Narwhals only detects through a separate package."""
    return is_pandas(getattr(data, "_meta", None)) and data.ndim == 2


def get_column_names(data: Any) -> list[Any] | None:
    """Return the column labels of a frame, which need not be strings, or None for any other ``data``."""
    if isinstance(data, np.ndarray):
        return None
    # Narwhals rejects duplicate labels, for which the callers raise more specific errors.
    if libraries.is_pandas_like_dataframe(data) or is_dask_frame(data):
        return list(data.columns.tolist())
    if is_frame(data):
        return nw.from_native(normalize_arrow(data)).columns
    return None


def get_frame_columns(frame: Any) -> list[Any]:
    """Return the columns of ``frame``, as series of the same library."""
    if is_pandas(frame):
        return [column for _, column in frame.items()]
    frame = normalize_arrow(frame)
    if libraries.is_pyarrow_table(frame):
        # Narwhals would wrap each column, which takes longer than converting it.
        return [normalize_arrow(column) for column in frame.columns]
    return [column.to_native() for column in nw.from_native(frame, eager_only=True).iter_columns()]


def get_row_labels(data: Any) -> list[Any] | None:
    """Return the index of a pandas frame or series as a list, or None for any other ``data``."""
    return list(data.index.tolist()) if is_pandas(data) else None


def series_to_list(series: Any) -> list[Any]:
    """Return the entries of ``series`` as Python objects."""
    return nw.from_native(normalize_arrow(series), series_only=True).to_list()


def _is_reordered(index: Any, other: Any) -> bool:
    """Return whether two pandas indexes hold the same labels in different orders."""
    if len(index) != len(other) or index.equals(other):
        return False
    # Both indexes are factorized together, so that equal labels match whatever their dtypes.
    codes, _ = index.append(other).factorize()
    index_codes, other_codes = np.split(codes, 2)
    if np.array_equal(index_codes, other_codes):
        return False
    return np.array_equal(np.sort(index_codes), np.sort(other_codes))


def make_index_order_error(name: str) -> ValueError:
    """Return the error for an input ``name`` whose index is a permutation of the index of X."""
    return ValueError(
        f"The index of {name} is the index of X in another order, and rows are paired by position. "
        f"Sort both by their index, or pass {name}.values if its rows are already aligned with X."
    )


def check_index_order(X: Any, **columns: Any) -> None:
    """Raise ValueError if the index of any of ``columns``, such as y, is a permutation of that of ``X``.

    An index with different labels, such as that of a lagged or a new series, is accepted, because it says
    nothing about the alignment.
    """
    if not is_pandas(X):
        return
    for name, column in columns.items():
        if is_pandas(column) and _is_reordered(X.index, column.index):
            raise make_index_order_error(name)


def get_fitted_column_names(estimator: Any) -> list[Any] | None:
    """Return the column labels seen during fit, or None. Non-numeric labels are returned as strings."""
    for attribute in ("feature_names_in_", "_column_labels"):
        labels = getattr(estimator, attribute, None)
        if labels is not None:
            return list(np.asarray(labels).tolist())
    return None


def _store_column_labels(estimator: Any, labels: list[Any] | None) -> None:
    """Set ``estimator._column_labels``, unless there are no ``labels`` or scikit-learn has stored them."""
    vars(estimator).pop("_column_labels", None)
    if labels is None or hasattr(estimator, "feature_names_in_"):
        return
    if not all(issubclass(label_type, Real) for label_type in set(map(type, labels))):
        labels = [str(label) for label in labels]  # so that a pickle needs no pandas
    estimator._column_labels = np.array(labels)


def _format_label(label: Any) -> str:
    """Format ``label`` so that 1100, 1100.0 and the CSV header "1100.0" are equal."""
    return str(label).removesuffix(".0")


def _check_same_labels(fitted: list[Any], passed: list[Any]) -> None:
    """Raise ValueError if the ``passed`` column labels contradict the ``fitted`` ones."""
    if fitted == passed:
        return
    fitted_text = [_format_label(label) for label in fitted]
    passed_text = [_format_label(label) for label in passed]
    if fitted_text == passed_text:
        return
    # pandas labels unnamed columns 0, 1, ..., and these default labels are compatible with any others.
    is_unnamed = list(range(len(passed))) in (fitted, passed)
    is_reordered = sorted(fitted_text) == sorted(passed_text)
    if is_unnamed and not is_reordered:
        return
    index = np.flatnonzero(np.not_equal(fitted_text, passed_text))[0]
    cause = "are in another order than" if is_reordered else "differ from those"
    raise ValueError(
        f"The columns of X {cause} at fit: position {index} has {passed[index]!r}, "
        f"and had {fitted[index]!r}. Select the columns as at fit, or pass an array to match "
        "them by position."
    )


def check_feature_names(estimator: Any, X: Any, *, reset: bool) -> None:
    """Store the column labels of ``X`` on ``estimator`` if ``reset``, and otherwise check them."""
    X = normalize_arrow(X)
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    passed = get_column_names(X)
    if reset:
        _store_column_labels(estimator, passed)
        return
    fitted = get_fitted_column_names(estimator)
    if passed is not None and fitted is not None:
        _check_same_labels(fitted, passed)
