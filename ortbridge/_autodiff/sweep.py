"""The reverse sweep. It knows no operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._ir.graph import Node, Value, building, next_serial, ordered_nodes, placeholder
from .._ir.rewriting import assume_shape
from . import cotangents
from .activity import active_outputs
from .dispatch import apply_rule, lower
from .refusals import Blocked, Blocker
from .registry import NotDifferentiableError

Gradients = Sequence[Value | None]
Pullback = Callable[[Gradients], list[Value | None]]

_REFUSALS = (NotImplementedError, NotDifferentiableError, Blocked)


def vjp(of: Sequence[Value], wrt: Sequence[Value], *, also: Sequence[Value] = ()) -> tuple[list[Value], Pullback]:
    """Prepare to differentiate `of` with respect to `wrt`.

    Lowering may restate the forward pass, so use the returned values in place of `[*of, *also]`. The
    pullback takes a gradient for each of `of` and gives one for each of `wrt`; None is zero in both. It
    raises `Blocked`, listing every node that a gradient cannot pass.
    """
    sweep = _Sweep(of, wrt, also)
    return [sweep.current(value) for value in (*of, *also)], sweep.pull_back


class _Sweep:
    def __init__(self, of: Sequence[Value], wrt: Sequence[Value], also: Sequence[Value]) -> None:
        self._of, self._wrt = of, wrt
        self._replaced: dict[Value, Value] = {}
        self._active = set(wrt)
        self._tape: list[Node] = []
        self._failures: dict[Node, Exception] = {}
        oldest = min(((v.node or v).serial for v in wrt), default=next_serial()) - 1
        needed, targets = set(ordered_nodes(of, after=oldest)), set(wrt)
        for node in ordered_nodes([*of, *also], after=oldest):
            self._record(node, node in needed)
            self._active.update(self.current(value) for value in node.outputs if value in targets)

    def current(self, value: Any) -> Any:
        return self._replaced.get(value, value)

    def _record(self, original: Node, is_needed: bool) -> None:
        """Move a node onto the lowered values, and if a gradient may pass through it, lower it onto the tape."""
        node = original
        if any(value in self._replaced for value in node.inputs):
            node = node.copy([self.current(value) for value in node.inputs])
            self._replaced.update(zip(original.outputs, node.outputs, strict=True))
        if not is_needed or not (outputs := active_outputs(node, self._active)):
            return
        start = next_serial()
        try:
            lowered = lower(node, [value in self._active for value in node.inputs])
        except _REFUSALS as error:
            lowered, self._failures[node] = None, error  # which matters only if a gradient arrives
        if lowered is None:
            self._active.update(outputs)
            self._tape.append(node)
            return
        for inner in ordered_nodes(lowered, after=start):
            self._record(inner, True)
        self._replaced.update(zip(original.outputs, map(self.current, lowered), strict=True))

    def pull_back(self, gradients: Gradients) -> list[Value | None]:
        found: dict[Value, Value] = {}
        blockers: list[Blocker] = []

        def accumulate(value: Value, gradient: Value) -> None:
            gradient = assume_shape(gradient, value.type.shape)
            found[value] = cotangents.add(found[value], gradient) if value in found else gradient

        for value, gradient in zip(map(self.current, self._of), gradients, strict=True):
            if gradient is not None and value in self._active:
                accumulate(value, gradient)
        for node in reversed(self._tape):
            arriving = [found.get(value) for value in node.outputs]
            if all(gradient is None for gradient in arriving):
                continue
            origin = node.blamed
            with building(origin=origin._replace(direction="backward") if origin.direction == "forward" else origin):
                try:
                    if node in self._failures:
                        raise self._failures[node]
                    for value, gradient in apply_rule(node, arriving, [x in self._active for x in node.inputs]):
                        accumulate(value, gradient)
                except _REFUSALS as error:
                    blockers += reversed(Blocker.explain(node, origin, error))
                    # Stand-ins let the sweep go on to find the blockers further up.
                    for value in filter(self._active.__contains__, node.inputs):
                        found[value] = placeholder(cotangents.cotangent_type(value))
        if blockers:
            raise Blocked(blockers[::-1])
        return [found.get(self.current(value)) for value in self._wrt]
