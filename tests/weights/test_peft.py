"""A Llama with adapters, against peft and plain sessions."""

import copy
import importlib.util
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch

from ortbridge import Model, ModelError, OnnxModule
from tests.models import run

from .test_lora import with_runtime_adapter

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def peft():
    return pytest.importorskip("peft")


@pytest.fixture(scope="module")
def llama(peft, tmp_path_factory):
    spec = importlib.util.spec_from_file_location("helpers", Path(__file__).parents[2] / "examples/_language_model.py")
    spec.loader.exec_module(helpers := importlib.util.module_from_spec(spec))
    network = helpers.tiny()
    return network, helpers.export(network, tmp_path_factory.mktemp("llama") / "llama.onnx")


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def ten_steps(network, tokens, rate):
    losses, optimiser = [], torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], rate)
    for _ in range(10):
        loss = network(input_ids=tokens, labels=tokens)["loss"]
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def test_training_tracks_peft_and_every_file_gives_the_modules_logits(peft, llama, tmp_path):
    network, path = llama
    torch.manual_seed(0)
    tokens = torch.randint(256, (2, 12))
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    theirs = peft.get_peft_model(copy.deepcopy(network), config)
    theirs.save_pretrained(tmp_path / "start")
    module = OnnxModule(Model(path).with_adapter(tmp_path / "start"), loss="next_token")
    assert set(module.weights) == set(Model(path).with_lora(["q_proj", "v_proj"]).weights)
    losses = ten_steps(module, tokens, 1e-2)
    np.testing.assert_allclose(losses, ten_steps(theirs, tokens, 1e-2), rtol=1e-3)
    assert losses[-1] < 0.8 * losses[0]

    tuned, logits = module.to_model(), module(input_ids=tokens).detach()
    feeds = {"input_ids": tokens.numpy(), "attention_mask": np.ones((2, 12), np.int64)}
    tuned.save_adapter(tmp_path / "tuned")
    assert_close(
        peft.PeftModel.from_pretrained(copy.deepcopy(network), tmp_path / "tuned")(tokens).logits.detach(), logits
    )
    assert_close(run(tuned.merge_lora().to_proto(), feeds, optimise=True)[0], logits)
    if hasattr(ort, "AdapterFormat"):
        tuned.save_adapter(tmp_path / "tuned.onnx_adapter", tmp_path / "base.onnx")
        assert_close(with_runtime_adapter(tmp_path / "base.onnx", tmp_path / "tuned.onnx_adapter", feeds), logits)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {
            "target_modules": ["q_proj", "up_proj"],
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"0.mlp.up_proj": 3},
        },
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_folders_go_both_ways(peft, llama, settings, tmp_path):
    network, path = llama
    torch.manual_seed(0)
    theirs = peft.get_peft_model(copy.deepcopy(network), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in filter(lambda p: p.requires_grad, theirs.parameters()):
        torch.nn.init.normal_(parameter, std=0.1)
    theirs.save_pretrained(tmp_path / "theirs")
    tokens, ours = torch.randint(256, (2, 12)), Model(path).with_adapter(tmp_path / "theirs")
    expected = theirs(tokens).logits.detach()
    assert_close(OnnxModule(ours)(input_ids=tokens).detach(), expected)
    ours.save_adapter(tmp_path / "ours")
    assert_close(
        peft.PeftModel.from_pretrained(copy.deepcopy(network), tmp_path / "ours")(tokens).logits.detach(), expected
    )


def test_convolutions_go_both_ways(peft, tmp_path):
    torch.manual_seed(0)
    network, x = torch.nn.Sequential(), torch.randn(2, 3, 9, 9)
    network.add_module("stem", torch.nn.Conv2d(3, 5, 3, stride=2, padding=1))
    torch.onnx.export(network, (x,), tmp_path / "conv.onnx", dynamo=False)
    config = peft.LoraConfig(r=2, target_modules=["stem"], init_lora_weights=False)
    theirs = peft.get_peft_model(copy.deepcopy(network), config)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = Model(tmp_path / "conv.onnx").with_adapter(tmp_path / "theirs")
    assert_close(OnnxModule(ours)(x).detach(), theirs(x).detach())
    ours.save_adapter(tmp_path / "ours")
    assert_close(peft.PeftModel.from_pretrained(network, tmp_path / "ours")(x).detach(), theirs(x).detach())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_table_that_changed_beside_the_adapter_is_refused_until_it_is_set(peft, llama, tmp_path):
    network, path = llama
    theirs = peft.get_peft_model(copy.deepcopy(network), peft.LoraConfig(target_modules=["embed_tokens"]))
    table = theirs.get_input_embeddings().base_layer.weight
    table.data[-2:] += 0.01
    table.data = table.data.half()
    theirs.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"made on another weight for 'model\.embed_tokens'"):
        Model(path).with_adapter(tmp_path)
    name = next(name for name, value in Model(path).weights.items() if value.shape == table.shape)
    Model(path).with_weights({name: table.detach().float() * (1 + 1e-4)}).with_adapter(tmp_path)


@pytest.mark.parametrize("is_one_module", [True, False])
def test_a_shared_weight_goes_both_ways_only_if_one_module_applies_it(peft, is_one_module, tmp_path):
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
            self.b.weight = self.a.weight

        def forward(self, x):
            return (self.a if is_one_module else self.b)(self.a(x).tanh())

    network, x = Twice(), torch.randn(2, 4)
    torch.onnx.export(network, (x,), tmp_path / "twice.onnx", dynamo=False)
    theirs = peft.get_peft_model(network, peft.LoraConfig(r=2, target_modules=["a"], init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "theirs")
    model = Model(tmp_path / "twice.onnx")
    if is_one_module:
        assert_close(OnnxModule(model.with_adapter(tmp_path / "theirs"))(x).detach(), theirs(x).detach())
        return
    with pytest.raises(ModelError, match="'a' and 'b' share a weight"):
        model.with_adapter(tmp_path / "theirs")
    with pytest.raises(ModelError, match="'a' and 'b' share a weight"):
        model.with_lora("*").save_adapter(tmp_path / "ours")
