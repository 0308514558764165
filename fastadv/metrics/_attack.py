"""The worst-case perturbation of each row, and the contribution of each feature to its effect."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.inputs import check_in_memory
from fastadv._data.rows import InMemoryRows, check_has_labels
from fastadv._data.tables import get_first_rows, sum_row_batches, take_rows, to_table
from fastadv._types import Array, ColumnLike, Indices, Matrix, TableLike, ThreatLike
from fastadv._validation.arrays import is_dask, name_nonfinite_column, unwrap_xarray
from fastadv._validation.devices import dispatch_arrays
from fastadv._validation.frames import check_index_order, is_pandas
from fastadv._validation.labels import factorize
from fastadv._validation.spelling import check_spelling
from fastadv.metrics._additive import AdditiveModel, AdditiveProblem, dispatch_model
from fastadv.metrics._affine import AffineModel, AttackDirections
from fastadv.metrics._models import AttackConfig, UnwrappedModel, resolve_attack

# The number of rows whose outputs give the scale of the predictions, which needs no precision.
_N_SCALE_ROWS = 256


def check_not_dask(X: Any, function_name: str) -> None:
    if is_dask(unwrap_xarray(X)):
        raise ValueError(
            f"{function_name} cannot run on a Dask input: it would gather every row on one machine."
        )


def check_target_count(n_targets: int, n_outputs: int) -> None:
    if n_targets != n_outputs:
        raise ValueError(f"y has {n_targets} targets, but the model was fitted to {n_outputs}.")


def check_has_known_class(has_known_class: bool, classes: Array) -> None:
    if not has_known_class:
        raise ValueError(
            f"None of y's labels is a class of the model, whose classes are {classes}. "
            "Check that they are spelled or coded as they were in the fit."
        )


def check_classifier(model: UnwrappedModel, function_name: str) -> Array:
    """Return the classes of ``model``, or raise an error if it is a regressor."""
    if not model.is_classifier:
        raise ValueError(f"{function_name} needs a classifier. For a regressor use adversarial_mse.")
    return model.get_classes()


def _encode_partition(y: Any, classes: Array) -> Any:
    return type(y)(encode_classes(y, classes), index=y.index)


def encode_classes(y: Any, classes: Array) -> Any:
    """Return the index of each label in ``classes``: NaN if it is missing, and −1 if it is not a class."""
    y = unwrap_xarray(y)
    if is_dask(y) and is_pandas(y._meta):
        return y.map_partitions(partial(_encode_partition, classes=classes), meta=(None, "float64"))
    if is_dask(y):
        return y.map_blocks(partial(encode_classes, classes=classes), meta=np.empty(0))
    labels, codes = factorize(y)
    if codes.shape[1:] not in ((), (1,)):
        raise ValueError(f"y must hold one class for each row, got shape {codes.shape}.")
    if len(labels) and isinstance(labels[0], str) != isinstance(classes[0], str):
        raise ValueError(f"y holds labels such as {labels.tolist()[0]!r}, but the classes are {classes}.")
    check_spelling(labels, "y", classes)
    class_indices = {label: index for index, label in enumerate(classes.tolist())}
    indices = [class_indices.get(label, -1) for label in labels.tolist()]
    # A missing label has the code −1, which selects the last entry.
    return np.array([*indices, np.nan])[codes.ravel()]


def _find_class_index(model: UnwrappedModel, target_class: Hashable | None) -> int:
    if not model.is_classifier:
        raise ValueError(f"target_class needs a classifier, but {model.name} is a regressor.")
    classes = model.get_classes().tolist()
    if not np.isscalar(target_class) or target_class not in classes:
        raise ValueError(f"target_class must be one of the model's classes, {classes}, got {target_class!r}.")
    return classes.index(target_class)


def _choose_regression_directions(
    attacked: AffineModel | AdditiveModel, rows: InMemoryRows, epsilon: Any
) -> list[AttackDirections]:
    """For each target, choose for each row the direction that increases its error most."""
    check_target_count(rows.n_targets, attacked.n_outputs)
    residuals = rows.y - attacked.compute_outputs(rows.X, rows.workers)
    decrease, increase = attacked.compute_max_changes(rows.X, epsilon)
    # The error is residual + decrease in one direction, and increase − residual in the other.
    signs = np.where(2 * residuals > increase - decrease, -1.0, 1.0)
    signs[np.isnan(rows.y)] = 0
    indices = np.zeros(len(signs), dtype=np.intp)
    return [
        AttackDirections(objective[None], indices, target_signs)
        for objective, target_signs in zip(np.eye(attacked.n_outputs), signs.T, strict=True)
    ]


def _choose_class_directions(
    attacked: AffineModel | AdditiveModel, rows: InMemoryRows, epsilon: float
) -> AttackDirections:
    """Direct each row toward the wrong class that has the highest score under attack."""
    labels = rows.y[:, 0]
    is_known = labels >= 0
    true_classes = np.where(is_known, labels, 0).astype(np.intp)
    worst_scores = attacked.compute_outputs(rows.X, rows.workers)
    worst_scores += attacked.compute_margin_losses(rows.X, true_classes, epsilon)
    worst_scores[np.arange(len(labels)), true_classes] = -np.inf
    n_classes = attacked.n_outputs
    pairs, indices = np.unique(worst_scores.argmax(axis=1) * n_classes + true_classes, return_inverse=True)
    raised, lowered = np.eye(n_classes)[np.array(np.divmod(pairs, n_classes))]
    return AttackDirections(raised - lowered, indices, is_known.astype(np.float64))


def _choose_target_directions(
    model: UnwrappedModel, attacked: AffineModel | AdditiveModel, X: Any, target: int, epsilon: float
) -> AttackDirections:
    """Direct each row toward the class with index ``target``.

    With more than two classes, the candidates are no change, and the attacks that raise the target's score
    most against each other score and against their mean. A row takes the one that leaves it the best margin.
    """
    identity = np.eye(attacked.n_outputs)
    objectives = identity[target] - np.delete(identity, target, axis=0)
    indices = np.zeros(X.shape[0], dtype=np.intp)
    signs = np.ones(X.shape[0])
    if len(objectives) == 1:
        return AttackDirections(objectives, indices, signs)
    candidates = np.vstack([np.zeros(len(identity)), objectives, objectives.mean(axis=0)])
    margins = []
    for candidate in candidates:
        table = attacked.perturb(X, AttackDirections(candidate[None], indices, signs), epsilon, 1)
        margins.append((model.compute_outputs(table) @ objectives.T).min(axis=1))
    return AttackDirections(candidates, np.argmax(margins, axis=0), signs)


def evaluate_attacks[Result](
    model: UnwrappedModel,
    X: Any,
    y: Any,
    config: AttackConfig,
    epsilons: list[Any],
    target_class: Hashable | None,
    executor: ParallelExecutor,
    evaluate: Callable[[list[Any], bool], Result],
) -> list[Result]:
    """Attack X at each of ``epsilons``, which are at most ``config.epsilon``, and ``evaluate`` the results.

    ``evaluate`` receives an attacked copy of X for each target, and whether y has a target axis.
    """
    target = None if target_class is None else _find_class_index(model, target_class)
    if y is None and target is None:
        raise ValueError("y is needed, unless target_class is given.")
    check_index_order(X, y=y)
    labels = encode_classes(y, model.get_classes()) if model.is_classifier and target is None else y
    table = to_table(X)

    def attack_table(attacked: AffineModel | AdditiveModel, epsilon: Any) -> Result:
        has_target_axis = False
        if target is not None:
            attacked.compute_outputs(attacked.inputs, executor)  # raises an error for invalid values
            directions = [_choose_target_directions(model, attacked, table, target, epsilon)]
        else:
            source, has_target_axis = attacked.make_rows(labels, None, executor)
            rows = check_in_memory(source, "attack")
            if model.is_classifier:
                check_has_labels(bool(rows.has_label().any()))
                check_has_known_class(bool((rows.y >= 0).any()), model.get_classes())
                directions = [_choose_class_directions(attacked, rows, epsilon)]
            else:
                directions = _choose_regression_directions(attacked, rows, epsilon)
        pairs = zip(directions, np.broadcast_to(epsilon, len(directions)), strict=True)
        return evaluate([attacked.perturb(table, *pair, len(directions)) for pair in pairs], has_target_axis)

    def attack_all(attacked: AffineModel | AdditiveModel) -> list[Result]:
        return [attack_table(attacked, epsilon) for epsilon in epsilons]

    return dispatch_model(
        model,
        X,
        config,
        attack_all,
        lambda problem: attack_all(problem.search(table, np.max(config.epsilon))),
    )


def _stack_targets(tables: list[Any], has_target_axis: bool) -> Any:
    if not has_target_axis:
        return tables[0]
    return np.stack(tables) if isinstance(tables[0], np.ndarray) else tables


@name_nonfinite_column
@dispatch_arrays
def attack(
    model: Any,
    X: TableLike,
    y: ColumnLike | None = None,
    epsilon: float | None = None,
    norm: float | None = None,
    *,
    threat: ThreatLike | None = None,
    target_class: Hashable | None = None,
    n_threads: int | None = None,
) -> Any:
    """Return a copy of X in which each row is changed, within the threat, to maximize the model's error.

    A regressor's mean squared error on the result is :func:`adversarial_mse`, and a classifier's accuracy
    on it is :func:`robust_accuracy`. With ``target_class``, every row instead tries to obtain that class.

    Parameters
    ----------
    model : fitted estimator
        A linear model, alone or in a pipeline or a search. With ``norm=np.inf`` it may be nonlinear,
        as long as the features that can change do not interact: see :mod:`fastadv.metrics`.
    X : array, sparse matrix or data frame of shape (n_samples, n_features)
        The input of the whole model. The threat applies to these columns, before any transformer.
    y : array of shape (n_samples,) or (n_samples, n_targets), optional
        The targets or the true classes. Rows without a label are not changed. It is not used with
        ``target_class``.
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
    n_threads : int, optional
        The number of threads. The default is every core that the process may use.

    Returns
    -------
    array, CSR matrix or data frame
        The attacked rows, in the same type of container as X. The numeric columns that can change are in
        float64, and the other columns of a data frame keep their dtypes. With a 2-D y there is one copy
        for each target: arrays are stacked along a new first axis, and other containers come in a list.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from fastadv.metrics import attack
    >>> model = LinearRegression().fit([[0.0], [1.0]], [0.0, 2.0])
    >>> attack(model, [[1.0], [1.0]], [3.0, 0.0], 0.25)
    array([[0.75],
           [1.25]])
    """
    model = UnwrappedModel.from_model(model)
    config = resolve_attack(model, epsilon, norm, threat)
    check_not_dask(X, "attack")
    executor = ParallelExecutor.create(n_threads)
    return evaluate_attacks(model, X, y, config, [config.epsilon], target_class, executor, _stack_targets)[0]


@name_nonfinite_column
@dispatch_arrays
def vulnerability(
    model: Any,
    X: TableLike,
    epsilon: float | None = None,
    norm: float | None = None,
    *,
    threat: ThreatLike | None = None,
) -> Array:
    """Split the largest change that an attack can make to a prediction among the features or directions.

    A feature's contribution is the change in the prediction that its part of the worst attack causes, so
    the contributions sum to the total change. For two classes the prediction is the decision function, or the
    calibrated probability, and for more it is each class's score minus the mean score.

    If the change differs between rows, as under a
    :class:`~fastadv.Move`, each row is attacked in the direction of its larger change, and the result is the
    mean over the rows.

    Parameters
    ----------
    model : fitted estimator
        A linear model, alone or in a pipeline or a search. With ``norm=np.inf`` it may be nonlinear,
        as long as the features that can change do not interact: see :mod:`fastadv.metrics`.
    X : array, sparse matrix or data frame of shape (n_samples, n_features)
        The input of the whole model. The threat applies to these columns, before any transformer.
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

    Returns
    -------
    ndarray of shape (n_features,) or (n_directions,)
        The contributions, in the units of the prediction and in the order of X's columns. Several targets,
        or more than two classes, add a first axis.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import LinearRegression
    >>> from fastadv.metrics import vulnerability
    >>> X, y = [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]], [0.0, 2.0, -5.0]
    >>> vulnerability(LinearRegression().fit(X, y), X, norm=np.inf, threat=[1.0, 0.1]).round(12)
    array([2. , 0.5])
    """
    model = UnwrappedModel.from_model(model)
    contributions = compute_vulnerability(
        model, X, resolve_attack(model, epsilon, norm, threat)
    ).contributions
    return contributions[0] if len(contributions) == 1 else contributions


class Vulnerability(NamedTuple):
    """The result of ``compute_vulnerability``, with one row for each target or contrast of class scores."""

    contributions: Matrix  # (n_objectives, n_directions)
    first_outputs: Matrix  # (n_objectives, n_rows): the outputs on the first rows, without an attack
    movable: Indices  # the features that can change


def _make_objectives(model: UnwrappedModel, n_outputs: int) -> Matrix:
    """Return the weights of each target, of the second score minus the first, or of each minus the mean."""
    identity = np.eye(n_outputs)
    if not model.is_classifier:
        return identity
    return identity[1:] - identity[:1] if len(model.get_classes()) == 2 else identity - 1 / n_outputs


def _sum_additive_contributions(problem: AdditiveProblem, objectives: Matrix, epsilon: Any, X: Any) -> Matrix:
    return problem.search(X, np.max(epsilon)).sum_contributions(objectives, epsilon)


def compute_vulnerability(model: UnwrappedModel, X: Any, config: AttackConfig) -> Vulnerability:
    """Compute ``vulnerability``, with what ``VulnerabilityDisplay`` needs to show it."""

    def evaluate_affine(affine: AffineModel) -> Vulnerability:
        objectives = _make_objectives(model, affine.n_outputs)
        contributions = affine.compute_contributions(objectives, config.epsilon)
        outputs = affine.compute_outputs(take_rows(get_first_rows(affine.inputs), slice(_N_SCALE_ROWS)))
        return Vulnerability(contributions, objectives @ outputs.T, affine.threat.movable)

    def evaluate_additive(problem: AdditiveProblem) -> Vulnerability:
        table = to_table(X)
        outputs = problem.compute_outputs(take_rows(get_first_rows(table), slice(_N_SCALE_ROWS)))
        objectives = _make_objectives(model, outputs.shape[1])
        total, n_rows = sum_row_batches(
            table, partial(_sum_additive_contributions, problem, objectives, config.epsilon)
        )
        return Vulnerability(total / n_rows, objectives @ outputs.T, problem.boxes.columns)

    return dispatch_model(model, X, config, evaluate_affine, evaluate_additive)
