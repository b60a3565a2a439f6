"""Model.cut and Model.then."""

import numpy as np
import pytest

from ortbridge import Model, ModelError
from tests.graph.files import as_ir3, dense, in_constant_nodes
from tests.graph.test_write_back import PLACES
from tests.models import parse, randn, run

from .support import checked_run, opset

ENCODER = parse(
    """g (int64[N, T] ids, float[N, T, 1] mask) => (float[N, T, 8] Y) {
        words = Gather(table, ids)
        shape = Shape(ids) length = Gather(shape, one) steps = Range(zero, length, one) places = Gather(order, steps)
        sum = Add(words, places) left, right = Split<axis = 2, num_outputs = 2>(sum)
        both = Concat<axis = 2>(right, left)
        Y = Mul(both, mask)
    }""",
    table=randn(50, 8),
    order=randn(9, 8),
    zero=0,
    one=1,
)
IDS, MASK = np.array([[3, 4, 5], [7, 8, 9]]), randn(2, 3, 1)


def inputs(model):
    return [item.name for item in model.to_proto().graph.input]


def test_embeddings_in_place_of_ids():
    part = Model(ENCODER).cut(inputs=["words"])
    assert (inputs(part), list(part.weights)) == (["words", "mask"], ["order"])
    assert [d.dim_param or d.dim_value for d in part.to_proto().graph.input[0].type.tensor_type.shape.dim] == [
        "N",
        "T",
        8,
    ]
    expected = run(ENCODER, {"ids": IDS, "mask": MASK})
    np.testing.assert_array_equal(checked_run(part, {"words": randn(50, 8)[IDS], "mask": MASK}), expected)


@pytest.mark.parametrize("tensor", ["words", "sum", "left", "both", "order"])
def test_the_two_parts_of_a_cut_make_the_whole(tensor):
    front, back = Model(ENCODER).cut(outputs=tensor), Model(ENCODER).cut(inputs=tensor)
    feeds = {"ids": IDS, "mask": MASK}
    expected = run(ENCODER, feeds)
    feeds[tensor] = checked_run(front, {name: feeds[name] for name in inputs(front)})[0]
    np.testing.assert_array_equal(checked_run(back, {name: feeds[name] for name in inputs(back)}), expected)
    whole = front.then(back, {name: name for name in (tensor, *inputs(front)) if name in inputs(back)})
    np.testing.assert_array_equal(checked_run(whole, {"ids": IDS, "mask": MASK}), expected)


@pytest.mark.parametrize("store", [as_ir3, in_constant_nodes])
def test_a_cut_drops_the_weights_that_it_no_longer_needs(store):
    part = Model(store(dense())).cut("p", "s")
    assert list(part.weights) == ["B"]
    np.testing.assert_allclose(checked_run(part, {"p": np.zeros((1, 2), np.float32)})[0][0], part.weights["B"])


def test_sizes_that_are_only_named_alike_are_not_taken_for_equal():
    proto = parse("g (float[N] X, float[N] Z) => (float[N] Y, int64[1] S) { h = Neg(X) Y = Abs(h) S = Shape(Z) }")
    assert checked_run(Model(proto).cut("h"), {"h": randn(2), "Z": randn(5)})[1] == 5


def test_a_cut_that_cannot_be_made():
    with pytest.raises(ModelError, match="no tensor 'word'; did you mean 'words'"):
        Model(ENCODER).cut("word")
    with pytest.raises(ModelError, match="'y' is inside a subgraph"):
        Model(PLACES["subgraph"][0](randn(2, 2))).cut(outputs="y")


@pytest.mark.parametrize("place", ["initializer", "Constant", "IR 3", "subgraph", "function", "value_floats"])
def test_models_with_the_same_names_and_other_weights(place):
    build, shape = PLACES[place]
    first, second, x = build(randn(*shape)), build(randn(*shape, seed=1)), randn(3, 2)
    chain = Model(first).then(second)
    assert (inputs(chain)[0], chain.to_proto().graph.output[0].name, len(chain.weights)) == ("X", "Y", 2)
    np.testing.assert_allclose(checked_run(chain, {"X": x})[0], run(second, {"X": run(first, {"X": x})[0]})[0], 1e-5)


OLD = """g (float[N, 2] X) => (float[N, 2] Y) {
    u = Unsqueeze<axes = [2]>(X) c = Clip<min = -0.5, max = 0.5>(u) w = Mul(c, W) s = Softmax<axis = 1>(w)
    p = Pad<pads = [0, 0, 1, 0, 0, 0]>(s) m = ReduceMean<axes = [2], keepdims = 0>(p)
    Y = Slice<starts = [0], ends = [2], axes = [1]>(m)
}"""


@pytest.mark.parametrize("version", [9, 11, 14, 18, 21])
def test_the_older_opset_is_raised(version):
    old, new, x = as_ir3(parse(OLD, W=randn(2, 3))), dense(version, 10), randn(5, 3)
    chain = Model(new).then(old)
    np.testing.assert_allclose(checked_run(chain, {"X": x})[0], run(old, {"X": run(new, {"X": x})[0]})[0], 1e-5)
    assert (opset(chain), inputs(chain), list(chain.weights)) == (version, ["X"], ["W", "B", "W2"])


def test_what_is_not_connected_stays():
    first = parse("g (float[N] X) => (float[N] A, float[N] B) { A = Neg(X) B = Abs(X) }")
    second = parse("g (float[N] X, float[N] Z) => (float[N] Y) { Y = Sub(X, Z) }")
    x, other = randn(3), randn(3, seed=1)
    np.testing.assert_array_equal(checked_run(Model(first).then(second), {"X": x}), [-x - abs(x)])
    chain = Model(first).then(second, {"B": "Z"})
    np.testing.assert_array_equal(checked_run(chain, {"X": x, "X2": other}), [other - abs(x), -x])


@pytest.mark.parametrize(
    ("declared", "cause"),
    [("float[N, 3]", r"takes float32\[\?, 3\]"), ("double[N, 2]", "astype"), ("float[1, 2]", "with_dynamic_batch")],
)
def test_models_that_do_not_fit(declared, cause):
    with pytest.raises(ModelError, match=f"'Y' is float32.*{cause}"):
        Model(dense()).then(parse(f"g ({declared} Z) => ({declared} R) {{ R = Neg(Z) }}"))
