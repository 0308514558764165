"""Wide data whose groups are near replicates, so that every fold needs a refit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastadv import TwoStageRegressorCV, cv_path


@pytest.mark.parametrize("distance", [1e-4, 1e-9])
@pytest.mark.parametrize("n_replicated", [20, 18])
@pytest.mark.parametrize(
    "options", [{"threat": np.linspace(0.1, 1, 60)}, {"standardize": True}], ids=["radii", "standardize"]
)
def test_search_finds_the_minimum_of_the_refitted_losses(distance, n_replicated, options):
    rng = np.random.default_rng(0)
    groups = np.arange(20) // 2
    X = rng.normal(size=(20, 60)) + 2 * rng.normal(size=(20, 1))
    X[1:n_replicated:2] = X[:n_replicated:2] + distance * rng.normal(size=(n_replicated // 2, 60))
    y = X[:, :5].sum(axis=1) + 0.1 * rng.normal(size=20)
    model = TwoStageRegressorCV(0.1, **options).fit(X, y, groups=groups)
    penalties = [model.ridge_alpha_, *np.logspace(-3, 4, 8)]
    refitted = cv_path(X, y, penalties, 0.1, groups=groups, method="refit", **options).loss.ravel()
    assert_allclose(model.best_loss_, refitted[0], rtol=1e-6)
    assert model.best_loss_ < 1.01 * refitted.min()
