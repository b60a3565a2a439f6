"""Where a constant stands: before the first learned layer, beside one, or after the last."""

from __future__ import annotations

from ..uses import PASSED_ON, PRODUCTS, FlatNode
from . import by_name, by_value
from .by_use import Candidate
from .survey import ACTIVATIONS, ARITHMETIC, MOST_STEPS, OF_SCORES, Survey

_AFTER_A_LAYER = (
    *(*ACTIVATIONS, *PRODUCTS, "Add", "Mul", "Div", "Clip", "Where", "HardSigmoid", "HardSwish", "Mish"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Pad", "Dropout"),
)
# What a learned number goes through on its way to a layer, to keep it positive or within bounds.
_OF_A_NUMBER = (*ARITHMETIC, "Exp", "Tanh", "Sigmoid", "Softplus", "Relu", "Abs", "Neg", "Reciprocal", "Clip")
# A constant in one of these is a bound, or a value to fill in.
_SELECTING = ("Where", "Min", "Max", "Scatter", "ScatterND", "ScatterElements")


def is_filler(survey: Survey, c: Candidate) -> bool:
    """Zeros for the bias of a designed filter, or ones and zeros for a normalisation that has no parameters."""
    if by_name.is_statistic(c.name):  # a fresh statistic that they were merged with
        return c.is_parameter() and by_value.is_filled(c.value) and not c.is_renamed()

    def fills(node: FlatNode, index: int) -> bool:
        if node.op_type.endswith("Normalization"):
            return by_name.is_generated(c.name) and index in (1, 2) and bool((c.value == 2 - index).all())
        return node.op_type in PRODUCTS and index == 2 and survey.is_designed(survey.graph.origin(node.input[1])[0])

    return bool(c.operands) and all(fills(*use) for use in c.operands) and by_value.is_filled(c.value)


def is_blank(survey: Survey, c: Candidate) -> bool:
    """Whether a tensor that holds one value is a constant of the source code, rather than a fresh parameter."""
    if by_name.is_authors(c.name) or not by_value.is_filled(c.value):
        return False
    if by_name.is_fill(c.name):
        return True
    if c.size == 1 and not c.is_parameter():  # the rows for numbers decide
        return False
    if by_name.is_torch_literal(c.name) or any(_masks_attention(survey, c, *use) for use in c.operands):
        return True
    # A fresh class token that was folded is called "expand" or "repeat", and is joined to the data too.
    return by_name.is_generated(c.name) and (
        _is_joined_to_data(survey, c.name) or any(_stands_for_data(survey, *use) for use in c.operands)
    )


def _masks_attention(survey: Survey, c: Candidate, node: FlatNode, index: int) -> bool:
    """A mask is the same for all heads, unlike a table of relative positions; a classifier's bias is a vector."""
    if c.value.ndim < 2 or (c.value.ndim > 2 and c.value.shape[-3] > 1):
        return False
    if node.op_type.endswith("Attention"):
        return index >= 3
    if node.op_type != "Add" or node.input[1 - index] not in survey.data:
        return False

    def is_scores(name: str) -> bool:
        writer = survey.graph.writers.get(name)
        return writer is not None and writer.op_type in PRODUCTS and survey.data.issuperset(writer.input)

    return node.output[0] in survey.logits and survey.looks_back(node.input[1 - index], is_scores, OF_SCORES)


def _is_joined_to_data(survey: Survey, name: str) -> bool:
    pending = [name]
    for current in pending:
        for node, index in survey.graph.readers.get(current, ()):
            if node.op_type == "Concat" and not survey.data.isdisjoint(node.input):
                return True
            if index in PASSED_ON.get(node.op_type, ()) and len(pending) < MOST_STEPS:
                pending += node.output
    return False


def _stands_for_data(survey: Survey, node: FlatNode, index: int) -> bool:
    if node.op_type not in PRODUCTS:
        return node.op_type in _SELECTING or (node.op_type, index) == ("Sub", 0)
    if index or not survey.data.isdisjoint(node.input):
        return False
    # The product of two factors of a matrix goes on to be an operand of another.
    meetings = survey.meetings(node.output[0], (*ARITHMETIC, *ACTIVATIONS))
    return meetings is not None and all(reader.op_type in ARITHMETIC for reader, _ in meetings)


def is_statistic(survey: Survey, c: Candidate) -> bool:
    """The mean or the spread of a normalisation that is written out as arithmetic."""
    if c.name in survey.variances or (by_name.is_statistic(c.name) and not c.is_parameter()):
        return True
    return (
        c.size > 1 and bool(c.operands) and all(_centres(survey, *use) or _spreads(survey, *use) for use in c.operands)
    )


def _centres(survey: Survey, node: FlatNode, index: int) -> bool:
    """(x - mean) / deviation, or beta - mean * factor where the factor comes from a variance."""
    onward = list(survey.graph.final(node.output[0])) if node.op_type in ("Sub", "Mul") else []
    if node.op_type == "Mul":
        is_subtracted = all((n.op_type, i) in (("Sub", 1), ("Neg", 0)) for n, i in onward)
        return bool(onward) and is_subtracted and node.input[1 - index] in survey.deviations
    return (
        index == 1
        and bool(onward)
        and all(
            (n.op_type in ("Mul", "Div") and n.input[1 - i] in survey.deviations) or _divides_by_stored(survey, n)
            for n, i in onward
        )
    )


def _divides_by_stored(survey: Survey, node: FlatNode) -> bool:
    divisor = survey.candidates.get(survey.graph.origin(node.input[1])[0]) if node.op_type == "Div" else None
    return divisor is not None and divisor.size > 1


def _spreads(survey: Survey, node: FlatNode, index: int) -> bool:
    centred = survey.graph.origin(node.input[0])[1] if (node.op_type, index) == ("Div", 1) else None
    return centred is not None and centred.op_type == "Sub" and centred.input[1] not in survey.data


def is_preprocessing(survey: Survey, c: Candidate) -> bool:
    if c.name in survey.pipeline_steps:
        return True
    if not c.operands or by_value.is_fresh(c.value):
        return False
    if c.is_only_in(*PRODUCTS):
        return all(node.output[0] in survey.preprocessed for node, _ in c.operands)
    # A table that is added is an embedding of positions; a mean image is subtracted.
    is_table = sum(size > 1 for size in c.value.shape) > 1 and c.is_only_in("Add")
    if is_table or by_name.is_parameter(c.name) or c.is_parameter() or _shifts_a_gain(survey, c):
        return False
    return all(_joins_preprocessing(survey, node) for node, _ in c.operands)


def _shifts_a_gain(survey: Survey, c: Candidate) -> bool:
    """Whether this is the b of `x * gamma + b`, where the factor's name says that it was learned."""

    def is_gained(name: str) -> bool:
        node = survey.graph.origin(name)[1]
        factors = (survey.graph.origin(n)[0] for n in node.input) if node and node.op_type == "Mul" else ()
        return any(factor in survey.candidates and by_name.is_gain(factor) for factor in factors)

    is_shift = c.is_only_in("Add") and by_name.is_authors(c.name) and not by_name.is_measure(c.name)
    return is_shift and all(is_gained(node.input[1 - index]) for node, index in c.operands)


def _joins_preprocessing(survey: Survey, node: FlatNode) -> bool:
    """Whether the node is such a stage, or computes a constant (the root of a variance) for one."""
    for _ in range(MOST_STEPS):
        if not node.output or node.output[0] in survey.data:
            break
        if len(onward := list(survey.graph.final(node.output[0]))) != 1 or onward[0][0] is node:
            return False
        node = onward[0][0]
    return bool(node.output) and node.output[0] in survey.preprocessed and node.op_type not in PRODUCTS


def is_geometry(survey: Survey, c: Candidate) -> bool:
    """The grids, anchors and strides with which a detector turns its layers' results into boxes."""
    if c.size < 4 or not c.is_only_in(*ARITHMETIC) or by_name.is_parameter(c.name):
        return False
    others = [node.input[1 - index] for node, index in c.operands]
    is_round = by_value.is_round(c.value)
    if is_round and by_name.is_literal(c.name):
        return True
    if not all(name in survey.learned for name in others):
        return False
    if is_round and sum(size > 1 for size in c.value.shape) > 1 and by_value.is_repetitive(c.value):
        return True
    if any(map(survey.is_in_a_layer, others)):
        return False
    is_last = not any(node.output[0] in survey.before_a_layer for node, _ in c.operands)
    return is_round or (is_last and by_value.is_repetitive(c.value))


def is_learned_number(survey: Survey, c: Candidate) -> bool:
    """Whether a single number scales or shifts a layer's result, or the noise that is added to one."""
    if c.size != 1 or not c.is_only_in("Add", "Mul") or by_name.is_literal(c.name):
        return False
    if not all(_adjusts_a_layer(survey, c, *use) for use in c.operands):
        return False
    if by_name.is_parameter(c.name):
        return True
    if by_name.is_generated(c.name):
        return not by_value.is_formula(c.value) and not by_value.is_short(c.value)
    # Nobody writes `x + 0` or `x * 1`, but that is how a learned number starts.
    is_fresh = c.value.item() == 0 or (c.value.item() == 1 and c.is_only_in("Mul"))
    return (is_fresh and len(c.uses) == 1) or not by_value.is_formula(c.value)


def is_learned_gate(survey: Survey, c: Candidate) -> bool:
    """The same for a temperature, and for a number behind a function, such as `gate.tanh()`."""
    if c.size != 1 or not by_name.is_authors(c.name) or by_name.is_literal(c.name) or by_name.is_measure(c.name):
        return False
    meetings = survey.meetings(c.name, _OF_A_NUMBER)
    if not meetings or not all(_gates_a_layer(survey, c, *use) for use in meetings):
        return False
    if not by_value.is_formula(c.value):
        return True
    # Nobody writes `x / 1` or `tanh(0)`. A divisor called "scale" is often the root of a width.
    if c.is_only_in("Div"):
        return c.value.item() == 1 and len(c.uses) == 1
    return c.is_only_in("Exp", "Tanh", "Sigmoid", "Softplus") and (by_name.is_parameter(c.name) or not c.value)


def _gates_a_layer(survey: Survey, c: Candidate, node: FlatNode, index: int) -> bool:
    if (node.op_type, index) != ("Div", 1):
        return node.op_type in ("Add", "Mul") and _adjusts_a_layer(survey, c, node, index)
    is_quantised = any(reader.op_type in ("Round", "Floor") for reader, _ in survey.graph.final(node.output[0]))
    return _is_activation(survey, node.input[0]) and not is_quantised


def _adjusts_a_layer(survey: Survey, c: Candidate, node: FlatNode, index: int) -> bool:
    other = node.input[1 - index]
    if node.op_type == "Add":
        return _is_activation(survey, other) and not c.is_guard(node)
    if other in survey.learned:
        # The factor of an integer product is its scale.
        return _is_activation(survey, other) and not survey.op_behind(other).endswith("Integer")
    onward = list(survey.graph.final(node.output[0]))
    return bool(onward) and all(n.op_type == "Add" and _is_activation(survey, n.input[1 - i]) for n, i in onward)


def _is_activation(survey: Survey, name: str) -> bool:
    """Unlike a term of a loss, which comes from a layer through a difference, a logarithm or a reduction."""
    return survey.looks_back(name, survey.layer_outputs.__contains__, _AFTER_A_LAYER)
