"""The last step of every edit: declared types follow the change, and ONNX's checker has its say."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

import onnx
from onnx import GraphProto, NodeProto, TypeProto, ValueInfoProto

from .._ir.dims import contradict, fresh_shape
from .._ir.types import UNDEFINED, type_from_proto
from .._model.draft import Draft, remove
from .._model.protos import printable, reads, scopes, subgraphs
from .._model.source import Source
from ..errors import InputError, ModelError, OrtBridgeError
from .observing import Observed, runs, trial_run


def settled(draft: Draft, *originals: Source, reshaped: Iterable[str] = (), run: bool = False) -> Source:
    """The finished draft, or an error if it has a fault that the models it was made from lack.

    `reshaped` names the tensors whose sizes may have changed. With `run`, the result is also tried out.
    """
    source = _declare(draft, set(reshaped))
    if run:
        try:
            trial_run(source, source.output_names)
        except (InputError, ModelError) as error:
            if all(map(runs, originals)):
                cause = str(error).replace("cannot run on these inputs", "cannot run").partition(" A size may")[0]
                raise ModelError(f"the edit does not fit the model: {cause}") from error
    if (fault := _fault(draft)) and not any(map(_is_faulty, originals)):
        raise ModelError(printable(f"the edit does not fit the model: {fault}"))
    return source


def _is_faulty(source: Source) -> bool:
    """Some files run, and fail the checker all the same, such as those with the runtime's own operators."""
    draft = Draft(source)
    _declare(draft, set())
    return _fault(draft) is not None


def _fault(draft: Draft) -> str | None:
    try:
        onnx.checker.check_model(draft.proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).strip().partition("\n(op_type")[0].split())
    return None


def _declare(draft: Draft, reshaped: set[str]) -> Source:
    graph = draft.graph
    graph.name = graph.name or "main"
    observed = Observed(draft)
    _forget_sizes_in_subgraphs(graph.node, reshaped)
    types = observed.tensors
    stale = [
        item
        for item in graph.value_info
        if item.name in reshaped or (item.name in types and _contradicts(item, observed))
    ]
    remove(graph.value_info, stale)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for item in graph.input:
        tensor = stored.get(item.name)
        if tensor is not None and _contradicts(item, observed):
            item.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
    for item in graph.output:
        type_ = types[item.name]
        if type_.dtype != UNDEFINED and not (type_.containers and item.HasField("type")):
            doubted = item.name in reshaped or _contradicts(item, observed)
            if doubted or not item.type.tensor_type.HasField("shape"):
                _redeclare(item.type, observed.declaration(type_))
    if unranked := [
        o for o in graph.output if not types[o.name].containers and not o.type.tensor_type.HasField("shape")
    ]:
        with suppress(OrtBridgeError):
            arrays = trial_run(observed.source, [item.name for item in unranked])
            for item in unranked:
                dtype, rank = onnx.helper.np_dtype_to_tensor_dtype(arrays[item.name].dtype), arrays[item.name].ndim
                item.type.CopyFrom(
                    observed.declaration(types[item.name]._replace(dtype=dtype, shape=fresh_shape(rank)))
                )
    return draft.finish()


def _contradicts(item: ValueInfoProto, observed: Observed) -> bool:
    declared, found = type_from_proto(item.type), observed.tensors[item.name]
    has_other_type = found.dtype not in (UNDEFINED, declared.dtype)
    is_negative = any(dim.dim_value < 0 for dim in item.type.tensor_type.shape.dim)
    return has_other_type or is_negative or contradict(declared.shape, found.shape)


def _redeclare(declared: TypeProto, found: TypeProto) -> None:
    """What was found, with the declared rank and names of sizes where nothing is known."""
    old, new = declared.tensor_type.shape, found.tensor_type.shape
    if declared.tensor_type.HasField("shape") and not found.tensor_type.HasField("shape"):
        new.SetInParent()
        new.dim.extend(onnx.TensorShapeProto.Dimension() for _ in old.dim)
    if len(old.dim) == len(new.dim):
        for named, dim in zip(old.dim, new.dim, strict=True):
            if named.dim_param and not dim.WhichOneof("value"):
                dim.dim_param = named.dim_param
    declared.CopyFrom(found)


def _forget_sizes_in_subgraphs(nodes: Iterable[NodeProto], reshaped: set[str]) -> None:
    """Add to `reshaped` whatever is computed from it, and leave only the ranks in the subgraphs on the way."""
    for node in nodes if reshaped else ():
        inner = [scope for graph in subgraphs(node) for scope in scopes(graph) if isinstance(scope, GraphProto)]
        own = {t.name for scope in inner for t in scope.initializer} | {
            o for s in inner for n in s.node for o in n.output
        }
        if not reshaped.isdisjoint(reads(node) | own):
            reshaped.update(filter(None, node.output))
            for scope in inner:
                del scope.value_info[:]
                for item in (*scope.input, *scope.output):
                    for dim in item.type.tensor_type.shape.dim:
                        dim.ClearField("value")
