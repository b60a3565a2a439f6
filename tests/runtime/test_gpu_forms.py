"""The forms that graphs take for other providers compute the same. They are standard ONNX, so the CPU can tell."""

import numpy as np
import pytest

from ortbridge._autodiff.cut import join
from ortbridge._compile.forward import Forward
from ortbridge._ir.graph import Graph, placeholder
from ortbridge._ir.writing import write
from ortbridge._model.source import Source
from ortbridge._runtime.providers import providers_for, restate_for_providers
from ortbridge._runtime.session import Session
from ortbridge._runtime.target import CUDA_PROVIDER, OPENVINO_PROVIDER, WEBGPU_PROVIDER, Device, Target
from ortbridge._tuning import tune, tune_for_gradient
from tests.models import randn, run
from tests.rules.harness import F, P, S, is_float

TARGETS = {
    "cuda": Target(Device("cuda"), {CUDA_PROVIDER: {}}, tuned=True),
    "deterministic": Target(Device("cuda"), {CUDA_PROVIDER: {}}, tuned=True, deterministic=True),
    "webgpu": Target(Device("webgpu"), {WEBGPU_PROVIDER: {}}, tuned=True),
    "openvino": Target(Device(), {OPENVINO_PROVIDER: {}}, tuned=True),
}


def recurrent(kind, gates, directions, *more, **attrs):
    weights = F(directions, 3 * gates, 2) / 2, F(directions, 3 * gates, 3) / 2
    return S(kind, F(4, 2, 2), *weights, *more, hidden_size=3, outputs=3 if kind == "LSTM" else 2, **attrs)


# The target, a node, and an operator that its gradient must then hold (+) or lack (-).
CASES = [
    ("cuda", S("Conv", F(2, 3, 9, 8), F(4, 3, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1]), "+Gemm"),
    ("cuda", S("Conv", F(2, 4, 9), F(6, 2, 2), group=2, dilations=[2], pads=[0, 1]), "+Concat"),
    ("cuda", S("Conv", F(1, 2, 4, 4, 5), F(2, 2, 1, 1, 1), strides=[2, 1, 2]), "+Gemm"),
    ("cuda", S("ConvTranspose", F(1, 2, 4, 5), F(2, 1, 4, 4), strides=[2, 1], pads=[3, 0, 0, 2]), "+Slice"),
    ("cuda", S("ConvTranspose", F(1, 2, 4), F(2, 1, 3), strides=[2], pads=[1, 0], output_padding=[1]), "+Slice"),
    ("cuda", S("Concat", F(1, 128), F(1, 192), axis=1), "+Reshape"),
    ("deterministic", S("Gather", F(3, 2), np.array([[2, 0], [2, 2]])), "+Round"),
    ("cuda", recurrent("LSTM", 4, 1), "+LSTM"),
    ("cuda", recurrent("LSTM", 4, 2, F(2, 24), None, F(2, 2, 3), -F(2, 2, 3), direction="bidirectional"), "+LSTM"),
    ("cuda", recurrent("LSTM", 4, 1, clip=0.5), "-LSTM"),
    ("cuda", recurrent("GRU", 3, 1, direction="reverse", linear_before_reset=1), "+GRU"),
    (
        "cuda",
        recurrent("GRU", 3, 2, F(2, 18), None, F(2, 2, 3), direction="bidirectional", linear_before_reset=1),
        "+GRU",
    ),
    ("cuda", recurrent("GRU", 3, 1), "-GRU"),
    (
        "webgpu",
        S("ConvTranspose", F(1, 4, 2, 3), F(4, 3, 3, 2), F(6), strides=[2, 3], pads=[3, 0, 0, 1], group=2),
        "-ConvTranspose",
    ),
    ("webgpu", S("MaxPool", F(2, 2, 5, 4).round(), kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]), "+ArgMax"),
    ("webgpu", S("MaxPool", F(1, 2, 3, 4), kernel_shape=[2, 2], storage_order=1, outputs=2), "+ArgMax"),
    ("webgpu", S("Slice", F(4, 5), [3, -9], [0, -100], [0, 1], [-2, -1]), "+Gather"),
    ("webgpu", S("Split", F(2, 18), [1] * 14 + [4], axis=1, outputs=15), "+Split"),
    ("webgpu", S("InstanceNormalization", F(2, 2, 3), F(2), -F(2), epsilon=0.1), "-InstanceNormalization"),
    ("webgpu", S("BatchNormalization", F(2, 2, 3), F(2), -F(2), F(2) / 2, P(2)), "-BatchNormalization"),
    ("webgpu", S("LogSoftmax", F(2, 3) * 50, axis=0), "-LogSoftmax"),
    ("webgpu", S("Abs", F(2, 3).round()), "-Sign"),
    ("openvino", S("LayerNormalization", F(2, 3, 4), F(4), -F(4), epsilon=0.1, outputs=3), "-LayerNormalization"),
    (
        "openvino",
        S("ConvTranspose", F(1, 1, 3, 2), F(1, 2, 3, 2), strides=[2, 2], output_shape=[6, 5]),
        "+ConvTranspose",
    ),
]


def with_gradients(graph):
    wanted = [position for position, value in enumerate(graph.inputs) if value.is_float]
    return join(graph, wanted, range(len(graph.outputs))).graph


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(("name", "sample", "form"), CASES, ids=[f"{name}-{s.op_type}" for name, s, _ in CASES])
def test_outputs_and_gradients_are_unchanged(name, sample, form, dynamic):
    model, feeds = sample.model(dynamic)
    source, target = Source.load(model), TARGETS[name]
    given = {name: placeholder(type_) for name, type_ in source.inputs.items()}
    traced = Forward(source)(given)
    graph = Graph(list(given.values()), [traced(name) for name in source.output_names], source.opsets)
    inputs = [*feeds.values(), *(randn(*y.shape) for y in run(model, feeds) if is_float(y))]

    restated = restate_for_providers(tune(with_gradients(tune_for_gradient(graph, target)), target), target)
    names = [f"x{i}" for i in range(len(inputs))]
    written = write(restated, names, [f"y{i}" for i in range(len(restated.outputs))]).model
    providers_for(written, target)

    expected = Session(with_gradients(graph), Target()).run(inputs)
    for found, wanted in zip(run(written, dict(zip(names, inputs, strict=True))), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)
    assert dynamic or any(node.op_type == form[1:] for node in written.graph.node) == (form[0] == "+")
