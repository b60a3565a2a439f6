"""Nodes that only steer differentiation and tuning. Each is written out as its body, mostly as its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._ir import control
from .._ir.graph import Graph, Node, Value, placeholder
from .registry import gradient

OWN_DOMAIN = "ortbridge"
DETACH = f"{OWN_DOMAIN}.Detach"
BARRIER = f"{OWN_DOMAIN}.Barrier"
# Each output of these is the input in the same position.
PASSING_ON = frozenset({DETACH, BARRIER, f"{OWN_DOMAIN}.WithGradient"})

# (inputs, outputs, the outputs' gradients, which inputs want one) -> a gradient or None for each input
CustomPullback = Callable[[list[Value], list[Value], list[Value | None], list[bool]], Sequence[Value | None]]


def _passing_on(op_type: str, values: Sequence[Value], others: Sequence[Value] = (), **attrs: object) -> list[Value]:
    parameters = [placeholder(value.type) for value in (*values, *others)]
    body, types = Graph(parameters, parameters[: len(values)]), [value.type for value in values]
    return list(Node(op_type, [*values, *others], attrs, types, domain=OWN_DOMAIN, body=body).outputs)


def barrier(value: Value) -> Value:
    """`value`, hidden from tuning: what reads it is neither merged with an equal node nor moved out of a Scan."""
    return _passing_on("Barrier", [value])[0]


def untuned(function: Callable[[], Sequence[Value]]) -> list[Value]:
    """For a path that is seldom taken, which tuning would only make larger and slower to load. It has no gradient."""
    body, captures = control.closed([], lambda _: function())
    return list(Node("Untuned", captures, {}, [y.type for y in body.outputs], domain=OWN_DOMAIN, body=body).outputs)


def with_gradient(
    function: Callable[[list[Value]], Sequence[Value]], inputs: Sequence[Value], pullback: CustomPullback
) -> list[Value]:
    """`function(inputs)`, which is never differentiated: `pullback` gives its gradient.

    Graphs get copied, so the pullback must read only the values that it is called with.
    """
    outputs = function([x if x.data is not None or not x.is_float else _passing_on("Detach", [x])[0] for x in inputs])
    return _passing_on("WithGradient", outputs, inputs, pullback=pullback)


@gradient("WithGradient", domain=OWN_DOMAIN, takes_node=True)
def _by_its_pullback(node: Node, gradients: list[Value | None], wanted: list[bool]) -> list[Value | None]:
    count = len(node.outputs)
    found = node.attrs["pullback"](list(node.inputs[count:]), list(node.outputs), gradients, wanted[count:])
    return [*[None] * count, *found]
