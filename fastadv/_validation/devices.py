"""Accept arrays of other libraries and devices under scikit-learn's ``array_api_dispatch``.

Everything below the public interface works on NumPy arrays. The decorators here copy the arguments of a
call to the host, including the fitted attributes of a model, and move the arrays that it returns or stores
to the namespace and the device of X.

The exception is a call with ``keeps_rows``. Its X, y and ``sample_weight`` are wrapped in ``DeviceArray``,
from which ``check_rows`` makes a source whose rows stay on the device.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cached_property, partial, wraps
from inspect import signature
from typing import Any, cast

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator

# scikit-learn has no public path for these, and its user guide imports from this module.
from sklearn.utils._array_api import check_same_namespace, get_namespace_and_device, move_to

# The parameters that have one entry for each row, and can stay on a device.
_ROW_PARAMETERS = ("X", "y", "sample_weight")


def is_foreign_array(value: Any) -> bool:
    """Return whether ``value`` is an array of an array API library other than NumPy."""
    has_protocol = hasattr(type(value), "__dlpack__") and hasattr(type(value), "device")
    return has_protocol and not isinstance(value, np.ndarray)


def copy_to_host(array: Any) -> Any:
    """Return ``array`` as a NumPy array, which shares its memory if it is on the CPU already."""
    return np.from_dlpack(array, device="cpu")


@dataclass(frozen=True)
class Device:
    """An array API namespace ``xp``, with one of its device objects."""

    xp: Any
    handle: Any

    @classmethod
    def from_array(cls, array: Any) -> Device:
        xp, _, handle = get_namespace_and_device(array)
        return cls(xp, handle)

    @property
    def supports_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.handle)

    def upload(self, array: Any) -> Any:
        """Return the NumPy ``array`` on this device. PyTorch needs it writable, with positive strides."""
        return self.xp.asarray(np.require(array, requirements=["C", "W"]), device=self.handle)

    def to_float64(self, array: Any) -> Any:
        return self.xp.astype(array, self.xp.float64, copy=False)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """The ``values`` of a real array on a ``device`` that supports float64.

    Code that treats it as a NumPy array gets a copy on the host, which is made once.
    """

    values: Any
    device: Device

    @cached_property
    def host_copy(self) -> Any:
        return copy_to_host(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self.host_copy[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.host_copy, dtype=dtype, copy=copy)


def _map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to the leaves of containers, estimators and dataclasses, copying what changes."""
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    if is_named_tuple or type(value) in (list, tuple):
        items = [_map_nested(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if is_named_tuple else type(value)(items)
    if type(value) is dict:
        old_values = list(value.values())
        new_values = _map_nested(function, old_values)
        return value if new_values is old_values else dict(zip(value, new_values, strict=True))
    if isinstance(value, BaseEstimator) or (is_dataclass(type(value)) and hasattr(value, "__dict__")):
        attributes = _map_nested(function, vars(value))
        if attributes is vars(value):
            return value
        copy = object.__new__(type(value))
        vars(copy).update(attributes)
        return copy
    return function(value)


def _move_to_host(value: Any) -> Any:
    return copy_to_host(value) if is_foreign_array(value) else value


def _move_beside(reference: Any, value: Any) -> Any:
    """Move a numeric NumPy ``value`` to the device of ``reference``, if that is a foreign array."""
    if not (is_foreign_array(reference) and isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return value
    device = Device.from_array(reference)
    return move_to(np.require(value, requirements=["C", "W"]), xp=device.xp, device=device.handle)


def _wrap_rows(arguments: dict[str, Any]) -> dict[str, DeviceArray]:
    """Wrap those of X, y and ``sample_weight`` that are real, non-empty arrays on the device of X."""
    arrays = {name: arguments[name] for name in _ROW_PARAMETERS if is_foreign_array(arguments.get(name))}
    if "X" not in arrays or not (device := Device.from_array(arrays["X"])).supports_float64:
        return {}
    return {
        name: DeviceArray(array, device)
        for name, array in arrays.items()
        if Device.from_array(array) == device
        and device.xp.isdtype(array.dtype, ("bool", "integral", "real floating"))
        and array.ndim > 0
        and 0 not in array.shape
    }


def _call_on_host(function: Callable[..., Any], bound: Any, keeps_rows: bool) -> Any:
    """Call ``function`` with the ``BoundArguments`` in ``bound``, after converting them in place."""
    wrapped = _wrap_rows(bound.arguments) if keeps_rows else {}
    for name, value in bound.arguments.items():
        bound.arguments[name] = wrapped[name] if name in wrapped else _map_nested(_move_to_host, value)
    with config_context(array_api_dispatch=False):
        return function(*bound.args, **bound.kwargs)


def dispatch_arrays[Function: Callable[..., Any]](function: Function, keeps_rows: bool = False) -> Function:
    """Decorate a public function or method that does not modify its arguments.

    Its results follow ``X``, or else the first foreign array among the arguments. As in scikit-learn, a
    method of a fitted estimator requires X in the namespace and on the device of ``coef_``.
    """

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not get_config()["array_api_dispatch"]:
            return function(*args, **kwargs)
        bound = signature(function).bind(*args, **kwargs)
        arguments = bound.arguments
        reference = arguments.get("X", next(filter(is_foreign_array, arguments.values()), None))
        coef = getattr(arguments.get("self"), "__dict__", {}).get("coef_")
        if coef is not None and (is_foreign_array(coef) or is_foreign_array(reference)):
            check_same_namespace(reference, arguments["self"], attribute="coef_", method=function.__name__)
        return _map_nested(partial(_move_beside, reference), _call_on_host(function, bound, keeps_rows))

    return cast(Function, wrapper)


def dispatch_rows[Function: Callable[..., Any]](function: Function) -> Function:
    """Apply ``dispatch_arrays`` to a function that passes its X to ``check_rows`` or ``check_features``."""
    return dispatch_arrays(function, keeps_rows=True)


def copy_arguments_to_host[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a public function whose results stay on the host, such as a display or a splitter."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not get_config()["array_api_dispatch"]:
            return function(*args, **kwargs)
        return _call_on_host(function, signature(function).bind(*args, **kwargs), keeps_rows=False)

    return cast(Function, wrapper)


def dispatch_fit(fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call an estimator's method ``fit``, and move its fitted arrays beside X, or ``classes_`` beside y.

    Private attributes and nested estimators stay on the host. The rows stay on their device if the estimator
    has a true ``_keeps_rows_on_device``.
    """
    if not get_config()["array_api_dispatch"]:
        return fit(*args, **kwargs)
    bound = signature(fit).bind(*args, **kwargs)
    estimator, X, y = map(bound.arguments.get, ("self", "X", "y"))
    fitted = _call_on_host(fit, bound, getattr(estimator, "_keeps_rows_on_device", False))
    if is_foreign_array(X):
        # ``partial_fit`` defers its solve until an attribute is read. It may have no solution yet.
        with suppress(ValueError, FloatingPointError):
            getattr(fitted, "coef_", None)
    attributes = dict(vars(fitted))
    parameters = fitted.get_params(deep=False)
    for name, value in attributes.items():
        if name in parameters:
            attributes[name] = vars(estimator)[name]
        elif not name.startswith("_"):
            attributes[name] = _move_beside(y if name == "classes_" else X, value)
    estimator.__dict__ = attributes
    return estimator
