"""Made-up inputs that a model accepts, chosen by how the model uses each one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._ir.graph import Node, Value
from .._ir.traits import CASTS, COPYING
from .._ir.types import BOOL, STRING, UNDEFINED, numpy_dtype
from .._model.source import Source
from ..errors import InputError
from .sample_sizes import Dims, choose_shapes

_Use = tuple[Node, int]

# Operators whose output holds elements of their first input.
_PASSING_ON = COPYING | CASTS | {"Gather", "ArrayFeatureExtractor"}
_NEEDS_POSITIVE = {
    *((op_type, 0) for op_type in ("Log", "Sqrt", "Pow", "Reciprocal", "ReduceLogSum", "Bernoulli")),
    *((op_type, 0) for op_type in ("Asin", "Acos", "Atanh")),
    *(("Div", 1), ("Mod", 1), ("BatchNormalization", 4), ("Dropout", 1)),
    *(("QuantizeLinear", 1), ("DequantizeLinear", 1)),
}
_NEEDS_ONES = {("Div", 1), ("Mod", 1), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0), ("TopK", 1), ("Range", 2)}
_CATEGORIES = ("cats_strings", "cats_int64s", "keys_strings", "keys_int64s", "keys_floats")
_SEQUENCE_LENGTH = _TRIP_COUNT = 3


def sample_inputs(source: Source, dims: Dims | None = None, seed: int = 0) -> dict[str, Any]:
    """An array for each input that must be fed; a list of arrays for a sequence.

    `dims` maps a dimension's name, or `<input>:<axis>`, to its size, or an input's name to its whole shape.
    Ids stay within the tables that they index, and masks hide nothing.
    """
    for name, type_ in source.inputs.items():
        if type_.dtype == UNDEFINED or any(kind.startswith("map") for kind in type_.containers):
            raise InputError(f"cannot make up a value for the input {name!r}, which is not a tensor; pass the inputs")
    shapes, nodes = choose_shapes(source, dims or {})
    readers: dict[Value, list[_Use]] = defaultdict(list)
    _collect_readers(nodes, readers)
    fed = {value.name: value for value in readers if value.node is None and value.data is None}
    rng = np.random.default_rng(seed)
    inputs = {}
    for name, type_ in source.inputs.items():
        uses = list(_final_uses(fed[name], readers)) if name in fed else []
        count = _SEQUENCE_LENGTH if "sequence" in type_.containers else 1
        arrays = [_sample(name.lower(), type_.dtype, shapes[name], uses, rng) for _ in range(count)]
        if name in fed and not type_.containers:
            _fill_categories(arrays[0], fed[name], readers, rng)
        inputs[name] = arrays if "sequence" in type_.containers else arrays[0]
    return inputs


def _collect_readers(
    nodes: Sequence[Node], readers: dict[Value, list[_Use]], outer: Mapping[Value, Value] = {}
) -> None:
    for node in nodes:
        inputs = [outer.get(value, value) for value in node.inputs]
        for index, value in enumerate(inputs):
            if value is not None:
                readers[value].append((node, index))
        for graph in node.subgraphs:
            captured = zip(graph.inputs[::-1], inputs[::-1][: node.captures], strict=False)
            _collect_readers(graph.nodes(), readers, dict(captured))


def _final_uses(value: Value, readers: Mapping[Value, list[_Use]]) -> Iterator[_Use]:
    pending, seen = [value], {value}
    while pending:
        for node, index in readers.get(pending.pop(), ()):
            if (node.op_type in _PASSING_ON and index == 0) or node.kind == "Concat":
                pending.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)
            else:
                yield node, index


def _fill_categories(
    array: np.ndarray, value: Value, readers: Mapping[Value, list[_Use]], rng: np.random.Generator
) -> None:
    """Give an input, or each column that is picked from it, values that its encoder knows."""
    parts = [(array, value)]
    for node, index in readers.get(value, ()):
        picks_column = node.op_type == "ArrayFeatureExtractor" or (node.kind == "Gather" and node.attrs.get("axis"))
        picked = node.inputs[1].data if picks_column and index == 0 and array.ndim == 2 else None
        if picked is not None and picked.size == 1 and -array.shape[1] <= picked.item() < array.shape[1]:
            parts.append((array[:, picked.item()], node.outputs[0]))
    for part, read_as in parts[1:] or parts:
        for node, _ in _final_uses(read_as, readers):
            known = next((node.attrs[key] for key in _CATEGORIES if len(node.attrs.get(key, ()))), None)
            if known is not None and node.op_type in ("OneHotEncoder", "LabelEncoder"):
                words = [item.decode() if isinstance(item, bytes) else item for item in known]
                if isinstance(words[0], str) == (array.dtype == object):
                    part[...] = rng.choice(words, part.shape)


def _sample(name: str, dtype: int, shape: tuple[int, ...], uses: list[_Use], rng: np.random.Generator) -> np.ndarray:
    element = numpy_dtype(dtype)
    roles = {(node.kind, index) for node, index in uses}
    values: Any
    if dtype == STRING:
        values = rng.choice(["red", "green", "blue"], shape)
    elif "mask" in name:
        values = np.full(shape, not _hides_where_set(name, roles))
    elif dtype == BOOL:
        # A single flag turns on dropout or a cache, neither of which suits made-up inputs.
        values = rng.random(shape) < 0.5 if np.prod(shape) > 1 else np.full(shape, ("Loop", 1) in roles)
    elif "int" in element.name:
        values = _integers(name, element, shape, uses, rng)
    elif ("Acosh", 0) in roles:
        values = rng.uniform(1.5, 2.5, shape)
    elif roles & _NEEDS_POSITIVE:
        values = rng.uniform(0.2, 0.8, shape)
    else:
        values = rng.standard_normal(shape)
    return np.array(values).astype(element)


def _hides_where_set(name: str, roles: set[tuple[str, int]]) -> bool:
    """Masks that are added to the scores, and torch's padding masks, keep a position with zero."""
    return "padding" in name or roles == {("Add", 1)}


def _integers(name: str, element: np.dtype, shape: tuple[int, ...], uses: list[_Use], rng: np.random.Generator) -> Any:
    roles = {(node.kind, index) for node, index in uses}
    for node, index in uses:
        if (node.kind, index) in {("RNN", 4), ("GRU", 4), ("LSTM", 4), ("ReverseSequence", 1)}:
            time_axis = node.attrs.get("time_axis", node.attrs.get("layout", 0))
            return np.full(shape, _static_size(node.inputs[0], time_axis) or 1)
    if roles & {("Loop", 0), ("Range", 1)}:
        return np.full(shape, _TRIP_COUNT)
    if roles & _NEEDS_ONES:
        return np.ones(shape)
    if ("Reshape", 1) in roles and len(shape) == 1:
        return [-1, *[1] * shape[0]][: shape[0]]
    bound = min((size for use in uses if (size := _index_bound(*use))), default=None)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (bound or max(shape[-1], 1)), shape)
    if bound is None:
        bound = 256 if element == np.uint8 else 2
    return rng.integers(0, min(bound, np.iinfo(element).max + 1) if element.kind in "iu" else 2, shape)


def _index_bound(node: Node, index: int) -> int | None:
    """How many values an index may take at this use; None if it is not an index."""
    data = node.inputs[0]
    if index == 1 and node.kind in ("Gather", "GatherElements", "ScatterElements"):
        return _static_size(data, node.attrs.get("axis", 0)) or 1
    if index == 1 and node.kind in ("GatherND", "ScatterND"):
        first, depth = node.attrs.get("batch_dims", 0), _static_size(node.inputs[1], -1) or 1
        return min(_static_size(data, axis) or 1 for axis in range(first, first + depth))
    if index == 1 and node.kind in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
        return _static_size(data, 1) or 1
    if index == 0 and node.kind == "OneHot" and node.inputs[1].data is not None:
        return int(node.inputs[1].data.item())
    return None


def _static_size(value: Value, axis: int) -> int | None:
    shape = value.type.shape or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None
