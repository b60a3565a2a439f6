"""Showing that what is left out at masked positions never reaches the others.

Once a node skips the masked positions, its outputs are wrong there. Each later node must keep those elements
apart, unless they have been silenced: multiplied by zero, or pushed far down ahead of a Softmax or a maximum.
Exporters turn the mask into such factors and biases in too many ways to follow, so the graph itself checks, in
every call, that they have the values which the proof needs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple, NoReturn

from ..._ir import traits
from ..._ir.axes import Place, reshaped
from ..._ir.axis_labels import AxisLabels, axis_labels
from ..._ir.builder import emit, op
from ..._ir.graph import Node, Origin, Value
from ..._ir.rewriting import behind
from ..._ir.tensors import cast
from ..._ir.types import FLOAT, INT32
from ..._model.protos import printable
from ..._tuning.selections import ANY_SIZE, PRODUCTS
from ...errors import ModelError
from .biases import FAR_DOWN, Biases
from .positions import Positions, TokenLayout

_MOVING = traits.REARRANGING | traits.CASTS
_CONTRACTING = frozenset({"Einsum", "Gemm", "MatMul"})
_PICKING = frozenset({"Gather", "GatherElements", "GatherND", "Slice"})


class _Witness(NamedTuple):
    """A factor made from the mask, or scores that hold such a bias, as it met a value with the `others` layouts too."""

    value: Value
    layout: TokenLayout
    like: Value
    others: tuple[TokenLayout, ...]


class Masked(NamedTuple):
    """What the masked elements of a value hold. They are zero if any of the witnesses shows it."""

    is_wrong: bool = False
    zero: tuple[_Witness, ...] | None = None  # empty if it has been proved already
    far_down: _Witness | None = None  # the scores after the last change to them


class Proof:
    """Visit the nodes in order. `masked` has the layouts of each value, and `leading` those that can be packed.

    `kept_apart` has the wrong layouts that a node does not mix, by the position of its input. `rebuilt` gives the whole
    tensor that stands for a value of an earlier node.
    """

    def __init__(
        self, positions: Positions, mask: Value, tokens: Sequence[Value], rebuilt: Callable[[Value], Value]
    ) -> None:
        self.masked: dict[Value, dict[TokenLayout, Masked]] = {x: {positions.of_inputs: Masked()} for x in tokens}
        self.leading: dict[Value, int] = {}
        self.kept_apart: dict[tuple[Node, int], list[TokenLayout]] = {}
        self._positions = positions
        self._from_mask = {mask}
        self._changed: set[Value] = set()
        self._required: set[Hashable] = set()
        self.biases = Biases(positions, self._changed, self._is_opaque, rebuilt)

    def is_only_packed(self, y: Value) -> bool:
        """Unpacking gives zeros, which would undo a bias, so that is applied to the whole tensor as well."""
        return y in self.leading and not any(state.far_down for state in self.masked[y].values())

    def _is_opaque(self, y: Value) -> bool:
        """Unpacking drops a bias, and a product mixes that of scores between pairs of tokens."""
        factors = y.node.inputs if y.node is not None and y.node.kind in _CONTRACTING else ()
        return self.is_only_packed(y) or any(len(self.masked.get(x, ())) > 1 for x in factors)

    def visit(self, node: Node) -> None:
        """Raises ModelError, having recorded no value, for a node that lets wrong elements reach right ones."""
        if any(x in self.masked for x in node.inputs) and node.kind not in traits.SHAPE_READERS:
            found = self._outputs_of(node)
            for y, layouts in zip(node.outputs, found, strict=True):
                if layouts:
                    self.masked[y] = layouts
            if leading := self._packs(node):
                for y, count in zip(node.outputs, leading, strict=True):
                    self.leading[y] = count
                    self.masked[y] = {key: state._replace(is_wrong=True) for key, state in self.masked[y].items()}
        if node.outputs[0] in self.leading or not self._changed.isdisjoint(node.inputs):
            self._changed.update(node.outputs)
        elif node.kind not in traits.SHAPE_READERS and not self._from_mask.isdisjoint(node.inputs):
            self._from_mask.update(node.outputs)

    def _packs(self, node: Node) -> list[int]:
        """The leading axes of each output, if the node is to run on real tokens only."""
        is_start = node.kind in PRODUCTS or (node.kind == "Gather" and node.inputs[0] not in self.masked)
        if not (is_start or any(x in self.leading for x in node.inputs)) or node.rule or node.body or node.is_random:
            return []
        layouts = [list(self.masked.get(y, ())) for y in node.outputs]
        if any(len(own) != 1 for own in layouts) or (is_start and not node.outputs[0].is_float):
            return []
        leading = [self._positions.leading_axes(own[0], y.shape) for own, y in zip(layouts, node.outputs, strict=True)]
        if not all(leading):
            return []
        if node.kind in traits.RESHAPES:
            return leading if node.inputs[0] in self.leading else []
        labels = axis_labels(node) if node.kind in ANY_SIZE or is_start else None
        if labels is None or any(label in labels.along for label in labels.outputs[0][: leading[0]]):
            return []
        return leading if all(count is not None for count in leading_of_inputs(node, labels, leading[0])) else []

    def _outputs_of(self, node: Node) -> list[dict[TokenLayout, Masked]]:
        results: list[dict[TokenLayout, Masked]] = [{} for _ in node.outputs]
        is_ranked = all(value.type.shape is not None for value in (*node.operands, *node.outputs))
        labels = axis_labels(node) if is_ranked and not node.subgraphs else None
        for position, x in enumerate(node.inputs):
            for layout, state in self.masked.get(x, {}).items() if position < 1 or node.kind != "CastLike" else ():
                moved = self._moved(node, labels, position, layout) if is_ranked else None
                if moved is not None:
                    if state.is_wrong:
                        self.kept_apart.setdefault((node, position), []).append(layout)
                    for result, own in zip(results, moved, strict=True):
                        result[own] = _joined(result.get(own), self._carried(node, position, state))
                elif state.is_wrong:
                    self._mixed(node, labels, position, layout, results[0])
        for result in results:  # a row that is all padding is masked at each of its tokens anyway
            for layout in [key for key in result if key.whole_rows]:
                if any(not key.whole_rows and key.row == layout.row and result[key].is_wrong for key in result):
                    del result[layout]
        self._silence(node, results[0])
        return results

    def _moved(
        self, node: Node, labels: AxisLabels | None, position: int, layout: TokenLayout
    ) -> list[TokenLayout] | None:
        """The layout in each output, if the node keeps the positions apart."""
        pairs = zip(layout[:2], self._positions.counts, strict=True)
        places = [self._place(node, labels, position, place, count) for place, count in pairs]
        if any(own is None for own in places):
            return None
        return [TokenLayout(row, token, layout.whole_rows) for row, token in zip(*places, strict=True)]

    @staticmethod
    def _place(node: Node, labels: AxisLabels | None, position: int, place: Any, count: Any) -> list[Any] | None:
        if place is None:
            return [None] * len(node.outputs)
        x = node.inputs[position]
        if node.kind in traits.RESHAPES and labels is None and position == 0 and node.body is None:
            found = reshaped(place, count, x.shape, node.outputs[0].shape)
            return None if found is None else [found]
        label = _label(labels, position, place)
        if labels is None or label is None or label in labels.along or any(label not in y for y in labels.outputs):
            return None
        return [place._replace(axis=list(own).index(label)) for own in labels.outputs]

    def _carried(self, node: Node, position: int, state: Masked) -> Masked:
        """Which silences survive the node."""
        kind, others = node.kind, [x for index, x in enumerate(node.inputs) if index != position]
        number = _number(others[-1]) if others else None
        is_choice = (kind == "Where" and position > 0) or kind == "Max"
        is_moved = position == 0 and kind in _MOVING
        keeps_zero = is_moved or kind == "Mul" or (position == 0 and kind in ("Div", "Dropout"))
        keeps_zero = keeps_zero or (is_choice and number == 0)
        stays_down = is_moved or kind == "Add" or (is_choice and number is not None and number <= -FAR_DOWN)
        return Masked(state.is_wrong, state.zero if keeps_zero else None, state.far_down if stays_down else None)

    def _silence(self, node: Node, result: dict[TokenLayout, Masked]) -> None:
        """Note a factor or a bias that was made from the mask, and that may be there to silence masked elements."""
        factor, is_biased, y = None, False, node.outputs[0]
        if node.kind in ("Add", "Mul", "Sub") and (own := [x for x in node.inputs if x in self._from_mask]):
            factor = own[0] if node.kind == "Mul" else None
            is_biased = node.kind == "Add" or (node.kind == "Sub" and own[0] is node.inputs[1])
        elif node.kind == "Where" and (condition := node.inputs[0]) in self._from_mask:
            is_biased = sum(x in self._changed for x in node.inputs[1:]) == 1
            if is_biased:
                factor = op.Where(condition, *(1 if x in self._changed else x for x in node.inputs[1:]))
        for layout, state in result.items():
            others = tuple(key for key in result if key != layout and result[key].is_wrong)
            zero, far_down = state.zero, state.far_down
            if factor is not None and zero != ():
                zero = (*(zero or ()), _Witness(factor, layout, y, others))
            if is_biased or (far_down and node.kind not in _MOVING):
                far_down = _Witness(y, layout, y, others)
            result[layout] = Masked(state.is_wrong, zero, far_down)

    def _mixed(
        self,
        node: Node,
        labels: AxisLabels | None,
        position: int,
        layout: TokenLayout,
        result: dict[TokenLayout, Masked],
    ) -> None:
        """Accept a node that mixes wrong elements with others, if that can do no harm."""
        state = self.masked[node.inputs[position]][layout]
        rows = self._place(node, labels, position, layout.row, self._positions.counts[0])
        empty_rows = None if rows is None else TokenLayout(rows[0], None, whole_rows=True)
        if node.kind in ("ReduceMax", "Softmax") and state.far_down and empty_rows and layout.token:
            self._require_far_down(node, state.far_down)
            result[empty_rows] = Masked(True)
            if node.kind == "Softmax":
                result[layout] = Masked(True, zero=())
        elif node.kind in _PICKING and position == 0 and self._changed.isdisjoint(node.inputs[1:]):
            self._require_real_picks(node, layout, empty_rows)
            if empty_rows:
                result[empty_rows] = Masked(True)
        elif state.zero is not None:
            self._require_zero(node, state.zero)
        elif labels is None or node.kind not in _CONTRACTING or not self._meets_zeros(node, labels, position, layout):
            _refuse(node)

    def _meets_zeros(self, node: Node, labels: AxisLabels, position: int, layout: TokenLayout) -> bool:
        """Whether the other factor of a product is zero wherever this one is masked."""
        if position > 1 or (node.kind == "Einsum" and len(node.inputs) != 2):
            return False
        other, own = node.inputs[1 - position], list(labels.inputs[1 - position] or ())
        found = [place and _label(labels, position, place) for place in layout[:2]]
        if any(place and label not in own for place, label in zip(layout[:2], found, strict=True)):
            return False
        places = [place and place._replace(axis=own.index(x)) for place, x in zip(layout[:2], found, strict=True)]
        there = TokenLayout(places[0], places[1], layout.whole_rows)
        state = self.masked.get(other, {}).get(there, Masked())
        witnesses = (_Witness(other, there, other, ()),) if other in self._from_mask else state.zero
        if witnesses is not None:
            self._require_zero(node, witnesses)
        return witnesses is not None

    def _require_zero(self, node: Node, witnesses: tuple[_Witness, ...]) -> None:
        key = tuple((w.value, w.layout, w.like.shape, w.others) for w in witnesses)
        if witnesses and key not in self._required:
            self._required.add(key)
            holds = [self._or_masked_anyway(witness, self._is_zero(witness)) for witness in witnesses]
            if len(holds) > 1:
                holds = [cast(op.ReduceMin(cast(own, INT32), keepdims=0), op.Not(own).dtype) for own in holds]
            self._positions.require(reduce(op.Or, holds), _blaming(node))

    def _is_zero(self, witness: _Witness) -> Value:
        return self._positions.is_real(witness.layout, witness.like.shape) | op.Equal(cast(witness.value, FLOAT), 0)

    def _require_far_down(self, node: Node, witness: _Witness) -> None:
        scores, layout, _, others = witness
        if layout.token is None or layout.token[1:] != (1, 1):
            _refuse(node)
        bias = self.biases.of(scores)
        key = (bias.value if bias.is_complete else scores, layout, scores.shape, others)
        if key not in self._required:
            self._required.add(key)
            self._positions.require(self._or_masked_anyway(witness, self.biases.hides(scores, layout)), _blaming(node))

    def _or_masked_anyway(self, witness: _Witness, holds: Value) -> Value:
        return reduce(op.Or, [~self._positions.is_real(other, witness.like.shape) for other in witness.others], holds)

    def _require_real_picks(self, node: Node, layout: TokenLayout, empty_rows: TokenLayout | None) -> None:
        """A head may read some positions, such as the first, in calls where those are real."""
        x, y = node.inputs[0], node.outputs[0]
        picked = op.Expand(self._positions.is_real(layout, x.shape), self._positions.sizes.sizes(x.shape))
        holds = emit(node.op_type, [picked, *node.inputs[1:]], node.attrs)[0]
        if empty_rows:
            holds |= ~self._positions.is_real(empty_rows, y.shape)
        self._positions.require(holds, _blaming(node))


def leading_of_inputs(node: Node, labels: AxisLabels, leading: int) -> list[int | None]:
    """For each input, how many of its first axes are leading ones of the outputs; None if they lie elsewhere."""
    wanted = list(labels.outputs[0][:leading])
    counts: list[int | None] = [0] * len(node.inputs)
    for position, (x, own) in enumerate(zip(node.inputs, labels.inputs, strict=False)):
        axes = [axis for axis, label in enumerate(own or ()) if label in wanted]
        if any(x.shape[axis] != 1 for axis in axes):
            fits = list(own or ())[: len(axes)] == wanted[-len(axes) :]
            fits = fits and all(isinstance(size, int) for size in x.shape[len(axes) :])
            counts[position] = len(axes) if fits and (len(axes) == leading or node.kind not in PRODUCTS) else None
    return counts


def _label(labels: AxisLabels | None, position: int, place: Place) -> Hashable:
    own = labels.inputs[position] if labels and position < len(labels.inputs) else None
    return own[place.axis] if own else None


def _number(value: Value | None) -> float | None:
    value = value if value is None else behind(value, _MOVING)
    if value is not None and value.node is not None and value.node.kind == "ConstantOfShape":
        return float(value.node.attrs["value"].item()) if "value" in value.node.attrs else 0.0
    return None if value is None or value.data is None or value.data.size != 1 else float(value.data.item())


def _joined(a: Masked | None, b: Masked) -> Masked:
    if a is None:
        return b
    return Masked(a.is_wrong or b.is_wrong, b.zero if a.zero is None else a.zero, a.far_down or b.far_down)


def _blaming(node: Node) -> Origin:
    return node.blamed._replace(direction="padding")


def _refuse(node: Node) -> NoReturn:
    raise ModelError(printable(f"padding_mask cannot be used: {node.blamed} may let masked positions reach the others"))
