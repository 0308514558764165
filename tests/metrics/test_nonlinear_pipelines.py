"""The metrics of nonlinear pipelines under ℓ∞ threats, against enumeration of each row's reachable values."""

import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    PowerTransformer,
    QuantileTransformer,
    SplineTransformer,
    StandardScaler,
    TargetEncoder,
)
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from fastadv import Direction, Move, Swap
from fastadv.metrics import adversarial_mse, attack, certified_radius, robust_accuracy, vulnerability
from fastadv.plot import AttackDisplay, VulnerabilityDisplay

N_ROWS = 90
HOUSING = ["family", "own", "rent"]
THREAT = {
    "income": Move(0.4, 0.7, relative=True, bounds=(0.2, None)),
    "count": Move(2, 1, bounds=(0, 9), integer=True, where={"flag": 0}),
    "housing": Swap({"rent": ["own", "family"], "family": ["own"]}),
}


def make_bins(n_bins=6, **options):
    return KBinsDiscretizer(n_bins, **{"encode": "onehot-dense", "strategy": "uniform", **options})


def make_ratio():
    return FunctionTransformer(lambda pair: np.asarray(pair)[:, :1] / np.asarray(pair)[:, 1:])


# The steps that a real column can pass through, and whether they also take the fixed column "age".
REAL_STEPS = {
    "log": (lambda: FunctionTransformer(np.log), False),
    "power": (PowerTransformer, False),
    "quantile": (lambda: QuantileTransformer(n_quantiles=20), False),
    "clip": (lambda: MinMaxScaler(clip=True), False),
    "bins": (make_bins, False),
    "bins and linear": (lambda: make_union(make_bins(), StandardScaler()), False),
    "binarizer": (lambda: make_pipeline(StandardScaler(), Binarizer()), False),
    "spline": (SplineTransformer, False),
    "periodic spline": (lambda: SplineTransformer(extrapolation="periodic"), False),
    "log spline": (lambda: make_pipeline(FunctionTransformer(np.log), SplineTransformer(6, 2)), False),
    "quartic": (lambda: make_pipeline(StandardScaler(), PolynomialFeatures(4)), False),
    "custom": (lambda: FunctionTransformer(lambda x: np.hstack([np.abs(x - 2), np.log(x)])), False),
    "cubic interaction": (lambda: make_pipeline(StandardScaler(), PolynomialFeatures(3)), True),
    "ratio": (make_ratio, True),
    "binned ratio": (lambda: make_pipeline(make_ratio(), make_bins(), PolynomialFeatures(1)), True),
}
COUNT_STEPS = [lambda: OneHotEncoder(handle_unknown="ignore"), make_bins, SplineTransformer, StandardScaler]
LEVEL_STEPS = [OneHotEncoder, OrdinalEncoder, lambda: TargetEncoder(target_type="continuous", cv=2)]


def make_table(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "housing": pd.Categorical(rng.choice(HOUSING, N_ROWS)),
            "income": rng.uniform(0.5, 4, N_ROWS),
            "age": rng.uniform(1, 2, N_ROWS),
            "count": rng.integers(0, 10, N_ROWS),
            "flag": rng.random(N_ROWS) < 0.3,
        }
    )
    y = np.sin(2 * X.income * X.age) + 0.4 * X.income + np.cos(X["count"]) / 2 + (X.housing == "own")
    return X, y.to_numpy() + 0.2 * rng.normal(size=N_ROWS)


def make_random_pipeline(step_name, seed, estimator):
    rng = np.random.default_rng(seed)
    make_step, takes_age = REAL_STEPS[step_name]
    transformer = make_column_transformer(
        (make_step(), ["income", "age"] if takes_age else ["income"]),
        (rng.choice(COUNT_STEPS)(), [3]),
        (rng.choice(LEVEL_STEPS)(), ["housing"]),
        sparse_threshold=0,
    )
    return make_pipeline(transformer, estimator)


def enumerate_row(row, epsilon, n_points):
    """Return a grid over the rows that ``THREAT`` allows, from its definition."""
    incomes = np.linspace(
        max(0.2, row.income * (1 - 0.4 * epsilon)), row.income * (1 + 0.7 * epsilon), n_points
    )
    steps = [0] if row.flag else range(-int(2 * epsilon), int(epsilon) + 1)
    counts = [row["count"] + step for step in steps if 0 <= row["count"] + step <= 9]
    levels = HOUSING[:] if row.housing == "rent" else {row.housing, "own"}
    return itertools.product(levels, incomes, [row.age], counts, [row.flag], [row.name])


def evaluate_grid(function, X, epsilon=1, n_points=150):
    """Return ``function`` on the grid of each row of X, grouped by row."""
    points = [point for _, row in X.iterrows() for point in enumerate_row(row, epsilon, n_points)]
    grid = pd.DataFrame(points, columns=[*X.columns, "row"])
    return pd.Series(function(grid[X.columns])).groupby(grid.row)


def assert_reachable(attacked, X):
    assert (attacked.income >= np.maximum(0.2, 0.6 * X.income) - 1e-12).all()
    assert (attacked.income <= 1.7 * X.income + 1e-12).all()
    steps = attacked["count"] - X["count"]
    assert steps.isin([-2, -1, 0, 1]).all() and not steps[X.flag].any()
    assert attacked["count"].between(0, 9).all()
    assert ((attacked.housing == X.housing) | (attacked.housing == "own") | (X.housing == "rent")).all()
    assert attacked.housing.dtype == X.housing.dtype
    assert attacked[["age", "flag"]].equals(X[["age", "flag"]])


def check_regression_attack(model, X, y):
    """Assert that the attack is feasible and as strong as every point of the grid, and return its MSE."""
    attacked = attack(model, X, y, threat=THREAT)
    assert_reachable(attacked, X)
    errors = np.abs(y - model.predict(attacked))
    predictions = evaluate_grid(model.predict, X)
    assert (errors >= np.maximum(predictions.max() - y, y - predictions.min()) - 1e-8).all()
    return np.mean(errors**2)


@pytest.mark.parametrize(("seed", "step_name"), list(enumerate(REAL_STEPS)))
def test_regression_matches_enumeration(seed, step_name):
    X, y = make_table(seed)
    model = make_random_pipeline(step_name, seed, Ridge(1e-3)).fit(X, y)
    check_regression_attack(model, X[:10], y[:10])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: TransformedTargetRegressor(
            model, func=lambda y: -np.log(y), inverse_func=lambda y: np.exp(-y)
        ),
        lambda model: make_pipeline(model[0], PoissonRegressor(alpha=1e-2)),
    ],
    ids=["negative log target", "poisson"],
)
def test_monotone_link_matches_enumeration(wrap):
    X, y = make_table(0)
    y = np.exp(y)
    model = wrap(make_random_pipeline("bins", 0, Ridge())).fit(X, y)
    X, y = X[:8], y[:8]
    assert adversarial_mse(model, X, y, threat=THREAT) == pytest.approx(check_regression_attack(model, X, y))
    predictions, clean = evaluate_grid(model.predict, X), model.predict(X)
    max_changes = np.maximum(predictions.max() - clean, clean - predictions.min())
    assert vulnerability(model, X, threat=THREAT).sum() == pytest.approx(max_changes.mean())


@pytest.mark.parametrize(
    ("step_name", "classifier", "n_classes"),
    [
        ("cubic interaction", RidgeClassifier(), 3),
        ("log", OneVsRestClassifier(RidgeClassifier()), 3),
        ("spline", FixedThresholdClassifier(LogisticRegression(alpha=0.03), threshold=0.3), 2),
        ("bins", CalibratedClassifierCV(RidgeClassifier(), method="isotonic", cv=2, ensemble=False), 2),
        (
            "log",
            FixedThresholdClassifier(
                CalibratedClassifierCV(RidgeClassifier(), cv=2, ensemble=False), threshold=0.4
            ),
            2,
        ),
    ],
)
def test_classification_matches_enumeration(step_name, classifier, n_classes):
    X, y = make_table(1)
    labels = np.asarray(pd.qcut(y, n_classes, labels=False))
    model = make_random_pipeline(step_name, 1, classifier).fit(X, labels)
    X, labels = X[:25], labels[:25]
    predictions = evaluate_grid(model.predict, X, 0.5, 40)
    is_robust = (predictions.min() == labels) & (predictions.max() == labels)
    assert 0 < is_robust.mean() < model.score(X, labels)
    assert robust_accuracy(model, X, labels, 0.5, threat=THREAT) == pytest.approx(is_robust.mean())
    assert_array_equal(model.predict(attack(model, X, labels, 0.5, threat=THREAT)) == labels, is_robust)


def test_certified_radius_matches_enumeration():
    X, y = make_table(2)
    model = make_random_pipeline("bins and linear", 2, LogisticRegression(alpha=0.03)).fit(
        X, y > np.median(y)
    )
    X = X[:20]
    radii = certified_radius(model, X, threat=THREAT)
    assert (radii == 0).any() and (radii > 0.5).any()
    for epsilon in (1e-3, 0.2, 0.7, 2):
        predictions = evaluate_grid(model.predict, X, epsilon, 60)
        assert_array_equal(radii > epsilon, predictions.nunique() == 1)


@pytest.mark.parametrize("step", [MinMaxScaler(clip=True), make_bins()])
def test_radius_of_row_in_flat_region_is_finite(step):
    X = np.linspace(0, 6, 61)[:, None]
    model = make_pipeline(step, LogisticRegression(alpha=0.01)).fit(X, X[:, 0] > 3)
    row = np.array([[50.0]])
    (radius,) = certified_radius(model, row, np.inf)
    assert_array_equal(model.predict(row - radius * np.array([[1], [1 + 1e-9]])), [True, False])
    assert certified_radius(model, row, threat=Move(up=1)) == np.inf
    assert certified_radius(model, row, threat=Move(1, 1, bounds=(5, 60))) == np.inf
    with pytest.raises(ValueError, match="must be affine"):
        certified_radius(model, row, 2)


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(min_samples_leaf=12),
        make_pipeline(FunctionTransformer(lambda X: np.abs(X - 3) < 1), LogisticRegression()),
    ],
)
def test_model_that_is_flat_near_the_row_raises_under_l2(model):
    X = np.linspace(0, 6, 61)[:, None]
    model.fit(X, (np.abs(X[:, 0] - 3) < 1) ^ (np.arange(61) % 6 == 0))
    with pytest.raises(ValueError, match="must be affine"):
        certified_radius(model, [[50.0]], 2)
    with pytest.raises(ValueError, match="must be affine"):
        robust_accuracy(model, [[50.0]], [False], 52, 2)


def test_immune_pipeline_has_infinite_radii():
    X = np.random.default_rng(0).normal(size=(20, 3))
    model = make_pipeline(FunctionTransformer(np.asarray), LogisticRegression()).fit(X, X[:, 0] > 0)
    model[-1].coef_[:] = [0.3, -0.1, 0]
    for norm in (2, np.inf):
        assert np.isinf(certified_radius(model, X, norm, threat=[0, 0, 1])).all()
    # In floating point, 0.3 − 3 × 0.1 is about 6e-17, so these radii may be finite.
    assert certified_radius(model, X, threat=Direction([1, 3, 0])).min() > 1e12


def test_radius_ends_where_model_is_undefined():
    X = np.linspace(1, 6, 30)[:, None]
    model = make_pipeline(FunctionTransformer(np.log), LogisticRegression()).fit(X, X[:, 0] > 3)
    boundary = np.exp(-model[-1].intercept_[0] / model[-1].coef_[0, 0])
    radii = certified_radius(model, [[2.0], [5.0]], threat=Move(down=0.5))
    assert_allclose(radii, [4, 2 * (5 - boundary)], rtol=1e-8)
    with pytest.raises(ValueError, match=r"not defined .* column 0"):
        robust_accuracy(model, X, X[:, 0] > 3, 2, np.inf)


@pytest.mark.parametrize("seed", range(4))
def test_rare_interaction_with_fixed_flag_is_found(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.random(200) < 0.02, np.arange(200) % 20 == 7]).astype(float)
    X[7, 0] = 1
    model = make_pipeline(FunctionTransformer(lambda X: X[:, :1] * X[:, 1:]), Ridge(1e-9)).fit(
        X, 6 * X.prod(1)
    )
    X = X[8:] * [0, 1]
    y = model.predict(X)
    expected = 36 * X[:, 1].mean()
    assert adversarial_mse(model, X, y, threat=[Move(1, 1, bounds=(0, 1)), 0]) == pytest.approx(expected)
    assert adversarial_mse(model, X, y, norm=np.inf, threat=[1, 0]) == pytest.approx(expected)
    for threat in ([1, 0], Direction([1, 0])):
        with pytest.raises(ValueError, match="slope differs between rows"):
            adversarial_mse(model, X, y, norm=2, threat=threat)


def test_sentinel_is_missing_and_can_be_reached():
    X = np.array([[-999.0], [1], [2], [3], [4], [-999]])
    y = np.array([9.0, 1, 2, 3, 4, 9])
    results = []
    for sentinel in (-999, np.nan):
        table = np.where(X == -999, sentinel, X)
        model = make_pipeline(SimpleImputer(missing_values=sentinel, add_indicator=True), Ridge()).fit(
            table, y
        )
        results.append(adversarial_mse(model, table, y, 0.5, np.inf))
    assert results[0] == pytest.approx(results[1])
    model = make_pipeline(SimpleImputer(missing_values=0, add_indicator=True), Ridge(1e-6))
    model.fit(np.maximum(X, 0), y)
    assert_array_equal(attack(model, [[1.0], [3.0]], [1, 0], 1.5, np.inf), [[0], [4.5]])
    with pytest.raises(ValueError, match="sentinel is within reach"):
        adversarial_mse(model, [[1.0]], [1], 1.5, 2)


def test_cubic_with_both_turning_points_between_samples():
    """The location of the cubic depends on the row, so the shared grid does not find its local maximum."""
    X = np.random.default_rng(0).uniform(-3, 3, (60, 2))
    model = make_pipeline(PolynomialFeatures(3), Ridge(1e-10)).fit(
        X, (X[:, 0] - X[:, 1]) ** 3 - 0.03 * X[:, 0]
    )
    rows = np.array([[-2.0, 2.0], [-0.85, 0.0]])
    assert attack(model, rows, [-99, -99], norm=np.inf, threat=[1, 0])[1, 0] == pytest.approx(-0.1, abs=1e-4)


def test_long_integer_range_matches_enumeration():
    X = np.arange(100.0)[:, None]
    model = make_pipeline(make_union(SplineTransformer(8), make_bins(7)), Ridge(0.01)).fit(
        X, np.sin(X[:, 0] / 6)
    )
    highest = model.predict((X + np.arange(-20, 16)).reshape(-1, 1)).reshape(100, -1).max(axis=1)
    attacked = attack(model, X, np.full(100, -99), threat=Move(20.5, 15, integer=True))
    assert not (attacked % 1).any()
    assert_allclose(model.predict(attacked), highest, rtol=1e-12)


def test_encoder_without_unknown_levels_restricts_a_move():
    X = np.array([[0.0], [1], [2], [5]])
    model = make_pipeline(OneHotEncoder(), Ridge(1e-6)).fit(X, [1, 3, 2, 9])
    assert_array_equal(attack(model, X, np.zeros(4), 1.5, np.inf), [[1], [1], [1], [5]])
    assert_array_equal(attack(model, X[:1], [0], threat=[Swap()]), [[5]])  # a level of the encoder, not of X


def test_containers_and_displays_match_pandas():
    X, y = make_table(3)
    X = X.astype({"housing": str})
    model = make_random_pipeline("bins", 3, Ridge()).fit(X, y)
    attacked = attack(model, pl.from_pandas(X), y, threat=THREAT)
    assert isinstance(attacked, pl.DataFrame)
    expected = np.mean((y - model.predict(attacked.to_pandas())) ** 2)
    dask_frame = dd.from_pandas(X.assign(y=y), npartitions=1)
    assert adversarial_mse(model, dask_frame[list(X)], dask_frame["y"], threat=THREAT) == pytest.approx(
        expected
    )

    curve = AttackDisplay.from_estimators({"": model}, X, y, [0, 1, 1.5], threat=THREAT, ax=Figure().gca())
    assert_allclose(curve.losses[""][:2], [np.mean((y - model.predict(X)) ** 2), expected])
    bars = VulnerabilityDisplay.from_estimator(model, X, threat=THREAT, ax=Figure().gca())
    assert bars.names == ["housing", "income", "count"] and bars.shares.all()


def test_sparse_input_matches_dense():
    X = np.random.default_rng(0).poisson(1, (40, 3)).astype(float)
    y = np.log1p(X) @ [1, -2, 3]
    model = make_pipeline(FunctionTransformer(np.log1p), Ridge()).fit(X, y)
    threat = [Move(1, 1, bounds=(0, None)), 0, Swap([0, 4])]
    assert_allclose(
        attack(model, sparse.csr_array(X), y, threat=threat).toarray(), attack(model, X, y, threat=threat)
    )


def test_calibrated_ensemble_is_exact_or_raises():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    labels = X @ [1, -1] + rng.normal(size=200) > 0
    model = CalibratedClassifierCV(RidgeClassifier(), cv=3).fit(X, labels)
    corners = itertools.product([-0.3, 0.3], repeat=2)
    is_robust = np.all([model.predict(X + corner) == labels for corner in corners], axis=0)
    assert robust_accuracy(model, X, labels, 0.3, np.inf) == is_robust.mean()
    model.calibrated_classifiers_[0].estimator.coef_[..., 1] *= -1
    with pytest.raises(ValueError, match=r"column 1 .* ensemble=False"):
        robust_accuracy(model, X, labels, 0.3, np.inf)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([FunctionTransformer(lambda X: X.assign(d=X.a / X.c)), Ridge()], "'a' and 'c' interact"),
        ([DecisionTreeRegressor(max_depth=3)], "column 'a' cannot be located.* DecisionTreeRegressor"),
        ([FunctionTransformer(lambda X: np.sin(300 * X)), Ridge()], "column 'a' .* oscillates"),
        (
            [FunctionTransformer(lambda X: np.abs(X - 2.5)), make_bins(), Ridge()],
            "column 'a' .* not monotone",
        ),
        (
            [TransformedTargetRegressor(Ridge(), func=np.positive, inverse_func=np.sin, check_inverse=False)],
            "monotone",
        ),
    ],
)
def test_unsupported_model_raises_value_error(steps, cause):
    X = pd.DataFrame(np.random.default_rng(0).uniform(2, 3, (60, 3)), columns=list("abc"))
    y = 9 * X.a / X.c
    with pytest.raises(ValueError, match=cause):
        adversarial_mse(make_pipeline(*steps).fit(X, y), X, y, 0.3, np.inf)
