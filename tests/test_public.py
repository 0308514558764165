"""Public classes show their source, and are pickled under their public names."""

import abc
import copy
import inspect
import io
import pickle

import cloudpickle
import joblib
import pytest
from numpy.testing import assert_array_equal
from reference import make_data

import fastadv
from fastadv import TwoStageRegressor, adversarial_path, cv_path

CLASSES = [member for member in map(vars(fastadv).get, fastadv.__all__) if isinstance(member, type)]
X, y = make_data(20, 3)


class Subclass(TwoStageRegressor, abc.ABC):
    pass


def copy_with_joblib(value):
    joblib.dump(value, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


COPY_FUNCTIONS = [
    lambda value: pickle.loads(pickle.dumps(value, protocol=2)),
    lambda value: pickle.loads(pickle.dumps(value, protocol=5)),
    lambda value: pickle.loads(cloudpickle.dumps(value)),
    copy_with_joblib,
    copy.copy,
    copy.deepcopy,
]


@pytest.mark.parametrize("cls", CLASSES)
def test_class_has_source_and_pickles_by_public_name(cls):
    assert f"class {cls.__name__}" in inspect.getsource(cls)
    for dumps in (pickle.dumps, cloudpickle.dumps):
        assert b"fastadv." not in dumps(cls) and pickle.loads(dumps(cls)) is cls


@pytest.mark.parametrize("make_copy", COPY_FUNCTIONS)
def test_copies_keep_their_class(make_copy):
    for value, name in [
        (TwoStageRegressor(0.1).fit(X, y), "coef_"),
        (Subclass(0.1).fit(X, y), "coef_"),
        (cv_path(X, y, [1], [0.1]), "loss"),
        (adversarial_path(X, y, [0.1]), "coefs"),
    ]:
        assert type(make_copy(value)) is type(value) and make_copy(type(value)) is type(value)
        assert_array_equal(getattr(make_copy(value), name), getattr(value, name))


def test_local_subclass_with_a_public_name_is_not_replaced():
    class TwoStageRegressor(fastadv.TwoStageRegressor):
        def predict(self, X):
            return -super().predict(X)

    model = TwoStageRegressor(0.1).fit(X, y)
    assert_array_equal(pickle.loads(cloudpickle.dumps(model)).predict(X), model.predict(X))
