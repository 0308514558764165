"""Type aliases. An array alias tells the reader the number of axes, and the type checker only the dtype."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[np.float64]
type Vector = Array
type Matrix = Array
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]


class Shaped(Protocol):
    """The interface that arrays, sparse matrices, data frames and Dask collections share."""

    @property
    def shape(self) -> Any: ...


class DaskLike(Shaped, Protocol):
    """A Dask collection, whose predictions are lazy."""

    def __dask_graph__(self) -> Any: ...


class TensorLike(Shaped, Protocol):
    """A PyTorch tensor, whose predictions may be tensors."""

    @property
    def requires_grad(self) -> bool: ...


class DirectionLike(Protocol):
    """``fastadv.Direction``, which lives in a layer above this one."""

    @property
    def vector(self) -> Any: ...


class MoveLike(Protocol):
    """``fastadv.Move``, which lives in a layer above this one."""

    @property
    def bounds(self) -> tuple[float | None, float | None]: ...


class SwapLike(Protocol):
    """``fastadv.Swap``, which lives in a layer above this one."""

    @property
    def levels(self) -> Any: ...


# The types of user input: X; a column such as y, ``sample_weight`` or ``groups``; and ``threat``.
type TableLike = ArrayLike | Shaped
type ColumnLike = ArrayLike | Shaped | Sequence[Hashable]
type ThreatLike = ArrayLike | Shaped | Mapping[Any, Any] | Sequence[Any] | MoveLike | SwapLike | DirectionLike
# ``ArrayLike`` includes every string, so it would let a misspelled option pass.
type CovarianceLike = Literal["empirical", "identity"] | Shaped | Sequence[Sequence[float]]
type ClassWeightLike = Literal["balanced"] | Mapping[Any, float]
type ScoringLike = str | Callable[..., float]
type CVMethod = Literal["exact", "shortcut", "refit"]
# A fitted attribute that is a number if y is 1-D, and has shape (n_targets,) if y is 2-D.
type PerTarget = float | Vector
