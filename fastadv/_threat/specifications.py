"""The public classes with which a user specifies a threat."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any

import numpy as np

from fastadv._public import PublicType
from fastadv._types import TableLike
from fastadv._validation.parameters import check_flag, check_number


def _is_collection(levels: Any) -> bool:
    return np.iterable(levels) and not isinstance(levels, str | bytes)


def to_level_list(levels: Any) -> list[Any]:
    """Return one level, or a collection of levels, as a list."""
    if hasattr(levels, "to_pylist"):  # iterating over an Arrow array yields Arrow scalars
        return list(levels.to_pylist())
    return list(levels) if _is_collection(levels) else [levels]


def _copy_levels(levels: Any, name: str) -> Any:
    """Copy a collection of ``levels`` to a nonempty list. Return a single level unchanged."""
    if not _is_collection(levels):
        return levels
    copied = to_level_list(levels)
    if not copied or any(map(_is_collection, copied)):
        raise ValueError(f"{name} must be a value or a nonempty list of values, got {levels!r}.")
    return copied


def _copy_level_mapping(mapping: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    return {key: _copy_levels(levels, f"{name}[{key!r}]") for key, levels in mapping.items()}


@dataclass(frozen=True, repr=False)
class Move(metaclass=PublicType):
    """The maximum decrease and increase of one numeric feature.

    It can replace any radius in a ``threat``, and on its own it applies to every column. It requires
    ``norm=np.inf``: all features can change simultaneously, so each row has its own box.
    ``epsilon`` scales ``down`` and ``up``, and never the bounds.

    Parameters
    ----------
    down : float, default 0
        The maximum decrease of the value.
    up : float, default 0
        The maximum increase of the value.
    relative : bool, default False
        Whether ``down`` and ``up`` are fractions of the absolute value, instead of amounts in its units.
    bounds : pair of float or None, default (None, None)
        The minimum and the maximum that a perturbed value can reach. A value that is already out of bounds
        can stay unchanged, but cannot move further out.
    integer : bool, default False
        Whether the value changes only by whole steps, as a count does.
    where : dict, optional
        Maps fixed columns to a value or a list of values. The feature can change only in rows that match
        every entry. None matches a missing value. If X has no column names, the keys are column indices.

    Notes
    -----
    The user guide describes how the estimators approximate these boxes in training.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from fastadv import Move
    >>> from fastadv.metrics import attack
    >>> model = LinearRegression().fit([[0.0], [1.0]], [0.0, 1.0])
    >>> attack(model, [[10.0], [90.0]], [0.0, 0.0], threat=Move(up=0.2, relative=True, bounds=(0, 100)))
    array([[ 12.],
           [100.]])
    """

    down: float = 0
    up: float = 0
    _: KW_ONLY
    relative: bool = False
    bounds: tuple[float | None, float | None] = (None, None)
    # Pickles of format 3 lack these two fields, and read the defaults from the class.
    integer: bool = False
    where: Mapping[Any, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        check_number(self.down, "down")
        check_number(self.up, "up")
        check_flag(self.relative, "relative")
        check_flag(self.integer, "integer")
        if self.where is not None:
            if not isinstance(self.where, Mapping):
                raise ValueError(f"where must be a dict from fixed columns to values, got {self.where!r}.")
            object.__setattr__(self, "where", _copy_level_mapping(self.where, "where"))
        is_pair = np.iterable(self.bounds) and len(self.bounds) == 2
        if not (is_pair and all(bound is None or isinstance(bound, Real) for bound in self.bounds)):
            raise ValueError(f"bounds must be a pair, each a number or None, got {self.bounds!r}.")
        object.__setattr__(self, "bounds", tuple(self.bounds))
        lower, upper = get_numeric_bounds(self)
        if not lower <= upper:
            raise ValueError(f"bounds must be the minimum and then the maximum, got {self.bounds!r}.")

    def __repr__(self) -> str:
        non_default = [entry.name for entry in fields(self) if getattr(self, entry.name) != entry.default]
        return f"Move({', '.join(f'{name}={getattr(self, name)!r}' for name in non_default)})"


def get_numeric_bounds(move: Move) -> tuple[float, float]:
    """Return ``move.bounds``, with an infinity in place of None."""
    lower, upper = move.bounds
    return -np.inf if lower is None else lower, np.inf if upper is None else upper


@dataclass(frozen=True, repr=False)
class Swap(metaclass=PublicType):
    """The levels that one categorical feature can be changed to.

    It can replace any radius in a ``threat``, and requires ``norm=np.inf``. A row has one level at a time,
    and can always keep its own. Any ``epsilon`` above 0 allows the whole change. Missing values are fixed.

    Parameters
    ----------
    levels : list or dict, optional
        A list allows a change from any level to one of these. A dict allows a change from each key to its
        value, or to one of a list of values. By default any level is allowed: those of the model's encoder,
        or else those that occur in X.

    Examples
    --------
    >>> from fastadv import Swap
    >>> Swap({"rent": ["own", "family"]})  # tenants can misreport their housing, and nobody else can
    Swap({'rent': ['own', 'family']})
    """

    levels: Iterable[Any] | Mapping[Any, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if self.levels is None:
            return
        if isinstance(self.levels, Mapping) and self.levels:
            object.__setattr__(self, "levels", _copy_level_mapping(self.levels, "levels"))
        elif _is_collection(self.levels):
            object.__setattr__(self, "levels", _copy_levels(self.levels, "levels"))
        else:
            raise ValueError(f"levels must be a list, a dict or None, got {self.levels!r}.")

    def __repr__(self) -> str:
        return "Swap()" if self.levels is None else f"Swap({self.levels!r})"


class Direction(metaclass=PublicType):
    """A threat that moves each row along one vector, by at most ``epsilon`` times it, with either sign.

    A table of one row with no negative entry could also be a radius for each feature, so ``threat``
    rejects it. This class states that it is a direction.

    Parameters
    ----------
    vector : array-like of shape (n_features,) or (1, n_features), dict or data frame
        The change of each feature. A dict, a pandas series or a frame is matched to X by column name.

    Examples
    --------
    >>> from fastadv import Direction
    >>> Direction([1.0, 1.0, 1.0])  # a common offset of three features
    Direction([1.0, 1.0, 1.0])
    """

    def __init__(self, vector: TableLike | Mapping[Any, float]) -> None:
        self.vector = vector

    def __repr__(self) -> str:
        return f"Direction({self.vector!r})"
