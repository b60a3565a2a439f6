import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ortbridge import InputError, OnnxModule, tie_weights, trainable_weights
from tests.models import parse, randn, run

IDS = torch.tensor([0, 2, 2])


def language_model(table):
    text = """g (int64[N] i) => (y) { e = Gather(table, i)  f = Add(e, a)  h = Tanh(f)  k = Add(h, b)
        y = MatMul(k, head) }"""
    zeros = np.zeros(table.shape[1], np.float32)
    return parse(text, table=table, a=zeros, b=zeros, head=table.T.copy())


def loss_of(first, second):
    return first(IDS).square().sum() + second(IDS).sin().sum()


@pytest.mark.parametrize("shape", [(5, 3), (3, 3)])
def test_tied_weights_train_as_one_and_are_saved_in_their_own_shapes(shape):
    table = randn(*shape)
    modules = OnnxModule(language_model(table), []), OnnxModule(language_model(table), ["head"])
    for _ in "ab":  # tying again changes nothing
        assert tie_weights(*modules) == [[(0, "table"), (0, "head"), (1, "table"), (1, "head")]]
    (shared,) = (p for p in nn.ModuleList(modules).parameters() if p.requires_grad)
    loss_of(*modules).backward()
    own = torch.tensor(table, requires_grad=True)
    loss_of(*[lambda ids: own[ids].tanh() @ own.T] * 2).backward()
    assert_close(shared.grad, own.grad)
    torch.optim.SGD([shared], 0.1).step()
    for module in modules:
        saved = module.to_onnx()
        assert_close(torch.tensor(run(saved, {"i": IDS.numpy()})[0]), module(IDS))
        assert_close(torch.tensor(trainable_weights(saved)["head"]), (own - 0.1 * own.grad).T)


def test_state_dicts_move_between_tied_and_untied_modules():
    tied, untied = OnnxModule(language_model(randn(3, 3))), OnnxModule(language_model(randn(3, 3, seed=1)))
    other = copy.deepcopy(untied)
    tie_weights(tied), tie_weights(other)
    state = tied.state_dict()
    assert len({tensor.data_ptr() for tensor in state.values()}) == len(state)  # as safetensors demands
    untied.load_state_dict(state)
    other.load_state_dict(state)
    assert_close(state, untied.state_dict())
    assert_close([untied(IDS), other(IDS)], [tied(IDS)] * 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_stay_tied(clone):
    module = OnnxModule(language_model(randn(5, 3)))
    tie_weights(module)
    other = clone(module)
    assert other.weights["table"] is other.weights["head"] is not module.weights["head"]
    assert_close(other(IDS), module(IDS))


def test_only_onnx_modules_are_tied():
    with pytest.raises(InputError, match="OnnxModule"):
        tie_weights(nn.Linear(2, 2))


@pytest.mark.parametrize("shape", [(5, 3), (3, 3)])
def test_a_transposed_weight_goes_back_in_as_it_came_out(shape):
    module = OnnxModule(language_model(randn(*shape)))
    tie_weights(module)
    expected, loaded = module(IDS), copy.deepcopy(module)
    loaded.load_state_dict(module.state_dict(keep_vars=True))
    module.weights["head"] = nn.Parameter(module.weights["head"].detach().clone())
    assert_close([loaded(IDS), module(IDS)], [expected] * 2)
