"""Keeping little between the forward and the backward pass, for plans and for the trainers' steps alike."""

from __future__ import annotations

from collections.abc import Sequence

from .._autodiff.attention import attend_in_blocks
from .._autodiff.attention_patterns import may_hold_long_attention
from .._autodiff.cut import Differentiator
from .._autodiff.rematerialisation import expand_weights_late, has_quantised_weights, rematerialise
from .._autodiff.sweep import Gradients, Pullback
from .._ir import control
from .._ir.builder import op
from .._ir.graph import Graph, Node, Value, building, constant, ordered_nodes
from .._ir.rewriting import inline, replay, rewrite_each
from .._model.transposes import transposed_original
from .._runtime.target import CPU_PROVIDER, CUDA_PROVIDER, Target
from .._tuning import may_restate
from .._tuning.rotary import rotate_by_the_kernel


def save_memory(graph: Graph, target: Target) -> Graph:
    """Restate a forward graph, as the last thing before it is differentiated or run."""
    if may_restate(graph, target):
        graph = rewrite_each(graph, dict.fromkeys(filter(_reads_a_transposed_view, graph.nodes()), _on_the_original))
    # Other providers hand a Loop to the CPU.
    if may_restate(graph, target) and set(target.providers) <= {CPU_PROVIDER, CUDA_PROVIDER}:
        graph = attend_in_blocks(graph, target.threads if target.is_plain_cpu else 1)
        graph = rotate_by_the_kernel(graph, target)
    with building(graph.opsets):
        return expand_weights_late(graph) if target.tuned else graph


def _reads_a_transposed_view(node: Node) -> bool:
    return node.kind in ("Gemm", "MatMul") and transposed_original(node.inputs[1].data) is not None


def _on_the_original(node: Node) -> Sequence[Value]:
    """A session would need a contiguous copy of the view. Tuning folds the Transpose into the product."""
    x, view, *term = node.inputs
    original = transposed_original(view.data)
    assert original is not None
    return node.copy([x, op.Transpose(constant(original)), *term]).outputs


def frugal(differentiate: Differentiator, target: Target, recompute: bool = False) -> Differentiator:
    """`vjp` for a forward and a backward pass that run as one graph. Its gradients cannot be differentiated again."""

    def frugal_vjp(
        of: Sequence[Value], wrt: Sequence[Value], *, also: Sequence[Value] = ()
    ) -> tuple[list[Value], Pullback]:
        oldest, values = min((value.node or value).serial for value in wrt), [*of, *also]
        nodes = ordered_nodes(values, stop=set(wrt), after=oldest)

        def on(parameters: list[Value]) -> list[Value]:
            mapping = dict(zip(wrt, parameters, strict=True))
            replay(nodes, mapping)
            return [mapping.get(value, value) for value in values]

        if may_hold_long_attention(nodes) or has_quantised_weights(nodes) or any(map(_reads_a_transposed_view, nodes)):
            graph, captures = control.closed(wrt, on)
            values = inline(save_memory(graph, target), [*wrt, *captures])
        values, pull_back = differentiate(values[: len(of)], wrt, also=values[len(of) :])

        def frugal_pull_back(seeds: Gradients) -> list[Value | None]:
            gradients, newest = pull_back(seeds), max(value.serial for value in wrt)
            found = iter(rematerialise(values, [g for g in gradients if g is not None], recompute, after=newest))
            return [g if g is None else next(found) for g in gradients]

        return values, frugal_pull_back if target.tuned or recompute else pull_back

    return frugal_vjp
