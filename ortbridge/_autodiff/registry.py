"""What is known about each operator's derivative."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .._graph.expansions.registry import KEPT_WHOLE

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
USER_RULES: dict[_Key, Rule] = {}
ZERO_DERIVATIVE: set[_Key] = set()
NOT_DIFFERENTIABLE: dict[_Key, str] = {}

# Their integer outputs stand for real numbers, so gradients go straight through them, as float32.
QUANTISERS: set[_Key] = set()


def gradient(
    *op_types: str, domain: str = "", broadcasts: bool = False, takes_node: bool = False
) -> Callable[[_Function], _Function]:
    """Register a rule; `register_gradient` describes the signature.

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


def register_gradient(op_type: str, domain: str = "") -> Callable[[_Function], _Function]:
    """Decorator that makes a function the gradient rule of an operator, in place of any other.

    The rule is called as `rule(g, y, *inputs, **attributes)` while a graph is being differentiated: `y`
    is the node's output, `g` the gradient that arrives for it, and an omitted input is None. If the
    operator has several outputs, both are tuples, and `g` holds None where nothing arrives. Compute with
    Python's operators and with `ortbridge.op`:

        @register_gradient("Sin")
        def sin(g, y, x):
            return g * op.Cos(x)

    Return the gradient of the first input, or a tuple with one entry per input: a value, None for a
    derivative of zero, or a function without arguments that is called only if that gradient is wanted.
    A gradient that has a broadcast shape is summed to its input's. Inputs left off the end, attributes
    that the rule does not take, and `NotImplementedError` all make ortbridge refuse the node.

    The operator may be a function defined in the model. The rule is for the model's own nodes, not for those
    that other operators, losses or gradients are made of. It applies to graphs that are built afterwards.
    """

    def register(function: _Function) -> _Function:
        key = ("" if domain == "ai.onnx" else domain, op_type)
        USER_RULES[key] = Rule(function, broadcasts=True)
        KEPT_WHOLE.add(key)
        return function

    return register
