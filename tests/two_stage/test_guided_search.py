"""The search that approximate losses guide, and those losses against literal refits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_data, make_random_covariance

from fastadv import TwoStageRegressor, TwoStageRegressorCV, cv_path
from fastadv._model_selection.penalty_search import PenaltyGrid, PenaltySearch
from fastadv._two_stage.cross_validation.control_variate import ControlVariateEvaluator
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.solvers import l2

pytestmark = pytest.mark.filterwarnings("ignore:epsilon=")
N_FEATURES = 30
RADII = np.random.default_rng(0).uniform(0.3, 2, N_FEATURES)
THREATS = {
    "radii": RADII,
    "some fixed": RADII * (np.arange(N_FEATURES) % 3 > 0),
    "graded radii": np.geomspace(1e-3, 1e3, N_FEATURES),
    "directions": np.random.default_rng(0).normal(size=(20, N_FEATURES)) / 5,
}


@pytest.fixture
def guides(monkeypatch):
    """Guide the search at any rank, and collect the evaluator of each guided pass."""
    evaluators = []
    evaluate = ControlVariateEvaluator.evaluate

    def record_evaluator(self, *args, **kwargs):
        evaluators.append(self)
        return evaluate(self, *args, **kwargs)

    monkeypatch.setattr(l2, "_MIN_GUIDED_ORDER", 0)
    monkeypatch.setattr(ControlVariateEvaluator, "evaluate", record_evaluator)
    return evaluators


def make_candidate(penalty, epsilon, noise_var):
    return CandidateBatch(np.zeros(1, dtype=np.intp), *np.array([[penalty], [epsilon], [noise_var]], float))


@pytest.mark.parametrize("kind", THREATS)
def test_cholesky_fit_equals_the_exact_fit(kind, guides):
    X, y = make_data(900, N_FEATURES)
    X *= np.geomspace(1e-2, 1e2, N_FEATURES)
    X[:, 1] = X[:, 0]
    TwoStageRegressorCV(0.1, threat=THREATS[kind]).fit(X, y)
    for penalty, fraction, noise_var in [(1e-6, 0.1, 1), (1e3, 1e-4, 1), (1, 0.7, 0), (1, 2, 1)]:
        model = TwoStageRegressor(0, penalty, threat=THREATS[kind], noise_var=noise_var).fit(X, y)
        model.set_params(epsilon=fraction * model.epsilon_max_).fit(X, y)
        (coef,), _, (shrinkage,) = guides[0].solver.solve_all(
            make_candidate(penalty, model.epsilon, noise_var)
        )
        assert_allclose(shrinkage, model.shrinkage_, rtol=1e-4)
        assert np.std(X @ (coef - model.coef_)) <= 1e-4 * np.std(X @ model.coef_)


@pytest.mark.parametrize("kind", ["radii", "some fixed", "directions"])
def test_cholesky_folds_equal_refits_at_the_same_shrinkage(kind, guides):
    X, y = make_data(900, N_FEATURES)
    weight = np.random.default_rng(1).uniform(0.2, 3, len(y))
    threat = THREATS[kind]
    TwoStageRegressorCV(0.1, threat=threat).fit(X, y, weight)
    model = TwoStageRegressor(0.1, 5, threat=threat, noise_var=1.0).fit(X, y, weight)
    threat_matrix = np.diag(threat) if threat.ndim == 1 else threat
    design = np.column_stack([X, np.ones(len(y))])
    system = design.T * weight @ design
    system[:-1, :-1] += 5 * np.eye(N_FEATURES)
    system[:-1, :-1] += weight.sum() * model.shrinkage_ * threat_matrix.T @ threat_matrix
    max_shift = 0.1 * np.linalg.norm(threat_matrix @ model.coef_)
    expected = 0
    for row in guides[0].subsample_rows.index:
        weighted = weight[row] * design[row]
        rhs = (weight * y) @ design - y[row] * weighted
        coef = np.linalg.solve(system - np.outer(weighted, design[row]), rhs)
        expected += weight[row] * (abs(y[row] - design[row] @ coef) + max_shift) ** 2
    actual = guides[0].subsample_evaluator.evaluate(make_candidate(5, 0.1, 1))
    assert_allclose(actual.loss_sum, expected, rtol=1e-5)


@pytest.mark.parametrize("noise", [0.3, 10])
@pytest.mark.parametrize("case", [*THREATS, "covariance", "unlabeled", "unlabeled with radii"])
def test_guided_search_matches_an_exact_grid(case, noise, guides):
    X, y = make_data(900, N_FEATURES, noise=noise, unlabeled=300 * ("unlabeled" in case))
    options = {
        "covariance": {"covariance": make_random_covariance(N_FEATURES)},
        "unlabeled": {},
    }.get(case, {"threat": THREATS.get(case, RADII)})
    model = TwoStageRegressorCV(0.02, **options).fit(X, y)
    path = cv_path(X, y, np.logspace(-1, 6, 29), [0.02], **options)
    assert guides
    assert model.best_loss_ < path.loss.min() + 0.1 * path.std_error[path.loss.argmin(), 0]
    exact = cv_path(X, y, model.ridge_alphas_, [0.02], **options)
    assert_allclose([model.cv_loss_, model.cv_std_error_], [exact.loss[:, 0], exact.std_error[:, 0]])


@pytest.mark.parametrize(("offset", "continues"), [(0, False), (4, False), (30, True)])
def test_search_continues_only_if_the_guide_misses_the_minimum(offset, continues):
    def make_scores(minimum):
        return lambda _, indices: np.array(
            [[1 + 2e-4 * (index - minimum) ** 2, 0.01, 1] for index in indices]
        )

    grid = PenaltyGrid.from_spectrum(np.array([1, 1e4]))
    guide = PenaltySearch(grid, 1)
    guide.run(np.zeros_like(grid.scan_indices), grid.scan_indices, make_scores(248))
    search = PenaltySearch(grid, 1)
    search.run(*search.start_from_guide(guide), make_scores(248 + offset))
    assert search.best_scores[0, 0] < 1 + 5e-4
    assert (len(search.indices) > 3) == continues
