"""A map of a model's graph: what is data, which nodes are layers, and what lies before and after them."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import cached_property

from ..._ir.traits import RANDOM, REDUCTIONS, RESHAPES, SHAPE_READERS
from ..source import Source
from ..stored import COEFFICIENT_OPERATORS
from ..uses import PASSED_ON, PRODUCTS, FlatNode, Use, Uses
from . import by_name, by_value
from .by_use import Candidate, rotary_tables

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# Parts of operators' names, so that their fused and quantised forms count too.
_WEIGHTED = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "Normalization", "RNN", "GRU", "LSTM", "PRelu")
# What comes before one of these is a layer, however simple.
ACTIVATIONS = (
    "Relu",
    "LeakyRelu",
    "Elu",
    "Selu",
    "Gelu",
    "Erf",
    "Tanh",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Sin",
    "Cos",
)
_TO_A_SPREAD = ("Sqrt", "Pow", "Reciprocal", "Max", "Clip", *ARITHMETIC)
OF_SCORES = (*ARITHMETIC, "Where", "Tanh", "Max")
MOST_STEPS = 24


class Survey:
    """All of a model's candidates, and the regions of its graph. Each region is found once, in linear time."""

    def __init__(self, source: Source) -> None:
        self.source, self.graph = source, Uses(source)
        self.candidates = {name: Candidate(source, self.graph, entry) for name, entry in source.stored.items()}

    @cached_property
    def rotary_tables(self) -> set[str]:
        return rotary_tables([c for c in self.candidates.values() if c.entry.merged_with is None])

    @cached_property
    def bases(self) -> set[str]:
        products = (c for c in self.candidates.values() if c.size and c.is_only_in(*PRODUCTS, "Gather", "Add", "Mul"))
        return {c.name for c in products if by_value.is_basis(c.value)}

    @cached_property
    def filters(self) -> set[str]:
        kernels = (c for c in self.candidates.values() if c.size and c.is_only_in("Conv", "ConvTranspose", "FusedConv"))
        return {c.name for c in kernels if by_value.is_designed_filter(c.value)}

    @cached_property
    def ramps(self) -> set[str]:
        """The positions that a distribution is multiplied with, to give its mean."""

        def weighs_a_distribution(c: Candidate) -> bool:
            return all(any(self.op_behind(name) == "Softmax" for name in node.input) for node, _ in c.operands)

        factors = (c for c in self.candidates.values() if c.size and c.is_only_in(*PRODUCTS, "Mul"))
        return {c.name for c in factors if weighs_a_distribution(c) and by_value.is_ramp(c.value)}

    @cached_property
    def data(self) -> set[str]:
        """What changes from call to call."""
        noise = [name for node in self.graph.nodes if node.op_type in RANDOM for name in node.output]
        return self.graph.downstream([*self.source.inputs, *noise])

    @cached_property
    def _layers(self) -> list[FlatNode]:
        return [node for node in self.graph.nodes if self._is_layer(node)]

    @cached_property
    def layer_outputs(self) -> set[str]:
        return {name for node in self._layers for name in node.output if name}

    @cached_property
    def learned(self) -> set[str]:
        return self.graph.downstream(self.layer_outputs)

    @cached_property
    def before_a_layer(self) -> set[str]:
        return self.graph.upstream(name for node in self._layers for name in node.input if name)

    @cached_property
    def logits(self) -> set[str]:
        """The inputs of each Softmax, and their stages since the last product."""

        def passes(name: str) -> bool:
            writer = self.graph.writers.get(name)
            return writer is not None and (writer.op_type in PASSED_ON or writer.op_type in OF_SCORES)

        return self.graph.upstream((node.input[0] for node in self.graph.nodes if node.op_type == "Softmax"), passes)

    @cached_property
    def preprocessed(self) -> set[str]:
        """The stages between the inputs and the first learned layer."""

        def passes(name: str) -> bool:
            op_type = writer.op_type if (writer := self.graph.writers.get(name)) else ""
            return op_type in PASSED_ON if name in self.learned else op_type not in ACTIVATIONS

        starts = (name for node in self._layers for name in node.input if name in self.data)
        return (self.graph.upstream(starts, passes) & self.data) - self.learned

    @cached_property
    def pipeline_steps(self) -> set[str]:
        """In a scikit-learn pipeline, what comes before the final estimator: fitted, but not by descent."""
        if self.source.proto.producer_name != "skl2onnx":
            return set()
        estimator = [node for node in self.graph.nodes if node.op_type in COEFFICIENT_OPERATORS]
        own = [c for c in self.candidates.values() if by_name.is_estimator_weight(c.name)]
        estimator += [node for c in own for node, _ in c.operands]
        return self.graph.upstream(name for node in estimator for name in node.input) - {c.name for c in own}

    @cached_property
    def variances(self) -> set[str]:
        """Not the epsilon beside one, nor a learned offset under the root of some data."""
        tensors = (c for c in self.candidates.values() if c.size > 1 or by_name.is_statistic(c.name))
        return {c.name for c in tensors if c.is_variance() and all(n.output[0] not in self.data for n, _ in c.operands)}

    @cached_property
    def deviations(self) -> set[str]:
        """The constants that are computed from a stored variance."""
        return self.graph.downstream(self.variances) - self.data

    def op_behind(self, name: str) -> str:
        node = self.graph.origin(name)[1]
        return node.op_type if node else ""

    def meetings(self, name: str, through: Container[str]) -> list[Use] | None:
        """Where a constant, or what these operators make of it, meets data. None if it goes into any other."""
        found, pending = [], [name]
        for current in pending:
            for node, index in self.graph.final(current):
                if node.op_type in SHAPE_READERS or node.op_type == "CastLike":
                    continue
                if not self.data.isdisjoint(node.input):
                    found.append((node, index))
                elif node.op_type not in through or len(pending) > MOST_STEPS:
                    return None
                elif node.output[0] not in pending:
                    pending.append(node.output[0])
        return found

    def _is_layer(self, node: FlatNode) -> bool:
        """Whether the node applies weights, or normalises, so that a scale and shift after it are learned."""
        constants = [self.graph.origin(name)[0] for name in node.input if name and name not in self.data]
        if node.op_type in COEFFICIENT_OPERATORS or self.graph.is_call(node):
            return True
        if node.op_type.startswith("Gather"):
            return node.input[0] not in self.data and node.input[1] in self.data
        if node.op_type in PRODUCTS:
            return bool(constants) and not (self.is_designed(constants[0]) or self._converts_input(node))
        if any(part in node.op_type for part in _WEIGHTED):
            return True
        if node.op_type == "Div" and self._is_spread(node.input[1]):
            return True
        return node.op_type == "Mul" and any(
            self.op_behind(name) in ("Reciprocal", "Div", "Pow") and self._is_spread(name, is_inverse=True)
            for name in node.input
        )

    def is_designed(self, name: str) -> bool:
        return name in self.bases or name in self.filters or name in self.ramps

    def _converts_input(self, product: FlatNode) -> bool:
        """Whether a product only scales the channels of an input, or converts its colours."""
        matrix, bias = (self.candidates.get(self.graph.origin(name)[0]) for name in [*product.input, "", ""][1:3])
        if matrix is None or not 0 < matrix.size <= 16:
            return False
        if not self.looks_back(product.input[0], lambda name: name in self.source.inputs, ARITHMETIC):
            return False
        is_identity = (matrix.value[matrix.value != 0] == 1).all() and (bias is None or not bias.value.any())
        return by_value.is_luma(matrix.value) or (by_value.is_diagonal(matrix.value) and not is_identity)

    def _is_spread(self, name: str, is_inverse: bool = False) -> bool:
        """Whether this measures the size of some data: by a reduction, or as a stored variance with its epsilon."""
        if name not in self.data:
            return name in self.deviations and self.looks_back(name, lambda n: self.op_behind(n) == "Add", _TO_A_SPREAD)
        node = self.graph.origin(name)[1]
        if is_inverse and node is not None and node.op_type == "Div" and node.input[0] in self.data:
            return False
        return self.looks_back(name, lambda n: self.op_behind(n) in REDUCTIONS, _TO_A_SPREAD)

    def looks_back(self, name: str, is_goal: Callable[[str], bool], through: tuple[str, ...]) -> bool:
        pending = [name]
        for step, current in enumerate(pending):
            current, node = self.graph.origin(current)
            if is_goal(current):
                return True
            if node is not None and node.op_type in through and step < MOST_STEPS:
                pending += filter(None, node.input)
        return False

    def is_in_a_layer(self, name: str) -> bool:
        """Whether this is a layer's whole result, at most scaled and shifted."""
        for _ in range(MOST_STEPS):
            node = self.graph.writers.get(name)
            if name in self.layer_outputs or node is None:
                return node is not None
            varying = [operand for operand in node.input if operand in self.learned]
            if node.op_type in ("Add", "Mul") and len(varying) == 1:
                name = varying[0]
            elif node.op_type in RESHAPES | {"Transpose", "Identity", "Cast"}:
                name = node.input[0]
            else:
                break
        return False
