"""`.float()`, `.double()`, `.half()` and autocast."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ortbridge import OnnxModule, trainable_weights
from tests.models import parse, randn, run

NAMES = {np.float16: "float16", np.float32: "float"}


def layer(dtype):
    text = f"g ({NAMES[dtype]}[N,32] x) => ({NAMES[dtype]}[N,32] y) {{ a = MatMul(x, w)  b = Mul(a, c)  y = Erf(b) }}"
    return parse(text, w=randn(32, 32, dtype=dtype) / 8, c=dtype(0.5))


@pytest.mark.filterwarnings("ignore:training float16")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_a_module_computes_in_the_type_it_was_cast_to(stored, dtype):
    module = nn.Sequential(OnnxModule(layer(stored))).to(dtype)[0]
    x = torch.tensor(randn(4, 32)).to(dtype)
    for own in (module, pickle.loads(pickle.dumps(module))):
        y, expected = own(x), (x @ own.w * 0.5).erf()
        tolerance = {torch.float16: 1e-2, torch.float32: 1e-5, torch.float64: 1e-6}[dtype]
        results = [(z, *torch.autograd.grad(z.sum(), own.w)) for z in (y, expected)]
        assert_close(*results, atol=tolerance, rtol=tolerance)
        assert trainable_weights(own.to_model())["w"].dtype == stored


def test_a_float16_file_trains_in_float32_and_is_saved_as_it_was():
    module, x = OnnxModule(layer(np.float16)).float(), torch.tensor(randn(4, 32))
    optimiser, before = torch.optim.Adam(module.parameters(), 1e-2), module(x).square().mean()
    for _ in range(10):
        optimiser.zero_grad()
        module(x).square().mean().backward()
        optimiser.step()
    assert module(x).square().mean() < before / 2
    (saved,) = run(module.to_onnx(), {"x": x.half().numpy()})
    assert_close(torch.tensor(saved), module(x).half(), atol=5e-3, rtol=0)


def test_training_in_half_precision_warns_once():
    module, x = OnnxModule(layer(np.float16)), torch.ones(1, 32).half()
    with warnings.catch_warnings(record=True, action="always") as caught:
        with torch.no_grad():
            module(x)
        OnnxModule(layer(np.float16), [])(x)
        assert not caught
        module(x), module(x)
    assert [".float()" in str(warning.message) for warning in caught] == [True]


def test_casting_to_its_own_type_leaves_a_model_as_it_was_written():
    model = parse("g (double[N,2] x) => (float[N,2] y) { f = Cast<to=1>(x)  y = MatMul(f, w) }", w=randn(2, 2))
    module, x = OnnxModule(model).float(), torch.ones(3, 2).double()
    assert_close(module(x), x.float() @ module.w)


def test_a_module_without_weights_takes_either_type():
    module, x = OnnxModule(parse("g (float[N] x) => (float[N] y) { y = Exp(x) }")).double(), torch.ones(2)
    assert_close([module(x), module(x.double())], [x.exp(), x.double().exp()])


def test_under_autocast_inputs_take_the_modules_type():
    first, module, x = nn.Linear(32, 32), OnnxModule(layer(np.float32)), torch.tensor(randn(4, 32))
    with torch.autocast("cpu", torch.bfloat16):
        y, hidden = module(first(x)), first(x)
    assert hidden.dtype == torch.bfloat16
    expected = module(hidden.float())
    assert_close(*[(z, *torch.autograd.grad(z.sum(), first.bias)) for z in (y, expected)])
