"""Adversarial training of a classifier on the labeled rows, and on a teacher's labels for the others."""

from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator

from fastadv._data.rows import InMemoryRows, check_finite_features
from fastadv._estimators.base import rollback_on_error
from fastadv._estimators.classes import apply_class_weights, check_class_count, compute_class_weights
from fastadv._estimators.classifier import (
    AdversarialClassifier,
    LinearClassifier,
    check_ridge_alpha,
)
from fastadv._estimators.classifier_cv import AdversarialClassifierCV
from fastadv._estimators.fold_preprocessing import TunesFirstStage
from fastadv._estimators.inputs import FitInputs, check_in_memory_inputs
from fastadv._estimators.pseudo_label import Teacher
from fastadv._estimators.results import compute_eigenvalue_range
from fastadv._linalg.statistics import compute_column_scales
from fastadv._public import public
from fastadv._solvers.classification.labels import WeightedLabels, get_class_indices
from fastadv._solvers.classification.trainer import ClassifierTrainer, select_sorted_rows
from fastadv._threat import check_epsilon
from fastadv._types import ClassWeightLike, ColumnLike, Indices, Matrix, TableLike, ThreatLike, Vector
from fastadv._validation.labels import factorize

# The default teacher is tuned on this many folds, or fewer if a class has fewer rows.
_MAX_FOLDS = 5
# A difference of this many standard errors is rarely due to chance.
_MIN_Z_SCORE = 2
# Probabilities in float32 or float16 sum to 1 only this closely.
_SUM_TOLERANCE = 1e-3
# The log-loss's curvature is up to a quarter of the scatter matrix, so a penalty of this fraction of the
# smallest eigenvalue shrinks no direction much. It is 1 for 1,000 rows of uncorrelated, standardized columns.
_EIGENVALUE_FRACTION = 1e-3


def _predict_soft_labels(teacher: Any, X: Any) -> Matrix:
    """Predict probabilities of shape (n_samples, n_classes). Without ``predict_proba`` they are one-hot."""
    if hasattr(teacher, "predict_proba"):
        proba = np.asarray(teacher.predict_proba(X), dtype=np.float64)
    else:
        proba = (np.asarray(teacher.predict(X))[:, None] == teacher.classes_).astype(np.float64)
    if not (proba.min() >= 0 and np.allclose(proba.sum(1), 1, atol=_SUM_TOLERANCE)):
        raise ValueError(
            "The teacher's probabilities must not be negative or NaN, and must sum to 1 in each row."
        )
    return proba


def _find_moderate_penalties(teacher: AdversarialClassifierCV, rows: InMemoryRows) -> Vector | None:
    """Return the penalties to restrict the default ``teacher`` to, or None if its choice stands.

    A penalty above every eigenvalue of the scatter matrix gives nearly constant pseudo-labels, which outweigh
    the true labels. With few labels it often has the lowest held-out loss by chance, so it must win
    significantly.
    """
    labeled = rows.take(np.flatnonzero(rows.has_label()))
    scales = compute_column_scales(labeled) if teacher.standardize else None
    _, max_eigenvalue = compute_eigenvalue_range(rows, teacher.fit_intercept, scales)
    is_moderate = teacher.ridge_alphas_ < max_eigenvalue
    if teacher.ridge_alpha_ in teacher.ridge_alphas_[is_moderate]:
        return None
    lower_bounds = teacher.cv_loss_ - _MIN_Z_SCORE * teacher.cv_std_error_
    if not (lower_bounds[is_moderate] <= teacher.best_loss_).any():
        return None
    return teacher.ridge_alphas_[is_moderate]


def _compute_spectral_penalty(X: Any, weight: Vector, inputs: FitInputs[InMemoryRows]) -> float:
    """Return a penalty that preserves the teacher's signal in every direction of X, in any units."""
    rows = InMemoryRows(X, np.zeros((len(weight), 1)), weight, inputs.rows.workers)
    smallest, _ = compute_eigenvalue_range(rows, inputs.config.has_intercept, inputs.config.scales)
    return float(_EIGENVALUE_FRACTION * smallest)


def _make_soft_labels(inputs: FitInputs[InMemoryRows], teacher: Teacher, fitted: Any) -> tuple[Matrix, Any]:
    """Return each row's class probabilities, from y or else from the teacher, and the classes."""
    # A frozen teacher may know other classes than y does.
    classes, indices = factorize([*inputs.classes, *fitted.classes_], "y, with the teacher's classes,")
    if len(classes) == len(inputs.classes):
        classes = inputs.classes  # in y's own type
    label_columns, teacher_columns = np.split(indices, [len(inputs.classes)])
    codes = get_class_indices(inputs.rows)
    labeled = np.flatnonzero(codes >= 0)
    unlabeled = np.flatnonzero((codes < 0) & (inputs.rows.weight > 0))
    proba = np.zeros((len(codes), len(classes)))
    proba[labeled, label_columns[codes[labeled]]] = 1
    if len(unlabeled):
        proba[np.ix_(unlabeled, teacher_columns)] = _predict_soft_labels(
            fitted, teacher.select_rows(unlabeled)
        )
    return proba, classes


def _drop_empty_classes(weights: Matrix, classes: Any) -> tuple[Matrix, Any]:
    has_weight = weights.any(axis=0)
    check_class_count(classes[has_weight])
    return weights[:, has_weight], classes[has_weight]


@public
class PseudoLabelClassifier(TunesFirstStage, LinearClassifier):
    """Adversarial training on the labeled rows, and on a teacher's probabilities for the unlabeled ones.

    A missing label (NaN, None or a null) marks an unlabeled row, whereas −1 is a class. An unlabeled row
    counts once for each class, weighted by the teacher's probability. The model is otherwise
    :class:`AdversarialClassifier`.

    Parameters
    ----------
    epsilon : float, optional
        The radius of the attack in X's units, or the factor that scales ``threat``. It defaults to 1 if
        ``threat`` is given, and is required otherwise.
    teacher : classifier, optional
        The model that labels the unlabeled rows, by ``predict_proba`` or else by ``predict``. A clone is
        fitted to the labeled rows of X, as X was passed. A ``FrozenEstimator`` is not refitted, and then no
        row needs a label. The default is logistic regression, tuned on up to five folds.
    norm : {2, np.inf}, default=2
        The norm that bounds the attack. With 2 the features share one budget. With ``np.inf`` each can move
        by its full radius at once, and coefficients can be exactly zero. Directions require 2.
    threat : array-like, dict, data frame or Move, optional
        The perturbations that the attacker can make, in X's units. By default every feature has a radius of
        1. An array of shape (n_features,), or a dict or Series keyed by column name, gives each feature's
        radius; a feature with a zero or no entry is fixed. An array of shape (n_directions, n_features) or a
        data frame gives directions, which the attack combines. A :class:`Move` may replace a radius: see the
        user guide for what is then fitted.
    ridge_alpha : float, optional
        The penalty of the final fit, which is ``alpha`` in ``LogisticRegression``. It must be positive.
        The default is the penalty that the default teacher chose by cross-validation. With another teacher,
        or one label for each class, it is 0.001 times the smallest positive eigenvalue of X's scatter matrix.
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
        The labels that have weight, from y or from the teacher, sorted.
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
    ridge_alpha_ : float
        The penalty of the final fit.
    teacher_ : classifier
        The fitted teacher.
    n_labeled_ : int
        The number of labeled rows of positive weight.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X was a data frame whose column names are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_digits
    >>> from fastadv import PseudoLabelClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> labels = np.where(np.arange(600) < 100, y[:600], np.nan)
    >>> model = PseudoLabelClassifier(1.6, norm=np.inf, ridge_alpha=100).fit(X[:600], labels)
    >>> model.n_labeled_, model.coef_.shape
    (100, (10, 64))
    """

    ridge_alpha_: float
    n_labeled_: int

    def __init__(
        self,
        epsilon: float | None = None,
        *,
        teacher: Any = None,
        norm: float = 2,
        threat: ThreatLike | None = None,
        ridge_alpha: float | None = None,
        standardize: bool = False,
        class_weight: ClassWeightLike | None = None,
        fit_intercept: bool = True,
        tol: float | None = None,
        max_iter: int = 200,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.teacher = teacher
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

    def _get_migrated_attributes(self) -> dict[str, Any]:
        return super()._get_migrated_attributes() | {"ridge_alpha_": self.ridge_alpha}

    def _choose_teacher(self, labels: Indices) -> Any:
        if self.teacher is not None:
            if not (hasattr(self.teacher, "__sklearn_tags__") and is_classifier(self.teacher)):
                raise ValueError(f"teacher must be a scikit-learn classifier, got {self.teacher!r}.")
            return self.teacher
        names = "standardize", "fit_intercept", "n_threads", "verbose"
        shared_params = {name: getattr(self, name) for name in names}
        counts = np.bincount(labels)
        if counts.max() < 2:
            return AdversarialClassifier(0.0, **shared_params)
        n_folds = min(_MAX_FOLDS, int(counts[counts > 1].min()))
        return AdversarialClassifierCV(0.0, cv=n_folds, **shared_params)

    def _fit_teacher(
        self, X: Any, rows: InMemoryRows, classes: Any, weight: Vector | None
    ) -> tuple[Teacher, Any]:
        """Fit the teacher to the labeled ``rows``, and return it with its fitted model."""
        codes = get_class_indices(rows)
        labeled = np.flatnonzero(codes >= 0)
        teacher = Teacher(self._choose_teacher(codes[labeled]), X, weight)
        labels = classes[codes[labeled]]
        if self.teacher is not None or not isinstance(teacher.model, AdversarialClassifierCV):
            return teacher, teacher.fit(labeled, labels)
        n_folds = teacher.model.cv
        teacher.model.set_params(cv=self._wrap_stage_cv(n_folds, labeled))
        fitted = teacher.fit(labeled, labels)
        penalties = _find_moderate_penalties(fitted, rows)
        if penalties is not None:
            teacher.model.set_params(ridge_alphas=penalties)
            fitted = teacher.fit(labeled, labels)
        fitted.set_params(cv=n_folds)  # a wrapped cv holds the training data
        return teacher, fitted

    def _get_tuned_penalty(self, X: Any, inputs: FitInputs[InMemoryRows], fitted: Any) -> float | None:
        """Return the default teacher's cross-validated penalty, or None if there is none."""
        if self.teacher is not None:
            return None
        if self.class_weight is not None:
            # The teacher ignores class_weight, which changes the loss that the penalty competes with.
            rows, classes = apply_class_weights(inputs.rows, inputs.classes, self.class_weight)
            _, fitted = self._fit_teacher(X, rows, classes, rows.weight)
        return float(fitted.ridge_alpha_) if isinstance(fitted, AdversarialClassifierCV) else None

    @rollback_on_error
    def fit(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> Self:
        """Fit the teacher to the labeled rows, and then train adversarially on all rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            The class labels. A missing value marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row, in both stages. A teacher's ``fit`` must then take it too.

        Returns
        -------
        self
            The fitted estimator.
        """
        penalty = None if self.ridge_alpha is None else check_ridge_alpha(self.ridge_alpha)
        epsilon = check_epsilon(self.epsilon, self.threat)
        inputs = check_in_memory_inputs(self, X, y, sample_weight, "PseudoLabelClassifier")
        rows = inputs.rows
        if not isinstance(self.teacher, FrozenEstimator):
            check_class_count(inputs.classes)
        check_finite_features(rows.X)

        weight = None if sample_weight is None else rows.weight
        teacher, fitted = self._fit_teacher(X, rows, inputs.classes, weight)
        proba, classes = _make_soft_labels(inputs, teacher, fitted)
        weights, classes = _drop_empty_classes(proba * rows.weight[:, None], classes)
        factors = compute_class_weights(self.class_weight, classes, weights.sum(axis=0))
        weights, classes = _drop_empty_classes(weights * factors, classes)
        used = np.flatnonzero(weights.any(axis=1))
        weighted_labels = WeightedLabels.from_soft_labels(weights[used])
        features = select_sorted_rows(rows.X, used)
        if penalty is None:
            penalty = self._get_tuned_penalty(X, inputs, fitted)
        if penalty is None:
            penalty = _compute_spectral_penalty(features, weights[used].sum(axis=1), inputs)
        trainer = ClassifierTrainer(features, weighted_labels, inputs.config, rows.workers)
        self._train(trainer, classes, penalty, epsilon)
        self.ridge_alpha_ = penalty
        self.teacher_ = fitted
        self.n_labeled_ = int(np.count_nonzero(get_class_indices(rows) >= 0))
        return self
