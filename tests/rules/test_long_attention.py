"""Attention in blocks, against the same graph untuned: whole matrices, differentiated node by node."""

from dataclasses import replace

import numpy as np
import pytest

from ortbridge import InputError
from ortbridge._compile import plan as plans
from ortbridge._compile.forward import Forward
from ortbridge._compile.model_function import ModelFunction
from ortbridge._ir.dims import input_size, typical_size
from ortbridge._model.source import Source
from ortbridge._runtime.target import Target
from ortbridge._tracing.modes import KEYS_PER_MASK, Mode
from tests.models import parse, randn, skip_unless_opset

T = 300  # two whole blocks and a short one
LOWEST = np.finfo(np.float32).min
TUNED = Target(threads=1, tuned=True)
CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "half": np.float32(0.5),
    "lowest": LOWEST,
    "never": np.float32(-np.inf),
    "soft": np.float32(-10000),
    "start": np.int64(0),
    "step": np.int64(1),
    "window": np.int64(50),
    "yes": np.True_,
    **{f"at{axis}": np.array([axis]) for axis in (0, 1, 2)},
    "at12": np.array([1, 2]),
    "last": np.array([-1]),
}
SCORES = "kt = Transpose<perm=[0,1,3,2]>(K) raw = MatMul(Q, kt) s = Mul(raw, half)"
CAUSAL = """n = Shape<start=2, end=3>(Q) length = Squeeze(n, at0) j = Range(start, length, step) i = Unsqueeze(j, at1)
    causal = LessOrEqual(j, i) real = Unsqueeze(M, at12) seen = And(causal, real)"""
WEIGH = "p = Softmax(masked) Y = MatMul(p, V)"
FORMS = {
    "plain": f"{SCORES} masked = Identity(s) {WEIGH}",
    "added mask": f"{SCORES} {CAUSAL} m = Where(seen, zero, lowest) masked = Add(s, m) {WEIGH}",
    "soft mask": f"{SCORES} {CAUSAL} m = Where(seen, zero, soft) masked = Add(s, m) {WEIGH}",
    "filled": f"{SCORES} {CAUSAL} masked = Where(seen, s, lowest) {WEIGH}",
    "blanked": f"""{SCORES} {CAUSAL} m = Where(seen, zero, never) masked = Add(s, m) p = Softmax(masked)
        bad = IsNaN(p) safe = Where(bad, zero, p) Y = MatMul(safe, V)""",
    "window and cap": f"""{SCORES} {CAUSAL} gap = Sub(i, j) near = Less(gap, window) both = And(seen, near)
        capped = Tanh(s) masked = Where(both, capped, lowest) {WEIGH}""",
    "triangle": f"""{SCORES} size = Shape<start=2>(s) ones = Expand(yes, size) seen = Trilu<upper=0>(ones)
        masked = Where(seen, s, never) {WEIGH}""",
    "learned bias": f"""{SCORES} {CAUSAL} gap = Sub(i, j) table = Reshape(K, last) bias = Gather(table, gap)
        biased = Add(s, bias) masked = Where(seen, biased, lowest) {WEIGH}""",
    "maximum taken off": f"{SCORES} top = ReduceMax(s, last) masked = Sub(s, top) {WEIGH}",
    "dropout": f"""{SCORES} {CAUSAL} masked = Where(seen, s, lowest) p = Softmax(masked) d = Dropout(p, half, yes)
        Y = MatMul(d, V)""",
    "shared heads": f"""k1 = Slice(K, at0, at1, at1) k5 = Unsqueeze(k1, at2) size = Shape(K)
        dims = Concat<axis=0>(at1, at1, at2, at1, at1)
        wide = Expand(k5, dims) k = Reshape(wide, size) kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(Q, kt)
        {CAUSAL} masked = Where(seen, s, lowest) {WEIGH}""",
    "fused": "Y = Attention<is_causal=1>(Q, K, V)",
    "fused with a mask": f"{CAUSAL} Y = Attention(Q, K, V, seen)",
    "grouped queries": """flat = Constant<value_ints=[0,0,-1]>() qq = Concat<axis=3>(Q, Q)
        q = Transpose<perm=[0,2,1,3]>(qq)
        k = Transpose<perm=[0,2,1,3]>(K) v = Transpose<perm=[0,2,1,3]>(V) q3 = Reshape(q, flat) k3 = Reshape(k, flat)
        v3 = Reshape(v, flat) n = Shape<start=2, end=3>(Q) rows = Shape<end=1>(Q) before = Sub(n, step)
        each = Expand(before, rows) lasts = Cast<to=6>(each) total = Cast<to=6>(n)
        Y = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q3, k3, v3, , , lasts, total)""",
    "multi-head": """q = Transpose<perm=[0,2,1,3]>(Q) flat = Constant<value_ints=[0,0,-1]>() x = Reshape(q, flat)
        m = Cast<to=6>(M) Y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, K, V, , m)""",
}


def function_of(body):
    opset = 23 if "= Attention" in body else 20
    skip_unless_opset(opset)
    text = f"g (float[B,2,T,4] Q, float[B,2,T,4] K, float[B,2,T,4] V, bool[B,T] M) => (Y) {{ {body} }}"
    model = parse(text, opset, 10, {"com.microsoft": 1}, **{k: v for k, v in CONSTANTS.items() if k in body})
    return ModelFunction(Forward(Source.load(model), Mode()), list("QKVM"), [], ["Y"])


def arrays(length=T, padding=slice(-40, None)):
    mask = np.ones((2, length), bool)
    mask[0, padding] = False
    return [*(randn(2, 2, length, 4, seed=seed) for seed in range(3)), mask]


def plan_for(function, batch, length, target, graphs=None):
    def load(graph, target):
        if graphs is not None:
            graphs.append(graph)
        return plans.load(graph, target)

    shapes = [(batch, 2, length, 4)] * 3 + [(batch, length), (1, KEYS_PER_MASK)]
    types = [type_.with_shape(shape) for type_, shape in zip(function.types, shapes, strict=False)]
    return plans.Plan(function(types), [0, 1, 2], target, load=load)


def outcome(plan, function, inputs, spoil=None):
    inputs = [*inputs, *[np.array([[5, 77777777, 123456789, 987654321]])] * function.masks]
    results = plan.forward.run(inputs)
    seed = randn(*results[0].shape, seed=9)
    if spoil is not None:
        seed[0, 0, 0] = spoil
    return results[0], *plan.gradients(inputs, results, [seed]).values()


def assert_as_whole(function, plan, inputs, spoil=None):
    whole = plan_for(function, *inputs[3].shape, replace(TUNED, tuned=False))
    for got, expected in zip(
        outcome(plan, function, inputs, spoil), outcome(whole, function, inputs, spoil), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def matrices(graphs):
    """The tensors of tokens by tokens, in either pass and at any depth, and any Softmax outside a block."""
    values = [y for graph in graphs for node in graph.all_nodes() for y in node.outputs]
    return [y for y in values if list(map(typical_size, (y.type.shape or ())[-2:])) == [T, T]] + [
        node for graph in graphs for node in graph.nodes() if node.kind == "Softmax"
    ]


@pytest.mark.parametrize("shapes", ["static", "any size"])
@pytest.mark.parametrize("form", FORMS)
def test_no_matrix_exists_whole_and_the_results_are_the_same(form, shapes):
    function, graphs = function_of(FORMS[form]), []
    sizes = (2, T) if shapes == "static" else (input_size(2), input_size(T))
    plan = plan_for(function, *sizes, TUNED, graphs)
    assert matrices(graphs) == []
    assert_as_whole(function, plan, arrays())
    assert_as_whole(function, plan, arrays(padding=slice(140)))  # some rows see nothing
    if shapes == "any size":
        assert_as_whole(function, plan, arrays(1, slice(0)))


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["Q", "K", "V", "gradient"])
def test_what_is_not_finite_spreads_as_far_as_in_the_whole_matrix(where, spoilt):
    function, inputs = function_of(FORMS["added mask"]), arrays()
    if where != "gradient":
        inputs["QKV".index(where)][0, 0, 0 if where == "Q" else -1] = spoilt
    assert_as_whole(function, plan_for(function, 2, T, TUNED), inputs, spoilt if where == "gradient" else None)


def test_short_sequences_and_matrices_that_others_read_are_left_alone():
    read_twice = FORMS["plain"].replace("Y = ", "a = ") + " b = ReduceMax(p, last) Y = Add(a, b)"
    for body, length in ((FORMS["plain"], 128), (read_twice, T)):
        graphs = []
        plan_for(function_of(body), 2, length, TUNED, graphs)
        assert not [node for graph in graphs for node in graph.nodes() if node.kind == "Loop"]


def test_a_mask_of_the_wrong_length_is_still_an_error():
    function = function_of(f"{SCORES} real = Unsqueeze(M, at12) masked = Where(real, s, lowest) {WEIGH}")
    length = input_size(T)
    shapes = [(2, 2, length, 4)] * 3 + [(2, input_size(T))]
    plan = plans.Plan(function([t.with_shape(s) for t, s in zip(function.types, shapes, strict=True)]), [0], TUNED)
    plan.forward.run(arrays())
    with pytest.raises(InputError):
        plan.forward.run([*arrays()[:3], arrays(T + 5, slice(-100, None))[3][:1].repeat(2, 0)])


@pytest.mark.parametrize("shapes", ["static", "any size"])
@pytest.mark.parametrize(("second_mask", "searches"), [("seen", 1), ("ahead", 2)])
def test_layers_look_for_their_visible_keys_once_for_each_mask(second_mask, searches, shapes):
    first = FORMS["filled"].replace("Y = ", "H = ")
    second = f"ahead = Not(causal) s2 = MatMul(H, kt) m2 = Where({second_mask}, s2, lowest) p2 = Softmax(m2)"
    function, graphs = function_of(f"{first} {second} Y = MatMul(p2, V)"), []
    plan = plan_for(function, *((2, T) if shapes == "static" else (input_size(2), input_size(T))), TUNED, graphs)
    assert [node.kind for node in graphs[0].nodes()].count("Loop") == 2 + searches
    assert_as_whole(function, plan, arrays())


@pytest.mark.parametrize("shapes", ["static", "any size"])
@pytest.mark.parametrize("form", ["blanked", "shared heads", "grouped queries"])
def test_products_are_halved_where_whole_ones_would_leave_a_thread_idle(form, shapes):
    """Three rows of two heads are six products for four threads, and three for two where the heads share keys."""
    function, graphs, length = function_of(FORMS[form]), [], T + 1  # the last block has an odd number of rows
    sizes = (3, length) if shapes == "static" else (input_size(3), input_size(length))
    plan = plan_for(function, *sizes, replace(TUNED, threads=4 if form == "blanked" else 2), graphs)
    for graph in graphs:
        assert [node for node in graph.all_nodes() if node.kind == "MatMul" and node.outputs[0].rank == 5]
    assert_as_whole(function, plan, [np.concatenate([x, x[:1]]) for x in arrays(length)])


REPEATED = """k1 = Slice(K, at0, at1, at1) k5 = Unsqueeze(k1, at2) size = Shape(K)
    dims = Concat<axis=0>(at1, at1, at2, at1, at1) wide = Expand(k5, dims) k = Reshape(wide, size)"""
UNUSUAL = {
    "filled, then scaled down": f"""{SCORES} {CAUSAL} far = Constant<value_float=-1e30>()
        width = Constant<value_float=12.0>() filled = Where(seen, s, far) masked = Div(filled, width) {WEIGH}""",
    "one head of queries": f"""{REPEATED} q = Slice(Q, at0, at1, at1) kt = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(q, kt) masked = ReduceSum(s, at1) {WEIGH}""",
    "one head of weights": f"{REPEATED} {SCORES} p = Softmax(s) mean = ReduceMean(p, at1) Y = MatMul(mean, k)",
    "smoothed": f"""{SCORES} p = Softmax(s) size = Shape(s) flat = Expand(one, size) even = Softmax(flat)
        both = Add(p, even) Y = MatMul(both, V)""",
}


@pytest.mark.parametrize("shapes", ["static", "any size"])
@pytest.mark.parametrize("form", UNUSUAL)
def test_unusual_forms_give_the_same_results(form, shapes):
    function = function_of(UNUSUAL[form])
    plan = plan_for(function, *((2, T) if shapes == "static" else (input_size(2), input_size(T))), TUNED)
    assert_as_whole(function, plan, arrays(padding=slice(140)))
