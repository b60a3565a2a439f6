"""One training step as a model that any ONNX inference runtime can run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import ModelProto

from ..._autodiff import sweep
from ..._ir.builder import like, op
from ..._ir.control import cond
from ..._ir.dims import fresh_dim
from ..._ir.graph import Graph, Value, building, placeholder
from ..._ir.rewriting import alias
from ..._ir.tensors import cast, scalar, zeros_like
from ..._ir.types import DOUBLE, Type, numpy_dtype, onnx_dtype
from ..._ir.writing import Names, write
from ..._tracing.modes import KEY_LIMIT
from ...errors import InputError, ModelError
from ..estimators.progress import Progress
from .accumulation import summed_gradients
from .definition import BatchTypes, StepBatch, StepDefinition, inverse_or_zero
from .feeds import KEY_MULTIPLIER, dropout_keys
from .parameters import Arrays, Layout
from .updates import counts_steps, slots_of


def training_step(
    definition: StepDefinition, progress: Progress, target_types: Sequence[Type], weighted: bool, accumulate: int
) -> tuple[ModelProto, Arrays]:
    statistics = Layout(definition.statistics.parameters, packed=False)
    definition = replace(definition, packs=False, vjp=sweep.vjp, statistics=statistics)
    objective, parameters = definition.objective, definition.parameters
    if weighted and not objective.has_rows and objective.weight_type is None:
        raise InputError("the model has no input for sample weights; name one with sample_weight_name")
    names = Names([*objective.inputs, *(parameter.name for parameter in (*parameters, *statistics.parameters))])
    parts = _initial_state(definition, progress, names, accumulate)
    state = {name: array for part in parts.values() for name, array in part.items()}
    types = _data_types(definition, target_types, names)
    with building(objective.opsets):
        old = {
            key: [placeholder(Type(onnx_dtype(array.dtype), array.shape)) for array in part.values()]
            for key, part in parts.items()
        }
        batch = definition.batch(BatchTypes(tuple(types.values()), False))._replace(keys=next(iter(old["keys"]), None))
        inputs, counted = dict(zip(types, batch.columns, strict=True)), batch.columns[definition.counted_column]
        total = cast(scalar(counted.dim(0)), definition.dtype)
        if weighted:
            weights = inputs[names.claim("weight")] = placeholder(Type(definition.dtype, counted.shape[:1]))
            total = op.ReduceSum(weights, keepdims=0)
            inverse = inverse_or_zero(total)
            batch = batch._replace(weights=weights * inverse if objective.has_rows else weights, inverse_total=inverse)
        rate = inputs[names.claim("learning_rate")] = placeholder(Type(definition.dtype, ()))
        free = [parameter.free_value(value) for parameter, value in zip(parameters, old["weights"], strict=True)]
        if accumulate == 1:
            counter = [steps + 1 for steps in old["step"]]
            number = cast(counter[0], DOUBLE) if counter else None
            before = [*free, *old["slots"], *old["statistics"]]
            loss, new = definition.step(definition.objective_on(batch), before, batch, rate, number)
            new += [*counter, *map(_advanced, old["keys"])]
        else:
            loss, new = _accumulating_step(definition, old | {"weights": free}, batch, total, rate, accumulate)
        new[: len(free)] = [parameter.whole_value(value) for parameter, value in zip(parameters, new, strict=False)]
        graph = Graph([*inputs.values(), *(value for part in old.values() for value in part)], [loss, *new])
    outputs = [names.claim("loss"), *(names.claim(f"{name}.next") for name in state)]
    model = write(graph, [*inputs, *state], outputs, name="training_step").model
    for item, value in zip(model.graph.input, inputs.values(), strict=False):
        if value.shape[:1] == counted.shape[:1] and not isinstance(counted.shape[0], int):
            item.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model, state


def _data_types(definition: StepDefinition, target_types: Sequence[Type], names: Names) -> dict[str, Type]:
    objective = definition.objective
    types = dict(objective.inputs)
    for head, type_ in zip(objective.heads, target_types, strict=True):
        if head.name in objective.source.inputs and head.name not in objective.inputs:
            types[names.claim(head.name)] = type_
        else:
            types[names.claim("label" if len(objective.heads) == 1 else f"{head.name}.label")] = type_
    if unknown := [name for name, type_ in types.items() if not type_.shape]:
        raise ModelError(f"the step needs the rank of {unknown[0]!r}, which the model does not declare")
    rows = objective.fixed_rows or fresh_dim()
    # The inputs of a graph with its own loss may differ in their rows, as a detector's images and boxes do.
    return {n: t.with_shape((rows, *(t.shape or ())[1:])) if objective.has_rows else t for n, t in types.items()}


def _accumulating_step(
    definition: StepDefinition,
    old: dict[str, list[Value]],
    batch: StepBatch,
    total: Value,
    rate: Value,
    accumulate: int,
) -> tuple[Value, list[Value]]:
    """The loss is that of the batches since the last update; at an update, it is the whole objective."""
    terms, statistics = summed_gradients(definition, old["weights"], old["statistics"], batch, total)
    *sums, denominator, batches = map(op.Add, old["sums"], [*terms, 1])
    state = [*old["weights"], *old["slots"]]

    def update() -> list[Value]:
        counter = [steps + 1 for steps in old["step"]]
        number = cast(counter[0], DOUBLE) if counter else None
        loss, updated = definition.update_from_sums(state, sums, denominator, like(1, rate), rate, number)
        # However few batches a step had, the next one starts `accumulate` keys further on, as in the trainer.
        keys = [value for ahead in old["keys"][1:] for value in (alias(ahead), _advanced(ahead, accumulate))]
        return [loss, *updated, *counter, *map(zeros_like, old["sums"]), *keys]

    def wait() -> list[Value]:
        kept = [*state, *old["step"], *sums, denominator, batches]
        keys = [*map(_advanced, old["keys"][:1]), *map(alias, old["keys"][1:])]
        return [sums[-1] * inverse_or_zero(denominator), *map(alias, kept), *keys]

    loss, *new = cond(batches >= accumulate, update, wait)
    return loss, [*new[: len(state)], *statistics, *new[len(state) :]]


def _advanced(keys: Value, batches: int = 1) -> Value:
    return keys * pow(KEY_MULTIPLIER, batches, KEY_LIMIT) % KEY_LIMIT


def _initial_state(definition: StepDefinition, progress: Progress, names: Names, accumulate: int) -> dict[str, Arrays]:
    parameters, slots, source = definition.parameters, slots_of(definition.chain), definition.objective.source
    goes_on = set(slots) == set(progress.slots)
    steps = progress.steps if goes_on else 0

    def for_each_weight(suffix: str, values: Arrays) -> Arrays:
        arrays = definition.layout.pack(values)
        return {names.claim(f"{p.name}.{suffix}"): array for p, array in zip(parameters, arrays, strict=True)}

    parts: dict[str, Arrays] = {key: {} for key in ("weights", "slots", "statistics", "step", "sums", "keys")}
    for key, held in (("weights", parameters), ("statistics", definition.statistics.parameters)):
        for p in held:
            value = progress.weights[p.name] if p.name in progress.weights else source.value(p.name)
            parts[key][p.name] = np.array(value, numpy_dtype(p.dtype))
    for slot in slots:
        parts["slots"] |= for_each_weight(slot, progress.slots[slot] if goes_on else {})
    if counts_steps(definition.chain):
        parts["step"][names.claim("step")] = np.array(steps, np.int64)
    if accumulate > 1:
        parts["sums"] = for_each_weight("accumulated", {})
        for name, dtype in (
            ("loss", numpy_dtype(definition.dtype)),
            ("count", numpy_dtype(definition.dtype)),
            ("batches", np.int64),
        ):
            parts["sums"][names.claim(f"accumulated_{name}")] = np.zeros((), dtype)
    if definition.masks:
        keys = partial(dropout_keys, definition.masks, progress.seed or 0, 0)
        parts["keys"][names.claim("dropout_keys")] = keys(steps * accumulate)
        if accumulate > 1:
            parts["keys"][names.claim("dropout_keys_after_update")] = keys((steps + 1) * accumulate)
    return parts
