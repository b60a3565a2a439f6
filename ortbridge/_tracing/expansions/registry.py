"""Operators that are replaced by standard ones as a model is read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from ..._ir.registry import entered

_Function = TypeVar("_Function", bound=Callable[..., Any])

EXPANSIONS: dict[tuple[str, str], Callable[..., Any]] = {}


def expansion(*op_types: str, domain: str = "") -> Callable[[_Function], _Function]:
    """Register `expand(*inputs, **attributes)`, which returns the node's outputs or None to keep the node.

    A keyword-only parameter `outputs` receives the number of outputs that the node has. A node with an
    attribute that `expand` does not take is kept.
    """
    return entered(EXPANSIONS, *((domain, op_type) for op_type in op_types))


@cache
def _keywords(function: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    parameters = inspect.signature(function).parameters.values()
    named = frozenset(p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD))
    return named, any(p.kind == p.VAR_KEYWORD for p in parameters)


def keyword_arguments(
    function: Callable[..., Any], attrs: Mapping[str, Any], defaults: Mapping[str, Any], outputs: int
) -> dict[str, Any]:
    """What to pass for a node's attributes. One that the function would ignore is refused instead."""
    named, takes_any = _keywords(function)
    for name, value in attrs.items():
        if name not in named and not takes_any and (name not in defaults or defaults[name] != value):
            raise NotImplementedError(f"its attribute {name!r} is not supported")
    offered = {**defaults, "outputs": outputs}
    return {name: value for name, value in offered.items() if name in named} | {
        name: value for name, value in attrs.items() if takes_any or name in named
    }
