"""Cross-entropy over a large last product, for the labelled positions alone, without ever holding all the logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._autodiff.rules.log_sum_exp import SlicedScores, log_sum_exp
from ..._ir import traits
from ..._ir.builder import emit, op
from ..._ir.dims import static_size
from ..._ir.graph import Node, Value, constant, ordered_nodes
from ..._ir.rewriting import assume_shape, behind_aliases
from ..._ir.tensors import (
    arange,
    cast_like,
    full,
    keep_where,
    move_axis,
    reduce_sum,
    reshape,
    reshape_like,
    unsqueeze,
    widen,
)
from ..._model.transposes import transposed_original
from ..._tracing.expansions.quantised import n_bits_weights
from .cross_entropy import CrossEntropy, Logits, RowLosses

# Below these, the logits are small enough to be held.
_FEWEST_CLASSES = 8192
_FEWEST_LOGITS = 2**22
_CLASSES_PER_SLICE = 1024


def in_chunks(formula: CrossEntropy, logits: Logits, target: Value) -> RowLosses | None:
    """What `formula(logits, target)` gives; None unless the logits are many, and come from one linear layer."""
    z = logits.value
    if logits.independent or logits.one_vs_rest or target.is_float or (formula.smoothing and formula.class_weights):
        return None
    if logits.width < _FEWEST_CLASSES or (static_size(z.shape) or _FEWEST_LOGITS) < _FEWEST_LOGITS:
        return None
    layer = _LastLayer(logits.width)
    if (hidden := layer.find(z)) is None or (positions := _zeros_for_each_position(z, hidden)) is None:
        return None
    labels, counts = formula.labels_at(positions, target, logits.width)
    rows, labels = op.Flatten(hidden, axis=hidden.rank - 1), reshape(labels, [-1])
    if formula.ignore_index is not None:
        is_kept = ~op.Equal(labels, formula.ignore_index)
        # The first position is always taken, so that no tensor is empty.
        taken = reshape(op.NonZero(is_kept | op.Equal(arange(labels.dim(0)), 0)), [-1])
        rows, labels = op.Gather(rows, taken), op.Gather(keep_where(is_kept, labels), taken)
    labels = assume_shape(labels, rows.shape[:1])
    scores = SlicedScores(layer.scores, tuple(layer.axes), _CLASSES_PER_SLICE)
    normaliser, *sums = log_sum_exp(scores, rows, layer.tables, sums=bool(formula.smoothing))
    losses = normaliser - layer.own_scores(rows, labels) * (1 - formula.smoothing)
    losses = reshape(losses - sums[0] * (formula.smoothing / logits.width) if sums else losses, [-1])
    if formula.ignore_index is not None:
        losses = keep_where(is_kept, op.ScatterElements(reshape(positions, [-1]), taken, losses))
    losses = reshape_like(losses, positions)
    return formula.summed(losses if formula.class_weights is None or counts is None else losses * counts, counts)


def _zeros_for_each_position(z: Value, hidden: Value) -> Value | None:
    """Made without the logits, which would be computed whole even if only their shape were read."""
    earlier = [*(value for node in ordered_nodes([hidden]) for value in node.operands), hidden]
    holders = {size: (x, axis) for x in earlier[::-1] for axis, size in enumerate(x.type.shape or ())}
    if any(not isinstance(size, int) and size not in holders for size in z.shape[:-1]):
        return None
    sizes = [size if isinstance(size, int) else Value.dim(*holders[size]) for size in z.shape[:-1]]
    return assume_shape(full(sizes, 0, z.dtype), z.shape[:-1])


class _LastLayer:
    """A linear layer and the elementwise nodes after it. `tables` holds what has an entry for each class."""

    def __init__(self, classes: int) -> None:
        self.tables: list[Value] = []
        self.axes: list[int] = []
        self._classes = classes
        self._after: list[tuple[str, list[Any], Any]] = []  # among the inputs, ... is the scores and an int a table
        self._matrix: Callable[[list[Value]], Value]
        self._is_by_class = True  # whether that matrix has a row, or else a column, for each class

    def find(self, z: Value) -> Value | None:
        """The layer's input, if `z` is the result of such a layer."""
        while (node := z.node) is not None and node.rule is None and node.body is None:
            if any(value.type.shape is None for value in node.operands):
                return None
            if node.kind in traits.VIEWS and node.inputs[0].shape[-1:] == (self._classes,):
                z = node.inputs[0]
            elif node.kind in traits.ELEMENTWISE:
                wide = [x for x in node.operands if not self._is_for_each_class(x)]
                if len(wide) != 1 or wide[0].shape != z.shape:
                    return None
                z = wide[0]
                self._then(
                    node.op_type,
                    [x if x is None else ... if x is z else self._operand(x) for x in node.inputs],
                    node.attrs,
                )
            else:
                return self._product(node)
        return None

    def _is_for_each_class(self, x: Value) -> bool:
        return x.shape[-1:] in ((), (1,), (self._classes,)) and static_size(x.shape[:-1]) == 1

    def _table(self, x: Value, axis: int = 0) -> int:
        self.tables.append(x)
        self.axes.append(axis)
        return len(self.tables) - 1

    def _operand(self, x: Value) -> Value | int:
        if x.data is not None and x.data.size == 1:
            return reshape(x, [])
        return self._table(op.Expand(reshape(x, [-1]), [self._classes]) if x.shape != (self._classes,) else x)

    def _then(self, op_type: str, operands: list[Any], attrs: Any = None) -> None:
        self._after.insert(0, (op_type, operands, attrs or {}))

    def _product(self, node: Node) -> Value | None:
        if node.kind not in ("Gemm", "MatMul", "com.microsoft.MatMulNBits") or node.attrs.get("transA"):
            return None
        x, matrix, *others = node.inputs
        is_packed = node.op_type == "MatMulNBits"
        bias = next(iter(others[3:] if is_packed else others), None)
        if bias is not None:
            if not self._is_for_each_class(bias):
                return None
            self._then("Add", [..., self._operand(bias * node.attrs.get("beta", 1))])
        if node.attrs.get("alpha", 1) != 1:
            self._then("Mul", [..., node.attrs["alpha"]])
        if is_packed:
            scales, zeros, groups = [*others, None, None][:3]
            if groups is not None or node.attrs.get("weight_prepacked"):
                return None
            parts = [x if x is None else self._table(reshape(x, [self._classes, -1])) for x in (matrix, scales, zeros)]
            layout = {name: node.attrs.get(name, 4) for name in ("K", "block_size", "bits")}

            def unpacked(slices: list[Value]) -> Value:
                packed, scales, zeros = (None if position is None else slices[position] for position in parts)
                assert packed is not None and scales is not None
                return n_bits_weights(packed, scales, zeros, None, N=packed.dim(0), **layout)

            self._matrix = unpacked
            return x
        if matrix.rank != 2:
            return None
        self._is_by_class = bool(node.attrs.get("transB"))
        maker = behind_aliases(matrix).node
        if maker is not None and maker.kind == "Transpose" and maker.rule is None:  # as tied embeddings are
            matrix, self._is_by_class = maker.inputs[0], not self._is_by_class
        elif (original := transposed_original(behind_aliases(matrix).data)) is not None:
            matrix, self._is_by_class = constant(original), not self._is_by_class
        position = self._table(matrix, 1 - self._is_by_class)
        self._matrix = lambda slices: slices[position]
        return x

    def scores(self, rows: Value, slices: list[Value]) -> Value:
        matrix = cast_like(self._matrix(slices), rows)
        return self._finished(op.Gemm(rows, matrix, transB=int(self._is_by_class)), slices)

    def own_scores(self, rows: Value, labels: Value) -> Value:
        """A column with each row's score for its label."""
        picked = [op.Gather(table, labels, axis=axis) for table, axis in zip(self.tables, self.axes, strict=True)]
        matrix = move_axis(self._matrix(picked), 1 - self._is_by_class, 0)
        z = reduce_sum(widen(rows) * assume_shape(widen(matrix), rows.shape), [1], keepdims=True)
        return self._finished(cast_like(z, rows), [unsqueeze(x, [1] * (x.rank == 1)) for x in picked])

    def _finished(self, z: Value, slices: list[Value]) -> Value:
        for op_type, operands, attrs in self._after:
            (z,) = emit(op_type, [z if x is ... else slices[x] if isinstance(x, int) else x for x in operands], attrs)
        return widen(z)
