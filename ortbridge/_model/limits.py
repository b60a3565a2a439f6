"""Bounds on a model's structure, checked before any work that would grow with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from .._ir.types import numpy_dtype
from ..errors import ModelError
from .protos import tensors

DEEPEST_SUBGRAPH = 12
DEEPEST_FUNCTION = 64
# Each level of loops doubles the work of differentiating what is inside, so there a node counts twice.
MOST_NODES = 1_000_000
MOST_CREATED_BYTES = 2**30
# Sizes in bytes must fit the runtime's 64 bits.
MOST_ELEMENTS = 2**56

_LARGE_ATTRIBUTES = (AttributeProto.GRAPH, AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)
_Key = tuple[str, str, str]


class _Extent(NamedTuple):
    """Of a graph or function, with its calls inlined."""

    nodes: int = 0
    data: int = 0  # bytes of constants
    references: int = 0  # to graphs and tensors among the attributes of the enclosing function
    subgraph_depth: int = 0
    function_depth: int = 0


def check_limits(model: ModelProto) -> None:
    for item in model.graph.input:
        sizes = (dim.dim_value for dim in item.type.tensor_type.shape.dim)
        _check(_bounded_product(sizes), MOST_ELEMENTS, f"elements in its input {item.name!r}")
    measurer = _Measurer(model)
    created = measurer.measure(model.graph, (), 0).data - sum(map(_dense_bytes, tensors(model)))
    _check(created, MOST_CREATED_BYTES, "bytes of constants beyond those it stores (sparse, or repeated by calls)")
    for key in measurer.functions:
        measurer.function(key, (), 0)


class _Measurer:
    def __init__(self, model: ModelProto) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._measured: dict[_Key, _Extent] = {}

    def function(self, key: _Key, callers: tuple[_Key, ...], depth: int) -> _Extent:
        if key in callers:
            raise ModelError(f"the function {key[1]!r} calls itself")
        if key not in self._measured:
            _check(len(callers) + 1, DEEPEST_FUNCTION, "levels of nested functions")
            self._measured[key] = self.measure(self.functions[key], (*callers, key), depth)
        return self._measured[key]

    def measure(self, scope: GraphProto | FunctionProto, callers: tuple[_Key, ...], depth: int) -> _Extent:
        _check(depth, DEEPEST_SUBGRAPH, "levels of nested subgraphs")
        stored = (*scope.initializer, *scope.sparse_initializer) if isinstance(scope, GraphProto) else ()
        parts = [part for node in scope.node for part in self._parts(node, callers, depth)]
        total = _combined([_Extent(len(scope.node), sum(map(_dense_bytes, stored))), *parts])
        _check(total.nodes, MOST_NODES, "nodes, with functions inlined and loop bodies counted twice")
        _check(total.subgraph_depth, DEEPEST_SUBGRAPH, "levels of nested subgraphs")
        _check(total.function_depth, DEEPEST_FUNCTION, "levels of nested functions")
        return total

    def _parts(self, node: NodeProto, callers: tuple[_Key, ...], depth: int) -> list[_Extent]:
        key = (node.domain, node.op_type, node.overload)
        if key not in self.functions:
            repeats = 2 if node.op_type in ("Loop", "Scan", "SequenceMap") else 1
            parts = self._attributes(node.attribute, callers, depth)
            return [part._replace(nodes=repeats * part.nodes, references=repeats * part.references) for part in parts]
        body = self.function(key, callers, depth)
        given = _combined(list(self._attributes(node.attribute, callers, depth)))
        defaults = self._attributes(self.functions[key].attribute_proto, (*callers, key), depth)
        given = _combined([given, *defaults])
        # A graph or tensor that is passed as an attribute is copied wherever the body refers to one.
        copies = max(body.references, 1)
        return [
            _Extent(
                body.nodes + copies * given.nodes,
                body.data + copies * given.data,
                body.references * given.references,
                body.subgraph_depth + given.subgraph_depth,
                body.function_depth + given.function_depth + 1,
            )
        ]

    def _attributes(
        self, attributes: Iterable[AttributeProto], callers: tuple[_Key, ...], depth: int
    ) -> Iterator[_Extent]:
        for attribute in attributes:
            if attribute.ref_attr_name:
                yield _Extent(references=int(attribute.type in _LARGE_ATTRIBUTES))
            elif attribute.type == AttributeProto.GRAPH:
                inner = self.measure(attribute.g, callers, depth + 1)
                yield inner._replace(subgraph_depth=inner.subgraph_depth + 1)
            elif attribute.type == AttributeProto.TENSOR:
                yield _Extent(data=_dense_bytes(attribute.t))
            elif attribute.type == AttributeProto.SPARSE_TENSOR:
                yield _Extent(data=_dense_bytes(attribute.sparse_tensor))


def _combined(parts: list[_Extent]) -> _Extent:
    nodes, data, references, subgraph_depths, function_depths = zip(_Extent(), *parts, strict=True)
    return _Extent(sum(nodes), sum(data), sum(references), max(subgraph_depths), max(function_depths))


def _dense_bytes(tensor: TensorProto | SparseTensorProto) -> int:
    dtype = tensor.data_type if isinstance(tensor, TensorProto) else tensor.values.data_type
    try:
        return _bounded_product(tensor.dims) * numpy_dtype(dtype).itemsize
    except KeyError:
        return 0  # reading the tensor reports its unknown type


def _bounded_product(sizes: Iterable[int]) -> int:
    """Of the positive sizes. It stops growing once it is past every limit."""
    result = 1
    for size in sizes:
        result = min(result * max(size, 1), 2 * MOST_ELEMENTS)
    return result


def _check(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise ModelError(f"the model has more than {limit:,} {what}, which is ortbridge's limit")
