"""Choosing weights: the default ones, or those that names and patterns ask for."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

import numpy as np

from ..errors import ModelError
from .aliases import aliases
from .protos import unknown_name
from .reading import ModelLike
from .roles import FROZEN, STATISTIC, WEIGHT, reasons
from .source import Source


def _with_role(source: Source, role: str, former: bool = False) -> list[str]:
    return [name for name, reason in reasons(source, former=former).items() if reason.role == role]


def default_weights(source: Source) -> list[str]:
    return _with_role(source, WEIGHT)


def running_statistics(source: Source) -> list[str]:
    return _with_role(source, STATISTIC)


def resolve_alias(source: Source, name: str) -> str:
    """The ONNX name that a layer path stands for; any other name as it is."""
    return name if name in source.stored else aliases(source, source.stored).get(name, name)


def select_weights(source: Source, wanted: Iterable[str] | str | None, *, former: bool = False) -> list[str]:
    """Resolve exact names or aliases, which may be any stored float tensor, and patterns, which match weights.

    With `former` the choice is that of version 0.1.0, under which stored training goes on.
    """
    if wanted is None:
        return _with_role(source, WEIGHT, former=True) if former else default_weights(source)
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if bad := [item for item in wanted if not isinstance(item, str)]:
        raise ModelError(f"a weight is named by a string, not by {type(bad[0]).__name__}")
    if all(item in source.stored for item in wanted):
        return list(dict.fromkeys(wanted))
    weights, paths = _with_role(source, WEIGHT, former), {} if former else aliases(source, source.stored)
    chosen: list[str] = []
    for item in wanted:
        if item in source.stored or item in paths:
            chosen.append(paths.get(item, item))
            continue
        by_alias = {name for alias, name in paths.items() if fnmatch.fnmatchcase(alias, item)}
        # A pattern that reaches no default weight can only mean those under adapters, or what used to be weights.
        for group in (weights, _with_role(source, FROZEN, former), _with_role(source, WEIGHT, former=True)):
            if matches := [name for name in group if name in by_alias or fnmatch.fnmatchcase(name, item)]:
                break
        else:
            raise ModelError(_no_match(source, item, [*weights, *(a for a, name in paths.items() if name in weights)]))
        chosen += matches
    return list(dict.fromkeys(chosen))


def _no_match(source: Source, item: str, known: list[str]) -> str:
    if any(tensor.name == item for tensor in source.proto.graph.initializer):
        return f"{item!r} is not a floating-point tensor, so it cannot be trained"
    if fixed := [name for name in source.stored if fnmatch.fnmatchcase(name, item)]:
        why = reasons(source)[fixed[0]].text
        return f"{item!r} matches no weight, only tensors such as {fixed[0]!r} ({why}); name them exactly to train them"
    return unknown_name("weight", item, known or source.stored)


def trainable_weights(model: ModelLike) -> dict[str, np.ndarray]:
    """The model's parameters by name, in graph order.

    These are its initializers, the weights held in Constant nodes, and the coefficients of
    `LinearRegressor` and `LinearClassifier` nodes (`<first output>.coefficients` and `.intercepts`).
    Settings, masks, statistics, preprocessing and tables from a formula are left out; `ortbridge inspect`
    gives the reason for each.
    """
    source = Source.load(model)
    return {name: source.value(name).copy() for name in default_weights(source)}
