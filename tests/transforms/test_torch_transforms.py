"""torch's transforms over an OnnxModule, against the same over a network written in torch."""

import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap

from ortbridge import InputError, OnnxModule, UnsupportedOperatorError
from tests.models import parse, randn

WEIGHTS = {"A": randn(3, 5), "a": randn(5), "B": randn(5, 2)}
MLP = "g (float[N,3] X) => (float[N,2] Y) { h = Gemm(X, A, a)  t = Tanh(h)  Y = MatMul(t, B) }"
CNN = """g (float[N,2,5,5] X) => (float[N,3] Y) {
    c = Conv<pads=[1,1,1,1]>(X, K, k)  r = Relu(c)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    d = Conv<group=2>(p, L)  s = Sigmoid(d)  f = Flatten(s)  Y = Gemm<transB=1>(f, W) }"""


def mlp(x, w=None):
    w = w or {name: torch.tensor(array) for name, array in WEIGHTS.items()}
    return torch.tanh(x @ w["A"] + w["a"]) @ w["B"]


def cnn(x, w):
    pooled = torch.max_pool2d(torch.conv2d(x, w["K"], w["k"], padding=1).relu(), 2)
    return torch.conv2d(pooled, w["L"], groups=2).sigmoid().flatten(1) @ w["W"].T


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


def tensor(*shape, seed=0):
    return torch.tensor(randn(*shape, seed=seed))


@pytest.fixture(scope="module")
def module():
    return OnnxModule(parse(MLP, **WEIGHTS))


TRANSFORMS = {
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "grad": lambda f: grad(lambda x: f(x).sin().sum()),
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),))[1],
    "vmap": lambda f: lambda x: vmap(f, in_dims=1)(torch.stack([x, x * x], 1)),
}
CHAINS = [
    pytest.param(chain, marks=[pytest.mark.slow] * (length + ("jac" in "".join(chain)) > 2), id="-".join(chain))
    for length in (1, 2, 3)
    for chain in itertools.product(TRANSFORMS if length < 3 else ["grad", "jvp", "vmap"], repeat=length)
]


@pytest.mark.parametrize("chain", CHAINS)
def test_transforms_compose_in_any_order(module, chain):
    ours, theirs = module, mlp
    for name in chain:
        ours, theirs = TRANSFORMS[name](ours), TRANSFORMS[name](theirs)
    close(ours(tensor(2, 3)), theirs(tensor(2, 3)))


def test_hessians_per_row(module):
    ours, theirs = (vmap(hessian(lambda row, f=f: f(row[None]).square().sum()))(tensor(4, 3)) for f in (module, mlp))
    close(ours, theirs)


@pytest.mark.parametrize("network", ["mlp", "cnn"])
@pytest.mark.parametrize("what", ["per_sample", "ensemble", "tangent"])
def test_transforms_of_weights(network, what):
    arrays = {"K": randn(4, 2, 3, 3), "k": randn(4), "L": randn(2, 2, 1, 2), "W": randn(3, 4)}
    text, arrays, reference, x = (
        (MLP, WEIGHTS, mlp, tensor(4, 3)) if network == "mlp" else (CNN, arrays, cnn, tensor(4, 2, 5, 5))
    )
    module = OnnxModule(parse(text, **arrays))
    weights = {name: torch.tensor(array) for name, array in arrays.items()}

    def apply(f):
        if what == "per_sample":
            return vmap(grad(lambda w, row: f(row[None], w).square().sum()), in_dims=(None, 0))(weights, x)
        if what == "tangent":
            return jvp(lambda w: f(x, w), (weights,), ({name: w.cos() for name, w in weights.items()},))
        return vmap(lambda w: f(x, w))({name: torch.stack([w, w / 2, -w]) for name, w in weights.items()})

    close(apply(lambda x, w: functional_call(module, w, (x,))), apply(reference))


def test_an_ordinary_backward_pass_through_vmap_and_jvp(module):
    def gradients(f):
        x = tensor(3, 2, 3).requires_grad_()
        loss = vmap(f)(x).square().sum() + jvp(f, (x[0],), (x[1],))[1].square().sum()
        return torch.autograd.grad(loss, x)

    close(gradients(module), gradients(mlp))


@pytest.mark.parametrize("with_grad", [False, True])
def test_dual_tensors(module, with_grad):
    def tangent(f):
        with forward_ad.dual_level(), torch.set_grad_enabled(with_grad):
            return forward_ad.unpack_dual(f(forward_ad.make_dual(tensor(2, 3), tensor(2, 3, seed=1))))

    close(tangent(module), tangent(mlp))


@pytest.mark.parametrize("dual", ["input", "gradient"])
def test_tangents_pass_through_a_backward_pass(module, dual):
    def tangent(f):
        x, g = tensor(2, 3).requires_grad_(), tensor(2, 2)
        with forward_ad.dual_level():
            x, g = (forward_ad.make_dual(x, x.cos()), g) if dual == "input" else (x, forward_ad.make_dual(g, g.cos()))
            return forward_ad.unpack_dual(torch.autograd.grad(f(x), x, g)[0])

    close(tangent(module), tangent(mlp))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorised_jacobians_and_hessians(module, strategy):
    x = tensor(2, 3)
    close(functional.jacobian(module, x, vectorize=True, strategy=strategy), functional.jacobian(mlp, x))
    ours = functional.hessian(lambda x: module(x).square().sum(), x, vectorize=True, outer_jacobian_strategy=strategy)
    close(ours, functional.hessian(lambda x: mlp(x).square().sum(), x))


def test_batched_gradients_can_be_differentiated(module):
    def gradients(f):
        x = tensor(2, 3).requires_grad_()
        (first,) = torch.autograd.grad(f(x), x, tensor(4, 2, 2), is_grads_batched=True, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    close(gradients(module), gradients(mlp))


def test_integer_outputs_and_inputs_have_no_tangent():
    text = "g (float[N] X, int64[K] I) => (int64 M, float[K] Y) { M = ArgMax<keepdims=0>(X)  Y = Gather(X, I) }"
    module, indices = OnnxModule(parse(text)), torch.tensor([2, 0, 2])
    close(jacfwd(lambda x: module(x, indices)[1])(tensor(3)), torch.eye(3)[indices])
    largest, picked = vmap(module, in_dims=(0, None))(tensor(4, 3), indices)
    close((largest, picked), (tensor(4, 3).argmax(1), tensor(4, 3)[:, indices]))


def test_an_index_out_of_range_never_reads_the_next_example():
    module = OnnxModule(parse("g (float[3] X, int64[1] I) => (float[1] Y) { Y = Gather(X, I) }"))
    with pytest.raises(InputError):
        vmap(module)(tensor(2, 3), torch.tensor([[3], [0]]))


def test_a_wrong_shape_is_named_as_the_caller_sees_it(module):
    with pytest.raises(InputError, match=r"input 'X' must have shape \[\?, 3\], but has \[2, 4\]"):
        vmap(module)(tensor(5, 2, 4))


@pytest.mark.parametrize("draw", ["RandomNormalLike(X)", "RandomNormal<shape=[3]>()"])
def test_each_example_draws_its_own_random_numbers(draw):
    module = OnnxModule(parse(f"g (float[3] X) => (float[3] Y) {{ n = {draw}  Y = Mul(X, n) }}"))
    assert len(np.unique(vmap(module, randomness="different")(torch.ones(4, 3)))) == 12
    with pytest.raises(InputError, match="randomness='different'"):
        vmap(module, randomness="same")(torch.ones(4, 3))
    with pytest.raises(UnsupportedOperatorError, match="random numbers again"):
        jvp(module, (torch.ones(3),), (torch.ones(3),))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness_and_its_tangent_has_the_same_mask(randomness):
    module = OnnxModule(parse("g (float[64] X) => (float[64] Y) { Y = Dropout(X) }"), dropout="train")
    y, tangent = vmap(lambda x: jvp(module, (x,), (x,)), randomness=randomness)(torch.ones(2, 64))
    assert torch.equal(y, tangent)
    assert torch.equal(y[0], y[1]) == (randomness == "same")
