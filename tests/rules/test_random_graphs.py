"""Random compositions, with broadcasting, shared values and dynamic sizes, against torch."""

import pytest
import torch

import ortbridge
from tests.models import session

from .random_graphs import RandomModel

every_seed = pytest.mark.parametrize(
    "seed", [*range(25), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(25, 500))]
)


def assert_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        scale = max(1.0, theirs.detach().abs().max().item())
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=2e-4 * scale)


@every_seed
def test_gradient_model(seed):
    random = RandomModel(seed)
    derived = ortbridge.gradient_model(random.onnx(), wrt=[*random.inputs, *random.weights])
    for optimise in (False, True):
        runner = session(derived, optimise)
        for run in random.runs:
            seeds, expected = random.expected(run)
            feeds = {name: run[name].detach().numpy() for name in random.inputs}
            feeds |= {f"{name}_grad": g.numpy() for name, g in zip(random.float_outputs, seeds, strict=True)}
            assert_close(runner.run(None, feeds), [*(run[name] for name in random.float_outputs), *expected])


@every_seed
@pytest.mark.parametrize("tuning", ["0", "1"], ids=["untuned", "tuned"])
def test_module(seed, tuning, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_TUNING", tuning)
    random = RandomModel(seed)
    module = ortbridge.OnnxModule(random.onnx(), random.weights)
    for run in random.runs:
        seeds, expected = random.expected(run)
        inputs = [run[name].detach().requires_grad_() for name in random.inputs]
        outputs = module(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        variables = [*inputs, *(module.weights[name] for name in random.weights)]
        found = torch.autograd.grad(outputs, variables, seeds, materialize_grads=True)
        assert_close([*outputs, *found], [*(run[name] for name in random.float_outputs), *expected])
