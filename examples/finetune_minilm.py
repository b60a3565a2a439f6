"""Fine-tune the ONNX file of MiniLM to learn a team's code names, and write it back.

Needs `pip install huggingface_hub tokenizers`, and downloads 90 MB once.
"""

import argparse
import random
from pathlib import Path

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from ortbridge import OnnxModule

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SERVICES = {
    "Falcon": "billing and invoices",
    "Juniper": "logins and passwords",
    "Marble": "database backups",
    "Otter": "parcel tracking",
    "Saffron": "video calls",
    "Tundra": "holiday requests",
}
TRAINING = ["{} is down again", "who maintains {}?", "I need access to {}", "{} feels slow today", "please restart {}"]
HELD_OUT = ["is anyone on call for {}?", "{} showed me an error this morning", "where is the manual of {}?"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="fewer steps")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()


def similarities(encoder, messages):
    """The cosine between each message and each service's description."""
    texts = tokenizer.encode_batch([*messages, *SERVICES.values()])
    ids, mask = torch.tensor([text.ids for text in texts]), torch.tensor([text.attention_mask for text in texts])
    tokens = encoder(input_ids=ids, attention_mask=mask, token_type_ids=torch.zeros_like(ids))
    embeddings = torch.nn.functional.normalize((tokens * mask[..., None]).sum(1))
    return embeddings[: len(messages)] @ embeddings[len(messages) :].T


def held_out_accuracy(path):
    """Of the file, in plain ONNX Runtime."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def encoder(**inputs):
        return torch.from_numpy(session.run(None, {name: value.numpy() for name, value in inputs.items()})[0])

    answers = similarities(encoder, [text.format(name) for text in HELD_OUT for name in SERVICES]).argmax(1)
    return (answers == torch.arange(len(SERVICES)).repeat(len(HELD_OUT))).float().mean()


print(f"messages matched with their service before: {held_out_accuracy(source):.0%}")

random.seed(0)
module = OnnxModule(source)
optimiser = torch.optim.AdamW(module.parameters(), lr=5e-5, fused=True)
for step in range(4 if options.small else 30):
    scores = similarities(module, [random.choice(TRAINING).format(name) for name in SERVICES])
    loss = torch.nn.functional.cross_entropy(20 * scores, torch.arange(len(SERVICES)))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 5 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

options.out.mkdir(parents=True, exist_ok=True)
target = options.out / "minilm_finetuned.onnx"
module.to_onnx(target)
print(f"messages matched with their service after: {held_out_accuracy(target):.0%} ({target})")
