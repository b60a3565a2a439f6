"""The forward and backward pass that ortbridge and torch both go through."""

import torch
import torch.fx.experimental.symbolic_shapes  # with sympy; torch would import it in the first backward pass

from ..agreement import pass_result
from . import Contender


def forward_and_backward(forward, weights, workload, case, settings):
    torch.set_num_threads(settings.threads)
    inputs = [torch.tensor(value, device=settings.torch_device) for value in case.inputs.values()]
    output_gradient = torch.tensor(case.output_gradient, device=settings.torch_device)
    leaves = [*weights, inputs[0].requires_grad_()] if workload.input_gradient else weights

    def call():
        for leaf in leaves:
            leaf.grad = None
        output = forward(*inputs)
        output.backward(output_gradient)
        return output

    def result(output):
        pairs = [(leaf.numpy(force=True), leaf.grad.numpy(force=True)) for leaf in leaves]
        return pass_result(output.numpy(force=True), pairs)

    def wait():
        if output_gradient.is_cuda:
            torch.cuda.synchronize(output_gradient.device)

    return Contender(call, result, wait, warm_up=call)
