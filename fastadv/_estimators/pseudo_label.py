"""Two-stage training on a finite set of unlabeled rows, and the teacher that both pseudo-label models use."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold, KFold
from sklearn.utils import check_random_state
from sklearn.utils.validation import has_fit_parameter

from fastadv._data import prediction as linear
from fastadv._data.rows import InMemoryRows, check_finite_features, check_has_labels
from fastadv._data.tables import take_rows, to_table
from fastadv._estimators.adversarial import fit_certified
from fastadv._estimators.base import LinearRegressor, rollback_on_error
from fastadv._estimators.cv_path import cv_path
from fastadv._estimators.fold_preprocessing import TunesFirstStage
from fastadv._estimators.inputs import broadcast_to_targets, check_in_memory_inputs
from fastadv._estimators.two_stage import TwoStageRegressor
from fastadv._estimators.two_stage_cv import TwoStageRegressorCV
from fastadv._model_selection.splits import SplitStrategy, make_label_count_error
from fastadv._public import public
from fastadv._threat import check_epsilon
from fastadv._types import Array, ColumnLike, Indices, Matrix, PerTarget, TableLike, ThreatLike, Vector
from fastadv._validation.parameters import check_finite, check_flag, check_number

_RIDGE_ATTRIBUTES = ("clean_coef_", "clean_intercept_", "ridge_alpha_")
# The number of folds for a teacher's held-out error. Each costs one more fit.
_N_FOLDS = 5


class _TargetTeacher:
    """A ``Teacher`` of one ``target`` of a regression."""

    def __init__(self, teacher: Teacher, rows: InMemoryRows, target: int) -> None:
        self.teacher = teacher
        self.rows = rows
        self.target = target
        self.y = rows.y[:, target]
        self.weight = np.ones(len(rows.y)) if rows.weight is None else rows.weight
        self.labeled = np.flatnonzero(rows.get_label_mask()[:, target] & (self.weight > 0))

    def fit(self, indices: Indices) -> Any:
        return self.teacher.fit(indices, self.y[indices])

    def predict(self, fitted: Any, indices: Indices) -> Vector:
        values = np.asarray(fitted.predict(self.teacher.select_rows(indices)), dtype=np.float64).reshape(
            len(indices), -1
        )
        is_frozen = isinstance(fitted, FrozenEstimator)  # any other was fitted to this target alone
        if is_frozen and values.shape[1] != self.rows.n_targets:
            raise ValueError(
                f"teacher predicts {values.shape[1]} target(s), but y has {self.rows.n_targets}."
            )
        column = self.target if is_frozen else 0
        return check_finite(values[:, column], "The teacher's prediction")

    def _split_labeled_rows(self) -> Iterator[tuple[Indices, Indices]]:
        """Split the labeled rows into folds that keep each group whole."""
        labeled = self.labeled
        purpose = "the teacher's held-out error, unless noise_var is given"
        if len(labeled) < 2:
            raise make_label_count_error(len(labeled), 2, purpose)
        if self.teacher.groups is None:
            return KFold(min(_N_FOLDS, len(labeled)), shuffle=True, random_state=0).split(labeled)
        groups = self.teacher.groups[labeled]
        n_groups = len(np.unique(groups))
        if n_groups < 2:
            raise ValueError(f"groups has 1 group with labeled rows, and 2 are needed for {purpose}.")
        return GroupKFold(min(_N_FOLDS, n_groups)).split(labeled, groups=groups)

    def compute_held_out_error(self) -> float:
        """Compute the cross-validated mean squared error. A flexible model's training error is too low."""
        labeled = self.labeled
        errors = np.empty(len(labeled))
        for train, test in self._split_labeled_rows():
            errors[test] = self.y[labeled[test]] - self.predict(self.fit(labeled[train]), labeled[test])
        return float(np.average(errors**2, weights=self.weight[labeled]))


@public
class PseudoLabelRegressor(TunesFirstStage, LinearRegressor):
    """Adversarial training on the labeled rows, and on noisy predictions for the unlabeled ones.

    Stage 1 fits a teacher, by default ridge, to the labeled rows. Its predictions plus Gaussian noise become
    the pseudo-labels of the rows whose y is NaN. Stage 2 fits :class:`AdversarialRegressor` to the result.
    Unlike :class:`TwoStageRegressor`, which is its limit for infinitely many Gaussian rows, it assumes
    nothing about the distribution of X.

    Parameters
    ----------
    epsilon : float, optional
        The radius of the attack in X's units, or the factor that scales ``threat``. It defaults to 1 if
        ``threat`` is given, and is required otherwise.
    ridge_alpha : float or array-like of shape (n_targets,), optional
        The ridge penalty of stage 1, as ``alpha`` in ``Ridge``. The default minimizes the leave-one-out
        error. Stage 2 has no penalty.
    norm : {2, np.inf}, default=2
        The norm that bounds the attack. With 2 the features share one budget. With ``np.inf`` each can move
        by its full radius at once, and coefficients can be exactly zero. Directions require 2.
    threat : array-like, dict, Series, DataFrame or Move, optional
        A radius for each feature, or directions, as for :class:`AdversarialRegressor`.
    teacher : regressor, optional
        Stage 1, in place of ridge. A clone is fitted to each target's labeled rows of X, as X was
        passed. A ``FrozenEstimator`` is used as it is.
    standardize : bool, default=False
        Whether the penalty applies to the coefficients of standardized columns. ``threat`` and the results
        stay in X's units.
    noise_var : float, optional
        The variance of the pseudo-labels' noise. The default is stage 1's held-out squared error:
        leave-one-out for ridge, and over five folds for a teacher.
    keep_labeled : bool, default=True
        Whether stage 2 also trains on the labeled rows, with their true labels.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is neither penalized nor attacked.
    random_state : int or RandomState, optional
        Seeds the noise.
    tol : float, default=1e-8
        The relative duality gap at which stage 2 stops.
    max_iter : int, default=500
        The maximum number of matrix factorizations per fit.
    n_threads : int, optional
        The number of threads, where -1 means every core. The default is every core up to ``OMP_NUM_THREADS``.
    verbose : bool, default=False
        Whether to show progress bars.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        Stage 2's coefficients. If y is 2-D, each per-target attribute has a leading axis of targets.
    intercept_ : float
        Stage 2's intercept.
    dual_gap_ : float
        Stage 2's relative duality gap.
    n_iter_ : int
        The number of matrix factorizations in the final fit.
    epsilon_ : float
        ``epsilon``, or 1 if it was omitted.
    epsilon_max_ : float
        The smallest radius at which stage 2 ignores everything that the attack can perturb.
    clean_coef_ : ndarray of shape (n_features,)
        Ridge's coefficients. This and the next two are set only without a teacher.
    clean_intercept_ : float
        Ridge's intercept.
    ridge_alpha_ : float
        Ridge's penalty.
    teacher_ : regressor or list of regressors
        The fitted teacher, if one was given.
    noise_var_ : float
        The variance of the pseudo-labels' noise.
    n_labeled_ : int
        The number of labeled rows of positive weight.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X was a data frame whose column names are all strings.

    See Also
    --------
    AdversarialRegressor : Stage 2 alone.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import PseudoLabelRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> y[60:] = np.nan
    >>> model = PseudoLabelRegressor(0.01, random_state=0).fit(X, y)
    >>> model.n_labeled_, bool(np.linalg.norm(model.coef_) < np.linalg.norm(model.clean_coef_))
    (60, True)
    """

    dual_gap_: PerTarget
    n_iter_: int | Indices
    clean_coef_: Array
    clean_intercept_: PerTarget
    noise_var_: PerTarget
    n_labeled_: int | Indices
    ridge_alpha_: PerTarget

    def __init__(
        self,
        epsilon: float | None = None,
        ridge_alpha: float | ColumnLike | None = None,
        *,
        norm: float = 2,
        threat: ThreatLike | None = None,
        teacher: Any = None,
        standardize: bool = False,
        noise_var: float | None = None,
        keep_labeled: bool = True,
        fit_intercept: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-8,
        max_iter: int = 500,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.ridge_alpha = ridge_alpha
        self.norm = norm
        self.threat = threat
        self.teacher = teacher
        self.standardize = standardize
        self.noise_var = noise_var
        self.keep_labeled = keep_labeled
        self.fit_intercept = fit_intercept
        self.random_state = random_state
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.verbose = verbose

    def _get_migrated_attributes(self) -> dict[str, Any]:
        attributes = super()._get_migrated_attributes()
        if "clean_coef_" in vars(self) and "ridge_alpha_" not in vars(self):  # it used the given penalty
            attributes["ridge_alpha_"] = self._broadcast_attribute(
                np.asarray(self.ridge_alpha, dtype=np.float64)
            )
        return attributes

    def _fit_ridge_stage(self, rows: InMemoryRows, groups: Indices | None) -> tuple[Matrix, dict[str, Any]]:
        """Fit ridge, and return its predictions for all ``rows`` and its per-target attributes."""
        names = "standardize", "fit_intercept", "n_threads", "verbose"
        shared_params: dict[str, Any] = {name: getattr(self, name) for name in names} | {
            "covariance": "identity"
        }
        noise_var: Any = self.noise_var
        cv = self._wrap_stage_cv(None)
        ridge: Any
        if self.ridge_alpha is None:
            ridge = TwoStageRegressorCV(0.0, cv=cv, noise_var=noise_var, **shared_params)
            ridge.fit(rows.X, rows.y, rows.weight, groups)
            penalties = ridge.ridge_alpha_
        else:
            penalties = broadcast_to_targets(self.ridge_alpha, "ridge_alpha", rows.n_targets)
            if noise_var is None and (groups is not None or cv is not None):
                distinct, column = np.unique(penalties, return_inverse=True)
                path = cv_path(
                    rows.X,
                    rows.y,
                    distinct,
                    [0.0],
                    cv=cv,
                    sample_weight=rows.weight,
                    groups=groups,
                    **shared_params,
                )
                noise_var = path.noise_vars[np.arange(rows.n_targets), column]
            ridge = TwoStageRegressor(0.0, penalties, noise_var=noise_var, **shared_params)
            ridge.fit(rows.X, rows.y, rows.weight)
        attributes = {
            "clean_coef": ridge.clean_coef_,
            "clean_intercept": ridge.clean_intercept_,
            "noise_var": ridge.noise_var_,
            "n_labeled": ridge.n_labeled_,
            "ridge_alpha": penalties,
        }
        return linear.predict_linear(
            rows.X, ridge.clean_coef_, ridge.clean_intercept_, rows.workers
        ), attributes

    def _fit_teacher_stage(
        self, X: Any, rows: InMemoryRows, groups: Indices | None, unlabeled_rows: list[Indices]
    ) -> tuple[Matrix, dict[str, Any]]:
        """Fit ``teacher``, and return its predictions for ``unlabeled_rows`` and its attributes."""
        if not (hasattr(self.teacher, "__sklearn_tags__") and is_regressor(self.teacher)):
            raise ValueError(f"teacher must be a scikit-learn regressor, got {self.teacher!r}.")
        if self.ridge_alpha is not None:
            raise ValueError(
                "ridge_alpha is the penalty of the default teacher. Pass it or teacher, not both."
            )
        check_finite_features(rows.X)
        noise_var = None if self.noise_var is None else check_number(self.noise_var, "noise_var")
        teacher = Teacher(self.teacher, X, rows.weight, groups)
        predictions = np.empty(rows.y.shape)
        teachers = []
        variances = np.empty(rows.n_targets)
        counts = np.empty(rows.n_targets, dtype=np.intp)
        for target, unlabeled in enumerate(unlabeled_rows):
            target_teacher = _TargetTeacher(teacher, rows, target)
            fitted = target_teacher.fit(target_teacher.labeled)
            if len(unlabeled):
                predictions[unlabeled, target] = target_teacher.predict(fitted, unlabeled)
            teachers.append(fitted)
            variances[target] = target_teacher.compute_held_out_error() if noise_var is None else noise_var
            counts[target] = len(target_teacher.labeled)
        return predictions, {"teacher": teachers, "noise_var": variances, "n_labeled": counts}

    @rollback_on_error
    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike | None = None,
        groups: ColumnLike | None = None,
    ) -> Self:
        """Fit stage 1 to the labeled rows, and stage 2 to its pseudo-labels for the unlabeled rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The training data, with labeled and unlabeled rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values. NaN marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight, in both stages. A teacher's ``fit`` must then take it too.
        groups : array-like of shape (n_samples,), optional
            Each row's group. Stage 1 holds a group out whole, for its penalty and for the noise variance.
            A teacher gets the groups too, if its ``fit`` has that parameter.

        Returns
        -------
        self
            The fitted estimator.
        """
        epsilon = check_epsilon(self.epsilon, self.threat)
        keep_labeled = check_flag(self.keep_labeled, "keep_labeled")
        try:
            generator = check_random_state(self.random_state)
        except ValueError as error:
            raise ValueError(f"random_state must be None, a seed or a RandomState: {error}") from None
        inputs = check_in_memory_inputs(self, X, y, sample_weight, "PseudoLabelRegressor")
        rows = inputs.rows
        group_codes = SplitStrategy.from_arguments(None, groups, X, rows, inputs.has_target_axis).groups
        is_unlabeled = ~rows.get_label_mask().T
        if rows.weight is not None:
            is_unlabeled &= rows.weight > 0
        if not (keep_labeled or is_unlabeled.any(1).all()):
            raise ValueError(
                "keep_labeled=False needs unlabeled rows of positive weight: mark them by NaN in y."
            )
        unlabeled_rows = [np.flatnonzero(mask) for mask in is_unlabeled]
        for name in (*_RIDGE_ATTRIBUTES, "teacher_"):  # an earlier fit may have had the other stage 1
            self.__dict__.pop(name, None)
        if self.teacher is None:
            predictions, attributes = self._fit_ridge_stage(rows, group_codes)
        else:
            predictions, attributes = self._fit_teacher_stage(X, rows, group_codes, unlabeled_rows)
            teachers = attributes.pop("teacher")
            self.teacher_ = teachers if inputs.has_target_axis else teachers[0]
        labels = rows.y.astype(np.float64) if keep_labeled else np.full(rows.y.shape, np.nan)
        # Every target reads the same draws from their start, so it gets the noise of a separate fit.
        noise = generator.standard_normal(max(map(len, unlabeled_rows)))
        for target, (unlabeled, variance) in enumerate(
            zip(unlabeled_rows, attributes["noise_var"], strict=True)
        ):
            labels[unlabeled, target] = (
                predictions[unlabeled, target] + np.sqrt(variance) * noise[: len(unlabeled)]
            )
        pseudo_labeled = replace(inputs, rows=replace(rows, y=labels))
        no_penalties = np.zeros(rows.n_targets)
        epsilons = np.full(rows.n_targets, epsilon)
        fit_certified(pseudo_labeled, no_penalties, epsilons, attributes).store(self)
        return self


class Teacher:
    """A scikit-learn model that receives rows of X in the user's container, with its column names."""

    def __init__(self, model: Any, X: Any, weight: Vector | None, groups: Indices | None = None) -> None:
        self.model = model
        self.X = to_table(X)
        self.weight = weight
        self.groups = groups

    def select_rows(self, indices: Indices) -> Any:
        return take_rows(self.X, indices)

    def fit(self, indices: Indices, labels: Any) -> Any:
        """Fit a clone to the rows ``indices`` and their ``labels``. A ``FrozenEstimator`` is not refitted."""
        if isinstance(self.model, FrozenEstimator):
            return self.model
        check_has_labels(len(indices) > 0)
        columns: dict[str, Any] = {}
        if self.weight is not None:
            columns["sample_weight"] = self.weight[indices]
        if self.groups is not None and has_fit_parameter(self.model, "groups"):
            columns["groups"] = self.groups[indices]
        return clone(self.model).fit(self.select_rows(indices), labels, **columns)
