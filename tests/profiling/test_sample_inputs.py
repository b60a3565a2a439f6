import numpy as np
import pytest

from ortbridge import InputError
from ortbridge._model.source import Source
from ortbridge._tracing.sample_inputs import sample_inputs
from tests.models import parse, randn, run


def sampled(model, dims=None, seed=0):
    inputs = sample_inputs(Source.load(model), dims, seed)
    assert all(np.isfinite(output).all() for output in run(model, inputs))
    return inputs


def test_ids_cover_their_tables_and_masks_hide_nothing():
    model = parse(
        """g (int64[batch, length] ids, int32[batch, length] kinds, int64[batch, length] attention_mask,
              int64[batch, length] position_ids) => (float[batch, length, 4] y, int64[batch, length] m) {
            wide = Cast<to=7>(kinds)
            a = Gather(words, ids)
            b = Gather(types, wide)
            c = Gather(places, position_ids)
            y = Sum(a, b, c)
            m = Identity(attention_mask)
        }""",
        words=randn(50, 4),
        types=randn(3, 4),
        places=randn(40, 4),
    )
    inputs = sampled(model, {"batch": 30, "length": 40})
    assert set(inputs["ids"].flat) == set(range(50))
    assert set(inputs["kinds"].flat) == {0, 1, 2}
    assert inputs["attention_mask"].all()
    assert inputs["position_ids"][7].tolist() == list(range(40))


@pytest.mark.parametrize(
    ("text", "weights", "shapes"),
    [
        ("(float[N, F] x) => (float[] y) { r = Relu(x) y = MatMul(r, w) }", {"w": randn(5, 3)}, [(2, 5)]),
        ("(float[?, ?] x) => (float[] y) { y = Gemm<transB=1>(x, w) }", {"w": randn(3, 7)}, [(2, 7)]),
        ("(float[N, C, H, W] x) => (float[] y) { y = Conv(x, w) }", {"w": randn(2, 3, 11, 11)}, [(2, 3, 32, 32)]),
        ("(float[N, 6] x) => (float[] y) { y = Reshape(x, s) }", {"s": [1, 2, 3]}, [(1, 6)]),
        ("(float[?, ?] a, float[?, ?] b) => (float[] y) { y = MatMul(a, b) }", {}, [(4, 4), (4, 4)]),
        ("(float[N, 3] x) => (float[] y) { y = Log(x) }", {}, [(2, 3)]),
        ("(float x) => (float y) { y = Acosh(x) }", {}, [()]),
        ("(float[N, 3] x, int64[N] t) => (float y) { y = SoftmaxCrossEntropyLoss(x, t) }", {}, [(2, 3), (2,)]),
        ("(float[N, 3] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }", {}, [(2, 3), (2,)]),
        (
            "(float[seq, batch, 2] x, int32[batch] n) => (float[] y) { y = RNN<hidden_size=3>(x, w, r, , n) }",
            {"w": randn(1, 3, 2), "r": randn(1, 3, 3)},
            [(8, 2, 2), (2,)],
        ),
    ],
)
def test_inputs_suit_the_nodes_that_read_them(text, weights, shapes):
    assert [array.shape for array in sampled(parse(f"g {text}", **weights)).values()] == shapes


def test_a_dimension_given_as_a_formula_is_worked_out():
    model = parse(
        """g (float[B, total] whole, float[B, past] old, float[B, new] fresh) => (float[] y) {
            both = Concat<axis=1>(old, fresh)
            y = Add(both, whole)
        }"""
    )
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "past + new"
    assert sampled(model, {"past": 5, "new": 1})["whole"].shape == (2, 6)


def test_unnamed_dimensions_and_unknown_ranks_can_be_set():
    model = parse("g (float[?, 3] a, float[?, 3] b, float[] c) => (float[] y) { y = Sum(a, b, c) }")
    inputs = sampled(model, {"a:0": 5, "c": (4, 1, 1)})
    assert [array.shape for array in inputs.values()] == [(5, 3), (5, 3), (4, 1, 1)]


def test_a_sequence_is_a_list_and_the_seed_decides_the_values():
    model = parse("g (seq(float[N, 3]) s) => (float[] y) { y = ConcatFromSequence<axis=0>(s) }")
    first, again, other = (np.array(sampled(model, seed=seed)["s"]) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("dims", "message"),
    [({"bach": 3}, "did you mean 'batch'"), ({"batch": -1}, "whole number"), ({"x": (2, 4)}, "cannot become")],
)
def test_wrong_dimensions_are_refused(dims, message):
    with pytest.raises(InputError, match=message):
        sampled(parse("g (float[batch, 3] x) => (float[] y) { y = Relu(x) }"), dims)


@pytest.mark.parametrize("columns", [[["a"], ["b"]], [["a", "x"], ["b", "y"]], [[10, 500], [20, 700]]])
def test_each_column_holds_categories_that_its_encoder_knows(columns):
    skl2onnx = pytest.importorskip("skl2onnx")
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    data = np.array(columns)
    model = skl2onnx.to_onnx(preprocessing.OneHotEncoder().fit(data), data, target_opset=18)
    made_up = sampled(model, {"X:0": 40})["X"]
    assert [set(column) for column in made_up.T] == [set(column) for column in data.T]
