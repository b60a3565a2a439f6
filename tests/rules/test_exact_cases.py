"""What one row of the table cannot show: threads, random masks, neighbouring nodes, edge values."""

from functools import partial

import numpy as np
import onnxruntime as ort
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ortbridge import gradient_model
from tests.models import parse, randn, run, skip_unless_opset

from .harness import F, P, S, check_model, check_sample


def test_layer_normalization_after_a_residual_sum():
    """The runtime's optimiser would like to fuse these two, and some versions then lose the statistics."""
    text = """g (float[2,5,8] X, float[2,5,8] R, float[8] S, float[8] B) => (float[2,5,8] Y) {
        A = Add(X, R)\n Y = LayerNormalization(A, S, B) }"""
    feeds = {"X": F(2, 5, 8), "R": P(2, 5, 8), "S": F(8), "B": P(8)}
    check_model(parse(text), feeds, reference=lambda x, r, s, b: torch.layer_norm(x + r, [8], s, b))


@pytest.mark.parametrize(("dtype", "name", "tolerance"), [(np.float32, "float", 2e-4), (np.float64, "double", 1e-9)])
def test_layer_normalization_far_from_zero(dtype, name, tolerance):
    x, g, scale = randn(3, 64, dtype=dtype) + 20, randn(3, 64, seed=1, dtype=dtype), randn(64, dtype=dtype)
    model = parse(f"g ({name}[N,64] X) => ({name}[N,64] Y) {{ Y = LayerNormalization(X, S) }}", S=scale)
    inputs = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    torch.layer_norm(inputs, [64], torch.tensor(scale).double()).backward(torch.tensor(g).double())
    found = run(gradient_model(model), {"X": x, "Y_grad": g})[1]
    assert_allclose(found, inputs.grad, rtol=0, atol=tolerance * np.abs(found).max())


@pytest.mark.parametrize("training", [False, True])
def test_dropout_backward_uses_the_forward_mask(training):
    model = parse("g (float[500] X, bool T) => (float[500] Y) { Y = Dropout(X, R, T) }", R=np.float32(0.25))
    x, g = P(500), randn(500)
    y, found = run(gradient_model(model), {"X": x, "T": np.array(training), "Y_grad": g})
    assert (y == 0).any() == training
    assert_allclose(found, g * y / x, rtol=1e-5)


def test_repeated_indices_lose_nothing_across_threads():
    text = "g (float[3,8] X, float[N,8] U) => (float[3,8] Y, float[N,8] Z) {"
    text += 'Y = ScatterND<reduction="add">(X, I, U)\n Z = GatherND(X, I) }'
    ones = np.ones((30_000, 8), np.float32)
    derived = gradient_model(parse(text, I=np.arange(len(ones)).reshape(-1, 1) % 3))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 4
    runner = ort.InferenceSession(derived.SerializeToString(), options, providers=["CPUExecutionProvider"])
    y, _, at_x, _ = runner.run(None, {"X": ones[:3], "U": ones, "Y_grad": ones[:3], "Z_grad": ones})
    assert_array_equal(y, 10_001)
    assert_array_equal(at_x, 10_001)


@pytest.mark.parametrize("form", ["operator", "exported"])
def test_wholly_masked_attention_row(form):
    opset, body = 23, "Y = Attention<scale=1.0>(Q, K, V, M)"
    if form == "exported":
        opset = 18
        body = """T = Transpose<perm=[0,1,3,2]>(K)\n S = MatMul(Q, T)\n B = Where(M, zero, lowest)\n A = Add(S, B)
            P = Softmax(A)\n N = IsNaN(P)\n Z = Where(N, zero, P)\n Y = MatMul(Z, V)"""
    skip_unless_opset(opset)
    mask = np.array([[False, False], [True, True]])
    text = f"g (float[B1,1,2,3] Q, float[B2,1,2,3] K, float[B3,1,2,3] V) => (float[B1,1,2,3] Y) {{ {body} }}"
    model = parse(text, opset, M=mask, zero=np.float32(0), lowest=np.float32(-np.inf))
    attention = partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=torch.tensor(mask), scale=1.0)
    check_model(model, {name: randn(2, 1, 2, 3, seed=i) for i, name in enumerate("QKV")}, reference=attention)


@pytest.mark.parametrize(("bins", "length"), [(3, None), (3, 5), (4, 4), (2, 8)])
def test_inverse_dft_of_a_real_signal(bins, length):
    skip_unless_opset(26)  # older runtimes lack this transform
    model, feeds = S("DFT", F(1, bins, 2), length, inverse=1, onesided=1).model(dynamic=True)
    x = torch.tensor(feeds["x0"], requires_grad=True)
    y = torch.fft.irfft(torch.view_as_complex(x), length)[..., None]
    g = randn(*y.shape)
    y.backward(torch.tensor(g))
    for got, expected in zip(run(gradient_model(model), feeds | {"y0_grad": g}), (y.detach(), x.grad), strict=True):
        assert_allclose(got, expected, atol=1e-5)


def test_zero_vector_has_a_zero_gradient():
    model = parse("g (float[2] X) => (float[2] Y) { Y = LpNormalization(X) }")
    assert_array_equal(run(gradient_model(model), {"X": np.zeros(2, np.float32), "Y_grad": randn(2)})[1], 0)


@pytest.mark.parametrize(
    ("op_type", "function"),
    [
        ("LeakyRelu", torch.nn.functional.leaky_relu),
        ("Elu", torch.nn.functional.elu),
        ("Selu", torch.selu),
        ("Softplus", lambda x: torch.nn.functional.softplus(x, threshold=700)),
        ("Softsign", torch.nn.functional.softsign),
        ("HardSwish", torch.nn.functional.hardswish),
        ("Mish", torch.nn.functional.mish),
    ],
)
def test_float64_activations_at_kinks_and_extremes(op_type, function):
    x = torch.tensor([-800.0, -40, -14, -1, 0, 1, 40, 800], dtype=torch.float64, requires_grad=True)
    model = parse(f"g (double[8] X) => (double[8] Y) {{ Y = {op_type}(X) }}")
    y, found = run(gradient_model(model), {"X": x.detach().numpy(), "Y_grad": np.ones(8)})
    function(x).sum().backward()
    assert_allclose(y, function(x).detach(), rtol=1e-6, atol=1e-15)
    assert_allclose(found, x.grad, rtol=1e-6, atol=1e-15)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "sample",
    [
        S("LayerNormalization", F(0, 4), F(4), P(4)),
        S("GatherElements", F(2, 3), np.zeros((2, 0), np.int64), axis=1),
        S("ScatterND", F(2, 3), np.zeros((0, 1), np.int64), F(0, 3)),
        S("ScatterND", F(2, 3), np.zeros((0, 1), np.int64), F(0, 3), reduction="add"),
        S("ScatterND", F(3, 2), np.zeros((1, 0), np.int64), F(1, 3, 2), opset=22),  # crashes older runtimes
        S("Compress", F(2, 3), np.zeros(2, bool), axis=0),
    ],
    ids=lambda sample: sample.op_type,
)
def test_empty_tensors(sample, dynamic):
    check_sample(sample, dynamic)
