"""Put a new head on a frozen CNN: it knows the digits 0 to 4, and the head learns 5 to 9."""

import argparse
from pathlib import Path

import onnx
import torch
from _digits_cnn import accuracy, digits, train, write_cnn

from ortbridge import OnnxModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
epochs = 3 if options.small else 20

path = write_cnn(options.out / "digits_0_to_4.onnx", *digits(0, 4)[:2], epochs)

# The features are what enters the old head, the file's last node.
features = onnx.load(path).graph.node[-1].input[0]
backbone = OnnxModule(path, weights_to_train=[], outputs=[features])
network = torch.nn.Sequential(backbone, torch.nn.Linear(256, 5))
print(network)

images, labels, *held_out = digits(5, 9)
print(f"held-out accuracy before: {accuracy(network, *held_out):.1%}")
train(network, images, labels, epochs)
print(f"held-out accuracy after:  {accuracy(network, *held_out):.1%}")

torch.save(network[1].state_dict(), options.out / "head_5_to_9.pt")
