"""Arrays of other libraries under ``array_api_dispatch`` give the results of NumPy arrays.

By default the tests use array-api-strict's second device, on which an implicit conversion to NumPy raises an
error. FASTADV_TEST_DEVICE selects "torch:cpu", "torch:cuda" or "cupy" instead.
"""

import importlib
import os
import pickle
from dataclasses import dataclass

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_data, make_random_covariance
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, ShuffleSplit
from sklearn.preprocessing import StandardScaler
from sklearn.utils._array_api import move_estimator_to

import fastadv
from fastadv import Move, TwoStageRegressor, TwoStageRegressorCV, cv_path, metrics
from fastadv._data import device as device_rows
from fastadv._two_stage.solvers import l2

N_ROWS = 2400
rng = np.random.default_rng(0)
ORDER = rng.permutation(N_ROWS)
X, y = (values[ORDER] for values in make_data(N_ROWS, 5))
PARTIAL_Y = np.where(ORDER % 3, y, np.nan)
WEIGHT = rng.uniform(0.5, 2, N_ROWS) * (ORDER % 11 > 0)
RADII = [2, 0, 1, 3, 1]
# At the last penalty, the positive radius gives the constant model.
GRID = [0, 30, 1e9], [0, 0.1]


@dataclass
class Library:
    """Moves arrays to and from the device under test, and records the shapes that fastadv copies back."""

    xp: object
    device: object
    copied_shapes: list

    def upload(self, array):
        return None if array is None else self.xp.asarray(np.array(array), device=self.device)

    def download(self, array):
        assert type(array) is type(self.upload([0.0]))
        assert array.device == self.upload([0.0]).device
        return FROM_DLPACK(array, device="cpu")

    def count_copied_rows(self):
        """Return the longest axis of any array that was copied to the host."""
        return max((max(shape, default=0) for shape in self.copied_shapes), default=0)


FROM_DLPACK = np.from_dlpack


@pytest.fixture
def library(monkeypatch):
    name, _, device = os.environ.get("FASTADV_TEST_DEVICE", "array_api_strict").partition(":")
    if name == "array_api_strict":
        library = Library(array_api_strict, array_api_strict.Device("device1"), [])
    else:
        library = Library(
            importlib.import_module(f"sklearn.externals.array_api_compat.{name}"), device or None, []
        )

    def record_copy(array, **options):
        library.copied_shapes.append(tuple(array.shape))
        return FROM_DLPACK(array, **options)

    monkeypatch.setattr(np, "from_dlpack", record_copy)
    monkeypatch.setattr(device_rows, "DEVICE_BLOCK_ENTRIES", 40_000)  # several blocks in most passes
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    with config_context(array_api_dispatch=True):
        yield library


def assert_same_attributes(library, result, expected, rtol=1e-9):
    assert vars(result).keys() == vars(expected).keys()
    parameters = expected.get_params() if hasattr(expected, "get_params") else {}
    for name, value in vars(expected).items():
        if name.startswith("_") or name in parameters:
            continue
        if isinstance(value, np.ndarray):
            assert_allclose(library.download(getattr(result, name)), value, rtol, 1e-12, err_msg=name)
        elif isinstance(value, float):
            assert_allclose(getattr(result, name), value, rtol, 1e-12, err_msg=name)


def assert_same_path(library, X, y, sample_weight=None, **options):
    path = cv_path(
        library.upload(X), library.upload(y), *GRID, sample_weight=library.upload(sample_weight), **options
    )
    assert_same_attributes(library, path, cv_path(X, y, *GRID, sample_weight=sample_weight, **options))


@pytest.mark.parametrize(("labels", "weight"), [(y, None), (PARTIAL_Y, WEIGHT)], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariance": "identity"},
        {"covariance": make_random_covariance(5), "fit_intercept": False},
        {"threat": RADII, "standardize": True},
        {"threat": np.tri(2, 5)},
    ],
)
def test_leave_one_out_copies_few_rows_to_the_host(library, labels, weight, options):
    assert_same_path(library, X, labels, weight, **options)
    assert library.count_copied_rows() < N_ROWS / 50


@pytest.mark.parametrize("cv", [4, 20, KFold(3, shuffle=True, random_state=0)])
@pytest.mark.parametrize(("labels", "weight"), [(y, None), (PARTIAL_Y, WEIGHT)], ids=["plain", "weighted"])
def test_k_folds_copy_no_features_to_the_host(library, labels, weight, cv):
    assert_same_path(library, X, labels, weight, cv=cv)
    assert all(np.prod(shape) <= N_ROWS for shape in library.copied_shapes)
    assert all(shape[1:] in ((), (1,)) for shape in library.copied_shapes if shape[0] > 20)


def make_edge_case(name):
    features, labels = X.copy(), y.copy()
    if name == "dominant rows":
        features[[5, 2000]] *= 1e5
    elif name == "one-hot columns":
        features = np.hstack([features + 1e6, np.eye(3)[ORDER % 3]])
    elif name == "rounded constant":
        features[:, 1] = np.where(ORDER % 2, 0.1 + 0.2, 0.3)
    elif name == "few labels":
        labels[12:] = np.nan
    elif name == "several targets":
        labels = np.column_stack([PARTIAL_Y, y, PARTIAL_Y**2])
    elif name == "float32":
        features, labels = np.float32(features), np.float32(labels)
    elif name == "integers":
        features, labels = np.int32(10 * features), np.int64(10 * labels)
    return features, labels


@pytest.mark.parametrize(
    "name",
    [
        "dominant rows",
        "one-hot columns",
        "rounded constant",
        "few labels",
        "several targets",
        "float32",
        "integers",
    ],
)
def test_edge_case_inputs_stay_on_the_device(library, name):
    assert_same_path(library, *make_edge_case(name))
    assert library.count_copied_rows() < N_ROWS / 10


@pytest.mark.parametrize(
    "options",
    [
        {"threat": RADII, "norm": np.inf},
        {"threat": Move(up=1, down=1, relative=True), "norm": np.inf},
        {"groups": ORDER[:300] % 40},
        {"cv": ShuffleSplit(3, test_size=0.3, train_size=0.5, random_state=0), "standardize": True},
        {"cv": ShuffleSplit(3, test_size=0.3, random_state=0)},
        {"method": "shortcut", "covariance": "identity"},
        {"per_sample": True},
    ],
)
def test_other_options_run_on_the_host(library, options):
    assert_same_path(library, X[:300], PARTIAL_Y[:300], WEIGHT[:300], **options)


def test_k_folds_under_linf_copy_no_rows_to_the_host(library):
    assert_same_path(library, X, y, cv=3, threat=RADII, norm=np.inf)
    assert library.count_copied_rows() < 10


def test_wide_data_runs_on_the_host(library):
    assert_same_path(library, *make_data(12, 30))


@pytest.mark.parametrize(
    "model", [TwoStageRegressor(0.1), TwoStageRegressorCV(0.1), TwoStageRegressorCV()], ids=repr
)
def test_fit_predict_and_score_stay_on_the_device(library, model):
    expected = clone(model).fit(X, PARTIAL_Y, WEIGHT)
    inputs = [library.upload(each) for each in (X, PARTIAL_Y, WEIGHT)]
    model = pickle.loads(pickle.dumps(clone(model).fit(*inputs)))
    assert_same_attributes(library, model, expected, rtol=1e-8)
    assert_allclose(library.download(model.predict(inputs[0])), expected.predict(X), rtol=1e-8)
    assert_allclose(model.score(*inputs), expected.score(X, PARTIAL_Y, WEIGHT), rtol=1e-8)
    assert_allclose(
        metrics.adversarial_mse(model, *inputs[:2], threat=RADII, sample_weight=inputs[2]),
        metrics.adversarial_mse(expected, X, PARTIAL_Y, threat=RADII, sample_weight=WEIGHT),
        rtol=1e-8,
    )
    assert library.count_copied_rows() < N_ROWS / 4  # the subsample of the penalty scan


def test_labels_follow_x_and_parameters_are_unchanged(library):
    penalties = library.upload([1.0, 10.0])
    model = TwoStageRegressorCV(0.1, penalties).fit(library.upload(X), PARTIAL_Y.tolist(), WEIGHT)
    expected = TwoStageRegressorCV(0.1, [1.0, 10.0]).fit(X, library.upload(PARTIAL_Y), WEIGHT)
    assert model.ridge_alphas is penalties
    assert isinstance(expected.coef_, np.ndarray)
    assert_same_attributes(library, model, expected)


def test_partial_fit_matches_numpy(library):
    model, expected = TwoStageRegressor(0.1), TwoStageRegressor(0.1)
    for rows in np.split(np.arange(N_ROWS), [3, 1000]):
        model.partial_fit(library.upload(X[rows]), library.upload(y[rows]))
        expected.partial_fit(X[rows], y[rows])
    assert_allclose(library.download(model.coef_), expected.coef_, rtol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        fastadv.AdversarialRegressor(0.1),
        fastadv.PseudoLabelRegressor(0.1, random_state=0),
        fastadv.AdversarialClassifier(0.1),
        fastadv.RobustPipeline(StandardScaler(), TwoStageRegressor(0.1)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_other_estimators_return_arrays_of_the_callers_library(library, model):
    features = X[:60]
    labels = np.int64(y[:60] > 0) if isinstance(model, fastadv.AdversarialClassifier) else y[:60]
    expected = clone(model).fit(features, labels)
    inputs = library.upload(features), library.upload(labels)
    model.fit(*inputs)
    assert_same_attributes(library, model, expected)
    assert_allclose(library.download(model.predict(inputs[0])), expected.predict(features))
    assert_allclose(model.score(*inputs), expected.score(features, labels))
    assert_allclose(
        library.download(metrics.attack(model, *inputs)), metrics.attack(expected, features, labels)
    )


def test_string_classes_stay_on_the_host(library):
    labels = np.where(y[:60] > 0, "yes", "no")
    model = fastadv.AdversarialClassifier(0.1).fit(library.upload(X[:60]), labels)
    assert set(model.predict(library.upload(X))) == {"no", "yes"}
    assert library.download(model.predict_proba(library.upload(X))).shape == (N_ROWS, 2)


def test_functions_accept_models_on_the_device(library):
    inputs = library.upload(X[:200]), library.upload(y[:200])
    intervals = fastadv.prediction_intervals(TwoStageRegressorCV(0.1).fit(*inputs), *inputs, inputs[0])
    expected = fastadv.prediction_intervals(
        TwoStageRegressorCV(0.1).fit(X[:200], y[:200]), X[:200], y[:200], X[:200]
    )
    assert_allclose([library.download(bounds) for bounds in intervals], expected, rtol=1e-8)
    scorer = metrics.adversarial_scorer(0.1)
    assert_allclose(
        scorer(Ridge(solver="svd").fit(*inputs), *inputs),
        scorer(Ridge().fit(X[:200], y[:200]), X[:200], y[:200]),
    )


def test_path_follows_x_and_splitter_returns_host_indices(library):
    inputs = library.upload(X[:60]), library.upload(PARTIAL_Y[:60])
    path = fastadv.adversarial_path(*inputs, [0.1])
    for values, expected in zip(path, fastadv.adversarial_path(X[:60], PARTIAL_Y[:60], [0.1]), strict=True):
        assert_allclose(library.download(values), expected)
    splitter = fastadv.LabeledKFold(3)
    np.testing.assert_equal(list(splitter.split(*inputs)), list(splitter.split(X[:60], PARTIAL_Y[:60])))


def test_guided_search_matches_numpy(library, monkeypatch):
    monkeypatch.setattr(l2, "_MIN_GUIDED_ORDER", 0)
    model = TwoStageRegressorCV(0.1, threat=RADII).fit(library.upload(X), library.upload(y))
    assert_same_attributes(library, model, clone(model).fit(X, y))
    assert library.count_copied_rows() < N_ROWS / 4


def test_predict_requires_the_namespace_of_the_fit(library):
    model = TwoStageRegressor(0.1).fit(library.upload(X), y)
    with pytest.raises(ValueError, match=r"TwoStageRegressor.predict\(\) must use the same namespace"):
        model.predict(X)
    expected = library.download(model.predict(library.upload(X)))
    assert_allclose(move_estimator_to(model, np, "cpu").predict(X), expected)


def test_device_without_float64_runs_on_the_host(library):
    features = array_api_strict.asarray(np.float32(X), device=array_api_strict.Device("no_float64"))
    predictions = TwoStageRegressor(0.1).fit(features, y).predict(features)
    assert (predictions.device, predictions.dtype) == (features.device, array_api_strict.float32)
    assert_allclose(FROM_DLPACK(predictions), TwoStageRegressor(0.1).fit(X, y).predict(X), atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": np.where(X[7, 2] == X, np.nan, X)}, "X contains NaN in the column at index 2"),
        (
            {"X": np.where(X[7, 2] == X, np.inf, X), "sample_weight": np.arange(N_ROWS) != 7},
            "X contains infinity",
        ),
        ({"X": X * 1e-170}, "change its units"),
        ({"X": X[:, 0]}, "2D array"),
        ({"X": X * 1j}, "Complex data not supported"),
        ({"y": y * np.inf}, "y contains infinity"),
        ({"y": y * np.nan}, "y has no labeled row"),
        ({"y": y[1:]}, "y has 2399 rows"),
        ({"sample_weight": -WEIGHT}, "sample_weight must be finite and not negative"),
    ],
)
def test_invalid_input_raises_the_errors_of_numpy_input(library, overrides, message):
    inputs = {name: library.upload(value) for name, value in ({"X": X, "y": y} | overrides).items()}
    with pytest.raises(ValueError, match=message):
        TwoStageRegressor(0.1).fit(**inputs)
