"""Adapters as files: ONNX Runtime's `.onnx_adapter`, and peft's folder."""

from __future__ import annotations

import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from ..._model.protos import printable
from ..._model.saving import replacing
from ..._runtime.installation import ort
from ...errors import ModelError, ProviderError
from .branches import A, Adapter, Attachment, B
from .layers import EMBEDDING

RUNTIME_SUFFIX = ".onnx_adapter"

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_PEFT_EMBEDDING = {A: ".lora_embedding_A", B: ".lora_embedding_B"}
_PEFT_TYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}
# With any of these, peft computes something other than x·W + scale · x·A·B on the unchanged base.
_PEFT_VARIANTS = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "target_parameters",
)
# Most other starts take the adapter's first values out of the base's weights.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_PEFT_BASE = ".base_layer.weight"  # peft saves the frozen table of an adapted embedding


def _runtime_tensors(adapters: Sequence[Attachment]) -> dict[str, np.ndarray]:
    """The format has no place for a scale, so that goes into B."""
    tensors: dict[str, np.ndarray] = {}
    for adapter, *_ in adapters:
        with np.errstate(over="ignore"):
            scaled = (adapter.b.astype(np.float64) * adapter.scale).astype(adapter.b.dtype)
        if not np.isfinite(scaled).all():
            raise ModelError(
                printable(f"the adapter of {adapter.path!r}, times its scale, is not finite in {scaled.dtype}")
            )
        tensors |= {adapter.path + A: np.array(adapter.a, order="C"), adapter.path + B: scaled}
    return tensors


def write_for_runtime(path: Path, adapters: Sequence[Attachment]) -> None:
    file, tensors = _runtime_format()(), _runtime_tensors(adapters)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in tensors.items()}
    file.set_parameters(values)
    with replacing(path) as target, tempfile.TemporaryDirectory() as folder:
        file.export_adapter(str(draft := Path(folder) / "adapter"))
        target.write(draft.read_bytes())


def write_for_peft(folder: Path, adapters: Sequence[Attachment]) -> None:
    tensors = {}
    for adapter, layer, _ in adapters:
        for ending, array in ((A, adapter.a), (B, adapter.b)):
            key = _PEFT_PREFIX + adapter.path + (_PEFT_EMBEDDING[ending] if layer.kind == EMBEDDING else ending)
            tensors[key] = np.ascontiguousarray(array.T if array.ndim == 2 else array)
    ranks = {adapter.path: adapter.rank for adapter, *_ in adapters}
    alphas = {adapter.path: _tidy(adapter.scale * adapter.rank) for adapter, *_ in adapters}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": max(adapter.dropout for adapter, *_ in adapters),
        "target_modules": list(ranks),
        "rank_pattern": {f"^{re.escape(path)}": own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {f"^{re.escape(path)}": own for path, own in alphas.items() if own != alpha},
        "bias": "none",
        "inference_mode": True,
    }
    folder.mkdir(exist_ok=True)
    with replacing(folder / _CONFIG) as settings, replacing(folder / _TENSORS) as data:
        settings.write(json.dumps(config, indent=2).encode())
        data.write(safetensors.numpy.save(tensors, metadata={"format": "pt"}))


def _tidy(number: float) -> float:
    number = float(f"{number:.6g}")
    return int(number) if number.is_integer() else number


def is_for_runtime(path: Path) -> bool:
    """Whether a path that exists is not peft's folder, nor one of its files."""
    return not path.is_dir() and path.name not in (_CONFIG, _TENSORS)


def read_adapters(path: Path) -> list[Adapter]:
    if not path.exists():
        raise _fault(path, "does not exist")
    if path.name in (_CONFIG, _TENSORS):
        path = path.parent
    try:
        adapters = _read_peft(path) if path.is_dir() else _paired(path, _read_runtime(path))
    except OSError as error:
        raise _fault(path, f"cannot be read: {error}") from error
    if not adapters:
        raise _fault(path, "holds no tensors")
    return adapters


def _fault(path: Path, cause: str) -> ModelError:
    return ModelError(printable(f"the adapter {str(path)!r} {cause}"))


def _runtime_format() -> Any:
    if not hasattr(ort, "AdapterFormat"):
        raise ProviderError(f"ONNX Runtime {ort.__version__} has no {RUNTIME_SUFFIX} format; use a peft folder")
    return ort.AdapterFormat


def _read_runtime(path: Path) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        head = file.read(32)
    if head.startswith(b"version https://git-lfs"):
        raise _fault(path, "is a Git LFS pointer; fetch the real file with `git lfs pull`")
    if head[4:8] != b"TORT":
        raise _fault(path, f"is neither an {RUNTIME_SUFFIX} file nor a peft folder" if head else "is empty")
    read = _runtime_format().read_adapter
    try:
        adapter = read(str(path))  # it owns the values' memory, and in older runtimes they do not keep it alive
        return {name: value.numpy().copy() for name, value in adapter.get_parameters().items()}
    except Exception as error:  # the runtime's errors have no base class of their own
        raise _fault(path, "is truncated or damaged") from error


def _paired(path: Path, tensors: Mapping[str, np.ndarray]) -> list[Adapter]:
    if others := [name for name in tensors if not name.endswith((A, B))]:
        raise _fault(path, f"holds {others[0]!r}, which is no LoRA factor; set such tensors with with_weights")
    adapters = []
    for layer in dict.fromkeys(name[: -len(A)] for name in tensors):
        if layer + A not in tensors or layer + B not in tensors:
            raise _fault(path, f"has only one of the two factors of {layer!r}")
        a, b = tensors[layer + A], tensors[layer + B]
        if a.ndim < 2 or a.ndim != b.ndim or not a.size or "float" not in a.dtype.name or "float" not in b.dtype.name:
            raise _fault(path, f"has factors for {layer!r} that are not two float matrices or kernels")
        adapters.append(Adapter(layer, a, b))
    return adapters


def _read_peft(folder: Path) -> list[Adapter]:
    for name in (_CONFIG, _TENSORS):
        if not (folder / name).is_file():
            is_pickle = name == _TENSORS and (folder / "adapter_model.bin").exists()
            raise _fault(folder, f"has no {name}" + "; save it again with safe_serialization=True" * is_pickle)
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        variant = next((key for key in _PEFT_VARIANTS if config.get(key)), None)
    except (AttributeError, RecursionError, ValueError) as error:
        raise _fault(folder, f"has a damaged {_CONFIG}: {error}") from error
    if config.get("peft_type", "LORA") != "LORA" or variant:
        raise _fault(folder, f"is not plain LoRA: it has {variant or 'peft_type'}={config[variant or 'peft_type']!r}")
    if (start := config.get("init_lora_weights") or False) not in _STARTS_THAT_KEEP_THE_BASE:
        raise _fault(folder, f"was made with init_lora_weights={start!r}, which may change the base model too")
    tensors = _peft_tensors(folder)
    bases = {name.removesuffix(_PEFT_BASE): tensors.pop(name) for name in list(tensors) if name.endswith(_PEFT_BASE)}
    adapters = [replace(adapter, base=bases.get(adapter.path)) for adapter in _paired(folder, tensors)]
    try:
        return [_configured(adapter, config) for adapter in adapters]
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise _fault(folder, f"has a damaged {_CONFIG}: {error!r}") from error


def _peft_tensors(folder: Path) -> dict[str, np.ndarray]:
    try:
        entries = safetensors.deserialize((folder / _TENSORS).read_bytes())
    except safetensors.SafetensorError as error:
        raise _fault(folder, f"has a truncated or damaged {_TENSORS}: {error}") from error
    tensors = {}
    for key, entry in sorted(entries, key=lambda item: item[0]):
        if entry["dtype"] not in _PEFT_TYPES:
            raise _fault(folder, f"holds {key!r} as {entry['dtype']}, not as floats")
        for ours, theirs in _PEFT_EMBEDDING.items():
            key = key.replace(theirs, ours)
        array = np.frombuffer(entry["data"], _PEFT_TYPES[entry["dtype"]]).reshape(entry["shape"])
        tensors[key.removeprefix(_PEFT_PREFIX)] = array.T if array.ndim == 2 and key.endswith((A, B)) else array
    return tensors


def _configured(adapter: Adapter, config: Mapping[str, Any]) -> Adapter:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", adapter.path))
    alpha, dropout = float(next(alphas, config["lora_alpha"])), float(config.get("lora_dropout") or 0)
    if not math.isfinite(alpha) or not 0 <= dropout < 1:
        raise ValueError(f"lora_alpha is {alpha} and lora_dropout is {dropout}")
    scale = alpha / (math.sqrt(adapter.rank) if config.get("use_rslora") else adapter.rank)
    return replace(adapter, scale=scale, dropout=dropout)
