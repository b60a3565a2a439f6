"""A Model never changes, and goes wherever a model does."""

import copy
import pickle
import shutil

import numpy as np
import onnx
import pytest
from sklearn.base import clone

import ortbridge
from ortbridge import Model
from tests.graph.files import point_at, save_with_side_file, wide
from tests.models import parse, randn, run

X, Y = randn(8, 32), randn(8, 16)


def test_nothing_that_users_hold_can_change_it():
    import torch

    proto = wide()
    model = Model(proto)
    proto.graph.node[0].op_type = "MatMul"
    model.weights["W"][:] = 0
    model.to_proto().graph.name = "other"
    module = ortbridge.OnnxModule(model)
    module(torch.tensor(X)).sum().backward()
    torch.optim.SGD(module.parameters(), 1).step()
    ortbridge.OrtGradientForwardBackwardOptimizer(model, max_iter=1).fit(X, Y)
    assert model.to_proto() == wide()


@pytest.mark.parametrize(
    "function", [ortbridge.gradient_model, ortbridge.onnx_rename_weights, ortbridge.add_loss_output]
)
def test_functions_take_it_as_they_take_its_proto(function):
    assert function(Model(wide())) == function(wide())


def test_it_outlives_its_files_and_keeps_to_a_side_file(tmp_path):
    model = Model(save_with_side_file(wide(), tmp_path / "model.onnx"))
    for path in tmp_path.iterdir():
        path.unlink()
    pickle.loads(pickle.dumps(model)).save(tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx.data").exists()
    np.testing.assert_array_equal(run(tmp_path / "again.onnx", {"X": X})[0], run(wide(), {"X": X})[0])


def test_a_trainer_that_holds_it_is_cloned_pickled_and_saved(tmp_path):
    model = Model(wide())
    trainer = ortbridge.OrtGradientForwardBackwardOptimizer(model, max_iter=2, random_state=0)
    expected = clone(trainer).fit(X, Y).predict(X)
    trainer.fit(X, Y).save(tmp_path / "trainer.ckpt")
    for twin in (pickle.loads(pickle.dumps(trainer)), type(trainer).load(tmp_path / "trainer.ckpt")):
        np.testing.assert_array_equal(twin.predict(X), expected)
    assert copy.deepcopy(model) is model
    assert "<Model (X: float32[?, 32]) -> (Y: float32[?, 16])>" in repr(trainer)


@pytest.mark.slow
def test_edits_beyond_two_gigabytes(tmp_path):
    rows, width = 2**19 + 8, 1024
    text = "g (int64[1] ids) => (float[1, 3] Y) { h = Gather(table, ids) Y = MatMul(h, W) }"
    proto = parse(text, W=randn(width, 3))
    point_at(proto.graph.initializer.add(name="table", data_type=1, dims=[rows, width]), location="table")
    with open(tmp_path / "table", "wb") as file:
        file.seek(4 * width * (rows - 1))
        file.write(randn(width).tobytes())
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    tail = parse("g (float[N, 5] X) => (float[N, 5] Y) { Y = Neg(X) }", 20)
    model = Model(tmp_path / "model.onnx").with_dynamic_batch().with_head(5).then(tail)
    head = model.cut("h").weights["W"]
    model.save(tmp_path / "edited.onnx")
    del model
    onnx.checker.check_model(tmp_path / "edited.onnx", full_check=True)
    assert (tmp_path / "edited.onnx.data").stat().st_size > 2**31
    (y,) = run(tmp_path / "edited.onnx", {"ids": np.array([rows - 1, 0])})
    np.testing.assert_allclose(y, [-randn(width) @ head, np.zeros(5)], atol=1e-5)
    shutil.rmtree(tmp_path)
