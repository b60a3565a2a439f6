"""One model inside or after another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import FunctionProto, ModelProto, ValueInfoProto

from .._ir.dims import contradict, describe
from .._ir.types import UNDEFINED, Type, dtype_name
from .._ir.writing import Names
from .._model.draft import Draft, Scope, remove
from .._model.protos import defined_in, names_in, opset_of, printable, unknown_name
from .._model.renaming import rename_model
from .._model.source import Source
from ..errors import InputError, ModelError
from .observing import Observed, all_nodes
from .restating import raise_ir_version, replace_nodes
from .settling import settled


def then(first: Source, second: Source, connect: Mapping[str, str] | Iterable[tuple[str, str]] | None) -> Source:
    draft = Draft(first)
    feeds = _connections(first, second, connect)
    observed = Observed(draft)
    for name, feeder in feeds.items():
        _check_fit(feeder, observed, name, second.inputs[name])
    graph = draft.graph
    remove(graph.output, [item for item in graph.output if item.name in feeds.values()])
    # The names of the result's inputs and outputs go before those of inner tensors.
    inner = names_in(graph) - {item.name for item in (*graph.input, *graph.output)} - first.stored.keys()
    moved = {name: draft.names.claim(name) for name in (*second.inputs, *second.output_names) if name in inner}
    rename_model(draft.proto, moved)
    renamed, _ = embed(draft, second, {name: moved.get(feeder, feeder) for name, feeder in feeds.items()})
    part = renamed.graph
    kept = [ValueInfoProto.FromString(item.SerializeToString()) for item in graph.output]
    del graph.output[:]
    graph.output.extend([*part.output, *kept])
    graph.input.extend(part.input)
    keys = {entry.key for entry in draft.proto.metadata_props}
    draft.proto.metadata_props.extend(entry for entry in renamed.metadata_props if entry.key not in keys)
    return settled(draft, first, second, reshaped=[item.name for item in part.output])


def _connections(first: Source, second: Source, connect: object) -> dict[str, str]:
    """For each of the second model's inputs that is fed, the first one's tensor."""
    if connect is None:
        pairs = list(zip(first.output_names, second.inputs, strict=False))
    else:
        try:
            pairs = [(a, b) for a, b in (connect.items() if isinstance(connect, Mapping) else connect)]  # type: ignore[attr-defined]
        except (TypeError, ValueError) as error:
            raise InputError("connect must map this model's tensors to the other's inputs") from error
    known = defined_in(first.proto.graph)
    for feeder, name in pairs:
        if feeder not in known:
            raise ModelError(unknown_name("tensor", feeder, [*first.output_names, *sorted(known)]))
        if name not in second.inputs:
            raise ModelError(unknown_name("input", name, second.inputs).replace("the model", "the other model", 1))
    feeds = {name: feeder for feeder, name in pairs}
    if not feeds or len(feeds) < len(pairs):
        raise ModelError("connect at least one of the other model's inputs, and each only once")
    return feeds


def _check_fit(feeder: str, observed: Observed, name: str, wanted: Type) -> None:
    given, advice = observed.tensors[feeder], None
    of_inputs = {size for input_ in observed.source.inputs for size in observed.tensors[input_].shape or ()}
    pairs = zip(given.shape or (), wanted.shape or (), strict=False)
    if given.dtype not in (UNDEFINED, wanted.dtype) or given.containers != wanted.containers:
        advice = "; astype() changes a model's float type"
    elif contradict(given.shape, wanted.shape):
        advice = ""
    elif any(isinstance(fixed, int) and not isinstance(size, int) and size in of_inputs for size, fixed in pairs):
        # Nothing would check that size any more, and the other model may have it built in.
        advice = "; with_dynamic_batch() frees a model's number of rows"
    if advice is not None:
        found, needed = (f"{dtype_name(type_.dtype)}{describe(type_.shape)}" for type_ in (given, wanted))
        raise ModelError(printable(f"{feeder!r} is {found}, but the input {name!r} takes {needed}{advice}"))


def embed(
    draft: Draft, source: Source, feeds: Mapping[str, str], scope: Scope | None = None
) -> tuple[ModelProto, dict[str, str]]:
    """Copy a model into the draft's main graph or `scope`. `feeds` gives tensors for its inputs or initializers.

    Returns that model as it was renamed, without the inputs that are fed, and the new names.
    """
    part = Draft(source)
    _reconcile(draft, part)
    graph = part.graph
    for item in graph.output:
        if item.name in feeds:
            passed = part.names.claim(f"{item.name}/out")
            part.add_node("Identity", [item.name], [passed])
            item.name = passed
    for items in (graph.input, graph.initializer):
        remove(items, [item for item in items if item.name in feeds])
    taken, own = names_in(draft.proto), names_in(graph)
    draft.names = Names(taken | own)
    names = {name: draft.names.claim(name) if name in taken else name for name in sorted(own)} | dict(feeds)
    rename_model(part.proto, names)
    for _, node in all_nodes(part.proto):
        if node.name:
            node.name = draft.node_names.claim(node.name)
    _add_functions(draft.proto, part.proto)
    draft.arrays |= part.arrays
    draft.has_side_file |= part.has_side_file
    (draft.graph if scope is None else scope).node.extend(graph.node)
    for field in ("initializer", "sparse_initializer", "quantization_annotation"):
        getattr(draft.graph, field).extend(getattr(graph, field))
    return part.proto, names


def _reconcile(one: Draft, other: Draft) -> None:
    while (version := max(opset_of(one.proto), opset_of(other.proto))) > min(
        opset_of(one.proto), opset_of(other.proto)
    ):
        for draft in (one, other):
            replace_nodes(draft, opset=version)
    version = max(one.proto.ir_version, other.proto.ir_version)
    for draft in (one, other):
        raise_ir_version(draft, version)
    known = {opset.domain: opset for opset in one.proto.opset_import}
    for opset in other.proto.opset_import:
        if opset.domain in known:
            known[opset.domain].version = max(known[opset.domain].version, opset.version)
        elif opset.domain not in ("", "ai.onnx"):
            one.proto.opset_import.append(opset)


def _add_functions(model: ModelProto, part: ModelProto) -> None:
    """Functions of the same name are shared only if they all are the same, since one may call another."""

    def key(function: FunctionProto) -> tuple[str, str, str]:
        return function.domain, function.name, function.overload

    known = {key(function): function for function in model.functions}
    if any(known.get(key(function), function) != function for function in part.functions):
        free = Names(function.name for function in model.functions)
        names = {pair: free.claim(pair[1]) for pair in dict.fromkeys(key(f)[:2] for f in part.functions)}
        for function in part.functions:
            function.name = names[function.domain, function.name]
        for _, node in all_nodes(part):
            node.op_type = names.get((node.domain, node.op_type), node.op_type)
    model.functions.extend(function for function in part.functions if key(function) not in known)
