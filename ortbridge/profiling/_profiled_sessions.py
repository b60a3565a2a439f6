"""Profiled copies of sessions, which stand in for the originals while a profiler is active."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
from typing import Any, NamedTuple

from onnx import ModelProto

from .._runtime.session import Session
from . import _ort_file
from ._attribution import KernelName, attribute
from ._ort_file import KERNEL_SUFFIX, RUN, TRUNCATION, Record, describe_tensors, is_kernel, read_records
from ._recording import Kernel, KernelKind, Recording, Span


class _Copy(NamedTuple):
    runner: Any
    zero: float  # when the runtime's clock for this session started


def wall_clock_offset() -> int:
    """Nanoseconds from the clock of `time.perf_counter` to that of `time.time`."""
    samples = [(time.perf_counter_ns(), time.time_ns(), time.perf_counter_ns()) for _ in range(5)]
    before, wall, after = min(samples, key=lambda sample: sample[2] - sample[0])
    return wall - (before + after) // 2


class ProfiledSessions:
    def __init__(self, record_shapes: bool) -> None:
        self._record_shapes = record_shapes
        self._folder = tempfile.mkdtemp(prefix="ortbridge-profile-")
        self._process = os.getpid()
        self._copies: dict[Session, _Copy] = {}
        self._loads: list[Span] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def __call__(self, session: Session) -> Any:
        if (copy := self._copies.get(session)) is not None:
            return copy.runner
        if os.getpid() != self._process:  # a forked worker, whose records nobody would read
            return session.own
        with self._lock:
            if self._is_closed:
                return session.own
            if session not in self._copies:
                self._copies[session] = self._load(session)
            return self._copies[session].runner

    def _load(self, session: Session) -> _Copy:
        before = time.perf_counter_ns()
        runner = session.load(os.path.join(self._folder, str(len(self._copies))))
        after = time.perf_counter_ns()
        self._loads.append(Span(before / 1e9, (after - before) / 1e9, threading.get_native_id()))
        # Which clock the runtime reads depends on the platform's C++ library.
        stamp = runner.get_profiling_start_time_ns()
        zero = next((z for z in (stamp - wall_clock_offset(), stamp) if before <= z <= after), before)
        return _Copy(runner, zero / 1e9)

    def close(self, recording: Recording) -> None:
        """Stop recording, and add what the runtime saw to `recording`."""
        with self._lock:
            self._is_closed = True
            copies, self._copies = self._copies, {}
        try:
            files = [copy.runner.end_profiling() for copy in copies.values()]
            for (session, copy), file in zip(copies.items(), files, strict=True):
                self._read(session, copy.zero, file, recording)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        recording.loads += self._loads
        recording.kernels.sort(key=lambda kernel: kernel.span.start)

    def _read(self, session: Session, zero: float, file: str, recording: Recording) -> None:
        runs: dict[KernelName, list[Kernel]] = {}
        unattributed = KernelKind("", "", None, 0)
        count, is_cut, last_end = 0, False, zero
        for record in read_records(file):
            count += 1
            span = Span(zero + record["ts"] / 1e6, record["dur"] / 1e6, record["tid"])
            if is_kernel(record):
                name = KernelName(record["name"].removesuffix(KERNEL_SUFFIX), record["args"]["op_name"])
                runs.setdefault(name, []).append(self._kernel(unattributed, span, record))
                last_end = span.start + span.duration
            elif record["name"] == RUN:
                recording.runs.append(span)
            is_cut |= record["name"] == TRUNCATION
        if is_cut or count >= _ort_file.EVENT_LIMIT:
            recording.cut_at = min(last_end, recording.cut_at or last_end)
        model = ModelProto.FromString(session.model_bytes)
        for name, origin in attribute(list(runs), session.origins, model).items():
            kind = KernelKind(*name, origin, id(session))
            for kernel in runs[name]:
                kernel.kind = kind
            recording.kernels += runs[name]

    def _kernel(self, kind: KernelKind, span: Span, record: Record) -> Kernel:
        args = record["args"]
        kernel = Kernel(kind, span, record["self_dur"] / 1e6)
        kernel.input_bytes = int(args.get("activation_size", 0)) + int(args.get("parameter_size", 0))
        kernel.output_bytes = int(args.get("output_size", 0))
        if self._record_shapes:
            kernel.shapes = (
                describe_tensors(args.get("input_type_shape")),
                describe_tensors(args.get("output_type_shape")),
            )
        return kernel
