"""Output sizes of image operators, where ONNX's inference gives up or disagrees with the runtime."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .dims import Dim, fresh_dim, product
from .graph import Value
from .inference import output_types, sizes_in
from .types import Type


def is_given(value: Value | None) -> bool:
    """An empty tensor stands for an omitted one."""
    return value is not None and value.type.shape != (0,)


@output_types("Resize")
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> Type:
    """The runtime rounds in float32, ONNX in float64."""
    shape = list(x.shape)
    listed = axes or range(x.rank)
    old = [shape[axis] for axis in listed]
    new: list[Any] = [None] * len(old)
    if is_given(sizes):
        new = sizes_in(sizes) or new
        if keep_aspect_ratio_policy != "stretch":
            new = _keeping_aspect_ratio(old, new, keep_aspect_ratio_policy)
    elif scales.data is not None:
        new = [_scaled(size, scale) for size, scale in zip(old, scales.data, strict=True)]
    for axis, size in zip(listed, new, strict=True):
        shape[axis] = fresh_dim() if size is None or (isinstance(size, int) and size < 0) else size
    return Type(x.dtype, tuple(shape))


@output_types("DeformConv")
def _deform_conv(x: Value, w: Value, offset: Value, *rest: Any, **_: Any) -> Type:
    return Type(x.dtype, (x.shape[0], w.shape[0], *offset.shape[2:]))


def _scaled(size: Dim, scale: np.float32) -> Dim | None:
    if not 0 < scale < 2**24:
        return None
    if isinstance(size, int):
        return int(scale * np.float32(size))
    return product([size, int(scale)]) if scale % 1 == 0 else None


def _keeping_aspect_ratio(old: list[Any], limits: list[Any], policy: str) -> list[Any]:
    if not all(isinstance(size, int) and size > 0 for size in (*old, *limits)):
        return [None] * len(old)
    ratios = np.array(limits, np.float32) / np.array(old, np.float32)
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    return [math.floor(float(scale * np.float32(size)) + 0.5) for size in old]
