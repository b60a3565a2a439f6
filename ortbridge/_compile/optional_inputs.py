"""Inputs that a caller may leave out, filled in as transformers fills them in."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np

from .._ir.builder import op, vector
from .._ir.graph import Origin, Value, building, constant
from .._ir.tensors import arange, cast, full, scalar
from .._ir.types import Type
from .._model.source import Source
from .._model.uses import Uses

_CACHE = ("past_key_values.", "past.")
_STATES = ("state", ".conv", ".recurrent")  # of fixed size, and zero before the first token
_ROUND_LENGTH = 128  # a table for a round number of positions has two more rows if they are counted from 2
_SWITCH = "use_cache_branch"
_TOKENS = ("input_ids", "inputs_embeds")
_DECODER_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds")

# The value of each element, and the inputs whose first two axes give the shape.
_PER_TOKEN = {
    "attention_mask": (1, _TOKENS),
    "decoder_attention_mask": (1, _DECODER_TOKENS),
    "encoder_attention_mask": (1, ("encoder_hidden_states",)),
    "position_ids": (0, _TOKENS),
    "token_type_ids": (0, _TOKENS),
}


def can_be_filled(source: Source, given: Collection[str]) -> list[str]:
    """The inputs that are not given, and that follow from those that are."""
    inputs = source.inputs
    names = [
        name for name, (_, likes) in _PER_TOKEN.items() if _rank(inputs, name) == 2 and _like(inputs, given, likes)
    ]
    # Some models count three positions for each token, which are equal for text.
    has_streams = _rank(inputs, "position_ids") == 3 and (inputs["position_ids"].shape or ())[0] == 3
    names += ["position_ids"] * bool(has_streams and _like(inputs, given, _TOKENS))
    names += [_SWITCH] * (_SWITCH in inputs)
    caches = [name for name in inputs if name.startswith(_CACHE)]
    tokens = _like(inputs, given, _DECODER_TOKENS + _TOKENS)
    axes = {name: _cache_axes(source, name, tokens) if tokens else None for name in caches}
    if any(name in given for name in caches):
        if not any(_time_axis(source, name, tokens) is not None for name in caches if name in given and tokens):
            names = [name for name in names if name not in ("attention_mask", "decoder_attention_mask", "position_ids")]
    elif _SWITCH not in given:
        # A cache of the encoder's keys is their only source, unless the model has a branch that does without.
        names += [
            name
            for name, found in axes.items()
            if found and (found[1] or name.endswith(_STATES)) and (_is_own(name) or _SWITCH in inputs)
        ]
    return [name for name in names if name not in given and not _has_another_default(source, name)]


def _has_another_default(source: Source, name: str) -> bool:
    """GPT-2 looks token types up among its words, and by default adds none. RoBERTa counts positions from 2."""
    if name not in ("position_ids", "token_type_ids"):
        return False
    graph = Uses(source)

    def tables(indices: str) -> set[str]:
        lookups = (node for node, index in graph.final(indices) if node.op_type == "Gather" and index == 1)
        return {graph.origin(node.input[0])[0] for node in lookups} & graph.tensors.keys()

    if name == "token_type_ids":
        return not tables(name).isdisjoint(tables("input_ids"))
    return any(graph.tensors[table].dims[0] % _ROUND_LENGTH == 2 for table in tables(name))


def filled_in(source: Source, given: Mapping[str, Value]) -> dict[str, Value]:
    """A value for each input that `can_be_filled`."""
    with building(source.opsets):
        return {name: _filled(name, source, given) for name in can_be_filled(source, given)}


def _filled(name: str, source: Source, given: Mapping[str, Value]) -> Value:
    inputs, type_ = source.inputs, source.inputs[name]
    with building(origin=Origin(name, "Input")):
        if name == _SWITCH:
            return constant(np.full([1] * len(type_.shape or ()), any(other.startswith(_CACHE) for other in given)))
        decoded = _like(inputs, given, _DECODER_TOKENS + _TOKENS)
        if name.startswith(_CACHE):
            batch, empty = _cache_axes(source, name, decoded) or ([], [])
            sizes = dict.fromkeys(batch, given[decoded].dim(0)) | dict.fromkeys(empty, 0)
            return full([sizes.get(axis, size) for axis, size in enumerate(type_.shape or ())], 0, type_.dtype)
        fill, likes = _PER_TOKEN[name]
        rows, length = given[_like(inputs, given, likes)].dims()[:2]
        past = _past_length(source, given, decoded) if decoded in likes and name != "token_type_ids" else 0
        if name == "position_ids":
            streams = (type_.shape or ())[:-2]
            return op.Expand(cast(arange(length) + scalar(past), type_.dtype), [*streams, rows, length])
        return full([rows, length if isinstance(past, int) and not past else length + past], fill, type_.dtype)


def _past_length(source: Source, given: Mapping[str, Value], tokens: str) -> Any:
    """A layer with a sliding window keeps fewer tokens than have passed; a mask counts them all."""
    axes = {name: _time_axis(source, name, tokens) for name in given if name.startswith(_CACHE)}
    lengths = [given[name].dim(axis) for name, axis in axes.items() if axis is not None]
    if lengths and tokens in _TOKENS and "attention_mask" in given and given["attention_mask"].rank == 2:
        return given["attention_mask"].dim(1) - given[tokens].dim(1)
    if all(isinstance(length, int) for length in lengths):
        return max(lengths, default=0)
    return reduce(op.Max, [vector([length]) for length in lengths])


def _time_axis(source: Source, cache: str, tokens: str) -> int | None:
    """None for the encoder's keys, and where several open axes could count the tokens."""
    others, names = (_cache_axes(source, cache, tokens) or ([], []))[1], _axis_names(source, cache)
    if len(others) > 1:
        others = [axis for axis in others if re.search("past|seq", names[axis], re.IGNORECASE)]
    return others[0] if len(others) == 1 and _is_own(cache) else None


def _is_own(cache: str) -> bool:
    return ".encoder." not in cache


def _rank(inputs: Mapping[str, Type], name: str) -> int:
    return len(inputs[name].shape or ()) if name in inputs else 0


def _like(inputs: Mapping[str, Type], given: Collection[str], candidates: tuple[str, ...]) -> str:
    return next((name for name in candidates if name in given and _rank(inputs, name) >= 2), "")


def _axis_names(source: Source, name: str) -> list[str]:
    declared = next(item for item in source.proto.graph.input if item.name == name)
    return [dim.dim_param for dim in declared.type.tensor_type.shape.dim]


def _cache_axes(source: Source, cache: str, tokens: str) -> tuple[list[int], list[int]] | None:
    """Of a cache's open axes, the one that counts rows unless the model fixes their number, and the others."""
    shape, of_tokens = source.inputs[cache].shape, source.inputs[tokens].shape
    if shape is None or not of_tokens:
        return None
    open_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    names, rows_name = _axis_names(source, cache), _axis_names(source, tokens)[0]
    has_rows = not isinstance(of_tokens[0], int) or open_axes[:1] == [0]
    rows = [axis for axis in open_axes if rows_name and names[axis] == rows_name][:1] or open_axes[:has_rows]
    return rows, [axis for axis in open_axes if axis not in rows]
