"""A Dask worker can serialize a task's inputs at any time, so no task may mutate them."""

import io
import threading

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from numpy.testing import assert_allclose
from reference import make_data, make_random_covariance
from sklearn.ensemble import VotingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from fastadv import Move, TwoStageRegressorCV, cv_path, metrics, prediction_intervals

X, y = make_data(160, 4, unlabeled=40)
DASK_X = da.from_array(X, (100, 4))
TEXT_GROUPS = da.from_array(np.array([f"site {row % 7}" for row in range(200)], dtype=object), 100)
GRID = [1, 30], [0, 0.1]


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def get_task_inputs(task, state):
    return {key: state["cache"][key] for key in task.dependencies}


class RacingPickler(cloudpickle.Pickler):
    """Runs ``task`` at the first array, while the pickler iterates over the dicts that enclose it."""

    def __init__(self, task, inputs):
        super().__init__(io.BytesIO())
        self.task = task
        self.inputs = inputs
        self.has_raced = False

    def persistent_id(self, value):
        if isinstance(value, np.ndarray) and not self.has_raced:
            self.has_raced = True
            self.task(self.inputs)


def test_inputs_can_be_serialized_while_their_task_runs():
    races = []

    def serialize_inputs(key, graph, state):
        inputs = get_task_inputs(graph[key], state)
        for value in inputs.values():
            pickler = RacingPickler(graph[key], inputs)
            pickler.dump(value)
            races.append(pickler.has_raced)

    with Callback(pretask=serialize_inputs):
        path = cv_path(DASK_X, y, *GRID)
    assert any(races)
    assert_allclose(path.loss, cv_path(X, y, *GRID).loss, rtol=1e-9)


def assert_tasks_mutate_nothing(function):
    """Compare the pickle of each task and its inputs before and after a run of that task."""
    is_unchanged = {}

    def run_task(key, graph, state):
        task = graph[key]
        inputs = get_task_inputs(task, state)
        shared = getattr(task, "func", None), getattr(task, "args", None), inputs
        cloudpickle.dumps(shared)  # Dask fills caches of its own on the first serialization
        before = cloudpickle.dumps(shared)
        task(inputs)
        is_unchanged[key] = cloudpickle.dumps(shared) == before

    with Callback(pretask=run_task):
        function()
    assert is_unchanged
    assert [key for key in is_unchanged if not is_unchanged[key]] == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "shortcut", "covariance": "identity"},
        {"covariance": make_random_covariance(4)},
        {"threat": [2, 0, 1, 3], "standardize": True},
        {"threat": [2, 0, 1, 3], "norm": np.inf},
        {"threat": np.tri(2, 4)},
        {"threat": Move(up=1, down=1, relative=True), "norm": np.inf},
        {"cv": 3, "groups": TEXT_GROUPS},
    ],
)
def test_cross_validation_tasks_mutate_nothing(options):
    assert_tasks_mutate_nothing(lambda: cv_path(DASK_X, y, *GRID, **options))


def test_prediction_tasks_mutate_nothing():
    model = TwoStageRegressorCV(0.1, [1.0]).fit(X, y)
    assert_tasks_mutate_nothing(lambda: model.predict(DASK_X).compute())
    assert_tasks_mutate_nothing(lambda: prediction_intervals(model, DASK_X, y, X[:2]))


@pytest.mark.parametrize("threat", [[2, 0, 1, 3], Move(up=1, relative=True)])
def test_metric_tasks_mutate_nothing(threat):
    options = {"threat": threat, "norm": np.inf}
    classes = X[:, :3].argmax(axis=1)
    classifier = LogisticRegression().fit(X, classes)
    assert_tasks_mutate_nothing(lambda: metrics.robust_accuracy(classifier, DASK_X, classes, 0.1, **options))

    incomplete_X = da.where(DASK_X > 1.5, np.nan, DASK_X)
    regressor = make_pipeline(SimpleImputer(), VotingRegressor([("ridge", Ridge())])).fit(X, X.sum(axis=1))
    assert_tasks_mutate_nothing(lambda: metrics.adversarial_mse(regressor, incomplete_X, y, 0.1, **options))


def test_local_schedulers_accept_a_model_that_cannot_be_pickled():
    model = VotingRegressor([("ridge", Ridge())]).fit(X, X.sum(axis=1))
    model.lock = threading.Lock()
    assert_allclose(metrics.adversarial_mse(model, DASK_X, y, 0.1), metrics.adversarial_mse(model, X, y, 0.1))
