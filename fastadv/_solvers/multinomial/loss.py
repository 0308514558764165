"""The multinomial adversarial logistic loss, its smoothed form, and its dual objective.

Class k has the coefficients θₖ, a row of Θ, and the intercept cₖ, and a is the ridge penalty. With D the
diagonal matrix of per-feature radii, an ℓ_p attack shifts the score difference of classes k and l by at most
Nₖₗ = ‖D(θₖ − θₗ)‖_q, where q is the dual exponent of p. For label j, with features xⱼ, class y and weight wⱼ,
the adversarial logits A and the primal objective P are

    Aⱼₖ = (θₖ − θ_y)·xⱼ + cₖ − c_y + Nₖ_y,    P = Σⱼ wⱼ log Σₖ exp Aⱼₖ + (a/2)‖Θ‖².

Any probability vectors πⱼ whose weighted sum is the vector of class weights, and any uₖₗ = −uₗₖ with ‖uₖₗ‖_p
≤ 1, are dual feasible. Let the pair weight τₖₗ be the sum of wⱼπⱼₗ over the labels of class k plus that of
wⱼπⱼₖ over the labels of class l. The dual objective, a lower bound on P, is

    Σⱼ wⱼ entropy(πⱼ) − Σₖ‖Sₖ‖²/(2a),    Sₖ = Σⱼ wⱼ(πⱼₖ − [yⱼ = k])xⱼ + Σₗ τₖₗDᵀuₖₗ.

The two sums in Sₖ are its data term and its attack term. In the code u is ``dual``, of shape (n_pairs,
n_columns). Classes or pairs are on the first axis of every array. The intercept is the last column of X.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import xlog1py, xlogy

from fastadv._solvers.classification.labels import WeightedLabels
from fastadv._solvers.classification.numerics import MIN_EXPONENT, OBJECTIVE_RTOL, STEP_SIZES
from fastadv._solvers.design import take_columns
from fastadv._types import Array, Indices, Mask, Matrix, Vector

_MAX_DENSE_CLASSES = 30  # with more classes, products with a sparse incidence matrix are faster


_SUFFICIENT_DECREASE = 1e-4  # the usual constant of the Armijo condition
_SAFE_SCORE_STEP = 1.0  # the loss is nearly quadratic over a smaller change in the scores
_NEAR_ZERO_FACTOR = 10  # a sensitivity below this multiple of μ may be zero at the optimum
LAPLACIAN_RCOND = 1e-14  # a graph Laplacian has a zero eigenvalue, computed only up to rounding


class ClassPairs:
    """All pairs k < l of classes, and the linear maps between arrays indexed by class, pair and label."""

    def __init__(self, labels: WeightedLabels) -> None:
        self.class_index = labels.class_index
        self.n_classes = len(labels.class_weight_sums)
        self.first, self.second = np.triu_indices(self.n_classes, 1)
        self.n_pairs = len(self.first)
        identity = sparse.eye_array(self.n_classes, format="csr")
        incidence = (identity[self.first] - identity[self.second]).T
        self.incidence = incidence.toarray() if self.n_classes <= _MAX_DENSE_CLASSES else incidence.tocsr()
        self.one_hot = np.eye(self.n_classes)[self.class_index]
        n_labels = len(labels.class_index)
        # The flat index of each label's true class in an array of shape (n_classes, n_labels).
        self.true_class_indices = self.class_index * n_labels + np.arange(n_labels)

    def compute_differences(self, class_values: Matrix) -> Matrix:
        """Return row k minus row l of ``class_values`` for each pair (k, l)."""
        return self.incidence.T @ class_values

    def sum_by_class(self, pair_values: Matrix) -> Matrix:
        """Apply the transpose of ``compute_differences`` to ``pair_values``."""
        return self.incidence @ pair_values

    def to_symmetric(self, pair_values: Array) -> Array:
        """Map (..., n_pairs) to symmetric matrices (..., n_classes, n_classes) with a zero diagonal."""
        matrices = np.zeros((*pair_values.shape[:-1], self.n_classes, self.n_classes), pair_values.dtype)
        matrices[..., self.first, self.second] = pair_values
        matrices[..., self.second, self.first] = pair_values
        return matrices

    def expand_to_labels(self, pair_values: Vector) -> Matrix:
        """Return (n_classes, n_labels): the value of the pair of each class with each label's true class."""
        return self.to_symmetric(pair_values).take(self.class_index, axis=1)

    def sum_by_pair(self, label_values: Matrix) -> Vector:
        """Apply the transpose of ``expand_to_labels`` to ``label_values``."""
        class_sums = label_values @ self.one_hot
        return class_sums[self.first, self.second] + class_sums[self.second, self.first]


@dataclass(frozen=True)
class MultinomialLoss:
    """The data that define P. ``radii`` and ``l2_penalty`` are per column, and zero for the intercept."""

    X: Any
    labels: WeightedLabels
    pairs: ClassPairs
    radii: Vector
    norm: float
    l2_penalty: Vector

    def select_columns(self, columns: Indices) -> MultinomialLoss:
        X = take_columns(self.X, columns)
        return replace(self, X=X, radii=self.radii[columns], l2_penalty=self.l2_penalty[columns])

    def compute_inner_products(self, first: Matrix, second: Matrix) -> Matrix:
        """Return inner products within each term of the norm: per pair for ℓ₂, and per entry for ℓ∞."""
        if self.norm == 2:
            return np.einsum("pi,pi->p", first, second)[:, None]
        return first * second

    def project_dual(self, dual: Matrix) -> Matrix:
        """Project ``dual`` onto the set ‖uₖₗ‖_p ≤ 1."""
        return dual / np.sqrt(np.maximum(self.compute_inner_products(dual, dual), 1))

    def add_attack_shifts(self, scores: Matrix, shifts: Vector) -> Matrix:
        """Return each label's ``scores``, with ``shifts`` (n_pairs,) added to the wrong classes."""
        return self.labels.expand_rows(scores) + self.pairs.expand_to_labels(shifts.astype(scores.dtype))


class SmoothedIterate:
    """A model Θ, its ``scores`` ΘXᵀ, and the loss with each |Δ| or ‖Δ‖₂ replaced by √(Δ² + μ²) − μ.

    ``smoothing`` is μ, ``sensitivities`` (n_pairs, n_columns) are Δ = D(θₖ − θₗ), ``smoothed_norms`` are √(Δ²
    + μ²), and ``proba`` (n_classes, n_labels) is π.
    """

    def __init__(self, loss: MultinomialLoss, coef: Matrix, scores: Matrix, smoothing: float) -> None:
        self.loss = loss
        self.coef = coef
        self.scores = scores
        self.smoothing = smoothing
        self.sensitivities = loss.pairs.compute_differences(coef) * loss.radii
        self.smoothed_norms = np.sqrt(
            loss.compute_inner_products(self.sensitivities, self.sensitivities) + smoothing**2
        )

        shifts = (self.smoothed_norms - smoothing).sum(1)
        logits = loss.add_attack_shifts(scores, shifts)
        logits -= logits.max(0)
        true_logit = logits.take(loss.pairs.true_class_indices)
        true_odds = np.exp(true_logit)
        np.maximum(logits, MIN_EXPONENT, out=logits)
        odds = np.exp(logits, out=logits)
        odds.put(loss.pairs.true_class_indices, 0)
        other_odds = odds.sum(0)
        odds.put(loss.pairs.true_class_indices, true_odds)
        odds /= other_odds + true_odds
        self.proba = odds

        # log1p avoids cancellation in a loss near zero.
        losses = np.log1p(other_odds + (true_odds - 1)) - true_logit
        penalty = (coef**2).sum(0) @ loss.l2_penalty / 2
        self.objective = float(loss.labels.weight @ losses + penalty)

    def _compute_gradient_terms(self, proba: Matrix) -> tuple[Matrix, Vector]:
        """Return the data term of S, shape (n_classes, n_columns), and τ, for π = ``proba``."""
        loss = self.loss
        residuals = proba * loss.labels.weight
        residuals.put(loss.pairs.true_class_indices, 0)
        pair_weights = loss.pairs.sum_by_pair(residuals)
        residuals.put(loss.pairs.true_class_indices, -residuals.sum(0))
        return loss.labels.sum_by_row(residuals) @ loss.X, pair_weights

    @cached_property
    def _gradient_terms(self) -> tuple[Matrix, Vector]:
        return self._compute_gradient_terms(self.proba)

    @property
    def pair_weights(self) -> Vector:
        """τ, shape (n_pairs,)."""
        return self._gradient_terms[1]

    def _add_attack_term(self, data_term: Matrix, pair_weights: Vector, dual: Matrix) -> Matrix:
        """Return S from its ``data_term``, τ = ``pair_weights`` and u = ``dual``."""
        return data_term + self.loss.pairs.sum_by_class(pair_weights[:, None] * dual) * self.loss.radii

    def compute_gradient(self, dual: Matrix) -> Matrix:
        """Return S + aΘ, which is the gradient of the loss if ``dual`` is that of the smoothed norm."""
        return self._add_attack_term(*self._gradient_terms, dual) + self.loss.l2_penalty * self.coef

    def estimate_optimization_gap(self, dual: Matrix) -> float:
        """Return the part of the absolute duality gap that further Newton steps remove."""
        squared_norm = np.square(self.compute_gradient(dual)).sum()
        return float(squared_norm / (2 * self.loss.l2_penalty[0]))

    @cached_property
    def unsmoothed(self) -> SmoothedIterate:
        return self.with_smoothing(0)

    def estimate_smoothing_gap(self) -> float:
        """Return the part of the absolute duality gap that only a smaller μ removes."""
        # The smoothed norm, √(Δ² + μ²) − μ, is less than uΔ by μ − μ²/√(Δ² + μ²).
        underestimate = (self.smoothing - self.smoothing**2 / self.smoothed_norms).sum(1)
        return self.unsmoothed.objective - self.objective - float(self.pair_weights @ underestimate)

    def with_smoothing(self, smoothing: float) -> SmoothedIterate:
        return SmoothedIterate(self.loss, self.coef, self.scores, smoothing)

    @property
    def is_near_zero(self) -> Mask:
        """A mask of the columns whose coefficients appear to be nonzero only because of the smoothing."""
        is_small = self.smoothed_norms.max(0) < _NEAR_ZERO_FACTOR * self.smoothing
        return is_small & (self.loss.radii > 0)

    def prune_coef(self) -> SmoothedIterate:
        """Return the unsmoothed iterate, with the columns ``is_near_zero`` zeroed unless that increases P."""
        loss = self.loss
        is_zero = self.is_near_zero
        if not is_zero.any():
            return self.unsmoothed
        coef = np.where(is_zero, 0.0, self.coef)
        pruned = SmoothedIterate(loss, coef, coef @ loss.X.T, 0)
        return pruned if pruned.objective <= self.unsmoothed.objective else self.unsmoothed

    @cached_property
    def _feasible_proba(self) -> Matrix | None:
        """π made dual feasible by a linearized step in c, or None if an entry could become negative."""
        if self.loss.l2_penalty[-1] > 0:  # there is no intercept
            return self.proba
        adjacency = (self.proba * self.loss.labels.weight) @ self.proba.T
        np.fill_diagonal(adjacency, 0)
        laplacian = adjacency - np.diag(adjacency.sum(1))
        intercept_gradient = self._gradient_terms[0][:, -1]
        step = np.linalg.lstsq(laplacian, intercept_gradient, rcond=LAPLACIAN_RCOND)[0]
        if np.ptp(step) >= 1:
            return None
        return self.proba * (1 + step[:, None] - step @ self.proba)

    @cached_property
    def feasible_gradient_terms(self) -> tuple[Matrix, Vector]:
        """The data term of S, and τ, at the dual feasible π if there is one."""
        proba = self._feasible_proba
        return self._gradient_terms if proba is None else self._compute_gradient_terms(proba)

    def compute_dual_objective(self, dual: Matrix) -> float:
        """Return the lower bound on P from u = ``dual`` and this iterate's π."""
        loss = self.loss
        proba = self._feasible_proba
        if proba is None:
            return 0.0
        dual_residual = self._add_attack_term(*self.feasible_gradient_terms, dual)[:, loss.l2_penalty > 0]
        other_proba = proba.copy()
        other_proba.put(loss.pairs.true_class_indices, 0)
        error_proba = np.minimum(other_proba.sum(0), 1)
        entropies = -(xlogy(other_proba, other_proba).sum(0) + xlog1py(1 - error_proba, -error_proba))
        return float(
            entropies @ loss.labels.weight - np.vdot(dual_residual, dual_residual) / (2 * loss.l2_penalty[0])
        )

    def search_line(self, step: Matrix, decrement: float) -> SmoothedIterate:
        """Backtrack along ``step`` until the Armijo condition holds, or else return this iterate.

        ``decrement`` is the negative directional derivative of the smoothed loss along ``step``.
        """
        score_step = step @ self.loss.X.T
        max_objective = self.objective * (1 + OBJECTIVE_RTOL)
        for step_size in STEP_SIZES:
            coef = self.coef + step_size * step
            trial = SmoothedIterate(self.loss, coef, self.scores + step_size * score_step, self.smoothing)
            if trial.objective <= max_objective - _SUFFICIENT_DECREASE * step_size * decrement:
                return trial
        # If a class has probabilities near zero, the Hessian is nearly singular in its unpenalized intercept,
        # and even the smallest step size can move the scores too far. Continue backtracking in that case.
        min_step_size = STEP_SIZES[-1]
        if _SAFE_SCORE_STEP < min_step_size * np.abs(score_step).max() < np.inf:
            return self.search_line(min_step_size * step, min_step_size * decrement)
        return self
