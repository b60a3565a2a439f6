"""The passes that are special to a training step, against the untuned step."""

import numpy as np
import onnx
import pytest

from ortbridge._training.step.feeds import types_of
from tests.models import parse, randn
from tests.training.support import assert_tracks, forward_backward, regression

SHAPES = {
    **{"w": (4, 2), "t": (2, 4), "flat": (8,), "square": (4, 4), "batch": (5, 4)},
    **{"b": (2,), "row": (1, 2), "one": (1,), "each": (5, 2), "c": (4,)},
}


def model_of(body, dtype):
    kind = {np.float32: "float", np.float64: "double"}[dtype]
    used = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    weights = {name: (randn(*shape, seed=3) / 2).astype(dtype) for name, shape in SHAPES.items() if name in used}
    text = f"g ({kind}[N, 4] X) => ({kind}[N, 2] Y) <int64[2] shape = {{2, 4}}> {{ {body} }}"
    return parse(text, 18, **weights), list(weights)


def nodes_in_a_step(trainer):
    X, y = regression(20, outputs=2)
    sessions = trainer.partial_fit(X, y)._sessions
    built = sessions.get(types_of(trainer._learned.problem.dataset(X, {"Y": y}, {}), 5, resident=True))
    graph = onnx.load_from_string(built.loaded().model_bytes).graph
    return len(next(node for node in graph.node if node.op_type == "Scan").attribute[0].g.node)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("body", "nodes"),
    [
        ("p = MatMul(X, w)  Y = Add(p, b)", 2),
        ("p = MatMul(X, w)  Y = Add(row, p)", 2),
        ("Y = Gemm <transB = 1> (X, t, b)", 2),
        ("m = Reshape(flat, shape)  Y = Gemm <transB = 1> (X, m, row)", 2),
        ("Y = MatMul(X, w)", 2),
        ("x = Abs(X)  Y = Gemm(x, w, b)", 2),
        ("Y = Gemm(X, w, one)", None),
        ("Y = Gemm(X, w, each)", None),
        ("Y = Gemm <alpha = 0.5> (X, w, b)", None),
        ("Y = Gemm <beta = -1.0> (X, w, b)", None),
        ("p = MatMul(X, w)  Y = Sub(p, b)", None),
        ("p = Gemm(X, w, b)  Y = Mul(p, b)", None),
        ("p = Gemm(X, w, b)  x = Tanh(X)  Y = Gemm(x, w, p)", None),
        ("x = Mul(X, c)  Y = Gemm(x, w, b)", None),
        ("p = Gemm(X, square, c)  h = Tanh(p)  Y = Gemm <transB = 1> (h, t, b)", None),
        ("p = Gemm(batch, w, b)  q = Gemm <transB = 1> (X, t)  Y = Add(p, q)", None),
        ("p = Gemm(square, square, c)  x = MatMul(X, p)  Y = Gemm(x, w, row)", None),
    ],
)
def test_plain_descent_on_dense_layers(monkeypatch, body, nodes, weighted, dtype):
    (model, names), (X, y) = model_of(body, dtype), regression(20, outputs=2)
    weights = np.linspace(0, 2, 20) if weighted else None

    def fit(tuned):
        monkeypatch.setenv("ORTBRIDGE_TUNING", str(int(tuned)))
        return forward_backward(model, weights_to_train=names).fit(X, y, weights)

    tuned, plain = fit(True), fit(False)
    assert_tracks(tuned, (plain.get_state(), plain.train_losses_))
    if nodes and not weighted:
        assert nodes_in_a_step(tuned) == nodes


@pytest.mark.parametrize("rows", [20, 21])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("body", ["Y = Gemm(X, w, b)", "Y = MatMul(X, w)", "p = Gemm(X, w, b)  Y = Tanh(p)"])
def test_a_layer_with_one_output(monkeypatch, body, weighted, rows):
    weights = {"w": randn(4, 1, seed=3)} | ({"b": randn(1, seed=4)} if "b" in body else {})
    model, (X, y) = parse(f"g (float[N, 4] X) => (float[N, 1] Y) {{ {body} }}", 18, **weights), regression(rows)
    fits = []
    for tuned in "10":
        monkeypatch.setenv("ORTBRIDGE_TUNING", tuned)
        fits.append(forward_backward(model).fit(X, y, np.linspace(0, 2, rows) if weighted else None))
    assert_tracks(fits[0], (fits[1].get_state(), fits[1].train_losses_))


@pytest.mark.parametrize("trained", [["w"], ["b"]])
def test_half_a_layer_is_frozen(monkeypatch, trained):
    (model, _), (X, y) = model_of("Y = Gemm(X, w, b)", np.float32), regression(23, outputs=2)
    fits = []
    for tuned in "10":
        monkeypatch.setenv("ORTBRIDGE_TUNING", tuned)
        fits.append(forward_backward(model, weights_to_train=trained).fit(X, y))
    assert_tracks(fits[0], (fits[1].get_state(), fits[1].train_losses_))
