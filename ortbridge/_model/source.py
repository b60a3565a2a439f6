"""The user's own model: its signature, its stored values, and copies of it with new values."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import AttributeProto, ModelProto, TensorProto, helper, numpy_helper

from .._ir.graph import LOWEST_WORKING_OPSET
from .._ir.types import Type, numpy_dtype, type_from_proto
from ..errors import InputError, ModelError
from .checking import check_model
from .limits import check_limits
from .protos import auxiliary_tensors, tensors, unknown_name
from .reading import LoadedModel, ModelLike, is_external, read_model, read_tensor
from .saving import save_model, save_with_side_file
from .stored import Stored, catalogue, overwrite
from .streaming import raw_bytes
from .transposes import share_transposes

BULKY_BYTES = 1024
_LARGEST_SINGLE_FILE = 2**31 - 2**20

_Arrays = Mapping[str, np.ndarray]


class Source(LoadedModel):
    """A model as it came. The data of large tensors is kept apart, so that no size is too large to copy."""

    def __init__(self, proto: ModelProto, bulk: dict[int, np.ndarray], has_side_file: bool) -> None:
        self.proto = proto
        self.has_side_file = has_side_file
        self._bulk = bulk
        # Sessions share a constant by its array, so a tensor in the proto gives the same one while any holds it.
        self._unpacked: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        self._tensors = list(tensors(proto))  # holding them keeps their ids valid
        self._positions = {id(tensor): position for position, tensor in enumerate(self._tensors)}

    @classmethod
    def load(cls, model: ModelLike) -> Source:
        if isinstance(model, LoadedModel):
            return model._shared_source()
        apart: dict[int, np.ndarray] = {}
        proto, path = read_model(model, apart)
        check_limits(proto)
        check_model(proto)
        bulk, has_side_file = {}, False
        for tensor in filter(is_external, auxiliary_tensors(proto)):
            _take_in(tensor, read_tensor(tensor, path))
        for position, tensor in enumerate(tensors(proto)):
            array = read_tensor(tensor, path, apart.pop(position, None))
            has_side_file |= is_external(tensor)
            if array.nbytes >= BULKY_BYTES and (is_external(tensor) or tensor.HasField("raw_data")):
                bulk[position] = array
                _take_in(tensor, None)
            elif is_external(tensor):
                # The runtime reads shapes and axes only from the model file itself.
                _take_in(tensor, array)
            del array  # a transpose must be free to go
        multiplied = {name for node in proto.graph.node if node.op_type == "MatMul" for name in node.input[1:]}
        share_transposes(bulk, (n for n, tensor in enumerate(proto.graph.initializer) if tensor.name in multiplied))
        # Protobuf frees emptied fields only with the whole message.
        return cls(_copy(proto), bulk, has_side_file)

    def _shared_source(self) -> Source:
        return Source(self.proto, dict(self._bulk), self.has_side_file)

    def __reduce__(self) -> tuple[Any, ...]:
        return Source.from_data, (self.to_data(),)

    def to_data(self) -> dict[str, Any]:
        """Plain data for `from_data`. This layout is part of every stored format."""
        return {"graph": self.proto.SerializeToString(), "bulk": dict(self._bulk), "side_file": self.has_side_file}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Source:
        return cls(ModelProto.FromString(data["graph"]), dict(data["bulk"]), data["side_file"])

    @cached_property
    def stored(self) -> dict[str, Stored]:
        return catalogue(self.proto)

    @cached_property
    def inputs(self) -> dict[str, Type]:
        """The inputs that must be fed: those without an initializer."""
        graph = self.proto.graph
        defaults = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
        return {item.name: type_from_proto(item.type) for item in graph.input if item.name not in defaults}

    @cached_property
    def output_names(self) -> list[str]:
        return [output.name for output in self.proto.graph.output]

    @cached_property
    def declared_opsets(self) -> dict[str, int]:
        return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in self.proto.opset_import}

    @cached_property
    def opsets(self) -> dict[str, int]:
        """The opsets that graphs made from this model are built in."""
        opsets = {o.domain: o.version for f in self.proto.functions for o in f.opset_import} | self.declared_opsets
        return opsets | {"": max(opsets.get("", 0), LOWEST_WORKING_OPSET)}

    def read(self, holder: TensorProto | AttributeProto) -> np.ndarray:
        if isinstance(holder, AttributeProto):
            return np.array(helper.get_attribute_value(holder), np.float32)
        position = self._positions.get(id(holder))
        if position is None:
            return read_tensor(holder)
        array = self._bulk.get(position, self._unpacked.get(position))
        if array is None:
            array = self._unpacked[position] = read_tensor(holder)
        return array

    def value(self, name: str) -> np.ndarray:
        """A stored tensor's values. The array may be shared and read-only."""
        return np.asarray(self.read(self.stored[name].holder), order="C")

    def release(self, names: Iterable[str]) -> None:
        """Drop the data of tensors that the caller now holds, and will pass whenever they are needed.

        Those with values that are not finite stay, so that saving can tell which were so from the start. So do
        those that a running statistic was merged with, which still reads them.
        """
        for name in names:
            position = self._positions.get(id(self.stored[name].holder), -1)
            if position in self._bulk and position not in self._merged and _is_finite(self._bulk[position]):
                del self._bulk[position]

    @cached_property
    def _merged(self) -> set[int | None]:
        return {self._positions.get(id(entry.holder)) for entry in self.stored.values() if entry.merged_with}

    def to_proto(self) -> ModelProto:
        return self.with_values({})

    def with_values(self, values: _Arrays) -> ModelProto:
        """The user's graph, with the given stored tensors changed."""
        changed = self.updated(values, copy=False)
        for tensor, array in changed.bulk():
            _take_in(tensor, array)
        return changed.proto

    def save(self, path: str | os.PathLike[str], values: _Arrays) -> None:
        """Write `with_values(values)`, straight from the arrays."""
        changed = self.updated(values, copy=False)
        proto, bulk = changed.proto, changed.bulk()
        size = proto.ByteSize() + sum(array.nbytes for _, array in bulk)
        if bulk and (self.has_side_file or size > _LARGEST_SINGLE_FILE):
            save_with_side_file(proto, bulk, path)
        else:
            save_model(proto, path, bulk)

    def bulk(self) -> list[tuple[TensorProto, np.ndarray]]:
        """The emptied tensors of `proto`, with their data."""
        return [(self._tensors[position], array) for position, array in self._bulk.items()]

    def updated(self, values: _Arrays, *, copy: bool = True) -> Source:
        """The same model with the given stored tensors changed. Without `copy` it may hold those very arrays."""
        values = {name: self._checked(name, array, copy) for name, array in values.items()}
        changed = Source(_copy(self.proto), dict(self._bulk), self.has_side_file)
        for name, entry in changed.stored.items():
            if entry.merged_with is not None:
                own = values[name] if name in values else self.value(name)
                shared = values[entry.merged_with] if entry.merged_with in values else self.value(name)
                if not np.array_equal(own, shared):
                    separate(changed.proto, entry, own)
            elif name in values:
                if isinstance(entry.holder, TensorProto) and _is_emptied(entry.holder) and entry.size:
                    changed._bulk[changed._positions[id(entry.holder)]] = values[name]
                else:
                    overwrite(entry.holder, values[name])
        return Source.of_parts(changed.proto, changed.bulk(), self.has_side_file)

    @classmethod
    def of_parts(cls, proto: ModelProto, bulk: Iterable[tuple[TensorProto, np.ndarray]], has_side_file: bool) -> Source:
        """From a model, and the data of its emptied tensors wherever those have been moved."""
        held = {id(tensor): (tensor, array) for tensor, array in bulk}
        found = {position: held[id(t)][1] for position, t in enumerate(tensors(proto)) if id(t) in held}
        return cls(proto, found, has_side_file)

    def _checked(self, name: str, array: np.ndarray, copy: bool) -> np.ndarray:
        if name not in self.stored:
            raise ModelError(unknown_name("weight", name, self.stored))
        shape = self.stored[name].type.shape
        if array.shape != shape:
            raise InputError(f"the weight {name!r} has shape {shape} in the model, but got {array.shape}")
        return self.cast_for(name, array, copy)

    def cast_for(self, name: str, array: np.ndarray, copy: bool = True) -> np.ndarray:
        """New values for a stored tensor, in its type. They must be finite wherever the model's own are."""
        entry = self.stored[name]
        with np.errstate(over="ignore", invalid="ignore"):
            cast = array.astype(numpy_dtype(entry.type.dtype), copy=copy)
        if _is_finite(cast):
            return cast
        spoilt = ~np.isfinite(cast)
        holder = entry.holder
        is_released = (
            isinstance(holder, TensorProto) and _is_emptied(holder) and self._positions[id(holder)] not in self._bulk
        )
        if not is_released and (old := self.value(name)).shape == cast.shape:
            spoilt &= (cast != old) & ~(np.isnan(cast) & np.isnan(old))
        if not spoilt.any():
            return cast
        if np.isfinite(array[spoilt]).all():
            largest = float(np.abs(array[spoilt]).max())
            raise InputError(f"the weight {name!r} holds {largest:.3g}, which is too large for {cast.dtype.name}")
        advice = " Train a float16 file in float32." if cast.dtype == np.float16 else ""
        raise InputError(
            f"the weight {name!r} is no longer finite: {spoilt.sum()} of its {cast.size} values are NaN or infinite, "
            f"so the model would be useless.{advice}"
        )


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all())


def _take_in(tensor: TensorProto, array: np.ndarray | None) -> None:
    """Make a tensor hold `array` itself, or empty it."""
    if is_external(tensor):
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    tensor.raw_data = b"" if array is None else bytes(raw_bytes(array))


def _copy(proto: ModelProto) -> ModelProto:
    return ModelProto.FromString(proto.SerializeToString())


def _is_emptied(tensor: TensorProto) -> bool:
    return tensor.HasField("raw_data") and not tensor.raw_data


def separate(model: ModelProto, statistic: Stored, array: np.ndarray) -> None:
    """Give a running statistic that was merged with another tensor an initializer of its own."""
    assert statistic.reader is not None
    node, index = statistic.reader
    node.input[index] = statistic.name
    graph = model.graph
    for position, alias in enumerate(graph.node):
        if alias.output == [statistic.name]:
            del graph.node[position]
            break
    graph.initializer.append(numpy_helper.from_array(array, statistic.name))
    if model.ir_version < 4:
        graph.input.append(helper.make_tensor_value_info(statistic.name, statistic.type.dtype, array.shape))
