"""The choice between downdates and refits for the held-out losses of two-stage models."""

from dataclasses import replace

import numpy as np

from fastadv._data.device import is_on_device
from fastadv._data.inputs import check_in_memory
from fastadv._model_selection.splits import SplitStrategy, make_fold_assignment, make_label_count_error
from fastadv._two_stage.cross_validation.device import DeviceDowndateEvaluator
from fastadv._two_stage.cross_validation.downdate import DowndateEvaluator
from fastadv._two_stage.cross_validation.groups import TYPICAL_ATTACKED_CANDIDATES, GroupPartition
from fastadv._two_stage.cross_validation.refit import RefitEvaluator
from fastadv._two_stage.cross_validation.scoring import CVEvaluator
from fastadv._two_stage.problem import Problem
from fastadv._two_stage.solvers.l2 import IsotropicL2Solver


def _make_refit_evaluator(
    problem: Problem, splitting: SplitStrategy, method: str, per_sample: bool
) -> RefitEvaluator:
    if is_on_device(problem.rows):
        rows = problem.rows.copy_split_inputs(needs_labels=not isinstance(splitting.cv, int | None))
    else:
        rows = check_in_memory(problem.rows, "cv")
    splits = splitting.make_splits(rows)
    test_counts = np.bincount(np.concatenate(splits.tests), minlength=rows.shape[0])
    has_repeated_tests = test_counts[rows.has_label()].max() > 1
    if per_sample and has_repeated_tests:
        raise ValueError("per_sample needs a cv that holds each labeled row out at most once.")
    cluster_indices = splitting.groups
    if cluster_indices is None and has_repeated_tests:
        cluster_indices = np.arange(rows.shape[0])
    trains_on_complements = all(train is None for train in splits.trains)
    is_partition = method != "refit" and test_counts.max() == 1 and trains_on_complements
    preprocess = splitting.get_preprocessor(splits)
    if preprocess is not None:
        problem = replace(problem, rows=check_in_memory(problem.rows, "cv"))
    return RefitEvaluator(problem, splits, is_partition, cluster_indices, preprocess)


def make_cv_evaluator(
    problem: Problem,
    splitting: SplitStrategy,
    method: str,
    per_sample: bool = False,
    attacked_per_target: int = TYPICAL_ATTACKED_CANDIDATES,
) -> CVEvaluator:
    """Create the fastest evaluator of ``splitting`` that ``method`` allows.

    With ``per_sample``, raise a ValueError if a labeled row is tested more than once.
    ``attacked_per_target`` estimates how many candidates of positive radius each target will evaluate.
    """
    solver = problem.solver
    n_labeled = problem.decomposition.n_labeled
    if n_labeled < 2:
        raise make_label_count_error(n_labeled, 2, "held-out errors")
    if problem.rows.is_distributed and not splitting.is_leave_one_out:
        return RefitEvaluator(problem, make_fold_assignment(splitting, problem.rows, n_labeled))
    if splitting.cv is not None or method == "refit" or splitting.refits_steps:
        return _make_refit_evaluator(problem, splitting, method, per_sample)
    if splitting.groups is None:
        if method == "shortcut" and isinstance(solver, IsotropicL2Solver):
            solver = solver.linearize()
        return (DeviceDowndateEvaluator if is_on_device(problem.rows) else DowndateEvaluator)(problem, solver)
    rows = check_in_memory(problem.rows, "groups")
    n_attacked = attacked_per_target * len(problem.targets)
    groups = GroupPartition.from_groups(problem, rows, splitting.groups, n_attacked)
    if groups.row_id_tables:
        return DowndateEvaluator(problem, solver, groups)
    return _make_refit_evaluator(problem, splitting, method, per_sample)
