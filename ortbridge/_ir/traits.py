"""What each operator does with the elements and axes of its tensors: the one table that every pass consults.

Operators are named as `Node.kind` names them, with the signatures of opset 20 and later. One that is in
no family promises nothing, and a pass must assume that it mixes everything it reads.
"""

from __future__ import annotations

from typing import NamedTuple


def _operators(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Each element of the result depends on the element in the same place of the first input. Any other inputs
# are scalars, or (CastLike) only lend their type.
UNARY = _operators(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu "
    "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
COMPARISONS = _operators("Equal Greater GreaterOrEqual Less LessOrEqual")
# As UNARY, but over all inputs, which are broadcast against each other as in numpy.
BROADCASTING = COMPARISONS | _operators(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
ELEMENTWISE = UNARY | BROADCASTING

# The elements of the first input, in the same order, under another shape.
RESHAPES = _operators("Flatten Reshape Squeeze Unsqueeze")
VIEWS = RESHAPES | {"Identity"}
CASTS = _operators("Cast CastLike")
# Each element of the first input appears in the result, moved or repeated.
REARRANGING = VIEWS | _operators("Expand Tile Transpose")
# Each element of the results is one of the first input's, chosen by position and never by an index tensor.
COPYING = REARRANGING | _operators("Slice Split")

# Over the axes in the second input (all, if there are none, unless noop_with_empty_axes), with keepdims.
REDUCTIONS = _operators(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)


class Axis(NamedTuple):
    """How an operator uses its `axis` attribute. Positions on the other axes never meet."""

    default: int
    tensors: int | None = 1  # how many of the first inputs have that axis, or None for all; the rest are settings
    trailing: bool = False  # it acts on the later axes too


# The outputs have the rank of the first input, except where ArgMax and ArgMin drop the axis.
ALONG_AXIS = {
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"), Axis(-1)),
    **dict.fromkeys(("ArgMax", "ArgMin", "Split"), Axis(0)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), Axis(-1, trailing=True)),
    "Concat": Axis(0, tensors=None),
    "GatherElements": Axis(0, tensors=2),
    "ScatterElements": Axis(0, tensors=3),
}

# The first axis of these inputs, and of the first output, counts examples that are computed apart from each
# other. The other inputs are weights or settings. BatchNormalization belongs here only outside training mode.
BATCH_FIRST: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_operators("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool"), (0,)),
    **dict.fromkeys(_operators("BatchNormalization GroupNormalization InstanceNormalization LRN"), (0,)),
    **dict.fromkeys(_operators("AffineGrid Col2Im Conv ConvInteger ConvTranspose QLinearConv"), (0,)),
    **dict.fromkeys(_operators("DepthToSpace SpaceToDepth STFT"), (0,)),
    "DeformConv": (0, 2, 4),
    "GridSample": (0, 1),
}

# Given a matrix, these compute each row of every output from the same row of it.
ON_TABLE_ROWS = frozenset(
    f"ai.onnx.ml.{name}"
    for name in _operators(
        "ArrayFeatureExtractor Binarizer CategoryMapper Imputer LabelEncoder LinearClassifier LinearRegressor "
        "Normalizer OneHotEncoder Scaler SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier "
        "TreeEnsembleRegressor"
    )
)

# These read no element of their first input.
SHAPE_READERS = _operators("EyeLike RandomNormalLike RandomUniformLike Shape Size")

# The elements of these inputs, and not only their shapes, decide the shapes of the outputs.
SIZED_BY_VALUES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_operators("BlackmanWindow ConstantOfShape HammingWindow HannWindow ImageDecoder NonZero"), (0,)),
    **dict.fromkeys(_operators("StringNormalizer StringSplit Unique"), (0,)),
    **dict.fromkeys(_operators("AffineGrid CenterCropPad Compress Expand OneHot Reshape Split Squeeze"), (1,)),
    **dict.fromkeys(REDUCTIONS | _operators("Tile TopK Unsqueeze"), (1,)),
    **dict.fromkeys(_operators("MelWeightMatrix NonMaxSuppression Range"), (0, 1, 2, 3, 4)),
    **dict.fromkeys(_operators("Col2Im DFT Pad Resize Slice STFT"), (1, 2, 3, 4)),
    "MaxUnpool": (2,),
}

# Dropout is random too, but only in training mode: `Node.is_random` knows.
RANDOM = _operators("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
