"""Drawing a model's graph."""

from __future__ import annotations

import io
import os
from collections import defaultdict
from typing import Any

from onnx import ModelProto, NodeProto

from .._model.protos import label, printable, scopes
from .._model.reading import ModelLike, read_model
from .._model.saving import replacing
from ..errors import InputError, OrtBridgeError
from ..profiling import Profiler
from ..profiling._optional import MissingToolError, require
from ..profiling._table import Table
from ._dot import NodeTime, node_role, to_dot

_DPI = 100
_LARGEST_INCHES = 60
_NO_GRAPHVIZ = (
    "this needs Graphviz's `dot` program: `apt install graphviz`, `brew install graphviz` or `conda install graphviz`"
)


def plot_onnx(
    model: ModelLike, ax: Any = None, temp_dot: str | os.PathLike[str] | None = None, *, profile: Any = None
) -> Any:
    """Draw a model's graph and return the axes. In a gradient graph the backward nodes are orange.

    Args:
        model: a `ModelProto`, its bytes or its path.
        ax: matplotlib axes; by default those of a new figure of the picture's size.
        temp_dot: where to keep the DOT file. Render that as SVG to zoom into a large graph.
        profile: a `Profiler`, or its `operators()` table, to colour the nodes by time. A node of the model
            shows all directions together. In a gradient graph, each node shows the time of the model's node
            and the direction that it works for.
    """
    proto, _ = read_model(model)
    graphviz, pyplot = require("graphviz"), require("matplotlib.pyplot")
    time_of = None if profile is None else _node_times(proto, profile)
    times = [time_of(node) or 0.0 for scope in scopes(proto) for node in scope.node] if time_of else []
    dot = to_dot(proto, time_of, max(times, default=0.0))
    if temp_dot is not None:
        with replacing(temp_dot) as file:
            file.write(dot.source.encode())
    dot.graph_attr.update(dpi=str(_DPI), size=f"{_LARGEST_INCHES},{_LARGEST_INCHES}")
    try:
        image = pyplot.imread(io.BytesIO(dot.pipe(format="png", quiet=True)))
    except graphviz.ExecutableNotFound as error:
        raise MissingToolError(_NO_GRAPHVIZ) from error
    except graphviz.CalledProcessError as error:
        cause = printable((error.stderr or b"").decode(errors="replace").strip())
        raise OrtBridgeError(f"Graphviz could not draw the graph: {cause}") from error
    if ax is None:
        height, width = image.shape[:2]
        ax = pyplot.figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI).add_axes((0, 0, 1, 1))
    ax.imshow(image)
    ax.set_axis_off()
    return ax


def _node_times(model: ModelProto, profile: Any) -> NodeTime:
    table = profile._operator_table() if isinstance(profile, Profiler) else Table.from_frame(profile)
    if not {"node", "direction", "dur"} <= set(table.columns):
        raise InputError("profile must be a Profiler or the table of its operators()")
    names = [label(node) for scope in scopes(model) for node in scope.node]
    has_backward = any(node_role(name)[1] == "backward" for name in names)
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for row in table.rows:
        seconds[printable(row["node"]), row["direction"] if has_backward else "forward"] += row["dur"] / 1e6

    def time_of(node: NodeProto) -> float | None:
        name = printable(label(node))
        if any(function.name == node.op_type and function.domain == node.domain for function in model.functions):
            return sum(time for (inner, _), time in seconds.items() if inner.startswith(f"{name}/"))
        return seconds.get((name, "forward"), seconds.get(node_role(name)))

    return time_of
