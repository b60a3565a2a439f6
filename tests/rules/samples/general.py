"""Selections, running totals, Einsum, spectra, and operators that go through their function bodies."""

import numpy as np
import onnx

from ..harness import Const, F, P, S
from .dense import floats, ints, number

EQUATIONS = [
    ("ij,jk->ik", (2, 3), (3, 2)),
    ("kj, ji", (2, 3), (3, 4)),
    ("...ij,...jk->...ik", (2, 1, 2, 3), (1, 2, 3, 2)),
    ("b...i,i", (2, 2, 3), (3,)),
    ("ii->i", (3, 3)),
    ("ii", (3, 3)),
    ("iji,j->j", (2, 3, 2), (3,)),
    ("ij->", (2, 3)),
    ("ij,k->i", (2, 3), (2,)),
    ("ij,ij->ij", (1, 3), (2, 3)),
    ("ij,ij->i", (2, 1), (2, 3)),
    ("i,i", (3,), (3,)),
    ("ij,jk,kl->li", (2, 3), (3, 2), (2, 2)),
]
LABELS = ints(2, 0, 1, 1).reshape(2, 2)
Q, K, V = F(1, 2, 2, 2), F(1, 2, 3, 2), P(1, 2, 3, 2)
VISIBLE = np.array([[True, False, True], [False, True, True]])

SAMPLES = [
    S("TopK", F(2, 4), [2], outputs=2),
    S("TopK", F(4, 2), ints(3), axis=0, largest=0, outputs=2),
    S("Compress", F(2, 3), np.array([False, True, True, False, True])),
    S("Compress", F(2, 3), np.array([False, True]), axis=-1),
    S("Unique", F(2, 3)),
    S("Unique", F(3, 2), axis=0, sorted=0, outputs=4),
    S("ReverseSequence", F(3, 2, 2), ints(3, 2)),
    S("ReverseSequence", F(2, 3), ints(1, 3), batch_axis=0, time_axis=1),
    S("OneHot", ints(0, -1, 5, 1), 3, floats(0.5, 2), axis=0),
    S("Range", number(0.5), number(3), number(0.7)),
    S("BitCast", F(2, 3), to=onnx.TensorProto.FLOAT, opset=26),
    *(S("CumSum", F(2, 3), -1, exclusive=e, reverse=r) for e in (0, 1) for r in (0, 1)),
    S("CumSum", F(3, 2), np.array(0, np.int32)),
    *(
        S("CumProd", floats(2, 0, 1.5, 0, -1, 1, -2, 0.5, 3, 0).reshape(2, 5), 1, exclusive=e, reverse=r, opset=26)
        for e in (0, 1)
        for r in (0, 1)
    ),
    *(S("Einsum", *(F(*shape) for shape in shapes), equation=equation) for equation, *shapes in EQUATIONS),
    S("Det", F(2, 3, 3)),
    S("Det", floats(1, 2, 2, 4).reshape(2, 2)),
    S("Det", F(1, 1)),
    S("DFT", F(1, 4, 2, 2)),
    S("DFT", F(1, 5, 1), onesided=1),
    S("DFT", F(1, 3, 2), 4, inverse=1),
    S("DFT", F(1, 6, 1), 4, onesided=1),
    S("DFT", F(1, 2, 3, 1), None, np.array(2), opset=20),
    S("STFT", F(2, 9), 2, P(4)),
    S("STFT", F(1, 6, 2), 2, P(4), 4, onesided=0, opset=22),  # older runtimes misread complex signals
    S("STFT", F(2, 9, 1), 2, P(4)),
    S("STFT", F(1, 7, 1), 3, None, 3, onesided=0),
    *(
        sample
        for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for sample in (
            S(name, F(2, 3), ints(2, 0)),
            S(name, F(2, 3, 2), LABELS, P(3), ignore_index=0),
            S(name, F(2, 3, 2), LABELS, P(3), reduction="none"),
            S(name, F(2, 3), ints(-100, 1), reduction="sum", ignore_index=-100),
        )
    ),
    S("SoftmaxCrossEntropyLoss", F(2, 3), ints(2, 0), outputs=2),
    S("Swish", F(2, 3), alpha=0.7, opset=24),
    S("Attention", Q, K, V, opset=23),
    S("Attention", Q, K, V, VISIBLE, scale=0.4, opset=23),
    S("Attention", Q, F(1, 1, 3, 2), P(1, 1, 3, 2), F(2, 3), is_causal=1, softcap=2.0, opset=23),
    S("Attention", F(1, 2, 4), F(1, 3, 4), P(1, 3, 4), q_num_heads=2, kv_num_heads=2, opset=23),
    S("Attention", Q, K, V, None, F(1, 2, 1, 2), P(1, 2, 1, 2), outputs=4, opset=23),
    S("RotaryEmbedding", F(1, 2, 2, 4), F(3, 2), P(3, 2), ints(2, 0).reshape(1, 2), opset=23),
    S("RotaryEmbedding", F(1, 2, 8), F(1, 2, 1), P(1, 2, 1), num_heads=2, rotary_embedding_dim=2, opset=23),
    S("RotaryEmbedding", F(1, 1, 2, 4), Const(F(1, 2, 2)), P(1, 2, 2), interleaved=1, opset=23),
]
