"""ONNX Runtime's fused and legacy operators."""

from functools import partial

import numpy as np

from tests.special import IS_OLD_RUNTIME

from ..harness import Const, F, P, S

MS = partial(S, domain="com.microsoft")


def i32(*values):
    return np.array(values, np.int32)


def small(*shape, bound=1.0):
    return F(*shape, low=-bound, high=bound)


def attention(*inputs, **attrs):
    return MS("Attention", small(2, 3, 2), small(2, 12), small(12), *inputs, num_heads=2, **attrs)


def multi_head(*inputs, keys=3, **attrs):
    qkv = small(2, 3, 4), small(2, keys, 4, bound=0.9), small(2, keys, 4, bound=1.1)
    return MS("MultiHeadAttention", *qkv, *inputs, num_heads=2, **attrs)


def grouped(count, past, lasts, total, *caches, **attrs):
    """The runtime wants heads of 8 or 16 features, so only some inputs are differentiated."""
    size = 16 if caches else 8
    qkv = Const(small(len(lasts), count, 4 * size)), *(small(len(lasts), count, 2 * size, bound=b) for b in (1, 2))
    pasts = (Const(small(len(lasts), 2, past, size, bound=b)) if past else None for b in (1, 2))
    inputs = *qkv, *pasts, i32(*lasts), np.array(total, np.int32), *caches
    return MS("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attrs)


BITS = i32([1, 1, 0], [1, 0, 1])
MASKS = [i32(3, 2), i32(3, 2, 1, 0), BITS, np.tril(np.ones((2, 3, 3), np.int32))]
ANGLES = F(6, 8)
TABLES = Const(np.cos(ANGLES)), Const(np.sin(ANGLES))
POSITIONS = np.array([[0, 2, 1], [3, 3, 4]])

SAMPLES = [
    MS("Gelu", F(2, 4)),
    MS("BiasGelu", F(2, 4), F(4)),
    MS("FastGelu", F(2, 4)),
    MS("FastGelu", F(2, 4), F(4)),
    MS("QuickGelu", F(2, 4)),
    MS("QuickGelu", F(2, 4), alpha=1.0),
    S("ScaledTanh", F(2, 3), alpha=1.5, beta=0.5, opset=9),
    S("ParametricSoftplus", F(2, 3), alpha=1.5, beta=0.5, opset=9),
    S("Affine", F(2, 3), alpha=1.5, beta=0.5, opset=9),
    S("Scale", F(2, 3), scale=1.5, opset=9),
    S("ImageScaler", F(1, 2, 2, 3), scale=1.5, bias=[1.0, -2.0], opset=9),
    S("Crop", F(1, 1, 4, 5), border=[1, 2, 0, 1], opset=9),
    S("Crop", F(1, 1, 4, 5), border=[1, 2, 0, 0], scale=[1, 3], opset=9),
    MS("FusedGemm", F(2, 3), F(4, 3), F(4), transB=1, alpha=0.5, activation="Relu"),
    MS("FusedGemm", F(2, 3), F(3, 4), activation="LeakyRelu", activation_alpha=0.3),
    MS("FusedGemm", F(2, 3), F(3, 4), activation="Selu", activation_alpha=0.3, activation_gamma=2.0),
    MS("FusedGemm", F(2, 3), F(3, 4), activation="ScaledTanh", activation_alpha=2.0, activation_beta=0.3),
    MS("FusedConv", F(1, 2, 3, 3), F(2, 2, 2, 2), F(2), activation="Relu"),
    MS("FusedConv", F(1, 2, 3, 3), F(2, 2, 2, 2), F(2), F(1, 2, 2, 2), activation="Tanh"),
    MS("FusedConv", F(1, 2, 3), F(2, 1, 2), group=2, pads=[1, 0], activation="Clip", activation_params=[-1.0, 2.0]),
    MS("FusedConv", F(1, 2, 3), F(2, 2, 2), activation="HardSigmoid", activation_params=[0.1, 0.4]),
    MS("FusedMatMul", F(2, 3, 2), F(4, 3), transA=1, transB=1, alpha=0.5),
    MS("FusedMatMul", F(3), F(3, 2), transA=1),
    MS("FusedMatMul", F(3, 2, 4), F(2, 4, 1), transBatchA=1),
    MS("FusedMatMul", F(4, 2, 3), F(1, 2, 4), transBatchA=1, transA=1, transBatchB=1, transB=1),
    MS("TransposeMatMul", F(2, 3), F(4, 3), transB=1),
    MS("CDist", F(2, 3), F(4, 3), metric="sqeuclidean"),
    MS("CDist", F(2, 3), F(4, 3), metric="euclidean"),
    S("SimplifiedLayerNormalization", F(2, 4), F(4), axis=-1, epsilon=0.1),
    S("SimplifiedLayerNormalization", F(2, 2, 3), F(2, 3), axis=1, epsilon=1e-5),
    MS("SkipLayerNormalization", F(2, 2, 4), P(2, 2, 4), F(4), P(4), small(4), epsilon=0.1),
    MS("SkipLayerNormalization", F(2, 2, 4), P(2, 4), F(4)),
    MS("SkipSimplifiedLayerNormalization", F(2, 2, 4), P(2, 2, 4), F(4), epsilon=0.1),
    attention(),
    *(attention(mask) for mask in MASKS),
    attention(i32([0], [1])),
    attention(BITS, None, small(2 if IS_OLD_RUNTIME else 1, 2, 3, 3), scale=0.3, mask_filter_value=-2.0),
    attention(BITS, unidirectional=1),
    attention(i32([1, 0, 1, 1], [1, 1, 1, 0]), small(2, 2, 2, 1, 2), unidirectional=1, outputs=2),
    MS("Attention", small(1, 3, 2), small(2, 10), small(10), num_heads=2, qkv_hidden_sizes=[2, 2, 6]),
    multi_head(keys=2),
    *(multi_head(None, mask) for mask in MASKS if mask.shape != (4,)),
    multi_head(small(12), BITS, small(2, 2, 3, 3), scale=0.3, mask_filter_value=-2.0),
    multi_head(unidirectional=1),
    multi_head(small(12), None, None, small(2, 2, 1, 2), P(2, 2, 1, 2), unidirectional=1, outputs=3),
    MS("MultiHeadAttention", small(1, 3, 4), small(1, 2, 2, 2), P(1, 2, 2, 2), small(12), num_heads=2),
    MS("MultiHeadAttention", small(1, 3, 4), small(1, 2, 4), P(1, 2, 2), small(10), num_heads=2),
    *(MS("RotaryEmbedding", F(2, 3, 8), POSITIONS, F(5, 2), P(5, 2), interleaved=flag) for flag in (0, 1)),
    MS("RotaryEmbedding", F(1, 2, 3, 4), np.array([1]), F(5, 2), P(5, 2)),
    MS("RotaryEmbedding", F(2, 3, 8), POSITIONS, F(5, 1), P(5, 1), rotary_embedding_dim=2, num_heads=2),
    grouped(2, 0, [1], 2),
    grouped(1, 2, [2, 1], 3),
    grouped(2, 0, [1], 2, *TABLES, do_rotary=1, scale=0.3),
    grouped(1, 2, [2], 3, *TABLES, do_rotary=1, rotary_interleaved=1),
    MS(
        "GroupQueryAttention",
        *(small(1, 1, 32), None, None, small(1, 1, 2, 8), P(1, 1, 2, 8), i32(2), i32(3)),
        num_heads=2,
        kv_num_heads=1,
        outputs=3,
    ),
]

# The runtime refuses its tables with dynamic shapes.
TESTED_ELSEWHERE = {"EmbedLayerNormalization": "../special/test_fused.py"}
