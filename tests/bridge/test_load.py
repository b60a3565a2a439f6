"""Threads, processes, memory and silence."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch.testing import assert_close

from ortbridge import InputError, OnnxModule
from tests.models import parse, randn

from .test_function import gradients, leaf, mlp


def wide():
    return parse(
        "g (float[N, 256] x) => (float[N, 256] y) { a = MatMul(x, w)  h = Tanh(a)  y = MatMul(h, w) }",
        w=randn(256, 256) / 16,
    )


def test_eight_threads_get_the_single_threaded_gradients():
    module = OnnxModule(mlp())

    def step(seed):
        x = leaf(1 + seed % 5, 3, seed=seed)
        return gradients(module(x), [x, *module.parameters()])

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(step, range(400)))
    assert_close(found, [step(seed) for seed in range(400)])


WORKERS = """
import gc, sys, torch
from ortbridge import OnnxModule
from tests.bridge.test_load import Features, wide

if __name__ == "__main__":
    module, dropped = OnnxModule(wide()), OnnxModule(wide())
    expected = torch.stack([Features(module)[index] for index in range(4)])
    dropped(torch.ones(512, 256)).sum().backward()
    gc.disable()
    dropped.cycle = [dropped]
    del dropped  # left for the workers' garbage collector
    loader = torch.utils.data.DataLoader(Features(module), 2, num_workers=2, multiprocessing_context=sys.argv[1])
    torch.testing.assert_close(torch.cat(list(loader)), expected)
"""


class Features(torch.utils.data.Dataset):
    def __init__(self, module):
        self.module = module

    def __len__(self):
        return 4

    def __getitem__(self, index):
        gc.collect()
        with torch.no_grad():
            return self.module(torch.full((512, 256), index / 10))[0]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(method):
    subprocess.run(
        [sys.executable, "-c", WORKERS, method], check=True, timeout=240, env=os.environ | {"PYTHONPATH": "."}
    )


def growth_in_megabytes(action, warm_up, repeats):
    def resident(steps):
        for step in steps:
            action(step)
        gc.collect()
        return psutil.Process().memory_info().rss / 2**20

    before = resident(range(warm_up))
    return resident(range(warm_up, warm_up + repeats)) - before


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["steps", "changing shapes", "no backward"])
def test_memory_levels_off(pattern):
    module, x = OnnxModule(wide()), torch.ones(400, 256)
    sizes = np.random.default_rng(0).integers(1, 400, 11_000)

    def step(index):
        y = module(x[: sizes[index] if pattern == "changing shapes" else 32])
        if pattern != "no backward":
            y.sum().backward()

    assert growth_in_megabytes(step, 1000, 10_000 if pattern == "steps" else 3000) < 16


@pytest.mark.slow
def test_dropped_modules_give_back_memory_and_threads():
    model, x = wide(), torch.ones(64, 256)
    threads = psutil.Process().num_threads()
    assert growth_in_megabytes(lambda _: OnnxModule(model)(x).sum().backward(), 100, 500) < 32
    assert psutil.Process().num_threads() < threads + 10


def test_nothing_is_printed(capfd):
    model = parse("g (float[N] x) => (float[7] y) { y = Gather(x, i) }", i=np.array([2]), unused=randn(3))
    module = OnnxModule(model)
    module(leaf(3)).sum().backward()
    with pytest.raises(InputError, match="Gather"):
        module(leaf(1))
    assert capfd.readouterr() == ("", "")
