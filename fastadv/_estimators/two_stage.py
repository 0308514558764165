"""Two-stage adversarial regression at a given penalty, and the state that its ``partial_fit`` stores."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError

from fastadv._backend.parallel import ParallelExecutor
from fastadv._config import FitConfig
from fastadv._data.inputs import check_rows
from fastadv._data.rows import limit_blas_for_order, manage_fit_threads
from fastadv._estimators.base import LinearRegressor, get_lock, rollback_on_error
from fastadv._estimators.inputs import broadcast_to_targets, check_inputs, check_options
from fastadv._estimators.results import FitResult
from fastadv._linalg.centering import ColumnRanges, CompensatedMean
from fastadv._linalg.statistics import Moments, ScatterFormat
from fastadv._public import public
from fastadv._threat import BoxThreat, check_epsilon, check_threat, has_moves
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.diagnostics import ConstantModelCheck, is_nearly_constant_by_gcv
from fastadv._two_stage.incremental import IncrementalStatistics, TargetGroup, compute_gcv_errors
from fastadv._two_stage.models import TwoStageModels, fit_models
from fastadv._two_stage.problem import Problem, iter_problems
from fastadv._types import (
    Array,
    ColumnLike,
    CovarianceLike,
    Indices,
    Mask,
    Matrix,
    PerTarget,
    TableLike,
    ThreatLike,
    Vector,
)

# The attributes that are computed on first use after ``partial_fit``.
_SOLVED_ATTRIBUTES = {"epsilon_", *(f"{field.name}_" for field in fields(TwoStageModels))}
# ``fit`` stores its moments for ``partial_fit`` up to this many features, where a matrix takes 8 MB.
_MAX_STORED_FEATURES = 1000


def _select_candidates(candidates: CandidateBatch, problem: Problem) -> CandidateBatch:
    """Select the candidates of ``problem``'s targets, and renumber those from 0."""
    return replace(candidates[problem.targets], targets=np.arange(len(problem.targets)))


def _record_models(
    result: FitResult,
    problem: Problem,
    candidates: CandidateBatch,
    models: TwoStageModels,
    is_degenerate: Mask,
) -> None:
    result.add(problem.targets, vars(models) | {"epsilon": candidates.epsilons})
    for k in np.flatnonzero(is_degenerate):
        is_constant = not models.coef[k].any()
        result.add_constant_model_warning(
            problem.targets[k], candidates.epsilons[k], is_constant, models.epsilon_max[k]
        )


@public
class TwoStageRegressor(LinearRegressor):
    """Adversarially robust linear regression in two stages, which can also use unlabeled rows.

    Stage 1 fits ridge regression to the labeled rows, with coefficients b. Stage 2 finds the coefficients θ
    that best reproduce that model's noisy predictions under attack, for Gaussian features with covariance Σ.
    This equals adversarial training on infinitely many generated rows. For an ℓ₂ ball, θ = (Σ + αI)⁻¹Σb,
    where the shrinkage α grows with ``epsilon``.

    Parameters
    ----------
    epsilon : float or array of shape (n_targets,), optional
        The radius of the attack in X's units, or the factor that scales ``threat``. It defaults to 1 if
        ``threat`` is given, and is required otherwise. At 0 the model is ``Ridge``.
    ridge_alpha : float or array of shape (n_targets,), default=1.0
        The ridge penalty of stage 1, as ``alpha`` in ``Ridge``. 0 gives the minimum-norm fit, which with
        linearly dependent columns requires the default threat and ``norm=2``.
    threat : array, dict, Series, DataFrame or Move, optional
        The perturbations that the attacker can make, in X's units. By default every feature has a radius of
        1. An array of shape (n_features,), or a dict or Series keyed by column name, gives each feature's
        radius; a feature with a zero or no entry is fixed. An array of shape (n_directions, n_features) or a
        data frame gives directions, which the attack combines. A :class:`Move` may replace a radius: see the
        user guide for what is then fitted.
    norm : {2, np.inf}, default=2
        The norm that bounds the attack. With 2 the features share one budget. With ``np.inf`` each can move
        by its full radius at once, and coefficients can be exactly zero. Directions require 2.
    standardize : bool, default=False
        Whether the penalty applies to the coefficients of standardized columns. ``threat`` and the results
        stay in X's units.
    covariance : {"empirical", "identity"} or array of shape (n_features, n_features), default="empirical"
        The covariance Σ of the features, for stage 2. "empirical" estimates it from all rows, labeled or not.
        A matrix is in X's units, and a data frame is matched to X by its labels. With ``standardize``,
        "identity" refers to the standardized columns.
    noise_var : float or array of shape (n_targets,), optional
        The variance σ² of the label noise that stage 2 assumes. The default is stage 1's leave-one-out mean
        squared error, which :meth:`partial_fit` estimates by generalized cross-validation.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is neither penalized nor attacked.
    n_threads : int, optional
        The number of threads, where -1 means every core. The default is every core up to ``OMP_NUM_THREADS``.
    verbose : bool, default=False
        Whether to show a progress bar for each pass over the rows.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The robust coefficients θ. If y is 2-D, each per-target attribute has a leading axis of targets.
    intercept_ : float
        The corresponding intercept.
    clean_coef_ : ndarray of shape (n_features,)
        The ridge coefficients b of stage 1.
    clean_intercept_ : float
        The corresponding intercept.
    shrinkage_ : float
        Stage 2's shrinkage: α for ``norm=2``, or the lasso penalty λ for ``norm=np.inf``. It is infinite if
        the attack cannot change the model's predictions.
    epsilon_ : float
        ``epsilon``, or 1 if it was omitted.
    epsilon_max_ : float
        The smallest radius at which the fitted model ignores everything that the attack can perturb. If every
        feature can be perturbed, that model is constant.
    noise_var_ : float
        The noise variance σ².
    n_labeled_ : int
        The number of labeled rows of positive weight.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names, if X was a data frame whose column names are all strings.

    References
    ----------
    Yue Xing, "Adversarial Training with Generated Data in High-Dimensional Regression: An Asymptotic Study".

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> X = (X - X.mean(0)) / X.std(0)
    >>> round(TwoStageRegressor(0.3, 10.0, noise_var=2900.0).fit(X, y).shrinkage_, 6)
    0.472287
    """

    clean_coef_: Array
    clean_intercept_: PerTarget
    shrinkage_: PerTarget
    noise_var_: PerTarget
    n_labeled_: int | Indices

    def __init__(
        self,
        epsilon: ArrayLike | None = None,
        ridge_alpha: ArrayLike = 1.0,
        *,
        threat: ThreatLike | None = None,
        norm: float = 2,
        standardize: bool = False,
        covariance: CovarianceLike = "empirical",
        noise_var: ArrayLike | None = None,
        fit_intercept: bool = True,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.ridge_alpha = ridge_alpha
        self.threat = threat
        self.norm = norm
        self.standardize = standardize
        self.covariance = covariance
        self.noise_var = noise_var
        self.fit_intercept = fit_intercept
        self.n_threads = n_threads
        self.verbose = verbose

    def _get_migrated_attributes(self) -> dict[str, Any]:
        return super()._get_migrated_attributes() | {"_history": None}

    def _make_candidates(self, n_targets: int) -> CandidateBatch:
        """Create one candidate per target. The default noise variance is 0 until the rows are decomposed."""
        epsilon = check_epsilon(None, self.threat) if self.epsilon is None else self.epsilon
        noise_var = 0 if self.noise_var is None else self.noise_var
        return CandidateBatch(
            targets=np.arange(n_targets),
            penalties=broadcast_to_targets(self.ridge_alpha, "ridge_alpha", n_targets),
            epsilons=broadcast_to_targets(epsilon, "epsilon", n_targets),
            noise_vars=broadcast_to_targets(noise_var, "noise_var", n_targets),
        )

    _keeps_rows_on_device = True

    @rollback_on_error
    def fit(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | float | None = None) -> Self:
        """Fit both stages.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The training data, with labeled and unlabeled rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values. NaN, None or a null marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,) or float, optional
            The sample weights. A weight of zero excludes the row.

        Returns
        -------
        self
            The fitted estimator.
        """
        inputs = check_inputs(self, X, y, sample_weight)
        rows = inputs.rows
        config = inputs.config
        all_candidates = self._make_candidates(rows.n_targets)
        n_rows, n_features = rows.shape
        stores_moments = n_features <= min(n_rows, _MAX_STORED_FEATURES) and not has_moves(self.threat)
        group_statistics = []
        result = FitResult(inputs.has_target_axis)
        with manage_fit_threads(rows):
            for problem in iter_problems(rows, config):
                candidates = _select_candidates(all_candidates, problem)
                check = ConstantModelCheck(problem, candidates)
                if self.noise_var is None:
                    candidates = replace(candidates, noise_vars=check.ridge_losses)
                models = fit_models(problem, candidates)
                _record_models(
                    result, problem, candidates, models, check.is_nearly_constant(candidates, models)
                )
                if stores_moments:
                    group_statistics.append(IncrementalStatistics.from_problem(problem))
                if len(group_statistics) * n_features**2 > _MAX_STORED_FEATURES**2:
                    stores_moments = False
        with get_lock(self, "state"):
            result.store(self)
            self.__dict__.pop("_unsolved", None)
            self._history = None
            if stores_moments:
                statistics = replace(
                    group_statistics[0], target_groups=[each.target_groups[0] for each in group_statistics]
                )
                history = IncrementalState(
                    statistics, config.column_moments, get_moment_options(config), inputs.has_target_axis
                )
                self._history = history.to_dict()
        return self

    def _load_incremental_state(self) -> IncrementalState | None:
        if "_history" not in vars(self):
            return None
        if self._history is None:
            raise ValueError(
                "partial_fit cannot add to this model, which has not kept the moments of its rows. fit keeps "
                f"none under a Move, or with n_features above n_samples or {_MAX_STORED_FEATURES:,} (less if "
                "targets differ in their labeled rows), and earlier releases kept none. Pass all the rows to "
                "partial_fit, starting from a clone."
            )
        return IncrementalState.from_dict(self._history)

    @rollback_on_error
    def partial_fit(
        self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | float | None = None
    ) -> Self:
        """Update the model with a batch of rows, in addition to those of ``fit`` and of earlier batches.

        The result equals that of ``fit`` on all the rows, although only their moments are stored.
        Leave-one-out needs the rows themselves, so ``noise_var=None`` is estimated by generalized
        cross-validation. Both stages are solved when the model is next used, which requires a labeled row for
        every target.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The new rows, labeled or not.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values. NaN, None or a null marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,) or float, optional
            The sample weights. A weight of zero excludes the row.

        Returns
        -------
        self
            The estimator. A batch that raises an error leaves it as it was.
        """
        earlier = self._load_incremental_state()
        workers = ParallelExecutor.create(self.n_threads, self.verbose)
        rows, has_target_axis = check_rows(self, X, y, sample_weight, workers, reset=earlier is None)
        threat = check_threat(self.threat, self.norm, X)
        if isinstance(threat, BoxThreat):
            raise ValueError(
                "partial_fit takes no Move, whose boxes are found from all the rows. Give a radius for each "
                "feature, or use fit."
            )
        candidates = self._make_candidates(rows.n_targets)
        with manage_fit_threads(rows):
            earlier_moments = None if earlier is None else earlier.column_moments
            config = check_options(self, rows, X, threat, earlier_moments)
            statistics = IncrementalStatistics.from_rows(rows, config)
            if earlier is not None:
                earlier.check_compatible(config, rows.n_targets)
                statistics = earlier.statistics.merge(statistics, config)
                has_target_axis = earlier.has_target_axis
        statistics.check_scale()
        with get_lock(self, "state"):
            self._history = IncrementalState(
                statistics, config.column_moments, get_moment_options(config), has_target_axis
            ).to_dict()
            for name in _SOLVED_ATTRIBUTES:
                self.__dict__.pop(name, None)
            if statistics.has_labels:
                # A solve can cost more than a batch, so it is deferred until its results are read.
                self._unsolved = config, candidates, self.noise_var is None
        return self

    def _solve(self) -> None:
        """Fit both stages with the parameters of the last batch. The caller must hold the state lock."""
        unsolved = vars(self).get("_unsolved")
        if unsolved is None:
            return
        config, all_candidates, estimates_noise = unsolved
        history = self._load_incremental_state()
        assert history is not None
        result = FitResult(history.has_target_axis)
        with limit_blas_for_order(self.n_features_in_, ParallelExecutor.create(self.n_threads)):
            for problem in history.statistics.iter_problems(config):
                candidates = _select_candidates(all_candidates, problem)
                if estimates_noise:
                    candidates = replace(
                        candidates, noise_vars=compute_gcv_errors(problem.decomposition, candidates)
                    )
                models = fit_models(problem, candidates)
                _record_models(
                    result,
                    problem,
                    candidates,
                    models,
                    is_nearly_constant_by_gcv(problem, candidates, models),
                )
        result.store(self)
        self.__dict__.pop("_unsolved", None)

    def __getattr__(self, name: str) -> Any:
        """Solve the model when a fitted attribute is first read after ``partial_fit``."""
        if name in _SOLVED_ATTRIBUTES and "_history" in vars(self):
            with get_lock(self, "state"):
                self._solve()
                if name in vars(self):
                    return vars(self)[name]
            raise NotFittedError(
                "The batches so far give no model: each target needs a labeled row of positive weight, "
                "and ridge_alpha=0 may need more. Pass further rows to partial_fit."
            )
        return object.__getattribute__(self, name)

    def __sklearn_is_fitted__(self) -> bool:
        with get_lock(self, "state"):
            return "coef_" in vars(self) or "_unsolved" in vars(self)

    def _get_coef_and_intercept(self) -> tuple[Matrix, Vector]:
        with get_lock(self, "state"):
            if "_history" in vars(self):
                _ = self.coef_  # scikit-learn's own check would not say what the batches lack
            return super()._get_coef_and_intercept()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the solved model. If the batches cannot be solved yet, pickle only their moments."""
        with get_lock(self, "state"):
            with suppress(ValueError, FloatingPointError):
                self._solve()
            return {name: value for name, value in super().__getstate__().items() if name != "_unsolved"}


def get_moment_options(config: FitConfig) -> dict[str, bool]:
    """Return the options that determine which moments are stored, and so cannot change between batches."""
    return {
        "fit_intercept": config.has_intercept,
        "standardize": config.scales is not None,
        "covariance": config.covariance == "empirical",
    }


def _moments_to_dict(moments: Moments | None) -> dict[str, Any] | None:
    if moments is None:
        return None
    return vars(moments) | {
        "mean": (moments.mean.origin, moments.mean.offset),
        "form": moments.form.name,
        "ranges": moments.ranges and vars(moments.ranges),
    }


def _moments_from_dict(stored: dict[str, Any] | None) -> Moments | None:
    if stored is None:
        return None
    entries: dict[str, Any] = dict(
        stored, mean=CompensatedMean(*stored["mean"]), form=ScatterFormat[stored["form"]]
    )
    if "ranges" not in stored:  # pickle format 3
        return Moments(**entries).estimate_ranges()
    entries["ranges"] = stored["ranges"] and ColumnRanges(**stored["ranges"])
    return Moments(**entries)


@dataclass(frozen=True)
class IncrementalState:
    """The moments of the earlier batches, and the options that a further batch must share with them."""

    statistics: IncrementalStatistics
    column_moments: Moments | None  # of the columns, for ``standardize``
    moment_options: dict[str, bool]  # from ``get_moment_options``
    has_target_axis: bool

    def to_dict(self) -> dict[str, Any]:
        """Convert to built-in types, under fixed keys, so that a pickle names no private class."""
        return {
            "patterns": [
                (group.targets, _moments_to_dict(group.labeled)) for group in self.statistics.target_groups
            ],
            "pooled": _moments_to_dict(self.statistics.all_rows),
            "spreads": _moments_to_dict(self.column_moments),
            "options": self.moment_options,
            "has_target_axis": self.has_target_axis,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> IncrementalState:
        target_groups = [
            TargetGroup(targets, _moments_from_dict(labeled)) for targets, labeled in stored["patterns"]
        ]
        statistics = IncrementalStatistics(target_groups, _moments_from_dict(stored["pooled"]))
        return cls(
            statistics, _moments_from_dict(stored["spreads"]), stored["options"], stored["has_target_axis"]
        )

    def check_compatible(self, config: FitConfig, n_targets: int) -> None:
        if n_targets != self.statistics.n_targets:
            raise ValueError(
                f"y has {n_targets} targets, but the earlier rows had {self.statistics.n_targets}."
            )
        for name, value in get_moment_options(config).items():
            if value != self.moment_options[name]:
                raise ValueError(
                    f"{name} has changed since the earlier rows, whose moments were taken for its old value. "
                    "Set it back, or start again from a clone."
                )
