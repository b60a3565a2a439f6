"""The layers that can take an adapter, whichever operators a producer or a quantiser wrote them with."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from ..._ir.types import FLOAT, FLOATS
from ..._model.aliases import layer_path, path_by_bias
from ..._model.draft import Draft
from ..._model.protos import label, scopes
from ..._model.roles import by_name
from ..._model.source import Source
from ..._model.uses import PRODUCTS, FlatNode, Uses
from ..quantised_operators import float_name

LINEAR, CONVOLUTION, EMBEDDING = "linear", "convolution", "embedding"

_ON_THE_WAY = ("Identity", "Cast", "Transpose", "QuantizeLinear", "DequantizeLinear")
# They go on after their product, so the adapter joins the weight and not the result.
_FUSED = ("Attention", "FusedGemm", "FusedConv")
# The positions of the weight, its scale and its zero point.
_INTEGER_PRODUCTS = {
    "DynamicQuantizeMatMul": (1, 2, 3),
    "MatMulIntegerToFloat": (1, 3, 5),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (1, -1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 4, 5)),
}
_FLOAT_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul", "Conv", *_FUSED)
_OTHER_PRODUCTS = ("QAttention", "MatMulBnb4", "MatMulFpQ4", "MoE", "QMoE")
_WEIGHT_NAME = re.compile(r"(.+?)(\.MatMul(NBits)?)?\.q?weight(_quantized|(_DQ)?_Q\d\w*)?")
_GENAI = "onnxruntime-genai"


class Grid(NamedTuple):
    """How stored integers stand for numbers: (integer − zero) · scale, by tensor, along `axis` or in blocks on it."""

    scale: str
    zero: str
    axis: int
    block: int = 0
    bits: int = 0  # if several integers are packed into each byte of a row
    is_pinned: bool = False  # an integer bias relies on the scale


@dataclass(frozen=True)
class Site:
    """One node that applies a layer. Tensors have the names that `Uses` gives them."""

    node: FlatNode
    index: int  # of the input that takes the weight
    weight: str  # the stored tensor
    way: tuple[FlatNode, ...]  # the nodes from there to that input
    kind: str
    shape: tuple[int, ...]  # [inputs, outputs], or a convolution's kernel
    dtype: int
    is_transposed: bool  # stored as [outputs, inputs]
    reader: FlatNode  # its first input is what the layer is applied to
    writer: FlatNode | None  # its first output is the layer's result; None if the adapter joins the weight
    grid: Grid | None = None
    factor: float = 1.0  # of the product

    @property
    def joint(self) -> tuple[int, str]:
        """Where the adapter is added: a scope, and a tensor in it."""
        name = self.node.proto.output[0] if self.writer is None else self.writer.proto.output[0]
        return id(self.node.scope), name


@dataclass(eq=False)
class Layer:
    """`parts` are the layers that were packed into this one, each with its columns."""

    path: str
    sites: list[Site]
    parts: dict[str, range] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return self.sites[0].kind

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sites[0].shape

    @property
    def names(self) -> list[str]:
        """All that a target may call it."""
        own = [name for site in self.sites for name in (site.weight, label(site.node.proto))]
        return [self.path, *own, *map(_unquantised, own)]


def attribute(node: FlatNode, name: str, default: Any = 0) -> Any:
    return next((helper.get_attribute_value(a) for a in node.proto.attribute if a.name == name), default)


def index_of(draft: Draft) -> Uses:
    """Its nodes and tensors are the draft's own, so they can be changed through it."""
    return Uses(Source(draft.proto, {}, False))


class Layers:
    """Those of a draft, in graph order. `unsupported` are the products with weights that take no adapter."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.graph = draft, index_of(draft)
        self.all: list[Layer] = []
        self.unsupported: list[FlatNode] = []
        self.prefers_parts = draft.proto.producer_name == _GENAI
        in_functions = {id(scope) for function in draft.proto.functions for scope in scopes(function)}
        self._data = self.graph.downstream(Source(draft.proto, {}, False).inputs)
        self._paths_of_products = {layer_path(node.proto) for node in self.graph.nodes if node.op_type in PRODUCTS}
        by_weight: dict[Any, Layer] = {}
        by_path: dict[str, Layer] = {}
        repeats = Counter[str]()
        for node in self.graph.nodes:
            is_reachable = id(node.scope) not in in_functions
            if (site := self._site(node) if is_reachable else None) is None:
                if self._has_weights(node):
                    self.unsupported.append(node)
                continue
            key, path = (site.weight, site.kind, site.is_transposed), self._path(site)
            layer = by_weight.get(key) or by_path.get(path)
            if layer is None or not (key in by_weight or self._is_copy(site, layer.sites[0])):
                stem = path
                while path in by_path:
                    repeats[stem] += 1
                    path = f"{stem}_{repeats[stem]}"
                layer = by_path[path] = Layer(path, [], self._parts(site, path))
                self.all.append(layer)
            by_weight[key] = layer
            layer.sites.append(site)

    def last(self) -> Layer | None:
        """The last linear layer: of those that feed no other, the latest."""
        linear = [layer for layer in self.all if layer.kind == LINEAR]
        inner = self.graph.upstream(site.node.input[0] for layer in linear for site in layer.sites)
        ends = [layer for layer in linear if layer.sites[-1].node.output[0] not in inner]
        return (ends or linear)[-1] if linear else None

    def _has_weights(self, node: FlatNode) -> bool:
        if node.op_type in ("MatMul", "Gemm", "FusedMatMul"):
            shapes = [
                self.graph.tensors[n].dims for n, _ in map(self.graph.origin, node.input[:2]) if n in self.graph.tensors
            ]
            return node.output[0] in self._data and any(sum(size > 1 for size in shape) > 1 for shape in shapes)
        return node.op_type in (*_OTHER_PRODUCTS, *_INTEGER_PRODUCTS, "MatMulNBits")

    def _is_copy(self, site: Site, first: Site) -> bool:
        """Exporters may store a layer that is called twice as two tensors."""
        one, other = (self.draft.read(self.graph.tensors[s.weight]) for s in (site, first))
        return (site.kind, site.is_transposed) == (first.kind, first.is_transposed) and np.array_equal(one, other)

    def _path(self, site: Site) -> str:
        named = _WEIGHT_NAME.fullmatch(site.weight)
        # Of a tied embedding and output layer, only one has given the tensor its name.
        is_tied = len({node.op_type for node, _ in self.graph.final(site.weight)} - {"Shape"}) > 1
        from_node = path_by_bias(self.graph, site.writer or site.node) or layer_path(site.node.proto)
        is_tied |= bool(named and named[1] != from_node and named[1] in self._paths_of_products)
        path = named[1] if named and not (from_node and is_tied) else from_node
        path = path or _unquantised(label(site.node.proto) if by_name.is_generated(site.weight) else site.weight)
        return path.replace(".attn.", ".self_attn.") if self.prefers_parts else path  # as transformers has it

    def _parts(self, site: Site, path: str) -> dict[str, range]:
        names, sizes, total = [], [], site.shape[-1]
        if site.node.op_type == "Attention":
            names = [f"{path}.{part}" for part in ("query", "key", "value")]
            sizes = attribute(site.node, "qkv_hidden_sizes", [total // 3] * 3)
        elif path.endswith("qkv_proj") and site.writer is not None:
            names = [f"{path.removesuffix('qkv_proj')}{part}_proj" for part in "qkv"]
            sizes = self._packed_sizes(site.writer, total)
        if len(sizes) != 3 or sum(sizes) != total:
            return {}
        return {name: range(*ends) for name, ends in zip(names, pairwise(accumulate([0, *sizes])), strict=True)}

    def _packed_sizes(self, writer: FlatNode, total: int) -> list[int]:
        node = self._next(writer)
        node = self._next(node) if node and node.op_type == "Add" else node
        if node and node.op_type == "GroupQueryAttention":
            heads = [attribute(node, "num_heads"), *[attribute(node, "kv_num_heads")] * 2]
            return [total * count // sum(heads) for count in heads]
        if node and node.op_type == "Split":
            given = self.graph.tensors.get(node.input[1]) if len(node.input) > 1 else None
            equal = [total // len(node.output)] * len(node.output)
            return attribute(node, "split", equal) if given is None else self.draft.read(given).tolist()
        return []

    def _next(self, node: FlatNode) -> FlatNode | None:
        readers = [reader for reader, _ in self.graph.readers.get(node.output[0], ()) if reader.op_type != "Shape"]
        return readers[0] if len(readers) == 1 and readers[0].scope is node.scope else None

    def _site(self, node: FlatNode) -> Site | None:
        if node.op_type in ("Gather", "GatherBlockQuantized"):
            return self._embedding(node) if self._looks_up(node.input[1]) else None
        if not node.input or node.input[0] not in self._data or attribute(node, "channels_last"):
            return None
        if node.op_type == "MatMulNBits":
            return self._packed_product(node)
        if node.op_type in _INTEGER_PRODUCTS:
            return self._integer_product(node)
        if node.op_type not in _FLOAT_PRODUCTS or (node.op_type == "FusedMatMul" and _moves_batch_axes(node)):
            return None
        site = self._weighted(node, 1)
        if site is not None and (node.op_type in _FUSED or attribute(node, "group", 1) > 1):
            return replace(site, writer=None, factor=1.0) if site.grid is None else None
        return site

    def _looks_up(self, indices: str) -> bool:
        """Not so where a stored number picks one row. Positions may be sliced off a stored list, though."""
        tensor = self.graph.tensors.get(indices)
        return tensor is None or bool(tensor.dims)

    def _weighted(self, node: FlatNode, index: int, passed: tuple[str, ...] = _ON_THE_WAY) -> Site | None:
        """The site of a node as if it were a plain float operator, if that input comes from a stored matrix."""
        name, way = node.input[index], list[FlatNode]()
        while name not in self.graph.tensors:
            writer = self.graph.writers.get(name)
            if writer is None or writer.op_type not in passed or len(way) > 8:
                return None
            way.insert(0, writer)
            name = writer.input[0]
        tensor, ops = self.graph.tensors[name], [step.op_type for step in way]
        kind = CONVOLUTION if "Conv" in node.op_type else EMBEDDING if "Gather" in node.op_type else LINEAR
        turns = [step for step in way if step.op_type == "Transpose" and attribute(step, "perm", []) != [0, 1]]
        if turns and len(tensor.dims) != 2:
            return None
        dtype, grid = tensor.data_type, None
        for position, step in enumerate(way):
            if step.op_type == "Cast":
                dtype = attribute(step, "to")
            elif step.op_type == "DequantizeLinear" and "QuantizeLinear" not in ops:
                if step.input[1] not in self.graph.tensors or "Transpose" in ops[:position]:
                    return None
                dtype, grid = self.graph.tensors[step.input[1]].data_type, self._grid_of(step)
                grid = grid._replace(is_pinned=bool(_input(node, 2)))
        is_transposed = bool((len(turns) + attribute(node, "transB")) % 2)
        shape = tuple(tensor.dims)[:: -1 if is_transposed else 1]
        factor = attribute(node, "alpha", 1.0)
        site = Site(node, index, name, tuple(way), kind, shape, dtype, is_transposed, node, node, grid, factor)
        is_packed = node.op_type in ("MatMulNBits", "GatherBlockQuantized")
        fits = is_packed or (len(shape) > 2 if kind == CONVOLUTION else len(shape) == 2)
        is_float = dtype in FLOATS and (grid is not None or tensor.data_type in FLOATS)
        return site if fits and factor and (is_float or node.op_type not in _FLOAT_PRODUCTS) else None

    def _grid_of(self, dequantise: FlatNode) -> Grid:
        axis, block = attribute(dequantise, "axis", 1), attribute(dequantise, "block_size")
        return Grid(dequantise.input[1], _input(dequantise, 2), axis, block)

    def _scale_type(self, name: str) -> int | None:
        name = self.graph.origin(name)[0]
        return self.graph.tensors[name].data_type if name in self.graph.tensors else None

    def _packed_product(self, node: FlatNode) -> Site | None:
        site, dtype = self._weighted(node, 1, ("Identity",)), self._scale_type(node.input[2])
        if site is None or dtype is None:
            return None
        grid = Grid(node.input[2], _input(node, 3), 1, attribute(node, "block_size"), attribute(node, "bits", 4))
        shape = (attribute(node, "K"), attribute(node, "N"))
        return replace(site, shape=shape, dtype=dtype, is_transposed=True, grid=grid)

    def _integer_product(self, node: FlatNode) -> Site | None:
        weight, scale, zero = _INTEGER_PRODUCTS[node.op_type]
        if (site := self._weighted(node, weight, ("Identity",))) is None:
            return None
        axis = 0 if site.kind == CONVOLUTION or site.is_transposed else 1
        grid = Grid(_input(node, scale), _input(node, zero), axis, is_pinned=node.op_type in ("QLinearConv", "QGemm"))
        reader, writer = node, node
        if "Integer" in node.op_type:
            rounding = self.graph.writers.get(node.input[0])
            if rounding is None or rounding.op_type != "DynamicQuantizeLinear":
                return None
            reader = rounding
        if scale < 0:
            if (found := self._rescaling(node)) is None:
                return None
            writer, grid = found[0], grid._replace(scale=found[1])
        return replace(site, dtype=self._scale_type(grid.scale) or FLOAT, grid=grid, reader=reader, writer=writer)

    def _rescaling(self, product: FlatNode) -> tuple[FlatNode, str] | None:
        """The Mul that turns an integer product into numbers again, and the weight's share of its factor."""
        node = self._next(product)
        node = self._next(node) if node and node.op_type == "Add" else node
        mul = self._next(node) if node and node.op_type == "Cast" else None
        for operand in mul.input if mul and mul.op_type == "Mul" else ():
            both = self.graph.origin(operand)[1]
            scales = (
                [name for name in both.input if name in self.graph.tensors] if both and both.op_type == "Mul" else []
            )
            if mul and len(scales) == 1:
                return mul, scales[0]
        return None

    def _embedding(self, node: FlatNode) -> Site | None:
        if attribute(node, "axis") or attribute(node, "gather_axis"):
            return None
        if node.op_type == "GatherBlockQuantized":
            return self._packed_embedding(node)
        site = self._weighted(node, 0)
        if site is None or site.dtype in FLOATS:
            return site
        after = self._next(node)
        if after is None or after.op_type != "DequantizeLinear" or (dtype := self._scale_type(after.input[1])) is None:
            return None
        axis = attribute(after, "axis", 1)
        is_per_tensor = np.prod(self.graph.tensors[self.graph.origin(after.input[1])[0]].dims) == 1
        grid = self._grid_of(after)._replace(axis=1)
        return replace(site, dtype=dtype, grid=grid, writer=after) if is_per_tensor or axis == -1 else None

    def _packed_embedding(self, node: FlatNode) -> Site | None:
        site, dtype = self._weighted(node, 0, ("Identity", "Reshape")), self._scale_type(node.input[2])
        if site is None or dtype is None or attribute(node, "quantize_axis", 1) not in (1, -1):
            return None
        bits = attribute(node, "bits", 4) if self.graph.tensors[site.weight].data_type == TensorProto.UINT8 else 0
        rows, width = site.shape[0], int(np.prod(site.shape[1:]))
        grid = Grid(node.input[2], _input(node, 3), 1, attribute(node, "block_size", 128), bits)
        return replace(site, shape=(rows, width * 8 // (bits or 8)), dtype=dtype, grid=grid)


def _unquantised(name: str) -> str:
    return float_name(name).removesuffix("_DQ")


def _input(node: FlatNode, index: int) -> str:
    return node.input[index] if 0 <= index < len(node.input) else ""


def _moves_batch_axes(node: FlatNode) -> bool:
    return any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB"))
