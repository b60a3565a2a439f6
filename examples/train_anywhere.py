"""Export one training step, then train with nothing but an inference runtime and NumPy."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from ortbridge import OrtGradientForwardBackwardOptimizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train for fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"), help="where to write the step and the models")
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)

X, y = load_digits(return_X_y=True)
X, y = (X / 16).astype(np.float32), y.astype(np.int64)
(X, X_test), (y, y_test) = np.split(X, [1400]), np.split(y, [1400])

# At home: a model that has seen thirty images, and its training step.
model = to_onnx(LogisticRegression().fit(X[:30], y[:30]), X[:1], target_opset=18)
trainer = OrtGradientForwardBackwardOptimizer(model, learning_loss="log", learning_rate="Adam")
step, state = trainer.export_training_step()
(arguments.out / "step.onnx").write_bytes(step.SerializeToString())
np.savez(arguments.out / "state.npz", **state)

# On the device: these two files are all that it needs.
session = onnxruntime.InferenceSession(arguments.out / "step.onnx", providers=["CPUExecutionProvider"])
state = dict(np.load(arguments.out / "state.npz"))
rate, random = np.array(0.02, np.float32), np.random.default_rng(0)
for epoch in range(3 if arguments.small else 10):
    losses = []
    for rows in np.array_split(random.permutation(len(X)), 44):
        loss, *updated = session.run(None, {"X": X[rows], "label": y[rows], "learning_rate": rate, **state})
        state = dict(zip(state, updated, strict=True))
        losses.append(loss)
    print(f"epoch {epoch + 1}: loss {np.mean(losses):.3f}")

# At home again: the weights go back into the original model.
trainer.set_state({name: state[name] for name in trainer.get_state()})
trainer.get_trained_onnx(path=arguments.out / "trained_anywhere.onnx")
print(f"held-out accuracy: {trainer.score(X_test, y_test):.1%}")
