"""Choosing sizes for the dimensions that a model leaves open."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TypeProto

from .._ir.dims import Dim, is_static, static_size
from .._ir.graph import Node, Value, ordered_nodes, placeholder
from .._ir.traits import BROADCASTING
from .._model.protos import unknown_name
from .._model.source import Source
from ..errors import InputError, ModelError
from .tracer import placeholders, trace

Dims = Mapping[str, int | Sequence[int]]
Shapes = dict[str, tuple[int, ...]]

# (batch, every other dimension), tried in order until the model's shapes work out.
_GUESSES = ((2, 8), (1, 8), (4, 4), (2, 32), (1, 32), (2, 64), (1, 224), (1, 1))
# Then longer ones, for windows over a signal, while no input has more elements than this.
_LONGER = tuple((1, 2**power) for power in range(9, 19))
_MOST_ELEMENTS = 2**22
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


def declared_shape(type_: TypeProto) -> list[int | str | None] | None:
    """A size, a name or None for each axis of the tensor inside `type_`; None if its rank is open."""
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    if not type_.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (None if dim.dim_param in ("", "?", "None", "-1") else dim.dim_param)
        for dim in type_.tensor_type.shape.dim
    ]


def shape_text(sizes: Sequence[int | str | None] | None) -> str:
    return "[...]" if sizes is None else f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def choose_shapes(source: Source, dims: Dims) -> tuple[Shapes, list[Node]]:
    """A shape for each input, and the model's nodes as they are for those shapes."""
    layouts = _layouts(source, dims)
    given = placeholders(source)
    open_nodes = _nodes(source, given)
    known = {**_implied_sizes(given, layouts, open_nodes), **_requested_sizes(layouts, dims)}
    attempts = [_resolved(layouts, known, *guess) for guess in _GUESSES]
    longer = [_resolved(layouts, known, *guess) for guess in _LONGER]
    attempts += [shapes for shapes in longer if max(map(math.prod, shapes.values()), default=0) <= _MOST_ELEMENTS]
    for number, shapes in enumerate(attempts):
        if shapes in attempts[:number]:
            continue
        fixed = {name: placeholder(type_.with_shape(shapes[name]), name) for name, type_ in source.inputs.items()}
        try:
            nodes = _nodes(source, fixed)
        except ModelError:
            continue
        if all(map(_can_run, nodes)):
            return shapes, nodes
    return attempts[0], open_nodes  # running it will name the node that objects


def _nodes(source: Source, given: Mapping[str, Value]) -> list[Node]:
    tensors = trace(source, given)
    return ordered_nodes(tensors[name] for name in source.output_names)


def _layouts(source: Source, dims: Dims) -> dict[str, list[Dim]]:
    """Each input's axes as sizes and names. An unnamed axis is called `<input>:<axis>`."""
    layouts: dict[str, list[Dim]] = {}
    for item in source.proto.graph.input:
        if item.name not in source.inputs:
            continue
        shape, whole = declared_shape(item.type), dims.get(item.name)
        if shape is None:
            shape = [None] * (len(whole) if isinstance(whole, Sequence) else 2)
        layouts[item.name] = [f"{item.name}:{axis}" if dim is None else dim for axis, dim in enumerate(shape)]
    return layouts


def _requested_sizes(layouts: Mapping[str, list[Dim]], dims: Dims) -> dict[str, int]:
    open_dims = [
        (name, axis, dim) for name in layouts for axis, dim in enumerate(layouts[name]) if isinstance(dim, str)
    ]
    names = {part: part for _, _, dim in open_dims for part in (dim, *_variables(dim))}
    names |= {f"{name}:{axis}": dim for name, axis, dim in open_dims}
    sizes: dict[str, int] = {}
    for key, size in dims.items():
        if key in layouts and isinstance(size, Sequence):
            layout = layouts[key]
            if len(size) != len(layout) or any(d != n for d, n in zip(layout, size, strict=True) if isinstance(d, int)):
                raise InputError(f"the input {key!r} has shape {layout}, which cannot become {list(size)}")
            sizes |= {dim: _size(key, n) for dim, n in zip(layout, size, strict=True) if isinstance(dim, str)}
        elif key in names:
            sizes[names[key]] = _size(key, size)
        else:
            raise InputError(unknown_name("dynamic dimension", key, names))
    return sizes


def _size(name: str, size: Any) -> int:
    if not isinstance(size, int | np.integer) or size < 0:
        raise InputError(f"the size of {name!r} must be a whole number that is not negative, but got {size!r}")
    return int(size)


def _implied_sizes(given: Mapping[str, Value], layouts: Mapping[str, list[Dim]], nodes: list[Node]) -> dict[str, int]:
    """The sizes of open dimensions that meet a fixed one, such as the features in front of a weight."""
    names = {
        symbol: dim
        for name, value in given.items()
        for symbol, dim in zip(value.type.shape or (), layouts[name], strict=False)
        if isinstance(dim, str)
    }
    sizes: dict[str, int] = {}
    for node in nodes:
        for a, b in _meeting_sizes(node):
            for symbol, size in ((a, b), (b, a)):
                if symbol in names and isinstance(size, int):
                    sizes.setdefault(names[symbol], size)
    return sizes


def _meeting_sizes(node: Node) -> Iterator[tuple[Dim, Dim]]:
    shapes = [value.type.shape for value in node.operands]
    if len(shapes) < 2 or not (a := shapes[0]) or not (b := shapes[1]):
        return
    if node.kind == "MatMul":
        yield a[-1], b[-min(len(b), 2)]
    elif node.kind == "Gemm":
        yield a[-1 - node.attrs.get("transA", 0)], b[node.attrs.get("transB", 0)]
    elif node.kind == "Conv" and isinstance(b[1], int):
        yield a[1], b[1] * node.attrs.get("group", 1)
    elif node.kind in ("ConvTranspose", "BatchNormalization", "InstanceNormalization") and len(a) > 1:
        yield a[1], b[0]
    elif node.kind in ("RNN", "GRU", "LSTM", "LayerNormalization"):
        yield a[-1], b[-1]
    elif node.kind in BROADCASTING:
        yield from (pair for pair in zip(a[::-1], b[::-1], strict=False) if 1 not in pair)


def _resolved(layouts: Mapping[str, list[Dim]], known: Mapping[str, int], batch: int, other: int) -> Shapes:
    sizes = dict(known)
    # Inputs whose first axis has no name most likely share their batch.
    batch = next((sizes[f"{name}:0"] for name in layouts if f"{name}:0" in sizes), batch)
    axes = [(axis, dim) for layout in layouts.values() for axis, dim in enumerate(layout) if isinstance(dim, str)]
    for axis, dim in sorted(axes, key=lambda item: bool(_variables(item[1]))):
        is_batch = "batch" in dim.lower() or (axis == 0 and not re.search("seq|len|time", dim.lower()))
        for name in _variables(dim):
            sizes.setdefault(name, other)
        if dim not in sizes:
            sizes[dim] = _evaluated(dim, sizes) or (batch if is_batch else other)
    return {name: tuple(d if isinstance(d, int) else sizes[str(d)] for d in layout) for name, layout in layouts.items()}


def _variables(dim: str) -> list[str]:
    """The names in a formula such as `past_length + 1`; none for a plain name."""
    return re.findall(r"[A-Za-z_]\w*", dim) if re.fullmatch(r"[\w ()]+([-+*/]+[\w ()]+)+", dim) else []


def _evaluated(dim: str, sizes: Mapping[str, int]) -> int | None:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
        return sizes[node.id] if isinstance(node, ast.Name) else operator.index(ast.literal_eval(node))

    try:
        return max(value(ast.parse(dim, mode="eval").body), 0) if _variables(dim) else None
    except (ArithmeticError, KeyError, RecursionError, SyntaxError, TypeError, ValueError):
        return None


def _can_run(node: Node) -> bool:
    """Type inference does not object to sizes that do not fit: it leaves the result's sizes open."""
    if not all(is_static(value.type.shape) for value in node.operands):
        return True
    size = static_size(node.outputs[0].type.shape)
    if node.kind == "Reshape":
        return node.inputs[1].data is None or size == static_size(node.inputs[0].shape)
    if node.kind in ("Conv", "AveragePool", "MaxPool", "LpPool", "STFT"):
        return bool(size)
    if node.kind in ("Gather", "Pad", "TopK") and node.inputs[1].data is not None:
        return _is_long_enough(node, node.inputs[0], node.inputs[1].data)
    if node.kind in ("MatMul", "Gemm") and any(a != b for a, b in _meeting_sizes(node)):
        return False
    return size is not None or node.kind not in (*BROADCASTING, "MatMul", "Gemm", "Concat", "Einsum")


def _is_long_enough(node: Node, x: Value, numbers: np.ndarray) -> bool:
    """For constant indices, reflected margins, or a number of largest elements."""
    if node.kind == "Pad":
        if node.attrs.get("mode") != "reflect" or len(node.inputs) > 3 or numbers.size != 2 * x.rank:
            return True
        return bool((numbers.reshape(2, -1).max(0) < np.maximum(x.dims(), 1)).all())
    needed = numbers if node.kind == "TopK" else np.where(numbers < 0, -numbers, numbers + 1)
    return int(needed.max(initial=0)) <= (x.dims() or [1])[node.attrs.get("axis", -1 if node.kind == "TopK" else 0)]
