"""The risk under attack on a Gaussian population, and the coefficients that minimize it."""

from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import is_pandas_series
from numpy.typing import ArrayLike

from fastadv._estimators.inputs import parse_covariance
from fastadv._linalg.spectrum import Spectrum
from fastadv._threat import Threat, check_epsilon, parse_threat
from fastadv._two_stage.models import solve_population_coefs
from fastadv._types import Array, TableLike, ThreatLike, Vector
from fastadv._validation.devices import dispatch_arrays
from fastadv._validation.frames import get_column_names
from fastadv.metrics._models import UnwrappedModel, resolve_attack, resolve_norm
from fastadv.theory._arguments import check_arguments
from fastadv.theory._risk import compute_attack_cost


def _get_feature_names(coef: Any) -> list[Any] | None:
    """Return the feature names of a Series, a data frame or a fitted model, or None."""
    names = coef.index if is_pandas_series(coef) else getattr(coef, "feature_names_in_", None)
    return get_column_names(coef) if names is None else names.tolist()


def _check_population(
    true_coef: Any, covariance: Any, threat: Any, norm: Any, coef: Any = None
) -> tuple[Vector, Spectrum | None, Threat]:
    """Return θ₀, the eigendecomposition of Σ (None for the identity) and the parsed threat."""
    population_coef = np.asarray(true_coef, dtype=np.float64)
    if population_coef.ndim != 1 or not population_coef.size or not np.isfinite(population_coef).all():
        raise ValueError(
            f"true_coef must be a non-empty vector of finite numbers, got shape {population_coef.shape}."
        )
    names = _get_feature_names(true_coef)
    coef_names = _get_feature_names(coef)
    if names and coef_names and names != coef_names:
        raise ValueError("coef and true_coef must name the same features, in the same order.")
    names = names or coef_names or get_column_names(covariance)
    parsed_threat = parse_threat(threat, norm, len(population_coef), names)
    if not isinstance(parsed_threat, Threat):
        raise ValueError(
            "A Move that is one-sided, relative or bounded has no closed form on a Gaussian population. "
            "Use adversarial_mse on a sample."
        )
    if covariance is None:
        return population_coef, None, parsed_threat
    shape = (len(population_coef), len(population_coef))
    if np.shape(covariance) != shape:
        raise ValueError(f"covariance must be None or of shape {shape}, got {np.shape(covariance)}.")
    return population_coef, parse_covariance(covariance, shape, names), parsed_threat


def _get_model_coef(model: UnwrappedModel) -> Array:
    slopes = None if model.is_classifier else model.get_input_slopes()
    if slopes is None:
        raise ValueError(
            "coef must be an array, or a linear regressor alone or behind scalers, PCA or feature selectors. "
            f"The coefficients of this {model.name} are not known in X's units."
        )
    has_target_axis = len(slopes) > 1 or np.ndim(getattr(model.estimator, "coef_", 0)) == 2
    return slopes if has_target_axis else slopes[0]


@dispatch_arrays
def population_risk(
    coef: Any,
    true_coef: ArrayLike,
    epsilon: ArrayLike | None = None,
    noise_var: ArrayLike = 1.0,
    covariance: TableLike | None = None,
    *,
    norm: float | None = None,
    threat: ThreatLike | None = None,
) -> Any:
    """Compute the expected squared error under attack, for x ~ N(0, Σ) and y = x·θ₀ + Gaussian noise.

    This is the value that :func:`adversarial_mse` approaches on a large sample from that distribution.
    It equals s² + 2c₀Ns + N², where s² = (θ − θ₀)ᵀΣ(θ − θ₀) + σ² is the error without an attack, c₀ = √(2/π),
    and N is the largest change that the attack can make to a prediction: ε‖θ‖₂ for the default threat.

    Parameters
    ----------
    coef : array of shape (..., n_features), or a fitted linear regressor
        The coefficients θ, or a stack of them. A model's intercept is ignored, because the population
        has none.
    true_coef : array or Series of shape (n_features,)
        The population's coefficients θ₀. A Series names the features for ``threat`` and ``covariance``.
    epsilon : float or array, optional
        The size of the attack, broadcast against ``coef.shape[:-1]``. It is 1 if only ``threat`` is given.
        If neither is given, both are those that the model was fitted against.
    noise_var : float or array, default 1.0
        The noise variance σ², which broadcasts likewise.
    covariance : array or data frame of shape (n_features, n_features), optional
        Σ. The default is the identity.
    norm : {2, np.inf}, optional
        With 2, the changes to all features share one Euclidean budget. With ``np.inf``, every feature can
        change by its full radius at once. The default is the norm that the model was fitted against,
        or else 2.
    threat : array, dict, Series or data frame, optional
        What the attacker can change: a radius for each feature, by position or by name, or a 2-D array
        whose rows are directions. By default every feature has a radius of 1.

    Returns
    -------
    float or ndarray
        The risk, in the broadcast shape.

    Examples
    --------
    >>> from fastadv.metrics import population_risk
    >>> population_risk([[0.0, 0.0], [0.6, 0.8]], [0.6, 0.8], 0.3).round(4)
    array([2.    , 1.5687])
    """
    model = UnwrappedModel.from_model(coef) if hasattr(coef, "fit") or hasattr(coef, "coef_") else None
    if model is not None and epsilon is None:
        config = resolve_attack(model, None, norm, threat)
        epsilon = config.epsilon
        threat = config.threat
    elif epsilon is None:
        epsilon = check_epsilon(None, threat)
    norm = resolve_norm([] if model is None else [model], norm, threat)
    population_coef, spectrum, parsed_threat = _check_population(true_coef, covariance, threat, norm, coef)
    coefs = np.asarray(coef, dtype=np.float64) if model is None else _get_model_coef(model)
    if coefs.shape[-1:] != population_coef.shape or not np.isfinite(coefs).all():
        raise ValueError(
            f"coef must be finite and of shape (..., {len(population_coef)}), got shape {coefs.shape}."
        )
    error = coefs - population_coef
    if spectrum is None:
        squared_error = np.square(error).sum(axis=-1)
    else:
        squared_error = np.square(error @ spectrum.vectors) @ spectrum.values
    dual_norm, radius, noise = check_arguments(
        coef=parsed_threat.compute_dual_norm(coefs), epsilon=epsilon, noise_var=noise_var
    )
    risk = squared_error + noise + compute_attack_cost(radius * dual_norm, squared_error + noise)
    return risk if risk.ndim else float(risk)


@dispatch_arrays
def robust_optimum(
    true_coef: ArrayLike,
    epsilon: ArrayLike | None = None,
    noise_var: ArrayLike = 1.0,
    covariance: TableLike | None = None,
    *,
    norm: float = 2,
    threat: ThreatLike | None = None,
) -> Array:
    """Compute the coefficients that minimize :func:`population_risk`.

    For the default threat they are (Σ + αI)⁻¹Σθ₀, with α from :func:`fastadv.solve_shrinkage`. With
    ``norm=np.inf`` some of them can be exactly zero.

    Parameters
    ----------
    true_coef : array or Series of shape (n_features,)
        The population's coefficients θ₀. A Series names the features for ``threat`` and ``covariance``.
    epsilon : float or array, optional
        The size of the attack, as a multiple of ``threat``. It is 1 if only ``threat`` is given.
    noise_var : float or array, default 1.0
        The noise variance σ², which broadcasts against ``epsilon``.
    covariance : array or data frame of shape (n_features, n_features), optional
        Σ. The default is the identity.
    norm : {2, np.inf}, default 2
        With 2, the changes to all features share one Euclidean budget. With ``np.inf``, every feature can
        change by its full radius at once.
    threat : array, dict, Series or data frame, optional
        What the attacker can change: a radius for each feature, by position or by name, or a 2-D array
        whose rows are directions. By default every feature has a radius of 1.

    Returns
    -------
    ndarray of shape (..., n_features)
        The coefficients, for each radius and noise variance.

    Examples
    --------
    >>> from fastadv.metrics import robust_optimum
    >>> robust_optimum([3.0, 4.0], [0.3, 2.0]).round(3)
    array([[2.805, 3.739],
           [0.   , 0.   ]])
    """
    epsilon = check_epsilon(None, threat) if epsilon is None else epsilon
    radius, noise = check_arguments(epsilon=epsilon, noise_var=noise_var)
    return solve_population_coefs(*_check_population(true_coef, covariance, threat, norm), radius, noise)
