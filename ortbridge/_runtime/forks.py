"""Surviving `fork`, whose child inherits every lock and session but only one thread."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
import weakref
from functools import cached_property
from typing import Any

_LONGEST_WAIT_SECONDS = 30

_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


class ForkSafeLock:
    """A reentrant lock that is free in a forked child if another thread held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def acquire(self, blocking: bool = True) -> bool:
        return self._lock.acquire(blocking)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _free_if_orphaned(self) -> None:
        if self.acquire(blocking=False):
            self.release()
        else:
            self._lock = threading.RLock()


class _InsideRuntime:
    """Marks calls into the runtime. A fork waits for those of other threads, since no child could free their locks."""

    def __init__(self) -> None:
        self._gate = threading.RLock()
        self._threads: list[int] = []

    def __enter__(self) -> None:
        thread = threading.get_ident()
        if thread in self._threads:  # a waiting fork must not stop a call that it is waiting for
            self._threads.append(thread)
            return
        with self._gate:
            self._threads.append(thread)

    def __exit__(self, *error: object) -> None:
        self._threads.remove(threading.get_ident())

    def close(self) -> None:
        self._gate.acquire()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while set(self._threads) - {threading.get_ident()} and time.monotonic() < deadline:
            time.sleep(0.001)

    def reopen(self, in_child: bool = False) -> None:
        if in_child:
            self._threads = [thread for thread in self._threads if thread == threading.get_ident()]
        self._gate.release()


inside_runtime = _InsideRuntime()


def keep_after_fork(session: Any) -> None:
    """A forked child hangs if it destroys an InferenceSession, whose threads exist only in the parent."""
    _sessions.add(session)


def _free_cached_properties() -> None:
    """Before Python 3.12, each has one lock for all instances of its class."""
    package = __name__.partition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    classes = [item for module in modules for item in vars(module).values() if isinstance(item, type)]
    for member in (member for class_ in classes for member in vars(class_).values()):
        if isinstance(member, cached_property) and "lock" in vars(member):
            vars(member)["lock"] = threading.RLock()


def _start_child() -> None:
    for session in list(_sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    for lock in list(_locks):
        lock._free_if_orphaned()
    _free_cached_properties()
    inside_runtime.reopen(in_child=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=inside_runtime.close, after_in_parent=inside_runtime.reopen, after_in_child=_start_child)
