"""What counts as a weight."""

import numpy as np
import pytest

import ortbridge
from ortbridge import ModelError, trainable_weights
from ortbridge._model.source import Source
from ortbridge._model.weights import running_statistics, select_weights
from tests.models import parse, randn, run

from .files import B, G, W, dense, in_constant_nodes

ONE, VECTOR, SQUARE = np.float32([0.5]), randn(4), randn(4, 4)
CAUSAL = np.tri(4, dtype=np.float32)
LOCAL = '<domain: "local", opset_import: ["": 18]>'


def model(body, functions="", **initializers):
    domains = {"ai.onnx.ml": 1, "local": 1}
    return parse(f"g (float[4, 4] X) => (Y) {{ {body} }} {functions}", domains=domains, **initializers)


def cases():
    def case(name, expected, body, **initializers):
        return pytest.param(model(body, **initializers), expected.split(), id=name)

    yield case("one-element bias", "w b", "p = MatMul(X, w) Y = Add(p, b)", w=randn(4, 1), b=ONE)
    yield case("scalar bias", "w b", "p = MatMul(X, w) Y = Add(b, p)", w=VECTOR, b=ONE[0])
    yield case("Gemm's one-element bias", "w b", "Y = Gemm(X, w, b)", w=randn(4, 1), b=ONE)
    yield case("one slope", "a", "Y = PRelu(X, a)", a=ONE)
    yield case("scalar factor", "w", "p = MatMul(X, w) Y = Mul(p, c)", w=SQUARE, c=ONE[0])
    yield case("divisor", "", "Y = Div(X, c)", c=ONE)
    yield case("exponents", "", "Y = Pow(X, c)", c=VECTOR)
    yield case("Gelu's one", "w", "p = MatMul(X, w) e = Erf(p) Y = Add(e, c)", w=SQUARE, c=ONE[0])
    yield case(
        "layer norm spelled out",
        "w b",
        "q = Pow(X, two) v = ReduceMean(q) e = Add(v, eps) r = Sqrt(e) n = Div(X, r) s = Mul(n, w) Y = Add(s, b)",
        **{"two": ONE, "eps": ONE, "w": VECTOR, "b": VECTOR},
    )
    yield case("epsilon after a product", "w", "p = MatMul(X, w) e = Add(p, c) Y = Log(e)", w=SQUARE, c=ONE)
    yield case("statistics", "s b", "Y = BatchNormalization(X, s, b, m, v)", s=VECTOR, b=VECTOR, m=VECTOR, v=VECTOR)
    yield case("Resize's scales", "", 'Y = Resize(X, "", s)', s=np.float32([1, 2]))
    yield case("Clip's bounds", "", "Y = Clip(X, low, high)", low=ONE[0], high=ONE[0])
    yield case("quantisation scales", "", "q = QuantizeLinear(X, s) Y = DequantizeLinear(q, s)", s=VECTOR)
    yield case(
        "fake-quantised weight",
        "w",
        "q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) Y = MatMul(X, d)",
        w=SQUARE,
        s=VECTOR,
    )
    yield case("embedding", "table", "Y = Gather(table, at)", table=SQUARE, at=np.array([1]))
    yield case("rearranged", "w", "t = Transpose(w) c = Cast<to = 1>(t) Y = MatMul(X, c)", w=SQUARE.astype("f2"))
    yield case("input statistics", "", "c = Sub(X, m) Y = Div(c, s)", m=VECTOR, s=VECTOR)
    yield case("causal mask", "", "Y = Mul(X, m)", m=CAUSAL)
    yield case("additive mask", "", "Y = Add(X, m)", m=np.float32([0, 0, -np.inf, 0]))
    yield case("unused and empty", "", "Y = Concat<axis = 0>(X, e)", u=SQUARE, e=randn(0, 4))
    yield case("Scaler", "", "Y = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(X)")
    yield case(
        "LinearRegressor",
        "Y.coefficients Y.intercepts",
        "Y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0, 4.0], intercepts = [1.0]>(X)",
    )
    yield case("value_floats", "b", "b = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>() Y = Add(X, b)")
    yield case(
        "an epsilon with the name of another function's weight",
        "Shift.c",
        "a = local.Root(X) Y = local.Shift(a)",
        functions=f"""{LOCAL} Root (x) => (y) {{ c = Constant<value = float {{0.1}}>() e = Add(x, c) y = Sqrt(e) }}
            {LOCAL} Shift (x) => (y) {{ c = Constant<value = float[1] {{0.1}}>() y = PRelu(x, c) }}""",
    )
    yield case(
        "through calls",
        "w",
        "a = local.Project(X, w) Y = local.Power(a, e)",
        functions=f"""{LOCAL} Project (x, p) => (y) {{ y = MatMul(x, p) }}
            {LOCAL} Power (x, p) => (y) {{ y = Pow(x, p) }}""",
        w=SQUARE,
        e=VECTOR,
    )
    yield case(
        "one name in both branches",
        "c2",
        """Y = If(flag) <then_branch = t () => (y) <float[1] c = {2.0}> { y = Pow(X, c) },
            else_branch = e () => (y) <float[1] c = {2.0}> { y = PRelu(X, c) }>""",
        flag=True,
    )


@pytest.mark.parametrize(("model", "expected"), list(cases()))
def test_what_counts_as_a_weight(model, expected):
    assert list(trainable_weights(model)) == expected
    assert list(trainable_weights(in_constant_nodes(model))) == expected


def test_values_are_the_callers_own():
    original = dense()
    weights = trainable_weights(original)
    np.testing.assert_array_equal(weights["W"], W, strict=True)
    weights["W"][:] = 0
    assert original == dense()


def test_a_subgraphs_weight_never_takes_a_name_of_the_main_graph():
    shadowing = parse(
        """g (float[N, 2] X, bool flag) => (float[N, 2] Y) {
            a = If(flag) <then_branch = t () => (y) <float[2] w = {2.0, 3.0}> { y = Mul(X, w) },
                else_branch = e () => (y) { y = Neg(X) }>
            w = Tanh(a)
            Y = Neg(w)
        }"""
    )
    assert list(trainable_weights(shadowing)) == ["w2"]
    y, gradient = run(ortbridge.gradient_model(shadowing, "w2"), {"X": G, "flag": np.array(True), "Y_grad": G})
    np.testing.assert_allclose(y, -np.tanh(G * [2, 3]), atol=1e-6)
    np.testing.assert_allclose(gradient, -(G * G * (1 - y * y)).sum(0), atol=1e-5)


def test_a_statistic_merged_with_a_weight_is_a_tensor_of_its_own():
    source = Source.load(model("Y = BatchNormalization(X, ones, zeros, zeros, ones)", ones=VECTOR, zeros=VECTOR))
    assert select_weights(source, None) == ["ones", "zeros"]
    assert running_statistics(source) == ["Y.running_mean", "Y.running_var"]


def test_names_and_patterns():
    names = {"W": "layer[0].weight", "B": "layer0.weight"}
    source = Source.load(ortbridge.onnx_rename_names(dense(eps=B, count=3), names))
    assert select_weights(source, ["layer[0].weight"]) == ["layer[0].weight"]
    assert select_weights(source, ["layer0.weight", "*"]) == ["layer0.weight", "layer[0].weight"]
    assert select_weights(source, "eps") == ["eps"]
    assert select_weights(source, []) == []
    for wanted, cause in [("layer0.wieght", "did you mean 'layer0.weight'"), ("count", "not a float"), (0, "string")]:
        with pytest.raises(ModelError, match=cause):
            select_weights(source, [wanted])
