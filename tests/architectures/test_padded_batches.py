"""Ten steps on padded batches against transformers, with each of the passes that do less work on them."""

import copy
import warnings

import pytest
import torch
from torch.testing import assert_close

from ortbridge import OnnxModule

pytestmark = pytest.mark.slow

WORDS, WIDTH = 37, 192
ENCODER = {"hidden_size": WIDTH, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "BertModel": ENCODER,
    "RobertaModel": ENCODER,
    "DistilBertModel": {"dim": WIDTH, "hidden_dim": 256, "n_layers": 2, "n_heads": 4},
    "LlamaModel": {**ENCODER, "num_key_value_heads": 2},
    "GPT2Model": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 64},
}


class Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        hidden = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        return hidden, hidden[:, 0].tanh()


def batch(step, side):
    """One row is all padding."""
    generator = torch.Generator().manual_seed(step)
    lengths = torch.cat([torch.randint(2, 12, (4,), generator=generator), torch.tensor([0, 12 + step % 4])])
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return torch.randint(3, WORDS, mask.shape, generator=generator), mask


@pytest.fixture(scope="module", params=[*((name, False) for name in MODELS), ("BertModel", True)], ids=str)
def exported(request, tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    (name, dynamo), path = request.param, tmp_path_factory.mktemp("export") / "model.onnx"
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    network = Hidden(kind(kind.config_class(vocab_size=WORDS, use_cache=False, **MODELS[name]))).eval()
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # exporters merge equal tensors
    names = {"input_names": ["input_ids", "attention_mask"], "output_names": ["hidden", "first"]}
    axes = {name: {0: "batch", 1: "length"} for name in names["input_names"]}
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(network, batch(1, "right"), path, dynamo=dynamo, **names, **options)
    return network, path


def losses(network, output, side):
    optimiser, found = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 0.05), []
    for step in range(10):
        ids, mask = batch(step, side)
        y = output(network(ids, mask))
        y = y * mask[..., None] if y.ndim == 3 else y * mask[:, :1]
        loss = (y - torch.linspace(-1, 1, WIDTH)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.parametrize(("output", "side"), [("hidden", "left"), ("hidden", "right"), ("first", "right")])
def test_ten_steps_track_transformers(exported, output, side):
    network, path = exported
    expected = losses(copy.deepcopy(network), lambda outputs: outputs[output == "first"], side)
    assert expected[-1] < expected[0] - 0.01
    for padding_mask in (None, "attention_mask"):
        module = OnnxModule(path, outputs=[output], padding_mask=padding_mask)
        assert_close(losses(module, lambda y: y, side), expected, atol=2e-4, rtol=0)
