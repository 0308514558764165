"""Compute the predictions and the squared errors of a linear model, one block of rows at a time.

``coef`` has shape (n_targets, n_features), and ``intercept`` has shape (n_targets,).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._backend.numpy_backend import NUMPY_BACKEND
from fastadv._backend.parallel import ParallelExecutor
from fastadv._backend.protocol import Backend
from fastadv._data.device import DeviceBlock, predict_on_device, reduce_without_transfer, split_into_slices
from fastadv._data.rows import (
    RowBlock,
    RowSource,
    check_finite_features,
    check_has_labels,
    compute_block_size,
)
from fastadv._types import Indices, Matrix, Vector
from fastadv._validation.devices import DeviceArray, copy_to_host


def _predict_block(X: Any, coef: Matrix, intercept: Vector, backend: Backend) -> Matrix:
    """Return X coefᵀ + intercept for one block, and raise ValueError if ``X`` is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        product = backend.predict_rows(X, coef)
        # NaN and infinity in X propagate to the product, unless BLAS skips a zero coefficient.
        if not (np.isfinite(product.sum()) and coef.any(axis=0).all()):
            check_finite_features(X)
    product += intercept
    return product


def predict_linear(
    X: Any, coef: Matrix, intercept: Vector, workers: ParallelExecutor, backend: Backend = NUMPY_BACKEND
) -> Matrix:
    """Return X coefᵀ + intercept, of shape (n_rows, n_targets), for an array or a CSR matrix ``X``.

    The result for a ``DeviceArray`` is on its device.
    """
    if isinstance(X, DeviceArray):
        slices = split_into_slices(len(X), X.shape[1] + len(coef))
        blocks = [predict_on_device(X.values[rows, :], coef, intercept, X.device) for rows in slices]
        return X.device.xp.concat(blocks)
    if sparse.issparse(X):
        return _predict_block(X, coef, intercept, backend)
    out = np.empty((len(X), len(coef)))
    block_size = compute_block_size(*X.shape)

    def fill_block(start: int) -> None:
        rows = slice(start, start + block_size)
        out[rows] = _predict_block(X[rows], coef, intercept, backend)

    list(workers.map(fill_block, range(0, len(X), block_size), "predict"))
    return out


@dataclass(frozen=True)
class RegressionErrorSums:
    """Weighted sums over the labeled rows of each target. Each field has shape (n_targets,).

    ``label_scatter`` is the weighted sum of squared deviations from ``label_mean``.
    """

    count: Indices
    weight: Vector
    squared_error: Vector
    label_mean: Vector
    label_scatter: Vector

    def merge(self, other: RegressionErrorSums) -> RegressionErrorSums:
        """Return the sums over the union of both sets of rows."""
        weight = self.weight + other.weight
        mean_difference = other.label_mean - self.label_mean
        weight_fraction = other.weight / np.where(weight > 0, weight, 1)
        return RegressionErrorSums(
            self.count + other.count,
            weight,
            self.squared_error + other.squared_error,
            self.label_mean + weight_fraction * mean_difference,
            self.label_scatter + other.label_scatter + self.weight * weight_fraction * mean_difference**2,
        )


def _compute_block_error_sums(block: RowBlock, coef: Matrix, intercept: Vector) -> RegressionErrorSums:
    """Return the error sums of one block."""
    if isinstance(block, DeviceBlock):
        predictions = predict_on_device(block.X, coef, intercept, block.device).T
        sums = _sum_errors(block.y.T, predictions, block.get_weights(), block.device.xp)
        return RegressionErrorSums(*map(copy_to_host, sums))
    # With shape (n_targets, n_rows), every sum runs over contiguous memory.
    y = block.y.T.copy()
    predictions = _predict_block(block.X, coef, intercept, block.backend).T
    return RegressionErrorSums(*_sum_errors(y, predictions, block.get_weights(), np))


def _sum_errors(y: Any, predictions: Any, row_weights: Any, xp: Any) -> list[Any]:
    """Return the fields of ``RegressionErrorSums`` for ``y`` (n_targets, n_rows) in the namespace ``xp``."""
    is_label = ~xp.isnan(y)
    y = xp.where(is_label, y, 0.0)
    weight = xp.where(is_label, row_weights, 0.0)
    total_weight = xp.sum(weight, axis=1)

    error = y - predictions
    squared_error = xp.sum(weight * error * error, axis=1)

    mean = xp.sum(weight * y, axis=1) / xp.where(total_weight > 0, total_weight, 1.0)
    y -= mean[:, None]
    scatter = xp.sum(weight * y * y, axis=1)
    return [xp.count_nonzero(is_label, axis=1), total_weight, squared_error, mean, scatter]


def compute_error_sums(rows: RowSource, coef: Matrix, intercept: Vector) -> RegressionErrorSums:
    """Return the sums over ``rows`` that define R²."""
    if rows.n_targets != len(coef):
        raise ValueError(f"y has {rows.n_targets} targets, but the model was fitted to {len(coef)}.")
    compute_block_sums = partial(_compute_block_error_sums, coef=coef, intercept=intercept)
    sums = reduce_without_transfer(rows, compute_block_sums, RegressionErrorSums.merge, "errors")
    check_has_labels(bool(sums.weight.all()))
    return sums
