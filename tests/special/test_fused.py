"""Forms of the fused operators that the table of samples cannot hold."""

import numpy as np
import pytest

import ortbridge
from tests.models import parse, randn, run
from tests.rules.harness import check_model
from tests.special import IS_OLD_RUNTIME

MS = {"com.microsoft": 1}
current_runtime = pytest.mark.skipif(IS_OLD_RUNTIME, reason="this runtime lacks the form or computes it wrongly")


def i32(*values):
    return np.array(values, np.int32)


def model_of(body, outputs, feeds, **stored):
    inputs = ", ".join(f"float[{','.join(map(str, x.shape))}] {name}" for name, x in feeds.items())
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", domains=MS, **stored)


@pytest.mark.parametrize(
    ("arguments", "outputs"),
    [
        ("ids, bits, words, places, segments, gain, shift, bits", "y, lengths, total"),
        ("ids, , words, places, , gain, shift, , order", "y, lengths"),
    ],
)
def test_embedding(arguments, outputs):
    feeds = {"words": randn(4, 4), "places": randn(5, 4), "segments": randn(2, 4)}
    feeds |= {"gain": randn(4), "shift": randn(4, seed=1)}
    stored = {"ids": i32([0, 3, 3], [2, 1, 0]), "bits": i32([1, 1, 0], [1, 0, 0]), "order": i32([4, 0, 2])}
    body = f"{outputs} = com.microsoft.EmbedLayerNormalization<epsilon=0.1>({arguments})"
    model = model_of(body, outputs, feeds, **stored)
    derived, all_feeds = check_model(model, feeds)
    np.testing.assert_array_equal(run(derived, all_feeds)[1], run(model, feeds)[1], strict=True)


@pytest.mark.parametrize(
    "name", ["SkipLayerNormalization", pytest.param("SkipSimplifiedLayerNormalization", marks=current_runtime)]
)
def test_the_sum_that_feeds_the_next_layer(name):
    feeds = {"x": randn(2, 2, 4), "skip": randn(2, 2, 4, seed=1), "gain": randn(4), "bias": randn(4, seed=1)}
    check_model(model_of(f"y, , , total = com.microsoft.{name}(x, skip, gain, bias)", "y, total", feeds), feeds)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", [i32([0, 0, 1], [0, 0, 0]), i32(0, 5), i32(3, 1, 2, 2)], ids=["bits", "ends", "both"])
def test_queries_that_see_no_key(mask, causal):
    """Left padding under a causal mask hides every key from the first queries."""
    feeds = {"x": randn(2, 3, 2), "w": randn(2, 12), "b": randn(12)}
    call = f"Attention<num_heads=2, unidirectional={causal}, mask_filter_value=-30.0>(x, w, b, mask)"
    check_model(model_of(f"y = com.microsoft.{call}", "y", feeds, mask=mask), feeds)


@current_runtime
@pytest.mark.parametrize(("queries", "keys"), [(1, 3), (2, 3), (3, 2)])
def test_causal_attention_with_unequal_lengths(queries, keys):
    feeds = {"q": randn(1, queries, 4), "k": randn(1, keys, 4), "v": randn(1, keys, 4, seed=1)}
    body = "y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)"
    check_model(model_of(body, "y", feeds), feeds)


def test_distance_of_a_point_to_itself():
    import torch

    feeds = {"a": np.float32([[1, 2], [0, 3]]), "b": np.float32([[1, 2], [4, 1]])}
    model = model_of('y = com.microsoft.CDist<metric="euclidean">(a, b)', "y", feeds)
    check_model(model, feeds, reference=torch.cdist)


def grouped(count, past, lasts, total, attributes="", extras="", **more):
    batch = len(lasts)
    feeds = {"q": randn(batch, count, 32), "k": randn(batch, count, 16), "v": randn(batch, count, 16, seed=1)}
    feeds |= {name: array for name, array in more.items() if array.dtype == np.float32}
    stored = {"pk": randn(batch, 1, past, 16), "pv": randn(batch, 1, past, 16, seed=1)}
    stored |= {"cos": np.cos(randn(9, 8)), "sin": np.sin(randn(9, 8)), "lasts": i32(*lasts), "total": np.int32(total)}
    stored |= {name: array for name, array in more.items() if name not in feeds}
    call = f"GroupQueryAttention<num_heads=2, kv_num_heads=1{attributes}>(q, k, v, pk, pv, lasts, total{extras})"
    return model_of(f"y, nk, nv = com.microsoft.{call}", "y, nk, nv", feeds, **stored), feeds


ROTARY = ", do_rotary=1", ", cos, sin, ids"
GROUPED = {
    "padded prompt": grouped(3, 0, [2, 0], 3),
    "padded prompt, rotated": grouped(3, 0, [2, 0], 3, ", do_rotary=1", ", cos, sin"),
    "second prompt": grouped(2, 2, [3], 4),
    "roomy cache": grouped(1, 5, [2, 1], 3),
    "prompt into a cache": grouped(2, 4, [1], 2),
    "softcap": grouped(2, 0, [1], 2, ", softcap=0.7"),
    "window": grouped(4, 0, [3], 4, ", local_window_size=2"),
    "window, padded": grouped(4, 0, [3, 1], 4, ", local_window_size=2"),
    "window over the past": grouped(1, 4, [4], 5, ", local_window_size=2"),
    "smooth": grouped(2, 0, [1], 2, ", smooth_softmax=1"),
    "sinks": grouped(2, 0, [1], 2, "", ", , , , , sinks", sinks=randn(2)),
    "bias": grouped(2, 0, [1, 1], 2, ", softcap=0.7", ", , , , bias", bias=randn(1, 2, 2, 2)),
    "bias, roomy cache": grouped(1, 5, [2, 1], 3, "", ", , , , bias", bias=randn(2, 1, 1, 3)),
    "positions of a prompt": grouped(3, 0, [2, 2], 3, *ROTARY, ids=np.array([[2, 0, 5], [1, 1, 7]])),
    "positions of a step": grouped(1, 2, [2, 2], 3, *ROTARY, ids=np.array([[5], [1]])),
}


@current_runtime
@pytest.mark.parametrize("name", GROUPED)
def test_grouped_queries(name):
    check_model(*GROUPED[name])


def test_a_form_that_is_not_expanded_is_refused():
    feeds = {"x": randn(1, 3, 2), "w": randn(2, 12), "b": randn(12)}
    model = model_of("y = com.microsoft.Attention<num_heads=2, do_rotary=1>(x, w, b)", "y", feeds)
    with pytest.raises(ortbridge.UnsupportedOperatorError, match="Attention is not implemented"):
        ortbridge.gradient_model(model)
