"""Skipping zero rows of a gradient, and computing only the positions that are read."""

import numpy as np
import onnx
import pytest
import torch
from torch.testing import assert_close

from ortbridge import OnnxModule
from ortbridge._compile.forward import Forward
from ortbridge._compile.model_function import ModelFunction
from ortbridge._model.source import Source
from ortbridge._runtime.target import tuning_is_on
from ortbridge._tuning.selections import select_early
from tests.models import parse, randn

LAYERS = "p = MatMul(x, a)  h = Tanh(p)  q = MatMul(h, b)  z = Add(q, x)"
needs_tuning = pytest.mark.skipif(not tuning_is_on(), reason="tuning is off")


def layers(tail="y = Identity(z)", inputs=""):
    text = f"g (float[B,T,192] x{inputs}) => (y) {{ {LAYERS}  {tail} }}"
    return parse(text, a=randn(192, 192) / 14, b=randn(192, 192, seed=1) / 14, one=[1], two=[2])


def in_torch(x, module):
    return (x @ module.a).tanh() @ module.b + x


def operators(y, skips_rows):
    model = y.grad_fn.plan.backward((), skips_rows)[0]._runner.session.origins
    return {name.rpartition("/")[2].rstrip("0123456789") for name in model}


@needs_tuning
@pytest.mark.parametrize("spoilt", [None, "x", "a", "seed"])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_zero_rows_change_neither_values_nor_which_are_finite(share, spoilt):
    module = OnnxModule(layers())
    for length in (20, 24):
        x, seed = torch.tensor(randn(3, length, 192)), torch.tensor(randn(3, length, 192, seed=1))
        seed[:, round(share * length) :] = 0
        if spoilt:
            {"x": x[0], "a": module.a.data, "seed": seed[1]}[spoilt][-1, 5] = np.inf if spoilt != "seed" else np.nan
        y, wanted = module(x.requires_grad_()), [x, module.a, module.b]
        for found, expected in zip(
            *(torch.autograd.grad(z, wanted, seed) for z in (y, in_torch(x, module))), strict=True
        ):
            assert_close(found.isfinite(), expected.isfinite())
            assert_close(found[found.isfinite()], expected[found.isfinite()], atol=1e-4, rtol=1e-4)
        assert list(y.grad_fn.plan._backward) == [((), share < 1)]
    assert "NonZero" in operators(y, True) - operators(y, False)


@needs_tuning
def test_a_mask_inside_the_graph_skips_rows_too():
    pooling = "f = Cast<to=1>(mask)  w = Unsqueeze(f, two)  k = Mul(z, w)  y = ReduceSum<keepdims=0>(k, one)"
    module, x = OnnxModule(layers(pooling, ", int64[B,T] mask")), torch.tensor(randn(3, 20, 192))
    mask = (torch.arange(20) < torch.tensor([[20], [3], [0]])).long()
    y, expected = module(x, mask), (in_torch(x, module) * mask[..., None]).sum(1)
    assert "NonZero" in operators(y, False)
    assert_close(
        *(torch.autograd.grad(z.sin().sum(), [module.a, module.b]) for z in (y, expected)), atol=1e-3, rtol=1e-4
    )


@needs_tuning
def test_a_product_that_skips_rows_takes_the_factor_after_it():
    text = "g (float[B,T,192] x) => (y) <float half = {0.5}> { h = Mul(x, half)  y = MatMul(h, a) }"
    module = OnnxModule(parse(text, a=randn(192, 192) / 14))
    x, seed = torch.tensor(randn(3, 20, 192), requires_grad=True), torch.tensor(randn(3, 20, 192, seed=1))
    seed[:, 8:] = 0
    y = module(x)
    assert_close(*(torch.autograd.grad(z, [x, module.a], seed) for z in (y, x / 2 @ module.a)), atol=1e-4, rtol=1e-4)
    model = onnx.load_from_string(y.grad_fn.plan.backward((), True)[0]._runner.session.model_bytes)
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    for branch in choice.attribute:
        assert 0.5 in [a.f for node in branch.g.node for a in node.attribute if a.name == "alpha"]


ATTENTION = """q = MatMul(x, a)  k = MatMul(x, b)  r = Reshape(q, heads)  u = Transpose<perm=[0,2,1,3]>(r)
    s = Reshape(k, heads)  t = Transpose<perm=[0,2,3,1]>(s)  v = Transpose<perm=[0,2,1,3]>(s)  e = MatMul(u, t)
    p = Softmax(e)  c = MatMul(p, v)  d = Transpose<perm=[0,2,1,3]>(c)  shape = Shape(q)  f = Reshape(d, shape)
    g = Add(f, x)  n = LayerNormalization(g, scale)  z = MatMul(n, a)"""
PICKS = {
    "y = Gather<axis=1>(z, zero)": 4,
    "y = Gather<axis=-2>(z, ends)": 4,
    "y = Slice(z, last, far, one)": 4,
    "y = Gather<axis=2>(z, zero)": 0,
    "i = Gather<axis=1>(z, zero)  j = Gather<axis=1>(n, last)  y = Add(i, j)": 1,
    "m = ReduceMean(z, one)  i = Slice(z, last, far, one)  y = Add(i, m)": 0,
    "m = Softmax<axis=1>(z)  y = Gather<axis=1>(m, zero)": 0,
}


@pytest.mark.parametrize("sizes", ["B,T", "2,8", "1,8"])
@pytest.mark.parametrize("pick", PICKS)
def test_products_run_only_on_the_positions_that_are_read(pick, sizes, monkeypatch):
    numbers = {"heads": [0, 0, 2, 3], "zero": 0, "ends": [0, -1], "last": [-1], "far": [2**62], "one": [1]}
    weights = {"a": randn(6, 6), "b": randn(6, 6, seed=1), "scale": randn(6)}
    model = parse(f"g (float[{sizes},6] x) => (y) {{ {ATTENTION}  {pick} }}", **weights, **numbers)
    graph = ModelFunction(Forward(Source.load(model)), ["x"], [], ["y"]).graph
    tokens = graph.inputs[0].shape[1]
    products = [node for node in select_early(graph).nodes() if node.kind == "MatMul"]
    assert sum(node.outputs[0].shape[-2] != tokens for node in products) == PICKS[pick]
    results = []
    for tuning in "01":
        monkeypatch.setenv("ORTBRIDGE_TUNING", tuning)
        module, x = OnnxModule(model), torch.tensor(randn(1 + (sizes != "1,8"), 8, 6), requires_grad=True)
        y = module(x)
        results.append((y, *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])))
    assert_close(*results, atol=1e-3, rtol=1e-3)
