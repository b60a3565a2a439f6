"""A module's call as Python sees it: the model's inputs by position or by name."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, wraps
from inspect import Parameter, Signature
from types import MethodType
from typing import Any

import torch

from .._model.protos import unknown_name
from ..errors import InputError


def by_input_name(
    names: Sequence[str], defaulted: Sequence[str], inputs: Sequence[Any], by_name: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments in the model's order. None leaves an input out, and those with defaults go by name only."""
    if len(inputs) > len(names):
        raise InputError(f"the model takes {len(names)} input(s), {list(names)}, but got {len(inputs)}")
    given = dict(zip(names, inputs, strict=False))
    for name, value in by_name.items():
        if name not in names and name not in defaulted:
            raise InputError(unknown_name("input", name, [*names, *defaulted]))
        if name in given:
            raise InputError(f"the input {name!r} was given both by position and by name")
        given[name] = value
    return {name: given[name] for name in (*names, *(defaulted if by_name else ())) if given.get(name) is not None}


class NamingInputs:
    """A `forward` method whose signature lists the module's `_argument_names`.

    transformers.Trainer drops every column of a dataset that the signature does not name.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return self._forward
        # Accelerate leaves a bound method on the module, which pickle looks up before the module has its state.
        is_plain = torch.compiler.is_compiling() or "_source" not in vars(module)
        return MethodType(self._forward if is_plain else _signed(self._forward, module._argument_names), module)


@lru_cache(64)
def _signed(forward: Callable[..., Any], names: tuple[str, ...]) -> Any:
    @wraps(forward)
    def signed(module: Any, /, *inputs: Any, **by_name: Any) -> Any:
        return forward(module, *inputs, **by_name)

    plain = [name for name in names if name.isidentifier() and not keyword.iskeyword(name)]
    parameters = [Parameter("_module", Parameter.POSITIONAL_ONLY)]
    parameters += [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in plain if name != "_module"
    ]
    signed.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return signed
