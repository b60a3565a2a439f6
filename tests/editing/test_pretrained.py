"""New classes for a pretrained ResNet-18 that was exported for one image, against the same training in torch."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from benchmarks.networks import resnet18
from ortbridge import Model, OnnxModule, export_onnx

from .support import checked_run

pytestmark = pytest.mark.slow

PARTS = {"body.0.0": "conv1", "body.0.1": "bn1", "body.2.0": "conv2", "body.2.1": "bn2", "shortcut": "downsample"}


def pretrained():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    renamed = {"0.0": "conv1", "0.1": "bn1", "11.2": "fc"} | {
        f"{3 + block}.{ours}": f"layer{1 + block // 2}.{block % 2}.{theirs}"
        for block in range(8)
        for ours, theirs in PARTS.items()
    }
    network, values = resnet18(), load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    state = {
        ours + key.removeprefix(theirs): value
        for ours, theirs in renamed.items()
        for key, value in values.items()
        if key.startswith(f"{theirs}.")
    }
    network.load_state_dict(state)
    return network


def train(network, images, labels):
    torch.manual_seed(0)
    optimiser = torch.optim.Adam(network.train().parameters(), 3e-3, fused=True)
    batches = [rows for _ in range(3) for rows in torch.randperm(len(labels)).split(32)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
    losses = []
    for rows in batches:
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(images[rows]), labels[rows])
        loss.backward()
        losses.append(loss.item())
        optimiser.step()
        schedule.step()
    network.eval()
    return losses


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_resnet18_learns_the_digits_as_it_does_in_torch():
    digits, order = load_digits(), np.random.default_rng(0).permutation(1797)
    images = torch.tensor(digits.images[order, None] / 8 - 1, dtype=torch.float32).expand(-1, 3, -1, -1)
    images, labels = torch.nn.functional.interpolate(images, 32, mode="bilinear"), torch.tensor(digits.target[order])
    network = pretrained()
    file = export_onnx(network, images[:1], input_names=["image"], do_constant_folding=False)

    model = Model(file).with_dynamic_batch().with_head(10, random_state=0)
    module = OnnxModule(model, batch_norm="train")
    network[-1][-1] = head = torch.nn.Linear(512, 10)
    head.load_state_dict({part: torch.tensor(model.weights[f"11.2.{part}"]) for part in ("weight", "bias")})
    losses = [train(trained, images[:1280], labels[:1280])[:2] for trained in (module, network)]

    images, labels = images[-500:], labels[-500:].numpy()
    (logits,) = checked_run(module.to_model(), {"image": images.numpy()})
    with torch.no_grad():
        np.testing.assert_allclose(logits, module(images), atol=1e-3, rtol=1e-3)
        ours, theirs = (logits.argmax(1) == labels).mean(), (network(images).argmax(1).numpy() == labels).mean()
    print(f"held-out accuracy: {ours:.1%} from the file, {theirs:.1%} in torch; first losses: {losses}")
    np.testing.assert_allclose(*losses, rtol=1e-2)  # later, rounding sends the two runs on different paths
    assert theirs > 0.9
    assert ours >= theirs - 0.02
