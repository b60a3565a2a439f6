"""Layer paths for the weights that an exporter left unnamed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from onnx import NodeProto

from .roles import FROZEN, WEIGHT, by_name, reasons
from .source import Source
from .uses import PRODUCTS, FlatNode, Uses

_SCOPES, _CALL = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.fx_node"
_RECURRENT_PARTS = {1: "weight_ih", 2: "weight_hh", 3: "bias"}


def aliases(source: Source, names: Iterable[str] | None = None) -> dict[str, str]:
    """Layer path → ONNX name, for the given stored tensors; by default for the weights, which reads their values."""
    if names is None:
        names = (name for name, reason in reasons(source).items() if reason.role in (WEIGHT, FROZEN))
    wanted = set(names)
    unnamed = [name for name in source.stored if by_name.is_generated(name)]
    if wanted.isdisjoint(unnamed):
        return {}
    graph, found, repeats = Uses(source), dict[str, str](), Counter[str]()
    uses = [(name, *use) for name in unnamed for use in graph.final(name)]
    # A layer's matrix has the first claim on `weight`, before a mask or a factor in the same scope.
    uses.sort(key=lambda use: (use[1].op_type not in PRODUCTS, by_name.is_literal(use[0])))
    claimed = set()
    for name, node, index in uses:
        path = (node.op_type in PRODUCTS and path_by_bias(graph, node)) or layer_path(node.proto)
        alias = stem = f"{path}.{_part(node, index, path)}"
        if path and (stem, name) not in claimed:
            claimed.add((stem, name))
            while alias in found or alias in source.stored:
                repeats[stem] += 1
                alias = f"{stem}_{repeats[stem]}"
            found[alias] = name
    return {alias: name for alias, name in found.items() if name in wanted}


def layer_path(node: NodeProto) -> str:
    """The module that the node was exported from, such as `encoder.layer.5.output.dense`; empty if unknown."""
    if scopes := re.findall(r"'([^']*)'", _metadata(node, _SCOPES)):
        return scopes[-2] if len(scopes) > 1 else ""
    # TensorFlow joins the names of fused nodes with semicolons.
    path: list[str] = []
    for scope in filter(None, node.name.rpartition(";")[2].split("/")[:-1]):
        # torch repeats a container in the scopes of its items: /layer1/layer1.0/conv1.
        if path and scope.startswith(f"{path[-1]}."):
            path.pop()
        path.append(scope)
    return ".".join(path)


def path_by_bias(graph: Uses, product: FlatNode) -> str:
    """Exporters transpose a matrix and lose its name, but keep that of the bias beside it."""
    sums = [(node, index) for node, index in graph.readers.get(product.output[0], ()) if node.op_type == "Add"]
    for bias in [*product.input[2:3], *(node.input[1 - index] for node, index in sums)]:
        is_own = sum(node.op_type != "Identity" for node, _ in graph.readers.get(bias, ())) == 1
        if bias.endswith(".bias") and is_own:
            return bias.removesuffix(".bias")
    return ""


def _part(node: FlatNode, index: int, path: str) -> str:
    if node.op_type in ("RNN", "GRU", "LSTM"):
        return _RECURRENT_PARTS.get(index, "state")
    if node.op_type in ("Add", "Sub") or index == 2:
        return "bias"
    # torch.export names the parameter that it passed, with underscores for dots.
    passed = re.search(rf", %p_{re.escape(path.replace('.', '_'))}_(\w+)", _metadata(node.proto, _CALL))
    return passed[1] if passed and not passed[1].endswith("bias") else "weight"


def _metadata(node: NodeProto, key: str) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == key), "")
