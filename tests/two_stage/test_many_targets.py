"""Folds with many candidates: the choice of refits, and their scoring in the solver's basis."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from sklearn.model_selection import LeaveOneGroupOut

from fastadv import TwoStageRegressorCV, cv_path
from fastadv._two_stage.cross_validation import refit

PENALTIES = [0.5, 1, 2, 5, 10, 20, 50]
RADII = [0, 0.1]


def split_by_group(groups):
    return list(LeaveOneGroupOut().split(groups, groups=groups))


@pytest.mark.parametrize("covariance", ["empirical", "identity"])
@pytest.mark.parametrize("norm", [None, 2, np.inf])
@pytest.mark.parametrize("n_unlabeled", [0, 10])
def test_projected_rows_give_the_results_of_literal_refits(monkeypatch, covariance, norm, n_unlabeled):
    """``norm=None`` is the ball. Six test rows are fewer than both the penalties and the columns."""
    X, y = reference.make_data(12, 8, unlabeled=n_unlabeled)
    splits = split_by_group(np.arange(len(y)) % 4)
    options = {"covariance": covariance, "sample_weight": np.linspace(0.5, 2, len(y))}
    radii = np.linspace(0.5, 2, 8)
    threat = {} if norm is None else {"threat": radii, "norm": norm}
    fit = reference.fit if norm is None else reference.make_threat_fitter(radii, norm)
    monkeypatch.setattr(refit, "_solve_fold", lambda *_: pytest.fail("the coefficients were formed"))
    path = cv_path(X, y, PENALTIES, RADII, cv=splits, per_sample=True, **options, **threat)
    expected = reference.refits(X, y, PENALTIES, RADII, splits=splits, fit=fit, **options)
    reference.assert_path_equals(path, expected, rtol=1e-7)


@pytest.mark.filterwarnings("ignore:The best penalty")
@pytest.mark.parametrize(
    ("n_targets", "epsilon", "is_refitted"), [(1, 0.1, False), (200, 0, False), (200, 0.1, True)]
)
def test_groups_are_refitted_for_many_attacked_candidates(monkeypatch, n_targets, epsilon, is_refitted):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 60))
    Y = X @ rng.normal(size=(60, n_targets)) + rng.normal(size=(240, n_targets))
    groups = np.arange(240) // 60
    calls = []
    score_fold = refit._score_fold
    monkeypatch.setattr(refit, "_score_fold", lambda *args: calls.append(1) or score_fold(*args))
    model = TwoStageRegressorCV(epsilon, PENALTIES).fit(X, Y, groups=groups)
    assert bool(calls) == is_refitted
    expected = reference.refits(X, Y[:, -1], PENALTIES, [epsilon], splits=split_by_group(groups))
    assert_allclose(model.cv_loss_[-1], expected["loss"][:, 0], rtol=1e-9)
