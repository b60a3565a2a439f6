"""Models that other programs wrote."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortbridge
from tests.models import parse, randn, run
from tests.rules.harness import F, check_model

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def with_random_weights(path):
    """These files fill their weights with one number, which makes the outputs independent of the image."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    graph = model.graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "ConstantOfShape":
            shape = stored[node.input[0]].tolist()
            noise = rng.random(shape, np.float32)
            # Scales around 1: smaller ones leave a deep network a gradient below float32's rounding.
            values = noise / 2 + 0.75 if len(shape) == 1 else (noise - 0.5) * float(np.sqrt(12 / np.prod(shape[1:])))
            graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
            del graph.node[index]
    model.ir_version = 4
    return model


@pytest.mark.slow
@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_onnx_light_models(path):
    derived = ortbridge.gradient_model(path)
    onnx.checker.check_model(derived, full_check=True)
    image, seed = (item.name for item in derived.graph.input)
    model, x = with_random_weights(path), randn(1, 3, 224, 224)
    if model.graph.node[-1].op_type == "Softmax":
        model.graph.node[-1].op_type = "Identity"  # it saturates
    (y,) = run(model, {image: x})
    g = randn(*y.shape)
    ours, gradient = run(ortbridge.gradient_model(model), {image: x, seed: g})
    np.testing.assert_allclose(ours, y, atol=1e-4 * np.abs(y).max())
    step = 0.2 * gradient / np.linalg.norm(gradient)
    (up,), (down,) = (run(model, {image: x + sign * step}) for sign in (1, -1))
    assert ((up - down) * g).sum() == pytest.approx(2 * (gradient * step).sum(), rel=0.05)


NETWORK = """g (float[N, 2, 4, 4] X) => (float[N, 3] Y) {
    a = Conv<pads = [1, 1, 1, 1]>(X, k, b) n = BatchNormalization(a, b, b, b, variance) c = Sigmoid(n)
    p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(c) f = Flatten(p)
    m = MatMul(f, w) h = Add(m, bias)
    d = Div(h, root) e = Erf(d) s = Add(e, one) t = Mul(h, s) gelu = Mul(t, half)
    scaled = Mul(gelu, half) q = MatMul(scaled, v) l = LayerNormalization(q, bias, bias)
    o = Gemm(l, v, bias) Y = Tanh(o)
}"""


@pytest.mark.parametrize("level", ["BASIC", "EXTENDED"])
def test_the_runtime_optimisers_output(tmp_path, level):
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    weights = {"k": randn(2, 2, 3, 3) / 4, "b": randn(2), "w": randn(8, 3), "bias": randn(3), "v": randn(3, 3)}
    model = parse(NETWORK, variance=np.float32([1, 2]), **weights, **numbers)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    optimised = onnx.load(tmp_path / "optimised.onnx")
    assert level == "BASIC" or "com.microsoft" in {node.domain for node in optimised.graph.node}
    assert {"w", "bias", "v"} < set(ortbridge.trainable_weights(optimised))
    check_model(optimised, {"X": F(2, 2, 4, 4)})
