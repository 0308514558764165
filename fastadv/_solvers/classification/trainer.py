"""Transform the user's data and threat for the binary or multinomial solver, and map solutions back."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.special import expit
from tqdm.auto import tqdm

from fastadv._backend.parallel import ParallelExecutor
from fastadv._config import FitConfig
from fastadv._data.rows import InMemoryRows, check_finite_features
from fastadv._solvers.binary.solver import BinarySolver
from fastadv._solvers.classification.labels import CertifiedSolution, WeightedLabels, get_class_indices
from fastadv._solvers.column_transform import ColumnTransform
from fastadv._solvers.design import Design, take_columns
from fastadv._solvers.multinomial.solver import MultinomialSolver
from fastadv._threat import RadiiThreat
from fastadv._types import Indices, Vector

# The default relative duality gaps. With epsilon > 0 the multinomial solver smooths the norm, which limits
# its accuracy.
_DEFAULT_TOL = 1e-8
_SMOOTHED_TOL = 1e-5
# The sampling error of a test loss far exceeds the solver's error, so the tolerance in a cross-validation
# fold is larger by this factor, up to a maximum.
_FOLD_TOL_FACTOR = 1e3
_MAX_FOLD_TOL = 1e-3
# The entries of X are within 1e±45, so a radius beyond 1e±100 is equivalent to infinity or zero. Its square
# could overflow or underflow.
_MAX_RADIUS = 1e100

# A dense X is converted to CSR if it has at least this many entries and columns, and at most this fraction of
# its entries differ from their column's offset.
_MIN_SPARSIFY_ENTRIES = 1e6
_MIN_SPARSIFY_COLUMNS = 200
_MAX_DENSITY = 0.04
# In a row sample of such an X, about 2 * _MAX_DENSITY of the entries differ from the preceding row.
_N_SAMPLED_ROWS = 63
_MAX_CHANGED_FRACTION = 0.1


def _sparsify(X: Any, has_intercept: bool) -> tuple[Any, Vector | None]:
    """Split a large dense X of indicator columns, scaled or not, into a CSR array and column offsets.

    The offsets, shape (n_features,), are the columns' most frequent values. Return ``(X, None)`` if the
    conversion would not save time.
    """
    if sparse.issparse(X) or X.size < _MIN_SPARSIFY_ENTRIES or X.shape[1] < _MIN_SPARSIFY_COLUMNS:
        return X, None
    sample = X[:: max(1, len(X) // _N_SAMPLED_ROWS)].astype(np.float64)
    if np.mean(sample[1:] != sample[:-1]) > _MAX_CHANGED_FRACTION:  # a cheap test that rejects most inputs
        return X, None
    check_finite_features(sample)
    # Only an intercept can absorb the column offsets.
    column_offsets = np.sort(sample, axis=0)[len(sample) // 2] if has_intercept else np.zeros(X.shape[1])
    is_nonzero = column_offsets != X
    if is_nonzero.mean() > _MAX_DENSITY:
        return X, None
    rows, columns = np.divmod(np.flatnonzero(is_nonzero), X.shape[1])
    return sparse.csr_array(
        (X[rows, columns] - column_offsets[columns], (rows, columns)), X.shape
    ), column_offsets


def select_sorted_rows(X: Any, indices: Indices) -> Any:
    """Return ``X[indices]`` for sorted, distinct ``indices``, without a copy if they select every row."""
    return X if len(indices) == X.shape[0] else X[indices]


class ClassifierTrainer:
    """Fits a classifier to fixed data at a sequence of penalties and radii, with warm starts.

    It implements the solver protocol of the hyperparameter search. ``is_fold`` marks a cross-validation fold,
    which is solved to a looser tolerance.
    """

    def __init__(
        self,
        X: Any,
        labels: WeightedLabels,
        config: FitConfig,
        workers: ParallelExecutor,
        *,
        is_fold: bool = False,
    ) -> None:
        self.config = config
        self.is_fold = is_fold
        self.verbose = workers.verbose
        workers = replace(workers, verbose=False)
        X, column_offsets = _sparsify(X, config.has_intercept)
        design = Design.from_rows(
            X, labels.sum_by_row(labels.weight), config.has_intercept, workers, config.scales
        )
        self.design = (
            design if column_offsets is None else replace(design, shift=design.shift + column_offsets)
        )
        self.labels = replace(labels, weight=labels.weight / design.total_weight)
        self.is_binary = len(labels.class_weight_sums) == 2

        # The solvers take one radius per column of ``self.X``.
        self.coordinates = ColumnTransform(self.design, config.threat)
        if is_fold or not self.is_binary:  # Merging columns costs more than a single binary solve.
            self.coordinates.compress_equal_radius_columns()
        self.X = self.coordinates.design.X
        self.threat = RadiiThreat(self.coordinates.radii, config.threat.norm)
        solver_class = BinarySolver if self.is_binary else MultinomialSolver
        self.solver = solver_class(self.X, self.labels, config.has_intercept, workers)

    @classmethod
    def from_labeled_rows(cls, rows: InMemoryRows, config: FitConfig) -> ClassifierTrainer:
        """Create a trainer for the labeled rows of ``rows``."""
        class_indices = get_class_indices(rows)
        labeled = np.flatnonzero(class_indices >= 0)
        labels = WeightedLabels(class_indices[labeled], rows.weight[labeled])
        return cls(select_sorted_rows(rows.X, labeled), labels, config, rows.workers)

    def get_tolerance(self, radius: float) -> float:
        """Return the relative duality gap at which the solve for ``radius`` stops."""
        tol = self.config.tol
        if tol is None:
            tol = _DEFAULT_TOL if self.is_binary or radius == 0 else _SMOOTHED_TOL
        if self.is_fold:
            return max(tol, min(_FOLD_TOL_FACTOR * tol, _MAX_FOLD_TOL))
        return tol

    def solve(self, penalty: float, radius: float) -> CertifiedSolution:
        """Fit at ridge penalty ``penalty`` and training radius ``radius``, in the units of the user's X."""
        radii = np.minimum(radius * self.threat.radii, _MAX_RADIUS)
        radii[radii <= 1 / _MAX_RADIUS] = 0
        steps = range(self.config.max_iter)
        iterations = tqdm(steps, desc="Newton steps", total=np.inf) if self.verbose else steps
        l2_penalty = penalty / self.design.total_weight
        model = self.solver.solve(
            RadiiThreat(radii, self.threat.norm), l2_penalty, self.get_tolerance(radius), iterations
        )
        coef, intercept = self.coordinates.to_original_units(model.coef, model.intercept)
        return CertifiedSolution(coef, intercept, model.gap, model.n_iter)

    def compute_epsilon_max(self, penalty: float) -> float:
        """Return the smallest radius at which all perturbable features have zero coefficients.

        With label signs yⱼ, weights wⱼ, per-feature radii e, and the error probabilities πⱼ of the model on
        the fixed features alone, it is ‖Xᵀ(w∘π∘y)/e‖ / Σ wⱼπⱼ. For more than two classes there is no closed
        form, and the result is NaN.
        """
        if not self.is_binary:
            return np.nan
        signs = 2.0 * self.labels.class_index - 1
        weighted_error_proba = self.labels.weight * expit(
            -signs * self.labels.expand_rows(self._fit_fixed_feature_scores(penalty))
        )
        correlation = self.labels.sum_by_row(weighted_error_proba * signs) @ self.X
        movable = self.threat.movable
        scaled_correlation = correlation[movable] / self.threat.radii[movable]
        return float(
            scipy.linalg.norm(scaled_correlation, self.threat.norm, check_finite=False)
            / weighted_error_proba.sum()
        )

    def _fit_fixed_feature_scores(self, penalty: float) -> Vector:
        """Fit logistic regression on the features with zero radius, and return each row's log-odds."""
        has_intercept = self.config.has_intercept
        fixed = np.flatnonzero(self.threat.radii == 0)
        if not len(fixed):
            negative, positive = self.labels.class_weight_sums
            return np.full(self.X.shape[0], np.log(positive / negative) if has_intercept else 0.0)
        X = take_columns(self.X, fixed)
        solver = BinarySolver(X, self.labels, has_intercept, self.design.workers)
        no_attack = RadiiThreat(np.zeros(len(fixed)), 2.0)
        l2_penalty = penalty / self.design.total_weight
        model = solver.solve(no_attack, l2_penalty, self.get_tolerance(0), range(self.config.max_iter))
        return X @ model.coef[0] + model.intercept[0]
