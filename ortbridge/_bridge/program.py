"""A function of torch tensors, with the plans that its calls have needed so far."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .._autodiff.cut import reached_inputs
from .._compile.derivatives import GraphMaker, pullback, pushforward, vectorised
from .._compile.plan import Plan
from .._compile.shapes import ShapeCache
from .._ir.dims import fresh_dim
from .._ir.types import Type
from .._tracing.user_rules import UserRules
from .crossing import Runner, can_cross
from .settings import Settings
from .signature import Signature

_CPU = torch.device("cpu")


def _saved_tensors_are_intercepted() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


class Program:
    def __init__(
        self,
        name: str,
        make: GraphMaker,
        signature: Signature,
        settings: Settings,
        rules: UserRules,
        recompute: bool = False,
    ) -> None:
        self.name, self.signature = name, signature
        self.next_step = itertools.count().__next__
        self._make, self._settings, self._rules, self._recompute = make, settings, rules, recompute
        # Not a method: a cycle would keep the sessions until the next garbage collection.
        build = partial(_build, make, settings, rules, recompute)
        self._plans = ShapeCache(name, signature.types, build, needs_shapes=settings.gradients == "onnxruntime")
        self._derived: dict[Any, Any] = {}

    def plan(self, tensors: Sequence[torch.Tensor], wanted: tuple[bool, ...]) -> Plan:
        """Types and static sizes are checked only for a new plan; after that the runtime notices."""
        if all([tensor.is_cpu for tensor in tensors]):  # noqa: C419 (a list is faster)
            device = _CPU
        else:
            self.signature.check(tensors)
            device = tensors[0].device
        shapes = tuple([tensors[position].shape for position in self._plans.dynamic])
        options = (wanted, device, torch.get_num_threads(), self._settings.arithmetic(device))
        if (plan := self._plans.find(shapes, options)) is not None:
            return plan
        self.signature.check(tensors)
        # Activation checkpointing runs a call twice and needs the same saved tensors both times.
        return self._plans.get(shapes, options, repeatable=_saved_tensors_are_intercepted())

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[int, ...]) -> tuple[Program, list[int]]:
        """The gradients as a program of the inputs and the output gradients, and the inputs they are for."""
        if (key := ("gradient", wanted, seeded)) not in self._derived:
            self._rules.pin()
            forward = self._make(self.signature.types)
            reached = reached_inputs(forward, _positions(wanted), seeded)
            types = [*self.signature.types, *(Type(forward.outputs[position].dtype) for position in seeded)]
            self._derived[key] = self._derive("gradient", pullback(self._make, reached, seeded), types), reached
        return self._derived[key]

    def tangent(self, moved: tuple[int, ...], seeded: tuple[int, ...]) -> Program:
        """The tangents of the `seeded` outputs, as a program of the inputs and the tangents of the `moved` ones."""
        if (key := ("tangent", moved, seeded)) not in self._derived:
            self._rules.pin()
            types = [*self.signature.types, *(self.signature.types[position] for position in moved)]
            self._derived[key] = self._derive("tangent", pushforward(self._make, moved, seeded), types)
        return self._derived[key]

    def batched(self, stacked: tuple[int, ...], may_draw: bool) -> Program:
        """The program for many examples at once, along a new first axis of the `stacked` inputs and all outputs."""
        if (key := ("vmap", stacked, may_draw)) not in self._derived:
            types, size = list(self.signature.types), fresh_dim()
            for position in stacked:
                shape = types[position].shape
                types[position] = types[position].with_shape(None if shape is None else (size, *shape))
            self._derived[key] = self._derive("vmap", vectorised(self._make, stacked, may_draw), types)
        return self._derived[key]

    def _derive(self, suffix: str, make: GraphMaker, types: Sequence[Type]) -> Program:
        signature = Signature({str(position): type_ for position, type_ in enumerate(types)})
        settings = self._settings.with_own_gradients()
        return Program(f"{self.name}.{suffix}", make, signature, settings, self._rules, self._recompute)


def _build(
    make: GraphMaker,
    settings: Settings,
    rules: UserRules,
    recompute: bool,
    types: Sequence[Type],
    wanted: Sequence[bool],
    device: torch.device,
    *torch_settings: Any,
) -> Plan:
    target, load = settings.target(device), partial(Runner, device=device)
    plan = Plan(make(types), _positions(wanted), target, settings.differentiate, load, can_cross, recompute)
    if wanted:
        rules.pin()
    return plan


def _positions(flags: Sequence[bool]) -> list[int]:
    return [position for position, flag in enumerate(flags) if flag]
