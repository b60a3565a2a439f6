"""The table's row type, and the checks that every row goes through."""

import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ortbridge
from ortbridge._compile.forward import Forward
from ortbridge._compile.model_function import ModelFunction
from ortbridge._compile.plan import Plan
from ortbridge._model.source import Source
from ortbridge._runtime.target import Target
from tests.models import parse, run, session, skip_unless_opset, value_info
from tests.special import IS_OLD_RUNTIME

from .skips import lacks_kernel


def _distinct(shape, low, high):
    """Shuffled, evenly spread values: no ties, so that a small step crosses no kink."""
    size = int(np.prod(shape))
    rng = np.random.default_rng(zlib.crc32(repr((shape, low, high)).encode()))
    values = low + (high - low) * (rng.permutation(size) + rng.uniform(0.3, 0.7, size)) / max(size, 1)
    return values.reshape(shape).astype(np.float32)


def F(*shape, low=-2.0, high=2.0):
    """A float input, which is differentiated."""
    return _distinct(shape, low, high)


def P(*shape):
    """A positive float input."""
    return F(*shape, low=0.5, high=2.5)


@dataclass
class Const:
    """An input stored as an initializer. Plain lists and ints are stored as int64."""

    array: np.ndarray


@dataclass
class Sample:
    """One node. Arrays are fed at run time, and the float ones are differentiated."""

    op_type: str
    inputs: tuple
    attrs: dict = field(default_factory=dict)
    outputs: int = 1
    opset: int = 18
    domain: str = ""
    step: float = 4e-3
    tolerance: float = 5e-3
    # A function of the fed float tensors, for where differences mislead: ties, kinks, straight-through.
    torch: object = None
    not_in: tuple = ()  # names of float types in which a plain session cannot run this row; see skips.py

    def model(self, dynamic=False, dtype=np.float32):
        """The model and its feeds."""
        names, feeds, initializers = [], {}, []
        for index, item in enumerate(self.inputs):
            names.append("" if item is None else f"x{index}")
            if item is None:
                continue
            array = np.asarray(item.array if isinstance(item, Const) else item)
            array = array.astype(dtype) if array.dtype == np.float32 else array
            if isinstance(item, np.ndarray):
                feeds[names[-1]] = array
            else:
                array = array.astype(np.int64) if isinstance(item, list | int) else array
                initializers.append(numpy_helper.from_array(array, names[-1]))
        outputs = [f"y{index}" for index in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.op_type, names, outputs, domain=self.domain, **self.attrs)],
            "sample",
            [value_info(n, a, [None] * a.ndim if dynamic and _may_vary(a) else None) for n, a in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            initializers,
        )
        opsets = {self.domain: 1, "": self.opset}
        imports = [helper.make_opsetid(*item) for item in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=9), feeds


def _may_vary(array):
    """A short integer vector is a shape or a list of axes, whose length decides a rank."""
    return array.dtype.kind == "f" or array.ndim != 1


def S(op_type, *inputs, outputs=1, opset=18, domain="", step=4e-3, tolerance=5e-3, torch=None, not_in=(), **attrs):
    return Sample(op_type, inputs, attrs, outputs, opset, domain, step, tolerance, torch, not_in)


def is_float(array):
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def load_or_skip(model):
    try:
        return session(model)
    except Exception:
        if any(lacks_kernel(node.op_type, "float32") for node in model.graph.node):
            pytest.skip("the runtime has no kernel for the forward pass")
        raise


def _sums_nothing_wrongly(model, feeds):
    has_products = any(node.op_type in ("MatMul", "Conv") for node in model.graph.node)
    return IS_OLD_RUNTIME and has_products and any(is_float(x) and not x.size for x in feeds.values())


def gradients(model, feeds, outputs, optimise=False):
    """Random gradients for the float outputs, and ours for the float inputs."""
    rng = np.random.default_rng(1)
    seeds = [np.asarray(rng.uniform(-1, 1, y.shape), y.dtype) for y in outputs if is_float(y)]
    derived = ortbridge.gradient_model(model)
    seed_names = [item.name for item in derived.graph.input[len(feeds) :]]
    all_feeds = feeds | dict(zip(seed_names, seeds, strict=True))
    results = session(derived, optimise).run(None, all_feeds)
    if _sums_nothing_wrongly(derived, all_feeds):
        pytest.skip("this runtime's products over an empty axis can be NaN")
    if not optimise:
        for got, expected in zip(results, outputs, strict=False):
            if is_float(expected):
                tolerance = 1e-2 if expected.dtype == np.float16 else 1e-4
                np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)
    return seeds, results[len(outputs) :], derived, all_feeds


def differences(forward, feeds, seeds, name, step):
    def objective(array):
        outputs = filter(is_float, forward.run(None, feeds | {name: array}))
        return sum(float((y.astype(np.float64) * seed).sum()) for y, seed in zip(outputs, seeds, strict=True))

    x = feeds[name]
    result = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        up, down = x.copy(), x.copy()
        up[index] += step
        down[index] -= step
        result[index] = (objective(up) - objective(down)) / (float(up[index]) - float(down[index]))
    return result


def check_model(model, feeds, step=4e-3, tolerance=5e-3, reference=None):
    """Compare our gradients with finite differences, or with torch's of the reference function.

    Returns the gradient model and its feeds.
    """
    forward = load_or_skip(model)
    outputs = forward.run(None, feeds)
    seeds, ours, derived, all_feeds = gradients(model, feeds, outputs)
    names = [name for name, array in feeds.items() if is_float(array)]
    if reference is None:
        expected = [differences(forward, feeds, seeds, name, step) for name in names]
    else:
        expected = _torch_gradients(reference, [feeds[name] for name in names], seeds)
    optimised = gradients(model, feeds, outputs, optimise=True)[1]
    for name, got, fused, wanted in zip(names, ours, optimised, expected, strict=True):
        assert (got.shape, got.dtype) == (feeds[name].shape, feeds[name].dtype), name
        scale = max(1.0, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, err_msg=name)
        np.testing.assert_allclose(fused, got, rtol=0, atol=tolerance * scale, err_msg=f"{name}, optimised")
    return derived, all_feeds


def check_tuned(model, derived, all_feeds, tolerance=1e-4):
    """The two tuned halves that a module runs give what the gradient model gives."""
    source = Source.load(model)
    inputs, seeds = [all_feeds[name] for name in source.inputs], list(all_feeds.values())[len(source.inputs) :]
    graph = ModelFunction(Forward(source), list(source.inputs), [], source.output_names).graph
    wanted = [position for position, x in enumerate(inputs) if is_float(x)]
    plan = Plan(graph, wanted, Target(threads=1))
    results = plan.forward.run(inputs)
    found = plan.gradients(inputs, results, seeds)
    ours = [*results[: plan.output_count], *(found.get(k, np.zeros_like(inputs[k])) for k in wanted)]
    for got, expected in zip(ours, run(derived, all_feeds), strict=True):
        if is_float(expected):
            allowed = max(tolerance, 4 * np.finfo(expected.dtype).eps) * max(1.0, _largest_finite(expected))
            np.testing.assert_allclose(got, expected, rtol=0, atol=allowed, strict=True, err_msg="tuned")


def _largest_finite(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _float_outputs(outputs):
    return [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y.is_floating_point()]


def _torch_gradients(reference, arrays, seeds):
    import torch

    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    outputs = _float_outputs(reference(*tensors))
    found = torch.autograd.grad(outputs, tensors, list(map(torch.tensor, seeds)), materialize_grads=True)
    return [gradient.numpy() for gradient in found]


@cache
def _reduces_empty_tensors_over_no_axes():
    text = "g (float[0,3] X, int64[0] A) => (Y) { Y = ReduceSum<noop_with_empty_axes=1>(X, A) }"
    return run(parse(text), {"X": F(0, 3), "A": np.zeros(0, np.int64)})[0].shape != (0, 3)


@contextmanager
def _skipping_known_runtime_fault(sample):
    """Undoing a dynamic broadcast of an empty tensor is an error in old runtimes, never a wrong number."""
    try:
        yield
    except Exception as error:
        is_empty = any(is_float(x) and not x.size for x in sample.inputs)
        if is_empty and "running Reshape node" in str(error) and _reduces_empty_tensors_over_no_axes():
            pytest.skip("this runtime ignores noop_with_empty_axes for an empty tensor")
        raise


def check_sample(sample, dynamic):
    skip_unless_opset(sample.opset)
    model, feeds = sample.model(dynamic)
    with _skipping_known_runtime_fault(sample):
        derived, all_feeds = check_model(model, feeds, sample.step, sample.tolerance, sample.torch)
        check_tuned(model, derived, all_feeds)
    assert {node.domain for node in derived.graph.node} <= {"", sample.domain}
    onnx.checker.check_model(derived, full_check=True)


def check_second_order(sample):
    """The gradient model is a model like any other."""
    skip_unless_opset(sample.opset)
    with _skipping_known_runtime_fault(sample):
        _check_second_order(sample)


def _check_second_order(sample):
    model, feeds = sample.model(dynamic=True)
    _, _, derived, all_feeds = gradients(model, feeds, load_or_skip(model).run(None, feeds))
    if sample.torch is None:
        check_model(derived, all_feeds, sample.step, 4 * sample.tolerance)
        return
    count = sum(map(is_float, feeds.values()))
    seeds, ours, *_ = gradients(derived, all_feeds, session(derived).run(None, all_feeds))
    expected = _torch_gradients(_with_gradients(sample.torch, count), filter(is_float, all_feeds.values()), seeds)
    for got, wanted in zip(ours, expected, strict=True):
        assert np.isfinite(got).all()
        # At some singular points torch's second derivative is not finite, and any number will do.
        wanted = np.where(np.isfinite(wanted), wanted, got)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=4 * sample.tolerance * max(1.0, _largest_finite(wanted)))


def _with_gradients(reference, count):
    """What the gradient model of `reference` computes, from `count` inputs and then the output gradients."""
    import torch

    def function(*tensors):
        outputs = _float_outputs(reference(*tensors[:count]))
        return *outputs, *torch.autograd.grad(outputs, tensors[:count], tensors[count:], create_graph=True)

    return function


def check_precision(sample, dtype):
    """Wherever the forward pass runs in another float type, so does the gradient."""
    skip_unless_opset(sample.opset)
    model, feeds = sample.model(dtype=dtype)
    try:
        outputs = session(model).run(None, feeds)
    except Exception:
        if dtype.__name__ in sample.not_in or lacks_kernel(sample.op_type, dtype.__name__):
            pytest.skip("the forward pass does not run in this type")
        raise
    ours = gradients(model, feeds, outputs)[1]
    single, _ = sample.model()
    rounded = {name: a.astype(np.float32) if a.dtype == dtype else a for name, a in feeds.items()}
    expected = gradients(single, rounded, session(single).run(None, rounded))[1]
    for got, wanted, x in zip(ours, expected, filter(is_float, feeds.values()), strict=True):
        assert got.dtype == x.dtype
        tolerance = (3e-2 if dtype == np.float16 else 1e-3) * max(1.0, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)
