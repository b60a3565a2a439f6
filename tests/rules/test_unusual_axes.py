"""Axes on which the specification is silent. What a plain session does with them is what counts."""

import numpy as np
import pytest

from tests.models import parse, run

from .harness import Const, F, P, S, check_model

NONE = Const(np.zeros(0, np.int64))
CASES = [
    *(S("MeanVarianceNormalization", F(*shape), opset=19) for shape in [(5,), (4, 3), (2, 3, 4)]),
    S("MeanVarianceNormalization", F(2, 3, 4), axes=[1, -2]),
    *(S(f"Reduce{name}", P(2, 3, 2), [1, -2], keepdims=k) for name in ("Mean", "Max", "L2") for k in (0, 1)),
    S("ReduceMean", F(2, 3), NONE, keepdims=0),
    S("Squeeze", F(3, 1, 5), NONE, opset=13),
    S("Squeeze", F(3, 1, 5), [1, -2]),
    S("PRelu", F(1, 3), F(2, 3)),
]


@pytest.mark.parametrize("sample", CASES, ids=lambda sample: sample.op_type)
def test_outputs_and_gradients_are_those_of_a_plain_session(sample):
    check_model(*sample.model())


def test_a_shape_read_after_a_squeeze_without_axes():
    text = "g (float[3,1,5] X) => (Y) { S = Squeeze(X, A)\n N = Shape(S)\n Y = Reshape(X, N) }"
    model, feeds = parse(text, A=NONE.array), {"X": F(3, 1, 5)}
    assert run(model, feeds)[0].shape == (3, 5)
    check_model(model, feeds)
