"""Each limit compared with the mean over seeded fits, to within four standard errors."""

from dataclasses import astuple

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, Ridge
from threadpoolctl import threadpool_limits

from fastadv import AdversarialRegressor, TwoStageRegressor, theory
from fastadv.datasets import make_gaussian_regression
from fastadv.metrics import population_risk, robust_optimum

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore:epsilon=3 leaves the constant model")

N_ROWS, N_DRAWS, NOISE_VAR, SIGNAL_NORM = 160, 30, 0.5, 1.5
MODEL = {"signal_norm": SIGNAL_NORM, "noise_var": NOISE_VAR}
IDENTITY, SKEWED = ([1.0], [1.0]), ([0.0, 0.2, 1.0, 4.0], [1.0, 4.0, 0.0, 2.0])


def assert_matches_simulation(limit, fit, gamma, epsilon, spectrum=IDENTITY):
    """Compare ``limit`` with simulated fits. ``fit(X, y, covariance)`` returns the coefficients."""
    n_features = round(gamma * N_ROWS)
    eigenvalues, fractions = (np.repeat(values, n_features // len(values)) for values in spectrum)
    true_coef, covariance = SIGNAL_NORM * np.sqrt(fractions / fractions.sum()), np.diag(eigenvalues)
    population = {"true_coef": true_coef, "noise_var": NOISE_VAR, "covariance": covariance}
    with threadpool_limits(1):
        datasets = (
            make_gaussian_regression(N_ROWS, n_features, random_state=seed, **population)
            for seed in range(N_DRAWS)
        )
        coefs = np.array([fit(X, y, covariance) for X, y, _ in datasets])
        risks = population_risk(coefs, epsilon=epsilon, **population)
        min_risk = population_risk(
            robust_optimum(epsilon=epsilon, **population), epsilon=epsilon, **population
        )
    draws = np.array(
        [(coefs - true_coef) ** 2 @ eigenvalues, (coefs**2).sum(axis=1), risks, risks - min_risk]
    )
    std_errors = draws.std(axis=1, ddof=1) / np.sqrt(N_DRAWS)
    np.testing.assert_array_less(np.abs(draws.mean(axis=1) - astuple(limit)[:4]), 4 * std_errors + 1e-12)
    assert (std_errors[:3] <= 0.05 * draws.mean(axis=1)[:3]).all()  # otherwise the test has little power


@pytest.mark.parametrize("spectrum", [IDENTITY, SKEWED])
@pytest.mark.parametrize(("gamma", "lam"), [(0.5, 0.0), (1.0, 0.3), (2.0, 0.0)])
def test_ridge_limit_matches_simulation(gamma, lam, spectrum):
    model = Ridge(N_ROWS * lam, fit_intercept=False) if lam else LinearRegression(fit_intercept=False)
    limit = theory.ridge(gamma, lam, 0.3, eigenvalues=spectrum[0], signal_shares=spectrum[1], **MODEL)
    assert_matches_simulation(limit, lambda X, y, _: model.fit(X, y).coef_, gamma, 0.3, spectrum)


@pytest.mark.parametrize("spectrum", [IDENTITY, SKEWED])
@pytest.mark.parametrize(("gamma", "lam", "epsilon"), [(0.5, 0.0, 0.3), (2.0, 0.5, 0.6), (1.0, 2.0, 3.0)])
def test_two_stage_limit_matches_simulation(gamma, lam, epsilon, spectrum):
    def fit(X, y, covariance):
        options = {"covariance": covariance, "noise_var": NOISE_VAR, "fit_intercept": False}
        return TwoStageRegressor(epsilon, N_ROWS * lam, **options).fit(X, y).coef_

    limit = theory.two_stage(gamma, lam, epsilon, eigenvalues=spectrum[0], signal_shares=spectrum[1], **MODEL)
    assert (limit.norm_sq == 0) == (epsilon == 3)
    assert_matches_simulation(limit, fit, gamma, epsilon, spectrum)


@pytest.mark.parametrize(("gamma", "epsilon"), [(0.25, 0.8), (1.0, 0.3), (2.0, 0.1), (2.0, 1.2), (0.5, 3.0)])
def test_adversarial_limit_matches_simulation(gamma, epsilon):
    model = AdversarialRegressor(epsilon, fit_intercept=False)
    limit = theory.adversarial(gamma, epsilon, **MODEL)
    assert (limit.norm_sq == 0) == (epsilon == 3)
    assert_matches_simulation(limit, lambda X, y, _: model.fit(X, y).coef_, gamma, epsilon)
