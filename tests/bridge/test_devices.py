import onnxruntime as ort
import pytest
import torch
from torch.testing import assert_close

from ortbridge import InputError, OnnxModule, ProviderError, TorchOrtFactory
from ortbridge._bridge.settings import Settings
from ortbridge._runtime import installation
from ortbridge._runtime.target import CUDA_PROVIDER, Device, make_target

from .test_function import assert_matches, function_of, gradients, mlp, mlp_arguments, torch_mlp

HAS_PROVIDER = CUDA_PROVIDER in ort.get_available_providers()
needs_gpu = pytest.mark.skipif(not (HAS_PROVIDER and torch.cuda.is_available()), reason="needs a GPU")
without_provider = pytest.mark.skipif(HAS_PROVIDER, reason="needs a runtime without CUDA")


@without_provider
@pytest.mark.parametrize("providers", ["cuda", "cuda:1", torch.device("cuda"), [CUDA_PROVIDER, "CPUExecutionProvider"]])
@pytest.mark.parametrize("make", [OnnxModule, TorchOrtFactory])
def test_missing_cuda_is_an_error(make, providers):
    with pytest.raises(ProviderError, match="pip install onnxruntime-gpu"):
        make(mlp(), providers=providers)


@without_provider
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_an_error(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER, "CPUExecutionProvider"])
    monkeypatch.setattr(ort, "preload_dlls", lambda: None, raising=False)
    with pytest.raises(ProviderError, match=CUDA_PROVIDER):
        OnnxModule(mlp(), providers="cuda")(torch.ones(1, 3))


@without_provider
def test_a_mixed_installation_is_named(monkeypatch):
    monkeypatch.setattr(installation, "installed_runtimes", lambda: {"onnxruntime": "1", "onnxruntime-gpu": "2"})
    with pytest.raises(ProviderError, match="mixed installation: onnxruntime 1 and onnxruntime-gpu 2"):
        OnnxModule(mlp(), providers="cuda")


def test_cuda_options_follow_torch(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER, "CPUExecutionProvider"])
    second = torch.device("cuda", 1)
    options = {"device_id": 1, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    assert Settings().target(second).providers == {CUDA_PROVIDER: options}
    with torch.backends.cudnn.flags(benchmark=True):
        assert Settings().target(second).providers[CUDA_PROVIDER]["cudnn_conv_algo_search"] == "EXHAUSTIVE"
    with torch.backends.cudnn.flags(deterministic=True):
        assert Settings().target(second).deterministic
    assert Settings("cuda", device_index=2).target(torch.device("cpu")).device == Device("cuda", 2)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        assert Settings().target(second).providers[CUDA_PROVIDER]["use_tf32"] == 1
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert Settings().target(second).providers[CUDA_PROVIDER]["use_tf32"] == 0
    finally:
        torch.set_float32_matmul_precision(before)
    with pytest.raises(InputError, match="tensors are on cuda:1"):
        Settings("cpu").target(second)


@pytest.mark.parametrize("key", ["enable_cuda_graph", "trt_cuda_graph_enable", "enableGraphCapture"])
def test_graph_capture_is_refused(monkeypatch, key):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER])
    for on in (1, "1", True):
        with pytest.raises(ProviderError, match=f"{key} .* stale"):
            OnnxModule(mlp(), providers=[(CUDA_PROVIDER, {key: on})])
    assert make_target("cuda", {key: 0}).providers[CUDA_PROVIDER][key] == 0


def test_a_run_must_wait_for_the_device(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER, "CPUExecutionProvider"])
    options = ort.RunOptions()
    assert make_target("cuda", run_options=options).run_options is options
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    assert make_target("cpu", run_options=options).run_options is options
    with pytest.raises(ProviderError, match="before the device has written"):
        TorchOrtFactory(mlp(), providers="cuda", run_options=options)


def test_a_provider_list_is_passed_through():
    function = function_of(mlp(), providers=["CPUExecutionProvider"], provider_options=[{}])
    assert_matches(function, torch_mlp, mlp_arguments())


def on_gpu(tensors):
    return [tensor.detach().cuda().requires_grad_() for tensor in tensors]


@needs_gpu
def test_cuda_gradients():
    function = function_of(mlp())
    for rows in (5, 1, 0, 3):
        assert_matches(function, torch_mlp, on_gpu(mlp_arguments(rows)))
    assert_matches(function_of(mlp(), providers="cuda"), torch_mlp, mlp_arguments())


@needs_gpu
def test_a_module_moves_between_devices():
    module, x = OnnxModule(mlp()), mlp_arguments()[0]
    expected = module(x)
    y = module.to("cuda")(x.cuda())
    assert y.is_cuda
    assert_close(y.cpu(), expected)
    assert module.to_onnx() == mlp()
    with pytest.raises(InputError, match="is on cuda"):
        module(x)


@needs_gpu
def test_work_is_ordered_with_the_current_stream():
    function, (x, *weights) = function_of(mlp()), on_gpu(mlp_arguments())
    function(x, *weights)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late = x * 2
        found = gradients(function(late, *weights), weights)
    torch.cuda.synchronize()
    assert_close(found, gradients(torch_mlp(x * 2, *weights), weights))
