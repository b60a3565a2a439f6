"""Whether an adapter means the same to peft as it does in this file."""

from __future__ import annotations

import re
import warnings

import ml_dtypes
import numpy as np

from ..._model.aliases import layer_path
from ..._model.protos import printable
from ...errors import ModelError
from .branches import Attachment
from .layers import LINEAR, Layers

# An exporter numbers the later calls of one module.
_CALL_NUMBER = re.compile(r"_\d+(?=\.|$)")


def check_against_peft(layers: Layers, placed: Attachment) -> None:
    adapter, layer, columns = placed
    paths = list(filter(None, (layer_path(site.node.proto) for site in layer.sites)))
    if len(modules := list({_CALL_NUMBER.sub("", path): path for path in paths}.values())) > 1:
        raise ModelError(
            printable(f"the layers {modules[0]!r} and {modules[1]!r} share a weight, and so one adapter, ")
            + "where peft gives each its own; keep that adapter as .onnx_adapter or in the model"
        )
    if adapter.base is None:
        return
    site = layer.sites[0]
    if site.grid is not None:
        message = f"the adapter brings a weight for {adapter.path!r}, which is left out, since the model's is quantised"
        warnings.warn(printable(message), stacklevel=4)
        return
    own = layers.draft.read(layers.graph.tensors[site.weight])
    own = (own.T if site.is_transposed else own)[..., slice(None) if columns is None else list(columns)]
    if not _equal_but_for_rounding(own.T if layer.kind == LINEAR else own, adapter.base):
        raise ModelError(
            printable(f"the adapter was made on another weight for {adapter.path!r}, which it holds as ")
            + "base_layer.weight; set that with with_weights first"
        )


def _equal_but_for_rounding(one: np.ndarray, other: np.ndarray) -> bool:
    limits = max((ml_dtypes.finfo(array.dtype) for array in (one, other)), key=lambda found: float(found.eps))
    least = float(np.finfo(np.float16).smallest_subnormal)
    rows = zip(np.array_split(one, 64), np.array_split(other, 64), strict=True)  # a table may be large
    return one.shape == other.shape and all(
        np.allclose(a.astype(np.float32), b.astype(np.float32), float(limits.eps), least) for a, b in rows
    )
