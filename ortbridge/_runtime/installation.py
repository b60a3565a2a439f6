"""Which ONNX Runtime is installed, and what to say when that is the trouble."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from functools import cache
from importlib import metadata

from ..errors import ProviderError


@cache
def installed_runtimes() -> dict[str, str]:
    """The versions of the distributions that provide the `onnxruntime` package.

    Only the first folder on the path that has any counts: it hides those of later folders, which overwrite nothing.
    """
    return next(filter(None, map(_runtimes_in, sys.path)), {})


def _runtimes_in(folder: str) -> dict[str, str]:
    versions: dict[str, set[str]] = defaultdict(set)
    for distribution in metadata.distributions(path=[folder]):
        name = (distribution.metadata["Name"] or "").lower().replace("_", "-")
        if re.fullmatch(r"onnxruntime(-(gpu|training|training-cpu|directml|openvino|rocm|migraphx|qnn))?", name):
            versions[name].add(distribution.version)
    return {name: ", ".join(sorted(found)) for name, found in sorted(versions.items())}


def reinstall_advice(package: str) -> str:
    installed = " ".join(installed_runtimes()) or "onnxruntime"
    return f"`pip uninstall -y {installed}`, then `pip install {package}`"


def conflict_note() -> str:
    """A sentence to append to an error if several runtimes are installed, else nothing."""
    runtimes = installed_runtimes()
    if len(runtimes) < 2:
        return ""
    listed = " and ".join(f"{name} {version}" for name, version in runtimes.items())
    return (
        f" The likely cause is a mixed installation: {listed} overwrite one another's files. "
        f"Keep one: {reinstall_advice('<the one you want>')}."
    )


try:
    import onnxruntime

    onnxruntime.InferenceSession  # noqa: B018 (uninstalling one of two runtimes leaves an empty package)
except (AttributeError, ImportError, OSError) as error:
    raise ProviderError(
        f"onnxruntime cannot be imported ({error})."
        + (conflict_note() or f" Reinstall it: {reinstall_advice('onnxruntime')}.")
    ) from error

ort = onnxruntime
RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))
ONLY_FATAL_MESSAGES = 4  # a log severity
