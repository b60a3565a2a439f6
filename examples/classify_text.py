"""Put a classification head on the ONNX file of MiniLM, and train it all with transformers.Trainer.

Needs `pip install transformers accelerate`, and downloads 90 MB once.
"""

import argparse
from pathlib import Path

import torch
from _code_names import HELD_OUT, REPOSITORY, SERVICES, TRAINING, messages
from _deployed import run_file
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, Trainer, TrainingArguments

from ortbridge import Model, OnnxModule, export_onnx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)


def dataset(templates):
    return [{**tokenizer(text), "labels": label} for text, label in zip(*messages(templates), strict=True)]


class Head(torch.nn.Linear):
    """MiniLM gives a vector for each token and has no last layer to renew, so it gets one on their mean."""

    def forward(self, hidden, mask):
        return super().forward((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


torch.manual_seed(0)
head = export_onnx(
    Head(384, len(SERVICES)),
    (torch.zeros(2, 8, 384), torch.ones(2, 8, dtype=torch.int64)),
    input_names=["hidden", "mask"],
    output_names=["logits"],
    dynamic_axes={name: {0: "batch", 1: "tokens"} for name in ("hidden", "mask")},
    opset_version=11,  # MiniLM's own
)
encoder = Model(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
module = OnnxModule(encoder.then(head, {"last_hidden_state": "hidden", "attention_mask": "mask"}), loss="log")

settings = TrainingArguments(
    options.out / "trainer", num_train_epochs=1 if options.small else 15, learning_rate=2e-4, save_strategy="no"
)
trainer = Trainer(module, settings, train_dataset=dataset(TRAINING), processing_class=tokenizer)
trainer.train()
print(trainer.evaluate(dataset(HELD_OUT)))
target = options.out / "minilm_classifier.onnx"
module.to_onnx(target)

texts, answers = messages(HELD_OUT)
tokens = tokenizer(texts, padding=True, return_tensors="pt")
logits = run_file(target, **tokens)
torch.testing.assert_close(logits, module.cpu()(**tokens), atol=1e-4, rtol=1e-4)
print(f"held-out accuracy in plain ONNX Runtime: {(logits.argmax(1) == torch.tensor(answers)).float().mean():.0%}")
