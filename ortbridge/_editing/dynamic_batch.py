"""A model with a fixed batch size, made to take any number of rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from .._compile.forward import Forward
from .._compile.rows import with_any_rows
from .._ir.axes import Place, follow
from .._ir.dims import is_static
from .._ir.folding import LARGEST_FOLDED
from .._ir.graph import Graph, placeholder
from .._ir.types import Type, type_to_proto
from .._ir.writing import Names, write
from .._model.draft import Draft, remove
from .._model.protos import domain_of, label
from .._model.source import Source
from .._model.weights import select_weights
from .._runtime.session import Session
from .._runtime.target import Target
from .._tracing.sample_inputs import sample_inputs
from .._tracing.tracer import look_up, placeholders, trace
from ..errors import InputError, ModelError, OrtBridgeError
from .observing import all_nodes, refusal
from .restating import raise_ir_version
from .settling import settled

_TRIAL_ROWS = 3


def with_dynamic_batch(source: Source) -> Source:
    """Usually only the signature and some Reshape constants stand in the way. Otherwise the graph is batched."""
    types = with_any_rows(source.inputs)
    names = [name for name, type_ in types.items() if type_ != source.inputs[name]]
    if not names:
        return source
    with suppress(OrtBridgeError):
        edited = settled(_with_open_reshapes(source, names), source, reshaped=names)
        if _keeps_rows_apart(edited, {name: types[name] for name in names}):
            return edited
    return settled(_batched(source, types, names), source, reshaped=names)


def _opened(source: Source, names: list[str]) -> Draft:
    draft = Draft(source)
    dims = [dim for item in (*draft.graph.input, *draft.graph.output) for dim in item.type.tensor_type.shape.dim]
    symbol = Names(dim.dim_param for dim in dims).claim("batch")
    for item in draft.graph.input:
        if item.name in names:
            item.type.tensor_type.shape.dim[0].dim_param = symbol
    return draft


def _with_open_reshapes(source: Source, names: list[str]) -> Draft:
    """A guess that the rows stay on the first axis. At the file's own size it changes nothing."""
    draft, tensors = _opened(source, names), trace(source, placeholders(source))
    with_rows, replaced = set(names), []
    for node in draft.graph.node:
        if with_rows.isdisjoint(node.input):
            continue
        with_rows.update(node.output)
        if node.op_type != "Reshape" or domain_of(node) or len(node.input) < 2 or node.input[1] in with_rows:
            continue
        before, after = (tensors[name].type.shape for name in (node.input[0], node.output[0]))
        sizes = [] if (data := tensors[node.input[1]].data) is None else data.tolist()
        if not before or not after or not sizes or sizes[0] < 1 or 0 in after:
            continue
        if is_static(after[1:]) or before[0] == after[0]:
            replaced.append(node.input[1])
            sizes = [-1, *after[1:]] if is_static(after[1:]) else [0, *sizes[1:]]
            node.input[1] = draft.add_tensor(f"{node.output[0]}/shape", np.array(sizes, np.int64))
            remove(node.attribute, list(node.attribute))
    draft.drop_unread(replaced)
    return draft


def _keeps_rows_apart(source: Source, types: Mapping[str, Type]) -> bool:
    given = placeholders(source) | {name: placeholder(type_) for name, type_ in types.items()}
    tensors = trace(source, given)
    outputs = [look_up(tensors, name) for name in source.output_names]
    flow = follow(outputs, {given[name]: 0 for name in types})
    if any(flow.depends(y) and (flow.mixed_by(y) is not None or flow.place(y) != Place(0)) for y in outputs):
        return False
    # A constant that was made for the file's rows may not fit others.
    feeds = sample_inputs(source, {f"{name}:0": _TRIAL_ROWS for name in types})
    Session(Graph(list(given.values()), outputs, source.opsets), Target()).run([feeds[name] for name in given])
    return True


def _batched(source: Source, types: Mapping[str, Type], names: list[str]) -> Draft:
    """The large initializers stay as they are, and the nodes are written anew."""
    draft = _opened(source, names)
    graph = draft.graph
    for _, node in all_nodes(draft.proto):
        if node.op_type == "BatchNormalization" and len(node.output) > 1:
            reason = "is in training mode, where it would mix the rows; an OnnxModule takes any number of them as it is"
            raise refusal(node, reason)
    held = {t.name: placeholder(Type(t.data_type, tuple(t.dims)), t.name) for t in graph.initializer if _is_data(t)}
    moved = [name for name in select_weights(source, None) if name not in held]
    given = placeholders(source, moved) | held | {name: placeholder(types[name], name) for name in names}
    traced = Forward(source)(given)
    try:
        outputs = [traced(name) for name in source.output_names]
    except InputError as error:
        raise ModelError(str(error)) from None
    if other := next((item.name for item in graph.output if not item.type.HasField("tensor_type")), None):
        raise ModelError(f"the output {other!r} is not a tensor, and cannot be batched; cut it off first")
    inputs = [*source.inputs, *held]
    written, origins = write(
        Graph([given[name] for name in inputs], outputs, source.opsets),
        inputs,
        source.output_names,
        stored={given[name]: source.value(name) for name in moved},
    )
    originals = {label(node): node for _, node in all_nodes(draft.proto)}
    for _, node in all_nodes(written):  # layer paths are read from the metadata
        if node.name in origins and (original := originals.get(origins[node.name].node)) is not None:
            node.metadata_props.extend(original.metadata_props)
    remove(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in held])
    remove(graph.input, [item for item in graph.input if item.name not in given or item.name in moved])
    for items in (graph.node, graph.value_info, graph.sparse_initializer, draft.proto.functions):
        del items[:]
    raise_ir_version(draft, written.ir_version)
    del draft.proto.opset_import[:]
    draft.proto.opset_import.extend(written.opset_import)
    graph.node.extend(written.graph.node)
    graph.initializer.extend(written.graph.initializer)
    for item, value in zip(graph.output, outputs, strict=True):
        item.type.CopyFrom(type_to_proto(value.type, symbols=False))
    return draft


def _is_data(tensor: TensorProto) -> bool:
    """Shapes, axes and scales must be known while batching. Other small constants are folded along with them."""
    return math.prod(tensor.dims) > LARGEST_FOLDED
