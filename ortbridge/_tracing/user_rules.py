"""Users' gradient rules. The tracer attaches each to the nodes that it is for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .._ir.registry import entered

_Function = TypeVar("_Function", bound=Callable[..., Any])
Rules = Mapping[tuple[str, str], Callable[..., Any]]  # by domain and operator

REGISTERED: dict[tuple[str, str], Callable[..., Any]] = {}


class UserRules:
    """The rules of one module or trainer: whichever are registered, until its first gradient pins them."""

    def __init__(self) -> None:
        self.current: Rules = REGISTERED

    def pin(self) -> None:
        if self.current is REGISTERED:
            self.current = dict(REGISTERED)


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
    that other operators, losses or gradients are made of. A module, Function or trainer keeps the rules
    that were registered when it first computed a gradient.
    """
    return entered(REGISTERED, ("" if domain == "ai.onnx" else domain, op_type))
