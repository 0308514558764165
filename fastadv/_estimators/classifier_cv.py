"""The adversarial classifier, with its penalty and training radius chosen by k folds."""

from functools import partial
from typing import Any, Self

from fastadv._backend.blas import limit_blas_threads
from fastadv._config import FitConfig
from fastadv._data.rows import InMemoryRows
from fastadv._estimators.base import rollback_on_error
from fastadv._estimators.classes import apply_class_weights
from fastadv._estimators.classifier import LinearClassifier, check_ridge_alpha
from fastadv._estimators.fold_preprocessing import check_splitting, create_fold_scorer
from fastadv._estimators.held_out.checksum import compute_checksum
from fastadv._estimators.inputs import check_in_memory_inputs
from fastadv._estimators.results import (
    TunedModel,
    compute_eigenvalue_range,
    get_search_attributes,
    warn_searches_not_converged,
)
from fastadv._model_selection.grid_search import SearchSpace, search_penalty_and_radius
from fastadv._public import public
from fastadv._solvers.classification.cross_validation import (
    make_classifier_splits,
    make_initial_radii,
    prepare_fold,
)
from fastadv._solvers.classification.trainer import ClassifierTrainer
from fastadv._threat import check_epsilon
from fastadv._types import ClassWeightLike, ColumnLike, TableLike, ThreatLike, Vector

# Minimum X.size · n_classes for parallel folds. Below it, a fold runs mostly Python code, which holds the
# GIL.
_MIN_PARALLEL_WORK = 1e6
# The maximum second derivative of the log-loss. The Hessian is at most this multiple of the scatter matrix.
_MAX_CURVATURE = 0.25


@public
class AdversarialClassifierCV(LinearClassifier, TunedModel):
    """:class:`AdversarialClassifier` with the penalty and training radius that do best on held-out rows.

    The loss is the weighted mean, over the held-out labeled rows, of the log-loss under attack that the
    classifier is trained on. Within a fold, each fit starts from the last. The folds
    stop at a gap of 1,000 ``tol``, or of 1e-3 if that is less, which leaves two or three digits of the loss.

    Parameters
    ----------
    epsilon : float, optional
        The radius of the attack on the held-out rows, in X's units, or the factor that scales ``threat``. It
        defaults to 1 if ``threat`` is given, and is required otherwise.
    ridge_alphas : array-like of shape (n_penalties,), optional
        The penalties to try, all positive. The default searches the range of X's spectrum, and beyond
        it for as long as the loss falls.
    train_epsilons : array-like of shape (n_radii,), optional
        The radii to train at. The default is six, from 0.5 to 2.8 times ``epsilon``, and more beyond
        either end for as long as the loss falls.
    cv : int, splitter or iterable of splits, default=5
        A number means stratified folds of the labeled rows, or of whole ``groups``. None leaves out one row,
        or one group, at a time. A fold does not score the rows of a class that it has no training row of.
    norm : {2, np.inf}, default=2
        The norm that bounds the attack. With 2 the features share one budget. With ``np.inf`` each can move
        by its full radius at once, and coefficients can be exactly zero. Directions require 2.
    threat : array-like, dict, data frame or Move, optional
        The perturbations that the attacker can make, in X's units. By default every feature has a radius of
        1. An array of shape (n_features,), or a dict or Series keyed by column name, gives each feature's
        radius; a feature with a zero or no entry is fixed. An array of shape (n_directions, n_features) or a
        data frame gives directions, which the attack combines. A :class:`Move` may replace a radius: see the
        user guide for what is then fitted.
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
    ridge_alpha_ : float
        The chosen penalty.
    train_epsilon_ : float
        The chosen radius. The model is ``AdversarialClassifier(train_epsilon_, ridge_alpha=ridge_alpha_)``.
    ridge_alphas_ : ndarray of shape (n_penalties,)
        The penalties that were tried.
    train_epsilons_ : ndarray of shape (n_radii,)
        The radii that were tried.
    cv_loss_ : ndarray of shape (n_penalties, n_radii)
        The held-out loss of each pair.
    cv_std_error_ : ndarray of shape (n_penalties, n_radii)
        Its standard error, over the rows, or over the groups if there are any.
    best_loss_ : float
        The chosen pair's loss.
    clean_loss_ : float
        Its held-out log-loss with no attack.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X was a data frame whose column names are all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from fastadv import AdversarialClassifierCV
    >>> X, y = load_wine(return_X_y=True)
    >>> model = AdversarialClassifierCV(0.5, [0.01, 1, 100], threat=X.std(0), standardize=True).fit(X, y)
    >>> model.ridge_alpha_, model.cv_loss_.shape
    (1.0, (3, 6))
    """

    ridge_alpha_: float
    train_epsilon_: float
    train_epsilons_: Vector
    best_loss_: float
    clean_loss_: float

    def __init__(
        self,
        epsilon: float | None = None,
        ridge_alphas: ColumnLike | None = None,
        *,
        train_epsilons: ColumnLike | None = None,
        cv: Any = 5,
        norm: float = 2,
        threat: ThreatLike | None = None,
        standardize: bool = False,
        class_weight: ClassWeightLike | None = None,
        fit_intercept: bool = True,
        tol: float | None = None,
        max_iter: int = 200,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.ridge_alphas = ridge_alphas
        self.train_epsilons = train_epsilons
        self.cv = cv
        self.norm = norm
        self.threat = threat
        self.standardize = standardize
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.verbose = verbose

    def _make_search_space(self, rows: InMemoryRows, config: FitConfig, epsilon: float) -> SearchSpace:
        penalties = self._check_optional_grid("ridge_alphas")
        radii = self._check_optional_grid("train_epsilons")
        if penalties is None:
            eigenvalues = _MAX_CURVATURE * compute_eigenvalue_range(rows, config.has_intercept, config.scales)
        else:
            check_ridge_alpha(penalties.min(), "ridge_alphas")
            eigenvalues = None
        if radii is None:
            radii = make_initial_radii(epsilon)
        return SearchSpace(penalties, eigenvalues, radii, may_add_radii=self.train_epsilons is None)

    @rollback_on_error
    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike | None = None,
        groups: ColumnLike | None = None,
    ) -> Self:
        """Score penalties and radii on every fold, then fit the best pair to all the labeled rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,)
            Their classes. Rows with a missing label (NaN, None or a null) are skipped.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row, in the fits and in the held-out loss.
        groups : array-like of shape (n_samples,), optional
            Group labels. Rows with the same label are held out together.

        Returns
        -------
        self
            The fitted estimator.
        """
        epsilon = check_epsilon(self.epsilon, self.threat)
        inputs = check_in_memory_inputs(self, X, y, sample_weight, "AdversarialClassifierCV")
        config = inputs.config
        rows, classes = apply_class_weights(inputs.rows, inputs.classes, self.class_weight)
        splitting = check_splitting(self, self.cv, groups, X, inputs)
        self._data_checksum = compute_checksum(inputs.rows, splitting.groups)
        splits = make_classifier_splits(splitting, rows, classes)
        trainer = ClassifierTrainer.from_labeled_rows(rows, config)
        is_large = trainer.design.X.size * len(classes) >= _MIN_PARALLEL_WORK
        prepare = partial(prepare_fold, epsilon=epsilon)
        n_outputs = 1 if len(classes) == 2 else len(classes)
        scorer = create_fold_scorer(
            prepare, inputs, rows, splitting, splits, is_parallel=is_large, n_outputs=n_outputs
        )
        with limit_blas_threads(rows.workers.n_threads):
            search = search_penalty_and_radius(
                scorer, trainer, self._make_search_space(rows, config, epsilon)
            )
            penalty, radius = search.losses.best_candidate
            epsilon_max = trainer.compute_epsilon_max(penalty)
        warn_searches_not_converged(
            [search], config.max_iter, are_penalties_given=self.ridge_alphas is not None
        )
        for name, value in get_search_attributes(search).items():
            setattr(self, name + "_", value)
        self._store_model(search.model, classes, epsilon, radius, epsilon_max)
        return self
