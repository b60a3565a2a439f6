"""Buffers on a device, and sessions bound to them once for many runs."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from .failures import run_failure
from .installation import ort
from .session import Session, quiet_run_options
from .target import Device, load_device_libraries

_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.1


class Buffer:
    """A tensor at a fixed address. On the CPU it is the array itself, if that is contiguous.

    Strings stay on the host, and have no `value`: the runtime cannot bind them.
    """

    def __init__(self, array: np.ndarray, device: Device) -> None:
        load_device_libraries(device)
        array = np.require(array, requirements=["C", "A"])
        is_text = array.dtype == object
        self._dtype = array.dtype
        self.host = array if device.kind == "cpu" or is_text else None
        self.value: Any = None if is_text else ort.OrtValue.ortvalue_from_numpy(array, device.kind, device.number)

    def read(self) -> np.ndarray:
        """A copy of the contents."""
        return np.array(self.value.numpy() if self.host is None else self.host)

    def write(self, array: np.ndarray | float) -> None:
        if self.host is None:
            self.value.update_inplace(np.require(array, self._dtype, ["C", "A"]))
        else:
            self.host[...] = array


class Binding:
    """A session with a buffer for each input and output. No buffer may be both; one thread at a time."""

    def __init__(self, session: Session, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        self._session = session
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._has_text = any(buffer.value is None for buffer in self._inputs)
        # Binding copies an input that its reader wants on another device, so that has to happen for each run.
        self._lasts = session.target.is_plain_cpu
        self._bind(session.own)

    def _bind(self, runner: Any) -> None:
        self._runner = runner
        if self._has_text:
            return
        self._binding = binding = runner.io_binding()
        for name, buffer in zip(self._session.input_names, self._inputs, strict=True):
            binding.bind_ortvalue_input(name, buffer.value)
        for name, buffer in zip(self._session.output_names, self._outputs, strict=True):
            binding.bind_ortvalue_output(name, buffer.value)

    def run(self, interruptible: bool = False) -> None:
        """An interruptible run costs a thread, but Ctrl-C ends it at the next node, with the outputs undefined."""
        if (runner := self._session.current()) is not self._runner or not self._lasts:
            self._bind(runner)
        if not interruptible:
            self._run(self._session.run_options)
            return
        options = quiet_run_options()
        with ThreadPoolExecutor(1) as pool:
            try:
                running = pool.submit(self._run, options)
                while wait([running], _SECONDS_BETWEEN_SIGNAL_CHECKS).not_done:
                    pass
            finally:
                options.terminate = True
        running.result()

    def _run(self, options: Any) -> None:
        session = self._session
        try:
            if not self._has_text:
                self._runner.run_with_iobinding(self._binding, options)
                return
            feeds = [buffer.value if buffer.host is None else buffer.host for buffer in self._inputs]
            results = self._runner.run(
                session.output_names, dict(zip(session.input_names, feeds, strict=True)), options
            )
        except Exception as error:
            raise run_failure(error, session.origins) from error
        for buffer, result in zip(self._outputs, results, strict=True):
            buffer.write(result)
