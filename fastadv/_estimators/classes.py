"""Validation of a classifier's labels, and class weights.

A classifier's ``InMemoryRows`` always have weights. Their y is the row's index into the classes, or NaN if
the
row is unlabeled or has zero weight.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas
from sklearn.utils.validation import column_or_1d

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.inputs import check_in_memory, check_rows
from fastadv._data.rows import InMemoryRows, RowSource, check_has_labels
from fastadv._solvers.classification.labels import get_class_indices
from fastadv._types import Indices, Vector
from fastadv._validation.arrays import is_dask, unwrap_xarray
from fastadv._validation.frames import check_index_order, is_pandas
from fastadv._validation.labels import factorize_classes
from fastadv._validation.parameters import check_number


def _drop_unweighted_classes(
    rows: InMemoryRows, classes: Any, codes: Indices, weight: Vector
) -> tuple[InMemoryRows, Any]:
    """Keep the classes that have a row of positive weight. A code is an index into ``classes``, or −1."""
    is_counted = (codes >= 0) & (weight > 0)
    is_kept = np.bincount(codes[is_counted], minlength=len(classes)) > 0
    new_codes = is_kept.cumsum() - 1
    y = np.full((len(codes), 1), np.nan)
    y[is_counted, 0] = new_codes[codes[is_counted]]
    return replace(rows, y=y, weight=weight), classes[is_kept]


def _check_y_is_classes(estimator: Any, y: Any) -> None:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    if isinstance(y, np.ndarray) and np.iscomplexobj(y):
        raise ValueError("Complex data not supported: y must hold classes.")


def _encode_labels(y: Any, known_classes: Any) -> Any:
    """Encode y as indices into ``known_classes``, with −1 for unknown and NaN for missing labels.

    A pandas Series keeps its index.
    """
    classes, codes = factorize_classes(y, known_classes)
    if codes.ndim != 1:
        codes = column_or_1d(codes, warn=True)
    index_of = {label: index for index, label in enumerate(known_classes.tolist())}
    indices = [index_of.get(label, -1) for label in classes.tolist()]
    if indices and max(indices) < 0 and isinstance(classes[0], str) != isinstance(known_classes[0], str):
        raise ValueError(f"y holds labels such as {classes[0]!r}, but the classes are {known_classes}.")
    encoded = np.array([*indices, np.nan])[codes]
    return get_pandas().Series(encoded, index=y.index) if is_pandas(y) else encoded


def check_scored_rows(
    estimator: Any, X: Any, y: Any, sample_weight: Any, *, checks_feature_names: bool = True
) -> RowSource:
    """Validate rows to score a fitted classifier on. Their y is encoded by ``_encode_labels``."""
    _check_y_is_classes(estimator, y)
    convert = partial(_encode_labels, known_classes=estimator.classes_)
    if is_dask(y):
        from fastadv._data.dask.rows import map_dask_column

        indices = map_dask_column(convert, unwrap_xarray(y))
    else:
        indices = convert(y)
    workers = ParallelExecutor.create(estimator.n_threads)
    rows, _ = check_rows(
        estimator if checks_feature_names else None, X, indices, sample_weight, workers, reset=False
    )
    return rows


def check_classes(estimator: Any, X: Any, y: Any, sample_weight: Any) -> tuple[InMemoryRows, Any]:
    """Validate a classifier's training data, and return the rows and the classes of positive weight."""
    name = type(estimator).__name__
    if is_dask(X):
        raise ValueError(f"{name} cannot run on a Dask input: it would gather the data on one machine.")
    _check_y_is_classes(estimator, y)
    check_index_order(X, y=y)
    classes, codes = factorize_classes(y)
    if codes.ndim != 1:
        codes = column_or_1d(codes, warn=True)
    workers = ParallelExecutor.create(estimator.n_threads, estimator.verbose)
    source, _ = check_rows(estimator, X, codes, sample_weight, workers, reset=True)
    rows = check_in_memory(source, name)
    weight = np.ones(len(codes)) if rows.weight is None else rows.weight.astype(np.float64)
    return _drop_unweighted_classes(rows, classes, codes, weight)


def check_class_count(classes: Any) -> None:
    check_has_labels(len(classes) > 0)
    if len(classes) < 2:
        raise ValueError(
            f"y has only one class among its labeled rows of positive weight: {classes.tolist()[0]!r}. "
            "A classifier needs two or more."
        )


def compute_class_weights(class_weight: Any, classes: Any, class_totals: Vector) -> Vector:
    """Compute each class's weight factor from ``class_weight`` and the total sample weight of each class."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return class_totals.mean() / class_totals
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, got {class_weight!r}.")
    labels = classes.tolist()
    # A fold of an outer search may lack a class, so an unknown key is an error only if a class has no key.
    unknown = [key for key in class_weight if key not in labels]
    if unknown and any(label not in class_weight for label in labels):
        raise ValueError(f"class_weight names {unknown[0]!r}, but y's classes are {labels}.")
    factors = [check_number(class_weight.get(label, 1), f"class_weight[{label!r}]") for label in labels]
    if np.count_nonzero(factors) < 2:
        raise ValueError(f"class_weight must be positive for two or more of y's classes, {labels}.")
    return np.array(factors)


def apply_class_weights(rows: InMemoryRows, classes: Any, class_weight: Any) -> tuple[InMemoryRows, Any]:
    """Multiply each labeled row's weight by its class's, and leave out a class whose weight is zero."""
    check_class_count(classes)
    codes = get_class_indices(rows)
    labeled = np.flatnonzero(codes >= 0)
    class_totals = np.bincount(codes[labeled], rows.weight[labeled]).astype(np.float64)
    factors = compute_class_weights(class_weight, classes, class_totals)
    weight = np.zeros(len(codes))
    weight[labeled] = rows.weight[labeled] * factors[codes[labeled]]
    return _drop_unweighted_classes(rows, classes, codes, weight)
