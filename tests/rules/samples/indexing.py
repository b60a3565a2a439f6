"""Gathers and scatters."""

import numpy as np

from ..harness import Const, F, S
from .dense import floats, ints

REDUCTIONS = ["none", "add", "mul", "max", "min"]
REPEATED = ints(0, -1, 2, 2, 1, 1).reshape(2, 3)

SAMPLES = [
    S("GatherElements", F(2, 3), REPEATED, axis=-1),
    S("GatherElements", F(3, 4), REPEATED.astype(np.int32)),
    S("GatherND", F(3, 3, 2), Const(ints(0, -1, 0, 2, 1, 1).reshape(3, 2))),
    S("GatherND", F(2, 3, 2), Const(REPEATED.reshape(2, 3, 1)), batch_dims=1),
    S("GatherND", F(2, 3), ints(1, -1)),
    *(
        sample
        for reduction in REDUCTIONS
        for sample in (
            S("ScatterElements", F(2, 4), ints(0, -1, 3, 2, 1, 1).reshape(2, 3), F(2, 3), axis=1, reduction=reduction),
            S("ScatterElements", F(3, 4), REPEATED, F(2, 3), reduction=reduction),
            S("ScatterND", F(4, 2), ints(1, -1, 3).reshape(3, 1), F(3, 2), reduction=reduction),
            S("ScatterND", F(2, 3), ints(0, 1, -2, -2, 1, 0).reshape(3, 2), F(3), reduction=reduction),
        )
    ),
    S("ScatterND", F(3, 2), ints(1), F(2)),
    S("ScatterElements", floats(2, 3, 0), ints(0, 0, 1, 1, 2), floats(0, 1.5, 0, 0, 2), reduction="mul"),
    S(
        "ScatterElements",
        floats(2, 1),
        ints(0, 0, 1, 1),
        floats(2, 2, 3, 3),
        reduction="max",
        torch=lambda x, updates: x.scatter_reduce(0, x.new_tensor([0, 0, 1, 1]).long(), updates, "amax"),
    ),
    S("Scatter", F(3, 3), ints(1, 0, 2).reshape(1, 3), F(1, 3), opset=9),
    S("TensorScatter", F(2, 4, 2), F(2, 2, 2), opset=24),
    S("TensorScatter", F(2, 1, 4, 2), F(2, 1, 2, 2), ints(1, 2), opset=24),
    S("TensorScatter", F(2, 4, 2), F(2, 3, 2), ints(3, 6), axis=1, mode="circular", opset=24),
]
