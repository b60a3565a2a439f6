"""Finding the user's node behind each kernel, also where the runtime made kernels of its own."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from .._ir.graph import Origin
from .._model.protos import reads, scopes
from ._ort_file import unescaped

# What the runtime adds to the name of a node or tensor to name a kernel that it makes for it.
_DECORATION = re.compile(
    r"^(Inserted\w*?Cast_|fused )|(_(bn_|mul_)?nchwc|/\w+(Fusion|Transformer)/?|_transformed|_token_\d+)+$"
)


class KernelName(NamedTuple):
    name: str
    op_type: str


def attribute(
    kernels: Sequence[KernelName], origins: Mapping[str, Origin], model: ModelProto
) -> dict[KernelName, Origin | None]:
    """The origin of each of a session's kernels, which are listed in the order they first ran."""
    nodes = [node for scope in scopes(model) for node in scope.node]
    # A runtime that writes names unescaped has had their backslashes read as escapes.
    by_name = {unescaped(node.name): node for node in nodes} | {node.name: node for node in nodes}
    writers = {name: node for node in nodes for name in node.output}
    found: dict[KernelName, NodeProto | None] = {}
    for kernel in kernels:
        node = by_name.get(kernel.name)
        # An inlined kernel is named like "Mul_3", as a node of another kind may be.
        if node is None or (node.op_type != kernel.op_type and re.fullmatch(rf"{kernel.op_type}_\d+", kernel.name)):
            bare = _DECORATION.sub("", kernel.name)
            node = None if bare == kernel.name else by_name.get(bare) or writers.get(bare)
        found[kernel] = node
    if any(node is None for node in found.values()):
        _place_by_order(found, nodes, writers)
    return {kernel: node and origins.get(node.name) for kernel, node in found.items()}


def _place_by_order(
    found: dict[KernelName, NodeProto | None], nodes: Sequence[NodeProto], writers: Mapping[str, NodeProto]
) -> None:
    """Charge each unknown kernel to a node that never ran under its own name, but was due at that moment.

    Failing that it converts a type or a layout for the next kernel.
    """
    ran: dict[str, int] = {}
    for position, (kernel, node) in enumerate(found.items()):
        if node is not None and (kernel.op_type != "Cast" or node.op_type == "Cast"):
            ran.setdefault(node.name, position)
    before = {node.name: [writers[name].name for name in reads(node) if name in writers] for node in nodes}
    after = defaultdict(list)
    for name, producers in before.items():
        for producer in producers:
            after[producer].append(name)
    missing = [node for node in nodes if node.name not in ran]

    def spread(order: Sequence[NodeProto], links: Mapping[str, list[str]], pick: Callable, bound: float) -> dict:
        limits: dict[str, float] = dict(ran)
        for node in order:
            limits[node.name] = pick((limits.get(name, bound) for name in links[node.name]), default=bound)
        return limits

    earliest, latest = spread(missing, before, max, -1), spread(missing[::-1], after, min, math.inf)
    kernels, known = list(found), list(found.values())
    for position, kernel in enumerate(kernels):
        if known[position] is not None:
            continue
        due = [node for node in missing if earliest[node.name] < position < latest[node.name]]
        if due and kernel.op_type != "Cast":
            found[kernel] = min(due, key=lambda node: (latest[node.name], node.op_type not in kernel.op_type))
        else:
            found[kernel] = next(filter(None, [*known[position:], *known[:position][::-1]]), None)
