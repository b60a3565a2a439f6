"""LoRA on a small language model, against transformers with peft."""

import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch._dynamo  # the first optimiser would import it inside the timed call

from ortbridge import Model, NegLogLearningLoss, OnnxModule  # noqa: F401 (the losses import scikit-learn)

from ..contenders import OURS, Contender
from ..workloads import Workload

_COMPARED_STEPS = 3
_EXPORTER = Path(__file__).parents[2] / "examples" / "_language_model.py"


@dataclass(frozen=True)
class LoraCase:
    model: Path
    checkpoint: str  # the same network, for transformers
    adapter: Path  # in peft's layout
    tokens: np.ndarray


def _fine_tuning(network, workload, case, settings):
    tokens = torch.tensor(case.tokens, device=settings.device)
    optimiser = torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], 1e-3, fused=True)
    losses = []

    def step():
        optimiser.zero_grad()
        loss = network(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)["loss"]
        loss.backward()
        optimiser.step()
        losses.append(loss.item())

    def result(_):
        curve = np.array(losses[:_COMPARED_STEPS])
        # The losses themselves would be close with no training at all.
        return {"losses": {"curve": curve}} | ({} if workload.quantised else {"training": {"fall": curve - curve[0]}})

    return Contender(step, result, warm_up=step)


def ours(workload, case, settings):
    torch.set_num_threads(settings.threads)
    model = Model(case.model).with_adapter(case.adapter)
    module = OnnxModule(model, providers=settings.device, loss="next_token", recompute=workload.recompute)
    return _fine_tuning(module.to(settings.device), workload, case, settings)


def with_peft(workload, case, settings):
    import peft
    import transformers

    torch.set_num_threads(settings.threads)
    base = transformers.AutoModelForCausalLM.from_pretrained(case.checkpoint, dtype=torch.float32, use_cache=False)
    if workload.recompute:
        base.gradient_checkpointing_enable()
    network = peft.PeftModel.from_pretrained(base, case.adapter, is_trainable=True)
    return _fine_tuning(network.train().to(settings.device), workload, case, settings)


@dataclass(frozen=True)
class Lora(Workload):
    """One AdamW step of SmolLM2-135M with adapters of rank 8 on the queries and values, under a next-token loss.

    Both sides start from the same adapters. peft always runs the float32 weights, so that against a 4-bit file its
    losses agree only as far as rounding the weights allows.
    """

    name: str
    tokens: int = 512
    recompute: bool = False
    quantised: bool = False
    tolerance: float = 1e-2
    is_tiny: bool = False

    kind = "step"
    torch_imports = ("peft", "transformers.models.llama.modeling_llama")

    @property
    def makers(self):
        return {OURS: ours, "torch": with_peft}

    def prepare(self, folder):
        import peft

        language = SimpleNamespace(**runpy.run_path(str(_EXPORTER)))
        network, checkpoint = (language.tiny(), folder) if self.is_tiny else (language.pretrained(), language.NAME)
        if self.is_tiny:
            network.save_pretrained(checkpoint)
        path = language.export(network, Path(folder, "float.onnx"))
        if self.quantised:
            path = language.quantise(path, Path(folder, "4-bit.onnx"))
        torch.manual_seed(0)
        adapted = peft.get_peft_model(network, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
        adapted.save_pretrained(adapter := Path(folder, "adapter"), save_embedding_layers=False)
        tokens = np.random.default_rng(0).integers(network.config.vocab_size, size=(1, self.tokens))
        return LoraCase(path, str(checkpoint), adapter, tokens)

    def shrunk(self):
        return replace(self, tokens=160, is_tiny=True)


WORKLOADS = [
    Lora("llm-lora"),
    Lora("llm-lora-recompute", recompute=True),
    Lora("llm-lora-4-bit", recompute=True, quantised=True, tolerance=5e-2),
]
