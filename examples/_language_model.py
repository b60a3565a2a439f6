"""Exporting a causal language model from transformers, and quantising the file to 4 bits."""

import copy
import logging
import warnings
from pathlib import Path

import onnx
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained() -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False).eval()


def tiny(words: int = 256) -> transformers.PreTrainedModel:
    """A random Llama of the same design."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=words, num_hidden_layers=2, initializer_range=0.2, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def export(network: transformers.PreTrainedModel, path: Path) -> Path:
    """From `input_ids` and `attention_mask` to `logits`, for any batch and length."""
    tokens = torch.ones(2, 5, dtype=torch.int64)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    names = ["input_ids", "attention_mask", "logits"]
    # The exporter would make an input of the default `logits_to_keep=0`. A wrapper would change the layers' paths.
    plain = copy.copy(network)
    plain.forward = lambda input_ids, attention_mask: type(plain).forward(plain, input_ids, attention_mask).logits
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            plain,
            (tokens, mask),
            str(path),
            input_names=names[:2],
            output_names=names[2:],
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            opset_version=18,
            dynamo=False,
        )
    return path


def quantise(source: Path, path: Path) -> Path:
    """Every matrix becomes a MatMulNBits node, with a scale for each 32 weights."""
    from onnxruntime.quantization import matmul_nbits_quantizer

    logging.getLogger().setLevel(logging.WARNING)  # importing the quantiser makes every library talk
    quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=False)
    quantiser.process()
    quantiser.model.topological_sort()
    onnx.save(quantiser.model.model, path)
    return path
