"""The shrinkage α against a general root finder, and stage 2 against a general minimizer."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import C0, make_data, make_random_covariance
from scipy.optimize import minimize

from fastadv import TwoStageRegressor, solve_shrinkage
from fastadv.cython_shrinkage import _solve_shrinkage_batch


def compute_epsilon_max(coef, eigenvalues, noise_var):
    return np.linalg.norm(eigenvalues * coef) / (C0 * np.sqrt(eigenvalues @ coef**2 + noise_var))


@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 30),
    decades=st.floats(0, 12),
    log_noise=st.floats(-12, 6),
    epsilon_fraction=st.one_of(
        st.floats(-12, -0.01).map(lambda x: 10**x), st.floats(-5, -1).map(lambda x: 1 - 10**x)
    ),
)
def test_shrinkage_matches_general_root_finder(seed, size, decades, log_noise, epsilon_fraction):
    rng = np.random.default_rng(seed)
    coef, eigenvalues, noise_var = rng.normal(size=size), 10 ** (-decades * rng.random(size)), 10**log_noise
    epsilon = epsilon_fraction * compute_epsilon_max(coef, eigenvalues, noise_var)
    expected = reference.solve_shrinkage(coef, eigenvalues, epsilon, noise_var)
    assert_allclose(solve_shrinkage(coef, epsilon, noise_var, eigenvalues), expected, rtol=1e-9)


def test_shrinkage_is_zero_or_infinite_beyond_epsilon_thresholds():
    coef, eigenvalues = np.array([1.0, -2.0, 3.0]), np.array([0.5, 2.0, 0.0])
    epsilon_max = compute_epsilon_max(coef, eigenvalues, 1.0)
    assert list(solve_shrinkage(coef, [0, epsilon_max, 2 * epsilon_max], 1.0, eigenvalues)) == [
        0,
        np.inf,
        np.inf,
    ]
    assert 1e9 < solve_shrinkage(coef, epsilon_max * (1 - 1e-11), 1.0, eigenvalues) < np.inf
    zero_shrinkage_threshold = C0 * np.sqrt(5 / (1 / 0.5 + 4 / 2))
    below, above = solve_shrinkage(
        coef, zero_shrinkage_threshold * np.array([0.9999, 1.0001]), 0.0, eigenvalues
    )
    assert below == 0 < above < 0.01
    assert solve_shrinkage([0.0, 0.0, 1.0], 1e-9, 1.0, eigenvalues) == np.inf


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_shrinkage_is_equivariant_under_extreme_scaling(scale):
    coef, eigenvalues = np.array([1.0, -2.0]), np.array([0.5, 2.0])
    expected = solve_shrinkage(coef, 0.3, 1.0, eigenvalues)
    assert_allclose(
        solve_shrinkage(coef / scale, 0.3 * scale, 1.0, eigenvalues * scale**2), expected * scale**2
    )


def test_batches_broadcast_and_covariance_defaults_to_identity():
    coefs, epsilons = np.random.default_rng(0).normal(size=(30_000, 1, 4)), np.array([0.1, 0.4])
    shrinkages = solve_shrinkage(coefs, epsilons, 0.5)
    assert shrinkages.shape == (30_000, 2)
    for row in (0, 29_999):
        assert_allclose(
            shrinkages[row], [reference.solve_shrinkage(coefs[row, 0], np.ones(4), e, 0.5) for e in epsilons]
        )


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["coef", "epsilon", "noise_var", "eigenvalues"])
def test_nonfinite_input_raises_in_python_and_returns_nan_in_kernel(name, nonfinite_value):
    arguments = {"coef": [1.0], "eigenvalues": [1.0], "epsilon": [0.1], "noise_var": [1.0]} | {
        name: [nonfinite_value]
    }
    with pytest.raises(ValueError, match=name):
        solve_shrinkage(**arguments)
    coef, eigenvalues, *other_arrays = map(np.array, arguments.values())
    _solve_shrinkage_batch(coef[None], eigenvalues[None], *other_arrays, out := np.zeros(1))
    assert np.isnan(out[0])


@pytest.mark.parametrize("kind", ["empirical", "identity", "matrix"])
def test_stage_two_minimizes_adversarial_risk(kind):
    X, y = make_data(30, 5, unlabeled=20)
    covariance = {
        "empirical": np.cov(X.T, ddof=0),
        "identity": np.eye(5),
        "matrix": make_random_covariance(5),
    }[kind]
    model = TwoStageRegressor(0.4, covariance=covariance if kind == "matrix" else kind).fit(X, y)

    def compute_risk(coef):
        residual_var = (coef - model.clean_coef_) @ covariance @ (coef - model.clean_coef_) + model.noise_var_
        return residual_var + 2 * C0 * 0.4 * np.sqrt(coef @ coef * residual_var) + 0.4**2 * coef @ coef

    def compute_gradient(coef):
        return np.array(
            [compute_risk(coef + 1e-20j * basis_vector).imag * 1e20 for basis_vector in np.eye(5)]
        )

    optimum = minimize(compute_risk, model.clean_coef_, jac=compute_gradient, method="BFGS", tol=1e-12)
    assert_allclose(model.coef_, optimum.x, rtol=1e-6)
    assert compute_risk(model.coef_) <= optimum.fun * (1 + 1e-14)
