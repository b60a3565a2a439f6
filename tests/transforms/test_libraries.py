"""What the manual says of Captum and Opacus, and files for one row from torch's exporters."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import networks
from ortbridge import Model, OnnxModule
from tests.models import run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def exported(network, example, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), (example,), str(path), input_names=["X"], verbose=False, **options)
    return path


@pytest.fixture
def cnn(tmp_path):
    """A network, its file for one row, and three images."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    x = torch.randn(3, 1, 6, 6)
    return network, exported(network, x[:1], tmp_path / "cnn.onnx", dynamo=False), x


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_resnet_for_one_row_takes_eight(dynamo, tmp_path):
    torch.manual_seed(0)
    network, x = networks.perturb(networks.resnet18(8, 10)), torch.randn(8, 3, 32, 32, requires_grad=True)
    path = exported(network, x[:1].detach(), tmp_path / "resnet.onnx", dynamo=dynamo)
    ours, theirs = ((y, *torch.autograd.grad(y.square().sum(), x)) for y in (OnnxModule(path)(x), network(x)))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    edited = Model(path).with_dynamic_batch().to_proto()
    assert len(edited.graph.node) == len(Model(path).to_proto().graph.node)
    torch.testing.assert_close(torch.tensor(run(edited, {"X": x.detach().numpy()})[0]), theirs[0], rtol=1e-3, atol=1e-3)


def attribution(method, network, x, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    return getattr(pytest.importorskip("captum.attr"), method)(network).attribute(x.clone(), target=0, **options)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((name, {}) for name in ("Saliency", "InputXGradient", "IntegratedGradients")),
        *((name, {}) for name in ("FeatureAblation", "FeaturePermutation", "KernelShap", "ShapleyValueSampling")),
        ("GradientShap", {"baselines": torch.ones(2, 1, 6, 6)}),
        ("Occlusion", {"sliding_window_shapes": (1, 2, 2)}),
    ],
)
def test_captum_methods_that_need_only_outputs_and_gradients_are_right(cnn, method, options):
    network, path, x = cnn
    torch.testing.assert_close(*(attribution(method, f, x, **options) for f in (OnnxModule(path), network)))


@pytest.mark.parametrize("method", ["DeepLift", "LRP", "GuidedBackprop", "Deconvolution"])
def test_captum_methods_that_hook_layers_get_the_plain_gradient(cnn, method):
    network, path, x = cnn
    factor = {"DeepLift": x, "LRP": network(x)[:, :1, None, None]}.get(method, 1)
    expected = attribution("Saliency", network, x, abs=False) * factor
    torch.testing.assert_close(attribution(method, OnnxModule(path), x), expected)


def test_a_captum_layer_method_takes_a_model_that_is_cut_in_two(cnn):
    network, path, x = cnn
    model, method = Model(path), pytest.importorskip("captum.attr").LayerGradCam
    hidden = [model.to_proto().graph.node[1].output[0]]
    halves = nn.Sequential(OnnxModule(model.cut(outputs=hidden)), OnnxModule(model.cut(inputs=hidden)))
    ours, theirs = (method(f, f[layer]).attribute(x, target=0) for f, layer in ((halves, 0), (network, 1)))
    torch.testing.assert_close(ours, theirs)


def test_opacus_gets_each_images_gradient(cnn):
    network, path, x = cnn
    module = OnnxModule(path)
    for wrapped in map(pytest.importorskip("opacus").GradSampleModule, (module, network.train())):
        wrapped(x).square().mean().backward()
    for name, weight in network.named_parameters():
        torch.testing.assert_close(module.weights[name].grad_sample, weight.grad_sample)
