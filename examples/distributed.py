"""Train an .onnx file in several processes, with DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/distributed.py

Started with plain `python`, one process takes the whole batch and reaches the same weights.
"""

import argparse
from pathlib import Path

import onnx
import torch
import torch.distributed as dist
from _digits_cnn import accuracy, digits
from onnx import numpy_helper
from torch.nn.parallel import DistributedDataParallel

from ortbridge import OnnxModule

BATCH = 48  # over all processes


def untrained_model():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        digits (float[N, 1, 8, 8] image) => (float[N, 10] logits) {
            pixels = Flatten(image)
            sums = Gemm(pixels, W1, b1)
            hidden = Tanh(sums)
            logits = Gemm(hidden, W2, b2)
        }""")
    for name, shape in {"W1": (64, 32), "b1": (32,), "W2": (32, 10), "b2": (10,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(0.1 * torch.randn(shape).numpy(), name))
    return model


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--small", action="store_true", help="fewer steps")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

torch.manual_seed(0)  # so that every process draws the same batches
model = untrained_model()
module = network = OnnxModule(model)
rank, processes = 0, 1
if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    network = DistributedDataParallel(module)
if BATCH % processes:
    parser.error(f"the number of processes must divide the batch of {BATCH}")

images, labels, *held_out = digits()
optimiser = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
for _ in range(40 if options.small else 1000):
    rows = torch.randint(len(labels), (BATCH,))[rank::processes]
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
    optimiser.step()

if rank == 0:
    options.out.mkdir(parents=True, exist_ok=True)
    onnx.save(model, options.out / "untrained.onnx")
    module.to_onnx(options.out / "distributed.onnx")
    print(f"processes: {processes}; held-out accuracy: {accuracy(module, *held_out):.1%}")
if dist.is_initialized():
    dist.destroy_process_group()
