"""Small models and data for the trainers' tests, and a twin of the trainers in torch."""

import warnings

import numpy as np
import pytest

from ortbridge import (
    LearningRateSGD,
    OrtGradientForwardBackwardOptimizer,
    OrtGradientOptimizer,
    add_loss_output,
    trainable_weights,
)
from tests.models import parse, randn


def constant_rate(rate=0.05, **options):
    return LearningRateSGD(rate, learning_rate="constant", **options)


def mlp(outputs=1, last="Identity", features=4, dtype=np.float32, opset=18, rows="N", **weights):
    kind = {"float32": "float", "float64": "double", "float16": "float16"}[np.dtype(dtype).name]
    shapes = {"w1": (features, 6), "b1": (6,), "w2": (6, outputs), "b2": (1, outputs)}
    weights = {name: (randn(*shape, seed=1) / 2).astype(dtype) for name, shape in shapes.items()} | weights
    text = f"""mlp ({kind}[{rows}, {features}] X) => ({kind}[{rows}, {outputs}] Y) {{
        a = MatMul(X, w1)  b = Add(a, b1)  h = Relu(b)  c = MatMul(h, w2)  z = Add(c, b2)  Y = {last}(z)
    }}"""
    return parse(text, opset, **weights)


def torch_mlp(w, X):
    return (X @ w["w1"] + w["b1"]).relu() @ w["w2"] + w["b2"]


def regression(rows=23, outputs=1, features=4):
    X = randn(rows, features)
    y = np.tanh(X @ randn(features, outputs, seed=2))
    return X, y[:, 0] if outputs == 1 else y


def forward_backward(model, loss="half_squared_error", **settings):
    return OrtGradientForwardBackwardOptimizer(model, learning_loss=loss, **_defaults(settings))


def with_loss_output(model, loss="half_squared_error", **settings):
    return OrtGradientOptimizer(add_loss_output(model, loss, weight_name="weight"), **_defaults(settings))


def _defaults(settings):
    return {"max_iter": 3, "batch_size": 5, "shuffle": False, "learning_rate": constant_rate()} | settings


both_trainers = pytest.mark.parametrize("make", [forward_backward, with_loss_output])


def torch_fit(model, row_losses, X, y, weights=None, *, penalty=None, optimiser=None, rates=None, clip=None, epochs=3):
    """The weights and each epoch's objective, for batches of 5 in order. `row_losses(w, X, y)` is in torch."""
    import torch

    w = {name: torch.tensor(value, requires_grad=True) for name, value in trainable_weights(model).items()}
    stepper = (optimiser or (lambda parameters: torch.optim.SGD(parameters, 0.05)))(list(w.values()))
    X, y = torch.tensor(X), torch.tensor(y)
    weights = torch.ones(len(X)) if weights is None else torch.tensor(weights)
    curve = []
    for epoch in range(epochs):
        if rates is not None:
            stepper.param_groups[0]["lr"] = rates[epoch]
        curve.append(0.0)
        for rows in torch.arange(len(X)).split(5):
            s = weights[rows]
            objective = ((s * row_losses(w, X[rows], y[rows])).sum() + (penalty(w) if penalty else 0)) / s.sum()
            stepper.zero_grad()
            objective.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(w.values(), clip)
            stepper.step()
            curve[-1] += objective.item() * len(rows) / len(X)
    return {name: value.detach().numpy() for name, value in w.items()}, curve


def half_square(w, X, y):
    return 0.5 * ((torch_mlp(w, X) - y.reshape(len(y), -1)) ** 2).sum(1)


def assert_close(state, expected, tolerance=2e-5):
    assert set(state) == set(expected)
    for name, array in state.items():
        np.testing.assert_allclose(array, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


def assert_equal(state, expected):
    assert_close(state, expected, tolerance=0)


def assert_tracks(trainer, twin, tolerance=2e-5):
    assert_close(trainer.get_state(), twin[0], tolerance)
    np.testing.assert_allclose(trainer.train_losses_, twin[1], rtol=tolerance)


def fit_quietly(estimator, *arguments, **keywords):
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(*arguments, **keywords)


def export(estimator, X, **options):
    skl2onnx = pytest.importorskip("skl2onnx")
    with warnings.catch_warnings(action="ignore"):
        return skl2onnx.to_onnx(estimator, X[:1], target_opset=18, **options)
