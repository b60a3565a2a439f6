"""Files written by the runtime's own optimisers and quantisers."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

import ortbridge
from tests.models import parse, randn, run

NETWORK = """
network (float[N, 2, 6, 6] x) => (float[N, 3] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, kernel, kernel_bias)
    r = Relu(c)
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
    s = Sigmoid(p)
    gated = Mul(p, s)
    f = Flatten(gated)
    m = MatMul(f, hidden)
    h = Add(m, hidden_bias)
    t = Tanh(h)
    n = LayerNormalization(t, gain, shift)
    y = Gemm<transB=1>(n, last, last_bias)
}"""
SHAPES = {"kernel": (4, 2, 3, 3), "kernel_bias": (4,), "hidden": (36, 32), "hidden_bias": (32,)}
SHAPES |= {"gain": (32,), "shift": (32,), "last": (3, 32), "last_bias": (3,)}
WEIGHTS = {name: randn(*shape, seed=len(name)) * np.float32(0.2) for name, shape in SHAPES.items()}
X, SEED = randn(8, 2, 6, 6), randn(8, 3)


def dynamic(source, target):
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)


def static(form, **options):
    def convert(source, target):
        from onnxruntime import quantization

        class Batches(quantization.CalibrationDataReader):
            batches = iter([{"x": X}])

            def get_next(self):
                return next(self.batches, None)

        quantization.quantize_static(
            source,
            target,
            Batches(),
            quantization.QuantFormat[form],
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=True,  # some processors saturate the products of full bytes
            **options,
        )

    return convert


def four_bits(source, target):
    module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantiser = module.MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def optimised(source, target):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.intra_op_num_threads = 1
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


# Each with an operator that shows the conversion took place, and how far it may move the gradient.
CONVERSIONS = {
    "optimised": ([optimised], "FusedConv", 1e-5),
    "dynamic": ([dynamic], "ConvInteger", 0.15),
    "dynamic, optimised": ([dynamic, optimised], "DynamicQuantizeMatMul", 0.15),
    "QDQ": ([static("QDQ", per_channel=True)], "DequantizeLinear", 0.3),
    "QDQ, optimised": ([static("QDQ"), optimised], "QLinearConv", 0.3),
    "QDQ, float weights": ([static("QDQ", extra_options={"AddQDQPairToWeight": True})], "QuantizeLinear", 0.3),
    "QOperator": ([static("QOperator")], "QGemm", 0.3),
    "4 bits": ([four_bits], "MatMulNBits", 0.3),
    "4 bits, optimised": ([four_bits, optimised], "MatMulNBits", 0.3),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_gradients_stay_near_those_of_the_float_model(name, tmp_path):
    steps, marker, distance = CONVERSIONS[name]
    original, path = parse(NETWORK, **WEIGHTS), tmp_path / "0.onnx"
    onnx.save(original, path)
    for index, convert in enumerate(steps, 1):
        convert(str(path), str(path := tmp_path / f"{index}.onnx"))
    assert marker in {node.op_type for node in onnx.load(path).graph.node}
    weights = list(ortbridge.trainable_weights(path))
    # The optimiser folds the Reshape that the dynamic quantiser puts behind the convolution's bias.
    twins = [{"c_bias_reshape_output": "kernel_bias"}.get(weight, weight) for weight in weights]
    assert set(twins) <= set(WEIGHTS)
    feeds = {"x": X, "y_grad": SEED}
    y, *found = run(ortbridge.gradient_model(path, ["x", *weights]), feeds)
    np.testing.assert_allclose(y, run(path, {"x": X})[0], atol=1e-5)
    for got, expected in zip(found, run(ortbridge.gradient_model(original, ["x", *twins]), feeds)[1:], strict=True):
        assert np.linalg.norm(got.reshape(expected.shape) - expected) < distance * np.linalg.norm(expected)
    x = torch.tensor(X, requires_grad=True)
    ortbridge.OnnxModule(path)(x).backward(torch.tensor(SEED))
    np.testing.assert_allclose(x.grad, found[0], atol=1e-4)


def minilm(file):
    return pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def after_the_transformer_optimiser(folder):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(minilm("model.onnx"), "bert", num_heads=12, hidden_size=384, opt_level=0)
    assert {"Attention", "SkipLayerNormalization"} <= {node.op_type for node in model.nodes()}
    model.save_model_to_file(str(folder / "fused.onnx"))
    return folder / "fused.onnx"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["quantised", "fused"])
def test_minilm_trains(form, tmp_path):
    path = minilm("model_quantized.onnx") if form == "quantised" else after_the_transformer_optimiser(tmp_path)
    ids = np.random.default_rng(0).integers(1000, 5000, (4, 8))
    mask = (np.arange(8) < np.array([[8], [5], [7], [3]])).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    inputs = {name: torch.tensor(array) for name, array in feeds.items()}
    module = ortbridge.OnnxModule(path)

    def distance_to(model):
        return np.abs(module(**inputs).detach().numpy() - run(model, feeds)[0]).mean()

    # A difference in the last bit can round one activation the other way.
    tolerance = 0.02 if form == "quantised" else 1e-5
    assert distance_to(path) < tolerance
    optimiser = torch.optim.Adam(module.parameters(), 3e-3 if form == "quantised" else 1e-4)
    losses = []
    for _ in range(12):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(**inputs)[:, 0, :4], torch.arange(4))
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert all(weight.grad.abs().sum() > 0 for name, weight in module.weights.items() if "key.bias" not in name)
    assert losses[-1] < 0.7 * losses[0]
    assert distance_to(module.to_onnx()) < tolerance < distance_to(path)


@pytest.mark.slow
def test_quantised_minilm_against_the_float_one():
    paths = minilm("model_quantized.onnx"), minilm("model.onnx")
    weights = [name for name in ortbridge.trainable_weights(paths[0]) if "key.bias" not in name]  # those are zero
    ids = np.random.default_rng(0).integers(1000, 5000, (4, 8))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    feeds = inputs | {"last_hidden_state_grad": randn(4, 8, 384)}
    (y, *ours), (_, *exact) = (run(ortbridge.gradient_model(path, weights), feeds) for path in paths)
    np.testing.assert_array_equal(y, run(paths[0], inputs)[0])
    cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(ours, exact, strict=True)]
    assert min(cosines) > 0.7 and np.median(cosines) > 0.95
