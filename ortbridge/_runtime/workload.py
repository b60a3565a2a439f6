"""How much arithmetic a graph holds, and how many threads that deserves."""

from __future__ import annotations

import math

from .._ir.dims import static_size
from .._ir.graph import Graph, Node

# Below this many multiply-adds in its largest node, waking a thread costs more than it saves.
_WORK_PER_THREAD = 500_000
_COST_OF_AN_ELEMENT = 8


def work_of(node: Node) -> float:
    """Roughly the multiply-adds of one node (of one iteration, for a loop); infinite if sizes are unknown."""
    if node.subgraphs:
        return max(map(heaviest_work, node.subgraphs))
    sizes = [static_size(value.type.shape) for value in (*node.operands, *node.outputs)]
    if None in sizes:
        return math.inf
    counts = [size or 0 for size in sizes]
    if node.op_type.endswith(("MatMul", "Gemm")):
        return math.sqrt(counts[0] * counts[1] * counts[-1])
    if "Conv" in node.op_type and node.inputs[1].rank:
        return counts[-1] * counts[1] / max(node.inputs[1].shape[0], 1)
    return max(counts) * _COST_OF_AN_ELEMENT


def heaviest_work(graph: Graph) -> float:
    return max(map(work_of, graph.nodes()), default=0)


def threads_for(graph: Graph, available: int) -> int:
    return int(max(1, min(available, heaviest_work(graph) / _WORK_PER_THREAD)))
