"""Classify handwritten digits from 100 labels, when every pixel may be changed. See docs/digits.md.

The data are scikit-learn's copy of E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten Digits.

Usage: python examples/digits.py [output_directory]
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

from fastadv import AdversarialClassifierCV, PseudoLabelClassifier
from fastadv.metrics import attack, robust_accuracy
from fastadv.plot import AttackDisplay

N_LABELED, N_SPLITS, RADIUS = 100, 10, 0.1
DIGIT_PAIRS = [(3, 8), (4, 9), (1, 7)]
LOGISTIC, ADVERSARIAL, PSEUDO_LABEL = "Logistic regression", "Adversarial training", "With unlabeled"


class Split(NamedTuple):
    X: np.ndarray  # the labeled rows come first
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def make_split(X: np.ndarray, y: np.ndarray, seed: int) -> Split:
    X, X_test, y, y_test = train_test_split(X, y, test_size=1 / 3, stratify=y, random_state=seed)
    labeled, unlabeled, labels, _ = train_test_split(
        X, y, train_size=N_LABELED, stratify=y, random_state=seed
    )
    return Split(
        np.vstack([labeled, unlabeled]), np.append(labels, np.full(len(unlabeled), np.nan)), X_test, y_test
    )


def fit_models(split: Split) -> dict[str, Any]:
    """Fit the three classifiers. Only PseudoLabelClassifier uses the rows whose label is NaN."""
    models = {
        LOGISTIC: AdversarialClassifierCV(0.0),
        ADVERSARIAL: AdversarialClassifierCV(RADIUS, norm=np.inf),
        PSEUDO_LABEL: PseudoLabelClassifier(RADIUS, norm=np.inf),
    }
    return {name: model.fit(split.X, split.y) for name, model in models.items()}


def print_table(splits: list[Split], fits: list[dict[str, Any]]) -> None:
    print(f"\nDigits, {N_LABELED} labels. Test accuracy in percent over {N_SPLITS} splits:\n")
    print(f"{'':24}{'clean':>14}{f'robust at {RADIUS}':>20}")
    for name in fits[0]:
        percent = 100 * np.array(
            [
                [robust_accuracy(models[name], *split[2:], radius, np.inf) for radius in (0, RADIUS)]
                for models, split in zip(fits, splits, strict=True)
            ]
        )
        std_errors = percent.std(0, ddof=1) / np.sqrt(N_SPLITS)
        clean, robust = map("{:.1f} ± {:.1f}".format, percent.mean(0), std_errors, strict=True)
        print(f"{name:24}{clean:>14}{robust:>20}")


def print_two_class_gains(X: np.ndarray, y: np.ndarray) -> None:
    tasks = {f"Digits {a} and {b}": (X[np.isin(y, (a, b))], y[np.isin(y, (a, b))]) for a, b in DIGIT_PAIRS}
    cancer, diagnosis = load_breast_cancer(return_X_y=True)
    tasks["Breast cancer"] = cancer / cancer.std(0), diagnosis
    print("\nPoints of robust accuracy that the unlabeled rows add with two classes:\n")
    for name, task in tasks.items():
        gains = []
        for split in (make_split(*task, seed) for seed in range(N_SPLITS)):
            models = fit_models(split)
            labeled_only, with_unlabeled = (
                robust_accuracy(models[key], *split[2:], RADIUS, np.inf)
                for key in (ADVERSARIAL, PSEUDO_LABEL)
            )
            gains.append(100 * (with_unlabeled - labeled_only))
        print(f"{name:24}{np.mean(gains):8.1f} ± {np.std(gains, ddof=1) / np.sqrt(N_SPLITS):.1f}")


def draw_figure(split: Split, models: dict[str, Any], path: Path) -> None:
    """Draw the first test image of each class under each model's attack, and the robust accuracy curves."""
    figure = plt.figure(figsize=(12, 4.4), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[1.8, 1])
    first = np.unique(split.y_test, return_index=True)[1]
    X, y = split.X_test[first], split.y_test[first]
    rows = {"Clean": (X, y)}
    for name, model in models.items():
        attacked = attack(model, X, y, RADIUS, np.inf)
        rows[name] = attacked, model.predict(attacked)
    for axes, (name, (images, labels)) in zip(left.subplots(len(rows), len(y)), rows.items(), strict=True):
        axes[0].set_ylabel(name.replace(" ", "\n", 1), rotation=0, ha="right", va="center")
        for ax, image, label, truth in zip(axes, images, labels, y, strict=True):
            ax.imshow(image.reshape(8, 8), cmap="gray_r", vmin=-RADIUS, vmax=1 + RADIUS)
            ax.set(xticks=[], yticks=[])
            ax.set_title(f"{label:.0f}" + " ✗" * bool(label != truth), color="k" if label == truth else "C3")
    left.suptitle(f"Each model's worst attack at ε = {RADIUS}, and what it then predicts")
    radii, ax = np.linspace(0, 2.5 * RADIUS, 26), right.subplots()
    AttackDisplay.from_estimators(models, split.X_test, split.y_test, radii, norm=np.inf, ax=ax)
    ax.axvline(RADIUS, color="0.6", linewidth=1)
    figure.savefig(path, dpi=90)


def main(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    X, y = load_digits(return_X_y=True)
    X = X / 16
    splits = [make_split(X, y, seed) for seed in range(N_SPLITS)]
    fits = [fit_models(split) for split in tqdm(splits, "splits")]
    print_table(splits, fits)
    print_two_class_gains(X, y)
    draw_figure(splits[0], fits[0], output_directory / "digits.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "docs" / "images")
