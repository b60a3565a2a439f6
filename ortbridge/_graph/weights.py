"""Telling a model's parameters from its other constants, by how they are used."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from onnx import AttributeProto

from ..errors import ModelError
from .protos import unknown_name
from .reading import Model
from .source import Source
from .stored import Stored
from .uses import ANY_INPUT, FlatNode, Uses

# Inputs that configure an operator.
_SETTINGS = {
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"), ANY_INPUT),
    **dict.fromkeys(("NonMaxSuppression", "OneHot", "Range", "Shape", "Size", "EyeLike"), ANY_INPUT),
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike", "MelWeightMatrix"), ANY_INPUT),
    **dict.fromkeys(("CastLike", "Clip", "Dropout", "Pad", "Pow", "Resize", "Upsample", "STFT"), ANY_INPUT[1:]),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"), ANY_INPUT[1:]),
    "DynamicQuantizeLSTM": (8, 10),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "GatherBlockQuantized"), (2,)),
    "BatchNormalization": (3, 4),
    "DynamicQuantizeMatMul": (2,),
    "GroupQueryAttention": (7, 8),
    "MatMulIntegerToFloat": (2, 3),
    "MatMulNBits": (2, 3),
    "QAttention": (3, 4),
}

# Inputs that are parameters even with one element.
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "FusedMatMul", "FusedGemm", "FusedConv", "Einsum")
_PARAMETERS = {
    **dict.fromkeys(_PRODUCTS, ANY_INPUT),
    **dict.fromkeys(("BatchNormalization", "GroupNormalization", "InstanceNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "PRelu"), (1, 2)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3)),
}

# Recurrences start from zeros unless their first state was learned.
_INITIAL_STATES = {"RNN": (5,), "GRU": (5,), "LSTM": (5, 6), "Loop": ANY_INPUT, "Scan": ANY_INPUT}


class _Roles(Uses):
    def is_statistic(self, entry: Stored) -> bool:
        uses = list(self.final(entry.name))
        return bool(uses) and all(node.op_type == "BatchNormalization" and index >= 3 for node, index in uses)

    def is_weight(self, entry: Stored) -> bool:
        if entry.size == 0 or entry.merged_with is not None:
            return False
        if isinstance(entry.holder, AttributeProto) and entry.holder.name in ("coefficients", "intercepts"):
            return True
        uses = [use for use in self.final(entry.name) if not self._is_setting(entry, *use)]
        if any(index in _PARAMETERS.get(node.op_type, ()) for node, index in uses):
            return True
        if entry.size == 1:
            return any(node.op_type == "Add" and self._is_bias(node, index) for node, index in uses)
        return bool(uses or entry.name in self.results) and not _is_mask(self.source.value(entry.name))

    def _is_setting(self, entry: Stored, node: FlatNode, index: int) -> bool:
        if index in _SETTINGS.get(node.op_type, ()) or node.op_type.startswith(("QLinear", "QGemm")):
            return True
        if index in _INITIAL_STATES.get(node.op_type, ()):
            return not self.source.value(entry.name).any()
        if index and node.op_type.endswith(("Conv", "ConvTranspose", "Gemm", "Normalization")):
            return self._is_filler(entry, node, index)
        if node.op_type in ("Mul", "MatMul", "Einsum") and self._is_frequencies(entry, node):
            return True
        if node.op_type == "Mul":  # the scale of dynamically quantised weights
            return any(self._comes_from(name, "DynamicQuantizeLinear") for name in node.input)
        if index == 1 and node.op_type == "Div":
            return self._standardises_input(self.writers.get(node.input[0]))
        return index == 1 and self._standardises_input(node)

    def _is_filler(self, entry: Stored, node: FlatNode, index: int) -> bool:
        """Whether an exporter wrote this for a scale or a bias that the layer does not have."""
        # GroupNorm is an InstanceNormalization between two Reshapes; its own scale and bias follow.
        around = [self.writers.get(node.input[0]), *(reader for reader, _ in self.readers.get(node.output[0], ()))]
        is_grouped = node.op_type == "InstanceNormalization" and all(n and n.op_type == "Reshape" for n in around)
        if entry.size > 1 and not is_grouped:
            return False
        value = self.source.value(entry.name)
        return (is_grouped or value.ndim == 0) and bool((value == (1 if index == 1 else 0)).all())

    def _is_frequencies(self, entry: Stored, product: FlatNode) -> bool:
        """Whether this is the ordered scale of frequencies from which positions get their sines and cosines."""
        if entry.size < 2 or entry.size not in (entry.type.shape or ()) or not product.output:
            return False
        if {node.op_type for node, _ in self.final(product.output[0])} != {"Sin", "Cos"}:
            return False
        value = self.source.value(entry.name).ravel()
        steps = np.diff(value)
        return bool((value > 0).all() and ((steps < 0).all() or (steps > 0).all()))

    def rotations(self, names: Iterable[str]) -> set[str]:
        """The pairs of tables among `names` that hold the cosines and sines of the same angles, the first being 0."""
        by_shape = defaultdict(list)
        for name in names:
            if all(node.op_type in ("Mul", "Gather") for node, _ in self.final(name)):
                by_shape[self.source.stored[name].type.shape].append(name)
        found: set[str] = set()
        for group in (group for group in by_shape.values() if len(group) > 1):
            for name in group:
                sines = self.source.value(name)
                if sines.flat[0] == 0 and sines.any():
                    partners = [other for other in group if _is_circle(self.source.value(other), sines)]
                    found.update([name, *partners] if partners else ())
        return found

    def _comes_from(self, name: str, *op_types: str) -> bool:
        node = self.origin(name)[1]
        return node is not None and node.op_type in op_types

    def _standardises_input(self, node: FlatNode | None) -> bool:
        """Whether this is the Sub of (input - mean) / deviation."""
        if node is None or node.op_type != "Sub" or self.origin(node.input[0])[0] not in self.source.inputs:
            return False
        readers = self.readers.get(node.output[0], [])
        return bool(readers) and all(
            reader.op_type == "Div" and index == 0 and self.origin(reader.input[-1])[0] in self.stored
            for reader, index in readers
        )

    def _is_bias(self, add: FlatNode, index: int) -> bool:
        """Whether a number is added to a weighted sum, and not to keep a root or a divisor from zero."""
        guarded = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Div", 1)}
        if len(add.input) != 2 or any((n.op_type, i) in guarded for n, i in self.final(add.output[0])):
            return False
        pending = [add.input[1 - index]]
        for name in pending:
            node = self.origin(name)[1]
            if node is None or len(pending) > 32:
                continue
            operands = [self.origin(operand)[0] for operand in node.input]
            stored = [self.source.stored[n] for n in operands if n in self.source.stored]
            if node.op_type in _PRODUCTS and self.stored.intersection(operands):
                return True
            if node.op_type == "Mul" and any(entry.size > 1 for entry in stored):
                return True
            if node.op_type in ("Add", "Sum", "ReduceSum", "ReduceMean"):
                pending.extend(node.input)
        return False


def _is_circle(cosines: np.ndarray, sines: np.ndarray) -> bool:
    radius = float(cosines.flat[0])  # not 1 in models with a stretched context
    if radius <= 0 or abs(float(sines.max())) > 1.01 * radius or (cosines == radius).all():
        return False
    return bool(np.allclose(np.hypot(cosines, sines, dtype=np.float32), radius, rtol=1e-2, atol=0))


def _is_mask(array: np.ndarray) -> bool:
    """Attention masks: values that stand for minus infinity, or one value above a diagonal and one below."""
    lowest = array.min()
    if lowest <= -min(1e30, float(np.finfo(np.float16).max) if array.itemsize == 2 else 1e30):
        return True
    # Beside nothing but zeros, much less will do: Swin has -100, and older transformers -10,000.
    if lowest <= -100 and array.max() == 0 and ((array == 0) | (array == lowest)).all():
        return True
    square = array.squeeze()
    if square.ndim != 2 or len(square) != len(square.T) or len(square) < 3 or square[0, -1] == square[-1, 0]:
        return False
    return any(
        np.array_equal(square, np.where(np.tri(len(square), k=k, dtype=bool), square[-1, 0], square[0, -1]))
        for k in (0, -1)
    )


def default_weights(source: Source) -> list[str]:
    uses = _Roles(source)
    names = [name for name, entry in source.stored.items() if uses.is_weight(entry)]
    fixed = uses.rotations(names)
    return [name for name in names if name not in fixed]


def running_statistics(source: Source) -> list[str]:
    uses = _Roles(source)
    return [name for name, entry in source.stored.items() if uses.is_statistic(entry)]


def select_weights(source: Source, wanted: Iterable[str] | str | None) -> list[str]:
    """Resolve exact names, which may be any stored float tensor, and patterns, which match the defaults."""
    if wanted is None:
        return default_weights(source)
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    defaults = [] if all(item in source.stored for item in wanted) else default_weights(source)
    chosen: list[str] = []
    for item in wanted:
        if not isinstance(item, str):
            raise ModelError(f"a weight is named by a string, not by {type(item).__name__}")
        matches = [item] if item in source.stored else [n for n in defaults if fnmatch.fnmatchcase(n, item)]
        if not matches:
            if any(tensor.name == item for tensor in source.proto.graph.initializer):
                raise ModelError(f"{item!r} is not a floating-point tensor, so it cannot be trained")
            raise ModelError(unknown_name("weight", item, defaults or source.stored))
        chosen += matches
    return list(dict.fromkeys(chosen))


def trainable_weights(model: Model) -> dict[str, np.ndarray]:
    """The model's parameters by name, in graph order.

    These are its initializers, the weights held in Constant nodes, and the coefficients of
    `LinearRegressor` and `LinearClassifier` nodes (`<first output>.coefficients` and `.intercepts`).
    Epsilons, exponents, scalar factors, masks, rotary positions, running statistics and scales are left out.
    """
    source = Source.load(model)
    return {name: source.value(name).copy() for name in default_weights(source)}
