"""A tolerant checksum of a tuned estimator's training data, to verify data that is passed again later.

Each row i gets a pseudo-random multiplier mᵢ in [−1, 1), which depends only on its index. The checksum of
a column v is the pair Σmᵢvᵢ and Σvᵢ². Changing v by δ changes the first sum by about ‖δ‖, so comparing that
change with a small multiple of ‖v‖ accepts a conversion to float32 and rejects other or reordered values.
Groups are compared through Σ_g (Σ_{i ∈ g} mᵢ)², which does not depend on how they are named.

Labels, weights and groups are read in every row, and X in evenly spaced rows. Rows of weight 0 contribute
neither labels nor X. A distributed table is not read again: the sums are added to the fit's first pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._data.device import DeviceBlock, reduce_without_transfer
from fastadv._data.rows import (
    BLOCK_ENTRIES,
    MAX_BLOCK_ROWS,
    RowBlock,
    RowSource,
    TransformedRows,
    has_random_access,
)
from fastadv._types import Array, Indices, Matrix, Vector
from fastadv._validation.devices import copy_to_host

# For each argument of ``fit``, an array (2, n_columns) with the two sums of each column.
type Checksum = dict[str, Array]

# The relative tolerance. It allows for float32, and for the steps of a pipeline that compute in float32.
_RTOL = 1e-5
# X is subsampled to about this many entries, but to no fewer rows than the second constant.
_MAX_SAMPLED_ENTRIES = 1 << 16
_MIN_SAMPLED_ROWS = 16
# 2⁶⁴ divided by the golden ratio. Its multiples by the squares are evenly distributed modulo 2⁶⁴.
# It is signed, because some array libraries cannot multiply unsigned integers.
_HASH_FACTOR = 0x9E3779B97F4A7C15 - 2**64


def _compute_multipliers(row_ids: Indices, xp: Any = np) -> Vector:
    numbers = xp.astype(row_ids, xp.int64, copy=False) + 1
    return xp.astype(numbers * numbers * _HASH_FACTOR, xp.float64) * 2.0**-63


def _sum_columns(values: Matrix, multipliers: Vector) -> Matrix:
    with np.errstate(all="ignore"):  # the fit itself reports values that are not finite
        if sparse.issparse(values):
            values = sparse.csr_array(values, dtype=np.float64)
            squares = (values * values).sum(axis=0)
        else:
            values = np.asarray(values, dtype=np.float64)
            squares = np.einsum("ji,ji->i", values, values)
        return np.array([multipliers @ values, squares])


def _sum_device_block(block: DeviceBlock, stride: int) -> Checksum:
    """Do ``_sum_block`` on the device."""
    xp = block.device.xp
    multipliers = _compute_multipliers(block.row_ids, xp)
    weight = block.get_weights()
    is_used = weight > 0
    sampled = block.select(is_used & (block.row_ids % stride == 0))
    labels = xp.where(xp.isnan(block.y) | ~is_used[:, None], 0.0, block.y)
    columns = {
        "X": (block.device.to_float64(sampled.X), _compute_multipliers(sampled.row_ids, xp)),
        "y": (labels, multipliers),
        "sample_weight": (weight[:, None], multipliers),
    }
    with np.errstate(all="ignore"):
        sums = {
            name: xp.stack([row @ values, xp.sum(values * values, axis=0)])
            for name, (values, row) in columns.items()
        }
    return {name: np.array(copy_to_host(each)) for name, each in sums.items()} | {"groups": np.zeros(0)}


def _sum_block(block: RowBlock, stride: int) -> Checksum:
    """Compute the sums of one block. Under "groups" they are the sums of each group's multipliers."""
    if isinstance(block, DeviceBlock):
        return _sum_device_block(block, stride)
    multipliers = _compute_multipliers(block.row_ids)
    weight = block.get_weights()
    is_used = weight > 0
    sampled = np.flatnonzero(is_used & (block.row_ids % stride == 0))
    labels = np.where(np.isnan(block.y) | ~is_used[:, None], 0, block.y)
    return {
        "X": _sum_columns(block.X[sampled], multipliers[sampled]),
        "y": _sum_columns(labels, multipliers),
        "sample_weight": _sum_columns(weight[:, None], multipliers),
        "groups": np.zeros(0) if block.groups is None else np.bincount(block.groups, multipliers),
    }


def _merge_sums(first: Checksum, second: Checksum) -> Checksum:
    shorter, longer = sorted([first["groups"], second["groups"]], key=len)
    with np.errstate(all="ignore"):
        merged = {name: first[name] + second[name] for name in first if name != "groups"}
    merged["groups"] = longer.copy()
    merged["groups"][: len(shorter)] += shorter
    return merged


def _finalize_sums(sums: Checksum) -> Checksum:
    group_sum = sums["groups"] @ sums["groups"]
    return sums | {"groups": np.array([[group_sum], [group_sum**2]], dtype=np.float64)}


def _make_block_function(rows: RowSource) -> Callable[[RowBlock], Checksum]:
    n_rows, n_features = rows.shape
    stride = min(n_rows * n_features // _MAX_SAMPLED_ENTRIES, n_rows // _MIN_SAMPLED_ROWS)
    return partial(_sum_block, stride=max(stride, 1))


def compute_checksum(rows: RowSource, groups: Indices | None = None) -> Checksum:
    """Compute the checksum of ``rows``. A distributed table carries its own ``groups``."""
    sum_block = _make_block_function(rows)
    if not has_random_access(rows):
        return _finalize_sums(reduce_without_transfer(rows, sum_block, _merge_sums, "checksum"))
    rows = replace(rows, groups=groups, workers=replace(rows.workers, verbose=False))
    # Few rows of X are read, so the targets alone determine the size of a block.
    block_size = min(max(BLOCK_ENTRIES // rows.n_targets, 1), MAX_BLOCK_ROWS)
    return _finalize_sums(rows.reduce(sum_block, _merge_sums, "checksum", block_size))


@dataclass(frozen=True)
class _ChecksumRows(TransformedRows):
    """A view of a distributed table that fills in ``checksum`` during its first pass."""

    checksum: Checksum = field(default_factory=dict)

    def reduce[Result](
        self, function: Callable[[RowBlock], Result], merge: Callable[[Result, Result], Result], label: str
    ) -> Result:
        if self.checksum:
            return self.source.reduce(function, merge, label)
        sum_block = _make_block_function(self)
        result, sums = self.source.reduce(
            lambda block: (function(block), sum_block(block)),
            lambda first, second: (merge(first[0], second[0]), _merge_sums(first[1], second[1])),
            label,
        )
        self.checksum.update(_finalize_sums(sums))
        return result


def attach_checksum(rows: RowSource, groups: Indices | None) -> tuple[RowSource, Callable[[], Checksum]]:
    """Return the rows to fit, and a function that returns their checksum once the fit has succeeded."""
    if not rows.is_distributed:
        return rows, partial(compute_checksum, rows, groups)
    view = _ChecksumRows(rows, lambda block: block)
    return view, lambda: view.checksum


def find_mismatches(expected: Checksum, actual: Checksum) -> list[str]:
    """Return the names of the arguments whose checksums differ."""
    mismatches = []
    for name, (sums, squares) in expected.items():
        if (
            sums.shape != actual[name][0].shape
            or (np.abs(actual[name][0] - sums) > _RTOL * np.sqrt(squares)).any()
        ):
            mismatches.append(name)
    return mismatches
