"""New values for a model's stored tensors, in other shapes too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from .._ir.types import numpy_dtype
from .._model.draft import Draft
from .._model.protos import constants_in, unknown_name
from .._model.source import Source, separate
from .._model.stored import overwrite
from .._model.weights import resolve_alias
from ..errors import InputError, ModelError
from .settling import settled


def with_weights(source: Source, values: Mapping[str, Any]) -> Source:
    if not isinstance(values, Mapping):
        raise InputError(f"the values are a dict from weight names to arrays, not {type(values).__name__}")
    arrays = {resolve_alias(source, name): _as_array(name, value) for name, value in values.items()}
    if len(arrays) < len(values):
        raise InputError("a weight is given twice, under its name and under its alias")
    alike = {n: a for n, a in arrays.items() if n in source.stored and a.shape == source.stored[n].type.shape}
    others = {name: array for name, array in arrays.items() if name not in alike}
    current = source.updated(alike)
    draft = Draft(current)
    for name, entry in draft.stored().items():
        if entry.merged_with is not None and (name in others or entry.merged_with in others):
            separate(draft.proto, entry, current.value(name))
    stored, constants = draft.stored(), constants_in(draft.graph)
    for name, array in others.items():
        if name in stored:
            holder, array = stored[name].holder, source.cast_for(name, array)
        elif name in constants:
            holder, array = constants[name], _exactly(name, array, constants[name])
        else:
            raise ModelError(unknown_name("weight", name, stored))
        if isinstance(holder, TensorProto):
            draft.put(holder, array)
        elif array.ndim == len(stored[name].type.shape or ()):
            overwrite(holder, array)
        else:
            raise InputError(f"the weight {name!r} is an attribute, and cannot have {array.ndim} dimensions")
    read_as = [stored[name].reads_as if name in stored else name for name in others]
    return settled(draft, source, reshaped=read_as, run=bool(others))


def _as_array(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"the weight {name!r} must be an array: {error}") from error
    if array.dtype.kind not in "biufV":
        raise InputError(f"the weight {name!r} must hold real numbers, not {array.dtype.name}")
    return array


def _exactly(name: str, array: np.ndarray, tensor: TensorProto) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        cast = array.astype(numpy_dtype(tensor.data_type))
    if not np.array_equal(cast, array):
        raise InputError(f"the tensor {name!r} is of type {cast.dtype.name}, which cannot hold these values")
    return cast
