"""Reading weights ahead changes no number, and leaves nothing that an edit could make stale."""

import pytest
import torch

from ortbridge import OnnxModule
from ortbridge._tuning.convolutions.layout import block_size
from tests.models import parse, randn

from .test_dense import kernels

pytestmark = pytest.mark.skipif(not block_size(), reason="this processor has no blocked kernels")


def layers(width, hidden, count):
    products = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(count))
    weights = {f"w{i}": randn(*(width, hidden)[:: -1 if i % 2 else 1], seed=i) / 32 for i in range(count)}
    return parse(f"g (float[N, {width}] h0) => (float[] h{count}) {{ {products} }}", **weights)


@pytest.mark.parametrize(
    ("width", "hidden", "rows", "prefetched"),
    [(1024, 1031, 4, True), (1025, 1031, 4, False), (1024, 1031, 100, False), (256, 256, 4, False)],
    ids=["an odd number of lines", "no whole lines", "many rows", "small enough for the cache"],
)
def test_edited_weights_are_read(width, hidden, rows, prefetched, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_TUNING", "1")
    module, x = OnnxModule(layers(width, hidden, 4)), torch.tensor(randn(rows, width))
    assert (kernels(module(x))["MaxPool"] >= 4) == prefetched
    module.weights["w2"].data[5] += 1
    weights = [module.weights[f"w{i}"] for i in range(4)]
    found, expected = module(x), torch.linalg.multi_dot([x, *weights])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), weights) for y in (found, expected)), rtol=1e-3, atol=1e-3
    )
