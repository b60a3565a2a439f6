"""Operators whose forward pass the runtime cannot run in a type, in some forms or in all.

Only these may skip, and only when a plain session does fail. A single row can say the same with `not_in`.
"""

from tests.special import IS_OLD_RUNTIME

_NO_KERNEL = {
    "float32": "",
    "float64": """
        Acos Acosh Affine Asin Asinh Atan Atanh Attention AveragePool BiasGelu Binarizer BitCast Celu Clip Col2Im Conv
        ConvTranspose Cosh Crop DequantizeLinear Det Erf FusedConv FusedGemm GRU Gelu GlobalAveragePool GlobalLpPool
        GlobalMaxPool GridSample GroupQueryAttention Hardmax ImageScaler Imputer InstanceNormalization LRN LSTM
        LinearRegressor LpPool MatMulIntegerToFloat MatMulNBits MaxRoiPool MaxUnpool Mean MeanVarianceNormalization
        MultiHeadAttention OneHot ParametricSoftplus RNN Resize RotaryEmbedding SVMRegressor Scale ScaledTanh Sinh
        SkipLayerNormalization SkipSimplifiedLayerNormalization Tan TransposeMatMul Upsample
    """,
    "float16": """
        ArrayFeatureExtractor Binarizer BitCast CDist Celu DequantizeLinear FeatureVectorizer Imputer LinearClassifier
        LinearRegressor MeanVarianceNormalization Normalizer Range Resize SVMRegressor Scaler ScatterElements ScatterND
        Upsample
    """,
}
_NOR_IN_THE_OLD_RUNTIME = {
    "float32": "DeformConv GatherBlockQuantized",
    "float64": "Cos DeformConv FastGelu FusedMatMul ReduceL1 ReduceL2 ReduceLogSum ReduceProd",
    "float16": "DeformConv",
}


def lacks_kernel(op_type, type_name):
    listed = _NO_KERNEL[type_name].split() + _NOR_IN_THE_OLD_RUNTIME[type_name].split() * IS_OLD_RUNTIME
    return op_type in listed
