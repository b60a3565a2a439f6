"""Programs as torch autograd Functions. Everything that a call needs later is saved on that call's context."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import (
    GradInterpreter,
    JvpInterpreter,
    VmapInterpreter,
    retrieve_current_functorch_interpreter,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction

from .. import _events
from .._compile.plan import Plan
from .._tuning.zero_rows import MOST_ROWS_KEPT
from ..errors import InputError, OrtBridgeError, UnsupportedOperatorError
from .crossing import Runner
from .program import Program

_Tensors = Sequence[torch.Tensor]
_Gradients = Sequence[torch.Tensor | None]

_transforms_are_active = torch._C._are_functorch_transforms_active
_is_legacy_batched = functorch.is_legacy_batchedtensor
_DEEPEST_LEGACY_VMAP = 8
_profiler_is_on = torch.autograd._profiler_enabled


def call(program: Program, tensors: _Tensors) -> tuple[torch.Tensor, ...]:
    """Run a program, differentiably where torch asks for that."""
    if torch.jit.is_tracing():
        raise OrtBridgeError(
            "torch.jit.trace cannot see into an ONNX model; export the network with ortbridge.export_onnx"
        )
    if _transforms_are_active() or _has_tangents(tensors):
        program.signature.check(tensors)  # the programs derived from it know neither names nor unbatched shapes
        return _transformed(program, tensors)
    if torch.is_grad_enabled():
        return OrtFunction.apply(program, *tensors)
    return tuple(_forward(program, tensors, ())[1])


def _has_tangents(tensors: Sequence[Any]) -> bool:
    level = forward_ad._current_level
    return level >= 0 and any(
        isinstance(t, torch.Tensor) and torch._unpack_dual(t, level)[1] is not None for t in tensors
    )


def _call_derived(program: Program, tensors: _Tensors) -> tuple[torch.Tensor, ...]:
    """`is_grads_batched` and `vectorize=True` batch gradients with torch's older vmap, which calls no rule of ours."""
    if not any(map(_is_legacy_batched, tensors)):
        return _transformed(program, tensors)
    for level in range(_DEEPEST_LEGACY_VMAP, 0, -1):
        # A tensor that is not batched at this level comes back repeated no times.
        stacks = [torch._remove_batch_dim(t, level, 0, 0) if _is_legacy_batched(t) else None for t in tensors]
        found = {position: stack for position, stack in enumerate(stacks) if stack is not None and len(stack)}
        if found:
            arguments = [found.get(position, t) for position, t in enumerate(tensors)]
            results = _call_derived(program.batched(tuple(found), True), arguments)
            return tuple(torch._add_batch_dim(result, 0, level) for result in results)
    raise InputError("cannot batch over no gradients")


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
        is_batched = any([seed is not None and _is_legacy_batched(seed) for seed in seeds])  # noqa: C419 (faster)
        if torch.is_grad_enabled() or _transforms_are_active() or is_batched or _has_tangents(seeds):
            return None, *_differentiable_backward(program, saved[:count], ctx.needs_input_grad[1:], gradients)
        runner, reached = plan.backward(absent, plan.can_skip_rows and any(map(_has_zero_rows, seeds)))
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


def _has_zero_rows(gradient: torch.Tensor | None) -> bool:
    if gradient is None or gradient.ndim < 2 or gradient.layout is not torch.strided or not gradient.numel():
        return False
    most = MOST_ROWS_KEPT * gradient.numel() / gradient.shape[-1]
    # One column tells a dense gradient at once.
    return bool(gradient[..., 0].count_nonzero() < most and gradient.any(-1).sum() < most)


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def _differentiable_backward(
    program: Program, inputs: _Tensors, wanted: tuple[bool, ...], gradients: _Gradients
) -> list[torch.Tensor | None]:
    seeds = {i: _dense(g) for i, g in enumerate(gradients) if g is not None and g.is_floating_point()}
    derivative, reached = program.derivative(wanted, tuple(seeds))
    results = _call_derived(derivative, [*inputs, *seeds.values()]) if reached else ()
    found = dict(zip(reached, results, strict=True))
    return [found.get(position) for position in range(len(inputs))]


def _transformed(program: Program, tensors: _Tensors) -> tuple[torch.Tensor, ...]:
    """Take off the innermost of torch.func's transforms, or else forward mode, and call what remains.

    torch does this for any Function that has a vmap rule, but it makes a class and walks several pytrees at
    each level of each call. For a small model that costs more than the model.
    """
    if not _transforms_are_active():
        if _has_tangents(tensors):
            return _OneLevel.apply(None, program, *tensors)
        tensors = list(map(functorch.unwrap_if_dead, tensors))
        if torch.is_grad_enabled() and any([t.requires_grad for t in tensors]):  # noqa: C419 (faster)
            return OrtFunction.apply(program, *tensors)
        return tuple(_forward(program, tensors, ())[1])
    transform, tensors = retrieve_current_functorch_interpreter(), list(map(functorch.unwrap_if_dead, tensors))
    if isinstance(transform, GradInterpreter | JvpInterpreter):
        with enable_single_level_autograd_function():
            return _OneLevel.apply(transform, program, *map(transform._cptr.lift, tensors))
    if not isinstance(transform, VmapInterpreter):
        raise OrtBridgeError("torch.func.functionalize cannot see into an ONNX model")
    level, may_draw = transform.level(), transform.randomness() != "same"
    pairs = [functorch._unwrap_batched(t, level) for t in tensors]
    stacked = tuple([position for position, (_, axis) in enumerate(pairs) if axis is not None])
    with transform.lower():
        if not stacked:
            return _transformed(program, tensors)
        results = _transformed(program.batched(stacked, may_draw), [t.movedim(a, 0) if a else t for t, a in pairs])
    return tuple([functorch._add_batch_dim(result, 0, level) for result in results])


class _OneLevel(_SingleLevelFunction):
    """A call as one grad or jvp transform sees it. Its derivatives are programs that repeat the forward pass."""

    apply: Any

    @staticmethod
    def forward(ctx: Any, transform: Any, program: Program, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if transform is None:
            outputs = _forward(program, tensors, ())[1]
        else:
            level = transform.level()
            inner = [functorch._unwrap_for_grad(t, level) for t in tensors]
            # Both modes are off in here, and the outer transforms need them. `lower` restores what the caller set.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), transform.lower():
                results = _transformed(program, inner)
            outputs = [functorch._wrap_for_grad(result, level) for result in results]
        ctx.program, ctx.is_float = program, [y.is_floating_point() for y in outputs]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        found = _differentiable_backward(ctx.program, ctx.saved_tensors, ctx.needs_input_grad[2:], gradients)
        return None, None, *found

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[torch.Tensor | None, ...]:
        given = {position: tangent for position, tangent in enumerate(tangents[2:]) if tangent is not None}
        seeded = tuple([position for position, is_float in enumerate(ctx.is_float) if is_float])
        program, inputs = ctx.program.tangent(tuple(given), seeded), ctx.saved_tensors
        results = iter(_call_derived(program, [*inputs, *given.values()]) if seeded else ())
        return tuple([next(results) if is_float else None for is_float in ctx.is_float])
