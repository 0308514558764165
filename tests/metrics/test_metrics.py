import itertools
import pickle
import pickletools
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from conic import load_cvxpy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    Ridge,
    RidgeClassifierCV,
    RidgeCV,
    SGDRegressor,
)
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVR

from fastadv import AdversarialRegressor, LabeledKFold, TwoStageRegressor
from fastadv.metrics import (
    adversarial_mse,
    adversarial_scorer,
    attack,
    population_risk,
    robust_optimum,
    vulnerability,
)

each_norm = pytest.mark.parametrize("norm", [2, np.inf])
rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3)) * [1, 2, 3] + 1
y = X @ [1, -1, 0.5] + rng.normal(size=60)
weight = rng.random(60)
partly_labeled = np.where(np.arange(60) % 3, y, np.nan)
THREATS = [(2, [0.5, 0, 2]), (np.inf, [0.5, 0, 2]), (2, [[1, 1, 0], [0, -1, 2], [1, 0, 2], [2, 2, 0]])]
COVARIANCE = np.array([[2, 0.5, 0], [0.5, 1, 0.3], [0, 0.3, 0.5]])
TRUE_COEF = np.array([1, -0.5, 0.3])


@each_norm
@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        Ridge(fit_intercept=False),
        Lasso(100.0),
        SGDRegressor(random_state=0),
        SVR(kernel="linear"),
        PLSRegression(2),
        TwoStageRegressor(0.1),
    ],
)
def test_attack_stays_in_ball_and_attains_adversarial_mse(model, norm):
    attacked = attack(model.fit(X, y), X, y, 0.3, norm)
    assert np.linalg.norm(attacked - X, norm, axis=1).max() <= 0.3 * (1 + 1e-12)
    expected_mse = np.average((y - model.predict(attacked)) ** 2, weights=weight)
    assert adversarial_mse(model, X, y, 0.3, norm, sample_weight=weight) == pytest.approx(
        expected_mse, rel=1e-12
    )


@each_norm
def test_adversarial_mse_matches_search_over_ball(norm):
    model, perturbations = Ridge().fit(X, y), np.array(list(itertools.product([-1.0, 1.0], repeat=3)))
    if norm == 2:
        perturbations = np.random.default_rng(0).normal(size=(20_000, 3))
        perturbations /= np.linalg.norm(perturbations, axis=1, keepdims=True)
    worst = (((y - model.predict(X))[:, None] - 0.3 * perturbations @ model.coef_) ** 2).max(1).mean()
    assert worst * (1 - 1e-12) <= adversarial_mse(model, X, y, 0.3, norm) <= worst * (1 + 1e-3)


def test_row_with_zero_residual_is_attacked():
    model = Ridge(fit_intercept=False).fit(X, y)
    assert np.linalg.norm(attack(model, np.zeros((1, 3)), [0.0], 0.3)) == pytest.approx(0.3)


def test_unlabeled_rows_are_skipped_and_unchanged():
    model, has_label = Ridge().fit(X, y), ~np.isnan(partly_labeled)
    expected = adversarial_mse(model, X[has_label], y[has_label], 0.3)
    assert adversarial_mse(model, X, partly_labeled, 0.3) == pytest.approx(expected)
    assert_array_equal(attack(model, X, partly_labeled, 0.3)[~has_label], X[~has_label])


def test_targets_are_attacked_separately():
    Y = np.column_stack([y, X[:, 0] - y])
    model, per_target = Ridge().fit(X, Y), [(Ridge().fit(X, column), X, column, 0.3) for column in Y.T]
    assert adversarial_mse(model, X, Y, 0.3) == pytest.approx(
        np.mean([adversarial_mse(*arguments) for arguments in per_target])
    )
    assert_allclose(attack(model, X, Y, 0.3), [attack(*arguments) for arguments in per_target])


@pytest.mark.parametrize(
    "convert",
    [sparse.csr_array, sparse.csr_matrix, lambda X: pd.DataFrame(X, columns=list("abc")), pl.DataFrame],
)
def test_attack_preserves_container_type(convert):
    table = convert(X)
    model = Ridge().fit(table, y)
    attacked = attack(model, table, y, 0.3)
    assert type(attacked) is type(table)
    assert np.mean((y - model.predict(attacked)) ** 2) == pytest.approx(adversarial_mse(model, table, y, 0.3))


def test_memory_map_and_dask_match_array(tmp_path):
    model = Ridge().fit(X, y)
    np.save(tmp_path / "X.npy", X)
    for table, labels in [(np.load(tmp_path / "X.npy", mmap_mode="r"), y), (da.from_array(X, chunks=25), y)]:
        assert adversarial_mse(model, table, labels, 0.3) == pytest.approx(adversarial_mse(model, X, y, 0.3))
    with pytest.raises(ValueError, match="Dask"):
        attack(model, da.from_array(X), y, 0.3)


@pytest.mark.parametrize(("norm", "threat"), THREATS)
def test_radii_and_directions_match_conic_solver(norm, threat):
    model, directions = Ridge().fit(X, y), np.diag(threat) if np.ndim(threat) == 1 else np.array(threat)
    cp = load_cvxpy()
    perturbation_coef = cp.Variable(len(directions))
    shift = cp.Problem(
        cp.Maximize(model.coef_ @ directions.T @ perturbation_coef), [cp.norm(perturbation_coef, norm) <= 1]
    ).solve()
    expected = np.mean((np.abs(y - model.predict(X)) + shift) ** 2)
    assert adversarial_mse(model, X, y, norm=norm, threat=threat) == pytest.approx(expected, rel=1e-7)
    attacked = attack(model, X, y, norm=norm, threat=threat)
    assert np.mean((y - model.predict(attacked)) ** 2) == pytest.approx(expected, rel=1e-7)
    perturbation_coefs = np.linalg.lstsq(directions.T, (attacked - X).T, rcond=None)[0].T
    assert_allclose(perturbation_coefs @ directions, attacked - X, atol=1e-12)
    assert np.linalg.norm(perturbation_coefs, norm, axis=1).max() <= 1 + 1e-12
    contributions = vulnerability(model, X, 2.0, norm, threat=threat)
    assert_allclose(contributions, 2 * perturbation_coef.value * (directions @ model.coef_), atol=1e-4)
    assert contributions.sum() == pytest.approx(2 * shift, rel=1e-7)


def test_vulnerability_has_one_row_per_target():
    Y = np.column_stack([y, X[:, 0] - y])
    per_target = [vulnerability(Ridge().fit(X, column), X, 0.3) for column in Y.T]
    assert_allclose(vulnerability(Ridge().fit(X, Y), X, 0.3), per_target)


def test_sparse_attack_over_memory_limit_raises_value_error():
    size = 1_000_000
    table, model = sparse.eye_array(size, format="csr"), SimpleNamespace(coef_=np.ones(size))
    with pytest.raises(ValueError, match=r"attack fills 1,000,000 columns .* GiB"):
        attack(model, table, np.zeros(size), 0.3)
    assert attack(model, table, np.zeros(size), threat=1.0 * (np.arange(size) == 7)).nnz == 2 * size - 1


@pytest.mark.parametrize("function", [adversarial_mse, attack])
def test_invalid_arguments_raise_value_error(function):
    model = Ridge().fit(X, y)
    for arguments, cause in [
        ((X, y, -1), "epsilon"),
        ((X, y), "epsilon is needed"),
        ((X, y, 0.3, 1), "norm"),
        ((X[:, :2], y, 0.3), "features"),
        ((X, np.column_stack([y, y]), 0.3), "targets"),
        ((X * np.nan, y, 0.3), "X contains NaN"),
    ]:
        with pytest.raises(ValueError, match=cause):
            function(model, *arguments)
    with pytest.raises(NotFittedError):
        function(Ridge(), X, y, 0.3)


def test_scorer_in_pipeline_search_skips_unlabeled_rows():
    pipeline, splitter = make_pipeline(StandardScaler(), AdversarialRegressor(0.1)), LabeledKFold(3)
    scorer = pickle.loads(pickle.dumps(adversarial_scorer(0.3)))
    grid = {"adversarialregressor__epsilon": [0.0, 0.3]}
    search = GridSearchCV(pipeline, grid, scoring=scorer, cv=splitter).fit(X, partly_labeled)
    pipeline.set_params(adversarialregressor__epsilon=0.3)
    losses = []
    for train, test in splitter.split(X, partly_labeled):
        pipeline.fit(X[train], partly_labeled[train])
        max_change = 0.3 * np.linalg.norm(pipeline[-1].coef_ / X[train].std(axis=0))
        losses.append(np.mean((np.abs(y[test] - pipeline.predict(X[test])) + max_change) ** 2))
    assert search.cv_results_["mean_test_score"][1] == pytest.approx(-np.mean(losses))


def test_pickled_scorer_names_only_public_paths():
    scorer = adversarial_scorer(norm=np.inf, threat=[1, 0, 2]).set_score_request(sample_weight="w")
    stored = pickle.dumps(scorer)
    strings = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
    assert {word for word in strings if "fastadv" in word or word.startswith("_")} == {"fastadv.metrics"}
    loaded, model = pickle.loads(stored), Ridge().fit(X, y)
    assert loaded(model, X, y) == -adversarial_mse(model, X, y, 1, np.inf, threat=[1, 0, 2])
    assert loaded.get_metadata_routing().score.requests == {"sample_weight": "w"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_format_1_search_pickle_loads():
    """The file holds a fitted search, its data and its score. Never write it again."""
    search, X, y, score = pickle.loads(
        (Path(__file__).parents[1] / "pickles/1-adversarial_scorer.pkl").read_bytes()
    )
    assert repr(search.scoring) == "adversarial_scorer(0.3, norm=inf)"
    for each in (search, pickle.loads(pickle.dumps(search)), clone(search).fit(X, y)):
        assert each.score(X, y) == pytest.approx(score, rel=1e-9)


@pytest.mark.parametrize("search", [RidgeCV, RidgeClassifierCV])
def test_scorer_in_ridge_cv_requires_cv(search):
    with pytest.raises(ValueError, match="Without cv, RidgeCV"):
        search(scoring=adversarial_scorer(0.3)).fit(X, y > 0)
    assert np.isfinite(search(scoring=adversarial_scorer(0.3), cv=3).fit(X, y > 0).best_score_)


def test_scorer_receives_routed_weights():
    (train, test), *_ = splits = list(KFold(2).split(X))
    with sklearn.config_context(enable_metadata_routing=True):
        model = AdversarialRegressor(0.1).set_fit_request(sample_weight=True)
        scorer = adversarial_scorer(0.3).set_score_request(sample_weight=True)
        scores = cross_validate(model, X, y, cv=splits, scoring=scorer, params={"sample_weight": weight})
    model.fit(X[train], y[train], weight[train])
    expected = adversarial_mse(model, X[test], y[test], 0.3, sample_weight=weight[test])
    assert scores["test_score"][0] == pytest.approx(-expected)


@pytest.mark.parametrize("scoring", [None, adversarial_scorer(0.0)])
def test_weights_are_requested_automatically(scoring):
    options = {"cv": KFold(2), "params": {"sample_weight": weight}}
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_validate(AdversarialRegressor(0.0, ridge_alpha=1.0), X, y, scoring=scoring, **options)
        expected_scores = cross_validate(
            Ridge(), X, y, scoring=scoring and "neg_mean_squared_error", **options
        )
    assert_allclose(scores["test_score"], expected_scores["test_score"])


def test_scorer_in_weighted_multimetric_search():
    scoring = {"attacked": adversarial_scorer(0.0), "plain": "neg_mean_squared_error"}
    results = (
        GridSearchCV(Ridge(), {}, scoring=scoring, refit=False).fit(X, y, sample_weight=weight).cv_results_
    )
    assert_allclose(results["mean_test_attacked"], results["mean_test_plain"])


@pytest.mark.parametrize(("norm", "threat"), [(2, None), *THREATS])
@pytest.mark.parametrize("covariance", [None, COVARIANCE])
def test_population_risk_matches_monte_carlo(covariance, norm, threat):
    threat_options = {"norm": norm, "threat": threat}
    rng = np.random.default_rng(0)
    rows = rng.multivariate_normal(np.zeros(3), np.eye(3) if covariance is None else covariance, 400_000)
    labels = rows @ TRUE_COEF + 0.5 * rng.normal(size=len(rows))
    model = Ridge(20.0, fit_intercept=False).fit(rows[:20], labels[:20])
    risk = population_risk(model, TRUE_COEF, 0.3, 0.25, covariance, **threat_options)
    assert risk == pytest.approx(adversarial_mse(model, rows, labels, 0.3, **threat_options), rel=0.008)
    stack = population_risk(
        [model.coef_, TRUE_COEF], TRUE_COEF, [[0.3], [0]], 0.25, covariance, **threat_options
    )
    assert_allclose([stack[0, 0], stack[1, 1]], [risk, 0.25])


@pytest.mark.parametrize(
    "covariance", [None, COVARIANCE, np.outer([1, 2, 0], [1, 2, 0]) + np.diag([1, 0, 0])]
)
def test_robust_optimum_minimizes_population_risk(covariance):
    expected = minimize(population_risk, TRUE_COEF / 2, (TRUE_COEF, 0.3, 0.5, covariance), tol=1e-12).x
    best = robust_optimum(TRUE_COEF, [0, 0.3, 50], 0.5, covariance)
    assert_allclose(best, [TRUE_COEF, expected, np.zeros(3)], atol=1e-6)


@pytest.mark.parametrize(("norm", "threat"), [(np.inf, [1, 1, 1]), *THREATS])
@pytest.mark.parametrize("covariance", [None, COVARIANCE])
def test_robust_optimum_matches_conic_solver(covariance, norm, threat):
    directions = np.diag(threat) if np.ndim(threat) == 1 else np.array(threat)
    root, radii = np.linalg.cholesky(np.eye(3) if covariance is None else covariance).T, [0, 0.1, 0.4, 30]
    threat_options, mean_abs = {"norm": norm, "threat": threat}, np.sqrt(2 / np.pi)
    cp = load_cvxpy()
    for epsilon, best in zip(
        radii, robust_optimum(TRUE_COEF, radii, 0.25, covariance, **threat_options), strict=True
    ):
        coef, sizes = cp.Variable(3), cp.Variable(2)  # s and N, in s² + 2c₀sN + N²
        bounds = [
            sizes[0] >= cp.norm(cp.hstack([root @ (coef - TRUE_COEF), 0.5])),
            sizes[1] >= epsilon * cp.norm(directions @ coef, 2 if norm == 2 else 1),
        ]
        risk = cp.quad_form(sizes, np.array([[1, mean_abs], [mean_abs, 1]]))
        minimum = cp.Problem(cp.Minimize(risk), bounds).solve(cp.SCS, eps=1e-10)
        assert population_risk(best, TRUE_COEF, epsilon, 0.25, covariance, **threat_options) == pytest.approx(
            minimum, rel=1e-6
        )
        assert_allclose(best, coef.value, atol=1e-7)


def test_population_aligns_feature_names():
    truth, names = pd.Series(TRUE_COEF, list("abc")), list("cab")
    covariance, threat = (
        pd.DataFrame(COVARIANCE, truth.index, truth.index).loc[names, names],
        {"c": 2, "a": 0.5},
    )
    expected = robust_optimum(TRUE_COEF, 1, 1, COVARIANCE, threat=[0.5, 0, 2])
    assert_allclose(robust_optimum(truth, covariance=covariance, threat=threat), expected)
    model = Ridge().fit(pd.DataFrame(X, columns=truth.index), y)
    risk = population_risk(model.coef_, TRUE_COEF, 1, 1, COVARIANCE, threat=[0.5, 0, 2])
    assert population_risk(model, TRUE_COEF, covariance=covariance, threat=threat) == pytest.approx(risk)
    with pytest.raises(ValueError, match="same order"):
        population_risk(model, truth[names], 0.3)


def test_invalid_population_raises_value_error():
    for arguments, cause in [
        (([[1.0]], 0.3), "true_coef"),
        ((TRUE_COEF, -1), "epsilon"),
        ((TRUE_COEF, 0.3, np.nan), "noise_var"),
        ((TRUE_COEF, 0.3, 1, np.eye(2)), "covariance"),
        ((TRUE_COEF, 0.3, 1, -np.eye(3)), "semi-definite"),
    ]:
        with pytest.raises(ValueError, match=cause):
            robust_optimum(*arguments)
        with pytest.raises(ValueError, match=cause):
            population_risk(TRUE_COEF, *arguments)
    with pytest.raises(ValueError, match="coef must"):
        population_risk([1.0], TRUE_COEF, 0.3)
    with pytest.raises(ValueError, match="not known in X's units"):
        population_risk(make_pipeline(Normalizer(), Ridge()).fit(X, y), TRUE_COEF, 0.3)


def test_population_risk_of_pipeline_uses_input_units():
    models = make_pipeline(StandardScaler(), LinearRegression()), LinearRegression()
    assert_allclose(*(population_risk(model.fit(X, y), TRUE_COEF, 0.3) for model in models))
