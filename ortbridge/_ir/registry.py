"""Tables of functions by operator."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def entered(table: dict[Any, Any], *keys: Hashable) -> Callable[[_Function], _Function]:
    """A decorator that puts a function in the table under each of the keys."""

    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(keys, function))
        return function

    return register
