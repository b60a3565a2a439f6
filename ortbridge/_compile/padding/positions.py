"""The real positions of a batch, as graph values: where they lie in a tensor, and moving them in and out of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

from ..._autodiff.custom import with_gradient
from ..._ir.axes import Place
from ..._ir.builder import op
from ..._ir.checks import zero_if_all
from ..._ir.dims import Dim, Shape, input_size, product, typical_size
from ..._ir.graph import Origin, Value, building
from ..._ir.rewriting import assume_shape
from ..._ir.size_sources import SizeSources
from ..._ir.tensors import along, arange, cast, full, reshape, scalar
from ..._ir.types import BOOL, INT32, INT64

ORIGIN = Origin("padding_mask", "Padding")


class TokenLayout(NamedTuple):
    """Where the mask's two axes lie in a tensor. An axis of size 1 is nowhere.

    With `whole_rows` the token axis is gone, and only rows without any real token count as masked.
    """

    row: Place | None
    token: Place | None
    whole_rows: bool = False


class Positions:
    def __init__(self, mask: Value, sizes: SizeSources) -> None:
        self.counts: tuple[Dim, Dim] = mask.shape[0], mask.shape[1]
        row, token = (None if count == 1 else Place(axis) for axis, count in enumerate(self.counts))
        self.of_inputs = TokenLayout(row, token)
        self.sizes, self._failures = sizes, list[Value]()
        with building(origin=ORIGIN):
            self._real = cast(mask, BOOL)
            self._flat = reshape(self._real, [sizes.size(product(self.counts))])

    def leading_axes(self, layout: TokenLayout, shape: Shape) -> int:
        """How many first axes hold exactly the positions, in order; 0 if that is not so or other sizes vary."""
        last = layout.token or layout.row
        if last is None or layout.whole_rows or last.inner != 1:
            return 0
        count = last.axis + 1
        is_row_major = layout.row is None or product([*shape[: layout.row.axis], layout.row.outer]) == 1
        is_exact = product(shape[:count]) == product(self.counts)
        return count if is_row_major and is_exact and all(isinstance(size, int) for size in shape[count:]) else 0

    def is_real(self, layout: TokenLayout, shape: Shape) -> Value:
        """Booleans that broadcast to `shape`."""

        def numbers(place: Place | None, count: Dim) -> Value:
            if place is None:
                return full([1] * len(shape), 0, INT64)
            outer, size, inner = self.sizes.sizes([place.outer, count, place.inner])
            found = arange(size) if place == Place(place.axis) else arange(size * outer * inner) // inner % size
            return reshape(
                along(found, place.axis, len(shape)), [1] * place.axis + [-1] + [1] * (len(shape) - place.axis - 1)
            )

        rows = numbers(layout.row, self.counts[0])
        if layout.whole_rows:
            return op.Gather(cast(op.ReduceMax(cast(self._real, INT32), [1], keepdims=0), BOOL), rows)
        return op.Gather(
            self._flat, rows * scalar(self.sizes.size(self.counts[1])) + numbers(layout.token, self.counts[1])
        )

    @cached_property
    def _indices(self) -> tuple[Value, Value]:
        """The real positions; and for each position its number among those, or their count if it is masked."""
        with building(origin=ORIGIN):
            typical = typical_size(product(self.counts))
            kept = op.Squeeze(op.NonZero(self._flat), [0])
            kept = kept if typical is None else assume_shape(kept, (input_size(max(1, typical // 2), least=0),))
            return kept, op.Where(self._flat, op.CumSum(cast(self._flat, INT64), scalar(0)) - 1, op.Size(kept))

    def packed(self, x: Value, leading: int) -> Value:
        """The real positions of the `leading` axes, along the last of those; the others get size 1."""
        rest, (kept, slots) = list(x.shape[leading:]), self._indices
        flat = reshape(x, [self.sizes.size(product(self.counts)), *rest])
        rows = with_gradient(lambda xs: [op.Gather(*xs[:2])], [flat, kept, slots], _spread_gradient)[0]
        return reshape(rows, [*[1] * (leading - 1), kept.dim(0), *rest]) if leading > 1 else rows

    def reshaped(self, rows: Value, leading: int, rest: Sequence[Dim]) -> Value:
        return reshape(rows, [*[1] * (leading - 1), self._indices[0].dim(0), *rest])

    def unpacked(self, rows: Value, leading: int, shape: Shape) -> Value:
        """With zeros at the masked positions."""
        flat = self.reshaped(rows, 1, shape[leading:]) if leading > 1 else rows
        whole = with_gradient(lambda xs: [_spread(xs[0], xs[2])], [flat, *self._indices], _gather_gradient)[0]
        return assume_shape(reshape(whole, self.sizes.sizes(shape)), shape)

    def require(self, holds: Value, origin: Origin) -> None:
        """Make a run fail, at a node of this origin, unless every element holds."""
        self._failures.append(zero_if_all(holds, origin))

    def checked(self, value: Value) -> Value:
        """The value, computed only after all that is required."""
        if not self._failures or not value.is_tensor or not (value.is_float or value.dtype in (BOOL, INT32, INT64)):
            return value
        self._failures = [reduce(op.Add, self._failures)]
        zero = cast(self._failures[0], value.dtype)
        return value | zero if value.dtype == BOOL else value + zero


def _spread(rows: Value, slots: Value) -> Value:
    return op.Gather(op.Concat(rows, full([1, *rows.shape[1:]], 0, rows.dtype), axis=0), slots)


# No position is taken twice, so each gradient is a Gather of whole rows, where Gather's own is a slow scatter.
def _spread_gradient(inputs: list[Value], outputs: Any, gradients: list[Any], wanted: Any) -> list[Value | None]:
    return [_spread(gradients[0], inputs[2]), None, None]


def _gather_gradient(inputs: list[Value], outputs: Any, gradients: list[Any], wanted: Any) -> list[Value | None]:
    return [op.Gather(gradients[0], inputs[1]), None, None]
