"""Reading a classifier: its class labels, and the logits behind its probabilities."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from .._graph.builder import literal, op
from .._graph.dims import describe, is_static, static_size
from .._graph.ir import Node, Value
from .._graph.rewriting import assume_shape
from .._graph.source import Source
from .._graph.tensors import cast_like, move_axis, squeeze, widen
from .._graph.tracing import look_up
from ..errors import InputError, ModelError
from .losses import aligned, softplus, sum_of_each_row

_VIEWS = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_LINEAR = ("Gemm", "MatMul", "Conv", "ConvTranspose", "Einsum")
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


class Scores(NamedTuple):
    """A tensor, and how it becomes probabilities.

    The links: "softmax" over `axis`; "sigmoid" of each entry; "one_vs_rest", sigmoids that are then
    scaled to sum to one; "identity" for what are probabilities already.
    """

    value: Value
    link: str
    axis: int = -1

    def logits(self) -> Logits:
        z = widen(self.value)
        if z.rank > 2:
            z = move_axis(z, self.axis, -1)
            z = squeeze(z, [axis for axis in range(1, z.rank - 1) if z.shape[axis] == 1])
        is_single = z.rank == 1 or z.shape[-1] == 1
        if self.link == "identity":
            z, rest = (op.Log(op.Max(p, _SMALLEST_PROBABILITY)) for p in (z, 1 - z))
            z = z - rest if is_single else z
        elif self.link == "one_vs_rest":
            z = -softplus(-z)
        return Logits(z, is_single or self.link == "sigmoid")


class Logits(NamedTuple):
    """Classes lie along the last axis, unless every entry is an `independent` yes or no."""

    value: Value
    independent: bool

    @property
    def width(self) -> int:
        width = 1 if self.value.rank == 1 else self.value.shape[-1]
        if not isinstance(width, int):
            raise ModelError("the number of classes cannot be read from the model")
        return width

    def cross_entropy(self, labels: Value) -> Value:
        """The loss of each row, for labels that are the numbers of the classes."""
        z = self.value
        if self.independent:
            z, truth = aligned(z, cast_like(labels, z))
            return sum_of_each_row(softplus(z) - z * truth)
        shape = (*labels.shape, self.width)
        if is_static(z.shape) and is_static(shape) and static_size(z.shape) != static_size(shape):
            raise InputError(
                f"the model gives class scores of shape {describe(z.shape)}, which need labels of shape "
                f"{describe(z.shape[:-1])}, but y has shape {describe(labels.shape)}"
            )
        if z.shape != shape:
            z = assume_shape(op.Reshape(z, [op.Shape(labels), self.width]), shape)
        chosen = op.Equal(op.Unsqueeze(labels, [labels.rank]), literal(np.arange(self.width, dtype=np.int64)))
        return sum_of_each_row(op.LogSoftmax(z, axis=z.rank - 1) * -cast_like(chosen, z))

    def probabilities(self) -> Value:
        if not self.independent:
            return op.Softmax(self.value, axis=-1)
        if self.width > 1:
            return op.Sigmoid(self.value)
        yes = op.Sigmoid(op.Unsqueeze(self.value, [1]) if self.value.rank == 1 else self.value)
        return op.Concat(1 - yes, yes, axis=-1)


def labelling(source: Source, output: str) -> str | None:
    """Whether the model itself picks "one" class or "several" from an output; None if it does not say."""
    thresholded = [node.input[0] for node in source.proto.graph.node if node.op_type == "Binarizer"]
    if any(node.op_type == "Sigmoid" for name in thresholded for node in _ancestors(source, name)[:2]):
        return "several"
    return None if declared_classes(source, output) is None else "one"


def find_scores(
    source: Source, tensors: Mapping[str, Value], output: str, from_logits: bool | None, picks: str | None
) -> Scores:
    value = look_up(tensors, output)
    if value.type.shape is None:
        raise ModelError(f"the rank of {output!r} cannot be read from the model, so it cannot hold class scores")
    if from_logits:
        return Scores(value, "softmax")
    behind, is_normalised = value, False
    for proto in _ancestors(source, output):
        if proto.op_type == "Normalizer" and any(attribute.s == b"L1" for attribute in proto.attribute):
            behind, is_normalised = tensors[proto.input[0]], True
        elif proto.op_type not in ("Identity", "Cast", "ZipMap"):
            break
    node = _maker(behind)
    if node is not None and node.kind in ("Softmax", "LogSoftmax"):
        return Scores(node.inputs[0], "softmax", node.attrs.get("axis", -1))
    if node is not None and node.kind == "Concat" and (sigmoid := _complemented_sigmoid(node)):
        return Scores(sigmoid.inputs[0], "sigmoid")
    if node is not None and node.kind == "Sigmoid":
        z = node.inputs[0]
        exclusive = z.rank > 1 and z.shape[-1] != 1 and (is_normalised or picks == "one")
        return Scores(z, "one_vs_rest" if exclusive else "sigmoid")
    if from_logits is None and not is_normalised and _is_linear(node):
        return Scores(value, "softmax")
    if from_logits is None and picks is None:
        raise ModelError(
            f"the output {output!r} comes from neither a Softmax, a Sigmoid nor a linear layer; say what it holds "
            "with from_logits=True (logits) or from_logits=False (probabilities), as in "
            "NegLogLearningLoss(from_logits=True)"
        )
    return Scores(value, "identity")


def _maker(value: Value) -> Node | None:
    while value.node is not None and value.node.kind in _VIEWS:
        value = value.node.inputs[0]
    return value.node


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
    if node is not None and node.kind == "Add":
        return any(maker is not None and maker.kind in _LINEAR for maker in map(_maker, node.inputs))
    return node is not None and node.kind in _LINEAR
