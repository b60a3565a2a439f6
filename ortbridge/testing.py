"""Checking a model's gradients against finite differences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ._autodiff.differences import Differences
from ._compile.forward import Forward
from ._compile.plan import Plan
from ._compile.shapes import retry_with_shapes
from ._editing.precision import widened
from ._ir.builder import op
from ._ir.graph import Graph, Node, Value, building, placeholder
from ._ir.rewriting import rewrite
from ._ir.tensors import cast
from ._ir.types import BFLOAT16, DOUBLE, FLOAT, FLOAT16, FLOATS, UNDEFINED, Type, dtype_name, numpy_dtype, onnx_dtype
from ._model.feeds import checked_feeds
from ._model.reading import ModelLike
from ._model.source import Source
from ._model.weights import select_weights
from ._runtime.session import Session
from ._runtime.target import Target
from ._tracing.sample_inputs import sample_inputs
from ._tracing.tracer import placeholders
from .errors import InputError, ModelError, OrtBridgeError

__all__ = ["check_gradients"]

_ROUNDING = {DOUBLE: 2.0**-52, FLOAT: 2.0**-23, FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}
_TOLERANCE = {DOUBLE: 1e-5, FLOAT: 2e-3, FLOAT16: 3e-2, BFLOAT16: 1e-1}

_Key = tuple[str, int]  # a variable, and a position in it if it is a sequence
_Gradients = dict[_Key, np.ndarray]


def check_gradients(
    model: ModelLike,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    wrt: Iterable[str] | str | None = None,
    elements: int = 32,
    tolerance: float | None = None,
    seed: int = 0,
    sess_options: Any = None,
) -> None:
    """Raise AssertionError, naming every tensor whose gradient disagrees with finite differences.

    The gradient is that of a random weighted sum of the float outputs, computed in the model's own types:
    once as `gradient_model` writes it, and once by the tuned graphs that a module runs. The differences are
    taken in float64, or in float32 where the runtime has no float64 kernel. At a kink, any slope between the two
    sides passes. Straight-through gradients of quantised models are not derivatives, so they fail.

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
    plain = own.gradients(names, seeds)
    tuned = own.tuned_gradients(names, seeds) if target.tuned else plain
    reference = _widest(own, source, target)
    if tolerance is None:
        tolerance = _TOLERANCE[max(own.precision, reference.precision, key=_ROUNDING.__getitem__)]
    # A gradient that is zero in theory comes out as the rounding error of the others.
    slack = 4 * _ROUNDING[own.precision] * max(_largest(plain.values()), _ROUNDING[FLOAT16])
    # A kernel that is accurate in absolute terms only, like Sigmoid, leaves this much in each output's share.
    floor = 16 * _ROUNDING[own.precision] * sum(seed.size for seed in _arrays(seeds)) ** 0.5

    @cache
    def exact() -> _Gradients:
        try:
            return reference.gradients(names, seeds)
        except OrtBridgeError:  # a user's rule may need a kernel that the wider type lacks
            return plain

    failures, measured = [], 0
    for key, x in reference.variables(names):
        terms = reference.weighted_outputs(*key, seeds)
        differences = Differences(terms, x, _ROUNDING[reference.precision], tolerance, slack)
        candidates = {"": plain[key]}
        if not _is_near(tuned[key], plain[key], tolerance / 4 * _largest([plain[key]]) + slack):
            candidates[", tuned as a module runs it,"] = tuned[key]
        for note, g in candidates.items():
            label = repr(key[0]) + f"[{key[1]}]" * isinstance(own.values[key[0]], list) + note
            if g.shape != x.shape:
                failures.append(f"{label}: the gradient has shape {g.shape} in place of {x.shape}")
            elif mismatch := differences.find_mismatch(g, elements, rng):
                if _is_near(g, exact()[key], floor) and not differences.find_mismatch(exact()[key], elements, rng):
                    continue  # the rules are right, and only rounding parts the model's own types from them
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


class _Forward:
    """A model's float outputs, as a function of its inputs and of the weights that are in `values`."""

    def __init__(self, source: Source, values: Mapping[str, Any], target: Target, *, exact_tails: bool = False) -> None:
        self._forward, self._target, self._exact_tails = Forward(source), target, exact_tails
        self._declared = placeholders(source, [name for name in values if name not in source.inputs])
        self.values = {name: _in_type_of(self._declared[name], value) for name, value in values.items()}
        self.graph = self._trace()
        if not self.graph.outputs:
            raise ModelError("the model has no float output, so it has no gradient")
        used = {y.dtype for node in self.graph.all_nodes() for y in node.outputs}
        used |= {y.dtype for y in self.graph.outputs}
        self.precision = max(used & FLOATS, key=_ROUNDING.__getitem__, default=FLOAT)
        self._session = Session(self.graph, target)

    def _trace(self, *, static: bool = False) -> Graph:
        given = {name: self._declared[name] for name in self.values}
        if static:
            shapes = {name: getattr(value, "shape", None) for name, value in self.values.items()}
            given = {name: placeholder(value.type.with_shape(shapes[name]), name) for name, value in given.items()}
        source = self._forward.source
        traced = self._forward(given)
        outputs = [traced(name) for name in source.output_names]
        floats = [y for y in outputs if _holds_floats(y.type) or y.dtype == UNDEFINED]
        graph = Graph(list(given.values()), floats, source.opsets)
        return rewrite(graph, _with_exact_tails) if self._exact_tails else graph

    def run(self) -> list[Any]:
        return self._session.run(list(self.values.values()))

    def variables(self, names: Sequence[str]) -> Iterator[tuple[_Key, np.ndarray]]:
        return (((name, i), x) for name in names for i, x in enumerate(_arrays(self.values[name])))

    def gradients(self, names: Sequence[str], seeds: Sequence[Any]) -> _Gradients:
        of = partial(self._gradients, names, seeds, replace(self._target, tuned=False))
        return retry_with_shapes(lambda: of(self.graph), lambda: of(self._trace(static=True)))

    def tuned_gradients(self, names: Sequence[str], seeds: Sequence[Any]) -> _Gradients:
        return self._gradients(names, seeds, self._target, self._trace(static=True))

    def _gradients(self, names: Sequence[str], seeds: Sequence[Any], target: Target, graph: Graph) -> _Gradients:
        with building(graph.opsets):
            # The type that a custom operator gives is known only once it has run.
            pairs = list(zip(graph.outputs, seeds, strict=True))
            outputs = [cast(y, onnx_dtype(seed.dtype)) if y.dtype == UNDEFINED else y for y, seed in pairs]
        positions = {name: position for position, name in enumerate(self.values)}
        plan = Plan(Graph(graph.inputs, outputs, graph.opsets), [positions[name] for name in names], target)
        inputs = list(self.values.values())
        found = plan.gradients(inputs, plan.forward.run(inputs), list(map(_in_type_of, outputs, seeds)))
        return {
            (name, i): _arrays(found[positions[name]])[i] if positions[name] in found else np.zeros_like(x)
            for (name, i), x in self.variables(names)
        }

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


def _widest(own: _Forward, source: Source, target: Target) -> _Forward:
    """The forward pass in the widest float type in which it runs, and gives what the model itself gives."""
    expected = _arrays(own.run())
    allowed = [_TOLERANCE[own.precision] * _largest([y]) + 4 * _ROUNDING[own.precision] for y in expected]
    for dtype in (DOUBLE, FLOAT) if own.precision != DOUBLE else ():
        try:
            wide = _Forward(
                source if dtype == own.precision else widened(source, dtype), own.values, target, exact_tails=True
            )
            outputs = _arrays(wide.run())
        except OrtBridgeError:
            continue
        if len(outputs) == len(expected) and all(map(_is_near, outputs, expected, allowed)):
            return wide
    return own


def _with_exact_tails(node: Node) -> Value | None:
    """The float32 Sigmoid is accurate in absolute terms only, so that its small values rise in stairs."""
    if node.kind != "Sigmoid" or node.inputs[0].dtype != FLOAT:
        return None
    wide = op.Sigmoid(cast(node.inputs[0], DOUBLE))
    wide.node.rule = node.rule
    return cast(wide, FLOAT)


def _largest(arrays: Iterable[np.ndarray]) -> float:
    return max((float(np.abs(a[np.isfinite(a)]).max(initial=0)) for a in arrays), default=0.0)


def _is_near(a: np.ndarray, b: np.ndarray, allowed: float) -> bool:
    return a.shape == b.shape and np.allclose(a.astype(np.float64), b.astype(np.float64), rtol=0, atol=allowed)
