"""A model's gradients as a portable ONNX model."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import ModelProto, ValueInfoProto

from .._graph.ir import Graph, Value, building, placeholder
from .._graph.protos import names_in
from .._graph.reading import Model
from .._graph.source import Source
from .._graph.tracing import look_up, placeholders, trace
from .._graph.types import dtype_name
from .._graph.weights import select_weights
from .._graph.writing import Names, write
from ..errors import ModelError
from .cotangents import or_zero
from .sweep import carries_gradient, vjp

_Names = Iterable[str] | str | None


def gradient_model(model: Model, wrt: _Names = None, of: _Names = None) -> ModelProto:
    """A model that computes the original's outputs and their gradients, with standard operators.

    Its inputs are the original's, then `<name>_grad` for each tensor in `of`; its outputs are the
    original's, then `<name>_grad` for each tensor in `wrt`. A name that is taken gets the first free
    number, as in `x_grad2`. The result can be differentiated again.

    Args:
        model: a `ModelProto`, its bytes or its path.
        wrt: names of inputs, weights or inner tensors, or glob patterns over the weights; by default the
            float inputs.
        of: names of the tensors whose gradients are fed in; by default the float outputs.
    """
    source = Source.load(model)
    wrt_names, of_names = _resolve(source, wrt), None if of is None else _as_list(of)
    # Folded into other constants, a weight would get only part of its gradient from the next application.
    given = placeholders(
        source, [name for name in (*wrt_names, *select_weights(source, None)) if name in source.stored]
    )
    inner = [name for name in wrt_names if name not in given]
    tensors = trace(source, given, exposed=inner)
    for name in source.stored.keys() & tensors.keys():
        if tensors[name].data is not None and tensors[name].is_float:
            tensors[name].name = None  # for the same reason, what may be folded cannot be asked for later
    if of_names is None:
        of_names = [name for name in source.output_names if _is_differentiable(look_up(tensors, name))]
    if not wrt_names or not of_names:
        side, argument = ("outputs", "of") if wrt_names else ("inputs", "wrt")
        raise ModelError(f"there are no float {side} to differentiate; name tensors with {argument}=")
    targets, variables = (_float_tensors(tensors, names) for names in (of_names, wrt_names))
    with building(source.opsets):
        values, pull_back = vjp(targets, variables, also=[*(tensors[n] for n in source.output_names), *variables])
        seeds = [placeholder(value.type) for value in targets]
        outputs, variables = values[len(targets) : -len(variables)], values[-len(variables) :]
        gradients = list(map(or_zero, pull_back(seeds), variables))
        graph = Graph([*(given[name] for name in source.inputs), *seeds], [*outputs, *gradients])
    free = Names(names_in(source.proto))
    seed_names, gradient_names = ([free.claim(f"{n}_grad") for n in names] for names in (of_names, wrt_names))
    result = write(
        graph,
        [*source.inputs, *seed_names],
        [*source.output_names, *gradient_names],
        stored={value: source.value(name) for name, value in given.items() if name not in source.inputs},
        name=f"{source.proto.graph.name}_grad",
    ).model
    _restore_signature(result, source, dict(zip(gradient_names + seed_names, wrt_names + of_names, strict=True)))
    result.metadata_props.extend(source.proto.metadata_props)
    return result


def _as_list(names: Iterable[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _resolve(source: Source, wrt: _Names) -> list[str]:
    if wrt is None:
        return [name for name, type_ in source.inputs.items() if _is_differentiable(placeholder(type_))]
    known = names_in(source.proto)
    resolved = [
        [name] if name in known or not set(name) & set("*?[") else select_weights(source, name)
        for name in _as_list(wrt)
    ]
    return _as_list(name for names in resolved for name in names)


def _is_differentiable(value: Value) -> bool:
    return carries_gradient(value) and not any(kind.startswith("map") for kind in value.type.containers)


def _float_tensors(tensors: dict[str, Value], names: list[str]) -> list[Value]:
    values = [look_up(tensors, name) for name in names]
    for name, value in zip(names, values, strict=True):
        if not _is_differentiable(value):
            raise ModelError(f"{name!r} holds {dtype_name(value.dtype)}, so it has no gradient")
    return values


def _restore_signature(result: ModelProto, source: Source, gradients: dict[str, str]) -> None:
    """Declare inputs as the user did, and give everything else the user's names for dimensions."""
    declared = {item.name: item for item in (*source.proto.graph.output, *source.proto.graph.input)}
    for item in result.graph.input:
        if item.name in source.inputs:
            item.CopyFrom(declared[item.name])
        else:
            for dim in item.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
            if not item.type.tensor_type.HasField("shape") and gradients[item.name] in declared:
                _name_dimensions(item, declared[gradients[item.name]])
    for item in result.graph.output:
        original = declared.get(gradients.get(item.name, item.name))
        if original is not None:
            _name_dimensions(item, original)


def _name_dimensions(item: ValueInfoProto, original: ValueInfoProto) -> None:
    ours, theirs = item.type.tensor_type, original.type.tensor_type
    if not item.HasField("type") or (theirs.HasField("shape") and not ours.HasField("shape")):
        item.type.CopyFrom(original.type)
    elif len(ours.shape.dim) == len(theirs.shape.dim):
        for dim, named in zip(ours.shape.dim, theirs.shape.dim, strict=True):
            if named.dim_param and not dim.HasField("dim_value"):
                dim.dim_param = named.dim_param
