"""The convolution passes, against the graphs that they were given."""

from collections import Counter

import numpy as np
import onnxruntime as ort
import pytest

from ortbridge._autodiff.sweep import vjp
from ortbridge._graph.builder import op
from ortbridge._graph.ir import Graph, placeholder
from ortbridge._graph.types import DOUBLE, FLOAT, Type, numpy_dtype
from ortbridge._runtime.session import Session
from ortbridge._runtime.target import CPU_PROVIDER, CUDA_PROVIDER, Target
from ortbridge._runtime.tuning import tune, tune_for_gradient, tune_joint
from ortbridge._runtime.tuning.convolutions import block_convolutions, blocking, fold_batch_norms, pool_before_relu
from ortbridge._runtime.tuning.convolutions.layout import DOMAIN, block_size

TARGET = Target(threads=2, tuned=True)
needs_blocks = pytest.mark.skipif(not block_size(), reason="this CPU has no blocked kernels")


def graph_of(function, *shapes, dtype=FLOAT):
    inputs = [placeholder(Type(dtype, tuple(shape))) for shape in shapes]
    outputs = function(*inputs)
    return Graph(inputs, list(outputs) if isinstance(outputs, tuple) else [outputs])


def with_gradients(graph):
    outputs, pull_back = vjp(graph.outputs, graph.inputs)
    seeds = [placeholder(y.type) for y in outputs]
    return Graph([*graph.inputs, *seeds], [*outputs, *pull_back(seeds)])


def kinds(graph):
    return Counter(node.kind for node in graph.nodes())


def assert_same_results(graph, tuned, target=TARGET):
    rng = np.random.default_rng(0)
    feeds = [rng.standard_normal(x.shape).astype(numpy_dtype(x.dtype)) for x in graph.inputs]
    for got, expected in zip(Session(tuned, target).run(feeds), Session(graph, TARGET).run(feeds), strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max(), strict=True)


def check_blocked(function, *shapes):
    """The operators of the blocked forward and backward graph, once it has proved right."""
    joint = with_gradients(graph_of(function, *shapes))
    tuned = block_convolutions(joint, TARGET)
    assert_same_results(joint, tuned)
    return kinds(tuned)


def random_layer(rng, op_type):
    def pick(choices, count=None):
        return rng.choice(choices, count).tolist()

    rank, depthwise = pick([1, 2, 2, 2]), rng.random() < 0.3
    inputs, outputs = pick([1, 3, 6, 16, 24, 32, 37], 2)
    outputs = inputs if depthwise else outputs
    kernel, strides, dilations = pick([1, 1, 2, 3, 3, 5], rank), pick([1, 1, 2, 3], rank), pick([1, 1, 1, 2], rank)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    pads = [int(rng.integers(span + 1)) * pick([0, 1, 1]) for span in spans * 2]
    attrs = {"strides": strides, "dilations": dilations, "pads": pads, "group": inputs if depthwise else 1}
    if op_type == "Conv":
        smallest = [max(span - pads[axis] - pads[rank + axis], 1) for axis, span in enumerate(spans)]
        weights = [outputs, 1 if depthwise else inputs]
    else:
        smallest = [1 + pads[axis] + pads[rank + axis] for axis in range(rank)]
        weights = [inputs, 1 if depthwise else outputs]
        attrs["output_padding"] = [int(rng.integers(stride)) for stride in strides]
    growth = pick([0, 1, 5, 14, 25])
    sizes = [size + growth + pick([0, 1]) for size in smallest]
    return attrs, ([pick([1, 2, 3, 17]), inputs, *sizes], [*weights, *kernel], [outputs])


@needs_blocks
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_random_layers(op_type, count=40):
    rng, blocked = np.random.default_rng(len(op_type)), 0
    for _ in range(count):
        attrs, shapes = random_layer(rng, op_type)
        found = check_blocked(lambda *xs, attrs=attrs: getattr(op, op_type)(*xs, **attrs), *shapes)
        blocked += not found["Conv"] and not found["ConvTranspose"]
    assert blocked > count / 3


@needs_blocks
@pytest.mark.parametrize(
    ("x", "w", "attrs"),
    [
        ((2, 32, 12, 12), (16, 32, 1, 1), {}),
        ((32, 16, 12, 12), (32, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((2, 16, 24, 24), (32, 16, 1, 1), {"strides": [2, 2]}),
        ((2, 16, 8, 8), (32, 16, 1, 1), {"strides": [2, 2]}),
        ((1, 16, 7, 8), (16, 16, 4, 4), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((4, 32, 1, 1), (16, 32, 1, 1), {}),
        ((2, 32, 8, 8), (32, 1, 3, 3), {"strides": [2, 2], "group": 32}),
    ],
)
def test_common_layers_leave_no_plain_convolution(x, w, attrs):
    found = check_blocked(lambda x, w: op.Conv(x, w, **attrs), x, w)
    assert not found["Conv"] and not found["ConvTranspose"]


@needs_blocks
@pytest.mark.parametrize(
    ("x", "outputs", "pads"),
    [((8, 128, 7, 8), 160, [1, 1, 1, 1]), ((8, 192, 2, 4), 176, [1, 1, 1, 1]), ((8, 160, 9, 6), 128, [0, 2, 1, 0])],
)
def test_many_channels_on_small_images_become_matrix_products(x, outputs, pads):
    found = check_blocked(lambda x, w, b: op.Conv(x, w, b, pads=pads), x, (outputs, x[1], 3, 3), (outputs,))
    assert found["com.microsoft.FusedMatMul"] and not found["Conv"] and not found["ConvTranspose"]


def batch_norm(x, scale, shift):
    return op.BatchNormalization(x, scale, shift, scale * 0.5, shift * shift + 0.5, epsilon=0.1)


BETWEEN = {
    "residual": lambda x, v: op.Relu(x + op.Relu(x) * op.Unsqueeze(v, [1, 2])),
    "batch_norm": lambda x, v: op.Clip(batch_norm(x, v, v + 1), 0, 6),
    "per_channel": lambda x, v: (x - op.Unsqueeze(v, [1, 2])) / op.Unsqueeze(v * v + 1, [1, 2]),
    "squeeze_excite": lambda x, v: op.Sigmoid(op.GlobalAveragePool(x) * op.Unsqueeze(v, [1, 2])) * x,
    "statistics": lambda x, v: x - op.ReduceMean(x * op.Unsqueeze(v, [1, 2]), [0, 2, -1]),
    "singular": lambda x, v: op.Log(x * x) * x * x + op.Unsqueeze(v, [1, 2]),
    "average_pool": lambda x, v: op.AveragePool(x + op.Unsqueeze(v, [1, 2]), kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    "max_pool": lambda x, v: op.MaxPool(x * op.Unsqueeze(v, [1, 2]), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "channels": lambda x, v: op.Max(
        *op.Split(op.Concat(x, x * op.Unsqueeze(v, [1, 2]), axis=1), axis=1, num_outputs=2, outputs=2)
    ),
}


@needs_blocks
@pytest.mark.parametrize("channels", [32, 22])
@pytest.mark.parametrize("name", BETWEEN)
def test_operators_between_convolutions(name, channels):
    def network(x, first, v, second):
        return op.Conv(BETWEEN[name](op.Conv(x, first * 0.2), v), second)

    shapes = (3, 16, 6, 7), (channels, 16, 1, 1), (channels,), (16, channels, 2, 2)
    check_blocked(network, *shapes)
    forward = graph_of(network, *shapes)
    tuned = block_convolutions(forward, TARGET)
    assert_same_results(forward, tuned)
    if channels == 32:
        assert kinds(tuned)[f"{DOMAIN}.ReorderOutput"] == 1


@needs_blocks
def test_a_convolution_takes_in_the_sum_and_relu_that_only_it_feeds():
    def network(x, w):
        shared = op.Conv(x, w)
        return op.Relu(op.Conv(op.Relu(shared), w) + x), shared

    graph = graph_of(network, (2, 16, 3, 3), (16, 16, 1, 1))
    tuned = tune(graph, TARGET)
    assert_same_results(graph, tuned)
    assert (kinds(tuned)["Relu"], kinds(tuned)["Add"], kinds(tuned)[f"{DOMAIN}.Conv"]) == (1, 0, 2)


@needs_blocks
def test_only_gradients_out_of_convolutions_are_masked_by_products():
    def residual(x, w):
        for _ in range(3):
            x = op.Relu(x + op.Conv(op.Relu(op.Conv(x, w)), w))
        return x

    def with_infinite_slopes(x, w):
        features = op.Relu(op.Conv(x, w))
        return op.Conv(features, w), op.Sqrt(op.Clip(features, 0, 6))

    shapes = (2, 16, 3, 3), (16, 16, 1, 1)
    assert check_blocked(residual, *shapes)["Where"] == 1
    check_blocked(with_infinite_slopes, *shapes)


def test_the_plain_graph_runs_where_blocks_do_not_apply(monkeypatch):
    def domains(graph, target=TARGET):
        return {node.domain for node in block_convolutions(with_gradients(graph), target).nodes()}

    shapes = (2, 32, 4, 4), (32, 32, 3, 3)
    assert domains(graph_of(op.Conv, ("n", 32, 4, 4), shapes[1])) == {""}
    assert domains(graph_of(op.Conv, (0, 32, 4, 4), shapes[1])) == {""}
    assert domains(graph_of(op.Conv, *shapes, dtype=DOUBLE)) == {""}
    assert domains(graph_of(op.Conv, (2, 32, 4, 4, 4), (32, 32, 3, 3, 3))) == {""}
    assert domains(graph_of(op.Conv, *shapes), Target(providers={CUDA_PROVIDER: {}, CPU_PROVIDER: {}})) == {""}
    monkeypatch.setattr(blocking, "block_size", lambda: 0)
    assert domains(graph_of(op.Conv, *shapes)) == {""}


@pytest.mark.parametrize(("size", "shared", "remaining"), [(8, False, 0), (3, False, 1), (8, True, 1)])
def test_batch_norm_is_folded_into_weights_smaller_than_their_output(size, shared, remaining):
    def network(x, w, bias, scale, shift):
        y = op.Conv(x, w, bias)
        return batch_norm(y, scale, shift) + (y if shared else 0)

    graph = graph_of(network, (2, 3, size, size), (4, 3, 3, 3), (4,), (4,), (4,))
    folded = fold_batch_norms(graph, TARGET)
    assert kinds(folded)["BatchNormalization"] == remaining
    assert_same_results(with_gradients(graph), with_gradients(folded))


def test_relu_moves_behind_max_pool():
    graph = graph_of(lambda x: op.MaxPool(op.Relu(x), kernel_shape=[2, 2], pads=[1, 0, 0, 1]), (2, 3, 5, 5))
    moved = pool_before_relu(graph, TARGET)
    assert [node.kind for node in moved.nodes()] == ["MaxPool", "Relu"]
    assert_same_results(with_gradients(graph), with_gradients(moved))


@pytest.mark.parametrize("passes", [[tune], [tune_joint, tune]], ids=["whole_step", "joint_first"])
def test_all_passes_together(passes):
    def network(x, stem, scale, shift, depthwise, pointwise):
        x = op.Relu(batch_norm(op.Conv(x, stem, strides=[2, 2], pads=[1] * 4), scale, shift))
        x = op.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        branch = op.Clip(op.Conv(x, depthwise, group=16, pads=[1] * 4), 0, 6)
        return op.GlobalAveragePool(op.Relu(x + op.Conv(branch, pointwise)))

    graph = graph_of(network, (2, 3, 20, 20), (16, 3, 3, 3), (16,), (16,), (16, 1, 3, 3), (16, 16, 1, 1))
    tuned = with_gradients(tune_for_gradient(graph, TARGET))
    for apply in passes:
        tuned = apply(tuned, TARGET)
    assert_same_results(with_gradients(graph), tuned)
    assert_same_results(with_gradients(graph), tuned, Target(sess_options=ort.SessionOptions()))  # optimiser on
    assert not block_size() or not kinds(tuned)["Conv"]
