"""The convolution passes, against the graphs that they were given."""

from collections import Counter
from functools import partial

import numpy as np
import onnxruntime as ort
import pytest

from ortbridge import InputError
from ortbridge._autodiff.sweep import vjp
from ortbridge._ir.builder import op
from ortbridge._ir.dims import input_size
from ortbridge._ir.graph import Graph, placeholder
from ortbridge._ir.types import DOUBLE, FLOAT, Type, numpy_dtype
from ortbridge._runtime.session import Session
from ortbridge._runtime.target import CPU_PROVIDER, CUDA_PROVIDER, Target
from ortbridge._tuning import tune, tune_for_gradient, tune_joint
from ortbridge._tuning.convolutions import block_convolutions, blocking, fold_batch_norms, max_pooling, pool_before_relu
from ortbridge._tuning.convolutions.layout import DOMAIN, block_size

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
    return Counter(node.kind for node in graph.all_nodes())


def assert_same_results(graph, tuned, target=TARGET, first_shapes=(None,), tolerance=2e-5):
    rng, sessions = np.random.default_rng(0), (Session(tuned, target), Session(graph, TARGET))
    for first in first_shapes:
        shapes = [first or graph.inputs[0].shape, *(x.shape for x in graph.inputs[1:])]
        feeds = [rng.standard_normal(s).astype(numpy_dtype(x.dtype)) for s, x in zip(shapes, graph.inputs, strict=True)]
        for got, expected in zip(*(session.run(feeds) for session in sessions), strict=True):
            assert np.isfinite(expected).all()
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)


def check_blocked(function, *shapes):
    """The operators of the blocked forward and backward graph, once it has proved right."""
    joint = with_gradients(graph_of(function, *shapes))
    tuned = block_convolutions(joint, TARGET)
    assert_same_results(joint, tuned)
    return kinds(tuned)


def for_any_size(function, first, *shapes, free):
    """The forward and backward graph for any batch size, or for any sizes, of the first input."""
    axes = [0] if free == "batch" else [0, *range(2, len(first))]
    graph = graph_of(function, [input_size(n) if axis in axes else n for axis, n in enumerate(first)], *shapes)
    outputs, pull_back = vjp(graph.outputs, graph.inputs)
    return Graph(graph.inputs, [*outputs, *pull_back(outputs)])


def check_any_size(function, first, *shapes, free):
    joint = for_any_size(function, first, *shapes, free=free)
    tuned, (_, channels, *sizes) = tune(joint, TARGET), first
    batches = enumerate([1, 2, 17])
    others = [(batch, channels, *(n + more * (free == "sizes") for n in sizes)) for more, batch in batches]
    assert_same_results(joint, tuned, first_shapes=others, tolerance=1e-4)  # these seeds give long sums of one sign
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
@pytest.mark.parametrize("free", ["batch", "sizes"])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_random_layers_of_any_size(op_type, free, count=12):
    rng, blocked = np.random.default_rng(len(op_type + free)), 0
    for _ in range(count):
        attrs, shapes = random_layer(rng, op_type)
        found = check_any_size(lambda *xs, attrs=attrs: getattr(op, op_type)(*xs, **attrs), *shapes, free=free)
        blocked += bool(found[f"{DOMAIN}.Conv"])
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
    layer = partial(op.Conv, **attrs)
    found = check_blocked(layer, x, w) + check_any_size(layer, x, w, free="batch")
    if "auto_pad" not in attrs:  # or else the padding depends on the sizes
        found += check_any_size(layer, x, w, free="sizes")
    assert not found["Conv"] and not found["ConvTranspose"]


@needs_blocks
@pytest.mark.parametrize(
    ("x", "outputs", "pads"),
    [((8, 128, 7, 8), 160, [1, 1, 1, 1]), ((8, 192, 2, 4), 176, [1, 1, 1, 1]), ((8, 160, 9, 6), 128, [0, 2, 1, 0])],
)
def test_many_channels_on_small_images_become_matrix_products(x, outputs, pads):
    found = check_blocked(lambda x, w, b: op.Conv(x, w, b, pads=pads), x, (outputs, x[1], 3, 3), (outputs,))
    assert found["com.microsoft.FusedMatMul"] and not found["Conv"] and not found["ConvTranspose"]


@needs_blocks
def test_matrix_products_take_any_batch_size():
    found = check_any_size(partial(op.Conv, pads=[1] * 4), (8, 128, 7, 8), (160, 128, 3, 3), free="batch")
    assert found["com.microsoft.FusedMatMul"]


@needs_blocks
@pytest.mark.parametrize("attrs", [{"pads": [1, 1, 1, 1]}, {"pads": [0, 2, 1, 0], "dilations": [1, 2]}])
def test_short_rows_of_several_images_are_convolved_together(attrs):
    layer, shapes = partial(op.Conv, **attrs), [(3, 256, 3, 4), (250, 256, 3, 3)]
    check_blocked(layer, *shapes)
    (conv,) = (node for node in tune(graph_of(layer, *shapes), TARGET).nodes() if node.op_type == "Conv")
    assert conv.inputs[0].shape[0] == 1


@needs_blocks
@pytest.mark.parametrize("height", [1, 3])
def test_too_small_an_image_is_refused_as_without_tuning(height):
    joint = for_any_size(
        lambda x, w: op.Conv(op.Slice(x, [2], [9], [2]), w), (2, 16, 8, 8), (16, 16, 3, 3), free="sizes"
    )
    for graph in joint, tune(joint, TARGET):
        with pytest.raises(InputError):
            Session(graph, TARGET).run([np.ones((2, 16, height, 8), np.float32), np.ones((16, 16, 3, 3), np.float32)])


def batch_norm(x, scale, shift):
    return op.BatchNormalization(x, scale, shift, scale * 0.5, shift * shift + 0.5, epsilon=0.1)


BETWEEN = {
    "residual": lambda x, v: op.Relu(x + op.Relu(x) * op.Unsqueeze(v, [1, 2])),
    "batch_norm": lambda x, v: op.Clip(batch_norm(x, v, v + 1), 0, 6),
    "per_channel": lambda x, v: (x - op.Unsqueeze(v, [1, 2])) / op.Unsqueeze(op.Sqrt(v * v + 1), [1, 2]),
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
    check_any_size(network, *shapes, free="sizes" if channels == 32 else "batch")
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
def test_max_pool_gives_the_gradient_to_the_same_one_of_equal_maxima(monkeypatch, count=16):
    monkeypatch.setattr(max_pooling, "_FEWEST_OUTPUTS", 0)
    rng = np.random.default_rng(0)
    for trial in range(count):
        rank = 1 + bool(trial % 4)
        kernel, strides = rng.integers(1, 4, (2, rank))
        pads = rng.integers(np.tile(kernel, 2))
        attrs = {"kernel_shape": kernel.tolist(), "strides": strides.tolist(), "pads": pads.tolist()}
        sizes = (np.maximum(kernel - pads[:rank] - pads[rank:], 2) + rng.integers(7, size=rank)).tolist()

        def network(x, w, attrs=attrs):
            return op.MaxPool(op.Conv(x, w, group=16), **attrs)

        weights = np.ones((16, 1, *[1] * rank), np.float32)
        joint = with_gradients(graph_of(network, (input_size(3) if trial % 3 else 3, 16, *sizes), weights.shape))
        tuned = tune(joint, TARGET)
        assert not any(node.kind in ("MaxPool", "ScatterElements") for node in tuned.nodes()), attrs
        sessions = Session(tuned, TARGET), Session(joint, TARGET)
        for odd, position in [(0, 0), (np.nan, 0), (-np.inf, 0), (np.inf, 2)]:
            shapes = [(3, *value.shape[1:]) for value in joint.inputs]
            feeds = [rng.integers(-2, 2, shape).astype(np.float32) for shape in shapes]
            feeds[1] = weights
            feeds[position][rng.random(shapes[position]) < 0.2] = odd
            for got, expected in zip(*(session.run(feeds)[:2] for session in sessions), strict=True):
                np.testing.assert_array_equal(got, expected, str(attrs), strict=True)


def test_the_plain_graph_runs_where_blocks_do_not_apply(monkeypatch):
    def domains(graph, target=TARGET):
        return {node.domain for node in block_convolutions(with_gradients(graph), target).nodes()}

    shapes = (2, 32, 4, 4), (32, 32, 3, 3)
    assert domains(graph_of(op.Conv, ("n", 32, 4, 4), shapes[1])) == {""}  # which may be 0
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
