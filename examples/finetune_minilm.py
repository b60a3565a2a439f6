"""Fine-tune all of a float16 MiniLM and of an int8 one to learn a team's code names, and write them back.

Needs `pip install transformers`, and downloads 115 MB once.
"""

import argparse
from pathlib import Path

import torch
from _code_names import HELD_OUT, REPOSITORY, SERVICES, TRAINING, messages
from _deployed import run_file
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from ortbridge import Model, OnnxModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="fewer steps")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)
tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)


def tokens_of(templates):
    """The messages, then the services' descriptions."""
    return tokenizer([*messages(templates)[0], *SERVICES.values()], padding=True, return_tensors="pt")


def similarities(hidden, tokens):
    embeddings = torch.nn.functional.normalize((hidden.float() * tokens["attention_mask"][..., None]).sum(1))
    return embeddings[: -len(SERVICES)] @ embeddings[-len(SERVICES) :].T


def accuracy(hidden, tokens):
    return (similarities(hidden, tokens).argmax(1) == torch.tensor(messages(HELD_OUT)[1])).float().mean()


half = Model(hf_hub_download(REPOSITORY, "onnx/model.onnx")).astype("float16")  # stands in for a float16 file
int8 = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
held_out = tokens_of(HELD_OUT)

for name, model in {"float16": half, "int8": Model(int8).with_float_weights()}.items():
    module = OnnxModule(model).float()  # it trains in float32, and is saved in the model's own type
    print(f"{name}: {accuracy(module(**held_out), held_out):.0%} of the messages are matched before")
    optimiser = torch.optim.AdamW(module.parameters(), lr=5e-5, fused=True)
    for step in range(2 if options.small else 30):
        tokens = tokens_of([TRAINING[step % len(TRAINING)]])
        scores = similarities(module(**tokens), tokens)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(20 * scores, torch.arange(len(SERVICES))).backward()
        optimiser.step()
    target = options.out / f"minilm_from_{name}.onnx"
    module.to_onnx(target)

    hidden = run_file(target, **held_out)
    tolerance = 3e-2 if name == "float16" else 1e-4  # saving rounds the weights to float16 again
    torch.testing.assert_close(hidden.float(), module(**held_out), atol=tolerance, rtol=tolerance)
    print(f"{name}: {accuracy(hidden, held_out):.0%} after, in plain ONNX Runtime ({target})")
