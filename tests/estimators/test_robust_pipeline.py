"""RobustPipeline propagates a threat on the raw table to its estimator, as a manual conversion would."""

import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import savgol_filter
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    StandardScaler,
    TargetEncoder,
)
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastadv import (
    AdversarialClassifier,
    AdversarialClassifierCV,
    AdversarialRegressor,
    AdversarialRegressorCV,
    Move,
    RobustPipeline,
    TwoStageRegressor,
    TwoStageRegressorCV,
    prediction_intervals,
)
from fastadv.metrics import adversarial_mse, adversarial_scorer, attack, robust_accuracy, vulnerability
from fastadv.plot import AttackDisplay, CVCurveDisplay, TradeoffDisplay, VulnerabilityDisplay

rng = np.random.default_rng(0)
X = rng.normal(size=(70, 8)).cumsum(axis=1) * np.geomspace(1, 20, 8) + 5
y = X @ (rng.normal(size=8) / X.std(axis=0)) + 0.3 * rng.normal(size=70)
RADII = 0.05 * X.std(axis=0) * [1, 0, 2, 1, 0, 1, 1, 3]
DIRECTIONS = 0.3 * rng.normal(size=(2, 8))
GAMING = {"income": Move(up=0.3, relative=True), "owns": Move(up=1, bounds=(0, 1)), "age": 2}
THREAT_PARAMS = {"threat": GAMING, "norm": np.inf}


def make_applicants(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "job": rng.choice(["a", "b", "c"], n_rows),
            "income": 100 * rng.lognormal(0, 0.5, n_rows),
            "age": rng.integers(20, 70, n_rows),
            "owns": rng.integers(0, 2, n_rows),
        }
    )
    labels = (
        frame.income / 30 - frame.age / 10 + 3 * frame.owns + (frame.job == "a") + rng.normal(size=n_rows)
    )
    frame.loc[rng.random(n_rows) < 0.1, "income"] = np.nan
    return frame, labels.to_numpy()


FRAME, LABELS = make_applicants(120)


def make_encoder(text=None, **options):
    numeric_steps = make_pipeline(SimpleImputer(), StandardScaler())
    text = text or OneHotEncoder(sparse_output=False)
    return make_column_transformer((text, ["job"]), (numeric_steps, ["income", "age", "owns"]), **options)


def differentiate(rows):
    return savgol_filter(rows, 5, 2, deriv=1)


@parametrize_with_checks(
    [
        RobustPipeline(StandardScaler(), TwoStageRegressor(0.01, noise_var=1.0)),
        RobustPipeline(StandardScaler(with_mean=False), AdversarialClassifier(0.01, norm=np.inf)),
    ],
    expected_failed_checks=lambda _: {
        "check_array_api_same_namespace": "its steps are on the host, so it accepts X on any device"
    },
)
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("threat", [None, RADII, DIRECTIONS], ids=["ball", "radii", "directions"])
@pytest.mark.parametrize(
    "transformer",
    [
        StandardScaler(copy=False),
        PCA(5, whiten=True),
        FunctionTransformer(differentiate),
        FrozenEstimator(PCA(4).fit(X[:30])),
    ],
)
def test_l2_threat_matches_manual_propagation(transformer, threat):
    table = X.copy()
    model = RobustPipeline(transformer, TwoStageRegressor(0.1, threat=threat)).fit(table, y)
    assert_array_equal(table, X)
    step = clone(transformer).fit(X, y)
    directions = np.eye(8) if threat is None else np.diag(threat) if threat.ndim == 1 else threat
    propagated = step.transform(directions.copy()) - step.transform(0 * directions)
    expected = TwoStageRegressor(0.1, threat=propagated).fit(step.transform(X.copy()), y)
    assert_allclose(model.predict(X.copy()), expected.predict(step.transform(X.copy())), rtol=1e-7, atol=1e-8)
    assert adversarial_mse(model, X, y) == pytest.approx(
        adversarial_mse(expected, step.transform(X.copy()), y)
    )


@pytest.mark.parametrize("norm", [2, np.inf])
def test_wide_scaler_is_propagated_without_dense_jacobian(norm):
    table = np.random.default_rng(0).normal(size=(20, 1500)) * np.geomspace(1e-3, 1e3, 1500)
    radii = np.where(np.arange(1500) % 7, np.linspace(1e-6, 1e-5, 1500), 0)
    transformer = make_pipeline(StandardScaler(), FunctionTransformer(np.fliplr))
    model = RobustPipeline(transformer, TwoStageRegressor(threat=radii, norm=norm, noise_var=1.0))
    tracemalloc.start()
    model.fit(table, y[:20])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_allclose(model.estimator_.threat, (radii / table.std(axis=0))[::-1], rtol=1e-12)
    assert peak < 8 * 1500**2


def test_one_nonlinear_column_among_many_is_rejected():
    table = np.random.default_rng(0).normal(size=(20, 150))
    clip_last = FunctionTransformer(lambda rows: np.column_stack([rows[:, :-1], rows[:, -1].clip(-1)]))
    with pytest.raises(ValueError, match="must be affine"):
        RobustPipeline(clip_last, TwoStageRegressor(0.01)).fit(table, y[:20])


def test_steps_are_accessible_as_in_a_pipeline():
    model = RobustPipeline(StandardScaler(), TwoStageRegressor(threat=RADII))
    assert len(model) == 2 and list(model) == [model.transformer, model.estimator]
    model.fit(X, y)
    assert model[0] is model["transformer"] is model.named_steps.transformer is model.transformer_
    assert model[-1] is model.named_steps["estimator"] is model.estimator_
    assert_array_equal(model[1:].predict(model[:-1].transform(X)), model.predict(X))
    assert_array_equal(clone(model[:]).fit(X, y).predict(X), model.predict(X))
    html = sklearn.utils.estimator_html_repr(model)
    assert '<div class="sk-serial">' in html and "StandardScaler" in html and "TwoStageRegressor" in html


def test_omitted_epsilon_is_tuned():
    model = RobustPipeline(FunctionTransformer(lambda rows: 10 * rows), TwoStageRegressorCV()).fit(X / 100, y)
    assert model.epsilon_ == pytest.approx(TwoStageRegressorCV().fit(X / 100, y).epsilon_, rel=0.05)


def test_radii_of_summed_columns_are_summed():
    difference = FunctionTransformer(lambda rows: rows[:, :4] - rows[:, 4:])
    model = RobustPipeline(difference, AdversarialRegressor(0.1, threat=RADII, norm=np.inf)).fit(X, y)
    assert_allclose(model.estimator_.threat, RADII[:4] + RADII[4:])


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
@pytest.mark.parametrize(
    "transformer",
    [
        make_encoder(),
        make_encoder().set_output(transform="pandas"),
        make_encoder(OneHotEncoder(), sparse_threshold=1),
    ],
    ids=["array", "frame", "sparse"],
)
def test_moves_with_text_columns_and_missing_values(transformer, convert):
    if convert is pl.from_pandas and hasattr(transformer, "_sklearn_output_config"):
        transformer = make_encoder().set_output(transform="polars")
    model = RobustPipeline(transformer, TwoStageRegressor(0.5, **THREAT_PARAMS)).fit(convert(FRAME), LABELS)
    step = make_encoder().fit(FRAME)
    low = step.transform(FRAME.assign(age=FRAME.age - 1))
    high = step.transform(
        FRAME.assign(age=FRAME.age + 1, income=1.15 * FRAME.income, owns=(FRAME.owns + 0.5).clip(0, 1))
    )
    centers, half_widths = (low + high) / 2, high - low  # per unit of epsilon
    sizes = half_widths @ (1 / centers.std(axis=0))
    radii = sizes @ half_widths / np.sqrt(len(sizes) * sizes @ sizes)
    expected = TwoStageRegressor(0.5, threat=radii, norm=np.inf).fit(centers, LABELS)
    assert_allclose(model.predict(convert(FRAME)), expected.predict(step.transform(FRAME)), atol=1e-8)


def test_metrics_and_displays_use_raw_threat():
    labels = np.where(LABELS > 1, "good", "bad")
    serialized = pickle.dumps(
        RobustPipeline(make_encoder(), AdversarialClassifierCV(**THREAT_PARAMS, cv=3)).fit(FRAME, labels)
    )
    assert b"fastadv." not in serialized
    model = pickle.loads(serialized)
    for deployed in (model, FixedThresholdClassifier(model, threshold=0.25)):
        moved = attack(deployed, FRAME, labels)
        accuracy = np.mean(deployed.predict(moved) == labels)
        assert (
            robust_accuracy(deployed, FRAME, labels)
            == robust_accuracy(deployed, FRAME, labels, **THREAT_PARAMS)
            == accuracy
        )
        assert set(moved.owns) == {0, 1} and moved.income.isna().equals(FRAME.income.isna())
    curve = AttackDisplay.from_estimators({"model": deployed}, FRAME, labels, ax=Figure().gca())
    assert curve.losses["model"][10] == accuracy
    bars = VulnerabilityDisplay.from_estimator(model, FRAME, ax=Figure().gca())
    assert bars.names == ["income", "age", "owns"]
    assert_allclose(bars.shares, vulnerability(model, FRAME, **THREAT_PARAMS)[1:])
    assert CVCurveDisplay.from_estimator(model, ax=Figure().gca()).loss.min() == model.estimator_.best_loss_


def test_tuning_displays_use_propagated_threat():
    model = RobustPipeline(PCA(6), TwoStageRegressorCV(ridge_alphas=[0.1, 10], threat=RADII)).fit(X, y)
    assert_allclose(
        CVCurveDisplay.from_estimator(model, X, y, ax=Figure().gca()).loss, model.estimator_.cv_loss_
    )
    tradeoff = TradeoffDisplay.from_estimator(model, X, y, [0, 1], ax=Figure().gca())
    assert tradeoff.adversarial_loss[1] == pytest.approx(model.estimator_.best_loss_)


@pytest.mark.parametrize(
    ("text", "cls"),
    [
        (None, TwoStageRegressorCV),
        (None, AdversarialRegressorCV),
        (TargetEncoder(cv=KFold(3), target_type="continuous"), TwoStageRegressorCV),
    ],
)
def test_intervals_cover_under_attack(text, cls):
    frame, labels = make_applicants(400, 1)
    new_frame, new_labels = make_applicants(2000, 2)
    model = RobustPipeline(make_encoder(text), cls(ridge_alphas=[0.1], cv=4, **THREAT_PARAMS)).fit(
        frame, labels
    )
    low, high = prediction_intervals(model, frame, labels, attack(model, new_frame, new_labels))
    assert np.mean((low <= new_labels) & (new_labels <= high)) == pytest.approx(0.9, abs=0.04)


def test_unlabeled_rows_reach_estimator_but_not_supervised_steps():
    partial_y = np.where(np.arange(70) % 3, y, np.nan)
    labeled = ~np.isnan(partial_y)
    estimator = TwoStageRegressor(threat=RADII)
    model = RobustPipeline(StandardScaler(), estimator).fit(X, partial_y)
    assert model.transformer_.n_samples_seen_ == 70
    model = RobustPipeline(SelectKBest(f_regression, k=4), estimator).fit(X, partial_y)
    selected = SelectKBest(f_regression, k=4).fit(X[labeled], y[labeled]).get_support()
    assert_allclose(
        model.estimator_.coef_, TwoStageRegressor(threat=RADII[selected]).fit(X[:, selected], partial_y).coef_
    )


def test_weights_and_groups_are_forwarded():
    weight, groups = np.linspace(0.5, 2, 70), np.arange(70) // 7
    model = RobustPipeline(FunctionTransformer(), TwoStageRegressorCV(threat=RADII))
    expected = clone(model.estimator).fit(X, y, weight, groups)
    assert model.fit(X, y, weight, groups).estimator_.best_loss_ == pytest.approx(expected.best_loss_)
    with sklearn.config_context(enable_metadata_routing=True):
        for estimator in (model, expected):
            estimator.set_fit_request(groups=True)
        options = {"cv": GroupKFold(2), "params": {"sample_weight": weight, "groups": groups}}
        assert_allclose(
            *(cross_validate(estimator, X, y, **options)["test_score"] for estimator in (model, expected))
        )


def test_search_score_is_invariant_to_feature_units():
    model = RobustPipeline(StandardScaler(), AdversarialRegressor(threat=RADII))
    grid = {"transformer": [StandardScaler(), PCA(), FunctionTransformer(lambda rows: 1000 * rows)]}
    scores = (
        GridSearchCV(model, grid, scoring=adversarial_scorer(), cv=2).fit(X, y).cv_results_["mean_test_score"]
    )
    assert_allclose(scores, scores[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("transformer", "estimator", "table", "cause"),
    [
        (Normalizer(), TwoStageRegressor(0.1), X, "must be affine"),
        (FunctionTransformer(np.abs), TwoStageRegressorCV(), X, "must be affine"),
        (PCA(), TwoStageRegressor(0.1, norm=np.inf), X, "mixes the columns"),
        (PCA(), TwoStageRegressor(threat=Move(up=1), norm=np.inf), X, "mixes the columns"),
        (
            FunctionTransformer(lambda rows: rows[:, [1, 4]]),
            TwoStageRegressor(threat=RADII),
            X,
            "drops every",
        ),
        (make_encoder(), TwoStageRegressor(0.1), FRAME[:70], "text in column 'job'"),
        (StandardScaler(), TwoStageRegressor(threat=0.1 * X), X, "multiple of X"),
        (StandardScaler(), TwoStageRegressor(), X, "epsilon is needed"),
        (StandardScaler(), Ridge(), X, "one of fastadv's"),
        (StandardScaler(), TwoStageRegressor(0.1), da.from_array(X), "Dask"),
    ],
)
def test_invalid_input_raises_and_leaves_pipeline_unfitted(transformer, estimator, table, cause):
    model = RobustPipeline(transformer, estimator)
    with pytest.raises(ValueError, match=cause):
        model.fit(table, y)
    assert not hasattr(model, "n_features_in_")
