"""Give an image classifier new classes. Its file takes one image at a time, and knows the digits 0 to 3."""

import argparse
from pathlib import Path

import torch
from _deployed import run_file
from _digits_cnn import accuracy, digits, train, write_cnn

from ortbridge import Model, OnnxModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
epochs = 3 if options.small else 20
source = write_cnn(options.out / "digits_0_to_3.onnx", *digits(0, 3)[:2], epochs, any_batch=False)
images, labels, held_out, answers = digits(4, 9)

module = OnnxModule(Model(source).with_dynamic_batch().with_head(6, random_state=0))
print(f"held-out accuracy on the digits 4 to 9 before: {accuracy(module, held_out, answers):.1%}")
train(module, images, labels, epochs)
target = options.out / "digits_4_to_9.onnx"
module.to_onnx(target)

logits = run_file(target, image=held_out)
torch.testing.assert_close(logits, module(held_out), atol=1e-4, rtol=1e-4)
print(f"after, in plain ONNX Runtime: {(logits.argmax(1) == answers).float().mean():.1%} ({target})")
