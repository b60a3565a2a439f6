"""Comparing a provider's results with the CPU's, and finding the node at which they part."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from .._ir.builder import op
from .._ir.graph import Graph, Node, Value, building, ordered_nodes
from .._ir.rewriting import behind_aliases, inline
from .._ir.types import FLOAT16, UNDEFINED, dtype_name, numpy_dtype
from ..errors import ModelError, OrtBridgeError, ProviderError
from .devices import download
from .failures import describe
from .target import CUDA_PROVIDER, Target

# The error allowed, as a share of a tensor's largest element; and the relative noise that stands for rounding.
_SINGLE_PRECISION = 1e-3, 2.0**-16
_HALF_PRECISION = 2e-2, 2.0**-9
_NOISE_FACTOR = 4
_SCALE_OF_ZEROS = 1e-2

_Arrays = Sequence[Any]


class Verifier:
    """`load(graph, target)` makes a session."""

    def __init__(self, graph: Graph, target: Target, load: Callable[[Graph, Target], Any]) -> None:
        self._graph, self._load = graph, load
        self._target, self._cpu = replace(target, verified=False), Target(threads=target.threads)
        self._provider = next(iter(target.providers))
        is_half = str(target.providers.get(CUDA_PROVIDER, {}).get("use_tf32", 0)) != "0" or any(
            value.dtype == FLOAT16 for node in graph.all_nodes() for value in node.outputs
        )
        self._tolerance, self._noise = _HALF_PRECISION if is_half else _SINGLE_PRECISION

    def runs_on_cpu(self, values: Iterable[Any]) -> bool:
        with suppress(OrtBridgeError):
            self._reference().run(self._arrays(values))
            return True
        return False

    def _reference(self) -> Any:
        for value in (*self._graph.inputs, *self._graph.outputs):
            if value.is_tensor and value.dtype != UNDEFINED and not _can_be_read(value):
                raise ModelError(f"ONNX Runtime cannot exchange {dtype_name(value.dtype)} with numpy")
        return self._load(self._graph, self._cpu)

    def _arrays(self, values: Iterable[Any]) -> list[Any]:
        return [download(value, self._target.device) for value in values]

    def check(self, fed: Iterable[Any], returned: Iterable[Any]) -> bool:
        """Takes arrays or OrtValues. Raises if the CPU disagrees; returns whether the call had anything to show."""
        try:
            reference = self._reference()
        except ModelError as error:
            warnings.warn(f"{self._provider} cannot be compared with the CPU: {error}", stacklevel=2)
            return True
        inputs, outputs = self._arrays(fed), self._arrays(returned)
        if differing := self._differing(self._graph, reference, inputs, outputs):
            value, how = self._first_difference(inputs) or differing[0]
            node = behind_aliases(value).node
            where = describe(node.origin) if node and node.origin else f"a {node.op_type} node" if node else "a copy"
            raise ProviderError(
                f"{self._provider} and the CPU disagree, first at {where}: {how}. Use another device; "
                "ORTBRIDGE_VERIFY=0 switches this comparison off"
            )
        return all(np.size(output) for output in outputs[:1])

    def _differing(self, graph: Graph, reference: Any, inputs: _Arrays, outputs: _Arrays) -> list[tuple[Value, str]]:
        """The outputs that differ by more than the tolerance, and by more than rounding the inputs can explain.

        A gradient that is zero but for rounding, a ReLU at its kink and a run of many steps all amplify noise.
        """
        results = reference.run(inputs)
        updated = {p for p, pair in enumerate(zip(results, inputs, strict=False)) if _is_updated(*pair)}

        def changes(new: _Arrays, old: _Arrays) -> list[Any]:
            with np.errstate(all="ignore"):
                return [
                    np.asarray(y - old[p]) if p in updated and y.shape == old[p].shape else y for p, y in enumerate(new)
                ]

        expected, found, random = changes(results, inputs), changes(outputs, inputs), _random_values(graph)
        distances = {
            position: distance
            for position, value in enumerate(graph.outputs)
            if value not in random
            if (distance := _distance(found[position], expected[position])) > self._allowed(expected[position])
        }
        for noisy in self._with_noise(inputs) if distances else ():
            with suppress(OrtBridgeError):
                moved = changes(reference.run(noisy), noisy)
                distances = {
                    position: distance
                    for position, distance in distances.items()
                    if distance > _NOISE_FACTOR * _distance(moved[position], expected[position])
                }
            if not distances:
                break
        return [(graph.outputs[p], _in_words(outputs[p], results[p], distance)) for p, distance in distances.items()]

    def _allowed(self, expected: Any) -> float:
        return self._tolerance * (_largest(expected) or _SCALE_OF_ZEROS) if _is_float(expected) else 0

    def _with_noise(self, inputs: _Arrays) -> Iterator[list[Any]]:
        """In opposite pairs, one of which crosses any kink that is near. Whole numbers may be indices, and stay."""
        for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
            rng = np.random.default_rng(seed)
            yield [
                np.asarray(x * (1 + sign * self._noise * rng.standard_normal(x.shape, np.float32)), x.dtype)
                if _is_float(x) and (x != np.rint(x)).any()
                else x
                for x in inputs
            ]

    def _first_difference(self, inputs: _Arrays) -> tuple[Value, str] | None:
        """None if no node differs once every value is an output, which also keeps a provider from fusing them."""
        with building(self._graph.opsets):
            graph = Graph(self._graph.inputs, list(_inner_values(self._graph.nodes())))
        with suppress(OrtBridgeError, MemoryError):
            outputs = self._load(graph, self._target).run(inputs)
            return next(iter(self._differing(graph, self._load(graph, self._cpu), inputs, outputs)), None)
        return None


def _inner_values(nodes: Sequence[Node]) -> Iterator[Value]:
    """In running order. Ahead of a Scan along first axes, such as a trainer's, come those of its first iteration."""
    for node in nodes:
        if node.kind == "Scan" and not any(any(node.attrs.get(f"scan_input_{k}", ())) for k in ("axes", "directions")):
            end = len(node.inputs) - node.captures
            scanned = range(end - node.attrs["num_scan_inputs"], end)
            with building(origin=node.origin):
                arguments = [op.Gather(x, 0) if i in scanned else x for i, x in enumerate(node.inputs)]
            yield from _inner_values(ordered_nodes(inline(node.attrs["body"], arguments), stop=set(arguments)))
        yield from filter(_can_be_read, node.outputs)


def _can_be_read(value: Value) -> bool:
    return value.is_tensor and value.dtype != UNDEFINED and numpy_dtype(value.dtype).isbuiltin == 1


def _random_values(graph: Graph) -> set[Value]:
    """Each provider draws its own numbers."""
    found: set[Value] = set()
    for node in graph.nodes():
        if node.is_random or not found.isdisjoint(node.operands):
            found.update(node.outputs)
    return found


def _is_updated(new: Any, old: Any) -> bool:
    """An output close to the input at its position is new state, in which a wrong gradient would hardly show."""
    return _is_float(new) and _is_float(old) and _distance(new, old) < _largest(old) / 2


def _is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _distance(found: Any, expected: Any) -> float:
    """The largest difference of floats, or the number of other elements that differ."""
    if not isinstance(expected, np.ndarray):
        return 0  # sequences and maps are seen through the tensors that are made of them
    if found.shape != expected.shape:
        return math.inf
    if not _is_float(expected):
        return int(np.count_nonzero(found != expected))
    if np.isfinite(found).all() != np.isfinite(expected).all():
        return math.inf
    with np.errstate(all="ignore"):
        return _largest(np.asarray(found - expected))


def _in_words(found: np.ndarray, expected: np.ndarray, distance: float) -> str:
    if found.shape != expected.shape:
        return f"its result has shape {list(found.shape)} and not {list(expected.shape)}"
    if not _is_float(expected):
        return f"{distance} of {expected.size} elements differ"
    if math.isinf(distance):
        return "only one of the results is finite"
    return f"values of up to {_largest(expected):.3g} differ by up to {distance:.3g}"
