"""Every row of the rule table, on the device against the CPU."""

import pytest
import torch
from torch.testing import assert_close

from ortbridge import OnnxModule, OrtBridgeError, ProviderError
from tests.rules.test_rules import every_sample

from . import DEVICE


def outputs_and_gradients(model, feeds, providers):
    inputs = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in feeds.values()]
    outputs = OnnxModule(model, [], providers=providers)(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    if seeded := [y for y in outputs if y.requires_grad]:
        torch.autograd.backward(seeded, [torch.randn(y.shape, generator=generator).to(y.dtype) for y in seeded])
    return [*outputs, *(x.grad for x in inputs)]


@every_sample
def test_a_row_is_right_or_refused(sample):
    model, feeds = sample.model()
    try:
        expected = outputs_and_gradients(model, feeds, "cpu")
    except (OrtBridgeError, TypeError) as error:
        pytest.skip(f"not a module on the CPU either: {error}")
    try:
        found = outputs_and_gradients(model, feeds, DEVICE)
    except ProviderError as error:
        # On WebGPU, the runtime can fail to copy an operand into the loop over experts. All else is restated.
        if DEVICE == "webgpu" and sample.op_type not in ("MoE", "QMoE"):
            raise
        pytest.xfail(str(error))
    assert_close(found, expected, rtol=2e-3, atol=2e-3, equal_nan=True)
