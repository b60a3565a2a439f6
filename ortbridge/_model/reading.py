"""Reading a model and its side files, and saying what is wrong with one that cannot be read."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from .._ir.types import STRING, numpy_dtype
from ..errors import ModelError
from .streaming import read_apart

_HEAD = 512
_LARGE_FILE = 2**24


class LoadedModel(ABC):
    """A model that has been read already: a `Source`, or the `Model` that users hold."""

    @abstractmethod
    def to_proto(self) -> ModelProto: ...

    @abstractmethod
    def _shared_source(self) -> Any:
        """A `Source` that shares the large tensors, and may release them."""


ModelLike: TypeAlias = ModelProto | LoadedModel | bytes | str | os.PathLike[str]


def read_model(model: ModelLike, apart: dict[int, np.ndarray] | None = None) -> tuple[ModelProto, Path | None]:
    """A private copy of the model, side files not yet read, and the file it came from.

    Given `apart`, the large initializers of a large file are left empty, and their bytes put there by position.
    """
    path = None
    if isinstance(model, LoadedModel):
        return model.to_proto(), None
    if isinstance(model, ModelProto):
        proto, name = ModelProto(), "the model"
        proto.CopyFrom(model)
    elif isinstance(model, bytes | bytearray | memoryview):
        name = "the model's bytes"
        proto = _parse(bytes(model), name)
    elif isinstance(model, str | os.PathLike):
        path, name = Path(model).absolute(), repr(os.fspath(model))
        try:
            proto = _parse(_contents(path, apart), name)
        except ModelError:
            raise
        except LookupError as error:
            raise ModelError(f"{name} is truncated, damaged or not an ONNX model") from error
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
    else:
        raise ModelError(f"a model is a Model, a ModelProto, bytes or a path, not {type(model).__name__}")
    _check(proto, name)
    return proto, path


def model_at(path: Path) -> ModelProto | None:
    """What the file holds if that is a model, usable or not."""
    try:
        proto = _parse(_contents(path), "") if path.is_file() else None
    except (OSError, ValueError):
        return None
    return proto if proto is not None and proto.graph.output else None


def _contents(path: Path, apart: dict[int, np.ndarray] | None = None) -> bytes:
    """The whole file, unless its start or its size already shows that it is no model."""
    with open(path, "rb") as file:
        head = file.peek(_HEAD)[:_HEAD]
        if _recognise(head):
            return head
        if (size := os.fstat(file.fileno()).st_size) >= 2**31:
            raise ModelError(f"{str(path)!r} is not an ONNX model: one file holds at most 2 GB. Is it a side file?")
        if apart is None or size < _LARGE_FILE:
            return file.read()
        message, found = read_apart(file)
        apart.update(found)
        return message


def _parse(data: bytes, name: str) -> ModelProto:
    if cause := _recognise(data[:_HEAD]):
        raise ModelError(f"{name} is not an ONNX model: {cause}")
    try:
        return ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{name} is truncated, damaged or not an ONNX model") from error


def _recognise(head: bytes) -> str | None:
    if not head:
        return "it is empty"
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "it is an HTML page; download the file itself, not the page that shows it"
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "it looks like a torch checkpoint (a zip or pickle file); export it with torch.onnx.export"
    if head[4:8] == b"ORTM":
        return "it is in ONNX Runtime's .ort format; use the .onnx file it was converted from"
    if head[4:10] == b'\0\0\0\0{"':
        return "it is a safetensors file, which holds weights but no graph"
    if head[4:8] == b"TFL3" or head.startswith(b"\x89HDF"):
        return "it is a TensorFlow Lite or Keras model; convert it to ONNX first"
    return None


def _check(proto: ModelProto, name: str) -> None:
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise ModelError(f"{name} has no {missing}: it is truncated or incomplete")
    newest = onnx.defs.onnx_opset_version()
    for opset in proto.opset_import:
        if opset.domain not in ("", "ai.onnx"):
            continue
        if opset.version > newest:
            raise ModelError(
                f"{name} uses opset {opset.version}, but the installed onnx knows only opsets up to {newest}; "
                "upgrade onnx and onnxruntime, or export with a lower opset"
            )
        # skl2onnx stamps a model with no standard operator as opset 1.
        if 0 <= opset.version < 7 and any(node.domain in ("", "ai.onnx") for node in proto.graph.node):
            _check_old_operators(proto, opset.version, name)


def _check_old_operators(proto: ModelProto, version: int, name: str) -> None:
    for node in proto.graph.node:
        if node.domain in ("", "ai.onnx") and not (
            isinstance(node.op_type, str)
            and onnx.defs.has(node.op_type, version)
            and onnx.defs.get_schema(node.op_type, 7).since_version <= version
        ):
            raise ModelError(
                f"{name} uses opset {version}; ONNX Runtime and ortbridge need opset 7 or newer "
                "(onnx.version_converter can upgrade it)"
            )


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def read_tensor(tensor: TensorProto, model_path: Path | None = None, data: np.ndarray | None = None) -> np.ndarray:
    """`data` holds the tensor's bytes, if they were read apart from it."""
    try:
        if is_external(tensor):
            data = _read_side_file(tensor, model_path)
        elif data is None:
            typed = (tensor.float_data, tensor.double_data, tensor.int32_data, tensor.int64_data, tensor.uint64_data)
            _check_shape(tensor, len(tensor.raw_data) + sum(map(len, (*typed, tensor.string_data))))
            return numpy_helper.to_array(tensor)
        _check_shape(tensor, data.size)
        dtype = numpy_dtype(tensor.data_type)
        if tensor.data_type != STRING and dtype.isbuiltin == 1:
            return data.view(dtype).reshape(tuple(tensor.dims))
        packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)
    except ModelError:
        raise
    except (LookupError, OSError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"the stored tensor {tensor.name!r} is damaged: {error}") from error


def _check_shape(tensor: TensorProto, size: int) -> None:
    """NumPy would read -1 as "the rest", and unpacking allocates whatever the shape asks for."""
    if len(tensor.dims) > 64 or min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > 8 * size:
        raise ValueError(f"its data does not fit its shape {list(tensor.dims[:8])}")


def _read_side_file(tensor: TensorProto, model_path: Path | None) -> np.ndarray:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    if model_path is None:
        raise ModelError(
            f"the tensor {tensor.name!r} is in the side file {location!r}; "
            "pass the model's path, so that the side file can be found"
        )
    path = (model_path.parent / location).resolve()
    # Model caches link both files into one store, so the model's real folder counts too.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    climbs = os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == ".."
    if climbs or not any(path.is_relative_to(folder) for folder in folders):
        raise ModelError(f"the side file {location!r} of tensor {tensor.name!r} is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"the side file {location!r} is missing; it belongs in {str(model_path.parent)!r}")
    offset = int(fields.get("offset") or 0)
    available = path.stat().st_size - offset
    unpacked = math.prod(tensor.dims) * numpy_dtype(tensor.data_type).itemsize
    length = int(fields.get("length") or min(unpacked, available))
    if offset < 0 or not 0 <= length <= available:
        raise ModelError(f"the side file {location!r} is truncated: it does not hold all of {tensor.name!r}")
    return np.fromfile(path, np.uint8, length, offset=offset)
