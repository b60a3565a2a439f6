"""Saving, loading and resuming. The files in `fixtures` are version 1 and must stay readable for ever."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ortbridge as ob
from ortbridge import _events
from ortbridge._training.step import engine

from .support import assert_close, assert_equal, both_trainers, forward_backward, mlp, regression
from .test_streams import RAGGED, pooling

X, Y = regression()
FIXTURES = Path(__file__).parent / "fixtures"
Trainer = ob.OrtGradientForwardBackwardOptimizer


def long_fit(make=forward_backward, **settings):
    rate = ob.LearningRateAdam(0.05, learning_rate="cosine", weight_decay=0.1)
    return make(mlp(), **{"max_iter": 8, "shuffle": True, "random_state": 3, "learning_rate": rate} | settings)


def test_a_killed_fit_resumes_to_exactly_the_same_weights(tmp_path):
    path = tmp_path / "fit.ckpt"
    code = (
        "import os, sys; from tests.training.test_checkpoints import *;"
        "long_fit(checkpoint=sys.argv[1], checkpoint_every=2, callbacks=lambda t: t.n_iter_ == 5 and os._exit(9))"
        ".fit(X, Y)"
    )
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == 9
    loaded, unbroken = Trainer.load(path), long_fit().fit(X, Y)
    assert loaded.n_iter_ == 4
    with pytest.raises(ob.InputError, match="23 rows"):
        loaded.resume(X[:10], Y[:10])
    assert_equal(loaded.resume(X, Y).get_state(), unbroken.get_state())
    assert loaded.train_losses_ == unbroken.train_losses_
    assert Trainer.load(path).resume(X, Y).n_iter_ == 8


@both_trainers
@pytest.mark.parametrize("early_stopping", [False, True])
def test_ctrl_c_inside_an_epoch_keeps_the_weights_and_resumes_exactly(make, early_stopping, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_BYTES_PER_CALL", 1)

    def interrupt(event):
        if event.name == "step" and event.step == 17:
            raise KeyboardInterrupt

    trainer = long_fit(make, checkpoint=tmp_path / "fit.ckpt", early_stopping=early_stopping)
    hook = _events.add_hook(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(X, Y)
    finally:
        hook.remove()
    loaded, unbroken = (
        type(trainer).load(tmp_path / "fit.ckpt"),
        long_fit(make, early_stopping=early_stopping).fit(X, Y),
    )
    assert_equal(loaded.get_state(), trainer.get_state())
    assert_equal(loaded.resume(X, Y).get_state(), unbroken.get_state())
    assert (loaded.train_losses_, loaded.validation_losses_) == (unbroken.train_losses_, unbroken.validation_losses_)


def test_settings_and_labels_survive(tmp_path):
    y = np.resize(["b", "c", "a"], 23)
    penalty = ob.ElasticLearningPenalty(l2=0.1, weights=("w1",))
    trainer = forward_backward(
        mlp(3), {"Y": [("log", 2)]}, learning_penalty=penalty, random_state=np.random.RandomState(0)
    )
    trainer.save(tmp_path / "new")
    assert not hasattr(Trainer.load(tmp_path / "new"), "n_iter_")
    trainer.fit(X, y).save(tmp_path / "fitted")
    loaded = Trainer.load(tmp_path / "fitted")
    assert loaded.predict(X).tolist() == trainer.predict(X).tolist()
    assert_equal(loaded.partial_fit(X, y).get_state(), trainer.partial_fit(X, y).get_state())
    with pytest.raises(ob.ModelError, match="holds an OrtGradientForwardBackwardOptimizer"):
        ob.OrtGradientOptimizer.load(tmp_path / "fitted")


@pytest.mark.parametrize(
    "labels", [np.arange(2), np.array([True, False]), np.array(["a", "b"]), np.array([b"a", b"b"])]
)
def test_class_weights_by_numpy_labels_survive(labels, tmp_path):
    y, weights = np.resize(labels, 23), dict(zip(labels, np.array([1, 3], np.float32), strict=True))
    trainer = forward_backward(mlp(), "log", class_weight=weights, checkpoint=tmp_path / "fit").fit(X, y)
    assert Trainer.load(tmp_path / "fit").class_weight == weights
    assert_equal(Trainer.load(tmp_path / "fit").fit(X, y).get_state(), trainer.get_state())


def test_a_schedule_function_has_to_be_given_again(tmp_path):
    forward_backward(mlp(), learning_rate=lambda epoch: 0.1).fit(X, Y).save(tmp_path / "fit")
    with pytest.raises(ob.InputError, match="pass it again"):
        Trainer.load(tmp_path / "fit").partial_fit(X, Y)
    assert Trainer.load(tmp_path / "fit", learning_rate=lambda epoch: 0.1).partial_fit(X, Y).n_iter_ == 4


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, trainer = tmp_path / "fit", long_fit()
    trainer.save(path)
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        trainer.fit(X, Y).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_damaged_files_are_refused_or_read_correctly(tmp_path):
    good, path = (FIXTURES / "version1.ckpt").read_bytes(), tmp_path / "fit"
    expected = Trainer.load(FIXTURES / "version1.ckpt").get_state()
    for content in (b"", b"text", good[:100], good[:-30]):
        path.write_bytes(content)
        with pytest.raises(ob.ModelError, match="damaged"):
            Trainer.load(path)
    refused = 0
    for position in np.random.default_rng(0).integers(len(good), size=60):
        path.write_bytes(good[:position] + bytes([good[position] ^ 0x55]) + good[position + 1 :])
        try:
            assert_equal(Trainer.load(path).get_state(), expected)
        except ob.ModelError:
            refused += 1
    assert refused > 30
    with pytest.raises(ob.ModelError, match="cannot read"):
        Trainer.load(tmp_path / "absent")


def test_newer_formats_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "fit", "w") as archive:
        archive.writestr("checkpoint.json", json.dumps({"format": "ortbridge checkpoint", "version": 99}))
    with pytest.raises(ob.ModelError, match=r"version 99.*upgrade"):
        Trainer.load(tmp_path / "fit")
    with pytest.raises(ob.ModelError, match=r"version 99.*upgrade"):
        long_fit().__setstate__({"version": 99})


@pytest.mark.parametrize("name", ["version1.ckpt", "version1.pickle"])
def test_version_1_files_resume(name):
    """Both hold `long_fit()` on (X, Y), interrupted after its third epoch."""
    path = FIXTURES / name
    trainer = Trainer.load(path) if name.endswith(".ckpt") else pickle.loads(path.read_bytes())
    assert trainer.n_iter_ == 3
    assert_close(trainer.resume(X, Y).get_state(), long_fit().fit(X, Y).get_state(), 1e-4)


def test_a_pickle_names_no_private_module_and_outlives_the_model_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(mlp().SerializeToString())
    trainer = forward_backward(path, ob.HuberLearningLoss(), learning_penalty=ob.ElasticLearningPenalty(0.1)).fit(X, Y)
    data = pickle.dumps(trainer)
    path.unlink()
    assert b"ortbridge._" not in data
    assert_equal(pickle.loads(data).partial_fit(X, Y).get_state(), trainer.partial_fit(X, Y).get_state())


@pytest.mark.parametrize("name", ["version2.ckpt", "version2.pickle"])
def test_version_2_files_resume(name):
    """Both hold `streamed_fit()` on RAGGED, interrupted at the sixth batch of its second epoch."""
    path = FIXTURES / name
    trainer = Trainer.load(path) if name.endswith(".ckpt") else pickle.loads(path.read_bytes())
    assert trainer.n_iter_ == 1
    assert_close(trainer.resume(RAGGED).get_state(), streamed_fit().fit(RAGGED).get_state(), 1e-4)


def streamed_fit(**settings):
    rate = ob.LearningRateAdam(0.05, weight_decay=0.1, warmup=3, unit="step", decay=["w"])
    return forward_backward(pooling(), learning_rate=rate, accumulate=2, **settings)


def test_a_version_1_trainer_that_was_loaded_without_its_schedule_and_then_pickled():
    trainer = pickle.loads((FIXTURES / "version1_without_schedule.pickle").read_bytes())
    with pytest.raises(ob.InputError, match="pass it again"):
        trainer.partial_fit(X, Y)
    trainer.set_params(learning_rate__learning_rate=lambda epoch: 0.1).partial_fit(X, Y)
    unbroken = forward_backward(mlp(), max_iter=4, learning_rate=ob.LearningRateAdam(0.1)).fit(X, Y)
    assert_close(trainer.get_state(), unbroken.get_state(), 1e-4)


def test_a_checkpoint_never_replaces_the_model(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(mlp().SerializeToString())
    trainer = forward_backward(path, checkpoint=path)
    for call in (lambda: trainer.fit(X, Y), lambda: trainer.save(path)):
        with pytest.raises(ob.InputError, match="the model itself"):
            call()
    assert not hasattr(trainer, "n_iter_")
    assert path.read_bytes() == mlp().SerializeToString()
