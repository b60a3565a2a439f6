"""Long attention in blocks of queries. Both passes compute each block's weights afresh, so no whole matrix exists.

A block is *regular* if its operands are of ordinary size and each of its rows sees some key. It then leaves out the
keys that a mask hides from all its rows, and the guard against rows of NaN; neither changes the result. Any other
block does exactly what the file says.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from .._ir import control
from .._ir.builder import like, literal, op, vector
from .._ir.dims import Dim, fresh_dim, fresh_shape, product, typical_elements
from .._ir.graph import Graph, Node, Value, building, ordered_nodes, placeholder
from .._ir.rewriting import alias, assume_shape, inline, mapped, readers, replay
from .._ir.tensors import cast, full, reshape, unsqueeze, zeros_like
from .._ir.traits import ELEMENTWISE, REDUCTIONS, RESHAPES
from .._ir.types import BOOL, FLOAT, INT32, INT64, Type
from .attention_patterns import (
    LongAttention,
    Typical,
    find_attention,
    may_hold_long_attention,
    number,
    typical_sizes,
    without_repeated_heads,
    written_out,
)
from .cotangents import or_zero
from .custom import untuned, with_gradient
from .sweep import vjp
from .tiles import KEYS, ROWS, Axes, Tile, matrix_axes

BLOCK_ROWS = 128
_BOUNDS = 4  # the first inputs of a block
# Squared norms below the first bound keep every score far smaller than the gap between the other two.
_ORDINARY, _SEEN, _HIDDEN = 1e20, -1e29, -1e30


def attend_in_blocks(graph: Graph, threads: int) -> Graph:
    """To be called just before differentiating, on a graph without users' rules. `threads` are the CPU's."""
    if not may_hold_long_attention(graph.nodes()):
        return graph
    typical = typical_sizes(graph.nodes())
    graph = written_out(graph, typical)
    found = {attention.last: attention for attention in find_attention(graph, typical)}
    mapping: dict[Value, Value] = {}
    known_spans: dict[Hashable, Value] = {}
    with building(graph.opsets):
        for node in graph.nodes():
            with building(origin=node.origin):
                result = _in_blocks(found[node], typical, threads, mapping, known_spans) if node in found else None
            if result is None:
                replay([node], mapping)
            else:
                mapping[node.outputs[0]] = assume_shape(result, node.outputs[0].type.shape)
    return mapped(graph, mapping)


class _AttentionTile(Tile):
    def __init__(self, attention: LongAttention, operands: dict[Value, Value], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.attention, self._operands = attention, operands

    def result(self) -> Value:
        return self._product(self.attention.last, (ROWS, KEYS), (KEYS, None))

    def compute(self, node: Node, axes: Axes) -> Value | None:
        if node not in self.attention.products:
            return super().compute(node, axes)
        return None if any(axes[:-2]) else self._product(node, (axes[-2], None), (None, axes[-1]))

    def _product(self, node: Node, left: Axes, right: Axes) -> Value:
        a, b = node.inputs[0], self._operands[node.inputs[1]]
        a, b = self.of(a, matrix_axes(a, *left)), self.of(b, matrix_axes(b, *right))
        heads, shared = (a.shape[-3], b.shape[-3]) if a.rank == b.rank > 2 else (None, None)
        if not (isinstance(heads, int) and isinstance(shared, int) and heads >= shared):
            return a @ b
        is_halved = self.is_worth_halving(typical_elements((*a.shape[:-3], shared)))
        if heads == shared and not is_halved:
            return a @ b
        # The queries of the heads that share a key head become further rows of one product.
        fold = partial(_folded, heads=heads, shared=shared, is_halved=is_halved)
        unfold = partial(_unfolded, heads=heads, rows=a.shape[-2], is_halved=is_halved)
        return _viewed(_viewed(a, fold, unfold) @ unsqueeze(b, [b.rank - 2] * is_halved), unfold, fold)

    def is_worth_halving(self, products: int) -> bool:
        return False


def _folded(x: Value, heads: int, shared: int, is_halved: bool) -> Value:
    """[..., heads, rows, columns] under fewer heads; if halved, with a new axis of 2, or of 1 for an odd number."""
    copied, rows = [0] * (x.rank - 3), product([heads // shared, x.shape[-2]])
    if not is_halved:
        return assume_shape(op.Reshape(x, [*copied, shared, -1, 0]), (*x.shape[:-3], shared, rows, x.shape[-1]))
    halves = 2 - x.dim(-2) % 2 if heads // shared % 2 else 2
    folded = op.Reshape(x, [*copied, shared, halves, -1, x.dim(-1)])
    return assume_shape(folded, (*x.shape[:-3], shared, *fresh_shape(2), x.shape[-1]))


def _unfolded(x: Value, heads: int, rows: Dim, is_halved: bool) -> Value:
    leading = x.shape[: -3 - is_halved]
    unfolded = op.Reshape(x, [*[0] * len(leading), heads, -1, x.dim(-1) if is_halved else 0])
    return assume_shape(unfolded, (*leading, heads, rows, x.shape[-1]))


def _viewed(x: Value, view: Callable[[Value], Value], undo: Callable[[Value], Value]) -> Value:
    """Reshape's own gradient would compute `x` again for its shape."""
    return with_gradient(
        lambda inputs: [view(inputs[0])],
        [x],
        lambda _, __, gradients, ___: [undo(g) for g in gradients if g is not None],
    )[0]


class _RegularTile(_AttentionTile):
    """Where is the runtime's slowest way to mask, and in a regular block there is no NaN to blank."""

    def __init__(self, threads: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._threads = threads

    def is_worth_halving(self, products: int) -> bool:
        """The CPU gives each thread whole products of a batch, so that three take two threads as long as four."""
        is_uneven = bool(products and products % self._threads and self._threads % products)
        return is_uneven and 2 * products % self._threads == 0 and products < 4 * self._threads

    def compute(self, node: Node, axes: Axes) -> Value | None:
        if node in self.attention.softmaxes:  # the keys that are left out have weights of zero
            return op.Softmax(self.of(node.inputs[0], axes), axis=-1)
        if node.kind != "Where" or node.outputs[0] not in self.attention.inner:
            return super().compute(node, axes)

        def part(value: Value) -> Value:
            return self.of(value, axes[len(axes) - value.rank :])

        condition, *choices = node.inputs
        if condition in self.attention.inner:
            return part(choices[1])
        for scores, fill in (choices, choices[::-1]):
            # A sum lets gradient through. That is harmless only if a row that is all filled is still far down.
            if (number(fill) or 0) * self.attention.shrinkage_after(node) <= _HIDDEN:
                return part(scores) + op.Where(part(condition), *(0 if x is scores else x for x in choices))
        return super().compute(node, axes)


class _OffsetsTile(_AttentionTile):
    """What the masks make of scores of zero."""

    def compute(self, node: Node, axes: Axes) -> Value | None:
        y = node.outputs[0]
        if node in self.attention.products:
            return like(np.zeros((1,) * y.rank), y)
        if node.kind in RESHAPES and y in self.attention.inner:
            x = node.inputs[0]
            part = self.of(x, matrix_axes(x, *axes[-2:]))
            return reshape(part, [1] * (y.rank - 2) + part.dims()[-2:]) if set(part.shape[:-2]) == {1} else None
        return super().compute(node, axes)


class _Blocks(NamedTuple):
    """Functions of a block's first and last row, its first and last key, and the outer values that it reads."""

    general: Graph
    regular: Graph | None = None


def _in_blocks(
    attention: LongAttention,
    typical: Typical,
    threads: int,
    mapping: dict[Value, Value],
    known_spans: dict[Hashable, Value],
) -> Value | None:
    """`mapping` gives the values that now stand for the attention's own. Layers with one mask share `known_spans`."""
    queries, keys = attention.products[0].inputs
    pairs = [node.inputs for node in (*attention.products, attention.last)]
    operands = {x: x if (source := without_repeated_heads(x)) is None else source for _, x in pairs}
    # Only a left operand with all the heads can stand in for the repetition.
    operands |= {x: x for left, x in pairs if operands[x] is not x and (left.rank != 4 or left.shape[1] != x.shape[1])}
    full_sizes = {ROWS: (queries, -2), KEYS: (operands[keys], -1)}
    unproven: list[tuple[str, Any]] = []

    def elements(value: Value) -> int:
        return math.prod(map(typical, value.type.shape or ()))

    def is_from_large(value: Value, steps: int = 3) -> bool:
        """A mask of about the queries' size is cheaper to make once, for all layers."""
        node = value.node
        operands = node.operands if steps and node is not None and node.kind in ELEMENTWISE | REDUCTIONS else []
        return elements(value) > 2 * elements(queries) or any(is_from_large(x, steps - 1) for x in operands)

    def is_inner(value: Value, axes: Axes) -> bool:
        return value in attention.inner or (ROWS in axes and is_from_large(value))

    def block(bounds: list[Value]) -> list[Value]:
        rows, both = {ROWS: (bounds[0], bounds[1])}, {ROWS: (bounds[0], bounds[1]), KEYS: (bounds[2], bounds[3])}
        tiles = [_AttentionTile(attention, operands, rows, full_sizes, is_inner)]
        results = [tiles[0].result()]
        if attention.can_skip_hidden_keys:
            scores = attention.softmaxes[0].inputs[0]
            tiles += [_RegularTile(threads, attention, operands, both, full_sizes, is_inner)]
            tiles += [_OffsetsTile(attention, operands, rows, full_sizes, is_inner)]
            results += [tiles[1].result(), tiles[2].of(scores, matrix_axes(scores, ROWS, KEYS))]
        # A matrix that had to be sliced would have to exist whole.
        fits = [tile.sliced.isdisjoint(attention.inner) for tile in tiles]
        results = results if all(fits) else results[:1] if fits[0] else []
        unproven.extend(item for tile in tiles[: len(results)] for item in tile.unproven)
        checked = [
            _checked(value.dim(axis), [size for name, size in unproven if name == own])
            for own, (value, axis) in full_sizes.items()
        ]
        lefts = [node.inputs[0] for node in attention.products]
        return [*checked, _are_ordinary([*lefts, *operands.values()]), *results] if results else []

    graph, captures = control.closed([placeholder(Type(INT64, (1,))) for _ in range(_BOUNDS)], block)
    if not graph.outputs:
        return None
    replay(ordered_nodes(captures, stop=mapping), mapping)
    inputs, spans = [mapping.get(value, value) for value in captures], literal(0)
    rows, length, are_ordinary = inline(Graph(graph.inputs, graph.outputs[:3]), [*[literal([0])] * _BOUNDS, *inputs])
    general, *others = (Graph(graph.inputs, [y]) for y in graph.outputs[3:])
    if others:
        key = _structure(Graph(graph.inputs, [*graph.outputs[:2], graph.outputs[-1]]), inputs)
        if key not in known_spans:
            known_spans[key] = _spans(others[1], inputs, rows, length)
        spans = known_spans[key] * cast(are_ordinary, INT64)
    blocks = _Blocks(general, *others[:1])
    return with_gradient(partial(_forward, blocks), [*inputs, rows, spans], partial(_backward, blocks))[0]


def _structure(block: Graph, inputs: Sequence[Value]) -> Hashable:
    """Equal for blocks that do the same to the same outer values."""
    outer = dict(zip(block.inputs, [*range(_BOUNDS), *inputs], strict=True))

    def plain(item: Any) -> Hashable:
        return (item.dtype, item.shape, item.tobytes()) if isinstance(item, np.ndarray) else repr(item)

    @cache
    def of(value: Value | None) -> Hashable:
        if value is None or (node := value.node) is None:
            return None if value is None else outer[value] if value.data is None else plain(value.data)
        if node.kind == "Shape" and node.inputs[0] in outer and value.content is not None:
            return tuple(value.content.flat)
        attrs = frozenset((name, plain(attr)) for name, attr in node.attrs.items())
        return value if node.subgraphs or len(node.outputs) > 1 else (node.kind, attrs, *map(of, node.inputs))

    return tuple(map(of, block.outputs))


def _checked(size: Any, others: Sequence[Any]) -> Value:
    """`size`, as a value that fails unless the others equal it or are 1, as the file's own nodes would."""
    if not others:
        return vector([size])
    broadcast = reduce(op.Or, [full(vector([n]), 0, BOOL) for n in (size, *others)])
    return op.Shape(alias(reshape(broadcast, vector([size])), (fresh_dim(),)))


def _are_ordinary(values: Sequence[Value]) -> Value:
    """False too if any element is not finite. A product is the runtime's fastest sum of squares."""
    rows = [op.Flatten(x, axis=0) for x in values]
    return reshape(reduce(op.Add, [cast(op.Gemm(x, x, transB=1), FLOAT) for x in rows]), []) < _ORDINARY


def _spans(block: Graph, inputs: Sequence[Value], rows: Value, keys: Value) -> Value:
    """For each block of offsets, the first and last key that any row sees; zeros unless every row sees one."""

    def step(_: Value, bounds: list[Value], __: list[Value]) -> tuple[list[Value], list[Value]]:
        (offsets,) = inline(block, [*bounds, *[literal([0])] * 2, *inputs])
        offsets = reshape(offsets, [-1, offsets.dim(-1)])
        rows_see = op.ReduceMin(op.ReduceMax(offsets, [1]), keepdims=0) > _SEEN
        is_seen = cast(op.Expand(op.ReduceMax(offsets, [0], keepdims=0) > _HIDDEN, keys), INT32)
        span = op.Concat(op.ArgMax(is_seen), op.ArgMax(is_seen, select_last_index=1) + 1, axis=0)
        return [], [span * cast(rows_see & (op.ReduceSum(offsets, keepdims=0) < -_SEEN), INT64)]

    return _for_each_block(rows, [], step)[1][0]


def _for_each_block(
    rows: Value, initial: list[Value], step: Callable[[Value, list[Value], list[Value]], tuple[Any, Any]]
) -> tuple[list[Value], list[Value]]:
    """`step(number, first and last row, carried)` returns what to carry and what to stack."""

    def body(index: Value, _: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
        start = vector([index * BLOCK_ROWS])
        updated, stacked = step(index, [start, op.Min(start + BLOCK_ROWS, rows)], carried)
        return None, [alias(new, old.shape) for new, old in zip(updated, initial, strict=True)], stacked

    return control.loop((rows + (BLOCK_ROWS - 1)) // BLOCK_ROWS, None, initial, body)


def _forward(blocks: _Blocks, inputs: list[Value]) -> list[Value]:
    *inputs, rows, spans = inputs

    def step(index: Value, bounds: list[Value], done: list[Value]) -> tuple[list[Value], list[Value]]:
        (part,) = _either(blocks, spans, index, lambda block, keys: inline(block, [*bounds, *keys, *inputs]))
        return [op.Concat(done[0], part, axis=-2)], []

    return _for_each_block(rows, [_nothing(blocks.general.outputs[0])], step)[0]


def _either(
    blocks: _Blocks, spans: Value, index: Value, apply: Callable[[Graph, Sequence[Value]], list[Value]]
) -> list[Value]:
    """`apply(block, first and last key)`, for the kind that block number `index` is."""
    general = partial(apply, blocks.general, [literal([0])] * 2)
    if blocks.regular is None:
        return general()
    keys = op.Split(op.Gather(spans, index), num_outputs=2, outputs=2)
    return control.cond(keys[1] > 0, partial(apply, blocks.regular, keys), partial(untuned, general))


def _nothing(example: Value) -> Value:
    """Concat lets an empty tensor differ in its other sizes too."""
    return alias(like(np.zeros((0,) * example.rank), example), fresh_shape(example.rank))


def _sole_slice(block: Graph, position: int, start: Value) -> Node | None:
    """The Slice from `start`, if the block reads no other elements of this outer value."""
    found = [node for node in readers(block)[block.inputs[_BOUNDS + position]] if not node or node.kind != "Shape"]
    node = found[0] if len(found) == 1 else None
    is_slice = node is not None and node.kind == "Slice" and len(node.inputs) == 4 and node.inputs[1] is start
    return node if is_slice else None


def _axis(slice_: Node) -> int:
    return int(slice_.inputs[3].data.item())


def _backward(
    blocks: _Blocks, inputs: list[Value], outputs: list[Value], gradients: list[Value | None], wanted: list[bool]
) -> list[Value | None]:
    """The blocks' gradients are joined for a value that each reads its own rows of, and summed for any other."""
    (*inputs, rows, spans), (g,), wanted = inputs, gradients, wanted[:-2]
    chosen = [position for position, is_wanted in enumerate(wanted) if is_wanted]
    assert g is not None
    spans = spans * cast(_are_ordinary([g]), INT64)
    joined: dict[int, int] = {}
    for position in chosen:
        slices = [_sole_slice(b, position, b.inputs[0]) for b in (blocks.general, blocks.regular) if b is not None]
        if len(axes := {_axis(node) if node else None for node in slices}) == 1 and (axis := axes.pop()) is not None:
            joined[position] = axis

    def pull_back(block: Graph, bounds: Sequence[Value], seed: Value) -> list[Value]:
        own = [alias(x) if is_wanted else x for x, is_wanted in zip(inputs, wanted, strict=True)]
        slices = [_sole_slice(block, position, block.inputs[0 if position in joined else 2]) for position in chosen]
        parts = [node.outputs[0] if node else block.inputs[_BOUNDS + k] for k, node in zip(chosen, slices, strict=True)]
        y, *variables = inline(Graph(block.inputs, [*block.outputs, *parts]), [*bounds, *own])
        (y,), pull = vjp([y], variables)
        found = list(map(or_zero, pull([alias(seed, y.shape)]), variables))
        for index, (position, node) in enumerate(zip(chosen, slices, strict=True)):
            if node is not None and position not in joined:
                x, axis = inputs[position], _axis(node)
                padded = op.Pad(found[index], [bounds[2], x.dim(axis) - bounds[3]], None, [axis])
                found[index] = alias(padded, x.shape)
        return found

    def step(index: Value, bounds: list[Value], totals: list[Value]) -> tuple[list[Value], list[Value]]:
        seed = op.Slice(g, *bounds, [g.rank - 2])
        terms = _either(blocks, spans, index, lambda block, keys: pull_back(block, [*bounds, *keys], seed))
        triples = zip(chosen, totals, terms, strict=True)
        return [op.Concat(a, b, axis=joined[k]) if k in joined else a + b for k, a, b in triples], []

    initial = [_nothing(inputs[k]) if k in joined else zeros_like(inputs[k]) for k in chosen]
    found = dict(zip(chosen, _for_each_block(rows, initial, step)[0], strict=True))
    return list(map(found.get, range(len(inputs) + 2)))
