"""A transformer and an estimator, with the threat stated for the raw table."""

import warnings
from collections.abc import Callable
from copy import copy
from typing import Any, Self, overload

from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import Bunch, get_tags
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, check_is_fitted

from fastadv._data.tables import to_table
from fastadv._estimators.base import LinearModel, is_overridden, rollback_on_error
from fastadv._estimators.fold_preprocessing import TunesFirstStage
from fastadv._estimators.held_out.pipeline import PipelineData, PipelineRefitter
from fastadv._estimators.propagator import ThreatPropagator, check_sample_weight, replace_zero_weight_rows
from fastadv._estimators.results import TunedModel
from fastadv._estimators.wrappers import iter_inner_estimators, may_read_y
from fastadv._public import PublicType
from fastadv._threat.feature_basis import change_basis
from fastadv._types import Array, ColumnLike, DaskLike, TableLike, TensorLike
from fastadv._validation.arrays import is_dask
from fastadv._validation.devices import dispatch_arrays
from fastadv._validation.frames import check_feature_names, check_index_order, is_frame


def _expose_if_estimator_has[Method](method: str) -> Callable[[Method], Method]:
    return available_if(lambda self: hasattr(self.estimator, method))


class RobustPipeline(AutoRequestMixin, BaseEstimator, metaclass=PublicType):
    """A transformer and then an estimator, whose threat is to the transformer's *input*.

    State ``threat`` and ``epsilon`` on the estimator, in the units and column names of the raw table. They
    are propagated through the fitted transformer, which is unrestricted in the fixed columns. With ``norm=2``
    it must be affine along the threat. With ``norm=np.inf`` it may apply nonlinear steps and encoders to each
    movable column, but may not mix movable columns.

    As in a ``Pipeline``, the steps are available by index, by slice and in ``named_steps``. They are named
    ``"transformer"`` and ``"estimator"``, and after ``fit`` they are the fitted clones. ``model[:-1]``
    outputs the features that ``model[-1]`` takes.

    Parameters
    ----------
    transformer : transformer
        Such as a scaler, a ``ColumnTransformer``, PCA, a filter or a pipeline of them. One that may
        read y is fitted to the labeled rows alone, and any other to all the rows. If the estimator
        tunes itself or its default first stage, the steps that may read y are also refitted in each of
        those folds, and leave-one-out becomes at most 20 folds.
    estimator : estimator
        Any of fastadv's regressors and classifiers.

    Attributes
    ----------
    transformer_ : transformer
        The fitted clone.
    estimator_ : estimator
        The fitted clone. Its ``threat`` is the propagated one. That and its ``coef_`` refer to the features
        ``transformer_.transform(X) @ feature_basis_``.
    feature_basis_ : sparse array of shape (n_outputs, n_outputs) or None
        The linear combinations of the transformer's outputs that the estimator is fitted to. None means the
        outputs themselves. It differs from the identity only where one movable column has several outputs:
        ordered bins and B-splines, for example, become cumulative sums.
    refits_transformer_ : bool
        Whether the estimator's held-out losses come from folds that each refitted the transformer.
    epsilon_ : float or ndarray of shape (n_targets,)
        The scale of the threat, which is the same on both sides of the transformer.
    classes_ : ndarray of shape (n_classes,)
        Those of a classifier.
    n_features_in_ : int
        The number of columns of the raw table.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they are text.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.preprocessing import StandardScaler
    >>> from fastadv import RobustPipeline, TwoStageRegressorCV
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> estimator = TwoStageRegressorCV(threat={"bmi": 1, "bp": 5}, norm=np.inf)
    >>> RobustPipeline(StandardScaler(), estimator).fit(X, y).estimator_.threat[:4].round(2)
    array([0.  , 0.  , 0.23, 0.36])
    """

    def __init__(self, transformer: BaseEstimator, estimator: Any) -> None:
        self.transformer = transformer
        self.estimator = estimator

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore ``state``. Pickles of format 3 neither refitted the transformer nor changed the basis."""
        defaults = {"refits_transformer_": False, "feature_basis_": None} if "estimator_" in state else {}
        super().__setstate__(defaults | state)

    @property
    def named_steps(self) -> Bunch:
        """The transformer and the estimator by name, fitted if the pipeline is."""
        if hasattr(self, "estimator_"):
            return Bunch(transformer=self.transformer_, estimator=self.estimator_)
        return Bunch(transformer=self.transformer, estimator=self.estimator)

    def __len__(self) -> int:
        return len(self.named_steps)

    def __getitem__(self, index: int | str | slice) -> Any:
        """Return a step by position or name, or a pipeline that shares a slice of the steps."""
        if isinstance(index, str):
            return self.named_steps[index]
        sliced = Pipeline(list(self.named_steps.items()))[index]
        if not isinstance(index, slice):
            return sliced
        if len(sliced) == len(self):  # a plain Pipeline would apply the threat to the transformed columns
            return copy(self)
        if "transformer" in sliced.named_steps and getattr(self, "feature_basis_", None) is not None:
            kw_args = {"basis": self.feature_basis_}
            sliced.steps.append(
                ("basis", FunctionTransformer(change_basis, kw_args=kw_args, feature_names_out="one-to-one"))
            )
        return sliced

    def _sk_visual_block_(self) -> Any:
        """Return the layout of scikit-learn's HTML diagram."""
        return Pipeline(list(self.named_steps.items()))._sk_visual_block_()

    def _get_output_coef_and_intercept(self) -> tuple[Array, Any]:
        """Return ``estimator_``'s ``coef_`` and ``intercept_``, converted to ``transformer_``'s output."""
        check_is_fitted(self, "estimator_")
        coef = self.estimator_.coef_
        if self.feature_basis_ is not None:
            coef = coef @ self.feature_basis_.T
        return coef, self.estimator_.intercept_

    def _check_table(self, X: Any, *, reset: bool) -> Any:
        if is_dask(X):
            raise ValueError(
                "RobustPipeline cannot run on a Dask input: it would gather the data on one machine."
            )
        if not is_frame(X):  # raises scikit-learn's standard errors for invalid shapes
            check_array(X, accept_sparse=True, dtype=None, ensure_all_finite=False, input_name="X")
        table = to_table(X)
        check_feature_names(self, table, reset=reset)
        return table

    @rollback_on_error
    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike | float | None = None,
        groups: ColumnLike | None = None,
    ) -> Self:
        """Fit the transformer, propagate the threat through it, and fit the estimator.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The raw table.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The labels, of which some may be missing.
        sample_weight : array-like of shape (n_samples,) or float, optional
            Each row's weight, for the estimator and for every step whose ``fit`` takes it, nested or not.
            No step sees a row of weight 0.
        groups : array-like of shape (n_samples,), optional
            Each row's group, for an estimator that takes them.

        Returns
        -------
        self
            The fitted pipeline.
        """
        if not isinstance(self.estimator, LinearModel):
            raise ValueError(f"estimator must be one of fastadv's estimators, got {self.estimator!r}.")
        if not hasattr(self.transformer, "transform"):
            raise ValueError(f"transformer must be a scikit-learn transformer, got {self.transformer!r}.")
        if y is None:
            raise ValueError("RobustPipeline requires y to be passed, but the target y is None.")
        check_index_order(X, y=y, sample_weight=sample_weight, groups=groups)
        table = self._check_table(X, reset=True)
        weight = check_sample_weight(sample_weight, table.shape[0])
        table = replace_zero_weight_rows(table, weight)
        propagator = ThreatPropagator(clone(self.transformer), self.estimator)
        features, boxes = propagator.fit_transform_to_boxes(table, y, weight)
        estimator = propagator.make_estimator()
        if boxes is not None:
            estimator.set_params(threat=boxes)
        refits_transformer = isinstance(estimator, TunedModel | TunesFirstStage) and may_read_y(
            propagator.transformer
        )
        if refits_transformer:
            refitter = PipelineRefitter(
                [propagator], PipelineData(table, y, y, weight, None, self.estimator.threat)
            )
            if isinstance(estimator, TunesFirstStage):
                estimator._transform_fold = refitter.transform_fold
            else:
                estimator.set_params(cv=refitter.wrap_cv(estimator.cv))
        fit_params = {} if groups is None else {"groups": groups}
        with warnings.catch_warnings():
            if self.estimator.threat is None:  # the user did not specify the propagated unit ball
                warnings.filterwarnings("ignore", "epsilon='auto' keeps only")
            self.estimator_ = estimator.fit(features, y, sample_weight=weight, **fit_params)
        # The fitted model must not keep the training data, which ``boxes`` and the refitter hold.
        estimator.set_params(threat=propagator.threat_)
        if refits_transformer and isinstance(estimator, TunesFirstStage):
            del estimator._transform_fold
        elif refits_transformer:
            estimator.set_params(cv=estimator.cv.cv)
        self.refits_transformer_ = refits_transformer
        self.transformer_ = propagator.transformer
        self.feature_basis_ = None if propagator.boxes_ is None else propagator.boxes_.basis
        self.epsilon_ = estimator.epsilon_
        if is_classifier(estimator):
            self.classes_ = estimator.classes_
        return self

    def _transform(self, X: Any) -> Any:
        check_is_fitted(self, "estimator_")
        output = self.transformer_.transform(self._check_table(X, reset=False))
        return change_basis(output, self.feature_basis_)

    @overload
    def predict(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    def predict(self, X: TableLike) -> NDArray[Any]: ...
    @dispatch_arrays
    def predict(self, X: TableLike) -> Any:
        """Transform X, and predict its labels.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The raw table.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predicted numbers or classes.
        """
        transformed = self._transform(X)
        return self.estimator_.predict(transformed)

    @overload
    def decision_function(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    def decision_function(self, X: TableLike) -> Array: ...
    @_expose_if_estimator_has("decision_function")
    @dispatch_arrays
    def decision_function(self, X: TableLike) -> Any:
        """Transform X, and give the classifier's scores.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The raw table.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, the log-odds of the second.
        """
        transformed = self._transform(X)
        return self.estimator_.decision_function(transformed)

    @overload
    def predict_proba(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    def predict_proba(self, X: TableLike) -> Array: ...
    @_expose_if_estimator_has("predict_proba")
    @dispatch_arrays
    def predict_proba(self, X: TableLike) -> Any:
        """Transform X, and give each class's probability.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The raw table.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of ``classes_``.
        """
        transformed = self._transform(X)
        return self.estimator_.predict_proba(transformed)

    @overload
    def predict_log_proba(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    def predict_log_proba(self, X: TableLike) -> Array: ...
    @_expose_if_estimator_has("predict_log_proba")
    @dispatch_arrays
    def predict_log_proba(self, X: TableLike) -> Any:
        """Transform X, and give the logarithm of each class's probability.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The raw table.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The logarithms, in the order of ``classes_``.
        """
        transformed = self._transform(X)
        return self.estimator_.predict_log_proba(transformed)

    @dispatch_arrays
    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> float:
        """Transform X, and give the estimator's R² or accuracy, with no attack.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The raw table.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The labels. Missing ones are skipped.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight.

        Returns
        -------
        float
            The score on the labeled rows.
        """
        if is_overridden(self, "predict"):
            check_is_fitted(self, "estimator_")
            return float(self.estimator_._score_predictions(self, X, y, sample_weight))
        check_index_order(X, y=y, sample_weight=sample_weight)
        transformed = self._transform(X)
        return float(self.estimator_.score(transformed, y, sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = get_tags(self.estimator)
        tags.input_tags = get_tags(self.transformer).input_tags
        # A scaler allows NaN too, but only passes it on to the estimator.
        tags.input_tags.allow_nan = any(
            isinstance(step, SimpleImputer) for step in iter_inner_estimators(self.transformer)
        )
        return tags
