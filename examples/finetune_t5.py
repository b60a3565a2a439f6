"""Train the encoder file and the decoder file of t5-small together, and write both back.

Needs `pip install transformers`, and downloads 240 MB once.
"""

import argparse
from pathlib import Path

import torch
from _code_names import HELD_OUT, SERVICES, TRAINING, messages
from _deployed import run_file
from _t5_files import REPOSITORY, write_t5
from transformers import AutoTokenizer

from ortbridge import OnnxModule, tie_weights

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a tiny T5 with random weights, and fewer steps")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)


def batch(templates):
    """The messages, their mask, the decoder's input, and the descriptions that it must write."""
    texts = tokenizer(messages(templates)[0], padding=True, return_tensors="pt")
    answers = tokenizer([*SERVICES.values()] * len(templates), padding=True, return_tensors="pt").input_ids
    shifted = torch.nn.functional.pad(answers[:, :-1], (1, 0))
    return texts.input_ids, texts.attention_mask, shifted, answers.masked_fill(answers == 0, -100)


def logits_of(ids, mask, shifted):
    return decoder(shifted, encoder_attention_mask=mask, encoder_hidden_states=encoder(ids, mask))


def loss_of(logits, answers):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten())


encoder, decoder = (OnnxModule(path) for path in write_t5(options.out / "t5", tiny=options.small))
print("tied:", tie_weights(encoder, decoder))  # the embedding, which the two files hold three times
ids, mask, shifted, answers = batch(HELD_OUT)
print(f"held-out loss before: {loss_of(logits_of(ids, mask, shifted), answers):.3f}")

optimiser = torch.optim.AdamW(torch.nn.ModuleList([encoder, decoder]).parameters(), lr=5e-4, fused=True)
for step in range(3 if options.small else 30):
    *inputs, wanted = batch([TRAINING[step % len(TRAINING)]])
    optimiser.zero_grad()
    loss_of(logits_of(*inputs), wanted).backward()
    optimiser.step()
encoder.to_onnx(options.out / "encoder_model.onnx")
decoder.to_onnx(options.out / "decoder_model.onnx")

states = run_file(options.out / "encoder_model.onnx", input_ids=ids, attention_mask=mask)
logits = run_file(
    options.out / "decoder_model.onnx", input_ids=shifted, encoder_attention_mask=mask, encoder_hidden_states=states
)
torch.testing.assert_close(logits, logits_of(ids, mask, shifted), atol=1e-3, rtol=1e-4)
print(f"after, in plain ONNX Runtime: {loss_of(logits, answers):.3f}")
