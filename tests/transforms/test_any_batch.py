"""Files with a fixed batch size, given other numbers of rows. The reference is the file, run on a stock session."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from ortbridge import (
    InputError,
    LearningRateAdam,
    Model,
    ModelError,
    NegLogLearningLoss,
    OnnxModule,
    TorchOrtFactory,
    gradient_model,
)
from ortbridge import OrtGradientForwardBackwardOptimizer as Trainer
from tests.models import parse, randn, session

from .checks import assert_same, operators


def ints(*items):
    return np.array(items, np.int64)


def cnn(shape, rows=1, opset=18):
    text = f"""g (float[{rows},1,8,8] X) => (float[{rows},3] Y) {{
        c = Conv<pads=[1,1,1,1]>(X, K)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        f = Reshape(p, S)  Y = MatMul(f, W) }}"""
    return parse(text, opset, K=randn(2, 1, 3, 3), S=ints(*shape), W=randn(32, 3))


def lstm(rows):
    text = f"""g (float[{rows},5,2] X) => (float[{rows},3] Y) {{
        t = Transpose<perm=[1,0,2]>(X)  all, h = LSTM<hidden_size=3>(t, W, R, "", "", H)  Y = Reshape(h, S) }}"""
    return parse(text, W=randn(1, 12, 2), R=randn(1, 12, 3), H=np.zeros((1, rows, 3), "f"), S=ints(rows, 3))


def attention(rows):
    text = f"""g (float[{rows},3,4] X) => (float[{rows},3,4] Y) {{
        t = Transpose<perm=[1,0,2]>(X)  p = MatMul(t, W)  s = Reshape(p, A)  q = Transpose<perm=[1,0,2]>(s)
        k = Transpose<perm=[1,2,0]>(s)  e = MatMul(q, k)  a = Softmax(e)  m = MatMul(a, q)
        u = Transpose<perm=[1,0,2]>(m)  r = Reshape(u, B)  Y = Transpose<perm=[1,0,2]>(r) }}"""
    return parse(text, W=randn(4, 4), A=ints(3, 2 * rows, 2), B=ints(3, rows, 4))


def one_row(body, **stored):
    return parse(f"g (float[1,4] X) => (float[1,K] Y) {{ {body} }}", **{"W": randn(4, 2), **stored})


ZERO = np.float32(0)
MODELS = {
    "constant shape": cnn([1, 32], opset=11),
    "open columns": cnn([1, -1]),
    "open rows": cnn([-1, 32]),
    "four rows": cnn([4, 32], rows=4),
    "lstm": lstm(1),
    "lstm of two rows": lstm(2),
    "attention": attention(1),
    "attention of two rows": attention(2),
    "norm of everything": one_row("n = ReduceL2(X)  c = Div(X, n)  Y = MatMul(c, W)"),
    "squeezed": one_row("s = Squeeze(X)  m = MatMul(s, W)  Y = Unsqueeze(m, A)", A=ints(0)),
    "token in front": one_row("c = Concat<axis=1>(T, X)  Y = MatMul(c, W)", T=randn(1, 2), W=randn(6, 2)),
    "branch by the data": one_row(
        """s = ReduceSum<keepdims=0>(X)  up = Greater(s, Z)
        Y = If(up) <then_branch = a () => (y) { y = MatMul(X, W) },
                    else_branch = b () => (z) { e = Exp(X)  z = MatMul(e, W) }>""",
        Z=ZERO,
    ),
    "selection by the data": one_row(
        """h = MatMul(X, W)  f = Reshape(h, F)  keep = Greater(f, Z)  c = Compress(f, keep)  e = Exp(c)
        s = ReduceSum(e)  Y = Mul(h, s)""",
        F=ints(-1),
        Z=ZERO,
    ),
}
every_model = pytest.mark.parametrize("name", MODELS)


def rows_for(model, count):
    return randn(count, *(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]))


def row_by_row(model, *arrays, output=0):
    """Each row alone, repeated to the file's batch size; so are the gradients that arrive, but as zeros."""
    plain, size = session(model), model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    feeds = (
        {
            item.name: np.stack([array[row] * (k == 0 or index == 0) for k in range(size)])
            for index, (item, array) in enumerate(zip(plain.get_inputs(), arrays, strict=True))
        }
        for row in range(len(arrays[0]))
    )
    return np.stack([plain.run(None, feed)[output][: 1 if output < 2 else None] for feed in feeds])


@every_model
def test_each_row_gets_what_the_file_gives_it(name):
    model = MODELS[name]
    module, derived = OnnxModule(model, ["W"]), gradient_model(model, ["X", "W"])
    for count in (4, 3, 7, 1):  # the later ones share the graph for any size
        array = rows_for(model, count)
        x = torch.tensor(array, requires_grad=True)
        y = module(x)
        seed = randn(*y.shape, seed=1)
        gradients = torch.autograd.grad(y, [x, module.weights["W"]], torch.tensor(seed))
        assert_same(y.detach().numpy(), row_by_row(model, array)[:, 0])
        assert_same(gradients[0].numpy(), row_by_row(derived, array, seed, output=1)[:, 0])
        assert_same(gradients[1].numpy(), row_by_row(derived, array, seed, output=2).sum(0))
    assert module.to_onnx().graph.input == model.graph.input


@pytest.mark.parametrize("name", ["constant shape", "four rows", "norm of everything", "branch by the data"])
def test_a_trainer_takes_any_batch_size_and_predicts_what_its_file_does(name):
    model = MODELS[name]
    X = rows_for(model, 43)
    y = -row_by_row(model, X)[:, 0]
    trainer = Trainer(model, batch_size=10, learning_rate=LearningRateAdam(0.05), max_iter=10, random_state=0).fit(X, y)
    assert trainer.train_losses_[-1] < trainer.train_losses_[0] / 2
    assert trainer.get_trained_onnx().graph.input == model.graph.input
    assert_same(trainer.predict(X), row_by_row(trainer.get_trained_onnx(), X)[:, 0])


@every_model
def test_with_dynamic_batch(name):
    model = MODELS[name]
    edited = Model(model).with_dynamic_batch()
    onnx.checker.check_model(edited.to_proto(), full_check=True)
    assert edited.weights.keys() == Model(model).weights.keys()
    for count in (1, 5):
        array = rows_for(model, count)
        assert_same(session(edited.to_proto()).run(None, {"X": array})[0], row_by_row(model, array)[:, 0])


@pytest.mark.parametrize("name", ["constant shape", "open columns", "open rows", "four rows"])
def test_with_dynamic_batch_keeps_the_nodes_where_it_can(name):
    model, edited = MODELS[name], Model(MODELS[name]).with_dynamic_batch().to_proto()
    assert (operators(edited), edited.opset_import) == (operators(model), model.opset_import)
    assert edited.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_the_function_takes_any_rows_also_under_torchs_transforms():
    model = MODELS["constant shape"]
    function, x = TorchOrtFactory(model, []).create_class().apply, torch.tensor(rows_for(model, 6))
    assert_same(function(x).numpy(), row_by_row(model, x.numpy())[:, 0])
    torch.testing.assert_close(torch.func.vmap(function)(x.unflatten(0, (2, 3))).flatten(0, 1), function(x))
    torch.testing.assert_close(torch.func.jacfwd(function)(x[:2]), torch.func.jacrev(function)(x[:2]))


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("[centre] m = ReduceMean(X, A)  Y = Sub(X, m)", r"'centre' \(ReduceMean\) mixes"),
        ("[across] Y = Softmax<axis=0>(X)", r"'across' \(Softmax\) mixes"),
        ("[by_position] Y = Add(X, T)", r"'by_position' \(Add\) may mix"),
    ],
)
def test_rows_that_mix_are_refused(body, culprit):
    model = parse(f"g (float[2,3] X) => (float[2,3] Y) {{ {body} }}", A=ints(0), T=randn(2, 3))
    module = OnnxModule(model, [])
    assert module(torch.ones(2, 3)).shape == (2, 3)
    with pytest.raises(InputError, match=rf"'X' must have shape \[2, 3\].*{culprit}"):
        module(torch.ones(4, 3))
    with pytest.raises(ModelError, match=culprit):
        Model(model).with_dynamic_batch()


def test_where_the_rows_of_an_output_go():
    text = "g (float[{0},3] X) => (T, S) {{ T = Transpose(X)  s = ReduceSum(X, A)  S = Squeeze(s) }}"
    x = torch.tensor(randn(5, 3))
    for size, transposed in ((1, x[:, :, None]), (2, x.T)):
        torch.testing.assert_close(OnnxModule(parse(text.format(size), A=ints(1)))(x), (transposed, x.sum(1)))


def test_an_input_of_one_row_is_shared_and_others_must_agree():
    module = OnnxModule(parse("g (float[1,3] X, float[1,3] Z) => (float[1,3] Y) { Y = Mul(X, Z) }"))
    x = torch.tensor(randn(4, 3))
    torch.testing.assert_close(module(x, x[:1]), x * x[:1])
    with pytest.raises(InputError, match="'X' has 4, 'Z' has 2"):
        module(x, x[:2])
    with pytest.raises(InputError, match=r"'X' must have shape \[\?, 3\]"):
        module(x[:, :2], x)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("in_file", [False, True])
def test_batch_statistics_are_over_all_rows(size, in_file):
    node = "Y, m, v = BatchNormalization<training_mode=1>" if in_file else "Y = BatchNormalization"
    stored = {"S": np.ones(2, "f"), "B": np.zeros(2, "f"), "M": np.zeros(2, "f"), "V": np.ones(2, "f")}
    model = parse(f"g (float[{size},2,3] X) => (float[{size},2,3] Y) {{ {node}(X, S, B, M, V) }}", **stored)
    module, reference = OnnxModule(model, batch_norm="file" if in_file else "train"), torch.nn.BatchNorm1d(2)
    for count, is_training in ((8, True), (6, True), (7, True), (5, False)):
        x = torch.tensor(randn(count, 2, 3), requires_grad=True)
        ours, theirs = (network.train(is_training)(x) for network in (module, reference))
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (ours, theirs)))
    torch.testing.assert_close(module.state_dict()["V"], reference.running_var)


def test_statistics_reach_their_own_buffers_whatever_the_order_of_batching():
    body = """keep = Greater(X, Z)  f = Reshape(keep, F)  c = Compress(X, f)
        s = ReduceSum(c)  z = Mul(s, Z)  x = Add(X, z)
        a = BatchNormalization(x, S, B, M1, V1)  n = Neg(X)  b = BatchNormalization(n, S, B, M2, V2)  Y = Add(a, b)"""
    stored = {name: np.full(2, name[0] in "SV", "f") for name in ("S", "B", "M1", "V1", "M2", "V2")}
    model = parse(f"g (float[1,2] X) => (float[1,2] Y) {{ {body} }}", Z=ZERO, F=ints(-1), **stored)
    module, x = OnnxModule(model, batch_norm="train"), torch.tensor(randn(4, 2))
    module(x)
    torch.testing.assert_close([module.state_dict()[name] for name in ("M1", "M2")], [x.mean(0) / 10, -x.mean(0) / 10])


def test_a_quantised_file_and_no_rows():
    body = "q = QuantizeLinear(X, S)  d = DequantizeLinear(q, S)  Y = MatMul(d, W)"
    model, x = one_row(body, S=np.float32(0.1)), randn(3, 4)
    module = OnnxModule(model)
    assert_same(module(torch.tensor(x)).detach().numpy(), row_by_row(model, x)[:, 0])
    assert module(torch.ones(0, 4)).shape == (0, 2)


def test_the_modules_own_loss_and_another_precision():
    model, labels = MODELS["open columns"], torch.tensor([2, 0, 1, 1])
    x = torch.tensor(rows_for(model, 4))
    expected = torch.tensor(row_by_row(model, x.numpy())[:, 0])
    found = OnnxModule(model, loss=NegLogLearningLoss())(x, labels=labels)
    torch.testing.assert_close(found["loss"], torch.nn.functional.cross_entropy(expected, labels))
    torch.testing.assert_close(OnnxModule(model).half()(x.half()).float(), expected, rtol=0, atol=0.1)


def test_each_row_has_its_own_dropout_mask():
    module = OnnxModule(parse("g (float[1,64] X) => (float[1,64] Y) { Y = Dropout(X) }"), dropout="train")
    x = torch.ones(3, 64, requires_grad=True)
    y = module(x)
    assert len(y.unique(dim=0)) == 3
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(module.eval()(x), x)


LINKS = {
    "Y = Identity(z)": lambda z, y: F.cross_entropy(z, y.argmax(1)),
    "Y = Softmax(z)": lambda z, y: F.cross_entropy(z, y.argmax(1)),
    "Y = LogSoftmax(z)": lambda z, y: F.cross_entropy(z, y.argmax(1)),
    "Y = Sigmoid(z)": lambda z, y: F.binary_cross_entropy_with_logits(z, y, reduction="sum") / len(z),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("size", [1, 4])
def test_a_classifier_is_read_alike_at_any_number_of_rows(size, link):
    model = parse(f"g (float[{size},2] X) => (float[{size},3] Y) {{ z = MatMul(X, W) {link} }}", W=3 * randn(2, 3))
    module = OnnxModule(model, loss="log")
    for count in (6, 4, 3, 8):
        x, y = torch.tensor(randn(count, 2)), torch.eye(3)[torch.arange(count) % 3]
        expected, labels = LINKS[link](x @ module.W, y), y if "Sigmoid" in link else y.argmax(1)
        torch.testing.assert_close(module(x, labels=labels)["loss"], expected)
        trainer = Trainer(model, learning_loss="log", batch_size=count, max_iter=1).fit(x.numpy(), labels.numpy())
        np.testing.assert_allclose(trainer.train_losses_[0], expected.item(), rtol=1e-4)


def test_with_dynamic_batch_refuses_to_lose_running_statistics():
    text = """g (float[1,2,3] X) => (float[1,2,3] Y) {
        [norm] Y, m, v = BatchNormalization<training_mode=1>(X, scale, bias, mean, var) }"""
    stored = {name: np.exp(randn(2, seed=k)) for k, name in enumerate(["scale", "bias", "mean", "var"])}
    with pytest.raises(ModelError, match=r"'norm' \(BatchNormalization\) is in training mode"):
        Model(parse(text, **stored)).with_dynamic_batch()


def test_with_dynamic_batch_keeps_the_layer_paths_in_the_metadata():
    text = "g (float[1,2] X) => (float[3] Y) { [node] h = MatMul(X, val_1) Y = Squeeze(h, A) }"
    model = parse(text, ir_version=10, val_1=randn(2, 3), A=ints(0))
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'blocks.0', 'linear']")
    assert Model(model).with_dynamic_batch().aliases == {"blocks.0.weight": "val_1"}
