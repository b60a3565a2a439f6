"""Random window geometries, against what the installed runtime computes."""

from dataclasses import replace

import numpy as np
import pytest

import ortbridge
from ortbridge._ir.builder import emit
from ortbridge._ir.graph import placeholder
from ortbridge._ir.types import FLOAT, Type
from tests.models import run

from .harness import F, S, check_model, gradients

OPERATORS = ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"]


def random_sample(op_type, rng):
    def pick(low, high, count):
        return rng.integers(low, high + 1, count).tolist()

    rank = int(rng.integers(1, 3))
    sizes, kernel = pick(1, 7, rank), pick(1, 3, rank)
    attrs = {"strides": pick(1, 3, rank), "dilations": pick(1, 2, rank) if rng.random() < 0.4 else [1] * rank}
    if rng.random() < 0.5:
        attrs["pads"] = [int(rng.integers(taps)) for taps in kernel * 2]
    else:
        attrs["auto_pad"] = str(rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
    if op_type == "AveragePool":
        attrs["count_include_pad"] = int(rng.integers(2))
    if op_type.endswith("Pool"):
        return S(op_type, F(2, 2, *sizes), kernel_shape=kernel, ceil_mode=int(rng.integers(2)), opset=20, **attrs)
    if op_type == "ConvTranspose":
        attrs["output_padding"] = [int(rng.integers(stride)) for stride in attrs["strides"]]
        if rng.random() < 0.3:
            attrs["output_shape"] = [size * stride for size, stride in zip(sizes, attrs["strides"], strict=True)]
    return S(op_type, F(2, 4, *sizes), F(4, 2, *kernel), group=2, opset=20, **attrs)


def has_empty_window(sample):
    """The maximum of nothing is arbitrary: older runtimes give different ones with and without indices."""
    return sample.op_type == "MaxPool" and run(*replace(sample, outputs=2).model(dynamic=True))[0].min() < -1e30


def runnable_samples(op_type, count):
    rng = np.random.default_rng(OPERATORS.index(op_type))
    while count:
        sample = random_sample(op_type, rng)
        try:
            (y,) = run(*sample.model(dynamic=True))
        except Exception:
            continue  # the runtime refuses this geometry
        if y.size and not has_empty_window(sample):
            count -= 1
            yield sample, y


@pytest.mark.parametrize("op_type", OPERATORS)
def test_inferred_sizes_are_the_runtimes(op_type):
    known = 0
    for sample, y in runnable_samples(op_type, 60):
        (value,) = emit(op_type, [placeholder(Type(FLOAT, x.shape)) for x in sample.inputs], sample.attrs)
        assert all(isinstance(ours, str) or ours == size for ours, size in zip(value.shape, y.shape, strict=True))
        known += value.shape == y.shape
    assert known > 30


@pytest.mark.parametrize("op_type", OPERATORS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_gradient_matches_a_directional_difference(op_type, dynamic):
    rng, checked = np.random.default_rng(0), 0
    for sample, y in runnable_samples(op_type, 25):
        model, feeds = sample.model(dynamic)
        try:
            (seed,), ours, _, _ = gradients(model, feeds, [y])
        except ortbridge.UnsupportedOperatorError as error:
            assert "SAME padding" in str(error)
            continue
        checked += 1
        for (name, x), gradient in zip(feeds.items(), ours, strict=True):
            step = rng.uniform(-2e-3, 2e-3, x.shape).astype(np.float32)
            (up,), (down,) = (run(model, feeds | {name: x + sign * step}) for sign in (1, -1))
            expected = ((up - down) * seed).sum() / 2
            assert (gradient * step).sum() == pytest.approx(expected, abs=3e-5, rel=5e-3), sample.attrs
    assert checked > 15


def test_a_window_without_a_maximum_passes_no_gradient_to_others():
    x = np.array([[[1, 2], [-np.inf, -np.inf]]], np.float32)
    model, feeds = S("MaxPool", x, kernel_shape=[2]).model()
    derived = ortbridge.gradient_model(model)
    seed = {derived.graph.input[1].name: np.array([[[3], [5]]], np.float32)}
    assert run(derived, feeds | seed)[1][0, 0].tolist() == [0, 3]


def test_same_padding_is_refused_only_where_runtimes_disagree():
    def sample(size):
        return S("Conv", F(1, 1, size), F(1, 1, 1), strides=[4], auto_pad="SAME_LOWER")

    check_model(*sample(6).model())
    with pytest.raises(ortbridge.UnsupportedOperatorError, match="explicit pads"):
        ortbridge.gradient_model(sample(8).model()[0])
