"""Fits that can do less work: one that builds its step against those that reuse it, and a frozen backbone."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from ortbridge import LearningRateAdam, OrtGradientForwardBackwardOptimizer

from ..agreement import fit_result
from ..contenders import OURS, Contender, our_trainer
from ..workloads import WORKLOADS as RELEASED
from ..workloads import Fit, Pass


def our_first_fit(workload, case, settings):
    """Each call gets a model that differs in its description, so it finds nothing built."""
    model, numbers = onnx.load(case.model), itertools.count()
    contender = our_trainer.fit(workload, replace(case, model=model), settings)

    def call():
        model.doc_string = str(next(numbers))
        return contender.call()

    return contender._replace(call=call)


@dataclass(frozen=True)
class FirstFit(Fit):
    """The first fit of a model, building included. The plain fit workloads time the later ones."""

    @property
    def makers(self):
        return super().makers | {OURS: our_first_fit}


@dataclass(frozen=True)
class HeadCase:
    model: Path
    X: np.ndarray
    y: np.ndarray
    head: list  # the ONNX names of its matrix and bias


def our_head(workload, case, settings):
    def call():
        return OrtGradientForwardBackwardOptimizer(
            case.model,
            case.head,
            learning_loss="log",
            learning_rate=LearningRateAdam(workload.rate),
            max_iter=workload.epochs,
            batch_size=workload.batch,
            shuffle=False,
            device=settings.device,
        ).fit(case.X, case.y)

    return Contender(call, lambda trainer: fit_result(trainer.train_losses_, map(trainer.get_state().get, case.head)))


def torch_head(workload, case, settings):
    """The ordinary loop, which runs the backbone in every epoch. Its user could cache the features by hand."""
    import torch

    torch.set_num_threads(settings.threads)
    network = workload.network().to(settings.device).requires_grad_(False)
    head = network[-1][-1].requires_grad_()
    start = {name: value.clone() for name, value in head.state_dict().items()}

    def call():
        head.load_state_dict(start)
        X, y = (torch.as_tensor(array, device=settings.device) for array in (case.X, case.y))
        optimiser, curve = torch.optim.Adam(head.parameters(), workload.rate, fused=True), []
        for _ in range(workload.epochs):
            losses = []
            for images, labels in zip(X.split(workload.batch), y.split(workload.batch), strict=True):
                optimiser.zero_grad()
                loss = torch.nn.functional.cross_entropy(network(images), labels)
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            curve.append(np.mean(losses))
        return curve

    return Contender(call, lambda curve: fit_result(curve, [w.numpy(force=True) for w in head.parameters()]))


@dataclass(frozen=True)
class HeadOnly(Pass):
    """A whole `fit` of the last layer of a frozen network. Every call of ours reads the file and builds anew."""

    batch: int = 16
    epochs: int = 10
    rate: float = 1e-3
    torch_imports: tuple = ("torch", "torch._dynamo")

    kind = "fit"

    @property
    def makers(self):
        return {OURS: our_head, "torch": torch_head}

    def shrunk(self):
        return replace(super().shrunk(), batch=1, epochs=2)

    def prepare(self, folder):
        case = super().prepare(folder)
        X, classes = case.inputs["X"], case.output_gradient.shape[1]
        head = list(onnx.load(case.model).graph.node[-1].input[1:])
        return HeadCase(case.model, X, np.random.default_rng(0).integers(classes, size=len(X)), head)


_LINEAR = next(workload for workload in RELEASED if workload.name == "fit-linear")

WORKLOADS = [
    FirstFit(**vars(_LINEAR) | {"name": "fit-linear-first"}),
    HeadOnly("head-only", "resnet18", (64, 10), (128, 3, 112, 112)),
]
