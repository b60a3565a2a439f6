"""A fresh last layer."""

from __future__ import annotations

import math
from collections import defaultdict
from numbers import Integral
from typing import Any

import numpy as np
from onnx import NodeProto, inliner

from .._ir.axes import Place
from .._ir.dims import is_static, static_size
from .._ir.traits import CASTS, SHAPE_READERS, UNARY, VIEWS
from .._ir.types import FLOATS, numpy_dtype
from .._model.draft import Draft
from .._model.protos import constants_in, domain_of, label, reads, unknown_name
from .._model.roles.by_name import adapter_factor
from .._model.source import Source
from ..errors import InputError, ModelError
from .head_outputs import place_after
from .observing import Observed, refusal
from .settling import settled

_LAYERS = ("Gemm", "MatMul", "Conv", "FusedGemm", "FusedConv")
# What may follow the last layer: none of these depends on how many outputs that has.
_AFTERWARDS = (
    UNARY
    | VIEWS
    | CASTS
    | {"Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "Transpose", "Dropout", "LpNormalization"}
    | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "Resize", "Upsample"}
)
_WITH_A_NUMBER = ("Add", "Sub", "Mul", "Div")
# The input that holds the sizes of the result.
_SIZED = {"Reshape": 1, "Resize": 3}


def with_head(source: Source, size: int, output: str | None, random_state: Any) -> Source:
    if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
        raise InputError(f"the size of a head must be a whole number of 1 or more, not {size!r}")
    if output is not None and output not in source.output_names:
        raise ModelError(unknown_name("output", output, source.output_names))
    random, draft = generator(random_state), Draft(source)
    names = source.output_names if output is None else [output]
    while called := _Tail(draft).calls_before(names):
        draft = Draft(_inlined(draft, called))
    tail = _Tail(draft)
    layer = tail.only_layer(names)
    tail.renew(layer, int(size), random)
    return settled(draft, source, reshaped=layer.output, run=True)


def generator(random_state: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(random_state.randint(2**31) if hasattr(random_state, "randint") else random_state)
    except (TypeError, ValueError) as error:
        raise InputError(f"random_state must be None, a whole number or a generator, not {random_state!r}") from error


def _inlined(draft: Draft, called: NodeProto) -> Source:
    draft.proto = inliner.inline_selected_functions(draft.proto, [(called.domain, called.op_type)])
    if any((f.domain, f.name) == (called.domain, called.op_type) for f in draft.proto.functions):
        raise refusal(called, "holds the last layer, in a function that cannot be inlined")
    return draft.finish()


class _Tail:
    """The end of the main graph."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._types = draft, Observed(draft).tensors
        self._writers = {name: node for node in draft.graph.node for name in node.output if name}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._varying = {item.name for item in draft.graph.input} - {t.name for t in draft.graph.initializer}
        for node in draft.graph.node:
            for name in reads(node):
                self._readers[name].append(node)
            if node.op_type not in SHAPE_READERS and not self._varying.isdisjoint(reads(node)):
                self._varying.update(node.output)

    def calls_before(self, outputs: list[str]) -> NodeProto | None:
        functions = {(function.domain, function.name) for function in self._draft.proto.functions}
        ends = map(self._end, outputs)
        return next((node for node in ends if node and (node.domain, node.op_type) in functions), None)

    def only_layer(self, outputs: list[str]) -> NodeProto:
        ends = {name: self._end(name) for name in outputs}
        layers = {id(node): node for node in ends.values() if node and self._is_layer(node)}
        if len(layers) > 1:
            raise ModelError(f"the model has several last layers; choose one with output=, among {outputs}")
        if layers:
            return next(iter(layers.values()))
        name, end = next(iter(ends.items()))
        if end is None:
            raise ModelError(f"the output {name!r} is not computed by any layer")
        is_quantised = "Quantize" in end.op_type or end.op_type.startswith(("QLinear", "QGemm", "MatMulNBits"))
        advice = "call with_float_weights() first" if is_quantised else "add a head to the model with then()"
        if any(map(adapter_factor, constants_in(self._draft.graph))):
            advice = f"call merge_lora() first if it belongs to an adapter, or {advice}"
        raise refusal(end, f"makes the output {name!r}, and is not a Gemm, MatMul or Conv with a weight; {advice}")

    def _end(self, name: str) -> NodeProto | None:
        """The last node before this tensor that is neither a bias nor may follow a head."""
        while (node := self._writers.get(name)) is not None:
            moving = [operand for operand in node.input if operand in self._varying]
            if len(moving) != 1 or not (self._may_follow(node) or self._is_bias(node) or node.op_type == "ZipMap"):
                return node
            (name,) = moving
        return None

    def _is_layer(self, node: NodeProto) -> bool:
        return node.op_type in _LAYERS and node.input[0] in self._varying and node.input[1] not in self._varying

    def _is_bias(self, node: NodeProto) -> bool:
        before = [self._writers.get(name) for name in node.input if name in self._varying]
        return node.op_type == "Add" and len(before) == 1 and before[0] is not None and self._is_layer(before[0])

    def _may_follow(self, node: NodeProto) -> bool:
        if node.op_type in _WITH_A_NUMBER:
            return any(n not in self._varying and static_size(self._types[n].shape) == 1 for n in node.input)
        return node.op_type in _AFTERWARDS and not domain_of(node)

    def renew(self, layer: NodeProto, size: int, random: np.random.Generator) -> None:
        """Draw the weight and the bias as torch does for a new layer."""
        attrs, shape = {a.name: a.i for a in layer.attribute}, self._types[layer.input[1]].shape
        is_conv = layer.op_type.endswith("Conv")
        if shape is None or not is_static(shape) or (len(shape) != 2 and not is_conv):
            raise refusal(layer, "has a weight that is not a matrix")
        if attrs.get("group", 1) != 1:
            raise refusal(layer, "is a grouped convolution, whose number of outputs is tied to its groups")
        sizes: list[Any] = list(shape)
        axis = 0 if is_conv or attrs.get("transB") else 1
        old, sizes[axis] = sizes[axis], size
        slots = [(layer, 1, sizes, "weight")]
        if len(layer.input) > 2 and layer.input[2]:
            slots.append((layer, 2, [size], "bias"))
        following, rank = list(layer.output), len(self._types[layer.output[0]].shape or ())
        places: dict[str, Place | None] = {following[0]: Place(1 if is_conv else rank - 1)}
        for name in following:
            for node in self._readers[name]:
                if self._is_bias(node):
                    index = 1 - list(node.input).index(name)
                    slots.append((node, index, [size, *[1] * (len(sizes) - 2)], "bias"))
                elif node.op_type in SHAPE_READERS:
                    continue
                elif not self._may_follow(node):
                    raise refusal(node, f"follows the last layer, {label(layer)!r}, and depends on its {old} outputs")
                if (place := places.get(name)) is not None and self._is_before_a_shape(node):
                    places[node.output[0]] = self._follow(node, name, place, old, size)
                following += [made for made in node.output if made and made not in following]
        bound = 1 / math.sqrt(max(math.prod(sizes) // size, 1))
        for node, index, new_shape, part in slots:
            dtype = self._types[node.input[index]].dtype
            if dtype not in FLOATS:
                raise refusal(layer, "has weights that are not floats; call with_float_weights() first")
            self._store(node, index, random.uniform(-bound, bound, new_shape).astype(numpy_dtype(dtype)), part)

    def _is_before_a_shape(self, node: NodeProto) -> bool:
        """Whether it or a later node takes sizes, where an exporter may have written the number of outputs."""
        return node.op_type in _SIZED or any(map(self._is_before_a_shape, self._readers[node.output[0]]))

    def _follow(self, node: NodeProto, name: str, place: Place, old: int, size: int) -> Place | None:
        """Where the layer's outputs lie after `node`, which is given their new number if it takes sizes."""
        tensor = constants_in(self._draft.graph).get(node.input[-1]) if node.op_type.startswith("Reduce") else None
        shapes = (self._types[name].shape, self._types[node.output[0]].shape)
        found = place_after(node, place, old, *shapes, [] if tensor is None else self._draft.read(tensor).tolist())
        if found is not None and len(node.input) - 1 == _SIZED.get(node.op_type) and node.input[-1]:
            rank = len(shapes[1] or ())
            axes = [axis % rank for item in node.attribute if item.name == "axes" for axis in item.ints] or range(rank)
            if found.axis in axes and not self._resize(node, len(node.input) - 1, axes.index(found.axis), old, size):
                raise refusal(node, f"follows the last layer, and has its {old} outputs in a computed shape")
        return found

    def _resize(self, node: NodeProto, index: int, position: int, old: int, size: int) -> bool:
        """Change the size at a position of a shape. Returns whether that size now follows the number of outputs."""
        name, constants = node.input[index], constants_in(self._draft.graph)
        if name in constants:
            sizes = self._draft.read(constants[name]).copy()
            if sizes.flat[position] > 0:
                sizes.flat[position] = sizes.flat[position] // old * size
                self._store(node, index, sizes, "shape")
            return True
        maker = self._writers.get(name)
        if maker is not None and maker.op_type in ("Cast", "Concat", "Identity", "Unsqueeze"):
            for operand, part in enumerate(maker.input if maker.op_type == "Concat" else maker.input[:1]):
                if position < (length := static_size(self._types[part].shape) or 0):
                    is_own = len(self._readers[name]) == 1
                    return self._resize(maker, operand, position, old, size) if is_own else self._reads_sizes(part)
                position -= length
        return self._reads_sizes(name)

    def _reads_sizes(self, name: str) -> bool:
        maker = self._writers.get(name)
        return maker is not None and (maker.op_type in SHAPE_READERS or any(map(self._reads_sizes, maker.input)))

    def _store(self, node: NodeProto, index: int, array: np.ndarray, part: str) -> None:
        """In the old tensor's place and under its name, unless other nodes share that."""
        draft, name = self._draft, node.input[index]
        constants = constants_in(draft.graph)
        is_result = any(item.name == name for item in draft.graph.output)
        if name in constants and len(self._readers[name]) == 1 and not is_result:
            draft.put(constants[name], array)
        else:
            node.input[index] = draft.add_tensor(f"head.{part}", array)
            draft.drop_unread([name])
