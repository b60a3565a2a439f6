"""Trained values go back where the model kept the old ones, and nothing else changes."""

import numpy as np
import onnx
import pytest

import ortbridge
from ortbridge import InputError, ModelError
from ortbridge._model.source import Source
from tests.models import parse, randn, run

from .files import as_ir3, in_constant_nodes, in_typed_fields

FEEDS = {"X": randn(3, 2)}


def literal(array):
    return ", ".join(map(str, array.ravel().tolist()))


def initializer(w, dtype=np.float32):
    text = "g (float[N, 2] X) => (float[N, ?] Y) { c = Cast<to = 1>(w) Y = MatMul(X, c) }"
    return parse(text, w=w.astype(dtype))


def subgraph(w):
    return parse(
        f"""g (float[N, 2] X) => (float[N, 2] Y) {{
            Y = Loop(trips, "", X) <body = b (int64 i, bool go, float[N, 2] x) => (bool on, float[N, 2] y)
                <float[2, 2] w = {{{literal(w)}}}> {{ on = Identity(go) y = MatMul(x, w) }}>
        }}""",
        trips=2,
    )


def function(w):
    return parse(
        f"""g (float[N, 2] X) => (float[N, 2] Y) {{ a = local.Layer(X) Y = local.Layer(a) }}
        <domain: "local", opset_import: ["": 18]>
        Layer (x) => (y) {{ w = Constant<value = float[2, 2] {{{literal(w)}}}>() y = MatMul(x, w) }}""",
        domains={"local": 1},
    )


def value_floats(w):
    return parse(
        f"g (float[N, 2] X) => (float[N, 2] Y) {{ w = Constant<value_floats = [{literal(w)}]>() Y = Mul(X, w) }}"
    )


def coefficients(w):
    text = (
        f"g (float[N, 2] X) => (float[N, 1] Y) {{ Y = ai.onnx.ml.LinearRegressor<coefficients = [{literal(w)}]>(X) }}"
    )
    return parse(text, domains={"ai.onnx.ml": 1})


BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
PLACES = {
    "initializer": (initializer, (2, 2)),
    "large initializer": (initializer, (2, 300)),
    "Constant": (lambda w: in_constant_nodes(initializer(w)), (2, 2)),
    "large Constant": (lambda w: in_constant_nodes(initializer(w)), (2, 300)),
    "float_data": (lambda w: in_typed_fields(initializer(w)), (2, 300)),
    "double_data": (lambda w: in_typed_fields(initializer(w, np.float64)), (2, 2)),
    "float16 in int32_data": (lambda w: in_typed_fields(initializer(w, np.float16)), (2, 2)),
    "bfloat16": (lambda w: initializer(w, BFLOAT16), (2, 300)),
    "IR 3": (lambda w: as_ir3(initializer(w)), (2, 2)),
    "subgraph": (subgraph, (2, 2)),
    "function": (function, (2, 2)),
    "value_floats": (value_floats, (2,)),
    "coefficients": (coefficients, (2,)),
}


@pytest.mark.parametrize(("build", "shape"), PLACES.values(), ids=PLACES)
def test_only_the_values_change(build, shape, tmp_path):
    old, new = randn(*shape), np.asfortranarray(randn(*shape, seed=1))
    source = Source.load(build(old))
    (name,) = ortbridge.trainable_weights(build(old))
    assert source.with_values({name: new}) == build(new)
    assert source.with_values({}) == build(old)
    Source.from_data(source.to_data()).save(tmp_path / "new.onnx", {name: new})
    assert (tmp_path / "new.onnx").read_bytes() == build(new).SerializeToString()


def train(module, feeds=FEEDS):
    """One step. Returns the module's output after it."""
    import torch

    x = torch.tensor(feeds["X"])
    module(x).square().sum().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    return module.eval()(x).detach().numpy()


@pytest.mark.parametrize(("build", "shape"), PLACES.values(), ids=PLACES)
def test_the_exported_model_is_the_trained_one(build, shape):
    model = build(randn(*shape))
    module = ortbridge.OnnxModule(model)
    assert module.to_onnx() == model
    after = train(module)
    assert not np.allclose(after, run(model, FEEDS)[0], atol=1e-3)
    np.testing.assert_allclose(run(module.to_onnx(), FEEDS)[0], after, atol=1e-5)


def test_tensorflow_names_train_and_stay():
    name = "dense/MatMul/ReadVariableOp:0"
    model = ortbridge.onnx_rename_names(initializer(randn(2, 2)), {"w": name})
    module = ortbridge.OnnxModule(model)
    train(module)
    trained = ortbridge.trainable_weights(module.to_onnx())
    assert list(trained) == [name]
    assert not np.array_equal(trained[name], randn(2, 2))


MERGED = {
    "directly": "Y = BatchNormalization(X, unit, nil, nil, unit)",
    "through Identity": "m = Identity(nil) v = Identity(unit) Y = BatchNormalization(X, unit, nil, m, v)",
    "weight through Identity": "s = Identity(unit) b = Identity(nil) Y = BatchNormalization(X, s, b, nil, unit)",
    "one Identity for both": "v = Identity(unit) Y = BatchNormalization(X, v, nil, nil, v)",
    "across layers": """a = BatchNormalization(X, unit, nil, nil, unit)
        Y = BatchNormalization(a, unit, nil, nil, unit)""",
}


@pytest.mark.parametrize("body", MERGED.values(), ids=MERGED)
@pytest.mark.parametrize("channels", [2, 300])
@pytest.mark.parametrize("store", [lambda model: model, as_ir3, in_constant_nodes], ids=["plain", "IR 3", "Constant"])
def test_training_leaves_merged_statistics_alone(body, channels, store):
    unit = np.ones(channels, np.float32)
    model = store(parse(f"g (float[N, {channels}] X) => (float[N, ?] Y) {{ {body} }}", unit=unit, nil=0 * unit))
    feeds = {"X": randn(3, channels)}
    module = ortbridge.OnnxModule(model)
    assert module.to_onnx() == model
    after = train(module, feeds)
    scale, bias = (module.weights[name].detach().numpy() for name in ("unit", "nil"))
    expected = feeds["X"]
    for _ in range(body.count("BatchNormalization")):
        expected = expected / np.sqrt(1 + 1e-5) * scale + bias
    exported = module.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    assert (scale != 1).all()
    np.testing.assert_allclose(after, expected, atol=1e-5)
    np.testing.assert_allclose(run(exported, feeds)[0], expected, atol=1e-5)


def test_values_that_do_not_fit():
    source = Source.load(initializer(randn(2, 2)))
    with pytest.raises(InputError, match=r"'w' has shape \(2, 2\)"):
        source.with_values({"w": randn(4)})
    with pytest.raises(ModelError, match="no weight 'W'; did you mean 'w'"):
        source.with_values({"W": randn(2, 2)})
