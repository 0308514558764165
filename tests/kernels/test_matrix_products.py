"""The folds as matrix products, against the fused kernels and against literal refits."""

import gc
from dataclasses import fields, replace

import array_api_strict as xp
import numpy as np
import pytest
import reference
from reference import assert_equals_refits, make_data, make_random_covariance
from sklearn.model_selection import LeaveOneGroupOut

from fastadv import TwoStageRegressorCV, cv_path
from fastadv._backend import interpolation, matrix_products, numpy_backend
from fastadv._backend.numpy_backend import NumpyBackend, get_kernels
from fastadv._backend.protocol import FoldRoute
from fastadv._two_stage.cross_validation import downdate
from fastadv._two_stage.solvers.l2 import L2Solution

DEVICE = xp.Device("device1")  # reading one of its arrays on the host raises
PENALTIES = [1e-3, 3.0, 300.0]
EPSILONS = [0, 0.05, 0.5, 30]  # the last gives the constant model
ATTRIBUTES = ["loss", "std_error", "clean_loss", "predictions", "coef_norms", "shrinkages"]


def force_route(monkeypatch, route):
    """Take ``route`` wherever it applies, however small the problem is."""

    def choose_route(self, candidates, n_rows, fold_size, is_attacked, node_sum_fraction):
        return FoldRoute.KERNELS if is_attacked and route is FoldRoute.PRODUCTS else route

    monkeypatch.setattr(NumpyBackend, "choose_fold_route", choose_route)


def make_targets(n_rows, n_features, n_targets, decay=0.0):
    """Return X, whose column scales fall like index^−decay, and targets with different noise levels."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features)) * np.arange(1, n_features + 1) ** -decay
    signal = X @ rng.normal(size=(n_features, n_targets))
    return X, signal / signal.std(axis=0) + rng.normal(size=signal.shape) * np.geomspace(0.1, 5, n_targets)


def assert_same_paths(path, expected):
    for name in ATTRIBUTES:
        values = getattr(expected, name)
        atol = 1e-9 * np.abs(values).max() if name == "predictions" else 0
        np.testing.assert_allclose(getattr(path, name), values, rtol=1e-9, atol=atol, err_msg=name)


def move_to_device(batch):
    arrays = {entry.name: getattr(batch, entry.name) for entry in fields(batch)}
    arrays = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    return replace(batch, **{name: xp.asarray(array, device=DEVICE) for name, array in arrays.items()})


def move_to_host(array):
    return np.asarray(array.to_device(xp.Device("CPU_DEVICE")))


@pytest.mark.parametrize("route", [FoldRoute.PRODUCTS, FoldRoute.INTERPOLATION])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((70, 40), {}),
        ((70, 40), {"covariance": "identity", "fit_intercept": False}),
        ((70, 40), {"sample_weight": np.geomspace(0.1, 10, 70)}),
        ((40, 90), {}),
        ((40, 90), {"noise_var": 0.0}),
    ],
)
def test_route_matches_refits(monkeypatch, no_refits, route, shape, options):
    force_route(monkeypatch, route)
    assert_equals_refits(*make_data(*shape), [1e-3, 30.0], [0, 0.2, 30], **options)


@pytest.mark.parametrize("shape", [(90, 12), (60, 100)])
@pytest.mark.parametrize("group_size", [3, 20])
def test_ridge_products_of_groups_match_refits(monkeypatch, no_refits, shape, group_size):
    force_route(monkeypatch, FoldRoute.PRODUCTS)
    monkeypatch.setattr(get_kernels(), "evaluate_ridge_folds", lambda *_: pytest.fail("the kernel ran"))
    X, Y = make_targets(*shape, 2)
    groups = np.arange(len(X)) // group_size
    weight = np.geomspace(0.3, 3, len(X))
    path = cv_path(X, Y, PENALTIES, [0], groups=groups, sample_weight=weight)
    splits = list(LeaveOneGroupOut().split(X, groups=groups))
    for target, y in enumerate(Y.T):
        expected = reference.refits(X, y, PENALTIES, [0], splits=splits, sample_weight=weight)
        np.testing.assert_allclose(path.loss[target], expected["loss"], rtol=1e-9)


@pytest.mark.parametrize("decay", [0, 1.5])
def test_interpolation_matches_kernels(monkeypatch, each_instruction_set, each_blocking, decay):
    X, Y = make_targets(500, 150, 3, decay)
    force_route(monkeypatch, FoldRoute.KERNELS)
    expected = cv_path(X, Y, PENALTIES, EPSILONS, per_sample=True)
    force_route(monkeypatch, FoldRoute.INTERPOLATION)
    assert_same_paths(cv_path(X, Y, PENALTIES, EPSILONS, per_sample=True), expected)


def test_folds_on_both_sides_of_epsilon_max_match_kernels(monkeypatch):
    X, y = make_data(60, 20)
    epsilons = np.linspace(0.9, 1.6, 40)
    force_route(monkeypatch, FoldRoute.KERNELS)
    expected = cv_path(X, y, [1.0, 30.0], epsilons, per_sample=True)
    is_constant = expected.coef_norms == 0
    assert (is_constant.any(axis=0) & ~is_constant.all(axis=0)).any()
    force_route(monkeypatch, FoldRoute.INTERPOLATION)
    path = cv_path(X, y, [1.0, 30.0], epsilons, per_sample=True)
    np.testing.assert_array_equal(path.coef_norms == 0, is_constant)
    np.testing.assert_allclose(path.coef_norms, expected.coef_norms, atol=1e-10)
    np.testing.assert_allclose(path.loss, expected.loss, rtol=1e-10)


def test_tables_are_freed_without_a_garbage_collection():
    gc.collect()
    gc.disable()
    try:
        cv_path(*make_data(60, 5), PENALTIES, EPSILONS)
        assert not any(type(instance) is L2Solution for instance in gc.get_objects())
    finally:
        gc.enable()


def test_series_accepts_nearly_all_folds_of_tall_data(monkeypatch):
    rejected_counts = []
    evaluate = get_kernels().evaluate_l2_folds

    def count_folds(batch, candidates, residuals, row_results):
        rejected_counts.append(residuals.size)
        return evaluate(batch, candidates, residuals, row_results)

    force_route(monkeypatch, FoldRoute.INTERPOLATION)
    monkeypatch.setattr(get_kernels(), "evaluate_l2_folds", count_folds)
    path = cv_path(*make_targets(1000, 60, 4, 0.5), PENALTIES, EPSILONS[1:], per_sample=True)
    assert sum(rejected_counts) < 0.01 * path.predictions.size


def test_kernels_take_the_folds_that_a_short_series_rejects(monkeypatch, no_refits):
    force_route(monkeypatch, FoldRoute.INTERPOLATION)
    monkeypatch.setattr(matrix_products, "_MAX_TERMS", 2)
    monkeypatch.setattr(numpy_backend, "_RETRY_TERM_COUNT", 4)
    assert_equals_refits(*make_data(60, 30), [1.0], [0.1, 0.6])


@pytest.mark.parametrize("route", [FoldRoute.PRODUCTS, FoldRoute.INTERPOLATION])
def test_outliers_are_refitted_on_every_route(monkeypatch, route):
    force_route(monkeypatch, route)
    X, y = make_data(60, 25)
    X[3] *= 1e5
    y[7] = 1e7
    assert_equals_refits(X, y, [1.0], [0, 0.2], rtol=1e-8)


@pytest.mark.filterwarnings("ignore:epsilon=")
def test_many_targets_take_the_interpolation_route_and_tune_as_with_kernels(monkeypatch):
    X, Y = make_targets(900, 300, 40)
    calls = []
    add_node_sums = downdate.FoldBatch.add_node_sums
    monkeypatch.setattr(
        downdate.FoldBatch,
        "add_node_sums",
        lambda *args, **kwargs: calls.append(1) or add_node_sums(*args, **kwargs),
    )
    model = TwoStageRegressorCV(0.1).fit(X, Y)
    assert calls
    force_route(monkeypatch, FoldRoute.KERNELS)
    expected = TwoStageRegressorCV(0.1).fit(X, Y)
    np.testing.assert_array_equal(model.ridge_alpha_, expected.ridge_alpha_)
    np.testing.assert_allclose(model.best_loss_, expected.best_loss_, rtol=1e-10)


@pytest.mark.parametrize(
    "eigenvalues", [np.geomspace(1, 15, 400), np.geomspace(1e-6, 1e3, 900), np.ones(50), np.array([2.0])]
)
def test_node_sums_reproduce_rational_functions_entrywise(eigenvalues):
    spectrum = interpolation.SpectrumInterpolation(eigenvalues)
    node_sums = spectrum.compute_node_sums(np.eye(len(eigenvalues)), eigenvalues[None])
    penalties = np.geomspace(1e-12, 1e9, 43)[:, None]
    interpolated = penalties / (spectrum.nodes + penalties) @ node_sums.cross[0]
    np.testing.assert_allclose(interpolated, penalties / (eigenvalues + penalties), rtol=1e-10)


@pytest.mark.parametrize(
    ("unlabeled", "options"),
    [
        (0, {}),
        (0, {"sample_weight": np.geomspace(0.3, 3, 600)}),
        (100, {}),
        (100, {"covariance": "identity"}),
        (0, {"covariance": make_random_covariance(8, rank=6)}),
        (0, {"threat": np.arange(8) / 4}),
        (100, {"threat": np.random.default_rng(0).normal(size=(3, 8))}),
    ],
)
def test_array_api_series_matches_kernels_on_another_device(monkeypatch, unlabeled, options):
    evaluate = NumpyBackend.evaluate_l2_folds
    accepted = []

    def compare_with_series(self, rows, ridge, batch, candidates, row_results):
        expected = np.empty((3, len(ridge.penalties), rows.row_ids.size))
        sums = evaluate(self, rows, ridge, batch, candidates, expected)
        residuals = matrix_products.compute_ridge_residuals(xp, move_to_device(rows), ridge)
        series = matrix_products.make_l2_series(candidates).to_device(xp, DEVICE)
        batch = move_to_device(batch)
        terms = matrix_products.compute_series_terms(xp, batch, series, candidates.influence_indices)
        results = matrix_products.solve_series_roots(xp, batch, series, terms, residuals)
        results = np.array(list(map(move_to_host, results)))
        is_accepted = ~np.isnan(results[1])
        accepted.extend(is_accepted.ravel())
        np.testing.assert_allclose(results[0, is_accepted], expected[0, is_accepted], rtol=1e-9, atol=1e-10)
        np.testing.assert_allclose(results[1:, is_accepted], expected[1:, is_accepted], rtol=1e-9)
        return sums

    monkeypatch.setattr(NumpyBackend, "evaluate_l2_folds", compare_with_series)
    cv_path(*make_data(600, 8, unlabeled=unlabeled), PENALTIES, EPSILONS[1:], **options)
    assert np.mean(accepted) > 0.95


def test_array_api_ridge_folds_of_groups_match_kernels_on_another_device(monkeypatch):
    errors = []

    def compare_with_products(self, batch, candidates, out):
        expected = np.empty((len(candidates.penalties), batch.row_ids.size))
        sums = get_kernels().evaluate_ridge_folds(batch, candidates, expected)
        residuals = matrix_products.compute_ridge_residuals(xp, move_to_device(batch), candidates)
        errors.append(np.abs(move_to_host(residuals) - expected).max())
        return sums

    monkeypatch.setattr(NumpyBackend, "evaluate_ridge_folds", compare_with_products)
    cv_path(*make_targets(200, 30, 2), PENALTIES, [0], groups=np.arange(200) % 9)
    assert max(errors) < 1e-10
