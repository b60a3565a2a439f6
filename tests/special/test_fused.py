"""Forms of the fused operators that the table of samples cannot hold."""

import numpy as np
import pytest

import ortbridge
from tests.models import parse, randn, run
from tests.rules.harness import check_model

MS = {"com.microsoft": 1}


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


@pytest.mark.parametrize("name", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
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


def grouped(attributes, count, past, lasts, total):
    feeds = {"q": randn(len(lasts), count, 16), "k": randn(len(lasts), count, 8)}
    feeds |= {"v": randn(len(lasts), count, 8, seed=1)}
    stored = {"pk": randn(len(lasts), 1, past, 8), "pv": randn(len(lasts), 1, past, 8, seed=1)}
    call = f"GroupQueryAttention<num_heads=2, kv_num_heads=1{attributes}>(q, k, v, pk, pv, lasts, total)"
    body = f"y, nk, nv = com.microsoft.{call}"
    return model_of(body, "y, nk, nv", feeds, **stored, lasts=i32(*lasts), total=np.int32(total)), feeds


@pytest.mark.parametrize(
    "arguments",
    [
        ("", 3, 0, [2, 0], 3),
        ("", 2, 2, [3], 4),
        ("", 1, 5, [2, 1], 3),
        ("", 2, 4, [1], 2),
        (", softcap=0.7", 2, 0, [1], 2),
    ],
    ids=["padded prompt", "second prompt", "roomy cache", "prompt into a cache", "softcap"],
)
def test_grouped_queries(arguments):
    check_model(*grouped(*arguments))


def test_a_form_that_is_not_expanded_runs_and_is_refused():
    model, feeds = grouped(", local_window_size=1", 3, 0, [2], 3)
    with pytest.raises(ortbridge.UnsupportedOperatorError, match="GroupQueryAttention is not implemented"):
        ortbridge.gradient_model(model)
    derived = ortbridge.gradient_model(model, wrt="y", of="y")
    np.testing.assert_array_equal(run(derived, feeds | {"y_grad": feeds["q"]})[0], run(model, feeds)[0])
