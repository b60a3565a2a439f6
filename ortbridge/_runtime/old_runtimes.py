"""What older releases of the runtime get wrong, restated just before a graph is loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from onnx import TensorProto

from .._ir import control
from .._ir.builder import emit, op
from .._ir.dims import is_static
from .._ir.graph import Graph, Node, UnknownRankError, Value
from .._ir.rewriting import rewrite, with_subgraphs
from .._ir.standard_types import einsum_labels
from .._ir.tensors import (
    arange,
    cast,
    cast_like,
    count,
    expand_like,
    full,
    keep_where,
    narrow,
    reshape,
    reshape_like,
    squeeze,
    unsqueeze,
    widen,
    zeros_like,
)
from .._ir.types import FLOAT16
from .._ir.windows import SAME, Window
from .._tracing.expansions.quantised import gather_block_quantized
from .._tracing.tracer import function_body
from .installation import RELEASE

_Guard = Callable[[Node], Any]


def restate_for_old_runtimes(graph: Graph) -> Graph:
    if any(0 in (value.type.shape or ()) for value in graph.inputs):
        graph = rewrite(graph, _settled)
    return _guarded(graph) if _GUARDS else graph


def _guarded(graph: Graph) -> Graph:
    def guarded(node: Node) -> Sequence[Value] | Value | None:
        if node.kind in _GUARDS:
            with suppress(UnknownRankError):
                return _GUARDS[node.kind](node)
        return with_subgraphs(node, _guarded) if node.subgraphs else None

    return rewrite(graph, guarded)


def _settled(node: Node) -> Value | None:
    """Sums over nothing, and products with an empty batch."""
    y = node.outputs[0]
    if node.op_type not in ("Gemm", "MatMul", "FusedMatMul", "ReduceSum") or not is_static(y.type.shape):
        return None
    factors = node.inputs[: 1 if node.op_type == "ReduceSum" else 2]
    if not any(0 in (factor.type.shape or ()) for factor in factors):
        return None
    if node.op_type == "Gemm" and len(node.inputs) > 2:
        return expand_like(node.inputs[2] * node.attrs.get("beta", 1.0), y)
    return zeros_like(y)


def _never_empty(node: Node) -> Sequence[Value] | Value | None:
    """A mask can select no rows whatever the input shapes. Such an axis gets one zero to sum instead."""
    (a, b, *rest), axes = node.inputs, [_summed_axis(node, side) for side in "AB"]
    if not (_may_be_empty(a, axes[0]) and _may_be_empty(b, axes[1])):
        return None
    return node.copy([_filled(a, axes[0], node.attrs.get("group", 1)), _filled(b, axes[1]), *rest]).outputs


def _summed_axis(product: Node, side: str) -> int:
    if product.kind == "Conv":
        return 1
    rank = product.inputs["AB".index(side)].rank
    if rank == 1 or bool(product.attrs.get(f"trans{side}")) == (side == "B"):
        return rank - 1
    return 0 if product.attrs.get(f"transBatch{side}") else rank - 2


def _filled_einsum(node: Node) -> Value | None:
    """Here the kept axes must not be empty either, so they are filled too and cut back afterwards."""
    terms, result = einsum_labels(node.attrs["equation"], node.inputs)
    operands = list(node.inputs)
    sizes: dict[str, list[Any]] = defaultdict(list)
    for index, (term, x) in enumerate(zip(terms, node.inputs, strict=True)):
        for axis, label in enumerate(term):
            if _may_be_empty(x, axis):
                operands[index] = _filled(operands[index], axis)
                sizes[label].append(_at_most_one(x.dim(axis)))
    if not sizes:
        return None
    y = op.Einsum(*operands, **node.attrs)
    for axis, label in enumerate(result):
        if label in sizes:
            y = narrow(y, axis, 0, count([y.dim(axis), *sizes[label]]))
    return y


def _may_be_empty(x: Value, axis: int) -> bool:
    return not isinstance(x.shape[axis], int) or x.shape[axis] == 0


def _at_most_one(size: Any) -> Any:
    return op.Min(size, 1) if isinstance(size, Value) else min(size, 1)


def _filled(x: Value, axis: int, zeros: int = 1) -> Value:
    sizes = x.dims()
    sizes[axis] = (1 - _at_most_one(sizes[axis])) * zeros
    return op.Concat(x, full(sizes, 0, x.dtype), axis=axis)


def _scatter_unless_empty(node: Node) -> Value | None:
    """With nothing to scatter, the process dies. So it does with indices of no coordinates, which mean the whole."""
    data, indices, updates = node.inputs
    if is_static(updates.shape) and 0 in updates.shape:
        return data

    def scattered() -> Value:
        if indices.shape[-1] != 0:
            return node.copy(node.inputs).outputs[0]
        firsts = full([*indices.dims()[:-1], 1], 0, indices.dtype)
        return squeeze(op.ScatterND(unsqueeze(data, [0]), firsts, updates, **node.attrs), [0])

    if is_static(updates.shape):
        return scattered()
    return control.cond(op.Size(updates) > 0, lambda: [scattered()], lambda: [data])[0]


def _attention(node: Node) -> Sequence[Value] | None:
    """The kernel has the faults that `old_functions` names. It is right where no key is hidden, and no cap set."""
    has_options = any(node.attrs.get(name) for name in ("is_causal", "softcap"))
    return function_body(node) if has_options or len(node.operands) > 3 else None


def _empty_sequences(node: Node) -> list[Value] | None:
    """An RNN leaves the results for a sequence of no steps unwritten."""
    lengths = [*node.inputs, None, None][4]
    if lengths is None or node.attrs.get("layout"):
        return None
    return [keep_where(unsqueeze(lengths > 0, [1]), y) for y in node.copy(node.inputs).outputs]


def _product_in_float32(node: Node) -> Value | None:
    """In float16, the CPU's MatMulNBits gives wrong numbers or fails."""
    if node.inputs[0].dtype != FLOAT16:
        return None
    inputs = [widen(x) if x is not None and x.is_float else x for x in node.inputs]
    return cast(emit(node.op_type, inputs, node.attrs, 1, node.domain)[0], FLOAT16)


def _rows_with_zero_points(node: Node) -> Value | None:
    """Where a row's packed zero points do not fill their last byte, the next row's are read from its rest."""
    if len(node.operands) < 4 or node.inputs[0].dtype != TensorProto.UINT8:
        return None
    table, indices, scales, zeros = node.inputs
    blocks = scales.shape[-1]
    if isinstance(blocks, int) and blocks * node.attrs.get("bits", 4) % 8 == 0:
        return None
    rows = reshape(indices, [-1])
    table, scales, zeros = (op.Gather(x, rows) for x in (table, scales, zeros))
    places = reshape_like(arange(rows.dim(0)), indices)
    return cast_like(gather_block_quantized(table, places, scales, zeros, **node.attrs), scales)


def _pool_of_padded(node: Node) -> Value | None:
    """With ceil_mode, a window that reaches past the padding counts what lies beyond it."""
    (x,), attrs = node.inputs, node.attrs
    if not (attrs.get("ceil_mode") and attrs.get("count_include_pad")) or attrs.get("auto_pad") in SAME:
        return None
    window = Window.explicit(attrs["kernel_shape"], **attrs)
    padded = op.Pad(x, [0, 0, *window.heads, 0, 0, *window.tails])
    y = op.AveragePool(padded, **{**attrs, "pads": None, "count_include_pad": 0})
    for axis, (head, stride) in enumerate(zip(window.heads, window.strides, strict=True), 2):
        y = narrow(y, axis, 0, (x.dim(axis) + head - 1) // stride + 1)  # no window starts in the padding
    return y


def _complex_stft(node: Node) -> Value | None:
    """A complex signal is read with the stride of a real one."""
    signal, *settings = node.inputs
    if signal.rank != 3 or signal.shape[2] != 2 or node.attrs.get("onesided", 1):
        return None
    real, imaginary = (op.STFT(narrow(signal, 2, part, part + 1), *settings, **node.attrs) for part in (0, 1))
    return real + op.Concat(-narrow(imaginary, 3, 1), narrow(imaginary, 3, 0, 1), axis=3)


# Each operator's guard, with the first release that was seen not to need it. Over an empty axis, earlier ones sum
# to a NaN that the memory held, fail or crash.
_FAULTS: dict[str, tuple[_Guard, tuple[int, int]]] = {
    **dict.fromkeys(("Gemm", "MatMul", "com.microsoft.FusedMatMul"), (_never_empty, (1, 31))),
    "Attention": (_attention, (1, 30)),
    "AveragePool": (_pool_of_padded, (1, 30)),
    "Conv": (_never_empty, (1, 32)),
    "Einsum": (_filled_einsum, (1, 31)),
    "RNN": (_empty_sequences, (1, 30)),
    "STFT": (_complex_stft, (1, 30)),
    "ScatterND": (_scatter_unless_empty, (1, 30)),
    "com.microsoft.GatherBlockQuantized": (_rows_with_zero_points, (1, 30)),
    "com.microsoft.MatMulNBits": (_product_in_float32, (1, 30)),
}
_GUARDS: dict[str, _Guard] = {kind: guard for kind, (guard, mended) in _FAULTS.items() if mended > RELEASE}
