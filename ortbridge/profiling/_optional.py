"""Packages that only the `profile` extra installs."""

from __future__ import annotations

import importlib
from typing import Any

from ..errors import OrtBridgeError


class MissingToolError(OrtBridgeError, ImportError):
    """An optional package or program is not installed. The message says how to get it."""


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingToolError(f'this needs {package}: pip install "ortbridge[profile]"', name=package) from error
