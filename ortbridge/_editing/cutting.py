"""The part of a model between inner tensors."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx import ValueInfoProto, helper

from .._ir.dims import fresh_shape
from .._ir.types import UNDEFINED, onnx_dtype
from .._model.draft import Draft, remove
from .._model.protos import defined_in, names_in, reads, unknown_name
from .._model.source import Source
from .._tracing.tracer import placeholders, trace
from ..errors import ModelError
from .observing import Observed, trial_run
from .settling import settled

_Names = Iterable[str] | str | None


def cut(source: Source, inputs: _Names, outputs: _Names) -> Source:
    draft = Draft(source)
    graph, observed = draft.graph, Observed(draft)
    fed, results = _tensors(source, inputs, []), _tensors(source, outputs, source.output_names)
    if not results:
        raise ModelError("a model needs at least one output")
    new_inputs, new_outputs = ([declared(observed, name) for name in names] for names in (fed, results))
    for node in graph.node:
        for index, name in enumerate(node.output):
            if name in fed:  # the node may still be needed for its other outputs
                node.output[index] = draft.names.claim(f"{name}/unused")
    remove(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in fed])
    remove(graph.sparse_initializer, [tensor for tensor in graph.sparse_initializer if tensor.values.name in fed])
    remove(graph.value_info, [item for item in graph.value_info if item.name in (*fed, *results)])
    kept_inputs = [ValueInfoProto.FromString(i.SerializeToString()) for i in graph.input if i.name not in fed]
    for items, new in ((graph.input, new_inputs + kept_inputs), (graph.output, new_outputs)):
        del items[:]
        items.extend(new)
    _read_sizes_from(fed, draft, source)
    draft.drop_unread(defined_in(graph))
    needed = {*fed, *results, *(name for node in graph.node for name in reads(node))}
    remove(graph.input, [item for item in graph.input if item.name not in needed])
    return settled(draft, source)


def declared(observed: Observed, name: str) -> ValueInfoProto:
    """A tensor as an input or output. The file's word on inner tensors is not trusted, as it may be stale."""
    graph, type_ = observed.source.proto.graph, observed.tensors[name]
    for item in (*graph.input, *graph.output):
        if item.name == name:
            return item
    if not type_.containers and (type_.dtype == UNDEFINED or type_.shape is None):
        array = trial_run(observed.source, [name])[name]
        type_ = type_._replace(dtype=onnx_dtype(array.dtype), shape=fresh_shape(array.ndim))
    return helper.make_value_info(name, observed.declaration(type_))


def _tensors(source: Source, names: _Names, default: list[str]) -> list[str]:
    chosen = default if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))
    known = defined_in(source.proto.graph)
    for name in chosen:
        if name not in known:
            if name in names_in(source.proto):
                raise ModelError(f"the tensor {name!r} is inside a subgraph or a function, where no cut can be made")
            raise ModelError(unknown_name("tensor", name, sorted(known)))
    return chosen


def _read_sizes_from(fed: list[str], draft: Draft, source: Source) -> None:
    """The shape of a tensor before the cut is read from a new input, if that has the same sizes."""
    # Traced anew, since sizes that the file merely names alike need not be equal.
    tensors = trace(source, placeholders(source)) if fed else {}
    types, graph = {name: value.type for name, value in tensors.items()}, draft.graph
    later = set(fed)
    for node in graph.node:
        later.update(node.output if not later.isdisjoint(reads(node)) else ())
    for node in [node for node in graph.node if node.op_type == "Shape" and node.input[0] not in later]:
        attrs = {attribute.name: attribute.i for attribute in node.attribute}
        if node.input[0] not in types or (shape := types[node.input[0]].shape) is None:
            continue
        sizes = shape[attrs.get("start") : attrs.get("end")]
        if like := next((name for name in fed if sizes and set(sizes) <= set(types[name].shape or ())), None):
            axes = np.array([(types[like].shape or ()).index(size) for size in sizes], np.int64)
            whole = draft.names.claim(f"{like}/shape")
            draft.add_node("Shape", [like], [whole])
            draft.add_node("Gather", [whole, draft.add_tensor(f"{whole}/axes", axes)], node.output)
            remove(graph.node, [node])
