"""Batching and forward mode through subgraphs, sequences, and shapes that depend on the data."""

import numpy as np
import pytest

from ortbridge import gradient_model
from tests.models import parse, randn, session
from tests.rules.random_graphs import RandomModel

from .checks import check_batched, check_forward_mode, is_float, like, with_vectors

CONSTANTS = {"zero": np.float32(0), "limit": np.float32(9), "yes": np.True_, "second": np.int64(1)}
FEEDS = {"x": randn(3, 2), "w": randn(2, 2), "c": np.array(True), "n": np.array(3)}
BRANCHES = """y, z = If ({}) <then_branch = t () => (p, q) {{ a = MatMul (x, w)  p = Tanh (a)  q = Sin (w) }},
                            else_branch = e () => (r, u) {{ r = Exp (x)  u = Identity (w) }}>"""
LOOP = """y, z = Loop (n, yes, w) <body = b (int64 i, bool go, float[2,2] s) => (bool on, float[2,2] t, float[N,2] u) {
    on = Identity (go)  u = MatMul (x, s)  v = Gemm <transA = 1> (u, x)  t = Tanh (v) }>"""

# A body, and how many Loops over the examples it takes when `x` alone is batched.
BODIES = {
    "shared condition": (BRANCHES.format("c"), 0),
    "own condition": ("s = ReduceSum <keepdims = 0> (x)  up = Greater (s, zero) " + BRANCHES.format("up"), 1),
    "shared trip count": (LOOP, 0),
    "own trip count": (
        """z = Mul (x, x)  y = Loop ("", yes, z) <body = b (int64 i, bool go, float[N,2] s) => (bool on, float[N,2] t) {
            t = Add (s, z)  m = ReduceMax <keepdims = 0> (t)  on = Less (m, limit) }>""",
        1,
    ),
    "scan": (
        """h = Gather (w, second)
        y, z = Scan <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [-1],
            body = b (float[2] s, float[2] row) => (float[2] t, float[2] u) {
                a = MatMul (s, w)  u = Add (a, row)  t = Tanh (u) }> (h, x)""",
        0,
    ),
    "sequence": (
        """a = MatMul (x, w)  s = SequenceConstruct (x, a)  e = SequenceAt (s, second)  y = Sin (e)
        j = ConcatFromSequence <axis = 0> (s)  z = MatMul (j, w)""",
        1,
    ),
    "ragged": (
        """a = MatMul (x, w)  up = Greater (a, zero)  at = NonZero (up)  i = Transpose (at)  g = GatherND (a, i)
        e = Exp (g)  z = ReduceSum (e)  b = ScatterND (x, i, e)  y = MatMul (b, w)""",
        1,
    ),
}
every_body = pytest.mark.parametrize("name", BODIES)


def model_of(name):
    body = BODIES[name][0]
    stored = {key: value for key, value in CONSTANTS.items() if key in body}
    return parse(f"g (float[N,2] x, float[2,2] w, bool c, int64 n) => (y, z) {{ {body} }}", **stored)


def examples(feeds, keys):
    return {key: [feeds[key], -feeds[key] / 2, feeds[key][::-1] + 0.5] for key in keys}


def loops(model):
    return [node.op_type for node in model.graph.node].count("Loop")


@every_body
@pytest.mark.parametrize("keys", ["x", "w", "xw"])
def test_batched_is_as_a_loop(name, keys):
    model = model_of(name)
    batched = check_batched(model, FEEDS, examples(FEEDS, keys))
    if keys == "x":
        assert loops(batched) - loops(model) * (name != "own trip count") == BODIES[name][1]


@every_body
def test_batched_gradient_is_as_a_loop(name):
    model = model_of(name)
    derived = gradient_model(model)
    feeds = with_vectors(derived, FEEDS, like(session(model).run(None, FEEDS), 0))
    check_batched(derived, feeds, examples(feeds, ["x", "y_grad"]), size=3)


def test_each_example_takes_its_own_branch_and_number_of_trips():
    check_batched(model_of("shared condition"), FEEDS, {"c": [np.array(True), np.array(False)]})
    model = model_of("shared trip count")
    del model.graph.output[1]
    model.graph.node[0].output.pop()
    model.graph.node[0].attribute[0].g.output.pop()
    check_batched(model, FEEDS, {"n": [np.array(n) for n in (2, 0, 1)]})


def test_a_loop_of_no_trips_keeps_the_batch():
    check_batched(model_of("shared trip count"), FEEDS | {"n": np.array(0)}, examples(FEEDS, "x"))


@every_body
def test_forward_mode(name):
    check_forward_mode(model_of(name), FEEDS)


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 40))])
def test_random_graphs(seed):
    random = RandomModel(seed)
    model, feeds = random.onnx(), {name: random.runs[0][name].detach().numpy() for name in random.inputs}
    check_forward_mode(model, feeds)
    floats = [name for name in feeds if is_float(feeds[name])]
    for keys in (floats[:1], floats):
        check_batched(model, feeds, {key: [feeds[key], np.asarray(feeds[key] / 2)] for key in keys})
