"""The user's model as a function of torch tensors: its inputs, then chosen stored tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._compile.model_function import ModelFunction
from .._ir.types import FLOAT16, dtype_name
from .._tracing.modes import KEY_LIMIT, KEYS_PER_MASK
from ..errors import ModelError
from .crossing import can_cross
from .function import call
from .program import Program
from .rows import Programs
from .settings import Settings
from .signature import Signature


class TensorFunction:
    def __init__(self, name: str, model: ModelFunction, settings: Settings, recompute: bool = False) -> None:
        values = model.graph.outputs[: len(model.graph.outputs) - len(model.statistics)]
        for output, value in zip(model.output_names[::-1], values[::-1], strict=False):
            if not can_cross(value):
                kind = " of ".join([*value.type.containers, dtype_name(value.dtype)])
                raise ModelError(
                    f"the output {output!r} is a {kind}, which no torch tensor can hold; ask for the others by name"
                )
        self.model = model
        self.has_half_weights = any(type_.dtype == FLOAT16 for type_ in model.stored.values())
        keys = {"dropout keys:": model.types[-1]} if model.masks else {}
        self._programs = Programs(
            model.inputs,
            model.forward.source.inputs,
            lambda inputs: Program(
                name, model, Signature(inputs, model.stored | keys), settings, model.forward.rules, recompute
            ),
        )
        self._signature = Signature(model.inputs, model.stored)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        if len(tensors) != len(self._signature.types) or (self.model.masks and not torch.is_tensor(tensors[0])):
            self._signature.check(tensors)
        if masks := self.model.masks:
            tensors = [*tensors, torch.randint(KEY_LIMIT, (masks, KEYS_PER_MASK), device=tensors[0].device)]
        return call(self._programs(tensors), tensors)
