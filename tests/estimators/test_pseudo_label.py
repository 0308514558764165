import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastadv import AdversarialRegressor, PseudoLabelRegressor, TwoStageRegressor, TwoStageRegressorCV


def make_data(n_unlabeled, n_labeled=40):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_labeled + n_unlabeled, 5)) @ (np.eye(5) + 0.4) + 2
    y = np.full(len(X), np.nan)
    y[:n_labeled] = X[:n_labeled] @ [1, -1, 0.5, 0, 0] + np.random.default_rng(1).normal(size=n_labeled)
    return X, y


@pytest.mark.filterwarnings("ignore:epsilon=.* leaves the constant model")  # some checks fit pure noise
@parametrize_with_checks([PseudoLabelRegressor(0.1), PseudoLabelRegressor(0.1, teacher=Ridge())])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_fit_converges_to_two_stage_fit_with_more_unlabeled_rows():
    errors = []
    for n_unlabeled in (200, 6_000, 180_000):
        X, y = make_data(n_unlabeled)
        limit = TwoStageRegressor(0.3, 2.0).fit(X, y)
        fits = [
            PseudoLabelRegressor(0.3, 2.0, keep_labeled=False, random_state=seed).fit(X, y)
            for seed in range(4)
        ]
        errors.append(np.mean([np.linalg.norm(fit.coef_ - limit.coef_) for fit in fits]))
    # The error falls as 1/√n_unlabeled, by 5.5 at each step, and ends far below stage 2's effect.
    assert errors[0] > 3 * errors[1] > 9 * errors[2]
    assert errors[2] < 0.03 * np.linalg.norm(limit.coef_ - limit.clean_coef_)


@pytest.mark.parametrize("keep_labeled", [True, False])
@pytest.mark.parametrize("norm", [2, np.inf])
def test_fit_equals_adversarial_training_on_noisy_ridge_labels(keep_labeled, norm):
    X, y = make_data(100)
    weight = np.linspace(0.5, 2, len(y))
    ridge = Ridge(2.0).fit(X[:40], y[:40], weight[:40])
    labels = y.copy() if keep_labeled else np.full(len(y), np.nan)
    labels[40:] = ridge.predict(X[40:]) + 0.7 * np.random.RandomState(3).standard_normal(100)
    expected = AdversarialRegressor(0.2, norm=norm).fit(X, labels, weight)
    model = PseudoLabelRegressor(
        0.2, 2.0, norm=norm, noise_var=0.49, keep_labeled=keep_labeled, random_state=3
    )
    model.fit(X, y, weight)
    assert_allclose(model.clean_coef_, ridge.coef_, atol=1e-10)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-7)


def test_default_noise_is_the_leave_one_out_error():
    X, y = make_data(20)
    model = PseudoLabelRegressor(0.2, 2.0, random_state=0).fit(X, y)
    assert model.noise_var_ == pytest.approx(-RidgeCV([2.0]).fit(X[:40], y[:40]).best_score_)
    assert model.n_labeled_ == 40


def test_no_unlabeled_rows_requires_keep_labeled():
    X, y = make_data(0)
    assert_allclose(PseudoLabelRegressor(0.2).fit(X, y).coef_, AdversarialRegressor(0.2).fit(X, y).coef_)
    with pytest.raises(ValueError, match="keep_labeled=False needs unlabeled rows"):
        PseudoLabelRegressor(0.2, keep_labeled=False).fit(X, y)


@pytest.mark.filterwarnings("ignore:epsilon=.* constant model")
def test_default_penalty_does_not_fit_the_noise_of_wide_data():
    """With Σ = I and unit noise, s² = 1 + c² + ‖θ − θ*‖². The signal is so weak that zero is hard to beat."""
    rng = np.random.default_rng(0)
    X, true_coef = rng.normal(size=(10_000, 200)), np.full(200, 200**-0.5)
    y = np.where(np.arange(len(X)) < 100, X @ true_coef + rng.normal(size=len(X)), np.nan)

    def compute_risk(model):
        residual_std = np.sqrt(1 + model.fit(X, y).intercept_ ** 2 + np.sum((model.coef_ - true_coef) ** 2))
        max_shift = 0.3 * np.linalg.norm(model.coef_)
        return residual_std**2 + 2 * np.sqrt(2 / np.pi) * residual_std * max_shift + max_shift**2

    tuned = compute_risk(PseudoLabelRegressor(0.3, random_state=0))
    assert tuned < 1.02 * compute_risk(TwoStageRegressorCV(0.3))
    assert tuned < 0.85 * compute_risk(PseudoLabelRegressor(0.3, 1.0, random_state=0))


def test_tuned_penalties_reproduce_the_model():
    X, y = make_data(50)
    Y = np.column_stack([y, y + 3 * np.sin(np.arange(len(y)))])
    tuned = PseudoLabelRegressor(0.1, random_state=0).fit(X, Y)
    best = RidgeCV(np.geomspace(1e-3, 1e3, 300)).fit(X[:40], y[:40])
    assert tuned.noise_var_[0] == pytest.approx(-best.best_score_, rel=1e-3)
    again = clone(tuned).set_params(ridge_alpha=tuned.ridge_alpha_).fit(X, Y)
    assert_allclose(again.coef_, tuned.coef_, atol=1e-7)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_format_1_pickle_gains_its_penalty():
    model, *_ = pickle.loads((Path(__file__).parents[1] / "pickles/1-PseudoLabelRegressor.pkl").read_bytes())
    assert model.ridge_alpha_ == model.ridge_alpha
    assert (model.teacher, model.threat, model.standardize) == (None, None, False)


@pytest.mark.parametrize("threat", [np.array([1.0, 0, 2, 0, 0]), -np.ones((1, 5))])
def test_standardize_is_a_fit_to_scaled_columns(threat):
    X, y = make_data(100)
    X *= np.geomspace(1e-3, 1e3, 5)
    scales, model = X.std(0), PseudoLabelRegressor(0.1, 5.0, threat=threat, random_state=0).fit(X, y)
    scaled = clone(model).set_params(threat=threat / scales).fit(X / scales, y)
    model.set_params(standardize=True).fit(X, y)
    assert_allclose(model.clean_coef_ * scales, scaled.clean_coef_, atol=1e-9)
    assert_allclose(model.coef_ * scales, scaled.coef_, atol=1e-6)


def test_ridge_teacher_is_the_built_in_first_stage():
    X, y = make_data(100)
    Y, weight = np.column_stack([y, np.roll(y, 3)]), np.linspace(0, 2, len(y))
    model, teacher = PseudoLabelRegressor(0.1, 2.0, noise_var=0.5, random_state=0), Ridge(2.0)
    expected = model.fit(X, Y, weight).coef_
    model.set_params(ridge_alpha=None, teacher=teacher).fit(X, Y, weight)
    assert_allclose(model.coef_, expected, atol=1e-7)
    assert len(model.teacher_) == 2
    assert not hasattr(teacher, "coef_")
    assert not hasattr(model, "clean_coef_")


def test_frozen_teacher_is_not_refitted_and_needs_no_labels():
    X, y = make_data(100)
    teacher = Ridge().fit(X, X[:, :2])
    model = PseudoLabelRegressor(0.1, teacher=FrozenEstimator(teacher), noise_var=0.0)
    expected = AdversarialRegressor(0.1).fit(X, teacher.predict(X))
    assert_allclose(model.fit(X, np.full((len(X), 2), np.nan)).coef_, expected.coef_, atol=1e-7)
    model.set_params(noise_var=None).fit(X, np.column_stack([y, y]))
    assert_allclose(model.noise_var_, np.nanmean((y[:, None] - teacher.predict(X)) ** 2, axis=0))
    with pytest.raises(ValueError, match="teacher predicts 2 target"):
        model.fit(X, y)


def test_noise_var_of_an_interpolating_teacher_is_its_held_out_error():
    model = PseudoLabelRegressor(0.1, teacher=DecisionTreeRegressor(random_state=0)).fit(*make_data(50))
    assert model.noise_var_ > 1  # the labels' own noise


@pytest.mark.parametrize("frame", [lambda X: pd.DataFrame(X, index=range(90, 0, -1)), pl.DataFrame])
def test_teacher_receives_column_names(frame):
    X, y = make_data(50)
    teacher = make_pipeline(make_column_transformer(("passthrough", ["b", "a"])), Ridge())
    model = PseudoLabelRegressor(threat={"a": 0.1}, teacher=teacher).fit(
        frame(dict(zip("abcde", X.T, strict=True))), y
    )
    assert_allclose(model.teacher_[-1].coef_, Ridge().fit(X[:40, [1, 0]], y[:40]).coef_)


@pytest.mark.parametrize(
    "option",
    [
        {"noise_var": -1},
        {"keep_labeled": 1},
        {"random_state": "seed"},
        {"teacher": "ridge"},
        {"teacher": LogisticRegression()},
        {"ridge_alpha": 1.0, "teacher": Ridge()},
    ],
)
def test_error_names_the_invalid_parameter(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        PseudoLabelRegressor(0.2, **option).fit(*make_data(10))


@pytest.mark.parametrize("stage", ["tuned", "given", "teacher"])
def test_groups_are_held_out_whole_for_the_noise_variance(stage):
    rng = np.random.default_rng(0)
    groups = np.arange(60) // 3
    X = rng.normal(size=(20, 8))[groups] + 0.01 * rng.normal(size=(60, 8))
    y = np.where(groups < 15, X[:, 0] + rng.normal(size=20)[groups], np.nan)
    options = {"tuned": {}, "given": {"ridge_alpha": 2.0}, "teacher": {"teacher": Ridge(2.0)}}[stage]
    model = PseudoLabelRegressor(0.05, random_state=0, **options).fit(X, y, groups=groups)
    ridge = Ridge(getattr(model, "ridge_alpha_", 2.0))
    cv = GroupKFold(5 if stage == "teacher" else 15)
    held_out = cross_val_predict(ridge, X[:45], y[:45], groups=groups[:45], cv=cv)
    assert_allclose(model.noise_var_, np.mean((y[:45] - held_out) ** 2))
