"""``PseudoLabelClassifier`` against a fit to one weighted copy of each unlabeled row for each class."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from classifier_reference import assert_optimal, each_count, each_norm, make_classes
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from fastadv import AdversarialClassifier, PseudoLabelClassifier

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def mask_labels(y, n_labeled):
    return np.where(np.arange(len(y)) < n_labeled, y, np.nan)


def expand_soft_labels(X, y, n_labeled, proba, weight):
    """Return the rows, labels and weights of the equivalent problem with hard labels."""
    n_unlabeled, n_classes = proba.shape
    return (
        np.vstack([X[:n_labeled], np.repeat(X[n_labeled:], n_classes, axis=0)]),
        np.concatenate([y[:n_labeled], np.tile(np.arange(n_classes), n_unlabeled)]),
        np.concatenate([weight[:n_labeled], (weight[n_labeled:, None] * proba).ravel()]),
    )


@each_norm
@each_count
@pytest.mark.parametrize("shape", [(60, 6), (24, 50)])
@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_matrix])
def test_objective_matches_a_conic_solver(convert, shape, n_classes, norm):
    X, y = make_classes(*shape, n_classes)
    weight, teacher = (
        np.linspace(0.5, 2, len(y)),
        LogisticRegression(alpha=10, tol=1e-12, solver="newton-cholesky"),
    )
    model = PseudoLabelClassifier(0.2, teacher=teacher, norm=norm, ridge_alpha=1).fit(
        convert(X), mask_labels(y, 12), weight
    )
    assert not hasattr(teacher, "coef_")
    proba = teacher.fit(X[:12], y[:12], weight[:12]).predict_proba(X[12:])
    rows, labels, weights = expand_soft_labels(X, y, 12, proba, weight)
    assert_optimal(model, rows, labels, 0.2 * np.eye(shape[1]), weights)
    assert model.n_labeled_ == 12


X, y = make_classes(90, 6, 3)
NAMES = np.array(["ant", "bee", "cow"], dtype=object)


def test_default_teacher_is_logistic_regression_at_its_best_penalty():
    teacher = PseudoLabelClassifier(0.2).fit(X, mask_labels(y, 30)).teacher_
    expected_teacher = LogisticRegression(alpha=teacher.ridge_alpha_, tol=1e-10, solver="newton-cg").fit(
        X[:30], y[:30]
    )
    assert_allclose(teacher.predict_proba(X), expected_teacher.predict_proba(X), atol=1e-3)
    assert teacher.ridge_alphas_[0] < teacher.ridge_alpha_ < teacher.ridge_alphas_[-1]


@pytest.mark.parametrize("n_labeled", [3, 4, 7])
def test_label_or_two_for_each_class_is_enough(n_labeled):
    assert PseudoLabelClassifier(0.1).fit(X, mask_labels(y, n_labeled)).score(X, y) > 0.45


def test_no_unlabeled_rows_equals_adversarial_training():
    supervised = AdversarialClassifier(0.2, class_weight="balanced").fit(X[:-2], y[:-2])
    model = PseudoLabelClassifier(0.2, class_weight="balanced", ridge_alpha=1).fit(
        X, mask_labels(y, 88), 1.0 * (np.arange(90) < 88)
    )
    assert_allclose(model.coef_, supervised.coef_)


def test_teacher_without_probabilities_gives_hard_labels():
    teacher = LinearSVC(random_state=0)
    model = PseudoLabelClassifier(0.2, teacher=teacher).fit(X, mask_labels(y, 30))
    labels = np.concatenate([y[:30], teacher.fit(X[:30], y[:30]).predict(X[30:])])
    assert_allclose(
        model.coef_, AdversarialClassifier(0.2, ridge_alpha=model.ridge_alpha_).fit(X, labels).coef_
    )


def test_teacher_receives_the_original_frame_and_labels():
    frame = pd.DataFrame(X, columns=list("abcdef"), index=np.arange(90)[::-1])
    teacher = make_pipeline(make_column_transformer(("passthrough", ["b", "e"])), GaussianNB())
    model = PseudoLabelClassifier(0.2, teacher=teacher).fit(frame, [*NAMES[y[:30]], *[None] * 60])
    proba = GaussianNB().fit(X[:30, [1, 4]], y[:30]).predict_proba(X[30:, [1, 4]])
    expected = AdversarialClassifier(0.2, ridge_alpha=model.ridge_alpha_).fit(
        *expand_soft_labels(X, y, 30, proba, np.ones(90))
    )
    assert model.teacher_.classes_.tolist() == model.classes_.tolist() == NAMES.tolist()
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)


@pytest.mark.parametrize("n_labeled", [0, 1, 30])
def test_frozen_teacher_is_not_refitted_and_adds_its_classes(n_labeled):
    teacher = GaussianNB().fit(X[::2], NAMES[y[::2]])
    labels = [*NAMES[y[:n_labeled]], *[None] * (90 - n_labeled)]
    model = PseudoLabelClassifier(0.2, teacher=FrozenEstimator(teacher)).fit(X, labels)
    rows = expand_soft_labels(X, y, n_labeled, teacher.predict_proba(X[n_labeled:]), np.ones(90))
    assert model.classes_.tolist() == NAMES.tolist()
    assert_allclose(
        model.coef_, AdversarialClassifier(0.2, ridge_alpha=model.ridge_alpha_).fit(*rows).coef_, atol=1e-6
    )


@pytest.mark.parametrize("is_collinear", [False, True])
@pytest.mark.parametrize("teacher", [None, make_pipeline(StandardScaler(), LogisticRegression(alpha=1e-4))])
def test_default_penalty_keeps_a_low_variance_signal(teacher, is_collinear):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, 4))
    labels = 2 * features[:, 0] + rng.logistic(size=3000) > 0
    features *= [0.02, 1, 1, 30]
    features[:, 0] += is_collinear * features[:, 1]
    model = PseudoLabelClassifier(threat=[0, 0, 0.1, 3], teacher=teacher)
    model.fit(features[:600], mask_labels(labels[:600], 200))
    test_set = features[600:], labels[600:]
    assert model.score(*test_set) > model.teacher_.score(*test_set) - 0.02 > 0.72


@pytest.mark.parametrize("teacher", [None, GaussianNB()])
def test_default_penalty_is_independent_of_units(teacher):
    expected = PseudoLabelClassifier(0.2, teacher=teacher).fit(X, mask_labels(y, 30)).predict_proba(X)
    model = PseudoLabelClassifier(0.2e-3, teacher=teacher).fit(X * 1e-3, mask_labels(y, 30))
    assert_allclose(model.predict_proba(X * 1e-3), expected, atol=1e-3)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_stored_model_keeps_its_penalty(version):
    path = Path(__file__).parents[1] / f"pickles/{version}-PseudoLabelClassifier.pkl"
    model, *_ = pickle.loads(path.read_bytes())
    assert model.ridge_alpha_ == model.ridge_alpha == 1


class NaNProbaClassifier(GaussianNB):
    def predict_proba(self, X):
        return np.full((len(X), 3), np.nan)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (Ridge(), "must be a scikit-learn classifier"),
        ("logistic", "must be a scikit-learn classifier"),
        (NaNProbaClassifier(), "probabilities must"),
        (
            FrozenEstimator(GaussianNB().fit(X, NAMES[y])),
            "with the teacher's classes, must hold values of one kind",
        ),
    ],
)
def test_invalid_teacher_raises_value_error(teacher, message):
    with pytest.raises(ValueError, match=message):
        PseudoLabelClassifier(0.2, teacher=teacher).fit(X, mask_labels(y, 30))
