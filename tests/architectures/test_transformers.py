"""Small random models from transformers, against the torch modules they were exported from."""

import warnings

import numpy as np
import pytest
import torch

from benchmarks.agreement import difference
from benchmarks.networks import perturb
from ortbridge import OnnxModule
from tests.models import run

from .test_torch_exports import outcome

pytestmark = pytest.mark.slow

WORDS = 37
ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(1, WORDS, mask.shape), "attention_mask": mask}


def translation(batch, length):
    return text(batch, length) | {"decoder_input_ids": torch.randint(1, WORDS, (batch, length - 1))}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


MODELS = {
    "LlamaForCausalLM": (text, {**ENCODER, "num_key_value_heads": 2}),
    "GPT2LMHeadModel": (text, {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}),
    "T5ForConditionalGeneration": (translation, {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1}),
    "DebertaV2Model": (
        text,
        {**ENCODER, "relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
        | {"max_position_embeddings": 32, "pad_token_id": None},
    ),
    "SwinForImageClassification": (
        images,
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
}


class ByPosition(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


@pytest.mark.parametrize("name", MODELS)
def test_weights_gradients_and_export_match_transformers(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    (sample, settings), kind, path = MODELS[name], getattr(transformers, name), str(tmp_path / "in.onnx")
    example = sample(2, 7)
    network = ByPosition(kind(kind.config_class(vocab_size=WORDS, use_cache=False, **settings)), list(example))
    perturb(network).eval()
    axes = {n: {0: "batch"} if sample is images else {0: "batch", 1: f"{n}_length"} for n in example}
    with warnings.catch_warnings(action="ignore"):
        # Folding would store a transposed copy of a tied embedding.
        options = {"dynamo": False, "do_constant_folding": False, "dynamic_axes": axes}
        torch.onnx.export(network, tuple(example.values()), path, input_names=list(example), **options)

    module = OnnxModule(path)
    assert sum(w.numel() for w in module.parameters()) == sum(w.numel() for w in network.parameters())
    # The first shapes get graphs of their own, and the later ones share the general graph.
    for shape in ((2, 7), (3, 5), (1, 9), (4, 6)):
        feeds = sample(*shape)
        distance, where = difference(outcome(module, *feeds.values()), outcome(network, *feeds.values()))
        assert distance < 2e-3, where

    before = module(**feeds).detach()
    torch.optim.Adam(module.parameters(), 1e-2).step()
    saved = run(module.to_onnx(), {n: x.numpy() for n, x in feeds.items()})[0]
    np.testing.assert_allclose(saved, module(**feeds).detach(), rtol=1e-3, atol=1e-4)
    assert not np.allclose(saved, before, rtol=1e-3, atol=1e-4)
