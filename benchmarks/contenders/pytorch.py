"""torch, eager and compiled."""

import torch
import torch._dynamo  # the first optimiser would import it inside the timed call

from ..agreement import fit_result
from ..networks import mlp
from . import Contender
from .autograd import forward_and_backward


def passes(workload, case, settings, transform=lambda network: network):
    network = workload.network().to(settings.torch_device)
    return forward_and_backward(transform(network), list(network.parameters()), workload, case, settings)


def fit(workload, case, settings, transform=lambda function: function):
    torch.set_num_threads(settings.threads)
    network = mlp(workload.features, *workload.hidden, 1).to(settings.torch_device)
    weights = list(network.parameters())
    rule = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[workload.solver]

    @transform
    def loss_of(x, y):
        return 0.5 * torch.nn.functional.mse_loss(network(x), y)

    def call():
        for weight, value in zip(weights, case.start.values(), strict=True):
            weight.data.copy_(torch.tensor(value.T).reshape(weight.shape))
        X, y = (torch.as_tensor(array, device=settings.torch_device) for array in (case.X, case.y[:, None]))
        batches = list(zip(X.split(workload.batch), y.split(workload.batch), strict=True))
        optimiser = rule(weights, workload.rate, fused=True)
        curve = []
        for _ in range(workload.epochs):
            losses = []
            for batch in batches:
                optimiser.zero_grad()
                loss = loss_of(*batch)
                loss.backward()
                optimiser.step()
                losses.append(loss.detach())
            curve.append(torch.stack(losses).mean().item())
        return curve

    return Contender(call, lambda curve: fit_result(curve, [weight.numpy(force=True).T for weight in weights]))


def compiled_passes(workload, case, settings):
    return passes(workload, case, settings, torch.compile)


def compiled_fit(workload, case, settings):
    return fit(workload, case, settings, torch.compile)
