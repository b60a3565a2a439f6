"""Types of sequences and optionals. They remember their elements' rank, which most gradient rules need."""

from __future__ import annotations

from functools import reduce
from typing import Any

from .dims import common_shape, fresh_dim
from .graph import Value
from .inference import output_types
from .types import FLOAT, Type, type_from_proto

_Element = tuple[int | None, ...] | None

# The element of a container that is known to be empty.
_NOTHING: _Element = (-1,)


def _as_element(type_: Type) -> _Element:
    if type_.containers:
        return type_.element
    return None if type_.shape is None else tuple(size if isinstance(size, int) else None for size in type_.shape)


def _common_element(a: _Element, b: _Element) -> _Element:
    if _NOTHING in (a, b):
        return b if a == _NOTHING else a
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(p if p == q else None for p, q in zip(a, b, strict=True))


def common_type(a: Type, b: Type) -> Type:
    """What is known of a value that has one type or the other."""
    if a.containers:
        return a._replace(element=_common_element(a.element, _as_element(b)))
    return a.with_shape(common_shape(a.shape, b.shape))


def wrapped(type_: Type, container: str) -> Type:
    return Type(type_.dtype, None, (container, *type_.containers), _as_element(type_))


def unwrapped(type_: Type) -> Type:
    if len(type_.containers) > 1:
        return type_._replace(containers=type_.containers[1:])
    if type_.element is None or type_.element == _NOTHING:
        return Type(type_.dtype)
    return Type(type_.dtype, tuple(fresh_dim() if size is None else size for size in type_.element))


def is_optional(value: Value) -> bool:
    return value.type.containers[:1] == ("optional",)


@output_types("SequenceEmpty")
def _empty(dtype: int = FLOAT) -> Type:
    return Type(dtype, None, ("sequence",), _NOTHING)


@output_types("SequenceConstruct")
def _construct(*xs: Value) -> Type:
    return reduce(common_type, [wrapped(x.type, "sequence") for x in xs])


@output_types("SequenceInsert")
def _insert(sequence: Value, x: Value, position: Value | None = None) -> Type | None:
    return common_type(sequence.type, x.type) if sequence.type.containers else None


@output_types("SequenceErase")
def _erase(sequence: Value, position: Value | None = None) -> Type | None:
    return sequence.type if sequence.type.containers else None


@output_types("SequenceAt")
def _at(sequence: Value, position: Value) -> Type | None:
    return unwrapped(sequence.type) if sequence.type.containers else None


def drops_axis(split: Value | None, keepdims: int) -> bool:
    """Unlike the specification, the runtime heeds `keepdims` with a scalar split, and torch's exporter relies on it."""
    return not keepdims and (split is None or split.rank == 0)


@output_types("SplitToSequence")
def _split(x: Value, split: Value | None = None, axis: int = 0, keepdims: int = 1) -> Type:
    if x.type.shape is None or (split is not None and split.type.shape is None and not keepdims):
        return wrapped(Type(x.dtype), "sequence")
    sizes = list(x.shape)
    if drops_axis(split, keepdims):
        del sizes[axis]
    else:
        sizes[axis] = 1 if split is None else fresh_dim()
    return wrapped(x.type.with_shape(tuple(sizes)), "sequence")


@output_types("ConcatFromSequence")
def _concat(sequence: Value, axis: int, new_axis: int = 0) -> Type | None:
    if (shape := unwrapped(sequence.type).shape) is None:
        return None
    axis = range(len(shape) + new_axis)[axis]
    return Type(sequence.dtype, (*shape[:axis], fresh_dim(), *shape[axis + 1 - new_axis :]))


@output_types("Optional")
def _optional(x: Value | None = None, **attrs: Any) -> Type:
    if x is None:
        return wrapped(type_from_proto(attrs.get("type")), "optional")._replace(element=_NOTHING)  # type: ignore[arg-type]
    return wrapped(x.type, "optional")


@output_types("OptionalGetElement")
def _element(x: Value) -> Type:
    return unwrapped(x.type) if is_optional(x) else x.type
