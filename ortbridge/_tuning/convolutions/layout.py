"""The runtime's blocked layout, which its fastest CPU kernels use.

A blocked tensor declares the shape [N, C, H, W] but holds [N, C / block, H, W, block]. C is rounded up to
whole blocks; the spare lanes hold numbers that mean nothing, and may not be finite.

Only C must be static. Other sizes are read off the operands, as `Value.dim` gives them, and never off a value that
is being replaced, which would then still be computed.
"""

from __future__ import annotations

import platform
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ..._ir.builder import emit, op
from ..._ir.checks import zero_if_all
from ..._ir.dims import Dim, least_size
from ..._ir.graph import Graph, Origin, Value, building, placeholder
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import move_axis, reshape
from ..._ir.types import FLOAT, Type
from ..._ir.windows import all_ints
from ..._runtime.session import Session
from ..._runtime.target import Target
from ...errors import OrtBridgeError

DOMAIN = "com.microsoft.nchwc"
_NOT_EMPTY = Origin("the image of a convolution must not be empty", "Check")


def kernel(op_type: str, inputs: Sequence[Value | None], shape: Sequence[Dim], **attrs: Any) -> Value:
    return emit(op_type, inputs, attrs, domain=DOMAIN, types=[Type(FLOAT, tuple(shape))])[0]


@cache
def block_size() -> int:
    """The number of channels in a block on this CPU, or 0 if it has no blocked kernels."""
    # Other processors' kernels are separate code, and we use these on shapes that the runtime never does.
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return 0
    with building({"": 20}):
        x = placeholder(Type(FLOAT, (1, 4, 1, 1)))
        graph = Graph([x], list(emit("ReorderInput", [x], {}, domain=DOMAIN, types=[Type(FLOAT)])))
    try:
        session = Session(graph, Target(threads=1))
    except OrtBridgeError:
        return 0
    (padded,) = session.own.run(None, {session.input_names[0]: np.zeros((1, 4, 1, 1), np.float32)})
    return int(padded.shape[1])


def whole_blocks(channels: int) -> int:
    return channels + -channels % block_size()


def is_image(x: Value) -> bool:
    """Whether `x` is a batch of 1-D or 2-D images, which is never empty, with a static number of channels."""
    shape = x.type.shape or ()
    return len(shape) in (3, 4) and 0 not in shape and isinstance(shape[1], int) and least_size(shape[0]) > 0


def image_shape(x: Value) -> list[Any]:
    """[N, C, H, W]; a 1-D image is one row."""
    return list(x.shape) if x.rank == 4 else [*x.shape[:2], 1, x.shape[2]]


def in_rows(x: Value) -> Value:
    """With its `image_shape`."""
    return x if x.rank == 4 else op.Unsqueeze(x, [2])


def pad_to(x: Value, sizes: Sequence[Any]) -> Value:
    """Append zeros along the first axes. Those that grow are static."""
    missing = [0 if size == present else size - present for size, present in zip(sizes, x.shape, strict=False)]
    return pad(x, [0] * x.rank, missing + [0] * (x.rank - len(missing)))


def pad(x: Value, heads: Sequence[int], tails: Sequence[int]) -> Value:
    return op.Pad(x, [*heads, *tails]) if any(heads) or any(tails) else x


def crop(x: Value, sizes: Sequence[Any], starts: Sequence[int] | None = None) -> Value:
    """Keep this much of the first axes; all of those that have None."""
    axes = [a for a, size in enumerate(sizes) if size is not None and not (all_ints(size) and size == x.shape[a])]
    if not axes:
        return x
    firsts = [starts[axis] if starts else 0 for axis in axes]
    y = op.Slice(x, firsts, [sizes[axis] + first for axis, first in zip(axes, firsts, strict=True)], axes)
    return assume_shape(y, tuple(sizes[a] if a in axes and all_ints(sizes[a]) else n for a, n in enumerate(y.shape)))


def block(x: Value) -> Value:
    batch, channels, height, width = image_shape(x)
    shape, x = [batch, whole_blocks(channels), height, width], in_rows(x)
    if height == width == 1:
        return pad_to(x, shape)
    if not least_size(height) or not least_size(width):
        # On an empty image the kernel divides by zero, where the plain Conv raises an error.
        x = assume_shape(op.Reshape(x, op.Shape(x) + zero_if_all(op.Size(x) > 0, _NOT_EMPTY)), x.shape)
    return kernel("ReorderInput", [pad_to(x, shape) if channels % 4 else x], shape)


def unblock(x: Value, channels: int) -> Value:
    batch, _, height, width = x.shape
    if height == width == 1:
        return crop(x, [None, channels])
    return kernel("ReorderOutput", [x], [batch, channels, height, width], channels=channels)


def channels_last(x: Value, channels: int) -> Value:
    """A blocked tensor as [N, H, W, C]."""
    batch, _, height, width = x.shape
    return kernel("ReorderOutput", [x], [batch, height, width, channels], channels=channels, channels_last=1)


def planes(x: Value) -> Value:
    """A blocked tensor with its true shape, and one axis for all blocks: [N * C / block, H, W, block]."""
    batch, channels, height, width = x.dims()
    return reshape(x, [batch * (channels // block_size()), height, width, block_size()])


def as_one_image(x: Value) -> Value:
    """The images of a blocked batch as further channels of the first."""
    batch, channels, height, width = x.dims()
    return reshape(x, [1, batch * channels, height, width])


def pixels_of(x: Value) -> Value:
    """A blocked tensor as [H, W, N, C], where whatever moves pixels moves long rows."""
    batch, channels, height, width = x.dims()
    if not all_ints(batch):  # the kernel's number of channels is an attribute
        return move_axis(channels_last(x, channels), 0, 2)
    return reshape(channels_last(as_one_image(x), batch * channels), [height, width, batch, channels])


def from_pixels(x: Value) -> Value:
    height, width, batch, channels = x.dims()
    rows = reshape(x, [1, height, width, batch * channels])
    x = kernel("ReorderInput", [rows], [1, rows.shape[3], *rows.shape[1:3]], channels_last=1)
    return reshape(x, [batch, channels, height, width])


class Layouts:
    """The blocked forms of a graph's values. Conversions that nobody reads drop out of the graph."""

    def __init__(self) -> None:
        self.blocked_forms: dict[Value, Value] = {}
        self._converted: dict[Value, Value] = {}

    def blocked(self, x: Value) -> Value:
        return self.blocked_forms[x] if x in self.blocked_forms else self._converted_once(x)

    def zero_filled(self, x: Value) -> Value:
        """For a sum over channels: zero weights would not silence a NaN in a spare lane."""
        return self._converted_once(x) if x.dim(1) % block_size() else self.blocked(x)

    def _converted_once(self, x: Value) -> Value:
        if x not in self._converted:
            self._converted[x] = block(x)
        return self._converted[x]

    def plain(self, blocked: Value, like: Value) -> Value:
        """The replacement for the value `like`, now computed as `blocked`."""
        blocked = assume_shape(blocked, (like.shape[0], blocked.shape[1], *image_shape(like)[2:]))
        x = unblock(blocked, like.dim(1))
        x = x if like.rank == 4 else assume_shape(op.Squeeze(x, [2]), like.shape)
        self.blocked_forms[x] = blocked
        return x
