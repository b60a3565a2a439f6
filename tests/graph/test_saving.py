"""A save either succeeds or leaves every old file as it was."""

import itertools
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import ortbridge
from ortbridge._model import saving
from ortbridge._model.source import Source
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
import itertools, os, sys
from ortbridge._model.source import Source

path = sys.argv[1]
source = Source.load(path)
for fatal in itertools.count():
    if not (child := os.fork()):
        calls = itertools.count()
        for name in ("fsync", "replace", "unlink", "utime"):
            def step(*arguments, real=getattr(os, name), **options):
                return os._exit(9) if next(calls) == fatal else real(*arguments, **options)
            setattr(os, name, step)
        source.save(path, {"W": source.value("W") + 1})
        os._exit(0)
    if os.waitpid(child, 0)[1] == 0:
        break
    left = len(os.listdir(os.path.dirname(path)))
    change = Source.load(path).value("W") - source.value("W")
    source.save(path, {})
    print(left, round(float(change.mean())), len(os.listdir(os.path.dirname(path))))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("has_side_file", [False, True])
def test_a_save_killed_at_any_step_leaves_a_whole_model_and_the_next_save_cleans_up(tmp_path, has_side_file):
    path = saved(tmp_path, has_side_file)
    report = subprocess.run([sys.executable, "-c", KILLED, path], check=True, capture_output=True, text=True).stdout
    left, changes, cleaned = zip(*(map(int, line.split()) for line in report.splitlines()), strict=True)
    assert max(left) > 1 + has_side_file
    assert set(changes) == {0, 1}
    assert set(cleaned) == {1 + has_side_file}


def test_a_save_leaves_the_draft_of_one_that_is_still_running(tmp_path):
    path = tmp_path / "report.txt"
    with saving.replacing(path) as slow:
        with saving.replacing(path) as quick:
            quick.write(b"first")
        slow.write(b"second")
    assert contents(tmp_path) == {"report.txt": b"second"}


def test_a_single_file_takes_the_place_of_a_model_and_its_side_file(tmp_path):
    path = saved(tmp_path, True)
    ortbridge.Model(wide()).save(path)
    assert list(contents(tmp_path)) == [path.name]


def fit_with_checkpoint(model, path):
    trainer = ortbridge.OrtGradientForwardBackwardOptimizer(model, max_iter=1, checkpoint=path)
    trainer.fit(randn(4, 32), randn(4, 16))


def export_trace(model, path):
    with ortbridge.profiling.Profiler() as profiler:
        pass
    profiler.export_chrome_trace(path)


OUTPUTS = [
    fit_with_checkpoint,
    lambda model, path: ortbridge.OrtGradientForwardBackwardOptimizer(model).save(path),
    export_trace,
]


@pytest.mark.parametrize("write", OUTPUTS)
@pytest.mark.parametrize("target", ["model.onnx", "weights.bin"])
def test_no_other_output_replaces_a_model_or_its_side_file(tmp_path, write, target):
    path = save_with_side_file(wide(), tmp_path / "model.onnx", "weights.bin")
    before = contents(tmp_path)
    with pytest.raises(ortbridge.InputError, match=f"{target}' is .*; choose another file"):
        write(ortbridge.Model(path), tmp_path / target)
    assert contents(tmp_path) == before
    for _ in range(2):
        write(path, tmp_path / "other")


def test_a_model_is_not_saved_over_a_side_file(tmp_path):
    path = saved(tmp_path, True)
    with pytest.raises(ortbridge.InputError, match=r"side file of 'model\.onnx'"):
        ortbridge.Model(path).save(tmp_path / "model.onnx.data")
    assert_holds(path, OLD)


def test_the_side_file_of_the_source_is_known_in_any_folder(tmp_path):
    (tmp_path / "parts").mkdir()
    path = save_with_side_file(wide(), tmp_path / "network", "parts/weights")
    with pytest.raises(ortbridge.InputError, match="the model's side file"):
        saving.check_output(tmp_path / "parts" / "weights", path, is_model=True)


@pytest.mark.parametrize("size", [2, 600], ids=["small", "large"])
@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "1 of its"), (np.inf, "1 of its"), (1e5, "too large for float16")]
)
def test_weights_that_are_no_longer_finite_are_not_saved(tmp_path, size, value, cause):
    weight = np.ones(size, np.float16)
    source = Source.load(parse(f"g (float16[{size}] X) => (float16[{size}] Y) {{ Y = Mul(X, W) }}", W=weight))
    source.release(["W"])
    spoilt = np.array([value, *weight[1:]], np.float32)
    for write in (lambda: source.save(tmp_path / "m.onnx", {"W": spoilt}), lambda: source.with_values({"W": spoilt})):
        with pytest.raises(ortbridge.InputError, match=f"'W'.*{cause}"):
            write()
    assert contents(tmp_path) == {}


def test_what_was_infinite_in_the_file_may_stay_so():
    bias = np.array([-np.inf, *randn(599)], np.float32)
    source = Source.load(parse("g (float[600] X) => (float[600] Y) { Y = Add(X, B) }", B=bias))
    source.release(["B"])
    np.testing.assert_array_equal(Source.load(source.with_values({"B": bias + 1})).value("B"), bias + 1)
    with pytest.raises(ortbridge.InputError, match="1 of its 600"):
        source.with_values({"B": np.array([np.nan, *bias[1:]], np.float32)})


def test_saving_copies_no_weights(tmp_path):
    weights = {name: randn(512, 512, seed=seed) for seed, name in enumerate("abcd")}
    proto = parse("g (float[512, 512] X) => (float[512, 512] Y) { Y = Sum(X, a, b, c, d) }", **weights)
    model = ortbridge.Model(proto)
    tracemalloc.start()
    model.save(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights["a"].nbytes
    assert (tmp_path / "model.onnx").read_bytes() == proto.SerializeToString()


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
