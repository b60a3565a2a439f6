"""Straight-through gradients of single operators, against torch's fake quantisation."""

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

import ortbridge
from tests.models import parse, randn, run, skip_unless_opset
from tests.rules.harness import check_model

MS = {"com.microsoft": 1}
f32, u8, i8 = np.float32, np.uint8, np.int8
# Both saturate on part of the data.
IN, OUT = (0.0173, 101), (0.0091, 90)


def model_of(body, x, opset=19, **stored):
    skip_unless_opset(opset)
    dims = ",".join("?" * x.ndim)
    model = parse(f"g (float[{dims}] x) => (y) {{ {body} }}", opset, 10, MS)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in stored.items())
    return model


def check(body, x, reference, opset=19, atol=1e-5, **stored):
    """The reference is checked too: its outputs are the runtime's."""
    model = model_of(body, x, opset, **stored)
    try:
        (y,) = run(model, {"x": x})
    except Exception as error:
        if "NOT_IMPLEMENTED" in str(error) or "not a registered" in str(error):
            pytest.skip("the runtime lacks the operator")
        raise
    np.testing.assert_allclose(reference(torch.tensor(x)), y, atol=atol, rtol=1e-5)
    return check_model(model, {"x": x}, tolerance=1e-4, reference=reference)


def fake(x, scale, zero, low=0, high=255):
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high)


def fake_dynamic(x):
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    scale = (high - low) / 255
    return x + (fake(x, scale, round(-low / scale)) - x).detach()


def integers(*shape, dtype=i8):
    return np.random.default_rng(shape).integers(-60 if dtype == i8 else 0, 60, shape).astype(dtype)


def tensor(array):
    return torch.tensor(np.asarray(array, f32))


def round_trip(attributes="", domain=""):
    return f"q = {domain}QuantizeLinear{attributes}(x, s, z) y = {domain}DequantizeLinear{attributes}(q, s, z)"


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize(("dtype", "scale"), [(u8, 0.01), (i8, 0.01), (np.int16, 3e-5), (ml_dtypes.int4, 0.2)])
def test_saturation_stops_the_gradient(dtype, scale, domain):
    limits, scale = ml_dtypes.iinfo(dtype), float(f32(scale))
    x = randn(4, 6) * 2
    stored = {"s": f32(scale), "z": np.array(3, dtype)}
    check(round_trip(domain=domain), x, lambda x: fake(x, scale, 3, limits.min, limits.max), 21, 4e-5, **stored)


def test_the_last_step_that_rounds_into_range_passes():
    x = f32([-3.6, -3.5, -3.4, 252.4, 252.5, 252.6])
    check(round_trip(), x, lambda x: fake(x, 1.0, 3), s=f32(1), z=u8(3))


@pytest.mark.parametrize("axis", [0, -2])
def test_per_axis(axis):
    s, z = f32([0.01, 0.02, 0.005]), i8([0, 5, -9])

    def reference(x):
        return torch.fake_quantize_per_channel_affine(x, tensor(s), torch.tensor(z).int(), axis % 3, -128, 127)

    check(round_trip(f"<axis={axis}>"), randn(3, 3, 3), reference, opset=13, s=s, z=z)


def test_blocked():
    s = np.abs(randn(2, 3)) / 100

    def reference(x):
        spread = tensor(s).repeat_interleave(2, 1)[:, :5]
        return fake(x / spread, 1.0, 0, -128, 127) * spread

    check(round_trip("<block_size=2>"), randn(2, 5), reference, opset=21, s=s, z=np.zeros((2, 3), i8))


def test_float8():
    def reference(x):
        clamped = (x / 0.004).clamp(-448, 448)
        return (clamped + (clamped.to(torch.float8_e4m3fn).float() - clamped).detach()) * 0.004

    check(round_trip(), randn(4, 6) * 2, reference, s=f32(0.004), z=np.array(0, ml_dtypes.float8_e4m3fn))


def test_a_scale_that_is_asked_for_learns_as_in_torch():
    x, seed = randn(4, 6), randn(4, 6, seed=1)
    model = model_of(round_trip(), x, s=f32(0.01), z=u8(100))
    assert ortbridge.trainable_weights(model) == {}
    _, found = run(ortbridge.gradient_model(model, "s"), {"x": x, "y_grad": seed})
    scale = torch.tensor([0.01], requires_grad=True)
    torch._fake_quantize_learnable_per_tensor_affine(tensor(x), scale, tensor([100]), 0, 255).backward(tensor(seed))
    assert found == pytest.approx(scale.grad.item(), rel=1e-4)


def test_float_weights_train_behind_their_quantiser():
    x, w, seed = randn(1, 2, 4, 4), randn(3, 2, 2, 2), randn(1, 3, 3, 3)
    body = """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        p = QuantizeLinear(w, t, u) b = DequantizeLinear(p, t, u) y = Conv(a, b)"""
    model = model_of(body, x, w=w, s=f32(IN[0]), z=u8(IN[1]), t=f32(OUT[0]), u=u8(OUT[1]))
    assert list(ortbridge.trainable_weights(model)) == ["w"]
    _, *found = run(ortbridge.gradient_model(model, ["x", "w"]), {"x": x, "y_grad": seed})
    leaves = [tensor(x).requires_grad_(), tensor(w).requires_grad_()]
    functional.conv2d(fake(leaves[0], *IN), fake(leaves[1], *OUT)).backward(tensor(seed))
    for got, leaf in zip(found, leaves, strict=True):
        np.testing.assert_allclose(got, leaf.grad, atol=1e-5)


W, KERNEL, BIAS = integers(4, 4), integers(4, 2, 2, 2), integers(4).astype(np.int32) * 30
COLUMN_SCALES, COLUMN_ZEROS = f32([0.0103, 0.0207, 0.0051, 0.0149]), i8([0, 3, -2, 7])
PARAMETERS = {
    **{"s": f32(IN[0]), "z": u8(IN[1]), "t": f32(OUT[0]), "u": u8(OUT[1]), "w": W, "k": KERNEL, "b": BIAS},
    **{"ws": COLUMN_SCALES, "wz": COLUMN_ZEROS, "zero": i8(0), "one": f32(0.01), "c": W > 0, "fb": randn(4)},
}
MATRIX = tensor((W - COLUMN_ZEROS) * COLUMN_SCALES)
SHIFT = tensor(BIAS * COLUMN_SCALES * IN[0])


def convolve(x, bias=SHIFT):
    return functional.conv2d(x, tensor(KERNEL * COLUMN_SCALES.reshape(4, 1, 1, 1)), bias, padding=1)


def channels_last(function):
    return lambda x: function(x.movedim(-1, 1)).movedim(1, -1)


ROWS, IMAGE = (4, 4), (2, 2, 3, 2)
PADS = "pads=[1, 1, 1, 1]"
TRANSPOSED = "n = Neg(x) p = QuantizeLinear(n, t, u) pt = Transpose(p)"


def second(x):
    return fake(-x, *OUT).T


STATIC = {
    "QLinearMatMul(q, s, z, w, ws, wz, t, u)": (ROWS, lambda a, x: a @ MATRIX),
    "QLinearMatMul(q, s, z, pt, t, u, t, u)": (ROWS, lambda a, x: a @ second(x)),
    f"QLinearConv<{PADS}>(q, s, z, k, ws, zero, t, u, b)": (IMAGE, lambda a, x: convolve(a)),
    f"com.microsoft.QLinearConv<{PADS}, channels_last=1>(q, s, z, k, ws, zero, t, u, b)": (
        IMAGE,
        lambda a, x: channels_last(convolve)(a),
    ),
    "com.microsoft.QGemm<alpha=0.5, transA=1>(q, s, z, w, ws, wz, b, t, u)": (
        ROWS,
        lambda a, x: (a.T @ MATRIX + SHIFT) / 2,
    ),
    "com.microsoft.QGemm<transB=1>(q, s, z, w, ws, wz, , t, u)": (
        ROWS,
        lambda a, x: a @ tensor((W.T - COLUMN_ZEROS) * COLUMN_SCALES),
    ),
    "com.microsoft.QLinearAdd(q, s, z, pt, t, u, t, u)": (ROWS, lambda a, x: a + second(x)),
    "com.microsoft.QLinearMul(q, s, z, pt, t, u, t, u)": (ROWS, lambda a, x: a * second(x)),
    "com.microsoft.QLinearConcat<axis=1>(t, u, q, s, z, pt, t, u)": (ROWS, lambda a, x: torch.cat([a, second(x)], 1)),
    "com.microsoft.QLinearWhere(c, q, s, z, pt, t, u, t, u)": (
        ROWS,
        lambda a, x: torch.where(torch.tensor(W > 0), a, second(x)),
    ),
    "com.microsoft.QLinearSigmoid(q, s, z, t, u)": (ROWS, lambda a, x: a.sigmoid()),
    "com.microsoft.QLinearLeakyRelu<alpha=0.3>(q, s, z, t, u)": (ROWS, lambda a, x: functional.leaky_relu(a, 0.3)),
    "com.microsoft.QLinearSoftmax<axis=0, opset=13>(q, s, z, t, u)": (ROWS, lambda a, x: a.softmax(0)),
    "com.microsoft.QLinearSoftmax<axis=2, opset=11>(q, s, z, t, u)": (
        IMAGE,
        lambda a, x: a.flatten(2).softmax(2).view_as(a),
    ),
    "com.microsoft.QLinearAveragePool<kernel_shape=[2, 2]>(q, s, z, t, u)": (
        IMAGE,
        lambda a, x: functional.avg_pool2d(a, 2, 1),
    ),
    "com.microsoft.QLinearGlobalAveragePool<channels_last=1>(q, s, z, t, u)": (
        IMAGE,
        lambda a, x: a.mean((1, 2), keepdim=True),
    ),
}


@pytest.mark.parametrize("call", STATIC)
def test_integer_operators(call):
    shape, function = STATIC[call]
    body = f"q = QuantizeLinear(x, s, z) {TRANSPOSED} r = {call} y = DequantizeLinear(r, t, u)"
    # The integer softmax is a table look-up that may be a step off.
    atol = 0.02 if "Softmax" in call else 1e-5
    check(body, randn(*shape), lambda x: fake(function(fake(x, *IN), x), *OUT), atol=atol, **PARAMETERS)


MOVES = {
    "MaxPool<kernel_shape=[2, 1]>(q)": lambda a: functional.max_pool2d(a, (2, 1), 1),
    "Flatten(q)": lambda a: a.flatten(1),
    "Gather<axis=2>(q, twice)": lambda a: a[:, :, [2, 2]],
    "Concat<axis=0>(q, q)": lambda a: torch.cat([a, a]),
    "Slice(q, first, last)": lambda a: a[1:2],
    "Pad(q, margins, z)": lambda a: functional.pad(a, (1, 0)),
    'Resize<mode="nearest">(q, , double)': lambda a: a.repeat_interleave(2, 3),
    "Clip(q, z)": lambda a: a.clamp(min=0),
    "Max(q, z)": lambda a: a.maximum(torch.zeros(())),
    "ReduceMax(q, last)": lambda a: a.amax(2, keepdim=True),
    "Where(row, q, z)": lambda a: a * torch.tensor([1, 0]),
}


@pytest.mark.parametrize("call", MOVES)
def test_ordinary_operators_on_quantised_integers(call):
    body = f"q = QuantizeLinear(x, s, z) r = {call} y = DequantizeLinear(r, s, z)"
    stored = {"twice": [2, 2], "first": [1], "last": [2], "margins": [0, 0, 0, 1, 0, 0, 0, 0], "row": [True, False]}
    stored |= {"s": f32(IN[0]), "z": u8(IN[1]), "double": f32([1, 1, 1, 2])}
    check(body, randn(*IMAGE), lambda x: MOVES[call](fake(x, *IN)), **stored)


RESCALE = "f = Cast<to=1>(i) both = Mul(d, {}) y = Mul(f, both)"
DYNAMIC = {
    "y = DequantizeLinear(q, d, o)": (ROWS, lambda a: a),
    f"i = MatMulInteger(q, w, o, wz) {RESCALE.format('ws')}": ((2, 3, 4), lambda a: a @ MATRIX),
    "y = com.microsoft.MatMulIntegerToFloat(q, w, d, ws, o, wz, fb)": (ROWS, lambda a: a @ MATRIX + tensor(randn(4))),
    "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, fb)": (ROWS, lambda a: a @ MATRIX + tensor(randn(4))),
    "y = com.microsoft.QGemm(q, d, o, w, ws, wz)": (ROWS, lambda a: a @ MATRIX),
    f"i = ConvInteger<{PADS}>(q, unsigned, o, z) {RESCALE.format('one')}": (
        IMAGE,
        lambda a: functional.conv2d(a, tensor((integers(4, 2, 2, 2, dtype=u8) - f32(IN[1])) * 0.01), padding=1),
    ),
}


@pytest.mark.parametrize("call", DYNAMIC)
def test_dynamic_quantisation(call):
    shape, function = DYNAMIC[call]
    body = f"q, d, o = DynamicQuantizeLinear(x) {call}"
    stored = PARAMETERS | {"unsigned": integers(4, 2, 2, 2, dtype=u8)}
    check(body, randn(*shape), lambda x: function(fake_dynamic(x)), **stored)


def test_a_dynamic_scale_has_its_own_gradient():
    check("q, y, o = DynamicQuantizeLinear(x)", randn(3, 4), lambda x: (x.max() - x.min()) / 255)


def test_the_weight_scale_of_a_fused_product():
    x, seed = randn(3, 4), randn(3, 4, seed=1)
    model = model_of("y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz)", x, **PARAMETERS)
    y, found = run(ortbridge.gradient_model(model, "ws"), {"x": x, "y_grad": seed})
    np.testing.assert_allclose(found, (seed * y).sum(0) / COLUMN_SCALES, rtol=1e-5)


def test_quantised_attention():
    w, bias = integers(4, 12), randn(12)
    body = """q, d, o = DynamicQuantizeLinear(x)
        y = com.microsoft.QAttention<num_heads=2, unidirectional=1>(q, w, b, d, s, , o, z)"""

    def reference(x):
        q, k, v = (fake_dynamic(x) @ tensor((w - 3) * 0.01) + tensor(bias)).view(2, 3, 3, 2, 2).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    check(body, randn(2, 3, 4), reference, w=w, b=bias, s=f32(0.01), z=i8(3))


@pytest.mark.parametrize(("dtype", "width", "zeros"), [(ml_dtypes.int4, 32, (5, 2)), (u8, 16, (5, 1)), (u8, 16, None)])
def test_scales_of_a_quantised_embedding(dtype, width, zeros):
    x = np.abs(randn(5, 2)) / 10
    stored = {"table": (integers(5, width, dtype=u8) * 4).astype(dtype), "rows": np.array([[4, 0, 4]])}
    stored |= {"z": integers(*zeros, dtype=u8).astype(dtype)} if zeros else {}
    body = f"y = com.microsoft.GatherBlockQuantized<block_size=16>(table, rows, x{', z' if zeros else ''})"
    skip_unless_opset(21)
    check_model(parse(f"g (float[5, 2] x) => (y) {{ {body} }}", 21, 10, MS, **stored), {"x": x})


@pytest.mark.parametrize("scales", [(2,), (2, 12)])
def test_quantised_lstm(scales):
    """Against the float LSTM with the same weights, which differs by the rounding of inputs and states."""
    x, w, r, bias = randn(3, 2, 4), integers(2, 4, 12), integers(2, 3, 12), randn(2, 24)
    s, z = np.abs(randn(*scales)) / 100, np.zeros(scales, i8)
    attributes = '<hidden_size=3, direction="bidirectional">'
    body = f"y = com.microsoft.DynamicQuantizeLSTM{attributes}(x, w, r, b, , , , , s, z, s, z)"
    quantised = model_of(body, x, w=w, r=r, b=bias, s=s, z=z)
    w, r = (q.swapaxes(1, 2) * s.reshape(2, -1, 1) for q in (w, r))
    plain = model_of(f"y = LSTM{attributes}(x, w, r, b)", x, w=w, r=r, b=bias)
    feeds = {"x": x, "y_grad": randn(3, 2, 2, 3)}
    assert "s" not in ortbridge.trainable_weights(quantised)
    ours, expected = (run(ortbridge.gradient_model(model, ["x", "b"]), feeds) for model in (quantised, plain))
    for got, wanted, tolerance in zip(ours, expected, (1e-2, 1e-5, 1e-5), strict=True):
        np.testing.assert_allclose(got, wanted, atol=tolerance)


def test_second_order_through_a_quantiser():
    x, seed, direction = (randn(4, 4, seed=seed) for seed in range(3))
    body = "q, d, o = DynamicQuantizeLinear(x) m = com.microsoft.MatMulIntegerToFloat(q, w, d, ws, o, wz) y = Tanh(m)"
    twice = ortbridge.gradient_model(ortbridge.gradient_model(model_of(body, x, **PARAMETERS)), "x", "x_grad")
    found = run(twice, {"x": x, "y_grad": seed, "x_grad_grad": direction})[-1]
    leaf = tensor(x).requires_grad_()
    (first,) = torch.autograd.grad((fake_dynamic(leaf) @ MATRIX).tanh(), leaf, tensor(seed), create_graph=True)
    np.testing.assert_allclose(found, torch.autograd.grad(first, leaf, tensor(direction))[0], atol=1e-4)


def test_an_unknown_packing_is_refused():
    stored = {"b": integers(2, 1, 6, dtype=u8), "s": f32([1, 1])}
    model = model_of("y = com.microsoft.MatMulNBits<K=16, N=2, bits=3, block_size=16>(x, b, s)", randn(1, 16), **stored)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, None))
    with pytest.raises(ortbridge.UnsupportedOperatorError, match="MatMulNBits is not implemented: it packs 3-bit"):
        ortbridge.gradient_model(model)


def test_a_cast_to_float8_and_back_is_straight_through():
    model = parse(
        "g (float[3] x) => (float[3] y) { q = Cast <to = 17> (x)  r = Cast <to = 1> (q)  y = Mul(r, r) }", opset=19
    )
    feeds = {"x": np.array([1.0, 2.1, -3.0], np.float32), "y_grad": np.ones(3, np.float32)}
    assert run(ortbridge.gradient_model(model), feeds)[1].tolist() == [2, 4, -6]
