"""Adapters on every kind of layer, against plain sessions of models whose weights were changed by hand."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnxruntime import quantization

import ortbridge
from ortbridge import InputError, Model, ModelError, OnnxModule
from tests.models import parse, randn, run, session

A, B = ".lora_A.weight", ".lora_B.weight"
X, IMAGES, TOKENS = randn(5, 32), randn(2, 4, 6, 6), np.array([[1, 7, 3], [3, 0, 9]])
W, V = randn(32, 24) / 6, randn(24, 3) / 5
needs_format = pytest.mark.skipif(not hasattr(ort, "AdapterFormat"), reason="this runtime has no .onnx_adapter")


def model(signature, nodes, opset=18, **stored):
    return parse(f"g ({signature} X) => (float[?, ?] Y) {{ {nodes} }}", opset, domains={"com.microsoft": 1}, **stored)


def dense(first="MatMul(X, w)", w=W, **more):
    return model("float[N, 32]", f"h = {first} t = Tanh(h) Y = MatMul(t, v)", w=w, v=V, **more)


def convolution(w, attributes=""):
    nodes = f"h = Conv<pads = [1, 0, 1, 0], strides = [2, 1] {attributes}>(X, w, b) Y = Flatten(h)"
    return model("float[N, 4, 6, 6]", nodes, w=w / 6, b=randn(len(w)))


def attention():
    nodes = "u = Unsqueeze(X, zero) h = com.microsoft.Attention<num_heads = 2>(u, w, b) Y = Squeeze(h, zero)"
    return model("float[N, 32]", nodes, w=W, b=randn(24), zero=np.array([0]))


def branches():
    both = "then_branch = a () => (p) { p = MatMul(X, w) }, else_branch = b () => (p) { p = Gemm(X, w) }"
    return dense(f"If(yes) <{both}>", yes=True)


# Each with its input, and whether `w` is stored as [outputs, inputs].
FLOAT = {
    "MatMul": (dense(), X, False),
    "Gemm": (dense("Gemm<transB = 1>(X, w, b)", W.T.copy(), b=randn(24)), X, True),
    "Gemm of a transpose": (model("float[N, 32]", "u = Transpose(X) Y = Gemm<transA = 1>(u, w)", w=W), X, False),
    "transposed in the graph": (model("float[N, 32]", "u = Transpose(w) Y = MatMul(X, u)", w=W.T.copy()), X, True),
    "used twice": (model("float[N, 32]", "h = MatMul(X, w) Y = MatMul(h, w)", w=randn(32, 32) / 6), X, False),
    "both branches": (branches(), X, False),
    "opset 9": (dense(opset=9), X, False),
    "FusedGemm": (dense('com.microsoft.FusedGemm<activation = "Relu", transB = 1>(X, w)', W.T.copy()), X, True),
    "Attention": (attention(), X, False),
    "Conv": (convolution(randn(6, 4, 3, 2)), IMAGES, False),
    "grouped Conv": (convolution(randn(6, 2, 3, 2), ", group = 2"), IMAGES, False),
    "embedding": (model("int64[N, 3]", "h = Gather(w, X) Y = Flatten(h)", w=W), TOKENS, False),
}


def trained(adapted, size=0.1):
    """With other values in both factors."""
    values = {name: size * randn(*value.shape, seed=len(name)) for name, value in adapted.weights.items()}
    return adapted.with_weights(values)


def change(adapted, path="w"):
    a, b = adapted.weights[path + A], adapted.weights[path + B]
    return a @ b if a.ndim == 2 else np.einsum("or,rihw->oihw", b[:, :, 0, 0], a)


def output(model, x):
    return run(Model(model).to_proto(), {"X": x})[0]


def with_runtime_adapter(base, path, feeds):
    adapter, options = ort.LoraAdapter(), ort.RunOptions()
    adapter.Load(str(path))
    options.add_active_adapter(adapter)
    return session(base, optimise=True).run(None, feeds, options)[0]


def assert_close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", FLOAT)
def test_an_adapter_is_a_change_of_the_weight(name):
    original, x, is_transposed = FLOAT[name]
    fresh = Model(original).with_lora("w", rank=3, alpha=6, random_state=0)
    assert list(fresh.weights) == ["w" + A, "w" + B]
    assert_close(output(fresh, x), output(original, x))

    adapted = trained(fresh)
    weight = Model(original).weights["w"] + 2 * (change(adapted).T if is_transposed else change(adapted))
    by_hand = Model(original).with_weights({"w": weight})
    assert_close(output(adapted, x), output(by_hand, x))
    merged = Model(adapted.to_proto().SerializeToString()).merge_lora()
    assert merged.to_proto().graph.node == original.graph.node
    assert list(merged.weights) == list(by_hand.weights)
    assert_close(merged.weights["w"], weight)

    # The chain rule, from the gradient of the whole weight.
    module, whole = OnnxModule(adapted), OnnxModule(by_hand)
    for one in (module, whole):
        one(torch.tensor(x)).square().sum().backward()
    g = whole.weights["w"].grad
    a, b = (module.weights["w" + factor] for factor in (A, B))
    product = a @ b if a.ndim == 2 else torch.einsum("or,rihw->oihw", b[:, :, 0, 0], a)
    for factor, expected in zip(
        (a, b), torch.autograd.grad(2 * product, (a, b), g.T if is_transposed else g), strict=True
    ):
        assert_close(factor.grad, expected, 1e-3)


@pytest.mark.parametrize("name", ["MatMul", "Gemm", "both branches", "Attention", "Conv", "grouped Conv", "embedding"])
@pytest.mark.parametrize("file", ["folder", pytest.param("a.onnx_adapter", marks=needs_format)])
def test_adapters_leave_and_come_back(name, file, tmp_path):
    original, x, _ = FLOAT[name]
    adapted = trained(Model(original).with_lora("w", rank=3, alpha=6))
    adapted.save_adapter(tmp_path / file, tmp_path / "base.onnx")
    expected = output(adapted, x)
    # Runtimes from before the format fuse an empty product into a Gemm that refuses it.
    assert_close(run(tmp_path / "base.onnx", {"X": x}, optimise=hasattr(ort, "AdapterFormat"))[0], output(original, x))
    if file != "folder":
        assert_close(with_runtime_adapter(tmp_path / "base.onnx", tmp_path / file, {"X": x}), expected)
    for start in (original, tmp_path / "base.onnx", adapted):
        loaded = Model(start).with_adapter(tmp_path / file)
        assert_close(output(loaded, x), expected)
        assert [item.name for item in loaded.to_proto().graph.input] == ["X"]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"X": 2 * x}, {"X": -2 * x}])

    def get_next(self):
        return next(self.feeds, None)


def in_blocks(bits=4, **options):
    def quantise(source, target, x):
        module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
        quantiser = module.MatMulNBitsQuantizer(onnx.load(source), bits=bits, block_size=16, **options)
        quantiser.process()
        onnx.save(quantiser.model.model, target)

    return quantise


def dynamic(fuse=False, **options):
    def quantise(source, target, x):
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8, **options)
        if fuse:
            settings = ort.SessionOptions()
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            settings.optimized_model_filepath = str(target)
            ort.InferenceSession(target.read_bytes(), settings, ["CPUExecutionProvider"])

    return quantise


def static(form, **options):
    kinds = dict.fromkeys(("weight_type", "activation_type"), quantization.QuantType.QUInt8)
    return lambda source, target, x: quantization.quantize_static(
        source, target, Calibration(x), quantization.QuantFormat[form], **kinds, **options
    )


QUANTISED = {
    "MatMulNBits": ("MatMul", in_blocks(is_symmetric=False)),
    "symmetric MatMulNBits": ("MatMul", in_blocks(is_symmetric=True)),
    "8-bit MatMulNBits": ("MatMul", in_blocks(8)),
    "blocked DequantizeLinear": ("MatMul", in_blocks(quant_format=quantization.QuantFormat.QDQ)),
    "GatherBlockQuantized": ("embedding", in_blocks(op_types_to_quantize=("Gather",))),
    "MatMulInteger": ("MatMul", dynamic(per_channel=True)),
    "DynamicQuantizeMatMul": ("MatMul", dynamic(fuse=True)),
    "ConvInteger": ("Conv", dynamic()),
    "8-bit embedding": ("embedding", dynamic()),
    "QDQ": ("MatMul", static("QDQ", per_channel=True)),
    "QLinearMatMul": ("MatMul", static("QOperator")),
    "QGemm": ("Gemm", static("QOperator")),
    "QLinearConv": ("Conv", static("QOperator")),
}


QUICK = ("MatMulNBits", "MatMulInteger", "QDQ", "QLinearConv")


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in QUANTISED])
def test_quantised_layers(name, tmp_path):
    kind, quantise = QUANTISED[name]
    original, x, _ = FLOAT[kind]
    onnx.save(original, tmp_path / "float.onnx")
    quantise(tmp_path / "float.onnx", tmp_path / "quantised.onnx", x)
    quantised = Model(tmp_path / "quantised.onnx")
    fresh = quantised.with_lora("w", rank=3, random_state=0)
    before = output(quantised, x)
    assert_close(output(fresh, x), before)
    assert fresh.merge_lora().to_proto().graph.initializer == quantised.to_proto().graph.initializer

    # The same adapter moves the float model's outputs by the same amount, up to rounding.
    adapted = trained(fresh, 0.6 if kind == "embedding" else 0.2)
    twin = Model(original).with_lora("w", rank=3)
    assert list(twin.weights) == list(adapted.weights)
    twin = twin.with_weights(dict(zip(twin.weights, adapted.weights.values(), strict=True)))
    moved = output(twin, x) - output(original, x)
    assert distance(output(adapted, x) - before, moved) < 0.25
    with pytest.warns(UserWarning, match=r"rounded again, with an error of \d+\.\d+%") as warned:
        merged = adapted.merge_lora()
    assert sorted(map(str, merged.to_proto().graph.node)) == sorted(map(str, quantised.to_proto().graph.node))

    exact = adapted.with_float_weights()
    assert_close(output(exact.merge_lora(), x), output(exact, x))
    start, wanted, reached = (
        np.concatenate([weight.ravel() for weight in one.weights.values()])
        for one in (quantised.with_float_weights(), exact.merge_lora(), merged.with_float_weights())
    )
    error = distance(reached - start, wanted - start)
    assert f"which is {error:.0%} of" in str(warned[0].message) and error < 0.25

    modules = [OnnxModule(one) for one in (adapted, twin)]
    for module in modules:
        module(torch.tensor(x)).backward(torch.tensor(randn(*before.shape)))
    for ours, theirs in zip(*(module.parameters() for module in modules), strict=True):
        assert distance(ours.grad, theirs.grad) < 0.35


def packed(producer):
    nodes = """q = MatMul(X, "layer.attn.qkv_proj.MatMul.weight") a, b, c = Split<axis = 1>(q, sizes)
        s = Mul(b, c) j = Concat<axis = 1>(a, s, s) Y = MatMul(j, v)"""
    proto = model("float[N, 32]", nodes, sizes=np.array([16, 4, 4]), v=V, **{"layer.attn.qkv_proj.MatMul.weight": W})
    proto.producer_name = producer
    return Model(proto)


def test_parts_of_a_packed_product(tmp_path):
    original = packed("onnxruntime-genai")
    assert [name for name in original.with_lora().weights if name.endswith(A)] == [
        f"layer.self_attn.{part}_proj{A}" for part in "qkv"
    ]
    assert next(iter(packed("pytorch").with_lora().weights)) == "layer.attn.qkv_proj" + A
    adapted = trained(original.with_lora(["q_proj", "*v_proj"], rank=2))
    q, v = (change(adapted, f"layer.self_attn.{part}_proj") for part in "qv")
    merged = adapted.merge_lora()
    assert_close(merged.weights["layer.attn.qkv_proj.MatMul.weight"], W + np.hstack([q, np.zeros((32, 4)), v]))
    assert_close(output(adapted, X), output(merged, X))
    adapted.save_adapter(tmp_path / "folder")
    assert_close(output(original.with_adapter(tmp_path / "folder"), X), output(merged, X))
    if hasattr(ort, "AdapterFormat"):
        adapted.save_adapter(file := tmp_path / "a.onnx_adapter", tmp_path / "base.onnx")
        assert_close(with_runtime_adapter(tmp_path / "base.onnx", file, {"X": X}), output(merged, X))


def test_merging_leaves_a_tied_layer_alone():
    tied = model("int64[N, 3]", "e = Gather(w, X) t = Transpose(w) h = MatMul(e, t) Y = Flatten(h)", w=W)
    tied.graph.node[0].name, tied.graph.node[2].name = "/embed/Gather", "/head/MatMul"
    for targets in (["head"], ["embed"], ["head", "embed"]):
        adapted = trained(Model(tied).with_lora(targets))
        assert_close(output(adapted.merge_lora(), TOKENS), output(adapted, TOKENS))


def test_the_factor_of_a_gemm_is_undone_by_merging():
    adapted = trained(Model(dense("Gemm<alpha = 0.5>(X, w)")).with_lora())
    assert_close(output(adapted.merge_lora(), X), output(adapted, X))


def test_adapters_survive_other_edits():
    adapted = trained(Model(dense()).with_lora(alpha=4))
    for edited, x in (
        (adapted.astype("float64"), X.astype(np.float64)),
        (adapted.with_head(5), X),
        (adapted.cut(outputs=["t"]), X),
    ):
        assert_close(output(edited.merge_lora(), x), output(edited, x))


def test_only_adapters_train_unless_more_is_named(tmp_path):
    Model(dense()).with_lora().save(tmp_path / "adapted.onnx")
    adapted = Model(tmp_path / "adapted.onnx")
    assert list(OnnxModule(adapted).weights) == list(adapted.weights) == ["w" + A, "w" + B]
    assert list(OnnxModule(adapted, ["*lora*", "v*"]).weights) == ["v", "w" + A, "w" + B]
    assert len(adapted.with_lora("v").weights) == 4
    assert list(adapted.merge_lora().weights) == ["w", "v"]


@pytest.mark.parametrize("with_loss", [False, True])
def test_trainers_match_the_module(with_loss):
    adapted, y = Model(dense()).with_lora(random_state=0), randn(5, 3)
    settings = {
        "learning_rate": ortbridge.LearningRateSGD(0.05, learning_rate="constant"),
        "batch_size": 5,
        "max_iter": 4,
    }
    if with_loss:
        trainer = ortbridge.OrtGradientOptimizer(ortbridge.add_loss_output(adapted), **settings)
    else:
        trainer = ortbridge.OrtGradientForwardBackwardOptimizer(adapted, **settings)
    module = OnnxModule(adapted)
    optimiser = torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(4):
        optimiser.zero_grad()
        squares = (module(torch.tensor(X)) - torch.tensor(y)).square().sum(1).mean()
        (squares if with_loss else squares / 2).backward()
        optimiser.step()
    state = trainer.fit(X, y).get_state()
    assert list(state) == list(module.weights)
    for name, value in state.items():
        assert_close(value, module.weights[name].detach(), 1e-4)


@pytest.mark.parametrize("opset", [9, 18])
def test_dropout_acts_on_the_adapters_input_in_training_only(opset):
    ones = np.ones((200, 32), np.float32)
    adapted = Model(model("float[N, 32]", "Y = MatMul(X, w)", opset, w=W)).with_lora("w", rank=32, dropout=0.25)
    adapted = adapted.with_weights({"w" + A: np.eye(32), "w" + B: np.eye(32, 24)})
    module = OnnxModule(adapted)
    kept = module(torch.tensor(ones)).detach().numpy() - ones @ W
    assert set(np.abs(kept).round(2).ravel()) == {0, np.float32(1.33)} and 0.2 < (kept < 0.5).mean() < 0.3
    for steady in (
        module.eval()(torch.tensor(ones)).detach(),
        output(adapted, ones),
        output(adapted.merge_lora(), ones),
    ):
        assert_close(steady, ones @ W + 1)


def test_a_trainer_drops_only_while_it_fits():
    y, states = randn(5, 3), []
    for dropout in (0, 0.5):
        adapted = Model(dense()).with_lora(dropout=dropout, random_state=0)
        trainer = ortbridge.OrtGradientForwardBackwardOptimizer(adapted, max_iter=2, random_state=0).fit(X, y)
        assert_close(trainer.predict(X), output(trainer.to_model(), X))
        states.append(trainer.get_state()["w" + B])
    assert distance(*states) > 0.1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"targets": "ww"}, ModelError, "no layer 'ww'; did you mean 'w'"),
        ({"targets": []}, InputError, "targets"),
        ({"rank": 0}, InputError, "rank"),
        ({"alpha": float("nan")}, InputError, "alpha"),
        ({"dropout": 1}, InputError, "dropout"),
        ({"random_state": "x"}, InputError, "random_state"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Model(dense()).with_lora(**arguments)


def test_refusals(tmp_path):
    plain, adapted = Model(dense()), Model(dense()).with_lora()
    with pytest.raises(ModelError, match="'w' has an adapter already"):
        adapted.with_lora()
    with pytest.raises(ModelError, match="no adapters to merge"):
        plain.merge_lora()
    with pytest.raises(ModelError, match="no linear layer but the last"):
        Model(FLOAT["used twice"][0]).with_lora()
    with pytest.raises(InputError, match=r"must end in \.onnx_adapter"):
        adapted.save_adapter(tmp_path / "adapter.onnx")
    with pytest.raises(InputError, match="does not exist"):
        adapted.save_adapter(tmp_path / "folder", tmp_path / "nowhere" / "base.onnx")
    assert not list(tmp_path.iterdir())
    adapted.save_adapter(tmp_path / "folder")
    with pytest.raises(ModelError, match=r"does not fit the layer 'w'.*\[32, 8\].*needs \[32, 8\] and \[8, 32\]"):
        Model(FLOAT["used twice"][0]).with_adapter(tmp_path / "folder")
    with pytest.raises(ModelError, match="does not fit: the model has no layer 'w'"):
        packed("").with_adapter(tmp_path / "folder")


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("folder/adapter_config.json", lambda data: data[:20], "damaged adapter_config.json"),
        ("folder/adapter_config.json", lambda data: data.replace(b"lora_alpha", b"x"), "damaged.*lora_alpha"),
        ("folder/adapter_config.json", lambda data: data.replace(b"inference_mode", b"use_dora"), "not plain LoRA"),
        ("folder/adapter_model.safetensors", lambda data: data[:-9], "truncated or damaged"),
        ("folder/adapter_model.safetensors", lambda data: data.replace(b"lora_B", b"lora_C"), "no LoRA factor"),
        ("folder/adapter_model.safetensors", lambda data: data[:-4] + b"\xff" * 4, "not finite"),
        pytest.param("a.onnx_adapter", lambda data: data[:-90], "truncated or damaged", marks=needs_format),
        pytest.param("a.onnx_adapter", lambda data: b"", "is empty", marks=needs_format),
        pytest.param("a.onnx_adapter", lambda data: b"<html>" + data, "neither", marks=needs_format),
    ],
)
def test_a_damaged_adapter_names_the_cause(file, spoil, message, tmp_path):
    path = tmp_path / file.partition("/")[0]
    Model(dense()).with_lora().save_adapter(path)
    (tmp_path / file).write_bytes(spoil((tmp_path / file).read_bytes()))
    with pytest.raises(ModelError, match=message):
        Model(dense()).with_adapter(path)


def square(seed):
    nodes = '["/dense/MatMul"] h = MatMul(X, "dense.weight") Y = Tanh(h)'
    return Model(model("float[N, 32]", nodes, **{"dense.weight": randn(32, 32, seed=seed) / 6}))


@pytest.mark.parametrize("adapted", ["both", "second"])
def test_the_adapters_of_joined_models_stay_with_their_layers(adapted, tmp_path):
    first, second = square(0), square(1)
    head = trained(first.with_lora("dense"), 0.2) if adapted == "both" else first
    tail = trained(second.with_lora("dense"))
    joined, expected = head.then(tail), output(tail, output(head, X))
    merged = joined.merge_lora()
    assert not [name for name in merged.weights if "lora" in name]
    joined.save_adapter(tmp_path / "adapter", base=tmp_path / "base.onnx")
    for result in (merged, first.then(second).with_adapter(tmp_path / "adapter")):
        assert_close(output(result, X), expected)
    assert_close(output(tmp_path / "base.onnx", X), output(first.then(second), X))


@pytest.mark.parametrize("turned", [False, True])
def test_merging_into_a_weight_that_the_graph_rounds_gives_the_error(turned):
    last = "u = Transpose(d) Y = MatMul(X, u)" if turned else "Y = MatMul(X, d)"
    nodes, step = f"q = QuantizeLinear(w, s, z) d = DequantizeLinear(q, s, z) {last}", np.float32(0.01)
    original = model("float[N, 32]", nodes, w=W.T.copy() if turned else W, s=step, z=np.int8(0))
    adapted, eye = trained(Model(original).with_lora("w")), np.eye(32, dtype=np.float32)
    with pytest.warns(UserWarning, match="rounded again") as caught:
        merged = adapted.merge_lora()
    error = np.linalg.norm(output(merged, eye) - output(adapted, eye)) / np.linalg.norm(change(adapted))
    assert f"{error:.0%} of what the adapters changed" in str(caught[0].message)


def test_a_state_dict_of_adapters_does_not_pass_for_one_with_a_trained_head():
    adapted = Model(dense()).with_lora("w")
    with pytest.raises(RuntimeError, match=r'Missing key.*"v"'):
        OnnxModule(adapted, ["*.lora_*", "v"]).load_state_dict(OnnxModule(adapted).state_dict())


def test_a_table_that_is_named_after_the_tied_output_layer_is_not_taken_for_it():
    nodes = '["/embed/Gather"] e = Gather("head.weight", X) ["/head/MatMul"] Y = MatMul(e, val_1)'
    tied = Model(model("int64[N]", nodes, **{"head.weight": W, "val_1": W.T.copy()}))
    assert tied.with_lora("head").weights["head" + A].shape == (24, 8)
    assert tied.with_lora("embed").weights["embed" + A].shape == (32, 8)


@pytest.mark.parametrize("start", ["pissa_niter_4", "astra", "of a later peft"])
def test_a_start_that_may_have_changed_the_base_is_refused(start, tmp_path):
    Model(dense()).with_lora().save_adapter(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": start}))
    with pytest.raises(ModelError, match=f"'{start}', which may change the base"):
        Model(dense()).with_adapter(tmp_path)
