"""Each pass against the untuned graph, forward and backward."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch.testing import assert_close

from ortbridge import InputError, OnnxModule
from ortbridge._ir.graph import Graph, placeholder
from ortbridge._ir.types import FLOAT, Type
from ortbridge._runtime.workload import threads_for
from tests.models import parse, randn


def kernels(y):
    """How often each operator occurs in the two sessions behind an output."""
    plan = y.grad_fn.plan
    models = [onnx.load_from_string(r._runner.session.model_bytes) for r in (plan.forward, plan.backward(())[0])]
    return Counter(node.op_type for model in models for node in model.graph.node)


@pytest.fixture
def compare(monkeypatch):
    """Runs three sets of inputs, so that the last takes the graph for any shape. Returns the first's kernels."""

    def results(model, arrays, tuned):
        monkeypatch.setenv("ORTBRIDGE_TUNING", str(int(tuned)))
        module, found = OnnxModule(model), []
        for inputs in arrays:
            tensors = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in inputs]
            y = module(*tensors)
            wanted = [t for t in (*tensors, *module.parameters()) if t.requires_grad]
            found.append([y, *torch.autograd.grad(y, wanted, torch.tensor(randn(*y.shape, seed=7)))])
        return found

    def run(model, make_inputs):
        arrays = [make_inputs(rows) for rows in (2, 1, 3)]
        tuned, plain = results(model, arrays, True), results(model, arrays, False)
        assert_close(tuned, plain, rtol=1e-4, atol=1e-4)
        return kernels(tuned[0][0])

    return run


def layer(body, **weights):
    constants = "float half = {0.5}, float one = {1}, float two = {2}, float three = {3}, float eps = {0.001}"
    constants += ", float root2 = {1.4142135}, float c = {0.7978846}, float k = {0.044715}"
    return parse(f"g (float[N, 3, 8] x) => (float[] y) <{constants}> {{ {body} }}", opset=14, **weights)


def tokens(rows):
    return [randn(rows, 3, 8)]


NORM = """m = ReduceMean <axes = [{axis}]> (x)  d = Sub(x, m)  s = Pow(d, {power})  v = ReduceMean <axes = [{axis}]> (s)
    e = Add(v, eps)  r = Sqrt(e)  n = Div(d, r)  t = Mul(n, w)  y = Add(t, b)"""


@pytest.mark.parametrize(
    ("axis", "power", "scale", "fused"),
    [(-1, "two", (8,), 1), (2, "two", (3, 1), 1), (1, "two", (8,), 0), (-1, "four", (8,), 0)],
)
def test_layer_normalization(compare, axis, power, scale, fused):
    model = layer(NORM.format(axis=axis, power=power), w=randn(*scale), b=randn(8, seed=1), four=np.float32(4))
    assert compare(model, tokens)["LayerNormalization"] == fused


ERF = "u = Div(x, {root})  e = Erf(u)  p = Add(e, one)"
TANH = "q = Pow(x, {power})  r = Mul(q, k)  s = Add(x, r)  u = Mul(s, c)  e = Tanh(u)  p = Add(one, e)"


@pytest.mark.parametrize(
    "product", ["a = Mul(x, p)  y = Mul(a, half)", "a = Mul(half, x)  y = Mul(a, p)", "a = Mul(p, half)  y = Mul(x, a)"]
)
@pytest.mark.parametrize(
    ("gate", "fused"),
    [
        (ERF.format(root="root2"), 1),
        (ERF.format(root="two"), 0),
        (TANH.format(power="three"), 1),
        (TANH.format(power="two"), 0),
    ],
)
def test_gelu(compare, product, gate, fused):
    assert compare(layer(f"{gate}  {product}"), tokens)["Gelu"] == fused


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w)  y = Add(b, p)",
        "p = MatMul(x, w)  q = Div(p, three)  y = Sub(x, q)",
        "p = MatMul(x, w)  q = Sub(p, b)  y = Mul(q, p)",
        "t = Transpose(w)  p = MatMul(x, t)  q = MatMul(x, w)  r = Add(p, q)  y = Add(r, rows)",
    ],
)
def test_products_with_a_matrix(compare, body):
    used = {
        name: array for name, array in {"w": randn(8, 8), "b": randn(8), "rows": randn(3, 1)}.items() if name in body
    }
    found = compare(layer(body, **used), tokens)
    assert found["Gemm"] >= 3
    assert found["Transpose"] == 0
    assert found["MatMul"] <= ("b" in used)  # a bias's gradient


def test_a_large_gelu_is_computed_again_and_not_saved(compare):
    model = parse("g (float[N, 512] x) => (float[] y) { h = Gelu(x)  y = MatMul(h, w) }", opset=20, w=randn(512, 1))
    assert compare(model, lambda n: [randn(1100 * n, 512) / 10])["Gelu"] == 2


def test_relu_masks_between_trained_layers(compare):
    text = "g (float[N, 4] x) => (float[] y) { h = Relu(x)  p = MatMul(h, w)  y = Sqrt(p) }"
    model = parse(text, w=abs(randn(4, 3)))
    assert compare(model, lambda n: [np.tile(np.float32([1e-30, -1, 0, 2]), (n, 1))])["Where"] == 1
    assert compare(model, lambda n: [np.tile(np.float32([1e-30, -1, 0, 2]), (600 * n, 1))])["Where"] == 0
    # With the layer above frozen, only the mask keeps the root's infinite slope out of the result.
    x = -torch.ones(1, 4, requires_grad=True)
    assert torch.autograd.grad(OnnxModule(model, [])(x).sum(), x)[0].tolist() == [[0, 0, 0, 0]]


def test_thin_products(compare):
    model = parse(
        "g (float[N, 400] x) => (float[] y) { y = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (x, w, b) }",
        w=randn(300, 400) / 20,
        b=randn(300),
    )
    assert compare(model, lambda n: [randn(8 * n, 400)])["Transpose"] == 1


@pytest.mark.parametrize(("columns", "transposes"), [(768, 1), (64, 0)])
def test_a_long_operand_is_transposed_ahead_of_a_wide_product(compare, columns, transposes):
    model = parse("g (float[N, 8] x) => (float[] y) { y = MatMul(x, w) }", w=randn(8, columns) / 30)
    assert compare(model, lambda n: [randn(300 * n, 8) / 30])["Transpose"] == transposes


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize(("axes", "sums"), [([0], 0), ([1, 0], 0), ([1], 1), ([0, 2], 1), ([0, 1, 2], 1), ([], 1)])
def test_sums_over_leading_axes(compare, axes, sums, keepdims):
    text = f"g (float[N, 40, 64] x) => (float[] y) {{ t = Tanh(x)  y = ReduceSum <keepdims = {keepdims}> (t, axes) }}"
    model = parse(text, axes=np.array(axes, np.int64))
    assert compare(model, lambda n: [randn(n, 40, 64) / 30])["ReduceSum"] == sums


def test_a_spread_number_is_scaled_before_it_is_spread(compare):
    found = compare(layer("s = Mul(x, x)  d = Div(s, three)  y = ReduceSum <keepdims = 0> (d)"), tokens)
    assert found["Expand"] == 0


def test_a_reshape_of_a_spread_number_still_checks_its_size():
    text = """g (float x, int64[1] n) => (float[] y) <int64[2] s = {2, 2}> { e = Expand(x, n)  y = Reshape(e, s) }"""
    module = OnnxModule(parse(text))
    assert module(torch.tensor(3.0), torch.tensor([4])).tolist() == [[3, 3], [3, 3]]
    with pytest.raises(InputError, match="Reshape"):
        module(torch.tensor(3.0), torch.tensor([5]))


def test_an_expand_that_broadcasting_does_anyway(compare):
    assert compare(layer("e = Exp(x)  y = ReduceMean <axes = [1]> (e)"), tokens)["Expand"] == 0


def test_attention_products(compare):
    model = layer(
        """h = Reshape(x, heads)  q = Transpose <perm = [0, 2, 1, 3]> (h)  z = Tanh(h)
        t = Transpose <perm = [0, 2, 3, 1]> (z)  f = Mul(q, half)  s = MatMul(f, t)  d = Div(s, three)
        p = Softmax(d)  y = MatMul(p, q)""",
        heads=np.array([0, 3, 2, 4]),
    )
    found = compare(model, tokens)
    assert (found["FusedMatMul"], found["MatMul"], found["Div"]) == (6, 0, 0)


def test_no_scaled_or_flipped_operand_is_made_for_the_backward_pass(compare):
    model = layer(
        """h = Reshape(x, heads)  q = Transpose <perm = [0, 2, 1, 3]> (h)  z = Add(h, one)
        t = Transpose <perm = [0, 2, 3, 1]> (z)  f = Mul(q, half)  u = Mul(t, half)  y = MatMul(f, u)""",
        heads=np.array([0, 3, 2, 4]),
    )
    found = compare(model, tokens)
    assert (found["FusedMatMul"], found["Mul"], found["Transpose"]) == (3, 0, 4)


@pytest.mark.parametrize("seed", range(20))
def test_batched_products_of_moved_and_scaled_operands(seed):
    rng, lines, ends, expected = np.random.default_rng(seed), [], [], []
    ranks = rng.permutation([rng.integers(2, 5), rng.integers(3, 5)])
    inputs = [torch.tensor(randn(*[3] * rank, seed=i), requires_grad=True) for i, rank in enumerate(ranks)]
    for name, x in zip("ab", inputs, strict=True):
        for step in rng.choice(["Transpose", "Transpose", "Mul", "Div"], rng.integers(5)):
            if step == "Transpose":
                perm = rng.permutation(x.ndim).tolist()
                lines.append(f"{name}_ = Transpose <perm = {perm}> ({name})")
                x = x.permute(perm)
            else:
                lines.append(f"{name}_ = {step}({name}, factor)")
                x = x * -1.5 if step == "Mul" else x / -1.5
            name += "_"
        ends.append(name)
        expected.append(x)
    signature = f"(float{list(inputs[0].shape)} a, float{list(inputs[1].shape)} b) => (y) <float factor = {{-1.5}}>"
    module = OnnxModule(parse(f"g {signature} {{ {' '.join(lines)} y = MatMul({', '.join(ends)}) }}"))
    results = [module(*inputs), expected[0] @ expected[1]]
    assert_close(*([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in results), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shared", ["", "also = Mul(s0, x)"])
def test_like_terms_of_a_sum(compare, shared):
    terms = "  ".join(f"p{i} = MatMul(x, w{i})  a{i} = Add(p{i}, b{i})  s{i} = Tanh(a{i})" for i in range(6))
    weights = {f"w{i}": randn(8, 8, seed=i) for i in range(6)} | {f"b{i}": randn(8, seed=i) for i in range(6)}
    last = "also" if shared else "x"
    model = layer(f"{terms}  {shared}  t = Sum(s0, s1, s2)  u = Add(s3, t)  y = Sum(u, s4, {last}, s5)", **weights)
    assert compare(model, tokens)["Tanh"] == (2 if shared else 1)


@pytest.mark.parametrize(("rows", "width", "kernel"), [(5, 512, "Equal"), (2**14, 16, "Gather")])
def test_embedding_gradients(compare, rows, width, kernel):
    model = parse("g (int64[N, 4] ids) => (float[] y) { y = Gather(table, ids) }", table=randn(rows, width))
    found = compare(model, lambda n: [np.array([[0, -1, 3, 0], [rows - 1, 3, 3, -rows], [1, 1, 2, 4]])[:n]])
    assert found[kernel] > (kernel == "Gather")


def test_small_constants_survive():
    model = layer("s = Mul(x, x)  z = Sub(s, s)  e = Add(z, tiny)  y = Log(e)", tiny=np.float32(1e-8))
    assert OnnxModule(model)(torch.ones(1, 3, 8)).max().item() == pytest.approx(np.log(1e-8))


def test_threads_follow_the_work():
    def threads(size):
        x = placeholder(Type(FLOAT, (size, size)))
        return threads_for(Graph([x], [x @ x]), 4)

    assert (threads(16), threads(512), threads("N")) == (1, 4, 4)
