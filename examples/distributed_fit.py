"""Share a trainer's fit among several processes, and resume it if one of them died.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/distributed_fit.py

Started with plain `python`, one process takes each whole batch and reaches the same weights.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits

from ortbridge import OrtGradientForwardBackwardOptimizer as Trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--small", action="store_true", help="fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)

model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    digits (float[N, 64] pixels) => (float[N, 10] logits) {
        a = Gemm(pixels, W1, b1)  first = Relu(a)
        b = Gemm(first, W2, b2)  second = Relu(b)
        logits = Gemm(second, W3, b3)
    }""")
widths = [64, 64, 64, 10]
for layer in (1, 2, 3):
    for name, shape in ((f"W{layer}", widths[layer - 1 : layer + 1]), (f"b{layer}", widths[layer])):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(shape, np.float32), name))

X, y = load_digits(return_X_y=True)
X, held_out, y, answers = X[:1500] / 16, X[1500:] / 16, y[:1500], y[1500:]
checkpoint = options.out / "distributed_fit.ckpt"
if checkpoint.exists():
    trainer = Trainer.load(checkpoint).resume(X, y)
else:
    trainer = Trainer(
        model,
        learning_loss="log",
        learning_rate="Adam",
        max_iter=3 if options.small else 30,
        batch_size=50,
        warm_start=False,
        random_state=0,
        distributed=True,
        checkpoint=checkpoint,
        checkpoint_every=10,
    ).fit(X, y)

if os.getenv("RANK", "0") == "0":
    trainer.get_trained_onnx(path=options.out / "distributed_fit.onnx")
    checkpoint.unlink()
    print(f"loss {trainer.train_losses_[-1]:.4f}; held-out accuracy {trainer.score(held_out, answers):.1%}")
