"""onnxruntime-training's gradient builder as a second opinion."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ortbridge import ProviderError, TorchOrtFactory, trainable_weights
from ortbridge._runtime.native import bindings
from tests.models import parse, randn

from .test_function import leaf, mlp

HAS_BUILDER = hasattr(bindings, "OrtModuleGraphBuilder")
needs_builder = pytest.mark.skipif(not HAS_BUILDER, reason="needs onnxruntime-training")


def assert_sources_agree(model, *batches):
    weights = [torch.tensor(array, requires_grad=True) for array in trainable_weights(model).values()]
    functions = [
        TorchOrtFactory(model, gradients=source).create_class().apply for source in ("ortbridge", "onnxruntime")
    ]
    for inputs in batches:
        wanted = [tensor for tensor in (*inputs, *weights) if tensor.requires_grad]
        ours, theirs = (function(*inputs, *weights) for function in functions)
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        seed = torch.tensor(randn(*ours.shape))
        for a, b in zip(*(torch.autograd.grad(y, wanted, seed) for y in (ours, theirs)), strict=True):
            assert_close(a, b, rtol=0, atol=1e-4 * max(1.0, a.abs().max().item()))


@pytest.mark.skipif(HAS_BUILDER, reason="needs a runtime without the builder")
def test_the_option_says_what_to_install():
    with pytest.raises(ProviderError, match="pip install onnxruntime-training-cpu"):
        TorchOrtFactory(mlp(), gradients="onnxruntime")


@needs_builder
def test_mlp():
    assert_sources_agree(mlp(), *([leaf(rows, 3)] for rows in (2, 1, 5)))


@needs_builder
def test_dimensions_that_broadcast():
    model = parse("g (float[A, 3] a, float[B, 3] b) => (float[C, 3] y) { y = Mul(a, b) }")
    assert_sources_agree(model, *([leaf(m, 3), leaf(n, 3, seed=1)] for m, n in [(2, 2), (1, 2), (4, 1)]))


@needs_builder
@pytest.mark.parametrize("tuning", ["0", "1"])
def test_cnn(tuning, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_TUNING", tuning)
    model = parse(
        """g (float[N, 2, 8, 8] x) => (float[N, 5] y) {
            c = Conv <pads = [1, 1, 1, 1], kernel_shape = [3, 3]> (x, w, b)
            n = BatchNormalization(c, scale, shift, mean, var)  r = Relu(n)
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)  f = Flatten(p)  y = Gemm(f, v, d) }""",
        w=randn(4, 2, 3, 3),
        b=randn(4),
        **{name: randn(4, seed=seed) for seed, name in enumerate(["scale", "shift", "mean"], 1)},
        var=np.full(4, 2, np.float32),
        v=randn(64, 5),
        d=randn(5),
    )
    assert_sources_agree(model, [leaf(2, 2, 8, 8)])


@needs_builder
@pytest.mark.slow
def test_minilm():
    from huggingface_hub import hf_hub_download

    ids = torch.tensor(np.random.default_rng(0).integers(1000, 20000, (2, 8)))
    mask = (torch.arange(8) < torch.tensor([[8], [5]])).long()
    assert_sources_agree(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), [ids, mask, torch.zeros_like(ids)]
    )
