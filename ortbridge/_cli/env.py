"""`ortbridge env`. It must work when ONNX Runtime does not."""

from __future__ import annotations

import argparse
import platform
import shutil
from importlib import metadata
from typing import Any

from .. import __version__
from ..errors import ProviderError
from .outcome import Outcome, Status

_PACKAGES = ("onnx", "numpy", "torch", "scikit-learn", "skl2onnx", "pandas", "matplotlib", "openpyxl", "graphviz")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _runtime() -> dict[str, Any]:
    try:
        from .._runtime import installation, plugins
    except ProviderError as error:
        return {"onnxruntime": None, "runtime_packages": {}, "providers": [], "problems": [str(error)]}
    conflict = installation.conflict_note().strip().replace("The likely cause is a mixed", "This is a mixed")
    return {
        "onnxruntime": installation.ort.__version__,
        "runtime_packages": installation.installed_runtimes(),
        "providers": [*dict.fromkeys([*installation.ort.get_available_providers(), *plugins.installed_plugins()])],
        "problems": [conflict] if conflict else [],
    }


def run(args: argparse.Namespace) -> Outcome:
    runtime, packages = _runtime(), {name: _version(name) for name in _PACKAGES}
    system = {"ortbridge": __version__, "python": platform.python_version(), "platform": platform.platform()}
    dot = shutil.which("dot")
    lines = {
        **system,
        "onnxruntime": runtime["onnxruntime"] or "cannot be imported",
        "  installed as": ", ".join(f"{name} {version}" for name, version in runtime["runtime_packages"].items()),
        "  providers": ", ".join(runtime["providers"]),
        **{name: version or "not installed" for name, version in packages.items()},
        "dot": dot or "not installed",
    }
    text = [f"{name:<16}{value}" for name, value in lines.items() if value]
    text += [f"\n{problem}" for problem in runtime["problems"]]
    status = Status.INSTALLATION if runtime["problems"] else Status.OK
    return Outcome({**system, **runtime, "packages": packages, "dot": dot}, "\n".join(text), status)
