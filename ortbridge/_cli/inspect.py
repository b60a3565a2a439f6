"""`ortbridge inspect`."""

from __future__ import annotations

import argparse
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from onnx import ValueInfoProto

from .._autodiff.cut import join
from .._autodiff.refusals import Blocked, Blocker
from .._compile.forward import Forward
from .._compile.model_function import ModelFunction
from .._compile.shapes import retry_with_shapes
from .._ir.graph import Graph, Node, ordered_nodes
from .._ir.traits import SHAPE_READERS
from .._ir.types import dtype_name, type_from_proto
from .._model.aliases import aliases
from .._model.protos import label, listed, printable, scopes
from .._model.roles import WEIGHT, reasons
from .._model.source import Source
from .._model.uses import Uses
from .._model.weights import default_weights
from .._tracing.modes import Mode
from .._tracing.sample_sizes import choose_shapes, declared_shape, shape_text
from ..profiling._table import Row, Table
from .outcome import Outcome, Status
from .placement import placement, placement_text

_MOST_LISTED = 20


def run(args: argparse.Namespace) -> Outcome:
    source = Source.load(args.model)
    graph, weights, uses = source.proto.graph, default_weights(source), Uses(source)
    verdict, trainable = _verdict(source, weights)
    paths = {name: path for path, name in reversed(aliases(source).items())}
    constants = {
        name: {
            "name": name,
            "type": dtype_name(source.stored[name].type.dtype),
            "shape": list(source.stored[name].type.shape or ()),
            "size": source.stored[name].size,
            "role": reason.role,
            "reason": reason.text,
        }
        for name, reason in reasons(source).items()
    }
    data: dict[str, Any] = {
        "model": args.model,
        "opsets": {domain or "ai.onnx": version for domain, version in source.declared_opsets.items()},
        "operators": dict(Counter(node.op_type for scope in scopes(source.proto) for node in scope.node).most_common()),
        "inputs": [_declared(item) for item in graph.input if item.name in source.inputs],
        "outputs": [_declared(item) for item in graph.output],
        "weights": [
            constants[n] | {"alias": paths.get(n), "read_by": by, "shared": len(by) > 1, "trainable": n in trainable}
            for n, by in ((name, _readers(uses, name)) for name in weights)
        ],
        "constants": list(constants.values()),
        **verdict,
    }
    text = _text(data, args.all)
    if args.device is not None:
        data["placement"] = placement(source, args.device)
        text += "\n\n" + placement_text(data["placement"], args.all)
    return Outcome(data, text, Status.OK if data["differentiable"] else Status.NOT_DIFFERENTIABLE)


def _declared(item: ValueInfoProto) -> Row:
    type_ = type_from_proto(item.type)
    containers = [kind.partition(":")[0] for kind in type_.containers]
    name = " of ".join([*containers, dtype_name(type_.dtype)])
    return {"name": item.name, "type": name, "shape": None if "map" in containers else declared_shape(item.type)}


def _readers(uses: Uses, name: str) -> list[str]:
    """The nodes that use a tensor's values, through the Identity nodes that exporters put in between."""
    nodes = [node for node, _ in uses.readers.get(name, ())]
    for node in nodes:
        nodes += [reader for reader, _ in uses.readers.get(node.output[0], ())] if node.op_type == "Identity" else []
    return [label(node.proto) for node in nodes if node.op_type not in {"Identity", *SHAPE_READERS}]


def _verdict(source: Source, weights: Sequence[str]) -> tuple[dict[str, Any], set[str]]:
    """Whether gradients reach the weights (the inputs, if there are none), and the weights that they reach."""
    model = ModelFunction(Forward(source, Mode()), list(source.inputs), weights, source.output_names)
    names = [*source.inputs, *weights]
    inputs = [name for name, value in zip(source.inputs, model.graph.inputs, strict=False) if value.is_float]

    def reached(graph: Graph, wanted: Sequence[str]) -> list[str]:
        asked = set(wanted)
        positions = [position for position, name in enumerate(names) if name in asked]
        return [names[position] for position in join(graph, positions, range(len(source.output_names))).reached]

    with_sample_shapes = cache(lambda: model.for_shapes(choose_shapes(source, {})[0]))

    def attempt(wanted: Sequence[str]) -> tuple[list[str], list[Blocker]]:
        try:
            return retry_with_shapes(
                lambda: reached(model.graph, wanted), lambda: reached(with_sample_shapes(), wanted)
            ), []
        except Blocked as refusal:
            return [], refusal.blockers

    found = {"weights": attempt(weights), "inputs": attempt(inputs)}
    trainable, blockers = found["weights"]
    if blockers:
        blocked = {blocker.node for blocker in blockers}
        blocking = [node for node in model.graph.nodes() if _holds(node, blocked)]
        behind = {v for node in ordered_nodes(o for n in blocking for o in n.outputs) for v in node.operands}
        values = dict(zip(names, model.graph.inputs, strict=False))
        trainable = attempt([name for name in weights if values[name] not in behind])[0]
    blocks: dict[Blocker, list[str]] = defaultdict(list)
    for role, (_, own) in found.items():
        for blocker in own:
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


def _holds(node: Node, names: set[str]) -> bool:
    inner = (child for graph in node.subgraphs for child in graph.nodes())
    return (node.origin is not None and node.origin.node in names) or any(_holds(child, names) for child in inner)


def _text(data: Mapping[str, Any], everything: bool) -> str:
    opsets = ", ".join(f"{domain} {version}" for domain, version in data["opsets"].items())
    weights, most = data["weights"], None if everything else _MOST_LISTED
    others = [constant for constant in data["constants"] if constant["role"] != WEIGHT]
    named = [{**w, "name": f"{w['alias']} ({w['name']})" if w["alias"] else w["name"]} for w in weights]
    size = sum(weight["size"] for weight in weights)
    sections = [
        printable(f"{data['model']}: {sum(data['operators'].values())} nodes; opsets {opsets}"),
        _tensors("Inputs", data["inputs"], most),
        _tensors("Outputs", data["outputs"], most),
        _tensors(f"Weights ({len(weights)} tensors, {size:,} values)", named, most, "role", "reason"),
        _tensors(f"Other float constants ({len(others)})", others, most, "role", "reason"),
    ]
    if shared := [f"{w['name']} (by {listed(w['read_by'], 3)})" for w in weights if w["shared"]]:
        sections.append(
            f"Shared weights: {listed(shared, 5)}\n"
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
        lines.append(f"These can be trained, with weights_to_train: {listed(names, _MOST_LISTED)}")
    return "\n".join(lines)


def _tensors(title: str, tensors: Sequence[Row], most: int | None, *columns: str) -> str:
    """Of each reason, the first `most` tensors, so that a rare one is not lost in a long list."""
    rows, counts = [], Counter[Any]()
    for tensor in tensors:
        counts[tensor.get("reason")] += 1
        if most is None or counts[tensor.get("reason")] <= most:
            rows.append({**tensor, "shape": shape_text(tensor["shape"])})
    lines = Table(("name", "type", "shape", *columns), rows).to_text(widest=100).split("\n")[1:]
    if len(tensors) > len(rows):
        lines.append(f"... and {len(tensors) - len(rows)} more like these; --all and --json list all")
    return "\n  ".join([title, *(lines or ["none"])])
