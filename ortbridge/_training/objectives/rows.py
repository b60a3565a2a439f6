"""Where a model's values have their rows, and whether the rows of a batch affect each other."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..._compile.forward import Forward
from ..._ir import traits
from ..._ir.axes import AxisFlow, Place, follow
from ..._ir.builder import op
from ..._ir.dims import Dim, Shape, describe, fresh_dim
from ..._ir.graph import Node, Value, placeholder
from ..._ir.rewriting import assume_shape
from ..._ir.tensors import move_axis, squeeze
from ..._ir.types import FLOAT, Type
from ..._model.protos import printable
from ..._model.source import Source
from ..._tracing.modes import EVAL
from ..._tracing.tracer import look_up
from ...errors import InputError, ModelError

Tensors = Mapping[str, Value]

_UNLIKELY_SIZE = 1009  # a prime, so that no other size of the model is a multiple of it
_SUMS_OVER_ROWS = frozenset(
    {"ReduceL1", "ReduceMean", "ReduceSum", "ReduceSumSquare", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
)
_LINEAR = traits.VIEWS | traits.CASTS | _SUMS_OVER_ROWS | {"Add", "Neg", "Sub", "Sum"}


def fixed_rows(inputs: Mapping[str, Type]) -> int | None:
    sizes = [type_.shape[0] for type_ in inputs.values() if type_.shape]
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def split_out(x: Value, place: Place, size: Any) -> tuple[Value, int]:
    """`x` with the merged axis at `place` as an axis of its own, and that axis. `size` is as `Value.dim` gives it."""
    axis, outer, inner = place
    if outer == inner == 1:
        return x, axis
    before, after = ([part if isinstance(part, int) else -1] * (part != 1) for part in (outer, inner))
    if before == after == [-1]:
        raise ModelError("an output merges its rows or classes with two axes of unknown size; reshape it in the model")
    sizes = x.dims()
    return op.Reshape(x, [*sizes[:axis], *before, size, *after, *sizes[axis + 1 :]]), axis + len(before)


class RowAxis(NamedTuple):
    """Where one value has its rows. `place` is None if that is not known, and `refusal` then says why."""

    place: Place | None
    shape: Shape | None  # as probed
    refusal: str = ""

    def first(self, x: Value, batch: Value) -> Value:
        """`x`, which may come from any trace, with the rows of `batch` on axis 0."""
        rows, count, (place, shape, _) = batch.dim(0), batch.shape[0], self
        if place is None or shape is None:
            if count != 1:
                raise ModelError(self.refusal)
            return x if x.type.shape and x.shape[0] == 1 else op.Reshape(x, [1, -1])
        if x.type.shape is None or x.rank != len(shape):  # as after a Squeeze that names no axes
            sizes = [size if isinstance(size, int) else -1 for size in shape]
            sizes[place.axis] = rows if place.outer == place.inner == 1 else -1
            x = op.Reshape(x, sizes)
        y, axis = split_out(x, place, rows)
        if y.shape[axis] != count:
            y = op.Reshape(y, [*y.dims()[:axis], rows, *y.dims()[axis + 1 :]])
        # Axes of size 1 that come before the rows, or that only made a column of them, say nothing.
        idle = [a for a in range(axis if y.rank == x.rank else y.rank) if a != axis and y.shape[a] == 1]
        y = move_axis(squeeze(y, idle), axis - sum(a < axis for a in idle), 0)
        return assume_shape(y, (count, *y.shape[1:]))


def _declaring(source: Source, names: Collection[str], rows: Dim) -> Source:
    """The same file, traced as if these inputs declared so many rows."""
    source = copy.copy(source)
    source.inputs = {
        name: type_.with_shape((rows, *type_.shape[1:])) if name in names and type_.shape else type_
        for name, type_ in source.inputs.items()
    }
    return source


class Probe:
    """The model traced in eval mode, to follow the first axis of its inputs to the `wanted` values.

    `mixed_by` is None where each row gets in a batch what it gets alone. A file with a fixed batch size then
    takes any, if traced as `source`: as it stands where that is shown to keep the rows apart, and else
    `is_grouped`, batched over groups of its own size. `with_rows` names all inputs that may come with rows.
    With `is_total` the wanted value is a loss, which may end in a sum or a mean over the rows.
    """

    def __init__(
        self,
        source: Source,
        inputs: Mapping[str, Type],
        wanted: Callable[[Tensors], Sequence[Value]],
        with_rows: Collection[str],
        *,
        is_total: bool = False,
        may_group: bool = True,
    ) -> None:
        self._inputs, self._is_total = inputs, is_total
        self.fixed, self.is_grouped = fixed_rows(inputs), False
        self.source = source if self.fixed is None else _declaring(source, with_rows, fresh_dim())
        self._trace(fresh_dim(), wanted)
        self.general = self.tensors, self.batch  # for any number of rows that the model may run on
        self.mixed_by, mixers = self._blame(), self._flow.mixers
        self.is_mixed_for_certain = self.mixed_by is not None and mixers.get(self.mixed_by, False)
        if self.mixed_by is not None and all(node.kind in traits.RESHAPES for node in mixers):
            self._trace(_UNLIKELY_SIZE, wanted)  # some shapes can be worked out for numbers only
            if self._blame() is None:
                self.mixed_by = None
            else:
                self._trace(fresh_dim(), wanted)
        if self.mixed_by is None or self.fixed is None:
            return
        self.source = _declaring(source, with_rows, self.fixed)
        self._trace(self.fixed, wanted)
        self.general = self.tensors, self.batch
        if self.fixed > 1 and (mixer := next(filter(None, map(self._flow.mixed_by, self._values)), None)):
            self.mixed_by, self.is_mixed_for_certain = mixer, self._flow.mixers.get(mixer, False)
        elif may_group:
            self._own_places = {name: self._flow.place(look_up(self.tensors, name)) for name in self.tensors}
            self.mixed_by, self.is_grouped = None, True
            self._trace(fresh_dim(), wanted)

    def _trace(self, rows: Dim, wanted: Callable[[Tensors], Sequence[Value]]) -> None:
        self.rows = rows
        types = {name: t.with_shape((rows, *t.shape[1:])) if t.shape else t for name, t in self._inputs.items()}
        given = {name: placeholder(type_, name) for name, type_ in types.items()}
        self.tensors = Forward(self.source, EVAL)(given).tensors
        self.inputs = list(given.values())
        self._axes = {value: 0 for value in self.inputs if value.type.shape}
        self.batch = next(iter(self._axes), placeholder(Type(FLOAT, (rows,))))
        self._values = wanted(self.tensors)
        self._flow = follow(self._values, self._axes)

    def _blame(self) -> Node | None:
        if len(self._axes) < len(self.inputs):  # an input of unknown rank, which cannot be followed
            return next((value.node for value in self._values), None)
        values = _summed_values(self._flow, self._values) if self._is_total else self._values
        return next((node for value in values if (node := self._flow.mixed_by(value))), None)

    def require_rows(self, count: Dim) -> None:
        if self.mixed_by is not None and self.fixed not in (None, count):
            how = (
                "mixes the rows" if self.is_mixed_for_certain else "is not known to keep the rows apart at other sizes"
            )
            raise InputError(
                f"the model cannot take a batch of {count if isinstance(count, int) else 'any number of'} rows: it is "
                f"fixed at {self.fixed}, and {printable(str(self.mixed_by.blamed))} {how}; pass "
                f"batch_size={self.fixed} and a multiple of {self.fixed} rows"
            )

    def row_axis(self, value: Value, name: str) -> RowAxis:
        """For a value of this probe that is, or stands for, the tensor `name`."""
        if self.is_grouped:
            return RowAxis((self.fixed != 1 and self._own_places.get(name)) or Place(0), value.type.shape)
        flow = self._flow if self._flow.depends(value) else follow([value], self._axes)
        place, shape = flow.place(value), value.type.shape
        declared = {item.name: item.type.tensor_type.shape.dim for item in self.source.proto.graph.output}.get(name, ())
        if shape is None and declared:
            shape = tuple(dim.dim_value or fresh_dim() for dim in declared)
        if place is None and shape is not None:
            # The graph does not tell, but the shape may. A wrong size is found when the model runs.
            firsts = (item.type.tensor_type.shape.dim[:1] for item in self.source.proto.graph.input)
            names = {dim.dim_param for dims in firsts for dim in dims} - {""}
            guesses = (
                [axis for axis, size in enumerate(shape) if size == self.rows],
                [axis for axis, dim in enumerate(declared) if dim.dim_param in names and len(declared) == len(shape)],
                [axis for axis, size in enumerate(shape) if not isinstance(size, int)],
            )
            place = next((Place(axes[0]) for axes in guesses if len(axes) == 1), None)
        mixer = flow.mixed_by(value)
        refusal = (
            f"the graph does not show which axis of {name!r}, of shape {describe(shape)}, holds the rows"
            f"{printable(f', after {mixer.blamed}') if mixer else ''}; the rows must be the first axis of every input. "
            "Pass batch_size=1, or give that axis of the output the name of the inputs' first axis"
        )
        return RowAxis(place, shape, refusal)


def _summed_values(flow: AxisFlow, losses: Sequence[Value]) -> list[Value]:
    """The values whose sums or means over the rows a loss adds up, or else the part of it that does not."""
    found, pending, seen = [], list(losses), set()
    while pending:
        node = (value := pending.pop()).node
        if node is None or value in seen or flow.mixed_by(value) is None:
            continue
        seen.add(value)
        operands = [operand for operand in node.operands if flow.depends(operand)]
        is_scaled = (
            node.kind in ("Div", "Mul") and len(operands) == 1 and (node.kind == "Mul" or operands[0] is node.inputs[0])
        )
        if (is_scaled or node.kind in _LINEAR) and flow.place(value) is None:
            pending += operands
        else:
            found.append(value)
    return found
