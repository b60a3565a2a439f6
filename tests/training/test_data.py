"""Data as users have it, and data that is wrong."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import ortbridge as ob
from ortbridge._training.step import engine
from tests.models import parse, randn, run

from .support import assert_close, assert_equal, both_trainers, forward_backward, mlp, regression

X, Y = regression()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "list": np.ndarray.tolist,
    "float64": lambda X: X.astype(np.float64),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=0)[::2],
    "read-only": read_only,
    "read-only float64": lambda X: read_only(X.astype(np.float64)),
    "big-endian": lambda X: X.astype(">f4"),
    "object": lambda X: X.astype(object),
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
    "dok": sparse.dok_array,
    "dict": lambda X: {"X": X},
    "frame": lambda X: pytest.importorskip("pandas").DataFrame(X, columns=list("abcd")),
}


@pytest.fixture(scope="module")
def reference():
    return forward_backward(mlp(), shuffle=True, random_state=0).fit(X, Y)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_data_gives_the_same_fit(form, reference):
    data = FORMS[form](X)
    trainer = forward_backward(mlp(), shuffle=True, random_state=0).fit(data, Y.tolist())
    assert_equal(trainer.get_state(), reference.get_state())
    np.testing.assert_array_equal(trainer.predict(data), reference.predict(X))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_mapped_file_is_never_copied_whole(tmp_path, dtype, reference):
    np.save(tmp_path / "X.npy", np.ones((20_000, 256), dtype))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    trainer = forward_backward(mlp(features=256), max_iter=1, batch_size=200, shuffle=True, learning_rate=1e-4)
    tracemalloc.start()
    try:
        trainer.fit(mapped, np.ones(20_000)).predict(mapped)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20_000 * 256 * 4 / 2


@pytest.mark.parametrize("rate", ["SGD", "Adam"])
@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, 23)])
def test_results_do_not_depend_on_how_many_steps_a_call_takes(monkeypatch, rate, weights):
    def fit():
        trainer = forward_backward(mlp(3, "Softmax"), "log", learning_rate=rate, shuffle=True, random_state=1)
        return trainer.fit(X, np.arange(23) % 3, weights)

    whole = fit()
    for setting, value in (("_BYTES_PER_CALL", 400), ("_SECONDS_PER_CALL", 0)):
        monkeypatch.setattr(engine, setting, value)
        parts = fit()
        assert_equal(parts.get_state(), whole.get_state())
        np.testing.assert_allclose(parts.train_losses_, whole.train_losses_, rtol=1e-6)


@pytest.mark.parametrize("rate", ["SGD", "Adam"])
@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, 23)])
def test_tuning_changes_no_result(monkeypatch, rate, weights):
    tuned = forward_backward(mlp(), learning_rate=rate).fit(X, Y, weights)
    monkeypatch.setenv("ORTBRIDGE_TUNING", "0")
    plain = forward_backward(mlp(), learning_rate=rate).fit(X, Y, weights)
    assert_close(tuned.get_state(), plain.get_state(), 1e-6)
    np.testing.assert_allclose(tuned.train_losses_, plain.train_losses_, rtol=1e-5)


def test_each_epoch_uses_every_row_once():
    model = parse("count (float[N, 23] X) => (float[N, 1] Y) { Y = MatMul(X, w) }", w=np.zeros((23, 1), np.float32))
    trainer = forward_backward(model, "l1", batch_size=1, shuffle=True, learning_rate=lambda epoch: 1)
    np.testing.assert_array_equal(trainer.fit(np.eye(23), np.full(23, 100)).get_state()["w"], 3)


@both_trainers
def test_shapes_of_targets_and_predictions(make):
    assert make(mlp()).fit(X, Y).predict(X).shape == (23,)
    assert make(mlp()).fit(X, Y[:, None]).predict(X).shape == (23, 1)
    short = make(mlp(), batch_size=100).fit(X[:3], Y[:3])
    assert_equal(short.get_state(), make(mlp(), batch_size=3).fit(X[:3], Y[:3]).get_state())
    for wrong_model, y in ((mlp(), np.ones((23, 2))), (mlp(2), Y)):
        with pytest.raises(ob.InputError, match="shape"):
            make(wrong_model).fit(X, y)


def test_a_batch_of_weight_zero_changes_nothing():
    weights = np.r_[np.zeros(5), np.ones(18)]
    expected = forward_backward(mlp()).fit(X[5:], Y[5:]).get_state()
    assert_close(forward_backward(mlp()).fit(X, Y, weights).get_state(), expected)


def test_several_inputs_with_integers():
    model = parse(
        """two (int64[N] word, float[N, 4] X) => (float[N, 1] Y) {
            e = Gather(table, word)  p = MatMul(X, w)  Y = Add(e, p)
        }""",
        table=np.zeros((3, 1), np.float32),
        w=np.zeros((4, 1), np.float32),
    )
    data = {"X": X, "word": np.arange(23) % 3}
    trainer = forward_backward(model, max_iter=150, learning_rate=0.5).fit(data, data["word"] + X[:, 0])
    np.testing.assert_allclose(trainer.get_state()["table"][:, 0], [0, 1, 2], atol=1e-2)
    with pytest.raises(ob.InputError, match="must be a dict"):
        trainer.fit(X, Y)
    with pytest.raises(ob.InputError, match=r"'word'.*whole number"):
        trainer.fit(data | {"word": Y}, Y)


@both_trainers
def test_a_fixed_batch_dimension(make):
    assert_equal(make(mlp(rows=1)).fit(X, Y).get_state(), make(mlp()).fit(X, Y).get_state())
    baked = parse(
        "baked (float[5, 4] X) => (float[5, 1] Y) { [squash] f = Reshape(X, shape)  Y = MatMul(f, w) }",
        shape=np.array([5, 4]),
        w=randn(4, 1),
    )
    trainer = make(baked).fit(X, Y)
    plain = parse("plain (float[N, 4] X) => (float[N, 1] Y) { Y = MatMul(X, w) }", w=randn(4, 1))
    assert_close(trainer.get_state(), make(plain).fit(X, Y).get_state())
    np.testing.assert_allclose(trainer.predict(X), X @ trainer.get_state()["w"][:, 0], atol=1e-5)


def poisoned(array, value):
    array = array.astype(np.float64)
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((poisoned(X, np.nan), Y), "X .*NaN.*row 7"),
        ((sparse.csr_matrix(poisoned(X, np.inf)), Y), "X .*NaN.*row 7"),
        ((poisoned(X, 1e300), Y), "too large for float32"),
        ((X, poisoned(Y, np.nan)), "y contains NaN"),
        ((X[:, :3], Y), r"input 'X'.*\[\?, 4\].*\[23, 3\]"),
        ((X.astype(str), Y), "must hold float32"),
        (([[1, 2, 3, 4], [1]], [1, 2]), "rectangular"),
        ((X, Y[:5]), "23 in X.*5 in y"),
        ((X[:0], Y[:0]), "0 rows"),
        ((X, None), "requires y"),
        ((X, Y, -np.ones(23)), "negative"),
        ((X, Y, np.zeros(23)), "zero"),
        ((X, Y, None, X, None), "y_val"),
        ((X, Y, None, X, np.ones((23, 2))), "shape"),
    ],
)
def test_bad_data_is_refused_and_the_last_fit_survives(arguments, message, reference):
    before = reference.get_state()
    with pytest.raises(ob.InputError, match=message):
        reference.fit(*arguments)
    assert_equal(reference.get_state(), before)
    assert reference.n_iter_ == 3


def test_weights_in_a_side_file_train_and_the_source_is_untouched(tmp_path):
    import onnx

    path = tmp_path / "model.onnx"
    onnx.save(mlp(features=64), path, save_as_external_data=True, location="side.bin", size_threshold=0)
    before = (tmp_path / "side.bin").read_bytes()
    X, y = regression(features=64)
    trainer = forward_backward(path, learning_rate=1e-3).fit(X, y)
    trainer.get_trained_onnx(path=tmp_path / "new.onnx")
    np.testing.assert_allclose(run(tmp_path / "new.onnx", {"X": X})[0][:, 0], trainer.predict(X), atol=1e-5)
    assert (tmp_path / "side.bin").read_bytes() == before
