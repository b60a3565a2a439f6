"""Dimensions that are known only at run time, as small expressions.

A dimension is an int, a symbol (a string) or an Expression, and is never negative. Equal dimensions promise equal
sizes; unequal ones promise nothing. The names in a user's file make no such promise (the runtime does not enforce
them), so every unknown size gets a symbol of our own.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Expression:
    """A `function` of dimensions, in a canonical form: "+" of "*" of symbols and of other functions."""

    text: str
    function: str = field(compare=False)
    operands: tuple[Dim, ...] = field(compare=False)

    def __repr__(self) -> str:
        return self.text


class InputSize(str):
    """The symbol for a size of an input. Its `typical` value may choose between forms that are right for any size."""

    typical: int
    least: int
    is_wanted_static = False  # set by a pass that would gain much from knowing it


Dim = int | str | Expression
Shape = tuple[Dim, ...]
_Polynomial = dict[tuple[Dim, ...], int]  # each product of sorted factors, with its coefficient

_numbers = itertools.count()
# A longer expression is forgotten, which keeps building linear in the number of nodes.
_LONGEST_TEXT = 200
_EVALUATORS: dict[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "//": lambda sizes: sizes[0] // max(sizes[1], 1),
    "|": max,
    "min": min,
}


def fresh_dim() -> str:
    return f"d{next(_numbers)}"


def input_size(typical: int, *, least: int = 1) -> InputSize:
    """Empty inputs get graphs of their own."""
    symbol = InputSize(fresh_dim())
    symbol.typical, symbol.least = typical, least
    return symbol


def fresh_shape(rank: int) -> Shape:
    return tuple(fresh_dim() for _ in range(rank))


def function_of(function: str, *operands: Dim) -> Dim:
    """A size of which it is known only that these operands decide it."""
    texts = map(str, operands)
    text = f"({function.join(texts)})" if function in ("+", "*", "//", "|") else f"{function}({','.join(texts)})"
    return Expression(text, function, operands) if len(text) <= _LONGEST_TEXT else fresh_dim()


def _operands(dim: Dim, function: str) -> tuple[Dim, ...]:
    return dim.operands if isinstance(dim, Expression) and dim.function == function else (dim,)


def _combined(function: str, operands: Iterable[Dim]) -> Dim:
    first, *others = sorted(operands, key=str)
    return function_of(function, first, *others) if others else first


def _polynomial(dim: Dim) -> _Polynomial:
    terms: _Polynomial = {}
    for term in _operands(dim, "+"):
        factors = _operands(term, "*")
        coefficient = next((factor for factor in factors if isinstance(factor, int)), 1)
        terms[tuple(factor for factor in factors if not isinstance(factor, int))] = coefficient
    return terms


def _from_polynomial(terms: _Polynomial) -> Dim:
    products = [_combined("*", factors if n == 1 and factors else (n, *factors)) for factors, n in terms.items() if n]
    return _combined("+", products or [0])


def total(dims: Iterable[Dim]) -> Dim:
    terms: Counter[tuple[Dim, ...]] = Counter()
    for dim in dims:
        terms.update(_polynomial(dim))
    return _from_polynomial(terms)


def difference(a: Dim, b: Dim) -> Dim | None:
    """`a - b`, or None if that might be negative."""
    terms = Counter(_polynomial(a))
    terms.subtract(_polynomial(b))
    return _from_polynomial(terms) if min(terms.values()) >= 0 else None


def product(dims: Iterable[Dim]) -> Dim:
    number, symbolic = 1, []
    for dim in dims:
        if isinstance(dim, str | Expression):
            symbolic.append(dim)
        else:
            number *= int(dim)
    result: Dim = number
    for dim in symbolic:
        terms: Counter[tuple[Dim, ...]] = Counter()
        for (left, m), (right, n) in itertools.product(_polynomial(result).items(), _polynomial(dim).items()):
            terms[tuple(sorted(left + right, key=str))] += m * n
        result = _from_polynomial(terms)
    return result


def floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return fresh_dim()
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    (divisor, n), *others = _polynomial(b).items()
    if others:
        return function_of("//", a, b)
    whole, rest = {}, {}
    for factors, m in _polynomial(a).items():
        if m % n == 0 and Counter(divisor) <= Counter(factors):
            whole[tuple((Counter(factors) - Counter(divisor)).elements())] = m // n
        else:
            rest[factors] = m
    remainder = _from_polynomial(rest)
    if remainder == 0 or (isinstance(remainder, int) and isinstance(b, int)):
        return total([_from_polynomial(whole), floor_divide(remainder, b) if remainder else 0])
    return total([_from_polynomial(whole), function_of("//", remainder, b)])


def quotient(numerator: Iterable[Dim], denominator: Iterable[Dim]) -> Dim:
    """The size that a -1 stands for in a Reshape."""
    above, below = Counter(numerator), Counter(denominator)
    if below[0]:
        return fresh_dim()
    a, b = product((above - below).elements()), product((below - above).elements())
    return fresh_dim() if isinstance(a, int) and isinstance(b, int) and a % b else floor_divide(a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    if difference(a, b) is not None:
        return b
    return a if difference(b, a) is not None else _combined("min", {*_operands(a, "min"), *_operands(b, "min")})


def may_stretch(dim: Dim, to: Dim) -> bool:
    """Whether broadcasting might repeat an axis of size `dim` to the size `to`."""
    if dim == to or to == 1 or isinstance(dim, int):
        return dim == 1 and to != 1
    # The first n rows of a table of positions are one row only if n is 1.
    return not all(limit == to or (isinstance(limit, int) and limit > 1) for limit in _operands(dim, "min"))


def broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int):
        if isinstance(b, int):
            raise ValueError(f"sizes {a} and {b} do not broadcast")
        return a
    if isinstance(b, int) or not may_stretch(a, b):
        return b
    return _combined("|", {*_operands(a, "|"), *_operands(b, "|")}) if may_stretch(b, a) else a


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


def symbols_in(dim: Dim) -> frozenset[str]:
    if isinstance(dim, Expression):
        return frozenset().union(*map(symbols_in, dim.operands))
    return frozenset() if isinstance(dim, int) else frozenset([dim])


def typical_size(dim: Dim) -> int | None:
    if not isinstance(dim, Expression):
        return dim if isinstance(dim, int) else dim.typical if isinstance(dim, InputSize) else None
    sizes = [size for size in map(typical_size, dim.operands) if size is not None]
    return _EVALUATORS[dim.function](sizes) if dim.function in _EVALUATORS and len(sizes) == len(dim.operands) else None


def least_size(dim: Dim) -> int:
    """A lower bound."""
    if not isinstance(dim, Expression):
        return dim if isinstance(dim, int) else dim.least if isinstance(dim, InputSize) else 0
    if dim.function in ("+", "*", "min") or (dim.function == "//" and isinstance(dim.operands[1], int)):
        return _EVALUATORS[dim.function](list(map(least_size, dim.operands)))
    return int(dim.function == "conv_windows")  # the runtime refuses a Conv without any


def typical_elements(shape: Shape | None) -> int:
    """0 where that is not known."""
    return 0 if shape is None else math.prod(typical_size(dim) or 0 for dim in shape)


def want_static(shape: Shape | None) -> None:
    for dim in shape or ():
        for symbol in symbols_in(dim):
            if isinstance(symbol, InputSize):
                symbol.is_wanted_static = True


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
