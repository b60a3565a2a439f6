"""The arrays that a user passes for one run of a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._ir.dims import contradict, describe
from .._ir.types import STRING, Type, numpy_dtype
from ..errors import InputError
from .protos import unknown_name
from .source import Source


def checked_feeds(source: Source, inputs: Any) -> dict[str, Any]:
    """Arrays by name, in order, or a lone one, as contiguous arrays of the model's types, by name."""
    if not isinstance(inputs, Mapping):
        arrays = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        if len(arrays) != len(source.inputs):
            raise InputError(f"the model has the inputs {list(source.inputs)}, but got {len(arrays)} array(s)")
        inputs = dict(zip(source.inputs, arrays, strict=True))
    if unknown := [name for name in inputs if name not in source.inputs]:
        raise InputError(unknown_name("input", unknown[0], source.inputs))
    if missing := [name for name in source.inputs if name not in inputs]:
        raise InputError(f"the input {missing[0]!r} is missing")
    return {name: _checked(name, type_, inputs[name]) for name, type_ in source.inputs.items()}


def _checked(name: str, type_: Type, value: Any) -> Any:
    if type_.containers:
        return value
    array, dtype = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value), numpy_dtype(type_.dtype)
    fits = type_.dtype == STRING or np.can_cast(array.dtype, dtype, "same_kind")
    if not fits or contradict(array.shape, type_.shape):
        raise InputError(
            f"the input {name!r} must be {dtype.name} of shape {describe(type_.shape)}, "
            f"but got {array.dtype.name} of shape {describe(array.shape)}"
        )
    return np.asarray(array, dtype, order="C")
