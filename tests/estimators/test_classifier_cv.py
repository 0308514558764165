"""The tuned classifier, against separate fits to each fold."""

import numpy as np
import pytest
from classifier_reference import compute_margins, each_count, each_norm, make_classes
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    cross_val_predict,
)

from fastadv import AdversarialClassifier, AdversarialClassifierCV, LabeledKFold

PENALTIES, RADII = [3.0, 0.1, 30.0], [0.2, 0.0, 0.4]


def compute_refit_losses(X, y, folds, perturbations, weight=None, **parameters):
    """Compute losses of shape (n_penalties, n_radii, n_samples), with NaN for a row that no fold tests."""
    weight, losses = np.ones(len(y)) if weight is None else weight, np.full((3, 3, len(y)), np.nan)
    for train, test in folds:
        for row, column in np.ndindex(3, 3):
            model = AdversarialClassifier(RADII[column], ridge_alpha=PENALTIES[row], tol=1e-8, **parameters)
            model.fit(X[train], y[train], weight[train])
            losses[row, column, test] = logsumexp(
                compute_margins(model, X[test], y[test], perturbations), axis=1
            )
    return losses


def make_grid_model(**parameters):
    return AdversarialClassifierCV(0.2, PENALTIES, train_epsilons=RADII, **({"cv": 3} | parameters))


@each_norm
@each_count
@pytest.mark.parametrize("shape", [(90, 6), (30, 70)])
def test_losses_match_refits(shape, n_classes, norm):
    X, y = make_classes(*shape, n_classes)
    rng = np.random.default_rng(1)
    weight, radii = rng.uniform(0.5, 2, len(y)), rng.uniform(0, 2, shape[1]) * (np.arange(shape[1]) > 0)
    shared_params = {"norm": norm, "threat": radii}
    model = make_grid_model(**shared_params).fit(X, y, weight)
    losses = compute_refit_losses(
        X, y, StratifiedKFold(3).split(X, y), 0.2 * np.diag(radii), weight, **shared_params
    )
    expected = np.average(losses, axis=2, weights=weight)
    assert_allclose(model.cv_loss_, expected, rtol=2e-2)
    assert_allclose(
        make_grid_model(tol=1e-10, **shared_params).fit(X, y, weight).cv_loss_, expected, rtol=1e-3
    )
    assert expected[PENALTIES.index(model.ridge_alpha_), RADII.index(model.train_epsilon_)] == expected.min()
    assert model.best_loss_ == model.cv_loss_.min()
    final = AdversarialClassifier(model.train_epsilon_, ridge_alpha=model.ridge_alpha_, **shared_params)
    assert_allclose(model.coef_, final.fit(X, y, weight).coef_)


X, y = make_classes(90, 6)
PERTURBATIONS, GROUPS = 0.2 * np.eye(6), np.arange(90) // 5


@pytest.mark.parametrize(
    ("cv", "groups", "splitter"),
    [
        (3, GROUPS, StratifiedGroupKFold(3)),
        (GroupKFold(3), GROUPS, GroupKFold(3)),
        (list(KFold(4).split(X)), None, KFold(4)),
    ],
)
def test_groups_and_splitters_match_refits(cv, groups, splitter):
    losses = compute_refit_losses(X, y, splitter.split(X, y, groups), PERTURBATIONS)
    model = make_grid_model(cv=cv).fit(sparse.csr_array(X), y, groups=groups)
    assert_allclose(model.cv_loss_, losses.mean(2), rtol=2e-3)
    cluster_losses = losses if groups is None else losses.reshape(3, 3, -1, 5).mean(3)
    assert_allclose(
        model.cv_std_error_, cluster_losses.std(2, ddof=1) / np.sqrt(cluster_losses.shape[2]), rtol=1e-2
    )


@pytest.mark.parametrize("cv", [3, StratifiedKFold(3), LabeledKFold(3)])
def test_unlabeled_rows_change_nothing(cv):
    labels = [*np.array(["no", "yes"])[y], *[None] * 30]
    model = make_grid_model(cv=cv).fit(np.vstack([X, 9 * X[:30]]), labels)
    assert_allclose(model.cv_loss_, make_grid_model(cv=cv).fit(X, y).cv_loss_)


def test_class_weights_count_in_the_held_out_loss():
    model = make_grid_model(class_weight={1: 4}).fit(X, y)
    assert_allclose(model.cv_loss_, make_grid_model().fit(X, y, 1 + 3.0 * y).cv_loss_)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_default_grid_is_equivariant_to_scaling(convert):
    unscaled = AdversarialClassifierCV(0.2).fit(X, y)
    scaled = AdversarialClassifierCV(200).fit(convert(1000 * X), y)
    assert_allclose(scaled.cv_loss_, unscaled.cv_loss_, rtol=1e-3)
    assert unscaled.ridge_alphas_[0] < unscaled.ridge_alpha_ < unscaled.ridge_alphas_[-1]


def test_class_with_one_row_is_always_trained_on():
    labels = np.where(np.arange(90) == 0, 2, y)
    folds = [(np.append(0, train + 1), test + 1) for train, test in StratifiedKFold(3).split(X[1:], y[1:])]
    expected = np.nanmean(compute_refit_losses(X, labels, folds, PERTURBATIONS), axis=2)
    assert_allclose(make_grid_model(tol=1e-8).fit(X, labels).cv_loss_, expected, rtol=5e-3)


@pytest.mark.parametrize("rare_class", [-1, 2])
def test_fold_that_lacks_a_class_scores_the_others(rare_class):
    labels = np.where(GROUPS == 0, rare_class, y)
    losses = np.full((3, 3, 90), np.nan)
    for train, test in KFold(3).split(X):
        test = test[np.isin(labels[test], labels[train])]
        codes = np.searchsorted(np.unique(labels[train]), labels)
        losses = np.fmax(losses, compute_refit_losses(X, codes, [(train, test)], PERTURBATIONS))
    model = make_grid_model(cv=KFold(3), tol=1e-8).fit(X, labels)
    assert rare_class in model.classes_
    assert_allclose(model.cv_loss_, np.nanmean(losses, axis=2), rtol=5e-3)


@each_count
def test_clean_loss_is_the_held_out_log_loss(n_classes):
    X, y = make_classes(90, 6, n_classes)
    model = make_grid_model(tol=1e-9).fit(X, y)
    chosen = AdversarialClassifier(model.train_epsilon_, ridge_alpha=model.ridge_alpha_, tol=1e-8)
    held_out = cross_val_predict(chosen, X, y, cv=3, method="predict_proba")
    assert_allclose(model.clean_loss_, log_loss(y, held_out), rtol=2e-3)


@pytest.mark.parametrize(
    ("parameters", "labels", "groups", "message"),
    [
        ({"cv": KFold(3)}, np.arange(90) // 30, None, "no training row of class 0"),
        ({}, y, np.arange(90) // 45, "2 group"),
        ({"cv": 50}, y, None, "too few for cv=50"),
        ({"ridge_alphas": [0, 1]}, y, None, "ridge_alphas must be positive"),
        ({"train_epsilons": []}, y, None, "train_epsilons must be"),
    ],
)
def test_invalid_folds_and_grids_raise_value_error(parameters, labels, groups, message):
    with pytest.raises(ValueError, match=message):
        make_grid_model().set_params(**parameters).fit(X, labels, groups=groups)


def test_unconverged_folds_warn():
    with pytest.warns(ConvergenceWarning, match="Raise max_iter") as caught:
        make_grid_model(max_iter=1).fit(X, y)
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_constant_model_warning_names_the_given_epsilon():
    X = np.random.default_rng(0).normal(size=(40, 3))
    with pytest.warns(UserWarning, match="^epsilon=50 leaves the constant model"):
        AdversarialClassifierCV(50, [1.0], train_epsilons=[20]).fit(X, X[:, 0] > 0)
