"""ortbridge under torch's autograd."""

import torch

from ortbridge import OnnxModule, TorchOrtFactory, trainable_weights
from ortbridge.profiling import add_hook

from .autograd import forward_and_backward

# The bridge may build anew for a shape that keeps coming; after this many calls with no build it has settled.
_CALLS_WITHOUT_BUILD = 4


def passes(workload, case, settings):
    if workload.through_function or settings.gradients != "ortbridge":
        cls = TorchOrtFactory(case.model, providers=settings.device, gradients=settings.gradients).create_class()
        values = trainable_weights(case.model)
        weights = [
            torch.tensor(values[name], device=settings.torch_device, requires_grad=True) for name in cls.weight_names
        ]
        contender = forward_and_backward(
            lambda *inputs: cls.apply(*inputs, *weights), weights, workload, case, settings
        )
    else:
        module = OnnxModule(case.model, providers=settings.device).to(settings.torch_device)
        contender = forward_and_backward(module, list(module.parameters()), workload, case, settings)
    return contender._replace(warm_up=lambda: _until_built(contender.call))


def _until_built(call):
    phases = []
    handle = add_hook(lambda event: phases.append(event.name))
    calm = 0
    while calm < _CALLS_WITHOUT_BUILD:
        phases.clear()
        call()
        calm = 0 if "build" in phases else calm + 1
    handle.remove()
