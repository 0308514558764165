"""Special cases, broadcasting and argument validation of the limits, and ``best_lam``."""

from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastadv import theory

SPECTRUM = {"eigenvalues": [0.1, 1.0, 5.0], "signal_shares": [1.0, 2.0, 4.0]}
MEAN_ABS_NORMAL = np.sqrt(2 / np.pi)


def make_log_uniform_strategy(low, high):
    return st.floats(low, high).map(lambda power: 10**power)


@pytest.mark.parametrize("spectrum", [{}, SPECTRUM])
def test_interpolation_threshold_diverges_unless_stage_two_returns_zero(spectrum):
    assert np.isposinf(astuple(theory.ridge(1.0, 0.0, [0.0, 0.3, 9.0], **spectrum))).all()
    limit = theory.two_stage(1.0, 0.0, [0.0, 0.3, 9.0], **spectrum)
    assert_array_equal(limit.norm_sq, [np.inf, np.inf, 0])
    assert_allclose(limit.excess_risk, [np.inf, np.inf, 0], atol=1e-15)
    assert np.isposinf([theory.stieltjes([1, 2], 0), theory.stieltjes_derivative([1, 2], 0)]).all()


@pytest.mark.parametrize("spectrum", [{}, SPECTRUM])
def test_noiseless_overdetermined_fit_recovers_true_coef(spectrum):
    limit = theory.two_stage([0.5, 1.0], 0.0, 0.1, noise_var=0.0, **spectrum)
    assert_allclose(astuple(limit), np.tile([[0], [1], [0.01], [0], [0]], 2), atol=1e-15)
    assert theory.adversarial(0.3, 0.1, noise_var=0.0).error_sq < 1e-25


@pytest.mark.parametrize("limit", [theory.ridge, theory.two_stage])
@pytest.mark.parametrize("lam", [1e200, np.inf])
def test_infinite_penalty_gives_the_zero_model(limit, lam):
    assert_allclose(astuple(limit(2.0, lam, 0.3, signal_norm=2.0))[:3], [4, 0, 5])
    assert_allclose(astuple(limit(2.0, lam, 0.3, **SPECTRUM))[:2], [22.1 / 7, 0])


def test_equal_eigenvalues_rescale_the_identity():
    gamma, lam = np.array([[0.5], [1.0], [3.0]]), np.array([0.0, 1e-9, 0.4])
    scaled = theory.two_stage(
        gamma, 4 * lam, 0.6, signal_norm=0.5, eigenvalues=[4, 4, 4], signal_shares=[1, 0, 5]
    )
    assert_allclose(scaled.risk, theory.two_stage(gamma, lam, 0.3).risk, rtol=1e-12)


def test_zero_eigenvalues_do_not_count_toward_gamma():
    padded = theory.two_stage(3.0, 0.2, 0.3, signal_norm=np.sqrt(2), eigenvalues=[0.0, 1.0])
    assert_allclose(astuple(padded), astuple(theory.two_stage(1.5, 0.2, 0.3)), rtol=1e-12)


def test_adversarial_is_continuous_at_zero_and_epsilon_max():
    gamma = np.array([0.01, 0.5, 2.0, 100.0])
    ridgeless = theory.ridge(gamma, 0.0)
    for epsilon in (0.0, 1e-300, 1e-39, 1e-12):
        assert_allclose(astuple(theory.adversarial(gamma, epsilon)), astuple(ridgeless), rtol=1e-9)
    assert theory.adversarial(1.0, 0.0).risk == np.inf

    epsilon_max = np.sqrt(0.5 + gamma) / MEAN_ABS_NORMAL
    below, above = (
        theory.adversarial(gamma, epsilon_max * (1 - 1e-6)),
        theory.adversarial(gamma, epsilon_max * 1.000001),
    )
    assert ((below.norm_sq > 0) & (below.norm_sq < 1e-8)).all()
    assert_array_equal([above.norm_sq, above.risk], [[0] * 4, [2] * 4])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    gamma=st.just(1.0) | make_log_uniform_strategy(-3, 3),
    lam=st.just(0.0) | make_log_uniform_strategy(-12, 12),
    epsilon=st.just(0.0) | make_log_uniform_strategy(-8, 2),
    signal_norm=st.just(0.0) | make_log_uniform_strategy(-4, 4),
    noise_var=st.just(0.0) | make_log_uniform_strategy(-8, 8),
)
def test_every_limit_obeys_the_triangle_inequality(gamma, lam, epsilon, signal_norm, noise_var):
    model = {"epsilon": epsilon, "signal_norm": signal_norm, "noise_var": noise_var}
    clean, robust = theory.ridge(gamma, lam, **model), theory.two_stage(gamma, lam, **model)
    assert robust.norm_sq <= clean.norm_sq
    for limit in (clean, robust, theory.adversarial(gamma, **model)):
        assert 0 <= limit.excess_risk <= limit.risk * (1 + 1e-12)
        sides = np.sort([np.sqrt(limit.error_sq), np.sqrt(limit.norm_sq), signal_norm])
        assert sides[2] <= (sides[0] + sides[1]) * (1 + 1e-9)


@pytest.mark.parametrize("n_threads", [1, 3])
def test_large_grids_equal_single_points(n_threads):
    gamma, lam, epsilon = np.ix_(np.linspace(0.1, 4, 50), np.linspace(0, 2, 40), np.linspace(0, 2, 20))
    grid = np.array(astuple(theory.two_stage(gamma, lam, epsilon, n_threads=n_threads, **SPECTRUM)))
    assert grid.shape == (5, 50, 40, 20)
    for i, j, k in [(0, 0, 0), (20, 7, 3), (49, 39, 19)]:
        point = astuple(theory.two_stage(gamma.flat[i], lam.flat[j], epsilon.flat[k], **SPECTRUM))
        assert all(isinstance(value, float) for value in point)
        assert_allclose(grid[:, i, j, k], point, rtol=1e-12)


def test_empty_arrays_give_empty_limits():
    assert theory.two_stage([], 1.0, 0.3).risk.shape == theory.adversarial([], 0.3).risk.shape == (0,)


def test_best_lam_without_an_attack_is_the_bayes_penalty():
    gamma, noise_var = np.array([[1e-3], [1.0], [50.0]]), np.array([0.0, 0.1, 30.0])
    best = theory.best_lam(gamma, 0.0, signal_norm=2.0, noise_var=noise_var)
    assert_allclose(best, gamma * noise_var / 4, rtol=1e-4)
    assert theory.best_lam(2.0, 0.0, eigenvalues=[0.1, 3.0]) == pytest.approx(2.0, rel=1e-5)


@pytest.mark.parametrize("estimator", ["ridge", "two_stage"])
@pytest.mark.parametrize("spectrum", [{}, SPECTRUM])
def test_best_lam_is_no_worse_than_a_dense_grid(estimator, spectrum):
    gamma, epsilon = np.ix_([0.2, 1.0, 2.0, 10.0], [0.1, 0.3, 0.5, 0.52, 0.7, 1.5])
    limit, dense = getattr(theory, estimator), np.geomspace(1e-5, 1e5, 3000)[:, None, None]
    best = theory.best_lam(gamma, epsilon, estimator=estimator, **spectrum)
    min_risk = limit(gamma, dense, epsilon, **spectrum).risk.min(axis=0)
    assert (limit(gamma, best, epsilon, **spectrum).risk <= min_risk * (1 + 1e-13)).all()


def test_best_lam_can_be_zero_or_infinite():
    assert theory.best_lam(2.0, 2.0, estimator="ridge") == np.inf
    assert theory.best_lam(2.0, 2.0) == 0  # every penalty gives the zero model


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gamma": 0.0}, "gamma must be positive"),
        ({"gamma": [1.0, np.inf]}, "gamma must be positive and finite, got inf"),
        ({"gamma": "2"}, "gamma must be a real number"),
        ({"lam": -1e-9}, "lam must be non-negative"),
        ({"lam": np.nan}, "lam must be non-negative"),
        ({"epsilon": -0.1}, "epsilon"),
        ({"epsilon": 1j}, "epsilon must be a real number"),
        ({"signal_norm": -1.0}, "signal_norm"),
        ({"noise_var": None}, "noise_var"),
        ({"gamma": [1, 2], "lam": [1, 2, 3]}, r"broadcast together.*gamma \(2,\), lam \(3,\)"),
        ({"eigenvalues": [1.0, -1.0]}, "eigenvalues must be non-negative"),
        ({"eigenvalues": np.eye(2)}, "eigenvalues must be a vector"),
        ({"eigenvalues": [0.0]}, "at least one positive"),
        ({"signal_shares": [1.0]}, "signal_shares needs eigenvalues"),
        ({"eigenvalues": [1.0, 2.0], "signal_shares": [1.0]}, "signal_shares must have the shape"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message):
    for limit in (theory.ridge, theory.two_stage):
        with pytest.raises(ValueError, match=message):
            limit(**{"gamma": 2.0, "lam": 0.5, "epsilon": 0.3, **arguments})


def test_stieltjes_adversarial_and_best_lam_validate_arguments():
    for function in (theory.stieltjes, theory.stieltjes_derivative, theory.adversarial, theory.best_lam):
        with pytest.raises(ValueError, match="gamma"):
            function(-1.0, 0.3)
    with pytest.raises(ValueError, match="estimator"):
        theory.best_lam(1.0, 0.3, estimator="lasso")
