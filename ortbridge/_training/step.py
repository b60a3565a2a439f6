"""One training step as a graph: forward pass, loss, gradient and update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

from .._autodiff.cotangents import or_zero
from .._graph.builder import like, op
from .._graph.ir import Graph, Origin, Value, building, placeholder
from .._graph.rewriting import alias, assume_shape, inline
from .._graph.tensors import cast, cast_like
from .._graph.types import DOUBLE, FLOAT
from .._runtime.target import Target
from .._runtime.tuning import tune_for_gradient
from ..errors import ModelError
from .losses import ElasticLearningPenalty
from .objectives import LOSS, Objective
from .parameters import Layout, Parameter
from .updates import Chain, Descend, Moment, slots_of

UPDATE = Origin("update", "Update", "update")


class Batch(NamedTuple):
    """`columns` are the model's inputs, then the targets. With sample weights s, the others are s and 1/Σs."""

    columns: Sequence[Value]
    weights: Value | None
    inverse_total: Value

    @property
    def values(self) -> list[Value]:
        return [*self.columns, *([] if self.weights is None else [self.weights]), self.inverse_total]


@dataclass(eq=False)
class Recipe:
    """All that defines a step. Its state is a list: the layout's tensors for the weights, then for each slot."""

    objective: Objective
    parameters: list[Parameter]
    frozen: Mapping[str, Value]  # values from an earlier fit, of weights that are no longer trained
    penalty: ElasticLearningPenalty | None
    penalised: frozenset[str]
    chain: Chain
    target: Target
    vjp: Callable[..., Any]
    packs: bool = True

    @property
    def is_plain_descent(self) -> bool:
        return self.chain == (Descend(),) and self.penalty is None

    @cached_property
    def layout(self) -> Layout:
        # Plain descent adds each gradient inside the product that computes it, which beats packing.
        return Layout(self.parameters, self.packs and not self.is_plain_descent)

    @property
    def dtype(self) -> int:
        """The type of the rate, the sample weights and the loss."""
        return DOUBLE if any(parameter.dtype == DOUBLE for parameter in self.parameters) else FLOAT

    def objective_on(self, batch: Batch) -> Graph:
        """The objective as a tuned function of the layout's tensors, then the values of such a batch."""
        weights = list(map(placeholder, self.layout.types))
        inner = {value: value if value.data is not None else placeholder(value.type) for value in batch.values}
        sample_weights = None if batch.weights is None else inner[batch.weights]
        own = Batch([inner[column] for column in batch.columns], sample_weights, inner[batch.inverse_total])
        return tune_for_gradient(Graph([*weights, *own.values], [self._objective(weights, own)]), self.target)

    def step(
        self, objective: Graph, state: Sequence[Value], batch: Batch, rate: Value, count: Value | None
    ) -> tuple[Value, list[Value]]:
        """The objective before the step, and the state after it."""
        size = len(objective.inputs) - len(batch.values)
        weights = list(state[:size])
        slots = {name: list(state[size * i : size * (i + 1)]) for i, name in enumerate(slots_of(self.chain), 1)}
        variables = [alias(weight) for weight in weights]
        (loss,), pull_back = self.vjp(inline(objective, [*variables, *batch.values]), variables)
        # Scaling the seed scales every gradient for free, but half precision would underflow.
        folds = self.chain[0] == Descend() and all(p.dtype == p.model_dtype for p in self.parameters)
        with building(origin=UPDATE):
            seed = -rate if folds else like(1, rate)
        gradients = pull_back([seed])
        if all(gradient is None for gradient in gradients):
            raise ModelError(f"the loss depends on none of the weights {[p.name for p in self.parameters][:8]}")
        with building(origin=UPDATE):
            amounts = list(map(or_zero, gradients, weights))
            for piece in self.chain[folds:]:
                amounts = piece.update(amounts, Moment(weights, slots, rate, count))
            updated = [*map(op.Add, weights, amounts), *(value for values in slots.values() for value in values)]
        return loss, [assume_shape(new, old.type.shape) for new, old in zip(updated, state, strict=True)]

    def _objective(self, weights: list[Value], batch: Batch) -> Value:
        """(Σ s·loss + penalty) / Σ s."""
        names = self.objective.inputs
        with building(origin=UPDATE):
            given = {
                **self.frozen,
                **self.layout.model_values(weights),
                **dict(zip(names, batch.columns, strict=False)),
            }
        rows, penalty, total = self.objective.losses(given, batch.columns[len(names) :], batch.weights)
        with building(origin=LOSS):
            if total is not None:
                total = cast(total, self.dtype)
                return total if self.objective.total_is_mean else total * batch.inverse_total
            assert rows is not None
            rows = assume_shape(cast(rows, self.dtype), batch.columns[0].shape[:1])
            terms = [op.ReduceSum(rows if batch.weights is None else rows * batch.weights, keepdims=0)]
            terms += [] if penalty is None else [penalty]
            if self.penalty is not None:
                terms += map(self.penalty._of, self.layout.select(weights, self.penalised))
            return reduce(op.Add, [cast_like(term, rows) for term in terms]) * batch.inverse_total
