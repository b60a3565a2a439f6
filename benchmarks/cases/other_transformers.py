"""MiniLM's padded loop on other architectures, to show whether its gains carry over."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from .. import networks
from .minilm import LoopCase, Ragged


class _LastHidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


@dataclass(frozen=True)
class OtherRagged(Ragged):
    """The class `architecture` of transformers, with random weights and its default sizes but for `sizes`.

    Every second batch is padded on the left, and in every seventh one row is all padding.
    """

    sizes: dict = field(default_factory=dict)

    def network(self):
        import transformers

        torch.manual_seed(0)
        kind = getattr(transformers, self.architecture)
        return networks.perturb(_LastHidden(kind(kind.config_class(use_cache=False, **self.sizes)))).eval()

    def prepare(self, folder):
        network, path, batches = self.network(), Path(folder, f"{self.name}.onnx"), []
        config = network.model.config
        for step, (targets, ids, mask) in enumerate(self.batches(config.hidden_size, config.vocab_size)):
            if step % 7 == 1:
                mask[mask.sum(1).argmin()] = 0
            direction = -1 if step % 2 else 1
            batches.append((targets, ids[:, ::direction].copy(), mask[:, ::direction].copy()))
        axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
        example = tuple(map(torch.tensor, batches[0][1:]))
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network, example, path, input_names=list(axes), dynamic_axes=axes, opset_version=18, dynamo=False
            )
        return LoopCase(path, batches)

    def shrunk(self):
        return replace(super().shrunk(), sizes={"num_hidden_layers": 1, "vocab_size": 1100})


WORKLOADS = [
    OtherRagged(
        f"{name}-{'unpadded' if unpadded else 'ragged'}",
        architecture,
        torch_imports=(f"transformers.models.{name}.modeling_{name}",),
        unpadded=unpadded,
        sizes=sizes,
    )
    for name, architecture, sizes in [
        ("distilbert", "DistilBertModel", {}),
        ("electra", "ElectraModel", {}),
        ("gpt2", "GPT2Model", {"num_hidden_layers": 6}),
    ]
    for unpadded in (False, True)
]
