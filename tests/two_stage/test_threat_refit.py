"""Stage 2 against another threat, from an existing decomposition, equals a new fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_data

from fastadv import TwoStageRegressor, TwoStageRegressorCV, drift_threat
from fastadv._estimators.held_out.wrapped import WrappedTuner
from fastadv._two_stage import threat_refit


@pytest.mark.filterwarnings("ignore:epsilon=")
@pytest.mark.parametrize(
    ("n_features", "n_unlabeled", "standardize", "scale"),
    [(100, 0, False, 1), (100, 3, True, 1), (100, 0, False, 1000), (12, 0, False, 1)],
)
def test_refit_matches_new_fit(n_features, n_unlabeled, standardize, scale, monkeypatch):
    X, y = make_data(9, n_features, unlabeled=n_unlabeled)
    drifts = 0.05 * np.random.default_rng(0).normal(size=(4, n_features)).cumsum(axis=1)
    threat, other = drift_threat(X[:4], X[:4] + drifts), scale * drift_threat(X[:3], X[:3] + drifts[:3])
    options = {"standardize": standardize, "noise_var": 0.1}
    expected = TwoStageRegressor(1, 0.5, threat=other, **options).fit(X, y).coef_
    model = TwoStageRegressorCV(1, [0.5], threat=threat, **options).fit(X, y)
    (held_out,) = WrappedTuner.from_model(model).bind_data(X, y, None, None)
    if n_features == 100 and scale == 1:
        monkeypatch.setattr(threat_refit, "fit_models", lambda *_: pytest.fail("the threat was decomposed"))
    assert_allclose(held_out.fit_coef(other), expected, atol=1e-5 * np.abs(expected).max())
