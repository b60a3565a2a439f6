import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ortbridge
from ortbridge import ModelError, UnsupportedOperatorError, gradient_model, op, register_gradient
from tests.models import parse, randn, run

X, G = randn(2, 3), randn(2, 3, seed=1)


def single(node, **initializers):
    return parse(f"g (float[2,3] X) => (float[2,3] Y) {{ Y = {node} }}", **initializers)


def gradients(model, **options):
    return run(gradient_model(model, **options), {"X": X, "Y_grad": G})


def with_function():
    text = """g (float[2,3] X) => (float[2,3] Y) { Y = local.Snap<step=0.25>(X) }
    <domain: "local", opset_import: ["": 18]>
    Snap <step> (x) => (y) { s = Constant<value_float: float = @step>()\n q = Div(x, s)\n r = Round(q)\n y = Mul(r, s) }
    """
    return parse(text, domains={"local": 1})


def test_rule_replaces_a_zero_derivative():
    assert not gradients(single("Round(X)"))[1].any()
    register_gradient("Round")(lambda g, y, x: g)
    assert_array_equal(gradients(single("Round(X)"))[1], G)


@pytest.mark.parametrize("node", ["Tanh", "Mish", "Dropout"], ids=["rule", "function body", "lowering"])
def test_rule_replaces_the_built_in_answer(node):
    register_gradient(node, "ai.onnx")(lambda g, y, x: (g[0] if node == "Dropout" else g) * op.Cos(x))
    assert_allclose(gradients(single(f"{node}(X)"))[1], G * np.cos(X), atol=1e-6)


def test_rule_for_a_function_of_the_model():
    @register_gradient("Snap", domain="local")
    def snap(g, y, x, *, step):
        return g * step + y

    y, found = gradients(with_function())
    assert_array_equal(y, np.round(X * 4) / 4)
    assert_allclose(found, G * 0.25 + y, atol=1e-6)


def test_rule_reaches_the_module():
    register_gradient("Snap", domain="local")(lambda g, y, x, step: g * step)
    x = torch.tensor(X, requires_grad=True)
    ortbridge.OnnxModule(with_function())(x).backward(torch.tensor(G))
    assert_allclose(x.grad, G * 0.25)


def test_broadcasting_is_undone_and_unwanted_gradients_are_not_built():
    register_gradient("Add")(lambda g, y, a, b: (lambda: pytest.fail("not wanted"), lambda: 2 * g))
    assert_allclose(gradients(single("Add(X, B)", B=randn(3)), wrt="B")[1], 2 * G.sum(0), atol=1e-6)


def test_several_outputs_arrive_as_tuples():
    @register_gradient("Split")
    def split(g, y, x, **attributes):
        assert g[0] is None
        return op.Concat(y[0], g[1], axis=0)

    model = parse("g (float[2,3] X) => (float[1,3] Y) { A, Y = Split<num_outputs=2>(X) }")
    assert_array_equal(run(gradient_model(model), {"X": X, "Y_grad": G[:1]})[1], [X[0], G[0]])


def test_ignored_attribute_is_refused():
    register_gradient("LeakyRelu")(lambda g, y, x: g)
    with pytest.raises(UnsupportedOperatorError, match="attribute 'alpha'"):
        gradient_model(single("LeakyRelu<alpha=0.5>(X)"))


def test_input_left_off_is_refused():
    register_gradient("Mul")(lambda g, y, a, b: g * b)
    with pytest.raises(UnsupportedOperatorError, match="no gradient for input 1"):
        gradient_model(single("Mul(W, X)", W=randn(3)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, y, x: 1.0, "float in place of a graph value"),
        (lambda g, y, x: op.Cast(g, to=11), "float64 in place of float32"),
        (lambda g, y, x: op.Transpose(g), "shape"),
        (lambda g, y, x: op.ReduceSum(g, keepdims=0), "shape"),
    ],
)
def test_result_of_the_wrong_type(rule, message):
    register_gradient("Sin")(rule)
    with pytest.raises(ModelError, match=f"rule of 'Sin'.*{message}"):
        gradient_model(single("Sin(X)"))


def test_a_module_keeps_the_rules_of_its_first_gradient():
    def slope(module, rows):
        x = torch.zeros(rows, requires_grad=True)
        return torch.autograd.grad(module(x).sum(), x)[0][0].item()

    model = parse("g (float[N] X) => (float[N] Y) { Y = Sin(X) }")
    used, unused = ortbridge.OnnxModule(model), ortbridge.OnnxModule(model)
    assert slope(used, 2) == 1
    unused(torch.zeros(2))
    register_gradient("Sin")(lambda g, y, x: g * 7)
    assert [slope(used, rows) for rows in range(1, 6)] == [1] * 5
    assert torch.func.grad(lambda x: used(x).sum())(torch.zeros(1)) == 1
    assert [slope(unused, rows) for rows in range(1, 6)] == [7] * 5
