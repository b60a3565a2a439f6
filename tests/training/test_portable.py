"""The exported training step, driven by runtimes that know nothing of ortbridge."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.linear_model import LogisticRegression

import ortbridge as ob
from tests.models import session

from .support import assert_close, both_trainers, constant_rate, export, forward_backward, mlp, regression

X, Y = regression()
LABELS = np.arange(23) % 3


def drive(step, state, feeds, epochs=3):
    runner, curve = session(step, optimise=True), np.zeros(epochs)
    for epoch in range(epochs):
        for start in range(0, 23, 5):
            batch = {name: array[start : start + 5] for name, array in feeds.items()}
            loss, *new = runner.run(None, {**batch, "learning_rate": np.array(0.05, np.float32), **state})
            state = dict(zip(state, new, strict=True))
            curve[epoch] += loss * len(batch["X"]) / 23
    return state, curve


@both_trainers
@pytest.mark.parametrize(
    ("rate", "weights"),
    [
        (constant_rate(), None),
        (ob.LearningRateSGDNesterov(0.05, learning_rate="constant"), np.linspace(0, 2, 23, dtype=np.float32)),
        (ob.LearningRateAdam(0.05, weight_decay=0.1, clip_norm=0.5), None),
    ],
)
@pytest.mark.parametrize(("width", "loss", "y"), [(1, "huber", Y[:, None]), (3, "log", LABELS)])
def test_the_step_goes_on_as_the_trainer_would(make, rate, weights, width, loss, y):
    trainer = make(mlp(width), loss, learning_rate=rate, warm_start=True).partial_fit(X, y)
    step, state = trainer.export_training_step(sample_weight=weights is not None)
    onnx.checker.check_model(step, full_check=True)
    assert {node.domain for node in step.graph.node} == {""}
    assert [output.name for output in step.graph.output] == ["loss", *(f"{name}.next" for name in state)]
    state, curve = drive(step, state, {"X": X, "label": y} | ({} if weights is None else {"weight": weights}))
    expected = trainer.fit(X, y, weights).get_state()
    assert_close({name: state[name] for name in expected}, expected, 1e-4)
    np.testing.assert_allclose(curve, trainer.train_losses_[1:], rtol=1e-4)


def test_mirrored_rows_stay_mirrored_in_the_step():
    trainer = forward_backward(export(LogisticRegression().fit(X, LABELS % 2), X), "log")
    state, _ = drive(*trainer.export_training_step(), {"X": X, "label": (Y > 0).astype(np.int64)})
    assert_close(state, trainer.fit(X, Y > 0).get_state())


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("node") and shutil.which("npm")), reason="needs Node")
def test_the_step_trains_in_onnxruntime_web(tmp_path):
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", tmp_path, "onnxruntime-web"]
    subprocess.run(install, check=True, capture_output=True)
    trainer = forward_backward(mlp(3), "log", batch_size=23, max_iter=10, learning_rate=ob.LearningRateAdam(0.05))
    step, state = trainer.export_training_step()
    onnx.save(step, tmp_path / "step.onnx")

    def tensors(arrays):
        return {n: {"type": a.dtype.name, "dims": a.shape, "data": a.reshape(-1).tolist()} for n, a in arrays.items()}

    batch = {"X": X, "label": LABELS, "learning_rate": np.array(0.05, np.float32)}
    (tmp_path / "job.json").write_text(json.dumps({"batch": tensors(batch), "state": tensors(state), "steps": 10}))
    shutil.copy(Path(__file__).parent / "drive_step.cjs", tmp_path)
    result = json.loads(
        subprocess.run(["node", "drive_step.cjs"], cwd=tmp_path, check=True, capture_output=True).stdout
    )
    expected = trainer.fit(X, LABELS).get_state()
    np.testing.assert_allclose(result["losses"], trainer.train_losses_, rtol=1e-4)
    assert_close({name: np.reshape(result["state"][name], w.shape) for name, w in expected.items()}, expected, 1e-3)
