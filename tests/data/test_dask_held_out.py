"""Prediction intervals and accuracy on Dask inputs match those on in-memory inputs."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import make_data

from fastadv import AdversarialClassifier, AdversarialRegressorCV, TwoStageRegressorCV, prediction_intervals

rng = np.random.default_rng(0)
ORDER = rng.permutation(400)
X, y = (values[ORDER] for values in make_data(340, 3, unlabeled=60))
WEIGHT = rng.uniform(1, 2, 400) * (rng.random(400) > 0.1)
SITES = rng.integers(0, 40, 400)
FRAME = pd.DataFrame(X, columns=list("abc"))


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_same_intervals(model, X, y, coverage=0.9, **columns):
    model.fit(X, y, **columns)
    dask_data = {name: None if each is None else da.from_array(each, 150) for name, each in columns.items()}
    intervals = prediction_intervals(
        model, da.from_array(X, (250, -1)), y, X[:3], coverage=coverage, **dask_data
    )
    assert_allclose(
        intervals, prediction_intervals(model, X, y, X[:3], coverage=coverage, **columns), rtol=1e-8
    )


@pytest.mark.parametrize(("cv", "groups"), [(None, None), (4, None), (4, SITES), (None, SITES)])
@pytest.mark.parametrize("options", [{}, {"threat": [1, 0, 2], "norm": np.inf, "standardize": True}])
def test_intervals_match_in_memory_intervals(cv, groups, options):
    assert_same_intervals(
        TwoStageRegressorCV(0.1, cv=cv, **options), X, y, sample_weight=WEIGHT, groups=groups
    )


@pytest.mark.filterwarnings("ignore:epsilon=")
def test_intervals_for_several_targets_and_a_dominant_row():
    table = X.copy()
    table[np.flatnonzero(~np.isnan(y))[5]] *= 1e5
    labels = np.column_stack([y, np.where(ORDER % 4, X[:, 0] + y, np.nan)])
    assert_same_intervals(TwoStageRegressorCV(0.1), table, labels, coverage=0.995)


@pytest.mark.filterwarnings("ignore:The best penalty")
@pytest.mark.parametrize(("cv", "n_groups"), [(None, 5), (3, 8), (2, 12), (None, 0), (3, 0)])
def test_few_clusters_use_nested_cross_validation(cv, n_groups):
    groups = SITES % n_groups if n_groups else None
    labels = y if n_groups else np.where(np.arange(400) % 50, np.nan, y)
    model = TwoStageRegressorCV(0.1, np.logspace(-1, 3, 9), cv=cv)
    assert_same_intervals(model, X, labels, coverage=0.6, groups=groups)


def test_intervals_reject_changed_groups_and_in_memory_estimators():
    dask_data = da.from_array(X, (250, -1))
    model = TwoStageRegressorCV(0.1, cv=4).fit(dask_data, y, groups=SITES)
    with pytest.raises(ValueError, match="values of groups differ"):
        prediction_intervals(model, dask_data, y, X)
    exact_model = AdversarialRegressorCV(0.1, [1.0], train_epsilons=[0.1]).fit(X, y)
    with pytest.raises(ValueError, match="cannot run on a Dask input"):
        prediction_intervals(exact_model, dask_data, y, X)


@pytest.mark.parametrize("names", [["no", "yes"], [3, 5, 8]])
def test_score_matches_accuracy_of_predictions(names):
    classes = pd.Series(np.array(names)[np.digitize(y, [0, 1][: len(names) - 1])]).where(~np.isnan(y))
    model = AdversarialClassifier(0.05).fit(FRAME, classes)
    classes[7] = 2 * names[0]  # a class that the model has not seen
    is_labeled = classes.notna()
    expected = np.average((model.predict(FRAME) == classes)[is_labeled], weights=WEIGHT[is_labeled])
    dask_data = dd.from_pandas(FRAME.assign(y=classes, weight=WEIGHT, key=ORDER), 3)
    features = dask_data[list("abc")]
    shuffled = dask_data.shuffle("key")
    for arguments in [
        (FRAME, classes, WEIGHT),
        (features, dask_data.y, dask_data.weight),
        (features, classes, WEIGHT),
        (features, da.from_array(classes.to_numpy(), 70), WEIGHT),
        (shuffled[list("abc")], shuffled.y, shuffled.weight),
    ]:
        assert_allclose(model.score(*arguments), expected)
    with pytest.raises(ValueError, match="index of y"):
        model.score(features, classes.iloc[ORDER])
    with pytest.raises(ValueError, match="y has no labeled row"):
        model.score(features, dask_data.y, 0.0)
