"""RobustPipeline trains through nonlinear steps and encoders, on the bounding box of each row's features."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conic import load_cvxpy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    MinMaxScaler,
    OneHotEncoder,
    PolynomialFeatures,
    QuantileTransformer,
    SplineTransformer,
    StandardScaler,
    TargetEncoder,
)

import fastadv
from fastadv import AdversarialRegressor, Move, RobustPipeline, Swap, TwoStageRegressor, TwoStageRegressorCV
from fastadv._estimators.propagator import ThreatPropagator
from fastadv.metrics import adversarial_mse

rng = np.random.default_rng(0)
N_ROWS = 150
X = np.column_stack([rng.lognormal(0, 0.6, N_ROWS), rng.random(N_ROWS) < 0.3])
y = 2 * np.log(X[:, 0]) + X[:, 1] + 0.2 * rng.normal(size=N_ROWS)
THREAT_PARAMS = {"threat": [Move(0.1, 0.2, relative=True), 0], "norm": np.inf}

FRAME = pd.DataFrame({"income": X[:, 0], "home": rng.choice(["family", "own", "rent", "van"], N_ROWS)})
GAMING = {"income": Move(up=0.3, relative=True), "home": Swap({"rent": ["own", "family"]})}


def on_first_column(*steps):
    return make_column_transformer((make_pipeline(*steps), [0]), remainder="passthrough", sparse_threshold=0)


def make_scorecard(**options):
    bins = KBinsDiscretizer(4, encode="onehot" if options else "onehot-dense")
    return make_column_transformer(
        (bins, ["income"]), (OneHotEncoder(sparse_output=bool(options)), ["home"]), **options
    )


TRANSFORMERS = {
    "log": on_first_column(FunctionTransformer(np.log)),
    "quantile": on_first_column(QuantileTransformer(n_quantiles=20)),
    "clip": on_first_column(MinMaxScaler(clip=True)),
    "bins": on_first_column(KBinsDiscretizer(5)),
    "spline": on_first_column(SplineTransformer(4, knots="quantile")),
    "quadratic": on_first_column(PolynomialFeatures(2, include_bias=False)),
    "cubic": on_first_column(PolynomialFeatures(3, include_bias=False)),
    "interaction": PolynomialFeatures(interaction_only=True, include_bias=False),
}


def enumerate_features(transform, n_points):
    """Return the features of X on a grid of each row's interval, (n_points, n_rows, n_features)."""
    return np.array([transform(X * [factor, 1]) for factor in np.linspace(0.9, 1.2, n_points)])


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_boxes_bound_the_enumerated_features_tightly(name):
    propagator = ThreatPropagator(clone(TRANSFORMERS[name]), TwoStageRegressor(**THREAT_PARAMS))
    features, boxes = propagator.fit_transform_to_boxes(X, y, None)
    grid = np.vstack(enumerate_features(np.asarray, 61))
    basis = propagator.boxes_.basis
    reachable = propagator.transformer.transform(grid).reshape(61, N_ROWS, -1)
    reachable = reachable if basis is None else reachable @ basis.toarray()
    assert_allclose(np.delete(np.ptp(reachable, axis=0), boxes.columns, axis=1), 0, atol=1e-12)
    centers = features[:, boxes.columns] + boxes.center_offsets
    for sign in (1, -1):
        excess_widths = (
            sign * centers + boxes.half_widths - (sign * reachable[..., boxes.columns]).max(axis=0)
        )
        assert excess_widths.min() > -1e-10 and excess_widths.max() < 1e-4


# The quadratic turns inside the long tail of the column, where its box is loose.
@pytest.mark.parametrize(
    ("name", "max_ratio"), [("bins", 1.05), ("spline", 1.05), ("interaction", 1.05), ("quadratic", 1.1)]
)
def test_attacked_loss_is_near_the_conic_optimum(name, max_ratio):
    cp = load_cvxpy()
    model = RobustPipeline(TRANSFORMERS[name], AdversarialRegressor(**THREAT_PARAMS)).fit(X, y)
    reachable = enumerate_features(model.transformer_.transform, 3)
    coef, intercept, errors = cp.Variable(reachable.shape[-1]), cp.Variable(), cp.Variable(N_ROWS)
    constraints = [cp.abs(y - features @ coef - intercept) <= errors for features in reachable]
    optimum = cp.Problem(cp.Minimize(cp.sum_squares(errors)), constraints).solve(cp.CLARABEL)
    loss = np.square(y - enumerate_features(model.predict, 3)).max(axis=0).sum()
    assert 0.999 * optimum < loss < max_ratio * optimum


@pytest.mark.parametrize(
    ("steps", "is_suffix_sum"),
    [
        ([KBinsDiscretizer(5, encode="onehot-dense")], True),
        ([KBinsDiscretizer(5, encode="ordinal"), OneHotEncoder(drop="first", sparse_output=False)], True),
        ([SplineTransformer(4), StandardScaler()], True),
        ([SplineTransformer(4, include_bias=False)], False),
    ],
)
def test_bins_and_splines_become_cumulative_sums(steps, is_suffix_sum):
    model = RobustPipeline(on_first_column(*steps), TwoStageRegressor(**THREAT_PARAMS)).fit(X, y)
    unscaled = make_pipeline(*(clone(step) for step in steps if not isinstance(step, StandardScaler)))
    outputs = unscaled.fit_transform(X[:, :1])
    expected = outputs[:, ::-1].cumsum(axis=1)[:, ::-1] if is_suffix_sum else outputs.cumsum(axis=1)
    is_varying = np.ptp(expected, axis=0) > 1e-9
    features = model[:-1].transform(X)[:, :-1]
    assert not features[:, ~is_varying].any()
    assert_allclose(*(StandardScaler().fit_transform(table[:, is_varying]) for table in (features, expected)))


@pytest.mark.parametrize(
    "name", [name for name in fastadv.__all__ if "Regressor" in name or "Classifier" in name]
)
def test_every_estimator_trains_on_bins_and_swaps(name):
    estimator = getattr(fastadv, name)(threat=GAMING, norm=np.inf)
    if "cv" in estimator.get_params():
        estimator.set_params(cv=2, ridge_alphas=[0.1])
    target = y + (FRAME["home"] == "van") + 0.1 * (FRAME["home"] == "own")
    labels = target > target.median() if is_classifier(estimator) else target
    serialized = pickle.dumps(RobustPipeline(make_scorecard(), estimator).fit(FRAME, labels))
    assert b"fastadv." not in serialized
    model = pickle.loads(serialized)
    coef, intercept = model._get_output_coef_and_intercept()
    predict = model.decision_function if is_classifier(model) else model.predict
    assert_allclose(
        predict(FRAME), model.transformer_.transform(FRAME) @ coef.ravel() + intercept, atol=1e-12
    )
    *_, family, own, rent, van = coef.ravel()
    assert_allclose([family, own], rent, atol=1e-6)  # no swap gains anything
    assert van > rent + 0.3  # the level that cannot be reached is still used


def test_containers_give_the_same_fit():
    estimator = TwoStageRegressorCV(threat=GAMING, norm=np.inf)
    expected = RobustPipeline(make_scorecard(), estimator).fit(FRAME, y).predict(FRAME)
    for transformer, table in [
        (make_scorecard(sparse_threshold=1), FRAME),
        (make_scorecard().set_output(transform="polars"), pl.from_pandas(FRAME)),
        (make_scorecard().set_output(transform="pandas"), FRAME.astype({"home": "category"})),
    ]:
        assert_allclose(
            RobustPipeline(transformer, estimator).fit(table, y).predict(table), expected, atol=1e-7
        )


def test_sentinel_is_as_fixed_as_nan():
    predictions = []
    for missing in (np.nan, -999):
        table = np.where((np.arange(N_ROWS) % 9 == 0)[:, None] & [True, False], missing, X)
        imputer = SimpleImputer(missing_values=missing, add_indicator=True)
        model = RobustPipeline(imputer, TwoStageRegressor(**THREAT_PARAMS))
        predictions.append(model.fit(table, y).predict(table))
    assert_allclose(*predictions)


def test_zero_epsilon_gives_the_plain_pipeline():
    model = RobustPipeline(TRANSFORMERS["spline"], TwoStageRegressor(0, norm=np.inf)).fit(X, y)
    expected = make_pipeline(clone(TRANSFORMERS["spline"]), TwoStageRegressor(0)).fit(X, y)
    assert_allclose(model.predict(X), expected.predict(X))
    assert_array_equal(model[:-1].transform(X), expected[:-1].transform(X))


@pytest.mark.parametrize(
    ("transformer", "params", "cause"),
    [
        (PolynomialFeatures(), {"epsilon": 0.1}, "0 and 1 interact"),
        (make_pipeline(TRANSFORMERS["log"], PCA()), {"epsilon": 0.1}, "mixes the columns"),
        (TRANSFORMERS["log"], {"epsilon": 5}, "not defined for every value"),
        (TRANSFORMERS["bins"], {}, "one epsilon at a time"),
        (TRANSFORMERS["bins"], {"epsilon": 0.1, "norm": 2}, "must be affine"),
        (FunctionTransformer(lambda rows: rows[:, :1]), {"threat": [0, Swap()]}, "drops every"),
    ],
)
def test_unsupported_threat_raises_value_error(transformer, params, cause):
    with pytest.raises(ValueError, match=cause):
        RobustPipeline(transformer, TwoStageRegressorCV(**{"norm": np.inf} | params)).fit(X, y)


def test_refitted_folds_accept_a_level_that_only_the_test_rows_have():
    table = FRAME.assign(home=FRAME["home"].mask(FRAME.index < 3, "boat"))
    transformer = make_column_transformer(
        (FunctionTransformer(np.log), ["income"]), (TargetEncoder(cv=KFold(2)), ["home"])
    )
    threat = GAMING | {"home": Swap({"boat": "own"})}
    train, test = np.arange(50, N_ROWS), np.arange(50)
    params = {"norm": np.inf, "noise_var": 0.5}
    tuned = TwoStageRegressorCV(threat=threat, ridge_alphas=[1.0], cv=[(train, test)], **params)
    loss = RobustPipeline(transformer, tuned).fit(table, y).estimator_.best_loss_

    # The training rows have no boat, so the Swap changes none of them.
    refitted = RobustPipeline(transformer, TwoStageRegressor(threat={"income": GAMING["income"]}, **params))
    refitted.fit(table.iloc[train], y[train])
    assert_allclose(loss, adversarial_mse(refitted, table.iloc[test], y[test], threat=threat))


@pytest.mark.parametrize(
    "threat",
    [{"home": Swap(["owm"])}, {"home": Swap({"owm": "rent"})}, {"income": Move(up=1, where={"home": "owm"})}],
)
def test_misspelled_level_raises_value_error(threat):
    model = make_pipeline(make_scorecard(), TwoStageRegressor(0)).fit(FRAME, y)
    with pytest.raises(ValueError, match="unknown level 'owm'"):
        adversarial_mse(model, FRAME, y, threat=threat)
    with pytest.raises(ValueError, match="unknown level 'owm'"):
        RobustPipeline(make_scorecard(), TwoStageRegressor(threat=threat, norm=np.inf)).fit(FRAME, y)


def test_where_on_a_column_without_an_encoder_warns_of_another_case():
    model = make_pipeline(
        on_first_column(StandardScaler()).set_params(remainder="drop"), TwoStageRegressor(0)
    )
    with pytest.warns(UserWarning, match="'own' and 'Own'"):
        adversarial_mse(model.fit(FRAME, y), FRAME, y, threat={"income": Move(up=1, where={"home": "Own"})})


@pytest.mark.parametrize("step", [StandardScaler(), FunctionTransformer(np.log), Binarizer(threshold=1)])
def test_refitted_fold_attacks_test_rows_if_no_training_row_moves(step):
    train, test = np.arange(50, N_ROWS), np.arange(50)
    table = FRAME.assign(is_new=np.arange(N_ROWS) < len(test))
    threat = {"income": Move(up=0.5, where={"is_new": True})}
    frozen = FrozenEstimator(clone(step).fit(table[["income"]]))
    transformer = make_column_transformer((frozen, ["income"]), (TargetEncoder(cv=KFold(2)), ["home"]))
    tuned = TwoStageRegressorCV(threat=threat, norm=np.inf, ridge_alphas=[1.0], cv=[(train, test)])
    loss = RobustPipeline(transformer, tuned).fit(table, y).estimator_.best_loss_

    refitted = make_pipeline(transformer, TwoStageRegressor(0)).fit(table.iloc[train], y[train])
    assert_allclose(loss, adversarial_mse(refitted, table.iloc[test], y[test], threat=threat))


def test_nested_intervals_hold_out_the_only_movable_group():
    groups = np.arange(N_ROWS) % 3
    table = np.column_stack([X, groups])
    threat = [Move(up=5, where={2: 0}), 0, 0]
    model = TwoStageRegressorCV(threat=threat, norm=np.inf).fit(table, y, groups=groups)
    low, high = fastadv.prediction_intervals(model, table, y, table[:1], groups=groups, coverage=0.7)

    # The fold that holds out group 0 trains with no attack, and has the largest errors.
    slope = TwoStageRegressor(0).fit(table[groups > 0], y[groups > 0]).coef_[0]
    assert (high - low) / 2 > 4 * slope
