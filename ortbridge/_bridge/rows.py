"""Choosing the program for a call of a model whose batch size is fixed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from .._compile.rows import fixed_rows
from .._ir.dims import fresh_dim
from .._ir.types import Type
from ..errors import InputError
from .program import Program


class Programs:
    """One for the declared sizes, and one for each set of inputs that has come with another number of rows.

    `make` takes the types of the inputs. Only those that are `batchable` may have other rows.
    """

    def __init__(
        self, inputs: Mapping[str, Type], batchable: Mapping[str, Type], make: Callable[[dict[str, Type]], Program]
    ) -> None:
        self._inputs, self._make = dict(inputs), make
        sizes = [fixed_rows(type_) if name in batchable else None for name, type_ in inputs.items()]
        self._fixed = [(position, size) for position, size in enumerate(sizes) if size is not None]
        self._programs: dict[tuple[int, ...], Program] = {(): make(self._inputs)}

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Program:
        try:
            changed = tuple([position for position, size in self._fixed if tensors[position].shape[0] != size])
        except (AttributeError, IndexError):
            changed = ()  # the program names the argument at fault
        if len(changed) > 1 and len({len(tensors[position]) for position in changed}) > 1:
            rows = ", ".join(f"{list(self._inputs)[position]!r} has {len(tensors[position])}" for position in changed)
            raise InputError(f"the inputs must have the same number of rows, but {rows}")
        if changed not in self._programs:
            types, any_rows = dict(self._inputs), fresh_dim()
            for name in (list(types)[position] for position in changed):
                types[name] = types[name].with_shape((any_rows, *(types[name].shape or ())[1:]))
            self._programs[changed] = self._make(types)
        return self._programs[changed]
