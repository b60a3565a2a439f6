"""Gradient checks derived from ONNX's own node test cases. `python -m tests.rules.conformance` lists them."""

import sys
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import ortbridge
from ortbridge._runtime.session import require_opsets
from ortbridge.testing import check_gradients
from tests.models import session

# Float inputs that decide a shape.
SIZES = {("Resize", 1), ("Resize", 2), ("Upsample", 1), ("OneHot", 0), ("OneHot", 1)}


class Verdict(NamedTuple):
    case: str
    result: str  # right, wrong or refused; anything else says why the case proves nothing
    operators: frozenset = frozenset()
    detail: str = ""


def newest_opset():
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        try:
            require_opsets({"": opset})
        except ortbridge.ModelError:
            continue
        return opset


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _tensors(value):
    return [t for item in value for t in _tensors(item)] if isinstance(value, list) else [_array(value)]


def _is_float(value):
    return any(isinstance(t, np.ndarray) and t.dtype in (np.float16, np.float32, np.float64) for t in _tensors(value))


def prepare(case, dynamic):
    """The model with its axes and shapes as initializers, in an opset that the runtime loads; its feeds."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = min(max(model.ir_version, 4), 10 if newest_opset() <= 21 else 13)
    for opset in model.opset_import:
        opset.version = opset.version if opset.domain else min(opset.version, newest_opset())
    graph, feeds = model.graph, {}
    sizes = {name for node in graph.node for i, name in enumerate(node.input) if (node.op_type, i) in SIZES}
    for item, value in zip(list(graph.input), map(_array, case.data_sets[0][0]), strict=True):
        if item.type.HasField("tensor_type") and (item.name in sizes or not _is_float(value)):
            graph.initializer.append(numpy_helper.from_array(value, item.name))
            graph.input.remove(item)
            continue
        feeds[item.name] = value
        for dim in item.type.tensor_type.shape.dim if dynamic else ():
            dim.ClearField("dim_value")
    return model, feeds


def _agree(got, expected, rtol=1e-3, atol=1e-5):
    got, expected = _tensors(list(got)), _tensors(list(expected))
    return len(got) == len(expected) and all(
        np.shape(a) == b.shape and np.allclose(a, b, *((1e-2, 1e-2) if b.dtype == np.float16 else (rtol, atol)), True)
        for a, b in zip(got, expected, strict=True)
        if _is_float(b)
    )


def _ones_like(value):
    return [np.ones_like(item) for item in value] if isinstance(value, list) else np.ones_like(value)


def _check(model, feeds, outputs):
    derived = ortbridge.gradient_model(model)
    seeds = [_ones_like(y) for y in outputs if _is_float(y)]
    names = [item.name for item in derived.graph.input[len(feeds) :]]
    results = session(derived).run(None, feeds | dict(zip(names, seeds, strict=True)))
    assert _agree(results[: len(outputs)], outputs, atol=1e-4), "the outputs changed"
    onnx.checker.check_model(derived, full_check=True)
    check_gradients(model, feeds, wrt=[name for name, value in feeds.items() if _is_float(value)], elements=12)


def judge(case, dynamic=False):
    inputs, expected = case.data_sets[0]
    if not (_is_float(list(inputs)) and _is_float(list(expected))):
        return Verdict(case.name, "no floats")
    try:
        model, feeds = prepare(case, dynamic)
        outputs = session(model).run(None, feeds)
        assert _agree(outputs, expected, max(case.rtol, 1e-3), max(case.atol, 1e-4))
    except Exception:
        return Verdict(case.name, "not reproduced by the runtime")
    if not any(map(_is_float, feeds.values())):
        return Verdict(case.name, "no floats")
    try:
        _check(model, feeds, outputs)
    except ortbridge.UnsupportedOperatorError as error:
        operators = frozenset(blocker.op_type.split(",")[0] for blocker in error.blockers)
        return Verdict(case.name, "refused", operators, error.blockers[0].reason)
    except Exception as error:
        if any(text in str(error) for text in ("hold NaN", "draws random numbers", "no derivative can be measured")):
            return Verdict(case.name, "not measurable", detail=str(error))
        return Verdict(case.name, "wrong", detail=f"{type(error).__name__}: {error}")
    return Verdict(case.name, "right")


def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return collect_testcases(None)


if __name__ == "__main__":
    chosen = [case for case in cases() if any(word in case.name for word in sys.argv[1:] or [""])]
    for shapes in ("static", "dynamic"):
        verdicts = [judge(case, shapes == "dynamic") for case in chosen]
        for verdict in verdicts:
            if verdict.result in ("wrong", "refused", "not measurable"):
                print(verdict.result, verdict.case, *verdict.operators, " ".join(verdict.detail.split())[:300])
        print(shapes, dict(Counter(verdict.result for verdict in verdicts)), flush=True)
