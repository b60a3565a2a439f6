"""Batching: torch.func's transforms over a small MLP, and a file for one row that is given several."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, vmap

from ortbridge import OnnxModule

from .. import networks
from ..agreement import keyed_by_weight
from ..contenders import OURS, Contender, our_module
from ..workloads import Pass, PassCase, Workload


@dataclass(frozen=True)
class RowsCase:
    model: Path
    X: np.ndarray
    y: np.ndarray


def _per_row(network, workload, case, settings):
    torch.set_num_threads(settings.threads)
    network = network.to(settings.device)
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    X, y = (torch.tensor(array, device=settings.device) for array in (case.X, case.y))

    def loss(weights, row, target):
        return (functional_call(network, weights, (row[None],)) - target).square().sum()

    transformed = vmap(hessian(loss, argnums=1) if workload.hessians else grad(loss), in_dims=(None, 0, 0))

    def call():
        return transformed(weights, X, y)

    def result(found):
        if workload.hessians:
            return {"hessians": {"all": found.cpu().numpy()}}
        keys = (next(iter(keyed_by_weight([(w.cpu().numpy(),) * 2]))) for w in weights.values())
        return {"gradients": {key: found[name].cpu().numpy() for key, name in zip(keys, weights, strict=True)}}

    return Contender(call, result, torch.cuda.synchronize if X.is_cuda else lambda: None, warm_up=call)


def our_rows(workload, case, settings):
    return _per_row(OnnxModule(case.model, providers=settings.device), workload, case, settings)


def torch_rows(workload, case, settings):
    return _per_row(workload.network(), workload, case, settings)


@dataclass(frozen=True)
class PerRow(Workload):
    """For each row, the gradient of its squared error for every weight of a tanh MLP, or its Hessian for the row."""

    name: str
    hessians: bool = False
    rows: int = 256
    widths: tuple = (16, 64, 64, 1)
    tolerance: float = 1e-3

    kind = "transform"

    @property
    def makers(self):
        return {OURS: our_rows, "torch": torch_rows}

    def network(self):
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Tanh() if type(layer) is nn.ReLU else layer for layer in networks.mlp(*self.widths)))

    def prepare(self, folder):
        rng, path = np.random.default_rng(0), Path(folder, f"{self.name}.onnx")
        X, y = (rng.standard_normal((self.rows, width), np.float32) for width in (self.widths[0], self.widths[-1]))
        networks.export(self.network(), torch.from_numpy(X[:1]), path)
        return RowsCase(path, X, y)

    def shrunk(self):
        return replace(self, rows=4)


@dataclass(frozen=True)
class TwoExports(PassCase):
    dynamic: Path


def dynamic_export(workload, case, settings):
    return our_module.passes(workload, replace(case, model=case.dynamic), settings)


@dataclass(frozen=True)
class FixedBatch(Pass):
    """A pass of a file that was exported for one row, against one from the same exporter with a dynamic batch."""

    dynamo: bool = False

    eager_peers = ("dynamic export",)

    @property
    def makers(self):
        return {OURS: our_module.passes, "dynamic export": dynamic_export}

    def prepare(self, folder):
        case, network = super().prepare(folder), self.network()
        x = torch.from_numpy(case.inputs["X"])
        paths = [Path(folder, f"{self.name}-{kind}.onnx") for kind in ("fixed", "dynamic")]
        dynamic = {"dynamic_shapes": [{0: "batch"}]} if self.dynamo else {"dynamic_axes": {"X": {0: "batch"}}}
        for path, rows, options in zip(paths, (1, 2), ({}, dynamic), strict=True):
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    network, (x[:rows],), str(path), input_names=["X"], dynamo=self.dynamo, verbose=False, **options
                )
        return TwoExports(paths[0], case.inputs, case.output_gradient, paths[1])


WORKLOADS = [
    PerRow("per-sample"),
    PerRow("per-row-hessians", hessians=True),
    FixedBatch("batch-one-torchscript", "resnet18", (), (8, 3, 224, 224)),
    FixedBatch("batch-one-dynamo", "resnet18", (), (8, 3, 224, 224), dynamo=True),
]
