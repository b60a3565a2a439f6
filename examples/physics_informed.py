"""Fit an ONNX network to a differential equation: u'' + 0.4 u' + 4 u = 0, with u(0) = 1 and u'(0) = 0."""

import argparse
import math
from pathlib import Path

import numpy as np
import onnx
import torch
from torch.func import jvp

from ortbridge import OnnxModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train for fewer steps")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    position (float[N, 1] T) => (float[N, 1] U) {
        first = Gemm(T, W1, b1)
        hidden = Tanh(first)
        U = Gemm(hidden, W2, b2)
    }
""")
rng = np.random.default_rng(0)
for name, shape, spread in (("W1", (1, 24), 1), ("b1", (24,), 2), ("W2", (24, 1), 0.1), ("b2", (1,), 0.1)):
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, spread, shape).astype("f"), name))

position = OnnxModule(model)
times = torch.linspace(0, 3, 64)[:, None]


def derivative(function):
    """Each row depends on its own time alone, so one tangent of ones gives all their derivatives."""
    return lambda t: jvp(function, (t,), (torch.ones_like(t),))[1]


velocity = derivative(position)
acceleration = derivative(velocity)
optimiser = torch.optim.LBFGS(
    position.parameters(), max_iter=60 if options.small else 500, line_search_fn="strong_wolfe"
)


def closure():
    optimiser.zero_grad()
    u, du = position(times), velocity(times)
    residual = acceleration(times) + 0.4 * du + 4 * u
    loss = residual.square().mean() + 10 * ((u[0, 0] - 1) ** 2 + du[0, 0] ** 2)
    loss.backward()
    return loss


optimiser.step(closure)
frequency = math.sqrt(4 - 0.2**2)
exact = torch.exp(-0.2 * times) * (torch.cos(frequency * times) + 0.2 / frequency * torch.sin(frequency * times))
print(
    f"loss {closure().item():.1e}; largest gap to the exact solution {(position(times) - exact).abs().max().item():.3f}"
)
options.out.mkdir(parents=True, exist_ok=True)
position.to_onnx(options.out / "oscillator.onnx")
