"""Which axes of a node's inputs are which axes of its outputs, in the manner of an Einsum's labels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from . import traits
from .graph import Node, UnknownRankError, Value
from .registry import entered
from .standard_types import einsum_labels

Labelled = Sequence[Hashable]


class AxisLabels(NamedTuple):
    """A label for each axis of the first inputs; the other inputs, and those with None, are settings or weights.

    Positions on an axis never meet if its label is on the outputs, unless it is among those acted `along`.
    """

    inputs: Sequence[Labelled | None]
    outputs: Sequence[Labelled]
    along: Collection[Hashable] = ()


_LABELLERS: dict[str, Callable[[Node], AxisLabels | None]] = {}
_labels = partial(entered, _LABELLERS)


def axis_labels(node: Node) -> AxisLabels | None:
    """None for an operator that is not known here, and where its ranks or axes are known only at run time."""
    labeller = _LABELLERS.get(node.kind)
    try:
        return None if labeller is None else labeller(node)
    except (UnknownRankError, _ComputedAxesError):
        return None


def is_uniform(value: Value, axis: int, outer: Mapping[Value, Value]) -> bool:
    """Whether all positions on an axis of a value are known to hold the same. `outer` says what inputs hold."""
    pending, seen = [(value, axis)], set()
    while pending:
        value, axis = item = pending.pop()
        node = value.node
        if value.type.shape is None:
            return False
        if item in seen or value.shape[axis] == 1 or (node is not None and node.kind == "ConstantOfShape"):
            continue
        seen.add(item)
        if value in outer:
            pending.append((outer[value], axis))
            continue
        if value.data is not None and value.data.size and (value.data == value.data.take([0], axis)).all():
            continue
        labels = None if node is None or node.is_random else axis_labels(node)
        if node is None or labels is None:
            return False
        label = labels.outputs[node.outputs.index(value)][axis]
        if label in labels.along and node.kind != "Tile":
            return False
        pairs = zip(node.inputs, labels.inputs, strict=False)
        sources = [(x, list(own).index(label)) for x, own in pairs if x is not None and own and label in own]
        if not sources and node.kind != "Expand":
            return False
        pending += sources
    return True


class _ComputedAxesError(Exception):
    pass


def _microsoft(names: str) -> list[str]:
    return [f"com.microsoft.{name}" for name in names.split()]


def _in_order(x: Value) -> range:
    return range(x.rank)


def _from_the_end(x: Value | None, stop: int = 0) -> list[Hashable]:
    """Labels for broadcasting, for all axes but the last `stop`."""
    return [] if x is None else list(range(stop - x.rank, 0))


def _numbers(node: Node, position: int) -> list[int] | None:
    value = node.inputs[position] if position < len(node.inputs) else None
    if value is not None and value.data is None:
        raise _ComputedAxesError
    return None if value is None else value.data.reshape(-1).tolist()


def _acting_along(node: Node, axes: Collection[int], tensors: int | None = 1) -> AxisLabels:
    x = node.inputs[0]
    labels = _in_order(x)
    return AxisLabels([labels] * len(node.inputs[:tensors]), [labels] * len(node.outputs), {a % x.rank for a in axes})


@_labels(*traits.BROADCASTING, *_microsoft("QLinearAdd QLinearMul QLinearWhere"))
def _broadcasting(node: Node) -> AxisLabels:
    return AxisLabels(list(map(_from_the_end, node.inputs)), [_from_the_end(node.outputs[0])])


@_labels(*traits.UNARY, "Bernoulli", "Dropout", "Expand", "RandomNormalLike", "RandomUniformLike", "StringConcat")
@_labels("QuantizeLinear", "DequantizeLinear", *_microsoft("QuantizeLinear DequantizeLinear"))
@_labels(*_microsoft("QLinearLeakyRelu QLinearSigmoid MurmurHash3"))
@_labels(*(f"ai.onnx.ml.{name}" for name in ("Binarizer", "CategoryMapper", "LabelEncoder")))
def _unary(node: Node) -> AxisLabels:
    tensors = node.inputs[: 2 if node.kind == "StringConcat" else 1]
    return AxisLabels(list(map(_from_the_end, tensors)), list(map(_from_the_end, node.outputs)))


@_labels("DynamicQuantizeLinear")
def _with_one_scale(node: Node) -> AxisLabels:
    labels = _in_order(node.inputs[0])
    return AxisLabels([labels], [labels, (), ()], labels)


@_labels("Transpose")
def _transpose(node: Node) -> AxisLabels:
    labels = _in_order(node.inputs[0])
    return AxisLabels([labels], [node.attrs.get("perm") or labels[::-1]])


@_labels("Squeeze", "Unsqueeze")
def _unit_axes(node: Node) -> AxisLabels | None:
    if not (axes := _numbers(node, 1)):
        return None
    longer = _in_order(node.inputs[0] if node.kind == "Squeeze" else node.outputs[0])
    shorter = [axis for axis in longer if axis not in axes and axis - len(longer) not in axes]
    return AxisLabels([longer], [shorter]) if node.kind == "Squeeze" else AxisLabels([shorter], [longer])


def _reduced(node: Node, axes: Collection[int]) -> AxisLabels:
    labels, keeps = _in_order(node.inputs[0]), node.attrs.get("keepdims", 1)
    axes = {axis % len(labels) for axis in axes}
    return AxisLabels([labels], [["unit" if a in axes else a for a in labels if keeps or a not in axes]])


@_labels(*traits.REDUCTIONS)
def _reduction(node: Node) -> AxisLabels:
    return _reduced(
        node, _numbers(node, 1) or ([] if node.attrs.get("noop_with_empty_axes") else _in_order(node.inputs[0]))
    )


@_labels(*traits.ALONG_AXIS)
def _along_axis(node: Node) -> AxisLabels:
    use, rank = traits.ALONG_AXIS[node.kind], node.inputs[0].rank
    axis = node.attrs.get("axis", use.default) % rank
    if node.kind in ("ArgMax", "ArgMin"):
        return _reduced(node, [axis])
    labels = _acting_along(node, range(axis, rank if use.trailing else axis + 1), use.tensors)
    if node.kind == "GatherElements":  # each index picks for itself
        picked = ["picked" if label == axis else label for label in range(rank)]
        return AxisLabels([picked, range(rank)], labels.outputs)
    return labels


@_labels("CumSum", "CumProd")
def _cumulative(node: Node) -> AxisLabels:
    return _acting_along(node, _numbers(node, 1) or ())


@_labels("DFT")
def _dft(node: Node) -> AxisLabels:
    return _acting_along(node, [*(_numbers(node, 2) or [-2]), -1])


@_labels("Trilu")
def _trilu(node: Node) -> AxisLabels:
    return _acting_along(node, [-2, -1])


@_labels("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node) -> AxisLabels:
    return _acting_along(node, node.attrs.get("axes", (0, 2, 3)))


@_labels(*_microsoft("QLinearSoftmax"))
def _quantised_softmax(node: Node) -> AxisLabels:
    axis, rank = node.attrs.get("axis", -1), node.inputs[0].rank
    return _acting_along(node, [axis] if node.attrs.get("opset", 13) >= 13 else range(axis % rank, rank))


@_labels(*_microsoft("QLinearConcat"))
def _quantised_concat(node: Node) -> AxisLabels:
    labels = _in_order(node.outputs[0])
    inputs = [labels if position % 3 == 2 else None for position in range(len(node.inputs))]
    return AxisLabels(inputs, [labels], [node.attrs["axis"] % len(labels)])


@_labels("Slice")
def _slice(node: Node) -> AxisLabels:
    x, y = node.inputs[0], node.outputs[0]
    count = node.inputs[1].shape[0]
    axes = _numbers(node, 3) or (range(count) if isinstance(count, int) else _in_order(x))
    steps = _numbers(node, 4) or [1] * len(axes)
    return _acting_along(
        node, [a for a, step in zip(axes, steps, strict=True) if step != 1 or x.shape[a] != y.shape[a]]
    )


@_labels("Pad")
def _pad(node: Node) -> AxisLabels:
    axes, pads = _numbers(node, 3) or _in_order(node.inputs[0]), node.inputs[1].content
    amounts = [None] * 2 * len(axes) if pads is None else pads.tolist()
    return _acting_along(node, [axis for i, axis in enumerate(axes) if amounts[i :: len(axes)] != [0, 0]])


@_labels("Tile")
def _tile(node: Node) -> AxisLabels:
    repeats = node.inputs[1].content
    return _acting_along(node, [axis for axis in _in_order(node.inputs[0]) if repeats is None or repeats[axis] != 1])


@_labels("Resize", "CenterCropPad")
def _resize(node: Node) -> AxisLabels:
    x, *_, sizes = node.inputs
    axes = node.attrs.get("axes") or _in_order(x)
    if sizes.content is None or node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return _acting_along(node, axes)
    pairs = zip(axes, sizes.content.tolist(), strict=False)
    return _acting_along(node, [axis for axis, size in pairs if size != (1 if sizes.is_float else x.shape[axis])])


@_labels(*traits.BATCH_FIRST, "MaxUnpool", "RotaryEmbedding", "Attention", "TfIdfVectorizer")
@_labels(*_microsoft("QLinearConv QLinearAveragePool QLinearGlobalAveragePool"))
@_labels(*(f"ai.onnx.ml.{name}" for name in ("SVMClassifier", "SVMRegressor", "LinearClassifier")))
@_labels(*(f"ai.onnx.ml.TreeEnsemble{name}" for name in ("", "Classifier", "Regressor")))
def _batch_first(node: Node) -> AxisLabels | None:
    def own(x: Value, name: Hashable) -> list[Hashable]:
        return ["batch", *((name, axis) for axis in range(1, x.rank))]

    if node.inputs[0].rank < 2 or node.attrs.get("training_mode"):
        return None
    if node.kind == "BatchNormalization":
        return _acting_along(node, [])
    if node.kind.endswith(("Pool", "Normalization", "LRN")):  # the channels stay where they are
        return _acting_along(node, range(2 if node.kind.endswith("Pool") else 1, node.inputs[0].rank))
    several = {"Attention": range(7), "MaxUnpool": (0, 1), "RotaryEmbedding": (0, 3) if node.inputs[3:] else (0, 1, 2)}
    batched = traits.BATCH_FIRST.get(node.kind) or several.get(node.kind, (0,))
    inputs = [own(x, i) if i in batched and x is not None else None for i, x in enumerate(node.inputs)]
    if node.kind == "Attention" and len(inputs) > 3 and inputs[3] and len(inputs[3]) < 4:
        inputs[3] = None  # a mask broadcasts from the right
    return AxisLabels(inputs, [own(y, "output") for y in node.outputs])


_MATRIX_PRODUCTS = {
    **dict.fromkeys(("MatMul", "MatMulInteger", *_microsoft("MatMulIntegerToFloat DynamicQuantizeMatMul")), 1),
    "QLinearMatMul": 3,
}


@_labels(*_MATRIX_PRODUCTS)
def _matmul(node: Node) -> AxisLabels:
    position = _MATRIX_PRODUCTS[node.kind]
    a, b = node.inputs[0], node.inputs[position]
    rows, columns = ["row"] * (a.rank > 1), ["column"] * (b.rank > 1)
    left, right = [*_from_the_end(a, 2), *rows, "summed"], [*_from_the_end(b, 2), "summed", *columns]
    result = [*_from_the_end(max(a, b, key=lambda x: x.rank), 2), *rows, *columns]
    along = [*left] if node.op_type == "DynamicQuantizeMatMul" else []  # one scale serves the whole operand
    return AxisLabels([left, *[None] * (position - 1), right], [result], along)


@_labels(*_microsoft("MatMulNBits MatMulBnb4"))
def _packed_matmul(node: Node) -> AxisLabels:
    leading = _from_the_end(node.inputs[0], 1)
    return AxisLabels([[*leading, "summed"]], [[*leading, "column"]])


@_labels("Gemm", *_microsoft("QGemm"))
def _gemm(node: Node) -> AxisLabels:
    left, right = [-2, "summed"], ["summed", -1]
    left, right = left[:: -1 if node.attrs.get("transA") else 1], right[:: -1 if node.attrs.get("transB") else 1]
    if node.kind == "Gemm":
        return AxisLabels([left, right, *map(_from_the_end, node.inputs[2:])], [[-2, -1]])
    return AxisLabels([left, None, None, right, None, None, *map(_from_the_end, node.inputs[6:7])], [[-2, -1]])


@_labels("Einsum")
def _einsum(node: Node) -> AxisLabels:
    terms, result = einsum_labels(node.attrs["equation"], node.inputs)
    return AxisLabels(terms, [result], [label for term in terms for label in term if term.count(label) > 1])


@_labels("Det")
def _det(node: Node) -> AxisLabels:
    labels = _in_order(node.inputs[0])
    return AxisLabels([labels], [labels[:-2]])


@_labels("Gather", *_microsoft("GatherBlockQuantized"))
def _gather(node: Node) -> AxisLabels:
    table, indices = _in_order(node.inputs[0]), _from_the_end(node.inputs[1])
    axis = node.attrs.get("axis", node.attrs.get("gather_axis", 0)) % len(table)
    return AxisLabels([table, indices], [[*table[:axis], *indices, *table[axis + 1 :]]])


@_labels("GatherND")
def _gather_nd(node: Node) -> AxisLabels | None:
    data, indices = node.inputs
    shared, depth = node.attrs.get("batch_dims", 0), indices.shape[-1]
    if not isinstance(depth, int):
        return None
    picks = [*range(shared), *_from_the_end(indices, 1)[shared:]]
    return AxisLabels([_in_order(data), [*picks, "depth"]], [[*picks, *range(shared + depth, data.rank)]])


@_labels("OneHot", "ai.onnx.ml.OneHotEncoder")
def _one_hot(node: Node) -> AxisLabels:
    labels: list[Any] = list(_in_order(node.inputs[0]))
    axis = node.attrs.get("axis", -1) % (len(labels) + 1)
    return AxisLabels([labels], [[*labels[:axis], "class", *labels[axis:]]])


@_labels("ReverseSequence")
def _reverse_sequence(node: Node) -> AxisLabels:
    labels = _acting_along(node, [node.attrs.get("time_axis", 0)])
    return labels._replace(inputs=[*labels.inputs, [node.attrs.get("batch_axis", 1)]])


@_labels("RNN", "GRU", "LSTM")
def _recurrent(node: Node) -> AxisLabels:
    # b: batch, t: time, d: direction, f: feature, h: hidden
    x, y, state = ("btf", "btdh", "bdh") if node.attrs.get("layout") else ("tbf", "tdbh", "dbh")
    return AxisLabels([x, None, None, None, "b", state, state], [y, state, state][: len(node.outputs)], "tdh")


@_labels("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _likelihood(node: Node) -> AxisLabels:
    scores = _in_order(node.inputs[0])
    targets = [0, *scores[2:]]
    outputs = [targets if node.attrs.get("reduction") == "none" else [], scores]
    return AxisLabels([scores, targets], outputs[: len(node.outputs)], [1])
