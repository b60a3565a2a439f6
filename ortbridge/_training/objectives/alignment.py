"""Giving a target the shape of the values that it is compared with, or refusing it."""

from __future__ import annotations

from ..._ir.builder import op
from ..._ir.dims import contradict, describe, static_size
from ..._ir.graph import Origin, Value, building
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import reduce_sum, same_shape
from ...errors import InputError

_CHECK = Origin("y must have the shape of the output", "Reshape", "loss")


def sum_of_each_row(x: Value) -> Value:
    return x if x.rank == 1 else reduce_sum(x if x.rank == 2 else op.Flatten(x, axis=1), [1])


def aligned(target: Value, prediction: Value, wanted: str = "the model gives values") -> Value:
    """`target` in the shape of `prediction`. The two may differ in axes of size 1, or one may have flat rows.

    Nothing broadcasts, since [N] against [N, 1] would compare every row with every other. Nor is an equal
    number of elements enough, since [N, H, W] against [N, W, H] would compare the wrong ones.
    """
    if same_shape(prediction, target):
        return target
    ours, theirs = ([a for a in range(x.rank) if a == 0 or x.shape[a] != 1] for x in (prediction, target))
    is_flat = len(ours) != len(theirs) and min(len(ours), len(theirs)) in (1, 2)
    if is_flat:
        ours = theirs = [0]
    elif len(ours) != len(theirs) and prediction.rank == target.rank:
        ours = theirs = list(range(target.rank))
    sizes = {static_size(prediction.shape), static_size(target.shape)} - {None}
    if contradict(tuple(prediction.shape[a] for a in ours), tuple(target.shape[a] for a in theirs)) or len(sizes) > 1:
        rows = f"for {target.shape[0]} rows " if target.rank and isinstance(target.shape[0], int) else ""
        raise InputError(
            f"{rows}{wanted} of shape {describe(prediction.shape)}, but y has shape {describe(target.shape)}"
        )
    with building(origin=_CHECK):
        shape = prediction.dims()
        # The Reshape itself checks one axis. Any other that differs gets a size that it rejects.
        for a, b in list(zip(ours, theirs, strict=True))[not is_flat :]:
            if prediction.shape[a] != target.shape[b]:
                gap = shape[a] - target.dim(b)
                shape[a] = shape[a] - gap * gap * (shape[a] + 2)
        return assume_shape(op.Reshape(target, shape), prediction.shape)
