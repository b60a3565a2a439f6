"""One training step as a model that any ONNX inference runtime can run."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import ModelProto

from .._autodiff import sweep
from .._graph.builder import op
from .._graph.dims import fresh_dim
from .._graph.ir import Graph, building, placeholder
from .._graph.tensors import cast, full, scalar
from .._graph.types import DOUBLE, INT64, Type, numpy_dtype, onnx_dtype
from .._graph.writing import Names, write
from ..errors import InputError, ModelError
from .parameters import Arrays
from .progress import Progress
from .step import Batch, Recipe
from .updates import counts_steps, slots_of


def training_step(recipe: Recipe, progress: Progress, weighted: bool) -> tuple[ModelProto, Arrays]:
    recipe = replace(recipe, packs=False, vjp=sweep.vjp)
    objective, parameters = recipe.objective, recipe.parameters
    if weighted and not objective.has_rows and objective.weight_type is None:
        raise InputError("the model has no input for sample weights; name one with sample_weight_name")
    names = Names([*objective.inputs, *(parameter.name for parameter in parameters)])
    state = _initial_state(recipe, progress, names)
    rows = objective.fixed_rows or fresh_dim()
    types = dict(objective.inputs)
    for head, type_ in zip(objective.heads, objective.target_types(), strict=True):
        if head.name in objective.source.inputs and head.name not in objective.inputs:
            types[names.claim(head.name)] = type_
        else:
            types[names.claim("label" if len(objective.heads) == 1 else f"{head.name}.label")] = type_
    if unknown := [name for name, type_ in types.items() if not type_.shape]:
        raise ModelError(f"the step needs the rank of {unknown[0]!r}, which the model does not declare")
    inputs = {name: placeholder(type_.with_shape((rows, *(type_.shape or ())[1:]))) for name, type_ in types.items()}
    columns = list(inputs.values())
    with building(objective.opsets):
        if weighted:
            weights = inputs[names.claim("weight")] = placeholder(Type(recipe.dtype, (rows,)))
            total = op.ReduceSum(weights, keepdims=0)
            batch = Batch(columns, weights, op.Where(total > 0, 1 / total, 0))
        else:
            size = columns[0].dim(0)
            ones = None if objective.weight_type is None else full([size], 1, recipe.dtype)
            batch = Batch(columns, ones, 1 / cast(scalar(size), recipe.dtype))
        rate = inputs[names.claim("learning_rate")] = placeholder(Type(recipe.dtype, ()))
        old = [placeholder(Type(onnx_dtype(array.dtype), array.shape)) for array in state.values()]
        counter = [old[-1] + 1] if counts_steps(recipe.chain) else []
        free = [parameter.free_value(value) for parameter, value in zip(parameters, old, strict=False)]
        slots = old[len(free) : len(old) - len(counter)]
        number = cast(counter[0], DOUBLE) if counter else None
        loss, new = recipe.step(recipe.objective_on(batch), [*free, *slots], batch, rate, number)
        new[: len(free)] = [parameter.whole_value(value) for parameter, value in zip(parameters, new, strict=False)]
        graph = Graph([*inputs.values(), *old], [loss, *new, *counter])
    outputs = [names.claim("loss"), *(names.claim(f"{name}.next") for name in state)]
    model = write(graph, [*inputs, *state], outputs, name="training_step").model
    for item in model.graph.input[: len(inputs) - 1] if isinstance(rows, str) else ():
        item.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model, state


def _initial_state(recipe: Recipe, progress: Progress, names: Names) -> Arrays:
    state = {p.name: np.array(progress.weights[p.name], numpy_dtype(p.dtype)) for p in recipe.parameters}
    slots = slots_of(recipe.chain)
    goes_on = set(slots) == set(progress.slots)
    for slot in slots:
        arrays = recipe.layout.pack(progress.slots[slot] if goes_on else {})
        state |= {names.claim(f"{p.name}.{slot}"): array for p, array in zip(recipe.parameters, arrays, strict=True)}
    if counts_steps(recipe.chain):
        state[names.claim("step")] = np.array(progress.steps if goes_on else 0, numpy_dtype(INT64))
    return state
