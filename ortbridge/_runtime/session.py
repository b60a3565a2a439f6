"""One graph, loaded into ONNX Runtime."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto

from .._graph.builder import op
from .._graph.ir import LOWEST_WORKING_OPSET, Graph, building, placeholder
from .._graph.types import FLOAT, Type
from .._graph.writing import write
from ..errors import ModelError, ProviderError
from .empty import settle_empty_sums
from .failures import load_failure, run_failure
from .installation import conflict_note, ort
from .target import Target, load_device_libraries
from .workload import threads_for

# Each of these computes wrong numbers for some valid graph. They matter only with a user's own options.
_WRONG_OPTIMISERS = (
    "GemmTransposeFusion",
    "LayerNormFusion",
    "LayerNormFusionL1",
    "LayerNormFusionL2",
    "MatmulTransposeFusion",
    "SimplifiedLayerNormFusion",
    "SkipLayerNormFusion",
)
_ONLY_FATAL_MESSAGES = 4

# While a profiler is active, it supplies the InferenceSession that stands in for each session's own.
stand_ins: list[Callable[[Session], Any]] = []

_user_options_lock = threading.Lock()
_live_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_inherited_sessions() -> None:
    """A forked child hangs if it destroys a session, whose threads exist only in the parent."""
    for session in list(_live_sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


class Session:
    """Runs `graph` as it is; tune it first. Calls take and return values in the graph's order."""

    def __init__(self, graph: Graph, target: Target, *, plans_memory: bool = False) -> None:
        """Planning memory saves small nodes a tenth of their time, but keeps a plan for every set of shapes."""
        self._plans_memory = plans_memory
        self.target = target
        self.input_names = [f"in:{index}" for index in range(len(graph.inputs))]
        self.output_names = [f"out:{index}" for index in range(len(graph.outputs))]
        model, self.origins = write(settle_empty_sums(graph), self.input_names, self.output_names)
        self.threads = threads_for(graph, target.threads)
        self.run_options = target.run_options or quiet_run_options()
        self.model_bytes = model.SerializeToString()
        self._opsets = graph.opsets
        self.own = self.load()

    def load(self, profile_prefix: str | None = None) -> Any:
        """A new InferenceSession, which records its kernels in a file if given a prefix for its name."""
        providers = self.target.providers
        load_device_libraries(self.target.device)
        options = self.target.sess_options or _default_options(self.threads, self._plans_memory)
        with _user_options_lock:
            before = options.enable_profiling, options.profile_file_prefix
            if profile_prefix is not None:
                options.enable_profiling, options.profile_file_prefix = True, profile_prefix
            try:
                session = ort.InferenceSession(
                    self.model_bytes,
                    options,
                    list(providers),
                    [dict(own) for own in providers.values()],
                    disabled_optimizers=_WRONG_OPTIMISERS,
                    enable_fallback=0,
                )
            except Exception as error:
                require_opsets(self._opsets)
                raise load_failure(error, self.origins) from error
            finally:
                options.enable_profiling, options.profile_file_prefix = before
        # A provider that cannot start is dropped with a mere warning.
        if missing := [name for name in providers if name not in session.get_providers()]:
            raise ProviderError(
                f"{missing[0]} is installed but did not start; check the device, its driver, and that "
                f"the CUDA and cuDNN versions are those that onnxruntime {ort.__version__} needs.{conflict_note()}"
            )
        session.disable_fallback()
        _live_sessions.add(session)
        return session

    def current(self) -> Any:
        """The InferenceSession that the next run must use."""
        return stand_ins[-1](self) if stand_ins else self.own

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        session = self.current()
        try:
            return session.run(self.output_names, dict(zip(self.input_names, inputs, strict=True)), self.run_options)
        except Exception as error:
            raise run_failure(error, self.origins) from error


def quiet_run_options() -> Any:
    options = ort.RunOptions()
    options.log_severity_level = _ONLY_FATAL_MESSAGES
    # The default, spelled out: looking for a missing entry costs each bound run a C++ exception.
    options.add_run_config_entry("gpu_graph_id", "0")
    return options


@cache
def _share_one_arena() -> bool:
    """With an arena each, the forward pass, the backward pass and every hot shape would hold their own peak."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    try:
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
    except Exception:
        return False
    return True


def _default_options(threads: int, plans_memory: bool = False) -> Any:
    options = ort.SessionOptions()
    # Our own passes fuse what is worth it. They keep each kernel traceable to the user's node.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ONLY_FATAL_MESSAGES
    # Left at its default, the runtime pins threads outside the process's affinity mask.
    options.intra_op_num_threads = threads
    # Run nodes as they are listed. The default order holds on to gradients that it could have used up.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if _share_one_arena():
        options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = plans_memory
    # Threads that go on spinning after a run take the cores from torch and from our other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def require_opsets(opsets: Mapping[str, int]) -> None:
    """Refuse a model that is newer than the runtime."""
    wanted = opsets[""]
    if wanted > LOWEST_WORKING_OPSET and not _loads(wanted):
        newest = next((v for v in range(wanted, LOWEST_WORKING_OPSET, -1) if _loads(v)), LOWEST_WORKING_OPSET)
        raise ModelError(
            f"the model uses opset {wanted}, but ONNX Runtime {ort.__version__} loads opsets up to {newest}; "
            "upgrade onnxruntime, or export with a lower opset"
        )


@cache
def _loads(opset: int) -> bool:
    with building({"": opset}):
        x = placeholder(Type(FLOAT, ()))
        return can_load(write(Graph([x], [op.Neg(x)]), ["x"], ["y"]).model)


def can_load(model: ModelProto) -> bool:
    try:
        ort.InferenceSession(
            model.SerializeToString(), _default_options(1), ["CPUExecutionProvider"], enable_fallback=0
        )
    except Exception:
        return False
    return True
