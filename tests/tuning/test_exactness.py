"""Tuning may change rounding and nothing else: not which values are finite, nor which are exactly zero."""

import numpy as np
import pytest
import torch

from ortbridge import OnnxModule
from ortbridge._ir.builder import literal, op
from ortbridge._ir.graph import Graph, placeholder
from ortbridge._ir.tensors import narrow
from ortbridge._ir.types import FLOAT, INT64, Type
from ortbridge._runtime.session import Session
from ortbridge._runtime.target import CPU_PROVIDER, Target
from ortbridge._tuning import tune, tune_for_gradient, tune_joint
from ortbridge._tuning.masks import multiply_by_masks_in_step
from ortbridge.errors import OrtBridgeError
from tests.models import parse, randn

from .test_convolutions import TARGET, batch_norm, graph_of, kinds, with_gradients


def per_channel(v):
    return op.Unsqueeze(v, [1, 2])


def layer_norm(x):
    centred = x - op.ReduceMean(x, [-1])
    return centred / op.Sqrt(op.ReduceMean(centred * centred, [-1]) + 1e-3)


def attention(q, k, v):
    return op.Softmax((q * 0.5) @ op.Transpose(k, perm=[0, 2, 1]) / 3) @ v


def blanked_attention(scores, mask, v):
    weights = op.Softmax(scores + op.Where(mask > 0, 0.0, literal(-np.inf)))
    return op.Where(op.IsNaN(weights), 0, weights) @ v + op.ReduceMean(mask, keepdims=0)


def rms_norm(x, gain):
    return gain * (x * (1 / op.Sqrt(op.ReduceMean(x * x, [-1]) + 1e-3)))


def rotary(x, cos, sin):
    return x * cos + op.Concat(-narrow(x, -1, 4), narrow(x, -1, 0, 4), axis=-1) * sin


IMAGES, FILTERS, NARROW = (3, 16, 9, 8), (16, 16, 3, 3), (6, 16, 1, 1)
NETWORKS = {
    "mlp": (lambda x, a, b, c: op.Relu(op.Relu(x @ a + b) @ c), (48, 8), (8, 64), (64,), (64, 64)),
    "root": (lambda x, a, c: op.Sqrt(op.Relu(x @ a) @ (c * c)), (700, 2), (2, 3), (3, 2)),
    "factors": (lambda x, a: op.Relu((x @ a) * 0.25 - x), (2, 5, 8), (8, 8)),
    "thin": (lambda x, a, b: op.Relu(op.Gemm(x, a, b, transB=1, beta=0.0)), (8, 320), (320, 320), (320,)),
    "gelu": (lambda x: x * 0.5 * (op.Erf(x / 2**0.5) + 1), (6, 8)),
    "layer_norm": (lambda x, a: op.Relu(layer_norm(x) * a), (6, 8), (8,)),
    "attention": (attention, (3, 5, 4), (3, 6, 4), (3, 6, 2)),
    "blanked_attention": (blanked_attention, (2, 40, 40), (40, 40), (2, 40, 3)),
    "rms_norm": (rms_norm, (2, 6, 8), (8,)),
    "rotary": (rotary, (2, 6, 8), (6, 8), (6, 8)),
    "swiglu": (lambda x, up: x * op.Sigmoid(x) * up, (6, 8), (6, 8)),
    "like_terms": (lambda x, *ws: sum(op.Relu(x @ w) for w in ws), (4, 3), *[(3, 2)] * 5),
    "blanks": (lambda x, m: op.Where(m > 0, 0, x) + op.Where(m > 1, x, 0) * m, (64, 64), (64,)),
    "convolutions": (lambda x, a, b: op.Conv(op.Relu(op.Conv(x, a)), b, strides=[2, 2]), IMAGES, FILTERS, FILTERS),
    "many_channels": (lambda x, a: op.Relu(op.Conv(x, a)), (8, 128, 10, 10), (128, 128, 3, 3)),
    "spare_lanes": (lambda x, a, b: op.Conv(op.Tanh(op.Conv(x, a)), b), IMAGES, NARROW, (16, 6, 1, 1)),
    "depthwise": (lambda x, a: op.Clip(op.Conv(x, a, group=16), 0, 6), IMAGES, (16, 1, 3, 3)),
    "batch_norm": (lambda x, a, v: op.Relu(batch_norm(op.Conv(x, a), v, v * v)), IMAGES, NARROW, (6,)),
    "per_channel": (lambda x, a, v: op.Relu(op.Conv(x, a) / per_channel(v)) * per_channel(v), IMAGES, NARROW, (6,)),
    "mean": (lambda x, a: op.Relu(op.GlobalAveragePool(op.Conv(x, a))), IMAGES, NARROW),
    "max_pool": (lambda x, a: op.MaxPool(op.Relu(op.Conv(x, a)), kernel_shape=[2, 2]), IMAGES, NARROW),
}


def with_zeros(rng, shape):
    """Whole slices are zero, as in padded images, dead channels and fresh biases."""
    x = rng.standard_normal(shape).astype(np.float32) / 2
    for _ in range(rng.integers(3)):
        axis = rng.integers(x.ndim)
        np.moveaxis(x, axis, 0)[rng.integers(shape[axis]) :] = 0
    return x


# Older runtimes take NaN for the root of infinity, and the lowest float for the maximum of NaN.
UNTUNED_FAULTS = {
    "rms_norm": (op.Sqrt, np.inf),
    "max_pool": (lambda x: op.MaxPool(x, kernel_shape=[1, 2], outputs=2)[0], np.nan),
}


def has_a_right_reference(name):
    function, value = UNTUNED_FAULTS.get(name, (op.Identity, np.inf))
    graph = graph_of(function, (1, 1, 8, 8))
    (result,) = Session(graph, TARGET).run([np.full((1, 1, 8, 8), value, np.float32)])
    return np.allclose(result, value, equal_nan=True)


def assert_agree(name, sessions, feeds, trial):
    for index, (got, expected) in enumerate(zip(*(session.run(feeds) for session in sessions), strict=True)):
        finite, where = np.isfinite(expected), f"trial {trial}, output {index}"
        np.testing.assert_array_equal(np.isfinite(got), finite, where)
        got, expected = got[finite], expected[finite]
        np.testing.assert_allclose(got, expected, 0, 1e-3 * np.abs(expected).max(initial=1e-3), err_msg=where)
        # Zeros that come from cancelling are rounding, as are those of Winograd's weight gradient.
        cancels = name in ("gelu", "layer_norm", "attention", "blanked_attention")
        if not cancels and (name, index) != ("many_channels", 2):
            np.testing.assert_array_equal(got == 0, expected == 0, where)


@pytest.mark.parametrize("name", NETWORKS)
def test_zeros_and_non_finite_values_stay_where_they_are(name):
    graph = graph_of(*NETWORKS[name])
    plain = with_gradients(graph)
    tuned = tune(tune_joint(with_gradients(tune_for_gradient(graph, TARGET)), TARGET), TARGET)
    sessions, rng = [Session(each, TARGET) for each in (tuned, plain)], np.random.default_rng(0)
    for trial in range(0, 24, 1 if has_a_right_reference(name) else 2):
        feeds = [with_zeros(rng, x.shape) for x in plain.inputs]
        if trial % 2:
            x = feeds[rng.integers(len(feeds))]
            x.flat[rng.integers(x.size)] = rng.choice([np.inf, -np.inf, np.nan])
        try:
            assert_agree(name, sessions, feeds, trial)
        except AssertionError:
            # A sum may land within rounding of a kink by chance. A fault stays when other numbers surround the zeros.
            assert_agree(name, sessions, [x * (1 + randn(*x.shape, seed=trial) / 100) for x in feeds], trial)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("blanked_attention", {"If": 2, "IsNaN": 0}),
        ("rms_norm", {"SimplifiedLayerNormalization": 1, "ReduceMean": 0}),
        ("rotary", {"Concat": 2, "ConstantOfShape": 0}),
        ("swiglu", {"Mul": 6}),
        ("depthwise", {"Equal": 1, "And": 0}),
    ],
)
def test_elementwise_chains_are_shortened(name, counts):
    tuned = tune(tune_joint(with_gradients(graph_of(*NETWORKS[name])), TARGET), TARGET)
    assert {kind: sum(node.kind == kind for node in tuned.nodes()) for kind in counts} == counts


def test_a_frozen_convolution_above_a_relu_keeps_an_infinite_slope_out():
    text = "g (float[64, 8, 8, 8] x) => (float[] y) { a = Conv(x, w)  b = Relu(a)  c = Conv(b, v)  y = Sqrt(c) }"
    module = OnnxModule(parse(text, w=randn(2, 8, 1, 1), v=np.ones((8, 2, 1, 1), np.float32)), ["w"])
    x = torch.tensor(randn(64, 8, 8, 8))
    expected = torch.conv2d(torch.conv2d(x, module.w).relu(), torch.ones(8, 2, 1, 1)).sqrt()
    got, expected = (torch.autograd.grad(y.sum(), module.w)[0] for y in (module(x), expected))
    assert expected.isfinite().all()
    torch.testing.assert_close(got, expected, rtol=1e-2, atol=1e-2)


def test_a_large_gradient_is_checked_in_every_part():
    graph = graph_of(lambda x, g: op.Where(x > 0, g, 0), (4, 8, 64, 64), (4, 8, 64, 64))
    x, g = -np.ones((2, 4, 8, 64, 64), np.float32)
    g[3, 7, 5, 5] = np.inf
    assert not Session(tune(graph, TARGET), TARGET).run([x, g])[0].any()


@pytest.mark.parametrize("between", [lambda y: y, lambda y: 2 * y, op.Sqrt, lambda y: op.Concat(y, y + y, axis=0)])
def test_a_masked_zero_keeps_its_sign_before_a_division(between):
    graph = graph_of(lambda x: 1 / between(op.Where(x > 0, x, 0)), (4096,))
    assert (Session(tune(graph, TARGET), TARGET).run([-np.ones(4096, np.float32)])[0] == np.inf).all()


@pytest.mark.parametrize("factor", [1e-40, 1e-30, np.inf])
def test_an_extreme_factor_stays_in_its_place(factor):
    graph = graph_of(lambda x, w: x @ w / factor / factor, (2, 2), (2, 2))
    feeds = [np.float32([[0, 0], [1e-20, np.inf]]), np.eye(2, dtype=np.float32) + 1]
    np.testing.assert_array_equal(Session(tune(graph, TARGET), TARGET).run(feeds), Session(graph, TARGET).run(feeds))


def test_an_embedding_gradient_keeps_an_infinity_in_its_row_and_checks_indices():
    table, ids = placeholder(Type(FLOAT, (4, 64))), placeholder(Type(INT64, (40,)))
    updates = placeholder(Type(FLOAT, (40, 64)))
    spread = op.Expand(op.Unsqueeze(ids, [1]), [40, 64])
    zeros = op.ConstantOfShape(op.Shape(table))
    graph = Graph([ids, updates], [op.ScatterElements(zeros, spread, updates, reduction="add")])
    tuned = tune(graph, TARGET)
    assert kinds(tuned)["If"] == 1
    session, rows, values = Session(tuned, TARGET), np.arange(40) % 4, np.ones((40, 64), np.float32)
    assert (session.run([rows, values])[0] == 10).all()
    values[1, 2] = np.inf
    assert np.argwhere(session.run([rows, values])[0] != 10).tolist() == [[1, 2]]
    with pytest.raises(OrtBridgeError):
        session.run([rows + 1, np.ones_like(values)])


@pytest.mark.parametrize(("trained", "wheres"), [((0, 1), 0), ((0,), 1)])
def test_a_step_masks_by_products_where_an_infinity_would_end_it_anyway(trained, wheres):
    joint = with_gradients(graph_of(lambda a, b, x: op.Relu(x @ a) @ b, (3, 4), (4, 2), (5, 3)))
    step = Graph(joint.inputs, [joint.inputs[i] - joint.outputs[1 + i] for i in trained])
    masked = multiply_by_masks_in_step(step, TARGET)
    assert kinds(masked)["Where"] == wheres
    feeds = [randn(*x.shape, seed=seed) for seed, x in enumerate(step.inputs)]
    for got, expected in zip(Session(masked, TARGET).run(feeds), Session(step, TARGET).run(feeds), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_step_sees_that_a_slice_of_its_packed_weights_is_finite():
    packed, g, y = (placeholder(Type(FLOAT, shape)) for shape in ((2, 3), (5, 1), (5, 3)))
    step = Graph([packed, g, y], [packed + 1, g + 1, op.Where(y > 0, g @ narrow(packed, 0, 1), 0)])
    assert kinds(multiply_by_masks_in_step(step, TARGET))["Where"] == 0


def test_masks_stay_as_they_are_on_other_providers():
    joint = with_gradients(graph_of(lambda a, b, x: op.Relu(x @ a) @ b, (3, 64), (64, 2), (64, 3)))
    target = Target(providers={"OpenVINOExecutionProvider": {}, CPU_PROVIDER: {}}, tuned=True)
    found = kinds(tune(multiply_by_masks_in_step(joint, target), target))
    assert (found["Where"], found["HardSigmoid"], found["If"]) == (1, 0, 0)
