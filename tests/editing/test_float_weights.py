"""Model.with_float_weights, on what the runtime's own quantisers write."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from ortbridge import Model, ModelError
from tests.models import parse, randn, run
from tests.special import IS_OLD_RUNTIME

from .support import checked_run, operators, opset

CNN = parse(
    """g (float[N, 3, 8, 8] X) => (float[N, 5] Y) {
        c = Conv<pads = [1, 1, 1, 1]>(X, K, KB) r = Relu(c) m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        d = Conv(m, L, LB) six = Clip(d, low, high) a = Add(six, m) j = Concat<axis = 1>(a, m)
        p = GlobalAveragePool(j) f = Flatten(p) h = MatMul(f, V) s = Sigmoid(h) Y = Gemm<transB = 1>(s, W, B)
    }""",
    17,
    K=randn(4, 3, 3, 3) / 3,
    KB=randn(4),
    L=randn(4, 4, 1, 1),
    LB=randn(4, seed=1),
    V=randn(8, 6) / 8,
    W=randn(5, 6),
    B=randn(5),
    low=np.float32(0),
    high=np.float32(6),
)
IMAGES = randn(16, 3, 8, 8)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"X": IMAGES}])

    def get_next(self):
        return next(self.batches, None)


def static(form, **options):
    return lambda *paths: quantization.quantize_static(*paths, Calibration(), quantization.QuantFormat[form], **options)


UNSIGNED = quantization.QuantType.QUInt8
QUANTISERS = {
    "QDQ": static("QDQ"),
    "QDQ per channel": static("QDQ", per_channel=True, activation_type=UNSIGNED),
    "QOperator": static("QOperator", per_channel=True, activation_type=UNSIGNED),
    "dynamic": lambda *paths: quantization.quantize_dynamic(*paths, weight_type=UNSIGNED),
}


def assert_is_float(model, original, feeds, tolerance=0.05):
    assert not [name for name in operators(model) if name.startswith("Q") or "Quant" in name or "Integer" in name]
    assert sorted(w.size for w in model.weights.values()) == sorted(w.size for w in Model(original).weights.values())
    for got, expected in zip(checked_run(model, feeds), run(original, feeds), strict=True):
        np.testing.assert_allclose(got, expected, atol=tolerance)


def quantised(proto, quantise, folder):
    onnx.save(proto, folder / "float.onnx")
    quantise(folder / "float.onnx", folder / "quantised.onnx")
    return Model(folder / "quantised.onnx")


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_a_quantised_cnn_is_the_float_one_again(quantiser, tmp_path):
    model = quantised(CNN, QUANTISERS[quantiser], tmp_path).with_float_weights()
    assert_is_float(model, CNN, {"X": IMAGES})
    np.testing.assert_allclose(model.weights["K"], randn(4, 3, 3, 3) / 3, atol=0.01)
    assert opset(model) == 17


def test_embeddings_and_recurrences(tmp_path):
    text = (
        """g (int64[T, N] ids) => (float[T, 1, N, 4] Y) { e = Gather(table, ids) Y = LSTM<hidden_size = 4>(e, W, R) }"""
    )
    proto = parse(text, 17, table=randn(20, 6), W=randn(1, 16, 6) / 3, R=randn(1, 16, 4) / 3)
    model = quantised(proto, quantization.quantize_dynamic, tmp_path)
    assert {"DequantizeLinear", "DynamicQuantizeLSTM"} <= set(operators(model))
    assert_is_float(model.with_float_weights(), proto, {"ids": np.arange(6).reshape(3, 2)}, 0.02)


def bytes_(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


SCALES = np.abs(randn(6, 3)) / 10
WEIGHTS_ONLY = {
    "MatMulNBits": (
        "Y = com.microsoft.MatMulNBits<K = 40, N = 6, block_size = 16, bits = 4>(X, W, S, Z)",
        {"W": bytes_(6, 3, 8), "S": SCALES.ravel(), "Z": bytes_(12)},
    ),
    "symmetric MatMulNBits with a bias": (
        'Y = com.microsoft.MatMulNBits<K = 40, N = 6, block_size = 16, bits = 4>(X, W, S, "", "", B)',
        {"W": bytes_(6, 3, 8), "S": SCALES.ravel(), "B": randn(6)},
    ),
    "GatherBlockQuantized": (
        """t = com.microsoft.GatherBlockQuantized<block_size = 16, bits = 4>(W, rows, S, Z)
            u = Transpose(t) Y = MatMul(X, u)""",
        {"W": bytes_(6, 20), "rows": np.arange(6)[::-1], "S": SCALES, "Z": bytes_(6, 2)},
    ),
    "blocks": (
        "w = DequantizeLinear<axis = 0, block_size = 16>(W, S, Z) Y = MatMul(X, w)",
        {"W": bytes_(40, 6), "S": SCALES.T / 10, "Z": bytes_(3, 6)},
    ),
    "both branches": (
        """total = ReduceSum<keepdims = 0>(X) up = Greater(total, S) Y = If(up) <
            then_branch = a () => (float[N, 6] y) { w = DequantizeLinear(W, S) y = MatMul(X, w) },
            else_branch = b () => (float[N, 6] y) { w = DequantizeLinear(W, S) n = Neg(X) y = MatMul(n, w) }>""",
        {"W": bytes_(40, 6), "S": np.float32(0.01)},
    ),
}


@pytest.mark.parametrize(("body", "stored"), WEIGHTS_ONLY.values(), ids=WEIGHTS_ONLY)
def test_quantised_weights_alone_give_the_same_outputs(body, stored):
    if IS_OLD_RUNTIME and "GatherBlock" in body:
        pytest.skip("the runtime lacks the operator")
    proto = parse(f"g (float[N, 40] X) => (float[N, 6] Y) {{ {body} }}", 21, 10, {"com.microsoft": 1}, **stored)
    model, feeds = Model(proto).with_float_weights(), {"X": randn(3, 40)}
    np.testing.assert_allclose(checked_run(model, feeds)[0], run(proto, feeds)[0], atol=1e-4)
    assert [w.size for w in model.weights.values() if w.ndim == 2] == [240]
    assert onnx.TensorProto.UINT8 not in {tensor.data_type for tensor in model.to_proto().graph.initializer}


FUSED = {
    "DynamicQuantizeMatMul": "Y = com.microsoft.DynamicQuantizeMatMul(X, W, S, Z, B)",
    "MatMulIntegerToFloat": "Y = com.microsoft.MatMulIntegerToFloat(q, W, s, S, z, Z, B)",
    "QAttention": 'Y = com.microsoft.QAttention<num_heads = 2>(q, W, B, s, S, "", z, Z)',
    "between fixed ranges": """a = QuantizeLinear(X, T, Z) b = com.microsoft.QLinearMul(a, T, Z, a, T, Z, U, Z)
        c = com.microsoft.QLinearAveragePool<kernel_shape = [2]>(b, U, Z, U, Z)
        d = com.microsoft.QLinearLeakyRelu<alpha = 0.5>(c, U, Z, U, Z)
        e = com.microsoft.QLinearSoftmax<axis = -1, opset = 17>(d, U, Z, S, Z) Y = DequantizeLinear(e, S, Z)""",
}


@pytest.mark.parametrize("body", FUSED.values(), ids=FUSED)
def test_the_runtimes_own_operators(body):
    stored = {"W": bytes_(8, 12), "B": randn(12), "Z": np.uint8(128)}
    stored |= {name: np.float32(scale) for name, scale in {"S": 0.0047, "T": 0.013, "U": 0.021}.items()}
    text = f"g (float[N, 3, 8] X) => (float[N, 3, ?] Y) {{ q, s, z = DynamicQuantizeLinear(X) {body} }}"
    proto, feeds = parse(text, 17, domains={"com.microsoft": 1}, **stored), {"X": randn(2, 3, 8) / 2}
    model = Model(proto).cut().with_float_weights()
    np.testing.assert_allclose(checked_run(model, feeds)[0], run(proto, feeds)[0], atol=0.02)
    assert not [name for name in operators(model) if name.startswith("Q") or "Quant" in name or "Integer" in name]


def test_integer_inputs_and_outputs_stay():
    text = "g (uint8[N, 40] X) => (uint8[N, 6] Y) { Y = QLinearMatMul(X, S, Z, W, S, Z, T, Z) }"
    proto = parse(text, 13, W=bytes_(40, 6), S=np.float32(0.01), T=np.float32(0.1), Z=np.uint8(128))
    model, feeds = Model(proto).with_float_weights(), {"X": bytes_(3, 40)}
    assert operators(model) == ["DequantizeLinear", "MatMul", "QuantizeLinear"]
    np.testing.assert_allclose(checked_run(model, feeds)[0].astype(int), run(proto, feeds)[0], atol=1)


def test_a_float_model_stays_as_it_is():
    assert Model(CNN).with_float_weights().to_proto() == CNN


def test_integers_that_stay_are_named():
    proto = parse("g (float[N, 40] X) => (float[N, 6] Y) { w = Cast<to = 1>(W) Y = MatMul(X, w) }", W=bytes_(40, 6))
    with pytest.warns(UserWarning, match="such as 'W'"):
        Model(proto).with_float_weights()


def test_a_product_without_scales_is_named():
    proto = parse("g (uint8[N, 40] X) => (int32[N, 6] Y) { [bare] Y = MatMulInteger(X, W) }", W=bytes_(40, 6))
    with pytest.raises(ModelError, match=r"node 'bare' \(MatMulInteger\) is not followed by"):
        Model(proto).with_float_weights()


@pytest.mark.parametrize(("low", "high"), [(-0.25, 0.75), (0, 20), (-5, 5)])
def test_a_clip_that_the_range_of_the_integers_stood_for_comes_back(low, high):
    text = "g (float[N] X) => (float[N] Y) { h = Neg(X) q = QuantizeLinear(h, s, z) Y = DequantizeLinear(q, s, z) }"
    step, x = (high - low) / 255, 30 * randn(50)
    model = Model(parse(text, s=np.float32(step), z=np.uint8(round(-low / step)))).with_float_weights()
    np.testing.assert_allclose(checked_run(model, {"X": x})[0], np.clip(-x, low, high))
