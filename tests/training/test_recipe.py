"""Accumulation, schedules by step, decay on chosen weights and training modes, against torch."""

import itertools

import numpy as np
import onnx
import pytest

import ortbridge as ob
from ortbridge._tracing.modes import KEY_LIMIT
from ortbridge._training.step.feeds import dropout_keys
from tests.models import parse, randn, run, session

from .support import (
    assert_close,
    assert_equal,
    assert_tracks,
    both_trainers,
    constant_rate,
    forward_backward,
    mlp,
    regression,
    torch_fit,
    torch_mlp,
)

X, Y = regression()
LABELS = np.arange(23) % 3
WEIGHTS = np.r_[np.zeros(5), np.linspace(0, 2, 18)]
ADAM = ob.LearningRateAdam(0.05, weight_decay=0.1, clip_norm=0.5)


@both_trainers
@pytest.mark.parametrize(("rate", "weights"), [(constant_rate(), None), (ADAM, WEIGHTS), (ADAM, WEIGHTS * 1e-41)])
def test_accumulating_is_one_large_batch(make, rate, weights):
    settings = {"learning_rate": rate, "class_weight": {0: 3}, "shuffle": True, "random_state": 0}
    trainer = make(mlp(3), "log", batch_size=3, accumulate=3, **settings).fit(X, LABELS, weights)
    expected = make(mlp(3), "log", batch_size=9, **settings).fit(X, LABELS, weights)
    assert_close(trainer.get_state(), expected.get_state())
    np.testing.assert_allclose(trainer.train_losses_, expected.train_losses_, rtol=1e-5)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_penalty_counts_once_in_an_accumulated_step(in_graph, weights):
    def make(**settings):
        if not in_graph:
            return forward_backward(mlp(), learning_penalty=ob.ElasticLearningPenalty(0.1, 0.2), **settings)
        model = ob.add_loss_output(mlp(), penalty={"w*": {"l2": 0.2}})
        return ob.OrtGradientOptimizer(model, max_iter=3, shuffle=False, **settings)

    expected = make(batch_size=10).fit(X, Y, weights)
    stream = [(X[i : i + 5], Y[i : i + 5], None if weights is None else weights[i : i + 5]) for i in range(0, 23, 5)]
    for trainer in (make(batch_size=5, accumulate=2).fit(X, Y, weights), make(accumulate=2).fit(stream)):
        assert_close(trainer.get_state(), expected.get_state())
        np.testing.assert_allclose(trainer.train_losses_, expected.train_losses_, rtol=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_schedule_by_step_and_decay_on_chosen_weights(accumulate):
    torch = pytest.importorskip("torch")
    rate = ob.LearningRateAdam(0.05, weight_decay=0.5, learning_rate="cosine", warmup=4, unit="step", decay="w*")
    trainer = forward_backward(mlp(), learning_rate=rate, accumulate=accumulate).fit(X, Y)
    w = {name: torch.tensor(value, requires_grad=True) for name, value in ob.trainable_weights(mlp()).items()}
    groups = [{"params": [w["w1"], w["w2"]], "weight_decay": 0.5}, {"params": [w["b1"], w["b2"]], "weight_decay": 0}]
    optimiser, steps = torch.optim.AdamW(groups, 0.05), torch.arange(23).split(5 * accumulate) * 3
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda t: (t + 1) / 5 if t < 4 else (1 + np.cos(np.pi * (t - 4) / (len(steps) - 4))) / 2
    )
    for rows in steps:
        optimiser.zero_grad()
        (0.5 * (torch_mlp(w, torch.tensor(X)[rows])[:, 0] - torch.tensor(Y)[rows]) ** 2).mean().backward()
        optimiser.step()
        schedule.step()
    assert_close(trainer.get_state(), {name: value.detach() for name, value in w.items()})


def test_plain_descent_with_a_rate_for_each_step():
    by_step = forward_backward(
        mlp(), learning_rate=ob.LearningRateSGD(learning_rate=lambda t: 0.1 / (1 + t // 5), unit="step")
    )
    by_epoch = forward_backward(mlp(), learning_rate=lambda epoch: 0.1 / (1 + epoch))
    assert_close(by_step.fit(X, Y).get_state(), by_epoch.fit(X, Y).get_state())
    with pytest.raises(ob.InputError, match="no len"):
        by_step.set_params(learning_rate__learning_rate="cosine").fit(lambda: iter([(X, Y)]))


def normalised(dropout=""):
    return parse(
        f"""f (float[N, 4] X) => (float[N, 1] Y) {{
            a = MatMul(X, w)  b = BatchNormalization <momentum = 0.8> (a, scale, shift, mean, var)
            h = {dropout or "Tanh"}(b)  Y = MatMul(h, v)
        }}""",
        **{name: randn(3, seed=seed) for seed, name in enumerate(("scale", "shift", "mean"))},
        var=np.full(3, 2, np.float32),
        w=randn(4, 3),
        v=randn(3, 1),
    )


@both_trainers
@pytest.mark.parametrize(
    ("accumulate", "rate"), [(1, constant_rate()), (1, constant_rate(clip_norm=1e9)), (2, constant_rate())]
)
def test_batch_norm_in_training_mode(make, accumulate, rate):
    torch = pytest.importorskip("torch")
    trainer = make(normalised(), batch_norm="train", accumulate=accumulate, learning_rate=rate).fit(X, Y)
    w = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in normalised().graph.initializer}
    optimiser = torch.optim.SGD([w[name].requires_grad_() for name in ("w", "v", "scale", "shift")], 0.05)

    def network(x, training):
        b = torch.nn.functional.batch_norm(x @ w["w"], w["mean"], w["var"], w["scale"], w["shift"], training, 0.2)
        return (b.tanh() @ w["v"])[:, 0]

    for step in torch.arange(23).split(5 * accumulate) * 3:
        optimiser.zero_grad()
        for rows in step.split(5):
            (0.5 * ((network(torch.tensor(X)[rows], True) - torch.tensor(Y)[rows]) ** 2).sum() / len(step)).backward()
        optimiser.step()
    assert_close(trainer.get_state(), {name: value.detach() for name, value in w.items()}, 1e-4)
    np.testing.assert_allclose(trainer.predict(X), network(torch.tensor(X), False).detach(), atol=1e-4)
    np.testing.assert_allclose(
        run(trainer.get_trained_onnx(normalised()), {"X": X})[0][:, 0], trainer.predict(X), atol=1e-5
    )


@pytest.mark.parametrize(("node", "setting"), [("Dropout(w, ratio)", "train"), ("Dropout(w, ratio, on)", "file")])
def test_dropout_follows_random_state_and_draws_anew_for_each_step(node, setting):
    model = parse(
        f"f (float[N, 4000] X) => (float[N, 1] Y) {{ d = {node}  Y = MatMul(X, d) }}",
        w=np.zeros((4000, 1), np.float32),
        ratio=np.float32(0.25),
        on=True,
    )

    def kept(seed, epochs=2):
        """For each weight, in how many steps it was not dropped."""
        trainer = forward_backward(model, "l1", weights_to_train="w", dropout=setting, random_state=seed)
        trainer.set_params(learning_rate=constant_rate(0.75), batch_size=1, max_iter=epochs)
        trainer.fit(np.ones((2, 4000)), [1e9, 1e9])
        np.testing.assert_allclose(trainer.predict(np.ones((1, 4000))), trainer.get_state()["w"].sum(), rtol=1e-4)
        return trainer.get_state()["w"].round().astype(int).ravel()

    binomial = np.array([1, 12, 54, 108, 81]) / 256
    np.testing.assert_allclose(np.bincount(kept(0)) / 4000, binomial, atol=0.025)
    assert (kept(0) == kept(0)).all() and (kept(0) != kept(1)).any()


def test_dropout_tracks_torch_given_the_same_masks():
    model = parse(
        """f (float[N, 4] X) => (float[N, 1] Y) <float ratio = {0.25}> {
            a = MatMul(X, w1)  h = Tanh(a)  d = Dropout(h, ratio)  Y = MatMul(d, w2)
        }""",
        w1=randn(4, 6, seed=1),
        w2=randn(6, 1, seed=2),
    )
    trainer = forward_backward(model, dropout="train", random_state=0).fit(X, Y)
    keys = (dropout_keys(1, trainer._learned.progress.seed, 0, batch)[0].tolist() for batch in itertools.count())

    def row_losses(w, X, y):
        hidden, (a, b, c, d) = (X @ w["w1"]).tanh(), next(keys)
        draws = [(a * i**3 + b * i**2 + c * i + d) % KEY_LIMIT / KEY_LIMIT for i in range(hidden.numel())]
        kept = hidden.new_tensor(draws).view_as(hidden) >= 0.25
        return 0.5 * ((hidden * kept / 0.75 @ w["w2"])[:, 0] - y.ravel()) ** 2

    assert_tracks(trainer, torch_fit(model, row_losses, X, Y))


def test_a_fit_in_training_mode_can_stop_and_go_on():
    settings = {"batch_norm": "train", "dropout": "train", "random_state": 0, "learning_rate": "Adam"}
    pieces = forward_backward(normalised("Dropout"), **settings)
    for _ in range(3):
        pieces.partial_fit(X, Y)
    assert_equal(pieces.get_state(), forward_backward(normalised("Dropout"), **settings).fit(X, Y).get_state())


@both_trainers
@pytest.mark.parametrize(
    ("model", "loss", "y", "settings"),
    [
        (mlp(3), "log", LABELS, {"accumulate": 2, "class_weight": {1: 4}, "learning_rate": ADAM}),
        (normalised("Dropout"), "huber", Y[:, None], {"batch_norm": "train", "dropout": "train"}),
        (normalised("Dropout"), "huber", Y[:, None], {"batch_norm": "train", "dropout": "train", "accumulate": 2}),
    ],
)
def test_the_exported_step_follows_the_recipe(make, model, loss, y, settings):
    trainer = make(model, loss, random_state=0, max_iter=2, **settings)
    step, state = trainer.export_training_step(sample_weight=True)
    onnx.checker.check_model(step, full_check=True)
    runner, weights = session(step, optimise=True), WEIGHTS.astype(np.float32)
    for rows in np.split(np.arange(20), 4) * 2:
        batch = {"X": X[rows], "label": y[rows], "weight": weights[rows], "learning_rate": np.array(0.05, np.float32)}
        state = dict(zip(state, runner.run(None, batch | state)[1:], strict=True))
    expected = trainer.fit(X[:20], y[:20], weights[:20]).get_state()
    assert_close({name: state[name] for name in expected}, expected, 1e-4)


def through_the_step(trainer, sizes, early=()):
    """The documented recipe, on batches of these sizes. Those numbered in `early` end their step."""
    step, state = trainer.export_training_step()
    runner = session(step, optimise=True)
    for number, rows in enumerate(np.split(np.arange(sum(sizes)) % 23, np.cumsum(sizes)[:-1])):
        if number in early:
            state["accumulated_batches"] = np.array(trainer.accumulate - 1, np.int64)
        batch = {"X": X[rows], "label": Y[rows, None], "learning_rate": np.array(0.05, np.float32)}
        state = dict(zip(state, runner.run(None, batch | state)[1:], strict=True))
    return trainer.set_state({name: state[name] for name in trainer.get_state() if name in state}).get_state()


EPOCH = [5, 5, 5, 5, 3]


@pytest.mark.parametrize("accumulate", [2, 3, 4])
def test_the_exported_step_keeps_statistics_and_masks_across_an_early_update(accumulate):
    settings = {"batch_norm": "train", "dropout": "train", "random_state": 0, "accumulate": accumulate}
    expected = forward_backward(normalised("Dropout"), **settings).fit(X, Y).get_state()
    state = through_the_step(forward_backward(normalised("Dropout"), **settings), EPOCH * 3, early=(4, 9, 14))
    assert_close(state, expected, 1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"learning_loss": "absolute_error"},
        {"weights_to_train": "v"},
        {"weights_to_train": ["w", "v", "shift"]},
        {"batch_norm": "train"},
    ],
)
def test_the_exported_step_follows_changed_settings(change):
    settings = {"weights_to_train": ["w", "v"], "learning_rate": ob.LearningRateAdam(0.05)}
    trainer, twin = (forward_backward(normalised(), **settings).fit(X, Y).set_params(**change) for _ in range(2))
    assert set(trainer.trained_coef_) == {"w", "v"}
    assert_close(through_the_step(trainer, EPOCH), twin.partial_fit(X, Y).get_state(), 1e-4)


@pytest.mark.parametrize("batch_norm", ["train", "file"])
def test_a_new_trainer_takes_the_running_statistics_of_a_fitted_one(batch_norm):
    fitted = forward_backward(normalised(), batch_norm="train").fit(X, Y)
    trainer = forward_backward(normalised(), batch_norm=batch_norm)
    assert ("mean" in trainer.get_state()) == (batch_norm == "train")
    trainer.set_state(fitted.get_state())
    assert trainer.get_trained_onnx() == fitted.get_trained_onnx()
    fitted.set_params(batch_norm=batch_norm)
    assert_close(trainer.partial_fit(X, Y).get_state(), fitted.partial_fit(X, Y).get_state())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_adam_counts_the_steps_of_each_weight_from_when_it_joined(accumulate, tmp_path):
    torch = pytest.importorskip("torch")
    w = {name: torch.tensor(value) for name, value in ob.trainable_weights(mlp()).items()}
    optimiser = torch.optim.AdamW(w.values(), 0.01, weight_decay=0.1)
    rate = ob.LearningRateAdam(0.01, weight_decay=0.1)
    trainer = forward_backward(mlp(), learning_rate=rate, warm_start=True, accumulate=accumulate)
    for names in (["w2"], ["w2", "b2", "w1"], list(w), list(w), ["b1", "w1"]):
        trainer.set_params(weights_to_train=names).fit(X, Y).save(tmp_path / "fit")
        trainer = type(trainer).load(tmp_path / "fit")
        for rows in torch.arange(23).split(5 * accumulate) * 3:
            optimiser.zero_grad()
            own = {name: value.requires_grad_(name in names) for name, value in w.items()}
            (0.5 * (torch_mlp(own, torch.tensor(X)[rows])[:, 0] - torch.tensor(Y)[rows]) ** 2).mean().backward()
            optimiser.step()
    assert_close(trainer.get_state(), {name: value.detach() for name, value in w.items()})
    with pytest.raises(ob.ConvergenceError, match="Lower the rate"):
        trainer.set_params(learning_rate__eta0=1e30).fit(X, Y)


@pytest.mark.parametrize("factor", [1e-41, 1e41])
def test_only_the_ratios_of_sample_weights_matter(factor):
    expected = forward_backward(mlp()).fit(X, Y, WEIGHTS).get_state()
    assert_close(forward_backward(mlp()).fit(X, np.where(WEIGHTS > 0, Y, 1e20), WEIGHTS * factor).get_state(), expected)


def test_the_rate_is_blamed_only_where_it_is_the_cause():
    model = parse("f (float[N, 4] X) => (float[N, 1] Y) { a = Log(X)  Y = MatMul(a, w) }", w=randn(4, 1))
    data = np.abs(X)
    with pytest.raises(ob.ConvergenceError, match="Lower the rate"):
        forward_backward(model, learning_rate=1e9).fit(data, Y)
    data[17, 2] = -1
    with pytest.raises(ob.ConvergenceError, match="not the cause: the loss of row 17"):
        forward_backward(model, shuffle=True).fit(data, Y)
    with pytest.raises(ob.ConvergenceError, match=r"batch 2 of X.*not the cause"):
        forward_backward(model).fit([(data[:10], Y[:10]), (data[10:], Y[10:])])


@pytest.mark.parametrize(
    "setting", [{"recompute": True}, {"padding_mask": "mask"}, {"padding_mask": "mask", "accumulate": 2}]
)
def test_recomputing_and_skipping_padding_change_no_result(setting):
    model = parse(
        """f (float[N, S, 4] X, float[N, S] mask) => (float[N, 1] Y) {
            a = MatMul(X, w)  b = Tanh(a)  c = MatMul(b, u)  d = Sigmoid(c)  m = Unsqueeze(mask, last)  e = Mul(d, m)
            f = ReduceSum <keepdims = 0> (e, tokens)  Y = MatMul(f, v)
        }""",
        w=randn(4, 3),
        u=randn(3, 3),
        v=randn(3, 1),
        last=np.array([2]),
        tokens=np.array([1]),
    )
    stream = [({"X": randn(3, n, 4), "mask": np.arange(n) < [[n], [1], [2]] * np.ones(1)}, Y[:3]) for n in (5, 3, 4)]
    expected = forward_backward(model, accumulate=setting.get("accumulate", 1)).fit(stream).get_state()
    if "padding_mask" in setting:
        for batch, _ in stream:
            batch["X"][~batch["mask"]] = 3e38  # which would overflow if it were computed
    assert_close(forward_backward(model, **setting).fit(stream).get_state(), expected)


def test_a_file_for_one_image_trains_on_batches_with_one_hot_labels():
    torch = pytest.importorskip("torch")
    model = parse(
        """f (float[1, 1, 8, 8] X) => (float[1, 3] Y) {
            c = Conv <pads = [1, 1, 1, 1]> (X, kernel)  p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
            f = Reshape(p, shape)  Y = MatMul(f, w)
        }""",
        kernel=randn(2, 1, 3, 3) / 3,
        shape=np.array([1, 32]),
        w=randn(32, 3) / 6,
    )
    images, one_hot = randn(23, 1, 8, 8), np.eye(3, dtype=np.float32)[LABELS]

    def losses(w, X, y):
        logits = torch.max_pool2d(torch.conv2d(X, w["kernel"], padding=1), 2).flatten(1) @ w["w"]
        return torch.nn.functional.cross_entropy(logits, y, reduction="none")

    expected = torch_fit(model, losses, images, one_hot)
    assert_tracks(forward_backward(model, "log").fit(images, one_hot), expected)
    stream = [(images[start : start + 5], one_hot[start : start + 5]) for start in range(0, 23, 5)]
    assert_tracks(forward_backward(model, "log").fit(stream), expected)


def test_next_token_loss_adds_up_over_ragged_batches_also_in_the_exported_step():
    torch = pytest.importorskip("torch")
    model = parse(
        "f (int64[N, S] ids) => (float[N, S, 7] logits) { e = Gather(table, ids)  logits = MatMul(e, w) }",
        table=randn(7, 3),
        w=randn(3, 7),
    )
    random = np.random.default_rng(0)
    tokens = [random.integers(7, size=(2, length)) for length in (3, 6, 4, 5)]
    stream = [{"ids": ids, "labels": np.where(ids == 2, -100, ids)} for ids in tokens]
    table, w = torch.tensor(randn(7, 3), requires_grad=True), torch.tensor(randn(3, 7), requires_grad=True)
    optimiser = torch.optim.SGD([table, w], 0.05)
    for pair in (stream[:2], stream[2:]):
        logits = torch.cat([(table[batch["ids"][:, :-1]] @ w).flatten(0, 1) for batch in pair])
        labels = torch.cat([torch.tensor(batch["labels"][:, 1:]).flatten() for batch in pair])
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimiser.step()
    expected = {"table": table.detach(), "w": w.detach()}
    trainer = forward_backward(model, "next_token", accumulate=2, max_iter=1)
    step, state = trainer.export_training_step()
    for batch in stream:
        feeds = {"ids": batch["ids"], "label": batch["labels"], "learning_rate": np.array(0.05, np.float32)}
        state = dict(zip(state, run(step, feeds | state)[1:], strict=True))
    assert_close({name: state[name] for name in expected}, expected)
    assert_close(trainer.fit(stream).get_state(), expected)
