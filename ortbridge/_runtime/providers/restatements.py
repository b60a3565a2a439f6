"""Restatements that more than one provider needs. Each takes a node, and returns its replacement or None."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._ir.builder import op
from ..._ir.dims import is_static
from ..._ir.graph import Node, Value
from ..._ir.rewriting import inline
from ..._ir.tensors import END, cast, reduce_mean, squeeze, unsqueeze, widen
from ..._ir.windows import SAME, Window, all_ints

Restatement = Callable[[Node], Value | Sequence[Value] | None]


def single_iteration(node: Node) -> Sequence[Value] | None:
    """A Scan over one slice, such as a trainer's where loops would run on the host, is its body."""
    body, end = node.attrs["body"], len(node.inputs) - node.captures
    carried = end - node.attrs["num_scan_inputs"]
    axes = node.attrs.get("scan_input_axes") or [0] * (end - carried)
    sequences = list(zip(node.inputs[carried:end], axes, strict=True))
    if any(x.shape[axis] != 1 for x, axis in sequences):
        return None
    results = inline(body, [*node.inputs[:carried], *(squeeze(x, [axis]) for x, axis in sequences), *node.inputs[end:]])
    axes = node.attrs.get("scan_output_axes") or [0] * (len(results) - carried)
    return [*results[:carried], *(unsqueeze(y, [axis]) for y, axis in zip(results[carried:], axes, strict=True))]


def transposed_window(node: Node) -> tuple[Window, list[int]] | None:
    """A ConvTranspose's explicit pads and output padding, if they are known before it runs."""
    x, w = node.inputs[:2]
    kernel, extras = w.shape[2:], list(node.attrs.get("output_padding") or [0] * (x.rank - 2))
    wanted = node.attrs.get("output_shape")
    if not is_static(kernel) or (wanted and not is_static(x.shape[2:])):
        return None
    window = Window.transposed(x.shape[2:], kernel, **node.attrs)
    if wanted:
        parts = zip(wanted[-len(kernel) :], window.covered(x.shape[2:]), window.heads, window.tails, strict=True)
        extras = [size - covered + head + tail for size, covered, head, tail in parts]
    return (window, extras) if all_ints(*window.pads) and min(extras) >= 0 else None


def explicit_pads(node: Node) -> Value | None:
    """A ConvTranspose that leaves nothing for the provider to work out."""
    is_implicit = node.attrs.get("output_shape") or node.attrs.get("auto_pad") in SAME
    if not is_implicit or (geometry := transposed_window(node)) is None:
        return None
    window, extras = geometry
    return op.ConvTranspose(*node.inputs, group=node.attrs.get("group"), output_padding=extras, **window.attributes())


def crop(x: Value, heads: Sequence[int], tails: Sequence[int]) -> Value:
    """Without so many elements at each end of the spatial axes."""
    if not any([*heads, *tails]):
        return x
    return op.Slice(x, list(heads), [-tail or END for tail in tails], list(range(2, 2 + len(heads))))


def standardised(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """With its mean and its inverse standard deviation, all in at least float32."""
    mean = reduce_mean(widen(x), axes, keepdims=True)
    centred = widen(x) - mean
    inverse = 1 / op.Sqrt(reduce_mean(centred * centred, axes, keepdims=True) + epsilon)
    return centred * inverse, mean, inverse


def layer_norm(node: Node) -> list[Value]:
    x, scale, *bias = node.operands
    axes = range(node.attrs.get("axis", -1) % x.rank, x.rank)
    results = standardised(x, axes, node.attrs.get("epsilon", 1e-5))
    y, *statistics = (cast(value, output.dtype) for value, output in zip(results, node.outputs, strict=False))
    return [y * scale + bias[0] if bias else y * scale, *statistics]


def log_softmax(node: Node) -> Value:
    (x,), axes = node.inputs, [node.attrs.get("axis", -1)]
    shifted = x - op.ReduceMax(x, axes)
    return shifted - op.Log(op.ReduceSum(op.Exp(shifted), axes))
