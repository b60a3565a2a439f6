"""The hook registry: who is told about the phases of a call."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from .errors import InputError


@dataclass(frozen=True, slots=True)
class Event:
    """One finished phase of one call.

    Attributes:
        name: `build`, `bind`, `forward`, `backward`, `step`, `data` or `validation`.
        start: when it began, in seconds on the clock of `time.perf_counter`.
        duration: how long it took, in seconds.
        step: the number of the call, or of the first training step covered, from 0.
        count: how many training steps it covers; 1 for everything else.
        source: the name of the Function, Module or trainer.
        thread: the native id of the thread it ran on.
    """

    name: str
    start: float
    duration: float
    step: int
    count: int
    source: str
    thread: int


# Hot paths test this list before they call `phase`, so that no hook means no cost.
hooks: list[Callable[[Event], object]] = []

# While there is a hook, each of these is called as a phase begins. What it returns is called as the phase
# ends, with None if the phase failed.
watchers: list[Callable[[], Callable[[Event | None], None]]] = []


class HookHandle:
    """Keeps a hook installed until `remove` is called."""

    def __init__(self, hook: Callable[[Event], object]) -> None:
        self._hook: Callable[[Event], object] | None = hook
        hooks.append(hook)

    def remove(self) -> None:
        """Uninstall the hook. Calling it again does nothing."""
        if self._hook is not None:
            hooks.remove(self._hook)
            self._hook = None


def add_hook(fn: Callable[[Event], object]) -> HookHandle:
    """Call `fn(event)` after each phase of each call, until the returned handle's `remove()`."""
    if not callable(fn):
        raise InputError(f"a hook is a function that takes an event, not {type(fn).__name__}")
    return HookHandle(fn)


_UNOBSERVED = nullcontext()


def phase(name: str, source: str, step: int = 0, count: int = 1) -> AbstractContextManager[None]:
    """Report the enclosed work to the hooks."""
    return _observed(name, source, step, count) if hooks else _UNOBSERVED


@contextmanager
def _observed(name: str, source: str, step: int, count: int) -> Iterator[None]:
    endings = [begin() for begin in tuple(watchers)]
    event = None
    start = time.perf_counter()
    try:
        yield
        event = Event(name, start, time.perf_counter() - start, step, count, source, threading.get_native_id())
    finally:
        for end in reversed(endings):
            end(event)
    for hook in tuple(hooks):
        hook(event)
