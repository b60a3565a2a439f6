"""The options of the log loss, class weights and next-token loss, against torch and scikit-learn."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn import functional

import ortbridge as ob
from tests.models import parse, randn, run

from .support import assert_close, assert_equal, both_trainers, export, forward_backward, mlp, torch_mlp

X, LABELS = randn(23, 4), np.arange(23) % 3
SHARES = torch.tensor(randn(23, 3)).softmax(1).numpy()
TOKENS = np.random.default_rng(0).integers(7, size=(23, 6))


def descend(model, batch_loss, X, y, epochs=3):
    """The weights after plain descent on `batch_loss(w, X, y)`, a mean, in batches of 5."""
    w = {name: torch.tensor(value, requires_grad=True) for name, value in ob.trainable_weights(model).items()}
    stepper = torch.optim.SGD(w.values(), 0.05)
    for rows in epochs * torch.arange(len(X)).split(5):
        stepper.zero_grad()
        batch_loss(w, torch.tensor(X)[rows], torch.tensor(y)[rows]).backward()
        stepper.step()
    return {name: value.detach().numpy() for name, value in w.items()}


def tagger(ending="Y = Identity(z)"):
    text = (
        f"g (int64[N, T] X) => (float[N, T, 7] Y) {{ e = Gather(table, X)  h = Tanh(e)  z = MatMul(h, w)  {ending} }}"
    )
    return parse(text, table=randn(7, 5), w=randn(5, 7))


def torch_tagger(w, X):
    return (w["table"][X].tanh() @ w["w"]).transpose(1, 2)


@both_trainers
@pytest.mark.parametrize("ignore_index", [None, -100, 0])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_ignored_labels_and_smoothing(make, ignore_index, smoothing):
    y = np.where(TOKENS % 3 == 0, ignore_index or 0, TOKENS[::-1])
    options = {"label_smoothing": smoothing} | ({} if ignore_index is None else {"ignore_index": ignore_index})

    def twin(w, X, y):
        return functional.cross_entropy(torch_tagger(w, X), y, **options) * (6 if ignore_index is None else 1)

    trainer = make(tagger(), ob.NegLogLearningLoss(**options)).fit(TOKENS, y, X_val=TOKENS, y_val=y)
    state = trainer.get_state()
    assert_close(state, descend(tagger(), twin, TOKENS, y))
    final = twin({name: torch.tensor(w) for name, w in state.items()}, torch.tensor(TOKENS), torch.tensor(y))
    assert trainer.validation_losses_[-1] == pytest.approx(final.item(), 1e-5)
    assert trainer.score(TOKENS, y) == pytest.approx((trainer.predict(TOKENS) == y)[y != ignore_index].mean())


def test_a_batch_of_ignored_labels_changes_nothing():
    loss, y = ob.NegLogLearningLoss(ignore_index=-1), np.r_[[-1] * 5, np.array([4, 7, 9])[LABELS[5:]]]
    trainer = forward_backward(mlp(3), loss).fit(X, y)
    assert trainer.classes_.tolist() == [4, 7, 9]
    assert_close(trainer.get_state(), forward_backward(mlp(3), "log").fit(X[5:], y[5:]).get_state())


@both_trainers
@pytest.mark.parametrize("ending", ["Y = Identity(z)", "Y = Softmax(z)"])
def test_next_token(make, ending):
    y = np.where(np.arange(6) < TOKENS[:, :1] % 4, -100, TOKENS)

    def twin(w, X, y):
        return functional.cross_entropy(torch_tagger(w, X)[..., :-1], y[:, 1:])

    trainer = make(tagger(ending), "next_token").fit(TOKENS, y)
    assert_close(trainer.get_state(), descend(tagger(), twin, TOKENS, y))
    right = (trainer.predict(TOKENS)[:, :-1] == y[:, 1:])[y[:, 1:] != -100]
    assert trainer.score(TOKENS, y) == pytest.approx(right.mean())
    with pytest.raises(ob.InputError, match="the label 7"):
        trainer.fit(TOKENS, TOKENS + 1)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_probabilities_as_targets(smoothing):
    def twin(w, X, y):
        return functional.cross_entropy(torch_mlp(w, X), y, label_smoothing=smoothing)

    trainer = forward_backward(mlp(3, "Softmax"), ob.NegLogLearningLoss(label_smoothing=smoothing)).fit(X, SHARES)
    assert_close(trainer.get_state(), descend(mlp(3), twin, X, SHARES))
    assert trainer.score(X, SHARES) == trainer.score(X, SHARES.argmax(1))


def test_probabilities_have_their_classes_where_the_output_has():
    model = parse("g (float[N, 2, H, W] X) => (float[N, 3, H, W] Y) { Y = Conv(X, k) }", k=randn(3, 2, 1, 1))
    images, y = randn(23, 2, 3, 3), torch.tensor(randn(23, 3, 3, 3)).softmax(1).numpy()
    expected = descend(model, lambda w, X, y: functional.cross_entropy(functional.conv2d(X, w["k"]), y) * 9, images, y)
    assert_close(forward_backward(model, "log").fit(images, y).get_state(), expected)


@pytest.mark.parametrize(("width", "y"), [(1, SHARES[:, 0]), (1, np.c_[1 - SHARES[:, 0], SHARES[:, 0]]), (3, SHARES)])
def test_probabilities_for_sigmoids(width, y):
    def twin(w, X, y):
        return functional.binary_cross_entropy_with_logits(torch_mlp(w, X), y * 0.9 + 0.05) * width

    trainer = forward_backward(mlp(width, "Sigmoid"), ob.NegLogLearningLoss(label_smoothing=0.1)).fit(X, y)
    assert_close(trainer.get_state(), descend(mlp(width), twin, X, SHARES[:, :width]))


@both_trainers
@pytest.mark.parametrize(("width", "dtype"), [(3, np.float32), (3, int), (1, bool)])
def test_one_hot_rows_are_labels(make, width, dtype):
    y = LABELS % max(width, 2)
    one_hot = np.eye(max(width, 2), dtype=dtype)[y]
    assert_equal(make(mlp(width), "log").fit(X, one_hot).get_state(), make(mlp(width), "log").fit(X, y).get_state())


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("log", SHARES * 2, "sum to 1"),
        ("log", np.ones((23, 3)), "sum to 1"),
        (ob.NegLogLearningLoss(ignore_index=-1), SHARES, "reads class labels"),
        (ob.NegLogLearningLoss(label_smoothing=2), LABELS, "between 0 and 1"),
        (ob.NegLogLearningLoss(ignore_index=0.5), LABELS, "whole number"),
        (ob.NegLogLearningLoss(axis=2), LABELS, "axis=2"),
    ],
)
def test_refusals(loss, y, message):
    with pytest.raises(ob.InputError, match=message):
        forward_backward(mlp(3), loss).fit(X, y)


def test_two_outputs_each_have_their_own_mean():
    model = parse(
        "g (float[N, 4] X) => (float[N, 3] a, float[N, 3] b) { a = MatMul(X, u)  b = MatMul(X, v) }",
        u=randn(4, 3),
        v=randn(4, 3, seed=1),
    )
    y = np.c_[np.where(np.arange(23) % 5 == 1, -100, LABELS), LABELS[::-1]]

    def twin(w, X, y):
        return functional.cross_entropy(X @ w["u"], y[:, 0]) + functional.cross_entropy(X @ w["v"], y[:, 1]) / 2

    targets = {"a": y[:, 0], "b": y[:, 1]}
    trainer = forward_backward(model, {"a": ob.NegLogLearningLoss(ignore_index=-100), "b": ("log", 0.5)})
    state = trainer.fit(X, targets, X_val=X, y_val=targets).get_state()
    assert_close(state, descend(model, twin, X, y))
    final = twin({name: torch.tensor(w) for name, w in state.items()}, torch.tensor(X), torch.tensor(y))
    assert trainer.validation_losses_[-1] == pytest.approx(final.item(), 1e-5)


@both_trainers
@pytest.mark.parametrize("loss", ["log", "half_squared_error"])
@pytest.mark.parametrize("count", [2, 3])
def test_decisions_and_log_probabilities_are_scikit_learns(make, loss, count):
    y = X[:, :count].argmax(1)
    twin = LogisticRegression().fit(X, y)
    trainer = make(export(twin, X), loss, learning_rate=1e-12).fit(X, y)
    np.testing.assert_allclose(trainer.decision_function(X), twin.decision_function(X), atol=1e-4)
    np.testing.assert_allclose(trainer.predict_log_proba(X), twin.predict_log_proba(X), atol=1e-4)


@pytest.mark.parametrize(("width", "last"), [(1, "Sigmoid"), (3, "Softmax")])
def test_log_probabilities_do_not_underflow(width, last):
    trainer = forward_backward(mlp(width, last), "log").fit(X, LABELS % 2)
    z = torch_mlp({name: torch.tensor(w) for name, w in trainer.get_state().items()}, torch.tensor(X * 1000))
    expected = z.log_softmax(1) if width > 1 else functional.logsigmoid(torch.cat([-z, z], 1))
    np.testing.assert_allclose(trainer.predict_log_proba(X * 1000), expected, rtol=1e-4, atol=1e-4)
    assert not hasattr(forward_backward(mlp()), "decision_function")


def test_a_pickled_loss_without_the_newer_options_loads():
    loss = ob.NegLogLearningLoss()
    loss.__dict__ = {"from_logits": True}
    assert pickle.loads(pickle.dumps(loss)).get_params() == ob.NegLogLearningLoss(True).get_params()


def test_the_exported_step_ignores_and_shifts_labels():
    trainer = forward_backward(tagger(), "next_token", batch_size=23, max_iter=1)
    step, state = trainer.export_training_step()
    onnx.checker.check_model(step, full_check=True)
    y = np.where(TOKENS == 3, -100, TOKENS)
    loss, *new = run(step, {"X": TOKENS, "label": y, "learning_rate": np.array(0.05, np.float32), **state})
    assert_close(dict(zip(state, new, strict=True)), trainer.fit(TOKENS, y).get_state())
    assert loss == pytest.approx(trainer.train_losses_[0], 1e-5)


WEIGHTS = torch.tensor([0.5, 1, 3, 1, 1, 0, 1])


@both_trainers
@pytest.mark.parametrize("ignore_index", [None, -100])
def test_class_weights_by_label(make, ignore_index):
    y = LABELS if ignore_index is None else np.where(np.arange(23) % 4 == 0, -100, LABELS)
    trainer = make(mlp(3), ob.NegLogLearningLoss(ignore_index=ignore_index), class_weight={10: 0.5, 12: 3})
    expected = descend(mlp(3), lambda w, X, y: functional.cross_entropy(torch_mlp(w, X), y, WEIGHTS[:3]), X, y)
    assert_close(trainer.fit(X, np.where(y < 0, y, y + 10)).get_state(), expected)


@pytest.mark.parametrize("options", [{}, {"ignore_index": 1, "label_smoothing": 0.2}])
def test_class_weights_for_each_position(options):
    def twin(w, X, y):
        return functional.cross_entropy(torch_tagger(w, X), y, WEIGHTS, **options) * (1 if options else 6)

    trainer = forward_backward(
        tagger(), ob.NegLogLearningLoss(**options), class_weight=dict(enumerate(WEIGHTS.tolist()))
    )
    assert_close(trainer.fit(TOKENS, TOKENS[::-1]).get_state(), descend(tagger(), twin, TOKENS, TOKENS[::-1].copy()))


@both_trainers
@pytest.mark.parametrize(("width", "loss"), [(1, "log"), (3, "log"), (3, "half_squared_error")])
def test_balanced_weights_are_scikit_learns_sample_weights(make, width, loss):
    y = np.minimum(np.arange(23) % 6, max(width - 1, 1))
    model = mlp(width) if loss == "log" else export(LogisticRegression().fit(X, y), X)
    expected = make(model, loss).fit(X, y, compute_sample_weight("balanced", y)).get_state()
    assert_close(make(model, loss, class_weight="balanced").fit(X, y).get_state(), expected)


@pytest.mark.parametrize("width", [1, 3])
def test_balanced_weights_count_the_sample_weights(width):
    y, s = np.minimum(np.arange(23) % 6, max(width - 1, 1)), np.linspace(0, 2, 23) ** 3
    totals = np.bincount(y, s)
    expected = forward_backward(mlp(width), "log").fit(X, y, s / totals[y]).get_state()
    assert_close(forward_backward(mlp(width), "log", class_weight="balanced").fit(X, y, s).get_state(), expected)


def test_weighted_probabilities_are_divided_by_their_summed_weights():
    s = np.linspace(0, 2, 23)
    trainer = forward_backward(mlp(3), "log", class_weight="balanced", batch_size=23, max_iter=1).fit(X, SHARES, s)
    by_class, logits = 1 / (s @ SHARES), torch.tensor(run(mlp(3), {"X": X})[0])
    rows = functional.cross_entropy(logits, torch.tensor(SHARES), torch.tensor(by_class), reduction="none").numpy()
    np.testing.assert_allclose(trainer.train_losses_, s @ rows / (s @ SHARES @ by_class), rtol=1e-5)


def test_the_exported_step_does_not_take_earlier_weights_for_balanced_ones():
    trainer = forward_backward(mlp(3), "log", class_weight={0: 5}).fit(X, LABELS)
    with pytest.raises(ob.InputError, match="needs all of y"):
        trainer.set_params(class_weight="balanced").export_training_step()


def test_the_exported_step_takes_weighted_probabilities_after_a_fit_on_those():
    trainer = forward_backward(mlp(3), "log", batch_size=23, max_iter=1, class_weight="balanced", warm_start=True)
    step, state = trainer.fit(X, SHARES).export_training_step()
    _, *new = run(step, {"X": X, "label": SHARES, "learning_rate": np.array(0.05, np.float32), **state})
    assert_close(dict(zip(state, new, strict=True)), trainer.fit(X, SHARES).get_state())


@both_trainers
def test_a_batch_one_image_classifier_trains_on_one_hot_rows(make):
    model = parse(
        """g (float[1, 1, 8, 8] X) => (float[1, 3] Y) {
            c = Conv<pads = [1, 1, 1, 1]>(X, k)  p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
            f = Reshape(p, flat)  Y = MatMul(f, w)
        }""",
        **{"k": randn(2, 1, 3, 3) / 3, "w": randn(32, 3) / 6, "flat": [1, 32]},
    )

    def twin(w, X, y):
        return functional.cross_entropy(
            functional.max_pool2d(functional.conv2d(X, w["k"], padding=1), 2).flatten(1) @ w["w"], y
        )

    images, y = randn(23, 1, 8, 8), np.eye(3, dtype=np.float32)[LABELS]
    assert_close(make(model, "log").fit(images, y).get_state(), descend(model, twin, images, y))
