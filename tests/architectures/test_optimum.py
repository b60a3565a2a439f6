"""Tiny random language models from optimum's exporter, with a cache, against transformers.

optimum needs an older transformers than the other tests, so `make test-optimum` lays one over the environment.
"""

import pytest
import torch

from ortbridge import Model, OnnxModule

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WORDS = 64
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256, "initializer_range": 0.2}
MODELS = {
    "LlamaForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "Gemma3ForCausalLM": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize("name", MODELS)
def test_adapters_get_the_loss_and_the_gradients_of_transformers(name, tmp_path):
    exporter, transformers = pytest.importorskip("optimum.exporters.onnx"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    network = kind(kind.config_class(**SIZES, **MODELS[name])).eval()
    network.save_pretrained(tmp_path / "network")
    exporter.onnx_export_from_model(network, tmp_path, task="text-generation-with-past", do_validation=False)
    network = kind.from_pretrained(tmp_path / "network")  # the exporter patches the one that it is given
    module = OnnxModule(Model(tmp_path / "model.onnx").with_lora("q_proj", rank=2, random_state=0), loss="next_token")
    # The first shape gets a graph of its own, and the others graphs for any size. Long attention goes in blocks.
    for shape in ((2, 200), (3, 9), (3, 150)):
        tokens = torch.randint(3, WORDS, shape)
        network.zero_grad()
        module.zero_grad()
        expected, loss = network(input_ids=tokens, labels=tokens).loss, module(input_ids=tokens, labels=tokens)["loss"]
        (expected + loss).backward()
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
        for layer in range(2):
            path = f"model.layers.{layer}.self_attn.q_proj"
            a, b = (module.weights[f"{path}.lora_{factor}.weight"] for factor in "AB")
            wanted = a.detach().T @ network.get_submodule(path).weight.grad.T
            torch.testing.assert_close(b.grad, wanted, rtol=0, atol=1e-3 * wanted.abs().max().item())
