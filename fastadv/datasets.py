"""Synthetic data with known coefficients."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from fastadv._linalg.gram import FLOAT32_TOLERANCE, decompose_covariance
from fastadv._types import Array, Matrix, Vector
from fastadv._validation.arrays import to_numeric_array
from fastadv._validation.parameters import check_count, check_finite, check_number

__all__ = ["make_gaussian_regression"]


def _check_finite_array(value: ArrayLike, name: str, shape: tuple[int, ...]) -> Array:
    """Convert the argument ``name`` to a float64 array, and check that it is finite and has ``shape``."""
    array = np.array(to_numeric_array(value, name), dtype=np.float64)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} to match n_features, got {array.shape}.")
    return check_finite(array, name)


def _compute_matrix_sqrt(covariance: Matrix) -> Matrix:
    """Compute the symmetric square root, which does not depend on LAPACK's choice of eigenvectors."""
    spectrum = decompose_covariance(covariance, FLOAT32_TOLERANCE)  # it may have been computed in float32
    return spectrum.vectors * np.sqrt(spectrum.values) @ spectrum.vectors.T


def make_gaussian_regression(
    n_labeled: int = 100,
    n_features: int = 20,
    *,
    n_unlabeled: int = 0,
    signal_norm: float | None = None,
    noise_var: float = 1.0,
    covariance: ArrayLike | None = None,
    true_coef: ArrayLike | None = None,
    random_state: int | np.random.Generator | np.random.RandomState | None = None,
) -> tuple[Matrix, Vector, Vector]:
    """Draw rows x ~ N(0, Σ) with labels y = x·θ₀ + N(0, σ²), followed by rows without labels.

    Parameters
    ----------
    n_labeled : int, default 100
        The number of labeled rows.
    n_features : int, default 20
        The number of features.
    n_unlabeled : int, default 0
        The number of unlabeled rows. For a fixed seed, the labeled rows do not depend on it.
    signal_norm : float, optional
        The norm ‖θ₀‖, for a θ₀ drawn in a random direction. The default is 1.
    noise_var : float, default 1.0
        The noise variance σ².
    covariance : array of shape (n_features, n_features), optional
        The covariance Σ. The default is the identity.
    true_coef : array of shape (n_features,), optional
        The coefficients θ₀. It cannot be combined with ``signal_norm``.
    random_state : int, Generator or RandomState, optional
        The source of randomness.

    Returns
    -------
    X : ndarray of shape (n_labeled + n_unlabeled, n_features)
        The features, with the labeled rows first.
    y : ndarray of shape (n_labeled + n_unlabeled,)
        The labels, with NaN in the last ``n_unlabeled`` rows.
    true_coef : ndarray of shape (n_features,)
        The coefficients θ₀.

    Examples
    --------
    >>> import numpy as np
    >>> from fastadv.datasets import make_gaussian_regression
    >>> X, y, true_coef = make_gaussian_regression(3, 5, n_unlabeled=2, random_state=0)
    >>> X.shape, np.isnan(y).tolist()
    ((5, 5), [False, False, False, True, True])
    """
    n_labeled = check_count(n_labeled, "n_labeled")
    n_features = check_count(n_features, "n_features")
    n_unlabeled = check_count(n_unlabeled, "n_unlabeled", minimum=0)
    noise_var = check_number(noise_var, "noise_var")
    rng = random_state if isinstance(random_state, np.random.Generator) else check_random_state(random_state)

    if true_coef is None:
        norm = 1.0 if signal_norm is None else check_number(signal_norm, "signal_norm")
        direction = rng.standard_normal(n_features)
        coef = norm * direction / np.linalg.norm(direction)
    elif signal_norm is None:
        coef = _check_finite_array(true_coef, "true_coef", (n_features,))
    else:
        raise ValueError("Pass true_coef or signal_norm, not both: true_coef already has a norm.")

    noise = np.sqrt(noise_var) * rng.standard_normal(n_labeled)
    X = rng.standard_normal((n_labeled + n_unlabeled, n_features))
    if covariance is not None:
        X = X @ _compute_matrix_sqrt(_check_finite_array(covariance, "covariance", (n_features, n_features)))
    y = np.full(len(X), np.nan)
    y[:n_labeled] = X[:n_labeled] @ coef + noise
    return X, y, coef
