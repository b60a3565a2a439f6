"""Forward mode. A pullback is linear in its gradients, and its transpose carries tangents forward.

So the reverse rules serve both modes, control flow and users' rules included, and the two cannot disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._ir.graph import Value, downstream, next_serial, ordered_nodes
from .._ir.rewriting import alias, replay
from .._ir.size_sources import SizeSources
from .cotangents import zero
from .sweep import vjp

Tangents = Sequence[Value | None]
Pushforward = Callable[[Tangents], list[Value | None]]


def jvp(of: Sequence[Value], wrt: Sequence[Value], *, also: Sequence[Value] = ()) -> tuple[list[Value], Pushforward]:
    """As `vjp`, but the function takes a tangent for each of `wrt` and gives one for each of `of`."""
    values, pull_back = vjp(of, wrt, also=also)
    start = next_serial()
    probes = [alias(zero(y)) for y in values[: len(of)]]
    gradients = pull_back(probes)
    reached = [position for position, gradient in enumerate(gradients) if gradient is not None]
    _, transposed = vjp([gradient for gradient in gradients if gradient is not None], probes)

    def push_forward(tangents: Tangents) -> list[Value | None]:
        found = transposed([tangents[position] for position in reached])
        return _measured_elsewhere(found, probes, values, start, [t for t in tangents if t is not None])

    return values, push_forward


def _measured_elsewhere(
    results: list[Value | None], probes: Sequence[Value], values: Sequence[Value], start: int, given: Sequence[Value]
) -> list[Value | None]:
    """Take sizes from the forward pass. Otherwise the pullback would run on zeros, only to be measured."""
    nodes = ordered_nodes([value for value in results if value is not None], stop=given, after=start)
    probed = downstream(nodes, probes)
    measuring = {node for node in nodes if node.kind in ("Shape", "Size") and node.inputs[0] in probed}
    if not measuring:
        return results
    sources = SizeSources([*(x for node in ordered_nodes(values) for x in node.operands), *values])
    mapping: dict[Value, Value] = {}
    for node in nodes:
        replay([node], mapping, sources.measure if node in measuring else None)
    return [None if value is None else mapping.get(value, value) for value in results]
