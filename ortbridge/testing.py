"""Checking a model's gradients against finite differences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ._autodiff.cotangents import or_zero
from ._autodiff.differences import Differences
from ._autodiff.refusals import Blocked
from ._autodiff.sweep import vjp
from ._graph.feeds import checked_feeds
from ._graph.ir import Graph, Node, Value, building, placeholder
from ._graph.precision import widen_floats
from ._graph.reading import Model
from ._graph.sample_inputs import sample_inputs
from ._graph.source import Source
from ._graph.tracing import look_up, placeholders, trace
from ._graph.types import (
    BFLOAT16,
    DOUBLE,
    FLOAT,
    FLOAT16,
    FLOATS,
    UNDEFINED,
    Type,
    dtype_name,
    numpy_dtype,
    onnx_dtype,
)
from ._graph.weights import select_weights
from ._runtime.session import Session
from ._runtime.target import Target
from .errors import InputError, ModelError, OrtBridgeError

__all__ = ["check_gradients"]

_ROUNDING = {DOUBLE: 2.0**-52, FLOAT: 2.0**-23, FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}
_TOLERANCE = {DOUBLE: 1e-5, FLOAT: 2e-3, FLOAT16: 3e-2, BFLOAT16: 1e-1}


def check_gradients(
    model: Model,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    wrt: Iterable[str] | str | None = None,
    elements: int = 32,
    tolerance: float | None = None,
    seed: int = 0,
    sess_options: Any = None,
) -> None:
    """Raise AssertionError, naming every tensor whose gradient disagrees with finite differences.

    The gradient is that of a random weighted sum of the float outputs, computed in the model's own types.
    The differences are taken in float64, or in float32 where the runtime has no float64 kernel. At a
    kink, any slope between the two sides passes. Straight-through gradients of quantised models are not
    derivatives, so they fail.

    Args:
        model: a `ModelProto`, its bytes or its path.
        inputs: arrays by name or in the model's order; by default made up.
        wrt: names of inputs or weights, or glob patterns over the weights; by default the float inputs
            and the trainable weights.
        elements: a tensor up to this size is checked element by element. Of a larger one this many
            elements are checked, and two directions that move all of them.
        tolerance: the error allowed, as a share of the tensor's largest gradient; by default 1e-5 for
            float64, 2e-3 for float32 and 3e-2 for float16.
        seed: for made-up inputs, the weights of the sum, and the choice of elements.
        sess_options: `onnxruntime.SessionOptions`, for a model that needs a library of custom operators.
    """
    if elements < 1 or (tolerance is not None and not 0 <= tolerance < np.inf):
        raise InputError(f"elements must be at least 1 and tolerance not negative; got {elements} and {tolerance}")
    source, target = Source.load(model), Target(sess_options=sess_options)
    names = _variables(source, wrt)
    values = checked_feeds(source, sample_inputs(source, seed=seed) if inputs is None else inputs)
    values |= {name: source.value(name) for name in names if name not in values}
    rng = np.random.default_rng(seed)
    own = _Forward(source, values, target)
    if any(node.is_random for node in own.graph.nodes()):
        raise ModelError("the model draws random numbers, so finite differences cannot measure its gradients")
    outputs = own.run()
    if any(np.isnan(y).any() for y in _arrays(outputs)):
        raise InputError("the model's outputs hold NaN for these inputs, so they have no gradient; pass other inputs")
    seeds = [_each(partial(_random_weights, rng), y) for y in outputs]
    gradients = own.gradients(names, seeds)
    reference = _widest(own, source, target)
    if tolerance is None:
        tolerance = _TOLERANCE[max(own.precision, reference.precision, key=_ROUNDING.__getitem__)]
    # A gradient that is zero in theory comes out as the rounding error of the others.
    largest = max((np.abs(g[np.isfinite(g)]).max(initial=0) for g in _arrays(gradients)), default=0)
    slack = 4 * _ROUNDING[own.precision] * max(float(largest), _ROUNDING[FLOAT16])
    failures, measured = [], 0
    for name, gradient in zip(names, gradients, strict=True):
        for position, (x, g) in enumerate(zip(_arrays(reference.values[name]), _arrays(gradient), strict=True)):
            label = repr(name) + f"[{position}]" * isinstance(gradient, list)
            if g.shape != x.shape:
                failures.append(f"{label}: the gradient has shape {g.shape} in place of {x.shape}")
                continue
            terms = reference.weighted_outputs(name, position, seeds)
            differences = Differences(terms, x, _ROUNDING[reference.precision], tolerance, slack)
            if mismatch := differences.find_mismatch(g, elements, rng):
                where, computed, expected = mismatch
                failures.append(f"{label} {where}: computed {computed:.6g}, but measured {expected:.6g}")
            measured += differences.measured
    if failures:
        title = f"gradients disagree with finite differences in {dtype_name(reference.precision)}:"
        raise AssertionError("\n  ".join([title, *failures]))
    if not measured:
        raise InputError(
            "no derivative can be measured: the tensors are empty, or the model fails next to these inputs"
        )


def _random_weights(rng: np.random.Generator, y: np.ndarray) -> np.ndarray:
    """None is near zero, which would hide an output, unless that output is infinite."""
    return np.asarray(rng.uniform(0.5, 1, y.shape) * rng.choice([-1, 1], y.shape) * np.isfinite(y), y.dtype)


def _variables(source: Source, wrt: Iterable[str] | str | None) -> list[str]:
    floats = [name for name, type_ in source.inputs.items() if _holds_floats(type_)]
    if wrt is None:
        names = [*floats, *select_weights(source, None)]
    else:
        names = []
        for name in [wrt] if isinstance(wrt, str) else wrt:
            if name in source.inputs and name not in floats:
                raise ModelError(f"the input {name!r} holds no floats, so it has no gradient")
            names += [name] if name in floats else select_weights(source, [name])
    if not names:
        raise ModelError("there is no float input or weight to check")
    return list(dict.fromkeys(names))


def _holds_floats(type_: Type) -> bool:
    return type_.dtype in FLOATS and not any(kind.startswith("map") for kind in type_.containers)


def _each(function: Any, value: Any) -> Any:
    """Apply a function to a tensor, or to the tensors of a sequence or an optional."""
    return (
        [function(item) for item in value] if isinstance(value, list) else value if value is None else function(value)
    )


def _arrays(value: Any) -> list[np.ndarray]:
    if isinstance(value, list):
        return [array for item in value for array in _arrays(item)]
    return [] if value is None else [value]


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes():
        yield node
        for subgraph in node.subgraphs:
            yield from _all_nodes(subgraph)


class _Forward:
    """A model's float outputs, as a function of its inputs and of the weights that are in `values`."""

    def __init__(self, source: Source, values: Mapping[str, Any], target: Target, fix_shapes: bool = False) -> None:
        self._source, self._target = source, target
        given = placeholders(source, [name for name in values if name not in source.inputs])
        self.values = {name: _in_type_of(given[name], value) for name, value in values.items()}
        if fix_shapes:
            shapes = {name: getattr(value, "shape", None) for name, value in values.items()}
            given = {name: placeholder(value.type.with_shape(shapes[name]), name) for name, value in given.items()}
        self._given, self._has_fixed_shapes = given, fix_shapes
        tensors = trace(source, given)
        outputs = [look_up(tensors, name) for name in source.output_names]
        outputs = [y for y in outputs if _holds_floats(y.type) or y.dtype == UNDEFINED]
        if not outputs:
            raise ModelError("the model has no float output, so it has no gradient")
        self.graph = Graph([given[name] for name in values], outputs, source.opsets)
        used = {y.dtype for node in _all_nodes(self.graph) for y in node.outputs} | {y.dtype for y in outputs}
        self.precision = max(used & FLOATS, key=_ROUNDING.__getitem__, default=FLOAT)
        self._session = Session(self.graph, target)

    def run(self) -> list[Any]:
        return self._session.run(list(self.values.values()))

    def gradients(self, names: Sequence[str], seeds: Sequence[Any]) -> list[Any]:
        variables = [self._given[name] for name in names]
        try:
            with building(self.graph.opsets):
                outputs, pull_back = vjp(self.graph.outputs, variables)
                arriving = [placeholder(_type_of(y, seed)) for y, seed in zip(outputs, seeds, strict=True)]
                graph = Graph([*self.graph.inputs, *arriving], list(map(or_zero, pull_back(arriving), variables)))
        except Blocked as error:
            if self._has_fixed_shapes or not any(blocker.needs_shapes for blocker in error.blockers):
                raise
            return _Forward(self._source, self.values, self._target, fix_shapes=True).gradients(names, seeds)
        return Session(graph, self._target).run([*self.values.values(), *seeds])

    def weighted_outputs(self, name: str, position: int, seeds: Sequence[Any]) -> Any:
        """The terms of the weighted sum, as a function of one tensor."""
        factors, value = _arrays(list(seeds)), self.values[name]

        def terms(x: np.ndarray) -> np.ndarray | None:
            changed = [*value[:position], x, *value[position + 1 :]] if isinstance(value, list) else x
            try:
                outputs = _arrays(self._session.run(list((self.values | {name: changed}).values())))
            except OrtBridgeError:
                return None
            if [y.shape for y in outputs] != [factor.shape for factor in factors]:
                return None
            parts = [y[f != 0].astype(np.float64) * f[f != 0] for y, f in zip(outputs, factors, strict=True)]
            joined = np.concatenate([np.zeros(0), *parts])
            return joined if np.isfinite(joined).all() else None

        return terms


def _in_type_of(variable: Value, value: Any) -> Any:
    if not _holds_floats(variable.type):
        return value
    return _each(lambda array: np.asarray(array, numpy_dtype(variable.dtype)), value)


def _type_of(output: Value, seed: Any) -> Type:
    return output.type._replace(dtype=onnx_dtype(seed.dtype)) if output.dtype == UNDEFINED else output.type


def _widest(own: _Forward, source: Source, target: Target) -> _Forward:
    """The forward pass in the widest float type in which it runs, and gives what the model itself gives."""
    expected = _arrays(own.run())
    for dtype in (DOUBLE, FLOAT):
        if _ROUNDING[dtype] >= _ROUNDING[own.precision]:
            break
        try:
            proto = source.with_values({})
            widen_floats(proto, dtype)
            wide = _Forward(Source.load(proto), own.values, target)
            outputs = _arrays(wide.run())
        except OrtBridgeError:
            continue
        if len(outputs) == len(expected) and all(
            _is_close(a, b, _TOLERANCE[own.precision]) for a, b in zip(outputs, expected, strict=True)
        ):
            return wide
    return own


def _is_close(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    scale = float(np.abs(b[np.isfinite(b)]).max(initial=0))
    return a.shape == b.shape and np.allclose(a, b.astype(np.float64), rtol=0, atol=tolerance * scale)
