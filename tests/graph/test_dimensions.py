"""Dimensions as expressions: what is inferred must hold at every size, and sizes are computed once."""

import operator

import numpy as np
import pytest
import torch

from ortbridge import OnnxModule
from ortbridge._compile.shapes import ShapeCache
from ortbridge._ir import dims
from ortbridge._ir.builder import op
from ortbridge._ir.graph import Graph, placeholder
from ortbridge._ir.tensors import arange, narrow, sum_to
from ortbridge._ir.types import FLOAT, INT64, Type
from ortbridge._runtime.session import Session
from ortbridge._runtime.target import Target
from ortbridge._tuning import tune
from ortbridge._tuning.convolutions.layout import block_size
from ortbridge.profiling import add_hook
from tests.models import parse, randn

ARITHMETIC = [
    (lambda a, b: dims.total([a, b]), operator.add),
    (lambda a, b: dims.product([a, b]), operator.mul),
    (dims.floor_divide, lambda a, b: a // b if b else None),
    (dims.minimum, min),
    (dims.difference, operator.sub),
]


def test_random_expressions_have_the_value_of_their_arithmetic():
    rng, checked = np.random.default_rng(0), 0
    for _ in range(200):
        pool = [(dims.input_size(n), n) for n in rng.integers(1, 9, 2).tolist()] + [(n, n) for n in (1, 2, 3, 6)]
        for _ in range(12):
            (a, m), (b, n) = (pool[index] for index in rng.integers(len(pool), size=2))
            symbolic, numeric = ARITHMETIC[rng.integers(len(ARITHMETIC))]
            dim, value = symbolic(a, b), numeric(m, n)
            if dim is not None and value is not None and dims.typical_size(dim) is not None:
                assert dims.typical_size(dim) == value >= 0
                pool.append((dim, value))
                checked += 1
    assert checked > 1500


def test_equal_sizes_have_one_form():
    square = dims.product([dims.total(["a", 1])] * 2)
    assert square == dims.total([1, "a", dims.product(["a", "a"]), "a"])
    assert dims.difference(dims.total(["past", "new"]), "new") == "past"
    assert dims.difference("a", 1) is None
    assert dims.quotient(["a", "b", 384], ["b", 12, 32]) == "a"
    assert dims.product([dims.quotient(["a"], [3]), 3]) != "a"


def filters(*shape):
    return np.ones(shape, np.float32)


RESIZING = {
    "strided": lambda x: op.Conv(x, filters(1, 1, 3), strides=[2], pads=[1, 1]),
    "same": lambda x: op.MaxPool(x, kernel_shape=[3], strides=[3], auto_pad="SAME_UPPER"),
    "transposed": lambda x: op.ConvTranspose(x, filters(1, 1, 3), strides=[2]),
    "padded": lambda x: op.Pad(op.Concat(x, x, axis=-1), [0, 0, 2, 0, 0, 1]),
    "head": lambda x: narrow(x, 2, 0, 4),
    "half": lambda x: narrow(x, 2, 0, x.dim(2) // 2),
    "range": lambda x: op.Cast(arange(x.dim(2) * 2 + 1), to=FLOAT),
}


@pytest.mark.parametrize("name", RESIZING)
def test_inferred_sizes_are_those_of_the_runtime(name):
    for size in range(1, 8):
        x = placeholder(Type(FLOAT, (1, 1, dims.input_size(size))))
        y = RESIZING[name](x)
        (result,) = Session(Graph([x], [y]), Target(threads=1)).run([randn(1, 1, size)])
        assert tuple(map(dims.typical_size, y.shape)) == result.shape


@pytest.mark.parametrize("resize", [*RESIZING.values(), lambda x: op.Conv(x, filters(1, 1, 4), strides=[2])])
def test_two_equal_layers_need_no_sum_at_run_time(resize):
    x = placeholder(Type(FLOAT, (1, 1, "n")))
    a, b = resize(x), resize(x)
    y = a + b
    assert sum_to(y, a) is y


@pytest.mark.parametrize("count", [3, 64, 65, 200])
@pytest.mark.parametrize("axis", [1, -2])
def test_the_parts_of_a_split_keep_their_shapes(count, axis):
    sizes = [index % 3 for index in range(count)]
    x = placeholder(Type(FLOAT, ("n", sum(sizes), 2)))
    parts = op.Split(x, sizes, axis=axis, outputs=count)
    assert [part.shape for part in parts] == [("n", size, 2) for size in sizes]
    results = Session(Graph([x], list(parts)), Target(threads=1)).run([randn(5, sum(sizes), 2)])
    assert [result.shape for result in results] == [(5, size, 2) for size in sizes]


@pytest.mark.parametrize("kind", ["fed", "too many", "negative"])
def test_sizes_of_a_split_that_are_unknown_or_cannot_hold_are_not_assumed(kind):
    sizes = {"fed": placeholder(Type(INT64, (70,))), "too many": [2] * 70, "negative": [3, -1] * 35}[kind]
    parts = op.Split(placeholder(Type(FLOAT, (70, 2))), sizes, outputs=70)
    assert {part.shape[1:] for part in parts} == {(2,)}
    assert len({part.shape[0] for part in parts if not isinstance(part.shape[0], int)}) == 70


def test_a_size_is_computed_once_however_many_tensors_it_is_read_from():
    x = y = placeholder(Type(FLOAT, ("n", "m", 4)))
    for _ in range(20):
        y = op.Tanh(op.Reshape(op.Tanh(op.Reshape(y, [y.dim(0) * y.dim(1), 4])), [y.dim(0), y.dim(1), 4]))
    tuned = tune(Graph([x], [y]), Target(tuned=True))
    assert sum(node.outputs[0].dtype != FLOAT for node in tuned.nodes()) == 5
    feeds = [randn(2, 3, 4)]
    np.testing.assert_array_equal(*(Session(graph, Target()).run(feeds) for graph in (tuned, Graph([x], [y]))))


def test_sizes_that_were_equal_or_one_are_assumed_until_they_are_not():
    types = [Type(FLOAT, dims.fresh_shape(2)) for _ in range(2)]
    cache = ShapeCache("f", types, lambda given: [type_.shape for type_ in given])
    assert cache.get(((1, 5), (1, 5))) == [(1, 5), (1, 5)]
    (rows, a), (other_rows, b) = assumed = cache.get(((1, 6), (1, 6)))
    assert (rows, other_rows, a) == (1, 1, b)
    assert not isinstance(a, int)
    assert cache.get(((1, 128), (1, 128))) is assumed
    assert cache.get(((1, 129), (1, 129))) is cache.get(((1, 258), (1, 258))) is not assumed
    (rows, a), (other_rows, b) = cache.get(((3, 9), (1, 1)))
    assert (other_rows, len({1, rows, a, b})) == (1, 4)


@pytest.mark.parametrize(("body", "builds"), [("y = MatMul(w, x)", 2), ("y = Conv(x, k)", 3)])
def test_a_recurring_length_is_built_for_only_where_that_pays(body, builds):
    weights = {"w": randn(8, 8)} if "MatMul" in body else {"k": randn(8, 8, 1)}
    module, events = OnnxModule(parse(f"g (float[N, 8, T] x) => (float[] y) {{ {body} }}", **weights)), []
    handle = add_hook(lambda event: events.append(event.name))
    for length in [3, 4, 5, 6, *[7] * 20]:
        module(torch.ones(2, 8, length))
    handle.remove()
    assert events.count("build") == (builds if Target().tuned and block_size() else 2)
