"""The runtime's errors, restated in terms of the user's model."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .._ir.graph import Origin
from .._model.protos import printable
from ..errors import InputError, ModelError, OrtBridgeError, ProviderError
from .installation import conflict_note, ort

_NODE = re.compile(
    r"Name:'(.*?)' Status Message: |Node \((.*?)\) Op \(|node with name '(.*)'|\(node:'(.*?)' ep:", re.DOTALL
)
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ (?:.*? was false\. )?", re.DOTALL)
_OPENVINO = re.compile(r".*\[OpenVINO-EP\] |Exception from \S+:\d+:(?:\\n|\s)*", re.DOTALL)


def describe(origin: Origin) -> str:
    prefix = "" if origin.direction == "forward" else f"the {origin.direction} pass of "
    return f"{prefix}node {origin.node!r} ({origin.op_type})"


def _explain(error: Exception, origins: Mapping[str, Origin]) -> tuple[str | None, str]:
    """The node at fault, if the message names one, and the cause."""
    text, node = str(error), None
    for match in _NODE.finditer(text):
        if origin := origins.get(next(filter(None, match.groups()), "")):
            node = describe(origin)
    cause = _OPENVINO.sub("", text.rpartition("Status Message: ")[2])
    return node, printable(_NOISE.sub("", cause).strip() or cause.strip())


def is_out_of_memory(error: Exception) -> bool:
    return bool(re.search(r"Failed to allocate|bad_alloc|Available memory of|out of memory", str(error)))


def run_failure(error: Exception, origins: Mapping[str, Origin]) -> OrtBridgeError:
    node, cause = _explain(error, origins)
    if node and node.startswith(prefix := "the padding pass of "):  # a check that fails on purpose
        return ModelError(
            f"padding_mask cannot be used with these inputs: {node.removeprefix(prefix)} would let masked "
            "positions reach the others"
        )
    if is_out_of_memory(error) or re.search(r"CUDA failure|CUBLAS|CUDNN", cause):
        return ProviderError(f"{node or 'the model'} failed on the device: {cause}")
    hint = " A size may have been fixed when the model was exported." if "reshape" in cause.lower() else ""
    return InputError(f"{node or 'the model'} cannot run on these inputs: {cause}{hint}")


def provider_failure(error: Exception, origins: Mapping[str, Origin], provider: str) -> OrtBridgeError:
    """For what the CPU can do and the provider cannot."""
    node, cause = _explain(error, origins)
    return ProviderError(f"{provider} cannot run {node or 'the model'}, though the CPU can: {cause}{conflict_note()}")


def load_failure(error: Exception, origins: Mapping[str, Origin]) -> OrtBridgeError:
    node, cause = _explain(error, origins)
    if re.search(r"CUDA|CUDNN|ExecutionProvider|provider option", cause) and node is None:
        return ProviderError(f"ONNX Runtime cannot start the provider: {cause}{conflict_note()}")
    return ModelError(f"ONNX Runtime {ort.__version__} cannot load {node or 'the model'}: {cause}{conflict_note()}")
