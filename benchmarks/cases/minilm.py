"""MiniLM as people run it: fine-tuned on padded batches of changing length, and evaluated."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch._dynamo  # the first optimiser would import it inside the timed call

from ortbridge import OnnxModule
from ortbridge._runtime.target import make_target

from ..contenders import OURS, Contender, our_module
from ..contenders.autograd import forward_and_backward
from ..workloads import MiniLMPass


def _ours(case, settings, **options):
    torch.set_num_threads(settings.threads)
    return OnnxModule(case.model, providers=settings.device, **options).to(settings.torch_device)


@dataclass(frozen=True)
class LoopCase:
    model: Path
    batches: list  # of (targets, input_ids, attention_mask, any further inputs)


def _fine_tuning(network, workload, case, settings, transform=lambda function: function):
    torch.set_num_threads(settings.threads)
    batches = [[torch.tensor(array, device=settings.torch_device) for array in batch] for batch in case.batches]
    optimiser = torch.optim.AdamW(network.parameters(), 2e-5, fused=True)
    forward, first_epoch = transform(network), []

    def step(targets, ids, mask, *further):
        optimiser.zero_grad()
        pooled = (forward(ids, mask, *further) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        loss = torch.nn.functional.mse_loss(pooled, targets)
        loss.backward()
        optimiser.step()
        return loss.item()

    def call():
        if first_epoch:
            return [step(*batch) for batch in batches[: workload.steps_per_round]]
        return first_epoch.extend(step(*batch) for batch in batches)

    return Contender(call, lambda _: {"losses": {"curve": np.array(first_epoch)}})


def our_loop(workload, case, settings):
    options = {"padding_mask": "attention_mask"} if workload.unpadded else {}
    return _fine_tuning(_ours(case, settings, **options), workload, case, settings)


def torch_loop(workload, case, settings, transform=lambda function: function):
    return _fine_tuning(workload.network().to(settings.torch_device), workload, case, settings, transform)


def compiled_loop(workload, case, settings):
    return torch_loop(workload, case, settings, partial(torch.compile, dynamic=True))


@dataclass(frozen=True)
class Ragged(MiniLMPass):
    """Log-normal lengths padded to the longest of each batch, masked mean pooling, squared error, fused AdamW.

    The first call is a whole epoch, whose losses are compared. Each later one trains on its first batches again.
    """

    rows: int = 16
    median: int = 20
    steps: int = 24
    steps_per_round: int = 8
    unpadded: bool = False

    kind = "loop"

    @property
    def makers(self):
        return {OURS: our_loop, "torch": torch_loop, "torch.compile": compiled_loop}

    def batches(self, width, words):
        """(targets, input_ids, attention_mask) of each step, padded on the right."""
        rng = np.random.default_rng(0)
        # A shared part of the targets makes the loss fall at once, so that wrong gradients would show in it.
        centre = rng.standard_normal(width, np.float32)
        for _ in range(self.steps):
            lengths = rng.lognormal(np.log(self.median), 0.5, self.rows).round().clip(4, 128)
            mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
            targets = 0.2 * centre + 0.05 * rng.standard_normal((self.rows, width), np.float32)
            yield targets, rng.integers(1000, words, mask.shape) * mask, mask

    def prepare(self, folder):
        batches = [(*batch, np.zeros_like(batch[-1])) for batch in self.batches(384, 30000)]
        return LoopCase(super().prepare(folder).model, batches)

    def shrunk(self):
        return replace(self, rows=2, median=6, steps=3, steps_per_round=1)


def graph_for_any_size(workload, case, settings):
    module = _ours(case, settings)
    for shape in workload.earlier_shapes:
        module(*(torch.ones(shape, dtype=torch.int64, device=settings.torch_device) for _ in case.inputs))
    return forward_and_backward(module, list(module.parameters()), workload, case, settings)


@dataclass(frozen=True)
class AnyShape(MiniLMPass):
    """One pass of a module that has seen other shapes before, against one that was built for this shape."""

    earlier_shapes: tuple = ((3, 24), (4, 10))

    eager_peers = ("static graph",)

    @property
    def makers(self):
        return {OURS: graph_for_any_size, "static graph": our_module.passes}


def our_evaluation(workload, case, settings):
    module = _ours(case, settings)
    inputs = [torch.tensor(value, device=settings.torch_device) for value in case.inputs.values()]
    call = torch.no_grad()(lambda: module(*inputs).cpu())
    return Contender(call, lambda y: {"output": {"first": y.numpy()}}, warm_up=call)


def stock_session(workload, case, settings):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    (provider,) = make_target(settings.device).providers
    call = partial(onnxruntime.InferenceSession(case.model, options, [provider]).run, None, case.inputs)
    return Contender(call, lambda outputs: {"output": {"first": outputs[0]}}, warm_up=call)


@dataclass(frozen=True)
class Evaluation(MiniLMPass):
    """A forward pass under `no_grad`, against a session of the same file with the runtime's default optimisations."""

    kind = "evaluation"
    eager_peers = ("onnxruntime",)

    @property
    def makers(self):
        return {OURS: our_evaluation, "onnxruntime": stock_session}


WORKLOADS = [
    Ragged("minilm-ragged"),
    Ragged("minilm-unpadded", unpadded=True),
    Ragged("minilm-ragged-small", rows=2, median=12, steps=100, steps_per_round=16),
    AnyShape("any-shape", shape=(2, 16)),
    Evaluation("minilm-eval", shape=(2, 16)),
]
