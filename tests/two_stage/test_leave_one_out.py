"""Leave-one-out against literal refits, row by row."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import assert_equals_refits, assert_path_equals, make_data, make_random_covariance

from fastadv import TwoStageRegressor, cv_path


def make_covariance(kind, d):
    return {
        "matrix": make_random_covariance(d),
        "singular": make_random_covariance(d, rank=max(1, d // 2)),
    }.get(kind, kind)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("covariance", ["empirical", "identity", "matrix"])
@pytest.mark.parametrize(
    ("n", "d", "unlabeled"), [(45, 6, 0), (45, 6, 30), (14, 30, 0), (14, 30, 8), (14, 30, 40), (26, 20, 0)]
)
def test_exact_equals_refits(n, d, unlabeled, covariance, intercept, weighted, no_refits):
    X, y = make_data(n, d, unlabeled=unlabeled)
    weight = np.random.default_rng(1).uniform(0.2, 3, len(y)) if weighted else None
    options = {
        "covariance": make_covariance(covariance, d),
        "fit_intercept": intercept,
        "sample_weight": weight,
    }
    assert_equals_refits(X, y, [0.01, 20], [0, 0.1, 0.6, 30], **options)


@pytest.mark.parametrize("covariance", ["empirical", "identity", "matrix", "singular"])
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(70, 5, 0), (40, 5, 9), (12, 25, 5)])
@pytest.mark.parametrize("method", ["exact", "refit"])
def test_each_instruction_set_and_method_equals_refits(
    n, d, unlabeled, covariance, method, each_instruction_set, no_refits
):
    X, y = make_data(n, d, seed=2, unlabeled=unlabeled)
    assert_equals_refits(X, y, [1.0], [0, 0.3, 30], covariance=make_covariance(covariance, d), method=method)


@given(
    n=st.integers(2, 36),
    d=st.integers(1, 24),
    unlabeled=st.sampled_from([0, 3, 30]),
    covariance=st.sampled_from(["empirical", "identity", "matrix", "singular"]),
    intercept=st.booleans(),
    log_penalty=st.floats(-4, 4),
    log_epsilon=st.floats(-4, 0.5),
    seed=st.integers(0, 1000),
)
def test_random_problems_equal_refits(n, d, unlabeled, covariance, intercept, log_penalty, log_epsilon, seed):
    X, y = make_data(n, d, seed, unlabeled)
    weight = np.random.default_rng(seed).lognormal(size=len(y))
    options = {
        "covariance": make_covariance(covariance, d),
        "fit_intercept": intercept,
        "sample_weight": weight,
    }
    assert_equals_refits(X, y, [10**log_penalty], [10**log_epsilon], **options)


@pytest.mark.parametrize("covariance", ["empirical", "identity", "matrix"])
@pytest.mark.parametrize("shape", [(50, 5), (15, 30)])
def test_folds_on_both_sides_of_epsilon_max_equal_refits(shape, covariance, each_instruction_set, no_refits):
    X, y = make_data(*shape)
    covariance = make_covariance(covariance, shape[1])
    epsilon_max = TwoStageRegressor(0, covariance=covariance).fit(X, y).epsilon_max_
    path = assert_equals_refits(
        X, y, [1.0], epsilon_max * np.array([0.97, 0.995, 1, 1.001]), covariance=covariance
    )
    is_constant = np.isinf(path.shrinkages[:, 0])
    assert (is_constant.any(axis=0) & ~is_constant.all(axis=0)).any()


@pytest.mark.parametrize("covariance", ["empirical", "identity", "singular"])
@pytest.mark.parametrize("shape", [(40, 5), (12, 25)])
def test_no_noise_gives_no_shrinkage_at_a_small_radius(shape, covariance, no_refits):
    X, y = make_data(*shape)
    covariance = make_covariance(covariance, shape[1])
    path = assert_equals_refits(X, y, [1.0], [1e-3, 0.5, 0.9], covariance=covariance, noise_var=0.0)
    assert not path.shrinkages[:, 0, 0].any()


@pytest.mark.parametrize("covariance", ["empirical", "identity", "matrix"])
@pytest.mark.parametrize(
    ("n", "d", "unlabeled"), [(30_000, 24, 0), (6000, 60, 0), (3000, 60, 2000), (150, 500, 0)]
)
@pytest.mark.slow
def test_large_correlated_data_equals_refits(n, d, unlabeled, covariance, each_blocking, no_refits):
    rng = np.random.default_rng(0)
    # Heavy tails, eigenvalues that span 1e6, and a full set of one-hot columns.
    X = (
        rng.standard_t(4, (n + unlabeled, d))
        * np.geomspace(0.03, 30, d)
        @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    )
    X[:, :4] = np.eye(4)[rng.integers(4, size=len(X))]
    y = X @ rng.normal(size=d) / 8 + rng.standard_t(4, len(X))
    y[n:] = np.nan
    covariance, penalties = make_covariance(covariance, d), np.geomspace(1e-2, 1e5, 50)
    path = cv_path(X, y, penalties, [0.2], covariance=covariance, noise_var=1.0, per_sample=True)
    # The rows whose folds differ most from the full fit, and some evenly spaced rows.
    extreme_rows = [
        np.argsort(values[:, 0, 0])[[0, 1, -2, -1]] for values in (path.shrinkages, path.coef_norms)
    ]
    rows, penalty_indices = (
        np.unique([*np.ravel(extreme_rows), *np.linspace(0, n - 1, 8, dtype=int)]),
        [0, 35],
    )
    splits = [(np.delete(np.arange(len(y)), j), np.array([j])) for j in rows]
    expected = reference.refits(
        X, y, penalties[penalty_indices], [0.2], splits=splits, covariance=covariance, noise_var=1.0
    )
    for name in ("predictions", "coef_norms", "shrinkages"):
        assert_allclose(getattr(path, name)[rows][:, penalty_indices], expected[name], rtol=1e-9)
    losses = (np.abs(y[:n, None, None] - path.predictions) + 0.2 * path.coef_norms) ** 2
    assert_allclose(path.loss, losses.mean(0), rtol=1e-12)
    assert_allclose(path.std_error, losses.std(0, ddof=1) / np.sqrt(n), rtol=1e-10)


@pytest.mark.parametrize(
    ("n_labeled", "covariance", "expected"),
    [
        (442, "empirical", (0.4722873855, 29.77485948, 152.1334842, 4033.460116)),
        (442, "identity", (0.4982412721, 28.41238108, 152.1334842, 4212.960459)),
        (60, "empirical", (0.4979615709, 28.40848902, 146.4574232, 4406.790537)),
        (60, "identity", (0.4781243197, 29.68088099, 146.4574232, 4507.432808)),
    ],
)
def test_diabetes_matches_reference_values(diabetes, n_labeled, covariance, expected):
    X, y = diabetes
    y = np.where(np.arange(442) < n_labeled, y, np.nan)
    model = TwoStageRegressor(0.3, 10, covariance=covariance, noise_var=2900).fit(X, y)
    loss = cv_path(X, y, [10], [0.3], covariance=covariance, noise_var=2900).loss[0, 0]
    assert_allclose(
        [model.shrinkage_, np.linalg.norm(model.coef_), model.intercept_, loss], expected, rtol=1e-9
    )


def test_long_grids_keep_their_order():
    X, y = make_data(30, 4)
    rng = np.random.default_rng(0)
    penalties, epsilons = rng.permutation(np.geomspace(0.1, 100, 15)), rng.permutation(np.linspace(0, 1, 7))
    path = cv_path(X, y, penalties, epsilons, per_sample=True)
    assert_path_equals(path, reference.refits(X, y, penalties, epsilons), 1e-9)


@pytest.mark.parametrize("unlabeled", [0, 10])
@pytest.mark.parametrize("covariance", ["identity", "matrix"])
@pytest.mark.parametrize("shape", [(30, 4), (12, 20)])
def test_shortcut_agrees_with_finite_differences(shape, covariance, unlabeled, each_instruction_set):
    X, y = make_data(*shape, unlabeled=unlabeled)
    covariance, w = make_covariance(covariance, shape[1]), np.ones(len(y))
    sigma = np.eye(shape[1]) if isinstance(covariance, str) else covariance
    eigenvalues, basis = np.linalg.eigh(sigma)
    path = cv_path(X, y, [2], [0.3], method="shortcut", covariance=covariance, noise_var=1, per_sample=True)
    full = reference.fit(X, y, w, 2, 0, 1, covariance, True)[0]
    for j in range(shape[0]):
        is_train = np.arange(len(y)) != j
        clean, intercept, _ = reference.fit(X[is_train], y[is_train], w[is_train], 2, 0, 1, covariance, True)
        low, middle, high = (
            reference.solve_shrinkage((full + step * (clean - full)) @ basis, eigenvalues, 0.3, 1)
            for step in (-1e-4, 0, 1e-4)
        )
        alpha = max(0, middle + (high - low) / 2e-4)
        robust = np.linalg.solve(sigma + alpha * np.eye(len(sigma)), sigma @ clean)
        prediction = X[j] @ robust + intercept + X[is_train].mean(0) @ (clean - robust)
        actual = path.shrinkages[j, 0, 0], path.coef_norms[j, 0, 0], path.predictions[j, 0, 0]
        assert_allclose(actual, [alpha, np.linalg.norm(robust), prediction], rtol=1e-7)


def test_shortcut_converges_to_exact():
    def compute_relative_error(n):
        exact, shortcut = (
            cv_path(*make_data(n, 10), [1], [0.3], method=method, covariance="identity").loss[0, 0]
            for method in ("exact", "shortcut")
        )
        return abs(shortcut / exact - 1)

    small, medium, large = (
        compute_relative_error(25),
        compute_relative_error(400),
        compute_relative_error(6400),
    )
    assert 0 < large < medium / 10 < small / 100


def test_shortcut_keeps_zero_and_infinite_shrinkage():
    X, y = make_data(30, 4)
    path = cv_path(
        X, y, [1], [1e-3, 50], method="shortcut", covariance="identity", noise_var=0, per_sample=True
    )
    assert (path.shrinkages == [0, np.inf]).all()
