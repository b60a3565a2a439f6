"""Which session takes a batch: one for its very shapes, or one for any size."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ..._compile.shapes import ShapeCache
from ..._ir.dims import Dim, typical_size
from ..._ir.types import Type
from ...errors import InputError
from .definition import BatchTypes, StepDefinition
from .session import SECONDS_OF_A_SMALL_STEP

_MOST_SESSIONS = 8
_MOST_REMEMBERED_SHAPES = 64

Builder = Callable[[StepDefinition, BatchTypes], Any]


@dataclass(frozen=True)
class _Request:
    builder: Builder
    definition: StepDefinition
    pattern: Hashable  # the types, with numbers for their symbols, which differ from one request to the next
    types: BatchTypes = field(compare=False)


class BuiltSessions:
    """The latest sessions built for one model, which its fits share. None of them holds a fit's state."""

    def __init__(self) -> None:
        self._most_seconds = most_seconds = [0.0]

        def build(request: _Request) -> Any:  # it holds no `self`, since a cycle would keep the sessions alive
            built = request.builder(request.definition, request.types)
            most_seconds[0] = max(most_seconds[0], built.seconds)
            return built

        self._build = lru_cache(_MOST_SESSIONS)(build)

    @property
    def are_small(self) -> bool:
        return self._most_seconds[0] < SECONDS_OF_A_SMALL_STEP

    def get(self, builder: Builder, definition: StepDefinition, types: BatchTypes) -> Any:
        numbers: dict[Dim, int] = {}

        def numbered(size: Dim) -> Hashable:
            return size if isinstance(size, int) else (numbers.setdefault(size, len(numbers)), typical_size(size))

        columns = tuple((type_.dtype, *map(numbered, type_.shape or ())) for type_ in types.columns)
        return self._build(_Request(builder, definition, (columns, *types[1:]), types))


class _BadBatchError(Exception):
    """Carries an InputError past the cache of shapes, which would try the batch on a graph that checks less."""


class SessionChoice:
    """One fit's choice among those sessions. It never depends on other fits, since graphs round differently.

    If `history` is given, it records the batches that shaped the choice, as plain data, and a choice that
    starts from that record goes on as this one would. Otherwise shapes that come often get graphs of their own.
    """

    def __init__(
        self,
        built: BuiltSessions,
        builder: Builder,
        definition: StepDefinition,
        name: str,
        *,
        is_static: bool,
        history: list[Any] | None = None,
    ) -> None:
        self.built, self.builder, self.definition = built, builder, definition
        is_static = is_static or definition.needs_shapes or definition.objective.fixed_rows is not None
        self._history = history
        self._builds = builds = [0]

        def build(types: Sequence[Type], dtypes: tuple[int, ...], weighted: bool, resident: bool) -> Any:
            builds[0] += 1
            columns = tuple(Type(dtype, type_.shape) for dtype, type_ in zip(dtypes, types, strict=True))
            try:
                return built.get(builder, definition, BatchTypes(columns, weighted, resident))
            except InputError as error:
                raise _BadBatchError(error) from error

        self._cache = None if is_static else ShapeCache(name, definition.column_types(), build)
        for columns, weighted in list(history or ()):
            self.get(BatchTypes(tuple(Type(dtype, tuple(shape)) for dtype, shape in columns), weighted))

    def get(self, types: BatchTypes) -> Any:
        if self._cache is None:
            return self.built.get(self.builder, self.definition, types)
        shapes: Any = tuple([type_.shape for type_ in types.columns])
        options = (tuple([type_.dtype for type_ in types.columns]), types.weighted, types.resident)
        if (known := self._cache.find(shapes, options)) is not None:
            return known
        before, history = self._builds[0], self._history
        try:
            session = self._cache.get(shapes, options, repeatable=history is not None)
        except _BadBatchError as error:
            raise error.args[0] from error.args[0].__cause__
        if history is not None and self._builds[0] > before and len(history) < _MOST_REMEMBERED_SHAPES:
            entry = [[[type_.dtype, list(type_.shape or ())] for type_ in types.columns], types.weighted]
            history += [entry] * (entry not in history)
        return session
