"""The displays that cross-validate a tuned regressor again, against literal refits."""

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_data
from sklearn.base import clone
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastadv import (
    AdversarialClassifierCV,
    AdversarialRegressor,
    AdversarialRegressorCV,
    Move,
    RobustPipeline,
    TwoStageRegressor,
    TwoStageRegressorCV,
)
from fastadv.plot import CVCurveDisplay, TradeoffDisplay
from fastadv.plot._tuning import _TunedTarget

PENALTIES = [0.1, 30.0]
DISPLAYS = [CVCurveDisplay, TradeoffDisplay]


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def make_selection_pipeline(estimator):
    return make_pipeline(SelectKBest(f_regression, k=4), estimator)


def compute_refit_losses(estimator, X, y, epsilon):
    """Return each row's loss under attack, from a pipeline that was fitted without its fold."""
    losses = []
    for train, test in KFold(3).split(X):
        model = make_selection_pipeline(estimator).fit(X[train], y[train])
        max_change = epsilon * np.linalg.norm(model[-1].coef_)
        losses.extend((np.abs(y[test] - model.predict(X[test])) + max_change) ** 2)
    return losses


def get_line_data(display):
    return np.vstack([line.get_xydata() for line in display.ax_.lines])


@pytest.mark.filterwarnings("ignore:.*leaves the constant model")
def test_both_displays_select_columns_without_the_held_out_rows():
    X, y = make_data(30, 100)
    model = make_selection_pipeline(TwoStageRegressorCV(0.1, [0.1, 10, 1e6], cv=3)).fit(X, y)
    penalties = model[-1].ridge_alphas
    noise_vars = [
        np.mean(compute_refit_losses(TwoStageRegressor(0, penalty), X, y, 0)) for penalty in penalties
    ]
    estimators = [
        TwoStageRegressor(0.1, a, noise_var=var) for a, var in zip(penalties, noise_vars, strict=True)
    ]
    losses = np.array([compute_refit_losses(estimator, X, y, 0.1) for estimator in estimators])
    curve = CVCurveDisplay.from_estimator(model, X, y)
    assert_allclose(curve.loss, losses.mean(axis=1))
    assert_allclose(curve.std_error, losses.std(axis=1, ddof=1) / np.sqrt(30))
    assert curve.loss.min() > 1.2 * model[-1].best_loss_
    assert_allclose(
        TradeoffDisplay.from_estimator(model, X, y, [0, 0.1]).adversarial_loss[1], curve.loss.min()
    )


def test_stored_curve_after_selection_is_recomputed_or_labeled():
    X, y = make_data(30, 100)
    model = make_selection_pipeline(AdversarialRegressorCV(0.1, PENALTIES, train_epsilons=[0.2], cv=3)).fit(
        X, y
    )
    losses = [
        compute_refit_losses(AdversarialRegressor(0.2, ridge_alpha=each), X, y, 0.1) for each in PENALTIES
    ]
    assert_allclose(CVCurveDisplay.from_estimator(model, X, y).loss[:, 0], np.mean(losses, axis=1), rtol=3e-3)
    assert "too low if an earlier step read y" in CVCurveDisplay.from_estimator(model).ax_.get_ylabel()


@pytest.mark.parametrize("norm", [2, np.inf])
def test_adversarial_tradeoff_matches_search_at_each_epsilon(norm):
    X, y = make_data(40, 4, unlabeled=5)
    fit_options = {"sample_weight": np.linspace(1, 3, 45), "groups": np.arange(45) % 9}
    model = AdversarialRegressorCV(0.1, PENALTIES, train_epsilons=[0, 0.1, 0.3], norm=norm, cv=3)
    display = TradeoffDisplay.from_estimator(
        model.fit(X, y, **fit_options), X, y, [0, 0.1, 0.3], **fit_options
    )
    searches = [clone(model).set_params(epsilon=each).fit(X, y, **fit_options) for each in display.epsilons]
    assert_allclose(display.adversarial_loss, [each.best_loss_ for each in searches], rtol=3e-3)
    for clean_loss, search in zip(display.clean_loss, searches, strict=True):
        chosen = {"ridge_alphas": [search.ridge_alpha_], "train_epsilons": [search.train_epsilon_]}
        unattacked = clone(model).set_params(epsilon=0, **chosen).fit(X, y, **fit_options)
        assert clean_loss == pytest.approx(unattacked.best_loss_, rel=3e-3)


def test_classifier_tradeoff_matches_search_at_each_epsilon():
    X, y = make_data(60, 3)
    labels = np.where(y > np.median(y), "yes", "no")
    model = AdversarialClassifierCV(0.1, PENALTIES, train_epsilons=[0, 0.3], cv=3).fit(X, labels)
    display = TradeoffDisplay.from_estimator(model, X, labels, [0, 0.3])
    searches = [clone(model).set_params(epsilon=epsilon).fit(X, labels) for epsilon in display.epsilons]
    assert_allclose(display.adversarial_loss, [search.best_loss_ for search in searches], rtol=3e-3)
    assert_allclose(display.clean_loss, [search.clean_loss_ for search in searches], rtol=3e-3)
    assert display.ax_.get_ylabel() == "Held-out log-loss"


def test_classifier_curve_after_selection_is_recomputed():
    X, _ = make_data(40, 100)
    labels = np.arange(40) % 2
    model = make_selection_pipeline(AdversarialClassifierCV(0.1, PENALTIES, train_epsilons=[0.1], cv=3))
    display = CVCurveDisplay.from_estimator(model.fit(X, labels), X, labels)
    assert model[-1].best_loss_ < np.log(2) < display.loss.min()  # the labels are independent of X
    assert display.ax_.get_ylabel() == "Held-out log-loss under attack"


def test_tradeoff_under_one_sided_move_matches_refits():
    X, y = make_data(30, 5)
    estimator = TwoStageRegressorCV(0.5, PENALTIES, threat=Move(up=1), norm=np.inf)
    model = RobustPipeline(StandardScaler(), estimator).fit(X, y)
    display = TradeoffDisplay.from_estimator(model, X, y, [0, 0.5])
    assert_allclose(display.adversarial_loss, [display.clean_loss[0], model.estimator_.best_loss_])
    assert display.clean_loss[1] == pytest.approx(model.estimator_.clean_loss_)
    with pytest.raises(ValueError, match="Put that step in a RobustPipeline"):
        TradeoffDisplay.from_estimator(make_selection_pipeline(estimator).fit(X, y), X, y)


def test_adversarial_tradeoff_extends_to_constant_model():
    X, y = make_data(40, 4)
    model = AdversarialRegressorCV(0.1, PENALTIES, cv=3).fit(X, y)
    display = TradeoffDisplay.from_estimator(model, X, y)
    constant = np.concatenate([y[test] - y[train].mean() for train, test in KFold(3).split(X)])
    assert_allclose([display.adversarial_loss[-1], display.clean_loss[-1]], np.mean(constant**2), rtol=0.01)
    assert display.adversarial_loss[display.epsilons == 0.1] == pytest.approx(model.best_loss_, rel=0.01)


@pytest.mark.parametrize("display", DISPLAYS)
def test_omitted_groups_raise_value_error(display):
    X, y = make_data(40, 4)
    model = TwoStageRegressorCV(0.1).fit(X, y, groups=np.arange(40) // 4)
    with pytest.raises(ValueError, match="values of groups differ"):
        display.from_estimator(model, X, y)


@pytest.mark.parametrize("display", DISPLAYS)
@pytest.mark.parametrize("is_dask", [False, True])
def test_each_target_follows_its_uses_pool_flag(display, is_dask):
    X, y = make_data(40, 3, unlabeled=2000, noise=0.3)
    X[40:] = X[:40].mean(axis=0) + 0.01 * X[40:]  # relative to these rows the attack is large
    Y = np.column_stack([np.nan_to_num(y, nan=3), y])
    with pytest.warns(UserWarning) as caught:
        model = TwoStageRegressorCV(0.3, standardize=True).fit(X, Y)
    assert any("unlabeled" in str(each.message) for each in caught)
    assert model.uses_pool_.tolist() == [True, False]
    single_target_model = clone(model).fit(X[:40], y[:40])
    data = (da.from_array(X), da.from_array(Y)) if is_dask else (X, Y)
    radii = {"epsilons": [0.1, 0.3]} if display is TradeoffDisplay else {}
    actual = display.from_estimator(model, *data, target=1, **radii)
    assert_allclose(
        get_line_data(actual),
        get_line_data(display.from_estimator(single_target_model, X[:40], y[:40], **radii)),
        rtol=1e-5,
    )


@pytest.mark.parametrize("shape", [(60, 8), (28, 30)])
def test_linf_tradeoff_skips_only_uncompetitive_fits(shape, monkeypatch):
    X, y = make_data(*shape, noise=0.1)
    model = TwoStageRegressorCV(0.05, norm=np.inf).fit(X, y)
    radii = np.array([0, 0.02, 0.1, 0.2])
    tuned = _TunedTarget.from_estimator(model, X, y, None, None, None)
    assert np.isinf(tuned.compute_competitive_losses(tuned.make_coarse_penalties(), radii)[0]).any()
    actual = TradeoffDisplay.from_estimator(model, X, y, radii)
    monkeypatch.setattr(
        _TunedTarget,
        "compute_competitive_losses",
        lambda self, *grids: self.held_out.compute_tuned_losses(*grids[:2]),
    )
    exhaustive = TradeoffDisplay.from_estimator(model, X, y, radii)
    assert_allclose(actual.adversarial_loss, exhaustive.adversarial_loss, rtol=1e-9)
    assert_allclose(actual.clean_loss, exhaustive.clean_loss, rtol=1e-9)
