"""Under a Move, held-out rows are scored on their own boxes, as literal refits at the corners are."""

from itertools import product

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.model_selection import KFold, LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from fastadv import (
    AdversarialClassifier,
    AdversarialClassifierCV,
    AdversarialRegressor,
    AdversarialRegressorCV,
    Move,
    RobustPipeline,
    TwoStageRegressor,
    TwoStageRegressorCV,
    cv_path,
    predict_out_of_fold,
    prediction_intervals,
)
from fastadv.plot import CVCurveDisplay

pytestmark = pytest.mark.filterwarnings("ignore:epsilon=")

EPSILON = 0.5
PENALTY = 2.0
MOVES = [Move(up=0.4, relative=True), Move(down=0.6, up=0.2, bounds=(0, None))]
TUNED = TwoStageRegressorCV(EPSILON, [PENALTY], norm=np.inf, noise_var=0.3)
UNTUNED = TwoStageRegressor(EPSILON, PENALTY, norm=np.inf, noise_var=0.3)


def make_problem(n_rows, n_features=4):
    """Return skewed columns of which the first two can move, labels, weights and the threat."""
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(n_rows, n_features))
    y = X[:, 0] - X[:, 1] + X[:, 2] + 0.5 * rng.normal(size=n_rows)
    return X, y, rng.uniform(0.5, 2, n_rows), MOVES + [0] * (n_features - 2)


def compute_box_bounds(X):
    low, high = X.copy(), X.copy()
    high[:, 0] *= 1 + 0.4 * EPSILON
    high[:, 1] += 0.2 * EPSILON
    low[:, 1] = np.maximum(X[:, 1] - 0.6 * EPSILON, 0)
    return low, high


def compute_shared_radii(low, high, weight):
    widths = (high - low) / (2 * EPSILON)
    sizes = widths @ (1 / np.sqrt(np.diag(np.cov((low + high).T / 2, aweights=weight))))
    return np.average(sizes * widths.T, 1, weight) / np.sqrt(np.average(sizes**2, weights=weight))


def score_corners(model, X, y):
    """Return the predictions of ``model`` for X, and each row's largest loss over the corners of its box."""
    low, high = compute_box_bounds(X)
    corners = [np.where([*sides, *[0] * (X.shape[1] - 2)], high, low) for sides in product([0, 1], repeat=2)]
    if not is_classifier(model):
        return model.predict(X), np.max([(y - model.predict(corner)) ** 2 for corner in corners], axis=0)
    proba = np.array([model.predict_proba(corner) for corner in corners])
    # The losses of several classes are bounded by moving against each other class separately.
    ratios = proba / np.take_along_axis(proba, y[None, :, None], axis=2)
    return model.predict_proba(X), np.log(ratios.max(axis=0).sum(axis=1))


def refit_on_centers(untuned, X, y, weight, splits):
    """Refit each fold to the centers against the shared radii, and score its rows on their corners."""
    low, high = compute_box_bounds(X)
    untuned = clone(untuned).set_params(threat=compute_shared_radii(low, high, weight))
    rows, results = [], []
    for train, test in splits:
        model = untuned.fit((low + high)[train] / 2, y[train], weight[train])
        rows.append(test)
        results.append(score_corners(model, X[test], y[test]))
    order = np.argsort(np.concatenate(rows))
    return [np.concatenate(values)[order] for values in zip(*results, strict=True)]


@pytest.mark.parametrize(
    ("n_rows", "n_features", "group_size", "cv"),
    [
        (30, 4, 1, None),
        (14, 4, 1, None),
        (12, 20, 1, None),
        (31, 4, 3, None),
        (200, 3, 45, None),
        (30, 4, 1, 3),
    ],
)
@pytest.mark.parametrize("has_unlabeled", [False, True])
def test_two_stage_losses_match_refits(n_rows, n_features, group_size, cv, has_unlabeled):
    X, y, weight, threat = make_problem(n_rows, n_features)
    if has_unlabeled:
        y[::5] = np.nan
    clusters = np.arange(n_rows) // group_size
    groups = clusters if group_size > 1 else None
    splits = list(KFold(cv).split(X) if cv else LeaveOneGroupOut().split(X, y, clusters))
    predictions, losses = refit_on_centers(UNTUNED, X, y, weight, splits)
    labeled = ~np.isnan(y)
    options = {"threat": threat, "norm": np.inf, "noise_var": 0.3, "cv": cv and splits}
    path = cv_path(
        X, y, [PENALTY], [EPSILON], sample_weight=weight, groups=groups, per_sample=True, **options
    )
    assert_allclose(path.predictions.ravel(), predictions[labeled], rtol=1e-7)
    errors = np.abs(y - predictions)[labeled]
    assert_allclose((errors + EPSILON * path.coef_norms.ravel()) ** 2, losses[labeled], rtol=1e-7)
    mean = np.average(losses[labeled], weights=weight[labeled])
    assert_allclose(path.loss, mean, rtol=1e-7)
    assert_allclose(path.clean_loss, np.average(errors**2, weights=weight[labeled]), rtol=1e-7)
    _, tested_clusters = np.unique(clusters[labeled], return_inverse=True)
    deviations = np.bincount(tested_clusters, (weight * (losses - mean))[labeled]) / weight[labeled].sum()
    assert_allclose(path.std_error, np.sqrt(len(deviations)) * deviations.std(ddof=1), rtol=1e-7)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("shape", [(30, 4), (12, 40)])
@pytest.mark.parametrize("move", [Move(0.05, 0.05, relative=True), Move(up=0.1, relative=True)])
def test_downdates_match_refits_when_every_column_moves(shape, move, standardize, request):
    X, y, weight, _ = make_problem(*shape)
    epsilons = [0, 0.5, 1] if move.down else [1]
    options = {"threat": move, "norm": np.inf, "standardize": standardize, "per_sample": True}
    expected = cv_path(X, y, [0.5, 20], epsilons, method="refit", sample_weight=weight, **options)
    request.getfixturevalue("no_refits")
    actual = cv_path(sparse.csr_array(X), y, [0.5, 20], epsilons, sample_weight=weight, **options)
    for name in "loss", "clean_loss", "std_error", "predictions", "coef_norms":
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("n_classes", [None, 2, 3])
def test_adversarial_losses_match_refits(n_classes):
    X, y, weight, threat = make_problem(45)
    options = {"train_epsilons": [EPSILON], "threat": threat, "norm": np.inf, "cv": KFold(3), "tol": 1e-10}
    if n_classes is None:
        tuned, untuned = AdversarialRegressorCV, AdversarialRegressor
    else:
        tuned, untuned = AdversarialClassifierCV, AdversarialClassifier
        y = y.argsort().argsort() * n_classes // len(y)
    untuned = untuned(EPSILON, ridge_alpha=PENALTY, norm=np.inf)
    predictions, losses = refit_on_centers(untuned, X, y, weight, KFold(3).split(X))
    model = tuned(EPSILON, [PENALTY], **options).fit(X, y, weight)
    result = predict_out_of_fold(model, X, y, sample_weight=weight)
    assert_allclose(result.predictions, predictions, atol=5e-3)
    assert_allclose(result.losses, losses, rtol=5e-3, atol=5e-3)
    clean_losses = -np.log(predictions[np.arange(45), y]) if n_classes else (y - predictions) ** 2
    expected = np.average([losses, clean_losses], axis=1, weights=weight)
    assert_allclose([model.best_loss_, model.clean_loss_], expected, rtol=2e-3)


def test_intervals_and_curves_use_the_same_losses():
    X, y, _, threat = make_problem(39)
    predictions, losses = refit_on_centers(UNTUNED, X, y, np.ones(39), KFold(39).split(X))
    model = clone(TUNED).set_params(threat=threat).fit(X, y)
    for attacked, errors in (True, np.sqrt(losses)), (False, np.abs(y - predictions)):
        low, high = prediction_intervals(model, X, y, X[:1], attacked=attacked)
        assert_allclose((high - low) / 2, np.sort(errors)[35], rtol=1e-7)
    assert_allclose(CVCurveDisplay.from_estimator(model, X, y).loss, losses.mean(), rtol=1e-7)


@pytest.mark.parametrize("is_robust_pipeline", [False, True])
@pytest.mark.filterwarnings("ignore:The best penalty")
def test_nested_intervals_match_refits(is_robust_pipeline):
    X, y, _, threat = make_problem(12)
    model = TwoStageRegressorCV(EPSILON, [0.1, 10], threat=threat, norm=np.inf)
    if is_robust_pipeline:
        model = RobustPipeline(StandardScaler(with_std=False), model)
    losses = [
        score_corners(clone(model).fit(X[train], y[train]), X[test], y[test])[1]
        for train, test in KFold(12).split(X)
    ]
    low, high = prediction_intervals(model.fit(X, y), X, y, X[:1], coverage=0.6)
    assert_allclose((high - low) / 2, np.sort(np.sqrt(losses), axis=None)[7], rtol=1e-7)


def test_robust_pipeline_matches_standardize():
    X, y, _, threat = make_problem(30)
    tuned = clone(TUNED).set_params(threat=threat)
    pipeline = RobustPipeline(StandardScaler(), tuned).fit(X, y)
    radii = pipeline.estimator_.threat
    low, high = compute_box_bounds(X)
    assert_allclose(radii * X.std(axis=0), compute_shared_radii(low, high, np.ones(30)))
    centers = pipeline.transformer_.transform((low + high) / 2)
    losses = []
    for train, test in KFold(30).split(X):
        fold = clone(UNTUNED).set_params(threat=radii).fit(centers[train], y[train])
        losses.extend(score_corners(make_pipeline(pipeline.transformer_, fold), X[test], y[test])[1])
    assert_allclose(pipeline.estimator_.best_loss_, np.mean(losses), rtol=1e-7)
    assert_allclose(predict_out_of_fold(pipeline, X, y).losses, losses, rtol=1e-7)


@pytest.mark.parametrize("wrap", [RobustPipeline, make_pipeline])
def test_refitted_steps_match_refits_of_the_whole_pipeline(wrap):
    X, y, _, threat = make_problem(30)
    selector = SelectKBest(f_regression, k=3 if wrap is RobustPipeline else 4)
    untuned = wrap(selector, clone(UNTUNED).set_params(threat=threat))
    folds = [
        score_corners(clone(untuned).fit(X[train], y[train]), X[test], y[test])
        for train, test in KFold(3).split(X)
    ]
    model = wrap(selector, clone(TUNED).set_params(threat=threat, cv=3)).fit(X, y)
    result = predict_out_of_fold(model, X, y)
    assert_allclose([result.predictions, result.losses], np.hstack(folds), rtol=1e-7)
    if wrap is RobustPipeline:
        assert_allclose(model.estimator_.best_loss_, result.mean_loss, rtol=1e-7)


@pytest.mark.parametrize(("cv", "label_step"), [(None, 1), (None, 6), (3, 1)])
def test_dask_losses_match_those_in_memory(cv, label_step):
    X, y, _, threat = make_problem(60)
    y = np.where(np.arange(60) % label_step, np.nan, y)
    model = clone(TUNED).set_params(threat=threat, cv=cv)
    expected = predict_out_of_fold(clone(model).fit(X, y), X, y)
    lazy_X = da.from_array(X, (25, -1))
    with dask.config.set(scheduler="synchronous"):
        actual = predict_out_of_fold(model.fit(lazy_X, y), lazy_X, y)
    assert_allclose([actual.predictions, actual.losses], [expected.predictions, expected.losses], rtol=1e-8)
    assert_allclose(model.best_loss_, expected.mean_loss, rtol=1e-8)


def test_losses_through_a_logarithm_match_refits():
    X, y, _, threat = make_problem(30)
    transformer = make_pipeline(FunctionTransformer(np.log1p), SelectKBest(f_regression, k=3))
    untuned = RobustPipeline(transformer, clone(UNTUNED).set_params(threat=threat))
    losses = [
        score_corners(clone(untuned).fit(X[train], y[train]), X[test], y[test])[1]
        for train, test in KFold(3).split(X)
    ]
    model = RobustPipeline(transformer, clone(TUNED).set_params(threat=threat, cv=3)).fit(X, y)
    assert_allclose(predict_out_of_fold(model, X, y).losses, np.concatenate(losses), rtol=1e-7)
    assert_allclose(model.estimator_.best_loss_, np.mean(losses), rtol=1e-7)
