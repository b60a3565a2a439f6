"""Calls that are easy to get wrong, each at two static shapes and through the generic graph."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ortbridge import OnnxModule, OrtBridgeError, UnsupportedOperatorError, register_gradient
from tests.gradients.conftest import restored_rules  # noqa: F401
from tests.models import parse, randn

from .test_function import leaf

ROWS = (2, 3, 5)
W, B = randn(4, 4), randn(4)


@pytest.fixture(autouse=True, params=["1", "0"], ids=["tuned", "untuned"])
def tuning(request, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_TUNING", request.param)


def module_of(body, outputs="float[N,4] y", **initializers):
    return OnnxModule(parse(f"g (float[N,4] x) => ({outputs}) {{ {body} }}", opset=20, **initializers))


def assert_follows(module, twin, pick=lambda y: y):
    for rows in ROWS:
        x = leaf(rows, 4)
        ours, theirs = pick(module(x)), twin(x)
        assert_close(ours, theirs)
        seed = torch.tensor(randn(*ours.shape, seed=1))
        assert_close(torch.autograd.grad(ours, x, seed), torch.autograd.grad(theirs, x, seed))


def amplified(y):
    """The same value with three times the gradient."""
    return y.detach() + 3 * (y - y.detach())


def affine(x):
    return x @ torch.tensor(W) + torch.tensor(B)


AFFINE = "p = MatMul(x, w)\n y = Add(p, b)"
GELU = "u = Div(x, root)\n e = Erf(u)\n s = Add(e, one)\n p = Mul(x, s)\n y = Mul(p, half)"
BRANCH = """s = ReduceSum(x)\n c = Equal(s, s)
    y = If(c) <then_branch = t () => (p) {p = Sin(x)}, else_branch = e () => (q) {q = Cos(x)}>"""
NUMBERS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5), "two": np.float32(2)}


@pytest.mark.parametrize(
    ("op_type", "rule", "body", "twin"),
    [
        ("MatMul", lambda g, y, a, b: (3 * g @ W.T.copy(), None), AFFINE, lambda x: amplified(affine(x))),
        ("Add", lambda g, y, a, b: (3 * g, g), AFFINE, lambda x: amplified(affine(x))),
        ("Identity", lambda g, y, x: 3 * g, "y = Identity(x)", amplified),
        ("Cast", lambda g, y, x, **_: 3 * g, "y = Cast<to=1>(x)", amplified),
        ("Pow", lambda g, y, x, e: (6 * g * x, None), "y = Pow(x, two)", lambda x: amplified(x * x)),
        ("Erf", lambda g, y, x: None, GELU, lambda x: x * (0.5 + 0.5 * torch.erf(x / 2**0.5)).detach()),
    ],
)
def test_a_users_rule_survives_tuning(op_type, rule, body, twin):
    register_gradient(op_type)(rule)
    assert_follows(module_of(body, w=W, b=B, **NUMBERS), twin)


@pytest.mark.parametrize(
    ("op_type", "body", "twin"),
    [
        ("Gemm", AFFINE, affine),
        ("Gelu", GELU, nn.functional.gelu),
        ("Mul", "y = Mish(x)", nn.functional.mish),
        ("Identity", BRANCH, torch.sin),
    ],
)
def test_a_users_rule_leaves_other_operators_alone(op_type, body, twin):
    register_gradient(op_type)(lambda g, y, *inputs, **_: [None] * len(inputs))
    assert_follows(module_of(body, w=W, b=B, **NUMBERS), twin)


def test_a_users_rule_that_training_mode_would_drop_is_refused():
    register_gradient("Dropout")(lambda g, y, *inputs: g[0])
    with pytest.raises(UnsupportedOperatorError, match="rule of Dropout"):
        module_of("y = Dropout(x, half, on)", on=np.True_, **NUMBERS)


def with_function(arguments, body, **initializers):
    text = f"""g (float[N,4] x) => (y) {{ y = local.F({arguments}) }}
    <domain: "local", opset_import: ["": 18]> F ({arguments}) => (y) {{ {body} }}"""
    return parse(text, domains={"local": 1}, **initializers)


def test_a_users_rule_for_a_function_that_holds_a_weight():
    register_gradient("F", "local")(lambda g, y, x: 3 * g)
    model = with_function("x", "k = Constant<value=float[4]{1, 2, 3, 4}>()\n y = Add(x, k)")
    assert_follows(OnnxModule(model, []), lambda x: amplified(x + torch.arange(1, 5)))
    with pytest.raises(UnsupportedOperatorError, match=r"'F\.k', which it reads inside"):
        OnnxModule(model)


def test_statistics_that_a_users_rule_would_hide_are_refused():
    register_gradient("F", "local")(lambda g, y, x, *rest: (g, *[None] * 4))
    model = with_function("x, s, b, m, v", "y = BatchNormalization(x, s, b, m, v)", s=B, b=-B, m=0 * B, v=B * B)
    with pytest.raises(UnsupportedOperatorError, match="function with a registered gradient"):
        OnnxModule(model, batch_norm="train")


@pytest.mark.parametrize("unfit", ["Add(x, k)", "MatMul(k, x)"])
def test_sizes_that_fit_only_the_branch_taken(unfit):
    assert_follows(module_of(BRANCH.replace("Cos(x)", unfit), k=randn(7, 4)), torch.sin)


def test_a_bfloat16_weight_that_is_read_twice():
    body = "p = Cast<to=1>(w)\n t = Transpose(w)\n q = Cast<to=1>(t)\n h = MatMul(x, p)\n y = MatMul(h, q)"
    model = parse(f"g (float[N,4] x) => (y) {{ {body} }}", w=W.astype(ml_dtypes.bfloat16))
    module, x = OnnxModule(model, ["w"]), leaf(3, 4)
    twin = x @ module.w.float() @ module.w.T.float()
    assert_close(*(torch.autograd.grad(y.sum(), module.w) for y in (module(x), twin)))


@pytest.mark.parametrize(
    "body",
    [
        "y, z = Loop(n, , x, x) <body = o (j, go, u, v) => (on, a, r) {on = Identity(go)\n a = Sin(u)\n r = Sqrt(v)}>",
        """s = ReduceSum(x)\n c = Equal(s, s)\n y, z = If(c) <then_branch = t () => (p, q) {p = Sin(x)\n q = Sqrt(x)},
        else_branch = e () => (u, v) {u = Neg(x)\n v = Neg(x)}>""",
    ],
    ids=["Loop", "If"],
)
def test_an_unused_output_spreads_no_nan_through_a_body(body):
    assert_follows(module_of(body, "y, z", n=np.int64(1)), torch.sin, lambda outputs: outputs[0])


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_unused_output_spreads_no_nan_through_a_split(create_graph):
    body = "a, b = Split<axis=1, num_outputs=2>(x)\n y = Sin(a)\n c = Sub(b, b)\n d = Mul(c, b)\n z = Sqrt(d)"
    module = module_of(body, "float[N,2] y, float[N,2] z")
    for rows in ROWS:
        x = leaf(rows, 4)
        ours = torch.autograd.grad(module(x)[0].sum(), x, create_graph=create_graph)
        assert_close(ours, torch.autograd.grad(x[:, :2].sin().sum(), x))


@pytest.mark.parametrize("body", ["e = Expand(b, s)\n y = Sin(e)", "y = ConstantOfShape(s)"])
def test_second_derivatives_of_an_input_whose_shape_alone_is_read(body):
    module = module_of(f"s = Shape(x)\n {body}", b=B)
    for rows in ROWS:
        x = leaf(rows, 4)
        wrt = [x, *module.parameters()]
        dx, *rest = torch.autograd.grad(module(x).sum(), wrt, create_graph=True, materialize_grads=True)
        assert not dx.any()
        if "Sin" in body:
            assert_close(torch.autograd.grad(rest[0].sum(), wrt[1])[0], -rows * wrt[1].sin())


@pytest.mark.parametrize(
    "head",
    [torch.sgn, lambda y: nn.functional.embedding(torch.tensor([1, 1, 0]), y, sparse=True)],
    ids=["without memory", "sparse"],
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_that_torch_does_not_store_densely(head, create_graph):
    module, x = module_of(AFFINE, w=W, b=B), leaf(3, 4)
    (ours,) = torch.autograd.grad(head(module(x)).sum(), x, create_graph=create_graph)
    y = affine(x)
    (seed,) = torch.autograd.grad(head(y).sum(), y)
    assert_close(ours, (seed.to_dense() + torch.zeros(3, 4)) @ torch.tensor(W).T)


def test_a_product_of_unknown_rank():
    module = module_of("s = Squeeze(x)\n y = Gemm<transB=1>(s, w, b)", w=W.T.copy(), b=B)
    assert_follows(module, affine)


def test_outputs_own_their_memory():
    body = """y = Identity(x)\n z = Identity(x)\n k = Identity(b)\n n = Neg(half)\n s = ReduceSum(x)\n c = Equal(s, s)
    i = If(c) <then_branch = t () => (p) {p = Identity(x)}, else_branch = e () => (q) {q = Neg(x)}>
    l = Loop(never, c, x) <body = o (j, go, v) => (on, u) {on = Identity(go)\n u = Neg(v)}>
    """
    model = parse(f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}", b=B, never=np.int64(0), **NUMBERS)
    module = OnnxModule(model, ["b"], outputs=["x", "y", "z", "y", "b", "k", "n", "half", "i", "l"])
    for rows in (*ROWS, 5):
        x = leaf(rows, 4)
        expected = [t.detach().clone() for t in (x, x, x, x, *[torch.tensor(B)] * 2, *torch.tensor([-0.5, 0.5]), x, x)]
        for output, value in zip(module(x), expected, strict=True):
            assert_close(output, value)
            output.zero_()
        assert_close(x, expected[0])


@pytest.mark.parametrize("width", [4, 768])
def test_a_written_out_normalisation_far_from_zero(width):
    body = """m = ReduceMean(x, last)\n c = Sub(x, m)\n q = Pow(c, two)\n v = ReduceMean(q, last)
    e = Add(v, epsilon)\n r = Sqrt(e)\n y = Div(c, r)"""
    model = parse(f"g (float[N,{width}] x) => (y) {{ {body} }}", last=[-1], epsilon=np.float32(1e-5), **NUMBERS)
    x, seed = (torch.tensor(randn(3, width)) + 3000).requires_grad_(), torch.tensor(randn(3, width, seed=1))
    results = [OnnxModule(model)(x), nn.functional.layer_norm(x.double(), [width]).float()]
    assert_close(*[(y, *torch.autograd.grad(y, x, seed)) for y in results], atol=1e-2, rtol=0)


@pytest.mark.parametrize("second", ["m, v", "m2, v2"], ids=["directly", "through Identity"])
def test_batch_norms_whose_statistics_an_exporter_merged(second):
    body = f"""m2 = Identity(m)\n v2 = Identity(v)\n h = BatchNormalization(x, s, b, m, v)
    e = Exp(h)\n y = BatchNormalization(e, s, b, {second})"""
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    model = parse(f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}", s=ones, b=zeros, m=zeros, v=ones)
    module, first, last = OnnxModule(model, batch_norm="train"), nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    x = leaf(5, 4)
    for training in (True, False):
        for part in (module, first, last):
            part.train(training)
        assert_close(module(x), last(first(x).exp()))


def test_a_parametrised_module_can_be_copied():
    module = nn.utils.parametrizations.weight_norm(module_of(AFFINE, w=W, b=B), "w")
    twin = copy.deepcopy(module)
    nn.init.zeros_(module.b)
    assert_follows(twin, affine)


def test_a_models_own_row_sums_keep_rows_apart_and_check_indices():
    text = """g (float[5,4] x, int64[5,1] rows) => (y) { s = Shape(x)\n i = Expand(rows, s)
    zeros = ConstantOfShape(size)\n y = ScatterElements<reduction="add">(zeros, i, x) }"""
    module, x, rows = OnnxModule(parse(text, size=[20, 4])), torch.ones(5, 4), torch.tensor([0, 3, 3, 7, 9])
    x[0] = torch.inf
    assert_close(module(x, rows[:, None]), torch.zeros(20, 4).index_add(0, rows, x))
    with pytest.raises(OrtBridgeError):
        module(x, rows[:, None] + 20)


def test_batched_gradients():
    module, x = module_of(AFFINE, w=W, b=B), leaf(2, 4)
    assert_close(torch.autograd.functional.jacobian(module, x, vectorize=True), torch.func.jacrev(affine)(x))
    assert_close(torch.func.jacrev(module)(x), torch.func.jacrev(affine)(x))
