"""Two stages against radii, directions and ℓ∞: folds against literal refits, stage 2 against CVXPY."""

import itertools

import numpy as np
import pandas as pd
import pytest
import reference
from conic import load_cvxpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import C0, assert_path_equals, make_data, make_random_covariance, make_threat_fitter
from scipy import sparse
from sklearn.model_selection import KFold, LeaveOneGroupOut, LeaveOneOut
from threadpoolctl import threadpool_limits

from fastadv import TwoStageRegressor, TwoStageRegressorCV, cv_path

KINDS = ["radii", "some fixed", "directions", "ℓ∞", "ℓ∞, some fixed"]
EACH_KIND = pytest.mark.parametrize("kind", KINDS)


def make_threat(kind, d, seed=0):
    rng = np.random.default_rng(seed)
    if kind == "directions":
        return {"threat": rng.normal(size=(min(3, d), d)) / np.sqrt(d), "norm": 2}
    radii = rng.uniform(0.3, 2, d) * (np.arange(d) % 3 != 1 if "fixed" in kind else 1)
    return {"threat": radii / 3, "norm": np.inf} if "ℓ∞" in kind else {"threat": radii, "norm": 2}


def assert_equals_refits(
    X, y, penalties, epsilons, threat, rtol=1e-9, precise=False, cv=None, groups=None, **options
):
    path = cv_path(X, y, penalties, epsilons, per_sample=True, cv=cv, groups=groups, **threat, **options)
    splitter = cv or (None if groups is None else LeaveOneGroupOut())
    splits = splitter and list(splitter.split(X, y, groups))
    fit = make_threat_fitter(threat["threat"], threat["norm"], precise)
    assert_path_equals(
        path, reference.refits(X, y, penalties, epsilons, splits=splits, fit=fit, **options), rtol
    )
    return path


@EACH_KIND
@pytest.mark.parametrize(("intercept", "weighted"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("covariance", ["empirical", "identity", "matrix"])
@pytest.mark.parametrize(
    ("n", "d", "unlabeled"), [(28, 5, 0), (28, 5, 30), (10, 16, 0), (10, 16, 4), (10, 16, 30)]
)
def test_folds_equal_refits(n, d, unlabeled, covariance, intercept, weighted, kind, no_refits):
    X, y = make_data(n, d, unlabeled=unlabeled)
    options = {
        "covariance": make_random_covariance(d) if covariance == "matrix" else covariance,
        "fit_intercept": intercept,
        "sample_weight": np.random.default_rng(1).uniform(0.2, 3, len(y)) if weighted else None,
    }
    assert_equals_refits(X, y, [0.3], [0, 0.15, 30], make_threat(kind, d), **options)


@EACH_KIND
def test_each_instruction_set_equals_refits(kind, each_instruction_set, no_refits):
    X, y = make_data(40, 6, unlabeled=7)
    assert_equals_refits(X, y, [0.1, 10], [0.4], make_threat(kind, 6))


@given(
    n=st.integers(4, 30),
    d=st.integers(2, 14),
    unlabeled=st.sampled_from([0, 3, 30]),
    kind=st.sampled_from(KINDS),
    log_penalty=st.floats(-2, 3),
    log_epsilon=st.floats(-2, 0.5),
    seed=st.integers(0, 1000),
)
def test_random_problems_equal_refits(n, d, unlabeled, kind, log_penalty, log_epsilon, seed):
    X, y = make_data(n, d, seed, unlabeled)
    weight = np.random.default_rng(seed).lognormal(size=len(y))
    assert_equals_refits(
        X, y, [10**log_penalty], [10**log_epsilon], make_threat(kind, d, seed), sample_weight=weight
    )


@EACH_KIND
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(45, 5, 0), (45, 5, 9), (15, 20, 0), (15, 20, 9)])
@pytest.mark.parametrize("covariance", ["empirical", "identity"])
def test_small_groups_equal_refits(n, d, unlabeled, kind, covariance, no_refits):
    X, y = make_data(n, d, unlabeled=unlabeled)
    groups = np.repeat(np.arange(40), np.arange(40) % 5 + 1)[: len(y)]
    weight = np.random.default_rng(1).uniform(0.2, 3, len(y))
    if covariance == "empirical":  # Only this covariance can downdate a partly labeled group.
        groups = np.random.default_rng(2).permutation(groups)
    options = {"groups": groups, "sample_weight": weight, "covariance": covariance}
    assert_equals_refits(X, y, [0.3], [0.15, 30], make_threat(kind, d), **options)


@EACH_KIND
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(45, 5, 9), (15, 30, 0), (15, 30, 9)])
def test_other_splits_equal_refits(n, d, unlabeled, kind):
    X, y = make_data(n, d, unlabeled=unlabeled)
    assert_equals_refits(
        X, y, [0.3, 5], [0, 0.15], make_threat(kind, d), cv=KFold(3, shuffle=True, random_state=0)
    )


@EACH_KIND
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(24, 5, 0), (24, 5, 4), (6, 8, 0), (6, 8, 2)])
@pytest.mark.parametrize(
    "difficulty", ["none", "duplicate columns", "one-hot", "a rare fixed level", "graded threat"]
)
@pytest.mark.slow
def test_ill_conditioned_cases_at_tiny_penalties_equal_precise_refits(n, d, unlabeled, kind, difficulty):
    X, y = make_data(n, d, unlabeled=unlabeled)
    threat = make_threat(kind, d)
    if difficulty == "duplicate columns":
        X[:, 2], threat["threat"][..., 2] = X[:, 0], threat["threat"][..., 0]
    elif difficulty == "one-hot":
        X[:, :3] = np.eye(3)[np.r_[0, np.arange(len(X) - 1) % 2 + 1]]
    elif difficulty == "a rare fixed level":
        X[:, 1] = np.arange(len(X)) == 0
        threat["threat"][..., 1] *= 0 if kind == "directions" else 1e-8
    elif difficulty == "graded threat":
        threat["threat"] *= np.geomspace(1e-4, 1e4, d)
    options = {"noise_var": 1.0}
    path = cv_path(X, y, [1e-13, 1e-4], [0.1], per_sample=True, **threat, **options)
    # Refits in 80 digits are slow, so only the first rows get them. Row 0 has a category of its own.
    splits, fit = list(LeaveOneOut().split(X))[:4], make_threat_fitter(*threat.values(), precise=True)
    expected = reference.refits(X, y, [1e-13, 1e-4], [0.1], splits=splits, fit=fit, **options)
    for name in ("predictions", "coef_norms", "shrinkages"):
        assert_allclose(getattr(path, name)[:4], expected[name], rtol=1e-7, err_msg=name)


@pytest.mark.parametrize("kind", ["some fixed", "directions"])
@pytest.mark.parametrize("covariance", ["empirical", "matrix"])
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(28, 6, 0), (28, 6, 30), (10, 16, 0), (10, 16, 4)])
def test_low_rank_threat_with_one_hot_columns_equals_refits(n, d, unlabeled, covariance, kind, no_refits):
    X, y = make_data(n, d, unlabeled=unlabeled)
    X[:, 3:6] = np.eye(3)[np.arange(len(X)) % 3]
    covariance, threat = (
        make_random_covariance(d) if covariance == "matrix" else covariance,
        make_threat(kind, d),
    )
    assert_equals_refits(X, y, [0.3, 20], [0.15, 30], threat, covariance=covariance)
    model = TwoStageRegressor(0.15, 0.3, noise_var=1.0, covariance=covariance, **threat).fit(X, y)
    expected = make_threat_fitter(*threat.values())(X, y, np.ones(len(y)), 0.3, 0.15, 1.0, covariance, True)
    assert_allclose(model.coef_, expected[0], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("covariance", ["empirical", "identity"])
@pytest.mark.parametrize(("n", "unlabeled"), [(40, 0), (20, 30), (7, 0)])
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_directions_on_badly_scaled_columns_equal_precise_fit(n, unlabeled, covariance):
    (X, y), units = make_data(n, 9, unlabeled=unlabeled), np.geomspace(1e-6, 1e6, 9)
    X, weight = X * units, np.ones(len(y))
    threat = (X[:3] - X[3:6]) / 3
    model = TwoStageRegressor(0.05, 1e-5, noise_var=1.0, covariance=covariance, threat=threat).fit(X, y)
    coef, intercept, _ = make_threat_fitter(threat, 2, precise=True)(
        X, y, weight, 1e-5, 0.05, 1.0, covariance, True
    )
    assert_allclose(model.predict(X), (X @ coef + intercept).astype(float), rtol=1e-7)


@pytest.mark.parametrize(("n", "d"), [(24, 5), (6, 8)])
@EACH_KIND
def test_badly_scaled_columns_with_identity_covariance_equal_refits(n, d, kind):
    X, y = make_data(n, d, unlabeled=3)
    X *= np.geomspace(1, 1e5, d)
    assert_equals_refits(X, y, [1], [0.03], make_threat(kind, d), 1e-7, precise=d > n, covariance="identity")


@pytest.mark.parametrize(("n", "d"), [(24, 5), (6, 8)])
def test_linearly_dependent_directions_equal_refits(n, d):
    X, y = make_data(n, d, unlabeled=2)
    first, second = np.random.default_rng(0).integers(-4, 5, (2, d)) / 8
    directions = np.array([first, second, first - second, 0 * first, 2 * second, *[first] * d])
    assert_equals_refits(X, y, [1e-13, 1], [0.05], {"threat": directions, "norm": 2}, 1e-7, precise=True)


@pytest.mark.parametrize(("levels", "radius_ratio"), [(2, 10), (150, 3), (150, 1000)])
@pytest.mark.parametrize("case", ["labeled", "unlabeled", "fixed", "groups", "identity", "little noise"])
@pytest.mark.filterwarnings("ignore:epsilon=")
@threadpool_limits.wrap(1)
def test_radii_on_very_wide_data_equal_refits(levels, radius_ratio, case, no_refits):
    X, y = make_data(6, 150, unlabeled=2 * (case == "unlabeled"))
    radii = np.random.default_rng(0).choice(np.geomspace(1, radius_ratio, levels), 150) / np.sqrt(
        radius_ratio
    )
    radii[: 2 * (case == "fixed")] = 0
    covariance, noise_var = (
        "identity" if case == "identity" else "empirical",
        1e-8 if case == "little noise" else 1.0,
    )
    options, groups = (
        {"covariance": covariance, "noise_var": noise_var},
        np.arange(6) // 2 if case == "groups" else None,
    )
    epsilon_max = TwoStageRegressor(0, 20, threat=radii, **options).fit(X, y).epsilon_max_
    # The larger radius has folds on both sides of ε_max.
    for epsilon in (0.1 * epsilon_max, 0.99 * epsilon_max):
        assert_equals_refits(X, y, [20], [epsilon], {"threat": radii, "norm": 2}, groups=groups, **options)
        model = TwoStageRegressor(epsilon, 20, threat=radii, **options).fit(X, y)
        expected = make_threat_fitter(radii, 2)(
            X, y, np.ones(len(y)), 20, epsilon, noise_var, covariance, True
        )[0]
        assert np.linalg.norm(model.coef_ - expected) < 1e-9 * np.linalg.norm(expected)


def test_graded_radii_on_wide_data_equal_precise_fit():
    X, y = make_data(4, 24)
    radii = np.tile([1e-10, 1, 1e12], 8)
    model = TwoStageRegressor(0.1, 0.5, threat=radii, noise_var=1.0).fit(X, y)
    expected = make_threat_fitter(radii, 2, precise=True)(X, y, np.ones(4), 0.5, 0.1, 1.0, "empirical", True)[
        0
    ]
    assert_allclose(model.coef_, expected.astype(float), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("epsilon", [1e-15, 1e-6, 10])
@pytest.mark.parametrize(("n", "unlabeled"), [(30, 0), (20, 20), (6, 0)])
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_ball_on_standardized_badly_scaled_columns_equals_precise_fit(n, unlabeled, epsilon):
    X, y = make_data(n, 8, unlabeled=unlabeled)
    X, units = X / X.std(0), np.random.default_rng(0).permutation(np.geomspace(1e-20, 1e6, 8))
    options, fit = {"standardize": True, "noise_var": 1.0}, make_threat_fitter(1 / units, 2, precise=True)
    model = TwoStageRegressor(epsilon, 0.5, **options).fit(X * units, y)
    coef, intercept, _ = fit(X, y, np.ones(len(y)), 0.5, epsilon, 1.0, "empirical", True)
    assert_allclose(model.predict(X * units), (X @ coef + intercept).astype(float), rtol=1e-7)
    path = cv_path(X * units, y, [0.5], [epsilon], per_sample=True, **options)
    expected = reference.refits(
        X, y, [0.5], [epsilon], splits=list(LeaveOneOut().split(X))[:2], fit=fit, noise_var=1.0
    )
    assert_allclose(path.predictions[:2], expected["predictions"], rtol=1e-7)


@pytest.mark.parametrize(
    ("n_labeled", "name", "norm", "size", "loss"),
    [
        (442, "v", 2, 25.13016593, 3906.588216),
        (442, "R", 2, 0, 3104.008506),
        (442, "I", np.inf, 41.41901122, 4958.710625),
        (442, "v", np.inf, 31.66269852, 4543.785126),
        (60, "v", 2, 22.33476954, 4066.708421),
        (60, "R", 2, 1.079317863, 3640.646042),
        (60, "I", np.inf, 35.22744159, 4810.585789),
        (60, "v", np.inf, 23.53031868, 4367.226024),
    ],
)
def test_diabetes_matches_reference_values(diabetes, n_labeled, name, norm, size, loss):
    X, y = diabetes[0], np.where(np.arange(442) < n_labeled, diabetes[1], np.nan)
    threat = {"v": np.array([0, 0, 1, 1, 2, 2, 2, 2, 0.5, 0.5]), "I": np.ones(10)}.get(name)
    threat = np.array([np.ones(10), np.linspace(-1, 1, 10)]) / 4 if threat is None else threat
    model = TwoStageRegressorCV(0.3, [10], threat=threat, norm=norm, noise_var=2900).fit(X, y)
    sensitivity = threat * model.coef_ if threat.ndim == 1 else threat @ model.coef_
    assert_allclose(
        [np.linalg.norm(sensitivity, 2 if norm == 2 else 1), model.best_loss_], [size, loss], 1e-9, 1e-11
    )


@EACH_KIND
@pytest.mark.parametrize(("n", "d"), [(60, 12), (15, 30)])
def test_stage_two_equals_cvxpy(n, d, kind):
    X, y = make_data(n, d, unlabeled=10)
    threat = make_threat(kind, d)
    model = TwoStageRegressor(0.2, 2.0, **threat).fit(X, y)
    root = np.linalg.cholesky(np.cov(X.T, ddof=0) + 2 / len(X) * np.eye(d)).T
    D = np.diag(threat["threat"]) if kind != "directions" else threat["threat"]
    cp = load_cvxpy()
    coef, residual_std, max_shift = cp.Variable(d), cp.Variable(), cp.Variable()
    constraints = [
        cp.norm(cp.hstack([root @ (coef - model.clean_coef_), np.sqrt(model.noise_var_)])) <= residual_std,
        0.2 * cp.norm(D @ coef, 2 if threat["norm"] == 2 else 1) <= max_shift,
    ]
    risk = cp.quad_form(cp.hstack([residual_std, max_shift]), np.array([[1, C0], [C0, 1]]))
    cp.Problem(cp.Minimize(risk), constraints).solve("CLARABEL")
    assert_allclose(model.coef_, coef.value, atol=1e-4)
    assert threat["norm"] == 2 or ((model.coef_ == 0) == (np.abs(coef.value) < 1e-6)).all()


@EACH_KIND
def test_immunity_starts_at_epsilon_max(kind):
    X, y = make_data(80, 9)
    threat = make_threat(kind, 9)
    model, fit = TwoStageRegressor(0, **threat).fit(X, y), make_threat_fitter(*threat.values())
    below, above = (
        fit(X, y, np.ones(80), 1, model.epsilon_max_ * step, model.noise_var_, "empirical", True)[2]
        for step in (0.999, 1.001)
    )
    assert below < above == np.inf


@pytest.mark.parametrize("kind", ["some fixed", "directions", "ℓ∞, some fixed"])
def test_an_immune_model_is_not_constant_and_does_not_warn(kind):
    X, y = make_data(200, 12)
    threat = make_threat(kind, 12)
    for model in (TwoStageRegressor(100, **threat), TwoStageRegressorCV(100, **threat)):
        assert model.fit(X, y).shrinkage_ == np.inf and model.coef_.any()
        assert make_threat_fitter(*threat.values()).compute_dual_norm(model.coef_) < 1e-14


@pytest.mark.parametrize("kind", [*KINDS, "ball", "ball when standardized"])
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(60, 6, 20), (15, 30, 5)])
@pytest.mark.parametrize("options", [{}, {"cv": 3}, {"fit_intercept": False}, {"covariance": "identity"}])
@pytest.mark.filterwarnings("ignore:The best penalty")
def test_standardize_only_changes_the_penalty(n, d, unlabeled, kind, options):
    X, y = make_data(n, d, unlabeled=unlabeled)
    X, weight = X * np.geomspace(0.1, 10, d), np.linspace(1, 2, len(y))
    scales = np.sqrt(np.cov(X.T, aweights=weight, ddof=0).diagonal())
    threat = {"ball": {"threat": np.ones(d)}, "ball when standardized": {"threat": scales}}.get(
        kind
    ) or make_threat(kind, d)
    scaled = threat | {"threat": threat["threat"] / scales}
    expected = TwoStageRegressorCV(0.05, [0.1, 3], **scaled, **options)
    expected.fit(X / scales, y, weight)
    for table in (X, sparse.csr_array(X)):
        model = TwoStageRegressorCV(0.05, [0.1, 3], standardize=True, **threat, **options).fit(
            table, y, weight
        )
        assert_allclose(model.cv_loss_, expected.cv_loss_, rtol=1e-9)
        assert_allclose(model.predict(X), expected.predict(X / scales), rtol=1e-8)


def test_equal_radii_are_the_ball():
    X, y = make_data(30, 5, unlabeled=8)
    expected = TwoStageRegressorCV(0.25).fit(X, y)
    for threat in (np.full(5, 0.25), np.eye(5) / 4):
        model = TwoStageRegressorCV(threat=threat).fit(X, y)
        assert model.epsilon_ == 1
        assert_allclose([*model.coef_, model.best_loss_], [*expected.coef_, expected.best_loss_])


@EACH_KIND
def test_auto_epsilon_with_several_targets_equals_separate_fits(kind):
    X, y = make_data(150, 8, unlabeled=20)
    Y, threat = (
        np.column_stack([y, y + X[:, 0], np.where(np.arange(170) % 4, y, np.nan)]),
        make_threat(kind, 8),
    )
    joint = TwoStageRegressorCV("auto", **threat).fit(X, Y)
    for target, labels in enumerate(Y.T):
        single_target = TwoStageRegressorCV(joint.epsilon_[target], **threat).fit(X, labels)
        assert_allclose(joint.coef_[target], single_target.coef_, rtol=1e-7, atol=1e-12)
        assert (
            single_target.epsilon_ > 0
            and single_target.clean_loss_ <= 1.05 * TwoStageRegressorCV(0).fit(X, labels).best_loss_
        )


@pytest.mark.parametrize(
    "seed", [0, 19, 47, 59, 107]
)  # With the last four seeds, one feature replaces several in the active set.
def test_lasso_converges_on_smooth_spectra(seed):
    rng, wavelengths = np.random.default_rng(seed), np.linspace(0, 1, 150)
    amounts = rng.random((30, 12)) * np.geomspace(1, 1e-2, 12)
    X = amounts @ np.exp(-(((wavelengths - rng.random((12, 1))) / 0.2) ** 2)) + 1e-5 * rng.normal(
        size=(30, 150)
    )
    y = amounts[:, 4] + 1e-3 * rng.normal(size=30)
    for penalty, epsilon in itertools.product(np.geomspace(1e-10, 1e-4, 7), np.geomspace(1e-6, 1e-3, 7)):
        model = TwoStageRegressor(epsilon, penalty, norm=np.inf, noise_var=1e-6).fit(X, y)
        B, l1_penalty = np.cov(X.T, ddof=0) + penalty / 30 * np.eye(150), epsilon * model.shrinkage_
        subgradient, is_active = B @ (model.clean_coef_ - model.coef_) / l1_penalty, model.coef_ != 0
        rounding = (
            1e-8 + 1e-14 * (np.abs(B) @ np.abs(model.clean_coef_)).max() / l1_penalty
        )  # of that product
        assert_allclose(subgradient[is_active], np.sign(model.coef_[is_active]), atol=rounding)
        assert np.abs(subgradient).max() < 1 + rounding < 1.01


@pytest.mark.parametrize("norm", [2, np.inf])
def test_search_crosses_a_loss_plateau_on_unscaled_columns(norm):
    rng = np.random.default_rng(0)
    size = rng.normal(size=190)
    X = np.column_stack(
        [1000 * size, size[:, None] + 0.7 * rng.normal(size=(190, 3)), rng.random((190, 40)) < 0.05]
    )
    y, threat = (
        np.where(np.arange(190) < 40, size + 0.5 * rng.normal(size=190), np.nan),
        np.r_[700, np.zeros(43)],
    )
    path = cv_path(X, y, np.logspace(-2, 9, 45), threat=threat, norm=norm)
    model, best = TwoStageRegressorCV(threat=threat, norm=norm).fit(X, y), path.loss.argmin()
    assert model.best_loss_ < path.loss[best] + 0.1 * path.std_error[best]


FRAME = pd.DataFrame(make_data(40, 3)[0], columns=["area", "rooms", "age"])
LABELS = make_data(40, 3)[1]


@pytest.mark.parametrize(
    ("named", "array"),
    [
        ({"age": 0.1, "area": 0.2}, [0.2, 0, 0.1]),
        (pd.Series({"age": 0.1, "area": 0.2}), [0.2, 0, 0.1]),
        (pd.DataFrame({"age": [0.1, 0.3], "area": [0.2, 0]}), [[0.2, 0, 0.1], [0, 0, 0.3]]),
    ],
)
def test_threat_by_column_name_equals_array(named, array):
    model, expected = (TwoStageRegressorCV(threat=threat).fit(FRAME, LABELS) for threat in (named, array))
    assert (model.coef_ == expected.coef_).all()
    assert_allclose(cv_path(FRAME, LABELS, [model.ridge_alpha_], threat=named).loss, model.best_loss_)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threat": {"aera": 1}}, "unknown column, 'aera'. The nearest in X is 'area'"),
        ({"threat": pd.Series([1, 2], ["age", "age"])}, "'age' is repeated in threat"),
        ({"threat": {"age": 1}, "X": FRAME.set_axis(["age", "age", "b"], axis=1)}, "'age' is repeated in X"),
        ({"threat": {"age": -1}}, "negative for column 'age'"),
        ({"threat": {"age": None}}, "missing for column 'age'"),
        ({"threat": [1, np.nan, 1]}, "missing for column 'rooms'"),
        ({"threat": [1, 1]}, "length 2"),
        ({"threat": np.ones((2, 4))}, "length 4"),
        ({"threat": 0.3}, "threat must"),
        ({"threat": {"age": 1}, "X": FRAME.to_numpy()}, "not a data frame"),
        ({"threat": [0, 0, 0]}, "all zero"),
        ({"threat": {}}, "all zero"),
        ({"threat": np.ones((2, 3)), "norm": np.inf}, "directions needs norm=2"),
        ({"norm": 1}, "norm must"),
        ({"standardize": "yes"}, "standardize must"),
        ({"norm": np.inf, "method": "shortcut", "covariance": "identity"}, "only an ℓ₂ ball"),
        ({"threat": [1, 2, 3], "covariance": np.ones((3, 3))}, "singular.*positive definite"),
        (
            {"threat": [1, 2, 3], "X": FRAME.assign(age=FRAME.area), "ridge_alphas": [0]},
            "singular.*positive ridge_alpha",
        ),
    ],
)
def test_invalid_threat_raises_value_error(change, message):
    with pytest.raises(ValueError, match=message):
        cv_path(**{"X": FRAME, "y": LABELS, "ridge_alphas": [1], "epsilons": [0.1]} | change)


def test_epsilon_is_required_without_a_threat():
    with pytest.raises(ValueError, match="epsilon is needed"):
        TwoStageRegressor().fit(FRAME, LABELS)


def make_nearly_collinear_data(kind, seed, n=100):
    """Return data whose fourth column is the difference of the first two, up to rounding."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n, 3))
    X = np.column_stack([Z, Z[:, 0] - Z[:, 1]])
    X = X + 1e4 if kind == "offset" else X.round(kind)
    return X, Z @ [1, 2, 3] + rng.normal(size=n)


@pytest.mark.parametrize("radii", [[0.2, 0.2, 0, 0.2], [0.2, 0.1, 0.3, 0.2]])
@pytest.mark.parametrize("kind", [7, 10, "offset"])
def test_search_finds_the_minimum_with_nearly_collinear_columns(kind, radii):
    for seed in range(4):
        X, y = make_nearly_collinear_data(kind, seed)
        model = TwoStageRegressorCV(threat=radii, norm=np.inf).fit(X, y)
        path = cv_path(X, y, np.logspace(-24, 2, 14), threat=radii, norm=np.inf)
        assert model.best_loss_ < path.loss.min() + 0.5 * path.std_error.min()


# Rounding at 1e-10 is itself known to six digits in float64, and that of an offset of 1e4 to four.
@pytest.mark.parametrize(("kind", "rtol"), [(7, 1e-7), (10, 1e-4), ("offset", 1e-2)])
@pytest.mark.parametrize("unlabeled", [0, 5])
def test_lasso_is_accurate_with_huge_ridge_coefficients(kind, rtol, unlabeled, no_refits):
    X, y = make_nearly_collinear_data(kind, 0, n=30)
    y[30 - unlabeled :] = np.nan
    radii = np.array([0.2, 0.2, 0, 0.2])
    fit = make_threat_fitter(radii, np.inf, precise=True)
    model = TwoStageRegressor(1, 1e-22, threat=radii, norm=np.inf, noise_var=1.0).fit(X, y)
    coef, _, shrinkage = fit(X, y, np.ones(30), 1e-22, 1, 1.0, "empirical", True)
    assert np.abs(model.clean_coef_).max() > 1e5
    assert_allclose(model.coef_, coef.astype(float), atol=rtol)
    assert_allclose(model.shrinkage_, shrinkage, rtol=rtol)

    path = cv_path(X, y, [1e-22], threat=radii, norm=np.inf, noise_var=1.0, per_sample=True)
    splits = list(LeaveOneOut().split(X))[:3]
    expected = reference.refits(X, y, [1e-22], [1], splits=splits, fit=fit, noise_var=1.0)
    for name in ("predictions", "coef_norms", "shrinkages"):
        assert_allclose(getattr(path, name)[:3], expected[name], rtol=rtol, atol=rtol, err_msg=name)
