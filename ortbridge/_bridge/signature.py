"""What a call must be given, and errors that say which argument is wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._ir.dims import contradict, describe
from .._ir.types import Type, dtype_name
from ..errors import InputError, ModelError
from .crossing import TORCH_DTYPES


class Signature:
    def __init__(self, inputs: Mapping[str, Type], weights: Mapping[str, Type] | None = None) -> None:
        weights = weights or {}
        self.labels = [*(f"input {name!r}" for name in inputs), *(f"weight {name!r}" for name in weights)]
        self.types = [*inputs.values(), *weights.values()]
        for label, type_ in zip(self.labels, self.types, strict=True):
            if type_.containers or type_.dtype not in TORCH_DTYPES:
                kind = " of ".join([*type_.containers, dtype_name(type_.dtype)])
                raise ModelError(f"the {label} is a {kind}, which no torch tensor can hold")

    def check(self, tensors: Sequence[Any]) -> None:
        if len(tensors) != len(self.types):
            listed = ", ".join(self.labels[:12]) + (", ..." if len(self.labels) > 12 else "")
            raise InputError(f"expected {len(self.types)} tensors ({listed}), but got {len(tensors)}")
        for label, type_, tensor in zip(self.labels, self.types, tensors, strict=True):
            if not isinstance(tensor, torch.Tensor):
                raise InputError(f"the {label} must be a torch.Tensor, not {type(tensor).__name__}")
            if tensor.layout != torch.strided or tensor.is_nested:
                raise InputError(f"the {label} must be a dense tensor")
            if tensor.dtype != TORCH_DTYPES[type_.dtype]:
                raise InputError(f"the {label} must be {TORCH_DTYPES[type_.dtype]}, but is {tensor.dtype}")
            if contradict(type_.shape, tuple(tensor.shape)):
                raise InputError(
                    f"the {label} must have shape {describe(type_.shape)}, but has {describe(tensor.shape)}"
                )
            if tensor.device != tensors[0].device:
                raise InputError(
                    f"the {label} is on {tensor.device}, but the {self.labels[0]} is on {tensors[0].device}"
                )
