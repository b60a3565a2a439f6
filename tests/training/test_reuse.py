"""What is built or computed once: steps across fits, frozen layers across epochs."""

import gc
import weakref

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import ortbridge as ob
from ortbridge._runtime.session import Session
from ortbridge._training.estimators import reuse
from ortbridge._training.step import engine, features
from tests.models import parse, randn

from .support import assert_close, assert_equal, both_trainers, constant_rate, forward_backward, mlp, regression
from .test_streams import pooling

X, Y = regression(20)


@pytest.fixture
def sessions(monkeypatch):
    """A weak reference to each session that is made."""
    made, original = [], Session.__init__

    def recording(self, *arguments, **keywords):
        made.append(weakref.ref(self))
        original(self, *arguments, **keywords)

    reuse._small.clear()
    gc.collect()
    monkeypatch.setattr(Session, "__init__", recording)
    return made


def test_a_later_trainer_builds_nothing_and_gets_the_same_result(sessions):
    first = forward_backward(mlp()).fit(X, Y).get_state()
    count = len(sessions)
    assert_equal(forward_backward(mlp()).fit(X, Y).get_state(), first)
    forward_backward(mlp(), learning_rate=constant_rate(0.01), max_iter=7).fit(X * 2, Y)
    assert len(sessions) == count == 1


def test_a_search_builds_once_and_a_large_model_is_freed_with_its_last_trainer(sessions, monkeypatch):
    monkeypatch.setattr(reuse, "_LARGEST_KEPT_MODEL_BYTES", 0)
    search = GridSearchCV(forward_backward(mlp()), {"learning_rate__eta0": [0.001, 0.01, 0.1]}, cv=2).fit(X, Y)
    assert len(sessions) == 2  # the step, and the predictions
    del search
    gc.collect()
    assert not any(session() for session in sessions)


def test_nothing_is_shared_that_differs():
    model, loss = mlp(), ob.HuberLearningLoss(0.1)
    trainer = forward_backward(model, loss).fit(X, Y)
    first, later = trainer.get_state(), clone(trainer).set_params(batch_size=4)
    loss.delta = 100
    assert_close(forward_backward(model, loss).fit(X, Y).get_state(), forward_backward(model).fit(X, Y).get_state())
    assert_close(
        later.fit(X, Y).get_state(),
        forward_backward(mlp(opset=19), later.learning_loss, batch_size=4).fit(X, Y).get_state(),
    )
    model.graph.node[2].op_type = "Tanh"
    assert not np.allclose(forward_backward(model, ob.HuberLearningLoss(0.1)).fit(X, Y).get_state()["w1"], first["w1"])


def test_a_seeded_random_operator_draws_alike_in_each_fit():
    model = parse(
        "f (float[N, 4] X) => (float[N, 1] Y) { n = RandomNormalLike <seed = 1.0> (X)"
        "  a = Add(X, n)  Y = MatMul(a, w) }",
        w=randn(4, 1),
    )
    assert_equal(*(forward_backward(model).fit(X, Y).get_state() for _ in range(2)))


def test_many_shapes_need_few_sessions(sessions):
    trainer = forward_backward(pooling())
    for length in range(1, 40):
        trainer.partial_fit(randn(5, length, 4), Y[:5])
    trainer.fit([(randn(2 + length % 3, length, 4), Y[: 2 + length % 3]) for length in range(1, 40)])
    assert len(sessions) <= 8


def backbone(middle="Identity(r)"):
    return parse(
        f"""f (float[N, 2, 6, 6] X) => (float[N, 3] Y) {{
            c = Conv(X, kernel)  b = BatchNormalization(c, scale, shift, mean, var)  r = Relu(b)  m = {middle}
            p = GlobalAveragePool(m)  f = Flatten(p)  z = MatMul(f, w)  Y = Add(z, bias)
        }}""",
        kernel=randn(4, 2, 3, 3),
        **{name: np.abs(randn(4, seed=seed)) for seed, name in enumerate(("scale", "shift", "mean", "var"))},
        w=randn(4, 3) / 10,
        bias=randn(3),
    )


IMAGES, LABELS = randn(23, 2, 6, 6), np.arange(23) % 3


@both_trainers
@pytest.mark.parametrize(
    ("middle", "settings", "stored"),
    [
        ("Identity(r)", {}, (4,)),
        ("Identity(r)", {"weights_to_train": ["bias"], "accumulate": 2}, (3,)),
        ("Identity(r)", {"early_stopping": True}, (4,)),
        ("Identity(r)", {"batch_norm": "train"}, (4, 4, 4)),
        ("Dropout(r)", {"dropout": "train"}, (4, 4, 4)),
        pytest.param(
            "Softmax <axis = 0> (r)", {}, (4, 4, 4), marks=pytest.mark.filterwarnings("ignore:.*mixes the rows")
        ),
    ],
)
def test_frozen_layers_run_once_up_to_where_rows_mix_or_chance_enters(make, middle, settings, stored, monkeypatch):
    shapes, original = [], features.FrozenPart.applied_to

    def recording(self, data):
        result = original(self, data)
        shapes.append(result.columns[0].row_shape)
        return result

    def fit():
        own = {"weights_to_train": ["w", "bias"], "shuffle": True, "random_state": 0} | settings
        validation = {} if "early_stopping" in settings else {"X_val": IMAGES[:7], "y_val": LABELS[:7]}
        return make(backbone(middle), "log", **own).fit(IMAGES, LABELS, **validation)

    monkeypatch.setattr(features.FrozenPart, "applied_to", recording)
    monkeypatch.setattr(features, "_LEAST_WORK_SAVED", 0)
    cached = fit()
    assert set(shapes) == {stored}
    shapes.clear()
    monkeypatch.setattr(features, "LARGEST_CACHE_BYTES", 100)
    plain = fit()
    assert not shapes
    assert_close(cached.get_state(), plain.get_state())
    np.testing.assert_allclose(cached.train_losses_, plain.train_losses_, rtol=1e-5)
    np.testing.assert_allclose(cached.validation_losses_, plain.validation_losses_, rtol=1e-5)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("rate", "weights"),
    [
        (constant_rate(0.01), None),
        ("SGD", np.linspace(0, 2, 20)),
        (ob.LearningRateAdam(learning_rate="cosine", unit="step"), None),
    ],
)
def test_many_small_epochs_in_one_call_change_no_result(shuffle, rate, weights):
    def fit(**settings):
        trainer = forward_backward(mlp(last="Dropout"), max_iter=50, shuffle=shuffle, random_state=0, **settings)
        return trainer.set_params(learning_rate=rate, dropout="file" if weights is None else "train").fit(X, Y, weights)

    events = []
    hook = ob.profiling.add_hook(events.append)
    try:
        grouped = fit()
    finally:
        hook.remove()
    assert len([event for event in events if event.name == "step"]) < 10
    single = fit(callbacks=lambda trainer: None)
    assert_equal(grouped.get_state(), single.get_state())
    assert grouped.train_losses_ == single.train_losses_


def test_a_divergence_among_many_small_epochs_keeps_those_before_it():
    trainer = forward_backward(mlp(), max_iter=60, learning_rate=lambda epoch: 0.001 if epoch < 40 else 3e38)
    with pytest.raises(ob.ConvergenceError):
        trainer.fit(X * 3, Y * 30)
    expected = forward_backward(mlp(), max_iter=40, learning_rate=constant_rate(0.001)).fit(X * 3, Y * 30)
    assert_equal(trainer.get_state(), expected.get_state())


@pytest.mark.parametrize("rows", [21, 23])
def test_frozen_layers_of_a_file_for_one_image(rows, monkeypatch):
    model = parse(
        """f (float[1, 2, 6, 6] X) => (float[1, 3] Y) {
            c = Conv(X, kernel)  r = Relu(c)  p = GlobalAveragePool(r)  f = Reshape(p, shape)  Y = MatMul(f, w)
        }""",
        kernel=randn(4, 2, 3, 3),
        shape=np.array([1, 4]),
        w=randn(4, 3) / 10,
    )
    plain = forward_backward(model, "log", weights_to_train="w").fit(IMAGES[:rows], LABELS[:rows]).get_state()
    monkeypatch.setattr(features, "_LEAST_WORK_SAVED", 0)
    assert_close(
        forward_backward(model, "log", weights_to_train="w").fit(IMAGES[:rows], LABELS[:rows]).get_state(), plain
    )


@pytest.fixture
def starts(monkeypatch):
    """The tensors that each engine starts from, or None for the model's inputs. Any frozen part is worth caching."""
    found, original = [], engine.FusedEngine.prepare

    def recording(self, data):
        original(self, data)
        found.append(self._definition.features and self._definition.features.names)

    monkeypatch.setattr(engine.FusedEngine, "prepare", recording)
    monkeypatch.setattr(features, "_LEAST_WORK_SAVED", 0)
    monkeypatch.setattr(features, "_LEAST_WORK_PER_ELEMENT", 1e-3)
    return found


FROZEN, HEAD = randn(4, 6, seed=3), randn(6, 1, seed=4)
COUNT = "n = Shape <end = 1> (X)  count = Cast <to = 1> (n)"


def with_frozen(body, rows="N"):
    text = f"""f (float[{rows}, 4] X) => (float[{rows}, 1] Y) {{
        a = MatMul(X, frozen)  t = Tanh(a)  {body}  Y = MatMul(f, w)
    }}"""
    sizes = {"rest": np.array([-1]), "own": np.array([4, 6])}
    return parse(text, frozen=FROZEN, w=HEAD, **{name: array for name, array in sizes.items() if name in body})


def head_in_numpy(of_batch, rows, size):
    w, (X, y) = HEAD[:, 0].astype(float), regression(rows)
    for start in [*range(0, rows, size)] * 3:
        f = of_batch(np.tanh(X[start : start + size] @ FROZEN))
        w -= 0.05 * f.T @ (f @ w - y[start : start + size]) / len(f)
    return {"w": w[:, None]}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    ("body", "declared", "of_batch", "stored"),
    [
        (f"{COUNT}  f = Div(t, count)", "N", lambda t: t / len(t), "t"),
        ("n = Size(t)  count = Cast <to = 1> (n)  f = Div(t, count)", "N", lambda t: t / t.size, "t"),
        ("n = Shape <end = 1> (X)  s = Concat <axis = 0> (n, rest)  r = Reshape(t, s)  f = Abs(r)", "N", abs, "f"),
        (f"{COUNT}  f = Div(t, count)", 1, lambda t: t, "any"),
        (f"{COUNT}  f = Div(t, count)", 4, lambda t: t / 4, None),
        ("f = Reshape(t, own)", 4, lambda t: t, None),
        ("f = Abs(t)", 4, abs, "f"),
    ],
)
def test_frozen_layers_that_read_the_batch_size(size, body, declared, of_batch, stored, starts):
    trainer = forward_backward(with_frozen(body, declared), weights_to_train="w", batch_size=size).fit(*regression(22))
    assert_close(trainer.get_state(), head_in_numpy(of_batch, 22, size))
    assert stored is None or starts == [(stored,)] or (stored == "any" and starts[0])


@pytest.mark.filterwarnings("ignore:.*mixes the rows")
@pytest.mark.parametrize(("rows", "validated"), [(20, 7), (20, 6), (21, 7)])
@pytest.mark.parametrize(
    ("body", "alone"),
    [
        ("norm = ReduceL2(t)  f = Div(t, norm)", lambda t: t / np.linalg.norm(t, axis=1, keepdims=True)),
        (f"{COUNT}  f = Div(t, count)", lambda t: t),
        ("f = Squeeze(t)", lambda t: t),  # which has another form for one row
    ],
)
def test_the_validation_loss_with_frozen_layers_is_that_of_each_row_alone(rows, validated, body, alone, starts):
    X, y = regression(rows)
    trainer = forward_backward(with_frozen(body), weights_to_train="w")
    trainer.fit(X, y, X_val=X[:validated], y_val=y[:validated])
    errors = alone(np.tanh(X @ FROZEN)) @ trainer.get_state()["w"][:, 0] - y
    np.testing.assert_allclose(trainer.validation_losses_[-1], np.mean(errors[:validated] ** 2) / 2, rtol=1e-5)
    assert starts[0] or rows == 21
