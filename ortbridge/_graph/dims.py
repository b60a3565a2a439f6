"""Dimensions that are known only at run time.

A symbol is a string, and equal symbols promise equal sizes. The names in a user's file make no such
promise (the runtime does not enforce them), so every unknown dimension gets a symbol of our own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

Dim = int | str
Shape = tuple[Dim, ...]

_numbers = itertools.count()
_LONGEST_SYMBOL = 120


def fresh_dim() -> str:
    return f"d{next(_numbers)}"


def fresh_shape(rank: int) -> Shape:
    return tuple(fresh_dim() for _ in range(rank))


def _compound(separator: str, parts: Iterable[str]) -> str:
    symbol = separator.join(sorted(parts))
    return symbol if len(symbol) <= _LONGEST_SYMBOL else fresh_dim()


def broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int):
        if isinstance(b, int):
            raise ValueError(f"sizes {a} and {b} do not broadcast")
        return a
    if isinstance(b, int):
        return b
    return _compound("|", {*a.split("|"), *b.split("|")})


def broadcast_shapes(shapes: Sequence[Shape | None]) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not shape or not result or shape == result:
            result = result or shape
            continue
        pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
        result = tuple(broadcast_dim(a, b) for a, b in pairs)[::-1]
    return result


def _factors(dims: Iterable[Dim]) -> tuple[int, list[str]]:
    number, symbols = 1, []
    for dim in dims:
        if not isinstance(dim, str):
            number *= int(dim)
            continue
        if "|" in dim and "&" in dim:
            symbols.append(fresh_dim())  # escaped a second time, it could read like another size
            continue
        # "|" is escaped inside a product, so that each separator splits only its own level.
        for factor in [dim.replace("*", "x").replace("|", "&")] if "|" in dim else dim.split("*"):
            if factor.isdigit():
                number *= int(factor)
            else:
                symbols.append(factor)
    return number, symbols


def _from_factors(number: int, symbols: list[str]) -> Dim:
    if number == 0 or not symbols:
        return number
    if number == 1 and len(symbols) == 1:
        return symbols[0].replace("x", "*").replace("&", "|")
    return _compound("*", symbols + ([str(number)] if number != 1 else []))


def product(dims: Iterable[Dim]) -> Dim:
    return _from_factors(*_factors(dims))


def quotient(numerator: Iterable[Dim], denominator: Iterable[Dim]) -> Dim:
    """The size that a -1 stands for in a Reshape."""
    number, symbols = _factors(numerator)
    divisor, cancelled = _factors(denominator)
    for symbol in cancelled:
        if symbol not in symbols:
            return fresh_dim()
        symbols.remove(symbol)
    if divisor == 0 or number % divisor:
        return fresh_dim()
    return _from_factors(number // divisor, symbols)


def is_static(shape: Shape | None) -> bool:
    return shape is not None and all(isinstance(dim, int) for dim in shape)


def static_size(shape: Shape | None) -> int | None:
    if shape is None:
        return None
    size = 1
    for dim in shape:
        if not isinstance(dim, int):
            return None
        size *= dim
    return size


def contradict(a: Shape | None, b: Shape | None) -> bool:
    if a is None or b is None:
        return False
    return len(a) != len(b) or any(
        isinstance(p, int) and isinstance(q, int) and p != q for p, q in zip(a, b, strict=True)
    )


def common_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """What is known of a tensor that has one shape or the other."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(p if p == q else fresh_dim() for p, q in zip(a, b, strict=True))


def forget_symbols(shape: Shape | None) -> Shape | None:
    return None if shape is None else tuple(d if isinstance(d, int) else fresh_dim() for d in shape)


def describe(shape: Sequence[Dim | None] | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in shape) + "]"
