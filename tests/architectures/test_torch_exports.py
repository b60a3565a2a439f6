"""Real architectures from each of torch's exporters, against the torch module they came from."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from benchmarks.agreement import difference, pass_result
from benchmarks.networks import conv_norm, perturb
from ortbridge import OnnxModule
from tests.models import run

from .networks import ARCHITECTURES, export

pytestmark = pytest.mark.slow

EXPORTERS = ["torchscript", "dynamo"]
EXPORT_BATCH = 2


def outcome(network, *inputs):
    """The output and every gradient."""
    output = network(*inputs)
    network.zero_grad()
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)))
    pairs = [(weight.numpy(force=True), weight.grad.numpy()) for weight in network.parameters()]
    return pass_result(output.numpy(force=True), pairs)


def adam_losses(network, x, target):
    optimiser = torch.optim.Adam(network.parameters(), 3e-4)
    losses = []
    for _ in range(10):
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(network(x), target)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return np.array(losses)


def assert_file_computes_the_same(module, x, path):
    module.to_onnx(path)
    np.testing.assert_allclose(run(path, {"X": x.numpy()}, optimise=True)[0], module(x).detach(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_training_and_export_match_torch(name, exporter, tmp_path):
    torch.manual_seed(0)
    make, sample = ARCHITECTURES[name]
    network = perturb(make()).eval()
    module = OnnxModule(export(network, sample(EXPORT_BATCH), tmp_path / "in.onnx", exporter, fold=False))

    # The first shapes get graphs of their own, and the later ones share the general graph.
    for batch in (3, 5, 4, 1):
        x = sample(batch)
        distance, where = difference(outcome(module, x), outcome(network, x))
        assert distance < 2e-3, f"batch {batch}, {where}"

    x = sample(3)
    target = torch.randn_like(network(x))
    expected = adam_losses(copy.deepcopy(network), x, target)
    assert expected[-1] < expected[0]
    # The fall is compared, because the losses themselves would be close with no training at all.
    np.testing.assert_allclose(adam_losses(module, x, target), expected, rtol=0, atol=5e-3 * np.ptp(expected))
    assert_file_computes_the_same(module, sample(4), tmp_path / "out.onnx")


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_fresh_network_exported_with_default_folding_trains(name, exporter, tmp_path):
    torch.manual_seed(0)
    make, sample = ARCHITECTURES[name]
    network = make().eval()
    module = OnnxModule(export(network, sample(EXPORT_BATCH), tmp_path / "in.onnx", exporter, fold=True))

    x = sample(3)
    torch.testing.assert_close(module(x), network(x), rtol=1e-3, atol=1e-4)
    if x.is_floating_point():
        direction = torch.randn_like(network(x))
        ours, theirs = (torch.autograd.grad(f(x.requires_grad_()), x, direction)[0] for f in (module, network))
        assert (ours - theirs).norm() < 2e-3 * theirs.norm()

    losses = adam_losses(module, x.detach(), torch.randn_like(network(x)))
    assert losses[-1] < losses[0]
    assert_file_computes_the_same(module, sample(4), tmp_path / "out.onnx")


def stored_operands(model, op_type):
    """The names and values of the initializers behind the first such node's later inputs."""
    sources = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "Identity"}
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    node = next(node for node in model.graph.node if node.op_type == op_type)
    names = [sources.get(name, name) for name in node.input[1:]]
    return names, [values[name] for name in names]


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_training_a_scale_leaves_the_variance_merged_with_it_unchanged(exporter, tmp_path):
    torch.manual_seed(0)
    # The ReLU keeps the exporter from folding the normalisation into the convolution.
    convolution, normalisation = conv_norm(3, 4, 3)
    network = nn.Sequential(convolution, nn.ReLU(), normalisation).eval()
    x, target = torch.randn(3, 3, 6, 6), torch.randn(3, 4, 6, 6)
    path = export(network, x[:EXPORT_BATCH], tmp_path / "in.onnx", exporter, fold=True)
    (scale, _, _, variance), _ = stored_operands(onnx.load(path), "BatchNormalization")
    assert scale == variance, "the exporter no longer merges them, so this tests nothing"

    module = OnnxModule(path)
    np.testing.assert_allclose(adam_losses(module, x, target), adam_losses(network, x, target), rtol=1e-5)

    _, (scale, bias, mean, variance) = stored_operands(module.to_onnx(), "BatchNormalization")
    assert (scale != 1).all()
    np.testing.assert_allclose(scale, normalisation.weight.detach(), rtol=1e-5)
    np.testing.assert_allclose(bias, normalisation.bias.detach(), atol=1e-6)
    np.testing.assert_array_equal(mean, 0)
    np.testing.assert_array_equal(variance, 1)
    assert_file_computes_the_same(module, x, tmp_path / "out.onnx")
