"""`padding_mask`: the real positions get what the file gives them, or the model is refused."""

import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ortbridge import InputError, ModelError, OnnxModule
from tests.models import parse, randn

MASKS = {
    "right": [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 0, 0, 0]],
    "left": [[0, 0, 1, 1], [1, 1, 1, 1]],
    "holes and an empty row": [[1, 0, 1], [0, 0, 0], [0, 1, 1]],
    "nothing real": [[0, 0], [0, 0]],
    "one row": [[1, 1, 0]],
    "one token": [[1], [0]],
    "one position": [[1]],
    "no padding": [[1, 1, 1], [1, 1, 1]],
}
SCORES = "q = MatMul(h, a)  k = MatMul(h, b)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  r = Unsqueeze(m, one)"
BIAS = "n = Sub(unit, r)  bias = Mul(n, low)  z = Add(s, bias)"
MIX = "p = Softmax(z)  c = MatMul(p, h)  d = Add(c, h)  y = MatMul(d, b)"
COLUMN = "g = MatMul(h, a)  w = Unsqueeze(m, two)"
BODIES = {
    "token-wise": "g = MatMul(h, a)  f = Tanh(g)  y = MatMul(f, b)",
    "merged rows": "f = Reshape(h, rows)  g = Gemm(f, a)  s = Shape(h)  y = Reshape(g, s)",
    "attention with a bias": f"{SCORES} {BIAS} {MIX}",
    "attention with Where": f"{SCORES} o = Cast<to=9>(r)  z = Where(o, s, low) {MIX}",
    "masked sum": f"{COLUMN} f = Mul(g, w)  y = ReduceSum<keepdims=0>(f, one)",
    "masked maximum": f"{COLUMN} o = Cast<to=9>(w)  f = Where(o, g, low)  y = ReduceMax<keepdims=0>(f, one)",
    "pooling by a product": "g = MatMul(h, a)  r = Unsqueeze(m, one)  f = MatMul(r, g)  y = Squeeze(f, one)",
    "masked convolution": f"{COLUMN} f = Mul(g, w)  t = Transpose<perm=[0,2,1]>(f)  c = Conv<pads=[1,1]>(t, kernel) "
    "y = Transpose<perm=[0,2,1]>(c)",
}
LEAKS = {
    "ReduceMean": "g = MatMul(h, a)  y = ReduceMean(g, one)",
    "Softmax": f"{SCORES} z = Identity(s) {MIX}",
    "Conv": "t = Transpose<perm=[0,2,1]>(h)  y = Conv<pads=[1,1]>(t, kernel)",
    "CumSum": "y = CumSum(h, axis)",
    "DynamicQuantizeLinear": "q, s, z = DynamicQuantizeLinear(h)  y = DequantizeLinear(q, s, z)",
    "ReduceSum": f"{COLUMN} f = Mul(g, w)  e = Exp(f)  y = ReduceSum(e, one)",
}
# These read the mask, but not so as to silence anything.
FALSE_MASKS = {
    "weak bias": f"{SCORES} n = Sub(r, unit)  z = Add(s, n) {MIX}",
    "inverted bias": f"{SCORES} bias = Mul(r, low)  z = Add(s, bias) {MIX}",
    "bias on the queries": f"{SCORES} w = Unsqueeze(m, two)  n = Sub(unit, w)  e = Mul(n, low)  z = Add(s, e) {MIX}",
    "weights that are not zero": f"{COLUMN} n = Add(w, unit)  f = Mul(g, n)  y = ReduceSum<keepdims=0>(f, one)",
}

# Second masks. `ahead` is a key's position less the query's.
PAIRS = (
    "size = Shape<start=1>(ids)  count = Squeeze(size)  i = Range(start, count, axis)  j = Unsqueeze(i, one) "
    "gap = Sub(i, j)  ahead = Cast<to=1>(gap)  far = Abs(ahead)"
)
HIDDEN = {
    "causal": "off = Greater(ahead, nil)",
    "window": "off = Greater(far, unit)",
    "strictly causal": "off = GreaterOrEqual(ahead, nil)",
    "no self": "off = Equal(ahead, nil)",
}
KEYS = "o = Cast<to=9>(r)  pad = Where(o, nil, low)  second = Where(off, low, nil)"
TWO_MASKS = {
    "Where, Where": "u = Where(o, s, low)  z = Where(off, low, u)",
    "Where first": "u = Where(off, low, s)  z = Where(o, u, low)",
    "bias, Where": "u = Add(s, pad)  z = Where(off, low, u)",
    "bias first": "u = Add(s, second)  z = Where(o, u, low)",
    "subtracted": "e = Neg(second)  u = Sub(s, e)  z = Where(o, u, low)",
    "floor": "u = Add(s, pad)  e = Add(u, second)  z = Max(e, low)",
    "scaled": "e = Add(s, second)  u = Mul(e, unit)  z = Where(o, u, low)",
    "clipped": "e = Add(s, second)  u = Clip(e, low)  z = Where(o, u, low)",
    "transposed": "e = Where(off, low, s)  f = Transpose<perm=[1,0,2]>(e)  g = Cast<to=11>(f)  l = Cast<to=1>(g) "
    "u = Transpose<perm=[1,0,2]>(l)  z = Where(o, u, low)",
    "relative positions": "u = Where(o, s, low)  e = Add(u, ahead)  z = Where(off, low, e)",
}
# Each takes `x` to `u`, and is not finite, or has no finite gradient, where `x` is zero.
SINGULAR = {
    "Div": "e = ReduceL2(x, one)  u = Div(x, e)",
    "Sqrt": "e = Mul(x, x)  f = ReduceSum(e, one)  u = Sqrt(f)",
    "Log": "e = Abs(x)  u = Log(e)",
    "Reciprocal": "e = ReduceL1(x, one)  u = Reciprocal(e)",
    "Pow": "e = ReduceSumSquare(x, one)  f = Neg(unit)  u = Pow(e, f)",
    "Pow with a trained exponent": "e = Abs(x)  u = Pow(e, gain)",
    "ReduceLogSum": "e = Abs(x)  u = ReduceLogSum(e, one)",
    "Atanh": "e = Abs(x)  f = Add(e, unit)  l = Reciprocal(f)  u = Atanh(l)",
    "Exp": "e = ReduceL1(x, one)  f = Mul(e, low)  l = Sub(f, low)  n = Max(l, nil)  u = Exp(n)",
    "LayerNormalization": "e = Transpose<perm=[2,0,1]>(x)  f = Squeeze(gain, one) "
    "l = LayerNormalization<epsilon=0.0>(e, f)  u = Transpose<perm=[1,2,0]>(l)",
    "Softmax": "e = Equal(x, nil)  f = Where(e, never, x)  u = Softmax<axis=1>(f)",
}
SILENCED = {
    "factor": "r = Unsqueeze(m, one)  v = Mul(u, r)  c = Mul(v, x)  y = ReduceSum<keepdims=0>(c, two)",
    "attention": "v = Add(u, x)  t = Transpose<perm=[0,2,1]>(v)  s = MatMul(t, v)  r = Unsqueeze(m, one) "
    f"w = Sub(unit, r)  bias = Mul(w, low)  z = Add(s, bias) {MIX}",
}


def model_of(body, low=-1e9):
    text = f"""g (int64[B,T] ids, int64[B,T] mask) => (y) {{ m = Cast<to=1>(mask)  h = Gather(table, ids)  {body} }}"""
    numbers = {"unit": np.float32(1), "low": np.float32(low), "one": [1], "two": [2], "axis": 1, "rows": [-1, 4]}
    more = {"nil": np.float32(0), "never": np.float32(-np.inf), "start": 0, "gain": abs(randn(4, 1)) / 2}
    numbers |= {name: value for name, value in more.items() if name in body}
    return parse(text, table=randn(9, 4), a=randn(4, 4), b=randn(4, 4, seed=1), kernel=randn(4, 4, 3), **numbers)


def assert_skips_padding(plain, skipping, mask, ids=None, zeros=True):
    mask = torch.tensor(mask)
    ids = torch.randint(9, mask.shape, generator=torch.Generator().manual_seed(0)) if ids is None else ids
    expected, found = (module(ids, mask) for module in (plain, skipping))
    real = (mask.bool() if expected.ndim == 3 else mask.any(1))[..., None].expand_as(expected)
    assert_close(found[real], expected[real], atol=1e-4, rtol=1e-4)
    assert not zeros or not found[~real].any()
    seed = torch.tensor(randn(*expected.shape))
    results = [
        torch.autograd.grad(y, list(module.parameters()), g, allow_unused=True, materialize_grads=True)
        for y, module, g in ((expected, plain, seed * real), (found, skipping, seed if zeros else seed * real))
    ]
    scale = max(float(gradient.abs().max()) for gradient in results[0])
    assert_close(*results, atol=1e-4 * scale, rtol=1e-3)


@pytest.mark.parametrize("body", BODIES)
def test_real_positions_get_what_the_file_gives(body):
    plain = OnnxModule(model_of(BODIES[body]))
    shared = OnnxModule(model_of(BODIES[body]), padding_mask="mask")
    for mask in MASKS.values():
        for module in (shared, pickle.loads(pickle.dumps(shared))):  # the graph for any size, and a static one
            assert_skips_padding(plain, module, mask, zeros=body != "masked convolution")


def test_masked_positions_are_not_computed():
    ids, mask = torch.tensor([[1, 99]]), torch.tensor([[1, 0]])
    assert OnnxModule(model_of(BODIES["attention with a bias"]), padding_mask="mask")(ids, mask).isfinite().all()


@pytest.mark.parametrize("operator", LEAKS)
def test_a_model_that_mixes_positions_is_refused(operator):
    with pytest.raises(ModelError, match=rf"padding_mask.*\({operator}\)"):
        OnnxModule(model_of(LEAKS[operator]), padding_mask="mask")


@pytest.mark.parametrize("body", FALSE_MASKS.values(), ids=FALSE_MASKS)
def test_a_mask_that_silences_nothing_is_refused_once_there_is_padding(body):
    module = OnnxModule(model_of(body), padding_mask="mask")
    assert_skips_padding(OnnxModule(model_of(body)), module, MASKS["no padding"], zeros=False)
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients), pytest.raises(ModelError, match=r"padding_mask.*(Softmax|ReduceSum)"):
            module(torch.ones(2, 4, dtype=torch.int64), torch.tensor(MASKS["left"]))


def modules_of(model):
    return OnnxModule(model), OnnxModule(model, padding_mask="mask")


def with_second_mask(hidden, masking, low=-1e9):
    return model_of(f"{SCORES} {PAIRS} {HIDDEN[hidden]} {KEYS} {masking} {MIX}", low)


def assert_is_refused(module, mask, operator="Softmax"):
    mask = torch.tensor(mask)
    with pytest.raises(ModelError, match=f"padding_mask.*{operator}"):
        module(torch.ones_like(mask), mask)


@pytest.mark.parametrize("masking", TWO_MASKS.values(), ids=TWO_MASKS)
def test_a_second_mask_must_leave_each_real_query_a_real_key(masking):
    plain, skipping = modules_of(with_second_mask("no self", masking))
    assert_skips_padding(plain, skipping, [[1, 1, 0], [0, 0, 0], [0, 1, 1]])
    assert_is_refused(skipping, [[1, 1, 0], [1, 0, 0]])
    plain, skipping = modules_of(with_second_mask("strictly causal", masking))
    assert_skips_padding(plain, skipping, MASKS["no padding"])
    assert_is_refused(skipping, MASKS["left"])


@pytest.mark.parametrize("hidden", ["causal", "window"])
@pytest.mark.parametrize("masking", TWO_MASKS.values(), ids=TWO_MASKS)
def test_masked_queries_need_no_key(hidden, masking):
    plain, skipping = modules_of(with_second_mask(hidden, masking))
    for name in ("right", "left", "holes and an empty row", "nothing real"):
        assert_skips_padding(plain, skipping, MASKS[name])


@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
def test_two_biases_keep_the_padding_below_keys_that_only_one_hides(low):
    plain, skipping = modules_of(with_second_mask("strictly causal", "u = Add(s, second)  z = Add(u, pad)", low))
    assert_skips_padding(plain, skipping, MASKS["right"])
    assert_is_refused(skipping, MASKS["left"])


def test_padding_at_minus_infinity_gets_no_weight_even_where_no_key_is_left():
    blanked = MIX.replace("p = Softmax(z)", "e = Softmax(z)  f = IsNaN(e)  p = Where(f, nil, e)")
    body = f"{SCORES} {PAIRS} {HIDDEN['strictly causal']} {KEYS} {TWO_MASKS['Where, Where']} {blanked}"
    plain, skipping = modules_of(model_of(body, -np.inf))
    for mask in map(torch.tensor, MASKS.values()):
        ids = torch.arange(mask.numel()).reshape(mask.shape) % 9
        assert_close(skipping(ids, mask), plain(ids, mask) * mask[..., None], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "masking",
    [
        "u = Add(s, pad)  z = Where(off, low, u)",
        "e = Cast<to=1>(off)  f = Mul(e, low)  u = Add(s, f)  z = Where(o, u, low)",
    ],
)
def test_a_second_mask_may_come_from_the_data(masking):
    keys = f"{SCORES} o = Cast<to=9>(r)  pad = Where(o, nil, low)  l = Abs(s)"
    plain, skipping = modules_of(model_of(f"{keys} off = Less(l, nil) {masking} {MIX}"))
    assert_skips_padding(plain, skipping, MASKS["right"])
    assert_is_refused(modules_of(model_of(f"{keys} off = Greater(l, nil) {masking} {MIX}"))[1], MASKS["right"])


def test_pooling_that_leaves_out_some_words_needs_another():
    body = "i = Unsqueeze(ids, two)  off = Equal(i, axis)  u = Where(off, low, g)  o = Cast<to=9>(w)"
    pooling = "z = Where(o, u, low)  p = Softmax<axis=1>(z)  f = Mul(p, h)  y = ReduceSum<keepdims=0>(f, one)"
    plain, skipping = modules_of(model_of(f"{COLUMN} {body} {pooling}"))
    assert_skips_padding(plain, skipping, [[1, 1, 1, 0]], torch.tensor([[1, 2, 3, 4]]))
    assert_is_refused(skipping, [[1, 1, 1, 0]])


@pytest.mark.parametrize("silenced", SILENCED.values(), ids=SILENCED)
@pytest.mark.parametrize("singular", SINGULAR.values(), ids=SINGULAR)
def test_what_is_not_finite_at_zero_does_not_meet_the_zeros_of_masked_positions(singular, silenced):
    plain, skipping = modules_of(model_of(f"g = MatMul(h, a)  x = Transpose<perm=[0,2,1]>(g) {singular} {silenced}"))
    for name in ("right", "holes and an empty row", "nothing real"):
        assert_skips_padding(plain, skipping, MASKS[name])


def test_a_row_without_real_tokens_may_be_normalised():
    head = "x = Gather<axis=1>(g, start)  e = ReduceL2(x, one)  u = Div(x, e)  y = MatMul(u, b)"
    assert_skips_padding(*modules_of(model_of(f"g = MatMul(h, a) {head}")), [[1, 0], [0, 0]])


def test_a_head_on_the_first_token_needs_it_to_be_real():
    model = model_of(f"{SCORES} {BIAS} {MIX.replace('y =', 'x =')}  f = Gather<axis=1>(x, first)  y = Sigmoid(f)")
    model.graph.initializer.add(name="first", data_type=7, int64_data=[0])
    plain, skipping = OnnxModule(model), OnnxModule(model, padding_mask="mask")
    for mask in (MASKS["right"], [[1, 0, 0], [0, 0, 0]]):
        assert_skips_padding(plain, skipping, mask)
    with pytest.raises(ModelError, match="Gather"):
        assert_skips_padding(plain, skipping, MASKS["left"])


def test_the_mask_must_be_an_input_of_the_tokens_shape():
    model = model_of(BODIES["token-wise"])
    with pytest.raises(ModelError, match="padding_mask"):
        OnnxModule(model, padding_mask="attention")
    module = OnnxModule(model, padding_mask="mask")
    for length in (2, 3, 4, 5):
        with pytest.raises((InputError, ModelError), match="padding_mask"):
            module(torch.ones(2, 6, dtype=torch.int64), torch.ones(2, length, dtype=torch.int64))
    assert_skips_padding(OnnxModule(model), module, MASKS["right"])
    assert_close(module(torch.tensor([[1, 2]])), OnnxModule(model)(torch.tensor([[1, 2]])))
