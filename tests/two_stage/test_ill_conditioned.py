"""Ill-conditioned inputs, on which the textbook formulas lose precision."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import assert_equals_refits, assert_path_equals, fit_in_high_precision, make_data
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

from fastadv import AdversarialRegressor, TwoStageRegressor, TwoStageRegressorCV, cv_path
from fastadv._linalg import statistics

COVARIANCES = pytest.mark.parametrize("covariance", ["empirical", "identity"])
EPSILONS = [0, 1e-6, 0.2]


def assert_folds_equal_refits(X, y, penalties=(0, 1e-14, 1), epsilons=EPSILONS, **options):
    """Assert that leave-one-out and 3-fold results equal refits, for dense and for sparse X."""
    folds = list(KFold(3).split(X))
    for cv, splits in [(None, None), (folds, folds)]:
        expected = reference.refits(X, y, penalties, epsilons, splits=splits, **options)
        keywords = {name: value for name, value in options.items() if name != "fit"}
        for table in (X, sparse.csr_array(X)):
            path = cv_path(table, y, penalties, epsilons, cv=cv, per_sample=True, **keywords)
            assert_path_equals(path, expected, 1e-7)


@COVARIANCES
@pytest.mark.parametrize("unlabeled", [0, 6])
@pytest.mark.parametrize("d", [22, 23, 24, 48])
def test_near_interpolation_equals_refits(d, unlabeled, covariance):
    X, y = make_data(24, d, unlabeled=unlabeled)
    assert_folds_equal_refits(X, y, [0, 1e-14], covariance=covariance)
    model = TwoStageRegressorCV(0.01, covariance=covariance).fit(X, y)
    assert np.isfinite(model.cv_loss_).all()


@pytest.mark.parametrize("d", [195, 199, 200, 400])
def test_near_interpolation_needs_no_refits(d, no_refits):
    X, y = make_data(200, d)
    path = cv_path(X, y, [0], [1e-3], noise_var=1.0, per_sample=True)
    splits = [(np.delete(np.arange(200), j), np.array([j])) for j in range(3)]
    expected = reference.refits(X, y, [0], [1e-3], splits=splits, noise_var=1.0)
    assert_allclose(path.predictions[:3], expected["predictions"], rtol=1e-7)


def test_noiseless_target_recovers_coefficients():
    X, coef = make_data(100, 50)[0], np.arange(1.0, 51)
    for model in (TwoStageRegressor(0, 1e-15), TwoStageRegressorCV(0, [1e-15]), TwoStageRegressorCV()):
        assert_allclose(model.fit(X, X @ coef + 2).clean_coef_, coef, rtol=1e-9)


def make_degenerate(kind, X):
    if kind == "single one":
        X[:, 0] = np.arange(len(X)) == 3
    elif kind == "one-hot":
        X[:, :4] = np.eye(4)[np.r_[0, 1, np.arange(len(X) - 2) % 2 + 2]]
    elif kind == "duplicate rows":
        X[5:9] = X[:4]
    elif kind == "duplicate columns":
        X[:, 1] = X[:, 2] = X[:, 0]
    elif kind == "constant columns":
        X[:, 1], X[:, 2] = 0.1, 0
    return X


@COVARIANCES
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("n", "d", "unlabeled"), [(40, 5, 0), (45, 20, 0), (45, 20, 6), (15, 24, 0), (16, 6, 0)]
)
@pytest.mark.parametrize(
    "kind", ["single one", "one-hot", "duplicate rows", "duplicate columns", "constant columns"]
)
@pytest.mark.slow
def test_rank_deficient_data_equals_refits(kind, n, d, unlabeled, intercept, covariance):
    X, y = make_data(n, d, unlabeled=unlabeled)
    assert_folds_equal_refits(
        make_degenerate(kind, X), y, [0, 1], [1e-6, 0.2], covariance=covariance, fit_intercept=intercept
    )


@COVARIANCES
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("unlabeled", [0, 3])
def test_wide_sparse_counts_with_empty_rows_equal_refits(seed, unlabeled, covariance):
    rng = np.random.default_rng(seed)
    X = (rng.random((12 + unlabeled, 20)) < 0.06) * rng.integers(1.0, 9.0, (12 + unlabeled, 20)).astype(float)
    y = np.r_[rng.normal(size=12), np.full(unlabeled, np.nan)]
    assert_folds_equal_refits(X, y, [0], [1e-3], covariance=covariance, fit_intercept=bool(seed % 2))


def test_rare_categories_need_no_refits(no_refits):
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(30)[np.r_[:20, rng.integers(20, 30, 80)]], rng.normal(size=(100, 3))])
    assert_equals_refits(X, X @ rng.normal(size=33) + rng.normal(size=100), [0, 1], [0.05], rtol=1e-7)


@pytest.mark.parametrize("shape", [(40, 4), (8, 12)])
@pytest.mark.parametrize("cv", [None, 3])
def test_constant_target_or_features_give_constant_model(shape, cv):
    X, y = make_data(*shape)
    for epsilon in ("auto", 0.1):
        constant_y_model = TwoStageRegressorCV(epsilon, cv=cv).fit(X, np.full(len(y), 0.1))
        assert (
            not constant_y_model.coef_.any()
            and constant_y_model.intercept_ == 0.1
            and constant_y_model.best_loss_ == 0
        )
        constant_x_model = TwoStageRegressorCV(epsilon, cv=cv).fit(np.full(shape, 0.1), y)
        assert not constant_x_model.coef_.any()
        assert_allclose(constant_x_model.intercept_, y.mean())
    if cv is None:
        assert_allclose(constant_x_model.best_loss_, y.var() * (len(y) / (len(y) - 1)) ** 2)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e8), (np.float32, 1e4)])
@pytest.mark.parametrize(("n", "d", "unlabeled"), [(5000, 5, 0), (3000, 5, 2000), (20, 30, 5)])
@pytest.mark.parametrize("cv", [None, 4])
def test_large_column_offsets_do_not_change_the_fit(n, d, unlabeled, dtype, offset, cv, each_blocking):
    X, y = make_data(n, d, unlabeled=unlabeled)
    X_offset = (X + offset).astype(dtype)
    model, expected = (
        TwoStageRegressorCV(0.1, [1.0], cv=cv).fit(T, y) for T in (X_offset, X_offset.astype(float) - offset)
    )
    assert_allclose(model.coef_, expected.coef_, rtol=1e-10)
    assert_allclose(model.best_loss_, expected.best_loss_, rtol=1e-10)
    assert_allclose(model.predict(X_offset), expected.predict(X_offset.astype(float) - offset), atol=1e-6)


@COVARIANCES
@pytest.mark.parametrize(("n", "unlabeled"), [(24, 0), (22, 5), (9, 0)])
@pytest.mark.parametrize("ratio", [1e6, 1e16])
@pytest.mark.slow
def test_badly_scaled_columns_equal_precise_refits(n, unlabeled, ratio, covariance):
    X, y = make_data(n, 4, unlabeled=unlabeled)
    X *= np.geomspace(1, ratio, 4)[[1, 3, 0, 2]]
    assert_folds_equal_refits(X, y, [1e-8], [0.1], covariance=covariance, fit=fit_in_high_precision)


@COVARIANCES
def test_badly_scaled_wide_data_equals_precise_refits(covariance):
    X, y = make_data(7, 9)
    X[:, 3:5] *= 1e6
    assert_folds_equal_refits(X, y, [1e-8], [0.1], covariance=covariance, fit=fit_in_high_precision)
    for table in (X, sparse.csr_array(X)):
        assert_allclose(TwoStageRegressor(0, 0).fit(table, y).predict(X), y, rtol=1e-7)


def make_data_with_timestamps(unit):
    """Return wide data whose first column has range ``unit``, in effect unpenalized from 1e5 up."""
    X, y = make_data(50, 70)
    day = np.random.default_rng(1).random(50)
    return np.column_stack([unit * day, X]), y + 3 * day


@COVARIANCES
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize(
    "split", [{}, {"cv": 5}, {"cv": 20}, {"groups": np.arange(50) // 3}, {"method": "refit"}]
)
@pytest.mark.parametrize("n_missing", [0, 1])
@pytest.mark.slow
def test_wide_data_with_nanosecond_timestamps_is_accurate(n_missing, split, container, covariance):
    X, y = make_data_with_timestamps(8.6e13)
    y[:n_missing] = np.nan
    # With Σ = I, stage 2 shrinks every coefficient alike, so the limit is reached there too.
    options = {"covariance": covariance, "per_sample": True, **split}
    path, expected = (
        cv_path(T, y, [1], [0, 0.1], **options) for T in (container(X), make_data_with_timestamps(1e5)[0])
    )
    assert_allclose(path.predictions, expected.predictions, rtol=1e-6, atol=1e-6)

    unpenalized = np.column_stack([np.ones(50), X[:, 0] / 1e14])[n_missing:]
    projection = np.eye(len(unpenalized)) - unpenalized @ np.linalg.pinv(unpenalized)
    projected = projection @ X[n_missing:, 1:]
    ridge = np.linalg.solve(projected.T @ projected + np.eye(70), projected.T @ y[n_missing:])
    for model in (TwoStageRegressor(0, covariance=covariance), AdversarialRegressor(0, ridge_alpha=1)):
        assert_allclose(model.fit(container(X), y).coef_[1:], ridge, atol=1e-10)


@pytest.mark.parametrize("seed", range(16))
def test_standardized_one_hot_columns_are_detected_as_collinear(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(20_000, 2)), np.eye(6)[rng.integers(6, size=20_000)]])
    X = StandardScaler().fit_transform(X)
    y = X @ rng.normal(size=8) + rng.normal(size=len(X))
    expected = np.linalg.lstsq(X, y - y.mean(), rcond=1e-8)[0]
    for model in (TwoStageRegressor(0, 0), AdversarialRegressor(0)):
        assert_allclose(model.fit(X, y).coef_, expected, atol=1e-11)
    for cv in (3, 20):
        norms = cv_path(X, y, [0], [0], cv=cv, per_sample=True).coef_norms
        assert_allclose(norms, np.linalg.norm(expected), rtol=0.05)


@pytest.mark.parametrize("shape", [(50, 4), (10, 4), (6, 20)])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("unit", [1e-100, 1e-155, 1e-170, 1e-310])
@pytest.mark.parametrize("standardize", [False, True])
def test_columns_whose_squares_underflow_raise_value_error(shape, container, unit, standardize):
    X, y = make_data(*shape)
    with pytest.raises(ValueError, match="change its units"):
        TwoStageRegressorCV(standardize=standardize).fit(container(X * unit), y)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("unlabeled", [0, 5])
def test_a_float32_copy_of_a_row_needs_no_refits(container, unlabeled, no_refits):
    X, y = make_data(40, 90, unlabeled=unlabeled)
    X[1] = X[0].astype(np.float32)
    model = TwoStageRegressorCV(0.1).fit(container(X), y)
    assert_allclose(model.best_loss_, reference.refits(X, y, [model.ridge_alpha_], [0.1])["loss"], rtol=1e-9)


def test_rare_categories_after_a_float32_pca_need_no_refits(no_refits):
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(30)[np.r_[:20, rng.integers(20, 30, 130)]], rng.normal(size=(150, 3))])
    y = X @ rng.normal(size=33) + rng.normal(size=150)
    X = PCA().fit_transform(X.astype(np.float32))
    model = TwoStageRegressorCV(0.05).fit(X, y)
    expected = reference.refits(X.astype(float), y, [model.ridge_alpha_], [0.05])["loss"]
    assert_allclose(model.best_loss_, expected, rtol=1e-8)


def test_search_reaches_small_penalties_despite_an_ill_conditioned_fold():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 20))
    y = X[:, 3:] @ rng.normal(size=17) + 0.1 * rng.normal(size=200)
    X[:, 0] *= 1e9
    X[0, 0] = 3e11
    X[:, 1] = X[:, 0] + 1e5 * X[:, 1]
    model = TwoStageRegressorCV(0).fit(X, y)
    assert model.best_loss_ < 1.001 * cv_path(X, y, np.logspace(-4, 24, 113), [0]).loss.min() < 0.1


def test_repeated_eigenvalue_refinement_equals_precise_refits(each_blocking):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 8)) * np.geomspace(1, 1e-8, 8) @ np.linalg.qr(rng.normal(size=(8, 8)))[0]
    X = np.column_stack([X, X[:, 0]])
    y = X @ rng.normal(size=9) + 1e-3 * rng.normal(size=60)
    splits = [(np.delete(np.arange(60), j), np.array([j])) for j in range(0, 60, 10)]
    expected = reference.refits(
        X, y, [1e-18], [1e-4], splits=splits, noise_var=1e-6, fit=fit_in_high_precision
    )
    path = cv_path(X, y, [1e-18], [1e-4], noise_var=1e-6, per_sample=True)
    assert_allclose(path.predictions[::10], expected["predictions"], rtol=1e-7)


def test_badly_scaled_precomputed_covariance_equals_empirical():
    X, y = make_data(40, 4)
    X *= [1, 1e8, 1e-3, 1e4]
    given, estimated = (
        TwoStageRegressor(1e-4, 1e-9, covariance=c).fit(X, y) for c in (np.cov(X.T, ddof=0), "empirical")
    )
    assert_allclose(given.coef_, estimated.coef_, rtol=1e-9)


@COVARIANCES
@pytest.mark.parametrize("shape", [(24, 3), (10, 3), (6, 7)])
@pytest.mark.parametrize(
    "kind", ["row", "row and label", "two rows", "entry", "label", "weight", "unlabeled row"]
)
@pytest.mark.slow
def test_outlying_rows_equal_precise_refits(kind, shape, covariance):
    X, y = make_data(*shape, unlabeled=kind == "unlabeled row")
    weight = np.ones(len(y))
    X[{"row": 2, "row and label": 2, "two rows": [0, 4], "unlabeled row": -1}.get(kind, [])] *= 1e6
    X[2, 1] *= 1e6 if kind == "entry" else 1
    y[2] *= 1e6 if "label" in kind.split() else 1
    weight[2] = 1e12 if kind == "weight" else 1
    assert_folds_equal_refits(
        X,
        y,
        [0.5],
        [0.1],
        covariance=covariance,
        sample_weight=weight,
        noise_var=1.0,
        fit=fit_in_high_precision,
    )


@COVARIANCES
@pytest.mark.parametrize("shape", [(60, 20), (25, 40), (30, 24)])
@pytest.mark.parametrize("factor", [30, 1e3, 1e6])
def test_outlying_rows_with_many_features_equal_refits(shape, factor, covariance):
    X, y = make_data(*shape)
    X[[0, 7]] *= factor
    assert_folds_equal_refits(X, y, [0, 1], [0.1], covariance=covariance, noise_var=1.0)


@pytest.mark.parametrize("shape", [(40, 5), (12, 20)])
@pytest.mark.parametrize("kind", ["decaying", "huge", "some zero"])
def test_extreme_sample_weights_equal_refits(shape, kind):
    X, y = make_data(*shape, unlabeled=6)
    decaying = np.geomspace(1, 0.01, len(y))
    weight = {"decaying": decaying, "huge": 1e11 * (1 + decaying), "some zero": np.arange(len(y)) % 4}[kind]
    assert_folds_equal_refits(X, y, sample_weight=weight)


@pytest.mark.parametrize("shape", [(40, 5), (12, 20)])
@pytest.mark.parametrize("cv", [None, 3])
def test_zero_weight_equals_dropping_the_row(shape, cv):
    X, y = make_data(*shape, unlabeled=6)
    has_weight = np.arange(len(y)) % 4 > 0
    X[0] *= 1e12
    weighted, dropped = (
        TwoStageRegressorCV(cv=cv).fit(X, y, has_weight),
        TwoStageRegressorCV(cv=cv).fit(X[has_weight], y[has_weight]),
    )
    for name in ("coef_", "intercept_", "cv_loss_", "epsilon_", "n_labeled_"):
        assert_allclose(getattr(weighted, name), getattr(dropped, name), rtol=1e-9)


def test_nearly_collinear_columns_are_accurate_across_blocks(each_blocking):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 6)) @ (np.geomspace(1, 1e-6, 6)[:, None] * rng.normal(size=(6, 6)))
    y = X @ rng.normal(size=6) + 1e-6 * rng.normal(size=5000)
    expected = reference.fit(X, y, np.ones(5000), 0, 0, 0, "identity", True)[0]
    assert_allclose(TwoStageRegressor(0, 0).fit(X, y).coef_, expected, rtol=1e-7)


def test_well_conditioned_data_needs_no_qr_or_refits(monkeypatch, no_refits, each_blocking):
    monkeypatch.setattr(statistics, "compute_qr_factor", lambda _: pytest.fail("QR was used"))
    X, y = make_data(3000, 12, unlabeled=500)
    for cv in (None, 5):
        assert TwoStageRegressorCV(cv=cv).fit(X * np.geomspace(1, 1e4, 12) + 1e3, y).epsilon_ > 0


@pytest.mark.parametrize("shape", [(40, 5), (12, 20)])
@pytest.mark.parametrize("routine", ["eigh", "svd"])
def test_lapack_convergence_failure_falls_back_to_another_driver(monkeypatch, shape, routine):
    X, y = make_data(*shape)
    X[:, 0] *= 1e5 if routine == "svd" else 1
    expected, calls = TwoStageRegressor(0.1).fit(X, y).coef_, []

    def fail(*_, **__):
        calls.append(routine)
        raise np.linalg.LinAlgError("did not converge")

    monkeypatch.setattr(np.linalg, routine, fail)
    assert_allclose(TwoStageRegressor(0.1).fit(X, y).coef_, expected, rtol=1e-7)
    assert calls
