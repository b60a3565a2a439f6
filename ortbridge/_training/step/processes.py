"""The processes of a data-parallel fit. Only with several of them is torch imported."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...errors import OrtBridgeError


class Processes:
    """This process alone."""

    rank, count = 0, 1

    def share(self, rows: np.ndarray) -> np.ndarray:
        """This process's part of a batch. The first processes get any rows that are left over."""
        size, extra = divmod(len(rows), self.count)
        start = self.rank * size + min(self.rank, extra)
        return rows[start : start + size + (self.rank < extra)]

    def add_up(self, array: np.ndarray) -> None:
        """Replace the array's contents by their sum over the processes."""

    def take_from_first(self, array: np.ndarray) -> None:
        """Replace the array's contents by those of process 0."""

    def gather(self, item: Any) -> list[Any]:
        return [item]


class _TorchProcesses(Processes):
    """They talk in a gloo group of their own, so that closing it ends the others' wait and nothing else."""

    def __init__(self) -> None:
        import torch
        import torch.distributed as distributed

        self._tensor, self._distributed = torch.from_numpy, distributed
        if not distributed.is_initialized():
            distributed.init_process_group("gloo")
            atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        # A group's threads end only with its last reference. One that is still releasing a tensor when Python
        # exits aborts the process, so destroying a group must free it.
        self._world = weakref.ref(distributed.group.WORLD)
        self._group = weakref.ref(distributed.new_group(backend="gloo"))

    @property
    def is_open(self) -> bool:
        return self._group() is not None and self._world() is self._distributed.group.WORLD

    def close(self) -> None:
        if self.is_open:
            self._distributed.destroy_process_group(self._group())

    def add_up(self, array: np.ndarray) -> None:
        self._together("all_reduce", self._tensor(array))

    def take_from_first(self, array: np.ndarray) -> None:
        self._together("broadcast", self._tensor(array), 0)

    def gather(self, item: Any) -> list[Any]:
        items = [None] * self.count
        self._together("all_gather_object", items, item)
        return items

    def _together(self, collective: str, *arguments: Any) -> None:
        try:
            getattr(self._distributed, collective)(*arguments, group=self._group())
            return
        except RuntimeError as error:
            cause = str(error)  # its traceback would keep the group, and so the connections, alive
        raise OrtBridgeError(f"process {self.rank} lost another process of the fit, which failed or died: {cause}")


_shared: list[_TorchProcesses] = []


@atexit.register
def _leave() -> None:
    if _shared:
        _shared.pop().close()


@contextmanager
def joined(distributed: bool) -> Iterator[Processes]:
    """The processes of torch's default group, or else those that torchrun started."""
    loaded = sys.modules.get("torch.distributed")
    has_group = distributed and loaded is not None and loaded.is_available() and loaded.is_initialized()
    if not distributed or int(loaded.get_world_size() if loaded and has_group else os.getenv("WORLD_SIZE", "1")) < 2:
        yield Processes()
        return
    if not _shared or not _shared[0].is_open:
        _shared[:] = [_TorchProcesses()]
    try:
        yield _shared[0]
    except BaseException:
        _leave()
        raise
