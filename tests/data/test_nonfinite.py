"""The error for NaN or infinity in X identifies the column."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import StandardScaler

from fastadv import (
    AdversarialClassifier,
    RobustPipeline,
    TwoStageRegressor,
    TwoStageRegressorCV,
    adversarial_path,
    cv_path,
    metrics,
)

X = pd.DataFrame(np.random.default_rng(0).normal(size=(24, 3)), columns=["age", "income", "rooms"])
y = X.sum(axis=1).to_numpy()
WITH_NAN = X.assign(income=X["income"].where(X.index != 5))
MODEL = TwoStageRegressor(0.1).fit(X, y)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_array_error_gives_column_index(container, value, cause):
    with pytest.raises(ValueError, match=f"X contains {cause} in the column at index 1") as caught:
        TwoStageRegressor(0.1).fit(container(WITH_NAN.fillna(value).to_numpy()), y)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda X: TwoStageRegressorCV(0.1, standardize=True).fit(X, y),
        lambda X: TwoStageRegressor(0.1).fit(pl.from_pandas(X), y),
        lambda X: TwoStageRegressor(0.1).fit(dd.from_pandas(X, npartitions=2), y),
        lambda X: TwoStageRegressor(0.1).partial_fit(X, y),
        lambda X: AdversarialClassifier(0.1).fit(X, y > 0),
        lambda X: RobustPipeline(StandardScaler(), TwoStageRegressor(0.1)).fit(X, y),
        lambda X: MODEL.predict(X),
        lambda X: MODEL.score(X, y),
        lambda X: cv_path(X, y, [1.0], [0.1]),
        lambda X: adversarial_path(X, y, [0.1]),
        lambda X: metrics.adversarial_mse(MODEL, X=X, y=y),
        lambda X: metrics.attack(MODEL, X, y),
    ],
)
def test_frame_error_gives_column_name(call):
    with pytest.raises(ValueError, match="X contains NaN in column 'income'"):
        call(WITH_NAN)


def test_pipeline_error_names_a_reordered_column():
    transformer = make_column_transformer((StandardScaler(), ["income", "age"]))
    with pytest.raises(ValueError, match="NaN in column 'standardscaler__income'"):
        RobustPipeline(transformer, TwoStageRegressor(0.1)).fit(WITH_NAN, y)
