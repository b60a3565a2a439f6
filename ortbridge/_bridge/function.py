"""Programs as torch autograd Functions. Everything that a call needs later is saved on that call's context."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.autograd import Function, forward_ad

from .. import _events
from ..errors import InputError, OrtBridgeError, UnsupportedOperatorError
from .crossing import Runner
from .plan import Plan
from .program import Program

_Tensors = Sequence[torch.Tensor]
_Gradients = Sequence[torch.Tensor | None]

_transforms_are_active = torch._C._are_functorch_transforms_active
_profiler_is_on = torch.autograd._profiler_enabled


def call(program: Program, tensors: _Tensors) -> tuple[torch.Tensor, ...]:
    """Run a program, differentiably where torch asks for that."""
    if torch.jit.is_tracing():
        raise OrtBridgeError("torch.jit.trace cannot see into an ONNX model; export that part with to_onnx")
    if _transforms_are_active():
        return _Transformable.apply(program, *tensors)
    # Forward mode ignores no_grad, and the Function is what refuses it.
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return OrtFunction.apply(program, *tensors)
    return tuple(_forward(program, tensors, ())[1])


def _run(runner: Runner, tensors: _Tensors, program: Program, name: str, step: int) -> list[torch.Tensor]:
    if not _events.hooks and not _profiler_is_on():
        return runner.run(runner.bind(tensors))
    with _events.phase("bind", program.name, step):
        feeds = runner.bind(tensors)
    torch_range = torch.profiler.record_function(f"{program.name}.{name}") if _profiler_is_on() else nullcontext()
    with torch_range, _events.phase(name, program.name, step):
        return runner.run(feeds)


def _forward(program: Program, tensors: _Tensors, wanted: tuple[bool, ...]) -> tuple[Plan, list[torch.Tensor], int]:
    step = program.next_step()
    try:
        plan = program.plan(tensors, wanted if True in wanted else ())
        return plan, _run(plan.forward, tensors, program, "forward", step), step
    except (AttributeError, IndexError, InputError, RuntimeError, TypeError, ValueError, BufferError):
        program.signature.check(tensors)  # names the argument at fault, if one is
        raise


class OrtFunction(Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        plan, results, ctx.step = _forward(program, tensors, ctx.needs_input_grad[1:])
        outputs = tuple(results[: plan.output_count])
        ctx.program, ctx.plan = program, plan
        ctx.set_materialize_grads(False)
        if plan.reached:
            ctx.save_for_backward(*tensors, *[results[position] for position in plan.kept])
            if len(plan.seeded) > 1:
                ctx.seed_types = [(outputs[position].shape, outputs[position].dtype) for position in plan.seeded]
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        program, plan, saved = ctx.program, ctx.plan, ctx.saved_tensors
        count = len(program.signature.types)
        results: list[torch.Tensor | None] = [None] * (1 + count)
        seeds = [gradients[position] for position in plan.seeded]
        absent = tuple([position for position, seed in enumerate(seeds) if seed is None])
        if len(absent) == len(seeds):
            return tuple(results)
        if torch.is_grad_enabled() or _transforms_are_active():
            return None, *_differentiable_backward(program, saved[:count], ctx.needs_input_grad[1:], gradients)
        runner, reached = plan.backward(absent)
        for position in absent:
            shape, dtype = ctx.seed_types[position]
            seeds[position] = saved[0].new_zeros(shape, dtype=dtype)
        if runner is not None:
            tensors = [saved[position] for position in plan.reads] + list(map(_dense, seeds))
            for position, gradient in zip(reached, _run(runner, tensors, program, "backward", ctx.step), strict=True):
                results[1 + position] = gradient
        if absent and plan.has_control_flow and any(g is not None and g.isnan().any() for g in results):
            # Inside a body, the zeros fed for an unused output may have met an infinite derivative.
            with suppress(UnsupportedOperatorError):
                results[1:] = _differentiable_backward(program, saved[:count], ctx.needs_input_grad[1:], gradients)
        return tuple(results)


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def _differentiable_backward(
    program: Program, inputs: _Tensors, wanted: tuple[bool, ...], gradients: _Gradients
) -> list[torch.Tensor | None]:
    seeds = {i: _dense(g) for i, g in enumerate(gradients) if g is not None and g.is_floating_point()}
    derivative, reached = program.derivative(wanted, tuple(seeds))
    found = dict(zip(reached, call(derivative, [*inputs, *seeds.values()]), strict=True)) if reached else {}
    return [found.get(position) for position in range(len(inputs))]


class _Transformable(Function):
    """The form that torch.func's transforms need. Its calls cost more, and it repeats the forward pass."""

    @staticmethod
    def forward(program: Program, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_forward(program, tensors, ())[1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.program = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        return None, *_differentiable_backward(ctx.program, ctx.saved_tensors, ctx.needs_input_grad[1:], gradients)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], program: Program, *tensors: torch.Tensor) -> Any:
        rows = [
            call(
                program,
                [t if axis is None else t.select(axis, row) for t, axis in zip(tensors, in_dims[1:], strict=True)],
            )
            for row in range(info.batch_size)
        ]
        return tuple(torch.stack(column) for column in zip(*rows, strict=True)), (0,) * len(rows[0])
