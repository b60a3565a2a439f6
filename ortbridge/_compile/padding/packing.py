"""Rebuilding a traced model so that it runs on packed real tokens wherever the proof allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from ..._ir import traits
from ..._ir.axis_labels import axis_labels
from ..._ir.builder import emit, op
from ..._ir.dims import contradict, describe
from ..._ir.graph import Graph, Node, Origin, Value, building, next_serial, ordered_nodes
from ..._ir.rewriting import alias, assume_shape, extract, inline, replay, rewrite
from ..._ir.size_sources import SizeSources, read_sizes_early
from ..._ir.tensors import keep_where, unsqueeze
from ..._model.protos import unknown_name
from ..._model.source import Source
from ..._tracing.tracer import function_body
from ..._tuning.selections import select_early
from ...errors import InputError, ModelError
from .positions import ORIGIN, Positions
from .proof import Proof, leading_of_inputs
from .stand_ins import needs_stand_in, with_stand_in

# These hide how they treat tokens until they are written out.
_WRITTEN_OUT = ("Attention", "RotaryEmbedding")


def token_inputs(source: Source, mask: str) -> list[str]:
    """The inputs whose first two axes are the mask's."""
    if not isinstance(mask, str) or mask not in source.inputs:
        raise ModelError(f"padding_mask: {unknown_name('input', str(mask), source.inputs)}")
    if len(source.inputs[mask].shape or ()) != 2:
        raise ModelError(
            f"padding_mask needs an input of shape [rows, tokens], not {describe(source.inputs[mask].shape)}"
        )
    declared = {
        item.name: [dim.dim_param or dim.dim_value or None for dim in item.type.tensor_type.shape.dim[:2]]
        for item in source.proto.graph.input
        if item.name in source.inputs and len(item.type.tensor_type.shape.dim) >= 2
    }
    axes = declared.pop(mask)
    stem = mask.removesuffix("attention_mask")
    usual = [stem + name for name in ("input_ids", "inputs_embeds", "hidden_states") if stem + name in declared]
    if usual:
        axes = declared[usual[0]]
    # Unnamed or fixed sizes may be equal by chance, as an encoder's and a decoder's lengths may.
    alike = [name for name in declared if declared[name] == axes and (isinstance(axes[1], str) or not usual)]
    if not (names := alike or usual or (list(declared) if len(declared) == 1 else [])):
        raise ModelError(f"padding_mask: no input is declared with the two axes of {mask!r}")
    return names


class Padding:
    """Made ahead of a trace, on `inputs` in place of the given ones; `skipped` then rebuilds what was traced."""

    def __init__(self, source: Source, mask: str, given: Mapping[str, Value]) -> None:
        self._mask, self._tokens = given[mask], [given[n] for n in token_inputs(source, mask) if n in given]
        names = [name for name in token_inputs(source, mask) if name in given]
        for name, x in zip(names, self._tokens, strict=True):
            if contradict(x.shape[:2], self._mask.shape):
                raise InputError(
                    f"with padding_mask, {name!r} must start with the mask's shape {describe(self._mask.shape)}, "
                    f"but has {describe(x.shape)}"
                )
        shapes = [x.shape[:2] for x in (*self._tokens, self._mask)]
        axes = tuple(min(sizes, key=lambda size: not isinstance(size, int)) for sizes in zip(*shapes, strict=True))
        with building(source.opsets, ORIGIN):
            # Read before the sizes are declared equal, after which nothing could tell them apart.
            sizes = [op.Shape(x, end=2) for x in self._tokens if x.shape[:2] != self._mask.shape]
            self._agreement = [op.Equal(size, op.Shape(self._mask)) for size in sizes]
            self.inputs = {name: alias(given[name], (*axes, *given[name].shape[2:])) for name in (mask, *names)}
        self._opsets, self._start, self.end = source.opsets, next_serial(), 0

    def skipped(self, values: Sequence[Value]) -> list[Value]:
        """The values, with masked positions skipped, and zero in whatever they read of the model's tensors."""
        later = ordered_nodes(values, after=self.end)
        read = [*values, *(value for node in later for value in node.operands)]
        traced = list(dict.fromkeys(x for x in read if x.node is not None and self._start < x.serial < self.end))
        inputs = [*self.inputs.values(), *self._agreement]
        with building(self._opsets):
            graph = read_sizes_early(rewrite(extract(inputs, traced, after=self._start), _plainer))
            if not any(node.rule for node in graph.all_nodes()):
                graph = select_early(graph)
            mapping = dict(zip(traced, inline(_Packer(graph, len(self.inputs)).result, inputs), strict=True))
        replay(later, mapping)
        return [mapping.get(value, value) for value in values]


def _plainer(node: Node) -> Sequence[Value] | None:
    if node.kind == "Concat":  # as with an empty cache
        filled = [x for x in node.inputs if x.type.shape is None or x.shape[node.attrs["axis"]] != 0]
        return filled if len(filled) == 1 else None
    return function_body(node) if node.kind in _WRITTEN_OUT and node.rule is None else None


class _Packer:
    """The graph takes the mask, the token inputs, and whether their sizes agree."""

    def __init__(self, graph: Graph, count: int) -> None:
        self._sizes = SizeSources(graph.inputs)
        self._positions = Positions(graph.inputs[0], self._sizes)
        self._proof = Proof(self._positions, graph.inputs[0], graph.inputs[1:count], self._unpacked)
        self._whole: dict[Value, Value] = {}
        self._packed: dict[Value, Value] = {}
        self._gathered: dict[tuple[Value, int], Value] = {}
        for agrees in graph.inputs[count:]:
            self._positions.require(agrees, Origin("padding_mask", "Shape", "padding"))
        for node in graph.nodes():
            with building(origin=node.origin):
                self._proof.visit(node)
                self._rebuild(node)
        with building(origin=ORIGIN):
            self.result = Graph(graph.inputs, [self._output(value) for value in graph.outputs])

    def _rebuild(self, node: Node) -> None:
        is_packed = node.outputs[0] in self._proof.leading
        if is_packed:
            self._packed.update(zip(node.outputs, self._on_packed(node), strict=True))
            if self._proof.is_only_packed(node.outputs[0]):
                return
        if any(x in self._whole or x in self._packed for x in node.inputs) or is_packed:
            inputs = [self._operand(node, position) for position in range(len(node.inputs))]
            self._whole.update(zip(node.outputs, node.copy(inputs).outputs, strict=True))
        self._sizes.note(self._whole.get(y, y) for y in node.outputs)

    def _operand(self, node: Node, position: int) -> Value:
        x, layouts = self._unpacked(node.inputs[position]), self._proof.kept_apart.get((node, position))
        if not layouts or not needs_stand_in(node, position, self._proof.biases):
            return x
        is_real = reduce(op.And, [self._positions.is_real(layout, x.shape) for layout in layouts])
        return assume_shape(with_stand_in(node, position, x, is_real), x.shape)

    def _unpacked(self, x: Value) -> Value:
        if x in self._packed and x not in self._whole:
            self._whole[x] = self._positions.unpacked(self._packed[x], self._proof.leading[x], x.shape)
        return self._whole.get(x, x)

    def _on_packed(self, node: Node) -> Sequence[Value]:
        y = node.outputs[0]
        leading = self._proof.leading[y]
        if node.kind in traits.RESHAPES:
            return [self._positions.reshaped(self._packed[node.inputs[0]], leading, y.shape[leading:])]
        labels = axis_labels(node)
        assert labels is not None
        counts = leading_of_inputs(node, labels, leading)
        inputs = [
            self._rows(x, n, y, leading) if n else self._unpacked(x) for x, n in zip(node.inputs, counts, strict=True)
        ]
        return emit(node.op_type, inputs, node.attrs, len(node.outputs), node.domain)

    def _rows(self, x: Value, count: int, y: Value, leading: int) -> Value:
        """An operand whose first `count` axes broadcast to the `leading` ones of `y`, packed."""
        if self._proof.leading.get(x) == count == leading and x.shape[:count] == y.shape[:count]:
            return self._packed[x]
        if (x, leading) not in self._gathered:
            whole = unsqueeze(self._unpacked(x), range(leading - count))
            if whole.shape[:leading] != y.shape[:leading]:
                whole = op.Expand(whole, [*self._sizes.sizes(y.shape[:leading]), *x.shape[count:]])
            self._gathered[x, leading] = self._positions.packed(whole, leading)
        return self._gathered[x, leading]

    def _output(self, y: Value) -> Value:
        if y in self._packed:
            return self._positions.checked(self._positions.unpacked(self._packed[y], self._proof.leading[y], y.shape))
        whole = self._whole.get(y, y)
        if real := [self._positions.is_real(layout, y.shape) for layout in self._proof.masked.get(y, ())]:
            is_real = reduce(op.And, real)
            whole = whole & is_real if whole.dtype == is_real.dtype else keep_where(is_real, whole)
        return self._positions.checked(whole) if y in self._whole else whole
