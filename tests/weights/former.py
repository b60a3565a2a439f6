"""Training whose default weights have changed since 0.1.0: `basis` no longer trains, `scale` and `shift` now do.

Run as a script with ortbridge 0.1.0, this file wrote those in fixtures/.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import torch

import ortbridge

_STEPS = np.arange(64, dtype=np.float32)
X, Y = np.sin(_STEPS**2).reshape(8, 8), np.cos(_STEPS[:8] ** 2)[:, None]

TRAINERS = {
    "adam": {"learning_rate": "Adam"},
    "patterns": {
        "weights_to_train": ["*s*", "head.*"],
        "learning_rate": ortbridge.LearningRateSGD(0.01),
        "learning_penalty": ortbridge.ElasticLearningPenalty(l2=0.1, weights="head.*"),
    },
}
MODULES = {"default": None, "patterns": ["*s*", "head.*"]}


def model():
    proto = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18]> g (float[N, 8] X) => (float[N, 1] Y) {
            c = MatMul(X, basis)  h = MatMul(c, w)  t = Tanh(h)  u = Mul(t, scale)  v = Add(u, shift)
            p = MatMul(v, val_1)  Y = Add(p, "head.bias")
        }"""
    )
    tensors = {
        "w": np.sin(_STEPS[:18] ** 3).reshape(6, 3) / 3,
        "basis": np.cos(np.pi / 8 * (_STEPS[:8, None] + 0.5) * _STEPS[:6]),
        "scale": [1.37],
        "shift": [0.42],
        "val_1": [[0.3], [-0.7], [0.2]],
        "head.bias": [0.1],
    }
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(v), k) for k, v in tensors.items())
    return proto


def train(module, optimiser):
    for _ in range(3):
        optimiser.zero_grad()
        (module(torch.from_numpy(X)) - torch.from_numpy(Y)).square().mean().backward()
        optimiser.step()
    return module(torch.from_numpy(X)).detach().numpy()


def adam(module):
    return torch.optim.Adam(module.parameters(), 0.01)


def _interrupt(trainer):
    if trainer.n_iter_ == 2:
        raise KeyboardInterrupt


def write(folder):
    results = {}
    for name, wanted in MODULES.items():
        module = ortbridge.OnnxModule(model(), wanted)
        train(module, optimiser := adam(module))
        torch.save([module.state_dict(), optimiser.state_dict()], folder / f"state_{name}.pt")
        (folder / f"module_{name}.pickle").write_bytes(pickle.dumps((module, optimiser.state_dict())))
        results[f"module_{name}"] = train(module, optimiser)
    for name, settings in TRAINERS.items():
        trainer = ortbridge.OrtGradientForwardBackwardOptimizer(
            model(), max_iter=5, batch_size=4, random_state=0, callbacks=_interrupt, **settings
        )
        try:
            trainer.fit(X, Y)
        except KeyboardInterrupt:
            trainer.set_params(callbacks=None).save(folder / f"trainer_{name}.ckpt")
        (folder / f"trainer_{name}.pickle").write_bytes(pickle.dumps(trainer))
        results[f"trainer_{name}"] = trainer.resume(X, Y).predict(X)
    np.savez(folder / "results.npz", **results)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
