"""Prediction intervals: their width against literal refits, and their coverage on new rows."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from reference import make_data
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel, SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, RepeatedKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

from fastadv import (
    AdversarialRegressor,
    AdversarialRegressorCV,
    TwoStageRegressor,
    TwoStageRegressorCV,
    prediction_intervals,
)
from fastadv.metrics import attack

TUNED = [TwoStageRegressorCV(0.1), AdversarialRegressorCV(0.1, [0.1, 10], train_epsilons=[0.05, 0.1])]
# With one penalty and a given noise variance there is nothing to tune, and a literal refit is simple.
ONE_PENALTY = TwoStageRegressorCV(0.1, [1.0], noise_var=1.0)


def compute_half_width(model, X, y, **options):
    low, high = prediction_intervals(model, X, y, X[:1], **options)
    return (high - low).item() / 2


def compute_coverage_mask(model, X, y, n, **rows):
    """Fit the first ``n`` rows, and return which of the other labels lie within their intervals."""
    model = clone(model).fit(X[:n], y[:n], **rows)
    low, high = prediction_intervals(model, X[:n], y[:n], X[n:], attacked=False, **rows)
    return (low <= y[n:]) & (y[n:] <= high)


def compute_refit_errors(model, X, y, splits):
    return np.concatenate(
        [np.abs(y[test] - clone(model).fit(X[train], y[train]).predict(X[test])) for train, test in splits]
    )


def make_categorical_data(n, seed):
    """Return an informative numeric column and an uninformative category with 30 levels."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=n), rng.integers(30, size=n)]
    return X, X[:, 0] + rng.normal(size=n)


@pytest.mark.parametrize("attacked", [True, False])
def test_half_width_is_order_statistic_of_refit_errors(attacked):
    X, y = make_data(39, 4, unlabeled=10)
    model = TwoStageRegressorCV(0.2).fit(X, y)
    folds = reference.refits(X, y, [model.ridge_alpha_], [0.2])
    errors = np.abs(y[:39] - folds["predictions"].ravel()) + attacked * 0.2 * folds["coef_norms"].ravel()
    low, high = prediction_intervals(model, X, y, X[:5], attacked=attacked)
    assert_allclose([low, high], model.predict(X[:5]) + np.sort(errors)[35] * np.array([[-1], [1]]))


@pytest.mark.parametrize("coverage", [0.8, 0.9])
@pytest.mark.parametrize("attacked", [True, False])
@pytest.mark.parametrize("norm", [2, np.inf])
def test_coverage_on_new_rows(coverage, attacked, norm):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    threat, is_covered = {"threat": np.r_[0, 0, 3, 15, np.zeros(6)], "norm": norm}, []
    for seed in range(20):
        train, test = np.split(np.random.default_rng(seed).permutation(442), [150])
        model = TwoStageRegressorCV(standardize=True, **threat).fit(X[train], y[train])
        X_new = attack(model, X[test], y[test], **threat) if attacked else X[test]
        low, high = prediction_intervals(
            model, X[train], y[train], X_new, coverage=coverage, attacked=attacked
        )
        is_covered.append((low <= y[test]) & (y[test] <= high))
    assert abs(np.mean(is_covered) - coverage) < 0.03


def test_zero_weight_rows_are_ignored():
    X, y = make_data(60, 3)
    y[:20] += 50
    weight = 2.0 * (np.arange(60) >= 20)
    model, expected = TwoStageRegressorCV(0.1).fit(X, y, weight), TwoStageRegressorCV(0.1).fit(X[20:], y[20:])
    actual = prediction_intervals(model, X, y, X, sample_weight=weight)
    assert_allclose(actual, prediction_intervals(expected, X[20:], y[20:], X), rtol=1e-7)


def test_pipelines_frames_and_several_targets():
    X, y = make_data(60, 3, unlabeled=10)
    frame, Y = (
        pd.DataFrame(X, columns=list("abc")),
        np.column_stack([y, np.where(np.arange(70) % 4, 5 * y, np.nan)]),
    )
    scaler = StandardScaler().set_output(transform="pandas")
    model = make_pipeline(scaler, TwoStageRegressorCV(threat={"b": 0.2})).fit(frame, Y)
    actual, scaled = np.array(prediction_intervals(model, frame, Y, frame[:4])), scaler.transform(frame)
    for target, labels in enumerate(Y.T):
        alone = TwoStageRegressorCV(threat={"b": 0.2}).fit(scaled, labels)
        assert_allclose(actual[..., target], prediction_intervals(alone, scaled, labels, scaled[:4]))


def test_search_gives_intervals_of_best_estimator():
    X, y = make_data(60, 3)
    search = GridSearchCV(TwoStageRegressorCV(), {"epsilon": [0.05, 0.1]}, cv=2).fit(X, y)
    assert_allclose(*(prediction_intervals(model, X, y, X) for model in (search, search.best_estimator_)))


def test_invalid_input_raises_specific_error():
    X, y = make_data(8, 2)
    model = TwoStageRegressorCV(0).fit(X, y)
    for change, error, message in [
        ({}, ValueError, "needs at least 9 held-out labeled rows, got 8"),
        ({"X": X[1:], "y": y[1:]}, ValueError, "it had 8 labels, and these have 7"),
        ({"coverage": 1}, ValueError, "coverage must"),
        ({"model": Ridge().fit(X, y)}, ValueError, "must be a TwoStageRegressorCV"),
        ({"model": TwoStageRegressorCV()}, NotFittedError, "not fitted"),
        ({"y": np.column_stack([y, y])}, ValueError, "2 targets"),
    ]:
        with pytest.raises(error, match=message):
            prediction_intervals(**{"model": model, "X": X, "y": y, "X_new": X} | change)


@pytest.mark.parametrize(("norm", "dual"), [(2, 2), (np.inf, 1)])
def test_adversarial_half_width_matches_refits(norm, dual):
    X, y = make_data(39, 4)
    model = AdversarialRegressorCV(0.2, [0.1, 10], train_epsilons=[0.1, 0.3], norm=norm, cv=3).fit(X, y)
    errors = []
    for train, test in KFold(3).split(X):
        fold = AdversarialRegressor(model.train_epsilon_, ridge_alpha=model.ridge_alpha_, norm=norm)
        fold.fit(X[train], y[train])
        errors.extend(np.abs(y[test] - fold.predict(X[test])) + 0.2 * np.linalg.norm(fold.coef_, dual))
    assert compute_half_width(model, X, y) == pytest.approx(np.sort(errors)[35], rel=3e-3)


@pytest.mark.parametrize(
    "step",
    [
        SelectKBest(f_regression, k=3),
        SelectFromModel(Ridge(), max_features=3),
        make_pipeline(SelectKBest(f_regression, k=3), StandardScaler()),
        make_union(SelectKBest(f_regression, k=3)),
        make_column_transformer((SelectKBest(f_regression, k=3), slice(1, None)), remainder="passthrough"),
    ],
)
def test_supervised_steps_are_refitted_in_each_fold(step):
    X, y = make_data(19, 30)
    model = make_pipeline(step, clone(ONE_PENALTY)).fit(X, y)
    untuned = make_pipeline(step, TwoStageRegressor(0.1, 1.0, noise_var=1.0))
    expected = np.sort(compute_refit_errors(untuned, X, y, KFold(19).split(X)))[17]
    assert compute_half_width(model, X, y, attacked=False) == pytest.approx(expected)


def test_wrapped_steps_are_refitted_unless_frozen():
    X, y = make_data(19, 30)
    model = make_pipeline(SelectKBest(f_regression, k=3), clone(ONE_PENALTY)).fit(X, y)
    search = GridSearchCV(model, {"selectkbest__k": [3]}, cv=2).fit(X, y)
    for wrapped in search, FrozenEstimator(model), make_pipeline(model):
        assert compute_half_width(wrapped, X, y) == pytest.approx(compute_half_width(model, X, y))
    step = FrozenEstimator(SelectKBest(f_regression, k=3).fit(*make_data(19, 30, seed=1)))
    model = make_pipeline(step, clone(ONE_PENALTY)).fit(X, y)
    assert compute_half_width(model, X, y) == pytest.approx(
        compute_half_width(model[-1], step.transform(X), y)
    )


def test_coverage_with_target_encoder():
    encoder = TargetEncoder(cv=KFold(3, shuffle=True, random_state=0))
    model = make_pipeline(encoder, TwoStageRegressorCV(0.01, cv=4))
    coverages = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.integers(50, size=(500, 1))
        coverages.append(
            compute_coverage_mask(model, X, rng.normal(size=50)[X[:, 0]] + rng.normal(size=500), 100)
        )
    assert 0.87 < np.mean(coverages) < 0.95


def test_unsupervised_encoder_keeps_rare_levels():
    X, y = make_categorical_data(40, seed=0)
    frame = pd.DataFrame({"size": X[:, 0], "town": X[:, 1], "kind": ["rare", *["usual"] * 39]})
    encoder = make_column_transformer(
        (TargetEncoder(cv=KFold(3)), ["town"]),
        (OneHotEncoder(sparse_output=False), ["kind"]),
        remainder="passthrough",
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    model = make_pipeline(encoder, TwoStageRegressorCV(threat={"size": 0.1}, cv=4)).fit(frame, y)
    before = model.predict(frame)
    assert 1 < compute_half_width(model, frame, y) < 3  # the noise alone needs 1.64
    assert_allclose(model.predict(frame), before, rtol=0)


def test_fold_may_drop_threatened_column():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(19, 30))).add_prefix("x")
    y = np.random.default_rng(1).normal(size=19)
    step = SelectKBest(f_regression, k=3).set_output(transform="pandas").fit(frame, y)
    names = step.get_feature_names_out()
    assert any(
        set(clone(step).fit(frame.iloc[train], y[train]).get_feature_names_out()) != set(names)
        for train, _ in KFold(19).split(frame)
    )
    last = TwoStageRegressorCV(0, [1.0], threat=dict.fromkeys(names, 1))
    errors = compute_refit_errors(
        make_pipeline(step, Ridge(1.0)), frame.to_numpy(), y, KFold(19).split(frame)
    )
    model = make_pipeline(step, last).fit(frame, y)
    assert compute_half_width(model, frame, y) == pytest.approx(np.sort(errors)[17])


def test_groups_are_routed_to_steps():
    X, y = make_categorical_data(60, seed=0)
    groups = np.arange(60) // 4
    with config_context(enable_metadata_routing=True):
        encoder = make_column_transformer((TargetEncoder(cv=GroupKFold(3)), [1]), remainder="passthrough")
        last = TwoStageRegressorCV(0.1, cv=3).set_fit_request(groups=True)
        model = make_pipeline(encoder, last).fit(X, y, groups=groups)
        assert 1 < compute_half_width(model, X, y, groups=groups) < 3


@pytest.mark.parametrize("model", TUNED)
def test_data_other_than_training_data_raises_value_error(model):
    X, y = make_data(60, 3)
    other_X, other_y = make_data(60, 3, seed=1)
    groups = np.arange(60) % 12
    X[:, 0] += np.sin(groups)
    y += np.cos(5 * groups)
    data = {"X": X, "y": y, "sample_weight": np.linspace(1, 3, 60), "groups": groups}
    model = clone(model).fit(**data)
    assert compute_half_width(model, **data) > 0
    for name, value in [
        ("groups", None),
        ("groups", np.arange(60) // 5),
        ("sample_weight", None),
        ("sample_weight", np.linspace(3, 1, 60)),
        ("X", other_X),
        ("y", other_y),
        ("y", y + 1),
    ]:
        with pytest.raises(ValueError, match=f"that the model was fitted to.* values of {name} differ"):
            compute_half_width(model, **data | {name: value})


@pytest.mark.parametrize("model", TUNED)
def test_training_data_is_accepted_in_any_container_or_dtype(model):
    X, y = make_data(60, 3, unlabeled=10)
    groups = np.arange(70) % 12
    model = clone(model).fit(X, y, groups=groups)
    expected = compute_half_width(model, X, y, groups=groups)
    for table in X.astype(np.float32), sparse.csr_array(X), np.asfortranarray(X):
        options = {"groups": groups.astype(str), "sample_weight": np.ones(70, dtype=int)}
        actual = compute_half_width(model, table, pd.Series(y, dtype="Float32"), **options)
        assert actual == pytest.approx(expected, rel=0.2)  # the names of the groups change the folds


def test_other_features_raise_value_error_after_a_supervised_step():
    X, y = make_data(40, 5)
    model = make_pipeline(SelectKBest(f_regression, k=3), clone(ONE_PENALTY)).fit(X, y)
    with pytest.raises(ValueError, match="values of X differ"):
        compute_half_width(model, X[::-1], y)


@pytest.mark.parametrize("shuffles", ["splitter", "step"])
def test_shuffling_fit_accepts_only_its_training_data(shuffles):
    X, y = make_categorical_data(60, seed=0)
    folds = KFold(3, shuffle=True, random_state=np.random.RandomState(0))
    if shuffles == "splitter":
        model = TwoStageRegressorCV(0.1, cv=folds)
    else:
        model = make_pipeline(TargetEncoder(cv=folds), TwoStageRegressorCV(0.1, cv=3))
        X = np.c_[X[:, 0].round(), X[:, 1]]
    model.fit(X, y)
    assert 1 < compute_half_width(model, X, y) < 3
    with pytest.raises(ValueError, match="y differ"):
        compute_half_width(model, X, y[::-1])


@pytest.mark.parametrize(
    "name", ["1-TwoStageRegressorCV", "2-TwoStageRegressorCV", "2-AdversarialRegressorCV"]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_old_pickle_without_checksum_gives_intervals(name):
    model, X, y, _ = pickle.loads((Path(__file__).parents[1] / f"pickles/{name}.pkl").read_bytes())
    assert compute_half_width(model, X, y) > 0
    if hasattr(model, "n_labeled_"):
        with pytest.raises(ValueError, match="that the model was fitted to"):
            compute_half_width(model, X[::2], y[::2])


def test_coverage_of_new_groups():
    n_groups = 9
    coverages = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        groups = np.arange(n_groups + 100).repeat(5)
        X = rng.normal(size=(n_groups + 100, 3))[groups] + 0.1 * rng.normal(size=(len(groups), 3))
        y = X.sum(axis=1) + rng.normal(size=n_groups + 100)[groups] + 0.1 * rng.normal(size=len(groups))
        n = 5 * n_groups
        coverages.append(compute_coverage_mask(TwoStageRegressorCV(0.0), X, y, n, groups=groups[:n]))
    assert 0.87 < np.mean(coverages) < 0.95


def test_each_group_has_equal_mass():
    groups = np.repeat(np.arange(19), [30, *[1] * 18])
    X, y = make_data(48, 2)
    y[:30] += 5
    model = clone(ONE_PENALTY).fit(X, y, groups=groups)
    splits = [(groups != group, groups == group) for group in range(19)]
    errors = compute_refit_errors(TwoStageRegressor(0.1, 1.0, noise_var=1.0), X, y, splits)
    copies = np.where(groups == 0, 1, 30)  # 30 for each group, of which 18 in 20 must be covered
    expected = np.sort(errors.repeat(copies))[18 * 30 - 1]
    assert compute_half_width(model, X, y, groups=groups, attacked=False) == pytest.approx(expected)


@pytest.mark.parametrize("power", [-0.5, 0, 0.5])
def test_coverage_with_unequal_weights_by_row_and_by_weight(power):
    by_row, by_weight = [], []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(1100, 3))
        weight = 10 ** rng.uniform(-3, 0, 1100)
        y = X.sum(axis=1) + weight**power * rng.normal(size=1100)
        is_covered = compute_coverage_mask(TwoStageRegressorCV(0.0), X, y, 100, sample_weight=weight[:100])
        by_row.append(is_covered.mean())
        by_weight.append(np.average(is_covered, weights=weight[100:]))
    assert 0.87 < min(np.mean(by_row), np.mean(by_weight)) < 0.95


def test_too_few_effective_clusters_raise_value_error():
    X, y = make_data(60, 3)
    for rows, message in [
        ({"groups": np.arange(60) % 5}, "at least 9 held-out groups, got 5"),
        ({"sample_weight": np.r_[np.full(4, 1e6), np.ones(56)]}, "so unequal that these 60 count as 4"),
    ]:
        model = TwoStageRegressorCV(0.1).fit(X, y, **rows)
        with pytest.raises(ValueError, match=message):
            compute_half_width(model, X, y, **rows)
        assert compute_half_width(model, X, y, coverage=0.75, **rows) > 0


@pytest.mark.parametrize("cv", [None, 2, TimeSeriesSplit(3)])
def test_few_rows_per_column_use_nested_cross_validation(cv):
    X, y = make_data(20, 18)
    model = TwoStageRegressorCV(0.02, cv=cv).fit(X, y)
    errors = []
    splitter = cv if isinstance(cv, TimeSeriesSplit) else KFold(cv or 20)
    splits = list(splitter.split(X))
    for fold, split in enumerate(splits):
        inner = None if cv is None else 5
        if splitter is cv and fold:
            inner = splits[:fold]
        errors.extend(compute_refit_errors(TwoStageRegressorCV(0.02, cv=inner), X, y, [split]))
    expected = np.sort(errors)[int(np.ceil(0.8 * (len(errors) + 1))) - 1]
    assert compute_half_width(model, X, y, coverage=0.8, attacked=False) == pytest.approx(expected)


@pytest.mark.parametrize("model", TUNED)
def test_repeated_splits_raise_value_error(model):
    X, y = make_data(30, 3)
    model = clone(model).set_params(cv=RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)).fit(X, y)
    with pytest.raises(ValueError, match="at most once"):
        compute_half_width(model, X, y)


@pytest.mark.parametrize("n_columns", [3, 15])
def test_dropped_unlabeled_rows_do_not_affect_intervals(n_columns):
    X, y = make_data(40, n_columns, unlabeled=2000, noise=0.3)
    X[40:] = X[:40].mean(axis=0) + 0.01 * X[40:]  # beside these rows the attack looks large
    with pytest.warns(UserWarning, match="unlabeled"):
        model = TwoStageRegressorCV(0.3, standardize=True).fit(X, y)
    assert not model.uses_pool_
    alone = clone(model).fit(X[:40], y[:40])
    assert compute_half_width(model, X, y) == pytest.approx(
        compute_half_width(alone, X[:40], y[:40]), rel=1e-4
    )
