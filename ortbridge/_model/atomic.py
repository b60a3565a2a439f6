"""Writing a file so that a failure leaves the old one whole, and a killed process nothing that stays."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_LONGEST_STEM = 100  # leaves room for an ending in any file system's names
_TAIL = r"\.[0-9a-f]{8}\.tmp"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it has been written without an error."""
    for dead, _ in abandoned(path):
        with suppress(OSError):
            dead.unlink()
    with temporary(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, file.name)
        if sys.platform == "win32":  # which renames no open file
            file.close()
        os.replace(file.name, path)


@contextmanager
def temporary(path: Path, ending: str = "") -> Iterator[BinaryIO]:
    """A hidden file beside `path`. It is locked while in use, which tells it from those of dead processes."""
    while True:
        name = path.with_name(f".{path.name[:_LONGEST_STEM]}{ending}.{secrets.token_hex(4)}.tmp")
        try:
            with open(name, "xb") as file:
                with suppress(OSError):  # not every file system has locks
                    _lock(file, wait=True)
                if name.exists():  # unless another save took it for abandoned before it was locked
                    yield file
                    return
        except OSError as error:
            if error.filename == str(name):
                error.filename = str(path)
            raise
        finally:
            with suppress(OSError):
                name.unlink()


def is_temporary(path: Path) -> bool:
    return re.fullmatch(rf"\..+{_TAIL}", path.name) is not None


def abandoned(path: Path, ending: str = "") -> Iterator[tuple[Path, str]]:
    """The temporary files of `path` that no process uses, each with what the pattern `ending` matched."""
    pattern = re.compile(rf"\.{re.escape(path.name[:_LONGEST_STEM])}({ending}){_TAIL}")
    try:
        names = os.listdir(path.parent)
    except OSError:
        return  # writing reports what is wrong with the folder
    for match in filter(None, map(pattern.fullmatch, names)):
        found = path.with_name(match[0])
        with suppress(OSError):
            if sys.platform == "win32":
                found.unlink()  # which fails while it is open
                yield found, match[1]
            else:
                with open(found, "r+b") as file:
                    _lock(file, wait=False)
                    yield found, match[1]


def _lock(file: BinaryIO, wait: bool) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
