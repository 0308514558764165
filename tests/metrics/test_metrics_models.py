"""The threat applies to the input of the whole model, whatever its transformers do."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import VotingRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeClassifier,
)
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    PolynomialFeatures,
    RobustScaler,
    StandardScaler,
)
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

from fastadv import Direction
from fastadv._data import tables
from fastadv.metrics import adversarial_mse, adversarial_scorer, attack, vulnerability

rng = np.random.default_rng(0)
X = rng.normal(size=(80, 3)) * [1, 2, 3] + 1
y = X @ [1, -1, 0.5] + rng.normal(size=80)
THREATS = [(2, None), (np.inf, [0.5, 0, 2]), (2, [[1, 1, 0], [0, 0, 0], [0, -1, 2]])]
COLUMNS = {
    "town": np.array(["north", "south", "east"])[np.arange(80) % 3].tolist(),
    "area": (100 + 10 * X[:, 0]).astype(np.float32),
    "rooms": np.round(X[:, 1]).astype(np.int16),
    "age": np.where(np.arange(80) % 7, X[:, 2], np.nan),
    "floor": np.arange(80) % 4,
}
NAMED_RADII = {"rooms": 1, "area": 5.0}


def make_opaque_pipeline(*steps):
    """Return a pipeline whose slopes must be estimated by finite differences."""
    return make_pipeline(FunctionTransformer(np.asarray), *steps)


def make_function_pipeline(function):
    return make_pipeline(FunctionTransformer(function), Ridge())


def make_mixed_type_pipeline(estimator=None):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town", "floor"]),
        (StandardScaler(), ["area", "rooms"]),
        (SimpleImputer(), ["age"]),
    )
    return make_pipeline(columns, *(estimator or [Ridge()]))


def compute_mse(model, table, labels=y):
    return np.mean((labels - model.predict(table)) ** 2)


@pytest.mark.parametrize(("norm", "threat"), THREATS)
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(copy=False), LinearRegression()),
        make_pipeline(MinMaxScaler(), RobustScaler(), MaxAbsScaler(), LinearRegression()),
        make_pipeline(StandardScaler(with_std=False), PCA(), PLSRegression(3)),
        make_pipeline(PCA(whiten=True), LinearRegression()),
        Pipeline(
            [("a", "passthrough"), ("b", StandardScaler()), ("c", GridSearchCV(LinearRegression(), {}))]
        ),
        GridSearchCV(make_opaque_pipeline(StandardScaler(), LinearRegression()), {}),
        FrozenEstimator(make_opaque_pipeline(LinearRegression()).fit(X, y)),
        TransformedTargetRegressor(LinearRegression()),
        TransformedTargetRegressor(LinearRegression(), transformer=MinMaxScaler()),
        TransformedTargetRegressor(LinearRegression(), func=lambda y: 3 * y, inverse_func=lambda y: y / 3),
        VotingRegressor([("a", LinearRegression()), ("b", PLSRegression(3))]),
    ],
)
def test_equivalent_models_have_equal_metrics(model, norm, threat):
    linear_model, table = LinearRegression().fit(X, y), X.copy()
    model.fit(X.copy(), y)
    for function, data in [(adversarial_mse, (table, y)), (attack, (table, y)), (vulnerability, (table,))]:
        results = (function(each, *data, 0.3, norm, threat=threat) for each in (model, linear_model))
        assert_allclose(*results, rtol=1e-9, atol=1e-12)
    assert_array_equal(table, X)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(SelectKBest(f_regression, k=2), Ridge()),
        make_pipeline(TruncatedSVD(2), Ridge()),
        make_opaque_pipeline(StandardScaler(), Lasso(1.5)),
        KernelRidge(),
    ],
)
def test_attack_follows_slopes_of_predict(model):
    slopes = model.fit(X, y).predict(np.eye(3)) - model.predict(np.zeros((1, 3)))
    signs = np.sign(model.predict(X) - y)
    assert_allclose(attack(model, X, y, 0.3, np.inf) - X, 0.3 * np.outer(signs, np.sign(slopes)), atol=1e-12)
    assert_allclose(vulnerability(model, X, 0.3, np.inf), 0.3 * np.abs(slopes), rtol=1e-9)


@pytest.mark.parametrize(
    "wrap",
    [make_opaque_pipeline, lambda model: TransformedTargetRegressor(model, transformer=MinMaxScaler())],
)
def test_wrapped_multi_target_model_matches_linear_model(wrap):
    Y = np.column_stack([np.where(np.arange(80) % 5, y, 0), 100 * X[:, 0] - y])
    model, linear_model = wrap(LinearRegression()).fit(X, Y), LinearRegression().fit(X, Y)
    Y[::5, 0] = np.nan
    for function in (adversarial_mse, attack):
        assert_allclose(function(model, X, Y, 0.3), function(linear_model, X, Y, 0.3), rtol=1e-9)


def test_score_is_invariant_to_scaler():
    grid = {"scale": [StandardScaler(), MinMaxScaler(), MinMaxScaler((0, 1000))]}
    pipeline = Pipeline([("scale", None), ("fit", LinearRegression())])
    scores = GridSearchCV(pipeline, grid, scoring=adversarial_scorer(0.3)).fit(X, y).cv_results_
    assert_allclose(scores["mean_test_score"], scores["mean_test_score"][0])


@pytest.mark.parametrize("epsilon", [1e-12, 0.3, 1e6])
@pytest.mark.parametrize("n_rows", [1, 80])
@pytest.mark.parametrize("scaler", [StandardScaler(), None])
@pytest.mark.parametrize(
    "table",
    [
        X + np.array([1e12, 0, -1e7]),
        X * [1e-14, 1, 1e14],
        X * 1e-30,
        (X + np.array([1e4, 0, 0])).astype(np.float32),
        np.round(10 * X).astype(np.int8),
        np.round(10 * X).astype(np.int64) + 1_700_000_000,
        X > 1,
    ],
    ids=["large offset", "graded", "tiny", "float32", "int8", "timestamps", "bool"],
)
def test_finite_difference_slopes_are_accurate(table, scaler, n_rows, epsilon):
    model = make_opaque_pipeline(scaler, Ridge(solver="svd")).fit(table, y)
    slopes = model[-1].coef_.astype(np.float64) / (1 if scaler is None else model[1].scale_)
    # A slope is zero if its finite difference is below the rounding error of the output at every step size.
    assert_allclose(
        vulnerability(model, table[:n_rows], epsilon, np.inf) / epsilon, np.abs(slopes), rtol=1e-7, atol=1e-20
    )


def test_large_offset_in_fixed_column_is_accepted():
    table = X + np.array([1e12, 0, 0])
    model = make_opaque_pipeline(Ridge()).fit(table, y)
    assert_allclose(vulnerability(model, table, threat=[0, 0.01, 0])[1], 0.01 * abs(model[-1].coef_[1]))


def test_float32_model_is_accepted():
    model = make_function_pipeline(lambda X: X.astype(np.float32)).fit(X, y)
    assert_allclose(vulnerability(model, X, 1e-3, np.inf), 1e-3 * np.abs(model[-1].coef_), rtol=1e-5)


class ClippedRidge(Ridge):
    def predict(self, X):
        return np.clip(super().predict(X), -5, 5)


@pytest.mark.parametrize("epsilon", [0.01, 1.0])
@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeRegressor(max_depth=1),
        PoissonRegressor(),
        SVR(),
        ClippedRidge(),
        TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp),
        make_pipeline(MinMaxScaler(clip=True), Ridge()),
        make_pipeline(PolynomialFeatures(interaction_only=True), Ridge()),
        make_pipeline(Normalizer(), Ridge()),
        make_function_pipeline(np.floor),
        make_function_pipeline(lambda X: np.log(X + 20)),
        make_function_pipeline(lambda rows: np.sqrt(rows - X.min(axis=0))),
    ],
)
def test_nonlinear_model_under_l2_raises_value_error(model, epsilon):
    with pytest.raises(ValueError, match=r"must be affine .* along the threat"):
        adversarial_mse(model.fit(X, y - y.min() + 1), X, y, epsilon, 2)


@pytest.mark.filterwarnings("ignore:The current default behavior:FutureWarning")
def test_nonlinearity_outside_threat_columns_is_accepted():
    columns = make_column_transformer((KBinsDiscretizer(strategy="uniform"), [0]), remainder="passthrough")
    model = make_pipeline(columns, Ridge()).fit(X, y)
    assert_allclose(vulnerability(model, X, 1, np.inf, threat=[0, 1, 1]), [0, *np.abs(model[-1].coef_[-2:])])
    with pytest.raises(ValueError, match="affine"):
        vulnerability(model, X, threat=[1e-3, 1, 1])

    model = make_function_pipeline(lambda X: np.column_stack([X, (X[:, 0] - X[:, 1]) ** 2])).fit(X, y)
    assert_allclose(vulnerability(model, X, threat=Direction([1, 1, 0])), abs(model[-1].coef_[:2].sum()))
    with pytest.raises(ValueError, match="affine"):
        vulnerability(model, X, threat=[[1, 1, 0], [1, 0, 0]])


@pytest.mark.parametrize("threat", [[1, 1, 1], [[1, 0, 0], [0, 0, 1]]])
def test_nonlinearity_beyond_epsilon_is_accepted(threat):
    model = make_function_pipeline(lambda rows: np.minimum(rows, X.max(axis=0) + 1)).fit(X, y)
    expected = adversarial_mse(model[-1], X, y, 0.9, threat=threat)
    assert adversarial_mse(model, X, y, 0.9, threat=threat) == pytest.approx(expected)
    with pytest.raises(ValueError, match="within the attack's reach"):
        adversarial_mse(model, X, y, 1.5, threat=threat)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("threat", [[1, 0, 0, 0], Direction([1, 1, 0, 0])])
def test_interaction_in_one_row_is_detected(convert, threat, monkeypatch):
    monkeypatch.setattr(tables, "ENTRIES_PER_CALL", 64)
    table = convert(np.column_stack([X, np.arange(80) == 61]))

    def add_interaction(rows):
        rows = rows.toarray() if sparse.issparse(rows) else rows
        return np.column_stack([rows, rows[:, 0] * rows[:, 3]])

    with pytest.raises(ValueError, match="slope differs between rows"):
        adversarial_mse(make_function_pipeline(add_interaction).fit(table, y), table, y, threat=threat)


@pytest.mark.parametrize("norm", [2, np.inf])
@pytest.mark.parametrize("library", [pd, pl])
def test_named_threat_on_frame_with_text_columns(library, norm):
    frame = library.DataFrame(COLUMNS)
    if library is pd:
        frame = frame.astype({"town": "category", "rooms": "Int16"}).set_axis(np.arange(80)[::-1] // 2)
    model = make_mixed_type_pipeline().fit(frame, y)
    sensitivity = model[-1].coef_[7:9] / model[0].named_transformers_["standardscaler"].scale_ * [5, 1]
    max_change = np.linalg.norm(sensitivity, 2 if norm == 2 else 1)
    expected = np.mean((np.abs(y - model.predict(frame)) + max_change) ** 2)
    assert adversarial_mse(model, frame, y, norm=norm, threat=NAMED_RADII) == pytest.approx(
        expected, rel=1e-6
    )
    assert_array_equal(vulnerability(model, frame, norm=norm, threat=NAMED_RADII) > 0, [0, 1, 1, 0, 0])

    attacked = attack(model, frame, y, norm=norm, threat=NAMED_RADII)
    assert compute_mse(model, attacked) == pytest.approx(expected, rel=1e-6)
    assert type(attacked) is type(frame) and list(attacked.columns) == list(COLUMNS)
    assert attacked[["town", "age", "floor"]].equals(frame[["town", "age", "floor"]])
    steps = [(np.asarray(attacked[name]) - COLUMNS[name]) / radius for name, radius in NAMED_RADII.items()]
    assert_allclose(np.linalg.norm(steps, norm, axis=0), 1)
    assert_array_equal(frame["area"], COLUMNS["area"])


def test_attack_on_object_array():
    table = pd.DataFrame(COLUMNS).to_numpy()[:, :3]
    model = make_pipeline(make_column_transformer((OneHotEncoder(), [0]), remainder="passthrough"), Ridge())
    attacked = attack(model.fit(table, y), table.tolist(), y, threat=[0, 5, 0])
    assert_array_equal(attacked[:, [0, 2]], table[:, [0, 2]])
    assert compute_mse(model, attacked) == pytest.approx(adversarial_mse(model, table, y, threat=[0, 5, 0]))


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    ("threat", "cause"),
    [
        (None, "text in column 'town'"),
        ({"floor": 0.5}, "affine"),
        ({"Area": 1}, "nearest in X is 'area'"),
    ],
)
def test_invalid_threat_column_raises_value_error(library, threat, cause):
    frame = library.DataFrame(COLUMNS)
    with pytest.raises(ValueError, match=cause):
        adversarial_mse(make_mixed_type_pipeline().fit(frame, y), frame, y, 1.0, threat=threat)


def test_invalid_table_raises_error_of_model():
    frame = pd.DataFrame(COLUMNS)
    with pytest.raises(ValueError, match=r"^columns are missing"):
        adversarial_mse(
            make_mixed_type_pipeline().fit(frame, y), frame.drop(columns="town"), y, threat=NAMED_RADII
        )


def test_adversarial_mse_of_classifier_raises_value_error():
    with pytest.raises(ValueError, match="use robust_accuracy"):
        adversarial_mse(LogisticRegression().fit(X, y > 0), X, y > 0, 0.3)


@pytest.mark.parametrize("wrap", [make_opaque_pipeline, make_pipeline])
def test_pipelines_on_memory_maps_and_dask(wrap, tmp_path):
    model = wrap(StandardScaler(), Ridge()).fit(X, y)
    np.save(tmp_path / "X.npy", X)
    for table in (np.load(tmp_path / "X.npy", mmap_mode="r"), da.from_array(X, chunks=((0, 30, 50), 2))):
        assert adversarial_mse(model, table, y, 0.3) == pytest.approx(adversarial_mse(model, X, y, 0.3))


def test_dask_frame_with_text_matches_pandas():
    frame = pd.DataFrame(COLUMNS)
    model, dask_frame = (
        make_mixed_type_pipeline().fit(frame, y),
        dd.from_pandas(frame.assign(y=y), npartitions=3),
    )
    expected = adversarial_mse(model, frame, y, threat=NAMED_RADII)
    assert adversarial_mse(
        model, dask_frame[list(COLUMNS)], dask_frame["y"], threat=NAMED_RADII
    ) == pytest.approx(expected)
    with pytest.raises(ValueError, match="affine"):
        vulnerability(model, dask_frame[list(COLUMNS)], threat={"floor": 0.5})


@pytest.mark.parametrize("labels", [y, np.arange(80) % 3])
@pytest.mark.parametrize("mixes_columns", [False, True])
def test_wide_table_uses_compressed_finite_differences(labels, mixes_columns):
    random, row_counts = np.random.default_rng(0), []
    table = random.normal(size=(80, 3000)) * np.geomspace(1e-6, 1e6, 3000) + 1e3

    def reverse_columns(rows):
        row_counts.append(len(rows))
        return rows[:, ::-1] + mixes_columns * rows[:, :1]

    estimator = Ridge() if labels is y else RidgeClassifier()
    model = make_pipeline(FunctionTransformer(reverse_columns), StandardScaler(), estimator).fit(
        table, labels
    )
    slopes = (estimator.coef_ / model[1].scale_)[..., ::-1]
    slopes[..., 0] += mixes_columns * slopes.sum(axis=-1)
    slopes -= 0 if labels is y else slopes.mean(axis=0)
    assert_allclose(vulnerability(model, table, 1e-6, np.inf), 1e-6 * np.abs(slopes), rtol=1e-6)
    assert mixes_columns or sum(row_counts) < 1000


def test_finite_differences_of_sparse_table_stay_sparse():
    table = sparse.random(200, 100_000, density=1e-4, format="csr", random_state=np.random.default_rng(0))
    labels, entry_counts = rng.normal(size=200), []

    def count_entries(rows):
        entry_counts.append(rows.nnz)
        return rows

    model = make_function_pipeline(count_entries).fit(table, labels)
    assert adversarial_mse(model, table, labels, 0.1) == pytest.approx(
        adversarial_mse(model[-1], table, labels, 0.1)
    )
    assert sum(entry_counts) < table.shape[0] * table.shape[1] / 2


@pytest.mark.parametrize("estimator", [Ridge(), LogisticRegression()])
def test_misordered_label_index_raises_value_error(estimator):
    frame = pd.DataFrame(COLUMNS)
    labels = pd.Series(y > 0)
    model = make_mixed_type_pipeline([estimator]).fit(frame, labels)
    with pytest.raises(ValueError, match="index of y"):
        adversarial_scorer(threat=NAMED_RADII)(model, frame, labels[::-1])
    with pytest.raises(ValueError, match="index of y"):
        attack(model, frame, labels[::-1], threat=NAMED_RADII)
