"""Bounds on a model's structure, checked before any work that would grow with it."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from ..errors import ModelError
from .protos import subgraphs

# Each level of loops can double the work of finding the shapes that hold in every iteration.
DEEPEST_SUBGRAPH = 12
DEEPEST_FUNCTION = 64
MOST_NODES = 1_000_000


def check_limits(model: ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measured: dict[tuple[str, str, str], tuple[int, int, int]] = {}

    def measure(nodes: Sequence[NodeProto], callers: tuple[tuple[str, str, str], ...]) -> tuple[int, int, int]:
        """Nodes after inlining, depth of subgraphs, depth of calls."""
        total, nesting, calls = len(nodes), 0, 0
        for node in nodes:
            for graph in subgraphs(node):
                size, inner_nesting, inner_calls = measure(graph.node, callers)
                total, nesting, calls = total + size, max(nesting, inner_nesting + 1), max(calls, inner_calls)
            key = (node.domain, node.op_type, node.overload)
            if key in functions:
                if key in callers:
                    raise ModelError(f"the function {node.op_type!r} calls itself")
                if key not in measured:
                    _check(len(callers) + 1, DEEPEST_FUNCTION, "levels of nested functions")
                    measured[key] = measure(functions[key].node, (*callers, key))
                size, inner_nesting, inner_calls = measured[key]
                total, nesting, calls = total + size, max(nesting, inner_nesting), max(calls, inner_calls + 1)
        _check(total, MOST_NODES, "nodes once its functions are inlined")
        _check(nesting, DEEPEST_SUBGRAPH, "levels of nested subgraphs")
        _check(calls, DEEPEST_FUNCTION, "levels of nested functions")
        return total, nesting, calls

    measure(model.graph.node, ())


def _check(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise ModelError(f"the model has more than {limit:,} {what}, which is ortbridge's limit")
