"""The parameters that the two-stage estimators select, and their fitted attributes."""

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from reference import make_data
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import r2_score

from fastadv import TwoStageRegressor, TwoStageRegressorCV, cv_path

SHAPES = [(80, 6, 0), (40, 6, 50), (20, 45, 0), (20, 45, 10)]
SHARED_ATTRIBUTES = {"n_features_in_", "_data_checksum"}  # which have no axis of targets


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(80, 6), (20, 45)])
@pytest.mark.filterwarnings("ignore:The best penalty")
def test_zero_epsilon_equals_ridge(shape, intercept):
    X, y = make_data(*shape)
    weight, penalties = np.random.default_rng(0).uniform(0.5, 2, len(y)), np.geomspace(0.01, 1000, 20)
    pairs = [
        (TwoStageRegressor(0, 3.0, fit_intercept=intercept), Ridge(3.0, fit_intercept=intercept)),
        (
            TwoStageRegressorCV(0, penalties, fit_intercept=intercept),
            RidgeCV(penalties, fit_intercept=intercept),
        ),
    ]
    for model, ridge in pairs:
        model.fit(X, y, weight), ridge.fit(X, y, weight)
        assert_allclose(model.coef_, ridge.coef_, rtol=1e-8)
        assert_allclose(model.intercept_, ridge.intercept_, rtol=1e-8)
    assert model.ridge_alpha_ == ridge.alpha_
    assert_allclose(model.best_loss_, -ridge.best_score_ / weight.mean(), rtol=1e-8)


@pytest.mark.parametrize("covariance", ["empirical", "identity", "matrix"])
@pytest.mark.parametrize(("n", "d", "unlabeled"), [*SHAPES, (20, 45, 60)])
def test_fit_equals_the_reference(n, d, unlabeled, covariance):
    X, y = make_data(n, d, unlabeled=unlabeled)
    covariance = reference.make_random_covariance(d) if covariance == "matrix" else covariance
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    model = TwoStageRegressor(0.2, 2.0, covariance=covariance).fit(X, y, weight)
    (noise_var,) = reference.refits(X, y, [2.0], [0], sample_weight=weight)["noise_vars"]
    coef, intercept, alpha = reference.fit(X, y, weight, 2.0, 0.2, noise_var, covariance, True)
    clean, clean_intercept, _ = reference.fit(X, y, weight, 2.0, 0, 0, covariance, True)
    assert_allclose([model.coef_, model.clean_coef_], [coef, clean], rtol=1e-9)
    actual = model.intercept_, model.clean_intercept_, model.shrinkage_, model.noise_var_, model.n_labeled_
    assert_allclose(actual, [intercept, clean_intercept, alpha, noise_var, n], rtol=1e-9)
    assert_allclose(model.predict(X), X @ coef + intercept, rtol=1e-9)
    assert_allclose(
        model.score(X, y, weight), r2_score(y[:n], model.predict(X[:n]), sample_weight=weight[:n])
    )


@pytest.mark.parametrize("epsilon", [0.2, "auto"])
@pytest.mark.parametrize(("n", "d", "unlabeled"), SHAPES)
def test_cv_estimator_equals_untuned_fit_at_its_parameters(n, d, unlabeled, epsilon):
    X, y = make_data(n, d, unlabeled=unlabeled)
    model = TwoStageRegressorCV(epsilon).fit(X, y)
    untuned = TwoStageRegressor(model.epsilon_, model.ridge_alpha_, noise_var=model.noise_var_).fit(X, y)
    assert (untuned.coef_ == model.coef_).all() and untuned.intercept_ == model.intercept_
    refits = reference.refits(X, y, [model.ridge_alpha_], [model.epsilon_], noise_var=model.noise_var_)
    assert_allclose(
        [model.best_loss_, model.clean_loss_], [refits["loss"].item(), refits["clean_loss"].item()]
    )
    assert_allclose(model.cv_loss_, cv_path(X, y, model.ridge_alphas_, [model.epsilon_]).loss[:, 0])
    assert (np.diff(model.ridge_alphas_) > 0).all()


@pytest.mark.parametrize("epsilon", [0.2, "auto"])
@pytest.mark.parametrize(("x_scale", "y_scale"), [(1e-9, 1), (1e12, 1), (1, 1e-12), (3e-20, 7e20)])
@pytest.mark.parametrize(("n", "d", "unlabeled"), SHAPES)
def test_fit_is_equivariant_to_scaling(n, d, unlabeled, x_scale, y_scale, epsilon):
    X, y = make_data(n, d, unlabeled=unlabeled)
    model = TwoStageRegressorCV(epsilon).fit(X, y)
    scaled = TwoStageRegressorCV(epsilon if epsilon == "auto" else epsilon * x_scale).fit(
        X * x_scale, y * y_scale
    )
    assert_allclose(scaled.coef_, model.coef_ * y_scale / x_scale, rtol=1e-8)
    assert_allclose(
        [scaled.epsilon_ / x_scale, scaled.ridge_alpha_ / x_scale**2], [model.epsilon_, model.ridge_alpha_]
    )


def load_raw_datasets():
    cancer, wine = load_breast_cancer().data, load_wine().data
    return [
        load_diabetes(return_X_y=True, scaled=False),
        (cancer[:, 1:], cancer[:, 0]),
        (np.delete(cancer, 4, 1), cancer[:, 4]),
        (wine[:, 1:], wine[:, 0]),
    ]


@pytest.mark.parametrize(("X", "y"), load_raw_datasets())
def test_defaults_stay_close_to_ridge_on_raw_columns(X, y):
    errors = np.zeros(2)
    for test in np.array_split(np.random.default_rng(0).permutation(len(y)), 5):
        for k, model in enumerate([TwoStageRegressorCV(), RidgeCV(np.logspace(-8, 6, 60))]):
            model.fit(np.delete(X, test, 0), np.delete(y, test))
            errors[k] += np.sum((model.predict(X[test]) - y[test]) ** 2)
    assert errors[0] < 1.12 * errors[1]


@pytest.mark.parametrize("cost", [0.01, 0.05, 0.5])
@pytest.mark.parametrize("covariance", ["empirical", "identity"])
@pytest.mark.parametrize(
    ("X", "y"), [*load_raw_datasets(), make_data(3000, 8), make_data(60, 90, noise=0.1, unlabeled=20)]
)
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_auto_selects_the_largest_radius_within_budget(X, y, covariance, cost):
    model = TwoStageRegressorCV(max_clean_cost=cost, covariance=covariance).fit(X, y)
    best, labels = TwoStageRegressorCV(0).fit(X, y).best_loss_, y[~np.isnan(y)]
    constant = labels.var() * (len(labels) / (len(labels) - 1)) ** 2
    budget = best + cost * min(best, constant - best)
    assert model.epsilon_ > 0 and model.clean_loss_ <= budget
    same, larger = (
        TwoStageRegressorCV(model.epsilon_ * step, covariance=covariance).fit(X, y) for step in (1, 1.04)
    )
    assert_allclose(same.coef_, model.coef_)
    assert larger.clean_loss_ > budget or not model.coef_.any()


def test_auto_keeps_a_weak_signal():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 1))
    y = 0.2 * X[:, 0] + rng.normal(size=len(X))
    model, ridge = TwoStageRegressorCV().fit(X, y), TwoStageRegressorCV(0).fit(X, y)
    assert 0.94 < (y.var() - model.clean_loss_) / (y.var() - ridge.best_loss_) < 0.97


@pytest.mark.parametrize("estimator", [TwoStageRegressor, TwoStageRegressorCV])
def test_nearly_constant_models_warn_once(estimator):
    X, y = make_data(2000, 4)
    epsilon_max = TwoStageRegressor(0).fit(X, y).epsilon_max_
    with pytest.warns(UserWarning, match=r"constant model for target 0 \(and 2 more\)") as caught:
        estimator(0.985 * epsilon_max).fit(X, np.column_stack([y, -y, 2 * y]))
    assert len(caught) == 1 and caught[0].filename == __file__
    assert estimator(0.7 * epsilon_max).fit(X, y).score(X, y) > 0.1


def test_per_target_parameters_reproduce_the_tuned_model():
    X, y = make_data(80, 6, unlabeled=10)
    Y = np.column_stack([y, np.where(np.arange(90) % 3, y + 5 * X[:, 0], np.nan)])
    tuned = TwoStageRegressorCV().fit(X, Y)
    untuned = TwoStageRegressor(tuned.epsilon_, tuned.ridge_alpha_, noise_var=tuned.noise_var_).fit(X, Y)
    assert_allclose(untuned.coef_, tuned.coef_, rtol=1e-12)
    with pytest.raises(ValueError, match="ridge_alpha has 2 entries, but y has 1"):
        TwoStageRegressor(0.1, tuned.ridge_alpha_).fit(X, y)


@pytest.mark.parametrize(("X", "y"), load_raw_datasets())
@pytest.mark.parametrize("radius_fraction", [0.02, 0.3])
@pytest.mark.parametrize("case", ["ball", "unlabeled", "radii", "directions", "ℓ∞"])
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_search_loss_is_within_a_tenth_of_a_standard_error(X, y, radius_fraction, case):
    X, rng = (X - X.mean(0)) / X.std(0), np.random.default_rng(0)
    y = np.where(np.arange(len(y)) % 4, np.nan, y) if case == "unlabeled" else y
    options = {
        "radii": {"threat": rng.uniform(0, 2, X.shape[1])},
        "directions": {"threat": X[:3] - X[3:6]},
        "ℓ∞": {"norm": np.inf},
    }.get(case, {})
    epsilon = radius_fraction * TwoStageRegressor(0, **options).fit(X, y).epsilon_max_
    path = cv_path(X, y, np.logspace(-4, 6, 101), [epsilon], **options)
    model, best = TwoStageRegressorCV(epsilon, **options).fit(X, y), path.loss.argmin()
    assert model.best_loss_ < path.loss[best] + 0.1 * path.std_error[best] and len(model.cv_loss_) < 15


@pytest.mark.parametrize("radius_fraction", [0.5, 0.7])
@pytest.mark.parametrize("seed", range(4))
def test_search_escapes_a_plateau_of_constant_models(seed, radius_fraction):
    # With Σ = I, a large penalty has ε_max < ε. A few strong factors put the optimum far below ridge's.
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(120, 4))
    X = factors @ rng.normal(size=(4, 300)) + rng.normal(size=(120, 300))
    y = factors[:, 0] + rng.normal(size=120)
    epsilon = (
        radius_fraction * TwoStageRegressor(0, covariance="identity", noise_var=1.0).fit(X, y).epsilon_max_
    )
    path = cv_path(X, y, np.logspace(-2, 7, 73), [epsilon], covariance="identity")
    model, best = TwoStageRegressorCV(epsilon, covariance="identity").fit(X, y), path.loss.argmin()
    assert model.best_loss_ < path.loss[best] + 0.1 * path.std_error[best]


def test_covariance_frame_is_matched_by_its_labels():
    X, y = make_data(40, 4)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = TwoStageRegressor(0.3, covariance=frame[list("cdab")].cov()).fit(frame, y)
    assert_allclose(model.coef_, TwoStageRegressor(0.3, covariance=np.cov(X.T)).fit(X, y).coef_)


def test_auto_on_pure_noise_selects_the_constant_model():
    rng = np.random.default_rng(0)
    model = TwoStageRegressorCV().fit(rng.normal(size=(300, 5)), rng.normal(size=300))
    assert model.epsilon_ >= model.epsilon_max_ and not model.coef_.any()


@pytest.mark.parametrize("noise", [0, 1e-6, 1e-2, 1, 1e6])
@pytest.mark.parametrize("shape", [(100, 30), (30, 60)])
@pytest.mark.parametrize("epsilon", [0, 0.02])
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_automatic_grid_reaches_the_optimum(shape, noise, epsilon):
    X, y = make_data(*shape, noise=noise)
    best = cv_path(X, y, np.r_[0, np.logspace(-16, 16, 321)], [epsilon]).loss.min()
    assert TwoStageRegressorCV(epsilon).fit(X, y).best_loss_ <= best * 1.001 + 1e-24 * y.var()


@pytest.mark.parametrize(("noise", "grid"), [(1e6, [0.01, 0.1, 1]), (0, [1, 10, 100])])
def test_decreasing_loss_at_grid_edge_warns(noise, grid):
    with pytest.warns(UserWarning, match="edge of ridge_alphas"):
        TwoStageRegressorCV(0, grid).fit(*make_data(100, 30, noise=noise))


def test_flat_loss_at_grid_edge_does_not_warn():
    assert TwoStageRegressorCV(0, [1e-9, 1e6]).fit(*make_data(100, 5)).ridge_alpha_ == 1e-9


def test_constant_model_warns_and_ties_select_the_smallest_penalty():
    X, y = make_data(50, 4)
    grid = [10, 0.1, 1000, 1]
    epsilon_max = max(TwoStageRegressor(0, penalty).fit(X, y).epsilon_max_ for penalty in grid)
    with pytest.warns(UserWarning, match=f"an epsilon below {epsilon_max:.6g}") as caught:
        model = TwoStageRegressorCV(50, grid).fit(X, y)
    assert caught[0].filename == __file__
    assert model.ridge_alpha_ == 0.1 and list(model.ridge_alphas_) == grid
    assert not model.coef_.any() and model.shrinkage_ == np.inf
    assert_allclose(model.intercept_, y.mean())
    with pytest.warns(UserWarning, match="constant model"):
        TwoStageRegressor(model.epsilon_max_, 0.1).fit(X, y)
    with pytest.warns(UserWarning, match="nearly the constant model"):
        assert TwoStageRegressor(model.epsilon_max_ * 0.9999, 0.1).fit(X, y).coef_.all()


@pytest.mark.parametrize("shape", [(40, 5), (15, 60)])
def test_integer_weights_equal_repeated_rows_given_noise_var(shape):
    X, y = make_data(*shape, unlabeled=10)
    counts, model = np.random.default_rng(0).integers(0, 4, len(y)), TwoStageRegressor(0.2, noise_var=1.0)
    weighted = model.fit(X, y, counts).predict(X)
    assert_allclose(weighted, model.fit(X.repeat(counts, 0), y.repeat(counts)).predict(X), rtol=1e-10)


@pytest.mark.parametrize(
    "options", [{}, {"cv": 3}, {"covariance": "identity"}, {"epsilon": 0.1, "noise_var": 1.0}]
)
@pytest.mark.parametrize("shape", [(300, 40), (30, 50)])
def test_several_targets_equal_separate_fits(shape, options):
    X, _ = make_data(*shape)
    rng = np.random.default_rng(1)
    Y = X @ rng.normal(size=(shape[1], 4)) + rng.normal(size=(shape[0], 4)) * [0.1, 1, 3, 1]
    Y[::3, 1] = Y[::3, 3] = Y[:5, 2] = np.nan
    joint = TwoStageRegressorCV(**options).fit(X, Y)
    assert joint.predict(X).shape == Y.shape
    for target in range(4):
        single_target = TwoStageRegressorCV(**options).fit(X, Y[:, target])
        for name in vars(single_target).keys() - single_target.get_params().keys() - SHARED_ATTRIBUTES:
            actual, expected = getattr(joint, name)[target], getattr(single_target, name)
            if name in ("ridge_alphas_", "cv_loss_", "cv_std_error_"):
                expected = np.pad(expected, (0, len(actual) - len(expected)), "edge")
            assert_allclose(actual, expected, rtol=1e-7, err_msg=name)


def test_multi_target_cv_path_equals_separate_paths():
    X, y = make_data(30, 4, unlabeled=5)
    Y = np.column_stack([y, y**2, np.where(np.arange(35) % 2, y, np.nan)])
    joint = cv_path(X, Y, [1, 10], [0, 0.1, 0.2], per_sample=True)
    assert joint.predictions.shape == (3, 30, 2, 3)
    for target in range(3):
        single_target = cv_path(X, Y[:, target], [1, 10], [0, 0.1, 0.2], per_sample=True)
        labeled = ~np.isnan(Y[:30, target])
        assert_allclose(joint.loss[target], single_target.loss)
        assert_allclose(joint.predictions[target, labeled], single_target.predictions)
        assert np.isnan(joint.shrinkages[target, ~labeled]).all()
    assert TwoStageRegressor(0.1).fit(X, Y[:, :1]).coef_.shape == (1, 4)
