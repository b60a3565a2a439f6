import numpy as np
import onnx
import torch

from benchmarks import networks
from ortbridge import LearningRateAdam, OrtGradientForwardBackwardOptimizer
from ortbridge._runtime.target import CPU_PROVIDER
from tests.models import parse, randn


def mlp(width=8):
    """Trainers of equal small models share their sessions, so a test that looks at those takes a width of its own."""
    text = """g (float[N, 4] X) => (float[N, 1] Y) {
        [first] a = Gemm(X, W1, b1)  [bend] h = Tanh(a)  [middle] c = MatMul(h, W2)  [kink] r = Relu(c)
        [last] Y = MatMul(r, W3)
    }"""
    return parse(text, W1=randn(4, width) / 2, b1=randn(width), W2=randn(width, width) / 3, W3=randn(width, 1) / 3)


def resnet18(folder, width=64):
    torch.manual_seed(0)
    networks.export(networks.perturb(networks.resnet18(width, 10)).eval(), torch.randn(1, 3, 32, 32), folder / "r.onnx")
    return onnx.load(folder / "r.onnx")


def minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(rows, length):
    """MiniLM's inputs, with one padded position."""
    ids, mask = np.random.default_rng(0).integers(1000, 1020, (rows, length)), np.ones((rows, length), np.int64)
    mask[0, -1] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def trainer(model, device, rate=None, **settings):
    defaults = {"learning_rate": rate or LearningRateAdam(1e-3), "max_iter": 2, "batch_size": 2, "random_state": 0}
    return OrtGradientForwardBackwardOptimizer(model, device=device, **defaults | settings)


def float_kernels_on_cpu(session):
    """The names of those that compute floats."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(session.model_bytes))
    graphs = [model.graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    types = {v.name: v.type.tensor_type.elem_type for graph in graphs for v in (*graph.value_info, *graph.output)}
    exact = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL)
    counting = {node.name for graph in graphs for node in graph.node if types.get(node.output[0]) in exact}
    return [k.name for k in session.placement() if k.provider == CPU_PROVIDER and k.name not in counting]
