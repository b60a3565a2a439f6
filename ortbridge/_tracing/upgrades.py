"""Operators of older opsets, restated in the working one.

An upgrade gets the node's opset, inputs and attributes. It edits the last two in place, or returns the
node's outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._ir.builder import like, literal, op
from .._ir.graph import Value
from .._ir.tensors import reshape, reshape_like
from .._ir.traits import REDUCTIONS
from .._ir.types import FLOAT
from .expansions.standard import normalise_instances

_Inputs = list[Any]
_Attrs = dict[str, Any]
_Upgrade = Callable[[int, _Inputs, _Attrs, int], Value | Sequence[Value] | None]
_UPGRADES: dict[str, tuple[int, _Upgrade]] = {}


def upgrade(op_type: str, opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> Value | Sequence[Value] | None:
    changed_in, apply = _UPGRADES.get(op_type, (0, None))
    return apply(opset, inputs, attrs, count) if apply and opset < changed_in else None


def _before(changed_in: int, *op_types: str) -> Callable[[_Upgrade], _Upgrade]:
    def register(function: _Upgrade) -> _Upgrade:
        _UPGRADES.update(dict.fromkeys(op_types, (changed_in, function)))
        return function

    return register


def _became_inputs(changed_in: int, op_types: Sequence[str], *names: str) -> None:
    @_before(changed_in, *op_types)
    def move(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> None:
        moved = [attrs.pop(name, None) for name in names]
        inputs += [literal(item) if isinstance(item, list) else item for item in moved]


_became_inputs(10, ["Slice"], "starts", "ends", "axes")
_became_inputs(11, ["Clip"], "min", "max")
_became_inputs(11, ["Pad"], "pads", "value")
_became_inputs(12, ["Dropout"], "ratio")
_became_inputs(13, ["Squeeze", "Unsqueeze", "ReduceSum"], "axes")
_became_inputs(18, [name for name in REDUCTIONS if name != "ReduceSum"], "axes")


@_before(10, "TopK")
def _top_k(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> None:
    inputs.append([attrs.pop("k")])


@_before(18, "Split")
def _split(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> None:
    if "split" in attrs:
        inputs.append(literal(attrs.pop("split")))
    if len(inputs) < 2 or inputs[1] is None:
        attrs["num_outputs"] = count


def _along_flattened_axes(op_type: str) -> None:
    @_before(13, op_type)
    def flatten(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> Value | None:
        x, axis = inputs[0], attrs.setdefault("axis", 1)
        if axis == -1 or (x.type.shape is not None and axis == x.rank - 1):
            return None
        return reshape_like(getattr(op, op_type)(op.Flatten(x, axis=axis), axis=-1), x)


for _name in ("Softmax", "LogSoftmax", "Hardmax"):
    _along_flattened_axes(_name)


@_before(1000, "Scatter")
def _scatter(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> Value:
    return op.ScatterElements(*inputs, **attrs)


@_before(10, "DynamicSlice")
def _dynamic_slice(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> Value:
    return op.Slice(*inputs)


@_before(9, "MeanVarianceNormalization")
def _mean_variance_normalization(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> Value:
    (x,), axes = inputs, [0, 1, 2, 3] if attrs.get("across_channels") else [0, 2, 3]
    if attrs.get("normalize_variance", 1):
        return op.MeanVarianceNormalization(x, axes=axes)
    return x - op.ReduceMean(x, axes)


@_before(13, "Resize", "Upsample")
def _resize(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> Value:
    if opset >= 11:
        # An empty tensor used to stand for an omitted one.
        x, *rest = inputs
        return op.Resize(x, *(None if v is None or v.type.shape == (0,) else v for v in rest), **attrs)
    x, scales = inputs[0], literal(attrs["scales"], FLOAT) if "scales" in attrs else inputs[1]
    mode = attrs.get("mode", "nearest")

    def resize(x: Value, scales: Value, rounding: str) -> Value:
        return op.Resize(
            x,
            None,
            scales,
            mode="linear" if mode == "bilinear" else mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode=rounding,
        )

    if mode != "nearest" or opset < 10 or (scales.data is not None and (scales.data >= 1).all()):
        return resize(x, scales, "floor")
    # Opset 10 rounds down on the axes it enlarges, and up on those it shrinks.
    shrunk = resize(x, op.Min(scales, 1), "ceil")
    if scales.data is not None and (scales.data <= 1).all():
        return shrunk
    # The runtime merely copies if no size changes. Doubling the shrunk axes for a moment prevents that.
    detour = op.Where(scales < 1, like(2, scales), 1)
    return resize(resize(shrunk, op.Max(scales, detour), "floor"), 1 / detour, "floor")


@_before(14, "BatchNormalization")
def _batch_normalization(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> Value | None:
    if count > 1:
        attrs["training_mode"] = 1
    if attrs.pop("spatial", 1):
        return None
    x, *statistics = inputs
    flat = op.BatchNormalization(op.Flatten(x), *(reshape(v, [-1]) for v in statistics), **attrs)
    return reshape_like(flat, x)


@_before(16, "RoiAlign")
def _roi_align(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> None:
    attrs["coordinate_transformation_mode"] = "output_half_pixel"


@_before(20, "GridSample")
def _grid_sample(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> None:
    attrs["mode"] = attrs.get("mode", "linear").removeprefix("bi")


@_before(20, "DFT")
def _dft(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> None:
    inputs += [None] * (2 - len(inputs)) + [np.array(attrs.pop("axis", 1), np.int64)]


@_before(21, "GroupNormalization")
def _group_normalization(opset: int, inputs: _Inputs, attrs: _Attrs, count: int) -> Value:
    """Scale and bias were per group, which is InstanceNormalization of the groups."""
    x, scale, bias = inputs
    groups = op.Reshape(x, [0, attrs["num_groups"], -1])
    return reshape_like(normalise_instances(groups, scale, bias, attrs.get("epsilon", 1e-5)), x)
