"""The time to tune `TwoStageRegressorCV` for one target, against peers that solve only the clean problem."""

import os
from functools import cache
from pathlib import Path

import numpy as np
from measurement import SETTINGS, Comparison, SkipCase, choose_size, measure_time, register_case, run_child
from numpy.testing import assert_allclose
from references import time_ridge_cv, time_two_stage
from scipy.stats import gmean
from sklearn.linear_model import LassoCV
from workloads import (
    REAL_TABLES,
    compute_radius,
    hide_half_of_labels,
    load_gene_table,
    load_real_table,
    make_correlated_table,
    make_factor_table,
    make_penalty_grid,
)

from fastadv import cv_path

BASIC_TASKS = ["All labeled", "Half unlabeled"]
ALL_TASKS = [*BASIC_TASKS, "Radii", "Directions", "Given covariance", "No arguments"]
# These tables are timed on ALL_TASKS, and the others on BASIC_TASKS.
MAIN_TABLES = ["flights", "diamonds", "grants", "ames", "pd_speech"]
TARGETS = {("grants", "Radii"): 1, ("grants", "Given covariance"): 1}
# Python's overhead dominates the tables on which RidgeCV is faster than this.
MIN_RIDGE_CV_SECONDS = 0.05
# The automatic search may end this many standard errors above the best of 50 penalties.
MAX_SEARCH_EXCESS = 0.1


def make_task(X, y, task):
    """Return the labels and the estimator's options for `task`, one of ALL_TASKS."""
    rng = np.random.default_rng(0)
    n_features = X.shape[1]
    options = {} if task == "No arguments" else {"epsilon": compute_radius(X, y)}
    if task == "Radii":
        options["threat"] = rng.uniform(0.5, 1.5, n_features)
    elif task == "Directions":
        options["threat"] = rng.normal(size=(8, n_features)) / np.sqrt(n_features)
    elif task == "Given covariance":
        options["covariance"] = np.cov(X.T) + 0.01 * np.eye(n_features)
    return hide_half_of_labels(y) if task == "Half unlabeled" else y, options


@cache
def time_peer(name):
    """Return the time of `RidgeCV` on the table `name`, after comparing its leave-one-out error with ours."""
    X, y = load_real_table(name)
    seconds, peer = time_ridge_cv(X, y)
    assert_allclose(cv_path(X, y, [peer.alpha_], [0]).loss.item(), -peer.best_score_, rtol=1e-6)
    return seconds


@cache
def time_task(name, task):
    """Return the time of `TwoStageRegressorCV` for `task` on the table `name`."""
    X, y = load_real_table(name)
    labels, options = make_task(X, y, task)
    return time_two_stage(X, labels, **options).seconds


@register_case("real", REAL_TABLES)
def compare_on_real_table(name):
    shape = load_real_table(name)[0].shape
    for task in ALL_TASKS if name in MAIN_TABLES else BASIC_TASKS:
        target = TARGETS.get((name, task))
        yield Comparison(name, shape, task, time_task(name, task), "RidgeCV", time_peer(name), target)


@register_case("baseline")
def compare_with_baseline_checkout():
    directory = SETTINGS.baseline_directory
    if directory is None:
        raise SkipCase("--baseline was not given")
    names = [name for name in REAL_TABLES if time_peer(name) > MIN_RIDGE_CV_SECONDS]
    baseline = run_child("time_tables", names, environment=os.environ | {"PYTHONPATH": str(directory)})
    assert Path(baseline["path"]).is_relative_to(directory), f"the baseline imported {baseline['path']}"
    seconds = gmean([[time_task(name, task) for task in BASIC_TASKS] for name in names])
    baseline_seconds = gmean(list(baseline["seconds"].values()))
    data = f"geometric mean of {len(names)} tables"
    for task, value, reference_value in zip(BASIC_TASKS, seconds, baseline_seconds, strict=True):
        yield Comparison(data, (), task, value, "the baseline checkout", reference_value, target=1.3)


@register_case("search", ["diamonds", "lending_club", "ames", "pd_speech"])
def compare_search_with_full_grid(name):
    X, y = load_real_table(name)
    labels, options = make_task(X, y, "Half unlabeled")
    seconds, model = time_two_stage(X, labels, **options)
    grid_seconds, grid = time_two_stage(X, labels, ridge_alphas=make_penalty_grid(len(y)), **options)
    assert (
        model.best_loss_ <= grid.best_loss_ + MAX_SEARCH_EXCESS * grid.cv_std_error_[grid.cv_loss_.argmin()]
    )
    yield Comparison(name, X.shape, "Half unlabeled", seconds, "50 given penalties", grid_seconds)


@register_case("weak_signal", ["Fertility", "synthetic", "independent"])
def compare_on_weak_signal(name):
    if name == "synthetic":  # R² is about 1%
        X, y = make_correlated_table(choose_size(100_000, 5000), 50, noise_std=10)
    elif name == "independent":  # R² is about 0.04%
        rng = np.random.default_rng(0)
        X = rng.normal(size=(choose_size(200_000, 5000), 20))
        y = X @ rng.normal(size=20) * 0.02 / np.sqrt(20) + rng.normal(size=len(X))
    else:
        X, y = load_real_table(name)
    peer_seconds = time_peer(name) if name in REAL_TABLES else time_ridge_cv(X, y).seconds
    seconds = time_two_stage(X, y).seconds
    yield Comparison(name, X.shape, "No arguments", seconds, "RidgeCV", peer_seconds, target=3)


@register_case("wide", ["NCI60", "synthetic"])
def compare_on_wide_table(name):
    X, y = load_gene_table() if name == "NCI60" else make_factor_table(200, choose_size(20_000, 1000))
    peer_seconds = time_ridge_cv(X, y).seconds
    tasks = {task: make_task(X, y, task) for task in BASIC_TASKS}
    radii = np.random.default_rng(0).uniform(0.2, 1, X.shape[1]) * X.std(axis=0)
    tasks["Radii"] = y, {"epsilon": compute_radius(X, y, radii=radii), "threat": radii}
    for task, (labels, options) in tasks.items():
        yield Comparison(
            name, X.shape, task, time_two_stage(X, labels, **options).seconds, "RidgeCV", peer_seconds
        )


@register_case("linf", ["diamonds", "ames", "NCI60"])
def compare_linf_with_lasso(name):
    X, y = load_gene_table() if name == "NCI60" else load_real_table(name)
    seconds = time_two_stage(X, y, epsilon=compute_radius(X, y, np.inf), norm=np.inf).seconds
    yield Comparison(
        name, X.shape, "ℓ∞ threat", seconds, "LassoCV", measure_time(LassoCV().fit, X, y).seconds
    )
