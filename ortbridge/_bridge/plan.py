"""A function loaded for one set of input types and wanted gradients. It holds no state of any call."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._autodiff.cut import Differentiator, cut, join, without_seeds
from .._graph.ir import Graph, Value
from .._graph.types import UNDEFINED
from .._runtime.target import Target
from .._runtime.tuning import is_better_redone, tune_for_gradient, tune_joint
from .crossing import Runner, can_cross


def _is_saved(value: Value, target: Target) -> bool:
    """Whether a value that the backward half needs is handed to it, or else computed there again."""
    is_typed = value.dtype != UNDEFINED  # as every input must be
    return is_typed and can_cross(value) and not is_better_redone(value, target)


class Plan:
    """`forward` returns the outputs, then the other values that the backward pass needs.

    A call keeps its inputs, then the results at `kept`; `reads` picks the backward pass's inputs from those.
    """

    def __init__(
        self, graph: Graph, wanted: Sequence[int], target: Target, device: torch.device, differentiate: Differentiator
    ) -> None:
        self._target, self._device = target, device
        self.output_count = len(graph.outputs)
        joint = join(tune_for_gradient(graph, target), wanted, range(self.output_count), differentiate)
        self.seeded, self.reached = joint.seeded, joint.reached
        halves = cut(joint._replace(graph=tune_joint(joint.graph, target)), lambda value: _is_saved(value, target))
        count = joint.input_count
        self.kept = [position - count for position in halves.reads if position >= count]
        self.reads = [position for position in halves.reads if position < count]
        self.reads += range(count, count + len(self.kept))
        self.forward = Runner(halves.forward, target, device)
        self._backward_graph = halves.backward
        self.has_control_flow = any(node.kind in ("If", "Loop", "Scan") for node in graph.nodes())
        self._backward: dict[tuple[int, ...], tuple[Runner | None, list[int]]] = {}
        if self.reached:
            self._backward[()] = Runner(halves.backward, target, device), self.reached

    def backward(self, absent: tuple[int, ...]) -> tuple[Runner | None, list[int]]:
        """The backward pass without the gradients at these positions of `seeded`, and the inputs it reaches."""
        if absent not in self._backward:
            graph, kept = without_seeds(self._backward_graph, len(self.seeded), absent)
            runner = Runner(graph, self._target, self._device) if kept else None
            self._backward[absent] = runner, [self.reached[position] for position in kept]
        return self._backward[absent]
