"""A large last product and its loss go in chunks, and give what the whole logits give."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import ortbridge as ob
from ortbridge._training.objectives import chunks
from tests.models import parse, randn, run

from .support import assert_close, forward_backward

CLASSES, WIDTH = 37, 16
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(CLASSES, size=(7, 6))
LABELS = np.where(RANDOM.random(TOKENS.shape) < 0.4, -100, TOKENS)
LABELS[5:] = -100  # a whole batch
NUMBERS = itertools.count()  # equal models would share the steps that were built for the first

HEADS = {
    "plain": "logits = MatMul(h, w)",
    "bias": "z = MatMul(h, w)  logits = Add(bias, z)",
    "tied": "t = Transpose(table)  logits = MatMul(h, t)",
    "capped": "z = MatMul(h, w)  a = Div(z, two)  b = Tanh(a)  logits = Mul(b, two)",
    "gemm": "f = Reshape(h, flat)  z = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, table, bias)  s = Shape(X)"
    "  shape = Concat<axis = 0>(s, classes)  logits = Reshape(z, shape)",
    "packed": f"logits = com.microsoft.MatMulNBits<K = {WIDTH}, N = {CLASSES}, bits = 4, block_size = 16>"
    "(h, packed, scales, zeros)",
}


def language_model(head):
    return parse(
        f"""g{next(NUMBERS)} (int64[N, T] X) => (float[N, T, {CLASSES}] logits) {{
            e = Gather(table, X)  m = MatMul(e, inner)  h = Tanh(m)  {HEADS[head]}
        }}""",
        domains={"com.microsoft": 1},
        **{"table": randn(CLASSES, WIDTH), "inner": randn(WIDTH, WIDTH) / 4, "w": randn(WIDTH, CLASSES)},
        **{"bias": randn(CLASSES), "two": np.float32(2), "flat": [-1, WIDTH], "classes": [CLASSES]},
        packed=np.random.default_rng(0).integers(256, size=(CLASSES, 1, 8), dtype=np.uint8),
        zeros=np.random.default_rng(0).integers(16, size=CLASSES, dtype=np.uint8),
        scales=randn(CLASSES) / 8,
    )


@pytest.fixture
def chunked(monkeypatch):
    """Call it to have small logits go in chunks. It returns a list that gets an entry whenever some do."""

    def start():
        calls, original = [], chunks.log_sum_exp
        for name, value in {"_FEWEST_CLASSES": 8, "_FEWEST_LOGITS": 8, "_CLASSES_PER_SLICE": 8}.items():
            monkeypatch.setattr(chunks, name, value)
        monkeypatch.setattr(chunks, "log_sum_exp", lambda *args, **kw: calls.append(args) or original(*args, **kw))
        return calls

    return start


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("trained", [["inner"], ["inner", "table", "w", "bias", "scales"]], ids=["frozen", "whole"])
def test_a_fit_is_unchanged(chunked, head, trained):
    def fit():
        trainer = forward_backward(language_model(head), "next_token", weights_to_train=trained, max_iter=2)
        return trainer.fit(TOKENS, LABELS), trainer.losses(TOKENS, LABELS)

    (plain, expected), calls = fit(), chunked()
    trainer, losses = fit()
    assert calls
    assert_close(trainer.get_state(), plain.get_state())
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.3}, {"label_smoothing": 0.3, "ignore_index": 3}])
def test_the_log_loss_is_unchanged(chunked, options):
    def fit():
        return forward_backward(language_model("bias"), ob.NegLogLearningLoss(**options), max_iter=2).fit(
            TOKENS, TOKENS
        )

    plain, calls = fit(), chunked()
    assert_close(fit().get_state(), plain.get_state())
    assert calls


def test_the_exported_step_has_no_operator_of_ours(chunked):
    calls, trainer = chunked(), forward_backward(language_model("tied"), "next_token", batch_size=7, max_iter=1)
    step, state = trainer.export_training_step()
    assert calls
    _, *new = run(step, {"X": TOKENS, "label": LABELS, "learning_rate": np.array(0.05, np.float32), **state})
    assert_close(dict(zip(state, new, strict=True)), trainer.fit(TOKENS, LABELS).get_state())


def test_a_frozen_matrix_is_multiplied_once_in_each_direction(chunked):
    chunked()
    step, _ = forward_backward(language_model("plain"), "next_token", weights_to_train="inner").export_training_step()
    (scan,) = (node for node in step.graph.node if node.op_type == "Scan")
    (body,) = (attribute.g for attribute in scan.attribute if attribute.name == "body")
    assert sum(node.op_type in ("Gemm", "MatMul") for node in body.node) == 2


@pytest.mark.parametrize("trained", [["inner"], ["inner", "w"]], ids=["frozen", "whole"])
def test_a_module_has_torchs_first_and_second_derivatives(chunked, trained):
    calls, model = chunked(), language_model("capped")
    module = ob.OnnxModule(model, trained, loss="next_token")
    w = {name: torch.tensor(value, requires_grad=True) for name, value in ob.trainable_weights(model).items()}

    def derivatives(loss, parameters):
        first = torch.autograd.grad(loss, parameters, create_graph=True)
        return loss, *first, *torch.autograd.grad(sum((g * g).sum() for g in first), parameters)

    X, y = torch.tensor(TOKENS), torch.tensor(LABELS)
    logits = ((w["table"][X] @ w["inner"]).tanh() @ w["w"] / 2).tanh() * 2
    expected = derivatives(functional.cross_entropy(logits[:, :-1].mT, y[:, 1:]), [w[name] for name in trained])
    parameters = [p for p in module.parameters() if p.requires_grad]
    torch.testing.assert_close(derivatives(module(X, labels=y)["loss"], parameters), expected, atol=1e-5, rtol=1e-4)
    assert calls
    for wrong in (y + CLASSES * (y >= 0), -y.abs() - 1, y.T.contiguous()):
        with pytest.raises(ob.InputError):
            module(X, labels=wrong)
