"""``AdversarialRegressorCV`` against literal refits."""

import pickle

import numpy as np
import pytest
from adversarial_reference import get_threat_matrix, make_regression_data
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, TimeSeriesSplit, cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastadv import AdversarialRegressor, AdversarialRegressorCV, LabeledKFold
from fastadv._estimators import adversarial_cv

PENALTIES, RADII = [10.0, 0.0, 100.0], [0.1, 0.0, 0.02]


def make_grid_model(**options):
    return AdversarialRegressorCV(0.05, PENALTIES, train_epsilons=RADII, **options)


def compute_refit_losses(model, X, y, weight, splits):
    """Sum each row's weighted loss at each candidate, and its weight, over the folds that test it."""
    sums, tested_weight = np.zeros((3, 3, len(y))), np.zeros(len(y))
    for train, test in splits:
        test = test[~np.isnan(y[test])]
        tested_weight[test] += weight[test]
        for row, column in np.ndindex(3, 3):
            fit = AdversarialRegressor(RADII[column], ridge_alpha=PENALTIES[row])
            fit.set_params(norm=model.norm, threat=model.threat).fit(X[train], y[train], weight[train])
            max_shift = 0.05 * np.linalg.norm(
                get_threat_matrix(fit, X) @ fit.coef_, 2 if fit.norm == 2 else 1
            )
            sums[row, column, test] += (
                weight[test] * (np.abs(y[test] - fit.predict(X[test])) + max_shift) ** 2
            )
    return sums, tested_weight


@pytest.mark.filterwarnings("ignore:epsilon=.* leaves the constant model")  # some checks fit pure noise
@parametrize_with_checks([AdversarialRegressorCV(0.1, [1.0, 10.0], train_epsilons=[0.1], cv=3)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", [(60, 8), (30, 210), (2400, 8)])
@pytest.mark.parametrize("threat", ["ball", "box", "fixed", "directions"])
def test_losses_and_final_fit_match_refits(shape, threat):
    (X, y), weight = make_regression_data(*shape), np.linspace(0.5, 2, shape[0])
    y[::7] = np.nan
    options = {
        "box": {"norm": np.inf},
        "fixed": {"norm": np.inf, "threat": np.arange(shape[1]).clip(0, 2) / 2},
        "directions": {"threat": X[:2] / np.sqrt(shape[1])},
    }.get(threat, {})
    model = make_grid_model(cv=3, **options).fit(X, y, weight)
    sums, tested_weight = compute_refit_losses(model, X, y, weight, LabeledKFold(3).split(X, y))
    assert_allclose(model.cv_loss_, sums.sum(-1) / tested_weight.sum(), rtol=2e-3)
    assert model.best_loss_ == model.cv_loss_.min()
    assert (
        model.best_loss_
        == model.cv_loss_[PENALTIES.index(model.ridge_alpha_), RADII.index(model.train_epsilon_)]
    )
    final = AdversarialRegressor(model.train_epsilon_, ridge_alpha=model.ridge_alpha_, **options)
    assert_allclose(model.coef_, final.fit(X, y, weight).coef_, atol=1e-12)


@pytest.mark.parametrize(
    "cv", [KFold(4), TimeSeriesSplit(3), RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)]
)
def test_splitters_match_refits(cv):
    X, y = make_regression_data(60, 5)
    y[::7] = np.nan
    model = make_grid_model(cv=cv, tol=1e-12).fit(X, y)
    sums, tested_weight = compute_refit_losses(model, X, y, np.ones(60), cv.split(X))
    losses = sums[..., tested_weight > 0] / tested_weight[tested_weight > 0]
    assert_allclose(model.cv_loss_, losses.mean(-1), rtol=1e-5)
    assert_allclose(model.cv_std_error_, losses.std(-1, ddof=1) / np.sqrt(losses.shape[-1]), rtol=1e-4)


def test_clean_loss_is_the_held_out_squared_error():
    X, y = make_regression_data(60, 5)
    model = make_grid_model(tol=1e-12).fit(X, y)
    chosen = AdversarialRegressor(model.train_epsilon_, ridge_alpha=model.ridge_alpha_)
    assert_allclose(model.clean_loss_, np.mean((y - cross_val_predict(chosen, X, y)) ** 2), rtol=1e-5)


def test_groups_define_the_folds_and_the_standard_error():
    (X, y), groups = make_regression_data(60, 5), np.arange(60) // 6
    model = make_grid_model(cv=3, tol=1e-12).fit(X, y, groups=groups)
    sums, _ = compute_refit_losses(model, X, y, np.ones(60), GroupKFold(3).split(X, y, groups))
    means = sums.reshape(3, 3, 10, 6).mean(-1)
    assert_allclose(model.cv_loss_, means.mean(-1), rtol=1e-5)
    assert_allclose(model.cv_std_error_, means.std(-1, ddof=1) / np.sqrt(10), rtol=1e-4)


def test_sparse_parallel_standardized_fit_matches_scaled_fit(monkeypatch):
    X, y = make_regression_data(80, 6)
    X *= (X > 0) * np.geomspace(0.1, 10, 6)
    scaled = make_grid_model(threat=1 / X.std(0), tol=1e-12).fit(X / X.std(0), y)
    monkeypatch.setattr(adversarial_cv, "_MIN_PARALLEL_WORK", 0)
    model = make_grid_model(standardize=True, tol=1e-12, n_threads=2).fit(sparse.csr_array(X), y)
    assert_allclose(model.cv_loss_, scaled.cv_loss_, rtol=1e-5)


def test_targets_are_tuned_independently_and_reproducibly():
    X, y = make_regression_data(60, 5)
    Y = np.column_stack([y, np.where(np.arange(60) % 5, X[:, 0] + np.sin(np.arange(60)), np.nan)])
    model = AdversarialRegressorCV(0.05, cv=2).fit(X, Y)
    for target in range(2):
        single_target = clone(model).fit(X, Y[:, target])
        for name in ("ridge_alphas_", "train_epsilons_", "cv_loss_", "cv_std_error_", "epsilon_", "coef_"):
            expected = np.atleast_1d(getattr(single_target, name))
            padded = np.atleast_1d(getattr(model, name)[target])
            widths = [(0, full - length) for full, length in zip(padded.shape, expected.shape, strict=True)]
            assert_allclose(padded, np.pad(expected, widths, "edge"), atol=1e-9)
    again = AdversarialRegressor(model.train_epsilon_, ridge_alpha=model.ridge_alpha_).fit(X, Y)
    assert_allclose(again.coef_, model.coef_)
    assert b"fastadv._" not in pickle.dumps(model)


@pytest.mark.parametrize(("epsilon", "norm"), [(0, 2), (0.3, 2), (0.005, np.inf), (0.1, np.inf)])
def test_automatic_grid_is_as_good_as_a_fine_one_in_any_units(diabetes, epsilon, norm):
    X, y = (part[:80] for part in diabetes)
    model = AdversarialRegressorCV(1e6 * epsilon, norm=norm, cv=2).fit(1e6 * X, y)
    grids = {"ridge_alphas": np.geomspace(0.1, 300, 8), "train_epsilons": np.geomspace(0.003, 1, 12)}
    assert (
        model.best_loss_
        < 1.02 * AdversarialRegressorCV(epsilon, norm=norm, cv=2, **grids).fit(X, y).best_loss_
    )


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_y_whose_loss_overflows_or_underflows_raises_value_error(scale):
    X, y = make_regression_data(20, 3)
    with pytest.raises(ValueError, match="y varies on a scale beyond"):
        AdversarialRegressorCV(0.1).fit(X, y * scale)


def test_unconverged_folds_warn():
    with pytest.warns(ConvergenceWarning) as caught:
        make_grid_model(max_iter=1).fit(*make_regression_data(60, 8))
    assert "A fold's fit" in str(caught[0].message)


@pytest.mark.parametrize(
    "option", [{"ridge_alphas": [-1]}, {"train_epsilons": []}, {"cv": 1}, {"cv": 99}, {"epsilon": None}]
)
def test_error_names_the_invalid_parameter(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make_grid_model().set_params(**option).fit(*make_regression_data(20, 3))


@pytest.mark.parametrize("shape", [(60, 8), (20, 40)])
@pytest.mark.parametrize("kind", ["ball", "radii", "directions"])
@pytest.mark.slow
def test_sparse_input_gets_the_same_automatic_grid(shape, kind):
    rng = np.random.default_rng(0)
    # a large mean, and too sparse to be centered explicitly
    X = rng.uniform(1, 2, shape) * (rng.random(shape) < 0.7)
    y = X[:, :3].sum(axis=1) + 0.1 * rng.normal(size=len(X))
    threat = {"ball": None, "radii": np.arange(shape[1]) % 3, "directions": rng.normal(size=(2, shape[1]))}
    model = AdversarialRegressorCV(0.02, threat=threat[kind], cv=2, tol=1e-10)
    dense, from_sparse = clone(model).fit(X, y), model.fit(sparse.csr_array(X), y)
    assert_allclose(from_sparse.ridge_alphas_, dense.ridge_alphas_, rtol=1e-9)
    assert_allclose(from_sparse.train_epsilons_, dense.train_epsilons_, rtol=1e-6)
    assert_allclose(from_sparse.coef_, dense.coef_, atol=1e-4)


def test_constant_model_warning_names_the_given_epsilon():
    X = np.random.default_rng(0).normal(size=(40, 3))
    with pytest.warns(UserWarning, match="^epsilon=50 leaves the constant model"):
        AdversarialRegressorCV(50, [1.0], train_epsilons=[20]).fit(X, X[:, 0])
