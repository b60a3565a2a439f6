"""The `ai.onnx.ml` operators of linear models and preprocessing. Where the specification is vague, as the runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._ir.builder import literal, op
from ..._ir.dims import fresh_dim
from ..._ir.graph import Value, constant
from ..._ir.inference import output_types
from ..._ir.tensors import arange, cast, narrow, reduce_sum, reshape, reshape_like, scalar, unsqueeze
from ..._ir.types import DOUBLE, FLOAT, INT64, STRING, Type
from .registry import expansion

ML = "ai.onnx.ml"
_expansion = partial(expansion, domain=ML)

# A flat value while it is being trained.
_Coefficients = Value | Sequence[float]


def _probit(p: Value) -> Value:
    """The runtime's approximation (Winitzki's) of the normal quantile function."""
    centred, a = p * 2 - 1, 0.147
    log = op.Log((1 - centred) * (1 + centred))
    v = log * 0.5 + 2 / (math.pi * a)
    return op.Sign(centred) * op.Sqrt(2 * (op.Sqrt(v * v - log / a) - v))


_POST_TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": lambda scores: op.Sigmoid(scores),
    "SOFTMAX": lambda scores: op.Softmax(scores, axis=-1),
    "SOFTMAX_ZERO": lambda scores: op.Softmax(op.Where(op.Abs(scores) > 1e-7, scores, -math.inf), axis=-1),
    "PROBIT": _probit,
}


def _floats(numbers: _Coefficients) -> Value:
    return numbers if isinstance(numbers, Value) else literal(numbers, FLOAT)


def as_rows(x: Value) -> Value:
    """A float32 matrix; a vector is one row."""
    if x.type.shape is not None and x.rank > 2:
        raise ValueError(f"its input has rank {x.rank}, but must be a vector or a matrix")
    x = cast(x, FLOAT)
    return x if x.type.shape is not None and x.rank == 2 else op.Flatten(x, axis=-1)


def _scores(x: Value, coefficients: _Coefficients, intercepts: Value | None, count: int) -> Value:
    flat = _floats(coefficients)
    matrix = constant(flat.data.reshape(count, -1)) if flat.data is not None else reshape(flat, [count, -1])
    return op.Gemm(as_rows(x), matrix, intercepts, transB=1)


@_expansion("LinearRegressor")
def linear_regressor(
    x: Value, *, coefficients: _Coefficients, intercepts: _Coefficients = (), targets: int, post_transform: str
) -> Value:
    bias = _floats(intercepts)
    scores = _scores(x, coefficients, bias if bias.shape == (targets,) else None, targets)
    return _POST_TRANSFORMS[post_transform](scores) if targets > 1 or post_transform == "PROBIT" else scores


@_expansion("LinearClassifier")
def linear_classifier(
    x: Value,
    *,
    coefficients: _Coefficients,
    intercepts: _Coefficients = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int,
    post_transform: str,
) -> list[Value] | None:
    texts = [text.encode(errors="surrogateescape") for text in classlabels_strings]
    labels = constant(np.array(texts, object) if texts else np.array(classlabels_ints, np.int64))
    bias = _floats(intercepts)
    count = bias.dim(0)
    if count == 0 or labels.dim(0) != max(count, 2):
        return None
    scores = _scores(x, coefficients, bias, count)
    if count > 1:
        chosen = op.ArgMax(scores, axis=1, keepdims=0)
        return [op.Gather(labels, chosen), _POST_TRANSFORMS[post_transform](scores)]
    label = op.Gather(labels, cast(op.Squeeze(scores, [1]) > 0, INT64))
    if post_transform == "LOGISTIC":
        return [label, op.Sigmoid(op.Concat(-scores, scores, axis=1))]
    if post_transform == "PROBIT":
        return None  # the runtime leaves half of the output unwritten
    return [label, op.Concat(1 - scores, scores, axis=1)]


def _by_feature(x: Value, apply: Callable[[Value], Value]) -> Value:
    """The runtime takes the number of features from axis 1, but counts them off along the flat tensor."""
    if x.type.shape is not None and x.rank <= 2:
        return apply(x)
    features = narrow(narrow(op.Shape(x), 0, 0, 2), 0, -1)
    return reshape_like(apply(op.Reshape(x, [-1, features])), x)


@_expansion("Scaler")
def scaler(x: Value, *, offset: Sequence[float], scale: Sequence[float]) -> Value:
    x = x if x.dtype == DOUBLE else cast(x, FLOAT)
    return cast(_by_feature(x, lambda rows: (rows - offset) * scale), FLOAT)


@_expansion("Normalizer")
def normalizer(x: Value, *, norm: str) -> Value:
    x = cast(x, FLOAT)
    if norm == "L1" and x.node is not None and x.node.kind == "Softmax" and x.node.attrs.get("axis", -1) == -1:
        return x
    if norm == "MAX":
        size = op.ReduceMax(x, [-1])
    else:
        size = reduce_sum({"L1": op.Abs, "L2": lambda x: x * x}[norm](x), [-1], keepdims=True)
    size = op.Where(op.Equal(size, 0), 1, size)
    return x / (op.Sqrt(size) if norm == "L2" else size)


@_expansion("Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Value:
    fills = literal(imputed_value_floats or imputed_value_int64s, x.dtype)
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64

    def impute(rows: Value) -> Value:
        # Unless there is one value for each feature, the first serves all.
        one_each = cast(op.Equal(scalar(rows.dim(-1)), fills.dim(0)), INT64)
        fill = op.Gather(fills, arange(rows.dim(-1)) * one_each)
        return op.Where(op.IsNaN(rows) if math.isnan(replaced) else op.Equal(rows, replaced), fill, rows)

    return _by_feature(x, impute)


@_expansion("ArrayFeatureExtractor")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return op.Gather(unsqueeze(x, [0] * (x.rank == 1)), op.Reshape(indices, [-1]), axis=-1)


@_expansion("FeatureVectorizer")
def feature_vectorizer(*xs: Value, inputdimensions: Sequence[int]) -> Value:
    def fitted(x: Value, width: int) -> Value:
        rows = op.Flatten(cast(x, FLOAT), axis=int(x.rank > 1))
        if rows.shape[1] == width:
            return rows
        return narrow(op.Concat(rows, op.Expand(0.0, [rows.dim(0), width]), axis=1), 1, 0, width)

    return op.Concat(*(fitted(x, width) for x, width in zip(xs, inputdimensions, strict=True)), axis=1)


@output_types("ZipMap", domain=ML)
def _zip_map(x: Value, classlabels_strings: Sequence[str] = (), **_: Any) -> Type:
    return Type(FLOAT, None, ("sequence", f"map:{STRING if classlabels_strings else INT64}"))


@output_types("SVMClassifier", domain=ML)
def _svm_classifier(x: Value, classlabels_strings: Sequence[str] = (), **_: Any) -> list[Type]:
    rows = x.shape[0] if x.rank == 2 else 1
    return [Type(STRING if classlabels_strings else INT64, (rows,)), Type(FLOAT, (rows, fresh_dim()))]


@output_types("SVMRegressor", domain=ML)
def _svm_regressor(x: Value, **_: Any) -> Type:
    return Type(FLOAT, (x.shape[0] if x.rank == 2 else 1, 1))
