"""Profiling a model file by itself, with neither torch nor data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._autodiff.cut import cut, join
from .._events import phase
from .._graph.feeds import checked_feeds
from .._graph.ir import Graph, Value, placeholder
from .._graph.reading import Model
from .._graph.sample_inputs import sample_inputs
from .._graph.sample_sizes import Dims
from .._graph.source import Source
from .._graph.tracing import look_up, trace
from .._graph.types import UNDEFINED, Type, dtype_name, numpy_dtype
from .._graph.weights import default_weights
from .._runtime.session import Session
from .._runtime.target import Target, make_target
from .._runtime.tuning import is_better_redone, tune, tune_for_gradient, tune_joint
from ..errors import InputError, ModelError
from ._profiler import Profiler, whole_number

_SOURCE = "model"
_MOST_CONSTANT_BYTES = 2**30  # a serialised graph must stay below 2 GB


def profile_model(
    model: Model,
    inputs: Mapping[str, Any] | Sequence[Any] | np.ndarray | None = None,
    repeat: int = 10,
    backward: bool = False,
    *,
    dims: Dims | None = None,
    warmup: int = 1,
    providers: Any = "cpu",
    record_shapes: bool = True,
    profile_memory: bool = False,
) -> Profiler:
    """Run a model `repeat` times under a `Profiler`, and return that.

    Args:
        model: a `ModelProto`, its bytes or its path.
        inputs: arrays by name or in order. Without them, valid ones are made up.
        repeat: the number of runs recorded.
        backward: also compute the gradients of the weights; of the float inputs if it has no weights.
        dims: sizes for made-up inputs, by a dimension's name, by `"<input>:<axis>"`, or as a whole shape by
            the input's name.
        warmup: the number of runs before those.
        providers: `"cpu"`, `"cuda"`, `"cuda:1"` or a list of providers.
        record_shapes: as for `Profiler`.
        profile_memory: as for `Profiler`.
    """
    if inputs is not None and dims:
        raise InputError("dims sets the sizes of made-up inputs, so it cannot be combined with inputs")
    source = Source.load(model)
    feeds = sample_inputs(source, dims) if inputs is None else checked_feeds(source, inputs)
    profiler = Profiler(record_shapes=record_shapes, profile_memory=profile_memory, warmup=warmup)
    run_profiled(profiler, source, feeds, whole_number("repeat", repeat, 1) + warmup, backward, make_target(providers))
    return profiler


def run_profiled(
    profiler: Profiler, source: Source, feeds: Mapping[str, Any], runs: int, backward: bool, target: Target
) -> None:
    """The graphs are those that an OnnxModule builds for inputs of these shapes."""
    weights = default_weights(source)
    if not backward and sum(source.value(name).nbytes for name in weights) <= _MOST_CONSTANT_BYTES:
        weights = []
    arrays = {**feeds, **{name: source.value(name) for name in weights}}
    types = source.inputs | {name: source.stored[name].type for name in weights}
    given = {name: placeholder(_fixed(types[name], array), name) for name, array in arrays.items()}
    tensors = trace(source, given)
    graph = Graph(list(given.values()), [look_up(tensors, name) for name in source.output_names], source.opsets)
    values = list(arrays.values())
    for name, value in zip([*given, *source.output_names], [*graph.inputs, *graph.outputs], strict=True):
        if value.is_tensor and not _fits_an_array(value):
            raise ModelError(
                f"{name!r} holds {dtype_name(value.dtype)}, which ONNX Runtime cannot exchange with numpy; "
                "run the model as an OnnxModule inside a Profiler"
            )
    if not backward:
        session = Session(tune(graph, target), target)
        with profiler:
            for step in range(runs):
                with phase("forward", _SOURCE, step):
                    session.run(values)
        return
    wanted = [i for i, (name, value) in enumerate(given.items()) if (name in weights if weights else value.is_float)]
    joint = join(tune_for_gradient(graph, target), wanted, range(len(graph.outputs)))
    if not joint.reached:
        raise ModelError("there is no backward pass: no float output depends on a weight or a float input")
    joint = joint._replace(graph=tune_joint(joint.graph, target))
    halves = cut(joint, lambda value: _fits_an_array(value) and not is_better_redone(value, target))
    there, back = (Session(tune(half, target), target) for half in (halves.forward, halves.backward))
    with profiler:
        seeds = None
        for step in range(runs):
            with phase("forward", _SOURCE, step):
                results = there.run(values)
            seeds = seeds or [_ones_like(results[position]) for position in joint.seeded]
            known = values + results
            with phase("backward", _SOURCE, step):
                back.run([known[position] for position in halves.reads] + seeds)


def _fixed(type_: Type, value: Any) -> Type:
    return type_ if type_.containers else type_.with_shape(value.shape)


def _fits_an_array(value: Value) -> bool:
    return value.is_tensor and (value.dtype == UNDEFINED or numpy_dtype(value.dtype).isbuiltin == 1)


def _ones_like(result: Any) -> Any:
    return list(map(np.ones_like, result)) if isinstance(result, list) else np.ones_like(result)
