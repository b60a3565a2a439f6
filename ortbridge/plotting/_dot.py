"""A model in Graphviz's DOT language."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TypeProto

from .._ir.types import dtype_name, type_from_proto
from .._model.protos import label
from .._tracing.sample_sizes import declared_shape, shape_text
from ..profiling._optional import require
from ..profiling._table import shortened

# The seconds that a node took, if that is known.
NodeTime = Callable[[NodeProto], float | None]

_INPUT, _OUTPUT, _STORED, _FORWARD, _BACKWARD = "#cfe8cf", "#f9e3a8", "#eeeeee", "#d6e6f4", "#fbdcc6"
_COLD, _HOT = (255, 255, 255), (244, 96, 54)
_WIDEST = 36


def node_role(name: str) -> tuple[str, str]:
    """The model's node and the direction that a node of a gradient graph works for."""
    match = re.fullmatch(r"(.*)/(forward|backward)/\w+", name, re.DOTALL)
    return (match[1], match[2]) if match else (name, "forward")


def to_dot(model: ModelProto, time_of: NodeTime | None, longest: float) -> Any:
    """A `graphviz.Digraph`. Identifiers are numbers, so that text from the model appears only in labels."""
    font = {"fontname": "Helvetica", "fontsize": "10"}
    dot = require("graphviz").Digraph(
        graph_attr={**font, "ranksep": "0.3", "nodesep": "0.25", "pad": "0.1"},
        node_attr={**font, "shape": "box", "style": "filled,rounded", "color": "#666666", "margin": "0.1,0.05"},
        edge_attr={"color": "#666666", "arrowsize": "0.6"},
    )
    _Drawing(dot, time_of, longest).graph(model.graph, dot, {})
    return dot


def _label(*lines: str) -> str:
    """Graphviz reads backslashes, entities such as `&amp;`, and a label in angle brackets."""
    texts = [shortened(line, _WIDEST).replace("\\", "\\\\").replace("&", "&amp;") for line in lines if line]
    return require("graphviz").nohtml("\\n".join(texts))


def _type_text(type_: TypeProto) -> str:
    known, shape = type_from_proto(type_), declared_shape(type_)
    sizes = "" if shape is None else shape_text(shape)
    return " of ".join((*known.containers, dtype_name(known.dtype) + sizes)) if known.dtype else ""


class _Drawing:
    def __init__(self, root: Any, time_of: NodeTime | None, longest: float) -> None:
        self._root, self._time_of, self._longest = root, time_of, longest
        self._numbers = itertools.count()

    def _add(self, dot: Any, colour: str, *lines: str, **style: str) -> str:
        identifier = f"n{next(self._numbers)}"
        dot.node(identifier, _label(*lines), fillcolor=colour, **style)
        return identifier

    def graph(self, graph: GraphProto, dot: Any, outer: Mapping[str, str]) -> list[str]:
        """Draw one scope, and return the boxes of its outputs."""
        boxes = ChainMap({}, dict(outer))
        for tensor in graph.initializer:
            text = f"{dtype_name(tensor.data_type)}{list(tensor.dims)}"
            boxes[tensor.name] = self._add(dot, _STORED, tensor.name, text, style="filled", color="#bbbbbb")
        for item in graph.input:
            if item.name not in boxes.maps[0]:
                boxes[item.name] = self._add(dot, _INPUT, item.name, _type_text(item.type), style="filled")
        drawn = [self._node(node, dot) for node in graph.node]
        for node, box in zip(graph.node, drawn, strict=True):
            boxes.update(dict.fromkeys(filter(None, node.output), box))
        for node, box in zip(graph.node, drawn, strict=True):
            self._root.edges((boxes[name], box) for name in node.input if name in boxes)
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH:
                    with dot.subgraph(name=f"cluster_{next(self._numbers)}") as inner:
                        inner.attr(label=_label(attribute.name), style="dashed,rounded", labeljust="l")
                        for result in self.graph(attribute.g, inner, boxes):
                            self._root.edge(result, box, style="dashed")
        results = [self._add(dot, _OUTPUT, item.name, _type_text(item.type), style="filled") for item in graph.output]
        self._root.edges((boxes[o.name], box) for o, box in zip(graph.output, results, strict=True) if o.name in boxes)
        return results

    def _node(self, node: NodeProto, dot: Any) -> str:
        if self._time_of is None:
            colour = _BACKWARD if node_role(label(node))[1] == "backward" else _FORWARD
            return self._add(dot, _STORED if node.op_type == "Constant" else colour, node.op_type, node.name)
        seconds = self._time_of(node)
        heat = min((seconds or 0.0) / (self._longest or 1.0), 1.0)
        colour = "#" + "".join(f"{round(a + (b - a) * heat):02x}" for a, b in zip(_COLD, _HOT, strict=True))
        return self._add(dot, colour, node.op_type, node.name, "" if seconds is None else f"{seconds * 1e3:,.3f} ms")
