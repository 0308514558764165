"""The time to tune a penalty for each of many targets."""

import numpy as np
from measurement import Comparison, choose_size, measure_time, register_case
from numpy.testing import assert_allclose
from references import time_ridge_cv, time_two_stage
from sklearn.model_selection import LeaveOneGroupOut
from workloads import EPSILON, make_correlated_table, make_penalty_grid


@register_case("targets/leave_one_out")
def compare_with_ridge_cv():
    n_rows, n_features, n_targets = choose_size((3000, 1000, 1000), (300, 100, 30))
    X, Y = make_correlated_table(n_rows, n_features, n_targets)
    data = f"{n_targets:,} targets"
    peer_seconds, peer = time_ridge_cv(X, Y)

    seconds = time_two_stage(X, Y, epsilon=EPSILON).seconds
    yield Comparison(data, X.shape, "All labeled", seconds, "RidgeCV", peer_seconds, target=2)

    seconds, model = time_two_stage(X, Y, epsilon=0, ridge_alphas=peer.alphas)
    assert_allclose(model.best_loss_, -peer.best_score_, rtol=1e-8)
    yield Comparison(data, X.shape, "ε = 0, 50 given penalties", seconds, "RidgeCV", peer_seconds, target=2)


@register_case("targets/groups")
def compare_with_himalaya():
    from himalaya.kernel_ridge import KernelRidgeCV

    n_rows, n_features, n_targets = choose_size((1000, 2000, 1000), (100, 200, 30))
    X, Y = make_correlated_table(n_rows, n_features, n_targets)
    groups = np.arange(n_rows) * 10 // n_rows
    penalties = make_penalty_grid(n_rows, 20)
    splits = list(LeaveOneGroupOut().split(X, groups=groups))
    peer_seconds, peer = measure_time(KernelRidgeCV(penalties, fit_intercept=True, cv=splits).fit, X, Y)

    for epsilon, target in (0, 2), (EPSILON, 1):
        seconds, model = time_two_stage(X, Y, groups, epsilon=epsilon, ridge_alphas=penalties)
        if epsilon == 0:  # himalaya's score is the negative mean squared error
            assert_allclose(model.best_loss_, -peer.cv_scores_.ravel(), rtol=1e-6)
        task = f"Ten groups, ε = {epsilon:g}, 20 given penalties"
        reference = "himalaya's KernelRidgeCV"
        yield Comparison(f"{n_targets:,} targets", X.shape, task, seconds, reference, peer_seconds, target)
