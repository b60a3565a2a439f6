"""The user's choices of where and how to run, combined with torch's own settings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from .._autodiff.cut import Differentiator
from .._autodiff.sweep import vjp
from .._runtime import ort_gradients
from .._runtime.target import Device, Target, allowed_cores, has_providers, make_target
from ..errors import InputError


def allows_tf32() -> bool:
    """The runtime has one switch for products and convolutions, so torch must allow it for both."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(torch.backends, "fp32_precision"):
        return matmul.fp32_precision == "tf32" and cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return matmul.allow_tf32 and cudnn.allow_tf32


def gpu_settings() -> tuple[bool, bool, bool]:
    """Those of torch's settings that a session for a GPU follows: TF32, determinism and timed convolutions."""
    cudnn = torch.backends.cudnn
    deterministic = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
    return allows_tf32(), deterministic, cudnn.benchmark and not deterministic


@dataclass(frozen=True)
class Settings:
    providers: Any = None
    provider_options: Any = None
    sess_options: Any = None
    run_options: Any = None
    device_index: int = 0
    gradients: str = "ortbridge"

    def check(self) -> None:
        """Refuse now what would otherwise fail at the first call."""
        if self.gradients not in ("ortbridge", "onnxruntime"):
            raise InputError(f"gradients must be 'ortbridge' or 'onnxruntime', not {self.gradients!r}")
        if self.gradients == "onnxruntime":
            ort_gradients.require_gradient_builder()
        self.target(torch.device("cpu"))

    @property
    def differentiate(self) -> Differentiator:
        return ort_gradients.vjp if self.gradients == "onnxruntime" else vjp

    def arithmetic(self, device: torch.device) -> tuple[bool, ...]:
        """Calls for which this differs need different sessions."""
        is_on_cpu = self.providers is None and self.sess_options is None and device.type == "cpu"
        return () if is_on_cpu else gpu_settings()

    def with_own_gradients(self) -> Settings:
        return replace(self, gradients="ortbridge")

    def target(self, device: torch.device) -> Target:
        """Where to run a call whose tensors are on `device`."""
        tf32, deterministic, is_timed = gpu_settings()
        follows_tensors = self.providers is None and not has_providers(self.sess_options)
        target = make_target(
            device if follows_tensors else self.providers,
            self.provider_options,
            device_index=device.index if device.type == "cuda" and self.device_index == 0 else self.device_index,
            cuda_defaults={"use_tf32": int(tf32)} | ({"cudnn_conv_algo_search": "EXHAUSTIVE"} if is_timed else {}),
            deterministic=deterministic,
            sess_options=self.sess_options,
            run_options=self.run_options,
            threads=min(torch.get_num_threads(), allowed_cores()),
        )
        if device.type != "cpu" and Device.parse(device) != target.device:
            raise InputError(f"the tensors are on {device}, but providers={self.providers!r} runs on {target.device}")
        return target
