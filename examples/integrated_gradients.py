"""Explain an ONNX classifier with Captum, which sees an ordinary torch module. Needs `pip install captum`."""

import argparse
from pathlib import Path

from _digits_cnn import digits, write_cnn
from captum.attr import IntegratedGradients
from matplotlib.figure import Figure

from ortbridge import OnnxModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train the classifier for fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

*training, images, labels = digits()
images, labels = images[:8], labels[:8]
path = write_cnn(options.out / "digits_cnn.onnx", *training, epochs=3 if options.small else 20)

classifier = OnnxModule(path, weights_to_train=[])
attributions, gaps = IntegratedGradients(classifier).attribute(
    images, target=labels, n_steps=100, return_convergence_delta=True
)

# Right gradients make an image's attributions add up to its logit, less that of a blank image.
totals = attributions.sum((1, 2, 3))
print(f"mean total attribution: {totals.abs().mean():.2f}; largest gap to the logits: {gaps.abs().max():.3f}")

figure = Figure(figsize=(9, 2.8), layout="constrained")
limit = attributions.abs().max().item()
for (top, bottom), image, label, shares in zip(figure.subplots(2, 8).T, images, labels, attributions, strict=True):
    top.imshow(image[0], cmap="gray_r")
    bottom.imshow(shares[0].detach(), cmap="RdBu_r", vmin=-limit, vmax=limit)
    top.set(xticks=[], yticks=[], title=f"why {label}?")
    bottom.set(xticks=[], yticks=[])
figure.savefig(options.out / "integrated_gradients.png")
