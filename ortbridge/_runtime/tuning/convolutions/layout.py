"""The runtime's blocked layout, which its fastest CPU kernels use.

A blocked tensor declares the shape [N, C, H, W] but holds [N, C / block, H, W, block]. C is rounded up to
whole blocks; the spare lanes hold finite numbers that mean nothing.
"""

from __future__ import annotations

import platform
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ...._graph.builder import emit, op
from ...._graph.dims import static_size
from ...._graph.ir import Graph, Value, building, placeholder
from ...._graph.tensors import reshape
from ...._graph.types import FLOAT, Type
from ....errors import OrtBridgeError
from ...session import Session
from ...target import Target

DOMAIN = "com.microsoft.nchwc"


def kernel(op_type: str, inputs: Sequence[Value | None], shape: Sequence[int], **attrs: Any) -> Value:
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


def sizes_of(x: Value) -> list[int]:
    return [int(size) for size in x.shape]


def is_image(x: Value) -> bool:
    """Whether `x` is a batch of 1-D or 2-D images with a static shape."""
    return bool(static_size(x.type.shape)) and x.rank in (3, 4)


def image_shape(x: Value) -> list[int]:
    """[N, C, H, W]; a 1-D image is one row."""
    sizes = sizes_of(x)
    return sizes if len(sizes) == 4 else [*sizes[:2], 1, sizes[2]]


def pad_to(x: Value, sizes: Sequence[int]) -> Value:
    """Append zeros along the first axes."""
    missing = [size - present for size, present in zip(sizes, sizes_of(x), strict=False)]
    return pad(x, [0] * x.rank, missing + [0] * (x.rank - len(missing)))


def pad(x: Value, heads: Sequence[int], tails: Sequence[int]) -> Value:
    return op.Pad(x, [*heads, *tails]) if any(heads) or any(tails) else x


def crop(x: Value, sizes: Sequence[int], starts: Sequence[int] | None = None) -> Value:
    """Keep this much of the first axes."""
    if sizes_of(x)[: len(sizes)] == list(sizes):
        return x
    starts = starts or [0] * len(sizes)
    return op.Slice(x, list(starts), [start + size for start, size in zip(starts, sizes, strict=True)])


def block(x: Value) -> Value:
    batch, channels, height, width = image_shape(x)
    shape = [batch, whole_blocks(channels), height, width]
    x = reshape(x, [batch, channels, height, width])
    if height * width == 1:
        return pad_to(x, shape)
    return kernel("ReorderInput", [pad_to(x, shape) if channels % 4 else x], shape)


def unblock(x: Value, channels: int) -> Value:
    batch, _, height, width = sizes_of(x)
    if height * width == 1:
        return crop(x, [batch, channels])
    return kernel("ReorderOutput", [x], [batch, channels, height, width], channels=channels)


def channels_last(x: Value, channels: int) -> Value:
    """A blocked tensor as [N, H, W, C]."""
    batch, _, height, width = sizes_of(x)
    return kernel("ReorderOutput", [x], [batch, height, width, channels], channels=channels, channels_last=1)


def planes(x: Value) -> Value:
    """A blocked tensor with its true shape, and one axis for all blocks: [N * C / block, H, W, block]."""
    batch, channels, height, width = sizes_of(x)
    return reshape(x, [batch * channels // block_size(), height, width, block_size()])


def as_one_image(x: Value) -> Value:
    """The images of a blocked batch as further channels of the first."""
    batch, channels, height, width = sizes_of(x)
    return reshape(x, [1, batch * channels, height, width])


class Layouts:
    """The blocked twins of a graph's values. Conversions that nobody reads drop out of the graph."""

    def __init__(self) -> None:
        self.twins: dict[Value, Value] = {}
        self._converted: dict[Value, Value] = {}

    def blocked(self, x: Value) -> Value:
        if x not in self.twins and x not in self._converted:
            self._converted[x] = block(x)
        return self.twins[x] if x in self.twins else self._converted[x]

    def plain(self, twin: Value, like: Value) -> Value:
        """The replacement for the value `like`, now computed as `twin`."""
        x = reshape(unblock(twin, sizes_of(like)[1]), sizes_of(like))
        self.twins[x] = twin
        return x
