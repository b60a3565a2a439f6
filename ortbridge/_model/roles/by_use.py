"""What the operators that read a constant say about it."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

import numpy as np
from onnx import AttributeProto

from ..._ir.traits import COMPARISONS, SHAPE_READERS
from ..source import Source
from ..stored import Stored
from ..uses import ANY_INPUT, PRODUCTS, FlatNode, Use, Uses
from . import by_name, by_value

# Inputs that configure an operator.
_SETTINGS = {
    **dict.fromkeys(COMPARISONS | SHAPE_READERS, ANY_INPUT),
    **dict.fromkeys(("IsNaN", "IsInf", "NonMaxSuppression", "OneHot", "Range", "MelWeightMatrix"), ANY_INPUT),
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
PARAMETERS = {
    **dict.fromkeys(PRODUCTS, ANY_INPUT),
    **dict.fromkeys(("BatchNormalization", "GroupNormalization", "InstanceNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "PRelu"), (1, 2)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3)),
}

# Recurrences start from zeros unless their first state was learned.
_INITIAL_STATES = {"RNN": (5,), "GRU": (5,), "LSTM": (5, 6), "Loop": ANY_INPUT, "Scan": ANY_INPUT}

_MOST_TERMS = 32


class Candidate:
    """A stored float tensor, with its uses. `operands` are those in which it is more than a setting."""

    def __init__(self, source: Source, graph: Uses, entry: Stored) -> None:
        self.source, self.graph, self.entry = source, graph, entry
        self.name, self.size = entry.name, entry.size
        self.uses = list(graph.final(entry.name))

    @cached_property
    def value(self) -> np.ndarray:
        return self.source.read(self.entry.holder)

    @cached_property
    def operands(self) -> list[Use]:
        return [use for use in self.uses if not self._is_setting(*use)]

    def is_only_in(self, *op_types: str) -> bool:
        return bool(self.operands) and all(node.op_type in op_types for node, _ in self.operands)

    def is_running_statistic(self) -> bool:
        return bool(self.uses) and all(n.op_type == "BatchNormalization" and index >= 3 for n, index in self.uses)

    def is_coefficients(self) -> bool:
        holder = self.entry.holder
        return isinstance(holder, AttributeProto) and holder.name in ("coefficients", "intercepts")

    def is_read(self) -> bool:
        return bool(self.operands) or self.name in self.graph.results

    def is_parameter(self) -> bool:
        return any(index in PARAMETERS.get(node.op_type, ()) for node, index in self.operands)

    def is_mask(self) -> bool:
        return self.size > 1 and not self.is_parameter() and by_value.is_mask(self.value)

    def is_renamed(self) -> bool:
        """Whether it is also read under a parameter's name, as torch's TorchScript exporter writes merged tensors."""
        names = (node.output[0] for node, _ in self.graph.readers.get(self.name, ()) if node.op_type == "Identity")
        return any(by_name.is_authors(name) and not by_name.is_statistic(name) for name in names)

    def is_folded_result(self) -> bool:
        """Whether it is what a layer gives for zeros, once for each row of a batch. Training would part the rows."""
        return by_name.is_layer_result(self.name) and not self.is_parameter() and by_value.has_equal_rows(self.value)

    def is_single_bias(self) -> bool:
        return self.size == 1 and any(n.op_type == "Add" and self._is_bias(n, index) for n, index in self.operands)

    def is_guard(self, add: FlatNode) -> bool:
        """Whether this sum keeps a root, a logarithm or a divisor from zero."""
        guarded = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Div", 1)}
        return any((node.op_type, index) in guarded for node, index in self.graph.final(add.output[0]))

    def is_offset_of_a_factor(self) -> bool:
        """Whether this is the 1 of `x * (1 + gamma)`."""
        if self.size != 1 or not self.is_only_in("Add") or self.value.item() != 1:
            return False
        onward = [reader for add, _ in self.operands for reader, _ in self.graph.final(add.output[0])]
        return bool(onward) and all(reader.op_type == "Mul" for reader in onward)

    def is_variance(self) -> bool:
        """Whether the model only ever divides by this tensor's root."""
        return bool(self.operands) and all(self._takes_inverse_root(node) for node, _ in self.operands)

    def _takes_inverse_root(self, node: FlatNode | None) -> bool:
        has_root = False
        for _ in range(4):
            if node is None:
                return False
            if node.op_type == "Pow":
                exponent = self.source.stored.get(self.graph.origin(node.input[1])[0])
                power = self.source.value(exponent.name).item() if exponent and exponent.size == 1 else None
                if power != 0.5:
                    return power == -0.5
            elif node.op_type not in ("Add", "Max", "Clip", "Sqrt"):
                return False
            has_root |= node.op_type in ("Sqrt", "Pow")
            readers = list(self.graph.final(node.output[0]))
            if has_root and readers and all((n.op_type, i) in (("Reciprocal", 0), ("Div", 1)) for n, i in readers):
                return True
            node = readers[0][0] if len(readers) == 1 else None
        return False

    def _is_setting(self, node: FlatNode, index: int) -> bool:
        if index in _SETTINGS.get(node.op_type, ()) or node.op_type.startswith(("QLinear", "QGemm")):
            return True
        if index in _INITIAL_STATES.get(node.op_type, ()):
            return not self.value.any()
        if index and node.op_type.endswith(("Conv", "ConvTranspose", "Gemm", "Normalization")):
            return self._is_filler(node, index)
        if node.op_type in ("Mul", "MatMul", "Einsum") and self._is_frequencies(node):
            return True
        if node.op_type == "Mul":  # the scale of dynamically quantised weights
            writers = (self.graph.origin(name)[1] for name in node.input)
            return any(writer and writer.op_type == "DynamicQuantizeLinear" for writer in writers)
        if index == 1 and node.op_type == "Div":
            return self._standardises_input(self.graph.writers.get(node.input[0]))
        return index == 1 and self._standardises_input(node)

    def _is_filler(self, node: FlatNode, index: int) -> bool:
        """Whether an exporter wrote this for a scale or a bias that the layer does not have."""
        # GroupNorm is an InstanceNormalization between two Reshapes; its own scale and bias follow.
        graph = self.graph
        around = [graph.writers.get(node.input[0]), *(reader for reader, _ in graph.readers.get(node.output[0], ()))]
        is_grouped = node.op_type == "InstanceNormalization" and all(n and n.op_type == "Reshape" for n in around)
        if self.size > 1 and not is_grouped:
            return False
        return (is_grouped or self.value.ndim == 0) and bool((self.value == (1 if index == 1 else 0)).all())

    def _is_frequencies(self, product: FlatNode) -> bool:
        """Whether this is the ordered scale of frequencies from which positions get their sines and cosines."""
        if self.size < 2 or self.size not in (self.entry.type.shape or ()) or not product.output:
            return False
        if {node.op_type for node, _ in self.graph.final(product.output[0])} != {"Sin", "Cos"}:
            return False
        steps = np.diff(self.value.ravel())
        return bool((self.value > 0).all() and ((steps < 0).all() or (steps > 0).all()))

    def _standardises_input(self, node: FlatNode | None) -> bool:
        """Whether this is the Sub of (input - mean) / deviation."""
        graph = self.graph
        if node is None or node.op_type != "Sub" or graph.origin(node.input[0])[0] not in self.source.inputs:
            return False
        readers = graph.readers.get(node.output[0], [])
        return bool(readers) and all(
            reader.op_type == "Div" and index == 0 and graph.origin(reader.input[-1])[0] in graph.stored
            for reader, index in readers
        )

    def _is_bias(self, add: FlatNode, index: int) -> bool:
        """Whether a number is added to a weighted sum."""
        if len(add.input) != 2 or self.is_guard(add):
            return False
        pending = [add.input[1 - index]]
        for name in pending:
            node = self.graph.origin(name)[1]
            if node is None or len(pending) > _MOST_TERMS:
                continue
            operands = (self.graph.origin(operand)[0] for operand in node.input)
            stored = [self.source.stored[n] for n in operands if n in self.source.stored]
            if (node.op_type in PRODUCTS and stored) or (node.op_type == "Mul" and any(e.size > 1 for e in stored)):
                return True
            if node.op_type in ("Add", "Sum", "ReduceSum", "ReduceMean"):
                pending.extend(node.input)
        return False


def rotary_tables(candidates: list[Candidate]) -> set[str]:
    """The pairs of tables that hold the cosines and sines of the same angles, the first being 0."""
    by_shape = defaultdict(list)
    for table in candidates:
        if table.size > 1 and table.is_read() and all(node.op_type in ("Mul", "Gather") for node, _ in table.uses):
            by_shape[table.entry.type.shape].append(table)
    found: set[str] = set()
    for group in (group for group in by_shape.values() if len(group) > 1):
        for sines in group:
            if sines.value.flat[0] == 0 and sines.value.any():
                partners = [other.name for other in group if by_value.is_circle(other.value, sines.value)]
                found.update([sines.name, *partners] if partners else ())
    return found
