"""If, Loop and Scan."""

import itertools

import numpy as np
import pytest

import ortbridge
from tests.models import parse, run

from .harness import F, P, check_model
from .subgraphs import check, model_of, nodes_in

W = F(2, 2, low=-1, high=1)

BRANCHES = """
m (bool c, float[N,2] x, float[2,2] w, float[2] b) => (float[N,2] y, float[N,2] z) {
  y, z = If (c) <
    then_branch = t () => (p, q) { a = MatMul (x, w)  s = Tanh (a)  p = Mul (s, a)  q = Identity (x) },
    else_branch = e () => (r, u) { l = Log (b)  r = Mul (x, l)  u = Sin (r) }>
}"""


@pytest.mark.parametrize("taken", [True, False])
def test_branches_capture_outer_weights(taken):
    check(BRANCHES, c=taken, x=F(3, 2), w=W, b=P(2))


def test_only_the_taken_branch_contributes():
    ones = np.ones((3, 2), np.float32)
    feeds = {"c": np.array(True), "x": F(3, 2), "w": W, "b": np.zeros(2, np.float32), "y_grad": ones, "z_grad": ones}
    *_, for_x, for_w, for_b = run(ortbridge.gradient_model(model_of(BRANCHES)), feeds)
    assert np.isfinite(for_x).all()
    assert for_w.all()
    assert for_b.tolist() == [0, 0]


@pytest.mark.parametrize("taken", [True, False])
def test_branches_of_different_ranks(taken):
    text = """
    m (bool c, float[N,M] x) => (float y) {
      z = If (c) <then_branch = t () => (p) { p = Squeeze (x, first_axis) }, else_branch = e () => (q) { q = Exp (x) }>
      s = Mul (z, z)
      y = ReduceSum <keepdims = 0> (s)
    }"""
    check(text, c=taken, x=F(1, 3))


@pytest.mark.parametrize("trips", [0, 1, 7])
@pytest.mark.parametrize("batch", ["3", "N"])
def test_loop_with_carried_state(trips, batch):
    text = f"""
    m (int64 n, float[{batch},2] h, float[2,2] w, float[T,{batch},2] x) => (float[{batch},2] y, float[?,?,2] ys) {{
      y, ys = Loop (n, yes, h) <body = b (int64 i, bool go, float[{batch},2] s) => (bool on, t, float[{batch},2] u) {{
        on = Identity (go)  row = Gather (x, i)  wt = Transpose (w)  a = MatMul (s, wt)  z = Add (a, row)
        t = Tanh (z)  u = Mul (t, s)
      }}>
    }}"""
    check(text, n=trips, h=F(3, 2), w=W, x=F(max(trips, 1), 3, 2), second_order=trips < 7)


@pytest.mark.parametrize("start", [0.3, 1.1, 9.0])
def test_loop_whose_count_depends_on_the_data(start):
    text = """
    m (float x, float rate, float limit) => (float y) {
      small = Less (x, limit)
      y = Loop ("", small, x) <body = b (int64 i, bool go, float s) => (bool on, float t) {
        t = Mul (s, rate)  on = Less (t, limit)
      }>
    }"""
    check(text, x=np.float32(start), rate=np.float32(1.7), limit=np.float32(4))


@pytest.mark.parametrize("trips", [0, 3])
def test_carried_value_that_grows(trips):
    text = """
    m (int64 n, float[1,2] x, float[2,2] w) => (float[?,2] y) {
      y = Loop (n, yes, x) <body = b (int64 i, bool go, float[?,2] s) => (bool on, float[?,2] t) {
        on = Identity (go)  a = MatMul (s, w)  z = Sin (a)  t = Concat <axis = 0> (z, x)
      }>
    }"""
    check(text, n=trips, x=F(1, 2), w=W)


def test_carried_value_that_gains_axes():
    text = """
    m (int64 n, float[2] x) => (float y) {
      z = Loop (n, yes, x) <body = b (int64 i, bool go, s) => (bool on, t) {
        on = Identity (go)  a = Mul (s, x)  t = Unsqueeze (a, first_axis)
      }>
      y = ReduceSum <keepdims = 0> (z)
    }"""
    check(text, n=2, x=F(2))


def test_gradient_that_takes_several_trips_to_arrive():
    """The weight reaches the output by way of two other carried values; a third is never used."""
    text = """
    m (int64 n, float[2] w) => (float[2] y) {
      k = Constant <value = float[2] {1, 2}> ()
      y, p, q, r, count = Loop (n, yes, k, k, k, w, zero) <
        body = b (int64 i, bool go, a, b, c, d, int64 j) => (bool on, a2, b2, c2, d2, int64 j2) {
          on = Identity (go)  a2 = Mul (a, b)  b2 = Identity (c)  c2 = Sin (w)  d2 = Exp (c)  j2 = Add (j, i)
        }>
    }"""
    check(text, n=4, w=F(2))


@pytest.mark.parametrize(
    ("in_axes", "in_directions", "out_axes", "out_directions"),
    [
        ([0, 0], [0, 0], [0, 0], [0, 0]),
        ([0, 0], [1, 1], [0, 0], [1, 1]),
        ([1, 0], [0, 1], [-1, 1], [1, 0]),
        ([-1, -2], [1, 0], [1, 0], [0, 0]),
    ],
)
def test_scan_axes_and_directions(in_axes, in_directions, out_axes, out_directions):
    text = f"""
    m (float[2] h, float[?,?] x, float[?,?] v, float[2,2] w) => (float[2] y, float[?,?] p, float[?,?] q) {{
      y, p, q = Scan (h, x, v) <
        num_scan_inputs = 2, scan_input_axes = {in_axes}, scan_input_directions = {in_directions},
        scan_output_axes = {out_axes}, scan_output_directions = {out_directions},
        body = b (float[2] s, float[2] a, float[2] c) => (float[2] t, float[2] u, float[2] r) {{
          z = MatMul (s, w)  m = Mul (z, a)  t = Tanh (m)  k = MatMul (c, w)  u = Mul (t, k)  r = Identity (a)
        }}>
    }}"""
    x, v = (np.moveaxis(array, 0, axis).copy() for array, axis in zip((F(3, 2), P(3, 2)), in_axes, strict=True))
    check(text, h=F(2), x=x, v=v, w=W)


def test_batched_scan_of_opset_8():
    text = """
    m (float[2,2] h, float[2,3,2] x) => (float[2,2] y, float[2,3,2] ys) {
      y, ys = Scan ("", h, x) <num_scan_inputs = 1, directions = [1],
        body = b (float[2] s, float[2] a) => (float[2] t, float[2] u) { t = Mul (s, a)  u = Tanh (t) }>
    }"""
    check(parse(text, 8), h=F(2, 2), x=F(2, 3, 2))


def test_weights_used_in_every_step_get_one_product():
    text = """
    m (float[3,2] h, float[T,3] ids, float[2,2] w, float[2] c, float[2,5] table) => (float[3,2] y) {
      whole = Floor (ids)  rows = Cast <to = 7> (whole)
      y = Scan (h, rows) <num_scan_inputs = 1, body = b (float[3,2] s, int64[3] row) => (float[3,2] t) {
        e = Gather <axis = -1> (table, row)  et = Transpose (e)
        z = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (s, w, c)  a = Add (z, et)  g = MatMul (a, w)  t = Tanh (g)
      }>
    }"""
    ids = np.array([[0.5, 4.5, 0.5], [-0.5, 2.5, 0.5]], np.float32)
    derived = check(text, h=F(3, 2), ids=ids, w=W, c=F(2), table=F(2, 5))
    _, backward = (node for node in derived.graph.node if node.op_type == "Scan")
    (body,) = (attribute.g for attribute in backward.attribute if attribute.name == "body")
    kinds = [node.op_type for node in body.node]
    assert kinds.count("Gemm") + kinds.count("MatMul") == 2
    assert not {"Tanh", "Gather", "ScatterElements"} & set(kinds)


@pytest.mark.parametrize("batch", ["2", "N"])
def test_nested(batch):
    """A Scan around a Loop whose count varies and is once zero, around an If, with a Scan in one branch."""
    text = f"""
    m (float[{batch},2] h, int64[3] counts, float[2,2] w) => (float[{batch},2] y) {{
      y = Scan (h, counts) <num_scan_inputs = 1, body = outer (float[{batch},2] s, int64 n) => (float[{batch},2] t) {{
        t = Loop (n, yes, s) <body = inner (int64 i, bool go, float[{batch},2] a) => (bool on, float[{batch},2] b) {{
          on = Identity (go)  starts = Equal (i, zero)
          b = If (starts) <
            then_branch = p () => (c) {{ z = MatMul (a, w)  c = Tanh (z) }},
            else_branch = q () => (d) {{
              d = Scan (a, w) <num_scan_inputs = 1, body = r (float[{batch},2] e, float[2] f) => (float[{batch},2] g) {{
                k = Mul (e, f)  l = Add (k, s)  g = Sin (l)
              }}>
            }}>
        }}>
      }}>
    }}"""
    check(text, h=F(2, 2), counts=[2, 0, 3], w=W, second_order=batch == "2")


NOISE = {
    "uniform": "r = RandomUniformLike <low = 1.0, high = 2.0> (s)  t = Mul (s, r)",
    "dropout": "t = Dropout (s, half, yes)",
    "no inputs": "r = RandomUniform <shape = [64], low = 1.0, high = 2.0> ()  t = Mul (s, r)",
}
HOLDERS = {
    "If": "y = If (c) <then_branch = a () => (t) {{ s = Abs (x)  {} }}, else_branch = b () => (u) {{ u = Neg (x) }}>",
    "Loop": "y = Loop (two, c, x) <body = b (int64 i, bool go, s) => (bool on, t) {{ on = Identity (go)  {} }}>",
    "Scan": "y = Scan (x, steps) <num_scan_inputs = 1, body = b (s, unused) => (t) {{ {} }}>",
}


@pytest.mark.parametrize(("holder", "noise", "size"), list(itertools.product(HOLDERS, NOISE, ["64", "N"])))
def test_random_numbers_are_not_drawn_again(holder, noise, size):
    """The output is the input times the noise, so the gradient must be their ratio."""
    body = HOLDERS[holder].format(NOISE[noise])
    model = model_of(f"m (bool c, float[{size}] x) => (float[{size}] y) {{ {body} }}", steps=np.zeros(2, np.float32))
    x = P(64)
    y, for_x = run(ortbridge.gradient_model(model), {"c": np.array(True), "x": x, "y_grad": np.ones_like(x)})
    assert len(set((y / x).round(3))) > 1
    np.testing.assert_allclose(for_x, y / x, rtol=1e-5)


def test_random_numbers_that_cannot_be_kept_are_refused():
    text = """
    m (float[4] x, int64[2,1] ends) => (float[2] y) {
      y = Scan (ends) <num_scan_inputs = 1, body = b (int64[1] end) => (float total) {
        s = Slice (x, first_axis, end)  r = RandomUniformLike (s)  t = Mul (s, r)  total = ReduceSum <keepdims = 0> (t)
      }>
    }"""
    with pytest.raises(ortbridge.UnsupportedOperatorError, match=r"Scan .* random numbers"):
        ortbridge.gradient_model(model_of(text))


BLOCKED = """
m (bool c, float[2] x) => (float[2] y, float[2] z) {
  a = unknown.Before (x)
  b = If (c) <
    then_branch = t () => (float[2] p) { p = unknown.InThen (a) },
    else_branch = e () => (float[2] q) { q = unknown.InElse (a) }>
  y, z = Loop (two, c, b, x) <body = l (int64 i, bool go, s, k) => (bool on, float[2] u, float[2] v) {
    on = Identity (go)  u = unknown.InLoop (s)  v = Mul (k, x)
  }>
}"""


def test_blockers_inside_bodies_are_all_listed():
    with pytest.raises(ortbridge.UnsupportedOperatorError) as caught:
        ortbridge.gradient_model(model_of(BLOCKED, domains={"unknown": 1}))
    assert all(name in str(caught.value) for name in ("Before", "InThen", "InElse", "InLoop"))


def test_a_blocker_that_no_gradient_reaches_is_harmless():
    derived = ortbridge.gradient_model(model_of(BLOCKED, domains={"unknown": 1}), of="z")
    assert [node.op_type for node in nodes_in(derived.graph)].count("Loop") == 3  # for sizes, forward, backward


def test_states_that_may_change_shape_are_not_kept_in_a_sequence():
    """The runtime copies a sequence for each append, which made the backward pass quadratic in the trips."""
    text = """g (float[S,N,3] X, float[M,3] H) => (Y) <int64 n = {4}, bool yes = {1}> {
        Y = Loop(n, yes, H) <body = b (int64 i, bool go, float[?,3] p) => (bool on, float[?,3] q) {
            on = Identity(go)  x = Gather(X, i)  s = Add(p, x)  q = Tanh(s) }> }"""
    derived, _ = check_model(parse(text), {"X": F(4, 2, 3), "H": F(1, 3)})
    assert not [node for node in nodes_in(derived.graph) if "Sequence" in node.op_type]
