"""What 0.1.0 stored resumes to the result that 0.1.0 reached, though the default weights have changed."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from ortbridge import OnnxModule, trainable_weights
from ortbridge import OrtGradientForwardBackwardOptimizer as Trainer

from .former import MODULES, TRAINERS, X, Y, adam, model, train

FIXTURES = Path(__file__).parent / "fixtures"
WARNING = "0.1.0 chose, with 'basis' and without 'scale' and [12] more"


def assert_reached(found, name):
    with np.load(FIXTURES / "results.npz") as results:
        np.testing.assert_allclose(found, results[name], rtol=1e-5, atol=1e-6)


def resumed(module, optimiser_state):
    optimiser = adam(module)
    optimiser.load_state_dict(optimiser_state)
    return train(module, optimiser)


def test_the_choice_has_changed_both_ways():
    assert list(trainable_weights(model())) == ["w", "scale", "shift", "val_1", "head.bias"]


@pytest.mark.parametrize("name", MODULES)
def test_state_dicts(name):
    state, optimiser_state = torch.load(FIXTURES / f"state_{name}.pt")
    first = copy.deepcopy(OnnxModule(model(), MODULES[name]))
    with pytest.warns(UserWarning, match=WARNING):
        first.load_state_dict(state, strict=True)
    second = torch.nn.Sequential(OnnxModule(model(), MODULES[name]))
    with pytest.warns(UserWarning, match=WARNING):  # and so on, through any number of saves
        second.load_state_dict(torch.nn.Sequential(first).state_dict(), strict=True)
    for module in (first, second):
        assert_reached(resumed(module, copy.deepcopy(optimiser_state)), f"module_{name}")


def test_a_state_dict_that_lacks_other_weights_is_still_refused():
    state = torch.load(FIXTURES / "state_default.pt")[0]
    del state["w"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"w"'):
        OnnxModule(model()).load_state_dict(state)


@pytest.mark.parametrize("name", MODULES)
def test_pickled_modules(name):
    assert_reached(resumed(*pickle.loads((FIXTURES / f"module_{name}.pickle").read_bytes())), f"module_{name}")


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("suffix", ["ckpt", "pickle"])
def test_half_finished_trainers(name, suffix, tmp_path):
    path = FIXTURES / f"trainer_{name}.{suffix}"
    with pytest.warns(UserWarning, match=WARNING):
        trainer = Trainer.load(path) if suffix == "ckpt" else pickle.loads(path.read_bytes())
    assert trainer.n_iter_ == 2
    trainer.save(tmp_path / "again.ckpt")
    for one in (trainer, Trainer.load(tmp_path / "again.ckpt")):
        assert_reached(one.resume(X, Y).predict(X), f"trainer_{name}")


def test_a_new_checkpoint_keeps_the_new_choice(tmp_path):
    Trainer(model(), max_iter=1).fit(X, Y).save(tmp_path / "new.ckpt")
    assert Trainer.load(tmp_path / "new.ckpt").weights_to_train is None
