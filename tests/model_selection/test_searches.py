"""The searches for the penalty and the radius, on loss curves with known minima."""

from functools import partial

import numpy as np
import pytest

from fastadv._model_selection.penalty_search import (
    FAILED_SCORE,
    STEPS_PER_DECADE,
    CVScore,
    PenaltyGrid,
    PenaltySearch,
    search_penalty,
    select_candidates,
)
from fastadv._model_selection.radius_search import RadiusSearch

SPECTRUM = np.array([1e-3, 1e5])
STD_ERROR = 0.01


def run_search(curve):
    """Search a ``curve`` that maps the base-10 logarithm of the penalty to the loss."""

    def score_penalties(penalties):
        losses = curve(np.log10(penalties))
        return [CVScore(loss, STD_ERROR, loss) if np.isfinite(loss) else FAILED_SCORE for loss in losses]

    return search_penalty(score_penalties, SPECTRUM)


def make_gaussian_dip(center, width, depth):
    return lambda x: -depth * np.exp(-(((x - center) / width) ** 2))


@pytest.mark.parametrize("center", np.linspace(-3.3, 5.4, 14))
@pytest.mark.parametrize("curvature", [0.01, 0.3])
def test_parabola_is_minimized_in_few_evaluations(center, curvature):
    result = run_search(lambda x: 1 + curvature * (x - center) ** 2)
    assert result.best_scores[0, 0] < 1 + 0.1 * STD_ERROR
    assert len(result.indices) <= len(result.grid.scan_indices) + 9


@pytest.mark.parametrize(("deep", "shallow"), [(-2.3, 3), (4.4, 0), (0.6, -3)])
def test_lower_of_two_minima_is_selected(deep, shallow):
    result = run_search(
        lambda x: 2 + make_gaussian_dip(deep, 1, 1)(x) + make_gaussian_dip(shallow, 1, 0.7)(x)
    )
    assert result.best_scores[0, 0] < 1 + 0.1 * STD_ERROR


def test_narrow_minimum_between_scan_points_is_found():
    result = run_search(lambda x: 3 + make_gaussian_dip(-1.7, 0.4, 2)(x) + make_gaussian_dip(3, 1, 1.5)(x))
    assert result.best_scores[0, 0] < 1 + STD_ERROR


@pytest.mark.parametrize("center", [-12, -7.5, 9, 14.2])
def test_minimum_beyond_spectrum_is_found(center):
    result = run_search(lambda x: 1 + 0.02 * (x - center) ** 2)
    assert result.best_scores[0, 0] < 1 + 0.1 * STD_ERROR


@pytest.mark.parametrize("side", [-1, 1])
def test_decreasing_curve_is_followed_to_its_asymptote(side):
    result = run_search(lambda x: 1 + 1 / (1 + 10 ** (side * (x - 1) - 6)))
    assert result.best_scores[0, 0] < 1 + 0.1 * STD_ERROR


def test_constant_curve_selects_smallest_penalty_in_one_round():
    result = run_search(np.ones_like)
    assert result.indices.tolist() == result.grid.scan_indices.tolist()
    assert result.best_indices[0] == result.indices[0]


def test_failed_penalty_is_skipped():
    result = run_search(lambda x: np.where(x < -1.4, np.inf, 3 + x))
    assert -1.4 <= np.log10(result.best_penalties[0]) < -1.4 + 1 / STEPS_PER_DECADE


def test_tolerance_uses_smallest_neighboring_std_error():
    # As on a table where one row's loss, and with it the standard error, falls as the penalty rises.
    def get_pending_indices(last_error):
        search = PenaltySearch(PenaltyGrid.from_spectrum(SPECTRUM), 1)
        scores = np.array([(9839, 93, 0), (9832, 81, 0), (9842, last_error, 0)])
        search.record(np.zeros(3, int), np.array([208, 216, 232]), scores)
        return search.propose()[1].tolist()

    assert get_pending_indices(10) == [212, 224]
    assert get_pending_indices(80) == []


def test_select_candidates_keeps_minima_within_one_std_error():
    indices = np.arange(160, 272, STEPS_PER_DECADE)
    scores = np.array([(loss, 0.1, 0) for loss in (1.5, 1.7, 1.05, 1.6, 1.0, 1.2, 1.9)])
    # The second search has the reversed curve.
    searches, selected = select_candidates(
        np.repeat([0, 1], 7), np.tile(indices, 2), np.vstack([scores, scores[::-1]])
    )
    assert selected[searches == 0].tolist() == [192, 216, 224, 232]
    assert selected[searches == 1].tolist() == [184, 192, 200, 224]


def test_simultaneous_penalty_searches_equal_separate_ones():
    centers = np.linspace(-12, 14, 27)
    grid = PenaltyGrid.from_spectrum(SPECTRUM)

    def compute_losses(searches, exponents):
        return 1 + 0.02 * (exponents - centers[searches]) ** 2

    def score_points(searches, indices):
        losses = compute_losses(searches, np.log10(grid.penalties[indices]))
        return np.column_stack([losses, np.full(len(losses), STD_ERROR), losses])

    joint = PenaltySearch(grid, len(centers))
    searches, indices = np.meshgrid(np.arange(len(centers)), grid.scan_indices)
    joint.run(searches.ravel(), indices.ravel(), score_points)
    curves, _ = joint.get_curves()
    for number, curve in enumerate(curves):
        separate = run_search(partial(compute_losses, number))
        assert np.unique(curve).tolist() == separate.indices.tolist()
        assert joint.best_indices[number] == separate.best_indices[0]


@pytest.mark.parametrize(("losses", "improves"), [([1, 2, 0.9, 3], True), ([1, 2, 1, 0.5], False)])
def test_given_grid_is_probed_beyond_its_best_edge(losses, improves):
    grid = PenaltyGrid.from_values(np.array([1.0, 10.0]), SPECTRUM)
    search = PenaltySearch(grid, 1)
    scores = np.array([(loss, STD_ERROR, loss) for loss in losses])
    search.record(np.zeros(4, int), grid.scan_indices, scores)
    assert search.best_penalties.tolist() == [1] and not search.propose()[0].size
    assert search.improves_beyond_grid.tolist() == [improves]


COSTS = {
    "square": lambda radius: radius**2,
    "linear": lambda radius: radius,
    "root": lambda radius: radius**0.3,
    "step": lambda radius: float(radius > 0.0123),
    "initially negative": lambda radius: radius**2 - 0.1 * radius,
}


def run_radius_search(cost, budget, initial_radius, is_sequential=False):
    """Return the selected radius, and the number of radii in each round."""
    round_sizes = []

    def compute_costs(_, radii):
        round_sizes.append(len(radii))
        return np.array([cost(radius) for radius in radii])

    search = RadiusSearch(np.ones(1), 1e6, np.array([budget]), is_sequential)
    return search.run(np.array([initial_radius]), compute_costs).item(), round_sizes


@pytest.mark.parametrize("initial_radius", [1, 0.01, 0])
@pytest.mark.parametrize("budget", [0.5, 0.03])
@pytest.mark.parametrize("name", COSTS)
def test_largest_feasible_radius_is_selected(name, budget, initial_radius):
    cost = COSTS[name]
    radius, round_sizes = run_radius_search(cost, budget, initial_radius)
    assert cost(radius) <= budget < cost(1.04 * radius)
    assert len(round_sizes) <= (16 if name in ("step", "initially negative") else 8)


@pytest.mark.parametrize("budget", [0.5, 0.03])
@pytest.mark.parametrize("name", COSTS)
def test_sequential_search_selects_largest_feasible_radius(name, budget):
    cost = COSTS[name]
    radius, round_sizes = run_radius_search(cost, budget, 0.1, is_sequential=True)
    assert cost(radius) <= budget < cost(1.04 * radius)
    assert set(round_sizes) == {1}


@pytest.mark.parametrize("power", [0.3, 0.6, 1, 2])
def test_sequential_search_converges_quickly_on_power_laws(power):
    radius, round_sizes = run_radius_search(lambda x: x**power, 0.001**power, 0.1, is_sequential=True)
    assert radius <= 0.001 < 1.04 * radius
    assert len(round_sizes) <= 4


@pytest.mark.parametrize(("cost", "expected"), [(0.0, 1.0), (1.0, 0.0)])
def test_radius_can_be_either_bound(cost, expected):
    assert run_radius_search(lambda _: cost, 0.5, 0.1)[0] == expected


@pytest.mark.parametrize("is_sequential", [False, True])
def test_simultaneous_radius_searches_equal_separate_ones(is_sequential):
    costs = [*COSTS.values(), lambda _: 0.0]
    max_radii = np.array([1.0] * len(COSTS) + [0.0])

    def compute_costs(searches, radii):
        return np.array([costs[number](radius) for number, radius in zip(searches, radii, strict=True)])

    search = RadiusSearch(max_radii, 1e6, np.full(len(costs), 0.03), is_sequential)
    expected = [run_radius_search(cost, 0.03, 0.1, is_sequential)[0] for cost in COSTS.values()]
    assert search.run(0.1 * max_radii, compute_costs) == pytest.approx([*expected, 0], rel=1e-12)
