"""Computing a block of a large tensor without computing the rest: slices are moved upstream, towards the inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._ir.builder import emit, op, vector
from .._ir.dims import fresh_dim, product
from .._ir.graph import Node, Value, building
from .._ir.rewriting import alias, assume_shape, behind_aliases
from .._ir.tensors import along, arange, keep_where, narrow, same_shape, scalar
from .._ir.traits import ALONG_AXIS, ELEMENTWISE, REDUCTIONS, RESHAPES
from .._ir.types import BOOL

ROWS, KEYS = "rows", "keys"
Axes = tuple[str | None, ...]  # for each axis of a tensor, which range of the block it is cut to
Bounds = tuple[Value, Value]  # a start and an end, each of shape [1]


def matrix_axes(value: Value, *last: str | None) -> Axes:
    return (None,) * (value.rank - len(last)) + last


class Tile:
    """One block. `of(value, axes)` gives that part of a value, or something that broadcasts to it.

    A range that is missing from `bounds` is taken whole. `full` names an axis of each range's size.
    `is_inner(value, axes)` says whether a value should be computed in the block if it can be, rather than be sliced.
    """

    def __init__(
        self,
        bounds: Mapping[str, Bounds],
        full: Mapping[str, tuple[Value, int]],
        is_inner: Callable[[Value, Axes], bool],
    ) -> None:
        self._bounds, self._is_inner = bounds, is_inner
        self._full = {name: value.shape[axis] for name, (value, axis) in full.items()}
        self._sizes = {value.shape[axis]: value.dim(axis) for value, axis in full.values()}
        self._lengths = {name: fresh_dim() for name in bounds}
        self._done: dict[tuple[Value, Axes], Value] = {}
        self.sliced: set[Value] = set()
        self.unproven: list[tuple[str, Any]] = []  # sizes that must be a range's whole size or 1

    def of(self, value: Value, axes: Axes) -> Value:
        axes = tuple(None if size == 1 else name for name, size in zip(axes, value.shape, strict=True))
        if (value, axes) not in self._done:
            node, part = value.node, None
            if node is not None and node.body is None and len(node.outputs) == 1 and self._is_inner(value, axes):
                with building(origin=node.origin):
                    part = self.compute(node, axes)
            self._done[value, axes] = self._slice(value, axes) if part is None else part
        return self._done[value, axes]

    def compute(self, node: Node, axes: Axes) -> Value | None:
        """The part of a node's output, from parts of its inputs; None if that cannot be done."""
        kind, x = node.kind, node.inputs[0]
        if any(value.type.shape is None for value in node.operands):
            return None
        if kind in ELEMENTWISE:
            parts = [v if v is None else self.of(v, axes[len(axes) - v.rank :]) for v in node.inputs]
            return parts[0] if kind == "Identity" else emit(kind, parts, node.attrs)[0]
        if kind in RESHAPES:
            return self._counted(x, node, axes) if x.rank == 1 else self._reshaped(node, axes)
        if kind == "Transpose" and (perm := node.attrs.get("perm")):
            return op.Transpose(self.of(x, tuple(axes[perm.index(axis)] for axis in range(x.rank))), perm=perm)
        if kind in ("Expand", "ConstantOfShape") and node.inputs[-1].shape == (len(axes),):
            shape = self._narrowed(node.inputs[-1], node.outputs[0], axes)
            parts = [self.of(x, axes[len(axes) - x.rank :])] if kind == "Expand" else []
            return emit(kind, [*parts, shape], node.attrs)[0]
        if kind == "Trilu":
            return self._triangle(node, axes)
        if kind == "Gather":
            first, indices = node.attrs.get("axis", 0) % x.rank, node.inputs[1]
            own = axes[first : first + indices.rank]
            if not any(axes[:first] + axes[first + indices.rank :]):
                return op.Gather(x, self.of(indices, own), axis=first)
        if kind == "GatherElements":
            return self._picked(node, axes)
        if kind == "Slice" and same_shape(x, node.outputs[0]) and _has_unit_steps(node):
            return self.of(x, axes)
        return self._along_whole_axes(node, axes)

    def _slice(self, value: Value, axes: Axes) -> Value:
        self.sliced.add(value)
        starts, ends, chosen, shape = list[Any](), list[Any](), list[int](), list(value.shape)
        for axis, name in enumerate(axes):
            if name is not None and name in self._bounds:
                start, end = self._bounds[name]
                if shape[axis] == self._full[name]:
                    shape[axis] = self._lengths[name]
                else:  # it may turn out to have size 1, and be broadcast
                    self.unproven.append((name, value.dim(axis)))
                    start, shape[axis] = op.Min(start, vector([value.dim(axis) - 1])), fresh_dim()
                starts, ends, chosen = [*starts, start], [*ends, end], [*chosen, axis]
        return alias(op.Slice(value, starts, ends, chosen), tuple(shape)) if chosen else value

    def _narrowed(self, shape: Value, result: Value, axes: Axes) -> Value:
        """A shape with 1 in place of the ranges. Broadcasting does the rest."""
        sizes = [narrow(shape, 0, axis, axis + 1) for axis in range(len(axes))]
        for name, size, dim in zip(axes, sizes, result.shape, strict=True):
            if name is not None and dim != self._full[name]:
                self.unproven.append((name, size))
        return vector([1 if name else size for name, size in zip(axes, sizes, strict=True)])

    def _reshaped(self, node: Node, axes: Axes) -> Value | None:
        """Each of the block's axes must be an axis of the input too."""
        x, shape = node.inputs[0], node.outputs[0].shape
        places = {(size, product(x.shape[axis + 1 :])): axis for axis, size in enumerate(x.shape)}
        sources = {axis: places.get((shape[axis], product(shape[axis + 1 :]))) for axis, n in enumerate(axes) if n}
        others = [size for size, name in zip(shape, axes, strict=True) if name is None and not isinstance(size, int)]
        if None in sources.values() or (len(others) > 1 and node.kind != "Unsqueeze"):
            return None
        names = {source: axes[axis] for axis, source in sources.items()}
        part = self.of(x, tuple(map(names.get, range(x.rank))))
        if node.kind == "Unsqueeze":
            return op.Unsqueeze(part, node.inputs[1])
        sizes, dims = [size if isinstance(size, int) else -1 for size in shape], list(shape)
        for axis, source in sources.items():
            assert source is not None
            sizes[axis], dims[axis] = part.dim(source), part.shape[source]
        return assume_shape(op.Reshape(part, sizes), tuple(dims))

    def _positions(self, name: str | None, size: Any) -> Value:
        if name is None or name not in self._bounds:
            return arange(size)
        return alias(op.Range(*map(scalar, self._bounds[name]), scalar(1)), (self._lengths[name],))

    def _are_full(self, value: Value, axes: Axes) -> bool:
        return all(name is None or size == self._full[name] for name, size in zip(axes, value.shape, strict=True))

    def _triangle(self, node: Node, axes: Axes) -> Value | None:
        x, diagonal = node.inputs[0], scalar(node.inputs[1] if len(node.inputs) > 1 else 0)
        if not self._are_full(x, axes) or not self._bounds.keys() & set(axes[-2:]):
            return None
        rows, columns = (self._positions(axes[axis], self._sizes.get(x.shape[axis], x.dim(axis))) for axis in (-2, -1))
        limit = along(rows + diagonal, 0, 2)
        is_kept = columns >= limit if node.attrs.get("upper", 1) else columns <= limit
        return is_kept & self.of(x, axes) if x.dtype == BOOL else keep_where(is_kept, self.of(x, axes))

    def _counted(self, flat: Value, reshape: Node, axes: Axes) -> Value | None:
        """A function of each element's position, such as a Dropout mask."""
        whole = reshape.outputs[0]
        if reshape.kind != "Reshape" or not reshape.attrs.get("allowzero") or not self._are_full(whole, axes):
            return None
        position = scalar(0)
        for axis, name in enumerate(axes):
            size = scalar(narrow(reshape.inputs[1], 0, axis, axis + 1))
            position = position * size + along(self._positions(name, size), axis, len(axes))

        def at_position(value: Value) -> Value | None:
            node = behind_aliases(value).node
            if value.type.shape == ():
                return value
            if node is not None and node.kind == "Range" and value.shape == flat.shape:
                return position * node.inputs[2] + node.inputs[0] if value.dtype == position.dtype else None
            if node is None or node.kind not in ELEMENTWISE or len(node.operands) < len(node.inputs):
                return None
            parts = list(map(at_position, node.inputs))
            return None if any(part is None for part in parts) else emit(node.kind, parts, node.attrs)[0]

        return at_position(flat)

    def _spread(self, part: Value, axes: Axes) -> Value:
        """A part in the block's own shape, not just in one that broadcasts to it."""
        sizes = {name: self._sizes[dim] for name, dim in self._full.items()}
        sizes |= {name: end - start for name, (start, end) in self._bounds.items()}
        return op.Expand(part, [1 if name is None else sizes[name] for name in axes])

    def _picked(self, node: Node, axes: Axes) -> Value | None:
        """As relative positions pick their scores."""
        (x, indices), axis = node.inputs, node.attrs.get("axis", 0) % len(axes)
        if not self._are_full(indices, axes) or not self._are_full(
            x, others := (*axes[:axis], None, *axes[axis + 1 :])
        ):
            return None
        return op.GatherElements(
            self._spread(self.of(x, others), others), self._spread(self.of(indices, axes), axes), axis=axis
        )

    def _along_whole_axes(self, node: Node, axes: Axes) -> Value | None:
        """Operators that mix positions, along axes that the block takes whole."""
        mixed, count = _mixed_axes(node), len(node.inputs) if node.kind == "Concat" else 1
        if mixed is None or any(axes[axis] in self._bounds for axis in mixed):
            return None
        plain = tuple(None if axis in mixed else name for axis, name in enumerate(axes))
        parts = [self.of(x, axes if same_shape(x, node.outputs[0]) else plain) for x in node.inputs[:count]]
        if node.kind == "Concat":  # which does not broadcast
            parts = [self._spread(part, plain) for part in parts]
        elif node.kind == "Softmax" and any(parts[0].shape[axis] != node.inputs[0].shape[axis] for axis in mixed):
            parts = [self._spread(parts[0], axes)]  # it counts the positions
        return emit(node.kind, [*parts, *node.inputs[count:]], node.attrs)[0]


def _has_unit_steps(node: Node) -> bool:
    steps = node.inputs[4] if len(node.inputs) > 4 else None
    return steps is None or (steps.data is not None and bool((steps.data == 1).all()))


def _mixed_axes(node: Node) -> set[int] | None:
    if node.kind in ("Concat", "Softmax"):
        listed = [node.attrs.get("axis", ALONG_AXIS[node.kind].default)]
    else:
        position = 3 if node.kind == "Slice" else 1 if node.kind in REDUCTIONS and node.attrs.get("keepdims", 1) else 0
        axes = node.inputs[position] if 0 < position < len(node.inputs) else None
        listed = [] if axes is None or axes.data is None else axes.data.reshape(-1).tolist()
    return {axis % node.inputs[0].rank for axis in listed} or None
