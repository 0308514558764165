"""The shrinkage α of stage 2 under an ℓ₂ threat, for one stage-1 coefficient vector or a batch of them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastadv._backend.parallel import ParallelExecutor
from fastadv._types import Matrix, Vector
from fastadv._validation.devices import dispatch_arrays
from fastadv._validation.parameters import check_finite
from fastadv.cython_shrinkage import _solve_shrinkage_batch

MEAN_ABS_NORMAL = float(np.sqrt(2 / np.pi))  # c₀ = E|Z| for a standard normal Z
# Coefficients per task: enough to outweigh the cost of scheduling it.
_ENTRIES_PER_TASK = 1 << 16


def solve_shrinkages(
    coefs: Matrix,
    epsilons: Vector,
    noise_vars: Vector,
    eigenvalues: Vector | Matrix | None,
    workers: ParallelExecutor | None = None,
) -> Vector:
    """Return α for each row of ``coefs``, without validating the inputs.

    ``coefs`` has shape (n_fits, d) and is in the eigenbasis of the covariance Σ. ``epsilons`` and
    ``noise_vars`` have shape (n_fits,). ``eigenvalues`` has shape (d,), or is None for Σ = I. Without an
    executor it may also have shape (n_fits, d).
    """
    if coefs.shape[1] == 0:
        return np.where(epsilons > 0, np.inf, 0.0)
    coefs = np.ascontiguousarray(coefs)
    shrinkages = np.empty(len(coefs))
    if eigenvalues is not None:
        eigenvalues = eigenvalues.reshape(-1, coefs.shape[1])
    if workers is None:
        _solve_shrinkage_batch(coefs, eigenvalues, epsilons, noise_vars, shrinkages)
    else:
        batch_size = max(1, _ENTRIES_PER_TASK // coefs.shape[1])

        def solve_batch(start: int) -> None:
            batch = slice(start, start + batch_size)
            _solve_shrinkage_batch(
                coefs[batch], eigenvalues, epsilons[batch], noise_vars[batch], shrinkages[batch]
            )

        list(workers.map(solve_batch, range(0, len(coefs), batch_size), "shrinkage"))
    if np.isnan(shrinkages).any():
        raise FloatingPointError("The shrinkage has no finite solution: the inputs overflow float64.")
    return shrinkages


def _check_finite_array(value: ArrayLike, name: str, *, allow_negative: bool = False) -> Vector:
    array = check_finite(np.asarray(value, dtype=np.float64), name)
    if not allow_negative and (array < 0).any():
        raise ValueError(f"{name} must not be negative.")
    return array


@dispatch_arrays
def solve_shrinkage(
    coef: ArrayLike,
    epsilon: ArrayLike,
    noise_var: ArrayLike,
    eigenvalues: ArrayLike | None = None,
    *,
    n_threads: int | None = None,
) -> Any:
    """Find the α for which (Σ + αI)⁻¹Σ b minimizes the adversarial risk around b.

    Parameters
    ----------
    coef : array of shape (..., d)
        The clean coefficients b, in Σ's eigenbasis.
    epsilon : float or array
        The attack's radius. It broadcasts against ``coef.shape[:-1]``.
    noise_var : float or array
        The noise variance, which broadcasts likewise.
    eigenvalues : array of shape (d,), optional
        Σ's eigenvalues. The default is Σ = I.
    n_threads : int, optional
        Threads for a large stack. The default is every core that the process may use.

    Returns
    -------
    float or ndarray
        The root α, in [0, ∞]. It is ∞ when the best model is the constant one.

    Examples
    --------
    >>> from fastadv import solve_shrinkage
    >>> solve_shrinkage([3.0, 4.0], [0.0, 0.3, 2.0], 1.0).round(4)
    array([0.    , 0.0697,    inf])
    """
    coefs = _check_finite_array(coef, "coef", allow_negative=True)
    if coefs.ndim == 0 or coefs.shape[-1] == 0:
        raise ValueError(f"coef must have at least one feature on its last axis, got shape {coefs.shape}.")
    epsilons = _check_finite_array(epsilon, "epsilon")
    noise_vars = _check_finite_array(noise_var, "noise_var")
    n_features = coefs.shape[-1]
    checked_eigenvalues = None
    if eigenvalues is not None:
        checked_eigenvalues = np.ascontiguousarray(_check_finite_array(eigenvalues, "eigenvalues"))
        if checked_eigenvalues.shape != (n_features,):
            raise ValueError(
                f"eigenvalues must have shape ({n_features},) to match coef, got {checked_eigenvalues.shape}."
            )
    try:
        shape = np.broadcast_shapes(coefs.shape[:-1], epsilons.shape, noise_vars.shape)
    except ValueError as error:
        raise ValueError(f"coef[..., 0], epsilon and noise_var must broadcast together: {error}") from None
    shrinkages = solve_shrinkages(
        np.broadcast_to(coefs, (*shape, n_features)).reshape(-1, n_features),
        np.broadcast_to(epsilons, shape).reshape(-1),
        np.broadcast_to(noise_vars, shape).reshape(-1),
        checked_eigenvalues,
        ParallelExecutor.create(n_threads),
    )
    return shrinkages.reshape(shape) if shape else float(shrinkages[0])
