"""Whatever the network, and however it is stored and trained: the saved file computes what the module does."""

import numpy as np
import onnx
import pytest

import ortbridge
from tests.models import parse, run

from .files import as_ir3, in_constant_nodes, in_typed_fields, save_with_side_file

STORAGE = [lambda model: model, as_ir3, in_constant_nodes, in_typed_fields]


def random_network(random):
    width, lines, stored, x = int(random.choice([3, 20, 300])), [], {}, "X"

    def weight(*shape, fresh=None):
        """Sometimes one that is there already, as exporters merge equal tensors."""
        values = random.normal(size=shape) / np.sqrt(shape[0]) if fresh is None else np.full(shape, fresh)
        alike = [name for name, array in stored.items() if np.array_equal(array, values)]
        alike += [name for name, array in stored.items() if array.ndim == len(shape) == 2]
        if alike and random.random() < 0.5:
            return alike[0]
        stored[f"w{len(stored)}"] = values.astype(np.float32)
        return f"w{len(stored) - 1}"

    layers = [
        lambda: f"Gemm<transB = 1>({x}, {weight(width, width)}, {weight(width, fresh=0)})",
        lambda: f"MatMul({x}, {weight(width, width)})",
        lambda: f"BatchNormalization({x}, {', '.join(weight(width, fresh=value) for value in (1, 0, 0, 1))})",
        lambda: f"PRelu({x}, {weight(width)})",
        lambda: f"Add({x}, {weight(width)})",
        lambda: f"Tanh({x})",
    ]
    for number, layer in enumerate([0, *random.integers(len(layers), size=4)]):
        lines.append(f"h{number} = {layers[layer]()}")
        x = f"h{number}"
    model = parse(f"g (float[N, {width}] X) => (float[N, {width}] {x}) {{ {' '.join(lines)} }}", **stored)
    return STORAGE[random.integers(len(STORAGE))](model), width


@pytest.mark.parametrize("seed", range(24))
def test_a_saved_file_computes_what_its_module_does(seed, tmp_path):
    import torch

    random, path = np.random.default_rng(seed), tmp_path / "model.onnx"
    model, width = random_network(random)
    save_with_side_file(model, path) if random.random() < 0.4 else onnx.save(model, path)
    x = random.normal(size=(7, width)).astype(np.float32)
    before = run(model, {"X": x})[0]
    module = ortbridge.OnnxModule(path, batch_norm=random.choice(["file", "train"]))
    optimiser = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(2):
        optimiser.zero_grad()
        (module.train()(torch.tensor(x[:4])) - 1).square().mean().backward()
        optimiser.step()
        target = path if random.random() < 0.5 else tmp_path / "tuned.onnx"
        returned = module.to_onnx(target)
        expected = module.eval()(torch.tensor(x)).detach().numpy()
        assert not np.allclose(expected, before, atol=1e-3)
        for saved in (target, returned):
            np.testing.assert_allclose(run(saved, {"X": x})[0], expected, atol=1e-4, rtol=1e-4)
        onnx.checker.check_model(target, full_check=True)
