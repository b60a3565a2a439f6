"""Model files as they arrive: unusual ones act like clean ones, and broken ones get their cause named."""

import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ortbridge
from ortbridge import ModelError
from tests.models import parse, randn, run, session

from . import files
from .files import B, G, W, X, assert_acts_like_dense, dense


@pytest.mark.parametrize("opset", range(7, 22))
def test_every_opset(opset):
    assert_acts_like_dense(dense(opset))


@pytest.mark.parametrize("opset", [7, 13, 21])
def test_standard_operators_mixed_with_ml(opset):
    text = """g (float[N, 3] X) => (float[N, 2] Y) {
        z = ai.onnx.ml.Scaler<offset = [0.0], scale = [1.0]>(X) p = MatMul(z, W) s = Add(p, B) Y = Tanh(s) }"""
    assert_acts_like_dense(parse(text, opset, domains={"ai.onnx.ml": 1}, W=W, B=B))


def unused_initializer(model):
    model.graph.initializer.append(numpy_helper.from_array(randn(4, 4), "unused"))


def through_identity(model):
    model.graph.node[0].input[1] = "alias"
    model.graph.node.insert(0, helper.make_node("Identity", ["W"], ["alias"]))


def stale_value_info(model):
    model.graph.value_info.append(helper.make_tensor_value_info("p", TensorProto.FLOAT, [1, 1]))
    model.graph.value_info.append(helper.make_tensor_value_info("s", TensorProto.INT64, [7]))
    model.graph.value_info.append(helper.make_tensor_value_info("gone", TensorProto.FLOAT, [7]))


def stale_output_shape(model):
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1


def output_without_shape(model):
    model.graph.output[0].type.tensor_type.ClearField("shape")


def output_without_type(model):
    model.graph.output[0].ClearField("type")


def dimensions_as_minus_one(model):
    for item in (model.graph.input[0], model.graph.output[0]):
        item.type.tensor_type.shape.dim[0].dim_value = -1


def dimensions_left_out(model):
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.Clear()


def one_name_for_different_sizes(model):
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "None"


def one_name_for_all_nodes(model):
    for node in model.graph.node:
        node.name = "node"


def unsorted_nodes(model):
    model.graph.node.reverse()


def domain_spelled_out(model):
    model.opset_import[0].domain = "ai.onnx"
    for node in model.graph.node:
        node.domain = "ai.onnx"


def unused_domain(model):
    model.opset_import.add(domain="com.example", version=3)


@pytest.mark.parametrize(
    "change",
    [
        files.as_ir3,
        files.in_constant_nodes,
        files.in_typed_fields,
        unused_initializer,
        through_identity,
        stale_value_info,
        stale_output_shape,
        output_without_shape,
        output_without_type,
        dimensions_as_minus_one,
        dimensions_left_out,
        one_name_for_different_sizes,
        one_name_for_all_nodes,
        unsorted_nodes,
        domain_spelled_out,
        unused_domain,
    ],
)
def test_an_unusual_file_acts_like_a_clean_one(change):
    import torch

    model = dense()
    change(model)
    before = model.SerializeToString()
    assert_acts_like_dense(model)
    module = ortbridge.OnnxModule(model)
    module(torch.tensor(X)).backward(torch.tensor(G))
    np.testing.assert_allclose(module.weights["W"].grad, files.dense_gradients()[2], atol=1e-5)
    assert module.to_onnx().SerializeToString() == model.SerializeToString() == before


def test_a_scan_over_an_input_without_a_shape():
    body = "s (float[N, 2] h, float v) => (float[N, 2] r) { r = Add(h, v) }"
    model = parse(f"g (float[] X) => (float[N, 2] Y) {{ Y = Scan<num_scan_inputs = 1, body = {body}>(X, B) }}", B=B)
    y, gradient = run(ortbridge.gradient_model(model), {"X": G, "Y_grad": G})
    np.testing.assert_allclose(y, G + B.sum(), atol=1e-6)
    np.testing.assert_array_equal(gradient, G)


def test_an_unknown_operator_is_named_even_if_it_hides_a_type():
    text = "g (float[1, 1, 4] X) => (float[1, 1, 3] Y) { a = my.Op(X) Y = MaxPool<kernel_shape = [2]>(a) }"
    with pytest.raises(ortbridge.UnsupportedOperatorError, match=r"my\.Op"):
        ortbridge.gradient_model(parse(text, domains={"my": 1}))


def test_an_unused_input():
    model = dense()
    model.graph.input.append(helper.make_tensor_value_info("spare", TensorProto.FLOAT, [2]))
    assert_acts_like_dense(model, extra_feeds={"spare": B})
    assert not run(ortbridge.gradient_model(model), {"X": X, "spare": B, "Y_grad": G})[-1].any()


def test_one_weight_used_twice():
    model = parse("g (float[N, 2] X) => (float[N, 2] Y) { a = Mul(X, B) Y = Mul(a, B) }", B=B)
    gradient = run(ortbridge.gradient_model(model, "B"), {"X": G, "Y_grad": G})[1]
    np.testing.assert_allclose(gradient, 2 * B * (G * G).sum(0), rtol=1e-5)


@pytest.mark.parametrize("name", ["loss", "label", "X_grad", "Y_grad", "W_grad", "constant", "in:0", "out:0"])
def test_a_tensor_with_a_name_that_we_use(name):
    assert_acts_like_dense(ortbridge.onnx_rename_names(dense(), {"p": name}))
    assert_acts_like_dense(ortbridge.onnx_rename_names(dense(), {"B": name}), ["W", name])


def test_an_output_that_is_an_input():
    model = dense()
    model.graph.output.append(model.graph.input[0])
    derived = ortbridge.gradient_model(model)
    assert [item.name for item in derived.graph.input] == ["X", "Y_grad", "X_grad"]
    _, same, gradient = run(derived, {"X": X, "Y_grad": G, "X_grad": X})
    np.testing.assert_array_equal(same, X)
    np.testing.assert_allclose(gradient, files.dense_gradients()[1] + X, atol=1e-5)


def test_a_sparse_initializer():
    model = dense()
    values, indices = numpy_helper.from_array(W.ravel(), "W"), numpy_helper.from_array(np.arange(6))
    del model.graph.initializer[0]
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 2]))
    gradient = run(ortbridge.gradient_model(model), {"X": X, "Y_grad": G})[1]
    np.testing.assert_allclose(gradient, files.dense_gradients()[1], atol=1e-5)


def test_a_sparse_initializer_in_a_side_file(tmp_path):
    model = dense()
    values, indices = numpy_helper.from_array(W.ravel(), "W"), numpy_helper.from_array(np.arange(6))
    (tmp_path / "values").write_bytes(values.raw_data)
    files.point_at(values, location="values")
    del model.graph.initializer[0]
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 2]))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    y = run(ortbridge.gradient_model(tmp_path / "model.onnx"), {"X": X, "Y_grad": G})[0]
    np.testing.assert_allclose(y, files.dense_gradients()[0], atol=1e-5)


def test_bytes_and_paths(tmp_path, monkeypatch):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    path = files.save_with_side_file(dense(), folder / "réseau 1.onnx")
    monkeypatch.chdir(tmp_path)
    for model in (path, str(path), "mes modèles/réseau 1.onnx", dense().SerializeToString()):
        assert_acts_like_dense(model)


def test_a_model_cache_of_links(tmp_path):
    """Hugging Face's cache links both files into one store."""
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    files.save_with_side_file(dense(), tmp_path / "blobs" / "model.onnx")
    for name, blob in (("model.onnx", "1f"), ("model.onnx.data", "2e")):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob))
    assert_acts_like_dense(tmp_path / "snapshot" / "model.onnx")


def zip_file():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html></html>", "HTML page"),
        (b"", "empty"),
        (dense().SerializeToString()[:90], "truncated"),
        (zip_file(), "torch checkpoint"),
        (pickle.dumps({"weight": 1}, protocol=2), "torch checkpoint"),
        (b'\x02\0\0\0\0\0\0\0{"weight": {}}', "safetensors"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_file_that_is_no_model(tmp_path, data, cause):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=f"model.onnx.*{cause}"):
        ortbridge.trainable_weights(tmp_path / "model.onnx")
    with pytest.raises(ModelError, match=cause):
        ortbridge.trainable_weights(data)


def test_a_file_cut_anywhere():
    data = dense().SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(ModelError, match="truncated"):
            ortbridge.trainable_weights(data[:length])


def test_an_ort_file(tmp_path):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    ort.InferenceSession(dense().SerializeToString(), options, ["CPUExecutionProvider"])
    with pytest.raises(ModelError, match=r"\.ort format"):
        ortbridge.trainable_weights(tmp_path / "model.ort")


def test_what_is_not_a_file(tmp_path):
    for model, cause in [
        (tmp_path / "absent", "No such file"),
        (tmp_path, "directory"),
        ("a\0", "null"),
        (3, "not int"),
    ]:
        with pytest.raises(ModelError, match=cause):
            ortbridge.trainable_weights(model)


def test_a_file_too_large_for_protobuf_is_not_read(tmp_path):
    with open(tmp_path / "model.onnx.data", "wb") as file:
        file.truncate(2**36)
    with pytest.raises(ModelError, match="at most 2 GB"):
        ortbridge.trainable_weights(tmp_path / "model.onnx.data")


def test_a_missing_or_short_side_file(tmp_path):
    path = files.save_with_side_file(dense(), tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="pass the model's path"):
        ortbridge.trainable_weights(path.read_bytes())
    side = tmp_path / "model.onnx.data"
    side.write_bytes(side.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"'model\.onnx\.data' is truncated"):
        ortbridge.trainable_weights(path)
    side.unlink()
    with pytest.raises(ModelError, match=r"'model\.onnx\.data' is missing"):
        ortbridge.trainable_weights(path)


@pytest.mark.parametrize("location", ["../outside", "inner/../../outside", "{root}/outside", "link"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_side_file_outside_the_folder(tmp_path, location, is_sparse):
    (tmp_path / "outside").write_bytes(W.tobytes())
    folder = tmp_path / "model"
    (folder / "inner").mkdir(parents=True)
    (folder / "link").symlink_to(tmp_path / "outside")
    model = dense()
    tensor = model.graph.sparse_initializer.add(dims=[6]).values if is_sparse else model.graph.initializer[0]
    tensor.CopyFrom(numpy_helper.from_array(W, "sparse" if is_sparse else "W"))
    files.point_at(tensor, location=location.format(root=tmp_path))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        ortbridge.trainable_weights(folder / "model.onnx")


def test_opsets_too_new_or_too_old():
    with pytest.raises(ModelError, match="opset 99"):
        ortbridge.gradient_model(dense(99))
    with pytest.raises(ModelError, match="opset 7 or newer"):
        ortbridge.gradient_model(dense(6))


def test_an_opset_that_onnx_knows_and_the_runtime_does_not():
    import torch

    model = dense(onnx.defs.onnx_opset_version())
    try:
        session(model)
    except Exception:
        with pytest.raises(ModelError, match="loads opsets up to"):
            ortbridge.OnnxModule(model)(torch.tensor(X))
    else:
        pytest.skip("the runtime is as new as onnx")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(X, b) b = Relu(a) Y = Relu(b)", "cycle through node"),
        ("Y = Add(X, Y)", "cycle through node 'Add_Y'"),
        ("Y = Relu(X) Y = Tanh(X)", "two nodes write the tensor 'Y'"),
        ("B = Relu(X) Y = Tanh(B)", "writes 'B', which is an input or an initializer"),
        ("Y = Add(X, absent)", "'absent', which nothing in the model produces"),
        ("Z = Relu(X)", "'Y', which nothing in the model produces"),
        ("Y = Add(X)", "cannot have 1 input"),
        ('Y = Add(X, "")', "input 1 is missing"),
        ("Y = Concat(X, X)", "'axis' is missing"),
        ('Y = Softmax<axis = "last">(X)', "'axis' has the wrong type"),
    ],
)
def test_an_invalid_graph(body, cause):
    with pytest.raises(ModelError, match=cause):
        ortbridge.gradient_model(parse(f"g (float[2] X) => (float[2] Y) {{ {body} }}", B=B))


def test_two_initializers_with_one_name():
    model = dense()
    model.graph.initializer.append(numpy_helper.from_array(-W, "W"))
    with pytest.raises(ModelError, match="two initializers named 'W'"):
        ortbridge.trainable_weights(model)


@pytest.mark.parametrize("dims", [[3, 3], [-1, 2], [3]])
def test_a_tensor_whose_shape_does_not_fit_its_data(dims):
    model = dense()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ModelError, match="'W' is damaged"):
        ortbridge.trainable_weights(model)


def test_a_name_that_is_not_text():
    with pytest.raises(ModelError, match="is not text"):
        ortbridge.gradient_model(dense().SerializeToString().replace(b"Tanh", b"Tan\xff"))


def test_messages_spell_out_terminal_codes():
    model = dense()
    model.graph.node[1].name = "\x1b[2J"
    del model.graph.node[1].input[1]
    with pytest.raises(ModelError) as caught:
        ortbridge.gradient_model(model)
    assert "\\x1b[2J" in str(caught.value) and str(caught.value).isprintable()
