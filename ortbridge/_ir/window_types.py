"""Output types of convolutions and pools. ONNX's inference differs from the runtime at the edges, and
runtimes from each other; a size is static here only if all of them agree."""

from __future__ import annotations

from typing import Any

from .dims import Dim, floor_divide, fresh_dim, function_of, product, total
from .graph import Value
from .inference import output_types
from .types import INT64, Type
from .windows import SAME, Window, all_ints


def _count(kind: str, size: Any, window: Window, axis: int, same: bool, ceil_mode: int) -> Dim:
    stride, head, span = window.strides[axis], window.heads[axis], window.spans[axis]
    if same and window.dilations[axis] != 1:
        return fresh_dim()
    slack = -1 if same else head + window.tails[axis] - span
    if not all_ints(size):
        if slack >= -1 and not ceil_mode:
            return floor_divide(total([size, slack + stride]), stride)
        # An input may be shorter than the window, and each kind of operator then has its own answer.
        return function_of(f"{kind}_windows", size, head, slack, span, stride, ceil_mode)
    if size + slack < 0:
        return fresh_dim()
    last = -(-(size + slack) // stride) if ceil_mode and not same else (size + slack) // stride
    # Only newer runtimes drop a last window that starts in the padding.
    return fresh_dim() if ceil_mode and last * stride >= size + head else last + 1


def window_counts(kind: str, x: Value, kernel: Any, attrs: dict[str, Any]) -> list[Dim]:
    if not all_ints(*kernel):
        return [fresh_dim() for _ in kernel]
    window, same = Window.explicit(kernel, **attrs), attrs.get("auto_pad") in SAME
    sizes = zip(x.shape[2:], kernel, strict=True)
    return [_count(kind, size, window, axis, same, attrs.get("ceil_mode", 0)) for axis, (size, _) in enumerate(sizes)]


@output_types("Conv")
def _conv(x: Value, w: Value, b: Value | None = None, **attrs: Any) -> Type | None:
    if x.dtype != w.dtype:
        return None
    counts = window_counts("conv", x, attrs.get("kernel_shape") or w.shape[2:], attrs)
    return Type(x.dtype, (x.shape[0], w.shape[0], *counts))


@output_types("MaxPool", "AveragePool", "LpPool")
def _pool(x: Value, *, kernel_shape: list[int], **attrs: Any) -> list[Type]:
    shape = (*x.shape[:2], *window_counts("pool", x, kernel_shape, attrs))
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
            elif not isinstance(size, int) and isinstance(growth, int):
                spread = product([size, stride])
                lengths[axis] = total([spread, growth]) if growth >= 0 else function_of("shortened", spread, -growth)
    return Type(x.dtype, (x.shape[0], channels, *lengths))
