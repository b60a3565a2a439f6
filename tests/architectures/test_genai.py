"""Tiny random models from onnxruntime-genai's builder, against transformers and a plain session."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from ortbridge import LearningRateAdam, OnnxModule, OrtGradientForwardBackwardOptimizer
from tests.models import run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WORDS = 96  # the builder takes any layer of this width for the last
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
SIZES |= {"num_key_value_heads": 1, "max_position_embeddings": 32, "initializer_range": 0.2}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
DENSE = SIZES | {"intermediate_size": 64}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
HYBRID["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}

# The class, its settings, and operators that the file must hold.
MODELS = {
    "llama": ("LlamaForCausalLM", DENSE | {"tie_word_embeddings": True}, {"GroupQueryAttention"}),
    "qwen3": ("Qwen3ForCausalLM", DENSE, {"GroupQueryAttention"}),
    "gemma2": ("Gemma2ForCausalLM", DENSE | SLIDING | {"query_pre_attn_scalar": 16}, {"GroupQueryAttention"}),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": SIZES | HYBRID | EXPERTS, "vision_config": VISION},
        {"CausalConvWithState", "GatedAdd", "LinearAttention", "MRotaryEmbedding"},
    ),
}
TOKENS = np.random.default_rng(0).integers(3, WORDS, size=(2, 9))


def build(name, precision, folder, monkeypatch):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    if (package := importlib.util.find_spec("onnxruntime_genai")) is None:
        pytest.skip("needs onnxruntime-genai")
    # The builder is a folder of scripts, and needs none of the package's native code.
    monkeypatch.syspath_prepend(Path(package.origin).parent / "models")
    builder = importlib.import_module("builder")
    kind, settings, operators = MODELS[name]
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    network = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    with torch.no_grad():  # fresh gains are all equal, and a fresh router may leave its experts tied
        for weight in network.parameters():
            weight += torch.randn_like(weight) / 10
    network.save_pretrained(folder / "network")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "network")
    arguments = None, str(folder / "network"), str(folder / "built"), precision, "cpu", str(folder / "cache")
    options = builder.parse_extra_options(*arguments, ["hf_token=false", "exclude_embeds=false"])
    builder.create_model(*arguments, **options)
    (path,) = (folder / "built").glob("*.onnx")
    assert operators <= {node.op_type for node in onnx.load(path).graph.node}
    return network, path


def feeds_for(path):
    """Everything that a plain session needs for a first prompt."""
    feeds = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS)}
    for item in onnx.load(path).graph.input:
        first, *rest = item.type.tensor_type.shape.dim
        if item.name == "position_ids":
            feeds[item.name] = np.tile(
                np.arange(TOKENS.shape[1]), (*[first.dim_value] * (len(rest) - 1), len(TOKENS), 1)
            )
        elif item.name not in feeds:
            open_size = {"kv_cache_dim": SIZES["head_dim"]}
            sizes = [dim.dim_value or open_size.get(dim.dim_param, TOKENS.shape[1]) for dim in rest]
            feeds[item.name] = np.zeros([len(TOKENS), *sizes], np.float32)
    return feeds


def loss_in_a_plain_session(path):
    logits = torch.tensor(run(path, feeds_for(path))[0])
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, torch.tensor(TOKENS[:, 1:])).item()


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_its_slope_are_those_of_a_plain_session(name, tmp_path, monkeypatch):
    (network, path), tokens = build(name, "fp32", tmp_path, monkeypatch), torch.tensor(TOKENS)
    module = OnnxModule(path, loss="next_token")
    loss = module(input_ids=tokens, labels=tokens)["loss"]
    assert loss.item() == pytest.approx(loss_in_a_plain_session(path), 1e-5)
    expected = network(input_ids=tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(expected.item(), 1e-4)
    (loss + expected).backward()
    ours, theirs = (
        next(w.grad for key, w in owner.named_parameters() if "input_layernorm" in key) for owner in (module, network)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    length, ends = torch.nn.utils.get_total_norm([w.grad for w in module.parameters()]).item(), []
    for step in (1e-4, -2e-4):
        torch.optim.SGD(module.parameters(), abs(step) / length, maximize=step > 0).step()
        module.to_onnx(tmp_path / "moved.onnx")
        ends.append(loss_in_a_plain_session(tmp_path / "moved.onnx"))
    assert (ends[0] - ends[1]) / 2e-4 == pytest.approx(length, 5e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe"])
def test_a_4_bit_file_learns(name, tmp_path, monkeypatch):
    _, path = build(name, "int4", tmp_path, monkeypatch)
    settings = {"learning_loss": "next_token", "max_iter": 10, "learning_rate": LearningRateAdam(0.03)}
    trainer = OrtGradientForwardBackwardOptimizer(path, "*layernorm.weight", **settings).fit(TOKENS, TOKENS)
    assert trainer.train_losses_[0] == pytest.approx(loss_in_a_plain_session(path), 0.02)
    trainer.get_trained_onnx(path=tmp_path / "trained.onnx")
    assert loss_in_a_plain_session(tmp_path / "trained.onnx") < 0.9 * trainer.train_losses_[0]
