"""A save either succeeds or leaves every old file as it was."""

import itertools
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ortbridge
from ortbridge._graph import saving
from ortbridge._graph.source import Source
from tests.models import parse, randn, run

from .files import contents, point_at, save_with_side_file, wide

OLD, NEW = randn(32, 16), randn(32, 16, seed=1)
FEEDS = {"X": randn(2, 32)}


def saved(tmp_path, has_side_file):
    path = tmp_path / "model.onnx"
    save_with_side_file(wide(), path) if has_side_file else onnx.save(wide(), path)
    return path


def assert_holds(path, weight):
    np.testing.assert_allclose(run(path, FEEDS)[0], FEEDS["X"] @ weight + randn(16), atol=1e-5)


def test_a_model_with_a_side_file_trains_and_its_source_stays(tmp_path):
    import torch

    path = saved(tmp_path, True)
    before = contents(tmp_path)
    module = ortbridge.OnnxModule(path)
    module(torch.tensor(FEEDS["X"])).sum().backward()
    torch.optim.SGD([module.weights["W"]], 0.5).step()
    module.to_onnx(tmp_path / "tuned.onnx")
    after = contents(tmp_path)
    assert after.keys() - before.keys() == {"tuned.onnx", "tuned.onnx.data"}
    assert after | before == after
    for name in before:
        (tmp_path / name).unlink()
    assert_holds(tmp_path / "tuned.onnx", OLD - 0.5 * FEEDS["X"].sum(0)[:, None])
    onnx.checker.check_model(tmp_path / "tuned.onnx")


@pytest.mark.parametrize("has_side_file", [False, True])
def test_saving_over_the_source_again_and_again(tmp_path, has_side_file):
    path = saved(tmp_path, has_side_file)
    path.chmod(0o640)
    source = Source.load(path)
    for factor in (1, 2, 3):
        source.save(path, {"W": NEW * factor})
        assert_holds(path, NEW * factor)
        assert len(contents(tmp_path)) == 1 + has_side_file
    assert path.stat().st_mode & 0o777 == 0o640
    np.testing.assert_array_equal(source.value("W"), OLD)


def test_a_side_file_that_a_backup_needs_stays(tmp_path):
    path = saved(tmp_path, True)
    backup = shutil.copy(path, tmp_path / "model.onnx.bak")
    Source.load(backup).save(path, {"W": NEW})
    assert_holds(path, NEW)
    np.testing.assert_array_equal(ortbridge.trainable_weights(backup)["W"], OLD)


def test_files_of_others_stay(tmp_path):
    path = save_with_side_file(wide(), tmp_path / "model.onnx", "shared.bin")
    (tmp_path / "model.onnx.data").write_bytes(b"someone else's")
    before = contents(tmp_path)
    Source.load(path).save(path, {"W": NEW})
    assert_holds(path, NEW)
    assert all(contents(tmp_path)[name] == before[name] for name in ("shared.bin", "model.onnx.data"))


def test_saving_to_a_link_leaves_what_it_pointed_to(tmp_path):
    path, link = saved(tmp_path, False), tmp_path / "link.onnx"
    link.symlink_to(path)
    Source.load(link).save(link, {"W": NEW})
    assert_holds(link, NEW)
    assert_holds(path, OLD)


@pytest.mark.parametrize("has_side_file", [False, True])
@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_step_leaves_the_old_files(tmp_path, monkeypatch, has_side_file, step, failure):
    path = saved(tmp_path, has_side_file)
    source, before, real = Source.load(path), contents(tmp_path), getattr(os, step)
    for failing_call in range(1 + has_side_file):
        calls = itertools.count()

        def fail(*arguments, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise failure
            real(*arguments)

        monkeypatch.setattr(saving.os, step, fail)
        with pytest.raises(type(failure)):
            source.save(path, {"W": NEW})
        assert contents(tmp_path) == before


KILLED = """
import os, sys
from ortbridge._graph.source import Source

path, real = sys.argv[1], os.replace
os.replace = lambda draft, target: os._exit(9) if str(target) == path else real(draft, target)
source = Source.load(path)
source.save(path, {"W": source.value("W") + 1})
"""


def test_a_process_that_dies_between_the_two_files_leaves_the_old_model(tmp_path):
    path = saved(tmp_path, True)
    assert subprocess.run([sys.executable, "-c", KILLED, path], check=False).returncode == 9
    assert_holds(path, OLD)
    Source.load(path).save(path, {"W": NEW})
    assert_holds(path, NEW)


@pytest.mark.parametrize("has_side_file", [False, True])
def test_a_target_that_cannot_be_written(tmp_path, has_side_file):
    source = Source.load(saved(tmp_path, has_side_file))
    (tmp_path / "folder").mkdir()
    before = set(tmp_path.iterdir())
    for target in (tmp_path / "absent" / "tuned.onnx", tmp_path / "folder"):
        with pytest.raises(OSError, match=target.name):
            source.save(target, {})
    assert set(tmp_path.iterdir()) == before


@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    import torch

    size, names = 14_000, ["a", "b", "c"]
    text = f"g (float[N, {size}] X) => (float[N, {size}] Y) {{ p = MatMul(X, a) q = MatMul(p, b) Y = MatMul(q, c) }}"
    model = parse(text)
    for name in names:
        np.eye(size, dtype=np.float32).tofile(tmp_path / name)
        point_at(model.graph.initializer.add(name=name, data_type=1, dims=[size, size]), location=name)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    # In memory, so that its size alone decides on a side file.
    module = ortbridge.OnnxModule(onnx.load(tmp_path / "model.onnx"))
    x = randn(2, size)

    def loss(y):
        return (y * y).sum() / 2

    loss(module(torch.tensor(x))).backward()
    np.testing.assert_allclose(module.weights["b"].grad[:5], x.T[:5] @ x, atol=1e-4)
    torch.optim.SGD(module.parameters(), 1e-5).step()
    module.zero_grad()
    expected = module(torch.tensor(x)).detach().numpy()
    module.to_onnx(tmp_path / "tuned.onnx")
    del module
    assert (tmp_path / "tuned.onnx.data").stat().st_size > 2**31
    assert loss(expected) < 0.9 * loss(x)
    np.testing.assert_allclose(run(tmp_path / "tuned.onnx", {"X": x})[0], expected, atol=1e-3)
    shutil.rmtree(tmp_path)
