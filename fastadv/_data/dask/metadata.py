"""The first pass over Dask inputs: count the rows of each chunk, list the groups and compare the indexes.

All chunks encode the groups with the same integer codes, which follow the sorted order of the groups, as for
in-memory data. If there are over ``_MAX_CATEGORIES`` groups, they are hashed into buckets instead, and each
bucket counts as one group.
"""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np
from numpy.typing import NDArray

from fastadv._data.dask.chunks import INPUT_CHANGED_MESSAGE, Chunk, merge_as_tree
from fastadv._types import Indices
from fastadv._validation.arrays import is_dask
from fastadv._validation.frames import is_pandas, make_index_order_error
from fastadv._validation.labels import factorize
from fastadv._validation.spelling import check_spelling

# Every worker receives all the categories, and returns a loss for each.
_MAX_CATEGORIES = 1_000_000
# A standard error over this many buckets has a relative error of 1%.
_N_BUCKETS = 10_000

# The sorted distinct groups, or None if there are too many.
type GroupCategories = NDArray[Any] | None


def _factorize_chunk(piece: Any) -> tuple[Any, Indices]:
    """Return the unique groups of a chunk in any order, and each row's index among them."""
    if is_pandas(piece):
        codes, values = piece.factorize()  # creates no Python object per row, and also encodes a null as −1
    else:
        values, codes = factorize(piece, "groups")
    _check_no_missing_groups(codes)
    return values, codes


def _check_no_missing_groups(codes: Indices) -> None:
    if (codes < 0).any():
        raise ValueError("groups is missing for some rows. Give every row a group.")


def _convert_to_objects(values: Any) -> NDArray[Any]:
    """Return ``values`` as objects whose equality, hash and ``str`` do not depend on the time unit."""
    if values.dtype.kind in "mM":  # NumPy converts nanoseconds to int, and coarser units to datetime
        import pandas as pd

        values = pd.Index(values)
    return np.asarray(values.astype(object))


def _merge_categories(*category_arrays: GroupCategories) -> GroupCategories:
    """Return the union of ``category_arrays``, or None if it is too large."""
    parts = [categories for categories in category_arrays if categories is not None]
    if len(parts) < len(category_arrays):
        return None
    parts = [part for part in parts if len(part)] or parts  # an empty part's dtype means nothing
    if len({part.dtype for part in parts}) > 1:
        parts = [_convert_to_objects(part) for part in parts]
    values, _ = factorize(np.concatenate(parts), "groups")
    return values if len(values) <= _MAX_CATEGORIES else None


def _find_categories(piece: Any) -> GroupCategories:
    """Return the categories of one chunk."""
    unique_values, _ = _factorize_chunk(piece)
    values, codes = factorize(unique_values, "groups")
    _check_no_missing_groups(codes)  # blank text is missing too
    return values if len(values) <= _MAX_CATEGORIES else None


def collect_group_categories(chunks: list[Chunk]) -> Any:
    """Return a task that computes the ``GroupCategories`` of the column with these ``chunks``."""
    leaves = [dask.delayed(_find_categories)(chunk[0]) for chunk in chunks]
    return merge_as_tree(dask.delayed(_merge_categories), leaves)


def _hash_to_buckets(values: Any) -> Indices:
    """Return the bucket index of each of ``values``.

    CRC-32 is used because Python's hash differs between processes. 7 and 7.0 share a bucket, because
    partitions may differ in dtype.
    """
    encoded_values = (str(value).removesuffix(".0").encode() for value in _convert_to_objects(values))
    return np.fromiter(map(zlib.crc32, encoded_values), np.intp, len(values)) % _N_BUCKETS


@dataclass(frozen=True)
class GroupEncoder:
    """Encodes the groups of any chunk as indices into ``categories``, or as buckets if that is None."""

    categories: GroupCategories

    @cached_property
    def _code_by_category(self) -> dict[Any, int]:
        """The codes of object categories, for which hashing is far faster than a binary search."""
        assert self.categories is not None
        return {value: code for code, value in enumerate(self.categories.tolist())}

    def _encode_values(self, values: Any) -> Indices:
        """Return the code of each of ``values``, or −1 if it is not in ``categories``."""
        if self.categories is None:
            return _hash_to_buckets(values)
        if self.categories.dtype == object:
            return np.array([self._code_by_category.get(value, -1) for value in _convert_to_objects(values)])
        values = np.asarray(values)
        group_codes = np.searchsorted(self.categories, values)
        return np.where(self.categories.take(group_codes, mode="clip") == values, group_codes, -1)

    def encode_rows(self, piece: Any) -> Indices:
        """Return the group code of each row of a chunk."""
        values, codes = _factorize_chunk(piece)
        if not len(values):
            return codes
        group_codes = self._encode_values(values)
        if group_codes.min() < 0:
            raise ValueError(INPUT_CHANGED_MESSAGE)
        return group_codes[codes]


_HASH_MODULUS = 2**64  # where NumPy's sums of hashes wrap around


@dataclass(frozen=True)
class _ChunkMetadata:
    """The number of some rows, and two checksums of their index labels, which are 0 without an index.

    ``hash_sum`` is invariant to the order of the labels, and ``position_weighted_sum`` is not.
    """

    n_rows: int
    hash_sum: int = 0  # Σ hashⱼ
    position_weighted_sum: int = 0  # Σ j · hashⱼ


def _read_metadata(piece: Any) -> _ChunkMetadata:
    n_rows = int(piece.shape[0])
    if not is_pandas(piece):
        return _ChunkMetadata(n_rows)
    from pandas.util import hash_pandas_object

    hashes = hash_pandas_object(piece.index).to_numpy()
    positions = np.arange(n_rows, dtype=np.uint64)
    return _ChunkMetadata(n_rows, int(hashes.sum()), int(hashes @ positions))


def _concatenate_metadata(metadata: list[_ChunkMetadata]) -> _ChunkMetadata:
    """Return the metadata of the concatenation of the chunks."""
    n_rows = 0
    hash_sum = 0
    position_weighted_sum = 0
    for item in metadata:
        position_weighted_sum += item.position_weighted_sum + n_rows * item.hash_sum
        hash_sum += item.hash_sum
        n_rows += item.n_rows
    return _ChunkMetadata(n_rows, hash_sum % _HASH_MODULUS, position_weighted_sum % _HASH_MODULUS)


def collect_chunk_metadata(
    inputs: dict[str, Any], chunks: dict[str, list[Chunk]], original_inputs: dict[str, Any]
) -> tuple[dict[str, list[int]], GroupCategories]:
    """Return the number of rows in each chunk of each input, and the group categories.

    Raise ValueError if the index of an input is a permutation of that of X. ``original_inputs`` holds the
    inputs before conversion, which drops the index of in-memory ones.
    """
    metadata: dict[str, list[Any]] = {}
    pending = {}
    for name, data in inputs.items():
        if not is_dask(data):
            metadata[name] = [
                _read_metadata(original_inputs[name] if is_pandas(original_inputs[name]) else data)
            ]
        elif isinstance(data, da.Array) and not np.isnan(data.shape[0]):
            metadata[name] = [_ChunkMetadata(int(n_rows)) for n_rows in data.chunks[0]]
        else:
            pending[name] = [dask.delayed(_read_metadata)(chunk[0]) for chunk in chunks[name]]
    categories = collect_group_categories(chunks["groups"]) if "groups" in inputs else None
    if pending or categories is not None:
        # They are computed as one task, because Dask would optimize several tasks separately.
        computed, categories = dask.delayed((pending, categories)).compute()
        metadata |= computed
        check_spelling(categories, "groups")

    x_metadata = _concatenate_metadata(metadata["X"])
    for name in inputs:
        total = _concatenate_metadata(metadata[name])
        if (
            total.n_rows == x_metadata.n_rows
            and total.hash_sum == x_metadata.hash_sum
            and total.position_weighted_sum != x_metadata.position_weighted_sum
        ):
            raise make_index_order_error(name)
    return {name: [item.n_rows for item in metadata[name]] for name in inputs}, categories
