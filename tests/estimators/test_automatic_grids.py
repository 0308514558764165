"""The default penalty and training radius grids of the estimators that are refitted in each fold."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from fastadv import AdversarialClassifierCV, AdversarialRegressorCV, PseudoLabelClassifier
from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.rows import InMemoryRows
from fastadv._estimators import results as tuned
from fastadv._model_selection.grid_search import FoldScorer, RowScores, SearchSpace, search_penalty_and_radius
from fastadv._model_selection.splits import Splits

pytestmark = pytest.mark.filterwarnings("error")


def make_small_scale_signal(n_rows):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(n_rows, 3))
    return Z * [2e4, 5e3, 0.1], Z[:, 2] + 0.4 * rng.normal(size=n_rows) > 0


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("is_decomposed", [True, False])
def test_classifier_finds_signal_in_small_scale_column(convert, is_decomposed, monkeypatch):
    if not is_decomposed:
        monkeypatch.setattr(tuned, "_MAX_EIGENVECTOR_ENTRIES", 0)
    X, y = make_small_scale_signal(1200)
    model = AdversarialClassifierCV(threat=[1000, 0, 0], cv=2).fit(convert(X[:200]), y[:200])
    assert model.score(X[200:], y[200:]) > 0.85


def test_default_teacher_finds_signal_in_small_scale_column():
    X, y = make_small_scale_signal(1200)
    model = PseudoLabelClassifier(threat=[1000, 0, 0]).fit(X, np.where(np.arange(1200) < 200, y, np.nan))
    assert model.teacher_.score(X[200:], y[200:]) > 0.85


def test_classifier_finds_signal_in_difference_of_two_columns():
    rng = np.random.default_rng(0)
    shared, signal, other = rng.normal(size=(3, 200))
    X = np.column_stack([shared, shared + 1e-5 * signal, other])
    model = AdversarialClassifierCV(threat=[0, 0, 0.1], cv=2).fit(X, signal + 0.4 * rng.normal(size=200) > 0)
    assert model.score(X, signal > 0) > 0.9


@pytest.mark.filterwarnings("ignore:epsilon=.* leaves the constant model")
def test_regressor_matches_constant_model_with_large_scale_noise_columns():
    rng = np.random.default_rng(0)
    X = np.column_stack([1e4 * rng.normal(size=(50, 35)), rng.random((50, 55)) < 0.3])
    y = X[:, 35] + rng.normal(size=50)
    model = AdversarialRegressorCV(threat=np.eye(90)[35] / 10, cv=3).fit(X, y)
    constant = AdversarialRegressorCV(0.0, [1e30], train_epsilons=[0], cv=3).fit(X, y)
    assert model.best_loss_ < 1.002 * constant.best_loss_


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("estimator", [AdversarialRegressorCV, AdversarialClassifierCV])
def test_numerically_dependent_column_causes_no_error_or_warning(estimator, offset):
    rng = np.random.default_rng(1)
    Z = rng.normal(size=(100, 3))
    X = np.column_stack([Z, Z[:, 0] - Z[:, 1]]).round(10) + offset
    y = Z.sum(axis=1) + 0.5 * rng.normal(size=100)
    y = y > 0 if estimator is AdversarialClassifierCV else y
    assert estimator(threat=[0.2, 0.2, 0, 0.2], norm=np.inf, cv=2).fit(X, y).score(X, y) > 0.8


def run_search(loss, gap=lambda penalty: 0.0, penalties=None):
    """Search with a mock solver whose models have the given ``loss`` and duality ``gap``."""

    def solve(penalty, radius):
        return SimpleNamespace(loss=loss(penalty, radius), gap=gap(penalty), n_iter=1)

    def score_rows(model):
        return RowScores(model.loss * np.array([0.9, 1.1]), np.zeros(2), np.zeros(2))

    solver = SimpleNamespace(solve=solve, get_tolerance=lambda radius: 1e-8)
    rows = InMemoryRows(np.zeros((4, 1)), np.zeros((4, 1)))
    scorer = FoldScorer(
        lambda *_: (solver, score_rows), rows, Splits([np.arange(2)], [None]), None, ParallelExecutor()
    )
    return search_penalty_and_radius(
        scorer, solver, SearchSpace(penalties, np.array([1.0, 100.0]), np.array([0.5, 1, 2]), True)
    )


@pytest.mark.parametrize(("penalty", "radius"), [(3.0, 1.0), (1e-7, 64.0), (1e9, 1 / 32)])
def test_grids_extend_while_loss_decreases(penalty, radius):
    result = run_search(lambda a, r: 1 + np.log10(a / penalty) ** 2 + np.log2(r / radius) ** 2)
    assert_allclose(result.losses.best_candidate, (penalty, radius), rtol=0.15)


def test_numerical_failure_raises_only_for_given_penalty():
    def loss(penalty, radius):
        if penalty < 0.5:
            raise FloatingPointError
        return 1 + np.log10(penalty / 10) ** 2

    losses = run_search(loss).losses
    assert_allclose(losses.best_candidate[0], 10)
    assert np.isfinite(losses.loss).all()
    with pytest.raises(FloatingPointError):
        run_search(loss, penalties=np.array([0.1, 10]))


def test_unconverged_penalty_is_replaced_only_by_equivalent_loss():
    def gap(penalty):
        return 1e-3 if penalty < 5 else 0.0

    flat = run_search(lambda penalty, radius: 1 + 1e-5 * penalty, gap)
    assert (
        flat.losses.best_candidate[0] >= 5
        and flat.convergence_failure is flat.fold_convergence_failure is None
    )
    steep = run_search(lambda penalty, radius: 1 + penalty, gap)
    assert (
        steep.losses.best_candidate[0] < 0.01
        and steep.convergence_failure.gap == steep.fold_convergence_failure.gap == 1e-3
    )


def test_convergence_warning_omits_automatic_penalty():
    X, y = make_small_scale_signal(100)
    with pytest.warns(ConvergenceWarning, match="Raise max_iter") as records:
        AdversarialClassifierCV(threat=[1000, 0, 0], cv=2, max_iter=1).fit(X, y)
    assert not any("ridge_alpha" in str(warning.message) for warning in records)
