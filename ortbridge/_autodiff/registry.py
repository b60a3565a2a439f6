"""What is known about each operator's derivative."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Key = tuple[str, str]  # domain, operator


class NotDifferentiableError(Exception):
    """Raised by a rule whose operator has no derivative. NotImplementedError means that we lack one."""


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    broadcasts: bool = False
    takes_node: bool = False


RULES: dict[_Key, Rule] = {}
LOWERINGS: dict[_Key, Rule] = {}
ZERO_DERIVATIVE: set[_Key] = set()
NOT_DIFFERENTIABLE: dict[_Key, str] = {}

# Their integer outputs stand for real numbers, so gradients go straight through them, as float32.
QUANTISERS: set[_Key] = set()


def gradient(
    *op_types: str, domain: str = "", broadcasts: bool = False, takes_node: bool = False
) -> Callable[[_Function], _Function]:
    """Register a rule; `ortbridge.register_gradient` describes the signature.

    With `takes_node` the rule is `rule(node, gradients, wanted)`, where `wanted` has a bool per input.
    """

    def register(function: _Function) -> _Function:
        RULES.update({(domain, op_type): Rule(function, broadcasts, takes_node) for op_type in op_types})
        return function

    return register


def lowering(*op_types: str, domain: str = "", takes_node: bool = False) -> Callable[[_Function], _Function]:
    """Register `lower(*inputs, **attributes)`, which restates a node that a gradient must pass through.

    It returns the node's outputs, computed by other operators or by the same one with the extra outputs
    that its rule reads, or None to keep the node. A keyword-only parameter `outputs` receives the number
    of outputs that the node has. With `takes_node` it is `lower(node, active)`, with a bool per input.
    """

    def register(function: _Function) -> _Function:
        LOWERINGS.update({(domain, op_type): Rule(function, takes_node=takes_node) for op_type in op_types})
        return function

    return register


def zero_derivative(*op_types: str, domain: str = "") -> None:
    ZERO_DERIVATIVE.update((domain, op_type) for op_type in op_types)


def not_differentiable(*op_types: str, domain: str = "", because: str) -> None:
    NOT_DIFFERENTIABLE.update({(domain, op_type): because for op_type in op_types})
