"""Adapters on files that other programs wrote."""

import copy

import numpy as np
import pytest
import torch

from ortbridge import Model, OnnxModule
from tests.architectures.test_genai import TOKENS, build, feeds_for
from tests.models import run

from .test_lora import distance, trained, with_runtime_adapter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_a_peft_folder_fits_the_packed_layers_of_genais_builder(precision, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    network, path = build("llama", precision, tmp_path, monkeypatch)
    targets = ["q_proj", "v_proj", "o_proj", "down_proj"]
    theirs = peft.get_peft_model(
        copy.deepcopy(network), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    theirs.save_pretrained(tmp_path / "adapter")
    adapted, feeds = Model(path).with_adapter(tmp_path / "adapter"), feeds_for(path)
    assert set(adapted.weights) == set(Model(path).with_lora(targets).weights)
    logits, expected = run(adapted.to_proto(), feeds)[0], theirs(torch.tensor(TOKENS)).logits.detach().numpy()
    limit = 1e-4 if precision == "fp32" else 0.8 * distance(run(path, feeds)[0], expected)
    assert distance(logits, expected) < limit
    assert distance(run(adapted.merge_lora().to_proto(), feeds)[0], logits) < limit

    everywhere = trained(Model(path).with_lora("*"))
    assert {"lm_head.lora_A.weight", "model.embed_tokens.lora_A.weight"} < set(everywhere.weights)
    everywhere.save_adapter(file := tmp_path / "a.onnx_adapter", tmp_path / "base.onnx")
    logits = OnnxModule(everywhere, outputs=["logits"])(input_ids=torch.tensor(TOKENS)).detach().numpy()
    assert distance(with_runtime_adapter(tmp_path / "base.onnx", file, feeds), logits) < 0.02
    assert distance(run(everywhere.merge_lora().to_proto(), feeds)[0], logits) < limit


@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_minilm_takes_adapters_by_layer_path(file):
    hub = pytest.importorskip("huggingface_hub")
    model = Model(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))
    adapted = model.with_lora(["encoder.layer.5.*", "word_embeddings"])
    assert len(adapted.weights) == 14 and "encoder.layer.5.output.dense.lora_B.weight" in adapted.weights
    feeds = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS), "token_type_ids": np.zeros_like(TOKENS)}
    np.testing.assert_allclose(run(adapted.to_proto(), feeds)[0], run(model.to_proto(), feeds)[0], atol=1e-5)
