"""What has been built for a function: for its hot input shapes, and for any other size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from .. import _events
from .._autodiff.refusals import Blocked
from .._ir.dims import Dim, input_size, is_static
from .._ir.types import Type
from .._runtime.forks import ForkSafeLock
from ..errors import InputError, ModelError
from .hot_shapes import HotShapes, Shapes

_Built = TypeVar("_Built")

_MOST_BUILT = 32
# Beyond this, a size that has doubled gets another graph: the forms that suit short inputs take more memory.
_SMALL = 128
_building = ForkSafeLock()


def retry_with_shapes(general: Callable[[], _Built], static: Callable[[], _Built]) -> _Built:
    """Some gradients exist only once the ranks or sizes of the inputs are known."""
    try:
        return general()
    except Blocked as refusal:
        if not any(blocker.needs_shapes for blocker in refusal.blockers):
            raise
    return static()


class _Guard(NamedTuple):
    """What a graph for any size assumes: the ranks, and for each axis of each, the first axis of equal size.

    The axes are numbered from 1; a size that is assumed to be 1 equals number 0.
    """

    ranks: tuple[int, ...]
    equals: tuple[int, ...]
    typical: tuple[int, ...]  # the sizes in the call that it was made for

    def holds(self, sizes: list[int]) -> bool:
        is_near = all(size <= max(_SMALL, 2 * typical) for size, typical in zip(sizes, self.typical, strict=True))
        return is_near and [sizes[first] for first in self.equals] == sizes


class ShapeCache(Generic[_Built]):
    """Calls `build(types, *options)` as seldom as it can, and keeps a bounded number of its results.

    Shapes are those of the arguments at the positions `dynamic`.
    """

    def __init__(
        self, name: str, types: Sequence[Type], build: Callable[..., _Built], *, needs_shapes: bool = False
    ) -> None:
        self.dynamic = [position for position, type_ in enumerate(types) if not is_static(type_.shape)]
        self._name, self._types, self._build, self._needs_shapes = name, types, build, needs_shapes
        self._hot = HotShapes()
        self._guards: dict[tuple[int, ...], list[_Guard]] = defaultdict(list)
        self._built: dict[tuple[Any, tuple[Hashable, ...]], _Built] = {}

    def find(self, shapes: Shapes, options: tuple[Hashable, ...] = ()) -> _Built | None:
        """The quick way, for shapes that have been seen and need no counting."""
        return self._built.get((shapes, options)) if shapes in self._hot.first else None

    def get(self, shapes: Shapes, options: tuple[Hashable, ...] = (), *, repeatable: bool = False) -> _Built:
        """A `repeatable` request gets the same graph when it is made again, however hot its shapes are by then."""

        def static() -> _Built:
            self._needs_shapes = True
            return self._choose(shapes, options, repeatable)

        with _building:
            return retry_with_shapes(lambda: self._choose(shapes, options, repeatable), static)

    def _choose(self, shapes: Shapes, options: tuple[Hashable, ...], repeatable: bool) -> _Built:
        # Sums over an empty axis are settled while building; older runtimes get them wrong.
        must_be_static = self._needs_shapes or any(0 in shape for shape in shapes)
        if self._hot.record(shapes, at_once=must_be_static):
            self._built = {k: b for k, b in self._built.items() if isinstance(k[0], _Guard) or k[0] in self._hot}
        if not (must_be_static or shapes in self._hot.first or (shapes in self._hot and not repeatable)):
            return self._entry(self._guard_for(shapes), options)
        try:
            return self._entry(shapes, options)
        except (InputError, ModelError):
            if self._needs_shapes or not shapes:
                raise
        # These sizes may not fit a branch that they never take. If they do take it, the runtime names the node.
        built = self._built[shapes, options] = self._entry(self._guard_for(shapes), options)
        return built

    def _guard_for(self, shapes: Shapes) -> _Guard:
        """Sizes that have been equal, or 1, in every call so far are assumed to be; each new guard assumes less."""
        ranks, sizes = tuple(map(len, shapes)), _flat(shapes)
        guards = self._guards[ranks]
        for guard in guards:
            if guard.holds(sizes):
                return guard
        earlier = [_flat(seen) for seen in self._hot.first if tuple(map(len, seen)) == ranks]
        histories = list(zip(sizes, *earlier, *(guard.equals for guard in guards[-1:]), strict=True))
        guards.append(_Guard(ranks, tuple(map(histories.index, histories)), tuple(sizes)))
        return guards[-1]

    def _entry(self, shapes: Any, options: tuple[Hashable, ...]) -> _Built:
        if (shapes, options) not in self._built:
            if len(self._built) >= _MOST_BUILT:
                del self._built[next(iter(self._built))]
            sizes = list(map(input_size, shapes.typical)) if isinstance(shapes, _Guard) else []
            types = self._types_for(self._symbolic(shapes, [1, *sizes[1:]]) if sizes else shapes)
            with _events.phase("build", self._name):
                self._built[shapes, options] = self._build(types, *options)
            self._hot.static_is_much_faster |= any(size.is_wanted_static for size in sizes)
        return self._built[shapes, options]

    def _symbolic(self, guard: _Guard, sizes: Sequence[Dim]) -> list[list[Dim]]:
        declared = [self._types[p].shape or (None,) * rank for p, rank in zip(self.dynamic, guard.ranks, strict=True)]
        equals = iter(guard.equals[1:])
        return [[d if isinstance(d, int) else sizes[e] for d, e in zip(s, equals, strict=False)] for s in declared]

    def _types_for(self, shapes: Sequence[Sequence[Dim]]) -> list[Type]:
        types = list(self._types)
        for position, shape in zip(self.dynamic, shapes, strict=True):
            types[position] = types[position].with_shape(tuple(shape))
        return types


def _flat(shapes: Shapes) -> list[int]:
    return [1, *(size for shape in shapes for size in shape)]
