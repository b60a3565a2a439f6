"""The real CUDA provider on a driver that computes nothing: where nodes run, and what is copied and allocated."""

import gc

import numpy as np
import pytest
import torch

from benchmarks import networks
from ortbridge import Model, OnnxModule, ProviderError, trainable_weights
from ortbridge._runtime.binding import Binding
from tests.models import parse, randn

from .cuda_stand_in import counting, current_device, totals
from .support import float_kernels_on_cpu, minilm, mlp, resnet18, tokens, trainer


@pytest.fixture(autouse=True)
def _unverified(monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_VERIFY", "0")


def step(module, *inputs):
    module(*map(torch.tensor, inputs)).sum().backward()


def fit_case(name, folder):
    if name in ("mlp", "frozen"):
        return mlp(256), randn(8, 4), randn(8)
    if name == "resnet18":
        return resnet18(folder), randn(4, 3, 32, 32), randn(4, 10)
    model = Model(minilm()).with_lora(rank=8) if name == "lora" else minilm()
    return model, tokens(4, 6), randn(4, 6, 384)


@pytest.mark.parametrize("name", ["mlp", "frozen", "resnet18", "minilm", "lora"])
def test_a_fit_stays_on_the_device(name, tmp_path, sessions, monkeypatch):
    (model, X, y), seen, run = fit_case(name, tmp_path), [], Binding.run

    def note():
        seen.append([totals().uploaded_bytes, totals().downloaded_bytes, totals().products])

    def counted(*arguments, **options):
        note()
        run(*arguments, **options)
        note()

    monkeypatch.setattr(Binding, "run", counted)
    weights = ["W1"] if name == "frozen" else None  # the loop over steps then reads large constants
    fitted = trainer(model, "cuda", max_iter=3, batch_size=len(y) // 2, weights_to_train=weights).fit(X, y)
    assert sessions
    assert not [kernel for session in sessions for kernel in float_kernels_on_cpu(session)]
    # In calls and between them, across epochs too, losses come down. Row numbers and the rate go up, and a table
    # with which the runtime's Split and Concat part and join the buffer of the small weights.
    uploaded, downloaded, products = np.diff(seen, axis=0).max(axis=0)
    assert products
    assert downloaded < 1024
    assert uploaded < 4096 + sum(array.nbytes for array in fitted.get_state().values()) / 50


def test_predict_uploads_the_weights_once():
    fitted = trainer(mlp(512), "cuda").fit(randn(4, 4), randn(4))
    X, weights = randn(5000, 4), sum(array.nbytes for array in trainable_weights(mlp(512)).values())
    with counting() as added:
        fitted.predict(X)
    assert added.downloads > 4
    assert added.uploaded_bytes < 1.1 * (weights + X.nbytes)


def test_resnet18_has_no_unequal_pads_and_no_huge_kernels(tmp_path, sessions):
    module = OnnxModule(resnet18(tmp_path, width=8), providers="cuda")
    for rows in (1, 2, 3):  # the last takes the graph for any size
        step(module, randn(rows, 3, 32, 32))
    assert [float_kernels_on_cpu(session) for session in sessions] == [[]] * 6
    convolutions = [sum(k.op_type == "Conv" for k in session.placement()) for session in sessions[:2]]
    assert convolutions[1] < convolutions[0]


def test_an_average_pool_stays_on_the_device(sessions):
    pool = "AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>"
    module = OnnxModule(parse(f"g (float[1, 2, 8, 8] X) => (Y) {{ Y = {pool}(X) }}"), providers="cuda")
    module(torch.ones(1, 2, 8, 8, requires_grad=True)).sum().backward()
    assert [float_kernels_on_cpu(session) for session in sessions] == [[], []]


def test_minilm_at_any_length_shares_an_arena_and_waits_for_no_size(sessions):
    gc.collect()
    start, module, held = totals().allocated_bytes, OnnxModule(minilm(), providers="cuda"), []
    for length in (9, 8, 7):
        step(module, *tokens(2, length).values())
        held.append(totals().allocated_bytes - start)
    assert held[2] < 1.5 * held[0]
    assert [float_kernels_on_cpu(session) for session in sessions] == [[]] * len(sessions)

    inputs = list(map(torch.tensor, tokens(2, 6).values()))
    output = module(*inputs).sum()
    with counting() as added:
        output.backward()
    assert added.downloads <= len(list(module.parameters()))  # the gradients, since torch has no GPU here

    del module, output, sessions[:]
    gc.collect()
    assert totals().allocated_bytes - start < held[0] / 10


def test_an_lstm_runs_forward_in_cudnn(tmp_path):
    networks.export(networks.Tagger(8, 16, 1), torch.ones(2, 50, 8), tmp_path / "lstm.onnx")
    module = OnnxModule(tmp_path / "lstm.onnx", providers="cuda")
    step(module, randn(2, 50, 8))
    with counting() as added:
        step(module, randn(2, 50, 8))
    assert added.recurrent_calls == 1
    assert added.launches + added.products + added.cudnn_calls < 15 * 50


def test_the_threads_device_is_left_as_it_was():
    step(OnnxModule(mlp(), providers="cuda:1"), randn(2, 4))
    trainer(mlp(), "cuda:1").fit(randn(4, 4), randn(4)).predict(randn(2, 4))
    gc.collect()
    assert current_device() == 0


def test_a_device_that_is_not_there():
    with pytest.raises(ProviderError, match="cuda:2"):
        step(OnnxModule(mlp(), providers="cuda:2"), randn(2, 4))


def test_torchs_determinism_is_followed(sessions):
    module = OnnxModule(parse("g (int64[4] X) => (Y) { Y = Gather(table, X) }", table=randn(3, 5)), providers="cuda")
    for deterministic in (False, True):
        with torch.backends.cudnn.flags(deterministic=deterministic):
            step(module, np.array([0, 2, 2, 1]))
        assert any(kernel.op_type == "Round" for kernel in sessions[-1].placement()) == deterministic
        assert float_kernels_on_cpu(sessions[-1]) == []
        assert sessions[-1].own.get_session_options().use_deterministic_compute == deterministic


def test_memory_comes_back_after_it_ran_out():
    text = (
        "g (float[1] X, int64[1] A, int64[1] B) => (Y) { a = Expand(X, A)  s = Slice(a, zero, one)  Y = Expand(s, B) }"
    )
    module = OnnxModule(parse(text, zero=[0], one=[1]), providers="cuda")
    module(torch.ones(1), torch.tensor([1]), torch.tensor([1]))
    start = totals().allocated_bytes
    with pytest.raises(ProviderError, match="failed on the device"):
        module(torch.ones(1), torch.tensor([2**28]), torch.tensor([2**40]))
    assert totals().allocated_bytes - start < 2**24


def test_a_driver_that_computes_nothing_is_found_out(monkeypatch):
    monkeypatch.delenv("ORTBRIDGE_VERIFY")
    with pytest.raises(ProviderError, match=r"first at node 'first' \(Gemm\)"):
        step(OnnxModule(mlp(), providers="cuda"), randn(2, 4))
    with pytest.raises(ProviderError, match="and the CPU disagree"):
        trainer(mlp(9), "cuda").fit(randn(4, 4), randn(4))
