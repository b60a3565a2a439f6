"""Real skl2onnx exports, against scikit-learn itself."""

import numpy as np
import pytest
from sklearn import compose, decomposition, ensemble, impute, linear_model, neural_network, preprocessing, svm
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline

import ortbridge
from ortbridge._model.source import Source
from tests.models import randn, run, session

skl2onnx = pytest.importorskip("skl2onnx")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:Attribute `prob")

X = randn(40, 4)
NUMBER = X @ randn(4) + 1
BINARY = (NUMBER > 1).astype(np.int64)
THREE = np.array(["low", "mid", "top"])[np.digitize(NUMBER, np.quantile(NUMBER, [0.33, 0.66]))]
MLP = {"hidden_layer_sizes": (5,), "activation": "tanh", "max_iter": 5, "random_state": 0}

ESTIMATORS = {
    "regression": (linear_model.LinearRegression(), NUMBER),
    "two targets": (linear_model.Ridge(), np.stack([NUMBER, X[:, 0]], 1)),
    "poisson": (linear_model.PoissonRegressor(), np.abs(NUMBER)),
    "binary": (linear_model.LogisticRegression(), BINARY),
    "three classes": (linear_model.LogisticRegression(), THREE),
    "sgd": (linear_model.SGDClassifier(loss="log_loss", alpha=0.1, random_state=0), THREE),
    "mlp regression": (neural_network.MLPRegressor(**MLP), NUMBER),
    "mlp binary": (neural_network.MLPClassifier(**MLP), BINARY),
    "mlp three classes": (neural_network.MLPClassifier(**MLP), THREE),
    "svr": (svm.SVR(), NUMBER),
    "pipeline": (
        make_pipeline(
            compose.make_column_transformer(
                (preprocessing.StandardScaler(), [0, 2]), (preprocessing.MinMaxScaler(), [3]), remainder="passthrough"
            ),
            preprocessing.PolynomialFeatures(),
            impute.SimpleImputer(),
            decomposition.PCA(5),
            preprocessing.Normalizer(),
            linear_model.LogisticRegression(),
        ),
        THREE,
    ),
}


def export(estimator, y):
    return skl2onnx.to_onnx(estimator.fit(X.astype(np.float64), y), X[:1], target_opset=18)


def predict(estimator, x):
    return (estimator.predict_proba if is_classifier(estimator) else estimator.predict)(x).reshape(len(x), -1)


def gradients(model, seed, x=X, wrt=None):
    derived = session(ortbridge.gradient_model(model, wrt))
    results = derived.run(None, {"X": x, derived.get_inputs()[1].name: seed})
    return results[: len(model.graph.output)], results[len(model.graph.output) :]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_input_gradients_match_scikit_learn(name):
    estimator, y = ESTIMATORS[name]
    model = export(estimator, y)
    seed = randn(*predict(estimator, X).shape)
    outputs, (found,) = gradients(model, seed)
    steps = np.eye(4) * 1e-5
    expected = [((predict(estimator, X + h) - predict(estimator, X - h)) * seed).sum(1) / 2e-5 for h in steps]
    np.testing.assert_allclose(found, np.stack(expected, 1), rtol=1e-3, atol=1e-4)
    stock = run(model, {"X": X})
    if is_classifier(estimator):
        np.testing.assert_array_equal(outputs[0], stock[0], strict=True)
        assert outputs[1] == [pytest.approx(row, abs=1e-5) for row in stock[1]]
    else:
        np.testing.assert_allclose(outputs[0], stock[0], rtol=1e-5, atol=1e-5, strict=True)


def as_array(output):
    return np.array([list(row.values()) for row in output]) if isinstance(output, list) else output


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name != "svr"])
def test_weights_have_gradients_and_are_written_back(name):
    model = export(*ESTIMATORS[name])
    weights, source = ortbridge.trainable_weights(model), Source.load(model)
    seed = randn(*as_array(run(model, {"X": X})[-1]).shape)
    found = gradients(model, seed, wrt=list(weights))[1]
    assert len(weights) >= 2
    for (weight, value), gradient in zip(weights.items(), found, strict=True):
        step = randn(*value.shape, seed=1) * 3e-3
        up, down = (as_array(run(source.with_values({weight: value + h}), {"X": X})[-1]) for h in (step, -step))
        assert (gradient * step).sum() == pytest.approx(((up - down) * seed).sum() / 2, rel=5e-3, abs=1e-5)


def test_missing_values_get_no_gradient():
    estimator = make_pipeline(impute.SimpleImputer(), linear_model.LinearRegression())
    x = np.where(X > 1, np.nan, X)
    (y,), (found,) = gradients(export(estimator, NUMBER), np.ones((40, 1), np.float32), x)
    np.testing.assert_allclose(y[:, 0], estimator.predict(x), atol=1e-5)
    np.testing.assert_allclose(found, np.where(X > 1, 0, estimator[-1].coef_), atol=1e-6)


def test_integer_features():
    counts = np.round(X * 3).astype(np.int64)
    estimator = linear_model.LogisticRegression().fit(counts, THREE)
    model = skl2onnx.to_onnx(estimator, counts[:1], options={"zipmap": False}, target_opset=18)
    outputs, _ = gradients(model, randn(40, 3), counts, wrt="*")
    np.testing.assert_allclose(outputs[1], estimator.predict_proba(counts), atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (ensemble.RandomForestRegressor(2), NUMBER, "TreeEnsembleRegressor is not differentiable"),
        (ensemble.RandomForestClassifier(2), THREE, "TreeEnsembleClassifier is not differentiable"),
        (svm.SVC(), THREE, "SVMClassifier is not implemented"),
    ],
)
def test_refusals(estimator, y, message):
    with pytest.raises(ortbridge.UnsupportedOperatorError, match=message):
        ortbridge.gradient_model(export(estimator, y))
