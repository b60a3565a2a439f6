"""A damaged model gets one of our errors, or what the runtime computes for it; never a crash or a hang."""

import sys
import traceback

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor
from onnx.reference import ReferenceEvaluator

import ortbridge
from ortbridge._model.source import Source
from ortbridge._runtime.failures import is_out_of_memory
from tests.models import parse, randn, run

from .capped import run_capped
from .files import dense, in_constant_nodes

X = randn(2, 3)
SIGNATURE = "g (float[N, 3] X) => (float[N, ?] Y)"
MODELS = [
    dense(),
    in_constant_nodes(dense(9)),
    parse(
        f"""{SIGNATURE} {{
            a = Reshape(X, shape) b = Conv<pads = [1, 0, 1, 0]>(a, k) c = BatchNormalization(b, s, s, s, s)
            d = MaxPool<kernel_shape = [2, 1]>(c) e = Resize<mode = "linear">(d, "", scales) f = Pad(e, pads)
            Y = Flatten(f) }}""",
        shape=[-1, 1, 3, 1],
        k=randn(2, 1, 2, 1),
        s=np.float32([1, 2]),
        scales=np.float32([1, 1, 1.5, 2]),
        pads=[0, 0, 1, 0, 0, 0, 0, 1],
    ),
    parse(
        f"""{SIGNATURE} {{
            a, b = Split<axis = 1, split = [1, 2]>(X) c = Concat<axis = 1>(b, a) d = Transpose<perm = [1, 0]>(c)
            e = Gather(d, at) f = Gemm<transA = 1>(e, w) m = ReduceMean<axes = [1]>(f) n = Sub(f, m)
            o = Slice(n, start, end, start) Y = Softmax(o) }}""",
        opset=11,
        at=[2, 0],
        w=randn(2, 4),
        start=[1],
        end=[3],
    ),
    parse(
        f"""{SIGNATURE} {{
            a = local.Scale<by = 2.0>(X)
            flag = Greater(trips, zero)
            b = If(flag) <then_branch = t () => (float[N, 3] y) {{ y = Mul(a, w) }},
                else_branch = e () => (float[N, 3] z) {{ z = Neg(a) }}>
            Y = Scan<num_scan_inputs = 1, body = s (float[N, 3] h, float v) => (float[N, 3] r) {{
                r = Add(h, v) }}>(b, w)
        }}
        <domain: "local", opset_import: ["": 18]>
        Scale <by> (x) => (y) {{ c = Constant<value_float: float = @by>() y = Mul(x, c) }}""",
        domains={"local": 1},
        w=randn(3),
        trips=2,
        zero=0,
    ),
    parse(
        f"""{SIGNATURE} {{
            a = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(X)
            Y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0], intercepts = [1.0]>(a) }}""",
        domains={"ai.onnx.ml": 1},
    ),
]
NUMBERS = [0, 1, 2, 3, -1, 7, 100, 2**31 - 1]


def fields_of(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for child in value if hasattr(value, "extend") else [value]:
                yield from fields_of(child)


def damage_a_field(model, rng):
    def pick(options):
        return options[rng.integers(len(options))]

    fields = list(fields_of(model))
    message, field, value = pick(fields)
    replacements = {
        int: NUMBERS[:4] if field.enum_type else NUMBERS,
        float: [0.0, -1.0, np.inf, np.nan],
        bytes: [b"", bytes(8), b"\xff" * 16],
        str: ["", *(v for _, _, v in fields if isinstance(v, str))],
    }
    if not hasattr(value, "extend"):
        if type(value) in replacements and rng.random() < 0.8:
            setattr(message, field.name, pick(replacements[type(value)]))
        else:
            message.ClearField(field.name)
        return
    index, action = int(rng.integers(len(value))), rng.integers(3)
    if action == 0:
        del value[index]
    elif action == 1 or type(value[index]) not in replacements:
        value.append(value[index])
    else:
        value[index] = pick(replacements[type(value[index])])


def damaged(seed):
    rng = np.random.default_rng(seed)
    data = bytearray(MODELS[seed % len(MODELS)].SerializeToString())
    if rng.random() < 0.3:
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        return bytes(data)
    model = onnx.ModelProto.FromString(bytes(data))
    for _ in range(rng.integers(1, 3)):
        damage_a_field(model, rng)
    return model.SerializeToString()


def outcome(data):
    try:
        weights = ortbridge.trainable_weights(data)
        Source.load(data).with_values(weights)
        ortbridge.onnx_rename_weights(data)
        derived = ortbridge.gradient_model(data, ["X", *weights])
    except ortbridge.OrtBridgeError:
        return "refused"
    try:
        expected = run(onnx.ModelProto.FromString(data), {"X": X})
    except Exception:
        return "not runnable"
    try:
        seeds = {item.name: np.ones_like(y) for item, y in zip(derived.graph.input[1:], expected, strict=False)}
        results = run(derived, {"X": X} | seeds)
    except Exception as error:
        if not (isinstance(error, MemoryError) or is_out_of_memory(error)):
            raise
        return "not runnable"  # under the cap, with sizes that the damage made huge
    if any(y.size > 2**20 for y in expected):
        return "not runnable"  # comparing would pass the cap
    if not np.allclose(results[0], expected[0], rtol=1e-4, atol=1e-5, equal_nan=True):
        # The runtime itself loses a Scan's state if the body returns its input without a node between.
        expected = ReferenceEvaluator(onnx.ModelProto.FromString(data)).run(None, {"X": X})
    for got, wanted in zip(results, expected, strict=False):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return "right"


def outcomes(first, count):
    found = {}
    for seed in range(first, first + count):
        print(seed, file=sys.stderr, flush=True)  # names the culprit if the process dies
        try:
            result = outcome(damaged(seed))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            result = f"{place.filename}:{place.lineno}: {type(error).__name__}: {str(error)[:200]}"
        found.setdefault(result, []).append(seed)
    return found


def test_the_undamaged_models_are_right():
    assert {outcome(model.SerializeToString()) for model in MODELS} == {"right"}


@pytest.mark.parametrize(("first", "count"), [(0, 400), pytest.param(400, 8000, marks=pytest.mark.slow)])
def test_damaged_models(first, count):
    found = run_capped(outcomes, first, count, megabytes=1000, seconds=count // 10)
    assert len(found.pop("refused")) > count / 4
    assert len(found.pop("right")) > count / 10
    found.pop("not runnable", None)
    assert found == {}
