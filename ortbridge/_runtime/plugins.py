"""Providers that come as packages of their own, and the runtime's handles for their devices."""

from __future__ import annotations

import copyreg
import importlib
import pkgutil
from typing import Any

from ..errors import ProviderError
from .forks import ForkSafeLock
from .installation import ort

_PREFIX = "onnxruntime_ep_"
_lock = ForkSafeLock()
_registered: set[str] = set()


def is_ep_device(item: Any) -> bool:
    return isinstance(item, getattr(ort, "OrtEpDevice", ()))


def ep_devices(provider: str) -> list[Any]:
    return [device for device in getattr(ort, "get_ep_devices", list)() if device.ep_name == provider]


def installed_plugins() -> dict[str, Any]:
    """The package of each provider that is installed as a plugin."""
    names = [module.name for module in pkgutil.iter_modules() if module.name.startswith(_PREFIX)]
    packages = [package for package in map(importlib.import_module, names) if hasattr(package, "get_ep_names")]
    return {provider: package for package in packages for provider in package.get_ep_names()}


def plugin_devices(provider: str) -> list[Any]:
    """The devices of a provider, whose plugin is registered first if the application has not done that."""
    with _lock:
        if not ep_devices(provider) and (package := installed_plugins().get(provider)):
            _register(package)
            if not ep_devices(provider):
                raise ProviderError(f"{provider} is installed, but found no device; check the GPU and its driver")
        return ep_devices(provider)


def _register(package: Any) -> None:
    if package.__name__ in _registered:
        return
    try:
        ort.register_execution_provider_library(package.__name__, package.get_library_path())
    except Exception as error:
        raise ProviderError(f"ONNX Runtime {ort.__version__} cannot load {package.__name__}: {error}") from error
    _registered.add(package.__name__)


def _identity(device: Any) -> tuple[str, int, int, dict[str, str]]:
    return device.ep_name, device.device.vendor_id, device.device.device_id, dict(device.ep_options)


def find_ep_device(*identity: Any) -> Any:
    """Pickles name this function."""
    for device in plugin_devices(identity[0]):
        if _identity(device) == identity:
            return device
    raise ProviderError(f"this was saved for a device of {identity[0]} that this machine does not have")


if hasattr(ort, "OrtEpDevice"):  # modules are pickled and trainers cloned with their choice of device
    copyreg.pickle(ort.OrtEpDevice, lambda device: (find_ep_device, _identity(device)))
