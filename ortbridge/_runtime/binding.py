"""Buffers on a device, and sessions bound to them once for many runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .failures import run_failure
from .installation import ort
from .session import Session
from .target import Device


class Buffer:
    """A tensor at a fixed address. On the CPU it is the array itself, if that is contiguous."""

    def __init__(self, array: np.ndarray, device: Device) -> None:
        array = np.require(array, requirements=["C", "A"])
        self._host = array if device.kind == "cpu" else None
        self.value = ort.OrtValue.ortvalue_from_numpy(array, device.kind, device.number)

    def read(self) -> np.ndarray:
        """A copy of the contents."""
        return np.array(self.value.numpy() if self._host is None else self._host)

    def write(self, array: np.ndarray) -> None:
        if self._host is None:
            self.value.update_inplace(np.require(array, requirements=["C", "A"]))
        else:
            self._host[...] = array


class Binding:
    """A session with a buffer for each input and output. No buffer may be both; one thread at a time."""

    def __init__(self, session: Session, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        self._session = session
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._bind(session.own)

    def _bind(self, runner: Any) -> None:
        binding = runner.io_binding()
        for name, buffer in zip(self._session.input_names, self._inputs, strict=True):
            binding.bind_ortvalue_input(name, buffer.value)
        for name, buffer in zip(self._session.output_names, self._outputs, strict=True):
            binding.bind_ortvalue_output(name, buffer.value)
        self._binding, self._runner = binding, runner

    def run(self) -> None:
        session = self._session
        # Binding copies an input that its reader wants on another device, so that has to happen afresh.
        if (runner := session.current()) is not self._runner or not session.target.is_plain_cpu:
            self._bind(runner)
        try:
            runner.run_with_iobinding(self._binding, session.run_options)
        except Exception as error:
            raise run_failure(error, session.origins) from error
