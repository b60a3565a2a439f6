"""Expanding the weights of MatMulNBits with the CPU's fastest kernel for that, GatherBlockQuantized.

Standard operators take four times as long, and so does MatMulNBits itself unless its weights are pre-packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from .._autodiff.custom import untuned
from .._ir.builder import emit, literal, op
from .._ir.dims import typical_elements
from .._ir.graph import LOWEST_WORKING_OPSET, Graph, Node, Value, building
from .._ir.rewriting import rewrite_each
from .._ir.tensors import arange, narrow, reshape, swap_last
from .._ir.types import FLOAT, Type
from .._runtime.session import Session
from .._runtime.target import Target
from .._tracing.expansions.fused import MICROSOFT, plus
from .._tracing.expansions.quantised import N_BITS_WEIGHTS, n_bits_weights
from ..errors import OrtBridgeError

# With fewer rows or weights, MatMulNBits can do better on pre-packed weights.
_FEWEST_ROWS, _FEWEST_WEIGHTS = 32, 2**16


def expand_weights_at_once(graph: Graph, target: Target) -> Graph:
    rewriters = {N_BITS_WEIGHTS: _by_the_kernel, f"{MICROSOFT}.MatMulNBits": _as_product}
    nodes = graph.nodes() if target.is_plain_cpu else ()
    return rewrite_each(graph, {node: rewriters[node.kind] for node in nodes if node.kind in rewriters})


def _as_product(node: Node) -> Value | None:
    x, packed, scales, *others = node.inputs
    zeros, groups, bias = [*others, None, None, None][:3]
    layout = {name: node.attrs.get(name, 4) for name in ("K", "N", "block_size", "bits")}
    if node.outputs[0].dtype != FLOAT or len(x.type.shape or ()) < 2 or x.shape[-1] != layout["K"]:
        return None
    if typical_elements(x.shape[:-1]) < _FEWEST_ROWS or layout["K"] * layout["N"] < _FEWEST_WEIGHTS:
        return None
    maker = n_bits_weights(packed, scales, zeros, groups, **layout).node
    weights = _by_the_kernel(maker) if maker is not None and maker.kind == N_BITS_WEIGHTS else None
    return None if weights is None else plus(op.MatMul(x, swap_last(weights)), bias)


def _by_the_kernel(node: Node) -> Value | None:
    blocks = -(-node.attrs["K"] // node.attrs["block_size"])
    is_right = _kernel_is_right(node.attrs["bits"], node.attrs["block_size"], blocks % 4 + 4, len(node.inputs) > 2)
    return _gathered(*node.inputs, **node.attrs) if is_right else None


def _gathered(*stored: Value, K: int, N: int, block_size: int, bits: int) -> Value:
    blocks = -(-K // block_size)
    widths = (blocks * block_size * bits // 8, blocks, -(-blocks * bits // 8))
    attrs, type_ = {"bits": bits, "block_size": block_size}, Type(FLOAT, (N, blocks * block_size))
    rows = arange(N)

    def gather() -> Sequence[Value]:
        """The runtime refuses sizes that it cannot infer, so these Reshapes stay even where they change nothing."""
        packed, *parameters = (
            op.Reshape(x, [N, width]) if x.data is None else reshape(x, [N, width])
            for x, width in zip(stored, widths, strict=False)
        )
        return emit("GatherBlockQuantized", [packed, rows, *parameters], attrs, domain=MICROSOFT, types=[type_])

    (weights,) = untuned(gather)
    return weights if blocks * block_size == K else narrow(weights, 1, 0, K)


@cache
def _kernel_is_right(bits: int, block_size: int, blocks: int, has_zeros: bool) -> bool:
    """Runtimes differ in the widths they take, in the default zero point, and in how rows of zero points are padded."""
    random, rows = np.random.default_rng(0), 3
    layout = {"K": blocks * block_size, "N": rows, "block_size": block_size, "bits": bits}
    with building({"": LOWEST_WORKING_OPSET}):
        packed = literal(random.integers(256, size=(rows, blocks * block_size * bits // 8), dtype=np.uint8))
        scales = literal(random.random((rows, blocks), np.float32))
        zeros = literal(random.integers(256, size=(rows, -(-blocks * bits // 8)), dtype=np.uint8))
        found = _gathered(packed, scales, *[zeros] * has_zeros, **layout)
        graph = Graph([], [found, n_bits_weights(packed, scales, zeros if has_zeros else None, None, **layout)])
    try:
        session = Session(graph, Target(threads=1))
        return np.array_equal(*session.own.run(None, {}))
    except OrtBridgeError:
        return False
