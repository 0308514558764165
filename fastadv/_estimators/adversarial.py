"""Adversarial training on the labeled rows, at one radius or along a path."""

from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from fastadv._config import FitConfig
from fastadv._data.rows import InMemoryRows, manage_fit_threads
from fastadv._estimators.base import LinearRegressor, rollback_on_error, squeeze_target_axis
from fastadv._estimators.inputs import FitInputs, broadcast_to_targets, check_in_memory_inputs
from fastadv._estimators.results import FitResult, warn_not_converged
from fastadv._model_selection.grid_search import ConvergenceFailure
from fastadv._public import public
from fastadv._solvers.regression.path import CertifiedPath, get_tolerance, solve_paths
from fastadv._threat import check_epsilon
from fastadv._two_stage.models import fit_ridge
from fastadv._types import Array, ColumnLike, Indices, Mask, Matrix, PerTarget, TableLike, ThreatLike, Vector
from fastadv._validation.arrays import name_nonfinite_column
from fastadv._validation.devices import dispatch_arrays
from fastadv._validation.parameters import check_grid


def _add_ridge_fits(
    path: CertifiedPath, rows: InMemoryRows, penalties: Vector, is_ridge: Mask, config: FitConfig
) -> None:
    """Fill ``path`` with ridge where ``is_ridge``, of shape (n_targets, n_radii). Equal penalties share a
    fit.
    """
    has_ridge = is_ridge.any(axis=1)
    for penalty in np.unique(penalties[has_ridge]):
        targets = np.flatnonzero(has_ridge & (penalties == penalty))
        coefs, intercepts = fit_ridge(
            rows.select_targets(targets), penalty, config.has_intercept, config.scales
        )
        for target, coef, intercept in zip(targets, coefs, intercepts, strict=True):
            path.coefs[target, is_ridge[target]] = coef
            path.intercepts[target, is_ridge[target]] = intercept


def _solve_path(rows: InMemoryRows, penalties: Vector, epsilons: Matrix, config: FitConfig) -> CertifiedPath:
    """Solve each target at its penalty and its row of ``epsilons``. Warn if a duality gap exceeds ``tol``."""
    with manage_fit_threads(rows):
        path = solve_paths(rows, penalties, epsilons, config)
        _add_ridge_fits(path, rows, penalties, epsilons == 0, config)
    worst = np.unravel_index(path.dual_gaps.argmax(), path.dual_gaps.shape)
    tol = get_tolerance(config)
    if path.dual_gaps[worst] > tol:
        failure = ConvergenceFailure(
            path.dual_gaps[worst], tol, path.n_iters[worst], penalties[worst[0]], epsilons[worst]
        )
        warn_not_converged(failure, config.max_iter)
    return path


def record_constant_model(
    result: FitResult, target: int, epsilon: float, coef: Vector, epsilon_max: float
) -> None:
    """Queue a warning if a fit at or above ``epsilon_max`` is constant. It may instead use fixed features."""
    if epsilon > 0 and epsilon_max > 0 and not coef.any():
        result.add_constant_model_warning(target, epsilon, True, epsilon_max)


def fit_certified(
    inputs: FitInputs[InMemoryRows], penalties: Vector, epsilons: Vector, extra_attributes: dict[str, Any]
) -> FitResult:
    """Solve each target at its penalty and radius."""
    path = _solve_path(inputs.rows, penalties, epsilons[:, None], inputs.config)
    attributes = {
        "coef": path.coefs[:, 0],
        "intercept": path.intercepts[:, 0],
        "dual_gap": path.dual_gaps[:, 0],
        "n_iter": path.n_iters[:, 0],
        "epsilon": epsilons,
        "epsilon_max": path.epsilon_maxes,
    }
    result = FitResult(inputs.has_target_axis)
    result.add(np.arange(len(epsilons)), attributes | extra_attributes)
    for target in np.flatnonzero(epsilons >= path.epsilon_maxes).tolist():
        record_constant_model(
            result, target, epsilons[target], path.coefs[target, 0], path.epsilon_maxes[target]
        )
    return result


@public
class AdversarialRegressor(LinearRegressor):
    """Linear regression by adversarial training: least squares under the worst-case attack on each row.

    It minimizes Σⱼ wⱼ(abs(yⱼ − xⱼ·θ − c) + ε‖Dθ‖)² + ridge_alpha ‖θ‖₂² over the coefficients θ and the
    intercept c, with sample weights w. D is the matrix of ``threat``, and ‖·‖ is ℓ₂ against an ℓ₂ attack and
    ℓ₁ against an ℓ∞ one. A duality gap certifies the solution. Rows whose y is NaN are skipped.

    Parameters
    ----------
    epsilon : float or array-like of shape (n_targets,), optional
        The radius of the attack in X's units, or the factor that scales ``threat``. It defaults to 1 if
        ``threat`` is given, and is required otherwise. At 0 the model is ``Ridge``, or minimum-norm least
        squares.
    norm : {2, np.inf}, default=2
        The norm that bounds the attack. With 2 the features share one budget. With ``np.inf`` each can move
        by its full radius at once, and coefficients can be exactly zero. Directions require 2.
    threat : array-like, dict, Series, DataFrame or Move, optional
        The perturbations that the attacker can make, in X's units. By default every feature has a radius of
        1. An array of shape (n_features,), or a dict or Series keyed by column name, gives each feature's
        radius; a feature with a zero or no entry is fixed. An array of shape (n_directions, n_features) or a
        data frame gives directions, which the attack combines. A :class:`Move` may replace a radius: see the
        user guide for what is then fitted.
    ridge_alpha : float or array-like of shape (n_targets,), default=0.0
        The penalty, as scikit-learn's ``alpha``.
    standardize : bool, default=False
        Whether the penalty applies to the coefficients of standardized columns. ``threat`` and the results
        stay in X's units.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is neither penalized nor attacked.
    tol : float, default=1e-8
        The relative duality gap at which the solver stops. It bounds the relative error of the objective.
    max_iter : int, default=500
        The maximum number of matrix factorizations per target. A fit that ends above ``tol`` warns.
    n_threads : int, optional
        The number of threads, where -1 means every core. The default is every core up to ``OMP_NUM_THREADS``.
    verbose : bool, default=False
        Whether to show a progress bar for each target.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients. If y is 2-D, each per-target attribute has a leading axis of targets.
    intercept_ : float
        The intercept.
    dual_gap_ : float
        The relative duality gap, (objective − lower bound) / objective. It is 0 for a closed-form solution.
    n_iter_ : int
        The number of matrix factorizations in the final fit.
    epsilon_ : float
        ``epsilon``, or 1 if it was omitted.
    epsilon_max_ : float
        The smallest radius at which the fitted model ignores everything that the attack can perturb: Dθ = 0.
        If every feature can be perturbed, that model is constant.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X was a data frame whose column names are all strings.

    See Also
    --------
    AdversarialRegressorCV : Chooses the penalty and the training radius.
    adversarial_path : Fits many radii at once.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import AdversarialRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = AdversarialRegressor(0.01, norm=np.inf).fit(X, y)
    >>> np.flatnonzero(model.coef_).tolist(), model.dual_gap_ <= 1e-8
    ([2, 3, 6, 8], True)

    In raw units, where only two columns can be gamed, the model gives up one of them:

    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> model = AdversarialRegressor(threat={"bmi": 1, "bp": 15}, norm=np.inf).fit(X, y)
    >>> X.columns[model.coef_ == 0].tolist()
    ['bp']
    """

    dual_gap_: PerTarget
    n_iter_: int | Indices

    def __init__(
        self,
        epsilon: float | ColumnLike | None = None,
        *,
        norm: float = 2,
        threat: ThreatLike | None = None,
        ridge_alpha: float | ColumnLike = 0.0,
        standardize: bool = False,
        fit_intercept: bool = True,
        tol: float = 1e-8,
        max_iter: int = 500,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.norm = norm
        self.threat = threat
        self.ridge_alpha = ridge_alpha
        self.standardize = standardize
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | None = None) -> Self:
        """Fit the model to the labeled rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values. NaN marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,), optional
            The sample weights. An integer weight is equivalent to that many copies of the row.

        Returns
        -------
        self
            The fitted estimator.
        """
        epsilon = check_epsilon(None, self.threat) if self.epsilon is None else self.epsilon
        inputs = check_in_memory_inputs(self, X, y, sample_weight, "AdversarialRegressor")
        epsilons = broadcast_to_targets(epsilon, "epsilon", inputs.rows.n_targets)
        penalties = broadcast_to_targets(self.ridge_alpha, "ridge_alpha", inputs.rows.n_targets)
        fit_certified(inputs, penalties, epsilons, {}).store(self)
        return self


@public
class AdversarialPath(NamedTuple):
    """The result of :func:`adversarial_path`. If y is 2-D, each array has a leading axis of targets.

    Parameters
    ----------
    coefs : ndarray of shape (n_epsilons, n_features)
        The coefficients at each radius, in the order given.
    intercepts : ndarray of shape (n_epsilons,)
        The intercepts.
    dual_gaps : ndarray of shape (n_epsilons,)
        The relative duality gaps.

    Examples
    --------
    >>> from fastadv import adversarial_path
    >>> path = adversarial_path([[0.0], [1.0], [2.0]], [0.0, 1.0, 2.0], [0.1, 5.0])
    >>> path.coefs.round(3).tolist()
    [[1.0], [0.0]]
    """

    coefs: Array
    intercepts: Array
    dual_gaps: Array


@name_nonfinite_column
@dispatch_arrays
def adversarial_path(
    X: TableLike,
    y: ColumnLike,
    epsilons: ColumnLike,
    *,
    norm: float = 2,
    threat: ThreatLike | None = None,
    ridge_alpha: float | ColumnLike = 0.0,
    standardize: bool = False,
    fit_intercept: bool = True,
    tol: float = 1e-8,
    max_iter: int = 500,
    sample_weight: ColumnLike | None = None,
    n_threads: int | None = None,
    verbose: bool = False,
) -> AdversarialPath:
    """Fit :class:`AdversarialRegressor` at each of ``epsilons``, sharing the work between them.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        The target values. NaN marks an unlabeled row.
    epsilons : array-like of shape (n_epsilons,)
        The attack's radii in X's units, or the multiples of ``threat``, in any order.
    norm : {2, np.inf}, default=2
        The norm that bounds the attack. With 2 the features share one budget. With ``np.inf`` each can move
        by its full radius at once, and coefficients can be exactly zero. Directions require 2.
    threat : array-like, dict, Series, DataFrame or Move, optional
        A radius for each feature, or directions, as for :class:`AdversarialRegressor`.
    ridge_alpha : float or array-like of shape (n_targets,), default=0.0
        The penalty, as scikit-learn's ``alpha``.
    standardize : bool, default=False
        Whether the penalty applies to the coefficients of standardized columns. ``threat`` and the results
        stay in X's units.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is neither penalized nor attacked.
    tol : float, default=1e-8
        The relative duality gap at which each fit stops.
    max_iter : int, default=500
        The maximum number of matrix factorizations per target and radius.
    sample_weight : array-like of shape (n_samples,), optional
        Each row's weight.
    n_threads : int, optional
        The number of threads, where -1 means every core. The default is every core up to ``OMP_NUM_THREADS``.
    verbose : bool, default=False
        Whether to show a progress bar for each target.

    Returns
    -------
    AdversarialPath
        The coefficients, intercepts and duality gaps.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import adversarial_path
    >>> X, y = load_diabetes(return_X_y=True)
    >>> coefs, intercepts, gaps = adversarial_path(X, y, [0.001, 0.01, 0.1], norm=np.inf)
    >>> np.count_nonzero(coefs, axis=1).tolist()
    [8, 4, 0]
    """
    radii = check_grid(epsilons, "epsilons")
    parameters = SimpleNamespace(
        epsilon=radii,
        norm=norm,
        threat=threat,
        standardize=standardize,
        fit_intercept=fit_intercept,
        tol=tol,
        max_iter=max_iter,
        n_threads=n_threads,
        verbose=verbose,
    )
    inputs = check_in_memory_inputs(parameters, X, y, sample_weight, "adversarial_path")
    n_targets = inputs.rows.n_targets
    penalties = broadcast_to_targets(ridge_alpha, "ridge_alpha", n_targets)
    path = _solve_path(inputs.rows, penalties, np.tile(radii, (n_targets, 1)), inputs.config)
    parts = path.coefs, path.intercepts, path.dual_gaps
    return AdversarialPath(*(squeeze_target_axis(part, inputs.has_target_axis) for part in parts))
