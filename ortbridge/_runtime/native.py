"""Running a session on another library's tensors without copies. The only use of `onnxruntime.capi`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from .devices import OnDevice, using
from .installation import ort
from .session import Session
from .target import Device

try:
    from onnxruntime.capi import _pybind_state as bindings
except ImportError:
    bindings = None

_Vector: Any = getattr(bindings, "OrtValueVector", None)


@cache
def passes_bool_as_bytes() -> bool:
    """Whether the runtime predates DLPack's bool type, and takes and gives uint8 in its place."""
    return _Vector is not None and "is_bool_tensor" in (_Vector.push_back.__doc__ or "")


class CapsuleRunner(OnDevice):
    """Feeds DLPack capsules, which keep their tensors alive, and wraps the results with `to_tensor`.

    Safe to call from several threads.
    """

    def __init__(self, session: Session, device: Device, to_tensor: Callable[[Any], Any], bools: Sequence[int]) -> None:
        self.session, self.device = session, session.device
        self._tensors_on = device
        self._to_tensor = to_tensor
        self._is_bool = [i in bools for i in range(len(session.input_names))] if passes_bool_as_bytes() else None
        if _Vector is not None:
            self._constants = [value._get_c_value() for value in session.constants.values()]
            self._devices = [ort.OrtDevice.make(device.kind, device.number)._get_c_device()] * len(session.output_names)

    def bind(self, capsules: Sequence[Any]) -> Any:
        if _Vector is None:
            return [*map(ort.OrtValue.from_dlpack, capsules), *self.session.constants.values()]
        feeds = _Vector()
        # push_back takes capsules too, but finding that overload costs more than wrapping them first.
        push, wrap = feeds.push_back, bindings.OrtValue.from_dlpack
        for value in map(wrap, capsules, self._is_bool) if self._is_bool else map(wrap, capsules):
            push(value)
        for value in self._constants:
            push(value)
        return feeds

    def run(self, feeds: Any) -> list[Any]:
        session = self.session
        runner = session.current()
        results: Any
        try:
            with using(self.device):
                if _Vector is None:
                    results = self._run_through_public_api(runner, feeds)
                else:
                    results = _Vector()
                    runner.run_with_ortvaluevector(
                        session.run_options, session.feed_names, feeds, session.output_names, results, self._devices
                    )
        except Exception as error:
            raise session.failure(error, self._inputs(feeds)) from error
        if session.is_unverified:
            session.verify(self._inputs(feeds), results)
        if _Vector is None:
            return [self._to_tensor(value.__dlpack__()) for value in results]
        return results.to_dlpacks(self._to_tensor)

    def _inputs(self, feeds: Any) -> Iterable[Any]:
        return itertools.islice(feeds, len(self.session.input_names))

    def _run_through_public_api(self, runner: Any, feeds: Sequence[Any]) -> list[Any]:
        binding = runner.io_binding()
        for name, value in zip(self.session.feed_names, feeds, strict=True):
            binding.bind_ortvalue_input(name, value)
        for name in self.session.output_names:
            binding.bind_output(name, *self._tensors_on)
        runner.run_with_iobinding(binding, self.session.run_options)
        return binding.get_outputs()
