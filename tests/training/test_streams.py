"""Fitting on batches that come one after another, and on arrays in files."""

import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import ortbridge as ob
from ortbridge._training.data import dataset
from tests.models import parse, randn

from .support import assert_close, assert_equal, both_trainers, forward_backward, mlp, regression

X, Y = regression()
WEIGHTS = np.linspace(0, 2, 23)


def batches(*arrays):
    return [tuple(array[start : start + 5] for array in arrays) for start in range(0, 23, 5)]


def reusing_one_buffer():
    buffer = np.empty((5, 4), np.float32)
    for x, y in batches(X, Y):
        buffer[: len(x)] = x
        yield buffer[: len(x)], y


def loader():
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 5)


class Restarting:
    """Its own iterator, as a DataLoader's with persistent workers is."""

    def __iter__(self):
        self.left = batches(X, Y)
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


STREAMS = {
    "list": lambda: batches(X, Y),
    "function": lambda: lambda: iter(batches(X, Y)),
    "dicts": lambda: [{"X": x, "labels": y} for x, y in batches(X, Y)],
    "one buffer": lambda: reusing_one_buffer,
    "DataLoader": loader,
    "restarting iterator": Restarting,
}


@both_trainers
@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_gives_the_fit_of_the_same_batches_in_arrays(make, stream):
    expected = make(mlp(), learning_rate="Adam").fit(X, Y, X_val=X, y_val=Y)
    trainer = make(mlp(), learning_rate="Adam").fit(STREAMS[stream](), X_val=STREAMS[stream]())
    assert_equal(trainer.get_state(), expected.get_state())
    np.testing.assert_allclose(trainer.train_losses_, expected.train_losses_, rtol=1e-6)
    np.testing.assert_allclose(trainer.validation_losses_, expected.validation_losses_, rtol=1e-5)
    assert trainer.predict(X).shape == Y.shape


def test_training_and_validation_may_share_a_loader_or_a_buffer():
    def through(buffer, start):
        for x, y in batches(X, Y)[start:]:
            buffer[: len(x)] = x
            yield buffer[: len(x)], y

    one, buffer = Restarting(), np.empty((5, 4), np.float32)
    for data, validation, start in (one, one, 0), (lambda: through(buffer, 0), lambda: through(buffer, 2), 10):
        expected = forward_backward(mlp()).fit(X, Y, X_val=X[start:], y_val=Y[start:])
        trainer = forward_backward(mlp()).fit(data, X_val=validation)
        assert_equal(trainer.get_state(), expected.get_state())
        np.testing.assert_allclose(trainer.validation_losses_, expected.validation_losses_, rtol=1e-5)


@pytest.mark.parametrize("argument", ["batch_sampler", "sampler"])
def test_a_wrapped_sampler_is_told_the_epoch(argument):
    data = pytest.importorskip("torch").utils.data
    rows = loader().dataset
    sampler, stream = data.DistributedSampler(rows, 1, 0), []
    options = {argument: data.BatchSampler(sampler, 5, False), "batch_size": None if argument == "sampler" else 1}
    trainer = forward_backward(mlp()).fit(data.DataLoader(rows, **options))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        stream += batches(X[list(sampler)], Y[list(sampler)])
    assert_equal(trainer.get_state(), forward_backward(mlp(), max_iter=1).fit(stream).get_state())


def test_batches_with_sample_weights_and_labels():
    labels = np.resize(["b", "c", "a"], 23)
    expected = forward_backward(mlp(3), "log").fit(X, labels, WEIGHTS)
    trainer = forward_backward(mlp(3), "log").fit(batches(X, labels, WEIGHTS))
    assert_equal(trainer.get_state(), expected.get_state())
    assert trainer.predict(X).tolist() == expected.predict(X).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["rows", "iterable", "batched"])
def test_hugging_face_datasets(form):
    data = pytest.importorskip("datasets").Dataset.from_dict({"X": X, "label": Y, "text": ["unused"] * 23})
    data = {"rows": data, "iterable": data.to_iterable_dataset(), "batched": data.batch(5)}[form]
    settings = {"shuffle": form == "rows", "random_state": 0}
    expected = forward_backward(mlp(), **settings).fit(X, Y)
    assert_equal(forward_backward(mlp(), **settings).fit(data).get_state(), expected.get_state())


def pooling():
    return parse(
        """f (float[N, S, 4] X) => (float[N, 1] Y) {
            a = MatMul(X, w)  b = Tanh(a)  c = ReduceMean <keepdims = 0> (b, axis)  Y = MatMul(c, v)
        }""",
        w=randn(4, 3),
        v=randn(3, 1),
        axis=np.array([1]),
    )


RAGGED = [(randn(2 + i % 3, 1 + i, 4), randn(2 + i % 3, seed=i)) for i in range(9)]


def test_shapes_may_change_from_batch_to_batch():
    torch = pytest.importorskip("torch")
    w, v = (torch.tensor(array, requires_grad=True) for array in (randn(4, 3), randn(3, 1)))
    optimiser = torch.optim.SGD([w, v], 0.05)
    for x, y in RAGGED * 3:
        optimiser.zero_grad()
        (0.5 * (((torch.tensor(x) @ w).tanh().mean(1) @ v)[:, 0] - torch.tensor(y)) ** 2).mean().backward()
        optimiser.step()
    assert_close(forward_backward(pooling()).fit(RAGGED).get_state(), {"w": w.detach(), "v": v.detach()})


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_checkpoint_resumes_a_stream_exactly(accumulate, tmp_path):
    passes = []

    def interrupted():
        passes.append(None)
        for number, batch in enumerate(RAGGED):
            if len(passes) == 2 and number == 5:
                raise KeyboardInterrupt
            yield batch

    settings = {"learning_rate": "Adam", "accumulate": accumulate}
    trainer = forward_backward(pooling(), checkpoint=tmp_path / "fit", **settings)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(interrupted)
    loaded, unbroken = type(trainer).load(tmp_path / "fit"), forward_backward(pooling(), **settings).fit(RAGGED)
    with pytest.raises(ob.InputError, match="batches that it gave"):
        pickle.loads(pickle.dumps(loaded)).resume(RAGGED[:1])
    assert_equal(loaded.resume(RAGGED).get_state(), unbroken.get_state())
    assert loaded.train_losses_ == unbroken.train_losses_


def test_a_detector_that_ends_in_its_loss_takes_images_and_boxes():
    torch = pytest.importorskip("torch")
    model = parse(
        """detector (float[N, 1, 4, 4] images, float[B, 4] boxes, int64[B] owners) => (float loss) {
            c = Conv(images, kernel)  p = GlobalAveragePool(c)  f = Flatten(p)  own = Gather(f, owners)
            d = Sub(own, boxes)  loss = ReduceSumSquare <keepdims = 0> (d)
        }""",
        kernel=randn(4, 1, 3, 3),
    )
    stream = [
        {"images": randn(2, 1, 4, 4, seed=count), "boxes": randn(count, 4), "owners": np.arange(count) % 2}
        for count in (5, 2, 0, 3, 7)
    ]
    trainer = ob.OrtGradientOptimizer(model, max_iter=2, learning_rate=lambda epoch: 0.05).fit(stream, X_val=stream)
    kernel = torch.tensor(randn(4, 1, 3, 3), requires_grad=True)
    for batch in stream * 2:
        images, boxes, owners = map(torch.tensor, batch.values())
        loss = ((torch.conv2d(images, kernel).mean((2, 3))[owners] - boxes) ** 2).sum() / 2
        kernel = kernel - 0.05 * torch.autograd.grad(loss, kernel)[0]
    assert_close(trainer.get_state(), {"kernel": kernel.detach()})
    assert len(trainer.validation_losses_) == 2


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((X[:5] * np.nan, Y[:5]), "NaN"),
        ((X[:5, :3], Y[:5]), "must have shape"),
        ((X[:5], Y[:4]), "shape|rows|samples"),
        ((X[:5], np.ones((5, 2))), "shape"),
        (X[:5], "must be .X, y."),
        ({"X": X[:5]}, "'labels'"),
    ],
)
def test_a_bad_batch_is_named_and_the_weights_reached_are_kept(bad, message):
    good, trainer = batches(X, Y)[:2], forward_backward(mlp())
    with pytest.raises(ob.InputError, match=f"batch 3 of X in epoch 1: .*({message})"):
        trainer.fit([*good, bad])
    assert_equal(trainer.get_state(), forward_backward(mlp(), max_iter=1).fit(good).get_state())


def test_streams_that_cannot_last():
    for iterator in (iter(batches(X, Y)), reusing_one_buffer(), iter(loader())):
        with pytest.raises(ob.InputError, match=r"only once.*3 times"):
            forward_backward(mlp()).fit(iterator)
    for empty in ([], lambda: iter(())):
        with pytest.raises(ob.InputError, match="empty stream"):
            forward_backward(mlp()).fit(empty)
        with pytest.raises(ob.InputError, match="X_val is an empty stream"):
            forward_backward(mlp()).fit(X, Y, X_val=empty)
    once, trainer = iter(batches(X, Y)), forward_backward(mlp())
    with pytest.raises(ob.InputError, match="no batch in epoch 2"):
        trainer.fit(lambda: once)
    assert_equal(trainer.get_state(), forward_backward(mlp(), max_iter=1).fit(iter(batches(X, Y))).get_state())
    with pytest.raises(ob.InputError, match="pass X_val"):
        forward_backward(mlp(), early_stopping=True).fit(batches(X, Y))


def test_the_next_batch_is_read_on_this_thread_while_a_step_runs():
    seen = []

    def stream():
        for batch in RAGGED:
            seen.append((threading.get_ident(), threading.active_count()))
            yield batch

    threads = threading.active_count()
    forward_backward(pooling(), max_iter=1).fit(stream())
    assert seen[-1] == (threading.get_ident(), threads + 1)
    assert threading.active_count() == threads


def on_disk(library, folder, array):
    if library == "h5py":
        return pytest.importorskip("h5py").File(folder / "data.h5", "w").create_dataset("X", data=array, chunks=True)
    return pytest.importorskip("zarr").create_array(folder / "data.zarr", data=array, chunks=(4, array.shape[1]))


@pytest.mark.parametrize("library", ["h5py", pytest.param("zarr", marks=pytest.mark.slow)])
def test_arrays_in_files(library, tmp_path, monkeypatch):
    stored = on_disk(library, tmp_path, X.astype(np.float64))
    monkeypatch.setattr(type(stored), "__array__", lambda *_, **__: pytest.fail("the array was read whole"))
    for shuffle, window in ((True, 2**20), (False, 200)):
        monkeypatch.setattr(dataset, "_WINDOW_BYTES", window)
        trainer, expected = (forward_backward(mlp(), shuffle=shuffle, random_state=0) for _ in range(2))
        assert_equal(trainer.fit(stored, Y, WEIGHTS).get_state(), expected.fit(X, Y, WEIGHTS).get_state())
    np.testing.assert_array_equal(trainer.predict(stored), expected.predict(X))


def test_a_shuffle_of_a_file_larger_than_the_window_uses_every_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_WINDOW_BYTES", 700)
    model = parse("count (float[N, 23] X) => (float[N, 1] Y) { Y = MatMul(X, w) }", w=np.zeros((23, 1), np.float32))
    trainer = forward_backward(model, "l1", batch_size=1, shuffle=True, learning_rate=lambda epoch: 1)
    trainer.fit(on_disk("h5py", tmp_path, np.eye(23)), np.full(23, 100))
    np.testing.assert_array_equal(trainer.get_state()["w"], 3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_memory_is_flat_over_a_stream_ten_times_the_cap():
    code = """
import resource, psutil, numpy as np
from tests.training.test_streams import forward_backward, pooling
process, seen = psutil.Process(), []
def stream(total):
    lengths = np.random.default_rng(0).integers(4000, 8000, 100_000)
    for length in lengths[: np.searchsorted(np.cumsum(lengths * 16 * 4 * 8), total) + 1]:
        seen.append((process.memory_info().rss, process.num_threads()))
        yield np.full((16, length, 4), 0.5), np.ones(16)
trainer = forward_backward(pooling(), max_iter=1).fit(stream(2**26))
cap = process.memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
seen.clear()
trainer.fit(stream(10 * cap))
early, late = np.max(seen[: len(seen) // 10], 0), np.max(seen, 0)
print(cap >> 20, "MiB cap;", len(seen), "batches; peak MiB early and overall:", early[0] >> 20, late[0] >> 20)
assert late[0] - early[0] < 2**25 and late[1] <= early[1] + 1
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


@pytest.mark.slow
def test_minilm_is_fine_tuned_on_padded_batches_without_torch():
    pytest.importorskip("tokenizers")
    code = """
import sys, onnxruntime
before = "torch" in sys.modules  # onnxruntime-training imports it by itself
import numpy as np, onnx, ortbridge as ob
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
repository = "Xenova/all-MiniLM-L6-v2"
tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
tokenizer.enable_padding()
head = onnx.parser.parse_model('''<ir_version: 9, opset_import: ["": 18]>
    head (float[N, S, 384] tokens) => (float[N, 2] logits) <int64 zero = {0}> {
        first = Gather <axis = 1> (tokens, zero)  logits = MatMul(first, classifier) }''')
start = np.random.default_rng(0).normal(0, 0.02, (384, 2)).astype("f")
head.graph.initializer.append(onnx.numpy_helper.from_array(start, "classifier"))
model = ob.Model(hf_hub_download(repository, "onnx/model.onnx")).then(head)
def batch(*templates):
    texts = tokenizer.encode_batch([t.format(name) for t in templates for name in ("Falcon", "Otter")])
    X = {"input_ids": [t.ids for t in texts], "attention_mask": [t.attention_mask for t in texts]}
    return X, [0, 1] * len(templates)
stream = [batch("{} is down", "who runs {} now?"), batch("I need access to {} by noon", "{}"), batch("stop {}")]
trainer = ob.OrtGradientForwardBackwardOptimizer(
    model, learning_loss="log", learning_rate=ob.LearningRateAdam(1e-4, warmup=2, unit="step"), max_iter=4
).fit(stream)
print(trainer.train_losses_)
assert trainer.train_losses_[-1] < trainer.train_losses_[0] / 2
assert trainer.score(*batch("where is the manual of {}?", "{} feels slow")) == 1
start = model.weights
changed = [name for name, value in trainer.get_state().items() if not np.array_equal(value, start[name])]
assert len(changed) > 90 and ("torch" in sys.modules) == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("loss", ["half_squared_error", "log"])
@pytest.mark.parametrize(("rows", "targets"), [(4, 1), (1, 4), (4, 3)])
def test_targets_are_never_broadcast_on_a_graph_for_any_size(loss, rows, targets):
    stream = [(x, y > 0) for x, y in RAGGED[:4]] + [(randn(rows, 7, 4), np.ones(targets, bool))]
    with pytest.raises(ob.InputError, match="batch 5 of X"):
        forward_backward(pooling(), loss).fit(stream)


def test_inputs_with_other_rows_than_the_targets():
    torch = pytest.importorskip("torch")
    model = parse(
        "f (float[M, 4] nodes, float[N, M] pool) => (float[N, 1] Y) { h = MatMul(nodes, w)  Y = MatMul(pool, h) }",
        w=randn(4, 1),
    )
    stream = [({"nodes": randn(m, 4), "pool": randn(n, m)}, randn(n)) for m, n in ((5, 2), (7, 3), (4, 2))]
    w = torch.tensor(randn(4, 1), requires_grad=True)
    for X, y in stream:
        loss = 0.5 * (((torch.tensor(X["pool"] @ X["nodes"]) @ w)[:, 0] - torch.tensor(y)) ** 2).mean()
        w = w - 0.05 * torch.autograd.grad(loss, w)[0]
    assert_close(forward_backward(model, max_iter=1).fit(stream, X_val=stream).get_state(), {"w": w.detach()})


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_runtimes_own_gradients_take_any_number_of_shapes(accumulate):
    pytest.importorskip("onnxruntime.training")
    stream = [(X[:rows], Y[:rows]) for rows in (5, 4, 3, 2)]
    theirs, ours = (forward_backward(mlp(), gradients=g, accumulate=accumulate) for g in ("onnxruntime", "ortbridge"))
    for trainer in (theirs, ours):
        trainer.fit(stream)
        for batch in stream:
            trainer.partial_fit(*batch)
    assert_close(theirs.get_state(), ours.get_state())
