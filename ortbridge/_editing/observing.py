"""What tracing or running a model tells of its tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TypeProto

from .._ir.dims import Dim, common_shape, fresh_dim
from .._ir.graph import Graph, Value, building, placeholder
from .._ir.types import Type, type_from_proto, type_to_proto
from .._model.draft import Draft, Scope
from .._model.protos import label, printable, scopes
from .._model.source import Source
from .._runtime.session import Session
from .._runtime.target import Target
from .._tracing.sample_inputs import sample_inputs
from .._tracing.tracer import look_up, placeholders, trace
from ..errors import ModelError, OrtBridgeError


class NodeTypes(NamedTuple):
    """None stands for an input or output that is left out."""

    inputs: list[Type | None]
    outputs: list[Type | None]


class Observed:
    """The types in a draft as it is now: of the main graph's tensors by name, and at each node in any scope.

    Inputs' dimensions that the file names alike count as equal here.
    """

    def __init__(self, draft: Draft) -> None:
        self.source = source = draft.finish()
        declared = {item.name: item.type for item in source.proto.graph.input if item.name in source.inputs}
        symbols = {d.dim_param: fresh_dim() for t in declared.values() for d in t.tensor_type.shape.dim if d.dim_param}
        given = {name: placeholder(type_from_proto(type_, symbols=symbols), name) for name, type_ in declared.items()}
        self.dim_names: dict[Dim, str] = {symbol: name for name, symbol in symbols.items()}
        # The nodes are held, so that their ids stay valid.
        self._nodes = list(zip(all_nodes(source.proto), all_nodes(draft.proto), strict=True))
        originals = {id(copy): id(node) for (_, copy), (_, node) in self._nodes}
        self._at: dict[int, NodeTypes] = {}

        def observe(node: NodeProto, inputs: list[Any], results: Sequence[Value]) -> None:
            if id(node) in originals:
                outputs = [results[index].type if name else None for index, name in enumerate(node.output)]
                found = NodeTypes([None if value is None else value.type for value in inputs], outputs)
                earlier = self._at.get(originals[id(node)], found)
                self._at[originals[id(node)]] = NodeTypes(*map(_common, earlier, found))

        self.tensors = {name: value.type for name, value in trace(source, given, observe=observe).items()}

    def at(self, node: NodeProto) -> NodeTypes | None:
        """None for a node that never runs."""
        return self._at.get(id(node))

    def declaration(self, type_: Type) -> TypeProto:
        """With the file's own names for the sizes that come from its inputs."""
        proto = type_to_proto(type_, symbols=False)
        for dim, size in zip(proto.tensor_type.shape.dim, type_.shape or (), strict=False):
            if size in self.dim_names:
                dim.dim_param = self.dim_names[size]
        return proto


def all_nodes(model: ModelProto) -> Iterator[tuple[Scope, NodeProto]]:
    return ((scope, node) for scope in scopes(model) for node in scope.node)


def refusal(node: NodeProto, reason: str) -> ModelError:
    return ModelError(printable(f"node {label(node)!r} ({node.op_type}) {reason}"))


def trial_run(source: Source, names: Iterable[str]) -> dict[str, np.ndarray]:
    """These tensors on made-up inputs. Only a run shows every size that does not fit."""
    names, feeds = list(names), sample_inputs(source)
    given = placeholders(source)
    tensors = trace(source, given)
    with building(source.opsets):
        graph = Graph(list(given.values()), [look_up(tensors, name) for name in names])
    return dict(zip(names, Session(graph, Target()).run([feeds[name] for name in given]), strict=True))


def runs(source: Source) -> bool:
    try:
        trial_run(source, source.output_names)
    except OrtBridgeError:
        return False
    return True


def _common(these: list[Type | None], those: list[Type | None]) -> list[Type | None]:
    """A node in a function or a loop is seen several times."""
    pairs = zip(these, those, strict=True)
    return [a.with_shape(common_shape(a.shape, b.shape)) if a and b and a != b else a or b for a, b in pairs]
