"""Sequences and optionals."""

import numpy as np
import onnx
import pytest

import ortbridge
from tests.models import run

from .harness import F, P
from .subgraphs import check, model_of

W = F(2, 2, low=-1, high=1)


@pytest.mark.parametrize(("inserted", "erased", "read"), [(0, 1, 0), (-1, -1, -1), (3, -4, 2), (-3, 3, -3)])
def test_editing_a_sequence(inserted, erased, read):
    text = """
    m (float[1,2] a, float[N,2] b, float[3,2] c, int64 i, int64 j, int64 k) => (float[?,2] y, float[?,2] z) {
      s = SequenceConstruct (a, b, a)  t = SequenceInsert (s, c, i)  u = SequenceErase (t, j)  v = SequenceErase (u)
      e = SequenceAt (u, k)  f = Sin (e)  w = SequenceInsert (v, f)
      y = ConcatFromSequence <axis = 0> (w)  g = SequenceAt (w, last)  z = Mul (g, e)
    }"""
    check(text, a=F(1, 2), b=F(2, 2), c=F(3, 2), i=inserted, j=erased, k=read)


@pytest.mark.parametrize(
    ("split", "join"),
    [
        ("<axis = 1> (x)", "<axis = -1>"),
        ("<axis = -1, keepdims = 0> (x)", "<axis = 0, new_axis = 1>"),
        ("<keepdims = 0> (x)", "<axis = -1, new_axis = 1>"),
        ("<axis = 1> (x, two)", "<axis = 1>"),
        ("<axis = 1, keepdims = 0> (x, sizes)", "<axis = 1>"),
        ("<axis = 1, keepdims = 0> (x, one)", "<axis = 0>"),
    ],
)
def test_splitting_and_joining(split, join):
    text = f"""
    m (float[N,M] x) => (float y) {{
      s = SplitToSequence {split}  j = ConcatFromSequence {join} (s)  e = SequenceAt (s, last)
      a = Sin (j)  b = ReduceSumSquare <keepdims = 0> (e)  c = Mul (a, b)  y = ReduceSum <keepdims = 0> (c)
    }}"""
    check(model_of(text, sizes=np.array([2, 0, 1])), x=F(2, 3))


@pytest.mark.parametrize("length", [0, 3])
def test_loop_over_a_sequence_that_appends_to_another(length):
    text = """
    m (float[T,N,2] x, float[N,2] h, float[2,2] w) => (float[?,N,2] y) {
      rows = SplitToSequence <keepdims = 0> (x)  n = SequenceLength (rows)  none = SequenceEmpty ()
      final, states = Loop (n, yes, h, none) <body = b (int64 i, bool go, s, list) => (bool on, t, longer) {
        on = Identity (go)  row = SequenceAt (rows, i)  a = MatMul (row, w)  z = Mul (a, s)  t = Tanh (z)
        longer = SequenceInsert (list, t)
      }>
      all = SequenceInsert (states, final)
      y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
    }"""
    check(text, x=F(length, 2, 2), h=F(2, 2), w=W)


def test_loop_that_reads_and_overwrites_the_sequence_it_carries():
    text = """
    m (float[2] a, float[2] b, float[2,2] w, int64 n) => (float[?] y) {
      start = SequenceConstruct (a, b)
      final = Loop (n, yes, start) <body = l (int64 i, bool go, list) => (bool on, next) {
        on = Identity (go)  p = SequenceAt (list, zero)  q = SequenceAt (list, last)  r = MatMul (p, w)  s = Mul (r, q)
        shorter = SequenceErase (list, zero)  next = SequenceInsert (shorter, s)
      }>
      y = ConcatFromSequence <axis = 0> (final)
    }"""
    check(text, a=F(2), b=P(2), w=W, n=3)


def test_a_loop_that_must_run_again_may_not_draw():
    text = """
    m (float[2] x) => (float[?] y) {
      start = SequenceConstruct (x)
      final = Loop (two, yes, start) <body = l (int64 i, bool go, list) => (bool on, next) {
        on = Identity (go)  p = SequenceAt (list, last)  r = RandomUniformLike (p)  s = Mul (r, p)
        next = SequenceInsert (list, s)
      }>
      y = ConcatFromSequence <axis = 0> (final)
    }"""
    with pytest.raises(ortbridge.UnsupportedOperatorError, match=r"Loop .* random numbers"):
        ortbridge.gradient_model(model_of(text))


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("float16", np.float16)])
def test_other_precisions(name, dtype):
    text = """
    m (float[T,N,2] x, float[N,2] h, float[2,2] w) => (float[?,2] y) {
      rows = SplitToSequence <keepdims = 0> (x)  n = SequenceLength (rows)  start = SequenceConstruct (h)
      final, states = Loop (n, yes, h, start) <body = b (int64 i, bool go, s, list) => (bool on, t, longer) {
        on = Identity (go)  row = SequenceAt (rows, i)  a = MatMul (s, w)  t = Mul (a, row)
        longer = SequenceInsert (list, t)
      }>
      y = ConcatFromSequence <axis = 0> (states)
    }"""
    feeds = {"x": F(2, 3, 2), "h": F(3, 2), "w": W, "y_grad": F(9, 2)}
    found = run(
        ortbridge.gradient_model(model_of(text.replace("float", name))), {k: v.astype(dtype) for k, v in feeds.items()}
    )
    for got, wanted in zip(found, run(ortbridge.gradient_model(model_of(text)), feeds), strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(got, wanted, atol=3e-2 if dtype == np.float16 else 1e-5)


def test_sequence_map():
    text = """
    m (float[3,2] x, float[2,2] w) => (float[?,2] y) {
      s = SplitToSequence (x, two)
      p, q = SequenceMap (s, w, s) <
        body = b (float[?,2] a, float[2,2] v, float[?,2] c) => (float[?,2] d, float[?,2] e) {
          z = MatMul (a, v)  d = Mul (z, c)  e = Exp (x)
        }>
      j = ConcatFromSequence <axis = 0> (p)  k = SequenceAt (q, one)  y = Mul (j, k)
    }"""
    check(text, x=F(3, 2), w=W)


def test_the_gradient_of_a_sequence_is_a_sequence():
    text = """
    m (seq(float[?]) s, seq(float[?]) unused) => (seq(float[?]) t) {
      e = SequenceAt (s, zero)  square = Mul (e, e)  t = SequenceInsert (s, square)
    }"""
    derived = ortbridge.gradient_model(model_of(text))
    onnx.checker.check_model(derived, full_check=True)
    s, g = [F(2), F(3)], [P(2), P(3), F(2, low=0)]
    _, for_s, for_unused = run(derived, {"s": s, "unused": [F(4)], "t_grad": g})
    np.testing.assert_allclose(for_s[0], g[0] + 2 * s[0] * g[2], rtol=1e-6)
    np.testing.assert_array_equal(for_s[1], g[1])
    assert [array.tolist() for array in for_unused] == [[0] * 4]


@pytest.mark.parametrize("present", [True, False])
def test_optional_made_in_a_branch(present):
    text = """
    m (bool c, float[2] x, float[2,2] w) => (float[2] y) {
      o = If (c) <
        then_branch = t () => (p) { s = Sin (x)  p = Optional (s) },
        else_branch = e () => (q) { q = Optional <type: type_proto = float[2]> () }>
      has = OptionalHasElement (o)
      a = If (has) <
        then_branch = u () => (r) { v = OptionalGetElement (o)  r = MatMul (v, w) },
        else_branch = f () => (k) { k = Exp (x) }>
      y = If (has) <
        then_branch = g () => (l) { z = OptionalGetElement (o)  l = Mul (z, a) },
        else_branch = h () => (n) { n = OptionalGetElement (a) }>
    }"""
    check(text, c=present, x=F(2), w=W)


@pytest.mark.parametrize("given", [None, P(2)])
def test_optional_input_that_a_loop_fills(given):
    text = """
    m (optional(float[2]) start, float[2] x) => (float[2] y) {
      o = Loop (two, yes, start) <body = b (int64 i, bool go, optional(float[2]) s) => (bool on, optional(float[2]) t) {
        on = Identity (go)  has = OptionalHasElement (s)
        v = If (has) <
          then_branch = p () => (q) { q = OptionalGetElement (s) }, else_branch = r () => (u) { u = Identity (x) }>
        z = Mul (v, x)  t = Optional (z)
      }>
      y = OptionalGetElement (o)
    }"""
    x = F(2)
    feeds = {"start": given, "x": x, "y_grad": np.ones_like(x)}
    _, for_start, for_x = run(ortbridge.gradient_model(model_of(text)), feeds, optimise=True)
    np.testing.assert_allclose(for_x, 3 * x * x if given is None else 2 * given * x, rtol=1e-6)
    assert for_start is None if given is None else np.allclose(for_start, x * x)
