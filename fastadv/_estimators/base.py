"""The base classes of the estimators: prediction, scoring, locking and the migration of old pickles.

Each estimator has two locks, stored outside it so that it can be copied and pickled. The update lock is held
for a whole ``fit`` or ``partial_fit``. The state lock is held only while fitted attributes are replaced,
solved for or read, so that a lazy input to an update can call ``predict`` from another thread. A thread that
needs both acquires the update lock first.

If a subclass overrides a prediction method, ``coef_`` no longer describes its output. ``is_overridden``
detects this, so that scores and metrics can call the method instead.
"""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial, wraps
from inspect import signature
from typing import Any, Literal, cast, overload
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data import prediction as linear
from fastadv._data.inputs import check_features, check_rows
from fastadv._data.rows import RowSource, compute_block_size
from fastadv._data.tables import map_row_batches, to_table
from fastadv._public import PublicType
from fastadv._types import Array, ColumnLike, DaskLike, Matrix, PerTarget, TableLike, TensorLike, Vector
from fastadv._validation.arrays import is_dask, name_nonfinite_column
from fastadv._validation.devices import dispatch_fit, dispatch_rows
from fastadv._validation.frames import check_index_order


def rollback_on_error[Method: Callable[..., Any]](fit: Method) -> Method:
    """Serialize concurrent calls of ``fit``, and restore the estimator if one fails or is interrupted."""

    @wraps(fit)
    def fit_with_rollback(self: Any, *args: Any, **kwargs: Any) -> Any:
        with get_lock(self, "update"):
            previous_state = dict(vars(self))
            try:
                return dispatch_fit(fit, self, *args, **kwargs)
            except BaseException:
                with get_lock(self, "state"):
                    self.__dict__ = previous_state
                raise

    return name_nonfinite_column(cast(Method, fit_with_rollback))


def squeeze_target_axis(values: Array | Any, has_target_axis: bool) -> Any:
    """Drop the leading target axis of ``values`` if y is 1-D. A single number becomes a Python scalar."""
    values = np.asarray(values)
    if has_target_axis:
        return values
    return values[0].item() if values.ndim == 1 else values[0]


def _compute_outputs(
    X: Any,
    coef: Array,
    intercept: Vector,
    postprocess: Callable[[Array], Any] | None,
    workers: ParallelExecutor,
) -> Any:
    """Compute ``LinearModel._compute_linear_output`` for an in-memory X."""
    out = linear.predict_linear(X, np.atleast_2d(coef), intercept, workers)
    if coef.ndim == 1:
        out = out[:, 0]
    return out if postprocess is None else postprocess(out)


def _compute_r2(rows: RowSource, coef: Matrix, intercept: Vector) -> float:
    """Compute R² of X coefᵀ + intercept on the labeled rows, averaged over the targets."""
    sums = linear.compute_error_sums(rows, coef, intercept)
    if sums.count.min() < 2:
        message = "R^2 score is not well-defined with less than two samples that have a label."
        warnings.warn(message, UndefinedMetricWarning, stacklevel=3)
        return float("nan")
    # As in scikit-learn, a constant y scores 1 if it is matched and 0 otherwise.
    unexplained_fractions = (sums.squared_error > 0).astype(np.float64)
    np.divide(sums.squared_error, sums.label_scatter, out=unexplained_fractions, where=sums.label_scatter > 0)
    return float(1 - unexplained_fractions.mean())


class LinearModel(AutoRequestMixin, BaseEstimator, metaclass=PublicType):
    """An estimator with ``coef_`` and ``intercept_``, whose y may have missing labels."""

    coef_: Array
    intercept_: PerTarget
    epsilon_: PerTarget
    epsilon_max_: PerTarget
    n_features_in_: int
    feature_names_in_: NDArray[np.object_]
    n_threads: int | None
    verbose: bool

    def _get_coef_and_intercept(self) -> tuple[Matrix, Vector]:
        check_is_fitted(self, "coef_")
        return np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore ``state``, with defaults for newer parameters and migrated values for newer attributes."""
        parameters = signature(type(self)).parameters.values()
        defaults = {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.default is not parameter.empty
        }
        super().__setstate__(defaults | state)
        if "coef_" in state:
            for name, value in self._get_migrated_attributes().items():
                self.__dict__.setdefault(name, value)

    def _get_migrated_attributes(self) -> dict[str, Any]:
        """Return the fitted attributes that an old pickle may lack. A value that cannot be derived is NaN."""
        return {}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.array_api_support = True
        return tags

    @name_nonfinite_column
    def _compute_linear_output(self, X: TableLike, postprocess: Callable[[Array], Any] | None = None) -> Any:
        """Compute X coefᵀ + intercept in float64, and apply ``postprocess``. A Dask X gives a lazy result."""
        coef, intercept = self._get_coef_and_intercept()  # read together, since partial_fit may replace them
        if np.ndim(self.coef_) == 1:
            coef = coef[0]
        table = check_features(self, X, reset=False)
        compute_outputs = partial(_compute_outputs, coef=coef, intercept=intercept, postprocess=postprocess)
        if is_dask(table):
            from fastadv._data.dask.rows import map_dask_rows

            return map_dask_rows(partial(compute_outputs, workers=ParallelExecutor()), table)
        # Counting the cores would take as long as a small product.
        is_small = table.shape[0] <= compute_block_size(*table.shape)
        workers = ParallelExecutor() if is_small else ParallelExecutor.create(self.n_threads)
        return compute_outputs(table, workers=workers)


class LinearRegressor(RegressorMixin, LinearModel):
    """A linear model of one or more numeric targets, where NaN marks a row without a label."""

    epsilon: Any

    def _broadcast_attribute(self, value: Any) -> Any:
        """Broadcast a scalar or per-target ``value`` to the shape of a fitted attribute."""
        return squeeze_target_axis(np.full(np.size(self.intercept_), value), np.ndim(self.coef_) == 2)

    def _get_migrated_attributes(self) -> dict[str, Any]:
        attributes = super()._get_migrated_attributes()
        if "epsilon_" not in vars(self):
            epsilon = 1.0 if self.epsilon is None else np.asarray(self.epsilon, dtype=np.float64)
            attributes["epsilon_"] = self._broadcast_attribute(epsilon)
        return attributes

    @overload
    def predict(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    def predict(self, X: TableLike) -> Array: ...
    @dispatch_rows
    def predict(self, X: TableLike) -> Any:
        """Predict y.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The rows, with the columns that the model was fitted to.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions, in float64. A Dask array gives a lazy array, and a Dask frame a lazy series
            (or a frame, for several targets) with the same index.
        """
        return self._compute_linear_output(X)

    def _score_predictions(self, predictor: Any, X: Any, y: Any, sample_weight: Any) -> float:
        """Compute R² of ``predictor.predict``. The predictor is this estimator or a pipeline around it."""
        n_targets = len(self._get_coef_and_intercept()[0])
        check_index_order(X, y=y, sample_weight=sample_weight)
        predictions = compute_predictions(predictor, X, n_targets)
        rows, _ = check_rows(
            None, predictions, y, sample_weight, ParallelExecutor.create(self.n_threads), reset=False
        )
        return _compute_r2(rows, np.eye(n_targets), np.zeros(n_targets))

    @dispatch_rows
    @name_nonfinite_column
    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | float | None = None) -> float:
        """Compute R² on the labeled rows, with no attack.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The rows, with the columns that the model was fitted to.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The labels. Missing ones are skipped.
        sample_weight : array-like of shape (n_samples,) or float, optional
            Each row's weight.

        Returns
        -------
        float
            R², averaged over the targets. It is NaN, with a warning, if a target has only one label.
        """
        if is_overridden(self, "predict"):
            return self._score_predictions(self, X, y, sample_weight)
        coef, intercept = self._get_coef_and_intercept()
        rows, _ = check_rows(self, X, y, sample_weight, ParallelExecutor.create(self.n_threads), reset=False)
        return _compute_r2(rows, coef, intercept)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class _LockRegistry:
    """An entry exists only while a thread holds or awaits its lock, so a reused ``id`` is harmless."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.mutex = threading.Lock()
        self.locks: WeakValueDictionary[tuple[int, str], threading.RLock] = WeakValueDictionary()


_registry = _LockRegistry()
if sys.platform != "win32":  # which has no fork
    # The threads that held locks do not exist in the child process.
    os.register_at_fork(after_in_child=_registry.reset)


def get_lock(estimator: Any, scope: Literal["update", "state"]) -> threading.RLock:
    """Return the reentrant lock of ``estimator`` for this ``scope``."""
    with _registry.mutex:
        return _registry.locks.setdefault((id(estimator), scope), threading.RLock())


# The attributes in which meta-estimators store the fitted estimator that they delegate to.
_DELEGATE_ATTRIBUTES = ("best_estimator_", "estimator_", "regressor_")


def is_overridden(model: Any, method_name: str) -> bool:
    """Return whether the instance, or a subclass from another package, replaces an inherited method."""
    packages = [cls.__module__.partition(".")[0] for cls in type(model).__mro__ if method_name in vars(cls)]
    if not packages:
        return False
    return packages[0] != packages[-1] or method_name in getattr(model, "__dict__", ())


def _get_delegate(model: Any) -> Any:
    """Return the estimator that computes the predictions of a meta-estimator, or None."""
    if isinstance(model, Pipeline):
        return model.steps[-1][1]
    if isinstance(model, FrozenEstimator):
        return model.estimator
    attributes = getattr(model, "__dict__", {})
    return next((attributes[name] for name in _DELEGATE_ATTRIBUTES if name in attributes), None)


def has_output_override(model: Any) -> bool:
    """Return whether ``predict`` or ``decision_function`` is overridden in ``model`` or in a delegate."""
    while model is not None:
        if is_overridden(model, "predict") or is_overridden(model, "decision_function"):
            return True
        model = _get_delegate(model)
    return False


def _predict_batch(X: Any, model: Any) -> Matrix:
    predictions = np.reshape(np.asarray(model.predict(X)), (X.shape[0], -1))
    if hasattr(model, "classes_"):
        return (predictions == model.classes_).astype(np.float64)
    if not np.isfinite(predictions).all():
        raise ValueError(f"{type(model).__name__}.predict returned NaN or infinity.")
    return predictions


def compute_predictions(model: Any, X: Any, n_outputs: int) -> Any:
    """Call ``model.predict`` on batches of X, and return rows × ``n_outputs``, lazily for a Dask input.

    The predictions of a classifier are one-hot encoded, in the order of ``classes_``.
    """
    return map_row_batches(to_table(X), partial(_predict_batch, model=model), n_outputs)
