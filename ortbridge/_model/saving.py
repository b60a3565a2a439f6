"""Writing models and their side files, and keeping every other output from taking their place."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto

from ..errors import InputError
from .atomic import abandoned, atomic_write, is_temporary, temporary
from .protos import auxiliary_tensors, tensors
from .reading import is_external, model_at
from .streaming import Bulk, raw_pieces, serialised

_ALIGNMENT = 64
# A model whose weights are in a side file is far smaller than this.
_LARGEST_NEIGHBOUR = 2**26
_SIDE_ENDING = r"\.data\d*"
_ZIP = b"PK\x03\x04"


def replacing(path: str | os.PathLike[str]) -> AbstractContextManager[BinaryIO]:
    """For every output that is not a model: a file that takes the place of `path` once it is complete."""
    check_output(path)
    return atomic_write(Path(path))


def check_output(path: str | os.PathLike[str], model: object = None, *, is_model: bool = False) -> None:
    """Refuse an output that would destroy a model or a side file.

    `model` is the source as the user gave it. An output that `is_model` itself may replace any model but that.
    """
    path = Path(path)
    if not path.is_file():
        return
    fault = None
    if isinstance(model, str | os.PathLike) and (source := Path(model)).is_file():
        if path.samefile(source):
            fault = "the model itself"
        elif any(side.is_file() and path.samefile(side) for side in _side_files(source)):
            fault = "the model's side file"
    if fault is None and not _is_archive(path):
        if not is_model and model_at(path) is not None:
            fault = "an ONNX model"
        elif (owner := _model_that_needs(path)) is not None:
            fault = f"the side file of {owner.name!r}"
    if fault is not None:
        raise InputError(f"{str(path)!r} is {fault}; choose another file")


def save_model(model: ModelProto, path: str | os.PathLike[str], bulk: Bulk = ()) -> None:
    """Save `model` as one file. `bulk` holds the data of its emptied tensors."""
    path = Path(path)
    _prepare(path)
    _switch(model, bulk, path)


def save_with_side_file(model: ModelProto, bulk: Bulk, path: str | os.PathLike[str]) -> None:
    """Save `model`, with the data of its emptied tensors in `<path>.data`.

    Two files cannot be replaced in one step, so an existing side file is never overwritten: the new one
    gets a free name, the model is switched over to it, and only then is the old one removed.
    """
    path = Path(path)
    _prepare(path)
    with _new_side_file(path) as side:
        with atomic_write(side) as file:
            for tensor, array in bulk:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset = file.tell()
                file.writelines(raw_pieces(array))
                tensor.ClearField("raw_data")
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in (("location", side.name), ("offset", offset), ("length", file.tell() - offset)):
                    tensor.external_data.add(key=key, value=str(value))
        _switch(model, (), path)


def _switch(model: ModelProto, bulk: Bulk, path: Path) -> None:
    """Replace the model file, and remove those of the old one's side files that were named after it."""
    with ExitStack() as old_side_files, atomic_write(path) as file:
        file.writelines(serialised(model, bulk))
        own = re.compile(re.escape(path.name) + _SIDE_ENDING)
        # The old model is read only if it may have any, since that takes as much memory as it is large.
        if named := {side for side in path.parent.iterdir() if own.fullmatch(side.name)}:
            for side in named & _side_files(path):
                old_side_files.enter_context(_in_doubt(path, side))


@contextmanager
def _new_side_file(path: Path) -> Iterator[Path]:
    for number in itertools.count(1):
        side = path.with_name(f"{path.name}.data{number if number > 1 else ''}")
        if os.path.lexists(side):
            continue
        with temporary(path, side.name.removeprefix(path.name)):
            try:
                side.touch(exist_ok=False)
            except FileExistsError:  # another process is saving here too
                continue
            try:
                yield side
            finally:
                _remove_unless_needed(side, path)
        return


@contextmanager
def _in_doubt(path: Path, side: Path) -> Iterator[None]:
    """Afterwards `side` goes unless a model needs it. If the process dies, its temporary file tells the next save."""
    with temporary(path, side.name.removeprefix(path.name)):
        try:
            yield
        finally:
            _remove_unless_needed(side, path)


def _prepare(path: Path) -> None:
    """Refuse to save over a side file, and remove those that killed saves left behind."""
    if path.is_file() and not path.name.lower().endswith(".onnx"):
        check_output(path, is_model=True)
    for note, ending in abandoned(path, _SIDE_ENDING):
        _remove_unless_needed(path.with_name(path.name + ending), path)
        with suppress(OSError):
            note.unlink()


def _remove_unless_needed(side: Path, path: Path) -> None:
    if side not in _side_files(path) and _model_that_needs(side) is None:
        with suppress(OSError):
            side.unlink()


def _model_that_needs(side: Path) -> Path | None:
    """A copied or renamed model, such as a backup, goes on naming the side file of the original."""
    neighbours = (path for path in side.parent.iterdir() if ".onnx" in path.name.lower() and not is_temporary(path))
    return next((path for path in neighbours if _is_small_file(path) and side in _side_files(path)), None)


def _is_small_file(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and path.stat().st_size <= _LARGEST_NEIGHBOUR
    return False


def _is_archive(path: Path) -> bool:
    """As an earlier checkpoint is, which a fit replaces again and again."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(_ZIP)) == _ZIP
    return False


def _side_files(path: Path) -> set[Path]:
    if (model := model_at(path)) is None:
        return set()
    external = filter(is_external, (*tensors(model), *auxiliary_tensors(model)))
    locations = (e.value for tensor in external for e in tensor.external_data if e.key == "location")
    return {path.parent / os.path.normpath(location) for location in locations if isinstance(location, str)}
