"""Rows and classes are where the graph has them: predictions equal the saved file, run on each row alone."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import ortbridge as ob
from tests.models import parse, randn, run, session

from .support import (
    assert_equal,
    assert_tracks,
    both_trainers,
    constant_rate,
    forward_backward,
    mlp,
    regression,
    torch_fit,
)

X = randn(23, 4)


def row_by_row(model, X):
    runner = session(model)
    return np.stack([runner.run(None, {"X": row[None]})[0] for row in X])


def assert_predicts_as_the_file(trainer, model, X):
    expected = row_by_row(trainer.get_trained_onnx(model), X).reshape(len(X), -1)
    np.testing.assert_allclose(trainer.predict(X).reshape(len(X), -1), expected, atol=2e-5, rtol=1e-4)


# From and to a tensor [rows, 4]. Some keep the rows apart, and some do not.
STEPS = [
    "{y} = MatMul({x}, m)",
    "{y} = Tanh({x})",
    "{y} = Softmax<axis = 1>({x})",
    "{y}t = Transpose({x})  {y}p = MatMul(m, {y}t)  {y} = Transpose({y}p)",
    "{y}r = Reshape({x}, pairs)  {y}s = Softmax({y}r)  {y} = Reshape({y}s, fours)",
    "{y}r = Reshape({x}, cubes)  {y}t = Transpose<perm = [1, 0, 2]>({y}r)  {y}s = Softmax<axis = 0>({y}t)"
    "  {y}u = Transpose<perm = [1, 2, 0]>({y}s)  {y} = Reshape({y}u, fours)",
    "{y}c = CumSum({x}, second)  {y} = Sin({y}c)",
    "{y}s = Shape({x})  {y}e = Expand(half, {y}s)  {y} = Mul({x}, {y}e)",
    '{y} = Einsum<equation = "ij,jk->ik">({x}, m)',
    "{y} = Softmax<axis = 0>({x})",
    "{y}n = ReduceL2({x})  {y} = Div({x}, {y}n)",
    "{y}m = ReduceMax({x}, zero)  {y}h = Mul({y}m, half)  {y} = Sub({x}, {y}h)",
    "{y}c = CumSum({x}, first)  {y} = Sin({y}c)",
    "{y}t = Transpose({x})  {y} = Reshape({y}t, fours)",
    "{y}t = Transpose({x})  {y}g = MatMul({y}t, {x})  {y}p = MatMul({x}, {y}g)  {y} = Sin({y}p)",
    "{y}s = Size({x})  {y}f = Cast<to = 1>({y}s)  {y} = Div({x}, {y}f)",
    "{y} = Slice({x}, last, far, zero, last)",
]
KEEP_APART = 9
ENDINGS = [
    "Y = MatMul(h, w)",
    "p = MatMul(h, w)  Y = Transpose(p)",
    "p = MatMul(h, w)  Y = Reshape(p, column)",
    "p = MatMul(h, w)  t = Transpose(p)  Y = Reshape(t, last)",
    "p = MatMul(h, w)  t = Transpose(p)  Y = Unsqueeze(t, last)",
    "p = MatMul(h, w)  s = ReduceSum(p, one)  Y = Squeeze(s)",
]
CONSTANTS = {"pairs": [-1, 2], "fours": [-1, 4], "cubes": [-1, 2, 2], "column": [-1, 1], "zero": [0], "one": [1]}
CONSTANTS |= {"last": [-1], "far": [-(2**62)], "first": 0, "second": 1, "half": np.float32(0.5)}


def chain(steps, ending, rows):
    names = ["X", *(f"h{number}" for number in range(1, len(steps))), "h"]
    body = "  ".join(STEPS[step].format(x=x, y=y) for step, x, y in zip(steps, names, names[1:], strict=False))
    model = parse(
        f"g (float[{rows}, 4] X) => (float[] Y) {{ {body}  {ending} }}", **CONSTANTS, m=randn(4, 4) / 2, w=randn(4, 3)
    )
    return model


@pytest.mark.parametrize("seed", range(len(STEPS) * 2))
def test_predictions_equal_the_saved_file_row_by_row(seed):
    random = np.random.default_rng(seed)
    steps = random.permutation([seed // 2, *random.integers(KEEP_APART, size=2)])
    model = chain(steps, ENDINGS[seed % 7 % len(ENDINGS)], "N" if seed % 2 else 1)
    y = row_by_row(model, X[:7]).reshape(7, -1)[::-1]
    trainer = forward_backward(model, max_iter=1, batch_size=3, weights_to_train="w")
    mixes = max(steps) >= KEEP_APART
    runs_alone = mixes and seed % 2
    with warnings.catch_warnings(action="error"):
        trainer.set_params(batch_size=1 if runs_alone else 3).fit(X[:7], y)
    assert_predicts_as_the_file(trainer, model, X)
    if not mixes:
        twin = forward_backward(
            chain(steps, ENDINGS[0] if y.shape[1] > 1 else ENDINGS[-1], "N"),
            max_iter=1,
            batch_size=3,
            weights_to_train="w",
        )
        np.testing.assert_allclose(trainer.train_losses_, twin.fit(X[:7], y).train_losses_, rtol=1e-5)


@both_trainers
def test_a_time_major_output(make):
    model = parse(
        """g (float[N, 4] X) => (float[4, N, 1] Y) {
            t = Transpose(X)  u = Unsqueeze(t, two)  h = LSTM<hidden_size = 3>(u, w, r)
            s = Squeeze(h, one)  Y = MatMul(s, v)
        }""",
        **{"w": randn(1, 12, 1), "r": randn(1, 12, 3), "v": randn(3, 1), "two": [2], "one": [1]},
    )
    trainer = make(model, batch_size=4).fit(X, X)  # as many rows as steps
    assert_predicts_as_the_file(trainer, model, X)
    squares = (row_by_row(trainer.get_trained_onnx(model), X).reshape(23, 4) - X) ** 2
    np.testing.assert_allclose(trainer.losses(X, X), squares.sum(1) / 2, rtol=1e-4)


@both_trainers
def test_a_file_fixed_at_several_rows_that_mix_runs_at_that_size_alone(make):
    model = chain([0, 9], ENDINGS[0], 5)
    y = randn(23, 3)
    with pytest.raises(ob.InputError, match=r"3 rows.*Softmax\) mixes the rows.*multiple of 5"):
        make(model).fit(X, y)
    trainer = make(model).fit(X[:20], y[:20])
    np.testing.assert_allclose(trainer.predict(X[:5]), run(trainer.get_trained_onnx(model), {"X": X[:5]})[0], atol=1e-5)
    with pytest.raises(ob.InputError, match="mixes the rows"):
        trainer.predict(X[:7])


def test_a_fit_warns_if_rows_that_predict_runs_alone_are_mixed():
    with pytest.warns(UserWarning, match=r"Softmax\) mixes the rows"):
        forward_backward(chain([9], ENDINGS[0], "N")).fit(X, randn(23, 3))


@both_trainers
def test_a_file_fixed_at_one_row_trains_on_each_row_alone(make):
    def twin(w, X, y):
        return functional.cross_entropy(X / X.norm(dim=1, keepdim=True) @ w["w"], y, reduction="none")

    text = "g (float[1, 4] X) => (float[1, 3] Y) { n = ReduceL2(X)  h = Div(X, n)  z = MatMul(h, w)  Y = Softmax(z) }"
    model, y = parse(text, w=randn(4, 3)), np.arange(23) % 3
    assert_tracks(make(model, "log").fit(X, y), torch_fit(model, twin, X, y))


@pytest.mark.parametrize(("rows", "ending"), [(1, "Identity"), (1, "Sqrt"), (4, "Identity"), (4, "Sqrt")])
def test_a_fixed_graph_with_its_own_loss(rows, ending):
    text = f"""g (float[{rows}, 4] X, float[N, 1] label) => (float loss) {{
        p = MatMul(X, w)  d = Sub(p, label)  s = ReduceSumSquare<keepdims = 0>(d)  loss = {ending}(s)
    }}"""
    model, (X, y) = parse(text, w=randn(4, 1)), regression()
    trainer = ob.OrtGradientOptimizer(model, max_iter=3, batch_size=5, shuffle=False, learning_rate=constant_rate())

    def twin(w, X, y):
        return ((X @ w["w"])[:, 0] - y).abs() ** (1 if ending == "Sqrt" else 2)

    if (rows, ending) == (4, "Sqrt"):
        with pytest.raises(ob.InputError, match="pass batch_size=4"):
            trainer.fit(X, y)
    else:
        assert_tracks(trainer.fit(X, y), torch_fit(model, twin, X, y))


def test_a_target_with_swapped_axes_is_refused():
    model = parse("g (float[N, 1, H, W] X) => (float[N, 1, H, W] Y) { Y = Conv(X, k) }", k=randn(1, 1, 1, 1))
    images, y = randn(6, 1, 2, 3), randn(6, 1, 3, 2)
    with pytest.raises(ob.InputError, match="shape"):
        forward_backward(model).fit(images, y)
    with pytest.raises(ob.InputError, match="shape"):
        forward_backward(model).fit(images, images).score(images, y)
    with pytest.raises(Exception, match="Reshape"):
        run(ob.add_loss_output(model), {"X": images, "label": y})


def pixels(ending, classes=4, opset=18):
    text = f"g (float[N, 3, H, W] X) => (float[] Y) {{ z = Conv(X, k)  {ending} }}"
    return parse(text, opset, k=randn(classes, 3, 1, 1), flat=[0, 4, -1], table=[-1, 4])


IMAGES, LABELS = randn(23, 3, 4, 4), np.arange(23 * 16).reshape(23, 4, 4) % 3


def per_pixel(w, X, y):
    return functional.cross_entropy(functional.conv2d(X, w["k"]), y, reduction="none").sum((1, 2))


@both_trainers
@pytest.mark.parametrize(
    ("ending", "y", "opset"),
    [
        ("Y = Identity(z)", LABELS, 18),
        ("Y = Softmax<axis = 1>(z)", LABELS, 18),
        ("Y = Transpose<perm = [0, 2, 3, 1]>(z)", LABELS, 18),
        ("p = Softmax<axis = 1>(z)  Y = Transpose<perm = [3, 0, 1, 2]>(p)", LABELS.transpose(0, 2, 1), 18),
        ("Y = Reshape(z, flat)", LABELS.reshape(23, 16), 18),
        ("t = Transpose<perm = [0, 2, 3, 1]>(z)  Y = Reshape(t, table)", LABELS.reshape(23, 16), 18),
        (
            "t = Transpose<perm = [0, 3, 2, 1]>(z)  p = Softmax<axis = 3>(t)  Y = Transpose<perm = [0, 3, 2, 1]>(p)",
            LABELS,
            11,
        ),
    ],
)
def test_classes_lie_where_the_last_layer_puts_them(make, ending, y, opset):
    model = pixels(ending, opset=opset)
    trainer = make(model, "log").fit(IMAGES, y)
    assert_tracks(trainer, torch_fit(model, per_pixel, IMAGES, LABELS))
    assert trainer.predict(IMAGES).shape == y.shape


@both_trainers
@pytest.mark.parametrize("last", ["Sigmoid", "Identity"])
@pytest.mark.parametrize("shape", [(23, 4, 4), (23, 1, 4, 4)])
def test_one_channel_is_a_yes_or_no_for_each_pixel(make, last, shape):
    def twin(w, X, y):
        z = functional.conv2d(X, w["k"])[:, 0]
        return functional.binary_cross_entropy_with_logits(z, y.float(), reduction="none").sum((1, 2))

    model = pixels(f"Y = {last}(z)", classes=1)
    assert_tracks(
        make(model, "log").fit(IMAGES, (LABELS % 2).reshape(shape)), torch_fit(model, twin, IMAGES, LABELS % 2)
    )


def test_the_class_axis_is_asked_for_where_the_graph_does_not_show_it():
    model = parse(
        "g (float[N, 4] X) => (float[N, 3, 3] Y) { z = MatMul(X, w)  Y = Reshape(z, cube) }",
        w=randn(4, 9),
        cube=[-1, 3, 3],
    )
    y = np.arange(69).reshape(23, 3) % 2
    with pytest.raises(ob.ModelError, match=r"which axis of 'Y'.*axis=1"):
        forward_backward(model, "log").fit(X, y)

    def twin(w, X, y):
        return functional.cross_entropy((X @ w["w"]).reshape(-1, 3, 3), y, reduction="none").sum(1)

    assert_tracks(forward_backward(model, ob.NegLogLearningLoss(axis=1)).fit(X, y), torch_fit(model, twin, X, y))
    with pytest.raises(ob.InputError, match="acts on another axis"):
        forward_backward(pixels("Y = Softmax<axis = 1>(z)"), ob.NegLogLearningLoss(axis=-1)).fit(IMAGES, LABELS)


@both_trainers
@pytest.mark.parametrize("last", ["Softmax", "Sigmoid"])
def test_a_class_that_is_ruled_out_by_minus_infinity(make, last):
    text = f"g (float[N, 4] X) => (float[N, 3] Y) {{ a = MatMul(X, w)  z = Add(a, mask)  Y = {last}(z) }}"
    model, y = parse(text, w=randn(4, 3), mask=np.float32([0, 0, -np.inf])), np.arange(23) % 2

    def twin(w, X, y):
        z = (X @ w["w"])[:, :2]
        if last == "Softmax":
            return functional.cross_entropy(z, y, reduction="none")
        return functional.binary_cross_entropy_with_logits(z, torch.eye(2)[y], reduction="none").sum(1)

    trainer = make(model, "log").fit(X, y if last == "Softmax" else np.eye(3, dtype=int)[y])
    assert_tracks(trainer, torch_fit(model, twin, X, y))


@pytest.mark.parametrize("opset", [7, 11, 13, 18])
def test_add_loss_output_takes_labels_with_their_rows_first(opset):
    model = parse(
        "g (float[N, 4] X) => (float[3, N] Y) { z = MatMul(X, w)  p = Softmax<axis = 1>(z)  Y = Transpose(p) }",
        opset,
        w=randn(4, 3),
    )
    labels = np.array([0, -1, 2])
    with_loss = ob.add_loss_output(model, "log", ignore_index=-1, label_smoothing=0.1)
    onnx.checker.check_model(with_loss, full_check=True)
    z = torch.tensor(X[:3] @ randn(4, 3))
    expected = functional.cross_entropy(z, torch.tensor(labels), ignore_index=-1, label_smoothing=0.1, reduction="sum")
    assert run(with_loss, {"X": X[:3], "label": labels})[0] == pytest.approx(expected.item(), 1e-5)
    total, prediction = run(ob.add_loss_output(model), {"X": X[:3], "label": X[:3, :3]})
    assert total == pytest.approx(((prediction.T - X[:3, :3]) ** 2).sum(), 1e-5)


def test_predictions_are_made_in_eval_mode():
    model = parse(
        "g (float[N, 4] X) => (float[N, 1] Y) { d = Dropout(X, ratio, on)  Y = MatMul(d, w) }",
        **{"w": randn(4, 1), "ratio": np.float32(0.5), "on": True},
    )
    trainer = forward_backward(model).fit(X, X[:, 0])
    np.testing.assert_allclose(trainer.predict(X), X @ trainer.get_state()["w"][:, 0], atol=1e-6)


def test_to_model_holds_the_trained_values():
    trainer = forward_backward(mlp()).fit(*regression())
    assert_equal(trainer.to_model().weights, trainer.get_state())
