"""Stands in for the encoder and decoder files of T5 that somebody exported for you."""

import warnings

import torch
from transformers import T5Config, T5ForConditionalGeneration

REPOSITORY = "google-t5/t5-small"


class Half(torch.nn.Module):
    def __init__(self, t5):
        super().__init__()
        self.t5 = t5

    def forward(self, input_ids, mask, states=None):
        if states is None:
            return self.t5.encoder(input_ids=input_ids, attention_mask=mask)[0]
        return self.t5(decoder_input_ids=input_ids, attention_mask=mask, encoder_outputs=(states,), use_cache=False)[0]


def write_t5(folder, tiny):
    """The paths of the two files. A tiny T5 has random weights; the real one is a download of 240 MB."""
    torch.manual_seed(0)
    config = T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    t5 = T5ForConditionalGeneration(config) if tiny else T5ForConditionalGeneration.from_pretrained(REPOSITORY)
    t5.set_attn_implementation("eager")
    ids, mask = torch.ones(2, 5, dtype=torch.int64), torch.tensor([[1, 1, 1], [1, 1, 0]])
    signatures = {
        "encoder": ({"input_ids": ids[:, :3], "attention_mask": mask}, "last_hidden_state"),
        "decoder": (
            {"input_ids": ids, "encoder_attention_mask": mask, "encoder_hidden_states": torch.ones(2, 3, t5.model_dim)},
            "logits",
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{half}_model.onnx" for half in signatures]
    for path, (inputs, output) in zip(paths, signatures.values(), strict=True):
        names = {"input_names": list(inputs), "output_names": [output]}
        axes = {name: [0, 1] for name in (*inputs, output)}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(Half(t5).eval(), (*inputs.values(),), str(path), dynamo=False, dynamic_axes=axes, **names)
    return paths
