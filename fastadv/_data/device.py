"""A source of rows that stay on the device of an array API library, such as a GPU.

A pass that has a version for devices calls ``reduce_on_device``, and copies only its sums to the host. Any
other pass calls the inherited ``reduce``, which reads a copy of the table on the host.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, Self, TypeIs

import numpy as np

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.rows import (
    InMemoryRows,
    RowBlock,
    RowSource,
    check_finite_features,
    check_target_and_weight,
    concatenate_blocks,
    gather_rows,
    has_random_access,
)
from fastadv._types import Indices, Mask, Matrix, Vector
from fastadv._validation.devices import Device, DeviceArray, copy_to_host

# The size of a block, and of each temporary array of a pass: 512 MB of float64. A GPU needs about this much
# work per operation to hide the cost of launching it.
DEVICE_BLOCK_ENTRIES = 1 << 26


@dataclass(frozen=True)
class DeviceBlock(RowBlock):
    """A ``RowBlock`` without groups, whose arrays and masks are on ``device``."""

    device: Device = field(kw_only=True)

    def __len__(self) -> int:
        return int(self.row_ids.shape[0])

    def select(self, mask: Any) -> Self:
        xp = self.device.xp
        (indices,) = xp.nonzero(mask)
        if indices.shape[0] == len(self):
            return self
        arrays = {name: getattr(self, name) for name in ("X", "y", "weight", "row_ids")}
        selected = {name: xp.take(each, indices, axis=0) for name, each in arrays.items() if each is not None}
        return replace(self, **selected)

    def has_label(self) -> Any:
        return ~self.device.xp.isnan(self.y[:, 0])

    def get_weights(self) -> Any:
        return self.device.xp.ones_like(self.y[:, 0]) if self.weight is None else self.weight

    def to_host(self) -> RowBlock:
        weight = None if self.weight is None else np.ascontiguousarray(copy_to_host(self.weight))
        y = np.ascontiguousarray(copy_to_host(self.y))
        X = copy_to_host(self.device.to_float64(self.X))  # NumPy lacks some dtypes, such as bfloat16
        return RowBlock(X, y, weight, copy_to_host(self.row_ids))

    def check_finite(self) -> None:
        check_finite_on_device(self.X, self.device)

    def center(self, origin: Vector, offset: Vector) -> tuple[Any, Any]:
        """Return ([X, y] − ``origin``) − ``offset`` in float64, as features and labels.

        There are no labels if ``origin`` only has the columns of X.
        """
        n_features = self.X.shape[1]
        shifts = self.device.upload(np.stack([origin, offset]))
        features = self.device.to_float64(self.X) - shifts[0, :n_features]
        features -= shifts[1, :n_features]
        if len(origin) == n_features:
            return features, self.y[:, :0]
        return features, self.y - shifts[0, n_features:] - shifts[1, n_features:]


def check_finite_on_device(X: Any, device: Device) -> None:
    """Raise ``NonFiniteError`` if ``X`` contains NaN or infinity."""
    if not device.xp.all(device.xp.isfinite(device.to_float64(X))):
        check_finite_features(copy_to_host(X))


def predict_on_device(X: Any, coef: Matrix, intercept: Vector, device: Device) -> Any:
    """Return X coefᵀ + intercept on ``device``, and raise ValueError if ``X`` is not finite."""
    product = device.to_float64(X) @ device.upload(coef.T)
    # NaN and infinity in X propagate to the product, unless the library skips a zero coefficient.
    if not (coef.any(axis=0).all() and device.xp.isfinite(device.xp.sum(product))):
        check_finite_on_device(X, device)
    return product + device.upload(intercept)


def split_into_slices(n_rows: int, n_columns: int) -> list[slice]:
    """Split ``n_rows`` rows into the fewest slices of equal size within ``DEVICE_BLOCK_ENTRIES`` entries."""
    n_slices = -(-n_rows // max(1, DEVICE_BLOCK_ENTRIES // n_columns))
    bounds = [n_rows * index // max(n_slices, 1) for index in range(max(n_slices, 1) + 1)]
    return [slice(*pair) for pair in pairwise(bounds)]


def _to_device_array(column: Any, device: Device) -> DeviceArray:
    return column if isinstance(column, DeviceArray) else DeviceArray(device.upload(column), device)


@dataclass(frozen=True)
class DeviceRows(InMemoryRows):
    """A table whose ``X``, ``y`` and ``weight`` are each a ``DeviceArray``. ``index`` is on the host."""

    # Reading the labels, or any row by its index, would copy them to the host.
    supports_random_access = False
    is_on_device = True

    @classmethod
    def from_arrays(cls, X: DeviceArray, y: Any, weight: Any, workers: ParallelExecutor) -> DeviceRows:
        """Move ``y``, of one or two dimensions, and ``weight`` beside ``X``, and check their values."""
        device = X.device
        xp = device.xp
        labels = _to_device_array(y, device).values
        labels = labels[:, None] if labels.ndim == 1 else labels
        is_valid = not xp.isdtype(labels.dtype, "real floating") or not xp.any(xp.isinf(labels))
        if weight is not None:
            weight = DeviceArray(device.to_float64(_to_device_array(weight, device).values), device)
            is_valid = is_valid and xp.all((weight.values >= 0) & (weight.values < np.inf))
        if not is_valid:
            check_target_and_weight(np.asarray(y), weight and weight.host_copy)
        return cls(X, DeviceArray(labels, device), weight, workers)

    @property
    def device(self) -> Device:
        device: Device = self.X.device
        return device

    def select_targets(self, targets: Indices) -> DeviceRows:
        if len(targets) == self.n_targets:
            return self
        y = self.device.xp.take(self.y.values, self.device.upload(targets), axis=1)
        return replace(self, y=DeviceArray(y, self.device))

    def to_host(self) -> InMemoryRows:
        weight = None if self.weight is None else self.weight.host_copy
        return InMemoryRows(
            self.X.host_copy, self.y.host_copy, weight, self.workers, self.index, groups=self.groups
        )

    @cached_property
    def _selection(self) -> int | Any:
        """The first selected row if they are consecutive, and otherwise ``index`` on the device."""
        if self.index is None or not len(self.index):
            return 0
        return int(self.index[0]) if (np.diff(self.index) == 1).all() else self.device.upload(self.index)

    def _get_device_block(self, positions: slice) -> DeviceBlock:
        device = self.device
        xp = device.xp
        arrays = [self.X.values, self.y.values] + ([] if self.weight is None else [self.weight.values])
        if isinstance(self._selection, int):
            start, stop = self._selection + positions.start, self._selection + positions.stop
            row_ids = xp.arange(start, stop, device=device.handle)
            X, y, *weights = (array[start:stop, ...] for array in arrays)
        else:
            row_ids = self._selection[positions]
            X, y, *weights = (xp.take(array, row_ids, axis=0) for array in arrays)
        return DeviceBlock(X, device.to_float64(y), weights[0] if weights else None, row_ids, device=device)

    def reduce_on_device[Result](
        self,
        function: Callable[[DeviceBlock], Result],
        merge: Callable[[Result, Result], Result],
        label: str,
        n_outputs: int = 0,
    ) -> Result:
        """Do ``reduce`` on blocks on the device. ``function`` computes ``n_outputs`` values per row."""
        n_rows, n_features = self.shape
        slices = split_into_slices(n_rows, max(n_features + self.n_targets, n_outputs))

        def process_block(positions: slice) -> Result:
            return function(self._get_device_block(positions))

        return reduce(merge, self.workers.as_serial().map(process_block, slices, label))

    def _copy_mask(self, mask: Any) -> Mask:
        return np.ones(mask.shape, dtype=bool) if self.device.xp.all(mask) else copy_to_host(mask)

    def copy_split_inputs(self, needs_labels: bool) -> InMemoryRows:
        """Return a table without features from which cross-validation splits can be made.

        Unless a splitter ``needs_labels``, it only shows which rows have a label and a positive weight.
        """
        weight = None if self.weight is None else self._copy_mask(self.weight.values > 0)
        if needs_labels:
            y = self.y.host_copy
        else:
            labels = self.device.to_float64(self.y.values[:, :1])
            y = np.where(self._copy_mask(~self.device.xp.isnan(labels)), 0.0, np.nan)
        return InMemoryRows(np.empty((len(y), 0)), y, weight)

    def group_targets_by_label_mask(self) -> list[Indices]:
        """Partition the target indices into groups that have labels in the same rows."""
        xp = self.device.xp

        def count_shared_missing(block: DeviceBlock) -> Matrix:
            is_missing = self.device.to_float64(xp.isnan(block.y))
            return copy_to_host(is_missing.T @ is_missing)

        if self.n_targets == 1 or not xp.any(xp.isnan(self.device.to_float64(self.y.values))):
            return [np.arange(self.n_targets)]
        counts: Matrix = self.reduce_on_device(count_shared_missing, np.add, "labels")
        # Two sets of rows are equal if their intersection is as large as each of them.
        is_same_mask = (counts == counts.diagonal()) & (counts.diagonal()[:, None] == counts.T)
        first_match = is_same_mask.argmax(axis=1)
        return [np.flatnonzero(first_match == target) for target in np.unique(first_match)]


def is_on_device(rows: RowSource) -> TypeIs[DeviceRows]:
    """Return whether ``rows`` has the interface of ``DeviceRows``."""
    return getattr(rows, "is_on_device", False)


def can_take_rows(rows: RowSource) -> TypeIs[InMemoryRows]:
    """Return whether ``rows.take`` selects rows by their indices, on the host or on a device."""
    return has_random_access(rows) or is_on_device(rows)


def reduce_without_transfer[Result](
    rows: RowSource,
    function: Callable[[RowBlock], Result],
    merge: Callable[[Result, Result], Result],
    label: str,
) -> Result:
    """Do ``rows.reduce`` with a ``function`` that also accepts a ``DeviceBlock``."""
    return (rows.reduce_on_device if is_on_device(rows) else rows.reduce)(function, merge, label)


def gather_without_transfer(rows: RowSource, select: Callable[[Any], Any]) -> RowBlock:
    """Do ``gather_rows`` with a ``select`` that also accepts a ``DeviceBlock``. No other row is copied."""
    if not is_on_device(rows):
        return gather_rows(rows, select)
    return concatenate_blocks(
        rows.reduce_on_device(lambda block: [select(block).to_host()], operator.add, "rows")
    )
