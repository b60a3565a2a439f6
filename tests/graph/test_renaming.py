import numpy as np
import onnx
import pytest

from ortbridge import ModelError, onnx_rename_names, onnx_rename_weights
from tests.models import parse, run

from .files import B, G, as_ir3, assert_acts_like_dense, dense, save_with_side_file

NESTED = parse(
    """g (float[N, 2] X) => (float[N, 2] Y) {
        a = If(flag) <then_branch = t () => (float[N, 2] y) { y = Mul(X, B) }, else_branch = e () => (y) { y = Neg(X) }>
        Y = local.Twice(a)
    }
    <domain: "local", opset_import: ["": 18]> Twice (own) => (B) { B = Add(own, own) }""",
    domains={"local": 1},
    B=B,
    flag=True,
)


@pytest.mark.parametrize("model", [dense(), as_ir3(dense())], ids=["plain", "IR 3"])
def test_weights_are_numbered(model):
    before = model.SerializeToString()
    renamed = onnx_rename_weights(model)
    onnx.checker.check_model(renamed, full_check=True)
    assert_acts_like_dense(renamed, ["I0_W", "I1_B"])
    assert model.SerializeToString() == before


def test_a_copy_holds_the_side_files_values(tmp_path):
    assert_acts_like_dense(onnx_rename_weights(save_with_side_file(dense(), tmp_path / "m.onnx")), ["I0_W", "I1_B"])


def test_names_can_be_swapped():
    swapped = onnx_rename_names(dense(), replace={"W": "B", "B": "W"})
    assert_acts_like_dense(swapped, ["B", "W"])
    assert onnx_rename_names(swapped, {"W": "B", "B": "W"}) == dense() == onnx_rename_names(dense())


def test_subgraphs_follow_and_functions_keep_their_own_names():
    renamed = onnx_rename_names(NESTED, {"X": "in", "B": "own", "Y": "out"})
    assert renamed.graph.output[0].name == "out"
    assert renamed.functions == NESTED.functions
    np.testing.assert_allclose(run(renamed, {"in": G})[0], 2 * G * B)


def test_recorded_names_follow():
    model = dense()
    onnx.helper.set_model_props(model, {"ortbridge.loss": "p", "ortbridge.mirrored.0": "p.coefficients", "note": "p"})
    assert [e.value for e in onnx_rename_names(model, {"p": "q"}).metadata_props] == ["q", "q.coefficients", "p"]


def test_quantisation_annotations_follow():
    model = dense()
    model.graph.quantization_annotation.add(tensor_name="p").quant_parameter_tensor_names.add(key="SCALE", value="B")
    (annotation,) = onnx_rename_names(model, {"p": "product", "B": "scale"}).graph.quantization_annotation
    assert (annotation.tensor_name, annotation.quant_parameter_tensor_names[0].value) == ("product", "scale")


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        ({"own": "x"}, "no tensor 'own'"),
        ({"B": "X"}, "taken"),
        ({"B": "y"}, "taken"),
        ({"B": "c", "a": "c"}, "taken"),
        ({"B": ""}, "empty"),
        ({"B": 1}, "must be a string"),
    ],
)
def test_a_renaming_that_cannot_work(replace, cause):
    with pytest.raises(ModelError, match=cause):
        onnx_rename_names(NESTED, replace)
