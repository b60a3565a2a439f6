"""What each provider lacks or gets wrong, restated in operators that it has, just before a graph is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto

from ..._ir.graph import Graph, Node, Value
from ..._ir.rewriting import inline, rewrite, with_subgraphs
from ..target import CUDA_PROVIDER, OPENVINO_PROVIDER, WEBGPU_PROVIDER, Target
from . import cuda, openvino, webgpu
from .restatements import Restatement
from .sizes import with_sizes_on_host

_RESTATEMENTS = {
    CUDA_PROVIDER: cuda.RESTATEMENTS,
    OPENVINO_PROVIDER: openvino.RESTATEMENTS,
    WEBGPU_PROVIDER: webgpu.RESTATEMENTS,
}


def restate_for_providers(graph: Graph, target: Target) -> Graph:
    for provider in target.providers:
        if provider in _RESTATEMENTS:
            graph = restate(graph, _RESTATEMENTS[provider])
    if target.deterministic and CUDA_PROVIDER in target.providers:
        graph = restate(graph, cuda.FOR_DETERMINISM)
    return graph if target.device.kind == "cpu" else with_sizes_on_host(graph)


def providers_for(model: ModelProto, target: Target) -> Mapping[str, Mapping[str, Any]]:
    """The target's providers, with the options that a model written from a restated graph needs."""
    if WEBGPU_PROVIDER not in target.providers:
        return target.providers
    return {**target.providers, WEBGPU_PROVIDER: {**webgpu.options_for(model), **target.providers[WEBGPU_PROVIDER]}}


def restate(graph: Graph, table: Mapping[str, Restatement]) -> Graph:
    """What a restatement makes is restated in turn, so each must leave its own result alone."""
    has_changed = False

    def restated(node: Node) -> Value | Sequence[Value] | None:
        nonlocal has_changed
        try:
            replacement = table[node.kind](node) if node.kind in table else None
        except NotImplementedError:  # such as an unknown rank; the comparison with the CPU will tell
            replacement = None
        has_changed |= replacement is not None
        if replacement is None and node.body is not None:
            has_changed = True
            return inline(node.body, node.operands)
        if replacement is None and node.subgraphs:
            return with_subgraphs(node, lambda inner: restate(inner, table))
        return replacement

    graph = rewrite(graph, restated)
    return restate(graph, table) if has_changed else graph
