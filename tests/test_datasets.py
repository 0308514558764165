import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastadv.datasets import make_gaussian_regression

COVARIANCE = np.array([[2.0, 0.6, 0.0], [0.6, 1.0, -0.3], [0.0, -0.3, 0.5]])


@pytest.mark.parametrize("covariance", [None, COVARIANCE])
def test_samples_have_the_requested_distribution(covariance):
    n_rows = 50_000
    X, y, coef = make_gaussian_regression(
        n_rows, 3, n_unlabeled=n_rows, signal_norm=2.0, noise_var=0.25, covariance=covariance, random_state=0
    )
    assert np.linalg.norm(coef) == pytest.approx(2.0)
    assert_array_equal(np.isnan(y), np.arange(2 * n_rows) >= n_rows)
    for rows in (X[:n_rows], X[n_rows:]):
        assert_allclose(rows.T @ rows / n_rows, np.eye(3) if covariance is None else covariance, atol=0.05)
    fitted, residual_sq, *_ = np.linalg.lstsq(X[:n_rows], y[:n_rows], rcond=None)
    assert_allclose(fitted, coef, atol=0.015)
    assert residual_sq[0] / n_rows == pytest.approx(0.25, rel=0.025)


@pytest.mark.parametrize("make_random_state", [int, np.random.default_rng, np.random.RandomState])
def test_labeled_rows_depend_only_on_the_seed(make_random_state):
    X, y, coef = make_gaussian_regression(6, 4, random_state=make_random_state(1))
    extended_X, extended_y, same_coef = make_gaussian_regression(
        6, 4, n_unlabeled=3, random_state=make_random_state(1)
    )
    assert_array_equal(extended_X[:6], X)
    assert_allclose(extended_y[:6], y, rtol=1e-14)
    assert_array_equal(same_coef, coef)
    assert not np.array_equal(make_gaussian_regression(6, 4, random_state=make_random_state(2))[0], X)


def test_given_coefficients_are_used_and_copied():
    true_coef = np.array([1.0, -2.0])
    X, y, coef = make_gaussian_regression(5, 2, true_coef=true_coef, noise_var=0.0, random_state=0)
    assert_allclose(y, X[:, 0] - 2 * X[:, 1])
    assert_array_equal(coef, true_coef)
    assert not np.shares_memory(coef, true_coef)


def test_singular_covariance_gives_dependent_columns():
    X, _, _ = make_gaussian_regression(10, 2, covariance=np.ones((2, 2)), random_state=0)
    assert_allclose(X[:, 0], X[:, 1], atol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_labeled": 0}, "n_labeled"),
        ({"n_features": 2.5}, "n_features"),
        ({"n_unlabeled": -1}, "n_unlabeled"),
        ({"noise_var": -1.0}, "noise_var"),
        ({"signal_norm": np.nan}, "signal_norm"),
        ({"true_coef": [1.0]}, "true_coef must have shape"),
        ({"true_coef": [1.0, np.inf]}, "true_coef contains"),
        ({"true_coef": [1.0, 2.0], "signal_norm": 1.0}, "not both"),
        ({"covariance": np.eye(3)}, "covariance must have shape"),
        ({"covariance": [[1.0, 2.0], [2.0, 1.0]]}, "semi-definite"),
        ({"covariance": [[1.0, 0.5], [0.0, 1.0]]}, "symmetric"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_gaussian_regression(**{"n_features": 2, **arguments})
