"""Following an axis through a graph, checked against running each row alone."""

import numpy as np
import pytest

from ortbridge._compile.forward import Forward
from ortbridge._ir.axes import Place, follow
from ortbridge._ir.graph import placeholder
from ortbridge._model.source import Source
from tests.models import parse, randn, run

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "first": 0, "step": 1, "three": 3, "rows": [-1, 4]}
CONSTANTS |= {"halves": [2, -1], "w": randn(4, 4), "gates": randn(1, 12, 4), "loop": randn(1, 12, 3), "yes": True}
CONSTANTS |= {"scales": np.float32([1, 1, 2]), "pads": [1, 0, 0, 0, 0, 0], "twice": [2, 1, 1]}
COUNT = "s = Shape(X)  n = Gather(s, first)  r = Range(first, n, step)"
STEP = """body = g (float[] h, float[] x) => (float[] new, float[] out) {
    p = MatMul(h, w)  new = Add(p, x)  out = Tanh(new)
}"""

# From X [rows, 3, 4]: where Y has the rows, or the operator that mixes them.
CASES = {
    "Y = Reshape(X, rows)": Place(0, 1, 3),
    "t = Transpose<perm = [1, 0, 2]>(X)  Y = Reshape(t, rows)": Place(0, 3, 1),
    "t = Transpose<perm = [1, 0, 2]>(X)  Y = Flatten<axis = 0>(t)": Place(1, 3, 4),
    "Y = Reshape(X, halves)": "Reshape",
    "t = Transpose<perm = [0, 2, 1]>(X)  Y = MatMul(t, X)": Place(0),
    'Y = Einsum<equation = "abc,dbc->ad">(X, X)': "Einsum",
    'Y = Einsum<equation = "abc,cd->dab">(X, w)': Place(1),
    "Y = ReduceSum<keepdims = 0>(X, one)": Place(0),
    "Y = ReduceSum(X, zero)": "ReduceSum",
    "Y = Concat<axis = 0>(X, X)": Place(0, 2, 1),
    "Y = Tile(X, twice)": Place(0, 2, 1),
    "Y = Pad(X, pads)": "Pad",
    "Y = Resize(X, , scales)": Place(0),
    "t = Transpose<perm = [1, 0, 2]>(X)  Y = LSTM<hidden_size = 3>(t, gates, loop)": Place(2),
    "Y = LSTM<hidden_size = 3>(X, gates, loop)": "LSTM",
    "q, a, b = DynamicQuantizeLinear(X)  Y = DequantizeLinear(q, a, b)": "DynamicQuantizeLinear",
    f"{COUNT}  Y = Gather(X, r)": Place(0),
    f"{COUNT}  a = Mul(r, three)  i = Add(a, step)  f = Reshape(X, rows)  Y = Gather(f, i)": Place(0),
    f"{COUNT}  f = Reshape(X, rows)  Y = Gather(f, r)": "Gather",
    f"{COUNT}  c = Cast<to = 1>(r)  t = Transpose(X)  Y = Add(t, c)": "Cast",
    "e = SplitToSequence<axis = 1, keepdims = 0>(X)  Y = ConcatFromSequence<axis = 0, new_axis = 1>(e)": Place(1),
    f"z = ReduceMean<keepdims = 0>(X, one)"
    f"  f, Y = Scan<num_scan_inputs = 1, scan_input_axes = [1], {STEP}>(z, X)": Place(1),
    f"z = Slice(w, zero, last)  f, Y = Scan<num_scan_inputs = 1, {STEP}>(z, X)": "Scan",
    "Y = Scan<num_scan_inputs = 1, body = g (float[] x) => (float[] y) { y = Softmax<axis = 0>(x) }>(X)": Place(0),
    """Y = Loop<body = g (int64 i, bool go, float[] h) => (bool on, float[] new) {
        on = Identity(go)  new = Softmax<axis = 0>(h) }>(three, yes, X)""": "Softmax",
    """f, Y = Loop<body = g (int64 i, bool go, float[] h) => (bool on, float[] new, float[] out) {
        on = Identity(go)  new = MatMul(h, w)  out = Tanh(new) }>(three, yes, X)""": Place(1),
    """m = ReduceMax<keepdims = 0>(X)  z = ReduceMax<keepdims = 0>(w)  c = Less(m, z)
    Y = If<then_branch = a () => (float[] p) { p = Neg(X) },
        else_branch = b () => (float[] q) { q = Abs(X) }>(c)""": "ReduceMax",
}


@pytest.mark.parametrize("body", CASES)
def test_rows_are_where_each_gives_what_it_gives_alone(body):
    model = parse(f"g (float[N, 3, 4] X) => (float[] Y) {{ {body} }}", **CONSTANTS)
    source = Source.load(model)
    x = placeholder(source.inputs["X"])
    y = Forward(source)({"X": x})("Y")
    flow, expected = follow([y], {x: 0}), CASES[body]
    if isinstance(expected, str):
        assert flow.mixed_by(y).op_type == expected
        return
    assert (flow.place(y), flow.mixed_by(y)) == (expected, None)
    X = randn(5, 3, 4)
    (together,), (axis, outer, inner) = run(model, {"X": X}), expected
    for row in range(5):
        own = np.arange(outer * 5 * inner).reshape(outer, 5, inner)[:, row].reshape(-1)
        np.testing.assert_allclose(together.take(own, axis), run(model, {"X": X[row : row + 1]})[0], atol=1e-5)
