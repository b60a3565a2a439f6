"""Computing each run-time size once. Exporters and rules read the same few sizes off hundreds of tensors."""

from __future__ import annotations

from collections.abc import Hashable

from .._ir.graph import Graph, Node, Value
from .._ir.rewriting import rewrite
from .._runtime.target import Target


def share_sizes(graph: Graph, target: Target) -> Graph:
    first: dict[Hashable, Value] = {}

    def shared(node: Node) -> Value | None:
        y = node.outputs[0]
        if y.content is None or len(node.outputs) > 1 or None in (sizes := tuple(y.content.flat)):
            return None
        known = first.setdefault((y.type, sizes), y)
        return None if known is y else known

    return rewrite(graph, shared)
