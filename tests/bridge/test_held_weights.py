"""What a module computes, what it shows as its weights and what it saves are the same."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from ortbridge import ModelError, OnnxModule, onnx_rename_names
from tests.models import randn, run

from .test_function import mlp, torch_mlp

X = torch.tensor(randn(8, 3))
REPARAMETRISATIONS = {
    "prune": lambda module: prune.l1_unstructured(module, "w", 0.5),
    "prune twice": lambda module: [prune.l1_unstructured(module, "w", 0.3) for _ in "ab"],
    "weight_norm": lambda module: nn.utils.weight_norm(module, "w"),
    "spectral_norm": lambda module: nn.utils.spectral_norm(module, "w"),
    "parametrize": lambda module: parametrizations.weight_norm(module, "w"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("change", REPARAMETRISATIONS.values(), ids=REPARAMETRISATIONS)
def test_a_reparametrised_weight_is_saved_as_the_next_call_uses_it(change):
    trained, restored = OnnxModule(mlp()), OnnxModule(mlp())
    change(trained), change(restored)
    optimiser = torch.optim.SGD(trained.parameters(), 0.05)
    trained(X).square().mean().backward()
    optimiser.step()
    restored.load_state_dict(trained.state_dict())
    for module in (trained.eval(), restored.eval()):
        saved, shown = module.to_onnx(), module.weights
        assert_close(torch.tensor(run(saved, {"x": X.numpy()})[0]), module(X))
        assert_close(torch_mlp(X, *shown.values()), module(X))


def test_a_weight_that_an_unknown_hook_sets_is_not_saved(tmp_path):
    module = OnnxModule(mlp())
    module.raw = module._parameters.pop("w")
    module.register_forward_pre_hook(lambda own, inputs: setattr(own, "w", own.raw.abs()))
    module(X)
    with pytest.raises(ModelError, match=r"'w'.*stale"):
        module.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["__setitem__", "update", "__ior__"])
def test_assigning_a_weight_takes_effect(method):
    module, new = OnnxModule(mlp()), nn.Parameter(torch.ones(3, 4))
    module(X)
    getattr(module.weights, method)(*(("w", new) if method == "__setitem__" else [{"w": new}]))
    assert next(module.parameters()) is new
    assert_close(module(X), torch_mlp(X, *module.parameters()))


def test_what_cannot_be_assigned_is_refused():
    weights = OnnxModule(mlp()).weights
    with pytest.raises(TypeError, match="Parameter"):
        weights["w"] = torch.ones(3, 4)
    with pytest.raises(ModelError, match="ww"):
        weights["ww"] = nn.Parameter(torch.ones(3, 4))
    assert type(pickle.loads(pickle.dumps(weights))) is type(copy.deepcopy(weights)) is dict


def test_a_weight_may_be_named_like_any_member_of_the_module():
    for name in set(dir(OnnxModule)) - set(dir(nn.Module)):
        module = OnnxModule(onnx_rename_names(mlp(), {"w": name}))
        assert module.weights[name] is next(module.parameters())
        assert_close(module(X), torch_mlp(X, *module.parameters()))
