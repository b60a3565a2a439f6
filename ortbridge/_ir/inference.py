"""Output types of one node: ONNX's own inference, sharpened where gradients need more."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from .attributes import Schema, node_proto, schema_of
from .dims import (
    Dim,
    Expression,
    Shape,
    broadcast_shapes,
    difference,
    fresh_dim,
    fresh_shape,
    function_of,
    is_static,
    minimum,
    product,
    quotient,
    static_size,
    total,
)
from .folding import LARGEST_FOLDED, slice_of
from .graph import UnknownRankError, Value, context
from .traits import COMPARISONS, REDUCTIONS
from .types import BOOL, UNDEFINED, Type, dtype_name, type_from_proto, type_to_proto

_TypeRule = Callable[..., Type | Sequence[Type] | None]
_TYPE_RULES: dict[tuple[str, str], _TypeRule] = {}

# These keep their first input's rank, also where ONNX gives up because an operand is computed.
_RANK_PRESERVING = frozenset(
    {"CenterCropPad", "MaxUnpool", "Pad", "Resize", "Slice", "Split", "Tile", "TopK", "ConvTranspose"}
)
_MOST_ANSWERS = 4096
_answers: dict[Hashable, list[Type]] = {}
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


def output_types(*op_types: str, domain: str = "") -> Callable[[_TypeRule], _TypeRule]:
    """Register `rule(*inputs, **attributes)`, which gives the output types or None to leave them to ONNX."""

    def register(rule: _TypeRule) -> _TypeRule:
        _TYPE_RULES.update({(domain, op_type): rule for op_type in op_types})
        return rule

    return register


def can_infer(op_type: str, domain: str) -> bool:
    return (domain, op_type) in _TYPE_RULES or schema_of(op_type, domain) is not None


def infer(
    op_type: str, domain: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any], count: int
) -> Sequence[Type]:
    """Raises ValueError for a node that no input shapes could make valid."""
    if rule := _TYPE_RULES.get((domain, op_type)):
        try:
            types = rule(*inputs, **attrs)
        except (UnknownRankError, AttributeError, IndexError, TypeError, ValueError):
            types = None  # ONNX explains a malformed node better
        types = [types] if isinstance(types, Type) else types
        if types is not None and len(types) >= count:
            return types[:count]
    schema = schema_of(op_type, domain)
    if schema is None:
        raise ValueError(f"{op_type} is not an operator of opset {context().opsets.get(domain, 1)}")
    if any(value is not None and value.dtype == UNDEFINED for value in inputs):
        return [Type(UNDEFINED)] * count
    types = _remembered(schema, inputs, attrs, count)
    first = inputs[0] if inputs else None
    if op_type in _RANK_PRESERVING and first is not None and first.type.shape is not None:
        types = [t.with_shape(fresh_shape(first.rank)) if t.shape is None else t for t in types]
    return types


def _remembered(schema: Schema, inputs: Sequence[Value | None], attrs: Mapping[str, Any], count: int) -> list[Type]:
    """Asking ONNX is slow, and a model repeats its layers. An answer with a new symbol holds for one node only."""
    items = (item for attr in attrs.values() for item in (attr if isinstance(attr, list) else [attr]))
    if not all(isinstance(item, int | float | str) for item in items):
        return _ask_onnx(schema, inputs, attrs, count)
    key = (id(schema), repr(attrs), count, *map(_what_onnx_sees, inputs))
    if (types := _answers.get(key)) is None:
        types = _ask_onnx(schema, inputs, attrs, count)
        given = {dim for value in inputs if value is not None for dim in value.type.shape or ()}
        if all(isinstance(dim, int) or dim in given for type_ in types for dim in type_.shape or ()):
            if len(_answers) >= _MOST_ANSWERS:
                _answers.clear()
            _answers[key] = types
    return types


def _what_onnx_sees(value: Value | None) -> Hashable:
    if value is None or value.data is None or value.data.size > LARGEST_FOLDED:
        return None if value is None else value.type
    return value.type, tuple(value.data.reshape(-1).tolist())


def _ask_onnx(schema: Schema, inputs: Sequence[Value | None], attrs: Mapping[str, Any], count: int) -> list[Type]:
    named = {f"i{index}": value for index, value in enumerate(inputs) if value is not None}
    names = ["" if value is None else f"i{index}" for index, value in enumerate(inputs)]
    outputs = [f"o{index}" for index in range(count)]
    node = node_proto(schema.onnx.name, schema.onnx.domain, names, outputs, attrs)
    opsets = [onnx.helper.make_opsetid(*item) for item in context().opsets.items()]
    data = {
        name: numpy_helper.from_array(value.data)
        for name, value in named.items()
        if value.data is not None and value.data.size <= LARGEST_FOLDED
    }
    # Sizes that do not fit are for the runtime to report: the node may be in a branch that never runs.
    blurs: list[Callable[[Shape | None], Shape | None]] = [
        lambda shape: shape,
        lambda shape: None if shape is None else fresh_shape(len(shape)),
        lambda shape: None,
    ]
    for blur in blurs:
        types = {name: type_to_proto(v.type.with_shape(blur(v.type.shape))) for name, v in named.items()}
        try:
            found = onnx.shape_inference.infer_node_outputs(schema.onnx, node, types, data, opset_imports=opsets)
        except _INFERENCE_ERRORS as error:
            failure, data = error, {}
        else:
            ours = {str(dim): dim for value in named.values() for dim in value.type.shape or ()}
            return [type_from_proto(found[o], symbols=ours) if o in found else Type(UNDEFINED) for o in outputs]
    given = ", ".join(dtype_name(value.dtype) for value in named.values())
    raise ValueError(f"{schema.onnx.name}({given}) is not valid: {failure}")


def sizes_in(shape: Value) -> list[Dim | None] | None:
    """The elements of a shape tensor, None where unknown; None if even their number is."""
    if shape.content is not None:
        return shape.content.reshape(-1).tolist()
    length = static_size(shape.type.shape)
    return None if length is None or length > LARGEST_FOLDED else [None] * length


def _as_shape(sizes: Sequence[Dim | None] | None) -> Shape | None:
    if sizes is None:
        return None
    return tuple(fresh_dim() if size is None or (isinstance(size, int) and size < 0) else size for size in sizes)


def _shared_dtype(inputs: Sequence[Value]) -> int:
    (dtype,) = {value.dtype for value in inputs} - {UNDEFINED} or {UNDEFINED}
    return dtype


@output_types("Abs", "Erf", "Exp", "Identity", "Log", "Neg", "Relu", "Sigmoid", "Sign", "Sqrt", "Tanh")
def _unary(x: Value) -> Type:
    return x.type


@output_types("Add", "Sub", "Mul", "Div", "Mod", "And", "Or", "Xor")
def _binary(a: Value, b: Value, **_: Any) -> Type:
    return Type(_shared_dtype([a, b]), broadcast_shapes([a.type.shape, b.type.shape]))


@output_types("Sum", "Mean", "Max", "Min")
def _variadic(*xs: Value) -> Type:
    return Type(_shared_dtype(xs), broadcast_shapes([x.type.shape for x in xs]))


@output_types(*COMPARISONS)
def _comparison(a: Value, b: Value) -> Type:
    return Type(BOOL, broadcast_shapes([a.type.shape, b.type.shape]))


@output_types("Pow")
def _power(x: Value, exponent: Value) -> Type:
    return Type(x.dtype, broadcast_shapes([x.type.shape, exponent.type.shape]))


@output_types("Where")
def _where(condition: Value, a: Value, b: Value) -> Type:
    return Type(_shared_dtype([a, b]), broadcast_shapes([v.type.shape for v in (condition, a, b)]))


@output_types("Cast")
def _cast(x: Value, to: int, **_: Any) -> Type:
    return Type(to, x.type.shape)


@output_types("Shape")
def _shape(x: Value, start: int = 0, end: int | None = None) -> Type:
    return Type(onnx.TensorProto.INT64, (fresh_dim() if x.type.shape is None else len(x.shape[start:end]),))


@output_types("MatMul")
def _matmul(a: Value, b: Value) -> Type | None:
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]]) or ()
    return Type(_shared_dtype([a, b]), (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


@output_types("Expand")
def _expand(x: Value, shape: Value) -> Type:
    return Type(x.dtype, broadcast_shapes([x.type.shape, _as_shape(sizes_in(shape))]))


@output_types("ConstantOfShape")
def _constant_of_shape(shape: Value, value: Any = None) -> Type:
    dtype = onnx.TensorProto.FLOAT if value is None else onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return Type(dtype, _as_shape(sizes_in(shape)))


@output_types("Flatten")
def _flatten(x: Value, axis: int = 1) -> Type:
    return Type(x.dtype, (product(x.shape[:axis]), product(x.shape[axis:])))


@output_types("Reshape")
def _reshape(x: Value, shape: Value, allowzero: int = 0) -> Type:
    sizes = sizes_in(shape)
    if sizes is None:
        return Type(x.dtype)
    known = x.type.shape
    if not allowzero:
        sizes = [(known[i] if known else None) if size == 0 else size for i, size in enumerate(sizes)]
    missing = [i for i, size in enumerate(sizes) if size is None or size == -1]
    if len(missing) == 1 and known is not None:
        sizes[missing[0]] = quotient(known, [size for size in sizes if size is not None and size != -1])
    result = _as_shape(sizes)
    before, after = static_size(known), static_size(result)
    # Sizes that cannot hold must not be folded, or the runtime would never get to report the node.
    return Type(x.dtype, result if None in (before, after) or before == after else fresh_shape(len(sizes)))


@output_types("Slice")
def _slice(x: Value, starts: Value, ends: Value, axes: Any = None, steps: Any = None) -> Type | None:
    first, last = sizes_in(starts), sizes_in(ends)
    if first is None or last is None or (axes is not None and axes.data is None):
        return None
    strides = [1] * len(first) if steps is None else sizes_in(steps) or [None] * len(first)
    shape = list(x.shape)
    chosen = range(len(first)) if axes is None else axes.data.tolist()
    for axis, start, end, step in zip(chosen, first, last, strides, strict=True):
        size = shape[axis]
        if start == 0 and step == 1 and (end == size or (isinstance(end, int) and end >= 2**31 - 1)):
            continue
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            # The runtime reads the largest integer as "to the far end" in both directions.
            end = -size - 1 if step < 0 and end in (2**31 - 1, 2**63 - 1) else end
            shape[axis] = len(range(size)[slice_of(size, start, end, step)])
        else:
            shape[axis] = _sliced(size, start, end, step)
    return Type(x.dtype, tuple(shape))


def _sliced(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    if start is None or end is None or step is None:
        return fresh_dim()
    if step == 1 and not any(isinstance(bound, int) and bound < 0 for bound in (start, end)):
        stop = size if isinstance(end, int) and end >= 2**31 - 1 else minimum(size, end)
        if (length := difference(stop, start)) is not None:
            return length
    return function_of("slice", size, start, end, step)


@output_types("Concat")
def _concat(*xs: Value, axis: int) -> Type | None:
    """The runtime lets an empty input differ in its other sizes too, so only those that all share are certain."""
    if all(is_static(x.type.shape) for x in xs):
        return None
    others = {(*x.shape[: axis % x.rank], None, *x.shape[axis % x.rank + 1 :]) for x in xs}
    if len(others) > 1 or not -xs[0].rank <= axis < xs[0].rank:
        return None
    length = total(x.shape[axis] for x in xs)
    return Type(_shared_dtype(xs), tuple(length if size is None else size for size in others.pop()))


@output_types("Split")
def _split(x: Value, sizes: Value, axis: int = 0) -> list[Type] | None:
    """ONNX gives no shape at all unless it is shown the sizes, and it is shown only short constants."""
    count = static_size(sizes.type.shape)
    if count is None or (sizes.data is not None and count <= LARGEST_FOLDED):
        return None
    whole, lengths = x.shape[axis], [] if sizes.data is None else sizes.data.reshape(-1).tolist()
    if not lengths or min(lengths) < 0 or (isinstance(whole, int) and sum(lengths) != whole):
        lengths = list(fresh_shape(count))
    before, after = x.shape[: axis % x.rank], x.shape[axis % x.rank + 1 :]
    return [Type(x.dtype, (*before, length, *after)) for length in lengths]


@output_types("Pad")
def _pad(x: Value, pads: Value, fill: Any = None, axes: Value | None = None, **_: Any) -> Type | None:
    chosen = np.arange(x.rank) if axes is None else axes.data
    if is_static(x.type.shape) or chosen is None or pads.data is None or (pads.data < 0).any():
        return None
    shape, (heads, tails) = list(x.shape), pads.data.reshape(2, -1).tolist()
    for axis, head, tail in zip(chosen.tolist(), heads, tails, strict=True):
        shape[axis] = total([shape[axis], head, tail])
    return Type(x.dtype, tuple(shape))


@output_types("Range")
def _range(start: Value, limit: Value, delta: Value, **_: Any) -> Type | None:
    (first,), (last,), (step,) = (sizes_in(bound) or [None] for bound in (start, limit, delta))
    is_size = first is not None and not (isinstance(first, int | float) and first < 0)
    if is_size and step == 1 and isinstance(last, str | Expression) and (size := difference(last, first or 0)):
        return Type(start.dtype, (size,))
    # With floats, the count depends on how the runtime rounds.
    return Type(start.dtype, fresh_shape(1)) if start.is_float else None


@output_types("Squeeze")
def _squeeze(x: Value, axes: Value | None = None) -> Type | None:
    count = None if axes is None or axes.data is not None else static_size(axes.type.shape)
    return Type(x.dtype, fresh_shape(x.rank - count)) if count else None


@output_types("Unsqueeze")
def _unsqueeze(x: Value, axes: Value) -> Type | None:
    count = None if axes.data is not None else static_size(axes.type.shape)
    return Type(x.dtype, fresh_shape(x.rank + count)) if count else None


@output_types(*REDUCTIONS)
def _reduction(x: Value, axes: Value | None = None, keepdims: int = 1, **_: Any) -> Type | None:
    if axes is None or axes.data is not None:
        return None
    if keepdims:
        return Type(x.dtype, fresh_shape(x.rank))
    count = static_size(axes.type.shape)
    return Type(x.dtype, fresh_shape(x.rank - count) if count else None)
