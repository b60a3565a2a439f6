"""Output types of convolutions and pools. ONNX's inference differs from the runtime at the edges, and
runtimes from each other; a size is static here only if all of them agree."""

from __future__ import annotations

from typing import Any

from ..dims import Dim, fresh_dim
from ..inference import output_types
from ..ir import Value
from ..types import INT64, Type
from ..windows import SAME, Window, all_ints


def _count(size: Any, window: Window, axis: int, same: bool, ceil_mode: int) -> Dim:
    stride, head, span = window.strides[axis], window.heads[axis], window.spans[axis]
    if same and window.dilations[axis] != 1:
        return fresh_dim()
    slack = -1 if same else head + window.tails[axis] - span
    if not all_ints(size):
        return size if stride == 1 and slack == -1 else fresh_dim()
    if size + slack < 0:
        return fresh_dim()
    last = -(-(size + slack) // stride) if ceil_mode and not same else (size + slack) // stride
    # Only newer runtimes drop a last window that starts in the padding.
    return fresh_dim() if ceil_mode and last * stride >= size + head else last + 1


def _counts(x: Value, kernel: Any, attrs: dict[str, Any]) -> list[Dim]:
    if not all_ints(*kernel):
        return [fresh_dim() for _ in kernel]
    window, same = Window.explicit(kernel, **attrs), attrs.get("auto_pad") in SAME
    sizes = zip(x.shape[2:], kernel, strict=True)
    return [_count(size, window, axis, same, attrs.get("ceil_mode", 0)) for axis, (size, _) in enumerate(sizes)]


@output_types("Conv")
def _conv(x: Value, w: Value, b: Value | None = None, **attrs: Any) -> Type | None:
    if x.dtype != w.dtype:
        return None
    return Type(x.dtype, (x.shape[0], w.shape[0], *_counts(x, attrs.get("kernel_shape") or w.shape[2:], attrs)))


@output_types("MaxPool", "AveragePool", "LpPool")
def _pool(x: Value, *, kernel_shape: list[int], **attrs: Any) -> list[Type]:
    shape = (*x.shape[:2], *_counts(x, kernel_shape, attrs))
    return [Type(x.dtype, shape), Type(INT64, shape)]


@output_types("ConvTranspose")
def _conv_transpose(x: Value, w: Value, b: Value | None = None, **attrs: Any) -> Type | None:
    if x.dtype != w.dtype:
        return None
    sizes, kernel, group = x.shape[2:], attrs.get("kernel_shape") or w.shape[2:], attrs.get("group", 1)
    channels = w.shape[1] * group if group == 1 or all_ints(w.shape[1]) else fresh_dim()
    lengths: list[Dim] = [fresh_dim() for _ in sizes]
    if attrs.get("output_shape"):
        lengths = attrs["output_shape"][-len(sizes) :]
    elif all_ints(*kernel):
        window = Window.transposed(sizes, kernel, **attrs)
        extras = attrs.get("output_padding") or [0] * len(sizes)
        for axis, size in enumerate(sizes):
            stride = window.strides[axis]
            growth = window.spans[axis] + extras[axis] - window.heads[axis] - window.tails[axis] - stride
            if isinstance(size, int) and size * stride + growth > 0:
                lengths[axis] = size * stride + growth
            elif stride == 1 and growth == 0:
                lengths[axis] = size
    return Type(x.dtype, (x.shape[0], channels, *lengths))
