"""`ortbridge inspect --device`: which nodes would run where."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from .._autodiff.refusals import Blocked
from .._compile.forward import Forward
from .._compile.model_function import ModelFunction
from .._compile.plan import Plan
from .._model.source import Source
from .._model.weights import default_weights
from .._runtime.session import Session
from .._runtime.target import make_target
from .._tracing.sample_sizes import choose_shapes
from ..profiling._table import Table

_MOST_LISTED = 20


def placement(source: Source, device: str) -> dict[str, Any]:
    """The kernels of the sessions that an OnnxModule loads for inputs of a sample size. Nothing is run."""
    target, weights, shapes = make_target(device), default_weights(source), choose_shapes(source, {})[0]
    graph = ModelFunction(Forward(source), list(source.inputs), weights, source.output_names).for_shapes(shapes)
    wanted = range(len(source.inputs), len(graph.inputs)) or [i for i, x in enumerate(graph.inputs) if x.is_float]
    try:
        plan = Plan(graph, wanted, target)
    except Blocked:  # the rest of the report says why
        plan = Plan(graph, [], target)
    sessions: dict[str, Session] = {"forward": plan.forward} | (
        {"backward": plan.backward()[0]} if plan.reached else {}
    )
    kernels = [
        {"pass": name, "provider": provider, "kernel": op_type, "node": origin.node if origin else None}
        for name, session in sessions.items()
        for _, op_type, origin, provider in session.placement()
    ]
    inputs = {name: list(shape) for name, shape in shapes.items()}
    return {"provider": next(iter(target.providers)), "inputs": inputs, "kernels": kernels}


def placement_text(found: Mapping[str, Any], lists_all: bool) -> str:
    counts = Counter((kernel["pass"], kernel["provider"]) for kernel in found["kernels"])
    totals = [{"pass": name, "provider": provider, "kernels": count} for (name, provider), count in counts.items()]
    sections = [f"Placement on {found['provider']}\n" + Table(["pass", "provider", "kernels"], totals).to_text()]
    elsewhere = [k | {"node": k["node"] or ""} for k in found["kernels"] if k["provider"] != found["provider"]]
    if elsewhere:
        listed = elsewhere if lists_all else elsewhere[:_MOST_LISTED]
        more = f"\n... and {len(elsewhere) - len(listed)} more; --all lists them" * (len(listed) < len(elsewhere))
        sections.append("Left to the CPU\n" + Table(["pass", "node", "kernel"], listed).to_text() + more)
    return "\n\n".join(sections)
