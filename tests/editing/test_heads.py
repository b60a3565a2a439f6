"""Model.with_head and Model.with_weights, against numpy."""

import numpy as np
import onnx
import pytest
from scipy.special import expit, softmax

from ortbridge import InputError, Model, ModelError
from tests.graph.files import as_ir3, in_constant_nodes, in_typed_fields, save_with_side_file
from tests.graph.test_write_back import PLACES
from tests.models import parse, randn

from .support import checked_run, operators, opset

X, E = randn(3, 4), randn(4, 40)
HIDDEN = np.tanh(X @ E)
STORAGE = {"plain": lambda m: m, "IR 3": as_ir3, "Constant": in_constant_nodes, "typed": in_typed_fields}


def classifier(head, outputs="float[N, 10] Y", **stored):
    text = f"g (float[N, 4] X) => ({outputs}) {{ e = MatMul(X, E) h = Tanh(e) {head} }}"
    return onnx.shape_inference.infer_shapes(parse(text, E=E, **stored))


HEADS = {
    "Gemm": (
        lambda: classifier("s = Gemm<transB = 1>(h, W, B) Y = Softmax(s)", W=randn(10, 40), B=randn(10)),
        lambda w: softmax(HIDDEN @ w["W"].T + w["B"], 1),
    ),
    "MatMul and Add": (
        lambda: classifier("p = MatMul(h, W) s = Add(B, p) Y = Sigmoid(s)", W=randn(40, 10), B=randn(1, 10)),
        lambda w: expit(HIDDEN @ w["W"] + w["B"]),
    ),
    "Conv, pooled and reshaped": (
        lambda: classifier(
            "i = Reshape(h, image) c = Conv(i, W, B) r = Relu(c) p = GlobalAveragePool(r) Y = Reshape(p, flat)",
            W=randn(10, 20, 1, 1),
            B=randn(10),
            image=[-1, 20, 2, 1],
            flat=[-1, 10],
        ),
        lambda w: np.maximum(HIDDEN.reshape(3, 20, 2).mT @ w["W"][..., 0, 0].T + w["B"], 0).mean(1),
    ),
}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("head", HEADS)
def test_a_new_head(head, storage):
    build, reference = HEADS[head]
    old = Model(STORAGE[storage](build()))
    new = old.with_head(5, random_state=0)
    np.testing.assert_allclose(checked_run(new, {"X": X})[0], reference(new.weights), atol=1e-5)
    np.testing.assert_array_equal(new.weights["E"], E)
    assert (operators(new), opset(new), list(new.weights)) == (operators(old), opset(old), list(old.weights))
    assert [d.dim_param or d.dim_value for d in new.to_proto().graph.output[0].type.tensor_type.shape.dim] == ["N", 5]
    assert 0.5 < np.abs(new.weights["W"]).max() * np.sqrt(new.weights["W"].size / 5) <= 1
    assert new.to_proto() == old.with_head(5, random_state=0).to_proto() != old.with_head(5, random_state=1).to_proto()


def convolutional(channels, tail, **stored):
    text = f"g (float[N, 3, 2, 2] X) => (Y) {{ c = Conv(X, W) {tail} }}"
    return Model(onnx.shape_inference.infer_shapes(parse(text, W=randn(channels, 3, 1, 1), **stored)))


# The old number of outputs, which other sizes equal; what follows the layer; and the same in numpy.
TAILS = {
    "resized": (4, "Y = Resize(c, , , s)", [2, 4, 4, 4], lambda c: c.repeat(2, 2).repeat(2, 3)),
    "resized by axes": (4, "Y = Resize<axes = [2, 3]>(c, , , s)", [4, 4], lambda c: c.repeat(2, 2).repeat(2, 3)),
    "pixels joined": (4, "Y = Reshape(c, s)", [-1, 4, 4], lambda c: c.reshape(2, -1, 4)),
    "all joined": (4, "Y = Reshape(c, s)", [-1, 16], lambda c: c.reshape(2, -1)),
    "behind a Cast": (4, "k = Cast<to = 7>(s) Y = Reshape(c, k)", np.int32([-1, 16]), lambda c: c.reshape(2, -1)),
    "in a Concat": (
        4,
        "n = Shape<end = 1>(c) k = Concat<axis = 0>(n, s) Y = Reshape(c, k)",
        [4, 4],
        lambda c: c.reshape(2, -1, 4),
    ),
    "moved last": (
        2,
        "t = Transpose<perm = [0, 2, 3, 1]>(c) r = ReduceMax<keepdims = 0>(t, one) Y = Reshape(r, s)",
        [-1, 2, 2],
        lambda c: c.max(2).mT,
    ),
    "reduced": (4, "r = ReduceMax(c, one) Y = Reshape(r, s)", [-1, 4], lambda c: c.max(1).reshape(2, 4)),
    "one output": (1, "Y = Reshape(c, s)", [-1, 1, 4, 1], lambda c: c.reshape(2, -1, 4, 1)),
    "one output, joined": (1, "Y = Reshape(c, s)", [-1, 4], lambda c: c.reshape(2, -1)),
}


@pytest.mark.parametrize(("old", "tail", "sizes", "reference"), TAILS.values(), ids=TAILS)
def test_only_the_size_of_the_outputs_changes_in_a_later_shape(old, tail, sizes, reference):
    stored = {"s": sizes} | ({"one": [1]} if "one" in tail else {})
    new, x = convolutional(old, tail, **stored).with_head(8), randn(2, 3, 2, 2)
    expected = reference(np.einsum("oi,nihw->nohw", new.weights["W"][..., 0, 0], x))
    np.testing.assert_allclose(checked_run(new, {"X": x})[0], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("old", "shape", "sizes"),
    [(6, "Identity(s)", [-1, 3, 2, 4]), (1, "Identity(s)", [-1]), (4, "Abs(s)", [2, 16])],
    ids=["split", "dropped", "computed"],
)
def test_a_later_shape_that_cannot_follow_is_refused(old, shape, sizes):
    with pytest.raises(ModelError, match=r"'view' \(Reshape\) follows the last layer"):
        convolutional(old, f"k = {shape} [view] Y = Reshape(c, k)", s=sizes).with_head(2 * old)


def test_a_head_that_is_tied_to_an_earlier_layer_leaves_that_alone():
    new = Model(classifier("t = Transpose(E) Y = MatMul(h, t)", "float[N, 4] Y")).with_head(7)
    np.testing.assert_allclose(checked_run(new, {"X": X})[0], HIDDEN @ new.weights["head.weight"], atol=1e-5)
    assert "Transpose" not in operators(new)


def test_a_head_inside_a_function():
    proto = parse(
        """g (float[N, 4] X) => (float[N, 10] Y) { e = MatMul(X, E) h = Tanh(e) Y = local.Linear(h, W) }
        <domain: "local", opset_import: ["": 18]> Linear (x, w) => (y) { y = MatMul(x, w) }""",
        domains={"local": 1},
        E=E,
        W=randn(40, 10),
    )
    new = Model(proto).with_head(2)
    np.testing.assert_allclose(checked_run(new, {"X": X})[0], HIDDEN @ new.weights["W"], atol=1e-5)


def test_one_of_two_heads_and_its_labels(tmp_path):
    outputs = "int64[N, 1] label, float[N, 10] Y, float[N, 2] Z"
    proto = classifier(
        "Y = MatMul(h, W) label = ArgMax<axis = 1>(Y) Z = MatMul(h, V)", outputs, W=randn(40, 10), V=randn(40, 2)
    )
    model = Model(save_with_side_file(proto, tmp_path / "model.onnx"))
    with pytest.raises(ModelError, match="choose one with output="):
        model.with_head(3)
    new = model.with_head(30, output="label")
    label, y, z = checked_run(new, {"X": X})
    assert y.shape == (3, 30)
    np.testing.assert_array_equal(label[:, 0], y.argmax(1))
    np.testing.assert_allclose(z, HIDDEN @ randn(40, 2), atol=1e-5)
    new.save(tmp_path / "new.onnx")
    onnx.checker.check_model(tmp_path / "new.onnx", full_check=True)
    assert (tmp_path / "new.onnx.data").exists()


@pytest.mark.parametrize(
    ("head", "outputs", "cause"),
    [
        ("[norm] Y = LayerNormalization(h, G)", "float[N, 40] Y", r"'norm' \(LayerNormalization\).*then\(\)"),
        (
            "Y = MatMul(h, W) i = ArgMax<axis = 1>(Y) [names] Z = Gather(G, i)",
            "float[N, 1] Y, float[N, 1] Z",
            r"'names' \(Gather\) follows the last layer",
        ),
        ("p = MatMul(h, W) [flat] Y = Squeeze(p, axes)", "float[N] Y", "flat"),
    ],
)
def test_a_head_that_cannot_be_replaced_names_the_node(head, outputs, cause):
    with pytest.raises(ModelError, match=cause):
        Model(classifier(head, outputs, W=randn(40, 1), G=randn(40), axes=[1])).with_head(3)


def test_bad_arguments():
    model = Model(HEADS["Gemm"][0]())
    for size in (0, 2.5, True):
        with pytest.raises(InputError, match="whole number"):
            model.with_head(size)
    with pytest.raises(ModelError, match="no output 'y'; did you mean 'Y'"):
        model.with_head(2, output="y")
    with pytest.raises(ModelError, match="no weight 'w'; did you mean 'W'"):
        model.with_weights({"w": 0})
    for value, cause in (("text", "real numbers"), (np.full(10, np.nan), "finite")):
        with pytest.raises(InputError, match=cause):
            model.with_weights({"B": value})


@pytest.mark.parametrize(("build", "shape"), PLACES.values(), ids=PLACES)
def test_new_values_go_wherever_the_old_were(build, shape):
    model, values = Model(build(randn(*shape))), randn(*shape, seed=1)
    new = model.with_weights({next(iter(model.weights)): values})
    values[...] = 0
    assert new.to_proto() == build(randn(*shape, seed=1))


@pytest.mark.parametrize("storage", STORAGE)
def test_a_larger_vocabulary(storage):
    import torch

    text = """g (int64[N] ids) => (float[N, 20] Y) {
        h = Gather(table, ids) t = Transpose(table) p = MatMul(h, t) Y = Add(p, B)
    }"""
    model = Model(STORAGE[storage](onnx.shape_inference.infer_shapes(parse(text, table=randn(20, 16), B=randn(20)))))
    table, bias = randn(23, 16), randn(23)
    new = model.with_weights({"table": torch.tensor(table, requires_grad=True), "B": bias.tolist()})
    np.testing.assert_allclose(checked_run(new, {"ids": np.array([22])})[0], table[22:] @ table.T + bias, atol=1e-5)
    assert new.to_proto().graph.output[0].type.tensor_type.shape.dim[1].dim_value == 23
    with pytest.raises(ModelError, match=r"does not fit the model: .*node 'Add_Y' \(Add\)"):
        model.with_weights({"table": table})


def test_more_channels_where_statistics_were_merged():
    text = (
        "g (float[N, 4] X) => (float[N, 2] Y) { h = MatMul(X, W) Y = BatchNormalization(h, ones, zeros, zeros, ones) }"
    )
    model = Model(parse(text, W=randn(4, 2), ones=np.ones(2, np.float32), zeros=np.zeros(2, np.float32)))
    values = {"W": randn(4, 3), "ones": [2] * 3, "zeros": [1] * 3, "Y.running_mean": [0] * 3, "Y.running_var": [4] * 3}
    np.testing.assert_allclose(checked_run(model.with_weights(values), {"X": X})[0], X @ randn(4, 3) + 1, atol=1e-4)


def test_edits_share_the_large_tensors():
    model = Model(classifier("Y = MatMul(h, W)", W=randn(40, 10)))
    edited = model.with_weights({"E": 2 * E}).cut(outputs=["Y"]).astype("float32")
    assert edited._source.value("W") is model._source.value("W")
