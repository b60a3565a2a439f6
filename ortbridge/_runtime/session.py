"""One graph, loaded into ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from .._ir.builder import op
from .._ir.graph import LOWEST_WORKING_OPSET, Graph, Origin, building, placeholder
from .._ir.types import FLOAT, Type
from .._ir.writing import write
from .._model.protos import scopes
from ..errors import InputError, ModelError, OrtBridgeError, ProviderError
from .arenas import USE_SHARED_ARENAS, devices_with_shared_arenas, join_arena
from .constants import SharedConstant, large_constants, share
from .devices import OnDevice, using
from .failures import is_out_of_memory, load_failure, provider_failure, run_failure
from .forks import ForkSafeLock, inside_runtime, keep_after_fork
from .installation import ONLY_FATAL_MESSAGES, conflict_note, ort
from .old_runtimes import restate_for_old_runtimes
from .providers import providers_for, restate_for_providers
from .target import CPU_PROVIDER, OPENVINO_PROVIDER, Device, Target, has_providers, verification_is_on
from .verification import Verifier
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

# While a profiler is active, it supplies the InferenceSession that stands in for each session's own.
stand_ins: list[Callable[[Session], Any]] = []

_user_options_lock = ForkSafeLock()


class Placed(NamedTuple):
    name: str
    op_type: str
    origin: Origin | None
    provider: str


class Session(OnDevice):
    """Runs `graph` as it is; tune it first. Calls take and return values in the graph's order.

    On any provider but the CPU, the first call is compared with the CPU.
    """

    def __init__(self, graph: Graph, target: Target, *, plans_memory: bool = False) -> None:
        """Planning memory saves small nodes a tenth of their time, but keeps a plan for every set of shapes."""
        self._plans_memory = plans_memory
        # The runtime keeps a dead buffer for the next tensor of its very shape, where the arena would lend it to any.
        self._keeps_buffers = not any(node.kind == "ortbridge.Barrier" for node in graph.all_nodes())
        self.target, self.device = target, target.device
        self.input_names = [f"in:{index}" for index in range(len(graph.inputs))]
        self.output_names = [f"out:{index}" for index in range(len(graph.outputs))]
        self.threads = threads_for(graph, target.threads)
        self.run_options = target.run_options or quiet_run_options()
        self._verifier = None if target.is_plain_cpu else Verifier(graph, target, Session)
        self.is_unverified = target.verified and not target.is_plain_cpu

        graph = restate_for_providers(restate_for_old_runtimes(graph), target)
        constants = large_constants(graph)
        constant_names = [f"constant:{index}" for index in range(len(constants))]
        self.feed_names = [*self.input_names, *constant_names]
        fed = Graph([*graph.inputs, *constants], graph.outputs, graph.opsets)
        # OpenVINO cuts the name of a result that it has folded at the first slash, and then looks for that tensor.
        slashes = OPENVINO_PROVIDER not in target.providers
        model, self.origins = write(fed, self.feed_names, self.output_names, slashes=slashes)
        self._providers = providers_for(model, target)
        self.model_bytes = model.SerializeToString()
        self._opsets = graph.opsets

        self._arenas = [join_arena(device, self) for device in devices_with_shared_arenas(target)]
        self.own = self.load()
        self._homes = self._where_inputs_are_read()
        self._shared = list(map(share, constants.values(), self._homes[len(self.input_names) :]))
        self.constants = {name: shared.value for name, shared in zip(constant_names, self._shared, strict=True)}

    def load(self, profile_prefix: str | None = None) -> Any:
        """A new InferenceSession, which records its kernels in a file if given a prefix for its name."""
        target = replace(self.target, providers=self._providers)
        options = target.sess_options or _default_options(target, self.threads, self._plans_memory)
        if target.sess_options is None:
            options.enable_mem_reuse = self._keeps_buffers
        providers = {} if has_providers(options) else target.providers
        with _user_options_lock, using(target.device):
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
                if not target.is_plain_cpu and can_load(ModelProto.FromString(self.model_bytes)):
                    raise provider_failure(error, self.origins, next(iter(target.providers))) from error
                raise load_failure(error, self.origins) from error
            finally:
                options.enable_profiling, options.profile_file_prefix = before
        # A provider that cannot start is dropped with a mere warning.
        if missing := [name for name in target.providers if name not in session.get_providers()]:
            raise ProviderError(
                f"{missing[0]} is installed but did not start; check the device, its driver, and that its libraries "
                f"(CUDA's and cuDNN, for example) are those that onnxruntime {ort.__version__} needs.{conflict_note()}"
            )
        session.disable_fallback()
        keep_after_fork(session)
        return session

    def _where_inputs_are_read(self) -> list[Device]:
        device = self.device
        if device.kind == "cpu":
            return [device] * len(self.feed_names)
        return [Device() if info.name.lower() == "cpu" else device for info in self.own.get_input_memory_infos()]

    def current(self) -> Any:
        """The InferenceSession that the next run must use."""
        return stand_ins[-1](self) if stand_ins else self.own

    def upload(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        """The first inputs, in a form that many calls of `run` can take without copying them to the device again."""
        pairs = zip(inputs, self._homes, strict=False)
        return [
            array if home.kind == "cpu" or array.dtype == object else SharedConstant(array, home)
            for array, home in pairs
        ]

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        if self.device.kind != "cpu":
            inputs = [item.value if isinstance(item, SharedConstant) else item for item in inputs]
        session, feeds = self.current(), dict(zip(self.input_names, inputs, strict=True)) | self.constants
        try:
            with using(self.device):
                outputs = session.run(self.output_names, feeds, self.run_options)
        except Exception as error:
            raise self.failure(error, inputs) from error
        if self.is_unverified:
            self.verify(inputs, outputs)
        return outputs

    def verify(self, inputs: Iterable[Any], outputs: Iterable[Any]) -> None:
        """Compare a call with the CPU. Both hold arrays or OrtValues."""
        assert self._verifier is not None
        if verification_is_on():
            self.is_unverified = not self._verifier.check(inputs, outputs)

    def failure(self, error: Exception, inputs: Iterable[Any]) -> OrtBridgeError:
        """What to raise for a run that failed."""
        if is_out_of_memory(error):
            for arena in self._arenas:
                arena.release()
        failure = run_failure(error, self.origins)
        if isinstance(failure, InputError) and self._verifier and self._verifier.runs_on_cpu(inputs):
            return provider_failure(error, self.origins, next(iter(self.target.providers)))
        return failure

    def placement(self) -> list[Placed]:
        """Where the nodes run, as the runtime has decided. Copies between devices are left out."""
        if self.target.is_plain_cpu:
            nodes = (node for scope in scopes(ModelProto.FromString(self.model_bytes)) for node in scope.node)
            return [Placed(node.name, node.op_type, self.origins.get(node.name), CPU_PROVIDER) for node in nodes]
        return [
            Placed(node.name, node.op_type, self.origins.get(node.name), part.ep_name)
            for part in self.own.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        ]


def quiet_run_options() -> Any:
    options = ort.RunOptions()
    options.log_severity_level = ONLY_FATAL_MESSAGES
    # The default, spelled out: looking for a missing entry costs each bound run a C++ exception.
    options.add_run_config_entry("gpu_graph_id", "0")
    return options


def _default_options(target: Target, threads: int, plans_memory: bool = False) -> Any:
    options = ort.SessionOptions()
    # Our own passes fuse what is worth it. They keep each kernel traceable to the user's node.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = ONLY_FATAL_MESSAGES
    # Left at its default, the runtime pins threads outside the process's affinity mask.
    options.intra_op_num_threads = threads
    # Run nodes as they are listed. The default order holds on to gradients that it could have used up.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if devices_with_shared_arenas(target):
        options.add_session_config_entry(*USE_SHARED_ARENAS)
    options.enable_mem_pattern = plans_memory
    # Threads that go on spinning after a run take the cores from torch and from our other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not target.is_plain_cpu:
        options.use_deterministic_compute = target.deterministic
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, own in target.providers.items() if target.ep_devices else ():
        own = {key: str(value) for key, value in own.items()}
        if devices := [device for device in target.ep_devices if device.ep_name == name]:
            options.add_provider_for_devices(devices, own)
        elif name != CPU_PROVIDER:
            options.add_provider(name, own)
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
        with inside_runtime:
            ort.InferenceSession(
                model.SerializeToString(), _default_options(Target(), 1), [CPU_PROVIDER], enable_fallback=0
            )
    except Exception:
        return False
    return True
