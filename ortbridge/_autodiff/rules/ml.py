"""The `ai.onnx.ml` operators that are not expanded as a model is read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._ir.builder import literal, op
from ..._ir.graph import Value
from ..._ir.tensors import reduce_sum, unsqueeze
from ..._tracing.expansions.ml import ML, as_rows
from ..registry import lowering, not_differentiable, zero_derivative

zero_derivative("Binarizer", "LabelEncoder", "OneHotEncoder", domain=ML)
not_differentiable(
    "TreeEnsemble",
    "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
    domain=ML,
    because="a tree's prediction is a step function of its input",
)


@lowering("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str,
    n_supports: int,
    one_class: int,
) -> Value:
    features = as_rows(x)
    if n_supports:
        vectors = np.array(support_vectors, np.float32).reshape(n_supports, -1)
        features = _kernel(features, vectors, kernel_type, *kernel_params)
    scores = features @ np.array(coefficients, np.float32).reshape(-1, 1) + rho[0]
    return op.Where(scores > 0, 1.0, -1.0) if one_class else scores


def _kernel(x: Value, vectors: np.ndarray, kind: str, gamma: float, offset: float, degree: float) -> Value:
    if kind == "RBF":
        # Differences, since the expanded square cancels badly in float32.
        apart = unsqueeze(x, [1]) - vectors
        return op.Exp(reduce_sum(apart * apart, [2]) * -gamma)
    products = x @ literal(vectors.T.copy())
    if kind == "LINEAR":
        return products
    shifted = products * gamma + offset
    return shifted**degree if kind == "POLY" else op.Tanh(shifted)
