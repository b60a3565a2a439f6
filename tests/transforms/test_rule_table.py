"""Every row of the rule table: in forward mode against reverse mode, and batched against a loop."""

from collections import Counter

import numpy as np
import pytest

from ortbridge import gradient_model
from tests.models import session, skip_unless_opset
from tests.rules.harness import load_or_skip
from tests.rules.samples import SAMPLES

from .checks import check_batched, check_forward_mode, is_float, like, operators, with_vectors

_seen = Counter()
ROWS = {}
for _sample in SAMPLES:
    _seen[_sample.op_type] += 1
    ROWS[f"{_sample.op_type}-{_seen[_sample.op_type]}"] = _sample

every_row = pytest.mark.parametrize(
    ("name", "shapes"),
    [
        pytest.param(name, shapes, marks=[] if name.endswith("-1") and shapes == "static" else pytest.mark.slow)
        for name in ROWS
        for shapes in ("static", "dynamic")
    ],
)

# With its first fed input batched, some row of each of these runs as a loop over that node.
LOOPED = {"BitCast", "CenterCropPad", "Compress", "DequantizeLinear", "MatMulIntegerToFloat", "MaxRoiPool"}
LOOPED |= {"MaxUnpool", "Range", "Resize", "ReverseSequence", "RoiAlign", "TensorScatter", "Unique"}


def loaded(name, shapes):
    skip_unless_opset(ROWS[name].opset)
    model, feeds = ROWS[name].model(shapes == "dynamic")
    load_or_skip(model)
    return model, feeds


@every_row
def test_forward_mode_is_the_transpose_of_reverse_mode(name, shapes):
    check_forward_mode(*loaded(name, shapes))


def three_of(array, op_type):
    """Whatever sets a size must stay the same: integers that are no indices, limits and regions."""
    if is_float(array) and op_type != "Range" and (op_type, array.ndim) != ("Resize", 1):
        return [np.asarray(array * factor, array.dtype) for factor in (1, 0.9, 0.75)]
    is_index = op_type in ("Gather", "GatherElements", "OneHot", "Where")
    return [np.roll(array, k * is_index) if op_type != "GatherElements" else np.roll(array, k, 0) for k in range(3)]


def check_choices(name, shapes, model, feeds, choices):
    plain, size = session(model), 3 if shapes == "static" else None
    examples = {key: three_of(array, ROWS[name].op_type) for key, array in feeds.items()}
    return [check_batched(model, feeds, {key: examples[key] for key in keys}, size, plain) for keys in choices]


@every_row
def test_batched_is_as_a_loop(name, shapes):
    model, feeds = loaded(name, shapes)
    choices = dict.fromkeys([*((key,) for key in feeds), tuple(feeds)])
    first = check_choices(name, shapes, model, feeds, choices)[0]
    if shapes == "static" and operators(first).count("Loop") > operators(model).count("Loop"):
        assert ROWS[name].op_type in LOOPED


@pytest.mark.slow
@every_row
def test_batched_gradient_is_as_a_loop(name, shapes):
    model, feeds = loaded(name, shapes)
    derived = gradient_model(model)
    everything = with_vectors(derived, feeds, like(session(model).run(None, feeds), 0))
    seeds = list(everything)[len(feeds) :]
    floats = [key for key, array in everything.items() if is_float(array)]
    check_choices(name, shapes, derived, everything, [[floats[0], *seeds] if shapes == "static" else floats])
