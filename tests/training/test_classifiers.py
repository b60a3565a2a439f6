"""Models as skl2onnx exports them, judged on the trained file."""

import numpy as np
import onnx
import pytest
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import ortbridge as ob
from tests.models import randn, run

from .support import both_trainers, export, fit_quietly, forward_backward, mlp, regression

KINDS = {
    "linear": lambda: LogisticRegression(max_iter=5),
    "mlp": lambda: MLPClassifier((32,), max_iter=2, random_state=0),
    "sgd": lambda: SGDClassifier(loss="log_loss", alpha=1, max_iter=2, random_state=0),
}


def from_file(model, X):
    labels, rows = run(model, {"X": X}, optimise=True)
    return labels, rows if isinstance(rows, np.ndarray) else np.array([list(row.values()) for row in rows])


@both_trainers
@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_a_pipeline_fitted_on_scrambled_labels_relearns_digits(make, kind, tmp_path):
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X.astype(np.float32), y, random_state=0)
    scrambled = np.random.default_rng(0).permutation(y)
    model = export(fit_quietly(make_pipeline(StandardScaler(), KINDS[kind]()), X, scrambled), X)
    assert np.mean(from_file(model, X_test)[0] == y_test) < 0.3
    trainer = make(model, "log", max_iter=10, batch_size=32, learning_rate=ob.LearningRateAdam(0.01)).fit(X, y)
    trainer.get_trained_onnx(model, path=tmp_path / "trained.onnx")
    accuracy = np.mean(from_file(tmp_path / "trained.onnx", X_test)[0] == y_test)
    assert accuracy > 0.9
    assert trainer.score(X_test, y_test) == pytest.approx(accuracy)
    trained = onnx.load(tmp_path / "trained.onnx").graph
    assert (trained.input, trained.output) == (model.graph.input, model.graph.output)
    assert [node.op_type for node in trained.node] == [node.op_type for node in model.graph.node]


@both_trainers
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("classes", "zipmap"), [(["no", "yes"], True), ([3, 7], False), (["a", "b", "c"], False), ([-1, 4, 9], True)]
)
def test_the_file_agrees_with_the_trainer(make, kind, classes, zipmap):
    X = randn(60, 4)
    y = np.array(classes)[X[:, : len(classes)].argmax(1)]
    model = export(fit_quietly(KINDS[kind](), X, y[::-1]), X, options={"zipmap": zipmap})
    trainer = make(model, "log", max_iter=10, learning_rate=ob.LearningRateAdam(0.05)).fit(X, y)
    labels, probabilities = from_file(trainer.get_trained_onnx(model), X)
    assert is_classifier(trainer)
    assert trainer.classes_.tolist() == classes
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities, trainer.predict_proba(X), atol=1e-5)
    assert trainer.predict(X).tolist() == labels.tolist()
    assert trainer.losses(X, y).mean() == pytest.approx(log_loss(y, probabilities.astype(np.float32)), 1e-3)
    assert trainer.score(X, y) > 0.85


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_binary_linear_model_keeps_one_logit_and_reaches_scikit_learns_optimum(in_graph):
    X = randn(40, 3)
    y = (X[:, 0] + randn(40) > 0).astype(int)
    model = export(fit_quietly(LogisticRegression(), X, y[::-1]), X)
    settings = {"max_iter": 150, "batch_size": 40, "learning_rate": ob.LearningRateSGD(2, learning_rate="constant")}
    if in_graph:
        with_loss = ob.add_loss_output(model, "log", penalty={"*.coefficients": {"l2": 0.5}})
        trainer = ob.OrtGradientOptimizer(with_loss, **settings)
    else:
        penalty = ob.ElasticLearningPenalty(l2=0.5, weights="*.coefficients")
        trainer = forward_backward(model, "log", learning_penalty=penalty, **settings)
    state, twin = trainer.fit(X, y).get_state(), LogisticRegression(tol=1e-8).fit(X, y)
    np.testing.assert_allclose(state["label.coefficients"], np.r_[-twin.coef_[0], twin.coef_[0]], atol=1e-3)
    assert state["label.intercepts"][0] == -state["label.intercepts"][1]
    with pytest.raises(ob.InputError, match="one logit"):
        trainer.set_state({"label.intercepts": [1.0, 1.0]})


def test_the_default_loss_compares_probabilities_with_one_hot_rows():
    X = randn(30, 4)
    y = np.array(["a", "b", "c"])[X[:, :3].argmax(1)]
    model = export(fit_quietly(KINDS["linear"](), X, y[::-1]), X)
    trainer = forward_backward(model, max_iter=20, learning_rate=1.0).fit(X, y)
    squares = (trainer.predict_proba(X) - (y[:, None] == trainer.classes_)) ** 2
    np.testing.assert_allclose(trainer.losses(X, y), squares.sum(1) / 2, atol=1e-6)
    assert trainer.score(X, y) > 0.85


@both_trainers
def test_multilabel_classifier(make):
    X = randn(40, 4)
    y = (X[:, :3] > 0).astype(int)
    model = export(fit_quietly(KINDS["mlp"](), X, y), X, options={"zipmap": False})
    trainer = make(model, "log", max_iter=15, learning_rate=ob.LearningRateAdam(0.05)).fit(X, y)
    np.testing.assert_array_equal(from_file(trainer.get_trained_onnx(model), X)[0], trainer.predict(X))
    assert trainer.score(X, y) > 0.9


@both_trainers
@pytest.mark.parametrize(
    "regressor", [LinearRegression(), MLPRegressor(hidden_layer_sizes=(5,), max_iter=2, random_state=0)]
)
def test_regressors_with_several_targets(make, regressor):
    X, y = regression(outputs=3)
    model = export(fit_quietly(regressor, X, y[::-1]), X)
    trainer = make(model)
    np.testing.assert_allclose(trainer.losses(X, y), ((regressor.predict(X) - y) ** 2).sum(1) / 2, rtol=1e-4)
    trainer.fit(X, y)
    assert trainer.train_losses_[-1] < trainer.train_losses_[0]
    expected = run(trainer.get_trained_onnx(model), {"X": X})[0].reshape(23, 3)
    np.testing.assert_allclose(trainer.predict(X), expected, atol=1e-5)


@both_trainers
def test_a_dataframe_feeds_a_per_column_model_by_name(make):
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"age": randn(42), "net pay": randn(42, seed=1), "town": np.resize(["x", "y", "z"], 42)})
    table.loc[3, "age"] = np.nan
    y = np.where((table["town"] == "y") | (table["net pay"] > 1), "high", "low")
    columns = make_column_transformer((SimpleImputer(), ["age", "net pay"]), (OneHotEncoder(), ["town"]))
    model = export(fit_quietly(make_pipeline(columns, LogisticRegression()), table, y[::-1]), table)
    trainer = make(model, "log", max_iter=30, learning_rate=ob.LearningRateAdam(0.1))
    trainer.fit(table[["town", "net pay", "age"]].assign(unused=0), y)
    assert trainer.score(table, y) > 0.9
    with pytest.raises(ob.InputError, match=r"lacks \['town'\]"):
        trainer.predict(table[["age", "net pay"]])


def test_labels_for_a_model_that_names_no_classes():
    X, y = randn(9, 4), np.resize(["b", "c", "a"], 9)
    assert forward_backward(mlp(3), "log").fit(X, y).classes_.tolist() == ["a", "b", "c"]
    assert forward_backward(mlp(3), "log").fit(X, np.arange(9) % 2).classes_.tolist() == [0, 1, 2]
    with pytest.raises(ob.InputError, match="3 classes, but y has 2"):
        forward_backward(mlp(3), "log").partial_fit(X[:2], y[:2])
    trainer = forward_backward(mlp(3), "log").partial_fit(X[:2], y[:2], classes=["a", "b", "c"])
    with pytest.raises(ob.InputError, match="the label 'd'"):
        trainer.partial_fit(X[:1], ["d"])
