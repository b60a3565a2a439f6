"""A matrix that a file also stores transposed is held once, and nothing else shows that."""

import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from ortbridge import Model, OnnxModule, OrtGradientForwardBackwardOptimizer
from ortbridge._runtime import session
from tests.models import parse, randn

WORDS, WIDTH = 8192, 32
TABLE = randn(WORDS, WIDTH) / 4
TOKENS = torch.tensor(np.random.default_rng(0).integers(WORDS, size=(2, 300)))


def tied(head=TABLE.T):
    body = "e = Gather(table, tokens) h = MatMul(e, inner) logits = MatMul(h, head)"
    text = f"g (int64[B,T] tokens) => (float[B,T,{WORDS}] logits) {{ {body} }}"
    return parse(text, head=head, table=TABLE, inner=randn(WIDTH, WIDTH) / 4)


def are_shared(model):
    return np.shares_memory(*(array for _, array in model._source.bulk()[:2]))


def test_the_file_and_the_weights_come_back_as_they_were(tmp_path):
    model = Model(proto := tied())
    assert are_shared(model)
    model.save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == model.to_proto() == proto
    assert all(weight.flags.c_contiguous for weight in model.weights.values())


@pytest.mark.parametrize("has_side_file", [False, True])
def test_saving_makes_no_whole_copy_of_the_transpose(has_side_file, tmp_path, monkeypatch):
    monkeypatch.setattr("ortbridge._model.streaming._BYTES_AT_ONCE", TABLE.nbytes // 10)
    onnx.save(tied(), tmp_path / "in.onnx", save_as_external_data=has_side_file)
    model = Model(tmp_path / "in.onnx")
    tracemalloc.start()
    model.save(tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < TABLE.nbytes / 2
    np.testing.assert_array_equal(Model(tmp_path / "out.onnx").weights["head"], TABLE.T)


@pytest.mark.parametrize(("stored", "other"), [(1.0, 1.0000001), (0.0, -0.0)])
def test_one_other_bit_keeps_them_apart(stored, other):
    proto = tied()
    for tensor, last in zip(proto.graph.initializer, (other, stored), strict=False):
        tensor.raw_data = tensor.raw_data[:-4] + np.float32(last).tobytes()
    assert not are_shared(Model(proto))


@pytest.mark.parametrize("trained", [["inner"], ["table"], ["head"], ["table", "head"]])
def test_each_trains_as_a_weight_of_its_own(trained):
    model = Model(tied())
    module, weights = OnnxModule(model, trained, loss="next_token"), model.weights
    twins = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    logits = twins["table"][TOKENS[:, :20]] @ twins["inner"] @ twins["head"]
    functional.cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:20].flatten()).backward()
    module(TOKENS[:, :20], labels=TOKENS[:, :20])["loss"].backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    for name, array in module.to_model().weights.items():
        np.testing.assert_allclose(array, weights[name] - twins[name].grad.numpy() * (name in trained), atol=1e-6)
    np.testing.assert_array_equal(model.weights["head"], TABLE.T)


@pytest.mark.parametrize("with_loss", [False, True])
def test_sessions_read_one_copy_beside_adapters(with_loss, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_TUNING", "1")
    fed, share = [], session.share
    monkeypatch.setattr(session, "share", lambda array, *rest: fed.append(array) or share(array, *rest))
    module = OnnxModule(Model(tied()).with_lora("inner"), loss="next_token")
    logits = torch.tensor(TABLE[TOKENS] @ (randn(WIDTH, WIDTH) / 4) @ TABLE.T)
    if with_loss:
        expected = functional.cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten())
        torch.testing.assert_close(module(TOKENS, labels=TOKENS)["loss"], expected)
    else:
        torch.testing.assert_close(module(TOKENS), logits)
    assert len({id(array) for array in fed if array.size == TABLE.size}) == 1


def test_edits_pickles_and_checkpoints_keep_the_values(tmp_path):
    model, step = Model(tied()), randn(2, WORDS)
    adapted = model.with_lora("head", rank=2).with_weights({"head.lora_B.weight": step})
    merged = adapted.merge_lora().weights
    np.testing.assert_allclose(merged["head"], TABLE.T + adapted.weights["head.lora_A.weight"] @ step, atol=1e-6)
    np.testing.assert_array_equal(merged["table"], TABLE)
    trainer = OrtGradientForwardBackwardOptimizer(model, ["inner"], learning_loss="next_token", max_iter=1)
    trainer.fit(TOKENS[:, :20].numpy(), TOKENS[:, :20].numpy()).save(tmp_path / "checkpoint")
    resumed = OrtGradientForwardBackwardOptimizer.load(tmp_path / "checkpoint").to_model()
    for other in (pickle.loads(pickle.dumps(model)), model.astype("float64"), resumed):
        np.testing.assert_array_equal(Model(other.to_proto()).weights["head"], TABLE.T)
