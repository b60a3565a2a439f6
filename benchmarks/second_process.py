"""What a second process gains and costs in a data-parallel fit.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 benchmarks/second_process.py
"""

import itertools
import statistics
import time

import numpy as np
import onnx
import torch
import torch.distributed as dist

from ortbridge import OrtGradientForwardBackwardOptimizer

WIDTHS, BATCH, STEPS, EPOCHS = (784, 1024, 1024, 10), 1024, 3, 6


def network(rng):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        mlp (float[N, 784] X) => (float[N, 10] Y) {
            a = MatMul(X, w0)  b = Relu(a)  c = MatMul(b, w1)  d = Relu(c)  Y = MatMul(d, w2)
        }""")
    for layer, shape in enumerate(itertools.pairwise(WIDTHS)):
        weight = rng.standard_normal(shape, np.float32) / 32
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{layer}"))
    return model


def median_gap(times):
    return 1000 * statistics.median(np.diff(times))


def step_milliseconds(distributed):
    rng, times = np.random.default_rng(0), []
    X, y = rng.standard_normal((BATCH * STEPS, WIDTHS[0]), np.float32), rng.integers(10, size=BATCH * STEPS)
    settings = {"learning_loss": "log", "learning_rate": "Adam", "batch_size": BATCH, "max_iter": EPOCHS}
    trainer = OrtGradientForwardBackwardOptimizer(network(rng), distributed=distributed, **settings)
    trainer.set_params(callbacks=lambda _: times.append(time.perf_counter())).fit(X, y)
    return median_gap(times) / STEPS


def all_reduce_milliseconds(count):
    tensor, times = torch.zeros(count), []
    for _ in range(15):
        dist.all_reduce(tensor)
        times.append(time.perf_counter())
    return median_gap(times)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    alone = step_milliseconds(False) if dist.get_rank() == 0 else None
    together = step_milliseconds(True)
    weights = sum(a * b for a, b in itertools.pairwise(WIDTHS))
    exchange, latency = all_reduce_milliseconds(weights), all_reduce_milliseconds(1)
    if dist.get_rank() == 0:
        print(f"a step: {alone:.1f} ms alone, {together:.1f} ms in {dist.get_world_size()} processes")
        print(f"an all-reduce: {exchange:.1f} ms for {4 * weights / 1e6:.1f} MB, {latency:.2f} ms for one number")
    dist.destroy_process_group()
