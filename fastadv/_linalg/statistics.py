"""Compute and merge the sufficient statistics of a linear model: weighted means and scatter matrices.

The scatter matrix of rows xⱼ with weights wⱼ and mean x̄ is S = Σ wⱼ(xⱼ − x̄)(xⱼ − x̄)ᵀ. Each block of rows
is centered on its own mean. Blocks are merged by the update formula of Chan, Golub and LeVeque, and never
subtracted, which would cancel. One pass gives the moments of the labeled and of the unlabeled rows.

The same moments give the column standard deviations by which ``standardize=True`` divides.
"""

from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any, cast

import numpy as np

from fastadv._backend.numpy_backend import NUMPY_BACKEND, to_float_array
from fastadv._backend.protocol import Backend
from fastadv._data.device import DeviceBlock, reduce_without_transfer
from fastadv._data.rows import RowBlock, RowSource, check_finite_features
from fastadv._linalg.centering import (
    FLOAT64_RTOL,
    ColumnRanges,
    CompensatedMean,
    center_rows,
    compute_mean_and_pivot,
    find_max_weight_row,
    may_be_constant,
    merge_ranges,
)
from fastadv._linalg.spectrum import MAX_SCALE, make_scale_error
from fastadv._types import Indices, Matrix, Vector
from fastadv._validation.devices import copy_to_host

# Replaces a sum of squares that has underflowed to zero, so that its column is not treated as constant.
_UNDERFLOW_SENTINEL = 1e-300


class ScatterFormat(Enum):
    """The storage format of a scatter matrix S."""

    NONE = "only the mean is kept"
    DIAGONAL = "the diagonal of S, as one row"
    GRAM = "S itself"
    FACTOR = "any F with FᵀF = S, which keeps twice the digits"


@dataclass(frozen=True)
class Moments:
    """The row count, total weight, mean and scatter of the columns [X, y].

    A Gram matrix stores only the rows of X, with shape (n_features, n_features + n_targets). Without an
    intercept the mean is 0. The field names are part of the pickle format.
    """

    count: int
    weight: float
    mean: CompensatedMean
    scatter: Matrix
    form: ScatterFormat
    n_features: int
    label_squares: Vector  # the diagonal of the scatter of y, which ``scatter`` does not store
    ranges: ColumnRanges | None = None  # of X's columns. None means that they all vary.

    @classmethod
    def from_rows(
        cls,
        X: Any,
        y: Matrix,
        weight: Vector | None,
        intercept: bool,
        form: ScatterFormat,
        backend: Backend = NUMPY_BACKEND,
    ) -> Moments:
        """Compute the moments of at least one row, with positive weights."""
        count, n_features = X.shape
        parts = [to_float_array(X), y]
        mean, pivot = compute_mean_and_pivot(parts, weight, intercept, backend)
        ranges = mean.ranges and mean.ranges[:n_features]
        # A column that is constant in these rows may vary after a merge, so the scatter keeps it.
        mean = replace(mean, ranges=None)
        pivot = replace(pivot, ranges=None)
        sqrt_weight = None if weight is None else np.sqrt(weight)
        center = partial(center_rows, row_scales=sqrt_weight, backend=backend)
        match form:
            case ScatterFormat.NONE:
                scatter = np.empty((0, len(mean.origin)))
            case ScatterFormat.DIAGONAL:
                scatter = _compute_diagonal(center(parts, mean, use_workspace=True))
            case ScatterFormat.GRAM:
                scatter = _compute_gram(center(parts, mean, use_workspace=True), n_features)
            case ScatterFormat.FACTOR:
                rows = center(parts, pivot)
                if intercept:
                    rows = np.delete(rows, find_max_weight_row(weight), axis=0)
                scatter = _compress_factor(rows, n_features)
        total_weight = count if weight is None else weight.sum()
        labels = center([y], mean[n_features:])
        label_squares = np.einsum("ji,ji->i", labels, labels)
        return cls(count, float(total_weight), mean, scatter, form, n_features, label_squares, ranges)

    def estimate_ranges(self) -> Moments:
        """Set ``ranges`` from a diagonal or a factor, where the rows are no longer available."""
        if self.form is ScatterFormat.NONE:
            return self
        features = self.scatter[:, : self.n_features]
        squares = features[0] if self.form is ScatterFormat.DIAGONAL else np.square(features).sum(axis=0)
        row = self.mean.origin[: self.n_features]
        columns = np.flatnonzero(np.sqrt(squares / self.weight) < FLOAT64_RTOL * np.abs(row))
        return replace(self, ranges=ColumnRanges.from_values(row[None, columns], columns, self.n_features))

    def zero_constant_columns(self) -> Moments:
        """Return these moments with zero scatter in the columns that are constant up to rounding error."""
        if self.ranges is None or not (is_constant := self.ranges.is_constant).any():
            return self
        scatter = self.scatter.copy()
        scatter[:, np.flatnonzero(is_constant)] = 0
        if self.form is ScatterFormat.GRAM:
            scatter[is_constant] = 0
        return replace(self, scatter=scatter)

    def rescale(self, scales: Vector) -> Moments:
        """Return the moments with the Gram matrix or factor of X / ``scales``. The mean is not scaled."""
        scatter = self.scatter.copy()
        scatter[:, : self.n_features] /= scales
        if self.form is ScatterFormat.GRAM:
            scatter /= scales[:, None]
        return replace(self, scatter=scatter)

    def drop_targets(self, form: ScatterFormat) -> Moments:
        """Return the moments of X alone. ``form`` is the current format or NONE."""
        features = slice(self.n_features)
        scatter = self.scatter[:, features]
        if form is ScatterFormat.NONE:
            scatter = scatter[:0]
        return replace(self, mean=self.mean[features], scatter=scatter, form=form, label_squares=np.empty(0))

    def select_targets(self, targets: Indices) -> Moments:
        """Return the moments of X and of these ``targets``."""
        columns = np.concatenate([np.arange(self.n_features), self.n_features + targets])
        squares = self.label_squares[targets]
        return replace(self, mean=self.mean[columns], scatter=self.scatter[:, columns], label_squares=squares)


def _compute_diagonal(rows: Matrix) -> Matrix:
    """Return the sum of squares of each column of ``rows``, with shape (1, n_columns)."""
    squares = np.einsum("ji,ji->i", rows, rows)
    zero_columns = np.flatnonzero(squares == 0)
    squares[zero_columns] = np.where(rows[:, zero_columns].any(axis=0), _UNDERFLOW_SENTINEL, 0)
    return squares[None]


def _compute_gram(rows: Matrix, n_features: int) -> Matrix:
    """Return Xᵀ[X, y] for ``rows`` = [X, y]."""
    n_targets = rows.shape[1] - n_features
    # The symmetric product takes half the work, unless most of it would be the unused block yᵀy.
    left = rows if n_targets < n_features else rows[:, :n_features]
    gram = (left.T @ rows)[:n_features]
    zero_columns = np.flatnonzero(gram.diagonal() == 0)
    if zero_columns.size:
        gram[zero_columns, zero_columns] = np.where(rows[:, zero_columns].any(axis=0), _UNDERFLOW_SENTINEL, 0)
    return gram


def compute_qr_factor(rows: Matrix) -> Matrix:
    """Return the triangular factor R of the QR decomposition of ``rows``."""
    return cast(Matrix, np.linalg.qr(rows, mode="r"))


def _compress_factor(factor: Matrix, n_features: int) -> Matrix:
    # A factor with few rows is not compressed, so that merging small groups needs no QR decomposition.
    return compute_qr_factor(factor)[:n_features] if len(factor) > n_features else factor


def merge_moments(first: Moments | None, second: Moments | None) -> Moments | None:
    """Return the moments of the union of two sets of rows. None represents an empty set.

    S = S₁ + S₂ + (W₁W₂/W) δδᵀ, where W = W₁ + W₂ is the total weight and δ is the difference of the means.
    """
    if first is None or second is None:
        return second if first is None else first
    if second.weight > first.weight:
        first, second = second, first
    weight = first.weight + second.weight
    weight_fraction = second.weight / weight
    mean_difference = second.mean - first.mean
    correction = mean_difference * np.sqrt(first.weight * weight_fraction)  # √(W₁W₂/W) δ
    match first.form:
        case ScatterFormat.NONE:
            scatter = first.scatter
        case ScatterFormat.DIAGONAL:
            with np.errstate(over="ignore"):  # such a scale is rejected later
                scatter = first.scatter + second.scatter + correction**2
        case ScatterFormat.GRAM:
            scatter = np.multiply.outer(correction[: first.n_features], correction)
            scatter += first.scatter
            scatter += second.scatter
        case ScatterFormat.FACTOR:
            factors = [first.scatter, second.scatter]
            if correction.any():
                factors.append(correction)
            scatter = _compress_factor(np.vstack(factors), first.n_features)
    mean = CompensatedMean(first.mean.origin, first.mean.offset + weight_fraction * mean_difference)
    with np.errstate(over="ignore"):  # such a y is rejected in the decomposition
        label_squares = first.label_squares + second.label_squares + correction[first.n_features :] ** 2
    count = first.count + second.count
    ranges = merge_ranges(first.ranges, second.ranges)
    return Moments(count, weight, mean, scatter, first.form, first.n_features, label_squares, ranges)


@dataclass(frozen=True)
class SufficientStatistics:
    """The moments of the labeled and of the unlabeled rows. Each is None if there are no such rows."""

    labeled: Moments | None = None
    unlabeled: Moments | None = None

    def merge(self, other: SufficientStatistics) -> SufficientStatistics:
        labeled = merge_moments(self.labeled, other.labeled)
        unlabeled = merge_moments(self.unlabeled, other.unlabeled)
        return SufficientStatistics(labeled, unlabeled)

    def merge_all_rows(self) -> Moments:
        """Return the moments of X over all rows, of which there must be at least one."""
        labeled = self.labeled
        if labeled is not None:
            labeled = labeled.drop_targets((self.unlabeled or labeled).form)
        merged = merge_moments(labeled, self.unlabeled)
        assert merged is not None
        return merged


def _compute_device_ranges(block: DeviceBlock, mean: CompensatedMean) -> ColumnRanges | None:
    """Do ``compute_ranges`` for the columns of X, whose ``mean`` is given."""
    columns = np.flatnonzero(may_be_constant(mean.origin, mean.offset))
    if not columns.size:
        return None
    device = block.device
    xp = device.xp
    values = device.to_float64(xp.take(block.X, device.upload(columns), axis=1))
    bounds = copy_to_host(xp.stack([xp.min(values, axis=0), xp.max(values, axis=0)]))
    ranges = ColumnRanges.from_values(bounds, columns, len(mean.origin))
    ranges.is_float32[columns] = copy_to_host(xp.all(xp.astype(values, xp.float32) == values, axis=0))
    return ranges


def _compute_device_moments(
    block: DeviceBlock, n_targets: int, intercept: bool, form: ScatterFormat
) -> Moments | None:
    """Do ``Moments.from_rows`` on the device.

    Return None for the rare cases that are left to the host: a factor, a non-finite value and an underflow.
    """
    if form is ScatterFormat.FACTOR:
        return None
    device = block.device
    xp = device.xp
    n_features = block.X.shape[1]
    weight = block.get_weights()
    total_weight = len(block) if block.weight is None else float(xp.sum(weight))
    max_weight_row = 0 if block.weight is None else int(xp.argmax(weight))
    parts = []
    means = []
    for values in (device.to_float64(block.X), block.y[:, :n_targets]):
        origin = offset = xp.zeros_like(values[0, :])
        if intercept:
            origin = values[max_weight_row, :]
            values = values - origin
            offset = weight @ values / total_weight
            values -= offset
        parts.append(values if block.weight is None else values * xp.sqrt(weight)[:, None])
        means.append(xp.stack([origin, offset]))
    features, labels = parts
    mean = CompensatedMean(*np.array(copy_to_host(xp.concat(means, axis=1))))
    if form is ScatterFormat.GRAM:
        scatter = np.hstack([copy_to_host(features.T @ part) for part in parts])
        squares = scatter.diagonal()
    else:
        squares = copy_to_host(xp.sum(features * features, axis=0))
        scatter = np.array([squares]) if form is ScatterFormat.DIAGONAL else np.empty((0, len(mean.origin)))
    if not (np.isfinite(scatter).all() and np.isfinite(squares).all()):
        return None
    if not squares.all() and xp.any(
        xp.take(features, device.upload(np.flatnonzero(squares == 0)), axis=1) != 0
    ):
        return None
    label_squares = np.array(copy_to_host(xp.sum(labels * labels, axis=0)))
    ranges = _compute_device_ranges(block, mean[:n_features])
    return Moments(len(block), float(total_weight), mean, scatter, form, n_features, label_squares, ranges)


def _compute_block_moments(
    block: RowBlock, n_targets: int, intercept: bool, form: ScatterFormat
) -> Moments | None:
    if not len(block):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(block, DeviceBlock):
            if moments := _compute_device_moments(block, n_targets, intercept, form):
                return moments
            block = block.to_host()
        moments = Moments.from_rows(
            block.X, block.y[:, :n_targets], block.weight, intercept, form, block.backend
        )
    # NaN and infinity propagate to a Gram matrix, so X itself is searched only if they appear there.
    if form is not ScatterFormat.GRAM or not np.isfinite(moments.scatter).all():
        check_finite_features(block.X)
        if not np.isfinite(moments.scatter).all():
            raise ValueError("X, y or sample_weight is so large that its square overflows float64.")
    return moments


def compute_block_statistics(
    block: RowBlock, has_intercept: bool, form: ScatterFormat, unlabeled_form: ScatterFormat
) -> SufficientStatistics:
    weighted_block = block.select_weighted()
    if len(weighted_block) < len(block):
        block.check_finite()
    has_label = weighted_block.has_label()
    labeled = _compute_block_moments(weighted_block.select(has_label), block.y.shape[1], has_intercept, form)
    if (labeled.count if labeled else 0) == len(weighted_block):
        return SufficientStatistics(labeled)
    unlabeled = _compute_block_moments(weighted_block.select(~has_label), 0, has_intercept, unlabeled_form)
    return SufficientStatistics(labeled, unlabeled)


def compute_statistics(
    rows: RowSource, has_intercept: bool, form: ScatterFormat, unlabeled_form: ScatterFormat
) -> SufficientStatistics:
    summarize = partial(
        compute_block_statistics, has_intercept=has_intercept, form=form, unlabeled_form=unlabeled_form
    )
    return reduce_without_transfer(rows, summarize, SufficientStatistics.merge, "moments")


def _compute_block_column_moments(block: RowBlock) -> Moments | None:
    block = block.select_weighted()
    if not len(block):
        return None
    if isinstance(block, DeviceBlock):
        return _compute_block_moments(block, 0, True, ScatterFormat.DIAGONAL)
    check_finite_features(block.X)
    no_targets = block.y[:, :0]
    with np.errstate(over="ignore"):
        return Moments.from_rows(
            block.X,
            no_targets,
            block.weight,
            intercept=True,
            form=ScatterFormat.DIAGONAL,
            backend=block.backend,
        )


def compute_column_moments(rows: RowSource) -> Moments | None:
    """Return the mean and the sum of squares of each column over all ``rows``, labeled or not."""
    return reduce_without_transfer(rows, _compute_block_column_moments, merge_moments, "scales")


def compute_column_scales(rows: RowSource) -> Vector:
    return moments_to_scales(compute_column_moments(rows), rows.shape[1])


def moments_to_scales(moments: Moments | None, n_features: int) -> Vector:
    """Return the weighted standard deviations, with 1 for a column that is constant up to rounding error."""
    if moments is None:  # no row has any weight
        return np.ones(n_features)
    stds = np.sqrt(moments.zero_constant_columns().scatter[0] / moments.weight)
    scales = np.where(stds > 0, stds, 1)
    if not 1 / MAX_SCALE < scales.min() <= scales.max() < MAX_SCALE:
        raise make_scale_error()
    return scales
