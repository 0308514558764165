"""The limits compared with the textbook formulas, evaluated directly in 250-digit arithmetic."""

import itertools
from dataclasses import astuple
from functools import cache

import mpmath
import numpy as np
import pytest
from mpmath import mpf
from numpy.testing import assert_allclose

from fastadv import theory

GAMMAS = [1e-3, 0.3, 1 - 1e-9, 1.0, 1 + 2**-52, 1 + 1e-6, 1.999, 2.0, 30.0, 1e3]
LAMS = [0.0, 1e-12, 1e-7, 1e-3, 0.7, 1e2, 1e7, 1e12]
GRID = [point for point in itertools.product(GAMMAS, LAMS) if point != (1.0, 0.0)]
NEAR_ZERO = "1e-55"  # approximates λ = 0


@pytest.fixture(autouse=True)
def high_precision():
    with mpmath.workdps(250):
        yield


def bisect(increasing_function, low, high):
    for _ in range(120):
        middle = (low + high) / 2
        low, high = (middle, high) if increasing_function(middle) < 0 else (low, middle)
    return middle


def compute_transform(gamma, lam):
    linear = 1 - gamma + lam
    return (mpmath.sqrt(linear**2 + 4 * lam * gamma) - linear) / (2 * gamma * lam)


@cache
def compute_transform_and_derivative(gamma, lam):
    gamma, lam = mpf(gamma), mpf(lam or NEAR_ZERO)
    return compute_transform(gamma, lam), -mpmath.diff(
        lambda value: compute_transform(gamma, value), lam, h=lam * 1e-70
    )


def compute_risk(error_sq, norm_sq, epsilon, noise_var):
    residual_var = error_sq + noise_var
    return (
        residual_var
        + 2 * epsilon * mpmath.sqrt(2 / mpmath.pi * norm_sq * residual_var)
        + epsilon**2 * norm_sq
    )


@cache
def solve_filter_factor(norm_sq, epsilon, noise_var):
    """Find the f in [0, 1] that minimizes the risk of f·b when θ₀ = b, from the derivative of the risk."""
    attack = epsilon * mpmath.sqrt(2 / mpmath.pi * norm_sq)

    def compute_derivative(filter_factor):
        residual_std = mpmath.sqrt((1 - filter_factor) ** 2 * norm_sq + noise_var)
        return attack * residual_std + norm_sq * (
            epsilon**2 * filter_factor - (1 - filter_factor) * (1 + attack * filter_factor / residual_std)
        )

    if epsilon == 0 or compute_derivative(0) >= 0:
        return mpf(epsilon == 0)
    return bisect(compute_derivative, mpf(0), mpf(1))


def evaluate_theorem_one(gamma, lam, epsilon, signal, noise_var, apply_stage_two):
    m, derivative = compute_transform_and_derivative(gamma, lam)
    lam, epsilon, signal, noise_var = map(mpf, (lam or NEAR_ZERO, epsilon, signal, noise_var))
    variance = noise_var * gamma * (m - lam * derivative)
    error_sq = lam**2 * signal * derivative + variance
    norm_sq = signal * (1 - 2 * lam * m + lam**2 * derivative) + variance
    filter_factor = solve_filter_factor(norm_sq, epsilon, noise_var) if apply_stage_two else 1
    error_sq, norm_sq = (
        filter_factor**2 * norm_sq + signal - filter_factor * (signal + norm_sq - error_sq),
        filter_factor**2 * norm_sq,
    )
    fit_risk, optimal_factor = (
        compute_risk(error_sq, norm_sq, epsilon, noise_var),
        solve_filter_factor(signal, epsilon, noise_var),
    )
    min_risk = compute_risk(
        (1 - optimal_factor) ** 2 * signal, optimal_factor**2 * signal, epsilon, noise_var
    )
    return [
        float(value)
        for value in (
            error_sq,
            norm_sq,
            fit_risk,
            fit_risk - min_risk,
            1 / filter_factor - 1 if filter_factor else "inf",
        )
    ]


def test_stieltjes_and_its_derivative_match_high_precision():
    finite = [(gamma, lam) for gamma, lam in GRID if lam > 0 or gamma < 1]
    expected = np.array([compute_transform_and_derivative(*point) for point in finite], dtype=float)
    assert_allclose(theory.stieltjes(*np.transpose(finite)), expected[:, 0], rtol=1e-13)
    assert_allclose(theory.stieltjes_derivative(*np.transpose(finite)), expected[:, 1], rtol=1e-13)


@pytest.mark.parametrize("limit", [theory.ridge, theory.two_stage])
@pytest.mark.parametrize(
    ("epsilon", "signal_norm", "noise_var"),
    [(0.0, 1.0, 1.0), (1e-6, 1.0, 1.0), (0.3, 1.0, 1.0), (0.7, 3.0, 0.01), (1.1, 0.5, 2.0), (0.3, 0.0, 1.0)],
)
def test_limits_match_theorem_one(limit, epsilon, signal_norm, noise_var):
    apply_stage_two = limit is theory.two_stage
    expected = [
        evaluate_theorem_one(*point, epsilon, signal_norm**2, noise_var, apply_stage_two) for point in GRID
    ]
    actual = astuple(limit(*np.transpose(GRID), epsilon, signal_norm=signal_norm, noise_var=noise_var))
    assert_allclose(actual, np.transpose(expected)[: len(actual)], rtol=1e-10, atol=1e-60)


@pytest.mark.parametrize(
    ("gamma", "lam"), [(1e-3, 1e-12), (1, 1e-12), (1 + 1e-9, 0), (3, 0), (1e3, 0.1), (2, 1e12)]
)
def test_ridge_is_accurate_for_ill_conditioned_covariance(gamma, lam):
    eigenvalues, fractions = [mpf(10) ** power for power in (-6, -1, 0, 4)], [0.125, 0.5, 0.25, 0.125]

    def compute_residual(log_kappa):
        kappa = mpmath.exp(log_kappa)
        return kappa - lam - kappa * gamma * sum(mu / (mu + kappa) for mu in eigenvalues) / 4

    kappa = mpmath.exp(bisect(compute_residual, mpf(-90), mpf(90)))
    filter_factor = np.array([mu / (mu + kappa) for mu in eigenvalues])
    bias_sq = sum(fractions * (1 - filter_factor) ** 2 * eigenvalues)
    variance = (
        (1 + bias_sq) / (1 - gamma * sum(filter_factor**2) / 4) * gamma * filter_factor**2 / eigenvalues / 4
    )
    expected = [bias_sq + sum(variance * eigenvalues), sum(fractions * filter_factor**2 + variance)]

    limit = theory.ridge(gamma, lam, eigenvalues=np.array(eigenvalues, dtype=float), signal_shares=fractions)
    assert_allclose([limit.error_sq, limit.norm_sq], np.array(expected, dtype=float), rtol=1e-10)


@pytest.mark.parametrize("gamma", [1e-3, 0.5, 1.0, 2.0, 1e3])
@pytest.mark.parametrize("epsilon", [1e-4, 0.3, 0.85])
def test_adversarial_solves_its_three_equations(gamma, epsilon):
    limit = theory.adversarial(gamma, epsilon)
    gamma, epsilon = mpf(gamma), mpf(epsilon)

    def compute_residuals(error_sq, norm, step):
        residual_std = mpmath.sqrt(error_sq + 1)
        t = step * epsilon * norm / residual_std
        tail, density = mpmath.erfc(t / mpmath.sqrt(2)), 2 * mpmath.npdf(t)
        first = residual_std * (density - t * tail) / (1 + step)
        second = residual_std**2 * ((1 + t**2) * tail - t * density) / (1 + step) ** 2
        chi = (1 - tail / (1 + step)) / step
        q = (residual_std**2 * (1 - 2 * tail / (1 + step)) + second) / step**2
        ell = epsilon * (first + epsilon * norm) / norm
        return [
            (ell**2 + gamma * q) / (chi + ell) ** 2 - error_sq,
            (chi**2 + gamma * q) / (chi + ell) ** 2 - norm**2,
            step * (chi + ell) - gamma,
        ]

    start = mpf(limit.error_sq), mpmath.sqrt(limit.norm_sq)
    log_step = bisect(lambda value: compute_residuals(*start, mpmath.exp(value))[2], mpf(-20), mpf(30))
    error_sq, norm, _ = mpmath.findroot(compute_residuals, (*start, mpmath.exp(log_step)))
    assert_allclose([limit.error_sq, limit.norm_sq], [float(error_sq), float(norm**2)], rtol=1e-10)


def solve_adversarial_by_bisection(gamma, epsilon, signal, noise_var):
    """Evaluate the formulas of docs/theory.md literally, with bisection for the threshold t."""
    gamma, epsilon, signal, noise_var = map(mpf, (gamma, epsilon, signal, noise_var))

    def evaluate_threshold(log_t):
        t = mpmath.exp(log_t)
        tail, density = (mpmath.erfc(t / mpmath.sqrt(2)), 2 * mpmath.npdf(t)) if t < 50 else (0, 0)
        psi = density - t * tail
        quadratic, linear = epsilon**2 * (1 + psi / t), 1 - gamma + epsilon**2
        v = (mpmath.sqrt(linear**2 + 4 * quadratic * max(gamma - 1 + tail, 0)) - linear) / (2 * quadratic)
        a, w = v / (1 + v), (1 - tail / (1 + v)) / gamma
        q = 1 - tail - t * psi + a * (a * tail + (2 - a) * t * psi)
        if q >= gamma:
            return 1, None
        variance = (noise_var + (1 - w) ** 2 * signal) * q / (gamma - q)
        error_sq, norm_sq = (1 - w) ** 2 * signal + variance, w**2 * signal + variance
        return t**2 * (error_sq + noise_var) - (v * epsilon) ** 2 * norm_sq, [error_sq, norm_sq]

    return np.array(
        evaluate_threshold(bisect(lambda log_t: evaluate_threshold(log_t)[0], mpf(-350), mpf(350)))[1],
        dtype=float,
    )


@pytest.mark.parametrize(
    ("gamma", "epsilon", "signal_norm", "noise_var"),
    [
        (1.0, 1e-45, 1.0, 1.0),
        (1.0, 1e-100, 1e50, 1e-50),
        (1e-100, 1e-45, 1.0, 1.0),
        (1e-100, 0.3, 1.0, 1.0),
        (1e160, 0.3, 1.0, 1.0),
        (1e200, 1e90, 0.0, 1e200),
        (2.0, 1e-39, 1e150, 1e300),
        (2.0, 0.3, 1e-150, 1e-300),
    ],
)
def test_adversarial_is_accurate_at_extreme_arguments(gamma, epsilon, signal_norm, noise_var):
    limit = theory.adversarial(gamma, epsilon, signal_norm=signal_norm, noise_var=noise_var)
    with mpmath.workdps(450):
        expected = solve_adversarial_by_bisection(gamma, epsilon, signal_norm**2, noise_var)
    assert_allclose([limit.error_sq, limit.norm_sq], expected, rtol=1e-10)


def test_adversarial_is_never_nan():
    sizes = [1e-100, 1e-41, 1e-39, 1e-8, 0.5, 1.0, 2.0, 1e40, 1e100, 1e150]
    gamma, epsilon, signal_norm, noise_var = np.ix_([*sizes, 1e200], *[[0.0, *sizes]] * 3)
    limit = theory.adversarial(gamma, epsilon, signal_norm=signal_norm, noise_var=noise_var)
    assert (np.array(astuple(limit)) >= 0).all()
    for point in [(1e-101, 0.3), (1e201, 0.3), (1.0, 1e-101)]:
        with pytest.raises(ValueError, match="gamma must be from 1e-100"):
            theory.adversarial(*point)
