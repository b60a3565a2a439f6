"""An operator of an old opset, once restated, computes what the runtime computes for the old model."""

import numpy as np
import pytest

from ortbridge._ir.dims import contradict
from ortbridge._ir.graph import Graph
from ortbridge._ir.traits import REDUCTIONS
from ortbridge._ir.writing import write
from ortbridge._model.source import Source
from ortbridge._tracing.tracer import placeholders, trace
from ortbridge._tracing.upgrades import _UPGRADES
from tests.models import run
from tests.rules.harness import Const, F, P, S, load_or_skip


def floats(*values):
    return np.array(values, np.float32)


X = F(2, 3, 4)
IMAGE = F(1, 2, 5, 7)
STATISTICS = (F(3), F(3), F(3), P(3))
BOXES = (floats([0.3, 0.6, 3.1, 2.4]), np.array([0]))
SCALES = [(2, 2), (1.5, 2.7), (0.5, 0.6), (0.7, 1.8)]

SAMPLES = [
    S("Slice", X, starts=[1, -3], ends=[9, -1], opset=9),
    S("Slice", X, starts=[1], ends=[3], axes=[2], opset=7),
    *(S("Clip", X, opset=7, **bounds) for bounds in ({}, {"min": -1.0}, {"max": 0.0}, {"min": 0.0, "max": 1.0})),
    S("Pad", X, pads=[0, 1, 0, 0, -1, 2], value=2.5, opset=10),
    S("Pad", X, pads=[0, 1, 0, 0, 0, 2], mode="reflect", opset=7),
    *(S("Dropout", X, ratio=0.3, opset=opset) for opset in (7, 10)),
    S("Squeeze", F(1, 3, 1), axes=[-1], opset=11),
    S("Squeeze", F(1, 3, 1), opset=11),
    S("Unsqueeze", X, axes=[3, 0], opset=9),
    *(S(name, P(2, 3, 4), axes=[0, -1], keepdims=0, opset=11) for name in sorted(REDUCTIONS)),
    *(S(name, P(2, 3), opset=13) for name in sorted(REDUCTIONS)),
    S("TopK", X, k=2, axis=1, outputs=2, opset=9),
    S("Split", X, split=[1, 3], axis=2, outputs=2, opset=11),
    S("Split", X, axis=1, outputs=3, opset=7),
    S("Split", X, axis=2, outputs=2, opset=13),
    S("Split", X, [3, 1], axis=2, outputs=2, opset=13),
    *(
        S(name, X, opset=11, **axis)
        for name in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ({}, {"axis": 0}, {"axis": 2}, {"axis": -1}, {"axis": -2})
    ),
    S("Softmax", F(2, 3), opset=7),
    S("Scatter", F(2, 3), np.array([[2], [0]]), F(2, 1), axis=1, opset=9),
    *(S("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7) for mode in ("nearest", "linear")),
    *(S("Upsample", IMAGE, floats(1, 1, 2.4, 1.5), mode=mode, opset=9) for mode in ("nearest", "linear")),
    *(
        S("Resize", IMAGE, given(floats(1, 1, *scales)), mode=mode, opset=10)
        for scales in [*SCALES, (1.1, 0.6), (1.1, 1.1), (0.9, 1.1)]
        for mode in ("nearest", "linear")
        for given in (Const, np.asarray)
    ),
    S("Resize", IMAGE, Const(floats()), Const(floats(1, 1, 2, 0.6)), mode="cubic", opset=11),
    S("Resize", IMAGE, Const(floats()), Const(floats()), [1, 2, 3, 9], opset=11),
    S(
        "Resize",
        *(IMAGE, Const(floats()), Const(floats(1, 1, 0.7, 1.5))),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        opset=11,
    ),
    *(S("BatchNormalization", X, *STATISTICS, epsilon=0.1, opset=opset) for opset in (7, 9)),
    S("BatchNormalization", X, *STATISTICS, spatial=1, opset=7),
    S("BatchNormalization", X, F(3, 4), F(3, 4), F(3, 4), P(3, 4), spatial=0, opset=7),
    S("RoiAlign", IMAGE, *BOXES, output_height=2, opset=10),
    *(S("GridSample", IMAGE, F(1, 2, 3, 2), mode=mode, opset=16) for mode in ("bilinear", "nearest", "bicubic")),
    S("DFT", F(2, 3, 4, 1), opset=17),
    S("DFT", F(2, 3, 4, 2), 6, axis=2, inverse=1, opset=17),
    S("GroupNormalization", F(2, 4, 3), F(2), F(2), num_groups=2, epsilon=0.1, opset=18),
    S("DynamicSlice", X, [1], [3], [2], opset=9),
    *(
        S("MeanVarianceNormalization", F(2, 3, 2, 2), across_channels=across, normalize_variance=scaled, opset=7)
        for across in (0, 1)
        for scaled in (0, 1)
    ),
    # These need no upgrade, but the runtime has other kernels for their old versions.
    *(
        S("AveragePool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], opset=opset, **attrs)
        for opset in (10, 11)
        for attrs in (
            {"ceil_mode": 1},
            {"ceil_mode": 1, "count_include_pad": 1},
            {"ceil_mode": 1, "count_include_pad": 1, "pads": [1, 0, 0, 1]},
            {"ceil_mode": 1, "pads": [1, 0, 1, 0]},
            {"auto_pad": "SAME_LOWER", "count_include_pad": 1},
        )
    ),
    S("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, opset=10),
    S("LpPool", IMAGE, kernel_shape=[2, 2], p=3, opset=7),
    S("ConvTranspose", IMAGE, F(2, 1, 3, 2), strides=[2, 2], auto_pad="SAME_UPPER", opset=7),
    S("OneHot", np.array([0, 2]), 3, floats(-1, 2), opset=9),
    S("Gemm", F(2, 3), F(3, 4), F(4), opset=7),
    S("PRelu", X, F(3, 1), opset=7),
    S("ThresholdedRelu", X, alpha=0.4, opset=9),
    S("LayerNormalization", X, F(4), F(4), opset=12),
]


def restated(model):
    source = Source.load(model)
    given = placeholders(source)
    tensors = trace(source, given)
    graph = Graph(list(given.values()), [tensors[name] for name in source.output_names], source.opsets)
    return graph, write(graph, list(given), source.output_names).model


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: f"{sample.op_type}-{sample.opset}")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_the_restated_operator_gives_the_old_result(sample, dynamic):
    model, feeds = sample.model(dynamic)
    forward = load_or_skip(model)
    graph, new = restated(model)
    for value, got, expected in zip(graph.outputs, run(new, feeds), forward.run(None, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=True)
        assert not contradict(value.type.shape, expected.shape)


def test_every_upgrade_has_a_sample():
    sampled = {sample.op_type for sample in SAMPLES if sample.opset < _UPGRADES.get(sample.op_type, [0])[0]}
    assert sampled == set(_UPGRADES)
