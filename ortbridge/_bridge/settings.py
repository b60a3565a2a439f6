"""The user's choices of where and how to run, combined with torch's own settings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from .._autodiff.cut import Differentiator
from .._autodiff.sweep import vjp
from .._runtime import ort_gradients
from .._runtime.target import Device, Target, allowed_cores, make_target
from ..errors import InputError


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32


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

    def with_own_gradients(self) -> Settings:
        return replace(self, gradients="ortbridge")

    def target(self, device: torch.device) -> Target:
        """Where to run a call whose tensors are on `device`."""
        target = make_target(
            device if self.providers is None else self.providers,
            self.provider_options,
            device_index=device.index if device.type == "cuda" and self.device_index == 0 else self.device_index,
            cuda_defaults={"use_tf32": int(allows_tf32())},
            sess_options=self.sess_options,
            run_options=self.run_options,
            threads=min(torch.get_num_threads(), allowed_cores()),
        )
        if device.type != "cpu" and Device.parse(device) != target.device:
            raise InputError(f"the tensors are on {device}, but providers={self.providers!r} runs on {target.device}")
        return target
