"""Fresh starting values, chosen by the part that each weight plays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..._ir.dims import is_static
from ..._ir.graph import Graph, Node, Value
from ..._ir.rewriting import readers
from ..._ir.traits import CASTS, REARRANGING
from ..._model.roles.by_name import adapter_factor
from ..._model.source import Source
from ..._tracing.tracer import placeholders, trace
from ..step.parameters import Arrays, Parameter

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_RECURRENT = ("RNN", "GRU", "LSTM")


def fresh_weights(source: Source, parameters: Sequence[Parameter], random: np.random.Generator) -> Arrays:
    """As scikit-learn: uniform within ±√(6 / (fan in + fan out)), for a layer's bias as for its matrix.

    Scales start at one and shifts at zero. A weight of no known part keeps its value, unless it is a matrix.
    """
    tensors = trace(source, placeholders(source, [parameter.name for parameter in parameters]))
    read_by = readers(Graph([], list(tensors.values())))

    def uses(value: Value) -> Iterator[tuple[Node, Value]]:
        for node in filter(None, read_by.get(value, ())):
            yield from uses(node.outputs[0]) if node.kind in REARRANGING | CASTS else [(node, value)]

    weights = {}
    for parameter in parameters:
        centre, bound = _start(list(uses(tensors[parameter.name])), parameter)
        if centre is None:
            weights[parameter.name] = source.value(parameter.name)
        else:
            weights[parameter.name] = parameter.whole(centre + random.uniform(-bound, bound, parameter.shape))
    return weights


def _start(uses: list[tuple[Node, Value]], parameter: Parameter) -> tuple[float | None, float]:
    if adapter_factor(parameter.name) == "B":  # so that a fresh adapter changes nothing
        return 0, 0
    for node, value in uses:
        if node.kind in _PRODUCTS:
            matrix = value if value in node.inputs[:2] else node.inputs[1]
            return 0, _bound(matrix, node, parameter)
        if node.kind in _RECURRENT:
            return 0, float(node.inputs[2].shape[-1]) ** -0.5
        for operand in node.inputs if node.kind == "Add" else ():
            if operand is not value and operand.node is not None and operand.node.kind in _PRODUCTS:
                return 0, _bound(operand.node.inputs[1], operand.node, parameter)
    if sum(size > 1 for size in parameter.shape) > 1 and not any("Normalization" in node.kind for node, _ in uses):
        return 0, _fan_bound(parameter.shape[-2:])
    for node, value in uses:
        if node.kind.endswith("Normalization"):
            return float(value in node.inputs[1:2]), 0
        if node.kind in ("Mul", "Add", "Sub"):
            return float(node.kind == "Mul"), 0
    return None, 0


def _bound(matrix: Value, product: Node, parameter: Parameter) -> float:
    shape = tuple(matrix.dims()) if is_static(matrix.type.shape) else parameter.shape
    return _fan_bound(shape if product.kind.startswith("Conv") else shape[-2:])


def _fan_bound(shape: tuple[int, ...]) -> float:
    first, second, *window = (*shape, 1, 1)
    return math.sqrt(6 / max(1, (first + second) * math.prod(window)))
