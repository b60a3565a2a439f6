"""Invert a surrogate model with scipy.optimize, from one file that gives its values and its Jacobian. No torch."""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from scipy.optimize import least_squares
from skl2onnx import to_onnx
from sklearn.neural_network import MLPRegressor

from ortbridge import jacobian_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train the surrogate on fewer simulations")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

TIMES = np.linspace(0.2, 3, 12)
LOW, HIGH = np.array([0.5, 0.1, 1.0]), np.array([1.5, 0.9, 2.0])


def simulate(parameters):
    """A damped oscillator's position at twelve times, from its amplitude, damping and frequency."""
    amplitude, damping, frequency = parameters.T[..., None]
    return amplitude * np.exp(-damping * TIMES) * np.cos(frequency * TIMES)


samples = np.random.default_rng(0).uniform(LOW, HIGH, (300 if options.small else 2000, 3)).astype(np.float32)
surrogate = MLPRegressor(
    hidden_layer_sizes=(32,), activation="tanh", solver="lbfgs", max_iter=2000, tol=2e-4, random_state=0
)
surrogate.fit(samples, simulate(samples))
model = to_onnx(surrogate, samples[:1], target_opset=18)

options.out.mkdir(parents=True, exist_ok=True)
path = options.out / "surrogate_jacobian.onnx"
onnx.save(jacobian_model(model), path)

# From here on, only the file and onnxruntime are needed.
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def evaluate(parameters):
    positions, jacobian = session.run(None, {"X": parameters[None].astype(np.float32)})
    return positions.ravel(), jacobian.reshape(len(TIMES), len(parameters))


truth = np.array([1.2, 0.35, 1.7])
measured = simulate(truth[None])[0]
found = least_squares(
    lambda guess: evaluate(guess)[0] - measured, (LOW + HIGH) / 2, lambda guess: evaluate(guess)[1], (LOW, HIGH)
)
print(f"true parameters {truth}; found {found.x.round(3)} with {found.njev} Jacobians")
