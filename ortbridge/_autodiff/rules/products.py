"""Matrix products and determinants."""

from __future__ import annotations

from typing import Any

from ..._ir.builder import op
from ..._ir.graph import Value
from ..._ir.tensors import along, arange, as_matrix, cast_like, squeeze, sum_to, swap_last, unsqueeze
from ..registry import gradient


@gradient("MatMul")
def matmul(g: Value, y: Value, a: Value, b: Value) -> Any:
    # Vectors become matrices; the runtime's optimiser gets MatMul(Transpose(A), vector) wrong.
    left, right = unsqueeze(a, [0] * (a.rank == 1)), unsqueeze(b, [1] * (b.rank == 1))
    g = unsqueeze(unsqueeze(g, [-1] * (b.rank == 1)), [-2] * (a.rank == 1))

    def for_right() -> Value:
        if right.rank == 2:
            # One product over all rows, not one per batch and a sum.
            return swap_last(as_matrix(left)) @ as_matrix(g)
        return sum_to(swap_last(left) @ g, right)

    return (
        lambda: squeeze(sum_to(g @ swap_last(right), left), [0] * (a.rank == 1)),
        lambda: squeeze(for_right(), [1] * (b.rank == 1)),
    )


@gradient("Gemm")
def gemm(
    g: Value,
    y: Value,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Any:
    def product(left: Value, flip_left: int, right: Value, flip_right: int) -> Value:
        return op.Gemm(left, right, transA=int(flip_left), transB=int(flip_right), alpha=alpha)

    return (
        lambda: product(b, transB, g, 1) if transA else product(g, 0, b, not transB),
        lambda: product(g, 1, a, transA) if transB else product(a, not transA, g, 0),
        lambda: None if c is None else sum_to(g, c) * beta,
    )


@gradient("Det")
def determinant(g: Value, y: Value, x: Value) -> Value:
    # ONNX has no inverse. Cofactor (i, j) is the determinant with row i replaced by unit vector j, which
    # also holds for singular matrices.
    steps = arange(x.dim(-1))
    is_replaced = op.Equal(along(steps, 0, 4), along(steps, 2, 4))
    units = cast_like(op.Equal(along(steps, 0, 3), steps), x)
    return unsqueeze(g, [-2, -1]) * op.Det(op.Where(is_replaced, units, unsqueeze(x, [-4, -3])))
