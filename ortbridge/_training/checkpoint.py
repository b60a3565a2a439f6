"""The checkpoint file: a zip archive of one JSON document and the raw bytes that it refers to. No pickle."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from onnx import ModelProto

from .._ir.types import numpy_dtype, onnx_dtype
from .._model.protos import printable
from .._model.reading import LoadedModel
from .._model.saving import replacing
from .._model.source import Source
from ..errors import InputError, ModelError
from .settings import PUBLIC_CLASSES

VERSION = 2  # whose new fields and settings all have defaults, which is how version 1 is read

_FORMAT = "ortbridge checkpoint"
_DOCUMENT = "checkpoint.json"
_DAMAGE = (
    zipfile.BadZipFile,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def unsaved_schedule(epoch: int) -> NoReturn:
    """What a function of the user's is read back as. Pickles of such trainers name it here, so it cannot move."""
    raise InputError("a checkpoint cannot hold the schedule function; pass it again with load(path, learning_rate=...)")


def require_version(version: Any, what: str) -> None:
    if not isinstance(version, int) or version < 1:
        raise ModelError(f"{what} is damaged: it has no format version")
    if version > VERSION:
        raise ModelError(f"{what} has format version {version}, but this ortbridge reads up to {VERSION}; upgrade it")


def write_checkpoint(path: str | os.PathLike[str], content: Mapping[str, Any]) -> None:
    blobs: list[Any] = []
    document = {"format": _FORMAT, "version": VERSION} | {key: _encode(item, blobs) for key, item in content.items()}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so equal trainers give equal files.
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), json.dumps(document))
        for number, blob in enumerate(blobs):
            archive.writestr(zipfile.ZipInfo(f"data/{number}"), blob)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = f"the checkpoint {os.fspath(path)!r}"
    try:
        file = Path(path).open("rb")  # noqa: SIM115 (only its opening is meant to be caught here)
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from error
    with file:
        if file.read(4) != b"PK\x03\x04":
            raise ModelError(f"{name} is empty, damaged or not a checkpoint: it does not start like one")
        try:
            with zipfile.ZipFile(file) as archive:
                document = json.loads(_member(archive, _DOCUMENT)) if _DOCUMENT in archive.namelist() else {}
                if document.pop("format", None) != _FORMAT:
                    raise ModelError(f"{name} is damaged, or a zip file that ortbridge did not write")
                require_version(document.get("version"), name)
                return {key: _decode(item, archive) for key, item in document.items()}
        except ModelError:
            raise
        except _DAMAGE as error:
            raise ModelError(printable(f"{name} is truncated or damaged: {error}")) from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:  # so no member can be larger than the file
        raise ValueError(f"its member {name} is compressed")
    return archive.read(name)


def _encode(item: Any, blobs: list[Any]) -> Any:
    """JSON's own scalars and lists stand for themselves; all else is an object with a "type"."""

    def blob(data: Any) -> int:
        blobs.append(data)
        return len(blobs) - 1

    if isinstance(item, np.generic):
        item = item.item()
    if item is None or isinstance(item, bool | int | float | str):
        return item
    if isinstance(item, bytes):
        return {"type": "bytes", "data": blob(item)}
    if isinstance(item, np.ndarray) and item.dtype.kind in "OSTU":
        return {"type": "labels", "items": _encode(item.tolist(), blobs)}
    if isinstance(item, np.ndarray) and item.dtype.kind in "mM":
        return {"type": "times", "unit": item.dtype.str, "items": item.astype(np.int64).tolist()}
    if isinstance(item, np.ndarray):
        item = item.astype(item.dtype.newbyteorder("="), copy=False) if not item.dtype.isnative else item
        data = np.ascontiguousarray(item).reshape(-1).view(np.uint8).data
        return {"type": "array", "dtype": onnx_dtype(item.dtype), "shape": item.shape, "data": blob(data)}
    if isinstance(item, ModelProto | LoadedModel | os.PathLike):
        return {"type": "model", "data": blob(Source.load(item).with_values({}).SerializeToString())}
    if isinstance(item, Mapping):
        return {"type": "dict", "items": _encode(list(map(list, item.items())), blobs)}
    if isinstance(item, tuple):
        return {"type": "tuple", "items": _encode(list(item), blobs)}
    if PUBLIC_CLASSES.get(type(item).__name__) is type(item):
        return {"type": "object", "class": type(item).__name__, "settings": _encode(item.get_params(deep=False), blobs)}
    if isinstance(item, Iterable):
        return [_encode(value, blobs) for value in item]
    if callable(item):
        return {"type": "function"}
    raise InputError(f"a checkpoint cannot hold a setting of type {type(item).__name__}")


def _decode(item: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(item, list):
        return [_decode(value, archive) for value in item]
    if not isinstance(item, dict):
        return item
    data = _member(archive, f"data/{item['data']}") if "data" in item else b""
    match item["type"]:
        case "bytes" | "model":  # every model argument may be bytes
            return data
        case "labels":
            return np.array(_decode(item["items"], archive))
        case "times":
            return np.array(item["items"], np.int64).astype(item["unit"])
        case "array":
            return np.frombuffer(data, numpy_dtype(item["dtype"])).reshape(item["shape"])
        case "dict":
            return dict(_decode(item["items"], archive))
        case "tuple":
            return tuple(_decode(item["items"], archive))
        case "object":
            return PUBLIC_CLASSES[item["class"]](**_decode(item["settings"], archive))
        case "function":
            return unsaved_schedule
    raise ValueError(f"it holds an entry of the unknown type {item['type']!r}")
