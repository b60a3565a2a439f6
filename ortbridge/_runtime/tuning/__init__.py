"""Speed rewrites. Each pass keeps a graph's inputs, outputs and results; `ORTBRIDGE_TUNING=0` skips all."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._graph.dims import static_size
from ..._graph.expansions.registry import KEPT_WHOLE
from ..._graph.ir import Graph, Value
from ..._graph.rewriting import rewrite, with_subgraphs
from ..target import Target
from .activations import mask_relus_by_products
from .algebra import simplify
from .convolutions import block_convolutions, fold_batch_norms, fuse_into_convolutions, pool_before_relu
from .duplicates import merge_duplicates
from .embeddings import sum_rows_sparsely
from .matching import made_by
from .patterns import recognise_patterns
from .products import fuse_batched_products, fuse_products, transpose_ahead, turn_thin_products
from .siblings import stack_like_terms
from .sums import sum_by_products

Pass = Callable[[Graph, Target], Graph]

_LARGEST_SAVED_GELU = 2**20

BEFORE_GRADIENT: list[Pass] = [
    simplify,
    merge_duplicates,
    recognise_patterns,
    stack_like_terms,
    fuse_products,
    fold_batch_norms,
    pool_before_relu,
]
# Convolutions come last: merging after them would make the cut save their reordered weights.
BEFORE_CUT: list[Pass] = [simplify, merge_duplicates, block_convolutions]
# Sums are fused only here, after the cut, because dropping an unused output's gradient needs the Add nodes.
BEFORE_RUNNING: list[Pass] = [
    simplify,
    merge_duplicates,
    block_convolutions,
    fuse_into_convolutions,
    sum_rows_sparsely,
    sum_by_products,
    fuse_products,
    mask_relus_by_products,
    fuse_batched_products,
    turn_thin_products,
    transpose_ahead,
    simplify,
    merge_duplicates,
]


def tune_for_gradient(graph: Graph, target: Target) -> Graph:
    """Restate a forward graph, in standard operators, so that its gradient comes out cheaper."""
    return _apply(BEFORE_GRADIENT, graph, target) if may_restate(graph, target) else graph


def may_restate(graph: Graph, target: Target) -> bool:
    """Restating a node that has a user's rule would keep its value and lose its gradient."""
    return target.tuned and not (KEPT_WHOLE and _has_users_rule(graph))


def _has_users_rule(graph: Graph) -> bool:
    return any(
        (node.domain, node.op_type) in KEPT_WHOLE or any(map(_has_users_rule, node.subgraphs)) for node in graph.nodes()
    )


def tune_joint(graph: Graph, target: Target) -> Graph:
    """Restate a forward and backward graph together, where that changes what is saved between them."""
    return _apply(BEFORE_CUT, graph, target)


def is_better_redone(value: Value, target: Target) -> bool:
    """Whether the backward pass should compute a value again, to save memory. A Gelu's input is saved anyway."""
    return target.tuned and bool(made_by(value, "Gelu")) and (static_size(value.type.shape) or 0) > _LARGEST_SAVED_GELU


def tune(graph: Graph, target: Target) -> Graph:
    """Make a graph fast on the target. The result may not be portable or differentiable."""
    return _apply(BEFORE_RUNNING, graph, target)


def _apply(passes: Sequence[Pass], graph: Graph, target: Target) -> Graph:
    if not target.tuned:
        return graph
    if any(node.subgraphs for node in graph.nodes()):
        graph = rewrite(graph, lambda node: with_subgraphs(node, lambda inner: _apply(passes, inner, target)))
    for tuning_pass in passes:
        graph = tuning_pass(graph, target)
    return graph
