"""Choosing, with a view of the whole graph, which forward values the backward pass computes again.

By default these are expanded weights, and large values that a few elementwise operators give from others that are
saved anyway. With `segments`, the forward pass is split where little is alive, and only that is saved.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from .._ir.dims import typical_size
from .._ir.graph import Graph, Node, Value, ordered_nodes
from .._ir.inference import can_infer
from .._ir.rewriting import mapped
from .._ir.traits import COPYING, ELEMENTWISE, VIEWS
from .._ir.types import INT64, UNDEFINED, numpy_dtype
from .._tracing.expansions.quantised import N_BITS_WEIGHTS
from .custom import OWN_DOMAIN, PASSING_ON, barrier

_SHARING = VIEWS | PASSING_ON
_CHEAP = ELEMENTWISE | COPYING
_MOST_CHEAP_STEPS = 3
# Computing a value again costs a pass over it. That pays for large ones, and for smaller ones when much is saved.
_LARGE, _FAIRLY_LARGE, _MUCH = 2**22, 2**20, 2**28
_LARGE_WEIGHT = 2**16
_UNKNOWN_SIZE = 32
_MOST_SEGMENTS = 128


def _bytes(value: Value) -> int:
    sizes = [typical_size(dim) or _UNKNOWN_SIZE for dim in value.type.shape or ()]
    return math.prod(sizes) * (4 if value.dtype == UNDEFINED else numpy_dtype(value.dtype).itemsize)


def _source(value: Value) -> Value:
    """The value whose memory this one shares."""
    while value.node is not None and value.node.kind in _SHARING:
        value = value.node.inputs[value.node.outputs.index(value)]
    return value


def _is_given(value: Value) -> bool:
    return _source(value).node is None


def _expands_weight(node: Node) -> bool:
    is_expansion = node.op_type in ("Cast", "DequantizeLinear") or node.kind == N_BITS_WEIGHTS
    if not is_expansion or not _is_given(x := node.inputs[0]):
        return False
    y = node.outputs[0]
    return not x.is_float and x.dtype != UNDEFINED and _bytes(y) >= max(_LARGE_WEIGHT, 2 * _bytes(x))


def _weight_expansions(nodes: Iterable[Node]) -> set[Value]:
    """Quantised weights as floats, in all the forms that they take on the way to their readers."""
    found: set[Value] = set()
    for node in nodes:
        follows = node.kind in _CHEAP and not found.isdisjoint(node.operands)
        if _expands_weight(node) or (follows and all(x in found or _is_stored(x) for x in node.operands)):
            found.update(node.outputs)
    return found


def _is_stored(value: Value) -> bool:
    return _is_given(value) or value.content is not None


def has_quantised_weights(nodes: Iterable[Node]) -> bool:
    return any(map(_expands_weight, nodes))


def expand_weights_late(graph: Graph) -> Graph:
    """Expand each quantised weight just before its first use. Files often list all those nodes first."""
    expanded = _weight_expansions(graph.nodes())
    mapping: dict[Value, Value] = {}
    for node in graph.nodes() if expanded else ():
        if node.outputs[0] not in expanded:
            for due in ordered_nodes(node.outputs, stop=mapping):
                _copy(due, mapping, hidden=_expands_weight(due))
    return mapped(graph, mapping)


def _copy(node: Node, mapping: dict[Value, Value], *, hidden: bool) -> None:
    """Tuning neither merges a `hidden` copy with its original, nor moves it out of a Scan."""
    inputs = [mapping.get(value, value) for value in node.inputs]
    if hidden and node.operands:
        # Hiding a constant would also hide the axes or sizes in it.
        position = node.inputs.index(min(node.operands, key=lambda value: value.data is not None))
        inputs[position] = barrier(inputs[position])
    mapping.update(zip(node.outputs, node.copy(inputs).outputs, strict=True))


def rematerialise(outputs: Sequence[Value], gradients: Sequence[Value], segments: bool, after: int = -1) -> list[Value]:
    """The gradients, computed from fewer of the values that `outputs` need. Nodes up to `after` are left alone."""
    forward = ordered_nodes(outputs, after=after)
    computed = {value for node in forward for value in node.outputs}
    backward = ordered_nodes(gradients, stop=computed, after=after)
    read = {value for node in backward if node.kind not in ("Shape", "Size") for value in node.operands}
    kept = set(map(_source, outputs))
    needed = (set(map(_source, read & computed)) & computed) - kept
    redone = _weight_expansions(forward)
    if segments:
        redone |= _inside_segments(forward, needed - redone, kept | redone)
    else:
        redone |= _cheap_to_redo(forward, needed, kept)
    redone = {value for value in computed if _source(value) in redone and _source(value) not in kept}
    if redone.isdisjoint(read) and not has_quantised_weights(backward):
        return list(gradients)
    mapping: dict[Value, Value] = {}
    ready = {value for node in (*forward, *backward) for value in node.operands} - redone
    for node in backward:
        if node.kind in ("Shape", "Size") and node.inputs[0] in computed:
            continue  # it goes on reading the original, of which only the shape is kept
        # Each value is made again just before its first use, so that it lives briefly.
        for due in ordered_nodes(node.operands, stop=ready):
            _copy(due, mapping, hidden=redone.isdisjoint(due.operands))
            ready.update(due.outputs)
            for value in set(due.outputs) - redone:
                del mapping[value]
        _copy(node, mapping, hidden=_expands_weight(node))
    return [mapping.get(value, value) for value in gradients]


def _cheap_to_redo(forward: Sequence[Node], needed: set[Value], kept: set[Value]) -> set[Value]:
    if any(node.kind == "Conv" for node in forward):
        return set()  # tuning has yet to lay out the values around it, and could not follow their copies
    large = _FAIRLY_LARGE if sum(map(_bytes, needed)) > _MUCH else _LARGE
    at_hand, recipes = kept | needed, dict[Value, tuple[int, frozenset[Value]]]()
    for node in forward:
        y, sources = node.outputs[0], {_source(value) for value in node.operands}
        if node.kind not in _CHEAP or node.kind in VIEWS or len(node.outputs) > 1 or y in kept:
            continue
        # How many operators give this value, and from which values that would not be saved otherwise.
        steps = 1 + sum(recipes[x][0] for x in sources if x in recipes)
        extra = {x for x in sources - recipes.keys() - at_hand if not _is_stored(x)}
        extra.update(*(recipes[x][1] for x in sources if x in recipes))
        if steps <= _MOST_CHEAP_STEPS and len(extra) <= 1 and (y not in needed or _bytes(y) > large):
            recipes[y] = steps, frozenset(extra)
    # Saving one more value pays if it stands for more than its own size, as SiLU's input does for two tensors.
    gains = Counter[frozenset[Value]]()
    for y in needed & recipes.keys():
        gains[recipes[y][1]] += _bytes(y)
    return {y for y, (_, extra) in recipes.items() if not extra or gains[extra] > sum(map(_bytes, extra))}


def _can_repeat(node: Node) -> bool:
    """An operator that we do not know may draw random numbers. One of our own has done its backward pass's work."""
    if node.domain == OWN_DOMAIN:
        return False
    nodes = (node, *(inner for graph in node.subgraphs for inner in graph.all_nodes()))
    return not node.is_random and all(not n.domain or n.body or can_infer(n.op_type, n.domain) for n in nodes)


def _inside_segments(forward: Sequence[Node], needed: set[Value], free: set[Value]) -> set[Value]:
    """The values that do not outlive their segment. `free` ones cost nothing to keep. The last segment is saved."""
    last_use = {_source(value): position for position, node in enumerate(forward) for value in node.operands}
    born = [[y for y in node.outputs if _source(y) is y and y not in free] for node in forward]
    sizes = {value: _bytes(value) for values in born for value in values}
    weights = [sum(sizes[y] for y in values if y in needed) for values in born]

    def split(budget: float) -> tuple[int, list[int]]:
        """Segments that each need between half the budget and all of it, and the memory that they take."""
        ends, start, kept, heaviest = list[int](), 0, 0, 0
        while True:
            weight, alive, dying, best = 0, 0, defaultdict[int, int](int), None
            for position in range(start, len(forward)):
                weight += weights[position]
                if weight > budget and best is not None:
                    break
                for y in born[position]:
                    alive += sizes[y]
                    dying[last_use.get(y, position)] += sizes[y]
                alive -= dying.pop(position, 0)
                if weight >= budget / 2 and (best is None or alive <= best[0]):
                    best = alive, position, weight
            else:
                return kept + weight + heaviest, ends
            kept, start, heaviest = kept + best[0], best[1] + 1, max(heaviest, best[2])
            ends.append(best[1])

    budgets = [sum(weights) * 2 ** (-step / 2) for step in range(2 * _MOST_SEGMENTS.bit_length() - 1)]
    inside: set[Value] = set()
    start = 0
    for end in min(map(split, budgets))[1]:
        for position in range(start, end + 1):
            if _can_repeat(forward[position]):
                inside.update(y for y in born[position] if last_use.get(y, position) <= end and not _is_size(y))
        start = end + 1
    return inside


def _is_size(value: Value) -> bool:
    return value.dtype == INT64 and value.type.shape is not None and value.rank <= 1 and _bytes(value) <= 512
