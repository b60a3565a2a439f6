"""Whole models, the trainers and the ways to choose a device, against the CPU."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
import torch
from sklearn.base import clone
from torch.testing import assert_close

from benchmarks.agreement import difference
from benchmarks.networks import perturb
from ortbridge import LearningRateSGD, OnnxModule, ProviderError, TorchOrtFactory, _cli, trainable_weights
from ortbridge._runtime import providers
from ortbridge._runtime.plugins import ep_devices
from ortbridge._runtime.target import OPENVINO_PROVIDER, make_target
from tests.architectures.networks import ARCHITECTURES, export
from tests.architectures.test_torch_exports import outcome
from tests.models import parse, randn

from . import DEVICE
from .support import float_kernels_on_cpu, minilm, mlp, resnet18, tokens, trainer

webgpu_only = pytest.mark.skipif(DEVICE != "webgpu", reason="about WebGPU")


def provider():
    return next(iter(make_target(DEVICE).providers))


def assert_gradients_match(model, *inputs):
    distance, where = difference(*(outcome(OnnxModule(model, providers=d), *inputs) for d in (DEVICE, "cpu")))
    assert distance < 2e-3, where


def test_minilm():
    assert_gradients_match(minilm(), *map(torch.tensor, tokens(2, 4).values()))


def test_resnet18(tmp_path):
    assert_gradients_match(resnet18(tmp_path), torch.tensor(randn(2, 3, 32, 32)))


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "resnet18"])
def test_architectures(name, tmp_path, request):
    if name == "bilstm" and provider() == OPENVINO_PROVIDER:
        request.applymarker(pytest.mark.xfail(raises=ProviderError, reason="it cannot load the loop over steps"))
    torch.manual_seed(0)
    make, sample = ARCHITECTURES[name]
    path = export(perturb(make()).eval(), sample(2), tmp_path / "model.onnx", "torchscript", fold=False)
    assert_gradients_match(path, sample(3))


def test_the_function_at_any_size_and_from_threads():
    found, expected = (TorchOrtFactory(mlp(), providers=device).create_class() for device in (DEVICE, "cpu"))

    def compare(rows):
        stored = trainable_weights(mlp())
        tensors = [torch.tensor(a, requires_grad=True) for a in (randn(rows, 4), *map(stored.get, found.weight_names))]
        assert_close(
            *(torch.autograd.grad(f.apply(*tensors).sum(), tensors) for f in (found, expected)), atol=1e-4, rtol=1e-3
        )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(compare, [1, 2, 3, 4, 5, 2]))


@pytest.mark.parametrize("name", ["mlp", "resnet"])
def test_a_fit_matches_the_cpu(name, tmp_path, sessions):
    model, X, y = mlp(), randn(7, 4), randn(7)
    if name == "resnet":
        model, X, y = resnet18(tmp_path, width=8), randn(4, 3, 32, 32), randn(4, 10)
    rate = LearningRateSGD(1e-3) if name == "resnet" else None
    found, expected = (trainer(model, device, rate).fit(X, y) for device in (DEVICE, "cpu"))
    assert expected.train_losses_[1] < expected.train_losses_[0]
    np.testing.assert_allclose(found.train_losses_, expected.train_losses_, rtol=1e-4)
    np.testing.assert_allclose(found.predict(X), expected.predict(X), atol=1e-3)
    assert sessions
    assert not any(session.is_unverified for session in sessions)


def test_a_fit_of_minilm_matches_the_cpu(sessions):
    X, y, start = tokens(4, 6), randn(4, 6, 384), trainable_weights(minilm())
    found, expected = (trainer(minilm(), device, LearningRateSGD(1e-4)).fit(X, y) for device in (DEVICE, "cpu"))
    assert expected.train_losses_[1] < expected.train_losses_[0]
    np.testing.assert_allclose(found.train_losses_, expected.train_losses_, rtol=1e-4)
    np.testing.assert_allclose(found.predict(X), expected.predict(X), atol=1e-3)
    weights = found.get_state()
    for name, wanted in expected.get_state().items():
        change, rounding = np.abs(wanted - start[name]).max(), 4 * np.spacing(np.abs(wanted).max())
        assert np.abs(weights[name] - wanted).max() <= 2e-3 * change + rounding, name
    assert sessions
    assert not any(session.is_unverified for session in sessions)


@webgpu_only
def test_a_fit_keeps_its_state_on_the_device(sessions):
    fitted = trainer(mlp(9), DEVICE, max_iter=1).fit(randn(8, 4), randn(8))
    (step,) = sessions
    weights = [f"in:{position}" for position in range(len(fitted.get_state()))]
    homes = dict(zip(step.feed_names, step.own.get_input_memory_infos(), strict=True))
    assert {homes[name].name for name in weights} == {"WebGPU_Buf"}
    # Adam's bias correction is a few numbers in float64, which WebGPU lacks.
    assert not [name for name in float_kernels_on_cpu(step) if name.startswith(("first", "middle", "last", "Scan"))]


@pytest.mark.parametrize("use", ["module", "trainer"])
def test_a_wrong_kernel_is_named_at_every_call(use, monkeypatch):
    def five_percent_off(node):
        is_new = node.origin and node.origin[::2] == ("middle", "backward") and node.attrs.get("alpha", 1) == 1
        return node.copy(node.inputs, {**node.attrs, "alpha": 1.05}).outputs if is_new else None

    table = providers._RESTATEMENTS.get(provider(), {})
    monkeypatch.setitem(providers._RESTATEMENTS, provider(), table | {"Gemm": five_percent_off})
    module = OnnxModule(mlp(), providers=DEVICE)

    def call():
        if use == "module":
            return module(torch.tensor(randn(3, 4))).sum().backward()
        return trainer(mlp(10), DEVICE).fit(randn(4, 4), randn(4))

    for _ in range(2):
        with pytest.raises(
            ProviderError, match=r"CPU disagree, first at the backward pass of node 'middle' \(MatMul\)"
        ):
            call()
    monkeypatch.setenv("ORTBRIDGE_VERIFY", "0")
    call()


@webgpu_only
def test_a_missing_kernel_is_the_providers_fault(monkeypatch):
    monkeypatch.setitem(providers._RESTATEMENTS, provider(), {})
    module = OnnxModule(parse("g (float[1, 1, 4] X) => (Y) { Y = MaxPool<kernel_shape=[2]>(X) }"), providers=DEVICE)
    with pytest.raises(ProviderError, match=r"though the CPU can: .*Indices"):
        module(torch.ones(1, 1, 4, requires_grad=True))


@webgpu_only
def test_a_device_is_chosen_by_handle_or_in_the_options(sessions):
    (handle,), x = ep_devices(provider()), torch.tensor(randn(2, 4))
    options = ort.SessionOptions()
    options.add_provider_for_devices([handle], {})
    by_handle = OnnxModule(mlp(), providers=[handle, "CPUExecutionProvider"])
    for module in (by_handle, pickle.loads(pickle.dumps(by_handle)), OnnxModule(mlp(), sess_options=options)):
        assert_close(module(x), OnnxModule(mlp())(x))
        assert sessions.pop().own.get_providers()[0] == provider()
    sessions.clear()
    clone(trainer(mlp(11), handle)).fit(randn(4, 4), randn(4))
    assert sessions[0].own.get_providers()[0] == provider()
    with pytest.raises(ProviderError, match="chosen its providers already"):
        OnnxModule(mlp(), providers="cpu", sess_options=options)


@webgpu_only
def test_inspect_says_where_nodes_run(tmp_path, capsys):
    path = tmp_path / "model.onnx"
    model = parse("g (float[2, 2] X) => (float Y) { [square] a = MatMul(X, W) [det] Y = Det(a) }", W=randn(2, 2))
    path.write_bytes(model.SerializeToString())
    assert _cli.main(["inspect", str(path), "--device", DEVICE, "--json"]) == 0
    kernels = json.loads(capsys.readouterr().out)["placement"]["kernels"]
    forward = {kernel["node"]: kernel["provider"] for kernel in kernels if kernel["pass"] == "forward"}
    assert (forward["square"], forward["det"]) == (provider(), "CPUExecutionProvider")
