"""The estimators inside scikit-learn's tools, and in pickles."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from reference import make_data
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor
from sklearn.feature_selection import RFE, SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastadv
from fastadv import (
    AdversarialRegressor,
    AdversarialRegressorCV,
    LabeledKFold,
    PseudoLabelRegressor,
    TwoStageRegressor,
    TwoStageRegressorCV,
    cv_path,
)

X, y = make_data(60, 4, unlabeled=20)
ESTIMATORS = [TwoStageRegressor, TwoStageRegressorCV, AdversarialRegressor, PseudoLabelRegressor]


def get_expected_failures(estimator):
    if isinstance(estimator, TwoStageRegressorCV) or estimator.noise_var is not None:
        return {}
    reason = "leave-one-out drops a row with its whole weight, not one of its repeats"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@parametrize_with_checks(
    [
        TwoStageRegressor(0.01),
        TwoStageRegressor(0.01, noise_var=1.0),
        TwoStageRegressorCV(),
        TwoStageRegressor(0.01, noise_var=1.0, standardize=True),
        TwoStageRegressorCV(0.01, norm=np.inf),
    ],
    expected_failed_checks=get_expected_failures,
)
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_estimator_checks(estimator, check):
    check(estimator)


def test_parallel_grid_search_over_a_pipeline_matches_manual_folds():
    pipeline, grid = make_pipeline(StandardScaler(), TwoStageRegressor(0.1)), [0.1, 100]
    search = GridSearchCV(pipeline, {"twostageregressor__ridge_alpha": grid}, cv=LabeledKFold(3), n_jobs=2)
    scores = search.fit(X, y).cv_results_["mean_test_score"]
    for penalty, score in zip(grid, scores, strict=True):
        model = clone(pipeline).set_params(twostageregressor__ridge_alpha=penalty)
        folds = LabeledKFold(3).split(X, y)
        assert_allclose(
            score, np.mean([model.fit(X[train], y[train]).score(X[test], y[test]) for train, test in folds])
        )


def test_weights_and_groups_are_routed():
    weight, groups = np.linspace(1, 2, 80), np.arange(80) % 7
    expected = TwoStageRegressorCV(cv=GroupKFold(3)).fit(StandardScaler().fit_transform(X), y, weight, groups)
    with sklearn.config_context(enable_metadata_routing=True):
        model = TwoStageRegressorCV(cv=GroupKFold(3)).set_fit_request(sample_weight=True, groups=True)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), model)
        pipeline.fit(X, y, sample_weight=weight, groups=groups)
    assert_allclose(model.cv_loss_, expected.cv_loss_)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: TransformedTargetRegressor(model).fit(X, y),
        lambda model: BaggingRegressor(model).fit(X, y),
        lambda model: MultiOutputRegressor(model).fit(X, np.column_stack([y, y])),
        lambda model: RFE(model).fit(X, y),
        lambda model: make_pipeline(SelectKBest(k=2), model).fit(X, y),
        lambda model: cross_val_score(model, X, y, scoring="r2", error_score="raise"),
    ],
)
def test_documented_meta_estimators_reject_unlabeled_rows(call):
    with pytest.raises(ValueError, match="NaN"):
        call(TwoStageRegressor(0.1))


def test_built_in_scorers_work_with_labeled_k_fold():
    model = TwoStageRegressor(0.1)
    assert_allclose(*(cross_val_score(model, X, y, cv=LabeledKFold(), scoring=name) for name in ("r2", None)))


def test_pickles_name_only_public_paths():
    stored = [estimator(0.1).fit(X, y) for estimator in ESTIMATORS]
    stored += [TwoStageRegressorCV(cv=LabeledKFold()).fit(X, y), cv_path(X, y, [1], [0.1])]
    pickled_strings = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(stored))}
    assert {string for string in pickled_strings if "fastadv" in string} == {"fastadv"}


PICKLES = Path(__file__).parents[1] / "pickles"
STORED = [(1, estimator.__name__) for estimator in ESTIMATORS] + [
    (2, name) for name in fastadv.__all__ if "Regressor" in name or "Classifier" in name
]


@pytest.mark.parametrize(("version", "name"), STORED)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_of_formats_1_and_2_load(version, name):
    """Each file holds a fitted model, its data and its predictions. Never write them again."""
    model, X, y, predictions = pickle.loads((PICKLES / f"{version}-{name}.pkl").read_bytes())
    assert type(model) is getattr(fastadv, name)
    assert version > 1 or (model.threat is None and model.standardize is False)
    assert_allclose(model.predict(X), predictions, rtol=1e-12)
    refitted = clone(model).fit(X, y)
    assert vars(refitted).keys() == vars(model).keys()
    # A search may end at another point that is as good, so the stored choice is passed back.
    if name.endswith("CV"):
        refitted.set_params(epsilon=model.epsilon_, ridge_alphas=[model.ridge_alpha_])
    if hasattr(model, "train_epsilon_"):
        refitted.set_params(train_epsilons=[model.train_epsilon_])
    if name == "PseudoLabelRegressor":
        refitted.set_params(ridge_alpha=model.ridge_alpha_)
    if name == "PseudoLabelClassifier":
        refitted.set_params(teacher=FrozenEstimator(model.teacher_))
    assert_allclose(refitted.fit(X, y).predict(X), predictions, rtol=1e-4)
    assert model.epsilon_ == refitted.epsilon_
    for attribute in ("epsilon_", "epsilon_max_", "clean_loss_", "uses_pool_"):
        assert np.ndim(getattr(model, attribute, 0)) == 0
    if name.endswith("CV"):
        assert model.cv_std_error_.shape == model.cv_loss_.shape
    if name == "TwoStageRegressorCV":
        assert model.uses_pool_ is True and np.isnan(model.cv_std_error_).all()
    elif name.endswith("CV"):
        assert np.isnan(model.clean_loss_)
    if "Classifier" in name:
        assert np.isnan(model.epsilon_max_)


@pytest.mark.parametrize("path", sorted(PICKLES.glob("[34]-*.pkl")), ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_of_formats_3_and_4_load(path):
    """Each file holds a fitted model, its data, its predictions and its loss or accuracy under attack."""
    model, X, y, predictions, metric_under_attack = pickle.loads(path.read_bytes())
    if isinstance(X, dict):  # stored by column, so that the file does not depend on pandas' version
        X = pd.DataFrame(X)
    assert type(model) is getattr(fastadv, path.stem.partition("-")[2])
    assert_allclose(model.predict(X), predictions, rtol=1e-12)
    metric = fastadv.metrics.robust_accuracy if is_classifier(model) else fastadv.metrics.adversarial_mse
    assert_allclose(metric(model, X, y), metric_under_attack, rtol=1e-9)
    assert vars(clone(model).fit(X, y)).keys() == vars(model).keys()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_partial_fit_continues_a_format_3_pickle():
    model, X, y, *_ = pickle.loads((PICKLES / "3-TwoStageRegressor.pkl").read_bytes())
    assert "ranges" not in model._history["patterns"][0][1]
    expected = clone(model).fit(np.vstack([X, 2 * X, 3 * X]), np.tile(y, 3))
    model = pickle.loads(pickle.dumps(model.partial_fit(2 * X, y)))
    assert_allclose(model.partial_fit(3 * X, y).coef_, expected.coef_, rtol=1e-8)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("later_value", [1e6 / 3, 1e6 / 3 + 1])
def test_format_3_moments_recover_the_ranges_of_constant_columns(later_value, standardize):
    """Format 3 stored no column ranges. The last column is constant in each batch, and may differ between."""
    first, second = (np.column_stack([X, np.full(80, value)]) for value in (1e6 / 3, later_value))
    model = TwoStageRegressor(0.1, noise_var=1.0, standardize=standardize).partial_fit(first, y)
    history = model._history
    for moments in filter(None, [history["patterns"][0][1], history["pooled"], history["spreads"]]):
        del moments["ranges"]
    expected = clone(model).fit(np.vstack([first, second]), np.concatenate([y, y + 1]))
    assert_allclose(model.partial_fit(second, y + 1).coef_, expected.coef_, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(
    ("model", "attribute"),
    [
        (TwoStageRegressor([0.1, 0.2]), "epsilon_"),
        (AdversarialRegressor(threat=[0.1, 0, 0, 0]), "epsilon_"),
        (PseudoLabelRegressor(0.1, 2.0), "ridge_alpha_"),
        (TwoStageRegressorCV(0.1), "uses_pool_"),
        (AdversarialRegressorCV(0.0, [1.0], train_epsilons=[0.0]), "clean_loss_"),
    ],
)
def test_missing_attribute_is_migrated_for_each_target(model, attribute):
    assert not hasattr(pickle.loads(pickle.dumps(clone(model))), attribute)
    model = clone(model).fit(X, np.column_stack([y, 2 * y]))
    expected = vars(model).pop(attribute)
    assert_allclose(getattr(pickle.loads(pickle.dumps(model)), attribute), expected, strict=True)
