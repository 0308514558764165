"""``partial_fit`` on batches equals ``fit`` on all their rows."""

import pickle
import pickletools
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data, make_random_covariance
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from fastadv import Move, TwoStageRegressor, metrics

rng = np.random.default_rng(0)
ORDER = rng.permutation(300)
X, y = (values[ORDER] for values in make_data(240, 6, unlabeled=60))
y[:2] = np.nan
WEIGHT = rng.uniform(0, 2, 300) * (rng.random(300) > 0.1)
WEIGHT[0] = 0
# Single rows with no weight and with no label, fewer rows than columns, and larger batches.
BATCH_BOUNDARIES = [1, 2, 3, 4, 8, 40, 41, 200]
RADII = [1, 0, 2, 0.5, 1, 3]
ATTRIBUTES = ["coef_", "clean_coef_", "shrinkage_", "epsilon_max_", "n_labeled_", "noise_var_", "epsilon_"]


def fit_in_batches(model, X, y, weight=None, boundaries=BATCH_BOUNDARIES, after_batch=lambda model: model):
    model = clone(model)
    for indices in np.split(np.arange(len(y)), boundaries):
        model = after_batch(
            model.partial_fit(X[indices], y[indices], None if weight is None else weight[indices])
        )
    return model


def pickle_round_trip(model):
    return pickle.loads(pickle.dumps(model))


def assert_same_model(model, expected, X):
    for name in ATTRIBUTES:
        assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-8, atol=1e-12, err_msg=name)
    assert_allclose(model.predict(X), expected.predict(X), rtol=1e-8, atol=1e-8)


def make_features(kind):
    if kind == "offsets":
        return X + 1e6
    if kind == "dummies":
        return np.column_stack([X[:, :3] * [1, 1e3, 1e-3] + [1e6, 0, 0], np.eye(3)[ORDER % 3]])
    if kind == "sorted":  # columns that are constant within most batches
        return np.column_stack([X[:, :3], np.eye(3)[np.arange(300) // 100]])
    return np.column_stack([X[:, :5], X[:, 0] + 1e-4 * X[:, 5]])


OPTIONS = [
    {},
    {"ridge_alpha": 0},
    {"standardize": True},
    {"covariance": "identity", "standardize": True},
    {"covariance": make_random_covariance(6)},
    {"threat": RADII},
    {"threat": RADII, "norm": np.inf, "standardize": True},
    {"threat": np.tri(2, 6)},
]


@pytest.mark.filterwarnings("ignore:epsilon=")
@pytest.mark.parametrize("kind", ["offsets", "dummies", "sorted", "nearly equal"])
@pytest.mark.parametrize("options", OPTIONS)
def test_batches_equal_one_fit(kind, options):
    model = TwoStageRegressor(0.05, noise_var=0.5, **options)
    rows = make_features(kind)
    expected = clone(model).fit(rows, y, WEIGHT)
    assert_same_model(fit_in_batches(model, rows, y, WEIGHT), expected, rows)
    assert_same_model(fit_in_batches(model, rows, y, WEIGHT, after_batch=pickle_round_trip), expected, rows)
    continued = model.fit(rows[:150], y[:150], WEIGHT[:150]).partial_fit(rows[150:], y[150:], WEIGHT[150:])
    assert_same_model(continued, expected, rows)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_single_rows_without_an_intercept(standardize, container):
    model = TwoStageRegressor(0.05, noise_var=0.5, fit_intercept=False, standardize=standardize)
    rows = container(X[:60] + 3)
    assert_same_model(
        fit_in_batches(model, rows, y[:60], boundaries=range(1, 60)), model.fit(rows, y[:60]), rows
    )


@pytest.mark.parametrize("options", [{}, {"threat": np.linspace(0, 1, 40)}, {"norm": np.inf}])
def test_fewer_rows_than_columns(options):
    rows, labels = make_data(12, 40, unlabeled=5)
    model = TwoStageRegressor(0.01, noise_var=0.5, **options)
    assert_same_model(fit_in_batches(model, rows, labels, boundaries=[1, 6]), model.fit(rows, labels), rows)


@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_targets_whose_label_masks_diverge_in_later_batches(start):
    labels = np.column_stack([y, 2 * y + X[:, 0], y - X[:, 1], X[:, 2] + np.sin(ORDER)])
    labels[120:130, 1] = np.nan
    labels[250:, 0] = np.nan
    model = TwoStageRegressor([0.05, 0.1, 0, 0.02], [1, 2, 3, 4], noise_var=0.5)
    getattr(model, start)(X[:100], labels[:100])
    model.partial_fit(X[100:200], labels[100:200]).partial_fit(da.from_array(X[200:], 30), labels[200:])
    assert_same_model(model, clone(model).fit(X, labels), X)


@pytest.mark.filterwarnings("ignore:epsilon=")
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
@pytest.mark.parametrize(("shape", "intercept"), [((80, 5), True), ((80, 5), False), ((12, 5), True)])
def test_default_noise_var_is_the_gcv_error(start, shape, intercept):
    rows, labels = make_data(*shape)
    weight = np.linspace(1, 3, len(labels))
    model = TwoStageRegressor(0.05, 2.0, fit_intercept=intercept)
    getattr(model, start)(rows[:8], labels[:8], weight[:8])
    model.partial_fit(rows[8:], labels[8:], weight[8:])
    design = np.column_stack([rows, np.ones(len(rows))]) if intercept else rows
    penalty = np.diag(2.0 * (np.arange(design.shape[1]) < shape[1]))
    hat = design @ np.linalg.solve(design.T * weight @ design + penalty, design.T * weight)
    expected = np.average((labels - hat @ labels) ** 2, weights=weight) / (1 - hat.diagonal().mean()) ** 2
    assert_allclose(model.noise_var_, expected, rtol=1e-10)
    assert_same_model(model, clone(model).set_params(noise_var=expected).fit(rows, labels, weight), rows)


def test_default_noise_var_is_continuous_at_interpolation():
    rows, labels = make_data(10, 30)
    at_zero, near_zero = (TwoStageRegressor(0.01, penalty).partial_fit(rows, labels) for penalty in (0, 1e-8))
    assert at_zero.noise_var_ > 0
    assert_allclose(at_zero.noise_var_, near_zero.noise_var_, rtol=1e-6)
    single_row = TwoStageRegressor(0.01).partial_fit(rows[:1], labels[:1])
    assert single_row.noise_var_ == 0
    assert_allclose(single_row.predict(rows), labels[0])


def test_model_without_labels_is_not_fitted():
    model = pickle_round_trip(TwoStageRegressor(0.05).partial_fit(X[:2], y[:2]))
    assert not hasattr(model, "coef_")
    with pytest.raises(NotFittedError, match="each target needs a labeled row"):
        model.predict(X)
    with pytest.raises(NotFittedError):
        check_is_fitted(model)
    check_is_fitted(model.partial_fit(X[2:], y[2:]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.where(X > 2, np.nan, X)}, "X contains NaN"),
        ({"X": X[:, :5]}, "5 features"),
        ({"X": X * 1e100}, "change its units"),
        ({"X": X * 1e200}, "change its units|overflows"),
        ({"y": y * 1e100}, "change its units"),
        ({"y": y * np.inf}, "y contains infinity"),
        ({"y": y[1:]}, "299 rows"),
        ({"y": np.column_stack([y, y])}, "2 targets, but the earlier rows had 1"),
        ({"sample_weight": -WEIGHT}, "not negative"),
    ],
)
@pytest.mark.parametrize("standardize", [False, True])
def test_invalid_batch_is_rolled_back(change, message, standardize):
    model, untouched = (
        fit_in_batches(TwoStageRegressor(0.05, standardize=standardize), X, y) for _ in range(2)
    )
    with pytest.raises(ValueError, match=message):
        model.partial_fit(**{"X": X, "y": y} | change)
    assert_array_equal(model.coef_, untouched.coef_)
    assert_array_equal(model.partial_fit(X, y).coef_, untouched.partial_fit(X, y).coef_)


def test_columns_must_keep_their_names():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    model = TwoStageRegressor(threat={"b": 0.1}, noise_var=0.5).partial_fit(frame[:100], y[:100])
    with pytest.raises(ValueError, match="same order"):
        model.partial_fit(frame[list("fedcba")], y)
    expected = clone(model).fit(frame, y)
    model.partial_fit(frame[100:], y[100:])
    assert_allclose(metrics.adversarial_mse(model, frame, y), metrics.adversarial_mse(expected, frame, y))


def test_set_params_takes_effect_at_the_next_batch():
    model = TwoStageRegressor(0.05, noise_var=0.5).partial_fit(X[:100], y[:100])
    assert model.set_params(epsilon=0.1, threat=RADII).epsilon_ == 0.05
    assert_same_model(model.partial_fit(X[100:], y[100:]), clone(model).fit(X, y), X)
    for name, value in {"fit_intercept": False, "standardize": True, "covariance": "identity"}.items():
        with pytest.raises(ValueError, match=f"{name} has changed"):
            pickle_round_trip(model).set_params(**{name: value}).partial_fit(X, y)


def test_fit_discards_earlier_batches():
    model = TwoStageRegressor(0.05).partial_fit(X, 2 * y)
    assert_same_model(pickle_round_trip(model.fit(X, y)), clone(model).fit(X, y), X)


def test_constant_model_warns_at_first_use():
    model = TwoStageRegressor(100.0).partial_fit(X, y)
    with pytest.warns(UserWarning, match="leaves the constant model"):
        model.predict(X)


def test_pickle_has_constant_size_and_no_private_classes():
    model = TwoStageRegressor(0.05, standardize=True).partial_fit(X, y)
    size = len(pickle.dumps(model))
    for _ in range(20):
        model.partial_fit(X, y)
    assert len(pickle.dumps(model)) < 1.1 * size < X.nbytes / 2
    pickled_strings = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(model))}
    assert {string for string in pickled_strings if "fastadv" in string} == {"fastadv"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_partial_fit_without_stored_moments_raises_value_error():
    move_model = TwoStageRegressor(threat=Move(0.1), norm=np.inf)
    with pytest.raises(ValueError, match="takes no Move"):
        move_model.partial_fit(X, y)
    pickle_directory = Path(__file__).parents[1] / "pickles"
    cases = [
        pickle.loads(path.read_bytes())[:3] for path in pickle_directory.glob("[12]-TwoStageRegressor.pkl")
    ]
    cases.append((move_model.fit(X, y).set_params(threat=RADII), X, y))
    cases.append((TwoStageRegressor(0.01).fit(*make_data(5, 6)), X, y))
    assert len(cases) == 4
    for model, rows, labels in cases:
        with pytest.raises(ValueError, match="has not kept the moments"):
            model.partial_fit(rows, labels)
