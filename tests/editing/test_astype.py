"""Model.astype against the original model, and float64 against torch."""

import numpy as np
import onnx
import pytest
import torch

from ortbridge import InputError, Model, ModelError, OnnxModule
from ortbridge._editing.precision import astype
from ortbridge._model.source import Source
from tests.graph.test_write_back import PLACES
from tests.models import parse, randn, run

from .support import checked_run, operators, opset

TOLERANCE = {np.float16: 2e-2, np.float32: 1e-5, np.float64: 1e-5}


def assert_converts(proto, dtype, **feeds):
    model = Model(proto).astype(dtype)
    cast = {name: array.astype(dtype) if array.dtype.kind == "f" else array for name, array in feeds.items()}
    for got, expected in zip(checked_run(model, cast), run(proto, feeds), strict=True):
        assert got.dtype == (np.float32 if proto.graph.node[-1].op_type == "LinearRegressor" else dtype)
        np.testing.assert_allclose(got, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    assert list(model.weights) == list(Model(proto).weights)
    return model


@pytest.mark.filterwarnings("ignore:ONNX Runtime has no float64")
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("place", PLACES)
def test_wherever_weights_are_stored(place, dtype):
    build, shape = PLACES[place]
    proto = build(randn(*shape))
    model = assert_converts(proto, dtype, X=randn(3, 2))
    assert opset(model) == proto.opset_import[0].version
    assert {w.dtype for w in model.weights.values()} == {np.dtype(np.float32 if place == "coefficients" else dtype)}


W, B = randn(4, 2, 3, 2), randn(4)
FORMULAS = {
    "Conv<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 2, 1, 2]>(X, W, B)": lambda F, x, w, b: F.conv2d(
        x, w, b, (2, 1), (1, 2), (1, 2), 2
    ),
    "ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 1, 0], output_padding = [1, 2]>(X, W, B)": (
        lambda F, x, w, b: F.conv_transpose2d(x, w, b, (2, 3), (1, 0), (1, 2), 2)
    ),
    "AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(X)": lambda F, x, w, b: F.avg_pool2d(
        x, 3, 2, 1, count_include_pad=False
    ),
    "GlobalAveragePool(X)": lambda F, x, w, b: F.adaptive_avg_pool2d(x, 1),
    "GlobalMaxPool(X)": lambda F, x, w, b: F.adaptive_max_pool2d(x, 1),
    "LRN<size = 3, alpha = 0.5>(X)": lambda F, x, w, b: F.local_response_norm(x, 3, 0.5),
    "InstanceNormalization<epsilon = 0.25>(X, B, B)": lambda F, x, w, b: F.instance_norm(x, weight=b, bias=b, eps=0.25),
    "Erf(X)": lambda F, x, w, b: x.erf(),
    "com.microsoft.Gelu(X)": lambda F, x, w, b: F.gelu(x),
    "Sinh(X)": lambda F, x, w, b: x.sinh(),
    "Elu(X)": lambda F, x, w, b: F.elu(x),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("node", FORMULAS, ids=lambda text: text.partition("<")[0].partition("(")[0])
def test_operators_without_a_float64_kernel_are_exact(node):

    text = f"g (float[N, 4, H, 7] X) => (float[N, ?, ?, ?] Y) {{ y = {node} Y = Softmax<axis = 3>(y) }}"
    proto = parse(text, 9, domains={"com.microsoft": 1}, W=W, B=B)
    proto.graph.output.add(name="y")
    model, x = Model(proto).astype("float64"), 3 * randn(2, 4, 6, 7, dtype=np.float64)
    expected = FORMULAS[node](torch.nn.functional, *(torch.tensor(array).double() for array in (x, W, B)))
    soft, got = checked_run(model, {"X": x})
    np.testing.assert_allclose(got, expected, atol=1e-13, rtol=1e-13)
    np.testing.assert_allclose(soft, expected.softmax(3), atol=1e-12)
    assert list(model.weights) == list(Model(proto).weights)


def test_what_cannot_be_float64_is_named():
    text = "g (float[T, N, 2] X) => (float[T, 1, N, 3] Y) { Y = GRU<hidden_size = 3>(X, W, R) }"
    with pytest.warns(UserWarning, match="no float64 for GRU"):
        assert_converts(parse(text, W=randn(1, 9, 2), R=randn(1, 9, 3)), np.float64, X=randn(4, 2, 2))


def test_sizes_and_scales_stay_exact_in_float16():
    text = """g (float[1, 1, L] X) => (float[1, 1, ?] Y, float[1, 1, ?] Z) {
        shape = Shape(X) real = Cast<to = 1>(shape) doubled = Mul(real, scales) sizes = Cast<to = 7>(doubled)
        Y = Resize(X, "", "", sizes) Z = Resize(X, "", thirds)
    }"""
    proto = parse(text, scales=np.float32([1, 1, 2]), thirds=np.float32([1, 1, 1 / 3]))
    assert_converts(proto, np.float16, X=np.ones((1, 1, 6147), np.float32))


def test_masks_and_epsilons_survive_float16():
    text = """g (float[N, 3] X, int64[N, 3] hidden) => (float[N, 3] Y, float[N, 3] Z) {
        real = Cast<to = 1>(hidden) bias = Mul(real, lowest) scores = Add(X, bias) Y = Softmax(scores)
        guarded = Add(real, epsilon) Z = Div(real, guarded)
    }"""
    proto = parse(text, lowest=np.finfo(np.float32).min, epsilon=np.float32(1e-12))
    assert_converts(proto, np.float16, X=randn(1, 3), hidden=np.array([[0, 1, 0]]))


def test_a_float16_file_widens_and_keeps_its_float32_parts_when_asked_for_float16():
    text = """g (float[N, 2] X) => (float[N, 2] Y) {
        half = Cast<to = 10>(X) product = MatMul(half, W) wide = Cast<to = 1>(product) big = Mul(wide, factor)
        Y = Div(big, factor)
    }"""
    proto = parse(text, W=np.float16([[1, 2], [3, 4]]), factor=np.float32(1e6))
    assert_converts(proto, np.float16, X=np.float32([[1, 2]]))
    wide = assert_converts(proto, np.float32, X=np.float32([[1, 2]]))
    assert wide.weights["W"].dtype == np.float32
    assert operators(wide) == operators(Model(proto))
    assert checked_run(wide, {"X": np.float32([[1e5, 0]])})[0][0, 0] == 1e5


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_branches_sequences_and_a_branch_that_never_runs(dtype):
    text = """g (float[N, 2] X, int64[N] ids) => (float[N, 2] Y) {
        none = SequenceEmpty() one = SequenceInsert(none, X) h = ConcatFromSequence<axis = 0>(one)
        Y = If(always) <
            then_branch = a () => (float[N, 2] y) { p = Mul(h, W) y = Erf(p) },
            else_branch = b () => (float[N, 2] z) {
                shape = Shape(X) zeros = ConstantOfShape(shape) real = Cast<to = 1>(shape) z = Sum(zeros, real, W)
            }>
    }"""
    assert_converts(parse(text, W=randn(2), always=True), dtype, X=randn(3, 2), ids=np.arange(3))


def test_a_model_of_that_type_stays_as_it_is():
    proto = onnx.shape_inference.infer_shapes(PLACES["subgraph"][0](randn(2, 2)))
    assert Model(proto).astype(np.float32).to_proto() == proto


def test_weights_that_the_caller_holds_are_only_retyped():
    source = Source.load(PLACES["large initializer"][0](randn(2, 300)))
    source.release(["w"])
    wide = astype(source, onnx.TensorProto.DOUBLE, held=["w"])
    assert wide.stored["w"].type.dtype == onnx.TensorProto.DOUBLE
    assert wide.bulk() == []


def test_refusals():
    model = Model(PLACES["initializer"][0](np.float32([[1, 2], [3, 7e4]])))
    with pytest.raises(ModelError, match="'w' holds 7e\\+04, which is too large for float16"):
        model.astype(np.float16)
    for dtype in ("int8", "nothing", None):
        with pytest.raises(InputError, match="float16, float32 or float64"):
            model.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.filterwarnings("ignore:ONNX Runtime has no float64")
def test_integer_sums_and_their_scales_survive(dtype):
    text = """g (float[N, 64] X) => (float[N, 2] Y) {
        q, x_scale, x_zero = DynamicQuantizeLinear(X) sums = MatMulInteger(q, W, x_zero)
        numbers = Cast<to = 1>(sums) scale = Mul(x_scale, w_scale) product = Mul(numbers, scale)
        bias = DequantizeLinear<axis = 0>(B, b_scale) Y = Add(product, bias) }"""
    stored = {"W": np.full((64, 2), 50, np.int8), "B": np.int32([10**8, -(10**8)])}
    proto = parse(text, 19, w_scale=np.float32(1e-3), b_scale=np.float32([1e-8, 2e-8]), **stored)
    x = np.abs(randn(3, 64))
    model, (expected,) = Model(proto).astype(dtype), run(proto, {"X": x})
    for (found,) in (checked_run(model, {"X": x.astype(dtype)}), [OnnxModule(model)(torch.tensor(x.astype(dtype)))]):
        np.testing.assert_allclose(found, expected, rtol=1e-2)
