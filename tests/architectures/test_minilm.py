"""The published MiniLM file against the same weights in transformers."""

import numpy as np
import pytest
import torch

from benchmarks.agreement import difference
from benchmarks.networks import MiniLM
from ortbridge import OnnxModule
from tests.models import run

from .test_torch_exports import outcome

pytestmark = pytest.mark.slow


def padded_batch(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1000, 1020, mask.shape) * mask  # so few that rows of the table are hit repeatedly
    return ids, mask, torch.randint(2, mask.shape) * mask


def test_minilm_matches_transformers_and_exports(tmp_path):
    from huggingface_hub import hf_hub_download

    torch.manual_seed(0)
    module, twin = OnnxModule(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), MiniLM().eval()
    assert sum(w.numel() for w in module.parameters()) == sum(w.numel() for w in twin.parameters()) == 22_565_376

    # In torch the padding token's row never learns. That is a setting of the layer, which ONNX does not record.
    twin.bert.embeddings.word_embeddings.padding_idx = None
    for lengths in ([9, 4, 1], [5], [3, 7]):
        batch = padded_batch(lengths)
        distance, where = difference(outcome(module, *batch), outcome(twin, *batch))
        assert distance < 1e-3, f"lengths {lengths}, {where}"

    before = module(*batch).detach()
    torch.optim.SGD(module.parameters(), 1e-4).step()
    after = module(*batch).detach()
    assert (after - before).abs().max() > 1e-2
    module.to_onnx(tmp_path / "tuned.onnx")
    feeds = {name: tensor.numpy() for name, tensor in zip(module.input_names, batch, strict=True)}
    np.testing.assert_allclose(run(tmp_path / "tuned.onnx", feeds, optimise=True)[0], after, atol=1e-4)
