"""The operators that onnxruntime-genai's builder writes. Older runtimes have no kernel for them."""

from functools import partial

import numpy as np

from tests.special import IS_OLD_RUNTIME

from ..harness import Const, F, P, S

MS = partial(S, domain="com.microsoft", not_in=("float64", "float16"))


def small(*shape, bound=1.0):
    return F(*shape, low=-bound, high=bound)


def linear(rule, q_heads=2, k_heads=2, heads=2, past=None, decay=None, beta=None, **attrs):
    qkv = small(1, 3, 2 * q_heads), small(1, 3, 2 * k_heads, bound=0.8), small(1, 3, heads, bound=1.1)
    gates = (None if decay is None else -P(1, 3, decay) / 2), (None if beta is None else P(1, 3, beta) / 3)
    attrs |= {"q_num_heads": q_heads, "kv_num_heads": heads, "update_rule": rule}
    return MS("LinearAttention", *qkv, past, *gates, outputs=2, **attrs)


def experts(width=3, **attrs):
    layers = small(3, width, 2), small(3, width), small(3, 2, 3, bound=0.9), small(3, 2)
    return MS("MoE", F(1, 3, 2), F(3, 3), *layers, k=2, **attrs)


def quantised_experts(bits=4, blocks=None, zeros=False, width=32, router_weights=None, **attrs):
    random = np.random.default_rng(0)

    def packed(*shape):
        return Const(random.integers(256, size=(*shape[:-1], -(-shape[-1] * bits // 8)), dtype=np.uint8))

    def layer(rows):
        shape = (3, rows) if blocks is None else (3, rows, blocks)
        return (
            packed(3, rows, 32),
            Const(P(*shape) / 2**bits / 4),
            Const(small(3, rows)),
            packed(*shape) if zeros else None,
        )

    (*first, first_zeros), (*second, second_zeros) = layer(width), layer(32)
    inputs = small(2, 32), F(2, 3), *first, *second, None, None, None, first_zeros, second_zeros, None, router_weights
    attrs |= {} if blocks is None else {"block_size": 32 // blocks}
    return MS("QMoE", *inputs, k=2, expert_weight_bits=bits, **{"activation_type": "silu"} | attrs)


POSITIONS = np.random.default_rng(0).integers(4, size=(3, 2, 2))
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}

ROWS = [
    MS("GatedAdd", F(2, 3), P(2, 3), F(2, 1)),
    MS("GatedRMSNorm", F(1, 2, 4), P(2), small(1, 2, 4), epsilon=0.1),
    MS("GatedRMSNorm", F(2, 3), P(3), small(2, 3), activation="sigmoid"),
    MS("LinearAttentionGate", F(1, 3, 2), small(2), -P(2), small(1, 3, 2), outputs=2),
    MS("CausalConvWithState", F(1, 2, 4), F(2, 1, 3), outputs=2),
    MS("CausalConvWithState", F(2, 2, 1), F(2, 1, 3), F(2), small(2, 2, 2), activation="silu", outputs=2),
    MS("CausalConvWithState", F(1, 3, 2), F(2, 1, 2), None, P(1, 2, 2), dilation=2, channels_last=1, outputs=2),
    linear("linear", scale=0.3),
    linear("gated", decay=4, past=small(1, 2, 2, 1)),
    linear("delta", k_heads=1, heads=1, beta=1),
    linear("gated_delta", q_heads=1, k_heads=1, decay=2, beta=2, past=small(1, 2, 2, 1)),
    linear("gated_delta", decay=4, beta=1),
    MS("MRotaryEmbedding", F(2, 2, 8), POSITIONS, F(4, 4), P(4, 4), mrope_section=[2, 1, 1], num_heads=1),
    MS("MRotaryEmbedding", F(2, 1, 2, 10), POSITIONS, F(4, 5), P(4, 5), mrope_section=[2, 2, 1], mrope_layout=1),
    MS(
        "MRotaryEmbedding",
        *(F(2, 2, 8), POSITIONS, F(4, 3), P(4, 3)),
        **{"mrope_section": [1, 1, 1], "rotary_embedding_dim": 6, "num_heads": 1, "interleaved": 1, "scale": 0.5},
    ),
    experts(activation_type="gelu"),
    experts(activation_type="silu", normalize_routing_weights=1),
    experts(6, **SWIGLU, activation_alpha=1.7, activation_beta=1.0, swiglu_limit=0.9),
    quantised_experts(),
    quantised_experts(blocks=2, zeros=True, width=64, normalize_routing_weights=1, **SWIGLU),
    quantised_experts(8, zeros=True, router_weights=P(2, 3), normalize_routing_weights=1),
]

SAMPLES = [] if IS_OLD_RUNTIME else ROWS
TESTED_ELSEWHERE = dict.fromkeys((row.op_type for row in ROWS), "test_rules.py") if IS_OLD_RUNTIME else {}
