"""A function of tensors, given as a recipe for its graph, with the plans that calls have needed so far."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _events
from .._autodiff.cotangents import or_zero
from .._autodiff.cut import join, reached_inputs
from .._autodiff.refusals import Blocked, Blocker
from .._graph.dims import fresh_shape
from .._graph.ir import Graph, Origin, building, placeholder
from .._graph.types import Type
from ..errors import InputError, ModelError
from .hot_shapes import HotShapes
from .plan import Plan
from .settings import Settings, allows_tf32
from .signature import Signature

Recipe = Callable[[Sequence[Type]], Graph]

_MOST_PLANS = 32
_CPU = torch.device("cpu")
_building = threading.RLock()


def _unlock_after_fork() -> None:
    global _building
    _building = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


def _saved_tensors_are_intercepted() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


class Program:
    def __init__(self, name: str, recipe: Recipe, signature: Signature, settings: Settings) -> None:
        self.name = name
        self.signature = signature
        self.next_step = itertools.count().__next__
        self._recipe = recipe
        self._settings = settings
        self._hot = HotShapes()
        self._needs_shapes = settings.gradients == "onnxruntime"
        self._plans: dict[Any, Plan] = {}
        self._derivatives: dict[Any, tuple[Program, list[int]]] = {}

    def plan(self, tensors: Sequence[torch.Tensor], wanted: tuple[bool, ...]) -> Plan:
        """Types and static sizes are checked only for a new plan; after that the runtime notices."""
        if all([tensor.is_cpu for tensor in tensors]):  # noqa: C419 (a list is faster)
            device, tf32 = _CPU, self._settings.providers is not None and allows_tf32()
        else:
            self.signature.check(tensors)
            device, tf32 = tensors[0].device, allows_tf32()
        shapes = tuple([tensors[position].shape for position in self.signature.dynamic])
        key = (shapes, wanted, device, torch.get_num_threads(), tf32)
        plan = self._plans.get(key)
        if plan is not None and shapes in self._hot.first:
            return plan
        self.signature.check(tensors)
        with _building:
            try:
                return self._choose(key)
            except Blocked as refusal:
                if self._needs_shapes or not any(blocker.needs_shapes for blocker in refusal.blockers):
                    raise
                self._needs_shapes = True
                return self._choose(key)

    def _choose(self, key: tuple[Any, ...]) -> Plan:
        shapes, wanted, device, *_ = key
        # Sums over an empty axis are settled while building; older runtimes get them wrong.
        must_be_static = self._needs_shapes or any(0 in shape for shape in shapes)
        if self._hot.record(shapes, at_once=must_be_static):
            self._plans = {k: p for k, p in self._plans.items() if k[0] in self._hot or _is_generic(k[0])}
        # Activation checkpointing runs a call twice and needs the same saved tensors both times.
        is_static = must_be_static or shapes in self._hot.first
        if not is_static and (shapes not in self._hot or _saved_tensors_are_intercepted()):
            key = (tuple(map(len, shapes)), *key[1:])
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            with _events.phase("build", self.name):
                try:
                    self._plans[key] = self._build(key[0], wanted, device)
                except (InputError, ModelError):
                    # These sizes may not fit a branch that they never take.
                    if self._needs_shapes or _is_generic(key[0]) or not self._has_subgraphs():
                        raise
                    self._plans[key] = self._build(tuple(map(len, shapes)), wanted, device)
        return self._plans[key]

    def _has_subgraphs(self) -> bool:
        return any(node.subgraphs for node in self._recipe(self.signature.types).nodes())

    def _build(self, shapes: tuple[Any, ...], wanted: Sequence[bool], device: torch.device) -> Plan:
        """`shapes` holds the shape of each dynamic input, or only its rank."""
        types = list(self.signature.types)
        for position, shape in zip(self.signature.dynamic, shapes, strict=True):
            if not isinstance(shape, int):
                types[position] = types[position].with_shape(tuple(shape))
            elif types[position].shape is None:
                types[position] = types[position].with_shape(fresh_shape(shape))
        target = self._settings.target(device)
        try:
            return Plan(self._recipe(types), _positions(wanted), target, device, self._settings.differentiate)
        except ModelError as error:
            if "ShapeInferenceError" not in str(error):
                raise
            given = ", ".join(
                f"{self.signature.labels[p]} {list(types[p].shape or ())}" for p in self.signature.dynamic
            )
            raise (InputError(f"{given}: {error}") if given and not _is_generic(shapes) else error) from error.__cause__

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[int, ...]) -> tuple[Program, list[int]]:
        """The gradients as a program of the inputs and the output gradients, and the inputs they are for.

        It repeats the forward pass: to torch, saved values would be constants without a derivative.
        """
        if (wanted, seeded) not in self._derivatives:
            count = len(self.signature.types)

            def recipe(types: Sequence[Type]) -> Graph:
                joint = join(self._recipe(types[:count]), reached, seeded)
                # With static shapes, an input of which only the shape is read is no longer reached.
                found = dict(zip(joint.reached, joint.graph.outputs[joint.output_count :], strict=True))
                inputs = joint.graph.inputs + ([] if found else list(map(placeholder, types[count:])))
                with building(joint.graph.opsets):
                    graph = Graph(inputs, [or_zero(found.get(position), inputs[position]) for position in reached])
                _refuse_redrawing(graph)
                return graph

            forward = self._recipe(self.signature.types)
            reached = reached_inputs(forward, _positions(wanted), seeded)
            seeds = [Type(forward.outputs[position].dtype) for position in seeded]
            signature = Signature({str(i): type_ for i, type_ in enumerate([*self.signature.types, *seeds])})
            settings = self._settings.with_own_gradients()
            self._derivatives[wanted, seeded] = (
                Program(f"{self.name}.gradient", recipe, signature, settings),
                reached,
            )
        return self._derivatives[wanted, seeded]


def _positions(flags: Sequence[bool]) -> list[int]:
    return [position for position, flag in enumerate(flags) if flag]


def _is_generic(shapes: tuple[Any, ...]) -> bool:
    return bool(shapes) and isinstance(shapes[0], int)


def _refuse_redrawing(graph: Graph) -> None:
    reason = "not implemented: a second derivative would draw its random numbers again"
    origins = [node.origin or Origin(node.op_type, node.op_type) for node in graph.nodes() if node.is_random]
    if origins:
        raise Blocked([Blocker(origin.node, origin.op_type, reason) for origin in origins])
