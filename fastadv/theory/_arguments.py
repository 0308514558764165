"""Validation of the arguments of the limit functions, and batched evaluation over their broadcast shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastadv._backend.parallel import ParallelExecutor
from fastadv._types import Array, Matrix, Vector


def _check_range(name: str, value: ArrayLike) -> Array:
    """Convert ``value`` to a float64 array, and check that it is in the valid range of the parameter
    ``name``.
    """
    try:
        array = np.asarray(value).astype(np.float64, casting="same_kind", copy=False)
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a real number or an array of them, got {value!r}.") from None
    if name == "gamma":
        requirement = "positive and finite"
        is_valid = (array > 0) & (array < np.inf)
    elif name == "lam":  # an infinite penalty gives the zero model, which can be optimal
        requirement = "non-negative"
        is_valid = array >= 0
    else:
        requirement = "non-negative and finite"
        is_valid = (array >= 0) & (array < np.inf)
    if not is_valid.all():
        raise ValueError(f"{name} must be {requirement}, got {array[~is_valid].flat[0]}.")
    return np.abs(array)  # −0.0 would turn 1/x into −∞


def check_arguments(**arguments: ArrayLike) -> list[Array]:
    """Return the ``arguments`` as float64 arrays, after checking their ranges and that they broadcast."""
    arrays = {name: _check_range(name, value) for name, value in arguments.items()}
    try:
        np.broadcast(*arrays.values())
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"The arguments must broadcast together, got the shapes {shapes}.") from None
    return list(arrays.values())


@dataclass(frozen=True)
class Population:
    """The positive eigenvalues of Σ, and the fraction of ‖θ₀‖² along the eigenvector of each."""

    eigenvalues: Vector
    signal_shares: Vector
    rank_fraction: float = 1.0  # rank(Σ) / d, because constant features do not count toward γ

    @classmethod
    def create(
        cls, eigenvalues: ArrayLike | None = None, signal_shares: ArrayLike | None = None
    ) -> Population:
        """Validate ``eigenvalues`` and ``signal_shares``. The defaults give Σ = I."""
        if eigenvalues is None:
            if signal_shares is not None:
                raise ValueError("signal_shares needs eigenvalues: for Σ = I the direction has no effect.")
            return cls(np.ones(1), np.ones(1))
        spectrum = _check_range("eigenvalues", eigenvalues)
        if spectrum.ndim != 1 or not spectrum.any():
            raise ValueError("eigenvalues must be a vector with at least one positive entry.")
        if signal_shares is None:
            signal_shares = np.ones_like(spectrum)
        fractions = _check_range("signal_shares", signal_shares)
        if fractions.shape != spectrum.shape or not fractions.any():
            raise ValueError(
                f"signal_shares must have the shape of eigenvalues, {spectrum.shape}, and a positive entry."
            )
        is_positive = spectrum > 0
        return cls(spectrum[is_positive], fractions[is_positive] / fractions.sum(), float(is_positive.mean()))

    def compute_signal(self, signal_norm: Vector) -> Matrix:
        """Return θ₀ᵢ² in the eigenbasis of Σ, with shape (n_eigenvalues, n_points)."""
        return self.signal_shares[:, None] * signal_norm**2


_ENTRIES_PER_BATCH = 1 << 15  # 256 kB per temporary array, so that a batch fits in the CPU cache


def evaluate_in_batches(
    formula: Callable[..., Sequence[Vector]],
    arguments: Sequence[Array],
    n_results: int,
    workers: ParallelExecutor,
    entries_per_point: int = 1,
) -> list[Array]:
    """Evaluate ``formula`` in batches, and return its ``n_results`` outputs in the broadcast shape.

    ``formula`` receives one vector for each of ``arguments``. ``entries_per_point`` is the size of its
    temporary arrays per point, which determines the batch size.
    """
    broadcast = np.broadcast_arrays(*arguments)
    points = [array.reshape(-1) for array in broadcast]
    shape = broadcast[0].shape
    n_points = broadcast[0].size
    results = np.empty((n_results, n_points))
    batch_size = max(1, _ENTRIES_PER_BATCH // entries_per_point)

    def evaluate_batch(start: int) -> None:
        batch = slice(start, start + batch_size)
        # The formulas reach their limits at 0 and ∞ through IEEE arithmetic.
        with np.errstate(all="ignore"):
            values = formula(*(array[batch] for array in points))
        for result, value in zip(results, values, strict=True):
            result[batch] = value

    list(workers.map(evaluate_batch, range(0, n_points, batch_size), "limits"))
    return [result.reshape(shape)[()] for result in results]  # [()] converts a 0-D array to a float.
