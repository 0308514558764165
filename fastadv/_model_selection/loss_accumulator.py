"""Sums of held-out losses, and the one formula for their mean and its standard error.

A cluster is a set of rows that is independent of the others: a group if there are groups, and otherwise a
row. With Lᵢ the weighted sum of the losses of cluster i, wᵢ its weight and W = Σwᵢ, the mean loss is
m = ΣLᵢ/W. Its standard error over n clusters is the sandwich estimator √(n/(n − 1)·Σ(Lᵢ − m·wᵢ)²)/W.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from scipy import sparse

from fastadv._types import Indices, Matrix, Vector


@dataclass(frozen=True)
class LossAccumulator:
    """Sums over the held-out clusters. Each field has one entry for each candidate model."""

    loss_sum: Vector  # ΣLᵢ, under attack
    clean_loss_sum: Vector  # the same with no attack
    squared_loss_sum: Vector  # ΣLᵢ²
    cross_product_sum: Vector  # ΣwᵢLᵢ
    weight_sum: Vector  # Σwᵢ
    squared_weight_sum: Vector  # Σwᵢ²
    cluster_count: Vector  # n, which counts only clusters of positive weight

    @classmethod
    def create_empty(cls, n_candidates: int) -> LossAccumulator:
        return cls(*np.zeros((len(fields(cls)), n_candidates)))

    @classmethod
    def from_clusters(cls, losses: Matrix, clean_loss_sum: Vector, weights: Vector) -> LossAccumulator:
        """Sum ``losses``, the Lᵢ as candidates × clusters. ``weights`` holds the wᵢ."""
        with np.errstate(over="ignore", invalid="ignore"):  # callers check for a non-finite loss
            sums = losses.sum(axis=1), clean_loss_sum, np.vecdot(losses, losses), losses @ weights
        return cls(*sums, *_sum_weights(weights, len(losses)))

    @classmethod
    def from_rows(cls, losses: Matrix, weights: Vector, cluster_indices: Indices) -> LossAccumulator:
        """Sum unweighted ``losses`` (n_candidates, n_rows), which also serve as the clean losses.

        ``weights`` and ``cluster_indices`` have shape (n_rows,). A row with a NaN loss counts as untested.
        """
        is_tested = ~np.isnan(losses).any(axis=0)
        # Normalizing keeps the squares of any weights within the range of float64.
        fractions = weights[is_tested] / weights[is_tested].sum()
        clusters = cluster_indices[is_tested]
        cluster_losses = np.array([np.bincount(clusters, fractions * row[is_tested]) for row in losses])
        return cls.from_clusters(cluster_losses, cluster_losses.sum(axis=1), np.bincount(clusters, fractions))

    @classmethod
    def from_kernel_sums(cls, kernel_sums: Matrix, weights: Vector) -> LossAccumulator:
        """Convert a back end's ``kernel_sums`` (n_candidates, 4), whose columns are the first four fields."""
        loss_sum, clean_loss_sum, squared_loss_sum, cross_product_sum = kernel_sums.T
        weight_sums = _sum_weights(weights, len(kernel_sums))
        return cls(loss_sum, clean_loss_sum, squared_loss_sum, cross_product_sum, *weight_sums)

    @classmethod
    def concatenate(cls, batches: Sequence[LossAccumulator]) -> LossAccumulator:
        """Join accumulators of different candidates over the same clusters."""
        return cls(*map(np.concatenate, zip(*(batch._get_fields() for batch in batches), strict=True)))

    def _get_fields(self) -> list[Vector]:
        return list(vars(self).values())

    def merge(self, other: LossAccumulator) -> LossAccumulator:
        """Combine with ``other``, which has the same candidates and different clusters."""
        return LossAccumulator(*map(np.add, self._get_fields(), other._get_fields(), strict=True))

    def add_at(self, indices: Indices, other: LossAccumulator) -> None:
        """Merge ``other`` in place into the candidates at ``indices``."""
        for field, increment in zip(self._get_fields(), other._get_fields(), strict=True):
            field[indices] += increment

    def compute_scores(self) -> Matrix:
        """Return candidates × (mean loss, standard error, mean clean loss).

        The standard error of a single cluster is NaN.
        """
        mean = self.loss_sum / self.weight_sum
        with np.errstate(over="ignore", invalid="ignore"):  # a non-finite loss has a NaN standard error
            centering_term = mean * (mean * self.squared_weight_sum - 2 * self.cross_product_sum)
            squared_deviation_sum = np.maximum(self.squared_loss_sum + centering_term, 0)
        degrees_of_freedom = np.where(self.cluster_count > 1, self.cluster_count - 1, np.nan)
        std_error = np.sqrt(squared_deviation_sum * self.cluster_count / degrees_of_freedom) / self.weight_sum
        return np.column_stack([mean, std_error, self.clean_loss_sum / self.weight_sum])


def _sum_weights(weights: Vector, n_candidates: int) -> list[Vector]:
    """Return Σwᵢ, Σwᵢ² and the cluster count, each repeated ``n_candidates`` times."""
    sums = weights.sum(), weights @ weights, np.count_nonzero(weights != 0)
    return list(np.array(sums, dtype=np.float64)[:, None].repeat(n_candidates, axis=1))


def make_cluster_weights(cluster_indices: Indices, weights: Vector) -> tuple[Indices, sparse.csr_array]:
    """Return the distinct clusters, and a matrix (n_rows, n_clusters) with each row's weight in its own."""
    clusters, columns = np.unique(cluster_indices, return_inverse=True)
    row_starts = np.arange(len(columns) + 1)
    return clusters, sparse.csr_array((weights, columns, row_starts), (len(columns), len(clusters)))
