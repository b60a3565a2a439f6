"""Inputs that a call may leave out."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ortbridge import InputError, OnnxModule
from tests.models import parse, randn, run

IDS = torch.tensor([[1, 2, 3], [4, 0, 1]])
CACHE = "past_key_values.0.key"


def decoder(cache=CACHE, switch=False, rows="B"):
    """Every output depends on each input: on the mask's length too."""
    chosen = "y = If(use_cache_branch) <then_branch = a () => (float[B,T,2] u) { u = Neg(z) }, "
    chosen += "else_branch = b () => (float[B,T,2] v) { v = Identity(z) }>"
    model = parse(
        f"""g (int64[{rows},T] input_ids, int64[{rows},S] attention_mask, int64[{rows},T] token_type_ids,
               int64[{rows},T] position_ids, float[{rows},1,P,2] cache {", bool[1] use_cache_branch" * switch})
            => (float[B,T,2] y, float[B,1,S,2] present) {{
            j = Add(input_ids, token_type_ids)  i = Add(j, position_ids)
            e = Gather(table, i)  k = Unsqueeze(e, one)
            present = Concat<axis=2>(cache, k)  m = Cast<to=1>(attention_mask)  n = Unsqueeze(m, middle)
            c = MatMul(n, present)  d = Squeeze(c, one)  z = Add(e, d)  {chosen if switch else "y = Identity(z)"} }}""",
        table=randn(16, 2),
        one=[1],
        middle=[1, 2],
    )
    model.graph.input[4].name = model.graph.node[4].input[0] = cache
    return model


def spelled_out(past, cache=CACHE):
    length = past.shape[2]
    return {
        "input_ids": IDS.numpy(),
        "attention_mask": np.ones((2, 3 + length), np.int64),
        "token_type_ids": np.zeros((2, 3), np.int64),
        "position_ids": np.tile(np.arange(3) + length, (2, 1)),
        cache: past,
    }


@pytest.mark.parametrize("rows", ["B", 2])
@pytest.mark.parametrize("length", [0, 4])
@pytest.mark.parametrize("switch", [False, True])
def test_what_transformers_fills_in(length, switch, rows):
    model, past = decoder(switch=switch, rows=rows), randn(2, 1, length, 2)
    feeds = spelled_out(past) | ({"use_cache_branch": np.array([length > 0])} if switch else {})
    module = OnnxModule(model)
    found = module(IDS, **({CACHE: torch.tensor(past)} if length else {}))
    assert_close(found, tuple(map(torch.tensor, run(model, feeds))))
    whole = module(**{name: torch.tensor(array) for name, array in feeds.items()})
    assert_close(*(torch.autograd.grad(y.square().sum(), module.table) for y, _ in (found, whole)))


def test_filled_inputs_follow_changing_shapes():
    module = OnnxModule(decoder())
    for rows, length in [(1, 1), (2, 2), (3, 3), (2, 5), (1, 4)]:
        ids = torch.ones(rows, length, dtype=torch.int64)
        assert_close(module(ids, None), module(ids, torch.ones_like(ids), position_ids=ids.cumsum(1) - 1))


def test_the_only_source_of_the_encoders_keys_is_not_left_empty():
    name = "past_key_values.0.encoder.key"
    with pytest.raises(InputError, match=f"missing input.*{name}"):
        OnnxModule(decoder(name))(IDS)
    assert OnnxModule(decoder(name, switch=True))(IDS)[1].shape == (2, 1, 3, 2)


def test_the_tokens_are_needed():
    with pytest.raises(InputError, match=r"missing input.*input_ids"):
        OnnxModule(decoder())(attention_mask=IDS)


def test_an_input_that_the_outputs_never_read():
    model = parse("g (float[N] a, float[N] b) => (float[N] y, float[N] z) { y = Neg(a)  z = Mul(a, b) }")
    x = torch.ones(2)
    assert_close(OnnxModule(model, outputs=["y"])(x), -x)
    with pytest.raises(InputError, match=r"missing input.*'b'"):
        OnnxModule(model)(x)


def test_an_input_with_a_default_can_be_fed():
    text = "g (float[N,3] x, float[3,2] w, int64[1] axis) => (y) { h = MatMul(x, w)  y = ReduceSum(h, axis) }"
    module, x = OnnxModule(parse(text, w=randn(3, 2), axis=[0])), torch.tensor(randn(4, 3))
    other = torch.ones(3, 2, requires_grad=True)
    assert module.input_names == ["x"]
    assert_close(module(x), (x @ module.w).sum(0, keepdim=True))
    assert_close(module(x, axis=torch.tensor([1])), (x @ module.w).sum(1, keepdim=True))
    module(x, w=other).sum().backward()
    assert_close(other.grad, x.sum(0)[:, None].expand(3, 2))
    assert module.w.grad is None


@pytest.mark.parametrize(
    ("name", "table", "rows", "is_filled"),
    [
        ("token_type_ids", "own", 2, True),
        ("token_type_ids", "words", 2, False),
        ("position_ids", "own", 512, True),
        ("position_ids", "own", 514, False),
    ],
)
def test_an_input_whose_family_has_another_default_is_needed(name, table, rows, is_filled):
    text = f"""g (int64[B,T] input_ids, int64[B,T] {name}) => (y) {{
        e = Gather(words, input_ids)  f = Gather({table}, {name})  y = Add(e, f) }}"""
    module = OnnxModule(parse(text, words=randn(5, 2), own=randn(rows, 2)))
    if is_filled:
        assert_close(module(IDS), module(IDS, torch.arange(3).expand(2, 3) * (name == "position_ids")))
    else:
        with pytest.raises(InputError, match=f"missing input.*{name}"):
            module(IDS)


def with_caches(*declared):
    caches = ", ".join(f'float[{shape}] "past.{index}"' for index, shape in enumerate(declared))
    text = f"""g (int64[B,T] input_ids, int64[B,S] attention_mask, int64[B,T] position_ids, {caches}) => (y) {{
        y = Identity(position_ids) }}"""
    return OnnxModule(parse(text))


@pytest.mark.parametrize(
    ("declared", "shapes", "has_mask"),
    [
        (["P,B,4"], [(7, 2, 4)], False),
        (["B,heads,past,4"], [(2, 3, 7, 4)], False),
        (["B,W,4", "B,P,4"], [(2, 3, 4), (2, 7, 4)], False),
        (["B,W,4"], [(2, 3, 4)], True),
    ],
    ids=["time first", "open heads", "one window", "only windows"],
)
def test_positions_go_on_after_all_past_tokens(declared, shapes, has_mask):
    module, given = with_caches(*declared), {f"past.{i}": torch.zeros(shape) for i, shape in enumerate(shapes)}
    for length in (3, 1, 2):
        mask = torch.ones(2, 7 + length, dtype=torch.int64) if has_mask else None
        assert module(IDS[:, :length], mask, **given).tolist() == [list(range(7, 7 + length))] * 2


def test_positions_are_needed_if_the_axis_of_the_past_is_not_known():
    with pytest.raises(InputError, match=r"missing input.*position_ids"):
        with_caches("B,H,P,4")(IDS, **{"past.0": torch.zeros(2, 3, 7, 4)})
