"""The weights as the optimiser sees them: in at least float32, mirrored rows held once, small ones packed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._ir.builder import emit, op
from ..._ir.graph import Value
from ..._ir.tensors import cast, narrow, reshape
from ..._ir.types import DOUBLE, FLOAT, Type, numpy_dtype
from ..._model.source import Source
from ...errors import InputError

MIRRORED_KEY = "ortbridge.mirrored"

# Up to here, copying a tensor into and out of a pack costs less than the nodes that packing saves.
_LARGEST_PACKED = 2**14

Arrays = dict[str, np.ndarray]


def sizes_of(type_: Type) -> tuple[int, ...]:
    """The shape of a type that is known to be static."""
    shape: Any = type_.shape or ()
    return shape


def mirrored_weights(source: Source) -> list[str]:
    """skl2onnx writes a binary linear model, which has one logit, as the two rows [−w, w]."""
    found = [entry.value for entry in source.proto.metadata_props if entry.key.startswith(MIRRORED_KEY)]
    for node in source.proto.graph.node:
        if node.op_type == "LinearClassifier":
            names = [f"{node.output[0]}.{part}" for part in ("coefficients", "intercepts")]
            two_rows = names[1] in source.stored and source.stored[names[1]].size == 2
            if two_rows and all(name in source.stored and _is_mirrored(source.value(name)) for name in names):
                found += names
    return found


def _is_mirrored(array: np.ndarray) -> bool:
    half = array.size // 2
    return np.array_equal(array[:half], -array[half:])


class Parameter(NamedTuple):
    name: str
    model_dtype: int
    dtype: int
    shape: tuple[int, ...]  # of the part that is free to move
    is_mirrored: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def free_part(self, array: np.ndarray) -> np.ndarray:
        if self.is_mirrored and not _is_mirrored(array):
            raise InputError(f"the two rows of {self.name!r} stand for one logit, so they must be [-w, w]")
        return array[self.size :] if self.is_mirrored else array

    def whole(self, free: np.ndarray) -> np.ndarray:
        return np.concatenate([-free, free]) if self.is_mirrored else free

    def free_value(self, whole: Value) -> Value:
        return narrow(whole, 0, self.size) if self.is_mirrored else whole

    def whole_value(self, free: Value) -> Value:
        return op.Concat(-free, free, axis=0) if self.is_mirrored else free


def parameters_of(source: Source, names: Sequence[str]) -> list[Parameter]:
    mirrored = set(mirrored_weights(source))
    found = []
    for name in names:
        entry = source.stored[name]
        dtype, shape = entry.type.dtype, sizes_of(entry.type)
        shape = (entry.size // 2,) if name in mirrored else shape
        found.append(Parameter(name, dtype, DOUBLE if dtype == DOUBLE else FLOAT, shape, name in mirrored))
    return found


class Layout:
    """Which tensor of the step holds each parameter. A pack is one row, which most biases join as they are.

    Parameters share a pack only if they have the same entry in `first_steps`, so that each tensor has one age.
    """

    def __init__(
        self, parameters: Sequence[Parameter], packed: bool, first_steps: Mapping[str, int] | None = None
    ) -> None:
        first_steps = first_steps or {}
        groups: dict[object, list[Parameter]] = defaultdict(list)
        for parameter in parameters:
            pack = parameter.dtype, first_steps.get(parameter.name, 0)
            groups[pack if packed and parameter.size <= _LARGEST_PACKED else parameter.name].append(parameter)
        self.parameters, self.groups = list(parameters), list(groups.values())
        self.first_steps = [first_steps.get(group[0].name, 0) for group in self.groups]
        self.types = [
            Type(group[0].dtype, group[0].shape if len(group) == 1 else (1, sum(p.size for p in group)))
            for group in self.groups
        ]

    def pack(self, free: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """New arrays; a parameter that is missing is zero."""
        return [
            np.concatenate(
                [free[p.name].reshape(-1) if p.name in free else np.zeros(p.size) for p in group],
                dtype=numpy_dtype(type_.dtype),
            ).reshape(sizes_of(type_))
            for group, type_ in zip(self.groups, self.types, strict=True)
        ]

    def unpack(self, arrays: Sequence[np.ndarray]) -> Arrays:
        free = {}
        for group, array in zip(self.groups, arrays, strict=True):
            start = 0
            for parameter in group:
                free[parameter.name] = array.reshape(-1)[start : start + parameter.size].reshape(parameter.shape)
                start += parameter.size
        return free

    def parts(self, tensors: Sequence[Value]) -> dict[str, Value]:
        """`unpack` in a graph."""
        values: dict[str, Value] = {}
        for group, tensor in zip(self.groups, tensors, strict=True):
            sizes = [parameter.size for parameter in group]
            # Inference does not read a long list of sizes.
            types = [tensor.type.with_shape((1, size)) for size in sizes]
            parts = [tensor] if len(group) == 1 else emit("Split", [tensor, sizes], {"axis": 1}, len(group), "", types)
            values |= {p.name: reshape(part, list(p.shape)) for p, part in zip(group, parts, strict=True)}
        return values

    def joined(self, parts: Mapping[str, Value]) -> list[Value]:
        """`pack` in a graph."""
        return [
            op.Concat(*(reshape(parts[p.name], [1, p.size]) for p in group), axis=1)
            if group[1:]
            else parts[group[0].name]
            for group in self.groups
        ]

    def model_values(self, tensors: Sequence[Value]) -> dict[str, Value]:
        """The weights as the model reads them."""
        parts = self.parts(tensors)
        return {p.name: cast(p.whole_value(parts[p.name]), p.model_dtype) for p in self.parameters}

    def select(self, tensors: Sequence[Value], names: Collection[str]) -> list[Value | None]:
        """Each tensor with zeros in place of the parameters that are not named; None if it holds no other."""
        selected: list[Value | None] = []
        for group, tensor in zip(self.groups, tensors, strict=True):
            wanted = [parameter.name in names for parameter in group]
            if all(wanted) or not any(wanted):
                selected.append(tensor if wanted[0] else None)
            else:
                selected.append(tensor * np.repeat(wanted, [parameter.size for parameter in group]))
        return selected
