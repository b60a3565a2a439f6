"""If. Only the branch that was taken contributes."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..._ir import control
from ..._ir.dims import fresh_shape
from ..._ir.graph import Graph, Node, Value, constant
from ..._ir.rewriting import assume_shape, behind_aliases
from ..._ir.types import STRING, UNDEFINED, numpy_dtype
from ..bodies import Linearised, evaluate, seed_for
from ..cotangents import or_zero
from ..refusals import Blocked
from ..registry import gradient, lowering
from ..sweep import Gradients

_BRANCHES = ("then_branch", "else_branch")


def _can_save(value: Value) -> bool:
    return value.type.shape is not None and value.dtype not in (UNDEFINED, STRING)


def _blank(value: Value) -> Value:
    return constant(np.zeros((0,) * value.rank, numpy_dtype(value.dtype)))


@lowering("If", takes_node=True)
def save_from_branches(node: Node, active: list[bool]) -> list[Value] | None:
    """Each branch also puts out what its gradient reads, and blanks in place of the other's values."""
    steps = [Linearised(node.attrs[name], active[1:]) for name in _BRANCHES]
    first, second = (
        [
            value
            for value in step.worth_saving(_can_save)
            if behind_aliases(value) not in set(map(behind_aliases, step.outputs))
        ]
        for step in steps
    )
    if not first and not second:
        return None
    extras = [*first, *map(_blank, second)], [*map(_blank, first), *second]
    attrs = {
        name: Graph(node.attrs[name].inputs, [*step.outputs, *extra])
        for name, step, extra in zip(_BRANCHES, steps, extras, strict=True)
    }
    types = [value.type for value in node.outputs]
    types += [value.type.with_shape(fresh_shape(value.rank)) for value in (*first, *second)]
    return list(Node("If", node.inputs, attrs, types, captures=node.captures).outputs)


@gradient("If", takes_node=True)
def if_(node: Node, gradients: Gradients, wanted: list[bool]) -> list[Value | None]:
    condition, *captures = node.inputs
    traces, blockers = [], []
    for name in _BRANCHES:
        step = Linearised(node.attrs[name], wanted[1:])
        seeds = [None if g is None else seed_for(value) for g, value in zip(gradients, step.outputs, strict=True)]
        known = {behind_aliases(inner): outer for inner, outer in zip(step.outputs, node.outputs, strict=True)}
        known = {inner: outer for inner, outer in known.items() if inner.node is not None}
        known.update(zip(node.attrs[name].inputs, captures, strict=True))
        known.update((seed, g) for seed, g in zip(seeds, gradients, strict=True) if seed is not None and g is not None)
        try:
            traces.append((step.pull_back(seeds)[0], known))
        except Blocked as error:
            blockers += error.blockers
    if blockers:
        raise Blocked(blockers)
    used = [index for index in range(len(captures)) if any(found[index] is not None for found, _ in traces)]

    def branch(found: list[Value | None], known: dict[Value, Value]) -> list[Value]:
        given = {index: value for index in used if (value := found[index]) is not None}
        given = dict(zip(given, evaluate(list(given.values()), known), strict=True))
        return [assume_shape(or_zero(given.get(i), captures[i]), captures[i].type.shape) for i in used]

    results = control.cond(condition, partial(branch, *traces[0]), partial(branch, *traces[1])) if used else []
    by_index = dict(zip(used, results, strict=True))
    return [None, *map(by_index.get, range(len(captures)))]
