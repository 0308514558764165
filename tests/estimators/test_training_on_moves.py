"""Under a Move, every estimator is fitted to the boxes' centers, against radii that all rows share."""

import pickle

import dask.array as da
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV

import fastadv
from fastadv import (
    AdversarialRegressor,
    AdversarialRegressorCV,
    Move,
    TwoStageRegressor,
    TwoStageRegressorCV,
    adversarial_path,
    cv_path,
    prediction_intervals,
)
from fastadv.metrics import adversarial_mse, adversarial_scorer, attack
from fastadv.plot import CVCurveDisplay

MOVES = [Move(up=0.4, relative=True), Move(down=1, bounds=(0, None)), 0.2, 0]
THREAT_PARAMS = {"threat": MOVES, "norm": np.inf}


def make_data(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.lognormal(size=n_rows), 2 * rng.random(n_rows), rng.normal(size=(n_rows, 2))])
    return X, X @ [2, -2, 1, 1] + rng.normal(size=n_rows)


X, y = make_data(80)
WEIGHT = np.linspace(0.5, 2, 80)


def compute_centers_and_radii(epsilon, weight=None):
    """Return the centers of the boxes at ``epsilon``, and the radii per unit of ε."""
    low, high = X.copy(), X.copy()
    high[:, 0] *= 1 + 0.4 * epsilon
    low[:, 1] = np.maximum(X[:, 1] - epsilon, 0)
    centers = (low + high) / 2
    half_widths = (high - low) / (2 * epsilon) + [0, 0, 0.2, 0]
    return centers, compute_radii(centers, half_widths, weight)


def compute_radii(centers, half_widths, weight=None):
    stds = np.sqrt(np.cov(centers.T, aweights=weight, ddof=0).diagonal())
    sizes = half_widths @ (1 / stds)
    return (
        np.average(sizes * half_widths.T, axis=1, weights=weight)
        / np.average(sizes**2, weights=weight) ** 0.5
    )


@pytest.mark.parametrize(
    "name", [name for name in fastadv.__all__ if "Regressor" in name or "Classifier" in name]
)
def test_every_estimator_trains_on_box_centers(name):
    model = getattr(fastadv, name)(0.7, **THREAT_PARAMS, standardize=True)
    if "train_epsilons" in model.get_params():
        model.set_params(cv=2, ridge_alphas=[0.1, 10])
    if name == "PseudoLabelClassifier":  # its default penalty depends on the teacher, which sees unmoved rows
        model.set_params(ridge_alpha=0.1)
    labels = y > np.median(y) if is_classifier(model) else y
    centers, radii = compute_centers_and_radii(0.7, WEIGHT)
    serialized = pickle.dumps(model.fit(X, labels, WEIGHT))
    expected = clone(model).set_params(threat=radii)
    if hasattr(model, "ridge_alphas"):  # the tuning differs, since it scores rows on their own boxes
        expected.set_params(ridge_alphas=[model.ridge_alpha_])
    if hasattr(model, "train_epsilons"):
        expected.set_params(train_epsilons=[model.train_epsilon_])
    expected.fit(centers, labels, WEIGHT)
    assert b"fastadv." not in serialized
    assert_allclose(pickle.loads(serialized).coef_, expected.coef_, rtol=1e-5, atol=1e-8)
    assert_allclose(model.intercept_, expected.intercept_, rtol=1e-5)


def test_unlabeled_rows_affect_radii_only_in_semi_supervised_estimators():
    partial_y = np.where(np.arange(80) < 50, y, np.nan)
    model = AdversarialRegressor(**THREAT_PARAMS)
    assert_allclose(clone(model).fit(X, partial_y).coef_, model.fit(X[:50], y[:50]).coef_, rtol=1e-6)
    centers, radii = compute_centers_and_radii(1)
    expected = TwoStageRegressor(threat=radii, norm=np.inf).fit(centers, partial_y)
    assert_allclose(TwoStageRegressor(**THREAT_PARAMS).fit(X, partial_y).coef_, expected.coef_)


def test_identical_boxes_are_solved_exactly():
    threat = [Move(up=0.5), Move(down=0.3, up=0.1), 0, 0]
    model = AdversarialRegressor(threat=threat, norm=np.inf).fit(X, y)
    optimal_loss = adversarial_mse(model, X, y)
    for step in 1e-3 * np.vstack([np.eye(5), -np.eye(5)]):
        perturbed = pickle.loads(pickle.dumps(model))
        perturbed.coef_, perturbed.intercept_ = model.coef_ + step[:4], model.intercept_ + step[4]
        assert adversarial_mse(perturbed, X, y) > optimal_loss


def test_sparse_dask_and_zero_epsilon_match_reference():
    original = X.copy()
    expected = TwoStageRegressorCV(**THREAT_PARAMS).fit(X, y).coef_
    for table in (sparse.csr_array(X), da.from_array(X, chunks=((30, 0, 50), 2))):
        assert_allclose(TwoStageRegressorCV(**THREAT_PARAMS).fit(table, y).coef_, expected, rtol=1e-7)
    assert_allclose(
        TwoStageRegressor(0, **THREAT_PARAMS).fit(X, y).coef_, TwoStageRegressor(0).fit(X, y).coef_
    )
    assert np.array_equal(X, original)


def test_grid_search_selects_scoring_epsilon():
    grid = {"epsilon": [0, 1, 2.5]}
    search = GridSearchCV(
        AdversarialRegressor(**THREAT_PARAMS), grid, scoring=adversarial_scorer(**THREAT_PARAMS), cv=3
    )
    assert search.fit(X, y).best_params_ == {"epsilon": 1}


def test_paths_accept_one_epsilon_or_centered_boxes():
    centers, radii = compute_centers_and_radii(0.5)
    expected = cv_path(centers, y, [1], [0.5], threat=radii, norm=np.inf, per_sample=True).shrinkages
    assert_allclose(cv_path(X, y, [1], [0.5], **THREAT_PARAMS, per_sample=True).shrinkages, expected)
    symmetric = {"threat": Move(0.1, 0.1, relative=True), "norm": np.inf}
    radii_params = {"threat": compute_radii(X, 0.1 * np.abs(X)), "norm": np.inf}
    assert_allclose(
        *(adversarial_path(X, y, [0.5, 1], **params).coefs for params in (symmetric, radii_params)), atol=1e-7
    )
    assert_allclose(
        *(
            TwoStageRegressorCV("auto", [1.0], **params).fit(X, y).epsilon_
            for params in (symmetric, radii_params)
        )
    )


def test_unsupported_inputs_raise_value_error():
    for call, cause in [
        (lambda: adversarial_path(X, y, [0.5, 1], **THREAT_PARAMS), "other centers"),
        (lambda: cv_path(X, y, [1], [0.5, 1], **THREAT_PARAMS), "other centers"),
        (lambda: TwoStageRegressorCV("auto", **THREAT_PARAMS).fit(X, y), "other centers"),
        (
            lambda: TwoStageRegressor([0.5, 1], **THREAT_PARAMS).fit(X, np.column_stack([y, y])),
            "other centers",
        ),
        (lambda: TwoStageRegressor(threat=MOVES).fit(X, y), "needs norm=np.inf"),
        (lambda: TwoStageRegressor(**THREAT_PARAMS).fit(np.where(X > 3, np.inf, X), y), "infinity"),
        (lambda: TwoStageRegressor(threat=Move(up=1, bounds=(None, -9)), norm=np.inf).fit(X, y), "can move"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.parametrize("cls", [TwoStageRegressorCV, AdversarialRegressorCV])
def test_intervals_cover_with_and_without_the_attack(cls):
    new_X, new_y = make_data(2000, 99)
    coverages = []
    for seed in range(4):
        table, labels = make_data(300, seed)
        model = cls(ridge_alphas=[0.1], **THREAT_PARAMS).fit(table, labels)
        for attacked, rows in [(True, attack(model, new_X, new_y)), (False, new_X)]:
            low, high = prediction_intervals(model, table, labels, rows, attacked=attacked)
            coverages.append(np.mean((low <= new_y) & (new_y <= high)))
    assert_allclose(np.reshape(coverages, (4, 2)).mean(axis=0), 0.9, atol=0.025)


def test_cv_curve_matches_cv_loss():
    model = TwoStageRegressorCV(ridge_alphas=[0.1, 10], **THREAT_PARAMS).fit(X, y)
    assert_allclose(CVCurveDisplay.from_estimator(model, X, y, ax=Figure().gca()).loss, model.cv_loss_)
