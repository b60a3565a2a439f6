"""The quantised operators that have float inputs and outputs; the others need a quantiser around them."""

from functools import partial

import numpy as np

from tests.special import IS_OLD_RUNTIME

from ..harness import Const, F, P, S

MS = partial(S, domain="com.microsoft")


def ints(*shape, dtype=np.uint8, low=0, high=256):
    return Const(np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype))


def scales(*shape):
    return F(*shape, low=0.05, high=0.2)


def n_bits(k, *extras, bits=4, a=None):
    blocks = -(-k // 16)
    packed = ints(3, blocks, 2 * bits)
    a = F(2, k, low=-0.5, high=0.5) if a is None else a
    return MS("MatMulNBits", a, packed, scales(3 * blocks), *extras, K=k, N=3, block_size=16, bits=bits, step=0.02)


SMALL = partial(ints, high=8)

SAMPLES = [
    S("DequantizeLinear", SMALL(2, 3), scales(), SMALL()),
    S("DequantizeLinear", SMALL(2, 3, 2), scales(3), SMALL(3), axis=-2),
    S("DequantizeLinear", SMALL(4, dtype=np.int32), scales(1)),
    S("DequantizeLinear", SMALL(2, 5), scales(2, 3), SMALL(2, 3), block_size=2, opset=21),
    MS("DequantizeLinear", SMALL(2, 3), scales(2), SMALL(2), axis=0),
    MS("MatMulIntegerToFloat", SMALL(2, 3), SMALL(3, 3), scales(), scales(3), SMALL(), SMALL(3), F(3)),
    MS("MatMulIntegerToFloat", SMALL(2, 3), SMALL(3, 3), scales(3), scales()),
    MS("MatMulIntegerToFloat", SMALL(2, 3), SMALL(3, 3), scales(2, 1), scales(3)),
    n_bits(32),
    n_bits(40, ints(6), None, Const(F(3)), a=F(1, 2, 40, low=-0.5, high=0.5)),
    n_bits(20, P(6)),
    n_bits(32, None, ints(32, dtype=np.int32, high=2)),
]

if not IS_OLD_RUNTIME:
    SAMPLES += [n_bits(32, bits=2), n_bits(40, ints(3), bits=2), n_bits(16, ints(3), bits=8)]

TESTED_ELSEWHERE = dict.fromkeys(
    [
        *("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulInteger", "ConvInteger"),
        *("QLinearMatMul", "QLinearConv", "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu"),
        *("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax", "QLinearConcat", "QLinearWhere"),
        *("QGemm", "QAttention", "GatherBlockQuantized", "DynamicQuantizeLSTM"),
    ],
    "../special/test_quantised.py",
)
