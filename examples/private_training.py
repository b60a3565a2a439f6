"""Train an ONNX classifier with differential privacy. Needs `pip install opacus`.

Opacus clips the gradient of each image by itself. It gets those from `vmap`, which runs the whole batch at once.
"""

import argparse
from pathlib import Path

import torch
from _digits_cnn import digits, write_cnn
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from ortbridge import OnnxModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train for fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

images, labels, test_images, test_labels = digits()
classifier = OnnxModule(write_cnn(options.out / "untrained_cnn.onnx", images, labels, epochs=0))

torch.manual_seed(0)
engine = PrivacyEngine(accountant="rdp")
private, optimiser, loader = engine.make_private(
    module=classifier,
    optimizer=torch.optim.SGD(classifier.parameters(), lr=1.0),
    data_loader=DataLoader(TensorDataset(images, labels), batch_size=128),
    noise_multiplier=1.5,
    max_grad_norm=1.0,
)
for _ in range(2 if options.small else 15):
    for batch, targets in loader:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(private(batch), targets).backward()
        optimiser.step()

with torch.no_grad():
    accuracy = (classifier(test_images).argmax(1) == test_labels).float().mean()
print(f"accuracy {accuracy:.1%} at epsilon {engine.get_epsilon(delta=1e-5):.1f}, delta 1e-5")
classifier.to_onnx(options.out / "private_cnn.onnx")
