"""Held-out losses over a grid of penalties and radii."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastadv._data.inputs import check_in_memory
from fastadv._data.rows import InMemoryRows, manage_fit_threads
from fastadv._estimators.fold_preprocessing import check_splitting
from fastadv._estimators.inputs import check_inputs, check_method
from fastadv._linalg.limits import check_memory
from fastadv._public import PublicType
from fastadv._two_stage.cross_validation.evaluators import make_cv_evaluator
from fastadv._two_stage.cross_validation.scoring import RowResults
from fastadv._two_stage.problem import iter_problems
from fastadv._two_stage.tuning import score_grid
from fastadv._types import Array, ColumnLike, CovarianceLike, CVMethod, TableLike, ThreatLike, Vector
from fastadv._validation.arrays import name_nonfinite_column
from fastadv._validation.devices import dispatch_rows
from fastadv._validation.parameters import check_flag, check_grid, check_number


@dataclass(frozen=True, eq=False)
class CVPath(metaclass=PublicType):
    """The result of :func:`cv_path`.

    If y is 2-D, every array except ``ridge_alphas`` and ``epsilons`` has a leading axis of targets.

    Parameters
    ----------
    ridge_alphas : ndarray of shape (n_penalties,)
        The penalties, in the order given.
    epsilons : ndarray of shape (n_radii,)
        The radii, in the order given.
    loss : ndarray of shape (n_penalties, n_radii)
        The held-out adversarial loss.
    std_error : ndarray of shape (n_penalties, n_radii)
        Its standard error over the groups if there are any, and otherwise over the rows.
    clean_loss : ndarray of shape (n_penalties, n_radii)
        The held-out mean squared error with no attack.
    noise_vars : ndarray of shape (n_penalties,)
        The noise variance σ² at each penalty.
    predictions : ndarray of shape (n_labeled, n_penalties, n_radii), optional
        With ``per_sample``, each labeled row's prediction by the fit that held it out. It is NaN where
        no fold tests the row, or only another target labels it.
    coef_norms : ndarray of shape (n_labeled, n_penalties, n_radii), optional
        The largest change in that prediction that the attack can cause at ε = 1: ‖θ‖₂ for an ℓ₂ ball.
        Under a ``Move`` it is what the attack adds to the row's absolute error, divided by ε.
    shrinkages : ndarray of shape (n_labeled, n_penalties, n_radii), optional
        That fit's shrinkage: α for ``norm=2``, or the lasso penalty λ for ``norm=np.inf``.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import cv_path
    >>> path = cv_path(*load_diabetes(return_X_y=True), [0.01, 0.1, 1.0], [0.0])
    >>> float(path.ridge_alphas[path.loss.argmin()])
    0.01
    """

    ridge_alphas: Vector
    epsilons: Vector
    loss: Array
    std_error: Array
    clean_loss: Array
    noise_vars: Array
    predictions: Array | None = None
    coef_norms: Array | None = None
    shrinkages: Array | None = None


def _allocate_row_results(rows: InMemoryRows, n_candidates: int) -> RowResults:
    row_ids = np.flatnonzero(rows.has_label())
    shape = (3, rows.n_targets * n_candidates, len(row_ids))
    check_memory(
        np.prod(shape, dtype=np.float64), f"per_sample for {len(row_ids):,} rows × {n_candidates:,} fits"
    )
    return RowResults(
        np.full(shape, np.nan), row_ids, np.arange(shape[1]).reshape(rows.n_targets, n_candidates)
    )


def _unpack_row_results(row_results: RowResults, rows: InMemoryRows, shape: tuple[int, int]) -> list[Array]:
    """Return the predictions, norms and shrinkages, each (n_targets, n_labeled, n_penalties, n_radii)."""
    values = row_results.values.reshape(3, rows.n_targets, *shape, -1)
    residuals, norms, shrinkages = np.moveaxis(values, -1, 2)
    labels = rows.y[row_results.row_ids].T[:, :, None, None]
    predictions = np.subtract(labels, residuals, out=residuals)
    return [predictions, norms, shrinkages]


@name_nonfinite_column
@dispatch_rows
def cv_path(
    X: TableLike,
    y: ColumnLike,
    ridge_alphas: ArrayLike,
    epsilons: ArrayLike | None = None,
    *,
    threat: ThreatLike | None = None,
    norm: float = 2,
    standardize: bool = False,
    method: CVMethod = "exact",
    cv: Any = None,
    covariance: CovarianceLike = "empirical",
    noise_var: float | None = None,
    fit_intercept: bool = True,
    sample_weight: ColumnLike | float | None = None,
    groups: ColumnLike | None = None,
    per_sample: bool = False,
    n_threads: int | None = None,
    verbose: bool = False,
) -> CVPath:
    """Cross-validate two-stage regression at every penalty and radius.

    Parameters
    ----------
    X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
        The training data, with labeled and unlabeled rows.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        The target values. NaN, None or a null marks an unlabeled row.
    ridge_alphas : array of shape (n_penalties,)
        The ridge penalties of stage 1, as ``alpha`` in ``Ridge``.
    epsilons : array of shape (n_radii,), optional
        The radii of the attack. They default to ``[1]`` if ``threat`` is given, and are required otherwise.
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
    method : {"exact", "shortcut", "refit"}, default="exact"
        How the folds are computed. "exact" updates the fit to all rows, and "refit" fits each fold from its
        rows: both give the same results. "shortcut" is the paper's linear approximation, which requires an ℓ₂
        ball and a given ``covariance``.
    cv : int, splitter or iterable of splits, optional
        The default leaves out one row, or one group if there are ``groups``. A number means
        :class:`LabeledKFold`, or with ``groups`` that many folds of whole groups.
    covariance : {"empirical", "identity"} or array of shape (n_features, n_features), default="empirical"
        The covariance Σ of the features, for stage 2. "empirical" estimates it from all rows, labeled or not.
        A matrix is in X's units, and a data frame is matched to X by its labels. With ``standardize``,
        "identity" refers to the standardized columns.
    noise_var : float, optional
        The variance σ² of the label noise that stage 2 assumes. The default, for each penalty, is ridge's
        held-out mean squared error on the same folds.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is neither penalized nor attacked.
    sample_weight : array-like of shape (n_samples,) or float, optional
        The sample weights. A weight of zero excludes the row.
    groups : array-like of shape (n_samples,), optional
        Group labels. Rows with the same label, such as replicates, are held out together.
    per_sample : bool, default=False
        Also return each labeled row's held-out results.
    n_threads : int, optional
        The number of threads, where -1 means every core. The default is every core up to ``OMP_NUM_THREADS``.
    verbose : bool, default=False
        Whether to show a progress bar for each pass over the rows.

    Returns
    -------
    CVPath
        The losses, with an axis for each grid.

    References
    ----------
    Yue Xing, "Adversarial Training with Generated Data in High-Dimensional Regression: An Asymptotic Study".

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastadv import cv_path
    >>> X, y = load_diabetes(return_X_y=True)
    >>> cv_path(X, y, [0.01, 0.1, 1.0], [0.0, 0.01]).loss.shape
    (3, 2)
    """
    penalties = check_grid(ridge_alphas, "ridge_alphas")
    radii = check_grid(1 if epsilons is None and threat is not None else epsilons, "epsilons")
    noise_var = None if noise_var is None else check_number(noise_var, "noise_var")
    parameters = SimpleNamespace(
        epsilon=radii,
        cv=cv,
        threat=threat,
        norm=norm,
        standardize=standardize,
        covariance=covariance,
        fit_intercept=fit_intercept,
        n_threads=n_threads,
        verbose=verbose,
    )
    memory_for = "per_sample" if check_flag(per_sample, "per_sample") else None
    inputs = check_inputs(parameters, X, y, sample_weight, memory_for=memory_for, groups=groups)
    rows = inputs.rows
    config = inputs.config
    splitting = check_splitting(parameters, cv, groups, X, inputs)
    check_method(method, rows, config, splitting)

    shape = len(penalties), len(radii)
    row_results = None
    if per_sample:
        row_results = _allocate_row_results(check_in_memory(rows, "per_sample"), len(penalties) * len(radii))
    losses = np.empty((3, rows.n_targets, *shape))  # under attack, their standard errors, and clean
    noise_vars = np.empty((rows.n_targets, len(penalties)))
    n_attacked = len(penalties) * int(np.count_nonzero(radii))
    with manage_fit_threads(rows):
        for problem in iter_problems(rows, config):
            targets = problem.targets
            evaluator = make_cv_evaluator(problem, splitting, method, per_sample, n_attacked)
            problem_results = (
                None
                if row_results is None
                else replace(row_results, slots=row_results.slots[targets].ravel())
            )
            losses[:, targets], noise_vars[targets] = score_grid(
                problem, evaluator, penalties, radii, noise_var, problem_results
            )

    arrays = [*losses, noise_vars]
    if row_results is not None:
        arrays += _unpack_row_results(row_results, check_in_memory(rows, "per_sample"), shape)
    if not inputs.has_target_axis:
        arrays = [array[0] for array in arrays]
    return CVPath(penalties, radii, *arrays)
