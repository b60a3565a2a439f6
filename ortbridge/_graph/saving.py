"""Writing files so that a failure leaves the old ones whole."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from ..errors import ModelError
from .protos import tensors
from .reading import is_external, read_model

_ALIGNMENT = 64
# A model whose weights are in a side file is far smaller than this.
_LARGEST_NEIGHBOUR = 2**26


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it has been written without an error."""
    path = Path(path)
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def save_model(model: ModelProto, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        file.write(model.SerializeToString())


def save_with_side_file(
    model: ModelProto, bulk: Iterable[tuple[TensorProto, np.ndarray]], path: str | os.PathLike[str]
) -> None:
    """Save `model`, with the data of its emptied tensors in `<path>.data`.

    Two files cannot be replaced in one step, so an existing side file is never overwritten: the new one
    gets a free name, the model is switched over to it, and only then is the old one removed.
    """
    path = Path(path)
    stale = _own_side_files(path)
    side, number = path.with_name(f"{path.name}.data"), 1
    while os.path.lexists(side):
        number += 1
        side = path.with_name(f"{path.name}.data{number}")
    with replacing(side) as file:
        for tensor, array in bulk:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(raw_bytes(array))
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", side.name), ("offset", offset), ("length", file.tell() - offset)):
                tensor.external_data.add(key=key, value=str(value))
    try:
        save_model(model, path)
    except BaseException:
        if side not in _own_side_files(path):
            side.unlink()
        raise
    for old in stale - {side}:
        if not _serves_a_neighbour(old):
            old.unlink(missing_ok=True)


def raw_bytes(array: np.ndarray) -> bytes | memoryview:
    if array.dtype.isbuiltin == 1:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return numpy_helper.from_array(array).raw_data


def _own_side_files(path: Path) -> set[Path]:
    """The side files of the model at `path` that are named after it; others may serve other models."""
    own = re.compile(re.escape(path.name) + r"\.data\d*")
    return {path.with_name(location) for location in _locations(path) if own.fullmatch(location)}


def _serves_a_neighbour(side: Path) -> bool:
    """A copied or renamed model, such as a backup, goes on naming the side file of the original."""
    neighbours = (path for path in side.parent.iterdir() if ".onnx" in path.name.lower() and path.is_file())
    return any(side.name in _locations(path) for path in neighbours if path.stat().st_size <= _LARGEST_NEIGHBOUR)


def _locations(path: Path) -> set[str]:
    try:
        model, _ = read_model(path)
    except ModelError:
        return set()
    entries = (entry for tensor in filter(is_external, tensors(model)) for entry in tensor.external_data)
    return {os.path.normpath(e.value) for e in entries if e.key == "location" and isinstance(e.value, str)}
