"""One small model with a known gradient, and ways to store it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ortbridge
from tests.models import parse, randn, run

W, B = randn(3, 2), randn(2)
X, G = randn(5, 3), randn(5, 2, seed=1)


def dense(opset=18, ir_version=9, **options):
    text = "g (float[N, 3] X) => (float[N, 2] Y) { p = MatMul(X, W) s = Add(p, B) Y = Tanh(s) }"
    return parse(text, opset, ir_version, W=W, B=B, **options)


def dense_gradients():
    """The output, then the gradients of X, W and B."""
    y = np.tanh(X @ W + B)
    inner = G * (1 - y * y)
    return y, inner @ W.T, X.T @ inner, inner.sum(0)


def assert_acts_like_dense(model, weights=("W", "B"), extra_feeds=None):
    assert list(ortbridge.trainable_weights(model)) == list(weights)
    derived = ortbridge.gradient_model(model, wrt=["X", *weights])
    y, *rest = run(derived, {"X": X, derived.graph.input[-1].name: G} | (extra_feeds or {}))
    for got, expected in zip([y, *rest[-3:]], dense_gradients(), strict=True):
        np.testing.assert_allclose(got.reshape(expected.shape), expected, atol=1e-5)


def in_constant_nodes(model):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    del model.graph.initializer[:]
    return model


def in_typed_fields(model):
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, array.shape, array.ravel()))
    return model


def as_ir3(model):
    model.ir_version, model.opset_import[0].version = 3, 8
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return model


def wide():
    """Its weight is large enough for a side file."""
    return parse("g (float[N, 32] X) => (float[N, 16] Y) { Y = Gemm(X, W, B) }", W=randn(32, 16), B=randn(16))


def save_with_side_file(model, path, location=None):
    """The way that onnx does it."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    location = location or f"{path.name}.data"
    onnx.save(copy, path, save_as_external_data=True, location=location, size_threshold=0, convert_attribute=True)
    return path


def point_at(tensor, **fields):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
