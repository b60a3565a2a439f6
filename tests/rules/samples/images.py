"""Padding, resizing, sampling and rearranging images."""

import numpy as np

from ..harness import Const, F, S


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


PAD_MODES = ["constant", "edge", "reflect", "wrap"]

PADDING = [
    *(S("Pad", F(2, 3, 4), [0, 1, 2, 0, 2, 1], mode=mode, opset=19) for mode in PAD_MODES),
    *(S("Pad", F(4, 5), ints(-1, 2, 1, -2), mode=mode, opset=19) for mode in PAD_MODES),
    *(S("Pad", F(2, 3, 2), ints(1, 2, 0, 1), None, ints(-1, 1), mode=mode) for mode in PAD_MODES[:3]),
    S("Pad", F(2, 3), [2, 1], None, [-1], mode="reflect"),
    S("Pad", F(2, 3), [0, 4, 0, 7], mode="wrap", opset=19),
    S("Pad", F(2, 3), [1, -1, 0, 2], F()),
    S("Pad", F(2, 3), [1, 2], F(1), [1]),
    S("Pad", F(2, 3), [1, 1, 0, 0], Const(np.float32(-3))),
    S("Pad", F(0, 3), [0, 1, 0, 1], F()),
    S("Pad", F(2, 3), pads=[1, 0, 0, 2], value=1.5, opset=9),
    S("CenterCropPad", F(5, 2, 3), [2, 5, 3]),
    S("CenterCropPad", F(2, 3, 4), ints(1, 6), axes=[-1, 1]),
]

SAMPLES = [*PADDING]
