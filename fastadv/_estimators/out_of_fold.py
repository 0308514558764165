"""Held-out predictions and losses for each row, and the paired comparison of two models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit
from sklearn.base import BaseEstimator, is_classifier

from fastadv._estimators.held_out.models import CrossValidatedModel, HeldOutRows
from fastadv._estimators.held_out.wrapped import WrappedTuner, check_no_output_override
from fastadv._linalg.limits import check_memory
from fastadv._model_selection.loss_accumulator import LossAccumulator
from fastadv._model_selection.splits import NO_FOLD
from fastadv._public import PublicType
from fastadv._types import Array, ColumnLike, Indices, Matrix, TableLike, Vector
from fastadv._validation.devices import dispatch_arrays
from fastadv._validation.parameters import check_probability

# The labels and weights of two results match within this relative tolerance, which allows for float32.
_DATA_RTOL = 1e-6


@dataclass(frozen=True, eq=False)
class OutOfFoldResult(metaclass=PublicType):
    """The result of :func:`predict_out_of_fold`.

    There is one entry for each row of X, in X's order. If a row is tested more than once, as overlapping
    forecasts are, there is one entry for each test instead, in the order of the folds. When y is 2-D, every
    field but ``row_indices`` gains a last axis of targets.

    Parameters
    ----------
    predictions : ndarray of shape (n_entries,) or (n_entries, n_classes)
        The prediction for the unmoved row by the model that held it out. For a classifier these are the
        probabilities, in the order of ``classes_``. They are NaN for a row that is not tested, such as one
        with no label or with a weight of 0.
    losses : ndarray of shape (n_entries,)
        That model's squared error or log loss under the estimator's attack, or NaN.
    fold_indices : ndarray of int of shape (n_entries,)
        The fold that tested the row, or −1. The folds that test a row are numbered from 0.
    mean_loss : float
        The weighted mean of ``losses``.
    std_error : float
        Its standard error, over the groups if there are any, and otherwise over the rows.
    row_indices : ndarray of int of shape (n_entries,)
        The row of X that each entry belongs to.
    y : ndarray of shape (n_entries,)
        The row's label, or the index of its class in ``classes_``. It is NaN for a row that is not tested.
    weights : ndarray of shape (n_entries,)
        The weight of the loss in the mean, which includes a classifier's ``class_weight``.
    cluster_indices : ndarray of int of shape (n_entries,)
        The index of the row's group, or of the row if there are no groups. It is −1 if the row is not tested.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressorCV, predict_out_of_fold
    >>> X, y = load_diabetes(return_X_y=True)
    >>> result = predict_out_of_fold(TwoStageRegressorCV(0.01, cv=2).fit(X, y), X, y)
    >>> result.fold_indices[[0, -1]]
    array([0, 1])
    """

    predictions: Array
    losses: Array
    fold_indices: Indices
    mean_loss: float | Vector
    std_error: float | Vector
    row_indices: Indices
    y: Array
    weights: Array
    cluster_indices: Indices


@dataclass(frozen=True, eq=False)
class LossComparison(metaclass=PublicType):
    """The result of :func:`compare_losses`. Each field has an entry for each target when y is 2-D.

    Parameters
    ----------
    difference : float
        The first model's mean loss minus the second's. It is negative if the first model is better.
    std_error : float
        The standard error of the paired differences.
    n_clusters : int
        The number of tested groups, or of tested rows if there are no groups.

    Examples
    --------
    >>> from fastadv import LossComparison
    >>> low, high = LossComparison(difference=0.016, std_error=0.0035, n_clusters=1000).confidence_interval()
    >>> round(low, 3), round(high, 3)
    (0.009, 0.023)
    """

    difference: float | Vector
    std_error: float | Vector
    n_clusters: int | Indices

    def confidence_interval(self, level: float = 0.95) -> tuple[float | Vector, float | Vector]:
        """Compute Student's interval for the difference, with ``n_clusters`` − 1 degrees of freedom.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level.

        Returns
        -------
        low : float
            The lower bound.
        high : float
            The upper bound.
        """
        probability = (1 + check_probability(level, "level")) / 2
        half_width = stdtrit(self.n_clusters - 1, probability) * self.std_error
        if np.ndim(half_width) == 0:
            half_width = float(half_width)
        return self.difference - half_width, self.difference + half_width


def _summarize_losses(losses: Matrix, weights: Matrix, cluster_indices: Indices) -> list[Any]:
    """Return the mean, its standard error and the cluster count, for arrays (n_entries[, n_targets])."""
    columns = (np.atleast_2d(values.T) for values in (losses, weights, cluster_indices))
    accumulator = LossAccumulator.concatenate(
        [LossAccumulator.from_rows(loss[None], *rest) for loss, *rest in zip(*columns, strict=True)]
    )
    mean, std_error, _ = accumulator.compute_scores().T
    summaries = [mean, std_error, accumulator.cluster_count.astype(np.intp)]
    return summaries if losses.ndim == 2 else [values.item() for values in summaries]


def _assign_entries(
    row_ids: list[Indices], fold_indices: list[Indices], n_rows: int
) -> tuple[Indices, list[Indices]]:
    """Return the row of each entry, and the entries of each list of tests."""
    if all(np.bincount(ids).max() == 1 for ids in row_ids):
        return np.arange(n_rows), row_ids
    keys = []
    for ids, folds in zip(row_ids, fold_indices, strict=True):
        pairs = folds * n_rows + ids
        # A test set may repeat a row, as a bootstrap sample does. The repeats are numbered.
        order = np.argsort(pairs, kind="stable")
        repeats = np.empty_like(pairs)
        repeats[order] = np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])
        keys.append(np.column_stack([pairs, repeats]))
    entry_keys, entries = np.unique(np.vstack(keys), axis=0, return_inverse=True)
    return entry_keys[:, 0] % n_rows, np.split(entries, np.cumsum([len(ids) for ids in row_ids])[:-1])


def _collect_entries(models: list[CrossValidatedModel], results: list[HeldOutRows]) -> dict[str, Any]:
    """Arrange each model's ``results`` as the arrays of an ``OutOfFoldResult``, with a target axis."""
    n_rows = models[0].rows.shape[0]
    n_targets = models[0].inputs.rows.n_targets
    row_ids = [model.row_ids[result.row_indices] for model, result in zip(models, results, strict=True)]
    row_indices, entries = _assign_entries(row_ids, [result.fold_indices for result in results], n_rows)
    shape = len(row_indices), n_targets
    fields = {name: np.full(shape, np.nan) for name in ("losses", "y")}
    fields |= {name: np.full(shape, NO_FOLD) for name in ("fold_indices", "cluster_indices")}
    fields["weights"] = np.zeros(shape)
    fields["predictions"] = np.full((*shape, *results[0].predictions.shape[2:]), np.nan)
    for model, result, model_entries in zip(models, results, entries, strict=True):
        rows = result.row_indices
        output_indices = model_entries[:, None], model.targets
        fields["predictions"][output_indices] = result.predictions
        fields["losses"][output_indices] = result.losses
        fields["fold_indices"][output_indices] = result.fold_indices[:, None]
        fields["y"][output_indices] = model.table.y[rows]
        fields["weights"][output_indices] = model.weight[rows, None]
        fields["cluster_indices"][output_indices] = model.cluster_indices[rows, None]
    if not models[0].inputs.has_target_axis:
        fields = {name: values[:, 0] for name, values in fields.items()}
    return fields | {"row_indices": row_indices}


@dispatch_arrays
def predict_out_of_fold(
    model: BaseEstimator,
    X: TableLike,
    y: ColumnLike,
    *,
    sample_weight: ColumnLike | float | None = None,
    groups: ColumnLike | None = None,
) -> OutOfFoldResult:
    """Compute a tuned model's held-out prediction and loss for each of its training rows.

    The folds are those of the model's ``cv``, and are fitted at the chosen parameters. Under exact
    leave-one-out this costs one decomposition and one pass over the rows. Each fold refits a pipeline's
    steps from the first that may read y, and leave-one-out then becomes at most 20 folds. A splitter that
    shuffles needs an integer ``random_state`` to repeat the folds of the fit.

    Parameters
    ----------
    model : estimator
        A fitted :class:`TwoStageRegressorCV`, :class:`AdversarialRegressorCV` or
        :class:`AdversarialClassifierCV`, or a pipeline or a search that ends in one.
    X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
        The rows that it was fitted to. Dask needs two stages, and no step that reads y.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their labels.
    sample_weight : array-like of shape (n_samples,) or float, optional
        The weights of the fit.
    groups : array-like of shape (n_samples,), optional
        The groups of the fit.

    Returns
    -------
    OutOfFoldResult
        The predictions and losses, in memory.

    Raises
    ------
    ValueError
        If the data is not that of the fit.

    See Also
    --------
    compare_losses : Compares two such results.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressorCV, predict_out_of_fold
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = TwoStageRegressorCV(0.01).fit(X, y)
    >>> result = predict_out_of_fold(model, X, y)
    >>> result.predictions.shape, round(result.mean_loss / model.best_loss_, 6)
    ((442,), 1.0)
    """
    check_no_output_override(model)
    tuner = WrappedTuner.from_model(model, allow_classifier=True)
    models = tuner.bind_data(X, y, sample_weight, groups, shares_folds=True)
    n_outputs = len(tuner.estimator.classes_) if is_classifier(tuner.estimator) else tuner.n_targets
    n_rows = models[0].rows.shape[0]
    n_fields = len(OutOfFoldResult.__dataclass_fields__)
    check_memory(float(n_fields) * n_rows * n_outputs, f"The out-of-fold results of {n_rows:,} rows")
    fields = _collect_entries(models, [held_out.compute_row_results() for held_out in models])
    mean_loss, std_error, _ = _summarize_losses(
        fields["losses"], fields["weights"], fields["cluster_indices"]
    )
    return OutOfFoldResult(mean_loss=mean_loss, std_error=std_error, **fields)


def _have_same_partition(first: Indices, second: Indices) -> bool:
    """Return whether each column of the two labelings forms the same sets, whatever their numbers."""
    for first_labels, second_labels in zip(np.atleast_2d(first.T), np.atleast_2d(second.T), strict=True):
        for source, destination in (first_labels, second_labels), (second_labels, first_labels):
            mapping = np.empty(source.max() + 2, dtype=np.intp)  # the last entry is that of −1
            mapping[source] = destination
            if not np.array_equal(mapping[source], destination):
                return False
    return True


def _find_difference(first: OutOfFoldResult, second: OutOfFoldResult) -> str | None:
    """Name what keeps the two results from being paired, or return None."""
    if first.predictions.shape != second.predictions.shape:
        return f"rows or outputs, of shapes {first.predictions.shape} and {second.predictions.shape}"
    if not np.array_equal(first.row_indices, second.row_indices):
        return "folds"
    if not np.array_equal(first.fold_indices == NO_FOLD, second.fold_indices == NO_FOLD):
        return "tested rows"
    if not np.allclose(first.y, second.y, rtol=_DATA_RTOL, atol=0, equal_nan=True):
        return "rows: their labels differ"
    if not _have_same_partition(first.fold_indices, second.fold_indices):
        return "folds"
    if not _have_same_partition(first.cluster_indices, second.cluster_indices):
        return "groups"
    fractions = [result.weights / result.weights.sum(axis=0) for result in (first, second)]
    return None if np.allclose(fractions[0], fractions[1], rtol=_DATA_RTOL, atol=0) else "weights"


@dispatch_arrays
def compare_losses(first: OutOfFoldResult, second: OutOfFoldResult) -> LossComparison:
    """Estimate the difference between the held-out losses of two models, from the same rows and folds.

    The losses of two models on one row are strongly correlated. The standard error of their paired
    difference is therefore often far smaller than that of either loss. It is computed over the groups if
    there are any, and otherwise over the rows.

    The standard error treats the chosen penalties and the folds' models as fixed. It does not include the
    variance of the tuning, and the interval can be too narrow for two models that are nearly the same. Each
    loss is under its own model's threat.

    Parameters
    ----------
    first : OutOfFoldResult
        The result of :func:`predict_out_of_fold` for one model.
    second : OutOfFoldResult
        The result for the other model.

    Returns
    -------
    LossComparison
        The first mean loss minus the second, with its standard error.

    Raises
    ------
    ValueError
        If the results have different rows, labels, folds, groups or weights.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressorCV, compare_losses, predict_out_of_fold
    >>> X, y = load_diabetes(return_X_y=True)
    >>> full = predict_out_of_fold(TwoStageRegressorCV(0).fit(X, y), X, y)
    >>> reduced = predict_out_of_fold(TwoStageRegressorCV(0).fit(X[:, 3:], y), X[:, 3:], y)
    >>> low, high = compare_losses(full, reduced).confidence_interval()
    >>> high < 0
    True
    """
    for name, result in ("first", first), ("second", second):
        if not isinstance(result, OutOfFoldResult):
            raise TypeError(f"{name} must be a result of predict_out_of_fold, got {type(result).__name__}.")
    if difference := _find_difference(first, second):
        raise ValueError(
            f"The losses cannot be paired, because first and second have different {difference}. Fit both "
            "models to the same rows with the same cv, sample_weight and groups, and give a splitter that "
            "shuffles an integer random_state."
        )
    return LossComparison(
        *_summarize_losses(first.losses - second.losses, first.weights, first.cluster_indices)
    )
