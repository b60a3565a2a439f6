"""A model's derivatives as portable ONNX models."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from onnx import ModelProto, ValueInfoProto

from .._autodiff.activity import carries_gradient
from .._autodiff.cotangents import or_zero
from .._autodiff.sweep import vjp
from .._autodiff.tangents import jvp
from .._ir.axes import Place, follow
from .._ir.graph import Graph, Value, building, placeholder
from .._ir.types import dtype_name
from .._ir.writing import Names, write
from .._model.protos import names_in, printable
from .._model.reading import ModelLike
from .._model.source import Source
from .._model.weights import select_weights
from .._tracing.tracer import look_up, placeholders
from ..errors import InputError, ModelError
from .forward import Forward
from .jacobians import jacobians

_Names = Iterable[str] | str | None
_Vectors = tuple[Sequence[str], Sequence[Value]]  # for each of some tensors, a value of its shape
_Item = TypeVar("_Item")


def gradient_model(model: ModelLike, wrt: _Names = None, of: _Names = None) -> ModelProto:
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
    export = _Export(model, wrt, of)
    with building(export.source.opsets):
        values, pull_back = vjp(export.of, export.wrt, also=[*export.outputs, *export.wrt])
        _, outputs, variables = export.split(values)
        seeds = [placeholder(value.type) for value in export.of]
        gradients = list(map(or_zero, pull_back(seeds), variables))
    return export.with_vectors("grad", outputs, (export.of_names, seeds), (export.wrt_names, gradients))


def tangent_model(model: ModelLike, wrt: _Names = None, of: _Names = None) -> ModelProto:
    """A model that computes the original's outputs and their derivatives in one direction: forward mode.

    Its inputs are the original's, then `<name>_tangent` for each tensor in `wrt`; its outputs are the
    original's, then `<name>_tangent` for each tensor in `of`. The arguments are those of `gradient_model`.
    """
    export = _Export(model, wrt, of)
    with building(export.source.opsets):
        values, push_forward = jvp(export.of, export.wrt, also=[*export.outputs, *export.wrt])
        targets, outputs, _ = export.split(values)
        seeds = [placeholder(value.type) for value in export.wrt]
        tangents = list(map(or_zero, push_forward(seeds), targets))
    return export.with_vectors("tangent", outputs, (export.wrt_names, seeds), (export.of_names, tangents))


def jacobian_model(
    model: ModelLike, wrt: _Names = None, of: _Names = None, *, order: int = 1, per_row: bool = False
) -> ModelProto:
    """A model that computes the original's outputs and whole Jacobians, in whichever mode is cheaper.

    Its inputs are the original's. After the original's outputs comes `<y>_jacobian_<x>` for each `y` in `of`
    and each `x` in `wrt`, with the axes of `y` and then those of `x`.

    Args:
        model, wrt, of: as for `gradient_model`.
        order: 2 gives `<y>_hessian_<x>` instead, with the axes of `x` twice.
        per_row: leave out the first axis of each `x` that has rows, and keep only each row's derivative with
            respect to that same row. A model whose rows mix is refused.
    """
    if order not in (1, 2):
        raise InputError(f"order must be 1 or 2, not {order!r}")
    export = _Export(model, wrt, of)
    for name, value in zip([*export.of_names, *export.wrt_names], [*export.of, *export.wrt], strict=True):
        if value.type.shape is None:
            raise ModelError(f"{name!r} has no Jacobian, since it is not a tensor of known rank")
    has_rows = _variables_with_rows(export) if per_row else [False] * len(export.wrt)
    # Each pass may restate the forward nodes, so all that has been made so far goes through it.
    made: dict[object, Value] = dict(enumerate([*export.of, *export.outputs, *export.wrt]))
    ys, _, xs = export.split(range(len(made)))

    def differentiate(targets: Sequence[object], variables: Sequence[int], rows: bool) -> None:
        found, others = jacobians([made[y] for y in targets], [made[x] for x in variables], rows, [*made.values()])
        made.update(zip(list(made), others, strict=True))
        made.update(((y, x), found[i][j]) for i, y in enumerate(targets) for j, x in enumerate(variables))

    with building(export.source.opsets):
        for rows in dict.fromkeys(has_rows):
            differentiate(ys, [x for x, flag in zip(xs, has_rows, strict=True) if flag == rows], rows)
        for x, rows in zip(xs, has_rows, strict=True) if order == 2 else ():
            differentiate([(y, x) for y in ys], [x], rows)
    word, results, axes = ("jacobian", "hessian")[order - 1], {}, {}
    for y, y_name in zip(ys, export.of_names, strict=True):
        for x, x_name, rows in zip(xs, export.wrt_names, has_rows, strict=True):
            name = export.free.claim(f"{y_name}_{word}_{x_name}")
            results[name] = made[(y, x) if order == 1 else ((y, x), x)]
            axes[name] = [(y_name, axis) for axis in range(made[y].rank)]
            axes[name] += [(x_name, axis) for axis in range(rows, made[x].rank)] * order
    result = export.write(word, {}, export.split([made[key] for key in range(xs[-1] + 1)])[1], results, {})
    declared = _declared(export.source)
    for item in result.graph.output[len(export.outputs) :]:
        for dim, (name, axis) in zip(item.type.tensor_type.shape.dim, axes[item.name], strict=True):
            theirs = declared[name].type.tensor_type.shape.dim if name in declared else ()
            if axis < len(theirs) and theirs[axis].dim_param and not dim.HasField("dim_value"):
                dim.dim_param = theirs[axis].dim_param
    return result


class _Export:
    """A traced model, with the tensors that a derivative is `of` and with respect to."""

    def __init__(self, model: ModelLike, wrt: _Names, of: _Names) -> None:
        self.source = source = Source.load(model)
        self.wrt_names, self.free = _resolve(source, wrt), Names(names_in(source.proto))
        # Folded into other constants, a weight would get only part of its gradient from the next application.
        stored = [name for name in (*self.wrt_names, *select_weights(source, None)) if name in source.stored]
        self.given = placeholders(source, stored)
        tensors = Forward(source)(self.given, exposed=[n for n in self.wrt_names if n not in self.given]).tensors
        for name in source.stored.keys() & tensors.keys():
            if tensors[name].data is not None and tensors[name].is_float:
                tensors[name].name = None  # for the same reason, what may be folded cannot be asked for later
        floats = (name for name in source.output_names if _is_differentiable(look_up(tensors, name)))
        self.of_names = _as_list(floats if of is None else of)
        if not self.wrt_names or not self.of_names:
            side, argument = ("outputs", "of") if self.wrt_names else ("inputs", "wrt")
            raise ModelError(f"there are no float {side} to differentiate; name tensors with {argument}=")
        self.of, self.wrt = (_float_tensors(tensors, names) for names in (self.of_names, self.wrt_names))
        self.outputs = [tensors[name] for name in source.output_names]

    def split(self, items: Sequence[_Item]) -> tuple[Sequence[_Item], Sequence[_Item], Sequence[_Item]]:
        """What stands for `of`, for `outputs` and for `wrt`."""
        return items[: len(self.of)], items[len(self.of) : -len(self.wrt)], items[-len(self.wrt) :]

    def with_vectors(self, suffix: str, outputs: Sequence[Value], fed: _Vectors, found: _Vectors) -> ModelProto:
        """The model with a new input and a new output for each of these tensors, shaped like it."""
        fed_names, found_names = ([self.free.claim(f"{n}_{suffix}") for n in names] for names, _ in (fed, found))
        inputs, results = dict(zip(fed_names, fed[1], strict=True)), dict(zip(found_names, found[1], strict=True))
        like = dict(zip([*fed_names, *found_names], [*fed[0], *found[0]], strict=True))
        return self.write(suffix, inputs, outputs, results, like)

    def write(
        self,
        suffix: str,
        inputs: Mapping[str, Value],
        outputs: Sequence[Value],
        results: Mapping[str, Value],
        like: Mapping[str, str],
    ) -> ModelProto:
        source, given = self.source, self.given
        arguments = [*(given[name] for name in source.inputs), *inputs.values()]
        result = write(
            Graph(arguments, [*outputs, *results.values()], source.opsets),
            [*source.inputs, *inputs],
            [*source.output_names, *results],
            stored={value: source.value(name) for name, value in given.items() if name not in source.inputs},
            name=f"{source.proto.graph.name}_{suffix}",
        ).model
        _restore_signature(result, source, like)
        result.metadata_props.extend(source.proto.metadata_props)
        return result


def _variables_with_rows(export: _Export) -> list[bool]:
    """The rows are the first axis of the first input, and of every other input that is declared like it."""
    declared = _declared(export.source)
    inputs = {name: x for name in export.source.inputs if (x := export.given[name]).type.shape}
    leading = {name: declared[name].type.tensor_type.shape.dim[0] for name in inputs}
    if not inputs:
        raise ModelError("per_row needs an input with a batch axis")
    first = next(iter(leading.values()))
    with_rows = [
        inputs[name]
        for name, dim in leading.items()
        if max(dim.dim_value, 0) == max(first.dim_value, 0)
        and not (
            dim.dim_param and first.dim_param and dim.dim_param != first.dim_param and name not in export.wrt_names
        )
    ]
    if first.dim_value == 1:  # one row has nothing to mix with
        has_rows = {
            x: x.shape[:1] == (1,) and (x in with_rows or x.node is not None) for x in (*export.of, *export.wrt)
        }
    else:
        flow = follow([*export.of, *export.wrt], dict.fromkeys(with_rows, 0))
        for name, y in zip(export.of_names, export.of, strict=True):
            if (node := flow.mixed_by(y)) is not None:
                raise ModelError(printable(f"{name!r} has no Jacobian per row, since {node.blamed} may mix the rows"))
        has_rows = {x: flow.place(x) == Place(0) for x in (*export.of, *export.wrt)}
    for name, y in zip(export.of_names, export.of, strict=True):
        if not has_rows[y]:
            raise ModelError(f"{name!r} has no Jacobian per row, since its first axis does not hold the rows")
    return [has_rows[x] for x in export.wrt]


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


def _declared(source: Source) -> dict[str, ValueInfoProto]:
    return {item.name: item for item in (*source.proto.graph.output, *source.proto.graph.input)}


def _restore_signature(result: ModelProto, source: Source, like: Mapping[str, str]) -> None:
    """Declare inputs as the user did, and give everything else the user's names for dimensions."""
    declared = _declared(source)
    for item in result.graph.input:
        if item.name in source.inputs:
            item.CopyFrom(declared[item.name])
        else:
            for dim in item.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
            if not item.type.tensor_type.HasField("shape") and like[item.name] in declared:
                _name_dimensions(item, declared[like[item.name]])
    for item in result.graph.output:
        original = declared.get(like.get(item.name, item.name))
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
