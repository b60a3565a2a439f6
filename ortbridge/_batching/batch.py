"""What batching rules are written in: the batch, one node's operands, and the registry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._ir.attributes import schema_of
from .._ir.builder import emit, op
from .._ir.dims import Shape, fresh_shape, product
from .._ir.graph import Node, Value
from .._ir.registry import entered
from .._ir.rewriting import assume_shape
from .._ir.tensors import reshape, squeeze, unsqueeze
from .._ir.types import Type


class Batch:
    """The new first axis. A stack [B, N, ...] may also be known *folded*, as [B·N, ...].

    Convolutions need that form. Remembering it lets a chain of such nodes run with no reshape in between.
    """

    def __init__(self, stack: Value) -> None:
        self.dim, self.size = (stack.type.shape or fresh_shape(1))[0], stack.dim(0)
        self._folded: dict[Value, Value] = {}

    def shape(self, example: Value) -> Shape | None:
        return None if example.type.shape is None else (self.dim, *example.shape)

    def dims(self, stack: Value) -> list[Any]:
        """The sizes of one example, as `Value.dims` gives them."""
        folded = self._folded.get(stack)
        return stack.dims()[1:] if folded is None else [stack.dim(1), *folded.dims()[1:]]

    def repeat(self, shared: Value) -> Value:
        if shared.type.shape is None:
            return op.Expand(shared, [self.size, op.Shape(shared)])
        return assume_shape(op.Expand(shared, [self.size, *[1] * shared.rank]), self.shape(shared))

    def folded(self, stack: Value) -> Value | None:
        return self._folded.get(stack)

    def fold(self, stack: Value) -> Value:
        if stack not in self._folded:
            rows, *rest = self.dims(stack)
            folded = squeeze(stack, [1]) if stack.shape[1] == 1 else reshape(stack, [self.size * rows, *rest])
            self._folded[stack] = assume_shape(folded, (product(stack.shape[:2]), *stack.shape[2:]))
        return self._folded[stack]

    def unfold(self, folded: Value, example: Value, rows: Any) -> Value:
        """The stack of `example`, whose first axis has the size `rows`."""
        if example.shape[0] == 1:
            stack = unsqueeze(folded, [1])
        else:
            stack = reshape(folded, [self.size, rows, *folded.dims()[1:]])
        stack = assume_shape(stack, self.shape(example))
        self._folded[stack] = folded
        return stack


class BatchedNode(NamedTuple):
    """A node for one example, and its inputs in the batch: stacks where `varies`. All ranks are known."""

    batch: Batch
    node: Node
    inputs: list[Any]
    varies: list[bool]

    def attr(self, name: str) -> Any:
        schema = schema_of(self.node.op_type, self.node.domain)
        return self.node.attrs.get(name, schema.defaults.get(name) if schema else None)

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def only(self, *positions: int) -> bool:
        """Whether all other inputs are shared."""
        return all(position in positions for position, varies in enumerate(self.varies) if varies)

    def stack(self, position: int) -> Value:
        x = self.inputs[position]
        return x if self.varies[position] else self.batch.repeat(x)

    def dims(self, position: int) -> list[Any]:
        x = self.inputs[position]
        return self.batch.dims(x) if self.varies[position] else x.dims()

    def aligned(self, position: int, rank: int) -> Value:
        """An input, shaped to broadcast against a stack of examples of that rank."""
        x = self.inputs[position]
        return unsqueeze(x, range(1, 2 + rank - x.rank)) if self.varies[position] else x

    def same(self, inputs: Sequence[Any], shapes: Sequence[Shape | None] = (), **attrs: Any) -> Sequence[Value]:
        """The node's operator on other inputs. The results have these shapes, or else those of its stacks."""
        node = self.node
        shapes = shapes or [self.batch.shape(y) for y in node.outputs]
        types = [Type(y.dtype, shape) for y, shape in zip(node.outputs, shapes, strict=True)]
        return emit(node.op_type, inputs, {**node.attrs, **attrs}, len(types), node.domain, types)


def shifted(axis: Any) -> Any:
    """An example's axis, or a tensor of them, as the stack's. Counted from the end they are the same."""
    if isinstance(axis, Value):
        return op.Where(axis < 0, axis, axis + 1)
    return axis if axis < 0 else axis + 1


# A rule returns the stacks of the node's outputs, or None for a case that it does not cover.
BatchingRule = Callable[[BatchedNode], Value | Sequence[Value] | None]
RULES: dict[str, BatchingRule] = {}
batching = partial(entered, RULES)
