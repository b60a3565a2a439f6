"""Putting other nodes in the place of a model's own, at the lowest opset that allows it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import FunctionProto, ModelProto, NodeProto, helper, numpy_helper

from .._ir.attributes import schema_in
from .._ir.dims import forget_symbols
from .._ir.graph import LOWEST_WORKING_OPSET, Graph, building
from .._ir.types import FLOATS, UNDEFINED, type_to_proto
from .._ir.writing import write
from .._model.draft import Draft, Scope, remove
from .._model.protos import domain_of, label, names_in, opset_of, subgraphs
from .._model.renaming import rename_graph
from .._model.source import Source
from .._runtime.session import can_load
from .._tracing.tracer import placeholders, trace
from .._tracing.upgrades import _UPGRADES
from .observing import NodeTypes, Observed, all_nodes, refusal


class Replacement(NamedTuple):
    """`model` computes the outputs that `node` has from the inputs that it has, both in order."""

    scope: Scope
    node: NodeProto
    model: ModelProto


def alone(node: NodeProto, types: NodeTypes, model: ModelProto) -> ModelProto:
    """A model of only this node, in the opsets of `model`."""
    single = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    single.graph.name = "single"
    copy = single.graph.node.add()
    copy.CopyFrom(node)
    copy.name = label(node)
    for side, names, declared, found in (
        ("in", copy.input, single.graph.input, types.inputs),
        ("out", copy.output, single.graph.output, types.outputs),
    ):
        for index, type_ in enumerate(found):
            names[index] = "" if type_ is None else f"{side}{index}"
            if type_ is not None:
                shape = forget_symbols(type_.shape) if side == "in" else None
                declared.add(name=names[index], type=type_to_proto(type_.with_shape(shape), symbols=False))
    return single


def has_kernel(node: NodeProto, types: NodeTypes, model: ModelProto) -> bool:
    single = alone(node, types, model)
    single.graph.node[0].name = ""
    return _loads(single.SerializeToString())


@lru_cache(1024)
def _loads(model: bytes) -> bool:
    return can_load(ModelProto.FromString(model))


def restated(
    node: NodeProto,
    types: NodeTypes,
    model: ModelProto,
    version: int = 0,
    change: Callable[[Graph], Graph] | None = None,
) -> ModelProto:
    """The node as tracing states it, in opset `version` or the working one, after a further `change`."""
    source = Source(alone(node, types, model), {}, False)
    source.opsets = source.opsets | {"": max(source.opsets[""], version)}
    given = placeholders(source)
    tensors = trace(source, given)
    with building(source.opsets):
        graph = Graph(list(given.values()), [tensors[name] for name in source.output_names])
        graph = change(graph) if change else graph
    return write(graph, list(given), source.output_names).model


def replace_nodes(draft: Draft, replacements: Iterable[Replacement] = (), opset: int = 0) -> None:
    """Make the replacements, and raise the model's opset to `opset` or as far as they need.

    Nodes that would mean something else in the new opset are restated too.
    """
    pending = {id(replacement.node): replacement for replacement in replacements}
    old, observed = opset_of(draft.proto), None
    version = max(old, opset)
    while True:
        while not all(_holds_in(replacement.model, version) for replacement in pending.values()):
            version += 1
        nodes = [(scope, node) for scope, node in all_nodes(draft.proto) if id(node) not in pending]
        if not (outdated := [(scope, node) for scope, node in nodes if not _keeps_meaning(node, old, version)]):
            break
        observed = observed or Observed(draft)
        for scope, node in outdated:
            types = observed.at(node)
            if types is None or not can_be_alone(node, types):
                raise refusal(node, f"cannot be taken from opset {old} to {version}; export with that opset")
            pending[id(node)] = Replacement(scope, node, restated(node, types, draft.proto, version))
    if version > old:
        _set_opset(draft, version)
    for replacement in pending.values():
        _splice(draft, replacement)
    for scope in {id(r.scope): r.scope for r in pending.values()}.values():
        remove(scope.node, [replacement.node for replacement in pending.values()])


def at_lowest_opset(model: ModelProto, version: int) -> ModelProto:
    """A graph that `write` wrote, marked with the lowest opset from `version` on in which it means the same."""
    while not _holds_in(model, version):
        version += 1
    model.opset_import[0].version = version
    return model


def can_be_alone(node: NodeProto, types: NodeTypes) -> bool:
    is_typed = all(type_ is None or type_.dtype != UNDEFINED for type_ in (*types.inputs, *types.outputs))
    return is_typed and not subgraphs(node) and not any(attribute.ref_attr_name for attribute in node.attribute)


def raise_ir_version(draft: Draft, version: int) -> None:
    if draft.proto.ir_version < 4 <= version:
        # Before, every initializer had to be an input. Now that would let callers feed it.
        stored = {tensor.name for tensor in draft.graph.initializer}
        remove(draft.graph.input, [item for item in draft.graph.input if item.name in stored])
    draft.proto.ir_version = max(draft.proto.ir_version, version)


def _set_opset(draft: Draft, version: int) -> None:
    if not opset_of(draft.proto):
        draft.proto.opset_import.add(domain="")
    for holder in (draft.proto, *draft.proto.functions):
        for opset in holder.opset_import:
            if opset.domain in ("", "ai.onnx"):
                opset.version = version
    raise_ir_version(draft, helper.find_min_ir_version_for([helper.make_opsetid("", version)]))


def _changed_in(op_type: str) -> int:
    return _UPGRADES.get(op_type, (0,))[0]


def _keeps_meaning(node: NodeProto, old: int, new: int) -> bool:
    if old == new or domain_of(node):
        return True
    if old < _changed_in(node.op_type) <= new:
        return False
    if not onnx.defs.has(node.op_type, old):
        return True  # one of the runtime's own
    schema: Any = schema_in(node.op_type, "", new)
    fits = len(node.input) in schema.inputs and all(a.name in schema.attribute_types for a in node.attribute)
    return fits and not schema.onnx.deprecated and not (node.op_type == "Scan" and old < 9)


def _holds_in(model: ModelProto, version: int) -> bool:
    """Whether nodes that were written for the working opset mean the same in this one."""
    if version >= max(opset_of(model), LOWEST_WORKING_OPSET):
        return True
    if any(version < _changed_in(node.op_type) for _, node in all_nodes(model)):
        return False
    relabelled = ModelProto.FromString(model.SerializeToString())
    relabelled.opset_import[0].version = version
    for node in relabelled.graph.node:
        node.name = ""
    return _loads(relabelled.SerializeToString())


def _splice(draft: Draft, replacement: Replacement) -> None:
    scope, node, model = replacement
    graph, prefix = model.graph, next(filter(None, node.output))
    names = {item.name: node.input[int(item.name.removeprefix("in"))] for item in graph.input}
    names |= dict(zip([item.name for item in graph.output], filter(None, node.output), strict=True))
    for tensor in graph.initializer:
        name, array = f"{prefix}/{tensor.name}", numpy_helper.to_array(tensor)
        if tensor.data_type in FLOATS and array.size == 1 and opset_of(draft.proto) >= 9:
            # A stored number might be taken for a weight.
            names[tensor.name] = name = draft.names.claim(name)
            shape = draft.add_tensor(f"{name}/shape", np.array(array.shape, np.int64), scope)
            draft.add_node("ConstantOfShape", [shape], [name], scope, value=numpy_helper.from_array(array.reshape(1)))
        else:
            names[tensor.name] = draft.add_tensor(name, array, scope)
    names |= {name: draft.names.claim(f"{prefix}/{name}") for name in sorted(names_in(graph) - names.keys())}
    rename_graph(graph, names)
    for new in graph.node:
        new.name = node.name if new.name == label(node) else draft.node_names.claim(new.name)
    scope.node.extend(graph.node)
    holders: list[ModelProto | FunctionProto] = [scope] if isinstance(scope, FunctionProto) else []
    holders.append(draft.proto)
    for holder in holders:
        known = {opset.domain for opset in holder.opset_import}
        holder.opset_import.extend(o for o in model.opset_import if o.domain not in known and o.domain)
