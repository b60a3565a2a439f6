"""Normalisations within one sample, and Dropout."""

import numpy as np

from ..harness import Const, F, P, S
from .dense import number

SAMPLES = [
    S("LayerNormalization", F(2, 3, 4), F(4), F(4, low=0)),
    S("LayerNormalization", F(2, 3, 4), Const(F(4)), Const(P(4))),
    S("LayerNormalization", F(2, 3, 2), F(3, 2), axis=1, epsilon=0.1, outputs=2),
    S("LayerNormalization", F(3, 4), F(4), P(4), outputs=3),
    S("LayerNormalization", F(3, 2), Const(P(3, 2)), axis=0, outputs=3),
    S("LayerNormalization", F(2, 3, 4), F(2, 1, 4), P(1, 3, 4), opset=23),
    S("RMSNormalization", F(2, 3, 4), F(4), opset=23),
    S("RMSNormalization", F(2, 3, 2), F(3, 2), axis=1, epsilon=0.1, opset=23),
    S("InstanceNormalization", F(2, 3, 4), F(3), P(3)),
    S("InstanceNormalization", F(1, 2, 2, 3), F(2), P(2), epsilon=0.1),
    S("GroupNormalization", F(2, 4, 3), F(4), P(4), num_groups=2, opset=21),
    S("GroupNormalization", F(2, 4, 3), F(2), P(2), num_groups=2, epsilon=0.1),
    S("LpNormalization", F(2, 3)),
    S("LpNormalization", F(3, 2), p=1, axis=0),
    S("MeanVarianceNormalization", F(2, 2, 2, 2)),
    S("MeanVarianceNormalization", F(2, 4), axes=[1]),
    S("LRN", F(1, 4, 2, 1), size=3, alpha=0.5, beta=0.6, bias=1.5),
    S("LRN", F(2, 2, 1, 2), size=5, alpha=2.0),
    S("Dropout", F(2, 3)),
    S("Dropout", F(2, 3), ratio=0.3, opset=11),
    S("Dropout", F(2, 3), number(0.3), np.array(False), outputs=2),
    S("Dropout", F(2, 3), Const(number(0)), Const(np.array(True))),
]
