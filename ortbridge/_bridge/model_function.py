"""The user's model as a function of torch tensors: its inputs, then chosen stored tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._autodiff.cut import Joint, join
from .._autodiff.refusals import Blocked
from .._graph.dims import fresh_dim
from .._graph.ir import Graph, Value, building, placeholder
from .._graph.protos import unknown_name
from .._graph.rewriting import behind_aliases
from .._graph.source import Source
from .._graph.tracing import look_up, trace
from .._graph.types import INT64, Type, dtype_name
from .._runtime.session import require_opsets
from ..errors import ModelError
from .crossing import can_cross
from .function import call
from .modes import KEYS_PER_MASK, Mode, ModeSwitch, draw_keys
from .program import Program
from .settings import Settings
from .signature import Signature


class ModelFunction:
    """Returns the named outputs, then the batch statistics that `updates` describes."""

    def __init__(
        self,
        name: str,
        source: Source,
        input_names: Sequence[str],
        stored_names: Sequence[str],
        output_names: Sequence[str],
        settings: Settings,
        mode: Mode,
    ) -> None:
        require_opsets(source.opsets)
        for input_name in input_names:
            if input_name not in source.inputs:
                raise ModelError(unknown_name("input", input_name, source.inputs))
        if len(set(input_names)) < len(input_names) or not output_names:
            raise ModelError("name each input once, and at least one output")
        inputs = {n: source.inputs[n] for n in input_names}
        stored = {n: source.stored[n].type for n in stored_names}
        self._recipe = _Recipe(source, [*inputs, *stored], list(output_names), mode)
        self.graph, self._masks, self.updates = self._recipe.trace([*inputs.values(), *stored.values()])
        self._signature = Signature(inputs, stored)
        keys = {"dropout keys:": Type(INT64, (self._masks, KEYS_PER_MASK))} if self._masks else {}
        self._program = Program(name, self._recipe, Signature(inputs, stored | keys), settings)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        if self._masks:
            self._signature.check(tensors)
            tensors = [*tensors, draw_keys(self._masks, tensors[0].device)]
        elif len(tensors) != len(self._signature.types):
            self._signature.check(tensors)
        return call(self._program, tensors)

    def differentiate(self, wanted: Sequence[int]) -> Joint | None:
        """Refuses a blocked gradient before any data is seen. None if only the shapes can tell."""
        try:
            return join(self.graph, wanted, range(len(self.graph.outputs)))
        except Blocked as refusal:
            if not all(blocker.needs_shapes for blocker in refusal.blockers):
                raise
            return None


class _Recipe:
    def __init__(self, source: Source, names: list[str], output_names: list[str], mode: Mode) -> None:
        self._source, self._names, self._output_names, self._mode = source, names, output_names, mode

    def __call__(self, types: Sequence[Type]) -> Graph:
        return self.trace(types)[0]

    def trace(self, types: Sequence[Type]) -> tuple[Graph, int, list[tuple[str, float]]]:
        """The graph, its number of dropout masks, and the buffer and momentum for each extra output."""
        source = self._source
        given = {name: placeholder(type_, name) for name, type_ in zip(self._names, types, strict=False)}
        left_out = {name: placeholder(type_, name) for name, type_ in source.inputs.items() if name not in given}
        keys = placeholder(Type(INT64, (fresh_dim(), KEYS_PER_MASK)))
        switch = ModeSwitch(self._mode, keys)
        tensors = trace(source, given | left_out, intercept=switch)
        outputs = [_as_output(name, look_up(tensors, name)) for name in self._output_names]
        held = {value: name for name, value in given.items() if name in source.stored}
        updates = [(held[v], new, m) for old, new, m in switch.updates if (v := behind_aliases(old)) in held]
        with building(source.opsets):
            graph = Graph([*given.values(), *[keys] * bool(switch.masks)], [*outputs, *(u[1] for u in updates)])
        if left_out:
            read = {*outputs, *(value for node in graph.nodes() for value in node.operands)}
            if needed := [name for name, value in left_out.items() if value in read]:
                raise ModelError(f"the outputs need the input {needed[0]!r}, which input_names leaves out")
        return graph, switch.masks, [(name, momentum) for name, _, momentum in updates]


def _as_output(name: str, value: Value) -> Value:
    if not can_cross(value):
        kind = " of ".join([*value.type.containers, dtype_name(value.dtype)])
        raise ModelError(f"the output {name!r} is a {kind}, which no torch tensor can hold; ask for the others by name")
    return value
