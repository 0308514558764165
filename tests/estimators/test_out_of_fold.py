"""Out-of-fold results against literal refits, their paired comparison, and intervals for transformed y."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data
from scipy import stats
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    KFold,
    LeaveOneGroupOut,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler

from fastadv import (
    AdversarialClassifier,
    AdversarialClassifierCV,
    AdversarialRegressorCV,
    LabeledKFold,
    PseudoLabelClassifier,
    PseudoLabelRegressor,
    RobustPipeline,
    TwoStageRegressor,
    TwoStageRegressorCV,
    compare_losses,
    predict_out_of_fold,
    prediction_intervals,
)

RIDGE = TwoStageRegressorCV(0, [1.0])


def fit_and_predict(model, X, y, **rows):
    return predict_out_of_fold(clone(model).fit(X, y, **rows), X, y, **rows)


@pytest.mark.parametrize(("cv", "group_size"), [(None, 1), (None, 3), (LabeledKFold(3), 1)])
def test_two_stage_results_match_refits(cv, group_size):
    X, y = make_data(21, 3, unlabeled=3)
    Y = np.column_stack([y, 2 * y - X[:, 0], np.where(np.arange(24) % 5, y, np.nan)])
    weight = np.linspace(0, 2, 24)
    clusters = np.arange(24) // group_size
    rows = {"sample_weight": weight, "groups": clusters if group_size > 1 else None}
    model = TwoStageRegressorCV(0.1, cv=cv).fit(X, Y, **rows)
    result = predict_out_of_fold(model, X, Y, **rows)
    assert_allclose(result.mean_loss, model.best_loss_)
    for target, labels in enumerate(Y.T):
        expected = np.full((3, 24), np.nan)
        untuned = TwoStageRegressor(0.1, model.ridge_alpha_[target], noise_var=model.noise_var_[target])
        n_folds = 0
        for train, test in cv.split(X, labels) if cv else LeaveOneGroupOut().split(X, labels, clusters):
            test = test[~np.isnan(labels[test]) & (weight[test] > 0)]
            if len(test):
                predictions = untuned.fit(X[train], labels[train], weight[train]).predict(X[test])
                losses = (np.abs(labels[test] - predictions) + 0.1 * np.linalg.norm(untuned.coef_)) ** 2
                expected[:, test] = predictions, losses, np.full(len(test), n_folds)
                n_folds += 1
        assert_allclose([result.predictions[:, target], result.losses[:, target]], expected[:2], rtol=1e-7)
        assert_array_equal(result.fold_indices[:, target], np.nan_to_num(expected[2], nan=-1))
        best = model.cv_loss_[target].argmin()
        assert_allclose(result.std_error[target], model.cv_std_error_[target, best])


def test_pipeline_results_match_cross_val_predict():
    X, y = make_data(30, 20)
    selector = SelectKBest(f_regression, k=3)
    expected = cross_val_predict(make_pipeline(selector, Ridge()), X, y, cv=3)
    for tuned in (
        TwoStageRegressorCV(0, [1.0], cv=3),
        AdversarialRegressorCV(0, [1.0], train_epsilons=[0], cv=3),
    ):
        assert_allclose(fit_and_predict(make_pipeline(selector, tuned), X, y).predictions, expected)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classifier_results_match_cross_val_predict(n_classes):
    X, y = make_data(45, 3)
    labels = np.digitize(y, [-0.5, 0.5][: n_classes - 1])
    options = {"class_weight": {0: 2}, "tol": 1e-10}
    model = AdversarialClassifierCV(0.1, [1.0], train_epsilons=[0.2], cv=3, **options).fit(X, labels)
    result = predict_out_of_fold(model, X, labels)
    untuned = AdversarialClassifier(0.2, ridge_alpha=1.0, class_weight={0: 2})
    expected = cross_val_predict(untuned, X, labels, cv=StratifiedKFold(3), method="predict_proba")
    assert_allclose(result.predictions, expected, atol=2e-3)
    assert_allclose(
        [result.mean_loss, result.std_error], [model.best_loss_, model.cv_std_error_.item()], 1e-4
    )


@pytest.mark.parametrize("tuned", [RIDGE, AdversarialRegressorCV(0, [1.0], train_epsilons=[0])])
def test_overlapping_forecasts_have_an_entry_for_each_test(tuned):
    X, y = make_data(30, 3)
    splits = [(np.arange(start), np.arange(start, start + 10)) for start in (10, 15, 20)]
    model = clone(tuned).set_params(cv=splits, standardize=True).fit(X, y)
    result = predict_out_of_fold(model, X, y)
    ridge = make_pipeline(StandardScaler(), Ridge())
    expected = [ridge.fit(X[train], y[train]).predict(X[test]) for train, test in splits]
    assert_allclose(result.predictions, np.concatenate(expected))
    assert_array_equal(result.row_indices, np.concatenate([test for _, test in splits]))
    assert_array_equal(result.fold_indices, np.repeat([0, 1, 2], 10))
    assert_allclose([result.mean_loss, result.std_error], [model.best_loss_, model.cv_std_error_.item()])


@pytest.mark.parametrize("group_size", [1, 4])
def test_comparison_is_a_paired_t_test(group_size):
    X, y = make_data(40, 3)
    groups = np.arange(40) // group_size
    first, second = (fit_and_predict(RIDGE, table, y, groups=groups) for table in (X, X[:, 1:]))
    test = stats.ttest_rel(
        *(result.losses.reshape(-1, group_size).mean(axis=1) for result in (first, second))
    )
    comparison = compare_losses(first, second)
    assert_allclose(comparison.difference, first.mean_loss - second.mean_loss)
    assert_allclose(comparison.confidence_interval(0.9), test.confidence_interval(0.9))
    renamed = fit_and_predict(RIDGE, X[:, 1:], y, groups=-groups)
    assert_allclose(compare_losses(first, renamed).std_error, comparison.std_error)


def test_interval_covers_the_difference_of_risks():
    is_covered = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(200, 2))
        y = X @ [1, 0.5] + rng.normal(size=200)
        risks, results = [], []
        for n_features in 2, 1:
            model = clone(RIDGE).fit(X[:, :n_features], y)
            errors = np.pad(model.coef_, (0, 2 - n_features)) - [1, 0.5]
            risks.append(errors @ errors + model.intercept_**2)
            results.append(predict_out_of_fold(model, X[:, :n_features], y))
        low, high = compare_losses(*results).confidence_interval(0.9)
        is_covered.append(low < risks[0] - risks[1] < high)
    assert 0.82 < np.mean(is_covered) < 0.98


def test_unpaired_results_raise_value_error():
    X, y = make_data(30, 3)
    model = clone(RIDGE).set_params(cv=KFold(3))
    first = fit_and_predict(model, X, y)
    for message, second in [
        ("rows or outputs", fit_and_predict(model, X[1:], y[1:])),
        ("labels differ", fit_and_predict(model, X[::-1], y[::-1])),
        ("tested rows", fit_and_predict(clone(model).set_params(cv=TimeSeriesSplit(3)), X, y)),
        ("different folds", fit_and_predict(RIDGE, X, y)),
        ("different groups", fit_and_predict(model, X, y, groups=np.arange(30) // 2)),
        ("different weights", fit_and_predict(model, X, y, sample_weight=np.arange(1, 31))),
    ]:
        with pytest.raises(ValueError, match=message):
            compare_losses(first, second)
    with pytest.raises(TypeError, match="second must be a result"):
        compare_losses(first, first.losses)
    with pytest.raises(ValueError, match="level must lie"):
        compare_losses(first, first).confidence_interval(95)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cv", [KFold(3), LabeledKFold(3), TimeSeriesSplit(3)])
def test_groups_are_not_passed_to_a_splitter_that_ignores_them(cv):
    X, y = make_data(40, 3)
    model = clone(RIDGE).set_params(cv=cv)
    by_group, by_row = fit_and_predict(model, X, y, groups=np.arange(40) // 5), fit_and_predict(model, X, y)
    assert by_group.mean_loss == pytest.approx(by_row.mean_loss)
    assert by_group.std_error != pytest.approx(by_row.std_error)


@pytest.mark.parametrize(
    "transform",
    [
        {"func": np.log, "inverse_func": np.exp},
        {"func": lambda y: -np.log(y), "inverse_func": lambda values: np.exp(-values)},
        {"transformer": PowerTransformer()},
    ],
)
def test_intervals_of_a_transformed_target_are_mapped_back(transform):
    X, y = make_data(60, 3)
    y = np.exp(y / 4)
    wrapper = TransformedTargetRegressor(TwoStageRegressorCV(0.05), **transform)
    model = make_pipeline(StandardScaler(), wrapper).fit(X, y)
    features, values = model[0].transform(X), wrapper.transformer_.transform(y[:, None])[:, 0]
    bounds = prediction_intervals(wrapper.regressor_, features, values, features[:5])
    expected = np.sort([wrapper.transformer_.inverse_transform(bound[:, None])[:, 0] for bound in bounds], 0)
    assert_allclose(prediction_intervals(model, X, y, X[:5]), expected)


def test_bound_beyond_the_range_of_the_transform_is_infinite():
    X, y = make_data(60, 3)
    y = np.maximum(y, 0)
    model = TransformedTargetRegressor(clone(RIDGE), func=np.sqrt, inverse_func=np.square).fit(X, y)
    root_low, root_high = prediction_intervals(model.regressor_, X, np.sqrt(y), X)
    low, high = prediction_intervals(model, X, y, X)
    assert (root_low < 0).any()
    assert_allclose([low, high], [np.where(root < 0, -np.inf, root**2) for root in (root_low, root_high)])
    model.set_params(func=np.cos, inverse_func=np.arccos, check_inverse=False).fit(X, 5 * y)
    with pytest.raises(ValueError, match="monotone"):
        prediction_intervals(model, X, 5 * y, X)


@pytest.mark.parametrize("ridge_alpha", [None, 1.0])
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_pseudo_label_regressor_tunes_on_refitted_steps(ridge_alpha):
    X, y = make_data(15, 60, unlabeled=10)
    selector = SelectKBest(f_regression, k=5)
    model = RobustPipeline(selector, PseudoLabelRegressor(0.01, ridge_alpha, random_state=0)).fit(X, y)
    ridge = make_pipeline(selector, Ridge(model.estimator_.ridge_alpha_))
    predictions = cross_val_predict(ridge, X[:15], y[:15], cv=15)
    assert_allclose(model.estimator_.noise_var_, np.mean((y[:15] - predictions) ** 2))
    assert b"fastadv." not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore:epsilon=")
def test_pseudo_label_classifier_tunes_on_refitted_steps():
    X = np.random.default_rng(0).normal(size=(50, 200))
    y = np.where(np.arange(50) < 10, np.nan, np.arange(50) % 2)
    model = RobustPipeline(SelectKBest(f_classif, k=10), PseudoLabelClassifier(0.01)).fit(X, y)
    assert model.estimator_.teacher_.best_loss_ > 0.9 * np.log(2)  # the labels are noise
    assert b"fastadv." not in pickle.dumps(model)
