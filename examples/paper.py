"""Regenerate Figures 1-5 and Table 1 of Xing's paper. docs/paper.md discusses the results.

Usage: python examples/paper.py [output_directory]
"""

import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from sklearn.linear_model import Ridge, RidgeCV
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from fastadv import AdversarialRegressor, TwoStageRegressor, TwoStageRegressorCV, solve_shrinkage, theory
from fastadv.datasets import make_gaussian_regression
from fastadv.metrics import population_risk, robust_optimum
from fastadv.plot import RiskCurveDisplay

PAPER_MODEL: dict[str, Any] = {"covariance": "identity", "fit_intercept": False}

# Figures 1-4. d = n is omitted, because the mean risk without a penalty is infinite there.
DESCENT_ROWS, DESCENT_DRAWS, DESCENT_RADIUS = 100, 100, 0.3
DESCENT_FEATURES = np.array([10, 20, 30, 50, 70, 80, 90, 110, 125, 150, 200, 300, 500, 1000])
GAMMAS = np.geomspace(0.1, 10, 401)

# Figure 5 and Table 1.
N_ROWS, N_FEATURES, NOISE_VAR = 50, 200, 0.01
CURVE_DRAWS, TABLE_DRAWS = 30, 600
LAMS = np.geomspace(1e-3, 1e3, 61)
TABLE_RADII = (0.3, 0.5, 0.7)


def save_figure(ax: Axes, path: Path, **settings: Any) -> None:
    ax.set(**settings)
    plt.sca(ax)
    plt.savefig(path, dpi=90)
    plt.close()


def make_descent_settings(gamma: np.ndarray) -> dict[str, tuple[np.ndarray, float]]:
    """Return the penalty and the radius of each curve in Figures 3 and 4. ε = 0 gives ridge regression."""
    return {
        f"{method}, ε = {epsilon:g}, {penalty}": (lam, epsilon)
        for method, epsilon in (("Ridge", 0.0), ("Two stages", DESCENT_RADIUS))
        for penalty, lam in (("λ = 0", np.zeros_like(gamma)), ("best λ", theory.best_lam(gamma, epsilon)))
    }


def simulate_descent(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the excess risk of each method in Figures 1 and 3, of shape (values of γ, draws)."""
    settings = make_descent_settings(DESCENT_FEATURES / DESCENT_ROWS)
    excess: dict[str, np.ndarray] = defaultdict(lambda: np.empty((len(DESCENT_FEATURES), DESCENT_DRAWS)))
    for column, draw in tqdm(list(np.ndindex(len(DESCENT_FEATURES), DESCENT_DRAWS)), "Figures 1-4"):
        n_features = DESCENT_FEATURES[column]
        true_coef = rng.normal(scale=n_features**-0.5, size=n_features)
        X, y, _ = make_gaussian_regression(DESCENT_ROWS, n_features, true_coef=true_coef, random_state=rng)
        fits = {}
        for name, (lams, epsilon) in settings.items():
            model = TwoStageRegressor(epsilon, DESCENT_ROWS * lams[column], noise_var=1.0, **PAPER_MODEL)
            fits[name] = model.fit(X, y).coef_, epsilon
        ridgeless = TwoStageRegressor(DESCENT_RADIUS, 0.0, noise_var=1.0, **PAPER_MODEL).fit(X, y)
        adversarial = AdversarialRegressor(DESCENT_RADIUS, fit_intercept=False).fit(X, y)
        fits["Ridge"] = ridgeless.clean_coef_, DESCENT_RADIUS
        fits["Adversarial training"] = adversarial.coef_, DESCENT_RADIUS
        fits["Two stages"] = ridgeless.coef_, DESCENT_RADIUS
        for name, (coef, epsilon) in fits.items():
            optimal_risk = population_risk(robust_optimum(true_coef, epsilon), true_coef, epsilon)
            excess[name][column, draw] = population_risk(coef, true_coef, epsilon) - optimal_risk
    return excess


def draw_figures_1_to_4(output_directory: Path, rng: np.random.Generator) -> None:
    simulated = {
        name: (DESCENT_FEATURES / DESCENT_ROWS, risks) for name, risks in simulate_descent(rng).items()
    }
    methods = {name: simulated[name] for name in ("Ridge", "Adversarial training", "Two stages")}
    penalty_limits = {
        name: (GAMMAS, theory.two_stage(GAMMAS, lams, epsilon).excess_risk)
        for name, (lams, epsilon) in make_descent_settings(GAMMAS).items()
    }
    penalties = {name: simulated[name] for name in penalty_limits}
    displays = {
        "Figure 1: no penalty, simulation": RiskCurveDisplay(simulations=methods).plot(),
        "Figure 2: no penalty, theory over the simulation": RiskCurveDisplay.from_theory(
            GAMMAS, DESCENT_RADIUS, simulations=methods
        ),
        "Figure 3: the best penalty, simulation": RiskCurveDisplay(simulations=penalties).plot(),
        "Figure 4: the best penalty, theory over the simulation": RiskCurveDisplay(
            penalty_limits, penalties
        ).plot(),
    }
    for number, (title, display) in enumerate(displays.items(), 1):
        save_figure(display.ax_, output_directory / f"figure{number}.png", title=title, ylim=(0.06, 100))
        if display.limits:
            print_agreement(title, display)


def print_agreement(title: str, display: RiskCurveDisplay) -> None:
    print(f"\n{title}. Simulation over theory, at γ = {DESCENT_FEATURES / DESCENT_ROWS}")
    for name, (gammas, risks) in display.simulations.items():
        ratios = np.asarray(risks).mean(axis=1) / np.interp(
            np.asarray(gammas), *np.array(display.limits[name])
        )
        print(f"  {name:30}", *(f"{ratio:.2f}" for ratio in ratios))


def sample_wide_data(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    true_coef = np.full(N_FEATURES, N_FEATURES**-0.5)
    return make_gaussian_regression(
        N_ROWS, N_FEATURES, true_coef=true_coef, noise_var=NOISE_VAR, random_state=rng
    )


def compute_risk_curves(
    X: np.ndarray, y: np.ndarray, true_coef: np.ndarray, radii: tuple[float, ...]
) -> np.ndarray:
    """Return the two-stage population risk, of shape (radii, penalties). For Σ = I, θ = b/(1 + α)."""
    clean = (
        Ridge(N_ROWS * LAMS, fit_intercept=False, solver="svd").fit(X, np.tile(y[:, None], len(LAMS))).coef_
    )
    epsilons = np.array(radii)[:, None]
    robust = clean / (1 + solve_shrinkage(clean, epsilons, NOISE_VAR)[..., None])
    return population_risk(robust, true_coef, epsilons, NOISE_VAR)


def draw_figure_5(output_directory: Path, rng: np.random.Generator) -> None:
    radii, gamma = (0.0, *TABLE_RADII), N_FEATURES / N_ROWS
    simulated = np.mean(
        [compute_risk_curves(*sample_wide_data(rng), radii) for _ in range(CURVE_DRAWS)], axis=0
    )
    _, ax = plt.subplots(layout="constrained")
    print("\nFigure 5. The best λ, in the simulation and in the limit")
    for epsilon, risks in zip(radii, simulated, strict=True):
        lams = np.geomspace(LAMS[0], LAMS[-1], 400)
        limit = theory.two_stage(gamma, lams, epsilon, noise_var=NOISE_VAR)
        (line,) = ax.plot(lams, limit.risk, label=f"ε = {epsilon:g}")
        ax.plot(LAMS, risks, ".", color=line.get_color())
        ax.plot(LAMS[risks.argmin()], risks.min(), "*", color=line.get_color(), markersize=14, mec="black")
        best = theory.best_lam(gamma, epsilon, noise_var=NOISE_VAR)
        print(f"  ε = {epsilon:g}: {LAMS[risks.argmin()]:.3g}, {best:.3g}")
    ax.legend()
    title = "Figure 5: theory, simulation and its best penalty (star)"
    save_figure(
        ax,
        output_directory / "figure5.png",
        title=title,
        xscale="log",
        xlabel="λ = ridge_alpha / n",
        ylabel="Population risk",
    )


def evaluate_tuning_methods(
    X: np.ndarray, y: np.ndarray, true_coef: np.ndarray, epsilon: float, clean_penalty: float
) -> dict[str, float]:
    def fit_tuned(**options: Any) -> TwoStageRegressorCV:
        return TwoStageRegressorCV(epsilon, N_ROWS * LAMS, **options, **PAPER_MODEL).fit(X, y)

    exact = fit_tuned(noise_var=NOISE_VAR)
    models = {
        "λ by adversarial leave-one-out": exact,
        "the same, by the paper's shortcut": fit_tuned(noise_var=NOISE_VAR, method="shortcut"),
        "the same, with the default estimate of σ²": fit_tuned(),
        "λ by clean leave-one-out": TwoStageRegressor(
            epsilon, clean_penalty, noise_var=NOISE_VAR, **PAPER_MODEL
        ).fit(X, y),
    }
    risks = {
        name: population_risk(model.coef_, true_coef, epsilon, NOISE_VAR) for name, model in models.items()
    }
    return {"leave-one-out loss at the chosen λ": exact.best_loss_, **risks}


def print_table_1(rng: np.random.Generator) -> None:
    results: dict[str, np.ndarray] = defaultdict(lambda: np.empty((len(TABLE_RADII), TABLE_DRAWS)))
    for draw in tqdm(range(TABLE_DRAWS), "Table 1"):
        X, y, true_coef = sample_wide_data(rng)
        clean_penalty = RidgeCV(N_ROWS * LAMS, fit_intercept=False).fit(X, y).alpha_
        for column, epsilon in enumerate(TABLE_RADII):
            for name, value in evaluate_tuning_methods(X, y, true_coef, epsilon, clean_penalty).items():
                results[name][column, draw] = value
        results["best λ for each draw"][:, draw] = compute_risk_curves(X, y, true_coef, TABLE_RADII).min(
            axis=1
        )

    print("\nTable 1. Mean ± standard error\n\n| |", *(f"ε = {epsilon} |" for epsilon in TABLE_RADII))
    print("|---" * (1 + len(TABLE_RADII)) + "|")
    for name, values in results.items():
        std_errors = values.std(axis=1, ddof=1) / np.sqrt(TABLE_DRAWS)
        print(
            f"| {name} |",
            *(f"{a:.3f} ± {b:.3f} |" for a, b in zip(values.mean(axis=1), std_errors, strict=True)),
        )
    best = theory.best_lam(N_FEATURES / N_ROWS, TABLE_RADII, noise_var=NOISE_VAR)
    limits = theory.two_stage(N_FEATURES / N_ROWS, best, TABLE_RADII, noise_var=NOISE_VAR).risk
    print("| best λ in the limit (Theorem 1) |", *(f"{risk:.3f} |" for risk in limits))


def main(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    # At Table 1's larger radii the zero model is often optimal, and the paper fixes the grid of penalties.
    warnings.filterwarnings("ignore", "epsilon=|The best penalty")
    descent_rng, curve_rng, table_rng = np.random.default_rng(0).spawn(3)
    with threadpool_limits(1):  # the matrices are too small to gain from threads
        draw_figures_1_to_4(output_directory, descent_rng)
        draw_figure_5(output_directory, curve_rng)
        print_table_1(table_rng)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "docs" / "images")
