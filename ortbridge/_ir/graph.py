"""Typed, immutable values and nodes. A graph is whatever its outputs depend on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .dims import Shape
from .traits import RANDOM
from .types import FLOATS, Type, dtype_name, onnx_dtype

# From here on, the operators that we emit keep their signatures.
LOWEST_WORKING_OPSET = 20


class Origin(NamedTuple):
    """The user's node that a node works for, and in which direction: forward, backward, loss or update."""

    node: str
    op_type: str
    direction: str = "forward"

    def __str__(self) -> str:
        return f"node {self.node!r} ({self.op_type})"


class UnknownRankError(NotImplementedError):
    def __init__(self) -> None:
        super().__init__("the rank of one of its tensors is not known before the model runs")


class Context(NamedTuple):
    opsets: Mapping[str, int]
    origin: Origin | None


_DEFAULT_CONTEXT = Context({"": LOWEST_WORKING_OPSET}, None)
_context: ContextVar[Context] = ContextVar("ortbridge_context", default=_DEFAULT_CONTEXT)
context = _context.get

# Inputs are always made before their readers, so serial numbers are a topological order.
next_serial = itertools.count().__next__


class building:
    """Set the opsets and the origin of the nodes made inside. A class, since every pass enters it for every node."""

    __slots__ = ("_opsets", "_origin", "_token")

    def __init__(self, opsets: Mapping[str, int] | None = None, origin: Origin | None = None) -> None:
        self._opsets, self._origin = opsets, origin

    def __enter__(self) -> None:
        opsets, origin = _context.get()
        self._token = _context.set(Context(self._opsets or opsets, self._origin or origin))

    def __exit__(self, *error: object) -> None:
        _context.reset(self._token)


def _emit(op_type: str, *inputs: Any, **attributes: Any) -> Value:
    return Value.emit(op_type, inputs, attributes)[0]


def _operator(op_type: str, *, reflected: bool = False, one_is_neutral: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        if one_is_neutral and isinstance(other, int | float) and other == 1:
            return self
        return _emit(op_type, other, self) if reflected else _emit(op_type, self, other)

    return apply


class Value:
    """A tensor in a graph: a node's output, a constant (`data`), or a placeholder (neither).

    `content` is what is known of a small tensor's elements: the data, or an object array of sizes,
    symbols and None for unknown.
    """

    __slots__ = ("content", "data", "name", "node", "serial", "type")
    __array_ufunc__ = None  # makes `array * value` call __rmul__
    emit: ClassVar[Callable[..., Sequence[Value]]]  # set by the builder, which imports this module

    def __init__(self, type_: Type, node: Node | None = None, name: str | None = None) -> None:
        self.type = type_
        self.node = node
        self.name = name
        self.data: np.ndarray | None = None
        self.content: np.ndarray | None = None
        self.serial = next_serial()

    @property
    def dtype(self) -> int:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        if self.type.shape is None:
            raise UnknownRankError
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.type.dtype in FLOATS

    @property
    def is_tensor(self) -> bool:
        return not self.type.containers

    def dim(self, axis: int) -> Any:
        """The size of an axis: an int where it is static, else an int64 value of shape [1]."""
        if self.type.shape is None:
            return _emit("Gather", _emit("Shape", self), [axis])
        size = self.shape[axis]
        if isinstance(size, int):
            return size
        axis %= self.rank
        return _emit("Shape", self, start=axis, end=axis + 1)

    def dims(self) -> list[Any]:
        return [self.dim(axis) for axis in range(self.rank)]

    __add__ = _operator("Add")
    __radd__ = _operator("Add", reflected=True)
    __sub__ = _operator("Sub")
    __rsub__ = _operator("Sub", reflected=True)
    __mul__ = __rmul__ = _operator("Mul", one_is_neutral=True)
    # Div truncates integers, which is floor division for sizes.
    __truediv__ = __floordiv__ = _operator("Div", one_is_neutral=True)
    __rtruediv__ = __rfloordiv__ = _operator("Div", reflected=True)
    __mod__ = _operator("Mod")
    __pow__ = _operator("Pow", one_is_neutral=True)
    __matmul__ = _operator("MatMul")
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")
    __and__ = _operator("And")
    __or__ = _operator("Or")

    def __neg__(self) -> Value:
        return _emit("Neg", self)

    def __invert__(self) -> Value:
        return _emit("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value while the graph is being built")

    def __repr__(self) -> str:
        source = self.name or (self.node.op_type if self.node else "")
        return f"<{source} {'/'.join((*self.type.containers, dtype_name(self.dtype)))} {self.type.shape}>"


def constant(data: np.ndarray, name: str | None = None) -> Value:
    value = Value(Type(onnx_dtype(data.dtype), data.shape), name=name)
    value.data = value.content = data
    return value


def placeholder(type_: Type, name: str | None = None) -> Value:
    return Value(type_, name=name)


class Node:
    """One operator. Omitted optional inputs are None.

    Subgraphs are closed: the outer values they read are the node's last `captures` inputs, and the last
    inputs of each subgraph. A node with a `body` stands for that graph, and is written out as it.
    `rule` is the user's gradient rule: before differentiation, such a node may be copied but not restated.
    """

    __slots__ = "attrs body captures domain inputs kind op_type origin outputs rule serial".split()  # noqa: SIM905

    def __init__(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any],
        types: Iterable[Type],
        *,
        domain: str = "",
        captures: int = 0,
        body: Graph | None = None,
    ) -> None:
        self.op_type = op_type
        self.domain = domain
        self.kind = f"{domain}.{op_type}" if domain else op_type
        self.inputs: tuple[Any, ...] = tuple(inputs)
        self.attrs = attrs
        self.captures = captures
        self.body = body
        self.rule: Callable[..., Any] | None = None
        self.origin = _context.get().origin
        self.serial = next_serial()
        self.outputs = tuple([Value(type_, self) for type_ in types])

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def blamed(self) -> Origin:
        """Its origin; for a node that works for none of the user's, its own operator."""
        return self.origin or Origin(self.op_type, self.op_type)

    @property
    def subgraphs(self) -> list[Graph]:
        if not self.attrs and self.body is None:
            return []
        return [attr for attr in (*self.attrs.values(), self.body) if isinstance(attr, Graph)]

    @property
    def is_random(self) -> bool:
        if self.op_type == "Dropout":
            training = self.inputs[2] if len(self.inputs) > 2 else None
            return training is not None and (training.data is None or bool(training.data))
        return self.op_type in RANDOM or any(node.is_random for graph in self.subgraphs for node in graph.nodes())

    def copy(self, inputs: Sequence[Value | None], attrs: Mapping[str, Any] | None = None) -> Node:
        """The same operation on other inputs of the same types."""
        types = [output.type for output in self.outputs]
        attrs = self.attrs if attrs is None else attrs
        node = Node(self.op_type, inputs, attrs, types, domain=self.domain, captures=self.captures, body=self.body)
        node.origin, node.rule = self.origin, self.rule
        for new, old in zip(node.outputs, self.outputs, strict=True):
            new.name, new.content = old.name, old.content
        return node

    def __repr__(self) -> str:
        return f"{self.kind}{self.inputs} {dict(self.attrs)} -> {self.outputs}"


def ordered_nodes(outputs: Iterable[Value], *, stop: Collection[Value] = (), after: int = -1) -> list[Node]:
    """The nodes that `outputs` need, in running order, leaving out what is behind `stop` or too old."""
    found: set[Node] = set()
    pending: list[Value | None] = list(outputs)
    while pending:
        value = pending.pop()
        if value is None or value in stop:
            continue
        node = value.node
        if node is not None and node.serial > after and node not in found:
            found.add(node)
            pending.extend(node.inputs)
    return sorted(found, key=attrgetter("serial"))


def values_read(outputs: Collection[Value], stop: Collection[Value] = ()) -> set[Value]:
    """Everything that computing `outputs` from the values in `stop` touches."""
    return {*outputs, *(value for node in ordered_nodes(outputs, stop=stop) for value in node.operands)}


def downstream(nodes: Iterable[Node], values: Iterable[Value]) -> set[Value]:
    """These values, and all that the nodes, which are in running order, compute from them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


@dataclass(eq=False)
class Graph:
    """A function from placeholders to values. It is never changed."""

    inputs: list[Value]
    outputs: list[Value]
    opsets: Mapping[str, int] = field(default_factory=lambda: _context.get().opsets)
    _nodes: Sequence[Node] | None = field(default=None, init=False, repr=False)

    def nodes(self) -> Sequence[Node]:
        if self._nodes is None:
            self._nodes = tuple(ordered_nodes(self.outputs))
        return self._nodes

    def all_nodes(self) -> Iterator[Node]:
        """Those of its subgraphs too."""
        for node in self.nodes():
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.all_nodes()
