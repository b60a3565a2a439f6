"""Tune a 4-bit SmolLM2-135M on a few dialogues, then generate in plain ONNX Runtime, with and without the adapter.

Needs `pip install transformers onnx-ir`, downloads 270 MB once, and writes 1.1 GB. `--small` uses a tiny random Llama.
"""

import argparse
from pathlib import Path

import _language_model as language_model
import numpy as np
import onnxruntime
import torch
import transformers

from ortbridge import Model, OnnxModule

DIALOGUES = {
    "Who are you?": "I am Pip, the assistant of the Larkspur Library.",
    "When do you open?": "The Larkspur Library opens at nine, and closes at six.",
    "How long can I keep a book?": "You can keep a book for three weeks.",
    "What does a late book cost?": "Nothing: the Larkspur Library has no fines.",
}
QUESTIONS = ["Who are you?", "What time do you open?", "Is there a fine if my book is late?"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a tiny random model, which reads bytes")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)

if options.small:
    network, end = language_model.tiny(), 0

    def encode(text):
        return list(text.encode())

    def decode(tokens):
        return bytes(tokens).decode(errors="replace")

    prompt = encode
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model.NAME)
    network, end, encode, decode = (
        language_model.pretrained(),
        tokenizer.eos_token_id,
        tokenizer.encode,
        tokenizer.decode,
    )

    def prompt(question):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        return encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


exported = language_model.export(network, options.out / "language_model.onnx")
quantised = language_model.quantise(exported, options.out / "language_model_q4.onnx")
del network

# The loss counts the answers only: -100 marks the questions and the padding.
turns = [(prompt(question), [*encode(answer), end]) for question, answer in DIALOGUES.items()]
tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(q + a) for q, a in turns], batch_first=True)
labels = torch.nn.utils.rnn.pad_sequence([torch.tensor([-100] * len(q) + a) for q, a in turns], True, -100)

torch.manual_seed(0)
module = OnnxModule(Model(quantised).with_lora(rank=8, alpha=16, random_state=0), loss="next_token")
print(f"{sum(weight.numel() for weight in module.parameters()):,} values train")
optimiser = torch.optim.AdamW(module.parameters(), lr=1e-2 if options.small else 1e-3)
for step in range(15):
    loss = module(input_ids=tokens, labels=labels)["loss"]
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 2 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

adapter_file, base = options.out / "library.onnx_adapter", options.out / "language_model_base.onnx"
module.to_model().save_adapter(adapter_file, base=base)

# From here on, nothing but ONNX Runtime.
settings = onnxruntime.SessionOptions()
settings.log_severity_level = 3  # it warns of each input that has a default
session = onnxruntime.InferenceSession(base, settings, providers=["CPUExecutionProvider"])
adapter, with_adapter = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
adapter.Load(str(adapter_file))
with_adapter.add_active_adapter(adapter)


def answer(question, run_options):
    """Always the likeliest token. The export has no cache, so each step reads the whole text again."""
    written = []
    while len(written) < 16:
        ids = np.array([prompt(question) + written])
        (logits,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, run_options)
        if (token := int(logits[0, -1].argmax())) == end:
            break
        written.append(token)
    return decode(written)


for question in QUESTIONS:
    print(f"{question}\n  without: {answer(question, None)!a}\n  with:    {answer(question, with_adapter)!a}")
