"""The user's model as a function with a fixed list of arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .._autodiff.cut import Joint, join
from .._autodiff.refusals import Blocked
from .._ir.dims import Shape
from .._ir.graph import Graph, Value, building, placeholder
from .._ir.tensors import swap_last
from .._ir.types import INT64, Type, type_from_proto
from .._model.protos import unknown_name
from .._model.source import Source
from .._runtime.session import require_opsets
from .._tracing.modes import KEYS_PER_MASK
from ..errors import ModelError
from .forward import Forward, Traced


class MissingInputError(ModelError):
    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        return f"the outputs need the input {self.names[0]!r}, which input_names leaves out"


class MeanLoss(NamedTuple):
    """`compute(tensors, labels)` gives one number from the model's tensors by name."""

    labels: Mapping[str, Type]
    compute: Callable[[dict[str, Value], Sequence[Value]], Value]
    opsets: Mapping[str, int]


def declared_inputs(source: Source) -> dict[str, Type]:
    """Those with a default value too."""
    return {item.name: type_from_proto(item.type) for item in source.proto.graph.input} | source.inputs


class ModelFunction:
    """Takes `inputs`, `stored`, and keys for Dropout if it has `masks`; returns the outputs, then `statistics`.

    Calling it with the types of those arguments gives its graph. `graph` is that for the declared types. With a
    `loss`, its labels end the inputs and its value comes before the outputs. It takes the `transposed` among the
    stored tensors transposed.
    """

    def __init__(
        self,
        forward: Forward,
        input_names: Sequence[str],
        stored_names: Sequence[str],
        output_names: Sequence[str],
        *,
        loss: MeanLoss | None = None,
        transposed: Collection[str] = (),
    ) -> None:
        self.forward, self.output_names, source = forward, list(output_names), forward.source
        self._loss, self._transposed, declared = loss, transposed, declared_inputs(source)
        self._opsets = loss.opsets if loss else source.opsets
        require_opsets(self._opsets)
        for name in input_names:
            if name not in declared or name in stored_names:
                raise ModelError(unknown_name("input", name, source.inputs))
        if len(set(input_names)) < len(input_names) or not (output_names or loss):
            raise ModelError("name each input once, and at least one output")
        self.inputs = {name: declared[name] for name in input_names} | dict(loss.labels if loss else {})
        self.stored = {name: source.stored[name].type for name in stored_names}
        self.stored |= {n: t.with_shape((t.shape or ())[::-1]) for n, t in self.stored.items() if n in transposed}
        self.types = [*self.inputs.values(), *self.stored.values()]
        self.graph, traced = self._trace(self.types)
        self.masks, self.statistics = traced.masks, traced.statistics
        self.types += [Type(INT64, (self.masks, KEYS_PER_MASK))] * bool(self.masks)

    def __call__(self, types: Sequence[Type]) -> Graph:
        return self._trace(types)[0]

    def for_shapes(self, shapes: Mapping[str, Shape | None]) -> Graph:
        """With these shapes for the arguments that they name."""
        pairs = zip([*self.inputs, *self.stored], self.types, strict=False)
        return self([type_.with_shape(shapes.get(name, type_.shape)) for name, type_ in pairs])

    def _trace(self, types: Sequence[Type]) -> tuple[Graph, Traced]:
        given = {name: placeholder(t, name) for name, t in zip([*self.inputs, *self.stored], types, strict=False)}
        inputs = list(given.values())
        labels = [given.pop(name) for name in self._loss.labels] if self._loss else []
        with building(self._opsets):
            traced = self.forward({name: swap_last(x) if name in self._transposed else x for name, x in given.items()})
            outputs = [self._loss.compute(traced.tensors, labels)] if self._loss else []
            outputs += [
                *(traced(name) for name in self.output_names),
                *(statistic.batch for statistic in traced.statistics),
            ]
            if needed := traced.missing_inputs(outputs):
                raise MissingInputError(needed)
            return Graph(inputs + [traced.keys] * bool(traced.masks), traced.finished(outputs)), traced

    def differentiate(self, wanted: Sequence[int]) -> Joint | None:
        """Refuses a blocked gradient before any data is seen. None if only the shapes can tell."""
        try:
            return join(self.graph, wanted, range(len(self.graph.outputs)))
        except Blocked as refusal:
            if not all(blocker.needs_shapes for blocker in refusal.blockers):
                raise
            return None
