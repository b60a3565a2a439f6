"""Format 2 of pickled modules, and the options that it records."""

import pickle
from pathlib import Path

import torch
from torch.testing import assert_close

from ortbridge import OnnxModule, tie_weights
from tests.models import parse, randn

FIXTURE = Path(__file__).parent / "fixtures" / "module_v2.pickle"
IDS, MASK = torch.tensor([[1, 2, 0], [3, 4, 1]]), torch.tensor([[1, 1, 0], [1, 1, 1]])


def module_with_every_option():
    text = "g (int64[B,T] ids, int64[B,T] mask) => (float[B,T,5] y) { h = Gather(table, ids)  y = MatMul(h, head) }"
    model = parse(text, table=randn(5, 3), head=randn(5, 3).T.copy())
    module = OnnxModule(model, loss="next_token", recompute=True, padding_mask="mask").double()
    tie_weights(module)
    return module


def test_a_pickle_of_format_2_loads():
    module, table = pickle.loads(FIXTURE.read_bytes()), torch.tensor(randn(5, 3)).double()
    logits = table[IDS] @ table.T * MASK[..., None]
    assert len(list(module.parameters())) == 1
    assert_close(module(IDS, MASK), logits)
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), IDS[:, 1:])
    assert_close(module(IDS, MASK, labels=IDS)["loss"], expected)
    own, fresh = (m.__getstate__()["ortbridge"] | {"model": None} for m in (module, module_with_every_option()))
    assert own == fresh


def test_gradient_checkpointing_keeps_fewer_values_and_the_same_gradients():
    body = " ".join(f"a{i} = MatMul(h{i}, w)  b{i} = Sin(a{i})  h{i + 1} = Tanh(b{i})" for i in range(16))
    module = OnnxModule(parse(f"g (float[N,8] h0) => (float[N,8] h16) {{ {body} }}", w=randn(8, 8) / 2))
    x, found = torch.tensor(randn(64, 8)), []
    for switch in (module.gradient_checkpointing_enable, module.gradient_checkpointing_disable):
        switch()
        y = module(x)
        found.append((len(y.grad_fn.saved_tensors), torch.autograd.grad(y.sum(), module.w)))
    assert found[0][0] < found[1][0] / 2
    assert_close(found[0][1], found[1][1])
