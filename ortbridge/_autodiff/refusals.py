"""Saying which nodes block a gradient, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .._ir.graph import Node, Origin, UnknownRankError
from .._model.protos import printable
from ..errors import UnsupportedOperatorError
from .registry import NotDifferentiableError

_WAYS_OUT = (
    "Ways out: train only the weights that come after these nodes (weights_to_train=) and ask for no "
    "gradient before them; use only outputs that do not need them; or supply a rule with "
    "ortbridge.register_gradient."
)


class Blocker(NamedTuple):
    node: str
    op_type: str
    reason: str
    needs_shapes: bool = False  # whether knowing the input shapes might unblock it

    @staticmethod
    def explain(node: Node, origin: Origin, error: Exception) -> list[Blocker]:
        if isinstance(error, Blocked):
            return list(error.blockers)
        verdict = "not differentiable" if isinstance(error, NotDifferentiableError) else "not implemented"
        operator = node.kind if origin.op_type == node.op_type else f"{origin.op_type}, through {node.kind}"
        return [Blocker(origin.node, operator, f"{verdict}: {error}", isinstance(error, UnknownRankError))]


class Blocked(UnsupportedOperatorError):
    """The UnsupportedOperatorError that the sweep raises; it keeps the blockers as data."""

    def __init__(self, blockers: Sequence[Blocker]) -> None:
        self.blockers = list(dict.fromkeys(blockers))
        super().__init__(self.blockers)

    def __str__(self) -> str:
        nodes = defaultdict(list)
        for blocker in self.blockers:
            nodes[blocker.op_type, blocker.reason].append(repr(blocker.node))
        lines = [
            printable(f"  {op_type} is {reason} (at {', '.join(names)})") for (op_type, reason), names in nodes.items()
        ]
        return "\n".join([f"a gradient cannot pass through {len(self.blockers)} node(s):", *lines, _WAYS_OUT])
