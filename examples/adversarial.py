"""Fool a frozen ONNX classifier by following its gradient to the pixels."""

import argparse
from pathlib import Path

import onnxruntime
import torch
from _digits_cnn import digits, write_cnn
from matplotlib.figure import Figure

from ortbridge import OnnxModule

LARGEST_CHANGE = 0.15  # of a pixel between 0 and 1
STEPS = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train the classifier for fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

*training, images, labels = digits()
path = write_cnn(options.out / "digits_cnn.onnx", *training, epochs=3 if options.small else 20)

classifier = OnnxModule(path, weights_to_train=[])
attacked = images.clone()
for _ in range(STEPS):
    loss = torch.nn.functional.cross_entropy(classifier(attacked.requires_grad_()), labels)
    (gradient,) = torch.autograd.grad(loss, attacked)
    attacked = attacked.detach() + LARGEST_CHANGE / 4 * gradient.sign()
    attacked = attacked.clamp(images - LARGEST_CHANGE, images + LARGEST_CHANGE).clamp(0, 1)

# The file itself is the judge. Noise of the same size shows what the gradient adds.
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
noisy = (images + LARGEST_CHANGE * torch.randn_like(images).sign()).clamp(0, 1)
figure = Figure(figsize=(9, 4.2), layout="constrained")
versions = {"original": images, "noisy": noisy, "attacked": attacked}
for row, (name, pixels) in zip(figure.subplots(3, 8), versions.items(), strict=True):
    answers = session.run(None, {"image": pixels.numpy()})[0].argmax(1)
    print(f"accuracy on {name} images: {(answers == labels.numpy()).mean():.1%}")
    row[0].set_ylabel(name)
    for ax, image, answer, label in zip(row, pixels, answers, labels, strict=False):
        ax.imshow(image[0], cmap="gray_r", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[])
        ax.set_title(f"reads {answer}", color="black" if answer == label else "red", fontsize="medium")
figure.savefig(options.out / "adversarial.png")
