"""Recurrent layers, loops and branches as torch's exporters write them, through OnnxModule and against torch."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import ortbridge

from .subgraphs import model_of, nodes_in


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = kind(3, 4, bidirectional=True, batch_first=True, **options)

    def forward(self, x):
        y, state = self.layer(x)
        return y + (state[1] if isinstance(state, tuple) else state).sum()


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(3, 4, bidirectional=True, batch_first=True)

    def forward(self, x):
        lengths = (x.shape[1] - torch.arange(x.shape[0])).clamp(min=1)
        y, (h, _) = self.layer(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
        return nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0] + h.sum()


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(3, 3), nn.Linear(3, 3)


class Appending(Cell):
    def forward(self, x):
        h, states = torch.zeros(x.size(0), 3), []
        for t in range(x.size(1)):
            h = torch.tanh(self.outer(x[:, t]) + self.inner(h))
            states.append(h)
        return torch.stack(states, 1)


class Unbinding(Cell):
    def forward(self, x):
        rows = x.unbind(1)
        states = [self.outer(rows[0])]
        for t in range(len(rows)):
            states.append(torch.sin(self.inner(states[-1]) * rows[t]))
        return torch.cat(states, 1)


class Overwriting(Cell):
    def forward(self, x):
        y = torch.zeros_like(x)
        h = x[:, 0]
        for t in range(x.size(1)):
            h = torch.tanh(self.inner(h)) if t % 2 == 0 else self.outer(h) * x[:, t]
            y[:, t] = h
        return y


class Growing(Cell):
    def forward(self, x):
        while x.size(1) < 7:
            x = torch.cat([x, torch.tanh(self.inner(x.mean(1, keepdim=True)))], 1)
        return self.outer(x)


class Choosing(Cell):
    def forward(self, x):
        then, otherwise = lambda v: self.inner(v).tanh(), lambda v: self.outer(v) * v
        if torch.compiler.is_exporting():
            return torch.cond(x.sum() > 0, then, otherwise, (x,))
        return then(x) if x.sum() > 0 else otherwise(x)  # torch.cond has no second derivative


class Splitting(Cell):
    def forward(self, x):
        a, b, c = self.inner(x).unbind(2)
        d, e = self.outer(x).split(2, dim=2)
        return (a * b + c)[..., None] * d * e


def export(network, exporter, path):
    example = (torch.randn(2, 4, 3),)
    if exporter == "dynamo":
        # What an earlier export leaves in these caches makes torch fix the length.
        for layer in (torch.ops.aten.lstm, torch.ops.aten.gru):
            layer.input._dispatch_cache.clear()
        options = {"dynamo": True, "dynamic_shapes": [{0: "batch", 1: "time"}], "verbose": False, "optimize": False}
    else:
        options = {"dynamo": False, "dynamic_axes": {"X": {0: "batch", 1: "time"}}, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        network = torch.jit.script(network) if exporter == "script" else network
        torch.onnx.export(network, example, str(path), input_names=["X"], **options)
    return path


def derivatives(module, weights, x, order):
    x = x.clone().requires_grad_()
    y = module(x)
    loss = y.sin().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return y, *torch.autograd.grad(loss, [x, *weights], materialize_grads=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("tuning", ["1", slow("0")])
@pytest.mark.parametrize(
    ("make", "exporter", "operator"),
    [
        (lambda: Recurrent(nn.LSTM), "trace", "LSTM"),
        slow(lambda: Recurrent(nn.LSTM, num_layers=2), "dynamo", "LSTM"),
        slow(lambda: Recurrent(nn.GRU, num_layers=2), "trace", "GRU"),
        slow(lambda: Recurrent(nn.GRU), "dynamo", "GRU"),
        slow(lambda: Recurrent(nn.RNN, nonlinearity="relu"), "trace", "RNN"),
        slow(Packed, "trace", "LSTM"),
        (Appending, "script", "Loop"),
        (Unbinding, "script", "SequenceAt"),
        slow(Overwriting, "script", "If"),
        slow(Growing, "script", "Loop"),
        slow(Choosing, "dynamo", "If"),
        slow(Splitting, "dynamo", "MatMul"),
    ],
)
def test_matches_torch_at_other_sizes(make, exporter, operator, tuning, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_TUNING", tuning)
    torch.manual_seed(0)
    network = make().eval()
    module = ortbridge.OnnxModule(export(network, exporter, tmp_path / "model.onnx"))
    assert operator in {node.op_type for node in nodes_in(module.to_onnx().graph)}
    names, weights = zip(*network.named_parameters(), strict=True)
    assert set(names) == set(module.weights)
    # One shape comes often enough to be specialised.
    for shape, order in [((1, 7, 3), 1), *[((3, 5, 3), 1)] * 8, ((3, 5, 3), 2)]:
        x = torch.randn(shape)
        found = derivatives(module, [module.weights[name] for name in names], x, order)
        torch.testing.assert_close(found, derivatives(network, weights, x, order), rtol=1e-3, atol=1e-3)


def test_gradient_reaches_weights_that_are_stored_inside_bodies():
    text = """
    m (float[2] x) => (float[2] y) {
      y = Loop (two, yes, x) <body = b (int64 i, bool go, float[2] s) => (bool on, float[2] t)
        <float[2,2] inner = {0.5, -1, 2, 0.25}> { on = Identity (go)  z = MatMul (s, inner)  t = Tanh (z) }>
    }"""
    module = ortbridge.OnnxModule(model_of(text))
    x, w = torch.tensor([0.3, -0.2]), module.weights["inner"]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (module(x), ((x @ w).tanh() @ w).tanh())))


@pytest.mark.parametrize(
    "holder",
    [
        "Loop (two, yes, x) <body = b (int64 i, bool go, s) => (bool on, t) {{ on = Identity (go)  {} }}>",
        # The carried value's size is not known to stay the same, unless the module fixes its shapes.
        "Loop (two, yes, x) <body = b (int64 i, bool go, a) => (bool on, t) {{ on = Identity (go)"
        "  s = Concat <axis = 0> (a, nothing)  {} }}>",
        "Scan (x, steps) <num_scan_inputs = 1, body = b (s, unused) => (t) {{ {} }}>",
    ],
)
def test_a_module_never_draws_twice(holder):
    body = holder.format("r = RandomUniformLike <low = 1.0, high = 2.0> (s)  t = Mul (s, r)")
    text = f"m (float[N] x) => (float[N] y) {{ z = {body}  y = Mul (z, x) }}"
    module = ortbridge.OnnxModule(model_of(text, steps=np.zeros(2, np.int64), nothing=np.zeros(0, np.float32)))
    for size in (8, 5):
        x = torch.linspace(1, 2, size, requires_grad=True)
        y = module(x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], 2 * y / x)
    with pytest.raises(ortbridge.UnsupportedOperatorError, match="random"):
        torch.autograd.grad(torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum(), x)
