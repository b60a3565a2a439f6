"""Who is timed. Each entry is `make(workload, case, settings) -> Contender`, imported only in its own process."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

OURS = "ortbridge"
TRAINING_RUNTIME = "onnxruntime-training"

MAKERS = {
    OURS: {"fit": "our_trainer:fit", "pass": "our_module:passes"},
    "scikit-learn": {"fit": "scikit_learn:fit"},
    "torch": {"fit": "pytorch:fit", "pass": "pytorch:passes"},
    "torch.compile": {"fit": "pytorch:compiled_fit", "pass": "pytorch:compiled_passes"},
    "jax": {"fit": "jitted:fit"},
    TRAINING_RUNTIME: {"fit": "training_runtime:fit", "pass": "training_runtime:passes"},
}


@dataclass(frozen=True)
class Settings:
    threads: int
    device: str = "cpu"
    gradients: str = "ortbridge"

    @property
    def torch_device(self):
        """The peers have no WebGPU, so there they run on the CPU, where our module's tensors are too."""
        return "cpu" if self.device == "webgpu" else self.device


class Contender(NamedTuple):
    call: Callable  # does the work once and returns its raw outcome
    result: Callable  # that outcome as `agreement` compares it; not timed
    wait: Callable = lambda: None  # until the device has finished
    warm_up: Callable = lambda: None


def maker(name, workload):
    if callable(make := workload.makers[name]):
        return make
    module, function = make.split(":")
    return getattr(importlib.import_module(f".{module}", __name__), function)
