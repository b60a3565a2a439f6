"""From a graph to sessions: tune, differentiate, cut, tune and load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._autodiff.cut import Differentiator, cut, join, without_seeds
from .._autodiff.rematerialisation import rematerialise
from .._autodiff.sweep import vjp
from .._ir.graph import Graph, Value, building
from .._ir.types import UNDEFINED, numpy_dtype
from .._runtime.session import Session
from .._runtime.target import Target
from .._tuning import tune, tune_for_gradient, tune_joint
from .._tuning.zero_rows import can_skip_rows, is_fed_mask, skip_zero_rows
from .memory import save_memory


def load(graph: Graph, target: Target) -> Session:
    return Session(tune(graph, target), target)


def fits_an_array(value: Value) -> bool:
    return value.is_tensor and (value.dtype == UNDEFINED or numpy_dtype(value.dtype).isbuiltin == 1)


class Plan:
    """A graph and its gradient with respect to the `wanted` inputs, loaded. It holds no state of any call.

    `forward` returns the outputs, then the other values that the backward pass needs. A call keeps its inputs,
    then the results at `kept`; `reads` picks the backward pass's inputs from those, and a gradient for each of
    the `seeded` outputs follows. By default both passes take arrays; `load` and `can_hold` suit other tensors.
    With `recompute`, few values are kept, and the backward pass computes the rest again.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Sequence[int],
        target: Target,
        differentiate: Differentiator = vjp,
        load: Callable[[Graph, Target], Any] = load,
        can_hold: Callable[[Value], bool] = fits_an_array,
        recompute: bool = False,
    ) -> None:
        self._target, self._load = target, load
        self.output_count = len(graph.outputs)
        forward = tune_for_gradient(graph, target)
        # The runtime's own gradient builder knows nothing of the nodes that this makes.
        forward = save_memory(forward, target) if differentiate is vjp else forward
        joint = join(forward, wanted, range(self.output_count), differentiate)
        self.seeded, self.reached = joint.seeded, joint.reached
        both = tune_joint(joint.graph, target)
        if target.tuned or recompute:
            outputs, gradients = both.outputs[: self.output_count], both.outputs[self.output_count :]
            with building(both.opsets):
                both = Graph(both.inputs, [*outputs, *rematerialise(outputs, gradients, recompute)])
        # Every input of the backward half must have a type.
        halves = cut(joint._replace(graph=both), lambda value: value.dtype != UNDEFINED and can_hold(value))
        count = joint.input_count
        self.kept = [position - count for position in halves.reads if position >= count]
        self.reads = [position for position in halves.reads if position < count]
        self.reads += range(count, count + len(self.kept))
        self.forward = load(halves.forward, target)
        self._backward_graph = halves.backward
        self.has_control_flow = any(node.kind in ("If", "Loop", "Scan") for node in graph.nodes())
        self._backward: dict[tuple[tuple[int, ...], bool], tuple[Any, list[int]]] = {}
        known, taken = [*halves.forward.inputs, *halves.forward.outputs], halves.backward.inputs
        self._masks = [x for x, position in zip(taken, halves.reads, strict=False) if is_fed_mask(known[position])]
        self.can_skip_rows = can_skip_rows(halves.backward, target, taken[len(self.reads) :], self._masks)
        if self.reached and not self.can_skip_rows:  # else the first gradient decides which pass to build
            self.backward()

    def backward(self, absent: tuple[int, ...] = (), skips_rows: bool = False) -> tuple[Any, list[int]]:
        """The backward pass without the gradients at these positions of `seeded`, and the inputs it reaches.

        One that `skips_rows` gives the same results, sooner where many rows of the gradients are zero.
        """
        if (absent, skips_rows) not in self._backward:
            graph, kept = self._backward_graph, list(range(len(self.reached)))
            if absent:
                graph, kept = without_seeds(graph, len(self.seeded), absent)
            if sparse := self._masks + graph.inputs[len(self.reads) :] * skips_rows:
                graph = skip_zero_rows(graph, self._target, sparse)
            runner = self._load(graph, self._target) if kept else None
            self._backward[absent, skips_rows] = runner, [self.reached[position] for position in kept]
        return self._backward[absent, skips_rows]

    def gradients(self, inputs: Sequence[Any], results: Sequence[Any], seeds: Sequence[Any]) -> dict[int, Any]:
        """For arrays: the gradients by input position, from what `forward.run(inputs)` returned."""
        saved = [*inputs, *(results[position] for position in self.kept)]
        found = self.backward()[0].run([*(saved[position] for position in self.reads), *seeds]) if self.reached else []
        return dict(zip(self.reached, found, strict=True))
