"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._ir.folding import LARGEST_FOLDED
from .._ir.graph import Graph, Node, Value
from .._ir.rewriting import rewrite
from .._runtime.target import Target


def _key(item: Any) -> Hashable:
    if isinstance(item, Value):
        if item.data is None:
            return item
        item = item.data
    if isinstance(item, np.ndarray):
        small = item.size <= LARGEST_FOLDED and item.dtype != object
        return (item.dtype, item.shape, item.tobytes()) if small else id(item)
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    return id(item) if type(item).__hash__ is None else item


def merge_duplicates(graph: Graph, target: Target) -> Graph:
    seen: dict[Hashable, Node] = {}

    def merge(node: Node) -> Sequence[Value] | None:
        # An operator that we do not know may draw random numbers.
        if node.domain or node.subgraphs or node.is_random or node.kind == "Identity":
            return None
        attrs = _key(sorted(node.attrs.items())) if node.attrs else ()
        key = (node.op_type, tuple(map(_key, node.inputs)), attrs, len(node.outputs))
        first = seen.setdefault(key, node)
        return None if first is node else first.outputs

    return rewrite(graph, merge)
