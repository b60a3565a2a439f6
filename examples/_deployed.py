"""A saved file as whoever deploys it sees it: through ONNX's checker and plain ONNX Runtime."""

import onnx
import onnxruntime
import torch


def run_file(path, **inputs):
    """The first output, once the file has passed the full checker."""
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0])
