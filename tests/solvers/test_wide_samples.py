"""Column compression, working sets and repeated warm starts, compared with independent refits."""

import numpy as np
import pytest
from classifier_reference import (
    assert_optimal,
    compute_margins,
    compute_objective,
    each_count,
    each_norm,
    make_classes,
)
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import logsumexp
from sklearn.model_selection import KFold

from fastadv import (
    AdversarialClassifier,
    AdversarialClassifierCV,
    AdversarialRegressor,
    AdversarialRegressorCV,
)
from fastadv._backend.parallel import ParallelExecutor
from fastadv._solvers.binary.solver import BinarySolver
from fastadv._solvers.classification.labels import WeightedLabels
from fastadv._solvers.column_transform import ColumnTransform
from fastadv._solvers.design import Design
from fastadv._solvers.multinomial import solver as many_classes
from fastadv._solvers.regression.preprocessing import PreprocessedDesign
from fastadv._threat import RadiiThreat

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def make_degenerate_data(n_classes):
    """Generate wide data with a duplicate row, a duplicate and a constant column, and scales over four
    decades.
    """
    X, y = make_classes(18, 90, n_classes)
    X[n_classes] = X[0]
    X[:, 1] = X[:, 0]
    X[:, 2] = 3.0
    return X * np.geomspace(1e-2, 1e2, 90), y


def test_column_compression_preserves_predictions_and_norms():
    X, _ = make_degenerate_data(2)
    radii = np.full(90, 0.5)
    radii[:4] = [0, 1, 2, 3]
    coordinates = ColumnTransform(
        Design.from_rows(X, np.ones(18), False, ParallelExecutor()), RadiiThreat(radii, 2.0)
    )
    assert coordinates.compress_equal_radius_columns()
    assert coordinates.design.X.shape == (18, 22)
    compressed_coef = np.random.default_rng(0).normal(size=(3, 22))
    coef, _ = coordinates.to_original_units(compressed_coef, 0.0)
    assert_allclose(coef @ X.T, compressed_coef @ coordinates.design.X.T, atol=1e-10)
    assert_allclose(np.linalg.norm(coef, axis=1), np.linalg.norm(compressed_coef, axis=1))
    assert_allclose(
        np.linalg.norm(coef * radii, axis=1), np.linalg.norm(compressed_coef * coordinates.radii, axis=1)
    )


def test_compressed_correlated_columns_are_not_nearly_fixed():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(30, 120)) * np.geomspace(1, 1e-24, 120)) @ rng.normal(size=(120, 120))
    y = X[:, 0] + 0.1 * rng.normal(size=30)
    design = Design.from_rows(X, np.ones(30), True, ParallelExecutor())
    preprocessed = PreprocessedDesign(design, RadiiThreat(np.ones(120), 2.0), is_reused=True)
    assert preprocessed.design.X.shape == (30, 30)
    assert not preprocessed.is_nearly_fixed.any()

    train, test = np.arange(24), np.arange(24, 30)
    tuned = AdversarialRegressorCV(0.1, [1e-6], train_epsilons=[0.01], cv=[(train, test)], tol=1e-11)
    refit = AdversarialRegressor(0.01, ridge_alpha=1e-6, tol=1e-11).fit(X[train], y[train])
    errors = np.abs(y[test] - refit.predict(X[test])) + 0.1 * np.linalg.norm(refit.coef_)
    assert tuned.fit(X, y).best_loss_ == pytest.approx(np.mean(errors**2), rel=1e-4)


@pytest.mark.parametrize("kind", ["ball", "few move", "directions"])
def test_multinomial_fit_on_compressed_columns_is_optimal(kind):
    X, y = make_classes(14, 60, 3)
    threat = {"ball": np.ones(60), "few move": 1.0 * (np.arange(60) < 4), "directions": X[:2] - X[2:4]}[kind]
    model = AdversarialClassifier(0.3, norm=np.inf if kind == "few move" else 2, threat=threat)
    assert_optimal(model.fit(X, y), X, y, 0.3 * (threat if threat.ndim == 2 else np.diag(threat)))


def test_regressor_folds_with_compressed_columns_equal_refits():
    X, _ = make_degenerate_data(2)
    y = X[:, 80] + X[:, 89] + 20 * np.random.default_rng(1).normal(size=18)
    penalties, radii = [0, 1e4], [0.1, 100, 200]
    model = AdversarialRegressorCV(10, penalties, train_epsilons=radii, cv=KFold(3), tol=1e-10).fit(X, y)
    for (row, column), loss in np.ndenumerate(model.cv_loss_):
        losses = []
        for train, test in KFold(3).split(X):
            refit = AdversarialRegressor(radii[column], ridge_alpha=penalties[row]).fit(X[train], y[train])
            losses.append((np.abs(y[test] - refit.predict(X[test])) + 10 * np.linalg.norm(refit.coef_)) ** 2)
        assert loss == pytest.approx(np.mean(losses), rel=1e-3)


@each_count
def test_classifier_folds_with_compressed_columns_equal_refits(n_classes):
    X, y = make_degenerate_data(n_classes)
    penalties, radii = [10, 1e4], [1, 30]
    model = AdversarialClassifierCV(10, penalties, train_epsilons=radii, cv=KFold(3), tol=1e-10).fit(X, y)
    for (row, column), loss in np.ndenumerate(model.cv_loss_):
        losses = []
        for train, test in KFold(3).split(X):
            refit = AdversarialClassifier(radii[column], ridge_alpha=penalties[row], tol=1e-8)
            refit.fit(X[train], y[train])
            losses.append(logsumexp(compute_margins(refit, X[test], y[test], 10 * np.eye(90)), axis=1))
        assert loss == pytest.approx(np.mean(losses), rel=2e-3)


@pytest.mark.parametrize("form", ["dense", "sparse", "fixed", "no intercept", "many enter"])
def test_multinomial_working_set_gap_is_valid_on_all_columns(monkeypatch, form):
    X, y = make_classes(32, 2100, 4)
    radii = np.full(2100, 0.7 if form == "many enter" else 1.2)
    if form == "fixed":
        radii[[5, 2000]] = 0
    features = sparse.csr_array(X) if form == "sparse" else X
    model = AdversarialClassifier(norm=np.inf, threat=radii, fit_intercept=form != "no intercept")
    threat_matrix = sparse.diags_array(radii).toarray()
    column_counts = []
    step = many_classes.PrimalDualNewton._take_step

    def record_step(newton, fraction):
        column_counts.append(newton.iterate.coef.shape[1])
        return step(newton, fraction)

    monkeypatch.setattr(many_classes.PrimalDualNewton, "_take_step", record_step)
    actual_objective = compute_objective(model.fit(features, y), X, y, threat_matrix)
    gap = model.dual_gap_
    assert (column_counts[-1] == 2101) if form == "many enter" else (max(column_counts) < 1000)
    monkeypatch.setattr(many_classes, "should_use_working_set", lambda _: False)
    min_objective = compute_objective(model.set_params(tol=1e-7).fit(X, y), X, y, threat_matrix)
    assert -1e-7 <= 1 - min_objective / actual_objective <= gap + 1e-12 <= 1.001e-5


@each_norm
def test_rounding_error_does_not_accumulate_over_warm_starts(norm):
    """Each solve is warm-started, while the coefficients shrink and grow by many orders of magnitude."""
    X, y = make_classes(60, 5)
    X -= X.mean(0)
    solver = BinarySolver(X, WeightedLabels(y, np.full(60, 1 / 60)), True, ParallelExecutor())
    threat = RadiiThreat(np.full(5, 0.01), norm)
    for ridge in np.tile(np.geomspace(1e4, 1e-4, 9), 12):
        model = solver.solve(threat, ridge, 1e-8, range(200))
    coef = model.coef[0]
    margin = (2 * y - 1) * (X @ coef + model.intercept) - threat.compute_dual_norm(coef)
    actual_objective = np.logaddexp(0, -margin).sum() + 60 * ridge / 2 * coef @ coef
    cold_start = AdversarialClassifier(0.01, norm=norm, ridge_alpha=60 * ridge).fit(X, y)
    assert actual_objective == pytest.approx(compute_objective(cold_start, X, y, 0.01 * np.eye(5)), rel=2e-8)
