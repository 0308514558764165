import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from fastadv import (
    AdversarialClassifierCV,
    AdversarialRegressor,
    AdversarialRegressorCV,
    TwoStageRegressorCV,
    theory,
)
from fastadv.datasets import make_gaussian_regression
from fastadv.metrics import attack
from fastadv.plot import (
    AttackDisplay,
    CVCurveDisplay,
    RiskCurveDisplay,
    TradeoffDisplay,
    VulnerabilityDisplay,
)

X, y, _ = make_gaussian_regression(40, 6, n_unlabeled=10, signal_norm=3.0, random_state=0)
PENALTIES = [10.0, 0.1, 100.0, 1.0]


@pytest.fixture(autouse=True)
def render_and_close_figures():
    plt.switch_backend("agg")
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
    finally:
        plt.close("all")


def get_legend_labels(display):
    return [text.get_text() for text in display.ax_.get_legend().get_texts()]


def test_matplotlib_is_needed_only_to_draw():
    script = (
        "import sys; sys.modules['matplotlib'] = None; import fastadv.plot as p; p.RiskCurveDisplay().plot()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "ImportError: fastadv.plot needs matplotlib" in result.stderr


@pytest.mark.parametrize(
    ("options", "fit_options"),
    [
        ({}, {}),
        ({"threat": [1, 0, 2, 0, 0, 1], "norm": np.inf, "standardize": True}, {}),
        ({"threat": X[:2]}, {}),
        ({"covariance": "identity", "noise_var": 2.0, "fit_intercept": False, "cv": 4}, {}),
        ({}, {"sample_weight": np.linspace(1, 3, 50), "groups": np.arange(50) % 5}),
    ],
)
def test_cv_curve_matches_cv_loss(options, fit_options):
    model = TwoStageRegressorCV(0.3, PENALTIES, **options).fit(X, y, **fit_options)
    display = CVCurveDisplay.from_estimator(model, X, y, **fit_options)
    curve, marker_line = display.ax_.lines
    assert_array_equal(curve.get_xdata(), sorted(PENALTIES))
    assert_allclose(curve.get_ydata(), model.cv_loss_[np.argsort(model.ridge_alphas_)])
    assert marker_line.get_xdata()[0] == model.ridge_alpha_
    assert display.ax_.get_xscale() == "log"


def test_cv_curve_draws_its_band_and_a_zero_penalty():
    _, ax = plt.subplots()
    display = CVCurveDisplay([1.0, 0.0, 10.0], [2.0, 3.0, 4.0], [0.5, 0.25, 1.0]).plot(ax, color="red")
    assert display.ax_ is ax and display.figure_ is ax.figure
    corners = {tuple(vertex) for vertex in ax.collections[0].get_paths()[0].vertices}
    assert corners == {(0, 2.75), (0, 3.25), (1, 1.5), (1, 2.5), (10, 3), (10, 5)}
    assert (ax.get_xscale(), ax.get_xlim()[0], ax.lines[0].get_color()) == ("symlog", 0, "red")


@pytest.mark.parametrize(("chosen", "limits"), [(1.0, (0.05, 200)), (0.0, (0.05, 200)), (1e-9, (5e-10, 200))])
def test_cv_curve_crops_its_flat_ends(chosen, limits):
    penalties, loss = [0.0, 1e-9, 0.1, 1.0, 100.0, 1e9], [2.0, 2.0, 2.0, 1.0, 5.0, 5.0]
    assert_allclose(CVCurveDisplay(penalties, loss, np.ones(6), chosen).plot().ax_.get_xlim(), limits)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_automatic_cv_curve_covers_range_where_loss_changes(scale, noise):
    table, labels = scale * X, X.sum(axis=1) + noise * y
    model = TwoStageRegressorCV(0.01 * scale).fit(table, labels)
    display = CVCurveDisplay.from_estimator(model, table, labels)
    low, high = display.ax_.get_xlim()
    assert len(display.loss) >= 40 and 1e3 < high / low < 1e10
    assert display.loss.min() == pytest.approx(model.best_loss_, rel=0.02)
    assert display.loss[-1] == pytest.approx(np.nanvar(labels) * (40 / 39) ** 2, rel=0.03)


@pytest.mark.parametrize("display", [CVCurveDisplay, TradeoffDisplay])
def test_pipeline_display_matches_last_step(display):
    model = make_pipeline(StandardScaler(), TwoStageRegressorCV(0.3)).fit(5 * X, y)
    pipeline_display, estimator_display = (
        display.from_estimator(model, 5 * X, y),
        display.from_estimator(model[-1], model[0].transform(5 * X), y),
    )
    assert_array_equal(
        pipeline_display.ax_.lines[0].get_xydata(), estimator_display.ax_.lines[0].get_xydata()
    )


def test_cv_curves_of_a_search_over_training_radii():
    targets = np.column_stack([y, 3 * y + 5 * X[:, 0]])
    model = AdversarialRegressorCV(0.3, PENALTIES, train_epsilons=[0.0, 0.3]).fit(X, targets)
    display = CVCurveDisplay.from_estimator(model, target=1)
    *curves, marker_line = display.ax_.lines
    assert_array_equal([curve.get_ydata() for curve in curves], model.cv_loss_[1, np.argsort(PENALTIES)].T)
    assert marker_line.get_xdata()[0] == model.ridge_alpha_[1]
    assert f"Trained for ε = {model.train_epsilon_[1]:g} ± standard error" in get_legend_labels(display)


def test_cv_curves_of_a_classifier_in_a_pipeline():
    search = AdversarialClassifierCV(0.3, PENALTIES, train_epsilons=[0.0, 0.3])
    display = CVCurveDisplay.from_estimator(make_pipeline(StandardScaler(), search).fit(X[:40], y[:40] > 0))
    assert min(curve.get_ydata().min() for curve in display.ax_.lines[:2]) == search.best_loss_
    assert "log-loss" in display.ax_.get_ylabel()


@pytest.mark.parametrize("norm", [2, np.inf])
def test_tradeoff_extends_until_threat_coefficients_are_zero(norm):
    options = {"threat": [0.1, 0, 0.2, 0, 0, 0], "norm": norm, "standardize": True}
    display = TradeoffDisplay.from_estimator(TwoStageRegressorCV(**options).fit(X, y), X, y)
    immune = TwoStageRegressorCV(display.epsilons[-1], **options).fit(X, y)
    assert_allclose(immune.coef_[[0, 2]], 0, atol=1e-12)
    assert_allclose([display.clean_loss[-1], display.adversarial_loss[-1]], immune.best_loss_, rtol=0.01)


def test_tradeoff_tunes_each_radius():
    display = TradeoffDisplay.from_estimator(TwoStageRegressorCV(0.2, PENALTIES).fit(X, y), X, y, [0.5, 0.0])
    models = [TwoStageRegressorCV(epsilon, PENALTIES).fit(X, y) for epsilon in (0.0, 0.5)]
    attacked, clean, marker_line = display.ax_.lines
    assert_allclose(attacked.get_ydata(), [model.best_loss_ for model in models])
    assert_allclose(clean.get_ydata(), [model.clean_loss_ for model in models])
    assert clean.get_ydata()[0] == pytest.approx(-RidgeCV(PENALTIES).fit(X[:40], y[:40]).best_score_)
    assert marker_line.get_xdata()[0] == 0.2


@pytest.mark.parametrize("epsilon", [0.0, 0.001, "auto"])
def test_tradeoff_extends_to_constant_model(epsilon):
    model = TwoStageRegressorCV(epsilon).fit(X, y)
    display = TradeoffDisplay.from_estimator(model, X, y)
    radii, attacked = display.epsilons, display.adversarial_loss
    assert radii[0] == 0 and attacked[radii == model.epsilon_] == pytest.approx(model.best_loss_, rel=0.01)
    constant = np.nanvar(y) * (40 / 39) ** 2
    assert_allclose([attacked[-1], display.clean_loss[-1]], constant, rtol=0.02)
    assert attacked[len(radii) // 2] < 0.9 * constant


@pytest.mark.parametrize("display", [CVCurveDisplay, TradeoffDisplay])
@pytest.mark.parametrize("penalties", [PENALTIES, None])
def test_target_selects_one_of_several_targets(display, penalties):
    targets = np.column_stack([y, 3 * y + 5 * X[:, 0]])
    model, single_target_model = (
        TwoStageRegressorCV(0.3, penalties).fit(X, labels) for labels in (targets, targets[:, 1])
    )
    chosen, expected = (
        display.from_estimator(model, X, targets, target=1),
        display.from_estimator(single_target_model, X, targets[:, 1]),
    )
    for line, expected_line in zip(chosen.ax_.lines, expected.ax_.lines, strict=True):
        assert_allclose(line.get_xydata(), expected_line.get_xydata())
    for target, message in ((None, "choose one"), (2, "below 2"), (-1, "target must be")):
        with pytest.raises(ValueError, match=message):
            display.from_estimator(model, X, targets, target=target)


@pytest.mark.parametrize("display", [CVCurveDisplay, TradeoffDisplay])
def test_tuning_displays_require_fitted_cv_estimator(display):
    with pytest.raises(NotFittedError):
        display.from_estimator(TwoStageRegressorCV(), X, y)
    with pytest.raises(ValueError, match="must be a TwoStageRegressorCV, got Ridge"):
        display.from_estimator(Ridge().fit(X[:40], y[:40]), X, y)
    with pytest.raises(ValueError, match="Pass the X and y"):
        display.from_estimator(TwoStageRegressorCV().fit(X, y), None, None)


@pytest.mark.parametrize(("norm", "dual"), [(2, 2), (np.inf, 1)])
def test_attack_curves_match_closed_form(norm, dual):
    models = {f"penalty {penalty}": Ridge(penalty).fit(X[:40], y[:40]) for penalty in (1, 50)}
    display = AttackDisplay.from_estimators(models, X, y, [0.4, 0.0], norm=norm)
    assert get_legend_labels(display) == list(models)
    for line, model in zip(display.ax_.lines, models.values(), strict=True):
        errors, dual_norm = np.abs(y - model.predict(X))[:40], np.linalg.norm(model.coef_, dual)
        assert_allclose(
            line.get_xydata(), [[radius, np.mean((errors + radius * dual_norm) ** 2)] for radius in (0, 0.4)]
        )
    with pytest.raises(ValueError, match="estimators must be a dict"):
        AttackDisplay.from_estimators(list(models.values()), X, y, [0.1])


def test_attack_curves_of_classifiers_under_a_threat():
    rows, labels, threat_options = X[:40], y[:40] > 0, {"norm": np.inf, "threat": [1, 0, 2, 0, 0, 1]}
    model = LogisticRegression().fit(rows, labels)
    display = AttackDisplay.from_estimators({"Logistic": model}, rows, labels, [0, 0.3], **threat_options)
    expected = [
        model.score(attack(model, rows, labels, radius, **threat_options), labels) for radius in (0, 0.3)
    ]
    assert_array_equal(display.ax_.lines[0].get_ydata(), expected)
    assert display.ax_.get_ylabel() == "Accuracy under attack"
    with pytest.raises(ValueError, match="mixes classifiers and regressors"):
        AttackDisplay.from_estimators({"a": model, "b": Ridge().fit(rows, labels)}, rows, labels, [0.1])


def get_bar_widths(display):
    names = [label.get_text() for label in display.ax_.get_yticklabels()]
    return dict(zip(names, [bar.get_width() for bar in display.ax_.patches], strict=True))


def test_vulnerability_bars_are_named_and_sorted():
    frame = pd.DataFrame(X[:40], columns=list("abcdef"))
    model = Ridge().fit(frame, y[:40])
    model.coef_ = np.array([1.0, -2, 3, 0, 5, 6])
    for options, expected in [
        ({"threat": {"a": 1, "b": 2, "d": 1}, "norm": np.inf}, {"b": 4, "a": 1, "d": 0}),
        ({"epsilon": 1, "norm": np.inf, "max_bars": 3}, {"f": 6, "e": 5, "c": 3}),
        ({"threat": pd.DataFrame({"a": [3, 0], "b": [0, 2]}, ["tilt", "gain"])}, {"gain": 3.2, "tilt": 1.8}),
        ({"threat": np.eye(6)[:1]}, {"Direction 0": 1}),
    ]:
        bar_widths = get_bar_widths(VulnerabilityDisplay.from_estimator(model, frame, **options))
        assert list(bar_widths) == list(expected) and bar_widths == pytest.approx(expected)
    assert get_legend_labels(VulnerabilityDisplay([1, 4, 2], "abc", 1).plot()) == ["Total 7\n(3 in 2 more)"]


def test_vulnerability_of_one_of_several_targets():
    model = Ridge().fit(X[:, :2], X[:, 2:4])
    bar_widths = get_bar_widths(VulnerabilityDisplay.from_estimator(model, X[:, :2], 1, np.inf, target=1))
    assert bar_widths == pytest.approx({"x0": abs(model.coef_[1, 0]), "x1": abs(model.coef_[1, 1])})
    with pytest.raises(ValueError, match="2 targets: choose one"):
        VulnerabilityDisplay.from_estimator(model, X[:, :2], 1)


def test_risk_curves_pair_theory_with_simulation():
    simulations = {"Two stages": ([0.5, 2.0], [[1.0, 3.0], [2.0, 2.0]]), "Other": ([3.0], [[1.5]])}
    display = RiskCurveDisplay.from_theory([2.0, 1.0, 0.5], 0.3, noise_var=2.0, simulations=simulations)
    assert get_legend_labels(display) == ["Ridge", "Adversarial training", "Two stages", "Other"]
    line, (points, _, (error_bars,)) = display.ax_.lines[2], display.ax_.containers[0]
    assert_array_equal(
        line.get_ydata(), theory.two_stage([0.5, 1.0, 2.0], 0.0, 0.3, noise_var=2.0).excess_risk
    )
    assert points.get_color() == line.get_color()
    assert_allclose(error_bars.get_segments(), [[[0.5, 1], [0.5, 3]], [[2, 2], [2, 2]]])
    with pytest.raises(ValueError, match=r"shape \(gammas, draws\)"):
        RiskCurveDisplay(simulations={"Flat": ([1.0, 2.0], [1.0, 2.0])}).plot()


def test_labels_are_not_parsed_as_mathtext():
    names = ["price_$ per_m_$", "_hidden", r"$\nonsense$"]
    frame = pd.DataFrame(X[:40, :3], columns=names)
    model = Ridge().fit(frame, y[:40])
    bar_display = VulnerabilityDisplay.from_estimator(model, frame, 1)
    curves = AttackDisplay.from_estimators(dict.fromkeys(names, model), frame, y[:40], [0, 1])
    risks = RiskCurveDisplay(simulations={name: ([1.0], [[1.0, 2.0]]) for name in names}).plot()
    for display in (bar_display, curves, risks):
        display.figure_.canvas.draw()
    assert (
        sorted(get_bar_widths(bar_display))
        == sorted(get_legend_labels(curves))
        == sorted(get_legend_labels(risks))
        == sorted(names)
    )


@pytest.mark.parametrize("cls", [TwoStageRegressorCV, AdversarialRegressor])
def test_immune_model_has_zero_bars(cls):
    directions = 50 * np.random.default_rng(0).normal(size=(2, 6))
    model = cls(threat=directions).fit(X, y)
    display = VulnerabilityDisplay.from_estimator(model, X, threat=directions)
    assert set(get_bar_widths(display).values()) == {0} and get_legend_labels(display) == [
        "Total 0: the model is immune"
    ]


def test_vulnerability_axis_label_names_unit():
    labels = X[:, 0] > np.median(X[:, 0])
    for model, unit in [
        (Ridge(), "y's units"),
        (LogisticRegression(), "log-odds"),
        (LinearSVC(), "decision"),
    ]:
        assert unit in VulnerabilityDisplay.from_estimator(model.fit(X, labels), X, 1).ax_.get_xlabel()
