"""Train through rounding, by giving one of the model's functions a gradient rule of your own."""

import argparse
from pathlib import Path

import numpy as np
import onnx
import torch

from ortbridge import OnnxModule, op, register_gradient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train for fewer steps")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

# A linear model whose weights are rounded to whole numbers, within a limit.
model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18, "example": 1]>
    linear (float[N, 6] X) => (float[N, 1] Y) {
        whole = example.Snap<limit = 2.0>(W)
        Y = MatMul(X, whole)
    }
    <domain: "example", opset_import: ["": 18]>
    Snap <limit> (x) => (y) {
        high = Constant<value_float: float = @limit>()
        low = Neg(high)
        rounded = Round(x)
        y = Clip(rounded, low, high)
    }
""")
model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((6, 1), np.float32), "W"))

torch.manual_seed(0)
features = torch.randn(256, 6)
targets = features @ torch.tensor([[2.0], [-1], [0], [1], [-2], [1]])


def train():
    module = OnnxModule(model, ["W"])
    optimiser = torch.optim.SGD(module.parameters(), lr=0.05)
    for _ in range(50 if options.small else 200):
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(module(features), targets)
        loss.backward()
        optimiser.step()
    return module, loss.item()


print(f"with Round's true derivative, zero, the loss stays at {train()[1]:.3f}")


@register_gradient("Snap", domain="example")
def snap(g, y, x, *, limit):
    """The straight-through estimator: ignore the rounding, but stop beyond the limit."""
    return op.Where(op.Abs(x) <= limit, g, 0)


module, loss = train()
print(f"with the straight-through rule it falls to {loss:.3f}")
options.out.mkdir(parents=True, exist_ok=True)
module.to_onnx(options.out / "whole_weights.onnx")
