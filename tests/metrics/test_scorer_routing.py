"""Metadata routing of ``sample_weight`` to ``adversarial_scorer``."""

import numpy as np
import pytest
import sklearn
from sklearn.callback import ScoringMonitor
from sklearn.linear_model import LogisticRegression

from fastadv.metrics import adversarial_scorer, robust_accuracy


def test_scoring_monitor_passes_validation_weights():
    rng = np.random.default_rng(0)
    X, X_val = rng.normal(size=(2, 60, 3))
    y, y_val = np.array([X, X_val]).sum(axis=2) + rng.normal(size=(2, 60)) > 0
    weight, weight_val = rng.lognormal(size=(2, 60))
    with sklearn.config_context(enable_metadata_routing=True, enable_metadata_auto_requests=True):
        monitor = ScoringMonitor(scoring_val=adversarial_scorer(0.3))
        model = LogisticRegression(solver="lbfgs").set_callbacks(monitor)
        model.fit(X, y, sample_weight=weight, X_val=X_val, y_val=y_val, sample_weight_val=weight_val)
    expected = robust_accuracy(model, X_val, y_val, 0.3, sample_weight=weight_val)
    assert monitor.get_logs().val_scores[-1]["score"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("has_auto_requests", "request_value", "expected"),
    [(True, None, True), (False, None, None), (True, False, False), (True, "alias", "alias")],
)
def test_resolved_weight_request(has_auto_requests, request_value, expected):
    with sklearn.config_context(
        enable_metadata_routing=True, enable_metadata_auto_requests=has_auto_requests
    ):
        scorer = adversarial_scorer(0.3).set_score_request(sample_weight=request_value)
        routing = sklearn.utils.metadata_routing.get_routing_for_object(scorer)
    assert routing.score.requests == {"sample_weight": expected}
