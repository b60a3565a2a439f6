"""Where and how a graph is to run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from ..errors import ProviderError
from .installation import conflict_note, ort, reinstall_advice

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"


class Device(NamedTuple):
    kind: str = "cpu"
    number: int = 0

    @classmethod
    def parse(cls, device: Any, default_number: int = 0) -> Device:
        """From "cpu", "cuda", "cuda:1" or a torch.device."""
        kind, colon, number = str(device).partition(":")
        if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
            raise ProviderError(f"unknown device {str(device)!r}; use 'cpu', 'cuda' or 'cuda:<number>'")
        return cls() if kind == "cpu" else cls(kind, int(number) if colon else default_number)

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.number}"


@cache
def load_device_libraries(device: Device) -> None:
    """Unless torch was imported, the runtime does not find the CUDA libraries that pip installed."""
    if device.kind == "cuda" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The cores this process may use, within the limit that joblib and torchrun set for their workers."""
    cores = allowed_cores()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


def tuning_is_on() -> bool:
    return os.environ.get("ORTBRIDGE_TUNING", "1") != "0"


@dataclass(frozen=True, eq=False)
class Target:
    """`device` is where inputs and outputs live; `providers` maps each provider to its options."""

    device: Device = field(default_factory=Device)
    providers: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {CPU_PROVIDER: {}})
    sess_options: Any = None
    run_options: Any = None
    threads: int = field(default_factory=usable_cores)
    tuned: bool = field(default_factory=tuning_is_on)

    @property
    def is_plain_cpu(self) -> bool:
        return list(self.providers) == [CPU_PROVIDER]


def make_target(
    providers: Any = "cpu",
    provider_options: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    *,
    device_index: int = 0,
    cuda_defaults: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Target:
    """Resolve a device or a provider list. A provider that is missing is an error, never a run on the CPU."""
    if isinstance(providers, str) and providers.endswith("ExecutionProvider"):
        providers = [providers]
    if not isinstance(providers, list | tuple):
        device = Device.parse(providers, device_index)
        providers = [(CUDA_PROVIDER, {"device_id": device.number}) if device.kind == "cuda" else CPU_PROVIDER]
    options = [provider_options] if isinstance(provider_options, Mapping) else list(provider_options or ())
    if not providers or len(options) > len(providers):
        raise ProviderError(f"got {len(providers)} providers and {len(options)} sets of provider_options")
    resolved: dict[str, dict[str, Any]] = {}
    for position, provider in enumerate(providers):
        name = provider if isinstance(provider, str) else provider[0]
        _require(name)
        resolved[name] = {} if isinstance(provider, str) else dict(provider[1])
        resolved[name].update(options[position] if position < len(options) else {})
        _refuse_graph_capture(name, resolved[name])
    if set(resolved) != {CPU_PROVIDER} and settings.get("run_options") is not None:
        _refuse_early_return(settings["run_options"])
    if CUDA_PROVIDER not in resolved:
        return Target(Device(), resolved, **settings)
    cuda = {"device_id": device_index, "use_tf32": 0, **(cuda_defaults or {}), **resolved[CUDA_PROVIDER]}
    return Target(Device("cuda", int(cuda["device_id"])), resolved | {CUDA_PROVIDER: cuda}, **settings)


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


def _require(provider: str) -> None:
    available = ort.get_available_providers()
    if provider in available:
        return
    advice = f" For CUDA: {reinstall_advice('onnxruntime-gpu')}." if provider == CUDA_PROVIDER else ""
    raise ProviderError(
        f"the installed ONNX Runtime has no {provider}; it offers {', '.join(available)}." + (conflict_note() or advice)
    )
