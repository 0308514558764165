"""Compare fastadv with ridge and the lasso on the diabetes data, then time exact leave-one-out."""

import time
from typing import Any

import numpy as np
from scipy.stats import sem
from sklearn.datasets import load_diabetes
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from fastadv import TwoStageRegressorCV, cv_path
from fastadv.metrics import adversarial_mse

N_LABELED, N_TEST, N_SPLITS = 50, 142, 20
PENALTIES = np.geomspace(1e-2, 1e4, 50)
# The radius of each column, in its raw units: age, sex, body mass index, blood pressure and six blood tests.
THREAT = np.array([0, 0, 3, 15, 0, 0, 0, 0, 0, 0])
ATTACKS = {"no attack": 0, "bmi ±1, bp ±5": 1 / 3, "bmi ±3, bp ±15": 1}


def compute_test_errors(X: np.ndarray, y: np.ndarray, seed: int) -> dict[str, list[float]]:
    """Return each model's adversarial test MSE under each of ATTACKS, on the random split given by `seed`."""
    test, train = np.split(np.random.default_rng(seed).permutation(len(y)), [N_TEST])
    labeled = X[train[:N_LABELED]], y[train[:N_LABELED]]
    y_with_missing = np.where(np.arange(len(train)) < N_LABELED, y[train], np.nan)

    def compute_adversarial_mse(model: Any, epsilon: float) -> float:
        return adversarial_mse(model, X[test], y[test], epsilon, np.inf, threat=THREAT)

    scaler = FrozenEstimator(StandardScaler().fit(X[train]))
    drop_movable_columns = FunctionTransformer(lambda rows: rows[:, THREAT == 0])
    baselines = {
        "RidgeCV": make_pipeline(scaler, RidgeCV(PENALTIES)).fit(*labeled),
        "LassoCV": make_pipeline(scaler, LassoCV(max_iter=100_000)).fit(*labeled),
        "RidgeCV without bmi and bp": make_pipeline(scaler, drop_movable_columns, RidgeCV(PENALTIES)).fit(
            *labeled
        ),
    }
    errors = {
        name: [compute_adversarial_mse(model, epsilon) for epsilon in ATTACKS.values()]
        for name, model in baselines.items()
    }
    robust_models = [
        TwoStageRegressorCV(epsilon, threat=THREAT, norm=np.inf, standardize=True)
        for epsilon in ATTACKS.values()
    ]
    errors["TwoStageRegressorCV"] = [
        compute_adversarial_mse(model.fit(X[train], y_with_missing), model.epsilon) for model in robust_models
    ]
    return errors


def main() -> None:
    X, y = load_diabetes(return_X_y=True, scaled=False)
    splits = [compute_test_errors(X, y, seed) for seed in range(N_SPLITS)]
    print(f"Diabetes, {N_LABELED} of {len(y) - N_TEST} rows labeled. Body mass index and blood pressure")
    print("may be off, and TwoStageRegressorCV is given the radii.")
    print(f"Worst-case test MSE over {N_SPLITS} splits, ± its standard error:\n")
    print(f"{'':28}", *(f"{name:>17}" for name in ATTACKS), sep="")
    for name in splits[0]:
        columns = np.transpose([errors[name] for errors in splits])
        print(f"{name:28}", *(f"{column.mean():11.0f} ± {sem(column):3.0f}" for column in columns), sep="")

    print(f"\nLeave-one-out on all {len(y)} rows, {len(PENALTIES)} penalties:\n")
    print(f"{'':28}{'lowest loss':>16}{'time':>12}")
    standardized = StandardScaler().fit_transform(X)
    for method in ("exact", "refit"):
        start = time.perf_counter()
        loss = cv_path(standardized, y, PENALTIES, [0.5], method=method).loss.min()
        print(f"{f'method={method!r}':28}{loss:16.8f}{1000 * (time.perf_counter() - start):9.1f} ms")


if __name__ == "__main__":
    main()
