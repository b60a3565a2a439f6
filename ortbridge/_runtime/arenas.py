"""One memory arena for each device, which all sessions share, and giving its memory back.

With an arena each, the forward pass, the backward pass and every hot shape would hold their own peak. The runtime
can register an arena, but can neither list nor remove one; a tiny session that allocates one number finds out the rest.
"""

from __future__ import annotations

import os
import re
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from .devices import using
from .forks import ForkSafeLock, keep_after_fork
from .installation import ONLY_FATAL_MESSAGES, ort
from .target import CPU_PROVIDER, CUDA_PROVIDER, PROBE_MODEL, Device, Target

USE_SHARED_ARENAS = ("session.use_env_allocators", "1")
_MOST_WASTED_BYTES = 2**16

_lock = ForkSafeLock()
_arenas: dict[Device, Arena] = {}


class _Probe:
    """A session on the arena that is registered now, or on one of its own if none is."""

    def __init__(self, device: Device) -> None:
        self._device = device
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = ONLY_FATAL_MESSAGES
        options.intra_op_num_threads = 1
        options.add_session_config_entry(*USE_SHARED_ARENAS)
        provider = CPU_PROVIDER if device.kind == "cpu" else (CUDA_PROVIDER, {"device_id": device.number})
        self._session = ort.InferenceSession(PROBE_MODEL, options, [provider], enable_fallback=0)
        keep_after_fork(self._session)

    def address(self, options: Any = None) -> int:
        """Where the next small tensor goes. It is freed again, but an arena keeps the memory."""
        binding = self._session.io_binding()
        binding.bind_cpu_input("x", np.zeros(1, np.float32))
        binding.bind_output("y", *self._device)
        self._session.run_with_iobinding(binding, options)
        return binding.get_outputs()[0].data_ptr()

    def shares_with(self, other: _Probe) -> bool:
        return self.address() == other.address()

    def shrink(self) -> bool:
        """Free the regions that hold no tensor. False if the allocator is no arena."""
        options = ort.RunOptions()
        options.log_severity_level = ONLY_FATAL_MESSAGES
        name = "cpu:0" if self._device.kind == "cpu" else f"gpu:{self._device.number}"
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", name)
        with suppress(Exception):
            self.address(options)
            return True
        return False


class Arena:
    """The allocator that the application registered for a device, which is left as it is, or else ours."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._users: set[int] = set()
        self._probe: _Probe | None = None  # on our arena
        with suppress(Exception):  # a device that does not start is reported by the session that wants it
            probe = _Probe(device)
            if probe.shrink() and not probe.shares_with(_Probe(device)):
                self._register()

    def _register(self) -> None:
        kind, number = self._device
        memory = ort.OrtMemoryInfo(
            kind.title(), ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, number, ort.OrtMemType.DEFAULT
        )
        provider = CPU_PROVIDER if kind == "cpu" else CUDA_PROVIDER
        # By default a tensor is given a whole free chunk of up to twice its size.
        settings = ort.OrtArenaCfg({"max_dead_bytes_per_chunk": _MOST_WASTED_BYTES} if kind == "cpu" else {})
        with suppress(RuntimeError):  # onnxruntime-training keeps the first arena
            ort.create_and_register_allocator_v2(provider, memory, {}, settings)
        self._probe = _Probe(self._device)
        self._probe.address()  # the first region is never freed, so it had better be small

    def release(self) -> None:
        """Give back the memory that no tensor uses."""
        with using(self._device):
            if self._probe is not None:
                self._probe.shrink()

    def leave(self, user: int, process: int) -> None:
        """Called when a session is collected, which can be in the middle of anything."""
        self._users.discard(user)
        if process != os.getpid() or not _lock.acquire(blocking=False):
            return
        try:
            self.release()
            # Tensors that outlive the last session pin their regions. A replaced arena goes with the last of them.
            if not self._users and self._probe is not None:
                with using(self._device):
                    if self._probe.shares_with(_Probe(self._device)):
                        self._register()
        finally:
            _lock.release()


def devices_with_shared_arenas(target: Target) -> list[Device]:
    """None where the user has said how memory is to be allocated."""
    options = target.providers.get(CUDA_PROVIDER, {})
    if target.sess_options is not None or any(re.search("arena|mem_limit|external|stream", key) for key in options):
        return []
    return [Device(), target.device] if target.device.kind == "cuda" else [Device()]


def join_arena(device: Device, user: object) -> Arena:
    """The arena of the device, which gives memory back when `user` is collected."""
    with _lock:
        if device not in _arenas:
            with using(device):
                _arenas[device] = Arena(device)
        arena = _arenas[device]
        arena._users.add(id(user))
    weakref.finalize(user, arena.leave, id(user), os.getpid()).atexit = False
    return arena
