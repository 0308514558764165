"""The base class of the classifiers, and adversarial training of logistic regression."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from fastadv._backend.blas import limit_blas_threads
from fastadv._backend.parallel import ParallelExecutor
from fastadv._data import prediction as linear
from fastadv._data.rows import RowBlock, RowSource, check_has_labels
from fastadv._estimators.base import LinearModel, compute_predictions, is_overridden, rollback_on_error
from fastadv._estimators.classes import apply_class_weights, check_scored_rows
from fastadv._estimators.inputs import check_in_memory_inputs
from fastadv._estimators.results import warn, warn_not_converged
from fastadv._model_selection.grid_search import solve_candidate
from fastadv._public import public
from fastadv._solvers.classification.labels import CertifiedSolution
from fastadv._solvers.classification.trainer import ClassifierTrainer
from fastadv._threat import check_epsilon
from fastadv._types import (
    Array,
    ClassWeightLike,
    ColumnLike,
    DaskLike,
    Indices,
    Matrix,
    TableLike,
    TensorLike,
    ThreatLike,
    Vector,
)
from fastadv._validation.devices import dispatch_arrays
from fastadv._validation.frames import check_index_order
from fastadv._validation.parameters import check_number


def check_ridge_alpha(value: Any, name: str = "ridge_alpha") -> float:
    if check_number(value, name) == 0:
        raise ValueError(
            f"{name} must be positive for a classifier: without a penalty, classes that can be "
            "separated have no best model. Pass a small one, such as 1e-6."
        )
    return float(value)


class LinearClassifier(ClassifierMixin, LinearModel):
    """A logistic model of two classes or more, where a missing label marks an unlabeled row."""

    classes_: NDArray[Any]
    intercept_: Vector
    dual_gap_: float
    n_iter_: int
    epsilon_: float
    epsilon_max_: float

    def _get_migrated_attributes(self) -> dict[str, Any]:
        return super()._get_migrated_attributes() | {"epsilon_max_": np.nan}

    def _train(self, trainer: ClassifierTrainer, classes: Any, penalty: float, epsilon: float) -> None:
        """Solve at the user's ``penalty`` and ``epsilon``, and store the model."""
        with limit_blas_threads(trainer.design.workers.n_threads):
            model, failure = solve_candidate(trainer, (penalty, epsilon))
            epsilon_max = trainer.compute_epsilon_max(penalty)
        if failure is not None:
            warn_not_converged(failure, trainer.config.max_iter, show_penalty=True)
        self._store_model(model, classes, epsilon, epsilon, epsilon_max)

    def _store_model(
        self, model: CertifiedSolution, classes: Any, epsilon: float, train_epsilon: float, epsilon_max: float
    ) -> None:
        """Store ``model``, which was trained at ``train_epsilon`` against an attack of radius ``epsilon``."""
        if epsilon > 0 and train_epsilon > 0 and not model.coef.any():
            warn(
                f"epsilon={epsilon:.6g} leaves the constant model: every coefficient is zero. "
                "Check that epsilon is in X's units, and well below the distance between the classes."
            )
        self.classes_ = classes
        self.coef_ = model.coef
        self.intercept_ = model.intercept
        self.dual_gap_ = model.gap
        self.n_iter_ = model.n_iter
        self.epsilon_ = epsilon
        self.epsilon_max_ = epsilon_max

    @overload
    @dispatch_arrays
    def decision_function(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    @dispatch_arrays
    def decision_function(self, X: TableLike) -> Array: ...
    @dispatch_arrays
    def decision_function(self, X: TableLike) -> Any:
        """Compute the scores that the classes are chosen by.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. A Dask input gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, the log-odds of ``classes_[1]``. For more, each class's score.
        """
        return self._compute_linear_output(X, lambda scores: scores[:, 0] if scores.shape[1] == 1 else scores)

    @overload
    @dispatch_arrays
    def predict(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    @dispatch_arrays
    def predict(self, X: TableLike) -> NDArray[Any]: ...
    @dispatch_arrays
    def predict(self, X: TableLike) -> Any:
        """Predict each row's class.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. A Dask input gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples,)
            The class of highest score, from ``classes_``.
        """
        check_is_fitted(self, "coef_")
        classes = self.classes_  # a lazy result must not follow a later fit
        return self._compute_linear_output(X, lambda scores: classes[_select_classes(scores)])

    @overload
    @dispatch_arrays
    def predict_proba(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    @dispatch_arrays
    def predict_proba(self, X: TableLike) -> Array: ...
    @dispatch_arrays
    def predict_proba(self, X: TableLike) -> Any:
        """Estimate the probability of each class.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. A Dask input gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of ``classes_``. They are fitted to attacked rows, and so are
            underconfident on unperturbed ones.
        """
        return self._compute_linear_output(X, _compute_proba)

    @overload
    @dispatch_arrays
    def predict_log_proba(self, X: DaskLike | TensorLike) -> Any: ...
    @overload
    @dispatch_arrays
    def predict_log_proba(self, X: TableLike) -> Array: ...
    @dispatch_arrays
    def predict_log_proba(self, X: TableLike) -> Any:
        """Estimate the logarithm of each class's probability.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. A Dask input gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            In the order of ``classes_``.
        """
        return self._compute_linear_output(X, _compute_log_proba)

    @dispatch_arrays
    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> float:
        """Measure the accuracy on the labeled rows, with no attack.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            Their classes. Rows with a missing label are skipped.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row.

        Returns
        -------
        float
            The weighted fraction of labeled rows that are predicted correctly.
        """
        if is_overridden(self, "predict"):
            return self._score_predictions(self, X, y, sample_weight)
        coef, intercept = self._get_coef_and_intercept()
        rows = check_scored_rows(self, X, y, sample_weight)
        return _compute_accuracy(rows, partial(_count_linear_matches, coef=coef, intercept=intercept))

    def _score_predictions(self, predictor: Any, X: Any, y: Any, sample_weight: Any) -> float:
        """Compute the accuracy of ``predictor``, which is this estimator or a pipeline around it."""
        check_is_fitted(self, "coef_")
        check_index_order(X, y=y, sample_weight=sample_weight)
        one_hot = compute_predictions(predictor, X, len(self.classes_))
        rows = check_scored_rows(self, one_hot, y, sample_weight, checks_feature_names=False)
        return _compute_accuracy(rows, _count_one_hot_matches)


def _compute_accuracy(rows: RowSource, count_block: Callable[[RowBlock], Vector]) -> float:
    correct_weight, labeled_weight = rows.reduce(count_block, operator.add, "accuracy")
    check_has_labels(labeled_weight > 0)
    return float(correct_weight / labeled_weight)


def _count_one_hot_matches(block: RowBlock) -> Vector:
    """Compute ``_count_linear_matches`` for one-hot predictions. An unknown class matches no label."""
    class_indices = np.arange(block.X.shape[1])
    matches: Matrix = block.X * (block.y == class_indices)
    is_correct: Vector = matches.sum(axis=1)
    weight = block.get_weights()
    correct_weight = float(weight @ is_correct)
    labeled_weight = float(weight @ block.has_label())
    return np.array([correct_weight, labeled_weight])


def _count_linear_matches(block: RowBlock, coef: Matrix, intercept: Vector) -> Vector:
    """Sum the weights of the correctly predicted rows of ``block``, and those of all its labeled rows."""
    predicted = _select_classes(linear.predict_linear(block.X, coef, intercept, ParallelExecutor()))
    weight = block.get_weights()
    return np.array([weight @ (predicted == block.y[:, 0]), weight @ block.has_label()])


# For two classes, the scores are one column: the log-odds of the second.


def _select_classes(scores: Matrix) -> Indices:
    if scores.shape[1] == 1:
        return (scores[:, 0] > 0).astype(np.intp)
    return scores.argmax(axis=1)


def _compute_proba(scores: Matrix) -> Array:
    if scores.shape[1] == 1:
        return expit(np.hstack([-scores, scores]))
    return softmax(scores, axis=1)


def _compute_log_proba(scores: Matrix) -> Array:
    if scores.shape[1] == 1:
        return log_expit(np.hstack([-scores, scores]))
    return log_softmax(scores, axis=1)


@public
class AdversarialClassifier(LinearClassifier):
    """Logistic regression by adversarial training, under the worst-case attack on each row.

    For two classes, yⱼ = ±1, it minimizes

        Σⱼ wⱼ log(1 + exp(ε‖θ‖ − yⱼ(xⱼ·θ + c))) + ridge_alpha ‖θ‖₂² / 2,

    where ‖θ‖ is ‖θ‖₂ against an ℓ₂ attack, and ‖θ‖₁ against an ℓ∞ one, which gives exact zeros. For
    more classes it minimizes the cross-entropy with each wrong class k raised by ε‖θₖ − θ_y‖, which
    bounds the worst cross-entropy from above. At ε = 0 it is ``LogisticRegression``.

    Parameters
    ----------
    epsilon : float, optional
        The radius of the attack in X's units, or the factor that scales ``threat``. It defaults to 1 if
        ``threat`` is given, and is required otherwise.
    norm : {2, np.inf}, default=2
        The norm that bounds the attack. With 2 the features share one budget. With ``np.inf`` each can move
        by its full radius at once, and coefficients can be exactly zero. Directions require 2.
    threat : array-like, dict, data frame or Move, optional
        The perturbations that the attacker can make, in X's units. By default every feature has a radius of
        1. An array of shape (n_features,), or a dict or Series keyed by column name, gives each feature's
        radius; a feature with a zero or no entry is fixed. An array of shape (n_directions, n_features) or a
        data frame gives directions, which the attack combines. A :class:`Move` may replace a radius: see the
        user guide for what is then fitted.
    ridge_alpha : float, default=1.0
        The penalty, which is ``alpha`` in ``LogisticRegression``. It must be positive.
    standardize : bool, default=False
        Whether the penalty applies to the coefficients of standardized columns. ``threat`` and the results
        stay in X's units.
    class_weight : dict or "balanced", optional
        A factor for the weights of each class. "balanced" gives every class the same total weight.
        A class whose factor is zero is left out.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is neither penalized nor attacked.
    tol : float, optional
        The relative duality gap at which the solver stops. The default is 1e-8, or 1e-5 for three or more
        classes under attack.
    max_iter : int, default=200
        The maximum number of Newton steps per fit. A fit that ends above ``tol`` warns.
    n_threads : int, optional
        The number of threads, where -1 means every core. The default is every core up to ``OMP_NUM_THREADS``.
    verbose : bool, default=False
        Whether to show progress bars.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels that have a row of positive weight, sorted.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients, with one row for two classes.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    dual_gap_ : float
        The relative duality gap, (objective − lower bound) / objective.
    n_iter_ : int
        The number of Newton steps.
    epsilon_ : float
        ``epsilon``, or 1 if it was omitted.
    epsilon_max_ : float
        For two classes, the smallest training radius at which the model ignores everything that the attack
        can perturb. If every feature can be perturbed, that model is constant. It is NaN for more classes.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X was a data frame whose column names are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_breast_cancer
    >>> from fastadv import AdversarialClassifier
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> model = AdversarialClassifier(0.5, norm=np.inf, threat=X.std(0), standardize=True).fit(X, y)
    >>> int(np.count_nonzero(model.coef_)), round(model.score(X, y), 2), model.dual_gap_ <= 1e-8
    (4, 0.93, True)
    """

    def __init__(
        self,
        epsilon: float | None = None,
        *,
        norm: float = 2,
        threat: ThreatLike | None = None,
        ridge_alpha: float = 1.0,
        standardize: bool = False,
        class_weight: ClassWeightLike | None = None,
        fit_intercept: bool = True,
        tol: float | None = None,
        max_iter: int = 200,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.norm = norm
        self.threat = threat
        self.ridge_alpha = ridge_alpha
        self.standardize = standardize
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> Self:
        """Train against the attack.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            Their classes. Rows with a missing label (NaN, None or a null) are skipped.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row. A weight of 2 counts as two copies.

        Returns
        -------
        self
            The fitted estimator.
        """
        penalty = check_ridge_alpha(self.ridge_alpha)
        epsilon = check_epsilon(self.epsilon, self.threat)
        inputs = check_in_memory_inputs(self, X, y, sample_weight, "AdversarialClassifier")
        rows, classes = apply_class_weights(inputs.rows, inputs.classes, self.class_weight)
        self._train(ClassifierTrainer.from_labeled_rows(rows, inputs.config), classes, penalty, epsilon)
        return self
