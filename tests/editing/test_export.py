"""export_onnx: the file computes what the network does, at another batch size too."""

import numpy as np
import pytest
import torch
from torch import nn

from ortbridge import Model, OnnxModule, OrtBridgeError, export_onnx
from tests.graph.files import as_ir3, dense
from tests.models import parse, randn, run

from .support import checked_run, operators

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

EXPORTERS = [
    pytest.param({"dynamic_axes": {"x": {0: "rows"}}}, id="torchscript"),
    pytest.param({"dynamic_shapes": ({0: "rows"},)}, id="dynamo", marks=pytest.mark.slow),
]


def assert_exports(network, example, options, path=None):
    model = export_onnx(network, example[:2], path, input_names=["x"], **options)
    expected = network.eval()(example)
    expected = expected if isinstance(expected, tuple) else [expected]
    for got, wanted in zip(checked_run(model, {"x": example.numpy()}), expected, strict=True):
        np.testing.assert_allclose(got, wanted.detach(), atol=1e-5)
    return model


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(4, 3), nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
        self.shared, self.other = OnnxModule(dense(11)), OnnxModule(as_ir3(dense()), outputs=["Y", "p"])

    def forward(self, x):
        h = self.before(x)
        y, product = self.other(X=h)
        return self.after(torch.cat([self.shared(h) - self.shared(-h), y], 1)), product.reshape(-1)


@pytest.mark.parametrize("options", EXPORTERS)
def test_a_trained_network_of_several_modules(options, tmp_path):
    torch.manual_seed(0)
    network, x = Siamese(), torch.randn(5, 4)
    network(x)[0].sum().backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    export_onnx(network, x, **options if "dynamic_shapes" in options else {})
    assert network.training and network.shared.training
    model = assert_exports(network, x, options, tmp_path / "network.onnx")
    assert sum(w.size for w in model.weights.values()) == sum(p.numel() for p in network.parameters())
    assert [path.name for path in tmp_path.iterdir()] == ["network.onnx"]
    assert Model(tmp_path / "network.onnx").to_proto() == model.to_proto()


@pytest.mark.parametrize("options", EXPORTERS)
def test_inputs_that_were_left_out_are_filled_in(options):
    text = """g (int64[N, T] input_ids, int64[N, T] attention_mask, float[N] unread) => (float[N, T, 4] Y) {
        words = Gather(table, input_ids) mask = Cast<to = 1>(attention_mask) column = Unsqueeze<axes = [2]>(mask)
        Y = Mul(words, column)
    }"""
    network = nn.Sequential(OnnxModule(parse(text, 11, table=randn(9, 4))), nn.Linear(4, 2))
    assert_exports(network, torch.arange(9).reshape(3, 3), options | {"opset_version": 18})


@pytest.mark.parametrize("options", EXPORTERS)
def test_sizes_that_depend_on_the_data(options):
    text = """g (float[N, 3] X) => (float[?, 3] Y) {
        s = MatMul(X, w) up = Greater(s, zero) Y = Compress<axis = 0>(X, up)
    }"""
    module = OnnxModule(parse(text, w=np.float32([1, 0, 0]), zero=np.float32(0)))
    x = torch.tensor([[1.0, 2, 3], [2, 3, 4], [-1, 0, 0], [5, 5, 5]])
    assert_exports(nn.Sequential(module, nn.Linear(3, 2)), x, options)


def test_a_float16_file_is_exported_in_the_type_that_it_computes_in():
    module = OnnxModule(Model(dense()).astype("float16")).float()
    module.weights["W"].data += 1e-4
    assert_exports(module, torch.randn(5, 3), {"dynamic_axes": {"x": {0: "rows"}}})


def test_a_file_for_one_row_takes_any_number():
    text = "g (float[1, 2, 2] X) => (float[1, 3] Y) { flat = Reshape(X, shape) Y = MatMul(flat, W) }"
    network = nn.Sequential(OnnxModule(parse(text, shape=[1, -1], W=randn(4, 3))), nn.Tanh())
    assert_exports(network, torch.randn(5, 2, 2), {"dynamic_axes": {"x": {0: "rows"}}})


def test_a_subclass_keeps_its_own_forward():
    class Doubled(OnnxModule):
        def forward(self, x):
            return 2 * super().forward(x)

    assert_exports(Doubled(dense()), torch.randn(5, 3), {"dynamic_axes": {"x": {0: "rows"}}})


def test_a_network_without_modules():
    layer, x = nn.Linear(3, 2), randn(4, 3)
    model = export_onnx(layer, torch.tensor(x), input_names=["x"])
    assert operators(model) == ["Gemm"]
    np.testing.assert_allclose(run(model.to_proto(), {"x": x})[0], layer(torch.tensor(x)).detach(), atol=1e-6)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torchs_own_export_points_here(dynamo, tmp_path):
    with pytest.raises((OrtBridgeError, torch.onnx.OnnxExporterError), match=r"ortbridge\.export_onnx"):
        torch.onnx.export(Siamese().eval(), (torch.randn(2, 4),), tmp_path / "network.onnx", dynamo=dynamo)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", EXPORTERS)
def test_a_file_for_training_is_exported_for_evaluation_also_when_registered_twice(options):
    text = """g (float[N, 3] X) => (float[N, 3] Y) {
        n, next_mean, next_var = BatchNormalization<training_mode = 1>(X, scale, bias, mean, var)
        Y = Dropout(n, rate, yes) }"""
    stored = {"scale": randn(3), "bias": randn(3, seed=1), "mean": randn(3, seed=2), "var": np.exp(randn(3))}
    module, x = OnnxModule(parse(text, rate=np.float32(0.5), yes=True, **stored)), torch.tensor(randn(5, 3))
    network = nn.Sequential(module, module)
    model = assert_exports(network, x, options)
    # A session that optimises takes every Dropout out.
    np.testing.assert_allclose(run(model.to_proto(), {"x": x.numpy()})[0], network(x).detach(), atol=1e-5)
