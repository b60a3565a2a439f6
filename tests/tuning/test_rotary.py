"""Rotary embeddings on the runtime's kernel, and near misses that must stay as written, against the untuned graph."""

import numpy as np
import pytest

from ortbridge._compile.forward import Forward
from ortbridge._compile.model_function import ModelFunction
from ortbridge._compile.plan import Plan, load
from ortbridge._ir.dims import input_size
from ortbridge._model.source import Source
from ortbridge._runtime.target import Target
from tests.models import parse, randn

ROTARY = """p = Cast<to=1>(P) column = Unsqueeze(p, last) angles = Mul(column, rates)
    both = Concat<axis=-1>(angles, angles) cos = Cos(both) sin = Sin(both) wide = Mul(cos, gain)
    c = Unsqueeze(wide, one) s = Unsqueeze(sin, one)
    a = Slice(X, zero, half, last) b = Slice(X, half, end, last) n = Neg(b) turned = Concat<axis=-1>(n, a)
    straight = Mul(X, c) across = Mul(turned, s) Y = Add(straight, across)"""
NUMBERS = {"last": -1, "zero": 0, "one": 1, "half": 4, "end": 2**63 - 1}
# What is replaced in the text, by what, and whether the kernel still applies.
FORMS = {
    "usual": ("", "", True),
    "factors swapped": ("Mul(X, c)", "Mul(c, X)", True),
    "unequal halves": ("(angles, angles)", "(angles, column, column, column, column)", False),
    "turned the other way": ("(n, a)", "(a, n)", False),
    "halves swapped": ("Neg(b) turned = Concat<axis=-1>(n, a)", "Neg(a) turned = Concat<axis=-1>(n, b)", False),
    "rates that train": ("Mul(column, rates)", "Mul(column, R)", False),
}


@pytest.mark.parametrize("shapes", ["static", "one row of positions", "any size"])
@pytest.mark.parametrize("form", FORMS)
def test_the_results_are_the_same(form, shapes):
    old, new, applies = FORMS[form]
    stored = {name: np.array([n]) for name, n in NUMBERS.items()} | {"rates": randn(4), "gain": np.float32(1.25)}
    model = parse(f"g (float[B,3,T,8] X, float[4] R, int64[C,T] P) => (Y) {{ {ROTARY.replace(old, new)} }}", **stored)
    function = ModelFunction(Forward(Source.load(model)), list("XRP"), [], ["Y"])
    batch, tokens = (input_size(2), input_size(5)) if shapes == "any size" else (2, 5)
    rows = 1 if shapes == "one row of positions" else 2
    sizes = [(batch, 3, tokens, 8), (4,), (1 if rows == 1 else batch, tokens)]
    graph = function([type_.with_shape(shape) for type_, shape in zip(function.types, sizes, strict=True)])
    inputs, outcomes, kinds = [randn(2, 3, 5, 8), randn(4), np.arange(10).reshape(2, 5)[:rows] % 7], [], []

    def loading(graph, target):
        kinds.append({node.op_type for node in graph.nodes()})
        return load(graph, target)

    for tuned in (True, False):
        plan = Plan(graph, [0, 1], Target(threads=1, tuned=tuned), load=loading)
        results = plan.forward.run(inputs)
        outcomes.append([results[0], *plan.gradients(inputs, results, [randn(2, 3, 5, 8, seed=1)]).values()])
    for got, expected in zip(*outcomes, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
    assert ["RotaryEmbedding" in found for found in kinds] == [applies, applies, False, False]
