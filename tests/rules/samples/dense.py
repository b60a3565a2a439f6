"""Arithmetic, activations, products, reductions and shapes."""

import numpy as np
import onnx

from ..harness import Const, F, P, S

BROADCASTS = [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,)), ((1, 3), (4, 2, 1)), ((0, 3), (1, 3))]
PRODUCTS = [
    ((2, 3), (3, 4)),
    ((3,), (3,)),
    ((3,), (3, 2)),
    ((3, 3), (3,)),
    ((3,), (2, 3, 4)),
    ((2, 4, 3), (3,)),
    ((2, 4, 3), (3, 2)),
    ((4, 3), (2, 3, 2)),
    ((2, 1, 2, 3), (3, 3, 2)),
    ((0, 3), (3, 2)),
]
MASK = np.array([[True, False, True], [False, False, True]])
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def number(value):
    return np.array(value, np.float32)


SAMPLES = [
    *(S(name, F(*a), P(*b)) for name in ("Add", "Sub", "Mul", "Div") for a, b in BROADCASTS),
    *(S(name, F(2, 3), F(3), F(2, 1)) for name in ("Sum", "Mean", "Max", "Min")),
    S("Max", F(2, 3)),
    S("Max", floats(1, 2, 3), floats(1, 0, 4), torch=lambda a, b: a.maximum(b)),
    S("Min", floats(1, 2, 3), floats(1, 0, 4), torch=lambda a, b: a.minimum(b)),
    S("Mod", floats(3.3, -4.6, 7.1), floats(2, 2.1, -3), fmod=1),
    S("Pow", P(2, 3), F(3)),
    S("Pow", F(2, 3), Const(number(3))),
    S("Pow", F(2, 3), Const(floats(2).reshape(1, 1, 1))),
    S("Pow", F(2, 3), ints(1, 2, 3)),
    S("Pow", floats(0, 0), floats(0, 2), torch=lambda a, b: a**b),
    S("Pow", floats(2), floats(0)),  # torch's second derivative is wrong here
    S("Where", MASK, F(2, 3), F(3)),
    S("Clip", F(2, 3), number(-1.1), number(0.9)),
    S("Clip", F(2, 3), None, number(0.9)),
    S("Clip", F(2, 3), number(-1.1)),
    S("Clip", F(2, 3), min=-1.1, max=0.9, opset=9),
    # The gradient passes at the bounds; torch's own clamp does so only up to 2.13.
    S("Clip", floats(0, 6, 3), Const(number(0)), Const(number(6)), torch=lambda x: x.where(x >= 0, 0).where(x <= 6, 6)),
    S("Identity", F(2, 3)),
    S("Cast", F(2, 3), to=onnx.TensorProto.DOUBLE),
    S("CastLike", F(2, 3), Const(np.ones(1))),
    *(S(name, F(2, 3)) for name in ("Neg", "Abs", "Exp", "Erf", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Tanh")),
    *(S(name, F(2, 3)) for name in ("Asinh", "Floor", "Ceil", "Round", "Sign", "Hardmax")),
    *(S(name, P(2, 3)) for name in ("Reciprocal", "Sqrt", "Log")),
    *(S(name, F(2, 3, low=-0.8, high=0.8)) for name in ("Tan", "Asin", "Acos", "Atanh")),
    S("Acosh", F(2, 3, low=1.5, high=3)),
    *(
        S(name, F(2, 4, low=-4, high=4))
        for name in ("Relu", "LeakyRelu", "ThresholdedRelu", "Shrink", "Elu", "Selu", "Celu", "Sigmoid")
    ),
    *(S(name, F(2, 4, low=-4, high=4)) for name in ("HardSigmoid", "HardSwish", "Softplus", "Softsign", "Mish")),
    *(S(name, F(2, 4), alpha=0.6) for name in ("LeakyRelu", "Elu", "Celu", "Selu", "ThresholdedRelu", "HardSigmoid")),
    S("Relu", floats(-1, 0, 1), torch=lambda x: x.relu()),
    S("Abs", floats(-1, 0, 1), torch=lambda x: x.abs()),
    S("PRelu", F(2, 3, 2), P(3, 1)),
    S("Gelu", F(2, 4), opset=20),
    S("Gelu", F(2, 4), approximate="tanh", opset=20),
    *(S(name, F(2, 3, 2), **attrs) for name in ("Softmax", "LogSoftmax") for attrs in ({}, {"axis": 1}, {"opset": 11})),
    *(S("MatMul", F(*a), F(*b)) for a, b in PRODUCTS),
    S("Gemm", F(2, 3), F(3, 4)),
    S("Gemm", F(3, 2), F(3, 4), F(4), transA=1, alpha=0.5, beta=2.0),
    S("Gemm", F(2, 3), F(4, 3), F(2, 1), transB=1),
    S("Gemm", F(3, 2), F(4, 3), F(), transA=1, transB=1),
    *(
        sample
        for name in REDUCTIONS
        for sample in (
            S(f"Reduce{name}", P(2, 3)),
            S(f"Reduce{name}", P(2, 3, 2), [0, -1], keepdims=0),
            S(f"Reduce{name}", P(2, 3), ints(1), keepdims=0),
            S(f"Reduce{name}", P(2, 3), axes=[1], opset=11),
        )
    ),
    S("ReduceSum", F(2, 3), [], noop_with_empty_axes=1),
    S("ReduceMean", F(2, 3), keepdims=0),
    S("ReduceMax", floats(1, 3, 3), keepdims=0, torch=lambda x: x.amax()),
    S("ReduceL2", floats(0, 0), keepdims=0, torch=lambda x: x.norm()),
    S("ReduceProd", floats(0, 2, 3, 0, 0, 4, 1, 2, 3).reshape(3, 3), [1]),
    S("Reshape", F(2, 3, 2), [0, -1]),
    S("Reshape", F(2, 3, 2), ints(4, 3)),
    S("Flatten", F(2, 3, 2), axis=-1),
    S("Squeeze", F(2, 1, 3), [-2]),
    S("Squeeze", F(2, 1, 3), axes=[1], opset=11),
    S("Squeeze", F(2, 1, 3), ints(1)),
    S("Unsqueeze", F(2, 3), [-1, 0]),
    S("Unsqueeze", F(2, 3), ints(1)),
    S("Transpose", F(2, 3, 4), perm=[1, 2, 0]),
    S("Transpose", F(2, 3, 4)),
    S("Expand", F(3, 1), ints(2, 1, 4)),
    S("Tile", F(2, 3), [2, 3]),
    S("Tile", F(2, 3), ints(1, 2)),
    S("Concat", F(2, 3), F(2, 1), F(2, 0), axis=-1),
    S("Split", F(2, 5), [2, 3], axis=1, outputs=2),
    S("Split", F(5, 2), num_outputs=3, outputs=3),
    S("Split", F(4, 2), outputs=2, opset=11),
    S("Slice", F(4, 5), [1, -3], [3, 100]),
    S("Slice", F(4, 5), [-1, 0], [-100, 5], [0, -1], [-2, 3]),
    S("Slice", F(4, 5), ints(-3), ints(4), [1]),
    S("Slice", F(4, 5), ints(3), ints(0), ints(1), ints(-2)),
    S("Slice", F(4, 5), [3], [1], [0]),
    S("Slice", F(4, 5), starts=[1], ends=[3], axes=[1], opset=9),
    S("Trilu", F(2, 3, 3), 1, upper=0),
    S("Gather", F(4, 3), ints(0, -1, 0, 2).reshape(2, 2)),
    S("Gather", F(2, 3, 2), 1, axis=-2),
    S("Gather", F(2, 3), np.array([2, 2], np.int32), axis=1),
    S("BatchNormalization", F(3, 2, 2), F(2), P(2), F(2, low=0), P(2), training_mode=1, outputs=3),
]
