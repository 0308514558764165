"""Adversarial training with the penalty and the training radius chosen by k folds."""

from functools import partial
from typing import Any, Self

import numpy as np

from fastadv._data.rows import InMemoryRows, manage_fit_threads
from fastadv._estimators.adversarial import record_constant_model
from fastadv._estimators.base import LinearRegressor, rollback_on_error
from fastadv._estimators.fold_preprocessing import check_splitting, create_fold_scorer
from fastadv._estimators.held_out.checksum import compute_checksum
from fastadv._estimators.inputs import FitInputs, check_in_memory_inputs
from fastadv._estimators.results import (
    FitResult,
    TunedModel,
    compute_eigenvalue_range,
    get_search_attributes,
    warn_searches_not_converged,
)
from fastadv._model_selection.grid_search import SearchResult, SearchSpace, search_penalty_and_radius
from fastadv._model_selection.splits import SplitStrategy
from fastadv._public import public
from fastadv._solvers.regression.cross_validation import RegressionSolver, choose_initial_radii, prepare_fold
from fastadv._solvers.regression.path import iter_target_solvers
from fastadv._solvers.regression.solver import CertifiedModel
from fastadv._threat import check_epsilon
from fastadv._two_stage.models import fit_ridge
from fastadv._types import Array, ColumnLike, Indices, PerTarget, TableLike, ThreatLike

# Minimum n·d·min(n, d) for parallel folds. Below it, a fold runs mostly Python code, which holds the GIL.
_MIN_PARALLEL_WORK = 1e7


@public
class AdversarialRegressorCV(LinearRegressor, TunedModel):
    """:class:`AdversarialRegressor` with the penalty and training radius that do best on held-out rows.

    The loss is the weighted mean of (abs(y − ŷ) + ε‖Dθ‖)² over the held-out labeled rows. Within a fold,
    each fit starts from the last.

    Parameters
    ----------
    epsilon : float, optional
        The radius of the attack on the held-out rows, in X's units, or the factor that scales ``threat``. It
        defaults to 1 if ``threat`` is given, and is required otherwise.
    ridge_alphas : array-like of shape (n_penalties,), optional
        The penalties to try. The default searches the range of X's spectrum, and beyond it
        for as long as the loss falls.
    train_epsilons : array-like of shape (n_radii,), optional
        The radii to train at. The default is seven, from 0.4 ``epsilon`` toward ``epsilon_max_``, and
        more beyond either end for as long as the loss falls.
    cv : int, splitter or iterable of splits, default=5
        A number means :class:`LabeledKFold`, or with ``groups`` that many folds of whole groups.
        None leaves out one row, or one group, at a time.
    norm : {2, np.inf}, default=2
        The norm that bounds the attack. With 2 the features share one budget. With ``np.inf`` each can move
        by its full radius at once, and coefficients can be exactly zero. Directions require 2.
    threat : array-like, dict, Series, DataFrame or Move, optional
        A radius for each feature, or directions, as for :class:`AdversarialRegressor`.
    standardize : bool, default=False
        Whether the penalty applies to the coefficients of standardized columns. The folds share the scales of
        all rows, unless a split does not train on all other rows: each then uses those of its training rows.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is neither penalized nor attacked.
    tol : float, default=1e-8
        The relative duality gap of the final fit. The folds stop at 1,000 times this, or at its square
        root if that is less. By default ``cv_loss_`` is then good to about three digits.
    max_iter : int, default=500
        The maximum number of matrix factorizations per fit.
    n_threads : int, optional
        The number of threads, where -1 means every core. The default is every core up to ``OMP_NUM_THREADS``.
    verbose : bool, default=False
        Whether to show progress bars.

    Attributes
    ----------
    ridge_alpha_ : float
        The chosen penalty. If y is 2-D, each per-target attribute has a leading axis of targets.
    train_epsilon_ : float
        The chosen radius. The model is ``AdversarialRegressor(train_epsilon_, ridge_alpha=ridge_alpha_)``.
    epsilon_ : float
        The radius of the attack on the held-out rows.
    ridge_alphas_ : ndarray of shape (n_penalties,)
        The penalties that were evaluated. If a target needed fewer than another, its last one is repeated.
    train_epsilons_ : ndarray of shape (n_radii,)
        The radii that were tried, repeated in the same way.
    cv_loss_ : ndarray of shape (n_penalties, n_radii)
        The held-out loss of each pair.
    cv_std_error_ : ndarray of shape (n_penalties, n_radii)
        Its standard error, over the rows, or over the groups if there are any.
    best_loss_ : float
        The chosen pair's loss.
    clean_loss_ : float
        Its held-out mean squared error with no attack.
    coef_ : ndarray of shape (n_features,)
        The coefficients of the final fit, to all the labeled rows.
    intercept_ : float
        The corresponding intercept.
    dual_gap_ : float
        Its relative duality gap.
    n_iter_ : int
        The number of matrix factorizations in the final fit.
    epsilon_max_ : float
        The smallest training radius at which the model would ignore everything that the attack can perturb.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X was a data frame whose column names are all strings.

    See Also
    --------
    TwoStageRegressorCV : Also learns from unlabeled rows, and has exact leave-one-out.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import AdversarialRegressorCV
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = AdversarialRegressorCV(0.3, [0, 30], train_epsilons=[0.03, 0.3, 1]).fit(X / X.std(0), y)
    >>> model.train_epsilon_, model.cv_loss_.shape
    (0.3, (2, 3))
    """

    dual_gap_: PerTarget
    n_iter_: int | Indices
    train_epsilon_: PerTarget
    train_epsilons_: Array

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
        fit_intercept: bool = True,
        tol: float = 1e-8,
        max_iter: int = 500,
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
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.verbose = verbose

    def _make_search_space(self, solver: RegressionSolver, epsilon: float) -> SearchSpace:
        penalties = self._check_optional_grid("ridge_alphas")
        radii = self._check_optional_grid("train_epsilons")
        if penalties is None:
            eigenvalues = compute_eigenvalue_range(
                solver.rows, solver.config.has_intercept, solver.config.scales
            )
            typical_penalty = np.sqrt(eigenvalues).prod()
        else:
            eigenvalues = None
            typical_penalty = np.median(penalties)
        if radii is None:
            radii = choose_initial_radii(solver.target_solver, epsilon, float(typical_penalty))
        return SearchSpace(penalties, eigenvalues, radii, may_add_radii=self.train_epsilons is None)

    def _tune_target(
        self,
        solver: RegressionSolver,
        epsilon: float,
        inputs: FitInputs[InMemoryRows],
        splitting: SplitStrategy,
    ) -> SearchResult[CertifiedModel]:
        """Search the penalties and training radii for the one target of ``solver``."""
        rows = solver.rows
        search_space = self._make_search_space(solver, epsilon)
        is_large = np.prod(rows.shape, dtype=float) * min(rows.shape) > _MIN_PARALLEL_WORK
        prepare = partial(prepare_fold, epsilon=epsilon, fit_ridge=fit_ridge)
        splits = splitting.make_splits(rows)
        scorer = create_fold_scorer(prepare, inputs, rows, splitting, splits, is_parallel=bool(is_large))
        return search_penalty_and_radius(scorer, solver, search_space)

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
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values. NaN marks an unlabeled row. Each target is tuned separately.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight, in the fits and in the held-out loss.
        groups : array-like of shape (n_samples,), optional
            Group labels. Rows with the same label are held out together.

        Returns
        -------
        self
            The fitted estimator.
        """
        epsilon = check_epsilon(self.epsilon, self.threat)
        inputs = check_in_memory_inputs(self, X, y, sample_weight, "AdversarialRegressorCV")
        rows = inputs.rows
        splitting = check_splitting(self, self.cv, groups, X, inputs)
        self._data_checksum = compute_checksum(inputs.rows, splitting.groups)
        result = FitResult(inputs.has_target_axis)
        searches = []
        with manage_fit_threads(rows):
            for target, target_solver in iter_target_solvers(rows, inputs.config):
                targets = np.array([target])
                solver = RegressionSolver(
                    target_solver, rows.select_targets(targets), inputs.config, fit_ridge
                )
                search = self._tune_target(solver, epsilon, inputs, splitting)
                searches.append(search)
                penalty, radius = search.losses.best_candidate
                epsilon_max = target_solver.compute_epsilon_max(penalty)
                attributes = get_search_attributes(search) | {
                    "coef": search.model.coef,
                    "intercept": search.model.intercept,
                    "dual_gap": search.model.gap,
                    "n_iter": search.model.n_iter,
                    "epsilon": epsilon,
                    "epsilon_max": epsilon_max,
                }
                result.add(targets, {name: np.array([value]) for name, value in attributes.items()})
                if radius >= epsilon_max:
                    record_constant_model(result, target, epsilon, search.model.coef, epsilon_max)
        warn_searches_not_converged(
            searches, inputs.config.max_iter, are_penalties_given=self.ridge_alphas is not None
        )
        result.store(self)
        return self
