"""How public classes are named in pickles.

A class keeps its own ``__module__``, by which ``inspect`` and editors find its source. A pickle names it
``fastadv.<name>`` instead, so that private modules are free to move.
"""

import copyreg
import sys
from abc import ABCMeta
from importlib import import_module
from typing import Any, cast


class PublicType(ABCMeta):
    """The type of the public classes. It extends ABCMeta, so that they mix with abstract classes."""


class _Package:
    """Unpickles as the package, since a module itself cannot be pickled."""

    def __reduce__(self) -> Any:
        return import_module, ("fastadv",)


def _reduce_class(cls: type) -> Any:
    if getattr(sys.modules["fastadv"], cls.__name__, None) is cls:
        return getattr, (_Package(), cls.__name__)
    return cls.__qualname__  # a user's subclass is pickled as any class is


copyreg.pickle(PublicType, _reduce_class)


def public[Class: type](cls: Class) -> Class:
    """Make pickles name the class as ``fastadv.<name>``."""
    if isinstance(cls, PublicType):
        return cls
    # A class cannot change its type, and a NamedTuple cannot declare one, so a subclass takes its place.
    members = {name: value for name, value in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    return cast(Class, PublicType(cls.__name__, (cls,), members))
