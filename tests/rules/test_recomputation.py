"""What a plan keeps between its passes, and that keeping less changes no gradient."""

import numpy as np
import pytest

from ortbridge._autodiff.sweep import vjp
from ortbridge._compile.forward import Forward
from ortbridge._compile.memory import frugal
from ortbridge._compile.model_function import ModelFunction
from ortbridge._compile.plan import Plan, load
from ortbridge._ir import control
from ortbridge._ir.builder import op
from ortbridge._ir.graph import Graph, building, placeholder
from ortbridge._ir.rewriting import alias, inline
from ortbridge._model.source import Source
from ortbridge._runtime.target import Target
from ortbridge._tracing.modes import KEYS_PER_MASK, Mode
from ortbridge._tuning import tune
from tests.models import parse, randn

from .test_long_attention import FORMS, arrays, function_of

TUNED = Target(threads=1, tuned=True)
LAYERS = 16
DROPOUT = {"half": np.float32(0.5), "yes": np.True_}


def chain(layer, shape=(8, 16), layers=LAYERS, mode=None, **stored):
    """The graph of `layer` applied again and again to x. In its text, # is the layer's number and @ the next one's."""
    body = " ".join(layer.replace("#", str(k)).replace("@", str(k + 1)) for k in range(layers))
    model = parse(f"g (float[{shape[0]},{shape[1]}] x0) => (x{layers}) {{ {body} }}", **stored)
    return ModelFunction(Forward(Source.load(model), mode), ["x0"], [], [f"x{layers}"]).graph


def residual(middle="b# = Identity(a#)", mode=None, **stored):
    layer = f"u# = MatMul(x#, U) a# = Tanh(u#) {middle} v# = MatMul(b#, V) x@ = Add(x#, v#)"
    return chain(layer, mode=mode, U=randn(16, 64) / 4, V=randn(64, 16) / 16, **stored)


def outcome(graph, *others, **options):
    """The output, the gradient, and the bytes that were kept."""
    plan, inputs = Plan(graph, [0], TUNED, **options), [randn(*graph.inputs[0].shape), *others]
    results = plan.forward.run(inputs)
    (gradient,) = plan.gradients(inputs, results, [np.ones_like(results[0])]).values()
    return results[0], gradient, sum(results[position].nbytes for position in plan.kept if position)


def test_recomputing_keeps_a_fraction_and_gives_the_same_gradient():
    (_, expected, everything), (_, gradient, kept) = (outcome(residual(), recompute=flag) for flag in (False, True))
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-6)
    assert kept < everything / 3


def test_masks_made_from_keys_are_replayed():
    graph = residual("b# = Dropout(a#, half, yes)", Mode(), **DROPOUT)
    keys = np.random.default_rng(0).integers(2**31 - 1, size=(LAYERS, KEYS_PER_MASK))
    (_, expected, everything), (_, gradient, kept) = (outcome(graph, keys, recompute=flag) for flag in (False, True))
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-6)
    assert kept < everything / 3


@pytest.mark.parametrize("draw", ["x@ = Dropout(s#, half, yes)", "r# = RandomUniformLike(s#) x@ = Mul(s#, r#)"])
def test_what_the_runtime_draws_is_not_drawn_again(draw):
    """The function is linear for one draw, so its output is its input times its gradient."""
    y, gradient, _ = outcome(chain("s# = Abs(x#) " + draw, layers=4, **DROPOUT), recompute=True)
    assert y.any()
    np.testing.assert_allclose(gradient * randn(8, 16), y, rtol=1e-5)


@pytest.mark.parametrize("last", ["Mul(a#, g#)", "MatMul(a#, W)"])
def test_large_elementwise_results_are_not_saved(last):
    layer = f"g# = MatMul(x#, W) s# = Sigmoid(g#) a# = Mul(g#, s#) x@ = {last}"
    graph = chain(layer, (2**17 + 1, 8), 2, W=randn(8, 8) / 4)
    y, gradient, kept = outcome(graph)
    assert kept == 2 * y.nbytes
    plan = Plan(graph, [0], Target(threads=1, tuned=False))
    inputs = [randn(*y.shape)]
    expected = plan.gradients(inputs, plan.forward.run(inputs), [np.ones_like(y)])[0]
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-4)


def quantised():
    """As quantisers write it, with every DequantizeLinear first."""
    stored = {f"q{k}": (randn(128, 128, seed=k) * 20).astype(np.int8) for k in range(3)}
    body = " ".join(f"w{k} = DequantizeLinear(q{k}, scale)" for k in range(3))
    body += " ".join(f" p{k} = MatMul(x{k}, w{k}) x{k + 1} = Tanh(p{k})" for k in range(3))
    model = parse(f"g (float[2,128] x0) => (x3) {{ {body} }}", scale=np.float32(0.004), **stored)
    return ModelFunction(Forward(Source.load(model)), ["x0"], [], ["x3"]).graph


def products_and_expansions(graph):
    return [node.op_type[0] for node in graph.nodes() if node.op_type in ("DequantizeLinear", "Gemm")]


def test_quantised_weights_are_expanded_one_at_a_time_in_both_passes():
    graphs = []
    _, _, kept = outcome(quantised(), load=lambda graph, target: graphs.append(graph) or load(graph, target))
    assert kept == 2 * 2 * 128 * 4
    assert [products_and_expansions(tune(graph, TUNED)) for graph in graphs] == [list("DGDGDG")] * 2


def descent_step(graph, differentiate):
    """As the trainers do it: both passes in the body of one Scan."""

    def step(carried, _):
        x = alias(carried[0])
        (y,), pull_back = differentiate(inline(graph, [x, *inputs[1:]]), [x])
        return [x - pull_back([y])[0]], [op.ReduceSum(y)]

    with building(graph.opsets):
        inputs = [placeholder(value.type) for value in graph.inputs]
        finals, sums = control.scan(inputs[:1], [op.Range(0, 2, 1)], step)
        return Graph(inputs, [*finals, *sums])


def body_of(graph):
    (scan,) = [node for node in tune(graph, TUNED).nodes() if node.kind == "Scan"]
    return scan.attrs["body"]


def assert_same_steps(graph, recompute, inputs):
    plain, lean = descent_step(graph, vjp), descent_step(graph, frugal(vjp, TUNED, recompute))
    for got, expected in zip(load(lean, TUNED).run(inputs), load(plain, TUNED).run(inputs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4)
    return body_of(lean)


def test_in_one_graph_tuning_does_not_merge_what_is_computed_again():
    body = assert_same_steps(residual(), True, [randn(8, 16)])
    assert [node.kind for node in body.nodes()].count("Tanh") > 1.5 * LAYERS


def test_in_one_graph_quantised_weights_stay_inside_the_scan():
    assert products_and_expansions(assert_same_steps(quantised(), False, [randn(2, 128)])) == list("DG" * 6)


@pytest.mark.parametrize("recompute", [False, True])
def test_in_one_graph_attention_goes_in_blocks(recompute):
    function, inputs = function_of(FORMS["blanked"]), arrays()
    graph = function([type_.with_shape(x.shape) for type_, x in zip(function.types, inputs, strict=True)])
    assert "Softmax" not in [node.kind for node in assert_same_steps(graph, recompute, inputs).nodes()]
