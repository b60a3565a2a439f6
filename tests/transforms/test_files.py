"""tangent_model and jacobian_model, run on a stock session, against torch."""

import numpy as np
import onnx
import pytest
import torch
from torch.func import hessian, jacrev, jvp, vmap

from ortbridge import InputError, ModelError, OnnxModule, jacobian_model, op, register_gradient, tangent_model
from ortbridge._cli import main
from ortbridge._tracing.user_rules import REGISTERED
from tests.models import parse, randn, run

from .checks import assert_same, operators


def mlp(inputs, outputs, rows="N"):
    weights = {"A": randn(inputs, 4), "B": randn(4, outputs)}
    text = f"""g (float[{rows},{inputs}] X) => (float[{rows},{outputs}] Y) {{
        h = MatMul(X, A)  T = Tanh(h)  Y = MatMul(T, B) }}"""
    a, b = map(torch.tensor, weights.values())
    return parse(text, **weights), lambda x, a=a: torch.tanh(x @ a) @ b, a


def results(model, optimise=False, **feeds):
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    return dict(zip([item.name for item in model.graph.output], run(model, feeds, optimise), strict=True))


def dims(item):
    return [dim.dim_param or dim.dim_value for dim in item.type.tensor_type.shape.dim]


def test_tangents_of_inputs_and_weights():
    model, f, a = mlp(3, 2)
    derived, x, dx, da = tangent_model(model, ["X", "A"]), randn(5, 3), randn(5, 3, seed=1), randn(3, 4, seed=2)
    assert [item.name for item in derived.graph.input] == ["X", "X_tangent", "A_tangent"]
    found = results(derived, X=x, X_tangent=dx, A_tangent=da)
    expected = jvp(f, (torch.tensor(x), a), (torch.tensor(dx), torch.tensor(da)))
    assert_same(found["Y"], expected[0].numpy())
    assert_same(found["Y_tangent"], expected[1].numpy())


def test_forward_mode_does_not_run_the_backward_pass():
    text = "g (float[N,M,4] X) => (Y) { r = Reshape(X, S)  p = MatMul(r, W)  t = Tanh(p)  Y = ReduceMean(t, A) }"
    derived = tangent_model(parse(text, S=np.array([-1, 4]), W=randn(4, 3), A=np.array([0])))
    assert operators(derived).count("MatMul") == 2


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(("inputs", "outputs", "rows"), [(2, 5, "N"), (5, 2, "N"), (3, 3, 1), (2, 3, 3)])
def test_jacobians_and_hessians(inputs, outputs, rows, per_row, order):
    model, f, _ = mlp(inputs, outputs, rows)
    derived, derivative = jacobian_model(model, order=order, per_row=per_row), (jacrev, hessian)[order - 1](f)
    assert derived.graph.input == model.graph.input
    assert dims(derived.graph.output[1]) == [rows, outputs, *[rows, inputs][per_row:] * order]
    assert "Loop" not in operators(derived)
    for count in (1, 4) if rows == "N" else (rows,):
        x = randn(count, inputs)
        _, found = results(derived, optimise=count == 4, X=x).values()
        assert_same(found, (vmap(derivative) if per_row else derivative)(torch.tensor(x)).numpy())


@pytest.mark.parametrize("order", [1, 2])
def test_one_result_for_each_pair_with_weights_and_inner_tensors(order):
    (model, f, a), x = mlp(3, 2), torch.tensor(randn(4, 3))
    derivative, word = ((jacrev, "jacobian"), (hessian, "hessian"))[order - 1]
    found = results(jacobian_model(model, ["A", "X", "h"], ["Y", "T"], order=order, per_row=True), X=x.numpy())
    assert list(found) == ["Y", *(f"{y}_{word}_{name}" for y in "YT" for name in "AXh")]
    assert_same(found[f"Y_{word}_A"], derivative(f, argnums=1)(x, a).numpy())
    assert_same(found[f"Y_{word}_X"], vmap(derivative(f))(x).numpy())
    assert_same(found[f"T_{word}_h"], vmap(derivative(torch.tanh))(x @ a).numpy())


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 50), (50, 2)])
def test_the_cheaper_mode_is_taken(inputs, outputs):
    """The other mode would need 50 unit vectors."""
    model = onnx.shape_inference.infer_shapes(jacobian_model(mlp(inputs, outputs, rows=1)[0]))
    assert max(np.prod(dims(item)) for item in model.graph.value_info) < 50 * 50


@pytest.mark.parametrize(
    ("body", "message"),
    [("[across] Y = Softmax<axis=0>(X)", "'across'"), ("Y = Transpose(X)", "first axis does not hold the rows")],
)
def test_per_row_is_refused_where_it_would_be_wrong(body, message):
    with pytest.raises(ModelError, match=message):
        jacobian_model(parse(f"g (float[N,3] X) => (Y) {{ {body} }}"), per_row=True)


def test_a_wrong_order_or_an_unknown_rank_is_refused():
    with pytest.raises(InputError, match="order must be 1 or 2"):
        jacobian_model(mlp(2, 2)[0], order=3)
    with pytest.raises(ModelError, match="known rank"):
        jacobian_model(parse("g (float[] X) => (Y) { Y = Sin(X) }"))


def test_a_jacobian_belongs_to_the_random_numbers_of_the_output():
    model = parse("g (float[3] X) => (float[3] Y) { n = RandomNormalLike(X)  Y = Mul(X, n) }")
    y, jacobian = results(jacobian_model(model), X=np.ones(3, "f")).values()
    assert_same(jacobian, np.diag(y))


def test_a_users_rule_holds_in_forward_mode_and_for_other_rows(monkeypatch):
    monkeypatch.setitem(REGISTERED, ("", "Round"), None)
    register_gradient("Round")(lambda g, y, x: g * op.ReduceMax(x))
    model, x = parse("g (float[1,3] X) => (float[1,3] Y) { Y = Round(X) }"), randn(4, 3)
    assert_same(results(tangent_model(model), X=x[:1], X_tangent=x[1:2])["Y_tangent"], x[1:2] * x[0].max())
    module, expected = OnnxModule(model), x.max(1, keepdims=True).repeat(3, 1)
    for function, rows in ((module, x), (vmap(module), x[:, None])):
        assert_same(
            torch.func.grad(lambda x, f=function: f(x).sum())(torch.tensor(rows)).reshape(4, 3).numpy(), expected
        )


@pytest.mark.parametrize(
    ("flags", "name", "shape"),
    [
        (["--forward"], "Y_tangent", ["N", 2]),
        (["--jacobian"], "Y_jacobian_X", ["N", 2, "N", 3]),
        (["--hessian", "--per-row"], "Y_hessian_X", ["N", 2, 3, 3]),
    ],
)
def test_the_command_line(flags, name, shape, tmp_path):
    onnx.save(mlp(3, 2)[0], tmp_path / "model.onnx")
    arguments = ["grad", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "derived.onnx")]
    assert main([*arguments, *flags]) == 0
    last = onnx.load(tmp_path / "derived.onnx").graph.output[-1]
    assert (last.name, dims(last)) == (name, shape)
    assert main([*arguments, "--forward", "--jacobian"]) == main([*arguments, "--per-row"]) == 2
