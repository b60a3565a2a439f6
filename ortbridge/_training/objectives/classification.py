"""Reading a classifier: its class labels, and the logits behind its probabilities."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ..._ir import traits
from ..._ir.axes import Place, follow
from ..._ir.axis_labels import axis_labels
from ..._ir.builder import op
from ..._ir.dims import Dim, describe
from ..._ir.graph import Node, Value, ordered_nodes
from ..._ir.rewriting import behind
from ..._ir.tensors import move_axis, squeeze, widen
from ..._model.source import Source
from ..._tracing.tracer import look_up
from ...errors import InputError, ModelError
from .cross_entropy import Logits
from .rows import split_out

_MOVES = traits.VIEWS | traits.CASTS | {"Transpose"}
_CONVOLUTIONS = frozenset({"Conv", "ConvInteger", "ConvTranspose", "QLinearConv"})
_PRODUCTS = frozenset({"Einsum", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits", "QLinearMatMul"})
_SMALLEST_PROBABILITY = 1e-30


def _ancestors(source: Source, name: str) -> list[NodeProto]:
    """The node that writes a tensor, the node that writes that one's first input, and so on."""
    writers = {output: node for node in source.proto.graph.node for output in node.output}
    chain = []
    while (node := writers.pop(name, None)) is not None and node.input:
        chain.append(node)
        name = node.input[0]
    return chain


def declared_classes(source: Source, output: str) -> np.ndarray | None:
    """The labels that the model gives to the columns of an output."""
    chain = _ancestors(source, output)
    for node in chain:
        if node.op_type not in ("Identity", "Cast", "Normalizer", "ZipMap", "LinearClassifier"):
            break
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (labels := helper.get_attribute_value(attribute)):
                return np.array([label.decode() if isinstance(label, bytes) else label for label in labels])
    same = {output}
    for node in chain:
        if node.op_type not in ("Identity", "Cast"):
            break
        same.add(node.input[0])
    graph = source.proto.graph
    winners = {node.output[0] for node in graph.node if node.op_type == "ArgMax" and node.input[0] in same}
    tables = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 1}
    for node in graph.node:
        if node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[1] in winners and node.input[0] in tables:
            return np.array(source.read(tables[node.input[0]]).tolist())
    return None


class ClassAxis(NamedTuple):
    """Where scores have their `size` classes. Without a place, every entry is a yes or no of its own."""

    place: Place | None = None
    size: Dim = 1


class Scores(NamedTuple):
    """A tensor laid out as the model's output is, and how it becomes probabilities.

    The links: "softmax" over the classes; "sigmoid" of each entry; "one_vs_rest", sigmoids that are then
    scaled to sum to one; "identity" for what are probabilities already. `normalised` is the input of the
    model's own Softmax, and its axis.
    """

    value: Value
    link: str
    normalised: tuple[Value, int] | None = None

    def class_axis(self, z: Value, name: str, inputs: Iterable[Value], axis: int | None) -> ClassAxis:
        """Where `z`, which is `value` with its rows first, has the classes. `axis` is the user's, on `value`."""
        if z.type.shape is None:
            raise ModelError(f"the rank of {name!r} cannot be read from the model, so it cannot hold class scores")
        if axis is not None and not -self.value.rank <= axis < self.value.rank:
            raise InputError(f"axis={axis}, but {name!r} has shape {describe(self.value.shape)}")
        if self.link == "sigmoid":
            return ClassAxis()
        chosen = None if axis is None else _followed(z, self.value, axis)
        found = self.normalised and _followed(z, *self.normalised)
        if chosen and found and chosen != found:
            raise InputError(f"axis={axis}, but the Softmax that makes {name!r} acts on another axis")
        if not (found := found or chosen):
            wide = [a for a in range(1, z.rank) if z.shape[a] != 1]
            if not wide or z.rank == 2:
                return ClassAxis(Place(1), z.shape[1]) if wide else ClassAxis()
            found = (layer := _last_layer(self.value, inputs)) and _followed(z, *layer)
            if not found and len(wide) == 1:
                found = ClassAxis(Place(wide[0]), z.shape[wide[0]])
            if not found or (found.place is None and 1 not in z.shape[1:]):
                raise ModelError(
                    f"the graph does not show which axis of {name!r}, of shape {describe(self.value.shape)}, holds "
                    "the classes; say it as in NegLogLearningLoss(axis=1)"
                )
        if found.place is not None and found.place.axis == 0:
            raise ModelError(f"the classes of {name!r} lie on the axis of its rows")
        return found

    def logits(self, z: Value, classes: ClassAxis) -> Logits:
        """From `value` with its rows first."""
        z = widen(z)
        if classes.place is not None:
            z = move_axis(*split_out(z, classes.place, classes.size), -1)
        elif self.link != "sigmoid" and z.rank > 1 and z.shape[-1] != 1:
            z = op.Unsqueeze(z, [z.rank])
        z = squeeze(z, [axis for axis in range(1, z.rank - 1) if z.shape[axis] == 1])
        if self.link == "identity":
            z, rest = (op.Log(op.Max(p, _SMALLEST_PROBABILITY)) for p in (z, 1 - z))
            z = z - rest if classes.place is None else z
        return Logits(z, classes.place is None, self.link == "one_vs_rest")


def _followed(z: Value, origin: Value, axis: int) -> ClassAxis | None:
    if origin.shape[axis] == 1:
        return ClassAxis()
    place = follow([z], {origin: axis}).place(z)
    return None if place is None else ClassAxis(place, origin.shape[axis])


def _last_layer(scores: Value, inputs: Iterable[Value]) -> tuple[Value, int] | None:
    """The output of the last linear layer or Softmax before the scores, and the axis of its features."""
    from_inputs, last = set(inputs), None
    for node in ordered_nodes([scores]):
        if not from_inputs.isdisjoint(node.operands) and node.kind not in traits.SHAPE_READERS:
            from_inputs.update(node.outputs)
            last = node if node.op_type in {*_CONVOLUTIONS, *_PRODUCTS, "Softmax"} else last
    if last is None or last.outputs[0].type.shape is None:
        return None
    if last.op_type not in _PRODUCTS:
        return last.outputs[0], 1 if last.op_type in _CONVOLUTIONS else last.attrs.get("axis", -1)
    if (labels := axis_labels(last)) is None:
        return None
    pairs = zip(last.inputs, labels.inputs, strict=False)
    of_data = {label for value, own in pairs if value in from_inputs for label in own or ()}
    features = [axis for axis, label in enumerate(labels.outputs[0]) if label not in of_data]
    return (last.outputs[0], features[0]) if len(features) == 1 else None


def labelling(source: Source, output: str) -> str | None:
    """Whether the model itself picks "one" class or "several" from an output; None if it does not say."""
    thresholded = [node.input[0] for node in source.proto.graph.node if node.op_type == "Binarizer"]
    if any(node.op_type == "Sigmoid" for name in thresholded for node in _ancestors(source, name)[:2]):
        return "several"
    return None if declared_classes(source, output) is None else "one"


def find_scores(
    source: Source, tensors: Mapping[str, Value], output: str, from_logits: bool | str | None, picks: str | None
) -> Scores:
    """`from_logits` may also be "else": look for the logits, and take the output if nothing shows them.

    `picks` is as `labelling` gives it, or "probabilities" to take the output for those without looking behind it.
    """
    value = look_up(tensors, output)
    if picks == "probabilities":
        return Scores(value, "identity")
    if from_logits is True:
        return Scores(value, "softmax")
    held, is_normalised = value, False
    for proto in _ancestors(source, output):
        if proto.op_type == "Normalizer" and any(attribute.s == b"L1" for attribute in proto.attribute):
            held, is_normalised = tensors[proto.input[0]], True
        elif proto.op_type not in ("Identity", "Cast", "ZipMap"):
            break
    node = _maker(held)
    if node is not None and node.kind in ("Softmax", "LogSoftmax"):
        z, axis = node.inputs[0], node.attrs.get("axis", -1)
        logits = _laid_out(z, held)
        if behind(held, _MOVES).node is node or _followed(logits, z, axis):  # else some classes were cut off
            return Scores(logits, "softmax", (z, axis))
    if node is not None and node.kind == "Concat" and (sigmoid := _complemented_sigmoid(node)):
        return Scores(sigmoid.inputs[0], "sigmoid")
    if node is not None and node.kind == "Sigmoid":
        z = node.inputs[0]
        if z.type.shape and z.rank > 1 and z.shape[-1] != 1 and (is_normalised or picks == "one"):
            return Scores(_laid_out(z, held), "one_vs_rest", (z, -1))
        return Scores(_laid_out(z, held), "sigmoid")
    if from_logits == "else" or (from_logits is None and not is_normalised and _is_linear(node)):
        return Scores(value, "softmax")
    if from_logits is None and picks is None:
        raise ModelError(
            f"the output {output!r} comes from neither a Softmax, a Sigmoid nor a linear layer; say what it holds "
            "with from_logits=True (logits) or from_logits=False (probabilities), as in "
            "NegLogLearningLoss(from_logits=True)"
        )
    return Scores(value, "identity")


def _maker(value: Value) -> Node | None:
    while value.node is not None and _only_moves(value.node):
        value = value.node.inputs[0]
    return value.node


def _only_moves(node: Node) -> bool:
    """Or takes the first rows, as where a fixed batch was filled up."""
    if node.kind != "Slice" or len(node.operands) != 4:
        return node.kind in _MOVES
    return all(x.data is not None and x.data.tolist() == [0] for x in (node.inputs[1], node.inputs[3]))


def _laid_out(logits: Value, probabilities: Value) -> Value:
    """The logits, moved as the probabilities that they become are."""
    if (node := probabilities.node) is None or not _only_moves(node):
        return logits
    logits, shape = _laid_out(logits, node.inputs[0]), probabilities.type.shape
    if node.kind in traits.CASTS or (node.kind == "Identity" and shape == logits.type.shape):
        return logits
    return Node(node.op_type, [logits, *node.inputs[1:]], node.attrs, [logits.type.with_shape(shape)]).outputs[0]


def _complemented_sigmoid(concat: Node) -> Node | None:
    """The Sigmoid in `Concat(1 - p, p)`."""
    if len(concat.inputs) != 2:
        return None
    rest, sigmoid = map(_maker, concat.inputs)
    if rest is None or sigmoid is None or (rest.kind, sigmoid.kind) != ("Sub", "Sigmoid"):
        return None
    one = rest.inputs[0].data
    return sigmoid if one is not None and (one == 1).all() and _maker(rest.inputs[1]) is sigmoid else None


def _is_linear(node: Node | None) -> bool:
    makers = list(map(_maker, node.inputs)) if node is not None and node.kind == "Add" else [node]
    return any(maker is not None and maker.op_type in _CONVOLUTIONS | _PRODUCTS for maker in makers)
