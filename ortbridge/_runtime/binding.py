"""Buffers on a device, and sessions bound to them once for many runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from .devices import OnDevice, download, upload, using
from .session import Session, quiet_run_options
from .target import Device

_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.1


class Buffer(OnDevice):
    """A tensor at a fixed address. On the CPU it is the array itself, if that is contiguous.

    Strings stay on the host, and have no `value`: the runtime cannot bind them.
    """

    def __init__(self, array: np.ndarray, device: Device) -> None:
        array = np.require(array, requirements=["C", "A"])
        is_text = array.dtype == object
        self._dtype, self.device = array.dtype, device
        self.host = array if device.kind == "cpu" or is_text else None
        self.value: Any = None if is_text else upload(array, device)

    @property
    def contents(self) -> Any:
        """The array on the host, or else the OrtValue."""
        return self.value if self.host is None else self.host

    def read(self) -> np.ndarray:
        """A copy of the contents."""
        return np.array(download(self.value, self.device) if self.host is None else self.host)

    def write(self, array: np.ndarray | float) -> None:
        if self.host is None:
            with using(self.device):
                self.value.update_inplace(np.require(array, self._dtype, ["C", "A"]))
        else:
            self.host[...] = array


class Binding(OnDevice):
    """A session with a buffer for each input and output. No buffer may be both; one thread at a time."""

    def __init__(self, session: Session, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        self._session, self.device = session, session.device
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._has_text = any(buffer.value is None for buffer in self._inputs)
        # Binding copies an input that its reader wants on another device, so that has to happen for each run.
        self._lasts = session.target.is_plain_cpu
        self._runner: Any = None

    def _bind(self, runner: Any) -> None:
        self._runner = runner
        if self._has_text:
            return
        self._binding = binding = runner.io_binding()
        for name, buffer in zip(self._session.input_names, self._inputs, strict=True):
            binding.bind_ortvalue_input(name, buffer.value)
        for name, value in self._session.constants.items():
            binding.bind_ortvalue_input(name, value)
        for name, buffer in zip(self._session.output_names, self._outputs, strict=True):
            binding.bind_ortvalue_output(name, buffer.value)

    def run(self, interruptible: bool = False, meanwhile: Callable[[], None] | None = None) -> None:
        """An interruptible run costs a thread, but Ctrl-C ends it at the next node, with the outputs undefined.

        `meanwhile` is called on this thread while the run goes on in the other.
        """
        if (runner := self._session.current()) is not self._runner or not self._lasts:
            with using(self.device):
                self._bind(runner)
        if not interruptible and meanwhile is None:
            self._run(self._session.run_options)
        else:
            self._run_in_a_thread(meanwhile)
        if self._session.is_unverified:
            self._session.verify(*([buffer.contents for buffer in side] for side in (self._inputs, self._outputs)))

    def _run_in_a_thread(self, meanwhile: Callable[[], None] | None) -> None:
        options = quiet_run_options()
        with ThreadPoolExecutor(1) as pool:
            try:
                running = pool.submit(self._run, options)
                if meanwhile is not None:
                    meanwhile()
                while wait([running], _SECONDS_BETWEEN_SIGNAL_CHECKS).not_done:
                    pass
            finally:
                options.terminate = True
        running.result()

    def _run(self, options: Any) -> None:
        session = self._session
        try:
            with using(self.device):
                if not self._has_text:
                    self._runner.run_with_iobinding(self._binding, options)
                    return
                values = [buffer.contents for buffer in self._inputs]
                feeds = dict(zip(session.input_names, values, strict=True)) | session.constants
                results = self._runner.run(session.output_names, feeds, options)
        except Exception as error:
            if options.terminate:  # by Ctrl-C, which is on its way up in the other thread
                raise
            raise session.failure(error, (buffer.contents for buffer in self._inputs)) from error
        for buffer, result in zip(self._outputs, results, strict=True):
            buffer.write(result)
