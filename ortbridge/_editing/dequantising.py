"""A quantised model as a float one.

Quantised operators first become float ones between DequantizeLinear and QuantizeLinear nodes. Then each
DequantizeLinear gives way to the real numbers behind its input: a float weight, or what was rounded.
"""

from __future__ import annotations

import warnings
from collections import ChainMap, defaultdict
from collections.abc import Iterator

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto

from .._ir.traits import COPYING
from .._ir.types import numpy_dtype, onnx_dtype
from .._model.draft import Draft, Scope, remove
from .._model.protos import constants_in, names_in, opset_of, printable, reads, scopes, subgraphs, tensors
from .._model.source import Source
from .observing import all_nodes, refusal
from .quantised_operators import LOWERINGS, Lowering, dequantised, float_name, lower_integer_product
from .settling import settled

# Quantisers run these on the integers, whose scale they leave as it is.
_KEEP_THE_SCALE = COPYING | {"Gather", "GatherElements", "MaxPool", "Resize", "DepthToSpace", "SpaceToDepth"}
# What these give is bounded already.
_BOUNDED = ("Relu", "Clip", "Sigmoid", "Softmax", "HardSigmoid", "Tanh", "Constant", "DequantizeLinear")
_UNKNOWN = ("MatMulBnb4", "MatMulFpQ4", "QMoE", "QEmbedLayerNormalization", "QLinear", "QOrdered")


def with_float_weights(source: Source) -> Source:
    draft = Draft(source)
    before = {name for _, node in all_nodes(draft.proto) for name in reads(node)}
    for level in _levels(draft):
        level.lower_operators()
    for level in _levels(draft):
        level.remove_rounding()
    draft.drop_unread(before | (names_in(draft.proto) - names_in(source.proto)))
    if left := [tensor.name for tensor in tensors(draft.proto) if _looks_quantised(tensor, draft)]:
        message = f"{len(left)} integer tensor(s), such as {left[0]!r}, are read by no quantisation operator"
        warnings.warn(printable(f"{message}; they stay as they are, and cannot train"), stacklevel=3)
    return settled(draft, source)


def _looks_quantised(tensor: TensorProto, draft: Draft) -> bool:
    """A matrix of small integers that is not a mask."""
    is_small = tensor.data_type in (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4)
    return is_small and len(tensor.dims) > 1 and len(np.unique(draft.read(tensor).astype(np.int16))) > 2


def _levels(draft: Draft) -> Iterator[_Level]:
    """Each scope, before those inside it."""
    draft.sort_nodes()
    pending = [_Level(draft, root, None) for root in (draft.graph, *draft.proto.functions)]
    for level in pending:
        inner = [graph for node in level.scope.node for graph in subgraphs(node)]
        yield level
        pending += [_Level(draft, graph, level) for graph in inner]


class _Level:
    """One graph or function, and what it sees of those around it."""

    def __init__(self, draft: Draft, scope: Scope, outer: _Level | None) -> None:
        self._draft, self.scope = draft, scope
        own = constants_in(scope)
        writers = {name: node for node in scope.node for name in node.output if name}
        self._stored: ChainMap[str, TensorProto] = outer._stored.new_child(own) if outer else ChainMap(own)
        self._writers: ChainMap[str, NodeProto] = outer._writers.new_child(writers) if outer else ChainMap(writers)
        self._outer = outer
        self._real: ChainMap[tuple[str, ...], str] = outer._real.new_child() if outer else ChainMap()

    def _value(self, name: str) -> np.ndarray | None:
        return self._draft.read(self._stored[name]) if name in self._stored else None

    def lower_operators(self) -> None:
        readers, replaced = defaultdict(list), []
        for node in self.scope.node:
            for name in reads(node):
                readers[name].append(node)
        for node in list(self.scope.node):
            if node.op_type in (*LOWERINGS, "MatMulInteger", "ConvInteger"):
                lowering = Lowering(self._draft, self.scope, node, self._value, opset_of(self._draft.proto))
                if node.op_type in LOWERINGS:
                    LOWERINGS[node.op_type](lowering)
                else:
                    lower_integer_product(lowering, self._writers, readers)
                replaced += lowering.replaced
            elif node.op_type.startswith(_UNKNOWN):
                raise refusal(node, "is quantised in a way that ortbridge cannot undo")
        remove(self.scope.node, replaced)

    def remove_rounding(self) -> None:
        results, reals, gone = {getattr(item, "name", item) for item in self.scope.output}, {}, []
        for node in [node for node in self.scope.node if node.op_type == "DequantizeLinear"]:
            if (real := self._behind(node.input[0], node, _attribute(node, "axis", 1))) is not None:
                gone.append(node)
                if node.output[0] in results:
                    self._draft.add_node("Identity", [real], node.output, self.scope)
                else:
                    reals[node.output[0]] = real
        remove(self.scope.node, gone)
        remove(self.scope.value_info, [item for item in self.scope.value_info if item.name in reals])
        for node in (node for scope in scopes(self.scope) for node in scope.node):
            for index, name in enumerate(node.input):
                while name in reals:
                    name = node.input[index] = reals[name]

    def _behind(self, name: str, reader: NodeProto, axis: int) -> str | None:
        """The real numbers that `reader` would make of these integers; None if they come from outside."""
        key = (name, *reader.input[1:], str(axis))
        if key not in self._real:
            if (real := self._find(name, reader, axis)) is None:
                return None
            self._home(name)._real[key] = real
        return self._real[key]

    def _home(self, name: str) -> _Level:
        """Branches that read one weight must go on sharing it."""
        is_outside = name in self._stored and name not in self._stored.maps[0]
        return self._outer._home(name) if self._outer and is_outside else self

    def _find(self, name: str, reader: NodeProto, axis: int) -> str | None:
        draft, writer = self._draft, self._writers.get(name)
        scale, zero = [*map(self._value, reader.input[1:]), None][:2]
        if (steps := self._value(name)) is not None:
            if scale is None or (zero is None and any(reader.input[2:])):
                raise refusal(reader, f"has a computed scale or zero point, so {name!r} has no float form")
            array = dequantised(steps, scale, zero, axis, _attribute(reader, "block_size", 0))
            array = array.astype(
                numpy_dtype(_attribute(reader, "output_dtype", 0) or onnx_dtype(array.dtype)), copy=False
            )
            return draft.add_tensor(float_name(name), array, self._home(name).scope)
        if writer is None:
            return None
        if writer.op_type == "DynamicQuantizeLinear":
            return writer.input[0] if writer.output[1] == reader.input[1] else None
        if writer.op_type == "QuantizeLinear":
            own_scale, own_zero = [*map(self._value, writer.input[1:]), None][:2]
            is_undone = writer.input[1:] == reader.input[1:] or (
                scale is not None and np.array_equal(own_scale, scale) and np.array_equal(own_zero, zero)  # type: ignore[arg-type]
            )
            return self._bounded(writer.input[0], own_scale, own_zero) if is_undone else None
        is_per_axis = scale is not None and scale.size > 1
        if writer.op_type not in _KEEP_THE_SCALE:
            return None
        if is_per_axis and not (writer.op_type == "Gather" and axis == -1 and not _attribute(writer, "axis", 0)):
            return None
        if (real := self._behind(writer.input[0], reader, axis)) is None:
            return None
        copy = self.scope.node.add()
        copy.CopyFrom(writer)
        copy.input[0], copy.output[:] = real, [made and draft.names.claim(float_name(made)) for made in writer.output]
        copy.name = writer.name and draft.node_names.claim(writer.name)
        return copy.output[list(writer.output).index(name)]

    def _bounded(self, name: str, scale: np.ndarray | None, zero: np.ndarray | None) -> str:
        """Quantisers drop a Relu or a Clip whose work the range of the integers does, so it has to come back."""
        writer = self._writers.get(name)
        while writer is not None and writer.op_type in (*_KEEP_THE_SCALE, "AveragePool", "GlobalAveragePool"):
            writer = self._writers.get(writer.input[0])
        zero = np.array(0, np.uint8) if zero is None else zero
        if writer is None or scale is None or scale.size > 1 or "int" not in zero.dtype.name:
            return name
        if writer.op_type in _BOUNDED:
            return name
        limits, step, origin = ml_dtypes.iinfo(zero.dtype), scale.item(), int(zero.item())
        low, width = (limits.min - origin) * step, (limits.max - limits.min) * step
        # A range that was measured is never a whole number wide.
        is_clip = round(width) >= 1 and abs(width - round(width)) < 1e-5 * width
        if low != 0 and not is_clip:
            return name
        draft, result = self._draft, self._draft.names.claim(f"{name}/bounded")
        if not is_clip:
            draft.add_node("Relu", [name], [result], self.scope)
            return result
        # The zero point was rounded, which moved the range by up to half a step.
        round_numbers = [round(low * parts) / parts for parts in (1, 2, 4, 10)]
        low = next((near for near in round_numbers if abs(near - low) < 0.51 * step), low)
        bounds = {"min": low, "max": low + round(width)}
        if opset_of(draft.proto) < 11:
            draft.add_node("Clip", [name], [result], self.scope, **bounds)
        else:
            stored = [
                draft.add_tensor(f"{result}/{key}", np.array(v, scale.dtype), self.scope) for key, v in bounds.items()
            ]
            draft.add_node("Clip", [name, *stored], [result], self.scope)
        return result


def _attribute(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
