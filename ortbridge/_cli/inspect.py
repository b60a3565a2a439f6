"""`ortbridge inspect`."""

from __future__ import annotations

import argparse
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ValueInfoProto

from .._autodiff.cut import join
from .._autodiff.refusals import Blocked, Blocker
from .._graph.ir import Graph, Node, Value, ordered_nodes
from .._graph.protos import label, printable, scopes
from .._graph.sample_sizes import choose_shapes, declared_shape
from .._graph.source import Source
from .._graph.tracing import look_up, placeholders, trace
from .._graph.types import dtype_name, type_from_proto
from .._graph.weights import default_weights
from ..profiling._table import Row, Table
from .outcome import Outcome, Status

_MOST_LISTED = 20


def run(args: argparse.Namespace) -> Outcome:
    source = Source.load(args.model)
    graph, weights, readers = source.proto.graph, default_weights(source), _readers(source)
    verdict, trainable = _verdict(source, weights)
    data = {
        "model": args.model,
        "opsets": {domain or "ai.onnx": version for domain, version in source.declared_opsets.items()},
        "operators": dict(Counter(node.op_type for scope in scopes(source.proto) for node in scope.node).most_common()),
        "inputs": [_declared(item) for item in graph.input if item.name in source.inputs],
        "outputs": [_declared(item) for item in graph.output],
        "weights": [
            {
                "name": entry.name,
                "type": dtype_name(entry.type.dtype),
                "shape": list(entry.type.shape or ()),
                "size": entry.size,
                "read_by": readers[entry.reads_as],
                "shared": len(readers[entry.reads_as]) > 1,
                "trainable": entry.name in trainable,
            }
            for entry in map(source.stored.__getitem__, weights)
        ],
        **verdict,
    }
    return Outcome(data, _text(data), Status.OK if data["differentiable"] else Status.NOT_DIFFERENTIABLE)


def _declared(item: ValueInfoProto) -> Row:
    type_ = type_from_proto(item.type)
    containers = [kind.partition(":")[0] for kind in type_.containers]
    name = " of ".join([*containers, dtype_name(type_.dtype)])
    return {"name": item.name, "type": name, "shape": None if "map" in containers else declared_shape(item.type)}


def _readers(source: Source) -> dict[str, list[str]]:
    """The nodes that use each tensor's values, through the Identity nodes that exporters put in between."""
    nodes = [node for scope in scopes(source.proto) for node in scope.node]
    aliases = {n.output[0]: n.input[0] for n in nodes if n.op_type == "Identity" and n.input and n.output}
    separated = {(id(entry.reader[0]), entry.reader[1]) for entry in source.stored.values() if entry.reader}
    readers = defaultdict(list)
    for node in nodes:
        for index, name in enumerate(node.input):
            if node.op_type in ("Identity", "Shape", "Size") or (id(node), index) in separated:
                continue
            for _ in aliases:
                if name not in aliases:
                    break
                name = aliases[name]
            readers[name].append(label(node))
    return readers


def _verdict(source: Source, weights: Sequence[str]) -> tuple[dict[str, Any], set[str]]:
    """Whether gradients reach the weights (the inputs, if there are none), and the weights that they reach."""
    given = placeholders(source, weights)
    inputs = [name for name in source.inputs if given[name].is_float]
    graph = _traced(source, given)
    found = {role: _try(graph, given, names) for role, names in (("weights", weights), ("inputs", inputs))}
    if any(blocker.needs_shapes for _, blockers in found.values() for blocker in blockers):
        # A module builds its graphs for the shapes that it is called with.
        for name, shape in choose_shapes(source, {})[0].items():
            given[name].type = given[name].type.with_shape(shape)
        graph = _traced(source, given)
        found = {role: _try(graph, given, names) for role, names in (("weights", weights), ("inputs", inputs))}
    trainable, blockers = found["weights"]
    if blockers:
        names = {blocker.node for blocker in blockers}
        blocking = [node for node in graph.nodes() if _holds(node, names)]
        behind = {v for node in ordered_nodes(o for n in blocking for o in n.outputs) for v in node.operands}
        trainable = _try(graph, given, [name for name in weights if given[name] not in behind])[0]
    blocks: dict[Blocker, list[str]] = defaultdict(list)
    for role, (_, listed) in found.items():
        for blocker in listed:
            blocks[blocker].append(role)
    verdict = {
        "differentiable": bool(found["weights" if weights else "inputs"][0]),
        "differentiable_inputs": found["inputs"][0],
        "blockers": [
            {"node": blocker.node, "op_type": blocker.op_type, "reason": blocker.reason, "blocks": roles}
            for blocker, roles in blocks.items()
        ],
    }
    return verdict, set(trainable)


def _traced(source: Source, given: Mapping[str, Value]) -> Graph:
    tensors = trace(source, given)
    return Graph(list(given.values()), [look_up(tensors, name) for name in source.output_names], source.opsets)


def _try(graph: Graph, given: Mapping[str, Value], wanted: Sequence[str]) -> tuple[list[str], list[Blocker]]:
    """The wanted tensors that get a gradient, or else what blocks them."""
    names = list(given)
    positions = {name: position for position, name in enumerate(names)}
    try:
        joint = join(graph, [positions[name] for name in wanted], range(len(graph.outputs)))
    except Blocked as refusal:
        return [], refusal.blockers
    return [names[position] for position in joint.reached], []


def _holds(node: Node, names: set[str]) -> bool:
    inner = (child for graph in node.subgraphs for child in graph.nodes())
    return (node.origin is not None and node.origin.node in names) or any(_holds(child, names) for child in inner)


def _text(data: Mapping[str, Any]) -> str:
    opsets = ", ".join(f"{domain} {version}" for domain, version in data["opsets"].items())
    weights = data["weights"]
    sections = [
        printable(f"{data['model']}: {sum(data['operators'].values())} nodes; opsets {opsets}"),
        _tensors("Inputs", data["inputs"]),
        _tensors("Outputs", data["outputs"]),
        _tensors(f"Weights ({len(weights)} tensors, {sum(w['size'] for w in weights):,} values)", weights),
    ]
    if shared := [f"{w['name']} (by {_listed(w['read_by'], 3)})" for w in weights if w["shared"]]:
        sections.append(
            f"Shared weights: {_listed(shared, 5)}\n"
            "Each trains as one tensor. Exporters also merge weights that merely have equal values; to train\n"
            "those apart, export the model with distinct values."
        )
    return "\n\n".join([*sections, _verdict_text(data)])


def _verdict_text(data: Mapping[str, Any]) -> str:
    trainable = sum(weight["trainable"] for weight in data["weights"])
    reach = f"{trainable} of {len(data['weights'])} weights and {len(data['differentiable_inputs'])} input(s)"
    if not data["blockers"] and not data["differentiable"]:
        return "Differentiable: no. No float output depends on a weight or a float input."
    lines = [f"Differentiable: {'yes' if data['differentiable'] else 'no'}. Gradients reach {reach}."]
    nodes = defaultdict(list)
    for blocker in data["blockers"]:
        nodes[blocker["op_type"], blocker["reason"], " and ".join(blocker["blocks"])].append(blocker["node"])
    for (op_type, reason, roles), names in nodes.items():
        lines.append(printable(f"  {op_type} is {reason} (at {', '.join(map(repr, names))}; blocks {roles})"))
    if trainable and not data["differentiable"]:
        names = [weight["name"] for weight in data["weights"] if weight["trainable"]]
        lines.append(f"These can be trained, with weights_to_train: {_listed(names, _MOST_LISTED)}")
    return "\n".join(lines)


def _listed(names: Sequence[str], most: int) -> str:
    return printable(", ".join(names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def _tensors(title: str, tensors: Sequence[Row]) -> str:
    def shape(sizes: list[Any] | None) -> str:
        return "[...]" if sizes is None else f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"

    rows = [{**tensor, "shape": shape(tensor["shape"])} for tensor in tensors[:_MOST_LISTED]]
    lines = Table(("name", "type", "shape"), rows).to_text(widest=100).split("\n")[1:]
    if len(tensors) > _MOST_LISTED:
        lines.append(f"... and {len(tensors) - _MOST_LISTED} more; --json lists all")
    return "\n  ".join([title, *(lines or ["none"])])
