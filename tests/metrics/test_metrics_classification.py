import itertools

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from conic import load_cvxpy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Perceptron, Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier, StratifiedKFold, cross_val_score
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from fastadv.metrics import adversarial_scorer, attack, certified_radius, robust_accuracy, vulnerability

X, y = load_wine(return_X_y=True)
X = (X[:, [0, 1, 6, 9]] - X.mean(0)[[0, 1, 6, 9]]) / X.std(0)[[0, 1, 6, 9]]
CLASS_NAMES = np.array(["c", "a", "b"])[y]
THREATS = [(2, None), (np.inf, [1, 0, 0.5, 2]), (2, [[1, 1, 0, 0], [0, -1, 2, 1]])]


@pytest.mark.parametrize(("norm", "threat"), THREATS)
@pytest.mark.parametrize("labels", [CLASS_NAMES, y == 1], ids=["three", "two"])
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        RidgeClassifier(),
        LinearSVC(),
        SGDClassifier(random_state=0),
        Perceptron(fit_intercept=False),
        LinearDiscriminantAnalysis(),
        OneVsRestClassifier(LogisticRegression()),
        make_pipeline(StandardScaler(), LogisticRegression()),
        make_pipeline(FunctionTransformer(lambda X: X + 5), MultinomialNB()),
    ],
)
def test_attack_flips_exactly_the_uncertified_rows(model, labels, norm, threat):
    radii = certified_radius(model.fit(X, labels), X, norm, threat=threat)
    for epsilon in (0, 0.4):
        is_certified = (model.predict(X) == labels) & (radii > epsilon)
        attacked = attack(model, X, labels, epsilon, norm, threat=threat)
        assert_array_equal(model.predict(attacked) == labels, is_certified)
        assert robust_accuracy(model, X, labels, epsilon, norm, threat=threat) == is_certified.mean()
    assert 0 < is_certified.mean() < model.score(X, labels)


@pytest.mark.parametrize(("norm", "threat"), THREATS)
def test_radius_is_distance_to_nearest_boundary(norm, threat):
    model, rows = LogisticRegression().fit(X, y), X[::45]
    directions = (
        np.eye(4) if threat is None else np.diag(threat) if np.ndim(threat) == 1 else np.array(threat)
    )
    cp = load_cvxpy()
    perturbation_coef = cp.Variable(len(directions))
    for row, radius in zip(rows, certified_radius(model, rows, norm, threat=threat), strict=True):
        predicted, scores = (
            model.predict([row])[0],
            model.coef_ @ (row + directions.T @ perturbation_coef) + model.intercept_,
        )
        distances = [
            cp.Problem(
                cp.Minimize(cp.norm(perturbation_coef, norm)), [scores[other] >= scores[predicted]]
            ).solve()
            for other in {0, 1, 2} - {predicted}
        ]
        assert radius == pytest.approx(min(distances), rel=1e-6)


@pytest.mark.parametrize(("model", "labels"), [(LogisticRegression(), y), (SVC(kernel="linear"), y == 1)])
def test_accuracy_matches_corner_enumeration(model, labels):
    model.fit(X, labels)
    corners, weight = itertools.product([-0.3, 0.3], repeat=4), np.linspace(0, 1, len(y))
    is_robust = np.all([model.predict(X + corner) == labels for corner in corners], axis=0)
    accuracy = robust_accuracy(model, X, labels, 0.3, np.inf, sample_weight=weight)
    assert accuracy == pytest.approx(np.average(is_robust, weights=weight))
    assert np.abs(attack(model, X, labels, 0.3, np.inf) - X).max() <= 0.3 + 1e-12


def test_ties_are_broken_as_in_predict():
    model = LogisticRegression().fit([[-1.0], [1.0]], [0, 1])
    model.coef_, model.intercept_, rows = np.ones((1, 1)), np.zeros(1), [[-1.0], [1.0]]
    assert_array_equal(model.predict(attack(model, rows, [0, 1], 1.0)), [0, 0])
    assert robust_accuracy(model, rows, [0, 1], 1.0) == 0.5
    model.coef_ = np.zeros((1, 1))
    assert_array_equal(certified_radius(model, rows), np.inf)
    assert robust_accuracy(model, rows, [0, 1], 1.0) == 0.5


@pytest.mark.parametrize(
    "convert",
    [list, pl.Series, lambda y: pd.Series(y, dtype="category"), lambda y: pd.Series(y, dtype="string")],
)
def test_missing_labels_are_skipped_and_unknown_labels_are_errors(convert):
    model, labels = (
        LogisticRegression().fit(X, CLASS_NAMES),
        convert([None, None, "new", *CLASS_NAMES[3:].tolist()]),
    )
    expected = robust_accuracy(model, X[3:], CLASS_NAMES[3:], 0.3) * 175 / 176
    assert robust_accuracy(model, X, labels, 0.3) == pytest.approx(expected)
    assert_array_equal(attack(model, X, labels, 0.3)[:3], X[:3])


def test_sparse_and_dask_match_array():
    model = LogisticRegression().fit(X, CLASS_NAMES)
    expected, dask_table = robust_accuracy(model, X, CLASS_NAMES, 0.3), da.from_array(X, chunks=(50, 4))
    for table, labels in [
        (sparse.csr_array(X), CLASS_NAMES),
        (dask_table, CLASS_NAMES),
        (dask_table, da.from_array(CLASS_NAMES, chunks=70)),
    ]:
        assert robust_accuracy(model, table, labels, 0.3) == pytest.approx(expected)
    assert_allclose(
        attack(model, sparse.csr_array(X), CLASS_NAMES, 0.3).toarray(), attack(model, X, CLASS_NAMES, 0.3)
    )
    frame = pd.DataFrame(X, columns=list("pqrs"))
    dask_table = dd.from_pandas(frame.assign(y=CLASS_NAMES), npartitions=3)
    assert robust_accuracy(
        model.fit(frame, CLASS_NAMES), dask_table[list("pqrs")], dask_table["y"], 0.3
    ) == pytest.approx(expected)


def test_scorer_returns_robust_accuracy():
    folds = list(StratifiedKFold(2).split(X, y))
    scores = cross_val_score(
        LogisticRegression(), X, CLASS_NAMES, cv=folds, scoring=adversarial_scorer(0.3, np.inf)
    )
    for score, (train, test) in zip(scores, folds, strict=True):
        model = LogisticRegression().fit(X[train], CLASS_NAMES[train])
        assert score == model.score(attack(model, X[test], CLASS_NAMES[test], 0.3, np.inf), CLASS_NAMES[test])


@pytest.mark.parametrize("labels", [y, y == 1])
def test_vulnerability_applies_to_class_scores(labels):
    linear_model = LogisticRegression().fit(X, labels)
    for model in (linear_model, make_pipeline(FunctionTransformer(np.asarray), linear_model)):
        assert_allclose(vulnerability(model, X, 0.5, np.inf), 0.5 * np.abs(linear_model.coef_).squeeze())


@pytest.mark.parametrize(
    ("model", "labels", "cause"),
    [
        (DecisionTreeClassifier(), y, "affine"),
        (GaussianNB(), y, "affine"),
        (QuadraticDiscriminantAnalysis(), y, "affine"),
        (SVC(), y == 1, "affine"),
        (OneVsOneClassifier(LinearSVC()), y, "affine"),
        (SVC(kernel="linear", decision_function_shape="ovo"), y, "by votes"),
        (
            FixedThresholdClassifier(SGDClassifier("modified_huber", random_state=0)),
            y == 1,
            "not the logistic",
        ),
        (RidgeClassifier(), np.eye(3, dtype=int)[y], "one class"),
        (Ridge(), y, "needs a classifier"),
    ],
)
def test_nonlinear_classifier_raises_value_error(model, labels, cause):
    with pytest.raises(ValueError, match=cause):
        robust_accuracy(model.fit(X, labels), X, labels, 0.1)
    with pytest.raises(ValueError, match=cause):
        certified_radius(model, X)


def test_radius_beyond_nonlinearity_raises_value_error():
    model = make_pipeline(FunctionTransformer(lambda X: np.maximum(X, 1)), LogisticRegression())
    model.fit(X + 10, y == 0)
    model[-1].intercept_ = -model[-1].coef_.sum(axis=1) * 0.5
    assert robust_accuracy(model, X + 10, y == 0, 0.1) > 0
    with pytest.raises(ValueError, match="affine"):
        certified_radius(model, X + 10)


def test_invalid_labels_raise_value_error():
    model = LogisticRegression().fit(X, CLASS_NAMES)
    for labels, cause in [
        (y, "labels such as 0"),
        (np.column_stack([CLASS_NAMES, CLASS_NAMES]), "one class for each row"),
        (CLASS_NAMES[1:], "177 rows"),
        ([None] * len(y), "no labeled row"),
    ]:
        with pytest.raises(ValueError, match=cause):
            robust_accuracy(model, X, labels, 0.3)
