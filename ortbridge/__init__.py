"""Make any ONNX model trainable, with ONNX Runtime running the forward and the backward pass."""

from __future__ import annotations

import importlib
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
    from ._autodiff.export import gradient_model as gradient_model
    from ._autodiff.registry import register_gradient as register_gradient
    from ._bridge.factory import TorchOrtFactory as TorchOrtFactory
    from ._bridge.module import OnnxModule as OnnxModule
    from ._graph.builder import op as op
    from ._graph.renaming import onnx_rename_names as onnx_rename_names
    from ._graph.renaming import onnx_rename_weights as onnx_rename_weights
    from ._graph.weights import trainable_weights as trainable_weights
    from ._training import AbsoluteLearningLoss as AbsoluteLearningLoss
    from ._training import ElasticLearningLoss as ElasticLearningLoss
    from ._training import ElasticLearningPenalty as ElasticLearningPenalty
    from ._training import HuberLearningLoss as HuberLearningLoss
    from ._training import LearningRateAdam as LearningRateAdam
    from ._training import LearningRateSGD as LearningRateSGD
    from ._training import LearningRateSGDNesterov as LearningRateSGDNesterov
    from ._training import NegLogLearningLoss as NegLogLearningLoss
    from ._training import OrtGradientForwardBackwardOptimizer as OrtGradientForwardBackwardOptimizer
    from ._training import OrtGradientOptimizer as OrtGradientOptimizer
    from ._training import SquareLearningLoss as SquareLearningLoss
    from ._training import add_loss_output as add_loss_output
    from .testing import check_gradients as check_gradients

__version__ = "0.1.0"

# Imported on first use, so that a program pays only for the libraries it needs.
_HOMES = {
    "AbsoluteLearningLoss": "._training",
    "ElasticLearningLoss": "._training",
    "ElasticLearningPenalty": "._training",
    "HuberLearningLoss": "._training",
    "LearningRateAdam": "._training",
    "LearningRateSGD": "._training",
    "LearningRateSGDNesterov": "._training",
    "NegLogLearningLoss": "._training",
    "OnnxModule": "._bridge.module",
    "OrtGradientForwardBackwardOptimizer": "._training",
    "OrtGradientOptimizer": "._training",
    "SquareLearningLoss": "._training",
    "TorchOrtFactory": "._bridge.factory",
    "add_loss_output": "._training",
    "check_gradients": ".testing",
    "gradient_model": "._autodiff.export",
    "onnx_rename_names": "._graph.renaming",
    "onnx_rename_weights": "._graph.renaming",
    "op": "._graph.builder",
    "register_gradient": "._autodiff.registry",
    "trainable_weights": "._graph.weights",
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
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, "errors", "__version__"})
