"""Encode columns of class labels or group labels as integer codes, and detect missing entries."""

from collections.abc import Iterable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastadv._types import Indices, Mask
from fastadv._validation.frames import (
    get_frame_columns,
    is_frame,
    is_pandas,
    is_series,
    normalize_arrow,
    series_to_list,
)
from fastadv._validation.spelling import check_spelling


def is_missing_value(value: Any) -> bool:
    """Return whether ``value`` is None, a blank string, or NaN, NaT or ``pd.NA``."""
    if value is None:
        return True
    if isinstance(value, str | bytes):
        return not value.strip()
    equals_itself = value == value  # for pd.NA the result is pd.NA, which has no truth value
    return equals_itself is not True and equals_itself is not np.True_


def _to_exact_array(column: Any) -> Any:
    """Convert ``column`` to an array without changing any entry.

    ``np.asarray`` would round large integers in a column with nulls, and convert NaN among strings to "nan".
    """
    if isinstance(column, np.ndarray):
        return column
    if is_frame(column):
        return np.array([_to_exact_array(part) for part in get_frame_columns(column)], dtype=object).T
    if is_series(column) and not is_pandas(column):
        entries = np.asarray(normalize_arrow(column))
        if entries.dtype.kind == "f" and np.isnan(entries).any():
            return np.array(series_to_list(column), dtype=object)
        return entries
    dtype = getattr(column, "dtype", None)
    # A column without a NumPy dtype is a list, or has one of pandas' nullable dtypes.
    return np.asarray(column, dtype=dtype if isinstance(dtype, np.dtype) else object)


def _factorize_objects(entries: list[Any], name: str) -> tuple[NDArray[Any], Indices]:
    """Return the sorted unique values of ``entries`` and the code of each entry, as in ``factorize``."""
    try:
        code_by_value = dict.fromkeys(entries, -1)
        unique_values = sorted(value for value in code_by_value if not is_missing_value(value))
    except TypeError as error:
        raise ValueError(f"{name} must hold values of one kind, such as numbers or text: {error}.") from None
    for code, value in enumerate(unique_values):
        code_by_value[value] = code
    codes = np.fromiter(map(code_by_value.__getitem__, entries), np.intp, len(entries))
    if all(isinstance(value, Real | np.bool_) for value in unique_values):
        return np.array(unique_values), codes
    return np.fromiter(unique_values, object), codes


def factorize(column: Any, name: str = "y") -> tuple[NDArray[Any], Indices]:
    """Return the sorted unique values of ``column``, and the index of each entry among them.

    The indices have the shape of ``column``. A missing entry has the index −1: NaN, NaT, None, ``pd.NA``, a
    null, a blank string or a masked entry.
    """
    entries = _to_exact_array(column)
    if entries.ndim == 0:
        raise ValueError(f"{name} must be a dense array with one entry for each row, got {column!r}.")
    is_present: Mask = ~np.ma.getmaskarray(entries)
    entries = np.asarray(entries)
    codes = np.full(entries.shape, -1, dtype=np.intp)
    if entries.dtype.kind in "OT":  # objects, or strings of any length
        values, codes[is_present] = _factorize_objects(entries[is_present].tolist(), name)
        return values, codes
    if entries.dtype.kind in "US":  # strings of a fixed length
        is_present &= np.strings.str_len(np.strings.strip(entries)) > 0
    else:
        is_present &= entries == entries
    values, codes[is_present] = np.unique(entries[is_present], return_inverse=True)
    return values, codes


def encode_groups(groups: Any) -> tuple[NDArray[Any], Indices]:
    """Apply ``factorize`` to ``groups``, and raise ValueError if any entry is missing."""
    values, codes = factorize(groups, "groups")
    if (codes < 0).any():
        raise ValueError(
            f"groups is missing for {np.sum(codes < 0)} row(s), first for row {codes.argmin()}. "
            "Give every row a group."
        )
    check_spelling(values, "groups")
    return values, codes


def _is_continuous(label: Any) -> bool:
    """Return whether ``label`` is a number that is not an integer."""
    if not isinstance(label, Real | Decimal | complex):
        return False
    real_part: Any = label.real
    return abs(real_part) == np.inf or label != int(real_part)


def factorize_classes(y: Any, known_classes: Iterable[Any] = ()) -> tuple[NDArray[Any], Indices]:
    """Apply ``factorize`` to a classifier's ``y``, and raise ValueError if it is continuous.

    The spelling of the classes is checked, within ``y`` and against ``known_classes``.
    """
    classes, codes = factorize(y)
    for label in classes.tolist():
        if _is_continuous(label):
            raise ValueError(
                f"Unknown label type: y is continuous or infinite, with values such as {label}, "
                "and a classifier needs classes."
            )
    check_spelling(classes, "y", np.asarray(known_classes))
    return classes, codes
