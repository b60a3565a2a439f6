"""Reading a weight into the processor's cache just before a product of few rows needs it.

The runtime packs a product's right operand column by column, and from main memory each of those reads waits for the
one before. A pass in memory order is several times faster, and packing from the cache costs next to nothing. Unlike
weights that were packed ahead, this cannot go stale when a weight is edited.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from .._autodiff.custom import OWN_DOMAIN
from .._ir.dims import static_size, typical_size
from .._ir.graph import Graph, Node, Value, placeholder
from .._ir.rewriting import behind_aliases, rewrite_each
from .._ir.tensors import reshape
from .._ir.types import FLOAT
from .._runtime.target import Target
from .convolutions.layout import block_size, kernel

# One row is read in memory order anyway, and with many the wait is a small share.
_ROWS = range(2, 65)
_ELEMENTS = range(2**16, 2**21 + 1)
# Fewer weights than this may stay in the cache from call to call.
_ELEMENTS_OF_ALL = 2**22
_FLOATS_PER_LINE = 16
# The pooling kernel works on this many windows at once, and each keeps reads of its own under way.
_WINDOWS = 3


def prefetch_weights(graph: Graph, target: Target) -> Graph:
    """The last pass, since it hides the weights from the others."""
    products = list(filter(_waits_for_memory, graph.nodes() if target.is_plain_cpu else ()))
    weights = {behind_aliases(node.inputs[1]) for node in products}
    if sum(static_size(weight.shape) or 0 for weight in weights) < _ELEMENTS_OF_ALL or not block_size():
        return graph
    return rewrite_each(graph, dict.fromkeys(products, partial(_with_prefetch, threads=target.threads)))


def _waits_for_memory(node: Node) -> bool:
    if node.kind != "Gemm" or node.outputs[0].dtype != FLOAT or behind_aliases(node.inputs[1]).node is not None:
        return False
    size = static_size(behind_aliases(node.inputs[1]).type.shape) or 0
    rows = typical_size((node.outputs[0].type.shape or (0,))[0]) or 0
    return rows in _ROWS and size in _ELEMENTS and size % _FLOATS_PER_LINE == 0


def _with_prefetch(product: Node, threads: int) -> Sequence[Value]:
    x, weight, *term = product.inputs
    weight = behind_aliases(weight)
    inner = placeholder(weight.type)
    # A body is written out whole, so its second result is computed although nothing reads it.
    body = Graph([inner], [inner, _touch(inner, threads)])
    prefetch = Node("Prefetch", [weight], {}, [y.type for y in body.outputs], domain=OWN_DOMAIN, body=body)
    return product.copy([x, prefetch.outputs[0], *term]).outputs


def _touch(weight: Value, threads: int) -> Value:
    """A few numbers that depend on every cache line of `weight`. Each thread reads a part."""
    block, lines = block_size(), (static_size(weight.shape) or 0) // _FLOATS_PER_LINE
    parts, step = math.gcd(lines, threads), _FLOATS_PER_LINE // block
    window = lines // parts // _WINDOWS
    image = reshape(weight, [1, block, parts, lines // parts * step])
    attrs = {"kernel_shape": [1, window], "strides": [1, window * step], "dilations": [1, step]}
    return kernel("MaxPool", [image], [1, block, parts, _WINDOWS], **attrs)
