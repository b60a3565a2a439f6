"""Speed rewrites. Each pass keeps a graph's inputs, outputs and results; `ORTBRIDGE_TUNING=0` skips all."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._ir.graph import Graph, Node, Value
from .._ir.rewriting import inline, rewrite, rewrite_each, with_subgraphs
from .._runtime.target import Target
from .algebra import simplify
from .common_subexpressions import merge_duplicates
from .convolutions import block_convolutions, fold_batch_norms, fuse_into_convolutions, pool_before_relu
from .elementwise import fuse_rms_norms, shorten_gradients
from .embeddings import sum_rows_sparsely
from .gpus import keep_recurrent_kernels, weight_gradients_as_products
from .like_terms import stack_like_terms
from .masks import multiply_by_masks, skip_absent_nans
from .patterns import recognise_patterns
from .prefetching import prefetch_weights
from .products import fuse_batched_products, fuse_products, read_bare_operands, transpose_ahead, turn_thin_products
from .quantised import expand_weights_at_once
from .selections import select_early
from .sizes import share_sizes
from .sums import sum_by_products
from .zero_rows import skip_zero_rows

Pass = Callable[[Graph, Target], Graph]

BEFORE_GRADIENT: list[Pass] = [
    simplify,
    share_sizes,
    merge_duplicates,
    recognise_patterns,
    select_early,
    stack_like_terms,
    fuse_products,
    fold_batch_norms,
    pool_before_relu,
    keep_recurrent_kernels,
]
# Convolutions come last: merging after them would make the cut save their reordered weights.
BEFORE_CUT: list[Pass] = [
    simplify,
    share_sizes,
    shorten_gradients,
    read_bare_operands,
    merge_duplicates,
    block_convolutions,
]
# Sums are fused only here, after the cut, because dropping an unused output's gradient needs the Add nodes.
BEFORE_RUNNING: list[Pass] = [
    expand_weights_at_once,
    simplify,
    shorten_gradients,
    merge_duplicates,
    fuse_rms_norms,
    skip_zero_rows,
    block_convolutions,
    fuse_into_convolutions,
    weight_gradients_as_products,
    sum_rows_sparsely,
    sum_by_products,
    fuse_products,
    fuse_batched_products,
    turn_thin_products,
    transpose_ahead,
    simplify,
    share_sizes,
    merge_duplicates,
    skip_absent_nans,
    multiply_by_masks,
    prefetch_weights,
]


def tune_for_gradient(graph: Graph, target: Target) -> Graph:
    """Restate a forward graph, in standard operators, so that its gradient comes out cheaper."""
    return _apply(BEFORE_GRADIENT, graph, target) if may_restate(graph, target) else graph


def may_restate(graph: Graph, target: Target) -> bool:
    """Restating a node that has a user's rule would keep its value and lose its gradient."""
    return target.tuned and not any(node.rule for node in graph.all_nodes())


def tune_joint(graph: Graph, target: Target) -> Graph:
    """Restate a forward and backward graph together, where that changes what is saved between them."""
    return _apply(BEFORE_CUT, graph, target)


def tune(graph: Graph, target: Target) -> Graph:
    """Make a graph fast on the target. The result may not be portable or differentiable."""
    if target.tuned:  # its gradient is taken by now, and passes do not look into a node's body
        graph = rewrite_each(graph, {node: _opened for node in graph.nodes() if node.kind == "ortbridge.LogSumExp"})
    return _apply(BEFORE_RUNNING, graph, target)


def _opened(node: Node) -> Sequence[Value] | None:
    return None if node.body is None else inline(node.body, node.inputs)


def _apply(passes: Sequence[Pass], graph: Graph, target: Target) -> Graph:
    if not target.tuned:
        return graph
    if any(node.subgraphs for node in graph.nodes()):
        graph = rewrite(graph, lambda node: with_subgraphs(node, lambda inner: _apply(passes, inner, target)))
    for tuning_pass in passes:
        graph = tuning_pass(graph, target)
    return graph
