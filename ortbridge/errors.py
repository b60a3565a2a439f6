"""The exceptions that ortbridge raises."""

from __future__ import annotations

__all__ = [
    "ConvergenceError",
    "InputError",
    "ModelError",
    "OrtBridgeError",
    "ProviderError",
    "UnsupportedOperatorError",
]


class OrtBridgeError(Exception):
    """Base class of every ortbridge error."""


class ModelError(OrtBridgeError, ValueError):
    """A model or checkpoint is unreadable or invalid, or lacks a name that was asked for."""


class InputError(OrtBridgeError, ValueError):
    """Data or an argument does not fit the model."""


class UnsupportedOperatorError(OrtBridgeError):
    """A gradient would have to pass through nodes that cannot carry it. The message lists them all."""


class ProviderError(OrtBridgeError, RuntimeError):
    """The installed ONNX Runtime cannot provide the device or feature that was asked for."""


class ConvergenceError(OrtBridgeError, RuntimeError):
    """Training produced a loss that is not finite."""
