import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ortbridge import ModelError, UnsupportedOperatorError, gradient_model
from tests.models import parse, randn, run, session, skip_unless_opset

W, V = randn(4, 3), randn(3, 2)


def mlp(**options):
    text = "g (float[N,4] X) => (float[N,2] Y) { P = MatMul(X, W)\n H = Tanh(P)\n Y = MatMul(H, V) }"
    return parse(text, W=W, V=V, **options)


def names(items):
    return [item.name for item in items]


def test_signature_and_dimension_names():
    model = mlp()
    before = model.SerializeToString()
    derived = gradient_model(model, wrt=["V", "X"])
    assert names(derived.graph.input) == ["X", "Y_grad"]
    assert names(derived.graph.output) == ["Y", "V_grad", "X_grad"]
    assert derived.graph.output[2].type == model.graph.input[0].type
    assert model.SerializeToString() == before
    onnx.checker.check_model(derived, full_check=True)


def test_takes_bytes_and_paths(tmp_path):
    onnx.save(mlp(), tmp_path / "modèle 1.onnx")
    assert gradient_model(tmp_path / "modèle 1.onnx") == gradient_model(mlp().SerializeToString())


def test_inner_tensors_on_both_sides():
    x, g = randn(5, 4), randn(5, 3)
    h = np.tanh(x @ W)
    _, at_p, at_w, at_v = run(gradient_model(mlp(), wrt=["P", "W", "V"], of="H"), {"X": x, "H_grad": g})
    assert_allclose(at_p, g * (1 - h * h), atol=1e-5)
    assert_allclose(at_w, x.T @ at_p, atol=1e-5)
    assert_array_equal(at_v, np.zeros_like(V), strict=True)


def test_inner_tensor_that_a_lowering_restates():
    model = parse("g (float[2,3] X) => (float[2,3] Y) { D = Dropout(X)\n H = Mish(D)\n Y = Mul(H, X) }")
    x, g = randn(2, 3), randn(2, 3, seed=1)
    y, at_h, at_d, at_x = run(gradient_model(model, wrt=["H", "D", "X"]), {"X": x, "Y_grad": g})
    assert_allclose(at_h, g * x, atol=1e-6)
    assert_allclose(at_x - at_d, g * y / x, atol=1e-5)


def test_patterns_select_weights():
    assert names(gradient_model(mlp(), wrt="*").graph.output) == ["Y", "W_grad", "V_grad"]


def test_taken_names_get_a_number():
    model = parse("g (float[2] X, float[2] Y_grad) => (float[2] Y) { X_grad = Mul(X, Y_grad)\n Y = Neg(X_grad) }")
    derived = gradient_model(model, wrt="X")
    assert names(derived.graph.input) == ["X", "Y_grad", "Y_grad2"]
    assert names(derived.graph.output) == ["Y", "X_grad2"]
    x, factor, g = randn(3, 2)
    assert_allclose(run(derived, {"X": x, "Y_grad": factor, "Y_grad2": g})[1], -g * factor)


def test_applied_twice_gives_hessian_vector_products():
    x, g, v = randn(5, 4), randn(5, 2), randn(5, 4, seed=1)
    twice = gradient_model(gradient_model(mlp()), wrt=["X", "W"], of="X_grad")
    assert names(twice.graph.output) == ["Y", "X_grad", "X_grad2", "W_grad"]
    inputs, weight = torch.tensor(x, requires_grad=True), torch.tensor(W, requires_grad=True)
    y = torch.tanh(inputs @ weight) @ torch.tensor(V)
    (first,) = torch.autograd.grad(y, inputs, torch.tensor(g), create_graph=True)
    expected = torch.autograd.grad(first, [inputs, weight], torch.tensor(v))
    for got, wanted in zip(run(twice, {"X": x, "Y_grad": g, "X_grad_grad": v})[2:], expected, strict=True):
        assert_allclose(got, wanted, atol=1e-4)


def test_constant_that_was_folded_cannot_be_asked_for_later():
    model = parse("g (float[2] X) => (float[2] Y) { Y = Pow(X, E) }", E=np.float32(3))
    with pytest.raises(ModelError, match="no tensor 'E'"):
        gradient_model(gradient_model(model), wrt="E")
    twice = gradient_model(gradient_model(model, wrt=["X", "E"]), wrt="E", of="X_grad")
    x, ones = np.float32([1, 2]), np.ones(2, np.float32)
    found = run(twice, {"X": x, "Y_grad": ones, "X_grad_grad": ones})[-1]
    assert_allclose(found, np.sum(x**2 * (1 + 3 * np.log(x))), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"wrt": "h"}, "did you mean 'H'"), ({"of": "y"}, "did you mean 'Y'"), ({"wrt": []}, "no float inputs")],
)
def test_bad_names(options, message):
    with pytest.raises(ModelError, match=message):
        gradient_model(mlp(), **options)


def test_integer_tensor_has_no_gradient():
    model = parse("g (int64[2] I) => (float[2,3] Y) { Y = Gather(W, I) }", W=W)
    with pytest.raises(ModelError, match="'I' holds int64"):
        gradient_model(model, wrt="I")


def blocked_model():
    text = """g (float[2,4] X) => (float[2,2] Y) <float[2,4] A, float[2,4] B, float[2,3] C> {
        [first] A = acme.Warp(X)
        [beside] B = acme.Fold(X)
        S = Add(A, B)
        P = MatMul(S, W)
        [second] C = acme.Warp(P)
        Y = MatMul(C, V)
    }"""
    return parse(text, domains={"acme": 1}, W=W, V=V)


def test_every_blocker_is_listed_at_once():
    with pytest.raises(UnsupportedOperatorError) as raised:
        gradient_model(blocked_model())
    for text in ("3 node(s)", "acme.Warp", "'first', 'second'", "acme.Fold", "'beside'", "register_gradient"):
        assert text in str(raised.value)


def test_nodes_off_the_path_do_not_block():
    assert names(gradient_model(blocked_model(), wrt="V").graph.output) == ["Y", "V_grad"]
    with pytest.raises(UnsupportedOperatorError, match=r"1 node\(s\)"):
        gradient_model(blocked_model(), wrt="W")


@pytest.mark.parametrize(("floats", "bits", "back"), [("float", 6, 1), ("double", 7, 11)])
def test_path_through_the_bits_of_a_float_is_refused(floats, bits, back):
    skip_unless_opset(26)
    text = f"g ({floats}[2] X) => ({floats}[2] Y) {{ I = BitCast<to={bits}>(X)\n Y = BitCast<to={back}>(I) }}"
    with pytest.raises(UnsupportedOperatorError, match="BitCast is not differentiable"):
        gradient_model(parse(text, opset=26))


@pytest.mark.parametrize("optimise", [False, True])
def test_masked_softmax_gives_exact_zeros(optimise):
    text = "g (float[2,4] X, bool[2,4] M) => (float[2,4] Y) { S = Where(M, lowest, X)\n Y = Softmax(S) }"
    model = parse(text, lowest=np.float32(-np.inf))
    x, g, mask = randn(2, 4), randn(2, 4, seed=1), np.array([[0, 1, 0, 1], [0, 0, 0, 1]], bool)
    _, found = run(gradient_model(model), {"X": x, "M": mask, "Y_grad": g}, optimise)
    inputs = torch.tensor(x, requires_grad=True)
    inputs.masked_fill(torch.tensor(mask), -torch.inf).softmax(-1).backward(torch.tensor(g))
    assert_allclose(found, inputs.grad, atol=1e-6)
    assert not found[mask].any()


def test_one_graph_serves_a_batch_of_one_and_of_three():
    weight = randn(8, 4)
    model = parse("g (float[B,T,8] X) => (float[B,T,4] Y) { Y = MatMul(X, W) }", W=weight)
    runner = session(gradient_model(model, wrt=["X", "W"]), optimise=True)
    for batch in (1, 3):
        x, g = randn(batch, 5, 8), randn(batch, 5, 4)
        _, at_x, at_w = runner.run(None, {"X": x, "Y_grad": g})
        assert_allclose(at_x, g @ weight.T, atol=1e-5)
        assert_allclose(at_w, np.einsum("bti,btj->ij", x, g), atol=1e-5)


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("product", ["MatMul", "Gemm"])
def test_identity_transpose_into_a_product(product, optimise):
    weight, x, g = randn(3, 3), randn(3, 3, seed=1), randn(3, 3, seed=2)
    text = f"g (float[3,3] X) => (float[3,3] Y) {{ T = Transpose<perm=[0,1]>(X)\n Y = {product}(T, W) }}"
    _, at_x, at_w = run(gradient_model(parse(text, W=weight), wrt=["X", "W"]), {"X": x, "Y_grad": g}, optimise)
    assert_allclose(at_x, g @ weight.T, atol=1e-5)
    assert_allclose(at_w, x.T @ g, atol=1e-5)


def test_old_ir_version_gives_graphs_that_load():
    once = gradient_model(mlp(opset=15, ir_version=8))
    for derived in (once, gradient_model(once)):
        assert derived.ir_version <= 10  # the oldest supported runtime's limit
        assert names(session(derived, optimise=True).get_outputs()) == names(derived.graph.output)
