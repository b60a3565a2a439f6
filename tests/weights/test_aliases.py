"""Layer paths for unnamed weights, and the weights of torch's two exporters."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ortbridge
from ortbridge._model.aliases import aliases
from ortbridge._model.source import Source
from ortbridge._model.weights import select_weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(40, 40, bias=False), nn.ReLU(), nn.Linear(40, 40))
        self.noise_strength = nn.Parameter(torch.tensor(0.3))

    def forward(self, x, noise):
        return 0.17 * self.mix(x) + self.noise_strength * noise


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.blocks[1].noise_strength.data += 0.1
        taps = torch.tensor([1.0, 2.0, 1.0])
        self.register_buffer("blur", (taps[:, None] * taps / 16).expand(2, 1, 3, 3).clone())

    def forward(self, x, noise):
        for block in self.blocks:
            x = block(x, noise)
        return nn.functional.conv2d(x, self.blur, padding=1, groups=2)


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["script", "dynamo"])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    network, path = Generator().eval(), tmp_path_factory.mktemp("export") / "generator.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.ones(1, 2, 3, 40), torch.ones(1, 1, 3, 40)), path, dynamo=request.param)
    return network, path


def test_every_parameter_is_found_under_its_own_name(exported):
    network, path = exported
    weights, paths = ortbridge.trainable_weights(path), aliases(Source.load(path))
    assert len(weights) == len(list(network.parameters())) and len(paths) == 4
    for name, parameter in network.named_parameters():
        np.testing.assert_array_equal(weights[paths.get(name, name)].T, parameter.detach())


def test_names_and_patterns_match_aliases(exported):
    source = Source.load(exported[1])
    paths = aliases(source)
    matrices = [paths[f"blocks.1.mix.{index}.weight"] for index in (0, 2)]
    assert set(select_weights(source, "blocks.1.mix.*")) == {*matrices, "blocks.1.mix.2.bias"}
    assert select_weights(source, "blocks.1.mix.0.weight") == matrices[:1]
    with pytest.raises(ortbridge.ModelError, match=r"did you mean 'blocks\.1\.mix\.0\.weight'"):
        select_weights(source, "blocks.1.mix.0.wieght")


def test_without_node_names_the_bias_tells_the_layer(exported):
    model = onnx.load(exported[1])
    for node in model.graph.node:
        node.ClearField("name")
        node.ClearField("metadata_props")
    assert list(aliases(Source.load(model))) == ["blocks.0.mix.2.weight", "blocks.1.mix.2.weight"]


@pytest.mark.slow
def test_a_pattern_selects_a_whole_layer_of_minilm():
    hub = pytest.importorskip("huggingface_hub")
    source = Source.load(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert len(select_weights(source, "encoder.layer.5.*")) == 16
