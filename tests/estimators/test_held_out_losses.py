"""Held-out losses and their standard errors equal those of literal refits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, LeaveOneGroupOut, TimeSeriesSplit
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fastadv import (
    AdversarialClassifier,
    AdversarialClassifierCV,
    AdversarialRegressor,
    AdversarialRegressorCV,
    RobustPipeline,
    TwoStageRegressor,
    TwoStageRegressorCV,
    cv_path,
    prediction_intervals,
)

pytestmark = pytest.mark.filterwarnings("ignore:epsilon=", "ignore:The best penalty")

EPSILON = 0.05
PENALTY = 8.0
# Each tuned estimator with a single candidate, and the untuned estimator of that candidate.
ESTIMATOR_PAIRS = {
    "two_stage": (
        TwoStageRegressorCV(EPSILON, [PENALTY], noise_var=1.0),
        TwoStageRegressor(EPSILON, PENALTY, noise_var=1.0),
    ),
    "regressor": (
        AdversarialRegressorCV(EPSILON, [PENALTY], train_epsilons=[EPSILON], tol=1e-11),
        AdversarialRegressor(EPSILON, ridge_alpha=PENALTY),
    ),
    "classifier": (
        AdversarialClassifierCV(EPSILON, [PENALTY], train_epsilons=[EPSILON], tol=1e-11),
        AdversarialClassifier(EPSILON, ridge_alpha=PENALTY),
    ),
}


def make_data(n_rows, n_features, kind="regressor"):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    y = X[:, 0] + rng.normal(size=n_rows)
    return X, (y > 0).astype(float) if kind == "classifier" else y, rng.lognormal(size=n_rows)


def compute_refit_loss(model, X, y, weight, splits, kind):
    """Return the mean attacked loss of literal refits of ``model`` on ``splits``."""
    losses = np.full(len(y), np.nan)
    for train, test in splits:
        fitted = clone(model).fit(X[train], y[train], sample_weight=weight[train])
        estimator = getattr(fitted, "estimator_", fitted)
        radii = 1 if estimator.threat is None else estimator.threat
        shift = EPSILON * np.linalg.norm(radii * estimator.coef_)
        if kind == "classifier":
            losses[test] = np.logaddexp(0, shift - (2 * y[test] - 1) * fitted.decision_function(X[test]))
        else:
            losses[test] = (np.abs(y[test] - fitted.predict(X[test])) + shift) ** 2
    is_tested = ~np.isnan(losses)
    return np.average(losses[is_tested], weights=weight[is_tested])


@pytest.mark.parametrize("group_size", [1, 3, 20])
@pytest.mark.parametrize("n_folds", [None, 3])
def test_weighted_std_error_is_the_sandwich_estimator(group_size, n_folds):
    X, y, weight = make_data(60, 4)
    clusters = np.arange(60) // group_size
    groups = None if group_size == 1 else clusters
    cv = None if n_folds is None else KFold(n_folds)
    losses = np.empty(60)
    for train, test in cv.split(X) if cv else LeaveOneGroupOut().split(X, y, clusters):
        ridge = Ridge(PENALTY).fit(X[train], y[train], weight[train])
        losses[test] = (y[test] - ridge.predict(X[test])) ** 2
    deviations = np.bincount(clusters, weight * (losses - np.average(losses, weights=weight)))
    expected = np.linalg.norm(deviations) / weight.sum() * np.sqrt(len(deviations) / (len(deviations) - 1))
    cv = None if cv is None else list(cv.split(X))
    for model in (
        TwoStageRegressorCV(0, [PENALTY]),
        AdversarialRegressorCV(0, [PENALTY], train_epsilons=[0]),
    ):
        assert_allclose(model.set_params(cv=cv).fit(X, y, weight, groups).cv_std_error_, expected, rtol=1e-9)


@pytest.mark.parametrize("group_size", [1, 3, 20])
@pytest.mark.parametrize("norm", [2, np.inf])
def test_attacked_std_error_of_downdates_equals_that_of_refits(group_size, norm):
    X, y, weight = make_data(80, 4)
    y[::7] = np.nan
    options = {"norm": norm, "sample_weight": weight, "groups": np.arange(80) // group_size}
    downdated, refitted = (
        cv_path(X, y, [PENALTY], [0, 0.2], method=method, **options) for method in ("exact", "refit")
    )
    assert_allclose([downdated.loss, downdated.std_error], [refitted.loss, refitted.std_error], rtol=1e-8)


@pytest.mark.parametrize("n_features", [4, 70])
@pytest.mark.parametrize("kind", ESTIMATOR_PAIRS)
def test_time_series_folds_use_the_scales_of_their_training_rows(kind, n_features):
    X, y, weight = make_data(60, n_features, kind)
    X[45:, :2] *= 10
    y[::7] = np.nan
    tuned, untuned = (clone(model).set_params(standardize=True) for model in ESTIMATOR_PAIRS[kind])
    splits = list(TimeSeriesSplit(3).split(X))
    expected = compute_refit_loss(untuned, X, y, weight, splits, kind)
    assert tuned.set_params(cv=splits).fit(X, y, weight).best_loss_ == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("n_features", [4, 70])
def test_later_rows_do_not_change_the_predictions_of_earlier_folds(n_features):
    X, y, _ = make_data(60, n_features)
    changed = X.copy()
    changed[50:, :2] *= 10
    options = {"cv": TimeSeriesSplit(3), "standardize": True, "noise_var": 1.0, "per_sample": True}
    first, second = (
        cv_path(table, y, [PENALTY], threat=0.1 * X.std(axis=0), **options) for table in (X, changed)
    )
    assert_allclose(first.predictions[15:50], second.predictions[15:50], rtol=1e-8)


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_array])
@pytest.mark.parametrize("kind", ESTIMATOR_PAIRS)
def test_pipeline_loss_equals_refits_of_the_whole_pipeline(kind, convert):
    X, y, weight = make_data(60, 30, kind)
    y[::7] = np.nan
    weight[3] = 0
    selector = SelectKBest(f_classif if kind == "classifier" else f_regression, k=5)
    tuned, untuned = (RobustPipeline(selector, clone(model)) for model in ESTIMATOR_PAIRS[kind])
    splits = list(KFold(3).split(X))
    tuned.set_params(estimator__cv=splits).fit(convert(X), y, weight)
    expected = compute_refit_loss(untuned, X, y, weight, splits, kind)
    assert tuned.estimator_.best_loss_ == pytest.approx(expected, rel=1e-4)
    assert b"fastadv." not in pickle.dumps(tuned)


@pytest.mark.parametrize("estimator", [TwoStageRegressorCV(0.05), AdversarialRegressorCV(0.05)])
def test_feature_selection_on_noise_reports_loss_of_constant_model(estimator):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 300)), rng.normal(size=60)
    model = RobustPipeline(SelectKBest(f_regression, k=20), estimator).fit(X, y)
    assert model.estimator_.best_loss_ > 0.9 * y.var()
    low, high = prediction_intervals(model, X, y, X)
    assert (high - low).min() > 2.5 * y.std()


@pytest.mark.parametrize("kind", ESTIMATOR_PAIRS)
def test_fold_that_drops_every_threatened_column_is_scored_without_attack(kind):
    X, y, _ = make_data(60, 2, kind)
    X[:30, 0] = 10 * y[:30]
    X[30:, 0] = np.resize([0.0, 1.0], 30)
    X[30:, 1] += 2 * y[30:]
    splits = [(np.arange(30, 60), np.arange(30))]
    selector = SelectKBest(f_regression, k=1)
    tuned, untuned = (clone(model) for model in ESTIMATOR_PAIRS[kind])
    model = RobustPipeline(selector, tuned.set_params(threat=[1.0, 0.0], cv=splits)).fit(X, y)
    assert model.estimator_.best_loss_ == pytest.approx(model.estimator_.clean_loss_)
    if kind != "classifier":
        predictions = untuned.set_params(epsilon=0).fit(X[30:, 1:], y[30:]).predict(X[:30, 1:])
        assert model.estimator_.best_loss_ == pytest.approx(np.mean((y[:30] - predictions) ** 2), rel=1e-4)


class WeightedCenterer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None, sample_weight=None):
        self.mean_ = np.average(X, axis=0, weights=sample_weight)
        return self

    def transform(self, X):
        return X - self.mean_


@pytest.mark.parametrize("step", [StandardScaler(with_std=False), WeightedCenterer()])
@pytest.mark.parametrize(
    "nest",
    [make_pipeline, make_union, lambda step: make_column_transformer((make_pipeline(step), [0, 1, 2]))],
)
def test_weights_reach_nested_steps(nest, step):
    X, y, weight = make_data(40, 3)
    model = RobustPipeline(nest(step), TwoStageRegressor(EPSILON)).fit(X, y, weight)
    assert_allclose(model.transformer_.transform(X), X - np.average(X, axis=0, weights=weight), atol=1e-12)


@pytest.mark.parametrize("faulty_value", [1e6, np.nan])
def test_rows_of_zero_weight_reach_no_step(faulty_value):
    X, y, weight = make_data(60, 3)
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(site=np.resize(["north", "south"], 60))
    frame.loc[:4, ["a", "site"]] = faulty_value, "unknown"
    weight[:5] = 0
    numeric = make_pipeline(StandardScaler(), PCA(2))
    transformer = make_column_transformer((OneHotEncoder(), ["site"]), (numeric, ["a", "b", "c"]))
    model = RobustPipeline(transformer, TwoStageRegressorCV(ridge_alphas=[PENALTY], threat={"a": 0.1}))
    expected = clone(model).fit(frame[5:], y[5:], weight[5:])
    model.fit(frame, y, weight)
    assert_allclose(
        prediction_intervals(model, frame, y, frame[5:], coverage=0.8, sample_weight=weight),
        prediction_intervals(expected, frame[5:], y[5:], frame[5:], coverage=0.8, sample_weight=weight[5:]),
    )
