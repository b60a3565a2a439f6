"""Folding adapters into the weights that they adapt."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable

import ml_dtypes
import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ..._model.protos import printable
from ...errors import ModelError
from ..observing import refusal
from ..quantised_operators import unpacked
from .branches import Attachment
from .layers import Grid, Layer, Layers, Site, attribute


def fold(layers: Layers, adapters: Iterable[Attachment]) -> None:
    by_layer: dict[Layer, list[Attachment]] = defaultdict(list)
    for placed in adapters:
        by_layer[placed.layer].append(placed)
    squares = np.zeros(3)  # of the rounding error, of the adapters' change, and of the rounded weights
    replaced: list[str] = []
    for layer, own in by_layer.items():
        change = np.zeros(layer.shape, np.promote_types(own[0].adapter.a.dtype, np.float32))
        for adapter, _, columns in own:
            change[..., slice(None) if columns is None else slice(columns.start, columns.stop)] += adapter.change()
        by_tensor = defaultdict(list)
        for site in layer.sites if change.any() else ():
            by_tensor[site.weight, site.factor].append(site)
        for sites in by_tensor.values():
            stored = (change.T if sites[0].is_transposed else change) / sites[0].factor
            squares += _fold_into(layers, sites, stored, layer.path, replaced)
    layers.draft.drop_unread(replaced)
    error, changed, weights = np.sqrt(squares)
    if changed:
        warnings.warn(
            f"the merged weights were rounded again, with an error of {error / weights:.2%} of their size, which is "
            f"{error / changed:.0%} of what the adapters changed. To lose nothing, keep the adapters beside the "
            "weights, or merge after with_float_weights()",
            stacklevel=4,
        )


def _fold_into(layers: Layers, sites: list[Site], change: np.ndarray, path: str, replaced: list[str]) -> np.ndarray:
    draft, graph, site = layers.draft, layers.graph, sites[0]
    own_nodes = {id(node.proto) for s in sites for node in (*s.way, s.node)}
    on_the_way = {site.weight, *(node.output[0] for s in sites for node in s.way)}
    is_own = graph.results.isdisjoint(on_the_way) and all(
        id(node.proto) in own_nodes or node.op_type == "Shape" for name in on_the_way for node, _ in graph.readers[name]
    )
    old, squares = draft.read(graph.tensors[site.weight]), np.zeros(3)
    if site.grid is None:
        with np.errstate(over="ignore"):
            new = (old.astype(change.dtype) + change).astype(old.dtype)
        if (np.isfinite(old) & ~np.isfinite(new)).any():
            raise ModelError(printable(f"the merged weight of {path!r} is not finite in {old.dtype}"))
        if any(step.op_type == "QuantizeLinear" for step in site.way):
            used = _as_used(layers, site, new)
            squares = np.square([used - _as_used(layers, site, old) - change, change, used]).reshape(3, -1).sum(axis=1)
    else:
        new, squares = _rounded_again(layers, site, old, change, is_own)
    if is_own:
        draft.put(graph.tensors[site.weight], new)
        return squares
    # Another layer reads this tensor too, as a tied embedding does, and must not change with it.
    copy = draft.add_tensor(f"{path}.weight", new)
    for site in sites:
        name = copy
        for step in site.way:
            twin = site.node.scope.node.add()
            twin.CopyFrom(step.proto)
            twin.name, twin.input[0] = draft.node_names.claim(f"{step.proto.name}/merged"), name
            twin.output[0] = name = draft.names.claim(f"{step.proto.output[0]}/merged")
        replaced.append(site.node.proto.input[site.index])
        site.node.proto.input[site.index] = name
    return squares


def _as_used(layers: Layers, site: Site, weight: np.ndarray) -> np.ndarray:
    """A float weight that the graph itself rounds, after that, and the same way round as it is stored."""
    graph, is_turned = layers.graph, False
    for step in site.way:
        settings = {name: graph.tensors.get(graph.origin(name)[0]) for name in filter(None, step.input[1:])}
        feeds = {name: layers.draft.read(tensor) for name, tensor in settings.items() if tensor is not None}
        if len(feeds) < len(settings):
            raise refusal(step.proto, "rounds the weight by a computed scale; keep the adapters beside the weights")
        node = helper.make_node(step.op_type, list(filter(None, step.input)), ["result"])
        node.attribute.extend(step.proto.attribute)
        weight = np.asarray(*ReferenceEvaluator(node).run(None, {step.input[0]: weight, **feeds}))
        is_turned ^= step.op_type == "Transpose" and attribute(step, "perm", []) != [0, 1]
    return (weight.T if is_turned else weight).astype(np.float32)


def _rounded_again(
    layers: Layers, site: Site, old: np.ndarray, change: np.ndarray, is_own: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Zero points stay. A scale grows where that is allowed, and loses less than clipping would."""
    draft, graph, grid = layers.draft, layers.graph, site.grid
    assert grid is not None
    scale_tensor, zero_tensor = (graph.tensors.get(graph.origin(name)[0]) for name in (grid.scale, grid.zero))
    is_reordered = site.node.op_type == "MatMulNBits" and any(site.node.input[4:5])
    is_known = scale_tensor is not None and (zero_tensor is not None or not grid.zero) and 8 % (grid.bits or 8) == 0
    if scale_tensor is None or not is_known or is_reordered or "int" not in old.dtype.name:
        raise refusal(site.node.proto, "has weights that cannot be rounded again; merge after with_float_weights()")
    scales = draft.read(scale_tensor)
    zeros = None if zero_tensor is None else draft.read(zero_tensor)
    steps = unpacked(old.reshape(len(change), -1), grid.bits) if grid.bits else old
    limits = ml_dtypes.iinfo(old.dtype)
    low, high = (0, 2**grid.bits - 1) if grid.bits else (limits.min, limits.max)

    groups = _ScaleGroups(steps.shape, grid, scales.size)
    scale = groups.of_parameter(scales)
    if zeros is None:
        zero = np.array(2 ** (grid.bits - 1) if grid.bits else 0, np.float32)
    elif grid.bits and zeros.dtype == np.uint8:
        zero = groups.of_parameter(unpacked(zeros.reshape(len(steps), -1), grid.bits)[:, : scale.shape[1]])
    else:
        zero = groups.of_parameter(zeros)
    is_real = groups.of(np.ones(change.shape, bool))
    exact = ((groups.of(steps) - zero) * scale + groups.of(change)) * is_real

    def rounded(scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        quotients = np.divide(exact, scale, out=np.zeros_like(exact), where=scale != 0)
        whole = np.clip(np.rint(quotients + zero), low, high)
        return whole, np.square(((whole - zero) * scale - exact) * is_real).sum(axis=2, keepdims=True)

    whole, errors = rounded(scale)
    if is_own and not grid.is_pinned and len(graph.readers[grid.scale]) == 1 and grid.scale in graph.tensors:
        sign = np.where(scale < 0, np.float32(-1), np.float32(1))
        room = np.where(exact * sign > 0, high - zero, zero - low)
        needed = np.divide(np.abs(exact), room, out=np.zeros_like(exact), where=room > 0).max(axis=2, keepdims=True)
        wider = (sign * np.maximum(needed, np.abs(scale))).astype(scales.dtype).astype(np.float32)
        other, other_errors = rounded(wider)
        is_better = other_errors < errors
        whole, errors = np.where(is_better, other, whole), np.minimum(errors, other_errors)
        draft.put(scale_tensor, groups.back_to_parameter(np.where(is_better, wider, scale), scales))
    new = groups.back(whole)
    new = _packed(new.astype(np.uint8), grid.bits) if grid.bits else new.astype(np.int32).astype(old.dtype)
    return np.ascontiguousarray(new.reshape(old.shape)), np.array(
        [errors.sum(), np.square(change).sum(), np.square(exact).sum()]
    )


class _ScaleGroups:
    """A weight as [rows, groups, members], where the members of a group share a scale."""

    def __init__(self, shape: tuple[int, ...], grid: Grid, scale_count: int) -> None:
        self._shape, self._block = shape, grid.block
        self._axis = grid.axis if grid.block or scale_count > 1 else 0
        self._count = scale_count

    def of(self, array: np.ndarray) -> np.ndarray:
        if not self._block:
            return np.moveaxis(array, self._axis, 0).astype(np.float32).reshape(self._count, 1, -1)
        rows = np.moveaxis(array, self._axis, -1).astype(np.float32).reshape(-1, array.shape[self._axis])
        width = math.ceil(self._shape[self._axis] / self._block) * self._block
        return np.pad(rows, [(0, 0), (0, width - rows.shape[1])]).reshape(len(rows), -1, self._block)

    def back(self, groups: np.ndarray) -> np.ndarray:
        end = -1 if self._block else 0
        moved = np.moveaxis(np.broadcast_to(0, self._shape), self._axis, end).shape
        values = groups.reshape(len(groups), -1)[:, : moved[-1]] if self._block else groups
        return np.moveaxis(values.reshape(moved), end, self._axis)

    def of_parameter(self, array: np.ndarray) -> np.ndarray:
        if not self._block:
            return array.astype(np.float32).reshape(-1, 1, 1)
        rows = math.prod(self._shape) // self._shape[self._axis]
        return np.moveaxis(array, self._parameter_axis(array), -1).astype(np.float32).reshape(rows, -1, 1)

    def back_to_parameter(self, groups: np.ndarray, old: np.ndarray) -> np.ndarray:
        if self._block:
            axis = self._parameter_axis(old)
            groups = np.moveaxis(groups.reshape(np.moveaxis(old, axis, -1).shape), -1, axis)
        return np.array(groups.reshape(old.shape), old.dtype, order="C")

    def _parameter_axis(self, array: np.ndarray) -> int:
        return self._axis if array.ndim == len(self._shape) else -1  # MatMulNBits may store them flat


def _packed(rows: np.ndarray, bits: int) -> np.ndarray:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.bitwise_or.reduce(rows.reshape(len(rows), -1, len(shifts)) << shifts, axis=2)
