"""Where and how a graph is to run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import parser

from ..errors import ProviderError
from .forks import inside_runtime
from .installation import conflict_note, ort, reinstall_advice
from .plugins import is_ep_device, plugin_devices

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
OPENVINO_PROVIDER = "OpenVINOExecutionProvider"
WEBGPU_PROVIDER = "WebGpuExecutionProvider"

_PROVIDER_OF = {"cpu": CPU_PROVIDER, "cuda": CUDA_PROVIDER, "webgpu": WEBGPU_PROVIDER}
_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    # As in torch. The runtime's default times every algorithm for every new shape.
    CUDA_PROVIDER: {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"},
    # With channels last, the runtime moves its transposes onto masks, which then go to the CPU.
    WEBGPU_PROVIDER: {"preferredLayout": "NCHW"},
}

# The smallest model that needs an allocator and a provider.
PROBE_MODEL = parser.parse_model(
    '<ir_version: 9, opset_import: ["": 20]> probe (float[1] x) => (float[1] y) { y = Neg(x) }'
).SerializeToString()


class Device(NamedTuple):
    kind: str = "cpu"
    number: int = 0

    @classmethod
    def parse(cls, device: Any, default_number: int = 0) -> Device:
        """From "cpu", "webgpu", "cuda", "cuda:1" or a torch.device."""
        kind, colon, number = str(device).partition(":")
        if kind not in _PROVIDER_OF or (colon and (kind == "webgpu" or not number.isdecimal())):
            raise ProviderError(f"unknown device {str(device)!r}; use 'cpu', 'webgpu', 'cuda' or 'cuda:<number>'")
        return cls(kind, int(number) if colon else default_number) if kind == "cuda" else cls(kind)

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}" if self.kind == "cuda" else self.kind


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The cores this process may use, within the limit that joblib and torchrun set for their workers."""
    cores = allowed_cores()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


def tuning_is_on() -> bool:
    return os.environ.get("ORTBRIDGE_TUNING", "1") != "0"


def verification_is_on() -> bool:
    return os.environ.get("ORTBRIDGE_VERIFY", "1") != "0"


@dataclass(frozen=True, eq=False)
class Target:
    """`device` is where buffers live; `providers` maps each provider to its options."""

    device: Device = field(default_factory=Device)
    providers: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {CPU_PROVIDER: {}})
    sess_options: Any = None
    run_options: Any = None
    threads: int = field(default_factory=usable_cores)
    tuned: bool = field(default_factory=tuning_is_on)
    verified: bool = field(default_factory=verification_is_on)
    deterministic: bool = False
    ep_devices: Sequence[Any] = ()  # the OrtEpDevices of those providers that were chosen by device

    @property
    def is_plain_cpu(self) -> bool:
        return list(self.providers) == [CPU_PROVIDER]

    @property
    def has_loops(self) -> bool:
        """Whether Scan and Loop run on the provider. Elsewhere their state visits the host at every iteration."""
        return set(self.providers) <= {CPU_PROVIDER, CUDA_PROVIDER}


def has_providers(sess_options: Any) -> bool:
    """Whether the user chose providers in the options themselves, by device or by a policy."""
    return hasattr(sess_options, "has_providers") and sess_options.has_providers()


def plain_choice(device: Any) -> Any:
    """A choice of device or providers as strings, lists and dicts. An OrtEpDevice becomes its provider."""
    if not isinstance(device, list | tuple):
        return plain_choice([device]) if is_ep_device(device) else str(device)
    return [[name, options] for name, options, _ in map(_entry, device)]


def make_target(
    providers: Any = "cpu",
    provider_options: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    *,
    device_index: int = 0,
    cuda_defaults: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Target:
    """Resolve a device, providers or OrtEpDevices; with None, the providers that `sess_options` has, or the CPU.

    A provider that is missing is an error, never a run on the CPU.
    """
    devices: list[Any]
    if has_providers(settings.get("sess_options")):
        if providers is not None or provider_options:
            raise ProviderError("sess_options has chosen its providers already; leave out providers and their options")
        resolved, devices = _providers_in(settings["sess_options"]), []
    else:
        resolved, devices = _resolve("cpu" if providers is None else providers, provider_options, device_index)
        for name, options in resolved.items():
            own = {"device_id": device_index, **(cuda_defaults or {})} if name == CUDA_PROVIDER else {}
            resolved[name] = _DEFAULT_OPTIONS.get(name, {}) | own | options
    for name, options in resolved.items():
        _refuse_graph_capture(name, options)
    if set(resolved) != {CPU_PROVIDER} and settings.get("run_options") is not None:
        _refuse_early_return(settings["run_options"])
    if CUDA_PROVIDER in resolved:
        device = Device("cuda", int(resolved[CUDA_PROVIDER].get("device_id", 0)))
    else:
        device = Device("webgpu" if WEBGPU_PROVIDER in resolved else "cpu")
    return Target(device, resolved, ep_devices=devices, **settings)


def _resolve(providers: Any, provider_options: Any, device_index: int) -> tuple[dict[str, dict[str, Any]], list[Any]]:
    if is_ep_device(providers) or (isinstance(providers, str) and providers.endswith("ExecutionProvider")):
        providers = [providers]
    if not isinstance(providers, list | tuple):
        device = Device.parse(providers, device_index)
        providers = [(_PROVIDER_OF[device.kind], {"device_id": device.number} if device.kind == "cuda" else {})]
    extras = [provider_options] if isinstance(provider_options, Mapping) else list(provider_options or ())
    if not providers or len(extras) > len(providers):
        raise ProviderError(f"got {len(providers)} providers and {len(extras)} sets of provider_options")
    resolved, devices = {}, []
    for position, (name, options, chosen) in enumerate(map(_entry, providers)):
        resolved[name] = options | dict(extras[position] if position < len(extras) else {})
        if name != CPU_PROVIDER:
            devices += chosen or _require(name)
    return resolved, devices


def _entry(provider: Any) -> tuple[str, dict[str, Any], list[Any]]:
    """The name, the options and the chosen device of a name, an OrtEpDevice, or either with options."""
    is_pair = isinstance(provider, list | tuple) and len(provider) == 2 and isinstance(provider[1], Mapping)
    choice, options = provider if is_pair else (provider, {})
    if is_ep_device(choice):
        return choice.ep_name, {**choice.ep_options, **options}, [choice]
    if not isinstance(choice, str):
        raise ProviderError(f"a provider is a name, an OrtEpDevice, or either with a dict of options, not {provider!r}")
    return choice, dict(options), []


def _providers_in(sess_options: Any) -> dict[str, dict[str, Any]]:
    """Only a session can tell what the options have chosen."""
    try:
        with inside_runtime:
            session = ort.InferenceSession(PROBE_MODEL, sess_options, enable_fallback=0)
    except Exception as error:
        raise ProviderError(f"the providers in sess_options did not start: {error}") from error
    options = session.get_provider_options()
    return {name: dict(options.get(name, {})) for name in session.get_providers()}


def _refuse_graph_capture(provider: str, options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if re.search("(cuda|hip)_graph|graph_?capture", key, re.IGNORECASE) and str(value).lower() in ("1", "true"):
            raise ProviderError(
                f"{key} cannot be used with {provider}: a captured graph replays on the first call's memory, "
                "so later calls would give stale results"
            )


def _refuse_early_return(run_options: Any) -> None:
    key = "disable_synchronize_execution_providers"
    try:
        is_set = run_options.get_run_config_entry(key) == "1"
    except RuntimeError:  # there is no such entry
        return
    if is_set:
        raise ProviderError(f"run_options cannot set {key}: results would be read before the device has written them")


def _require(provider: str) -> list[Any]:
    """The device to reach a provider through, if its name will not do."""
    if provider in ort.get_available_providers():
        return []
    if devices := plugin_devices(provider):
        return [] if provider in ort.get_available_providers() else devices[:1]
    advice = {
        CUDA_PROVIDER: f" For CUDA: {reinstall_advice('onnxruntime-gpu')}.",
        OPENVINO_PROVIDER: f" For OpenVINO: {reinstall_advice('onnxruntime-openvino')}.",
        WEBGPU_PROVIDER: " For WebGPU: `pip install onnxruntime-ep-webgpu`, which the `webgpu` extra does.",
    }
    raise ProviderError(
        f"the installed ONNX Runtime has no {provider}; it offers {', '.join(ort.get_available_providers())}."
        + (conflict_note() or advice.get(provider, ""))
    )
