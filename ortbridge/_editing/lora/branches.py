"""An adapter's nodes: adding them beside a layer, and taking them out again.

The nodes and the names of the two factors are all that records an adapter, so it survives saving and other edits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ..._ir.types import numpy_dtype
from ..._ir.writing import Names
from ..._model.draft import Draft, Scope, remove
from ..._model.protos import names_in, printable, scopes
from ..._model.roles.by_name import adapter_factor, is_adapter_dropout
from ..._model.uses import FlatNode, Uses
from ...errors import ModelError
from .layers import CONVOLUTION, EMBEDDING, Layer, Site, attribute, index_of

A, B = ".lora_A.weight", ".lora_B.weight"

_WITHIN_A_BRANCH = ("MatMul", "Conv", "Gather", "Mul", "Cast", "Transpose", "Reshape", "Flatten")
# The positions of the scale of the result, where that is an integer too. Its zero point follows.
_RESULT_SCALES = {"QLinearMatMul": 6, "QLinearConv": 6, "QGemm": 7}


@dataclass(frozen=True, eq=False)
class Adapter:
    """It adds scale · x·a·b. `a` is [inputs, rank] and `b` is [rank, outputs], or both are a convolution's kernels."""

    path: str
    a: np.ndarray
    b: np.ndarray
    scale: float = 1.0
    dropout: float = 0.0
    joints: tuple[tuple[Scope, str], ...] = ()  # the tensors that it was found added to
    is_placeholder: bool = False  # an input of a base model, until the runtime is given an adapter
    is_renamed: bool = False  # joining models found its name taken
    base: np.ndarray | None = None  # the layer's weight, in torch's shape, where a file brings that along

    @property
    def rank(self) -> int:
        return self.a.shape[1 if self.a.ndim == 2 else 0]

    def change(self) -> np.ndarray:
        """What it adds to the layer's weight, in the layer's shape."""
        a, b = (factor.astype(np.promote_types(factor.dtype, np.float32)) for factor in (self.a, self.b))
        return self.scale * (a @ b if a.ndim == 2 else np.tensordot(b.reshape(b.shape[:2]), a, 1))


class Attachment(NamedTuple):
    adapter: Adapter
    layer: Layer
    columns: range | None = None  # if it adapts one part of a packed layer


def factor_shapes(layer: Layer, columns: range | None, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if layer.kind == CONVOLUTION:
        outputs, *rest = layer.shape
        return (rank, *rest), (outputs, rank, *[1] * len(rest[1:]))
    return (layer.shape[0], rank), (rank, layer.shape[1] if columns is None else len(columns))


def attach(draft: Draft, adapters: Iterable[Attachment]) -> None:
    branches: dict[Layer, list[_Branch]] = defaultdict(list)
    for placed in adapters:
        branches[placed.layer].append(_Branch(draft, placed))
    for layer, own in branches.items():
        for site in layer.sites:
            _join(draft, site, [branch.at(site) for branch in own], layer.path)


class _Branch:
    """An adapter's tensors, and the nodes that apply them at each site of its layer."""

    def __init__(self, draft: Draft, placed: Attachment) -> None:
        self._draft, (self._adapter, self._layer, self._columns) = draft, placed
        self._dtype, path = numpy_dtype(placed.layer.sites[0].dtype), placed.adapter.path
        self._a, self._b = self._factor(path + A, placed.adapter.a), self._factor(path + B, placed.adapter.b)

    def _factor(self, name: str, array: np.ndarray) -> str:
        with np.errstate(over="ignore"):
            array = np.array(array, self._dtype, order="C")
        if not np.isfinite(array).all():
            raise ModelError(printable(f"the adapter's {name!r} holds values that are not finite in {array.dtype}"))
        tensor = self._draft.add_tensor(name, array)
        if tensor != name:
            raise ModelError(printable(f"the model already has a tensor {name!r}"))
        if self._adapter.is_placeholder:
            shape: list[Any] = list(array.shape)
            rank_axis = int((array.ndim == 2) == name.endswith(A))
            shape[rank_axis] = f"{self._adapter.path}.lora_rank"
            self._draft.graph.input.append(helper.make_tensor_value_info(name, self._layer.sites[0].dtype, shape))
        return name

    def _constant(self, ending: str, array: np.ndarray) -> str:
        return self._draft.add_tensor(self._adapter.path + ending, array)

    def at(self, site: Site) -> str:
        """The name of what it adds there."""

        def node(op_type: str, *inputs: str, **attrs: Any) -> str:
            return _add(self._draft, site, self._adapter.path, op_type, *inputs, **attrs)

        def scaled(x: str) -> str:
            scale = self._adapter.scale
            return x if scale == 1 else node("Mul", x, self._constant(".lora_scaling", np.array(scale, self._dtype)))

        a, b = self._a, self._b
        if self._columns is not None:
            pads = np.array([0, self._columns.start, 0, site.shape[1] - self._columns.stop])
            b = node("Pad", b, self._constant(".lora_columns", pads))
        if site.writer is None and site.kind == CONVOLUTION:
            change = node("MatMul", node("Flatten", b), node("Flatten", scaled(a)))
            return node("Reshape", change, self._constant(".lora_shape", np.array(site.shape)))
        if site.writer is None:
            change = node("MatMul", scaled(a), b)
            return node("Transpose", change) if attribute(site.node, "transB") else change
        if site.kind == EMBEDDING:
            return node("MatMul", scaled(node("Gather", a, site.node.proto.input[1])), b)
        x = site.reader.proto.input[0]
        if site.node.op_type in _RESULT_SCALES:
            x = node("DequantizeLinear", *site.node.proto.input[:3])
        if self._adapter.dropout:
            x = node("Dropout", x, self._constant(".lora_dropout", np.array(self._adapter.dropout, np.float32)))
        if site.kind == CONVOLUTION:
            window = {item.name: helper.get_attribute_value(item) for item in site.node.proto.attribute}
            window.pop("channels_last", None)
            return node("Conv", scaled(node("Conv", x, a, **window)), b)
        return node(
            "MatMul", scaled(node("MatMul", node("Transpose", x) if attribute(site.node, "transA") else x, a)), b
        )


def _add(draft: Draft, site: Site, path: str, op_type: str, *inputs: str, into: str = "", **attrs: Any) -> str:
    output = into or draft.names.claim(f"{path}/lora/{op_type}")
    node = draft.add_node(op_type, inputs, [output], site.node.scope, **attrs)
    node.name = draft.node_names.claim(f"/{path}/lora/{op_type}")
    return output


def _join(draft: Draft, site: Site, changes: list[str], path: str) -> None:
    def total(base: str, into: str = "") -> str:
        for change in changes:
            base = _add(draft, site, path, "Add", base, change, into=into if change == changes[-1] else "")
        return base

    if site.writer is None:
        site.node.proto.input[site.index] = total(site.node.proto.input[site.index])
        return
    writer = site.writer.proto
    result, writer.output[0] = writer.output[0], draft.names.claim(f"{path}/lora/base")
    if grid := _result_grid(writer):
        numbers = _add(draft, site, path, "DequantizeLinear", writer.output[0], *grid)
        _add(draft, site, path, "QuantizeLinear", total(numbers), *grid, into=result)
    else:
        total(writer.output[0], result)


def _result_grid(node: NodeProto) -> list[str]:
    start = _RESULT_SCALES.get(node.op_type, len(node.input))
    return list(filter(None, node.input[start : start + 2]))


def detach(draft: Draft) -> list[Adapter]:
    """Take every adapter out. The graph is then as it was before they came, with the same names."""
    graph = index_of(draft)
    followed = {name: _follow(draft, graph, name) for name in graph.tensors if adapter_factor(name) == "A"}
    # Each sum, with the position of the operand that is not the adapter's.
    sums = {add.output[0]: (add, index) for _, _, ends in followed.values() for add, index in ends}
    onward = {add.input[index]: add for add, index in sums.values()}
    joints, gone, unread = {}, [], list[str]()
    for add, index in sums.values():
        if add.input[index] in sums:
            continue
        chain = [add]
        while chain[-1].output[0] in onward:
            chain.append(onward[chain[-1].output[0]])
        unread += [name for node in chain for name in node.proto.input]
        nodes, joint = _bypass(graph, chain, index)
        joints.update(dict.fromkeys((node.output[0] for node in chain), (add.scope, joint)))
        gone += nodes
    inputs = {item.name for item in draft.graph.input}
    adapters = []
    for name, (scale, dropout, ends) in followed.items():
        path, _, number = name.rpartition(A)
        a, b = (draft.read(graph.tensors[path + factor + number]) for factor in (A, B))
        where = tuple(joints[add.output[0]] for add, _ in ends)
        is_placeholder = name in inputs and not (a.any() or b.any())
        adapters.append(Adapter(path, a, b, scale, dropout, where, is_placeholder, bool(number)))
    for scope in {id(node.scope): node.scope for node in gone}.values():
        remove(scope.node, [node.proto for node in gone])
    draft.drop_unread(unread)
    draft.names = Names(names_in(draft.proto) | draft.stored().keys())  # theirs are free again
    draft.node_names = Names(node.name for scope in scopes(draft.proto) for node in scope.node)
    return adapters


def _follow(draft: Draft, graph: Uses, name: str) -> tuple[float, float, list[tuple[FlatNode, int]]]:
    """From the name of an adapter's first factor: its scale and rate of dropout, and the sums in which it ends."""
    path, _, number = name.rpartition(A)
    fault = ModelError(
        printable(f"the nodes of the adapter {path!r} have been changed, so it cannot be taken out; ")
        + "merge or save it before an edit that restates them, such as astype()"
    )
    scale, dropout, ends = 1.0, 0.0, []
    for node, index in graph.readers.get(name, ()):
        scale = 1.0
        before = graph.origin(node.input[0])[1]
        if before is not None and before.op_type == "Dropout" and any(map(is_adapter_dropout, before.input[1:2])):
            dropout = float(f"{float(draft.read(graph.tensors[before.input[1]])):.6g}")
        while node.op_type != "Add":
            readers = graph.readers.get(node.output[0], [])
            if node.op_type not in _WITHIN_A_BRANCH or len(readers) != 1:
                raise fault
            if node.op_type == "Mul":
                factor = graph.tensors.get(graph.origin(node.input[1 - index])[0])
                if factor is None or draft.read(factor).size != 1:
                    raise fault
                scale *= float(draft.read(factor).item())
            node, index = readers[0]
        ends.append((node, 1 - index))
    if not ends or path + B + number not in graph.tensors:
        raise fault
    return scale, dropout, ends


def _bypass(graph: Uses, chain: list[FlatNode], index: int) -> tuple[list[FlatNode], str]:
    """Connect what a chain of sums started from to what read its end. Returns the nodes to remove, and the joint."""
    base, writer = chain[0].proto.input[index], graph.writers.get(chain[0].input[index])
    readers = graph.readers.get(chain[-1].output[0], [])
    if writer is None or graph.origin(chain[0].input[index])[0] in graph.tensors:  # the adapter joined the weight
        for reader, position in readers:
            reader.proto.input[position] = base
        return chain, readers[0][0].proto.output[0]
    product = graph.writers.get(writer.input[0]) if writer.op_type == "DequantizeLinear" else None
    if product is not None and _result_grid(product.proto) and [n.op_type for n, _ in readers] == ["QuantizeLinear"]:
        chain, writer = [writer, *chain, readers[0][0]], product
    writer.proto.output[0] = result = chain[-1].proto.output[0]
    return chain, result
