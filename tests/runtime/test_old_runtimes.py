"""What some supported release of the runtime gets wrong, against torch. `make test-lowest` runs the guards."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from ortbridge import ModelError, OnnxModule
from ortbridge._runtime.installation import RELEASE
from ortbridge._tracing import old_functions
from tests.models import parse, randn, skip_unless_opset
from tests.special import IS_OLD_RUNTIME

MS = {"com.microsoft": 1}


def assert_like(reference, model, *inputs):
    module, x = OnnxModule(model, []), inputs[0].requires_grad_()
    found, expected = module(*inputs), reference(*inputs)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(module(*inputs), expected)


def test_a_scatter_of_nothing():
    model = parse("""g (float[N, 2] X, bool[N] M) => (Y) {
        found = NonZero(M)  rows = Transpose(found)  picked = GatherND(X, rows)  new = Neg(picked)
        Y = ScatterND(X, rows, new)
    }""")
    for mask in ([False, False], [False, True]):
        assert_like(lambda x, m: torch.where(m[:, None], -x, x), model, torch.tensor(randn(2, 2)), torch.tensor(mask))


def test_a_wholly_masked_row_of_attention():
    skip_unless_opset(23)
    model = parse("g (float[1, 1, 2, 2] X, bool[2, 2] M) => (Y) { Y = Attention(X, X, X, M) }", 23, 10)
    inputs = torch.tensor(randn(1, 1, 2, 2)), torch.tensor([[True, True], [False, False]])
    assert_like(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), model, *inputs)


@pytest.mark.parametrize("rows", ["3", "N"])
def test_a_scatter_at_no_coordinates(rows):
    text = f"g (float[{rows}, 2] X) => (Y) {{ square = Mul(X, X)  new = Unsqueeze(square, first)"
    model = parse(text + ' Y = ScatterND<reduction="add">(X, at, new) }', first=[0], at=np.zeros((1, 0), np.int64))
    assert_like(lambda x: x + x * x, model, torch.tensor(randn(3, 2)))


CAUSAL, SOME = np.tri(3, dtype=bool), np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]], bool)
LENGTHS = np.array([3, 2])
# The attributes, the further inputs, and the keys that each query then sees.
ATTENTION = {
    "plain": ("is_causal=0", "", True),
    "causal": ("is_causal=1", "", CAUSAL),
    "capped": ("is_causal=1, softcap=0.7", "", CAUSAL),
    "capped and masked": ("softcap=0.7", ", some", SOME),
    "short mask": ("is_causal=0", ", short, , , two", SOME & [True, True, False]),
    "past": ("is_causal=1", ", , K, V", np.tri(3, 6, 3, dtype=bool)),
    "padded": ("is_causal=0", ", , , , lengths", np.arange(3) < LENGTHS.reshape(2, 1, 1, 1)),
    "padded and causal": ("is_causal=1", ", , , , lengths", np.stack([CAUSAL, np.tri(3, k=-1, dtype=bool)])[:, None]),
}


@pytest.mark.parametrize("function", ["installed", "ours"])
@pytest.mark.parametrize("form", ATTENTION)
def test_attention_hides_what_it_should(form, function, monkeypatch):
    skip_unless_opset(24)
    if form == "short mask" and RELEASE >= (1, 30):
        pytest.skip("this runtime's kernel, which needs no guard, refuses the form")
    if function == "ours":
        monkeypatch.setitem(old_functions.MENDED_FUNCTIONS, "Attention", old_functions.attention)
    attributes, others, seen = ATTENTION[form]
    text = f"""g (float[2, 4, 3, 2] X) => (Y) {{ K = Slice(X, at0, at2, at1)  V = Sin(K)
        Y{", keys, values" * (form == "past")} = Attention<{attributes}>(X, K, V{others}) }}"""
    stored = {"some": SOME, "short": SOME[:, :2], "lengths": LENGTHS, "two": [2, 2], "at0": [0], "at1": [1], "at2": [2]}

    def reference(x):
        k = x[:, :2].repeat_interleave(2, dim=1).repeat(1, 1, 2 if form == "past" else 1, 1)
        scores = x @ k.mT / 2**0.5
        scores = (scores / 0.7).tanh() * 0.7 if "softcap" in attributes else scores
        return F.normalize(scores.exp() * torch.tensor(seen), p=1, dim=-1) @ k.sin()

    assert_like(reference, parse(text, 24, 11, **stored), torch.tensor(randn(2, 4, 3, 2)))


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("function", ["installed", "ours"])
def test_the_scores_that_attention_hands_out(mode, function, monkeypatch):
    skip_unless_opset(23)
    if function == "ours":
        monkeypatch.setitem(old_functions.MENDED_FUNCTIONS, "Attention", old_functions.attention)
    call = f"Attention<q_num_heads=2, kv_num_heads=2, scale=0.5, softcap=2.0, qk_matmul_output_mode={mode}>"
    model = parse(f"g (float[N, 3, 4] X) => (S) {{ Y, , , S = {call}(X, X, X, B) }}", 23, 10, B=randn(3, 3))

    def reference(x):
        heads = x.unflatten(2, (2, 2)).transpose(1, 2)
        capped = ((scores := heads @ heads.mT / 2) / 2).tanh() * 2
        return (scores, capped, masked := capped + torch.tensor(randn(3, 3)), masked.softmax(-1))[mode]

    assert_like(reference, model, torch.tensor(randn(2, 3, 4)))


def test_grouped_queries_at_padded_positions():
    call = "com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(X, X, X, , , lasts, total)"
    model = parse(
        f"g (float[2, 3, 8] X) => (Y) {{ Y = {call} }}", domains=MS, lasts=np.int32(LENGTHS - 1), total=np.int32(3)
    )
    seen = torch.tensor(CAUSAL & (np.arange(3) < LENGTHS.reshape(2, 1, 1)))
    assert_like(lambda x: F.scaled_dot_product_attention(x, x, x, seen), model, torch.tensor(randn(2, 3, 8)))


@pytest.mark.skipif(RELEASE > (1, 24), reason="later runtimes may have the kernel")
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_an_operator_that_the_runtime_lacks_is_named(dtype):
    model = parse(f"g ({dtype}[1, 1, 1, 1] X, {dtype}[1, 2, 1, 1] O) => (Y) {{ [bend] Y = DeformConv(X, X, O) }}", 19)
    with pytest.raises(ModelError, match="cannot load node 'bend'"):
        OnnxModule(model)(*(torch.ones(1, n, 1, 1, dtype=getattr(torch, dtype)) for n in (1, 2)))


def test_a_sequence_of_no_steps():
    text = "g (float[1, 2, 3] X) => (Y) { all, last = RNN<hidden_size=4>(X, W, R, , L)  Y = Add(all, last) }"
    model = parse(text, W=randn(1, 4, 3), R=randn(1, 4, 4), L=np.int32([0, 1]))
    kept, weights = torch.tensor([[0], [2]]), torch.tensor(randn(1, 4, 3))
    assert_like(lambda x: (x @ weights.mT).tanh()[None] * kept, model, torch.tensor(randn(1, 2, 3)))


def nibbles(rows, count):
    """Random numbers of four bits, and their bytes."""
    numbers = np.random.default_rng(count).integers(16, size=(rows, count + count % 2), dtype=np.uint8)
    return numbers[:, :count].astype(np.float32), numbers[:, ::2] | numbers[:, 1::2] << 4


@pytest.mark.skipif(IS_OLD_RUNTIME, reason="it lacks the operator")
def test_a_quantised_table_with_an_odd_number_of_blocks():
    (table, W), (zeros, Z), rows = nibbles(4, 48), nibbles(4, 3), np.array([[3, 1], [-1, 2]])
    text = "g (float[4, 3] S) => (Y) { Y = com.microsoft.GatherBlockQuantized<block_size=16, bits=4>(W, rows, S, Z) }"
    model, steps = parse(text, 21, 10, MS, W=W, Z=Z, rows=rows), torch.tensor(table - zeros.repeat(16, 1))
    assert_like(lambda scales: (steps * scales.repeat_interleave(16, 1))[rows], model, torch.tensor(randn(4, 3)))


def test_a_quantised_product_in_float16():
    (weights, W), x, scales = nibbles(3, 32), np.float16(randn(2, 32)), np.float16(randn(6) / 10)
    call = "com.microsoft.MatMulNBits<K=32, N=3, block_size=16, bits=4>(X, W, S)"
    model = parse(f"g (float16[2, 32] X, float16[6] S) => (Y) {{ Y = {call} }}", domains=MS, W=W.reshape(3, 2, 8))
    found = OnnxModule(model, [])(torch.tensor(x), torch.tensor(scales))
    np.testing.assert_allclose(found, x @ ((weights - 8) * scales.repeat(16).reshape(3, 32)).T, atol=1e-2)


@pytest.mark.parametrize("length", [6, 7])
def test_a_window_that_reaches_past_the_padding(length):
    pool = "AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>"
    model = parse(f"g (float[1, 2, L] X) => (Y) {{ Y = {pool}(X) }}")
    assert_like(lambda x: F.avg_pool1d(x, 3, 2, 1, ceil_mode=True), model, torch.tensor(randn(1, 2, length)))


def test_the_spectrum_of_a_complex_signal():
    def reference(x):
        spectra = torch.stft(torch.view_as_complex(x), 4, 2, window=torch.ones(4), center=False, return_complex=True)
        return torch.view_as_real(spectra.mT)

    model = parse("g (float[2, 8, 2] X) => (Y) <int64 hop = {2}, int64 n = {4}> { Y = STFT<onesided=0>(X, hop, , n) }")
    assert_like(reference, model, torch.tensor(randn(2, 8, 2)))
