"""Profiling a model file by itself, with neither torch nor data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._compile.forward import Forward
from .._compile.model_function import ModelFunction
from .._compile.plan import Plan, fits_an_array
from .._events import phase
from .._ir.types import dtype_name
from .._model.feeds import checked_feeds
from .._model.reading import ModelLike
from .._model.source import Source
from .._model.weights import default_weights
from .._runtime.target import Target, make_target
from .._tracing.sample_inputs import sample_inputs
from .._tracing.sample_sizes import Dims
from ..errors import InputError, ModelError
from ._profiler import Profiler, whole_number

_SOURCE = "model"
_MOST_CONSTANT_BYTES = 2**30  # a serialised graph must stay below 2 GB


def profile_model(
    model: ModelLike,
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
    function = ModelFunction(Forward(source), list(feeds), weights, source.output_names)
    names, values = [*feeds, *weights], [*feeds.values(), *map(source.value, weights)]
    graph = function.for_shapes({name: getattr(value, "shape", None) for name, value in feeds.items()})
    for name, value in zip([*names, *source.output_names], [*graph.inputs, *graph.outputs], strict=True):
        if value.is_tensor and not fits_an_array(value):
            raise ModelError(
                f"{name!r} holds {dtype_name(value.dtype)}, which ONNX Runtime cannot exchange with numpy; "
                "run the model as an OnnxModule inside a Profiler"
            )
    wanted = range(len(feeds), len(names)) or [i for i, value in enumerate(graph.inputs) if value.is_float]
    plan = Plan(graph, wanted if backward else [], target)
    if backward and not plan.reached:
        raise ModelError("there is no backward pass: no float output depends on a weight or a float input")
    with profiler:
        seeds = None
        for step in range(runs):
            with phase("forward", _SOURCE, step):
                results = plan.forward.run(values)
            if backward:
                seeds = seeds or [_ones_like(results[position]) for position in plan.seeded]
                with phase("backward", _SOURCE, step):
                    plan.gradients(values, results, seeds)


def _ones_like(result: Any) -> Any:
    return list(map(np.ones_like, result)) if isinstance(result, list) else np.ones_like(result)
