"""Reading a run-time size off the earliest tensor that has it, so that later tensors need not exist for that."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from .builder import vector
from .dims import Dim, Expression
from .graph import Graph, Node, Value
from .rewriting import rewrite
from .tensors import scalar

_ARITHMETIC = {"+": operator.add, "*": operator.mul}


class SizeSources:
    def __init__(self, values: Iterable[Value] = ()) -> None:
        self._first: dict[Dim, tuple[Value, int]] = {}
        self._sizes: dict[Dim, Value] = {}
        self.note(values)

    def note(self, values: Iterable[Value]) -> None:
        for value in values:
            for axis, dim in enumerate(value.type.shape or ()):
                if not isinstance(dim, int):
                    self._first.setdefault(dim, (value, axis))

    def has(self, dims: Iterable[Dim | None]) -> bool:
        return all(isinstance(dim, int) or dim in self._first or self._is_composed(dim) for dim in dims)

    def _is_composed(self, dim: Dim | None) -> bool:
        return isinstance(dim, Expression) and dim.function in _ARITHMETIC and self.has(dim.operands)

    def size(self, dim: Dim) -> Any:
        """As `Value.dim` gives it."""
        if isinstance(dim, int):
            return dim
        if dim not in self._sizes:
            if isinstance(dim, Expression) and self._is_composed(dim):
                self._sizes[dim] = reduce(_ARITHMETIC[dim.function], map(self.size, dim.operands))
            else:
                value, axis = self._first[dim]
                self._sizes[dim] = value.dim(axis)
        return self._sizes[dim]

    def sizes(self, dims: Sequence[Dim]) -> list[Any]:
        return list(map(self.size, dims))

    def measure(self, node: Node) -> Value | None:
        """What a Shape or Size node gives, if all of that is known here."""
        if (content := node.outputs[0].content) is None or not self.has(dims := content.reshape(-1).tolist()):
            return None
        return vector(self.sizes(dims)) if node.kind == "Shape" else scalar(self.size(dims[0]))


def read_sizes_early(graph: Graph) -> Graph:
    sources = SizeSources(graph.inputs)

    def earlier(node: Node) -> Value | None:
        if node.kind in ("Shape", "Size") and node.outputs[0].content is not None:
            return sources.measure(node)
        sources.note(node.outputs)
        return None

    return rewrite(graph, earlier)
