"""Low-rank adapters (LoRA): adding them, merging them, and taking them to and from files."""

from __future__ import annotations

import fnmatch
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from ..._model.draft import Draft
from ..._model.protos import label, printable, unknown_name
from ..._model.source import Source
from ...errors import InputError, ModelError
from ..heads import generator
from ..restating import opset_of, raise_ir_version, replace_nodes
from ..settling import settled
from .agreement import check_against_peft
from .branches import Adapter, Attachment, attach, detach, factor_shapes
from .files import RUNTIME_SUFFIX, is_for_runtime, read_adapters, write_for_peft, write_for_runtime
from .layers import EMBEDDING, LINEAR, Layer, Layers
from .merging import fold

# From here on, Dropout and Pad take their settings as inputs.
_OPSET_OF_SETTINGS = 12

_Target = tuple[str, Layer, range | None]


def with_lora(source: Source, targets: Any, rank: Any, alpha: Any, dropout: Any, random_state: Any) -> Source:
    if not isinstance(rank, Integral) or isinstance(rank, bool) or int(rank) < 1:
        raise InputError(f"rank must be a whole number of at least 1, not {rank!r}")
    if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) < math.inf):
        raise InputError(f"alpha must be a positive number or None, not {alpha!r}")
    if not (isinstance(dropout, Real) and 0 <= float(dropout) < 1):
        raise InputError(f"dropout must be a number from 0 to below 1, not {dropout!r}")
    rank, random = int(rank), generator(random_state)
    layers, present = _opened(source, needs_settings=bool(dropout))
    adapters = [placed for placed in present if not placed.adapter.is_placeholder]
    taken = {(placed.layer, placed.columns) for placed in adapters}
    for path, layer, columns in _chosen(layers, targets):
        if (layer, columns) in taken:
            raise ModelError(printable(f"the layer {path!r} has an adapter already; call merge_lora() first"))
        # As peft starts them.
        a_shape, b_shape = factor_shapes(layer, columns, rank)
        if layer.kind == EMBEDDING:
            a, b = np.zeros(a_shape), random.standard_normal(b_shape)
        else:
            a, b = random.uniform(-1, 1, a_shape) / math.sqrt(math.prod(a_shape) / rank), np.zeros(b_shape)
        scale = 1.0 if alpha is None else float(alpha) / rank
        adapters.append(Attachment(Adapter(path, a, b, scale, float(dropout)), layer, columns))
    if fused := [p.layer.path for p in adapters if p.adapter.dropout and p.layer.sites[0].writer is None]:
        raise ModelError(
            printable(f"the adapter of {fused[0]!r} joins a fused or grouped weight, so it has no dropout")
        )
    attach(layers.draft, adapters)
    return settled(layers.draft, source)


def merge_lora(source: Source) -> Source:
    layers, adapters = _opened(source)
    fold(layers, _real(adapters, "merge"))
    return settled(layers.draft, source)


def with_adapter(source: Source, path: str | os.PathLike[str]) -> Source:
    loaded = read_adapters(Path(path))
    layers, present = _opened(source, needs_settings=any(adapter.dropout for adapter in loaded))
    known = {name: (name, layer, columns) for name, layer, columns in _all_targets(layers)}
    known |= {placed.adapter.path: (placed.adapter.path, placed.layer, placed.columns) for placed in present}
    adapters: dict[str, Attachment] = {}
    for adapter in loaded:
        name, layer, columns = known[_closest(adapter.path, known)]
        if name in adapters:
            raise ModelError(printable(f"two of the adapter's layers, one being {adapter.path!r}, both fit {name!r}"))
        found, needed = (adapter.a.shape, adapter.b.shape), factor_shapes(layer, columns, adapter.rank)
        if found != needed:
            raise ModelError(
                printable(f"the adapter does not fit the layer {name!r}: its factors have the shapes ")
                + f"{list(found[0])} and {list(found[1])}, but the layer needs {list(needed[0])} and {list(needed[1])}"
            )
        adapters[name] = Attachment(replace(adapter, path=name), layer, columns)
        if not is_for_runtime(Path(path)):
            check_against_peft(layers, adapters[name])
    attach(layers.draft, adapters.values())
    return settled(layers.draft, source)


def save_adapter(source: Source, path: str | os.PathLike[str], base: str | os.PathLike[str] | None) -> None:
    path = Path(path)
    if path.suffix != RUNTIME_SUFFIX and (path.is_file() or path.suffix in (".onnx", ".safetensors", ".bin", ".npz")):
        raise InputError(f"{str(path)!r} must end in {RUNTIME_SUFFIX}, or be a folder for peft's layout")
    if base is not None and (Path(base).resolve() == path.resolve() or Path(base).is_dir()):
        raise InputError(f"base must be the path of a model file of its own, not {os.fspath(base)!r}")
    for folder in {Path(target).parent for target in (path, base or path)}:
        if not folder.is_dir():
            raise InputError(f"the folder {str(folder)!r} does not exist")
    layers, present = _opened(source)
    adapters = _real(present, "save")
    for placed in adapters if path.suffix != RUNTIME_SUFFIX else ():
        check_against_peft(layers, placed)
    (write_for_runtime if path.suffix == RUNTIME_SUFFIX else write_for_peft)(path, adapters)
    if base is not None:
        raise_ir_version(layers.draft, 4)  # before it, an input with a default could not be fed
        attach(layers.draft, map(_placeholder, adapters))
        layers.draft.finish().save(base, {})


def _placeholder(placed: Attachment) -> Attachment:
    """Of rank 0 for a plain product, as the runtime's tools have it. Other kernels need a rank of zeros."""
    _, layer, columns = placed
    is_plain = layer.kind == LINEAR and columns is None and layer.sites[0].writer is not None
    a, b = map(np.zeros, factor_shapes(layer, columns, 0 if is_plain else 1))
    return placed._replace(adapter=Adapter(placed.adapter.path, a, b, is_placeholder=True))


def _opened(source: Source, needs_settings: bool = False) -> tuple[Layers, list[Attachment]]:
    """The layers of a draft without adapters, and the adapters that it had."""
    draft = Draft(source)
    is_packed = any(n.op_type == "Attention" or "qkv_proj" in n.name + "".join(n.input) for n in draft.graph.node)
    if (needs_settings or is_packed) and opset_of(draft.proto) < _OPSET_OF_SETTINGS:
        replace_nodes(draft, opset=_OPSET_OF_SETTINGS)
    adapters = detach(draft)
    layers = Layers(draft)
    by_joint = {site.joint: layer for layer in layers.all for site in layer.sites}
    placed, by_path = [], {name: layer for name, layer, _ in _all_targets(layers)}
    for adapter in adapters:
        joints = [(id(scope), name) for scope, name in adapter.joints]
        layer = by_joint.get(joints[0])
        parts = {name.rpartition(".")[2]: columns for name, columns in layer.parts.items()} if layer else {}
        columns = parts.get(adapter.path.rpartition(".")[2])
        is_everywhere = layer is not None and set(joints) == {site.joint for site in layer.sites}
        if (
            layer is None
            or not is_everywhere
            or (adapter.a.shape, adapter.b.shape) != factor_shapes(layer, columns, adapter.rank)
        ):
            raise ModelError(printable(f"the adapter {adapter.path!r} no longer stands beside a layer that it fits"))
        if adapter.is_renamed or by_path.get(adapter.path, layer) is not layer:  # joined models had the same paths
            paths = (name for name, own, part in _all_targets(layers) if own is layer and part == columns)
            adapter = replace(adapter, path=next(paths))
        placed.append(Attachment(adapter, layer, columns))
    return layers, placed


def _real(adapters: Sequence[Attachment], action: str) -> list[Attachment]:
    if real := [placed for placed in adapters if not placed.adapter.is_placeholder]:
        return real
    raise ModelError(f"the model has no adapters to {action}; add them with with_lora or with_adapter")


def _all_targets(layers: Layers) -> list[_Target]:
    return [(name, layer, part) for layer in layers.all for name, part in {layer.path: None, **layer.parts}.items()]


def _chosen(layers: Layers, targets: Any) -> list[_Target]:
    wanted = [targets] if isinstance(targets, str) else list(targets) if isinstance(targets, Iterable) else None
    if targets is not None and not (wanted and all(isinstance(item, str) for item in wanted)):
        raise InputError(f"targets must be names or patterns of weights, nodes or layers, not {targets!r}")
    chosen: set[str] = set()
    if wanted is None:
        last = layers.last()
        for layer in (layer for layer in layers.all if layer.kind == LINEAR and layer is not last):
            chosen.update(layer.parts if layer.parts and layers.prefers_parts else [layer.path])
        if not chosen:
            raise ModelError(
                f"the model has no linear layer {'but the last' if last else 'that takes an adapter'}; "
                + _advice(layers)
            )
    for pattern in wanted or ():
        chosen |= _matching(layers, pattern)
    skipped = [
        n for n in layers.unsupported if wanted is None or any(_fits(p, [label(n.proto), *n.input]) for p in wanted)
    ]
    if skipped:
        first = f"{label(skipped[0].proto)!r} ({skipped[0].op_type})"
        warnings.warn(
            printable(f"{len(skipped)} product(s) cannot take an adapter, such as node {first}"), stacklevel=4
        )
    return [target for target in _all_targets(layers) if target[0] in chosen]


def _matching(layers: Layers, pattern: str) -> set[str]:
    found: set[str] = set()
    for layer in layers.all:
        parts = [name for name in layer.parts if _fits(pattern, [name, f"{name}.weight"])]
        is_whole = _fits(pattern, [*layer.names, f"{layer.path}.weight"])
        if parts and (not is_whole or layers.prefers_parts or len(parts) < len(layer.parts)):
            found.update(parts)
        elif is_whole:
            found.add(layer.path)
    if found:
        return found
    for node in layers.graph.nodes:
        if label(node.proto) == pattern or pattern in node.input:
            raise ModelError(printable(f"node {label(node.proto)!r} ({node.op_type}) cannot take an adapter"))
    raise ModelError(unknown_name("layer", pattern, (name for name, _, _ in _all_targets(layers))))


def _fits(pattern: str, names: Iterable[str]) -> bool:
    """As in peft, the end of a path is enough: `q_proj`."""
    return any(name == pattern or name.endswith(f".{pattern}") or fnmatch.fnmatchcase(name, pattern) for name in names)


def _advice(layers: Layers) -> str:
    if not layers.all:
        return "adapters need a product, convolution or embedding that reads a stored weight, outside functions"
    return printable(f"name its layers with targets, such as {layers.all[0].path!r}")


def _closest(path: str, known: Iterable[str]) -> str:
    """The same layer under another wrapper: `model.layers.0...` may have been exported as `layers.0...`."""
    names = list(known)
    close = [path] if path in names else [n for n in names if n.endswith(f".{path}") or path.endswith(f".{n}")]
    if len(close) > 1:
        raise ModelError(printable(f"the adapter's layer {path!r} could be {close[0]!r} or {close[1]!r}"))
    if not close:
        raise ModelError(f"the adapter does not fit: {unknown_name('layer', path, names)}")
    return close[0]
