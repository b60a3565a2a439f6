"""Conv and ConvTranspose. Each is the other's input gradient, and a weight gradient is a Conv over the batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.tensors import move_axis, reduce_sum, reshape, transpose
from ..._ir.windows import SAME, Window, all_ints
from ..registry import gradient, lowering


def _crop(x: Value, sizes: Sequence[Any], starts: Sequence[Any] | None = None) -> Value:
    if starts is None and all_ints(*sizes) and x.shape[2:] == tuple(sizes):
        return x
    ends = sizes if starts is None else [start + size for start, size in zip(starts, sizes, strict=True)]
    return op.Slice(x, list(starts or [0] * len(sizes)), list(ends), list(range(2, x.rank)))


def collect(x: Value, w: Value, window: Window, counts: Sequence[Any], group: int = 1) -> Value:
    """The first `counts` positions of a convolution."""
    if not all_ints(*window.pads) or min(window.pads) < 0:
        x = op.Pad(x, [0, 0, *window.heads, 0, 0, *window.tails])
        window = replace(window, heads=[0] * len(counts), tails=[0] * len(counts))
    if all_ints(*x.shape[2:], *counts, *window.kernel):
        window = replace(window, tails=[max(tail, 0) for tail in window.overhangs(x.dims()[2:], counts)])
    return _crop(op.Conv(x, w, group=group, **window.attributes()), counts)


def spread(g: Value, w: Value, window: Window, sizes: Sequence[Any], group: int = 1) -> Value:
    """The transpose of a convolution over an input with these spatial sizes."""
    if all_ints(*window.pads) and min(window.pads) < 0:
        raise NotImplementedError("its pads are negative")
    starts, extras = None, [stride - 1 for stride in window.strides]
    if all_ints(*g.shape[2:], *sizes, *window.kernel):
        overhangs = window.overhangs(sizes, g.dims()[2:])
        window, extras = replace(window, tails=[max(n, 0) for n in overhangs]), [max(-n, 0) for n in overhangs]
    elif not all_ints(*window.pads):
        starts, window = window.heads, replace(window, heads=[0] * len(sizes), tails=[0] * len(sizes))
    return _crop(op.ConvTranspose(g, w, group=group, output_padding=extras, **window.attributes()), sizes, starts)


def weight_gradient(x: Value, g: Value, window: Window, group: int) -> Value:
    """For `g` at the output of a convolution of `x`. The batch takes the place of the channels."""
    if group == 1:
        images = move_axis(x, 0, 1)
    else:
        batch, channels, *sizes = x.dims()
        grouped = reshape(x, [batch, group, channels // group, *sizes])
        images = reshape(
            transpose(grouped, [2, 1, 0, *range(3, grouped.rank)]), [channels // group, batch * group, *sizes]
        )
    swapped = replace(window, kernel=g.dims()[2:], strides=window.dilations, dilations=window.strides)
    return move_axis(collect(images, move_axis(g, 0, 1), swapped, window.kernel, group), 0, 1)


def sum_per_channel(g: Value) -> Value:
    return reduce_sum(g, [0, *range(2, g.rank)])


@gradient("Conv")
def conv(g: Value, y: Value, x: Value, w: Value, b: Value | None = None, *, group: int, **attrs: Any) -> Any:
    window = Window.sliding(x.dims()[2:], attrs.get("kernel_shape") or w.dims()[2:], **attrs)
    return (
        lambda: spread(g, w, window, x.dims()[2:], group),
        lambda: weight_gradient(x, g, window, group),
        lambda: sum_per_channel(g),
    )


@lowering("ConvTranspose")
def with_explicit_pads(x: Value, w: Value, b: Value | None = None, **attrs: Any) -> Value | None:
    """With SAME padding and output_padding together, ONNX infers another size than the runtime gives."""
    if attrs.get("auto_pad") not in SAME or attrs.get("output_shape") or not any(attrs.get("output_padding", ())):
        return None
    pads = Window.transposed(x.dims()[2:], attrs.get("kernel_shape") or w.dims()[2:], **attrs).pads
    return op.ConvTranspose(x, w, b, **attrs | {"auto_pad": None, "pads": pads}) if all_ints(*pads) else None


@gradient("ConvTranspose")
def conv_transpose(g: Value, y: Value, x: Value, w: Value, b: Value | None = None, *, group: int, **attrs: Any) -> Any:
    window = Window.transposed(x.dims()[2:], attrs.get("kernel_shape") or w.dims()[2:], **attrs)
    return (
        lambda: collect(g, w, window, x.dims()[2:], group),
        lambda: weight_gradient(g, x, window, group),
        lambda: sum_per_channel(g),
    )
