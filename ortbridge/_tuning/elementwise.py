"""Shorter forms of elementwise chains, in which each node is one more pass over memory."""

from __future__ import annotations

from .._ir.builder import emit, op
from .._ir.dims import typical_elements
from .._ir.graph import Graph, Node, Value
from .._ir.rewriting import Rewriter, behind_aliases, rewrite_each
from .._ir.tensors import same_shape
from .._ir.types import FLOAT
from .._runtime.target import Target
from .matching import Found, is_zero, made_by, match, number

_SIGMOID = ("as", "s", ("Sigmoid", "x"))
_SILU_GRADIENT = ("Add", ("Mul", "g", _SIGMOID), ("Mul", ("Mul", "g", "x"), ("Sub", "s", ("Mul", "s", "s"))))
_WITHIN_BOUNDS = ("And", ("GreaterOrEqual", "x", "low"), ("LessOrEqual", "x", "high"))
_SQUARE_GRADIENT = ("Mul", "g", ("Add", "x", "x"))

_MEAN_SQUARE = ("as", "mean", ("ReduceMean", ("Mul", "x", "x"), "axis"))
_ROOT = ("as", "root", ("Sqrt", ("Add", _MEAN_SQUARE, "epsilon")))
_RMS_NORMS = [
    ("Mul", "gain", normalised)
    for normalised in (("Mul", "x", ("Div", 1, _ROOT)), ("Mul", "x", ("Reciprocal", _ROOT)), ("Div", "x", _ROOT))
]


def shorten_gradients(graph: Graph, target: Target) -> Graph:
    """Before the cut, which then saves less."""
    ends = [node for node in graph.nodes() if made_by(node.outputs[0], "Add", "And", "Mul")]
    return rewrite_each(graph, dict.fromkeys(ends, _shortened))


def _shortened(node: Node) -> Value | None:
    result = node.outputs[0]
    if node.kind == "And":
        return _unclipped(match(result, _WITHIN_BOUNDS))
    if not result.is_float:
        return None
    if found := match(result, _SILU_GRADIENT):
        s, y = found["s"], found["x"] * found["s"]  # the forward pass has both
        return found["g"] * (s + y * (1 - s))
    if (found := match(result, _SQUARE_GRADIENT)) and _is_smaller(found["g"], found["x"]):
        return (found["g"] + found["g"]) * found["x"]
    return _joined_slices(node) if node.kind == "Add" else None


def _unclipped(found: Found | None) -> Value | None:
    """Clip's mask in one comparison with its result, which the next layer's gradient reads anyway."""
    if not found or found["x"].dtype != FLOAT or any(found[bound].type.shape != () for bound in ("low", "high")):
        return None
    low, high, x = number(found["low"]), number(found["high"]), found["x"]
    is_range = low is not None and high is not None and low <= high
    return op.Equal(x, op.Clip(x, found["low"], found["high"])) if is_range else None


def _is_smaller(a: Value, b: Value) -> bool:
    return 0 < typical_elements(a.type.shape) < typical_elements(b.type.shape)


def _joined_slices(node: Node) -> Value | None:
    """`[a, 0] + [0, b]` as `[a, b]`: the gradient of a tensor that was sliced in two, as rotary embeddings do."""
    first, second = (made_by(behind_aliases(term), "Concat") for term in node.inputs)
    if first is None or second is None or first.attrs != second.attrs or len(first.inputs) != len(second.inputs):
        return None
    pairs = list(zip(first.inputs, second.inputs, strict=True))
    if not all(same_shape(a, b) and (is_zero(a) or is_zero(b)) for a, b in pairs):
        return None
    return op.Concat(*(b if is_zero(a) else a for a, b in pairs), **first.attrs)


def fuse_rms_norms(graph: Graph, target: Target) -> Graph:
    """One kernel of the runtime's own, which also gives the root that the backward pass reads."""
    chosen: dict[Node, Rewriter] = {}
    for node in graph.nodes() if target.is_plain_cpu else ():
        for pattern in _RMS_NORMS if node.kind == "Mul" else ():
            if (found := match(node.outputs[0], pattern)) and _fits_the_kernel(found):
                norm, root = _RmsNorm(found), found["root"].node
                if root is not None and root not in chosen:
                    chosen |= {root: norm.root, node: norm.result}
    return rewrite_each(graph, chosen)


def _fits_the_kernel(found: Found) -> bool:
    x, gain, mean = found["x"], found["gain"], found["mean"]
    if x.dtype != FLOAT or not x.type.shape or not isinstance(x.shape[-1], int) or not x.shape[-1]:
        return False
    is_last_axis = number(found["axis"]) in (-1, x.rank - 1) and found["root"].type.shape == (*x.shape[:-1], 1)
    is_stored = gain.node is None and gain.type.shape == x.shape[-1:]
    return is_last_axis and is_stored and same_shape(mean, found["root"]) and bool(number(found["epsilon"]))


class _RmsNorm:
    """Rewrites the root, and then the result."""

    def __init__(self, found: Found) -> None:
        self._gain, self._epsilon = found["gain"], number(found["epsilon"])

    def root(self, node: Node) -> Value | None:
        found = match(node.outputs[0], _ROOT)
        assert found is not None
        x, types = found["x"], [found["x"].type, node.outputs[0].type]
        attrs = {"axis": -1, "epsilon": self._epsilon}
        self._result, inverse = emit("SimplifiedLayerNormalization", [x, self._gain], attrs, 2, types=types)
        return op.Reciprocal(inverse)

    def result(self, node: Node) -> Value:
        return self._result
