"""Cross-validation by downdates, against refitting each fold and against leave-one-out."""

import numpy as np
from measurement import Comparison, choose_size, measure_time, register_case
from numpy.testing import assert_allclose
from references import time_two_stage
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from workloads import EPSILON, load_real_table, make_correlated_table, make_penalty_grid

from fastadv import cv_path


@register_case("refit", ["l2", "linf"])
def compare_with_naive_leave_one_out(kind):
    if kind == "l2":
        shape, n_penalties, epsilon, norm = (5000, 100), 50, EPSILON, 2
    else:
        shape, n_penalties, epsilon, norm = (1000, 50), 5, 0.02, np.inf
    X, y = make_correlated_table(*choose_size(shape, (100, 20)))
    arguments = X, y, make_penalty_grid(len(y), n_penalties), [epsilon]
    seconds, exact = measure_time(cv_path, *arguments, norm=norm)
    refit_seconds, refit = measure_time(cv_path, *arguments, norm=norm, method="refit")
    assert_allclose(exact.loss, refit.loss, rtol=1e-9)
    task = f"Leave-one-out, {'ℓ₂' if norm == 2 else 'ℓ∞'}, {n_penalties} penalties"
    yield Comparison("synthetic", X.shape, task, seconds, 'method="refit"', refit_seconds)


@register_case("refit/ten_folds")
def compare_with_grid_search():
    X, y = make_correlated_table(*choose_size((20_000, 100), (200, 10)))
    penalties = make_penalty_grid(len(y), choose_size(50, 5))
    seconds, model = time_two_stage(X, y, epsilon=0, ridge_alphas=penalties, cv=10)
    search = GridSearchCV(Ridge(), {"alpha": penalties}, scoring="neg_mean_squared_error", cv=10)
    search_seconds = measure_time(search.fit, X, y).seconds
    assert_allclose(model.cv_loss_, -search.cv_results_["mean_test_score"], rtol=1e-8)
    task = f"Ten folds, ε = 0, {len(penalties)} penalties"
    yield Comparison("synthetic", X.shape, task, seconds, "GridSearchCV over Ridge", search_seconds)


@register_case("groups", ["diamonds", "ames"])
def compare_groups_with_leave_one_out(name):
    X, y = load_real_table(name)
    row_seconds = time_two_stage(X, y, epsilon=EPSILON).seconds
    for group_size in 6, 40, 400:
        seconds = time_two_stage(X, y, np.arange(len(y)) // group_size, epsilon=EPSILON).seconds
        task = f"Groups of {group_size} rows"
        yield Comparison(name, X.shape, task, seconds, "leave-one-out", row_seconds, target=1 / 10)
