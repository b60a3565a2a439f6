"""The weights as the optimiser sees them: in at least float32, mirrored rows held once, small ones packed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._graph.builder import op
from .._graph.ir import Value
from .._graph.source import Source
from .._graph.tensors import cast, narrow, reshape
from .._graph.types import DOUBLE, FLOAT, Type, numpy_dtype
from ..errors import InputError

MIRRORED_KEY = "ortbridge.mirrored"

# Up to here, copying a tensor into and out of a pack costs less than the nodes that packing saves.
_LARGEST_PACKED = 2**14

Arrays = dict[str, np.ndarray]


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
        dtype, shape = entry.type.dtype, tuple(map(int, entry.type.shape or ()))
        shape = (entry.size // 2,) if name in mirrored else shape
        found.append(Parameter(name, dtype, DOUBLE if dtype == DOUBLE else FLOAT, shape, name in mirrored))
    return found


class Layout:
    """Which tensor of the step holds each parameter. A pack is one row, which most biases join as they are."""

    def __init__(self, parameters: Sequence[Parameter], packed: bool) -> None:
        groups: dict[object, list[Parameter]] = defaultdict(list)
        for parameter in parameters:
            groups[parameter.dtype if packed and parameter.size <= _LARGEST_PACKED else parameter.name].append(
                parameter
            )
        self.groups = list(groups.values())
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
            ).reshape(tuple(map(int, type_.shape or ())))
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

    def model_values(self, tensors: Sequence[Value]) -> dict[str, Value]:
        """The weights as the model reads them."""
        values = {}
        for group, tensor in zip(self.groups, tensors, strict=True):
            sizes = [parameter.size for parameter in group]
            parts = [tensor] if len(group) == 1 else op.Split(tensor, sizes, axis=1, outputs=len(group))
            for parameter, part in zip(group, parts, strict=True):
                whole = parameter.whole_value(reshape(part, list(parameter.shape)))
                values[parameter.name] = cast(whole, parameter.model_dtype)
        return values

    def select(self, tensors: Sequence[Value], names: Collection[str]) -> list[Value]:
        """The tensors that hold the named parameters, with zeros in place of the others."""
        selected = []
        for group, tensor in zip(self.groups, tensors, strict=True):
            wanted = [parameter.name in names for parameter in group]
            if any(wanted):
                selected.append(tensor if all(wanted) else tensor * np.repeat(wanted, [p.size for p in group]))
        return selected
