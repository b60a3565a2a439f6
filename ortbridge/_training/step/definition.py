"""One training step as a graph: forward pass, loss, gradient and update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

from ..._autodiff.cotangents import or_zero
from ..._compile.forward import Forward, Traced
from ..._ir.builder import emit, like, literal, op
from ..._ir.dims import fresh_dim
from ..._ir.graph import Graph, Origin, Value, building, ordered_nodes, placeholder, values_read
from ..._ir.rewriting import alias, assume_shape, inline, replay
from ..._ir.tensors import cast, cast_like, full, keep_where, scalar
from ..._ir.types import DOUBLE, FLOAT, INT64, Type
from ..._runtime.target import Target
from ..._tracing.modes import KEYS_PER_MASK
from ..._tuning import tune_for_gradient
from ...errors import ModelError
from ..objectives.losses import ElasticLearningPenalty
from ..objectives.objective import LOSS, Objective
from ..objectives.targets import ClassWeights
from .parameters import Layout, Parameter
from .updates import Chain, Descend, Moment, slots_of

UPDATE = Origin("update", "Update", "update")


class BatchTypes(NamedTuple):
    """The data that a session takes. `resident` data is whole on the device, and rows are picked by number."""

    columns: tuple[Type, ...]  # of one batch
    weighted: bool
    resident: bool = False


class StepBatch(NamedTuple):
    """`columns` are the model's inputs, then the targets, and `keys` decide the masks of Dropout.

    With sample weights s, `inverse_total` is 1/Σs, and `weights` is s/Σs; a graph with its own loss gets s itself.
    """

    columns: Sequence[Value]
    weights: Value | None
    inverse_total: Value
    keys: Value | None = None

    @property
    def values(self) -> list[Value]:
        return [value for value in (*self.columns, self.weights, self.inverse_total, self.keys) if value is not None]

    @property
    def fed(self) -> list[Value]:
        """Those that are inputs of the step."""
        return [value for value in self.values if value.node is None and value.data is None]


class Features(NamedTuple):
    """The tensors that the data holds in place of the model's inputs, and the types of one row of those inputs."""

    names: tuple[str, ...]
    inputs: tuple[Type, ...]


class FeaturesDoNotFitError(ModelError):
    pass


class Evaluated(NamedTuple):
    """`mean_count` is what a row adds to the denominator on average: 1, unless tokens or class weights are counted."""

    objective: Value
    mean_count: Value
    statistics: list[Value]


@dataclass(eq=False)
class StepDefinition:
    """All that defines a step.

    Its state is a list: the layout's tensors for the weights, the same for each slot of the update rule, and
    then the running statistics of BatchNormalization in training mode.
    """

    objective: Objective
    forward: Forward
    parameters: list[Parameter]
    statistics: Layout
    masks: int  # the number of Dropout nodes in training mode
    frozen: Mapping[str, Value]  # values from an earlier fit, of weights that are no longer trained
    penalty: ElasticLearningPenalty | None
    penalised: frozenset[str]
    chain: Chain
    first_steps: Mapping[str, int]  # the steps that the rule had taken when a weight joined, unless none
    rate_per_step: bool
    class_weights: ClassWeights
    features: Features | None
    target: Target
    vjp: Callable[..., Any]
    packs: bool = True
    needs_shapes: bool = False  # whether `vjp` takes static graphs only

    @property
    def is_plain_descent(self) -> bool:
        return self.chain == (Descend(),) and self.penalty is None

    @cached_property
    def layout(self) -> Layout:
        # Plain descent adds each gradient inside the product that computes it, which beats packing.
        return Layout(self.parameters, self.packs and not self.is_plain_descent, self.first_steps)

    @cached_property
    def state_types(self) -> list[Type]:
        return self.layout.types * (1 + len(slots_of(self.chain))) + self.statistics.types

    @cached_property
    def dtype(self) -> int:
        """The type of the rate, the sample weights and the loss."""
        return DOUBLE if any(parameter.dtype == DOUBLE for parameter in self.parameters) else FLOAT

    @property
    def counted_column(self) -> int:
        """The column whose first axis counts a batch's rows. Inputs need not agree on that; targets do."""
        return -1 if self.objective.has_rows else 0

    def column_types(self) -> list[Type]:
        """What the model declares of a batch's columns, for any number of rows."""
        targets = [head.type if head.kind == "values" else Type(head.type.dtype) for head in self.objective.heads]
        types = [*self.objective.inputs.values(), *targets]
        return [type_.with_shape((fresh_dim(), *type_.shape[1:]) if type_.shape else None) for type_ in types]

    def batch(self, types: BatchTypes) -> StepBatch:
        columns = list(map(placeholder, types.columns))
        counted = columns[self.counted_column]
        keys = placeholder(Type(INT64, (self.masks, KEYS_PER_MASK))) if self.masks else None
        if types.weighted:
            weights, inverse_total = (placeholder(Type(self.dtype, shape)) for shape in (counted.shape[:1], ()))
            return StepBatch(columns, weights, inverse_total, keys)
        rows = counted.dim(0)
        ones = None if self.objective.weight_type is None else full([rows], 1, self.dtype)
        inverse = literal(1 / rows, self.dtype) if isinstance(rows, int) else 1 / cast(scalar(rows), self.dtype)
        return StepBatch(columns, ones, inverse, keys)

    def objective_on(self, batch: StepBatch, *, with_penalty: bool = True) -> Graph:
        """A tuned function of the weights, the statistics and the values of such a batch, to an `Evaluated`."""
        return tune_for_gradient(self.traced_objective(batch, with_penalty)[0], self.target)

    def traced_objective(self, batch: StepBatch, with_penalty: bool) -> tuple[Graph, dict[str, Value]]:
        """That function before tuning, and the model's tensors in it."""
        weights, statistics = (list(map(placeholder, layout.types)) for layout in (self.layout, self.statistics))
        inner: dict[Any, Any] = {v: v if v.data is not None else placeholder(v.type) for v in batch.values}
        own = StepBatch([inner[column] for column in batch.columns], *map(inner.get, batch[1:]))  # type: ignore[arg-type]
        count = len(own.columns) - len(self.objective.heads)
        inputs, targets = own.columns[:count], own.columns[count:]
        if self.features is not None:
            inputs = [placeholder(t.with_shape((inputs[0].shape[0], *(t.shape or ())))) for t in self.features.inputs]
        named = dict(zip(self.objective.inputs, inputs, strict=True))
        with building(origin=UPDATE):
            running = self.statistics.model_values(statistics)
            given = {**self.frozen, **self.layout.model_values(weights), **running, **named}
        traces: list[Traced] = []

        def tracer(given: Mapping[str, Value]) -> dict[str, Value]:
            traces.append(self.forward(given, own.keys))
            return traces[-1].tensors

        losses = self.objective.losses(given, targets, own.weights, self.class_weights, tracer)
        with building(origin=LOSS):
            penalties = self._penalties(weights, losses.penalty) if with_penalty else []
            outputs = list(self._mean(losses.rows, losses.total, losses.counts, penalties, own))
        with building(origin=UPDATE):
            outputs += self._moved_statistics(statistics, traces[-1])
        outputs, tensors = traces[-1].finished(outputs), traces[-1].tensors | named
        if self.features is not None:
            mapping = {tensors[name]: column for name, column in zip(self.features.names, own.columns, strict=False)}
            if any(value.type != column.type for value, column in mapping.items()):
                raise FeaturesDoNotFitError("the model's tensors have another form at this batch size")
            replay(ordered_nodes(outputs, stop=set(mapping)), mapping)
            outputs = [mapping.get(value, value) for value in outputs]
            if not values_read(outputs).isdisjoint(inputs):  # as in a file that is batched over groups of its own size
                raise FeaturesDoNotFitError("the model reads other tensors at this batch size")
        return Graph([*weights, *statistics, *own.values], outputs), tensors

    def _mean(
        self, rows: Value | None, total: Value | None, counts: Value | None, penalties: list[Value], batch: StepBatch
    ) -> tuple[Value, Value]:
        """(Σ s·loss + penalty) / Σ s·count, and the mean count."""
        one = literal(1, self.dtype)
        if total is not None:
            total = cast(total, self.dtype)
            return total if self.objective.total_is_mean else total * batch.inverse_total, one
        assert rows is not None

        def mean(values: Value, extra: Sequence[Value] = ()) -> Value:
            values = assume_shape(cast(values, self.dtype), batch.columns[-1].shape[:1])
            if batch.weights is None:
                return reduce(op.Add, [op.ReduceSum(values, keepdims=0), *extra]) * batch.inverse_total
            # A row of weight zero may have an infinite loss.
            weighted = op.ReduceSum(keep_where(batch.weights > 0, values) * batch.weights, keepdims=0)
            return reduce(op.Add, [weighted, *(term * batch.inverse_total for term in extra)])

        if counts is None:
            return mean(rows, penalties), one
        count = mean(counts)
        return mean(rows, penalties) * inverse_or_zero(count), count

    def _penalties(self, weights: Sequence[Value], in_graph: Value | None) -> list[Value]:
        terms = [] if in_graph is None else [in_graph]
        if self.penalty is not None:
            terms += [self.penalty._of(w) for w in self.layout.select(weights, self.penalised) if w is not None]
        return [cast(term, self.dtype) for term in terms]

    def _moved_statistics(self, statistics: Sequence[Value], traced: Traced) -> list[Value]:
        moved = self.statistics.parts(statistics)
        for name, of_batch, momentum in traced.statistics:
            if name in moved:
                moved[name] = moved[name] * momentum + cast_like(of_batch, moved[name]) * (1 - momentum)
        return self.statistics.joined(moved)

    def gradients(
        self, objective: Graph, weights: Sequence[Value], statistics: Sequence[Value], batch: StepBatch, factor: Value
    ) -> tuple[Evaluated, list[Value]]:
        """The gradients come times `factor`."""
        variables = [alias(weight) for weight in weights]
        loss, count, *moved = inline(objective, [*variables, *statistics, *batch.values])
        (loss, *moved), pull_back = self.vjp([loss], variables, also=moved)
        gradients = pull_back([factor])
        if all(gradient is None for gradient in gradients):
            raise ModelError(f"the loss depends on none of the weights {[p.name for p in self.parameters][:8]}")
        with building(origin=UPDATE):
            return Evaluated(loss, count, moved), list(map(or_zero, gradients, weights))

    def step(
        self, objective: Graph, state: Sequence[Value], batch: StepBatch, rate: Value, number: Value | None
    ) -> tuple[Value, list[Value]]:
        """The objective before the step, and the state after it. `number` counts the steps from 1."""
        end = len(state) - len(self.statistics.types)
        size = len(objective.inputs) - len(batch.values) - len(self.statistics.types)
        # Scaling the seed scales every gradient for free, but half precision would underflow.
        folds = self.chain[0] == Descend() and all(p.dtype == p.model_dtype for p in self.parameters)
        with building(origin=UPDATE):
            seed = -rate if folds else like(1, rate)
        evaluated, gradients = self.gradients(objective, state[:size], state[end:], batch, seed)
        updated = self._updated(self.chain[folds:], state[:end], gradients, rate, number) + evaluated.statistics
        return evaluated.objective, [assume_shape(new, old.type.shape) for new, old in zip(updated, state, strict=True)]

    def update_from_sums(
        self,
        state: Sequence[Value],
        sums: Sequence[Value],
        count: Value,
        unit: Value,
        rate: Value,
        number: Value | None,
    ) -> tuple[Value, list[Value]]:
        """The objective, and the weights and slots after one step on several batches.

        `sums` holds the gradients and then the loss, each summed over batches whose denominators add up to
        `count`. `unit` is the share of `count` that one row of weight 1 has. The penalty counts once.
        """
        variables = [alias(weight) for weight in state[: len(self.layout.types)]]
        with building(origin=LOSS):
            in_graph = self.objective.penalty({**self.frozen, **self.layout.model_values(variables)})
            scale = inverse_or_zero(count)
            *gradients, loss = [total * cast_like(scale, total) for total in sums]
            if penalties := self._penalties(variables, in_graph):
                (penalty,), pull_back = self.vjp([reduce(op.Add, penalties) * (scale * unit)], variables)
                own = pull_back([like(1, penalty)])
                gradients = [g if extra is None else g + extra for g, extra in zip(gradients, own, strict=True)]
                loss = loss + penalty
        updated = self._updated(self.chain, state, gradients, rate, number)
        return loss, [assume_shape(new, old.type.shape) for new, old in zip(updated, state, strict=True)]

    def _updated(
        self, chain: Chain, state: Sequence[Value], amounts: list[Value], rate: Value, number: Value | None
    ) -> list[Value]:
        size = len(amounts)
        weights = list(state[:size])
        slots = {name: list(state[size * i : size * (i + 1)]) for i, name in enumerate(slots_of(self.chain), 1)}
        with building(origin=UPDATE):
            for piece in chain:
                amounts = piece.update(amounts, Moment(weights, slots, rate, number, self.layout))
            return [*map(op.Add, weights, amounts), *(value for values in slots.values() for value in values)]


def inverse_or_zero(total: Value) -> Value:
    return keep_where(total > 0, 1 / total)


def overflow_signal(state: Sequence[Value], dtype: int) -> Value:
    """Zero, or NaN if the last update overflowed, which no loss would show until the next step."""
    sums = [
        cast(emit("ReduceSum", [value], {"keepdims": 0}, types=[Type(value.dtype, ())])[0], dtype) for value in state
    ]
    return (emit("Sum", sums, {}, types=[Type(dtype, ())])[0] if sums[1:] else sums[0]) * 0
