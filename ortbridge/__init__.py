"""Make any ONNX model trainable, with ONNX Runtime running the forward and the backward pass."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from .errors import (
    ConvergenceError,
    InputError,
    ModelError,
    OrtBridgeError,
    ProviderError,
    UnsupportedOperatorError,
)

if TYPE_CHECKING:
    from ._bridge.exporting import export_onnx as export_onnx
    from ._bridge.factory import TorchOrtFactory as TorchOrtFactory
    from ._bridge.module import OnnxModule as OnnxModule
    from ._bridge.tying import tie_weights as tie_weights
    from ._compile.exports import gradient_model as gradient_model
    from ._compile.exports import jacobian_model as jacobian_model
    from ._compile.exports import tangent_model as tangent_model
    from ._editing.model import Model as Model
    from ._ir.builder import op as op
    from ._model.renaming import onnx_rename_names as onnx_rename_names
    from ._model.renaming import onnx_rename_weights as onnx_rename_weights
    from ._model.weights import trainable_weights as trainable_weights
    from ._tracing.user_rules import register_gradient as register_gradient
    from ._training.estimators.trainers import (
        OrtGradientForwardBackwardOptimizer as OrtGradientForwardBackwardOptimizer,
    )
    from ._training.estimators.trainers import OrtGradientOptimizer as OrtGradientOptimizer
    from ._training.objectives.loss_output import add_loss_output as add_loss_output
    from ._training.objectives.losses import AbsoluteLearningLoss as AbsoluteLearningLoss
    from ._training.objectives.losses import ElasticLearningLoss as ElasticLearningLoss
    from ._training.objectives.losses import ElasticLearningPenalty as ElasticLearningPenalty
    from ._training.objectives.losses import HuberLearningLoss as HuberLearningLoss
    from ._training.objectives.losses import NegLogLearningLoss as NegLogLearningLoss
    from ._training.objectives.losses import SquareLearningLoss as SquareLearningLoss
    from ._training.step.rates import LearningRateAdam as LearningRateAdam
    from ._training.step.rates import LearningRateSGD as LearningRateSGD
    from ._training.step.rates import LearningRateSGDNesterov as LearningRateSGDNesterov
    from .testing import check_gradients as check_gradients

__version__ = "0.1.0"

# Imported on first use, so that a program pays only for the libraries it needs.
_HOMES = {
    "AbsoluteLearningLoss": "._training.objectives.losses",
    "ElasticLearningLoss": "._training.objectives.losses",
    "ElasticLearningPenalty": "._training.objectives.losses",
    "HuberLearningLoss": "._training.objectives.losses",
    "LearningRateAdam": "._training.step.rates",
    "LearningRateSGD": "._training.step.rates",
    "LearningRateSGDNesterov": "._training.step.rates",
    "Model": "._editing.model",
    "NegLogLearningLoss": "._training.objectives.losses",
    "OnnxModule": "._bridge.module",
    "OrtGradientForwardBackwardOptimizer": "._training.estimators.trainers",
    "OrtGradientOptimizer": "._training.estimators.trainers",
    "SquareLearningLoss": "._training.objectives.losses",
    "TorchOrtFactory": "._bridge.factory",
    "add_loss_output": "._training.objectives.loss_output",
    "check_gradients": ".testing",
    "export_onnx": "._bridge.exporting",
    "gradient_model": "._compile.exports",
    "jacobian_model": "._compile.exports",
    "onnx_rename_names": "._model.renaming",
    "onnx_rename_weights": "._model.renaming",
    "op": "._ir.builder",
    "register_gradient": "._tracing.user_rules",
    "tangent_model": "._compile.exports",
    "tie_weights": "._bridge.tying",
    "trainable_weights": "._model.weights",
}
_SUBMODULES = ("plotting", "profiling", "testing")

__all__ = [
    "ConvergenceError",
    "InputError",
    "ModelError",
    "OrtBridgeError",
    "ProviderError",
    "UnsupportedOperatorError",
]
# `help` and `import *` fetch every listed name, so those that cannot be had are left out.
_HAS_TORCH = importlib.util.find_spec("torch") is not None
_MISSING = {name for name, home in _HOMES.items() if home.startswith("._bridge") and not _HAS_TORCH}
__all__ += [name for name in _HOMES if name not in _MISSING]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _MISSING and importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(f"ortbridge.{name} needs torch, which is not installed", name="torch")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, "errors", "__version__"})
