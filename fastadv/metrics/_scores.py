"""Error and accuracy under the worst attack, and the largest attack that leaves a prediction unchanged.

An attack can increase the score of class k relative to that of class l by at most ε‖D(θₖ − θₗ)‖. A row keeps
its class exactly when no other class has a higher score after that increase. Ties go to the first class, as
in ``predict``.
"""

import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.device import DeviceBlock, is_on_device, predict_on_device
from fastadv._data.rows import RowBlock, check_has_labels, check_row_count, get_label_mask
from fastadv._data.tables import take_rows, to_table
from fastadv._estimators.propagator import check_sample_weight
from fastadv._threat import has_directions
from fastadv._types import ColumnLike, Matrix, ScoringLike, TableLike, ThreatLike, Vector
from fastadv._validation.arrays import name_nonfinite_column
from fastadv._validation.devices import copy_to_host, dispatch_arrays, dispatch_rows
from fastadv._validation.frames import check_index_order
from fastadv._validation.labels import factorize
from fastadv.metrics._additive import (
    AdditiveProblem,
    compute_additive_radii,
    dispatch_model,
    tabulate_attacks,
)
from fastadv.metrics._affine import AffineModel, AttackedModel, UniformAffineModel, make_affine_model
from fastadv.metrics._attack import (
    check_classifier,
    check_has_known_class,
    check_not_dask,
    check_target_count,
    encode_classes,
    evaluate_attacks,
)
from fastadv.metrics._models import AttackConfig, UnwrappedModel, resolve_attack, resolve_norm

# Slopes of zero are verified at these ε before they give an infinite radius under norm=2, because one large ε
# would step over a nonlinearity near the rows. Directions omit the last: their slopes are zero by
# cancellation, whose rounding error grows with ε.
_ZERO_SLOPE_EPSILONS = 2.0 ** np.array([3, 6, 20, 64])


def _sum_squared_errors(block: RowBlock, attacked: AttackedModel, epsilons: list[Any]) -> Matrix:
    """Return, for each target, the weight of the labeled rows and then their squared error at each ε."""
    has_label = get_label_mask(block.y)
    weights = block.get_weights()
    residuals = block.y - attacked.compute_outputs(block.X)
    sums = [weights @ has_label]
    for epsilon in epsilons:
        decrease, increase = attacked.compute_max_changes(block.X, epsilon)
        errors = np.maximum(residuals + decrease, increase - residuals)
        sums.append(weights @ np.where(has_label, np.square(errors), 0))
    return np.array(sums)


def _sum_squared_errors_on_device(block: DeviceBlock, affine: AffineModel, epsilons: list[Any]) -> Matrix:
    """Do ``_sum_squared_errors`` for a linear model whose largest change is the same in every row."""
    assert affine.coef is not None
    device = block.device
    xp = device.xp
    has_label = ~xp.isnan(block.y)
    errors = xp.abs(block.y - predict_on_device(block.X, affine.coef, affine.intercept, device))
    terms = [device.to_float64(has_label)]
    for epsilon in epsilons:
        change, _ = affine.compute_max_changes(None, epsilon)
        terms.append(xp.where(has_label, xp.square(errors + device.upload(change)), 0.0))
    return np.array([copy_to_host(block.get_weights() @ term) for term in terms])


def _count_correct(block: RowBlock, attacked: AttackedModel, epsilons: list[float]) -> Vector:
    """Return the weight of the labeled rows, of those with a known class, and of those correct at each ε."""
    scores = attacked.compute_outputs(block.X)
    labels = block.y[:, 0]
    true_classes = np.where(labels >= 0, labels, 0).astype(np.intp)
    masks = [~np.isnan(labels), labels >= 0]
    for epsilon in epsilons:
        worst_scores = scores + attacked.compute_margin_losses(block.X, true_classes, epsilon)
        masks.append(worst_scores.argmax(axis=1) == labels)
    return np.array([block.get_weights()[mask].sum() for mask in masks])


def _compute_worst_case_curve(
    model: UnwrappedModel,
    X: Any,
    y: Any,
    config: AttackConfig,
    epsilons: list[Any],
    sample_weight: Any,
    executor: ParallelExecutor,
) -> list[float]:
    """Compute the worst-case accuracy or mean squared error, without building the attacked rows."""
    labels = encode_classes(y, model.get_classes()) if model.is_classifier else y

    def compute_curve(attacked: AttackedModel) -> list[float]:
        rows, _ = attacked.make_rows(labels, sample_weight, executor)
        if model.is_classifier:
            count_block = partial(_count_correct, attacked=attacked, epsilons=epsilons)
            total_weight, known_weight, *sums = rows.reduce(count_block, operator.add, "accuracy")
            check_has_labels(total_weight > 0)
            check_has_known_class(known_weight > 0, model.get_classes())
        else:
            check_target_count(rows.n_targets, attacked.n_outputs)
            if is_on_device(rows) and isinstance(attacked, UniformAffineModel):
                sum_block = partial(_sum_squared_errors_on_device, affine=attacked, epsilons=epsilons)
                total_weight, *sums = rows.reduce_on_device(sum_block, operator.add, "errors")
            else:
                sum_block = partial(_sum_squared_errors, attacked=attacked, epsilons=epsilons)
                total_weight, *sums = rows.reduce(sum_block, operator.add, "errors")
            check_has_labels(bool(total_weight.all()))
        return [float(np.mean(total / total_weight)) for total in sums]

    return dispatch_model(
        model,
        X,
        config,
        compute_curve,
        lambda problem: compute_curve(tabulate_attacks(problem, to_table(X), epsilons)),
    )


def _make_table_scorer(
    model: UnwrappedModel, n_rows: int, y: Any, scoring: ScoringLike | None, sample_weight: Any
) -> Callable[[list[Any], bool], float]:
    """Return a function that applies ``scoring`` to the labeled rows of an attacked table."""
    scorer = check_scoring(model.original, "accuracy" if scoring is None else scoring)
    labels, codes = factorize(y)
    if codes.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"scoring needs one target, because each has its own attack. y has shape {codes.shape}."
        )
    check_row_count("y", len(codes), n_rows)
    labeled = np.flatnonzero(codes >= 0)
    check_has_labels(len(labeled) > 0)
    if model.is_classifier:
        classes = model.get_classes()
        check_has_known_class(bool((encode_classes(labels, classes) >= 0).any()), classes)
    weight = check_sample_weight(sample_weight, n_rows)
    options = {} if weight is None else {"sample_weight": weight[labeled]}
    y_labeled = labels[codes.ravel()[labeled]]
    return lambda tables, _: float(
        scorer(model.original, take_rows(tables[0], labeled), y_labeled, **options)
    )


def compute_score_curve(
    model: UnwrappedModel,
    X: Any,
    y: Any,
    config: AttackConfig,
    epsilons: list[Any],
    sample_weight: Any,
    executor: ParallelExecutor,
    target_class: Hashable | None = None,
    scoring: ScoringLike | None = None,
) -> list[float]:
    """Compute ``scoring`` under attack at each of ``epsilons``, which are at most ``config.epsilon``.

    The default is a classifier's accuracy, or a regressor's mean squared error.
    """
    check_index_order(X, y=y, sample_weight=sample_weight)
    if target_class is None and scoring is None:
        return _compute_worst_case_curve(model, X, y, config, epsilons, sample_weight, executor)
    check_not_dask(X, "An attack with target_class or scoring")
    score_table = _make_table_scorer(model, to_table(X).shape[0], y, scoring, sample_weight)
    return evaluate_attacks(model, X, y, config, epsilons, target_class, executor, score_table)


@name_nonfinite_column
@dispatch_rows
def adversarial_mse(
    model: Any,
    X: TableLike,
    y: ColumnLike,
    epsilon: float | None = None,
    norm: float | None = None,
    *,
    threat: ThreatLike | None = None,
    sample_weight: ColumnLike | None = None,
    n_threads: int | None = None,
    verbose: bool = False,
) -> float:
    """Compute the mean squared error when an attacker changes each row to maximize its error.

    For a linear model with coefficients θ, the attack adds ε‖θ‖₂ to each absolute residual with ``norm=2``,
    and ε‖θ‖₁ with ``norm=np.inf``. The value is the exact worst case.

    Parameters
    ----------
    model : fitted estimator
        A linear model, alone or in a pipeline or a search. With ``norm=np.inf`` it may be nonlinear,
        as long as the features that can change do not interact: see :mod:`fastadv.metrics`.
    X : array, sparse matrix or data frame of shape (n_samples, n_features)
        The input of the whole model. The threat applies to these columns, before any transformer.
        It may be a memory map or a Dask collection.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        The targets. Rows with NaN are skipped. Each target is attacked separately, and the errors are
        averaged.
    epsilon : float, optional
        The size of the attack, as a multiple of ``threat``. It is 1 if only ``threat`` is given. If
        neither is given, both are those that the model was fitted against.
    norm : {2, np.inf}, optional
        With 2, the changes to all features share one Euclidean budget. With ``np.inf``, every feature can
        change by its full radius at once. The default is the norm that the model was fitted against,
        or else 2.
    threat : array, dict, Series, data frame or Move, optional
        What the attacker can change: a radius, :class:`~fastadv.Move` or :class:`~fastadv.Swap` for each
        feature, by position or by name, or a 2-D array whose rows are directions. By default every
        feature has a radius of 1.
    sample_weight : array of shape (n_samples,), optional
        The weight of each row in the mean.
    n_threads : int, optional
        The number of threads. The default is every core that the process may use.
    verbose : bool, default False
        Whether to show a progress bar.

    Returns
    -------
    float
        The worst-case mean squared error.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from fastadv.metrics import adversarial_mse
    >>> X, y = [[0.0], [1.0], [2.0]], [0.0, 2.0, 4.0]
    >>> round(adversarial_mse(LinearRegression().fit(X, y), X, y, 0.25), 12)
    0.25
    """
    model = UnwrappedModel.from_model(model)
    if model.is_classifier:
        raise ValueError("adversarial_mse needs a regressor. For a classifier use robust_accuracy.")
    config = resolve_attack(model, epsilon, norm, threat)
    executor = ParallelExecutor.create(n_threads, verbose)
    return compute_score_curve(model, X, y, config, [config.epsilon], sample_weight, executor)[0]


@name_nonfinite_column
@dispatch_arrays
def robust_accuracy(
    model: Any,
    X: TableLike,
    y: ColumnLike,
    epsilon: float | None = None,
    norm: float | None = None,
    *,
    threat: ThreatLike | None = None,
    target_class: Hashable | None = None,
    sample_weight: ColumnLike | None = None,
    n_threads: int | None = None,
    verbose: bool = False,
) -> float:
    """Compute the fraction of rows that are classified correctly under every change that the threat allows.

    The value is the exact worst case, for any number of classes. With ``target_class`` it is instead the
    accuracy on the rows that :func:`attack` returns, and X must be in memory.

    Parameters
    ----------
    model : fitted estimator
        A linear model, alone or in a pipeline or a search. With ``norm=np.inf`` it may be nonlinear,
        as long as the features that can change do not interact: see :mod:`fastadv.metrics`.
    X : array, sparse matrix or data frame of shape (n_samples, n_features)
        The input of the whole model. The threat applies to these columns, before any transformer.
        It may be a memory map or a Dask collection.
    y : array of shape (n_samples,)
        The true classes. Rows with a missing label are skipped. A label that is not in ``classes_`` counts
        as misclassified, and an error is raised if no label is in ``classes_``.
    epsilon : float, optional
        The size of the attack, as a multiple of ``threat``. It is 1 if only ``threat`` is given. If
        neither is given, both are those that the model was fitted against.
    norm : {2, np.inf}, optional
        With 2, the changes to all features share one Euclidean budget. With ``np.inf``, every feature can
        change by its full radius at once. The default is the norm that the model was fitted against,
        or else 2.
    threat : array, dict, Series, data frame or Move, optional
        What the attacker can change: a radius, :class:`~fastadv.Move` or :class:`~fastadv.Swap` for each
        feature, by position or by name, or a 2-D array whose rows are directions. By default every
        feature has a radius of 1.
    target_class : label, optional
        A class that every row moves toward, whatever its true class, as loan applicants move toward
        approval. By default each row moves away from its true class.
    sample_weight : array of shape (n_samples,), optional
        The weight of each row in the mean.
    n_threads : int, optional
        The number of threads. The default is every core that the process may use.
    verbose : bool, default False
        Whether to show a progress bar.

    Returns
    -------
    float
        The accuracy under attack, from 0 to 1.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from fastadv.metrics import robust_accuracy
    >>> X, y = [[-2.0], [-1.0], [1.0], [2.0]], ["no", "no", "yes", "yes"]
    >>> robust_accuracy(LogisticRegression().fit(X, y), X, y, 1.5)
    0.5
    """
    model = UnwrappedModel.from_model(model)
    check_classifier(model, "robust_accuracy")
    config = resolve_attack(model, epsilon, norm, threat)
    executor = ParallelExecutor.create(n_threads, verbose)
    return compute_score_curve(
        model, X, y, config, [float(config.epsilon)], sample_weight, executor, target_class
    )[0]


@name_nonfinite_column
@dispatch_arrays
def certified_radius(
    model: Any,
    X: TableLike,
    norm: float | None = None,
    *,
    threat: ThreatLike | None = None,
    n_threads: int | None = None,
) -> Vector:
    """Compute, for each row, the ``epsilon`` below which no attack changes the predicted class.

    The value is exact: any larger ``epsilon`` allows an attack that changes the class, or that reaches a
    value for which the model is undefined, such as the logarithm of zero. It is 0 if a
    :class:`~fastadv.Swap` alone changes the class.

    Parameters
    ----------
    model : fitted estimator
        A linear model, alone or in a pipeline or a search. With ``norm=np.inf`` it may be nonlinear,
        as long as the features that can change do not interact: see :mod:`fastadv.metrics`.
    X : array, sparse matrix or data frame of shape (n_samples, n_features)
        The input of the whole model. The threat applies to these columns, before any transformer.
    norm : {2, np.inf}, optional
        With 2, the changes to all features share one Euclidean budget. With ``np.inf``, every feature can
        change by its full radius at once. The default is the norm that the model was fitted against,
        or else 2.
    threat : array, dict, Series, data frame or Move, optional
        What the attacker can change: a radius or a :class:`~fastadv.Move` for each feature, by position
        or by name, or a 2-D array whose rows are directions. The default is the threat that the model was
        fitted against, or else a radius of 1 for every feature.
    n_threads : int, optional
        The number of threads. The default is every core that the process may use.

    Returns
    -------
    ndarray of shape (n_samples,)
        The radii, as multiples of ``threat``. A radius is infinite if no attack changes the class.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from fastadv.metrics import certified_radius
    >>> X, y = [[-2.0], [-1.0], [1.0], [2.0]], ["no", "no", "yes", "yes"]
    >>> certified_radius(LogisticRegression().fit(X, y), [[-0.5], [3.0]]).round(6)
    array([0.5, 3. ])
    """
    model = UnwrappedModel.from_model(model)
    check_classifier(model, "certified_radius")
    check_not_dask(X, "certified_radius")
    if threat is None and model.fitted_attack is not None and model.fitted_attack.threat is not None:
        threat = model.get_default_attack().threat
    config = AttackConfig(0.0, resolve_norm([model], norm, threat), threat)
    executor = ParallelExecutor.create(n_threads)
    table = to_table(X)

    def evaluate_affine(affine: AffineModel) -> Vector:
        radii = affine.compute_radii(executor)
        if not affine.uses_finite_differences:
            return radii
        # The slopes must hold over the whole length of the radii, which is only known now.
        unbounded = np.flatnonzero(np.isinf(radii))
        make_affine_model(model, X, np.delete(radii, unbounded).max(initial=0), config.norm, threat)
        if len(unbounded) and config.norm == 2:
            for epsilon in _ZERO_SLOPE_EPSILONS[: -1 if has_directions(threat) else None]:
                verified = make_affine_model(model, take_rows(table, unbounded), epsilon, config.norm, threat)
                radii[unbounded] = np.minimum(radii[unbounded], verified.compute_radii(executor))
        elif len(unbounded):
            problem = AdditiveProblem.create(model, table, threat)
            radii[unbounded] = compute_additive_radii(problem, take_rows(table, unbounded))
        return radii

    return dispatch_model(model, X, config, evaluate_affine, partial(compute_additive_radii, X=table))
