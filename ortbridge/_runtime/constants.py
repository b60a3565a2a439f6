"""Large constants, which are fed to sessions so that all of them read one copy.

As an initializer, a constant is copied into the serialised model, into the session and into a pre-packed form.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import numpy_helper

from .._ir.graph import Graph, Value
from .._ir.types import onnx_dtype
from .devices import OnDevice, upload, using
from .installation import ort
from .target import Device

_SMALLEST_SHARED_BYTES = 2**14

# By the identity of the array. Each entry holds its array, and lives as long as a session holds the entry.
_shared: weakref.WeakValueDictionary[tuple[int, Device], SharedConstant] = weakref.WeakValueDictionary()


class SharedConstant(OnDevice):
    def __init__(self, array: np.ndarray, device: Device) -> None:
        self._array, self.device = array, device
        if _is_native(array):
            self.value: Any = upload(array, device)
            return
        dtype = onnx_dtype(array.dtype)
        self.value = on_host = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(_as_stored(array), dtype)
        if device.kind != "cpu":
            with using(device):
                self.value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, dtype, *device)
                ort.copy_tensors([on_host], [self.value])


def share(array: np.ndarray, device: Device) -> SharedConstant:
    key = (id(array), device)
    return _shared.get(key) or _shared.setdefault(key, SharedConstant(array, device))


def large_constants(graph: Graph) -> dict[Value, np.ndarray]:
    """Those that the runtime can be fed, in the graph and its subgraphs."""
    takes_any_type = hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type")
    return {
        value: data
        for value in _values_read(graph)
        if (data := value.data) is not None and data.nbytes >= _SMALLEST_SHARED_BYTES and data.dtype != object
        if takes_any_type or _is_native(data)
    }


def _values_read(graph: Graph) -> Iterator[Value]:
    yield from graph.outputs
    for node in graph.nodes():
        yield from node.operands
        for inner in node.subgraphs:
            yield from _values_read(inner)


def _is_native(array: np.ndarray) -> bool:
    """Whether the type is one of NumPy's own."""
    return array.dtype.isbuiltin != 2


def _as_stored(array: np.ndarray) -> np.ndarray:
    """The runtime reads the shape off the array, and expects numbers of 2 or 4 bits packed at its start."""
    if array.itemsize > 1:
        return np.require(array, requirements=["C", "A"]).view(f"u{array.itemsize}")
    packed = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    stored = np.zeros(array.size, np.uint8)  # pages that are never written take no memory
    stored[: packed.size] = packed
    return stored.reshape(array.shape)
