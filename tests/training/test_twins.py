"""Each loss, penalty, update rule and schedule against its twin in torch or scikit-learn."""

import math

import numpy as np
import onnx
import pytest
import torch
from sklearn.base import clone
from sklearn.neural_network import MLPRegressor
from torch.nn import functional

import ortbridge as ob
from tests.models import parse, randn, run

from .support import (
    assert_close,
    assert_tracks,
    both_trainers,
    constant_rate,
    fit_quietly,
    forward_backward,
    half_square,
    mlp,
    regression,
    torch_fit,
    torch_mlp,
)

WEIGHTS = np.linspace(0.2, 3, 23, dtype=np.float32)
LOSSES = [
    ("half_squared_error", lambda d: d * d / 2),
    ("squared_error", lambda d: d * d),
    ("absolute_error", torch.abs),
    ("elastic", lambda d: (d.abs() + d * d) / 2),
    (ob.ElasticLearningLoss(0.2, 0.7), lambda d: 0.2 * d.abs() + 0.7 * d * d),
    (ob.HuberLearningLoss(0.6), lambda d: functional.huber_loss(d, 0 * d.detach(), reduction="none", delta=0.6)),
]
weighted_or_not = pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])


@both_trainers
@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.9, True)])
@pytest.mark.parametrize("rows", [60, 67])
def test_retraces_mlp_regressor(make, momentum, nesterov, rows):
    X, y = regression(rows)
    settings = {"solver": "sgd", "alpha": 0, "batch_size": 10, "shuffle": False, "random_state": 0}
    settings |= {"momentum": momentum, "nesterovs_momentum": nesterov, "hidden_layer_sizes": (6,)}

    def weights(regressor):
        (w1, w2), (b1, b2) = regressor.coefs_, regressor.intercepts_
        return {"w1": w1, "b1": b1, "w2": w2, "b2": b2[None]}

    start = weights(fit_quietly(MLPRegressor(max_iter=1, learning_rate_init=1e-30, **settings), X, y))
    twin = fit_quietly(MLPRegressor(max_iter=10, learning_rate_init=0.02, **settings), X, y)
    rate = ob.LearningRateSGDNesterov(0.02, learning_rate="constant", momentum=momentum, nesterov=nesterov)
    trainer = make(mlp(**start), max_iter=10, batch_size=10, learning_rate=rate).fit(X, y)
    assert_tracks(trainer, (weights(twin), twin.loss_curve_), 1e-4)


@both_trainers
@weighted_or_not
@pytest.mark.parametrize(("loss", "formula"), LOSSES)
def test_regression_losses(make, weights, loss, formula):
    X, y = regression(outputs=2)
    twin = torch_fit(mlp(2), lambda w, X, y: formula(torch_mlp(w, X) - y).sum(1), X, y, weights)
    assert_tracks(make(mlp(2), loss).fit(X, y, weights), twin)


def _binary(w, X, y):
    return functional.binary_cross_entropy_with_logits(torch_mlp(w, X), y.reshape(len(y), -1).to(X), reduction="none")


def _cross_entropy(w, X, y):
    return functional.cross_entropy(torch_mlp(w, X), y, reduction="none")


@both_trainers
@weighted_or_not
@pytest.mark.parametrize(
    ("width", "last", "y", "twin"),
    [
        (3, "Softmax", np.arange(23) % 3, _cross_entropy),
        (3, "LogSoftmax", np.arange(23) % 3, _cross_entropy),
        (3, "Identity", np.arange(23) % 3, _cross_entropy),
        (1, "Sigmoid", np.arange(23) % 2, lambda *xs: _binary(*xs).sum(1)),
        (3, "Sigmoid", (randn(23, 3) > 0).astype(int), lambda *xs: _binary(*xs).sum(1)),
    ],
)
def test_log_loss(make, weights, width, last, y, twin):
    X, model = randn(23, 4), mlp(width, last)
    assert_tracks(make(model, "log").fit(X, y, weights), torch_fit(model, twin, X, y, weights))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bias", [0, 200])
def test_log_loss_has_its_slope_at_zero_and_at_saturated_logits(dtype, bias):
    model = mlp(1, "Sigmoid", dtype=dtype, w2=np.zeros((6, 1), dtype), b2=np.full((1, 1), bias, dtype))
    X, y = randn(23, 4, dtype=dtype), np.arange(23) % 2
    twin = torch_fit(model, lambda *xs: _binary(*xs).sum(1), X, y)
    assert_tracks(forward_backward(model, "log").fit(X, y), twin)


def test_log_loss_asks_what_an_unrecognised_output_holds():
    X, y, model = randn(23, 4), np.arange(23) % 3, mlp(3, "Tanh")
    with pytest.raises(ob.ModelError, match="from_logits"):
        forward_backward(model, "log").fit(X, y)
    twin = torch_fit(model, lambda w, X, y: functional.cross_entropy(torch_mlp(w, X).tanh(), y, reduction="none"), X, y)
    assert_tracks(forward_backward(model, ob.NegLogLearningLoss(from_logits=True)).fit(X, y), twin)


@weighted_or_not
def test_penalty(weights):
    X, y = regression()

    def on(*names):
        return lambda w: sum(0.03 * w[name].abs().sum() + 0.1 * (w[name] ** 2).sum() for name in names)

    everywhere = forward_backward(mlp(), learning_penalty=ob.ElasticLearningPenalty(0.03, 0.1))
    twin = torch_fit(mlp(), half_square, X, y, weights, penalty=on("w1", "b1", "w2", "b2"))
    assert_tracks(everywhere.fit(X, y, weights), twin)

    twin = torch_fit(mlp(), half_square, X, y, weights, penalty=on("w1", "w2"))
    chosen = forward_backward(mlp(), learning_penalty=ob.ElasticLearningPenalty(0.03, 0.1, weights="w*"))
    assert_tracks(chosen.fit(X, y, weights), twin)
    model = ob.add_loss_output(mlp(), "half_squared_error", penalty={"w*": {"l1": 0.03, "l2": 0.1}})
    in_graph = ob.OrtGradientOptimizer(model, max_iter=3, batch_size=5, shuffle=False, learning_rate=constant_rate())
    assert_tracks(in_graph.fit(X, y, weights), twin)


@both_trainers
@pytest.mark.parametrize(
    ("rate", "optimiser", "clip"),
    [
        ("Adam", torch.optim.Adam, None),
        (
            ob.LearningRateAdam(0.02, 0.8, 0.9, 1e-3, 0.3),
            lambda p: torch.optim.AdamW(p, 0.02, (0.8, 0.9), 1e-3, 0.3),
            None,
        ),
        (ob.LearningRateAdam(0.02, clip_norm=0.3), lambda p: torch.optim.Adam(p, 0.02), 0.3),
        (constant_rate(clip_norm=0.8), None, 0.8),
        (
            ob.LearningRateSGDNesterov(0.02, learning_rate="constant", clip_norm=0.8),
            lambda p: torch.optim.SGD(p, 0.02, momentum=0.9, nesterov=True),
            0.8,
        ),
    ],
)
def test_update_rules(make, rate, optimiser, clip):
    X, y = regression()
    twin = torch_fit(mlp(), half_square, X, y, optimiser=optimiser, clip=clip)
    assert_tracks(make(mlp(), learning_rate=rate).fit(X, y), twin)


T0 = 2 * (1 + 0.5**0.25) / 0.5


@pytest.mark.parametrize(
    ("rate", "rates"),
    [
        ("SGD", [0.01 / (epoch + 1) ** 0.25 for epoch in range(4)]),
        (0.1, [0.1 / (epoch + 1) ** 0.25 for epoch in range(4)]),
        (ob.LearningRateSGD(0.1, 0.5, learning_rate="optimal"), [0.1 * T0 / (T0 + epoch) for epoch in range(4)]),
        (ob.LearningRateSGD(0.1, learning_rate="cosine"), [0.05 * (1 + math.cos(math.pi * e / 4)) for e in range(4)]),
        (ob.LearningRateSGD(0.09, learning_rate="cosine", warmup=2), [0.03, 0.06, 0.09, 0.045]),
        (lambda epoch: 0.02 * epoch, [0, 0.02, 0.04, 0.06]),
    ],
)
def test_schedules(rate, rates):
    X, y = regression()
    twin = torch_fit(mlp(), half_square, X, y, rates=rates, epochs=4)
    assert_tracks(forward_backward(mlp(), learning_rate=rate, max_iter=4).fit(X, y), twin)


def test_a_loss_given_as_a_graph():
    pinball = parse("""pinball (float[N, 1] p, float[N, 1] t) => (float[N, 1] loss) {
        high = Constant<value_float = 0.9>()  low = Constant<value_float = -0.1>()
        d = Sub(t, p)  over = Mul(d, high)  under = Mul(d, low)  loss = Max(over, under)
    }""")
    X, y = regression()

    def twin(w, X, y):
        d = y - torch_mlp(w, X)[:, 0]
        return torch.maximum(0.9 * d, -0.1 * d)

    trainer = forward_backward(mlp(), pinball).fit(X, y, WEIGHTS)
    assert_tracks(trainer, torch_fit(mlp(), twin, X, y, WEIGHTS))
    assert trainer.losses(X, y).shape == (23,)
    summed = parse("f (float[N] p, float[N] t) => (float s) { d = Sub(p, t)  s = ReduceSumSquare<keepdims = 0>(d) }")
    with pytest.raises(ob.ModelError, match="keep the rows apart"):
        forward_backward(mlp(), summed).fit(X, y)


def test_two_outputs_with_three_loss_terms():
    model = parse(
        """two (float[N, 4] X) => (float[N, 3] kind, float[N, 1] size) {
            a = MatMul(X, shared)  h = Tanh(a)  z = MatMul(h, u)  kind = Softmax(z)  size = MatMul(h, v)
        }""",
        shared=randn(4, 5),
        u=randn(5, 3),
        v=randn(5, 1),
    )
    (X, size), kind = regression(), np.arange(23) % 3

    def twin(w, X, y):
        h = (X @ w["shared"]).tanh()
        d = (h @ w["v"])[:, 0] - y[:, 0]
        return d * d + 0.3 * d.abs() + 2 * functional.cross_entropy(h @ w["u"], y[:, 1].long(), reduction="none")

    trainer = forward_backward(model, {"size": ["squared_error", ("absolute_error", 0.3)], "kind": ("log", 2)})
    trainer.fit(X, {"kind": kind, "size": size})
    assert_tracks(trainer, torch_fit(model, twin, X, np.stack([size, kind], 1, dtype=np.float32)))
    assert {name: array.shape for name, array in trainer.predict(X).items()} == {"size": (23,), "kind": (23,)}
    with pytest.raises(ob.ModelError, match="several float outputs"):
        forward_backward(model).fit(X, size)
    with pytest.raises(ob.ModelError, match="did you mean 'size'"):
        forward_backward(model, {"sise": "l2"}).fit(X, size)


@pytest.mark.parametrize(("reduction", "weights"), [("sum", None), ("sum", WEIGHTS), ("mean", None)])
def test_a_graph_with_the_users_own_loss(reduction, weights):
    model = parse(
        f"""own (float[N, 4] X, float[N, 1] truth, float[N, 1] s) => (float cost) {{
            p = MatMul(X, w)  d = Sub(p, truth)  q = Mul(d, d)  r = Mul(q, s)
            cost = Reduce{reduction.title()}<keepdims = 0>(r)
        }}""",
        w=randn(4, 1),
    )
    X, y = regression()
    trainer = ob.OrtGradientOptimizer(
        model, None, "cost", label_name="truth", sample_weight_name="s", loss_reduction=reduction
    ).set_params(max_iter=3, batch_size=5, shuffle=False, learning_rate=constant_rate())
    trainer.fit(X, y, weights, X_val=X, y_val=y)
    assert_tracks(trainer, torch_fit(model, lambda w, X, y: ((X @ w["w"])[:, 0] - y) ** 2, X, y, weights))
    assert trainer.validation_losses_[-1] == pytest.approx(np.mean((X @ trainer.get_state()["w"][:, 0] - y) ** 2), 1e-5)
    for method in (lambda: trainer.predict(X), lambda: trainer.losses(X, y)):
        with pytest.raises(ob.ModelError, match="does not record"):
            method()


@pytest.mark.parametrize("opset", [7, 11, 13, 18])
def test_add_loss_output_runs_in_a_plain_session(opset):
    X, y = regression(outputs=2)
    original = mlp(2, opset=opset)
    d = torch.tensor(run(original, {"X": X})[0] - y)
    for loss, formula in LOSSES:
        model = ob.add_loss_output(original, loss, weight_name="weight", penalty={"b1": {"l1": 2}})
        onnx.checker.check_model(model, full_check=True)
        total, prediction = run(model, {"X": X, "label": y, "weight": WEIGHTS}, optimise=True)
        penalty = 2 * np.abs(ob.trainable_weights(original)["b1"]).sum()
        assert total == pytest.approx(formula(d).sum(1).numpy() @ WEIGHTS + penalty, 1e-5)
        np.testing.assert_allclose(prediction - y, d, atol=1e-5)
        assert_close(ob.trainable_weights(model), ob.trainable_weights(original))
    classifier, labels = mlp(3, "Softmax", opset=opset), np.arange(23) % 3
    model = ob.add_loss_output(classifier, "log")
    onnx.checker.check_model(model, full_check=True)
    total, probabilities = run(model, {"X": X, "label": labels})
    assert total == pytest.approx(-np.log(probabilities[np.arange(23), labels]).sum(), 1e-5)


def test_add_loss_output_survives_taken_names_and_renaming():
    X, y = regression()
    model = ob.add_loss_output(ob.onnx_rename_names(mlp(), {"h": "loss", "Y": "label"}), "half_squared_error")
    assert [output.name for output in model.graph.output] == ["loss", "label2"]
    model = ob.onnx_rename_names(model, {"label": "truth", "label2": "guess"})
    trainer = ob.OrtGradientOptimizer(model, max_iter=3, batch_size=5, shuffle=False, learning_rate=constant_rate())
    assert_tracks(trainer.fit(X, y), torch_fit(mlp(), half_square, X, y))
    np.testing.assert_allclose(run(trainer.get_trained_onnx(mlp()), {"X": X})[0][:, 0], trainer.predict(X), atol=1e-6)
    named = ob.onnx_rename_names(mlp(), {"X": "label", "w1": "weight", "w2": "loss"})
    model = ob.add_loss_output(named, "half_squared_error", weight_name="weight")
    assert [item.name for item in model.graph.input] == ["label", "label2", "weight2"]
    assert clone(trainer).set_params(model_onnx=model).fit(X, y).train_losses_ == trainer.train_losses_
    with pytest.raises(ob.InputError, match="no option 'delta'"):
        ob.add_loss_output(mlp(), "elastic", delta=1)


def test_a_cnn_trains():
    model = parse(
        """cnn (float[N, 1, 6, 6] X) => (float[N, 3] Y) {
            c = Conv<pads = [1, 1, 1, 1]>(X, k, kb)  r = Relu(c)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
            f = Flatten(p)  Y = Gemm<transB = 1>(f, w, b)
        }""",
        k=randn(8, 1, 3, 3) / 3,
        kb=randn(8) / 3,
        w=randn(3, 72) / 8,
        b=randn(3),
    )
    X, y = randn(23, 1, 6, 6), np.arange(23) % 3

    def twin(w, X, y):
        pooled = functional.max_pool2d(functional.conv2d(X, w["k"], w["kb"], padding=1).relu(), 2)
        return functional.cross_entropy(pooled.flatten(1) @ w["w"].T + w["b"], y, reduction="none")

    expected = torch_fit(model, twin, X, y)
    assert_tracks(forward_backward(model, "log").fit(X, y), expected)
    assert_tracks(forward_backward(model, "log").fit(X.reshape(23, 36), y), expected)


def test_half_precision_weights_are_updated_in_float32():
    X, y = regression()
    trainer = forward_backward(mlp(dtype=np.float16), learning_rate=ob.LearningRateAdam(0.01)).fit(X, y)
    twin = torch_fit(mlp(), half_square, X, y, optimiser=lambda p: torch.optim.Adam(p, 0.01))
    assert_tracks(trainer, twin, 5e-3)
    assert trainer.get_state()["w1"].dtype == np.float16


@pytest.mark.parametrize("rate", [constant_rate(), "Adam"])
def test_gradients_from_onnxruntime_training(rate):
    from onnxruntime.capi import _pybind_state

    X, y = regression()
    trainer = forward_backward(mlp(), gradients="onnxruntime", learning_rate=rate)
    if hasattr(_pybind_state, "OrtModuleGraphBuilder"):
        twin = torch_fit(mlp(), half_square, X, y, WEIGHTS, optimiser=torch.optim.Adam if rate == "Adam" else None)
        assert_tracks(trainer.fit(X, y, WEIGHTS), twin)
    else:
        with pytest.raises(ob.ProviderError, match="onnxruntime-training"):
            trainer.fit(X, y)


@both_trainers
@pytest.mark.parametrize("rate", [constant_rate(), "Adam"])
def test_scalar_shared_unused_and_float64_weights(make, rate):
    model = parse(
        """odd (double[N, 4] X) => (double[N] Y) {
            a = MatMul(X, m)  b = MatMul(a, m)  c = MatMul(b, v)  Y = Mul(c, gain)
        }""",
        m=randn(4, 4, dtype=np.float64) / 3,
        v=randn(4, dtype=np.float64),
        gain=np.float64(0.7),
        unused=np.ones(3),
    )
    X, y = (array.astype(np.float64) for array in regression())
    trainer = make(model, weights_to_train=["gain", "unused", "v", "m"], learning_rate=rate).fit(X, y)
    w = {name: torch.tensor(array, requires_grad=True) for name, array in clone(trainer).get_state().items()}
    stepper = torch.optim.Adam(w.values()) if rate == "Adam" else torch.optim.SGD(w.values(), 0.05)
    for rows in 3 * torch.arange(23).split(5):
        stepper.zero_grad()
        d = torch.tensor(X)[rows] @ w["m"] @ w["m"] @ w["v"] * w["gain"] - torch.tensor(y)[rows]
        (d * d / 2).mean().backward()
        stepper.step()
    assert_close(trainer.get_state(), {name: value.detach().numpy() for name, value in w.items()}, 1e-10)
    with pytest.raises(ob.ModelError, match="none of the weights"):
        trainer.set_params(weights_to_train=["unused"]).fit(X, y)


@both_trainers
def test_a_label_for_each_pixel(make):
    model = parse(
        "segment (float[N, 2, H, W] X) => (float[N, 3, H, W] Y) { z = Conv(X, k)  Y = Softmax<axis = 1>(z) }",
        k=randn(3, 2, 1, 1),
    )
    X, y = randn(23, 2, 4, 5), np.arange(23 * 20).reshape(23, 4, 5) % 3

    def twin(w, X, y):
        return functional.cross_entropy(functional.conv2d(X, w["k"]), y, reduction="none").sum((1, 2))

    trainer = make(model, "log").fit(X, y)
    assert_tracks(trainer, torch_fit(model, twin, X, y))
    np.testing.assert_array_equal(trainer.predict(X), run(trainer.get_trained_onnx(model), {"X": X})[0].argmax(1))


def test_a_model_with_a_loop_of_its_own():
    model = parse(
        """recurrent (float[N, 3, 4] X) => (float[N, 4] Y) {
            start = ReduceMean<keepdims = 0>(X, axes)
            Y = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = g (float[N, 4] h, float[N, 4] x) => (next) {
                a = MatMul(h, w)  b = Add(a, x)  next = Tanh(b)
            }>(start, X)
        }""",
        axes=[1],
        w=randn(4, 4) / 2,
    )
    X, y = randn(23, 3, 4), randn(23, 4)

    def twin(w, X, y):
        h = X.mean(1)
        for x in X.unbind(1):
            h = (h @ w["w"] + x).tanh()
        return ((h - y) ** 2).sum(1) / 2

    assert_tracks(forward_backward(model).fit(X, y), torch_fit(model, twin, X, y))


def test_a_graph_without_a_label_is_fitted_on_x_alone():
    model = parse(
        """auto (float[N, 4] X) => (float loss) {
            r = MatMul(X, w)  d = Sub(r, X)  loss = ReduceSumSquare<keepdims = 0>(d)
        }""",
        w=randn(4, 4),
    )
    X = randn(23, 4)
    trainer = ob.OrtGradientOptimizer(model, max_iter=3, batch_size=5, shuffle=False, learning_rate=constant_rate())
    assert_tracks(trainer.fit(X), torch_fit(model, lambda w, X, y: ((X @ w["w"] - X) ** 2).sum(1), X, X))
    with pytest.raises(ob.InputError, match="label_name"):
        trainer.fit(X, X)
    with pytest.raises(ob.InputError, match="sample_weight_name"):
        trainer.fit(X, sample_weight=WEIGHTS)
