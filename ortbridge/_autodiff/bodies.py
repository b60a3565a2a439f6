"""The derivative of one run of a subgraph, from which the rules of If, Loop and Scan are built.

Each of those is lowered to a node that also puts out what its backward pass reads. Its rule then takes
from the node's outputs whatever it finds there, and computes the rest again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .._ir.graph import Graph, Node, Value, next_serial, ordered_nodes, placeholder
from .._ir.rewriting import alias, assume_shape, behind_aliases, replay
from .._ir.traits import RESHAPES
from .activity import active_outputs
from .cotangents import cotangent_type
from .refusals import Blocked
from .sweep import Gradients, vjp

_REARRANGING = RESHAPES | {"Slice", "Split"}


class Deferred(NamedTuple):
    """A node that is differentiated with respect to one of the body's inputs after the last iteration."""

    node: Node
    parameter: int  # which input of the body
    operand: Value  # the node's other operand


def reached(body: Graph, active: Sequence[bool]) -> list[bool]:
    """Which outputs of a body depend differentiably on its active inputs."""
    found = {value for value, is_active in zip(body.inputs, active, strict=True) if is_active}
    for node in body.nodes():
        found.update(active_outputs(node, found))
    return [value in found for value in body.outputs]


def seed_for(value: Value) -> Value:
    return placeholder(cotangent_type(value))


class Linearised:
    """A body, lowered on its own inputs and ready to pull gradients back.

    `defers(node)` may give the position, 0 or 1, of an input of the body that the node reads. That use is
    then left out of the input's gradient, and the pullback also gives the gradient of the node's output.
    """

    def __init__(
        self, body: Graph, active: Sequence[bool], defers: Callable[[Node], int | None] = lambda node: None
    ) -> None:
        self._body, self._active = body, active
        mapping = {value: alias(value) for value, is_active in zip(body.inputs, active, strict=True) if is_active}
        variables, copies = dict(mapping), []
        for node in body.nodes():
            inputs = [mapping.get(value, value) for value in node.inputs]
            position = defers(node)
            if position is not None and node.inputs[position] in variables:
                inputs[position] = node.inputs[position]
                copies.append((copy := node.copy(inputs), position))
            else:
                copy = node.copy(inputs)
            mapping.update(zip(node.outputs, copy.outputs, strict=True))
        values, self._pull_back = vjp(
            [mapping.get(value, value) for value in body.outputs],
            [*variables.values(), *(node.outputs[0] for node, _ in copies)],
            also=[node.inputs[1 - position] for node, position in copies],
        )
        self.outputs = values[: len(body.outputs)]
        self.deferred = [
            Deferred(node, body.inputs.index(node.inputs[position]), operand)
            for (node, position), operand in zip(copies, values[len(body.outputs) :], strict=True)
        ]

    def pull_back(self, seeds: Gradients) -> tuple[list[Value | None], list[Value | None]]:
        """The gradients of the body's inputs, and those of the deferred nodes' outputs."""
        found = iter(self._pull_back(seeds))
        return [next(found) if is_active else None for is_active in self._active], list(found)

    def worth_saving(self, can_save: Callable[[Value], bool], steady: Collection[Value] = ()) -> list[Value]:
        """The inner values that the backward pass reads, or else the nearest ones that it can get them from.

        Those that depend on the `steady` inputs alone, if there are any, are cheaper to compute again.
        """
        start = next_serial()
        flags = reached(self._body, self._active)
        try:
            for_inputs, for_deferred = self.pull_back(
                [seed_for(value) if flag else None for value, flag in zip(self.outputs, flags, strict=True)]
            )
        except Blocked:
            return []  # the rule reports it, if a gradient does arrive at the blocked outputs
        results = [value for value in (*for_inputs, *for_deferred) if value is not None]
        pending = [value for node in ordered_nodes(results, after=start) for value in node.operands]
        pending = [value for value in (*pending, *(item.operand for item in self.deferred)) if value.serial < start]
        fixed = set(steady)
        for node in ordered_nodes(pending):
            if not node.is_random and all(value in fixed or value.data is not None for value in node.operands):
                fixed.update(node.outputs)
        saved, seen = [], set()
        while pending:
            value = pending.pop()
            source = behind_aliases(value)
            if source.node is None or source in seen or source in fixed:
                continue
            seen.add(source)
            if can_save(value):
                saved.append(value)
            else:
                pending += source.node.operands
        sources = set(map(behind_aliases, saved))
        return [value for value in saved if _rearranges(value) not in sources]


def _rearranges(value: Value) -> Value | None:
    """The tensor whose elements `value` merely repeats, if any."""
    node = behind_aliases(value).node
    if node is None or node.kind not in _REARRANGING or any(other.data is None for other in node.operands[1:]):
        return None
    return behind_aliases(node.inputs[0])


def evaluate(results: Sequence[Value], known: Mapping[Value, Value]) -> list[Value]:
    """Compute `results` once more, with each of the `known` values replaced."""
    nodes = ordered_nodes(results, stop=known)
    refuse_to_redraw(nodes)
    mapping = {inner: assume_shape(outer, inner.type.shape) for inner, outer in known.items()}
    replay(nodes, mapping)
    return [mapping.get(value, value) for value in results]


def refuse_to_redraw(nodes: Sequence[Node]) -> None:
    if any(node.is_random for node in nodes):
        raise NotImplementedError("its body draws random numbers that cannot be kept for the backward pass")
