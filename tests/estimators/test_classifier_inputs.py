"""The classifiers on data as users hold it, on bad input, and inside scikit-learn."""

import pickle
import pickletools
from decimal import Decimal

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from classifier_reference import each_count, each_norm, make_classes
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastadv import AdversarialClassifier, AdversarialClassifierCV, PseudoLabelClassifier

X, y = make_classes(90, 5, 3)
ESTIMATORS = [
    AdversarialClassifier(0.1),
    AdversarialClassifierCV(0.1, [1, 10], train_epsilons=[0.1], cv=3),
    PseudoLabelClassifier(0.1),
]
each_estimator = pytest.mark.parametrize("model", ESTIMATORS, ids=lambda model: type(model).__name__)


@parametrize_with_checks(
    [
        AdversarialClassifier(0.01),
        AdversarialClassifier(0.01, norm=np.inf),
        AdversarialClassifierCV(0.01, [1, 10], train_epsilons=[0.01], cv=3),
        PseudoLabelClassifier(0.01),
    ]
)
@pytest.mark.filterwarnings("ignore:epsilon=")
def test_estimator_checks(estimator, check):
    check(estimator)


NAMES = np.array(["ant", "bee", "cow"], dtype=object)
IS_UNLABELED = np.arange(90) % 7 == 0
PARTIAL_LABELS = np.where(IS_UNLABELED, None, NAMES[y])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (PARTIAL_LABELS, NAMES),
        (list(PARTIAL_LABELS), NAMES),
        (pd.Series(PARTIAL_LABELS, dtype="string"), NAMES),
        (pd.Categorical(PARTIAL_LABELS, ["unused", *NAMES[::-1]]), NAMES),
        (pl.Series(list(PARTIAL_LABELS), dtype=pl.Categorical), NAMES),
        (pd.Series(np.where(IS_UNLABELED, None, y - 1), dtype="Int64"), [-1, 0, 1]),
        (np.where(IS_UNLABELED, np.nan, y), [0, 1, 2]),
        (np.ma.masked_array(y, IS_UNLABELED), [0, 1, 2]),
    ],
)
def test_label_containers_with_missing_values_give_the_same_fit(labels, classes):
    expected = AdversarialClassifier(0.1).fit(X[~IS_UNLABELED], y[~IS_UNLABELED])
    model = AdversarialClassifier(0.1).fit(X, labels)
    assert model.classes_.tolist() == list(classes)
    assert_allclose(model.coef_, expected.coef_)
    assert_array_equal(model.predict(X), np.asarray(classes)[expected.predict(X)])
    assert_allclose(model.score(X, labels), np.mean((expected.predict(X) == y)[~IS_UNLABELED]))


def test_booleans_stay_booleans():
    model = AdversarialClassifier(0.1).fit(
        X, pd.Series(np.where(IS_UNLABELED, None, y == 1), dtype="boolean")
    )
    assert model.predict(X).dtype == bool


def test_score_counts_an_unknown_class_as_wrong():
    model, weight = AdversarialClassifier(0.1).fit(X[y > 0], y[y > 0]), np.arange(90.0)
    assert_allclose(model.score(X, y, weight), np.average(model.predict(X) == y, weights=weight))
    with pytest.raises(ValueError, match="but the classes are"):
        model.score(X, NAMES[y])


@each_norm
@each_count
@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_matrix])
def test_standardize_is_a_fit_to_scaled_columns_with_the_threat_scaled_too(convert, n_classes, norm):
    X, y = make_classes(90, 5, n_classes)
    X = np.maximum(X, 0) * [1, 1e4, 1e-3, 30, 1]
    scales, radii = X.std(0), np.array([0.1, 500, 0, 2, 0.3])
    model = AdversarialClassifier(threat=radii, norm=norm, standardize=True)
    model.fit(convert(X), np.where(IS_UNLABELED, np.nan, y))
    scaled = AdversarialClassifier(threat=radii / scales, norm=norm).fit(
        (X / scales)[~IS_UNLABELED], y[~IS_UNLABELED]
    )
    assert_allclose(model.predict_proba(X), scaled.predict_proba(X / scales), atol=1e-3)


@each_estimator
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_threat_by_column_name_equals_threat_by_position(model, frame):
    named = (
        clone(model).set_params(threat={"d": 2, "a": 1}).fit(frame(dict(zip("abcde", X.T, strict=True))), y)
    )
    assert_allclose(named.coef_, clone(model).set_params(threat=[1, 0, 0, 2, 0]).fit(X, y).coef_)


@each_count
def test_large_offset_changes_only_the_intercept(n_classes):
    X, y = make_classes(90, 5, n_classes)
    near, far = (AdversarialClassifier(0.1).fit(X + offset, y) for offset in (0, 1e9))
    assert_allclose(far.coef_, near.coef_, atol=1e-5)


@each_norm
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_sparsified_dummy_columns_match_the_dense_solution(norm, fit_intercept):
    rng = np.random.default_rng(4)
    dummies = 1.0 * (rng.random((4000, 260)) < 0.02)
    labels, offsets = (
        dummies @ rng.normal(size=260) > rng.logistic(size=4000),
        fit_intercept * rng.random(260),
    )
    model = AdversarialClassifier(0.002, norm=norm, fit_intercept=fit_intercept)
    # Noise in the last digits hides the sparsity pattern, so this fit is dense.
    expected = clone(model).fit(dummies - offsets + 1e-13 * rng.random(dummies.shape), labels)
    assert_allclose(model.fit(dummies - offsets, labels).coef_, expected.coef_, atol=2e-3)
    assert_allclose(
        model.predict_proba(dummies - offsets), expected.predict_proba(dummies - offsets), atol=1e-3
    )
    dummies[1, 1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.fit(dummies, labels)


@each_count
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scales_beyond_float32_give_the_same_model(n_classes, scale):
    X, y = make_classes(3000, 40, n_classes)
    model = AdversarialClassifier(scale, ridge_alpha=scale**2).fit(scale * X, y)
    assert_allclose(
        model.predict_proba(scale * X), AdversarialClassifier(1).fit(X, y).predict_proba(X), atol=2e-3
    )


def test_huge_penalty_still_ranks_the_rows():
    X, y = make_classes(90, 5)
    model = AdversarialClassifier(0, ridge_alpha=1e14).fit(X, y)
    assert_allclose(1e14 * model.coef_[0], (y - 0.5) @ X)


def test_balanced_classes_have_equal_total_weight():
    weight = np.linspace(0.1, 3, 90) * (1 + 4 * (y == 1))
    totals = np.bincount(y, weight)
    model = AdversarialClassifier(0.1, class_weight="balanced").fit(X, y, weight)
    assert_allclose(
        model.coef_, AdversarialClassifier(0.1).fit(X, y, weight * (totals.mean() / totals)[y]).coef_
    )


def test_class_with_zero_weight_is_excluded():
    model = AdversarialClassifier(0.1).fit(X, y, 1.0 * (y != 1))
    assert model.classes_.tolist() == [0, 2]
    assert_allclose(model.coef_, AdversarialClassifier(0.1).fit(X[y != 1], y[y != 1]).coef_)


@each_estimator
def test_class_weight_of_zero_is_the_same_as_dropping_its_rows(model):
    weighted = clone(model).set_params(class_weight={1: 0}).fit(X, y)
    assert weighted.classes_.tolist() == [0, 2]
    assert_allclose(weighted.coef_, clone(model).fit(X[y != 1], y[y != 1]).coef_, atol=1e-7)


@each_estimator
def test_misaligned_label_index_raises_value_error(model):
    with pytest.raises(ValueError, match="index"):
        clone(model).fit(pd.DataFrame(X), pd.Series(y)[::-1])


@each_estimator
def test_continuous_decimals_raise_and_case_variants_warn(model):
    with pytest.raises(ValueError, match="continuous"):
        clone(model).fit(X, [Decimal(f"{value:.3f}") for value in X[:, 0]])
    with pytest.warns(UserWarning, match="'Yes' and 'yes'"):
        clone(model).fit(X, np.array(["no", "yes", "Yes"])[y])


@pytest.mark.filterwarnings("ignore:epsilon=.* leaves the constant model")
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("estimator_class", [AdversarialClassifier, PseudoLabelClassifier])
@pytest.mark.parametrize(
    ("threat", "norm"),
    [
        (np.ones(5), 2),
        ([1, 2, 1, 3, 1], np.inf),
        ([0, 2, 0, 1, 1], 2),
        ([0, 2, 0, 1, 1], np.inf),
        (X[:2, :5], 2),
    ],
)
def test_sensitivity_vanishes_at_epsilon_max(threat, norm, estimator_class, fit_intercept):
    X, y = make_classes(90, 5, 2)
    y = np.where(np.arange(90) % 4, y, np.nan)
    weight = np.linspace(0.5, 2, 90)
    perturbations = np.diag(threat) if np.ndim(threat) == 1 else threat
    model = estimator_class(
        0.1, threat=threat, norm=norm, standardize=True, fit_intercept=fit_intercept, tol=1e-12
    )
    epsilon_max = model.fit(X, y, weight).epsilon_max_
    assert (
        np.abs(perturbations @ model.set_params(epsilon=1.001 * epsilon_max).fit(X, y, weight).coef_[0]).max()
        < 1e-12
    )
    assert (
        np.abs(perturbations @ model.set_params(epsilon=0.999 * epsilon_max).fit(X, y, weight).coef_[0]).max()
        > 1e-6
    )


@each_estimator
def test_multiclass_epsilon_max_is_nan(model):
    assert np.isnan(clone(model).fit(X, y).epsilon_max_)


@each_count
def test_predictions_on_dask_are_lazy(n_classes):
    X, y = make_classes(90, 5, n_classes)
    model = AdversarialClassifier(0.1).fit(X, y)
    for method in (model.predict, model.predict_proba, model.predict_log_proba, model.decision_function):
        lazy = method(da.from_array(X, chunks=(40, 5)))
        assert lazy.shape == method(X).shape
        assert_allclose(lazy.compute(), method(X))


@each_estimator
@pytest.mark.parametrize(
    ("parameters", "data", "message"),
    [
        ({}, (X, np.ones(90)), "only one class"),
        ({}, (X, y, 1.0 * (y == 2)), "only one class"),
        ({}, (X, [None] * 90), "no labeled row"),
        ({}, (X, X[:, 0]), "continuous"),
        ({}, (X, y[:-1]), "89 rows"),
        ({}, (X, [1, "a"] * 45), "one kind"),
        ({}, (np.where(X > 4, np.nan, X), y), "NaN"),
        ({}, (da.from_array(X), y), "Dask"),
        ({"epsilon": None}, (X, y), "epsilon is needed"),
        ({"norm": 1}, (X, y), "norm must be"),
        ({"tol": 0}, (X, y), "tol is"),
        ({"class_weight": "even"}, (X, y), "class_weight must be"),
        ({"class_weight": {"0": 2}}, (X, y), "class_weight names '0'"),
        ({"class_weight": {0: -1}}, (X, y), "not negative"),
        ({"class_weight": {0: 0, 1: 0}}, (X, y), "positive for two or more"),
    ],
)
def test_invalid_input_raises_and_is_rolled_back(model, parameters, data, message):
    model = clone(model).set_params(**parameters)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.fit(*data)
    assert vars(model) == before


def test_zero_penalty_raises_value_error():
    with pytest.raises(ValueError, match="ridge_alpha must be positive"):
        AdversarialClassifier(0.1, ridge_alpha=0).fit(X, y)


@each_estimator
def test_pickles_name_only_public_paths(model):
    stored = pickle.dumps(clone(model).fit(X, PARTIAL_LABELS))
    pickled_strings = {str(argument) for _, argument, _ in pickletools.genops(stored)}
    assert {string for string in pickled_strings if "fastadv" in string} == {"fastadv"}


@each_estimator
def test_progress_is_shown_only_if_verbose(model, capsys):
    silent_model = clone(model).set_params(n_threads=1).fit(X, PARTIAL_LABELS)
    assert not capsys.readouterr().err
    verbose_model = clone(model).set_params(verbose=True, n_threads=2).fit(X, PARTIAL_LABELS)
    assert "Newton steps" in capsys.readouterr().err
    assert_allclose(verbose_model.coef_, silent_model.coef_)
