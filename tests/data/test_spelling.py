"""Classes, groups and column names whose text differs only in spelling."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastadv import AdversarialClassifier, TwoStageRegressor, TwoStageRegressorCV
from fastadv.metrics import robust_accuracy

X = np.random.default_rng(0).normal(size=(24, 3))
y = X.sum(axis=1)
COMPOSED = "caf\N{LATIN SMALL LETTER E WITH ACUTE}"
DECOMPOSED = "cafe\N{COMBINING ACUTE ACCENT}"


def fit_with_classes(column):
    return AdversarialClassifier(0.01).fit(X, column)


def fit_with_groups(column):
    return TwoStageRegressorCV(0.01, ridge_alphas=[1.0]).fit(X, y, groups=column)


each_fit = pytest.mark.parametrize("fit", [fit_with_classes, fit_with_groups])


@each_fit
@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical, pl.Series, pa.array])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", "a ", "b"], "whitespace .* 'a' and 'a '"),
        (["a b", "a\N{NO-BREAK SPACE}b", "b"], r"whitespace .*\\xa0"),
        (["a", "\N{ZERO WIDTH NO-BREAK SPACE}a", "b"], r"whitespace .*\\ufeff"),
        ([COMPOSED, DECOMPOSED, "b"], r"Unicode normal form: .*\\u0301"),
        (["a", "#N/A", "b"], "'#N/A', which marks a missing value"),
    ],
)
def test_spelling_artifacts_raise_value_error(fit, container, values, message):
    with pytest.raises(ValueError, match=message):
        fit(container(values * 8))


@each_fit
@pytest.mark.parametrize(
    ("values", "message"), [(["EU", "NA", "SA"], "'NA'.*missing value"), (["a", "A", "b"], "only in case")]
)
def test_possibly_intended_spellings_warn(fit, values, message):
    with pytest.warns(UserWarning, match=message):
        fit(pl.Series(values * 8))


def test_scored_labels_are_compared_with_fitted_classes():
    model = fit_with_classes([COMPOSED, "tea "] * 12)
    with pytest.raises(ValueError, match="Unicode normal form"):
        model.score(X, [DECOMPOSED, "tea "] * 12)
    with pytest.raises(ValueError, match="whitespace"):
        robust_accuracy(model, X, [COMPOSED, "tea"] * 12)


def test_dask_groups_are_compared_across_partitions():
    frame = pd.DataFrame(X).assign(y=y, group=["a", "b"] * 6 + ["a ", "b"] * 6)
    frame = dd.from_pandas(frame, npartitions=2)
    with pytest.raises(ValueError, match="'a' and 'a '"):
        TwoStageRegressorCV(0.01).fit(frame[[0, 1, 2]], frame["y"], groups=frame["group"])


@pytest.mark.parametrize(
    ("name", "columns", "hint"),
    [
        ("area", ["AREA", "areas", "b"], "nearest in X is 'AREA'"),
        (DECOMPOSED, [COMPOSED, "cafe", "b"], f"nearest in X is '{COMPOSED}'. They differ only in"),
    ],
)
def test_column_hint_ignores_case_and_normal_form(name, columns, hint):
    with pytest.raises(ValueError, match=hint):
        TwoStageRegressor(threat={name: 1}).fit(pd.DataFrame(X, columns=columns), y)
