import copy
import io
import pickle
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ortbridge import InputError, ModelError, OnnxModule, onnx_rename_names
from ortbridge._bridge.stored_form import state_key
from tests.models import parse, randn, run

from .test_function import gradients, leaf, mlp, torch_mlp

FIXTURES = Path(__file__).parent / "fixtures"


def assert_is_the_mlp(module, call=None, rows=5):
    x, weights = leaf(rows, 3), list(module.parameters())
    y, expected = (module if call is None else call)(x), torch_mlp(x, *weights)
    assert_close(y, expected)
    wanted = [x, *(w for w in weights if w.requires_grad)]
    assert_close(gradients(y, wanted), gradients(expected, wanted))


def backward_operators(y):
    runner, _ = y.grad_fn.plan.backward(())
    return {origin.node for origin in runner._runner.session.origins.values()}


def test_train_and_export(tmp_path):
    source = mlp()
    module, x = OnnxModule(source), torch.tensor(randn(8, 3))
    optimiser, losses = torch.optim.Adam(module.parameters(), 0.05), []
    for _ in range(20):
        optimiser.zero_grad()
        for half in x.chunk(2):
            (loss := module(half).square().mean()).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    trained = module.to_onnx(tmp_path / "trained.onnx")
    assert onnx.load(tmp_path / "trained.onnx") == trained
    assert trained.graph.node == source.graph.node
    assert source == mlp()
    assert_close(run(tmp_path / "trained.onnx", {"x": x.numpy()})[0], module(x).detach().numpy())


def test_freezing_removes_work():
    x = torch.tensor(randn(5, 3))
    module = OnnxModule(mlp())
    assert "MatMul_a" in backward_operators(module(x))
    module.weights["w"].requires_grad_(False)
    module.weights["bias"].requires_grad_(False)
    for frozen in (module, OnnxModule(mlp(), ["v*"])):
        assert backward_operators(frozen(x)) == {"MatMul_c", "Sigmoid_y"}
        assert list(frozen.state_dict()) == ["w", "bias", "v"]
    assert_is_the_mlp(OnnxModule(mlp(), []))


def test_an_edit_through_data_is_seen():
    module = OnnxModule(mlp(), [])
    assert_is_the_mlp(module)
    module.weights["w"].data.mul_(2)
    module.weights["v"].data = torch.tensor(randn(2, 4)).T
    assert_is_the_mlp(module)


@pytest.mark.parametrize("name", ["dense/MatMul/ReadVariableOp:0", "a.b%2E", "training", "weights", "_source", "é w"])
def test_any_name_can_be_a_weight(name):
    module = OnnxModule(onnx_rename_names(mlp(), {"w": name}))
    assert_is_the_mlp(module)
    assert [unquote(key) for key in module.state_dict()] == list(module.weights) == [name, "bias", "v"]
    assert module.to_onnx().graph.initializer[0].name == name


def test_no_key_hides_an_attribute():
    module = OnnxModule(mlp())
    assert {name for name in dir(module) if state_key(name) == name} - set(vars(OnnxModule)) == {"w", "bias", "v"}


def test_inputs_by_name_and_inner_outputs():
    module = OnnxModule(
        parse("g (float[N] a, float[N] right) => (float[N] y) { d = Sub(a, right)  y = Abs(d) }"), outputs=["d", "y"]
    )
    a, b = torch.tensor([1.0]), torch.tensor([3.0])
    assert_close(module(a, right=b), (a - b, b - a))
    for inputs, by_name, message in [
        ((a,), {}, "missing input"),
        ((a, b, b), {}, "takes 2 input"),
        ((a,), {"a": a}, "both by position and by name"),
        ((a,), {"rihgt": a}, "did you mean 'right'"),
    ]:
        with pytest.raises(InputError, match=message):
            module(*inputs, **by_name)


def test_repr():
    text = repr(OnnxModule(mlp(), ["v"]))
    assert "x: float32[?, 3]" in text
    assert "y: float32[?, 2]" in text
    assert "24 in 3 tensors, 8 trainable" in text


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_copies_are_whole_and_independent(duplicate):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    model = parse("g (float[N, 30] x) => (float[N, 30] y) { y = Gemm(x, w, b) }", w=randn(30, 30), b=randn(30))
    module, x = OnnxModule(model, ["w"], sess_options=options).eval(), torch.tensor(randn(2, 30))
    module.weights["w"].data.add_(1)
    before = module(x)
    twin = duplicate(module)
    module.weights["w"].data.zero_()
    assert_close(twin(x), before)
    assert_close(run(twin.to_onnx(), {"x": x.numpy()})[0], before.detach().numpy())
    assert [p.requires_grad for p in twin.parameters()] == [True, False]
    assert not twin.training
    assert twin._settings.sess_options.intra_op_num_threads == 1


def test_format_1_still_opens():
    module = pickle.loads((FIXTURES / "module_v1.pickle").read_bytes())
    assert_is_the_mlp(module)
    fresh = OnnxModule(onnx_rename_names(mlp(), {"w": "layer.w", "v": "training"}))
    fresh.load_state_dict(torch.load(FIXTURES / "state_dict_v1.pt"))
    assert_close(fresh.weights["layer.w"], module.weights["layer.w"])
    assert_close(module.weights["layer.w"], torch.tensor(randn(3, 4)) + 1)


def test_a_newer_format_is_refused():
    state = OnnxModule(mlp()).__getstate__()
    state["ortbridge"]["version"] += 1
    with pytest.raises(ModelError, match="newer ortbridge"):
        OnnxModule.__new__(OnnxModule).__setstate__(state)


def test_state_dicts_move_between_choices_of_weights():
    model = parse(
        "g (float[N, 3] x) => (float[N, 3] y) { a = Mul(x, w)  y = Mul(a, factor) }", w=randn(3), factor=np.float32(2)
    )
    wide, default, x = OnnxModule(model, ["factor"]), OnnxModule(model), torch.ones(1, 3)
    wide.load_state_dict(default.state_dict())
    wide.weights["factor"].data.fill_(5)
    default(x)
    default.load_state_dict(wide.state_dict())
    assert_close(default(x), 5 * torch.tensor(randn(3))[None])
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"w".*Unexpected.*"other"'):
        default.load_state_dict({"other": x})


def test_functional_call():
    module, x = OnnxModule(mlp()), leaf(5, 3)
    others = {name: leaf(*weight.shape, seed=3) for name, weight in module.named_parameters()}
    y, expected = torch.func.functional_call(module, others, x), torch_mlp(x, *others.values())
    assert_close(gradients(y, list(others.values())), gradients(expected, list(others.values())))
    found = torch.func.grad(lambda p: torch.func.functional_call(module, p, x).sum())(others)
    assert_close(found, torch.func.grad(lambda p: torch_mlp(x, *p.values()).sum())(others))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    module = OnnxModule(mlp())
    for rows in [1, 2, 3, 3, 3, 3, 3, 3]:  # the last shape turns hot between a call and its repetition
        x = leaf(rows, 3)
        checkpoint(module, x, use_reentrant=reentrant).square().sum().backward()
        assert_close(x.grad, gradients(torch_mlp(x, *module.parameters()), x)[0])
        module(x) if rows == 2 else None


@pytest.mark.slow
def test_inside_a_compiled_model():
    module = OnnxModule(mlp())
    compiled = torch.compile(lambda x: module(x * 1.0) + 0.0, backend="aot_eager")
    for rows in (5, 3, 2):
        assert_is_the_mlp(module, compiled, rows)
    assert_is_the_mlp(module, torch.compile(module, backend="aot_eager"))


def normalised(training_mode=False, opset=18):
    outputs, attribute = ("y, m2, v2", ", training_mode = 1") if training_mode else ("y", "")
    return parse(
        f"""g (float[N, 2, 5] x) => (float[N, 3, 4] y) {{
            c = Conv(x, w)
            {outputs} = BatchNormalization <momentum = 0.8{attribute}> (c, scale, bias, mean, var) }}""",
        opset=opset,
        w=randn(3, 2, 2),
        scale=randn(3),
        bias=randn(3, seed=1),
        mean=randn(3, seed=2),
        var=np.full(3, 2, np.float32),
    )


@pytest.mark.parametrize(("exported_training", "option"), [(False, "file"), (False, "train"), (True, "file")])
def test_batch_norm_follows_torch(exported_training, option):
    module = OnnxModule(normalised(exported_training), batch_norm=option)
    assert [name for name, _ in module.named_buffers()] == ["mean", "var"]
    mean, var = (buffer.clone() for buffer in module.buffers())
    for training in (True, True, False):
        x, (w, scale, bias) = leaf(4, 2, 5) + 5, module.train(training).parameters()
        y = module(x) + module(x + 1)
        in_batch = training and (exported_training or option == "train")
        expected = sum(
            nn.functional.batch_norm(torch.conv1d(z, w), mean, var, scale, bias, in_batch, 0.2) for z in (x, x + 1)
        )
        assert_close(y, expected, rtol=1e-4, atol=1e-4)
        assert_close(gradients(y, [x, w, scale]), gradients(expected, [x, w, scale]), rtol=1e-3, atol=1e-3)
        assert_close(list(module.buffers()), [mean, var])
    assert_close(onnx.numpy_helper.to_array(module.to_onnx().graph.initializer[3]).copy(), mean.numpy())


def dropping(training=""):
    return parse(
        f"""g (float[N, 200] x) => (float[N, 200] y, float[N, 200] z) <float ratio = {{0.25}}, bool on = {{1}}> {{
            y = Dropout(x, ratio{training})  z = Dropout(x, ratio{training}) }}"""
    )


@pytest.mark.parametrize(
    "module", [lambda: OnnxModule(dropping(), dropout="train"), lambda: OnnxModule(dropping(", on"))]
)
def test_dropout_follows_torchs_seed(module):
    module, x = module(), torch.ones(100, 200, requires_grad=True)
    torch.manual_seed(0)
    (y, z), (later, _) = module(x), module(x)
    assert_close(y.unique(), torch.tensor([0, 4 / 3]))
    kept = torch.stack([mask.flatten() for mask in (y, z, later, y.roll(1, 0), y.roll(1, 1))]).detach().sign()
    assert (kept.mean(1) - 0.75).abs().max() < 0.015
    assert (kept.corrcoef() - torch.eye(5)).abs().max() < 0.03
    assert_close(torch.autograd.grad(y.sum(), x, create_graph=True)[0], y)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert 130 < sum(module(x[:1])[0][0, 0].item() > 0 for _ in range(200)) < 170
    torch.manual_seed(0)
    assert torch.equal(module(x)[0], y)
    assert_close(module.eval()(x), (x, x))


def test_dropout_is_off_unless_asked_for():
    x = torch.ones(2, 200)
    assert_close(OnnxModule(dropping()).train()(x), (x, x))
    module = OnnxModule(dropping(), dropout="train")
    module(x)
    assert module.to_onnx() == dropping()
    with pytest.raises(InputError, match="dropout must be"):
        OnnxModule(dropping(), dropout=True)


def test_a_cnns_gradient_penalty():
    module = OnnxModule(normalised())
    x, (w, scale, bias), (mean, var) = leaf(4, 2, 5), module.parameters(), module.buffers()

    def penalty_gradients(y):
        (slope,) = torch.autograd.grad(y.tanh().sum(), x, create_graph=True)
        return torch.autograd.grad((slope.norm(dim=(1, 2)) - 1).square().mean(), [w, scale, bias])

    expected = nn.functional.batch_norm(torch.conv1d(x, w), mean, var, scale, bias)
    assert_close(penalty_gradients(module(x)), penalty_gradients(expected), rtol=1e-4, atol=1e-4)


def test_a_module_that_holds_its_own_forward_as_accelerate_leaves_it_can_be_loaded():
    module, x = OnnxModule(parse("g (float[N] X) => (float[N] Y) { Y = Neg(X) }")), torch.ones(2)
    module.forward = module.forward
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(x), -x)
