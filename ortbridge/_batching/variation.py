"""Which values differ between the examples, and which of those may differ in shape too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._ir.dims import Dim
from .._ir.graph import Graph, Node, Value
from .._ir.traits import SIZED_BY_VALUES

CONTROL_FLOW = ("If", "Loop", "Scan")


class Variation(NamedTuple):
    """No stack can hold a `ragged` value. Sequences and optionals that vary count as ragged."""

    varying: set[Value]
    ragged: set[Value]


class Inside(NamedTuple):
    """For an If, Loop or Scan that runs once for all examples: which of its inputs and outputs are stacks."""

    inputs: list[bool]
    outputs: list[bool]


def find_variation(nodes: Iterable[Node], stacked: Iterable[Value]) -> Variation:
    """Every example draws its own random numbers."""
    varying: set[Value] = set(stacked)
    ragged: set[Value] = set()
    steady: set[Dim] = set()

    def is_steady(value: Value) -> bool:
        shape = value.type.shape
        return shape is not None and all(isinstance(dim, int) or dim in steady for dim in shape)

    for node in nodes:
        steady.update(dim for value in node.operands if value not in ragged for dim in value.type.shape or ())
        varies = [value in varying for value in node.inputs]
        may_be_ragged = not ragged.isdisjoint(node.operands)
        if not may_be_ragged and (node.kind in ("Shape", "Size") or not (any(varies) or node.is_random)):
            continue
        outputs: Sequence[Value] = node.outputs
        if node.kind in CONTROL_FLOW and not may_be_ragged and (inside := look_inside(node, varies)):
            outputs = [value for value, flag in zip(outputs, inside.outputs, strict=True) if flag]
        elif node.subgraphs or node.domain:
            may_be_ragged = may_be_ragged or not node.domain.startswith("ai.onnx.ml")
        else:
            may_be_ragged = may_be_ragged or any(varies[p] for p in SIZED_BY_VALUES.get(node.kind, ()) if varies[p:])
        varying.update(outputs)
        ragged.update(y for y in outputs if not y.is_tensor or (may_be_ragged and not is_steady(y)))
    return Variation(varying, ragged)


def look_inside(node: Node, varies: Sequence[bool]) -> Inside | None:
    """None if the examples may take different paths, or if something ragged comes out."""
    if node.rule is not None or any(varies[: {"If": 1, "Loop": 2, "Scan": 0}[node.kind]]):
        return None
    inputs = list(varies)
    if node.kind == "If":
        first, second = (_varying_outputs(branch, inputs[1:]) for branch in node.subgraphs)
        if first is None or second is None:
            return None
        return Inside(inputs, [a or b for a, b in zip(first, second, strict=True)])
    is_loop = node.kind == "Loop"
    carried = range(2 * is_loop, len(inputs) - node.captures - node.attrs.get("num_scan_inputs", 0))
    while True:
        outputs = _varying_outputs(node.attrs["body"], inputs)
        if outputs is None or (is_loop and outputs.pop(0)):
            return None
        # A carried value is a stack if it is one in any iteration.
        fresh = [position for position, flag in zip(carried, outputs, strict=False) if flag and not inputs[position]]
        if not fresh:
            return Inside(inputs, [*(inputs[position] for position in carried), *outputs[len(carried) :]])
        for position in fresh:
            inputs[position] = True


def _varying_outputs(graph: Graph, varies: Sequence[bool]) -> list[bool] | None:
    found = find_variation(graph.nodes(), [value for value, flag in zip(graph.inputs, varies, strict=True) if flag])
    return [value in found.varying for value in graph.outputs] if found.ragged.isdisjoint(graph.outputs) else None
