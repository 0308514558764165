"""The joint search for a penalty and a training radius, for models that are refitted in each fold.

A candidate is a (penalty, training radius) pair. ``FoldScorer`` computes the candidates' held-out losses, and
``search_penalty_and_radius`` decides which candidates to score.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastadv._backend.parallel import ParallelExecutor, raise_if_cancelled
from fastadv._data.rows import InMemoryRows
from fastadv._model_selection.loss_accumulator import LossAccumulator
from fastadv._model_selection.penalty_search import FAILED_SCORE, TIE_RTOL, CVScore, search_penalty
from fastadv._model_selection.splits import Splits
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# A penalty and a training radius.
type PenaltyRadiusPair = tuple[float, float]

# A pass stores a loss sum for each candidate and cluster, up to this many entries: 128 MB.
_MAX_PASS_ENTRIES = 1 << 24
# Folds are cached between passes if their entries of X, times the model's outputs, are at most this: 256 MB.
_MAX_CACHE_ENTRIES = 1 << 25
# While the loss decreases at an end of the radius grid, the grid is extended by this factor.
_RADIUS_FACTOR = 2
# The maximum number of such extensions, which together span a factor of a million.
_MAX_NEW_RADII = 20
# A change in loss is negligible if it is below both of these fractions, of the standard error and of the
# loss. The folds are solved to a loose tolerance, so smaller fractions would be within their error.
_STD_ERROR_RTOL = 0.1
_LOSS_RTOL = 5e-3


class Certificate(Protocol):
    """A model's relative duality gap, and the solver's iteration count."""

    @property
    def gap(self) -> float: ...

    @property
    def n_iter(self) -> int: ...


class Solver[Model: Certificate](Protocol):
    """Trains regressors or classifiers on one set of rows. Each solution warm-starts the next."""

    def solve(self, penalty: float, radius: float) -> Model: ...

    def get_tolerance(self, radius: float) -> float:
        """Return the relative duality gap at which the solver stops for ``radius``."""
        ...


class ConvergenceFailure(NamedTuple):
    """A fit whose duality gap ended above ``tol``. Instances are ordered by that gap."""

    gap: float
    tol: float
    n_iter: int
    penalty: float
    radius: float


def solve_candidate[Model: Certificate](
    solver: Solver[Model], candidate: PenaltyRadiusPair
) -> tuple[Model, ConvergenceFailure | None]:
    """Return the model for ``candidate``, and its convergence failure or None."""
    penalty, radius = candidate
    model = solver.solve(penalty, radius)
    tol = solver.get_tolerance(radius)
    if model.gap <= tol:
        return model, None
    return model, ConvergenceFailure(model.gap, tol, model.n_iter, penalty, radius)


class RowScores(NamedTuple):
    """One model's results on some test rows. Each array has a first axis of rows."""

    losses: Vector  # under attack
    clean_losses: Vector
    predictions: Array  # at the unmoved rows: a regressor's predictions, or a classifier's probabilities


# A fold's solver, and a function that scores one of its models on the fold's test rows. An optional second
# argument overrides the radius of the attack.
type PreparedFold = tuple[Solver[Any], Callable[..., RowScores]]
# Maps a fold's training and test row indices to the prepared fold.
type PrepareFold = Callable[[Indices, Indices], PreparedFold]


@dataclass(frozen=True)
class GridLosses:
    """The mean held-out loss, its standard error and the clean loss, each (n_penalties, n_radii)."""

    penalties: Vector
    radii: Vector
    loss: Matrix
    std_error: Matrix
    clean_loss: Matrix

    @property
    def best_index(self) -> tuple[int, int]:
        """The row and column of least loss. Ties go to the smallest radius, then to the smallest penalty."""
        rows, columns = np.nonzero(self.loss <= (1 + TIE_RTOL) * self.loss.min())
        first = np.lexsort((self.penalties[rows], self.radii[columns]))[0]
        return int(rows[first]), int(columns[first])

    @property
    def best_candidate(self) -> PenaltyRadiusPair:
        row, column = self.best_index
        return float(self.penalties[row]), float(self.radii[column])

    def get_score(self, row: int, column: int) -> CVScore:
        return CVScore(*(float(table[row, column]) for table in (self.loss, self.std_error, self.clean_loss)))

    def select_penalties(self, is_kept: Mask) -> GridLosses:
        tables = self.loss[is_kept], self.std_error[is_kept], self.clean_loss[is_kept]
        return GridLosses(self.penalties[is_kept], self.radii, *tables)


def _iter_candidates(penalties: Vector, radii: Vector) -> Iterator[PenaltyRadiusPair]:
    """Yield the grid in serpentine order for warm starts, from the largest penalty and radius."""
    ordered_radii = np.unique(radii)[::-1].tolist()
    for penalty in np.unique(penalties)[::-1].tolist():
        for radius in ordered_radii:
            yield penalty, radius
        ordered_radii.reverse()


class _FoldLosses(NamedTuple):
    """The weighted loss sums of one fold."""

    clusters: Indices
    cluster_weights: Vector
    cluster_losses: Matrix  # (n_candidates, n_clusters), under attack
    clean_loss_sum: Vector  # (n_candidates,)
    convergence_failures: list[ConvergenceFailure]


class FoldScorer:
    """The driver of held-out losses that refits a whole estimator, or pipeline, in each fold.

    ``prepare`` receives all training rows of a fold, and its labeled test rows of positive weight. Standard
    errors are over the ``groups``, which are indices from 0, or else over the rows. ``workers`` process one
    fold each. A solver's memory grows with ``n_outputs``, the number of rows of its coefficient matrix.

    A search makes several passes, and scores are cached between them. So are the prepared folds if they fit
    in memory together, and their solvers then start from their last solutions.
    """

    def __init__(
        self,
        prepare: PrepareFold,
        rows: InMemoryRows,
        splits: Splits,
        groups: Indices | None,
        workers: ParallelExecutor,
        n_outputs: int = 1,
    ) -> None:
        n_rows, n_features = rows.shape
        self.prepare = prepare
        self.workers = workers
        self.splits = splits
        self.weight = np.ones(n_rows) if rows.weight is None else rows.weight
        self.is_counted = rows.get_label_mask()[:, 0] & (self.weight > 0)
        counted_tests = (test[self.is_counted[test]] for test in splits.tests)
        self.test_sets = {fold: test for fold, test in enumerate(counted_tests) if len(test)}
        if not self.test_sets:
            raise ValueError("cv holds out no labeled row of positive weight.")
        self.cluster_indices = np.arange(n_rows) if groups is None else groups
        self.n_clusters = int(self.cluster_indices.max()) + 1
        self.scores: dict[PenaltyRadiusPair, CVScore] = {}
        self.convergence_failures: dict[PenaltyRadiusPair, ConvergenceFailure] = {}  # the worst of any fold
        fold_entries = n_outputs * n_features * max(n_rows, n_outputs)
        self.uses_cache = len(self.test_sets) * fold_entries <= _MAX_CACHE_ENTRIES
        self.cache: dict[int, PreparedFold] = {}

    def evaluate_grid(self, penalties: Vector, radii: Vector, *, may_fail: bool = False) -> GridLosses:
        """Score every pair. With ``may_fail``, a numerical failure gives an infinite loss and no error."""
        missing = [pair for pair in _iter_candidates(penalties, radii) if pair not in self.scores]
        batch_size = max(1, _MAX_PASS_ENTRIES // self.n_clusters)
        for start in range(0, len(missing), batch_size):
            self._run_pass(missing[start : start + batch_size], may_fail)
        table = np.array([[self.scores[penalty, radius] for radius in radii] for penalty in penalties])
        return GridLosses(penalties, radii, *table.transpose(2, 0, 1).copy())

    def iter_models(
        self, penalties: Vector, radii: Vector
    ) -> Iterator[tuple[Indices, PenaltyRadiusPair, Callable[..., RowScores]]]:
        """Fit each fold at each distinct pair, and yield its test rows, the pair and a scoring function.

        The function takes the radius of the attack, and scores that model on those rows.
        """
        for fold, test in self.test_sets.items():
            solver, score_rows = self._get_prepared_fold(fold)
            for candidate in _iter_candidates(penalties, radii):
                yield test, candidate, partial(score_rows, solver.solve(*candidate))

    def _run_pass(self, candidates: list[PenaltyRadiusPair], may_fail: bool) -> None:
        cluster_losses = np.zeros((len(candidates), self.n_clusters))
        clean_loss_sum = np.zeros(len(candidates))
        cluster_weights = np.zeros(self.n_clusters)
        score_fold = partial(self._score_fold, candidates, may_fail)
        for fold in self.workers.map(score_fold, list(self.test_sets), "folds"):
            cluster_losses[:, fold.clusters] += fold.cluster_losses
            clean_loss_sum += fold.clean_loss_sum
            cluster_weights[fold.clusters] += fold.cluster_weights
            for failure in fold.convergence_failures:
                pair = failure.penalty, failure.radius
                self.convergence_failures[pair] = max(failure, self.convergence_failures.get(pair, failure))
        # Normalizing keeps the squares of any weights within the range of float64.
        total_weight = cluster_weights.sum()
        accumulator = LossAccumulator.from_clusters(
            cluster_losses / total_weight, clean_loss_sum / total_weight, cluster_weights / total_weight
        )
        scores = map(CVScore._make, accumulator.compute_scores().tolist())
        for candidate, score in zip(candidates, scores, strict=True):
            self.scores[candidate] = score if np.isfinite(score.loss) else FAILED_SCORE

    def _get_prepared_fold(self, fold: int) -> PreparedFold:
        if fold in self.cache:
            return self.cache[fold]
        train = self.splits.get_train_indices(fold, len(self.is_counted))
        if not self.is_counted[train].any():
            raise ValueError("A fold of cv has no labeled row of positive weight to train on.")
        prepared = self.prepare(train, self.test_sets[fold])
        if self.uses_cache:
            self.cache[fold] = prepared
        return prepared

    def _score_fold(self, candidates: list[PenaltyRadiusPair], may_fail: bool, fold: int) -> _FoldLosses:
        test = self.test_sets[fold]
        solver, score_rows = self._get_prepared_fold(fold)
        weight = self.weight[test]
        clusters, row_clusters = np.unique(self.cluster_indices[test], return_inverse=True)
        cluster_losses = np.full((len(candidates), len(clusters)), np.inf)
        clean_loss_sum = np.full(len(candidates), np.inf)
        failures = []
        for index, candidate in enumerate(candidates):
            raise_if_cancelled()
            try:
                with np.errstate(all="ignore") if may_fail else nullcontext():
                    model, failure = solve_candidate(solver, candidate)
                    losses, clean_losses, _ = score_rows(model)
            except FloatingPointError, np.linalg.LinAlgError:
                if may_fail:
                    continue
                raise
            cluster_losses[index] = np.bincount(row_clusters, weight * losses)
            clean_loss_sum[index] = weight @ clean_losses
            if failure is not None:
                failures.append(failure)
        cluster_weights = np.bincount(row_clusters, weight).astype(np.float64)
        return _FoldLosses(clusters, cluster_weights, cluster_losses, clean_loss_sum, failures)


@dataclass(frozen=True)
class SearchSpace:
    """The penalties and training radii that a search may choose from."""

    penalties: Vector | None  # None selects an automatic grid around the range of ``eigenvalues``
    eigenvalues: Vector | None  # the smallest and the largest of X's scatter matrix
    radii: Vector
    may_add_radii: bool  # whether ``radii`` is an initial grid that the search may extend


@dataclass(frozen=True)
class SearchResult[Model]:
    """The losses, the best candidate's model on all rows, and the convergence failures to warn about."""

    losses: GridLosses
    model: Model
    convergence_failure: ConvergenceFailure | None
    fold_convergence_failure: ConvergenceFailure | None


def _compute_loss_tolerance(losses: GridLosses) -> float:
    """Return the largest change in the best loss that is negligible."""
    best = losses.get_score(*losses.best_index)
    return float(np.fmin(_STD_ERROR_RTOL * best.std_error, _LOSS_RTOL * best.loss))


def _search_penalties(scorer: FoldScorer, eigenvalues: Vector, radii: Vector) -> GridLosses:
    """Search the automatic penalty grid, and return the losses of the penalties at which no fit failed."""

    def score_penalties(penalties: Vector) -> list[CVScore]:
        losses = scorer.evaluate_grid(penalties, radii, may_fail=True)
        has_failed = np.isinf(losses.loss).any(axis=1)
        # A failure at any radius gives the penalty an infinite loss.
        columns = np.where(has_failed, losses.loss.argmax(axis=1), losses.loss.argmin(axis=1))
        return [losses.get_score(row, column) for row, column in enumerate(columns)]

    search = search_penalty(score_penalties, eigenvalues, _LOSS_RTOL)
    losses = scorer.evaluate_grid(search.grid.penalties[search.indices], radii)
    is_finite = np.isfinite(losses.loss).all(axis=1)
    if not is_finite.any():
        raise FloatingPointError("No penalty gives a finite held-out loss: rescale X and y.")
    return losses.select_penalties(is_finite)


def _propose_radius(losses: GridLosses) -> float | None:
    """Return a new radius if the loss still decreases at an end of the ascending grid, and else None."""
    radii = losses.radii
    _, column = losses.best_index
    if len(radii) < 2 or radii[column] == 0:
        return None
    if column == 0:
        neighbor, new_radius = 1, radii[0] / _RADIUS_FACTOR
    elif column == len(radii) - 1:
        neighbor, new_radius = column - 1, radii[-1] * _RADIUS_FACTOR
    else:
        return None
    improvement = losses.loss[:, neighbor].min() - losses.loss[:, column].min()
    return float(new_radius) if improvement > _compute_loss_tolerance(losses) else None


def _search_grid(scorer: FoldScorer, space: SearchSpace) -> GridLosses:
    """Score ``space``, and repeat the penalty search after each new radius. The scorer repeats no fit."""
    radii = space.radii
    for _ in range(_MAX_NEW_RADII + 1):
        if space.penalties is not None:
            losses = scorer.evaluate_grid(space.penalties, radii)
        else:
            assert space.eigenvalues is not None
            losses = _search_penalties(scorer, space.eigenvalues, radii)
        new_radius = _propose_radius(losses) if space.may_add_radii else None
        if new_radius is None:
            break
        radii = np.sort(np.append(radii, new_radius))
    return losses


def search_penalty_and_radius[Model: Certificate](
    scorer: FoldScorer, solver: Solver[Model], space: SearchSpace
) -> SearchResult[Model]:
    """Find the candidate with the lowest held-out loss, and fit it to all rows with ``solver``."""
    losses = _search_grid(scorer, space)
    if space.penalties is not None:
        model, failure = solve_candidate(solver, losses.best_candidate)
        return SearchResult(losses, model, failure, max(scorer.convergence_failures.values(), default=None))

    # An automatic penalty whose fits do not converge is dropped if another has an equivalent loss.
    max_equivalent_loss = losses.loss.min() + _compute_loss_tolerance(losses)
    while True:
        model, failure = solve_candidate(solver, losses.best_candidate)
        fold_failure = scorer.convergence_failures.get(losses.best_candidate)
        others = losses.select_penalties(losses.penalties != losses.best_candidate[0])
        is_certified = failure is None and fold_failure is None
        if is_certified or not (others.loss <= max_equivalent_loss).any():
            return SearchResult(losses, model, failure, fold_failure)
        losses = others
