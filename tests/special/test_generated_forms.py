"""Forms of onnxruntime-genai's operators that the table of samples cannot hold."""

import numpy as np
import pytest
import torch

import ortbridge
from tests.models import randn, run
from tests.rules.harness import check_model, gradients

from .test_fused import current_runtime, grouped, model_of

pytestmark = current_runtime


def sliding(count, capacity, lasts, total, window=2, extras="", **more):
    """The rows of a cache that hold nothing are unspecified, so only the last `resident` ones are compared."""
    return grouped(
        count, capacity, lasts, total, f", local_window_size={window}, sliding_window_cache=1", extras, **more
    )


SLIDING = {
    "prompt": (sliding(5, 2, [4], 5), [2]),
    "prompts": (sliding(4, 3, [3, 3], 4), [2, 2]),
    "step": (sliding(1, 2, [6, 3], 7), [2, 2]),
    "step in a roomy cache": (sliding(1, 4, [5, 7], 8), [3, 2]),
    "second prompt": (sliding(3, 4, [8], 9, 3), [3]),
    "bias": (sliding(1, 2, [5, 3], 6, 2, ", , , , bias", bias=randn(1, 2, 1, 6)), [2, 2]),
}


@pytest.mark.parametrize("name", SLIDING)
def test_a_sliding_cache(name):
    (model, feeds), resident = SLIDING[name]
    outputs = [ortbridge.OnnxModule(model)(*map(torch.tensor, feeds.values()))[1:], run(model, feeds)[1:]]
    for ours, theirs in zip(*outputs, strict=True):
        assert ours.shape == theirs.shape
        for row, count in enumerate(resident):
            np.testing.assert_allclose(ours.detach()[row, :, :count], theirs[row, :, :count], atol=1e-6)
    del model.graph.output[1:]
    check_model(model, feeds)


def test_a_sliding_cache_may_be_empty():
    (empty, feeds), (roomy, _) = sliding(5, 0, [4], 5), sliding(5, 2, [4], 5)
    for ours, theirs in zip(
        ortbridge.OnnxModule(empty)(*map(torch.tensor, feeds.values())), run(roomy, feeds), strict=True
    ):
        np.testing.assert_allclose(ours.detach(), theirs, atol=1e-5)


def test_query_and_key_norms():
    """The CPU kernel refuses them, so the reference has them as nodes of their own."""
    gains = {"qg": randn(16), "kg": randn(16, seed=1)}
    fused, feeds = grouped(3, 0, [2], 3, ", do_rotary=1, qk_norm_epsilon=0.1", ", cos, sin, , , , , , qg, kg", **gains)
    apart, _ = grouped(3, 0, [2], 3, ", do_rotary=1", ", cos, sin", **gains)
    norms = """h = Reshape(q, heads)  n = SimplifiedLayerNormalization<epsilon=0.1>(h, qg)  q2 = Reshape(n, joined)
        k2 = SimplifiedLayerNormalization<epsilon=0.1>(k, kg)"""
    before = model_of(norms, "q2, k2", feeds, heads=[1, 6, 16], joined=[1, 3, 32]).graph
    apart.graph.node[0].input[:2] = ["q2", "k2"]
    apart.graph.initializer.extend(before.initializer)
    for node in reversed(before.node):
        apart.graph.node.insert(0, node)
    outputs = run(apart, feeds)
    for ours, expected in zip(*(gradients(model, feeds, outputs)[1] for model in (fused, apart)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    check_model(apart, feeds)


@pytest.mark.parametrize("decays", [2, 8], ids=["by head", "by feature"])
@pytest.mark.parametrize("keys", ["random", "equal"])
def test_linear_attention_over_several_chunks(decays, keys):
    """Equal keys that are written at the full rate are the hardest case for the inverse within a chunk."""
    k = randn(2, 150, 2, 4) if keys == "random" else np.ones((2, 150, 2, 4), np.float32)
    k = (k / np.linalg.norm(k, axis=3, keepdims=True)).reshape(2, 150, 8)
    feeds = {"q": randn(2, 150, 8), "k": k, "v": randn(2, 150, 6), "s": randn(2, 2, 4, 3)}
    feeds |= {"g": -(abs(randn(2, 150, decays)) ** 4) / 20, "b": 1 / (1 + abs(randn(2, 150, 2)) / 9)}
    call = "LinearAttention<q_num_heads=2, kv_num_heads=2>(q, k, v, s, g, b)"

    def token_by_token(q, k, v, state, g, b):
        ys = []
        for qt, kt, vt, gt, bt in zip(*(x.unflatten(2, (2, -1)).unbind(1) for x in (q, k, v, g, b)), strict=True):
            state = state * gt.exp()[..., None]
            state = state + kt[..., None] * (bt * (vt - (kt[..., None] * state).sum(2)))[:, :, None]
            ys.append((qt[..., None] * state).sum(2).flatten(1) / 2)
        return torch.stack(ys, 1), state

    model = model_of(f"y, last = com.microsoft.{call}", "y, last", feeds)
    check_model(model, feeds, tolerance=1e-4, reference=token_by_token)


def test_experts_with_very_uneven_loads():
    logits = randn(21, 5) + np.float32([9, 0, -9, 0, 0])
    feeds = {"x": randn(21, 2), "logits": logits, "up": randn(5, 3, 2), "down": randn(5, 2, 3)}
    call = 'MoE<k=2, activation_type="silu">(x, logits, up, , down)'

    def dense(x, logits, up, down):
        shares = logits.softmax(1) * (logits >= logits.topk(2).values[:, 1:])
        return torch.einsum(
            "te,tei,ehi->th", shares, torch.nn.functional.silu(torch.einsum("th,eih->tei", x, up)), down
        )

    check_model(model_of(f"y = com.microsoft.{call}", "y", feeds), feeds, tolerance=1e-5, reference=dense)
