"""The user's own model: its signature, its stored values, and copies of it with new values."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, TensorProto, helper, numpy_helper

from ..errors import InputError, ModelError
from .checking import check_model
from .ir import LOWEST_WORKING_OPSET
from .limits import check_limits
from .protos import auxiliary_tensors, tensors, unknown_name
from .reading import Model, is_external, read_model, read_tensor
from .saving import raw_bytes, save_model, save_with_side_file
from .stored import Stored, catalogue, overwrite
from .types import Type, numpy_dtype, type_from_proto

_BULKY_BYTES = 1024
_LARGEST_SINGLE_FILE = 2**31 - 2**20

_Arrays = Mapping[str, np.ndarray]


class Source:
    """A model as it came. The data of large tensors is kept apart, so that no size is too large to copy."""

    def __init__(self, proto: ModelProto, bulk: dict[int, np.ndarray], has_side_file: bool) -> None:
        self.proto = proto
        self.has_side_file = has_side_file
        self._bulk = bulk
        self._tensors = list(tensors(proto))  # holding them keeps their ids valid
        self._positions = {id(tensor): position for position, tensor in enumerate(self._tensors)}

    @classmethod
    def load(cls, model: Model) -> Source:
        proto, path = read_model(model)
        check_limits(proto)
        check_model(proto)
        bulk, has_side_file = {}, False
        for tensor in filter(is_external, auxiliary_tensors(proto)):
            _take_in(tensor, read_tensor(tensor, path))
        for position, tensor in enumerate(tensors(proto)):
            array = read_tensor(tensor, path)
            has_side_file |= is_external(tensor)
            if array.nbytes >= _BULKY_BYTES and (is_external(tensor) or tensor.HasField("raw_data")):
                bulk[position] = array
                _take_in(tensor, None)
            elif is_external(tensor):
                # The runtime reads shapes and axes only from the model file itself.
                _take_in(tensor, array)
        # Protobuf frees emptied fields only with the whole message.
        return cls(_copy(proto), bulk, has_side_file)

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
        return self._bulk[position] if position in self._bulk else read_tensor(holder)

    def value(self, name: str) -> np.ndarray:
        """A stored tensor's values. The array may be shared and read-only."""
        return self.read(self.stored[name].holder)

    def release(self, names: Iterable[str]) -> None:
        """Drop the data of tensors that the caller now holds, and will pass whenever they are needed."""
        for name in names:
            if self.stored[name].merged_with is None:
                self._bulk.pop(self._positions.get(id(self.stored[name].holder), -1), None)

    def with_values(self, values: _Arrays) -> ModelProto:
        """The user's graph, with the given stored tensors changed."""
        return _filled(*self._updated(values))

    def save(self, path: str | os.PathLike[str], values: _Arrays) -> None:
        proto, bulk = self._updated(values)
        size = proto.ByteSize() + sum(array.nbytes for _, array in bulk)
        if bulk and (self.has_side_file or size > _LARGEST_SINGLE_FILE):
            save_with_side_file(proto, bulk, path)
        else:
            save_model(_filled(proto, bulk), path)

    def _updated(self, values: _Arrays) -> tuple[ModelProto, list[tuple[TensorProto, np.ndarray]]]:
        values = {name: self._checked(name, array) for name, array in values.items()}
        copy = Source(_copy(self.proto), dict(self._bulk), self.has_side_file)
        for name, entry in copy.stored.items():
            if entry.merged_with is not None:
                own = values[name] if name in values else self.value(name)
                shared = values[entry.merged_with] if entry.merged_with in values else self.value(name)
                if not np.array_equal(own, shared):
                    _separate(copy.proto, entry, own)
            elif name in values:
                if isinstance(entry.holder, TensorProto) and _is_emptied(entry.holder) and entry.size:
                    copy._bulk[copy._positions[id(entry.holder)]] = values[name]
                else:
                    overwrite(entry.holder, values[name])
        return copy.proto, [(copy._tensors[position], array) for position, array in copy._bulk.items()]

    def _checked(self, name: str, array: np.ndarray) -> np.ndarray:
        if name not in self.stored:
            raise ModelError(unknown_name("weight", name, self.stored))
        dtype, shape = self.stored[name].type[:2]
        if array.shape != shape:
            raise InputError(f"the weight {name!r} has shape {shape} in the model, but got {array.shape}")
        return array.astype(numpy_dtype(dtype), copy=False)


def _take_in(tensor: TensorProto, array: np.ndarray | None) -> None:
    """Make a tensor hold `array` itself, or empty it."""
    if is_external(tensor):
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    tensor.raw_data = b"" if array is None else bytes(raw_bytes(array))


def _copy(proto: ModelProto) -> ModelProto:
    return ModelProto.FromString(proto.SerializeToString())


def _filled(proto: ModelProto, bulk: Iterable[tuple[TensorProto, np.ndarray]]) -> ModelProto:
    for tensor, array in bulk:
        _take_in(tensor, array)
    return proto


def _is_emptied(tensor: TensorProto) -> bool:
    return tensor.HasField("raw_data") and not tensor.raw_data


def _separate(model: ModelProto, statistic: Stored, array: np.ndarray) -> None:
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
