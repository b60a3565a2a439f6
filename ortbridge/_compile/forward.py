"""The user's model applied to graph values. Whatever changes how a model computes is added here, once."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._ir.dims import fresh_dim
from .._ir.graph import Value, next_serial, placeholder, values_read
from .._ir.rewriting import behind_aliases
from .._ir.types import INT64, Type
from .._model.source import Source
from .._tracing.modes import KEYS_PER_MASK, Mode, ModeSwitch
from .._tracing.tracer import Intercept, look_up, trace
from .._tracing.user_rules import UserRules
from ..errors import InputError
from .optional_inputs import can_be_filled, filled_in
from .padding.packing import Padding
from .rows import trace_rows


class Statistic(NamedTuple):
    """After a step in training mode, the stored tensor `name` becomes momentum·old + (1 − momentum)·batch."""

    name: str
    batch: Value
    momentum: float


class Traced(NamedTuple):
    """`keys` takes a row of random integers below KEY_LIMIT for each of the `masks` of Dropout in training mode."""

    tensors: dict[str, Value]
    keys: Value
    masks: int
    statistics: list[Statistic]  # for the running statistics that were given
    left_out: dict[str, Value]
    refused: dict[str, str]  # why a tensor is missing, where a model with a fixed batch size was given other rows
    padding: Padding | None

    def __call__(self, name: str) -> Value:
        if name in self.refused:
            raise InputError(self.refused[name])
        return look_up(self.tensors, name)

    def finished(self, values: Sequence[Value]) -> list[Value]:
        """What to compute for these tensors, or for values made from them, such as a loss."""
        return list(values) if self.padding is None else self.padding.skipped(values)

    def missing_inputs(self, outputs: Sequence[Value]) -> list[str]:
        """The inputs that were left out, and that these values cannot do without."""
        read = values_read(outputs) if self.left_out else ()
        return [name for name, value in self.left_out.items() if value in read]


@dataclass(frozen=True)
class Forward:
    """With `mode=None`, BatchNormalization and Dropout stay the file's own nodes, as exported graphs need."""

    source: Source
    mode: Mode | None = None
    rules: UserRules = field(default_factory=UserRules)
    padding_mask: str | None = None

    def __call__(self, given: Mapping[str, Value], keys: Value | None = None, exposed: Collection[str] = ()) -> Traced:
        """`given` holds inputs, and the stored tensors that are not to be constants. See `trace` for `exposed`.

        Inputs that are left out are filled in where they can be; ask the result whether the others are needed.
        Inputs may have any number of rows, whatever the model declares.
        """
        source, rules = self.source, self.rules.current
        mask = self.padding_mask
        padding = Padding(source, mask, given) if mask is not None and mask in given else None
        given = {**given, **(padding.inputs if padding else {})}
        known = {*given, *can_be_filled(source, given)}
        left_out = {name: placeholder(type_, name) for name, type_ in source.inputs.items() if name not in known}
        keys = placeholder(Type(INT64, (fresh_dim(), KEYS_PER_MASK))) if keys is None else keys
        switch = ModeSwitch(self.mode or Mode(), keys, rules)

        def tracing(given: Mapping[str, Value], intercept: Intercept | None) -> dict[str, Value]:
            given = {**given, **filled_in(source, given), **left_out}
            return trace(source, given, exposed=exposed, intercept=intercept, rules=rules)

        tensors, refused = trace_rows(tracing, source, given, self.mode and switch)
        if padding:
            padding.end = next_serial()
        held = {behind_aliases(value): name for name, value in given.items() if name in source.stored}
        statistics = [
            Statistic(held[v], new, m) for old, new, m in switch.updates if (v := behind_aliases(old)) in held
        ]
        return Traced(tensors, keys, switch.masks, statistics, left_out, refused, padding)
