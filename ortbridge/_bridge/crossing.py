"""Torch tensors into a session and out of it, without copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from onnx import TensorProto
from torch.utils.dlpack import from_dlpack, to_dlpack

from .._compile.plan import load
from .._ir.graph import Graph, Value
from .._ir.types import BOOL, UNDEFINED
from .._runtime.native import CapsuleRunner, passes_bool_as_bytes
from .._runtime.target import Device, Target
from ..errors import OrtBridgeError
from .openmp import is_worth_releasing, release_idle_threads

TORCH_DTYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
}

# Skips the protocol checks of the public function; we only ever pass capsules.
_from_capsule = getattr(torch._C, "_from_dlpack", from_dlpack)


def can_cross(value: Value) -> bool:
    return value.is_tensor and (value.dtype in TORCH_DTYPES or value.dtype == UNDEFINED)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A copy that torch owns."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view where the tensor is on the CPU."""
    tensor = tensor.detach().cpu().resolve_neg()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The runtime knows neither strides, nor torch's lazy negation, nor its zeros that have no memory."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg().contiguous()


class Runner:
    """A graph, tuned and loaded, as a function of torch tensors on one device."""

    def __init__(self, graph: Graph, target: Target, device: torch.device) -> None:
        bools_in, bools_out = (
            [position for position, value in enumerate(values) if value.dtype == BOOL and passes_bool_as_bytes()]
            for values in (graph.inputs, graph.outputs)
        )
        self._bools_in, self._bools_out = bools_in, bools_out
        self._gpu = device if device.type == "cuda" else None
        self._runner = CapsuleRunner(load(graph, target), Device.parse(device), _from_capsule, bools_in)
        self._wants_the_cores = target.is_plain_cpu and is_worth_releasing(graph, self._runner.session.threads)

    def bind(self, tensors: Sequence[torch.Tensor]) -> Any:
        if self._bools_in:
            tensors = list(tensors)
            for position in self._bools_in:
                if tensors[position].dtype != torch.bool:
                    raise TypeError("not a bool tensor")
                tensors[position] = tensors[position].view(torch.uint8)
        tensors = [t if t.is_contiguous() and not (t.is_neg() or t._is_zerotensor()) else _plain(t) for t in tensors]
        try:
            return self._runner.bind(list(map(to_dlpack, tensors)))
        except RuntimeError:
            if any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
                raise OrtBridgeError(
                    "gradients batched by vectorize=True or is_grads_batched=True cannot enter an ONNX model; "
                    "leave that option off, or use torch.func.jacrev"
                ) from None
            # Older runtimes also mind the strides that torch ignores, those of axes of size 0 or 1.
            return self._runner.bind([to_dlpack(t.new_empty(t.shape).copy_(t.detach())) for t in tensors])

    def run(self, feeds: Any) -> list[torch.Tensor]:
        if self._gpu is not None:
            # The runtime works on a stream of its own, and waits for that before it returns. Any of torch's streams
            # may still be reading an earlier output whose memory is about to be reused: record_stream ignores those.
            torch.cuda.synchronize(self._gpu)
        if self._wants_the_cores:
            release_idle_threads()
        results = self._runner.run(feeds)
        for position in self._bools_out:
            results[position] = results[position].view(torch.bool)
        return results
