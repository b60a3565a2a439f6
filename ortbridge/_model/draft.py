"""A model while it is being edited."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from .._ir.types import INT64, STRING, onnx_dtype
from .._ir.writing import Names
from .protos import in_running_order, names_in, reads, scopes, tensors
from .reading import is_external, read_tensor
from .source import BULKY_BYTES, Source
from .stored import Stored, catalogue
from .streaming import raw_bytes

Scope = GraphProto | FunctionProto


class Draft:
    """A copy of a source's proto, to be changed at will. `finish` makes a source of it again.

    Large tensors are shared, not copied. Each is external data at a location that starts with "#", which is
    ONNX's way to say "in memory": such a tensor may be moved and copied, and ONNX's checker takes it.
    """

    def __init__(self, source: Source) -> None:
        copy = source.updated({})
        self.proto: ModelProto = copy.proto
        self.has_side_file = source.has_side_file
        self.arrays: dict[str, np.ndarray] = {}
        self.names = Names(names_in(self.proto) | source.stored.keys())
        self.node_names = Names(node.name for scope in scopes(self.proto) for node in scope.node)
        for tensor, array in copy.bulk():
            self.put(tensor, array)

    @property
    def graph(self) -> GraphProto:
        return self.proto.graph

    def stored(self) -> dict[str, Stored]:
        """As `Source.stored`, of the draft as it is now."""
        return catalogue(self.proto)

    def read(self, tensor: TensorProto) -> np.ndarray:
        return self.arrays[tensor.external_data[0].value] if is_external(tensor) else read_tensor(tensor)

    def put(self, tensor: TensorProto, array: np.ndarray) -> None:
        """Make a tensor hold `array`, of any type and shape. The array must never change afterwards."""
        for field in ("float_data", "double_data", "int32_data", "int64_data", "uint64_data", "string_data"):
            tensor.ClearField(field)
        for field in ("raw_data", "data_location", "external_data"):
            tensor.ClearField(field)
        tensor.data_type, tensor.dims[:] = onnx_dtype(array.dtype), array.shape
        if tensor.data_type == STRING:
            tensor.string_data.extend(numpy_helper.from_array(array).string_data)
        elif array.nbytes < BULKY_BYTES or (
            tensor.data_type == INT64 and array.ndim == 1
        ):  # shape inference reads those
            tensor.raw_data = bytes(raw_bytes(array))
        else:
            self.arrays[f"#{id(array)}"] = array
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=f"#{id(array)}")

    def add_tensor(self, name: str, array: np.ndarray, scope: Scope | None = None) -> str:
        """Store `array` in the main graph or in `scope`, under the first free name like `name`. Returns that."""
        name, scope = self.names.claim(name), self.graph if scope is None else scope
        if scope is self.graph or (isinstance(scope, GraphProto) and self.proto.ir_version >= 4):
            self.put(scope.initializer.add(name=name), array)
            if self.proto.ir_version < 4:
                self.graph.input.append(helper.make_tensor_value_info(name, onnx_dtype(array.dtype), array.shape))
        else:
            value = scope.node.add(op_type="Constant", output=[name]).attribute.add(name="value")
            value.type = value.TENSOR
            self.put(value.t, array)
        return name

    def add_node(
        self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], scope: Scope | None = None, **attrs: Any
    ) -> NodeProto:
        """Append a node to the main graph or to `scope`; `finish` moves it to its place."""
        node = (self.graph if scope is None else scope).node.add()
        node.CopyFrom(
            helper.make_node(op_type, inputs, outputs, self.node_names.claim(f"{outputs[0]}/{op_type}"), **attrs)
        )
        return node

    def drop_unread(self, names: Iterable[str]) -> None:
        """Remove these tensors where nothing reads them any more, and in turn whatever only they needed."""
        doubtful = set(names)
        for scope in reversed(list(scopes(self.proto))):
            needed = {getattr(item, "name", item) for item in scope.output}
            unread = []
            for node in reversed(in_running_order(scope.node)):
                if needed.isdisjoint(node.output) and not doubtful.isdisjoint(node.output):
                    doubtful |= reads(node) | set(filter(None, node.output))
                    unread.append(node)
                else:
                    needed |= reads(node)
            gone = {name for node in unread for name in node.output}
            remove(scope.node, unread)
            if isinstance(scope, GraphProto):
                stored = {t.name for t in scope.initializer} | {t.values.name for t in scope.sparse_initializer}
                gone |= (stored & doubtful) - needed
                remove(scope.sparse_initializer, [t for t in scope.sparse_initializer if t.values.name in gone])
                remove(
                    scope.quantization_annotation, [a for a in scope.quantization_annotation if a.tensor_name in gone]
                )
                for items in (scope.initializer, scope.input):
                    remove(items, [item for item in items if item.name in gone])
            remove(scope.value_info, [item for item in scope.value_info if item.name in gone])

    def sort_nodes(self) -> None:
        """Put each node after its inputs, as ONNX requires. Nodes that are in order stay as they are."""
        for scope in list(scopes(self.proto)):
            _sort(scope)

    def finish(self) -> Source:
        """The model as it is now. The draft can be changed further."""
        self.sort_nodes()
        proto = ModelProto.FromString(self.proto.SerializeToString())
        bulk = []
        for tensor in tensors(proto):
            if is_external(tensor) or len(tensor.raw_data) >= BULKY_BYTES:
                bulk.append((tensor, self.read(tensor)))
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
                tensor.raw_data = b""
        return Source.of_parts(proto, bulk, self.has_side_file)


def remove(items: Any, unwanted: Iterable[Any]) -> None:
    """Take messages out of a repeated field, by identity. The others stay the objects that they are."""
    unwanted = list(unwanted)
    identities = set(map(id, unwanted))
    for index in reversed([index for index, item in enumerate(items) if id(item) in identities]):
        del items[index]


def _sort(scope: Scope) -> None:
    """An appended node goes just before its first reader, so the others keep their order."""
    nodes = list(scope.node)
    in_running_order(nodes)  # refuses a cycle
    writers = {name: node for node in nodes for name in node.output if name}
    places: dict[int, int] = {}
    for root in nodes:
        pending = [root]
        while pending:
            needed = [writers[n] for n in sorted(reads(pending[-1])) if n in writers and id(writers[n]) not in places]
            if needed:
                pending += reversed(needed)
            else:
                places.setdefault(id(pending.pop()), len(places))
    if any(places[id(node)] != index for index, node in enumerate(nodes)):
        scope.node.sort(key=lambda node: places[id(node)])
