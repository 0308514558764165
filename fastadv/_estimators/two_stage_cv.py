"""Two-stage regression with its penalty, and optionally its radius, chosen by cross-validation."""

from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from fastadv._config import FitConfig
from fastadv._data.rows import RowSource, manage_fit_threads
from fastadv._estimators.base import LinearRegressor, rollback_on_error
from fastadv._estimators.fold_preprocessing import check_splitting
from fastadv._estimators.held_out.checksum import attach_checksum
from fastadv._estimators.inputs import check_inputs, check_method, check_options
from fastadv._estimators.results import FitResult, TunedModel
from fastadv._model_selection.splits import SplitStrategy
from fastadv._public import public
from fastadv._two_stage.cross_validation.evaluators import make_cv_evaluator
from fastadv._two_stage.diagnostics import (
    detect_negative_transfer,
    is_nearly_constant,
    screen_negative_transfer,
    zero_unlabeled_weights,
)
from fastadv._two_stage.models import fit_models
from fastadv._two_stage.problem import iter_problems
from fastadv._two_stage.tuning import PenaltyTuner, RadiusTuner, TuningResult, estimate_attacked_candidates
from fastadv._types import (
    Array,
    ColumnLike,
    CovarianceLike,
    CVMethod,
    Indices,
    Mask,
    PerTarget,
    TableLike,
    ThreatLike,
)
from fastadv._validation.parameters import check_number


@public
class TwoStageRegressorCV(LinearRegressor, TunedModel):
    """:class:`TwoStageRegressor` with its penalty, and optionally its radius, chosen by cross-validation.

    By default it uses exact leave-one-out, without refitting. The loss is the squared error under the
    worst-case attack, averaged over the held-out labeled rows. Each fold removes its rows from both stages:
    from the ridge fit, the means and the empirical covariance.

    Parameters
    ----------
    epsilon : float or "auto", optional
        The radius of the attack in X's units, or the factor that scales ``threat``. The default is 1 if
        ``threat`` is given, and otherwise "auto", which selects the largest radius, to within 4%, whose tuned
        model stays within ``max_clean_cost``.
    ridge_alphas : array of shape (n_penalties,), optional
        The ridge penalties to evaluate. The default evaluates one per decade over the eigenvalues of X's
        scatter matrix, and then bisects around the best until the improvement is negligible. Ties go to the
        smallest.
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
    max_clean_cost : float, default=0.05
        The increase in held-out error without attack that ``epsilon="auto"`` accepts. It is a fraction of the
        best ridge model's error, or of that model's improvement over the constant one if that is smaller.
    method : {"exact", "shortcut", "refit"}, default="exact"
        How the folds are computed. "exact" updates the fit to all rows, and "refit" fits each fold from its
        rows: both give the same results. "shortcut" is the paper's linear approximation, which requires an ℓ₂
        ball and a given ``covariance``.
    cv : int, splitter or iterable of splits, optional
        The default leaves out one row, or one group if there are ``groups``. A number means
        :class:`LabeledKFold`, or with ``groups`` that many folds of whole groups. A Dask input
        takes no splitter.
    covariance : {"empirical", "identity"} or array of shape (n_features, n_features), default="empirical"
        The covariance Σ of the features, for stage 2. "empirical" estimates it from all rows, labeled or not.
        A matrix is in X's units, and a data frame is matched to X by its labels. With ``standardize``,
        "identity" refers to the standardized columns.
    noise_var : float, optional
        The variance σ² of the label noise that stage 2 assumes. The default, for each penalty, is ridge's
        held-out mean squared error on the same folds.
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
    epsilon_ : float
        The radius that was used: the given one, or the one that "auto" selected.
    ridge_alpha_ : float
        The chosen penalty. The model is that of :class:`TwoStageRegressor` with ``epsilon_``,
        ``ridge_alpha_`` and ``noise_var_``.
    ridge_alphas_ : ndarray of shape (n_tried,)
        The penalties that were evaluated. If a target needed fewer than another, its last one is repeated.
    cv_loss_ : ndarray of shape (n_tried,)
        The held-out adversarial loss at each of ``ridge_alphas_``.
    cv_std_error_ : ndarray of shape (n_tried,)
        Its standard error, over the groups if there are any, and otherwise over the rows.
    uses_pool_ : bool
        False if the unlabeled rows were dropped, with a warning, because the labeled rows alone have a
        clearly lower held-out loss. Every other attribute is then that of the labeled rows alone.
    best_loss_ : float
        The chosen model's held-out loss under attack.
    clean_loss_ : float
        Its held-out mean squared error with no attack.

    References
    ----------
    Yue Xing, "Adversarial Training with Generated Data in High-Dimensional Regression: An Asymptotic Study".

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import TwoStageRegressorCV
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> model = TwoStageRegressorCV(threat={"bmi": 30, "bp": 1}, norm=float("inf"), standardize=True)
    >>> coef = dict(zip(X.columns, model.fit(X, y).coef_.tolist()))
    >>> coef["bmi"], coef["bp"] > 0
    (0.0, True)
    """

    clean_coef_: Array
    clean_intercept_: PerTarget
    shrinkage_: PerTarget
    noise_var_: PerTarget
    n_labeled_: int | Indices
    uses_pool_: bool | Mask

    def __init__(
        self,
        epsilon: float | Literal["auto"] | None = None,
        ridge_alphas: ArrayLike | None = None,
        *,
        threat: ThreatLike | None = None,
        norm: float = 2,
        standardize: bool = False,
        max_clean_cost: float = 0.05,
        method: CVMethod = "exact",
        cv: Any = None,
        covariance: CovarianceLike = "empirical",
        noise_var: float | None = None,
        fit_intercept: bool = True,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.ridge_alphas = ridge_alphas
        self.max_clean_cost = max_clean_cost
        self.method = method
        self.cv = cv
        self.threat = threat
        self.norm = norm
        self.standardize = standardize
        self.covariance = covariance
        self.noise_var = noise_var
        self.fit_intercept = fit_intercept
        self.n_threads = n_threads
        self.verbose = verbose

    def _get_migrated_attributes(self) -> dict[str, Any]:
        return super()._get_migrated_attributes() | {"uses_pool_": self._broadcast_attribute(True)}

    def _check_epsilon(self) -> float | None:
        """Return the given radius, or None for "auto"."""
        if self.epsilon is None:
            return None if self.threat is None else 1.0
        is_auto = isinstance(self.epsilon, str) and self.epsilon == "auto"
        return None if is_auto else check_number(self.epsilon, "epsilon, unless it is 'auto',")

    _keeps_rows_on_device = True

    @rollback_on_error
    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike | float | None = None,
        groups: ColumnLike | None = None,
    ) -> Self:
        """Choose the penalty of each target, and fit both stages with it.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
            The training data, with labeled and unlabeled rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values. NaN, None or a null marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,) or float, optional
            The sample weights. A weight of zero excludes the row.
        groups : array-like of shape (n_samples,), optional
            Group labels. Rows with the same label, such as replicates, are held out together.

        Returns
        -------
        self
            The fitted estimator.
        """
        inputs = check_inputs(self, X, y, sample_weight, groups=groups)
        splitting = check_splitting(self, self.cv, groups, X, inputs)
        rows, get_checksum = attach_checksum(inputs.rows, splitting.groups)
        self._fit_checked(rows, inputs.config, splitting, X)
        self._data_checksum = get_checksum()
        return self

    def _fit_checked(
        self, rows: RowSource, config: FitConfig, splitting: SplitStrategy, X: TableLike
    ) -> None:
        """Tune and fit on validated inputs. ``X`` is the user's input, for its column names."""
        epsilon = self._check_epsilon()
        max_clean_cost = check_number(self.max_clean_cost, "max_clean_cost")
        penalties = self._check_optional_grid("ridge_alphas")
        noise_var = None if self.noise_var is None else check_number(self.noise_var, "noise_var")
        n_attacked = estimate_attacked_candidates(penalties, epsilon)

        def tune(rows: RowSource, config: FitConfig) -> Iterator[TuningResult]:
            check_method(self.method, rows, config, splitting)
            for problem in iter_problems(rows, config):
                evaluator = make_cv_evaluator(problem, splitting, self.method, attacked_per_target=n_attacked)
                tuner = PenaltyTuner(problem, evaluator, penalties, noise_var)
                if epsilon is None:
                    yield RadiusTuner(tuner, max_clean_cost).tune_radii()
                else:
                    yield tuner.tune_penalties(tuner.targets, np.full(len(tuner.targets), epsilon))

        result = FitResult(splitting.has_target_axis)
        with manage_fit_threads(rows):
            for tuned in tune(rows, config):
                targets = tuned.tuner.problem.targets
                uses_pool = np.ones(len(targets), dtype=bool)
                flagged = screen_negative_transfer(tuned, is_radius_given=epsilon is not None)
                if flagged.size:
                    labeled = zero_unlabeled_weights(rows.select_targets(targets[flagged]))
                    # The scales of ``standardize`` must not depend on the unlabeled rows either.
                    (labeled_only,) = tune(labeled, check_options(self, labeled, X, config.threat))
                    is_harmful = detect_negative_transfer(tuned, flagged, labeled_only, splitting.groups)
                    self._record(result, labeled_only, targets[flagged], is_harmful, uses_pool=False)
                    uses_pool[flagged] = ~is_harmful
                self._record(result, tuned, targets, uses_pool, uses_pool=True)
        result.store(self)

    def _record(
        self, result: FitResult, tuned: TuningResult, targets: Indices, is_kept: Mask, uses_pool: bool
    ) -> None:
        """Add the attributes and warnings of the ``is_kept`` fits. ``targets`` are their columns in y."""
        if not is_kept.any():
            return
        models = fit_models(tuned.tuner.problem, tuned.candidates)
        attributes = vars(models) | _get_search_attributes(tuned)
        attributes["uses_pool"] = np.full(len(targets), uses_pool)
        result.add(targets[is_kept], {name: values[is_kept] for name, values in attributes.items()})

        epsilons = tuned.candidates.epsilons
        for k in np.flatnonzero(is_kept & tuned.search.improves_beyond_grid):
            result.add_warning("grid edge", targets[k], _GRID_EDGE, penalty=tuned.candidates.penalties[k])
        if not uses_pool:
            for target in targets[is_kept]:
                result.add_warning("unlabeled rows", target, _UNLABELED_ROWS_UNUSED)
        if self._check_epsilon() is not None:
            ridge = tuned.tuner.ridge_scores
            clean_losses = attributes["clean_loss"]
            is_degenerate = is_nearly_constant(models, clean_losses, ridge.best_losses, ridge.constant_losses)
            degenerate = np.flatnonzero(is_kept & is_degenerate & (epsilons > 0))
            for k, epsilon_max in zip(degenerate, tuned.tuner.compute_epsilon_max(degenerate), strict=True):
                if epsilon_max:
                    is_constant = not models.coef[k].any()
                    result.add_constant_model_warning(targets[k], epsilons[k], is_constant, epsilon_max)
        elif self.threat is not None:
            for k in np.flatnonzero(is_kept & (epsilons < _MIN_THREAT_FRACTION)):
                result.add_warning("small radius", targets[k], _SMALL_RADIUS, epsilon=epsilons[k])


# epsilon="auto" warns if it scales a given threat by less than this.
_MIN_THREAT_FRACTION = 0.1
_GRID_EDGE = (
    "The best penalty{targets}, {penalty:.6g}, is at the edge of ridge_alphas, and the loss is still falling "
    "beyond it. Widen the grid, or pass ridge_alphas=None."
)
_UNLABELED_ROWS_UNUSED = (
    "The unlabeled rows were not used{targets}: the labeled rows alone have a clearly lower held-out loss. "
    "This happens when the unlabeled rows are unlike the labeled ones, as another instrument's are. "
    "Describe that drift as a threat instead."
)
_SMALL_RADIUS = (
    "epsilon='auto' keeps only {epsilon:.2g} of the threat{targets}, so the model has almost no defense "
    "against the whole of it. Pass epsilon=1 to train for the threat as given, or raise max_clean_cost."
)


def _get_search_attributes(tuned: TuningResult) -> dict[str, Array]:
    """Return the attributes of the searches, each with a leading axis of targets."""
    search = tuned.search
    indices, scores = search.get_curves()
    return {
        "epsilon": tuned.candidates.epsilons,
        "ridge_alpha": tuned.candidates.penalties,
        "ridge_alphas": search.grid.penalties[indices],
        "cv_loss": scores[:, :, 0],
        "cv_std_error": scores[:, :, 1],
        "best_loss": search.best_scores[:, 0],
        "clean_loss": search.best_scores[:, 2],
    }
