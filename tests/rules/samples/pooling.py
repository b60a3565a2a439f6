"""Pools and MaxUnpool."""

import numpy as np

from ..harness import F, S

WINDOWS = [
    ((2, 2, 5), {"kernel_shape": [2]}),
    ((1, 2, 4, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}),
    ((1, 1, 6, 4), {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 0], "ceil_mode": 1}),
    ((1, 2, 7), {"kernel_shape": [2], "strides": [2], "dilations": [3], "pads": [1, 0]}),
    ((1, 1, 3, 2, 4), {"kernel_shape": [2, 2, 2], "strides": [1, 1, 2], "auto_pad": "VALID"}),
    ((1, 1, 4, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((1, 1, 4, 5), {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
]
TIES = np.array([[[[1, 3, 3], [3, 3, 0], [0, 0, 0]]]], np.float32)


def torch_pool(name, *arguments):
    def pool(x):
        import torch

        return getattr(torch.nn.functional, name)(x, *arguments)

    return pool


def indices(*values):
    return np.array(values, np.int64).reshape(1, 2, -1)


SAMPLES = [
    *(S(name, F(*shape), opset=19, **attrs) for name in ("MaxPool", "AveragePool") for shape, attrs in WINDOWS),
    *(S("AveragePool", F(*shape), count_include_pad=1, opset=19, **attrs) for shape, attrs in WINDOWS[1:4]),
    *(S("LpPool", F(*shape), p=p, **attrs) for p, (shape, attrs) in zip((2, 3, 1, 2), WINDOWS, strict=False)),
    S("AveragePool", F(1, 2, 4, 4), kernel_shape=[2, 2], strides=[2, 2], opset=11),
    S("MaxPool", F(2, 2, 3, 4), kernel_shape=[2, 2], outputs=2),
    S("MaxPool", F(2, 2, 3, 4), kernel_shape=[2, 2], storage_order=1, outputs=2),
    S("MaxPool", F(1, 2, 3, 4), kernel_shape=[2, 2], storage_order=1),
    S("MaxPool", TIES, kernel_shape=[2, 2], torch=torch_pool("max_pool2d", 2, 1)),
    S("GlobalMaxPool", TIES, torch=torch_pool("adaptive_max_pool2d", 1)),
    *(S(f"Global{name}Pool", F(*shape)) for name in ("Max", "Average", "Lp") for shape in ((2, 2, 3), (1, 2, 2, 3))),
    S("GlobalLpPool", F(2, 2, 3), p=3),
    S("GlobalLpPool", F(2, 2, 3), p=1),
    S("GlobalLpPool", np.zeros((1, 1, 2), np.float32), torch=lambda x: x.norm(dim=2, keepdim=True)),
    S("MaxUnpool", F(1, 2, 2), indices(1, 2, 4, 7), kernel_shape=[2], strides=[2]),
    S("MaxUnpool", F(1, 2, 2), indices(1, 1, 5, 9), [1, 2, 5], kernel_shape=[2], strides=[2]),
]
