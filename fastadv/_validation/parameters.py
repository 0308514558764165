"""Validate scalar parameters and parameter grids. ``name`` is the parameter name in error messages."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from fastadv._types import Array, Vector


def check_number(value: Any, name: str) -> float:
    """Return ``value`` as a float, which must be finite and non-negative."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be a finite number and not negative, got {value!r}.")
    return float(value)


def check_tol(value: Any) -> float:
    """Return ``value`` as a tolerance on the relative duality gap, strictly between 0 and 1."""
    tol = check_number(value, "tol")
    if not 0 < tol < 1:
        raise ValueError(f"tol is a relative gap and must lie strictly between 0 and 1, got {value!r}.")
    return tol


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    """Return ``value`` as an int, which must be at least ``minimum``."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_flag(value: Any, name: str) -> bool:
    """Return ``value`` as a bool. Other truthy or falsy objects are rejected."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_finite(values: Array, name: str) -> Array:
    """Return ``values``, which must contain neither NaN nor infinity."""
    if not np.isfinite(values).all():
        cause = "NaN" if np.isnan(values).any() else "infinity"
        raise ValueError(f"{name} contains {cause}.")
    return values


def check_grid(values: Any, name: str) -> Vector:
    """Return ``values`` as a new 1-D array of one or more finite, non-negative floats."""
    try:
        grid = np.array(values, dtype=np.float64, ndmin=1)
    except TypeError, ValueError:
        grid = np.empty(0)  # rejected below
    if grid.ndim != 1 or not grid.size or not 0 <= grid.min() <= grid.max() < np.inf:
        raise ValueError(
            f"{name} must be a non-empty 1-D list of finite numbers, none negative, got {values!r}."
        )
    return grid


def check_probability(value: Any, name: str) -> float:
    """Return ``value`` as a float that lies strictly between 0 and 1."""
    probability = check_number(value, name)
    if not 0 < probability < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value!r}.")
    return probability
