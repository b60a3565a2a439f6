"""Tables from pandas and Arrow: their names, their integers and their gaps."""

import numpy as np
import pytest

import ortbridge as ob
from tests.models import parse, randn

from .support import assert_equal, forward_backward, mlp, regression

pd = pytest.importorskip("pandas")
X, Y = regression()
IDS = np.random.default_rng(0).integers(2**60, 2**62, (23, 2))


def arrow(columns):
    return pytest.importorskip("pyarrow").table(columns)


@pytest.mark.parametrize("table", [pd.DataFrame, arrow])
def test_reordered_columns_are_noticed(table):
    columns = dict(zip("abcd", X.T, strict=True))
    trainer = forward_backward(mlp()).fit(table(columns), Y)
    assert trainer.feature_names_in_.tolist() == list("abcd")
    assert_equal(trainer.get_state(), forward_backward(mlp()).fit(X, Y).get_state())
    with pytest.raises(ob.InputError, match="in order"):
        trainer.predict(table(dict(reversed(columns.items()))))


@pytest.mark.parametrize("table", [pd.DataFrame, arrow])
def test_a_column_of_vectors(table):
    trainer = forward_backward(mlp()).fit(table({"embedding": list(X)}), Y)
    assert_equal(trainer.get_state(), forward_backward(mlp()).fit(X, Y).get_state())


@pytest.fixture(scope="module")
def hashing():
    model = parse(
        "f (int64[N, 2] X) => (float[N, 1] Y) { i = Mod(X, K)  e = Gather(E, i)  Y = ReduceSum <keepdims = 0> (e, A) }",
        K=np.array(7),
        E=randn(7, 1),
        A=np.array([1]),
    )
    return forward_backward(model).fit(IDS, Y)


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: pd.DataFrame(ids).convert_dtypes(),
        lambda ids: ids.astype(object),
        lambda ids: pd.DataFrame({"a": ids[:, 0].astype(np.uint64), "b": ids[:, 1]}),
        lambda ids: pd.DataFrame({"a": ids[:, 0], "b": ids[:, 1].astype(float)}),
        lambda ids: arrow({"a": ids[:, 0], "b": ids[:, 1].astype(float)}),
        lambda ids: [[int(a), float(b)] for a, b in ids],
    ],
)
def test_large_integers_arrive_exactly(form, hashing):
    ids = np.stack([IDS[:, 0], IDS[:, 1] % 1000], axis=1)
    np.testing.assert_array_equal(hashing.predict(form(ids)), hashing.predict(ids))


@pytest.mark.parametrize("wrong", [2**64, 0.5, None])
def test_what_is_no_integer_is_refused_beside_large_ones(wrong, hashing):
    with pytest.raises(ob.InputError, match="int64"):
        hashing.predict([[2**60, 1], [2**60, wrong]])


def half_imputed():
    return parse(
        """f (float[N, 4] X) => (float[N, 1] Y) {
            left, right = Split <axis = 1, num_outputs = 2> (X)
            filled = ai.onnx.ml.Imputer <imputed_value_floats = [0.0], replaced_value_float = nan> (left)
            x = Concat <axis = 1> (filled, right)  a = MatMul(x, w)  Y = Relu(a)
        }""",
        domains={"ai.onnx.ml": 3},
        w=randn(4, 1),
    )


def test_missing_values_pass_only_where_the_model_imputes():
    frame, filled = pd.DataFrame(X, columns=list("abcd")).astype("Float32"), X.copy()
    frame.iloc[3, 1], filled[3, 1] = pd.NA, 0
    trainer = forward_backward(half_imputed()).fit(frame, Y)
    assert_equal(trainer.get_state(), forward_backward(half_imputed()).fit(filled, Y).get_state())
    frame.iloc[5, 2] = pd.NA
    for call in (lambda: trainer.fit(frame, Y), lambda: trainer.predict(frame)):
        with pytest.raises(ob.InputError, match="NaN in column 'c', which no Imputer"):
            call()


@pytest.mark.parametrize(
    "labels",
    [
        np.array([b"x", b"y"]),
        np.array([b"x", b"y"], object),
        np.array([3, 7], ">i4"),
        np.array(["2020-01-01", "2021-01-01"], "M8[D]"),
        *([np.array(["x", "y"], "T")] if hasattr(np.dtypes, "StringDType") else []),
    ],
)
def test_a_checkpoint_holds_any_labels(labels, tmp_path):
    trainer = forward_backward(mlp(), "log", checkpoint=tmp_path / "fit").fit(X, labels[(Y > 0) * 1])
    loaded = type(trainer).load(tmp_path / "fit")
    assert loaded.classes_.tolist() == labels.tolist()
    assert loaded.predict(X).tolist() == trainer.predict(X).tolist()
