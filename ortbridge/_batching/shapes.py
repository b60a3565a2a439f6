"""Rules by family: elementwise operators, views, reductions, and what acts along an axis."""

from __future__ import annotations

from collections.abc import Sequence

from .._ir import traits
from .._ir.builder import like, op
from .._ir.dims import is_static, product, static_size
from .._ir.graph import Value
from .._ir.rewriting import assume_shape
from .._ir.tensors import along, count, full, full_like, narrow, reshape, unsqueeze, zeros_like
from .batch import BatchedNode, batching, shifted

_Stacks = Sequence[Value] | None


@batching("com.microsoft.MatMulNBits")
@batching(*traits.UNARY, "Bernoulli", "Det", "Dropout", "RandomNormalLike", "RandomUniformLike", "Trilu")
def on_the_first_input(call: BatchedNode) -> _Stacks:
    return call.same([call.stack(0), *call.inputs[1:]]) if call.only(0) else None


@batching(*traits.BROADCASTING)
def broadcasting(call: BatchedNode) -> _Stacks:
    inputs = [call.aligned(position, call.node.outputs[0].rank) for position in range(len(call.inputs))]
    if call.node.kind == "PRelu":  # only its slope is broadcast
        inputs[0] = call.stack(0)
    return call.same(inputs)


@batching(*traits.RESHAPES)
def view(call: BatchedNode) -> Value | _Stacks:
    batch, kind, (y,) = call.batch, call.node.kind, call.node.outputs
    x, setting = call.inputs[0], call.optional(1)
    if call.only(0) and is_static(y.shape):
        if (folded := batch.folded(x)) is None or not y.rank:
            return reshape(x, [batch.size, *y.shape])
        folded = reshape(folded, [batch.size * y.shape[0], *y.shape[1:]])
        return batch.unfold(assume_shape(folded, (product([batch.dim, y.shape[0]]), *y.shape[1:])), y, y.shape[0])
    if not call.only(0):
        return None
    if kind == "Flatten":
        sizes, axis = call.dims(0), call.attr("axis")
        return reshape(x, [batch.size, count(sizes[:axis]), count(sizes[axis:])])
    if kind == "Reshape":
        return call.same([x, [batch.size if call.attr("allowzero") else 0, setting]])
    return call.same([x, shifted(setting)]) if setting is not None and static_size(setting.shape) else None


@batching("Transpose")
def transpose(call: BatchedNode) -> _Stacks:
    perm = call.attr("perm") or range(call.node.outputs[0].rank)[::-1]
    return call.same(call.inputs, perm=[0, *map(shifted, perm)])


@batching("Expand", "Tile")
def repeat(call: BatchedNode) -> _Stacks:
    if not call.only(0):
        return None
    x = call.aligned(0, call.node.outputs[0].rank)
    return call.same([x, call.inputs[1] if call.node.kind == "Expand" else [1, call.inputs[1]]])


@batching("Slice")
def slice_(call: BatchedNode) -> _Stacks:
    (x, starts, ends), axes = call.inputs[:3], call.optional(3)
    if not call.only(0) or (axes is None and not is_static(starts.shape)):
        return None
    axes = like(list(range(starts.shape[0])), starts) if axes is None else axes
    return call.same([x, starts, ends, shifted(axes), call.optional(4)])


@batching("Pad")
def pad(call: BatchedNode) -> _Stacks:
    if not call.only(0):
        return None
    (x, pads), fill, axes = call.inputs[:2], call.optional(2), call.optional(3)
    if axes is not None:
        return call.same([x, pads, fill, shifted(axes)])
    return call.same([x, [0, narrow(pads, 0, 0, x.rank - 1), 0, narrow(pads, 0, x.rank - 1)], fill])


@batching(*traits.REDUCTIONS)
def reduction(call: BatchedNode) -> _Stacks:
    x, axes, y = call.inputs[0], call.optional(1), call.node.outputs[0]
    if not call.only(0):
        return None
    if call.node.kind == "ReduceSum" and is_static(y.shape) and static_size(y.shape) == static_size(x.shape[1:]):
        return [reshape(x, [call.batch.size, *y.shape])]  # as the bias gradient of a single row is
    length = 0 if axes is None else static_size(axes.shape)
    if length or call.attr("noop_with_empty_axes"):
        return call.same([x, None if axes is None else shifted(axes)])
    if length is None:
        return None  # whether it reduces everything is known only at run time
    if x.rank == 1:
        return call.same([unsqueeze(x, [1]), [1]], keepdims=0)
    return call.same([x, list(range(1, x.rank))])


@batching("CumProd", "CumSum")
def cumulative(call: BatchedNode) -> _Stacks:
    return call.same([call.inputs[0], shifted(call.inputs[1])]) if call.only(0) else None


@batching("DFT")
def fourier_transform(call: BatchedNode) -> _Stacks:
    axis = call.optional(2)
    return (
        call.same([call.inputs[0], call.optional(1), None if axis is None else shifted(axis)]) if call.only(0) else None
    )


@batching(*traits.ALONG_AXIS)
def along_an_axis(call: BatchedNode) -> _Stacks:
    default, tensors, _ = traits.ALONG_AXIS[call.node.kind]
    positions = range(len(call.inputs) if tensors is None else tensors)
    if not call.only(*positions):
        return None
    inputs = [*map(call.stack, positions), *call.inputs[len(positions) :]]
    return call.same(inputs, axis=shifted(call.node.attrs.get("axis", default)))


@batching("LayerNormalization")
def layer_normalization(call: BatchedNode) -> _Stacks:
    if call.only(0):
        return along_an_axis(call)
    axis, rank = call.attr("axis"), call.node.outputs[0].rank
    y, *statistics = call.same([call.stack(0), full(call.dims(0)[axis:], 1, call.inputs[1].dtype)], axis=shifted(axis))
    y = y * call.aligned(1, rank)
    return [y if call.optional(2) is None else y + call.aligned(2, rank), *statistics]


@batching("DequantizeLinear", "OneHot", "QuantizeLinear")
def with_an_axis(call: BatchedNode) -> _Stacks:
    if not call.only(0) or call.attr("block_size"):
        return None
    return call.same(call.inputs, axis=shifted(call.attr("axis")))


@batching("BatchNormalization", "InstanceNormalization")
def per_channel(call: BatchedNode) -> Value | None:
    """Where the weights vary. With shared ones the batch is folded into the rows."""
    batch, y = call.batch, call.node.outputs[0]
    if y.rank < 2 or any(x.dtype != y.dtype for x in call.inputs) or call.node.attrs.get("training_mode"):
        return None
    scale, bias, *statistics = (
        unsqueeze(x, [1, *range(3, y.rank + 1)]) if varies else along(x, 1, y.rank)
        for x, varies in zip(call.inputs[1:], call.varies[1:], strict=True)
    )
    x, epsilon = call.inputs[0], call.attr("epsilon")
    if statistics:
        return (x - statistics[0]) * (scale / op.Sqrt(statistics[1] + epsilon)) + bias
    first = op.Gather(call.inputs[1], 0) if call.varies[1] else call.inputs[1]
    plain = op.InstanceNormalization(
        batch.fold(x) if call.varies[0] else x, full_like(first, 1), zeros_like(first), epsilon=epsilon
    )
    return (batch.unfold(plain, y, call.dims(0)[0]) if call.varies[0] else plain) * scale + bias
