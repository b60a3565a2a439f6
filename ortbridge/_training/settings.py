"""Checking the user's settings, and the registry of the classes that stored files may name."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeVar

from ..errors import InputError

PUBLIC_CLASSES: dict[str, Any] = {}

_Class = TypeVar("_Class", bound=type)


def public(cls: _Class) -> _Class:
    """Let pickles and checkpoints know a class by its public name, so that it can move."""
    cls.__module__ = "ortbridge"
    PUBLIC_CLASSES[cls.__name__] = cls
    return cls


def number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """A finite number that is not negative."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) < below
        or (positive and not value)
    ):
        bounds = ("above 0" if positive else "of at least 0") + (f" and below {below:g}" if below < math.inf else "")
        raise InputError(f"{name} must be a finite number {bounds}, not {value!r}")
    return float(value)


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if not any(isinstance(value, str) == isinstance(option, str) and value == option for option in options):
        raise InputError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value
