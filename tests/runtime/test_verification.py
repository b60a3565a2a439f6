"""The comparison with the CPU, on a "provider" that is the CPU with a planted fault."""

import numpy as np
import pytest

from ortbridge import ProviderError
from ortbridge._ir.builder import op
from ortbridge._ir.graph import Graph, Origin, building, placeholder
from ortbridge._ir.rewriting import rewrite
from ortbridge._ir.types import FLOAT, Type
from ortbridge._runtime.session import Session
from ortbridge._runtime.target import Target
from ortbridge._runtime.verification import Verifier
from tests.models import randn


def check(function, inputs, faulty_operator, fault):
    def load(graph, target):
        if not target.is_plain_cpu:
            graph = rewrite(graph, lambda n: fault(n.copy(n.inputs).outputs[0]) if n.kind == faulty_operator else None)
        return Session(graph, Target())

    arguments = [placeholder(Type(FLOAT, array.shape)) for array in inputs]
    graph, target = Graph(arguments, function(*arguments)), Target(providers={"Faulty": {}})
    return Verifier(graph, target, load).check(inputs, load(graph, target).run(inputs))


def descent(w, x):
    with building(origin=Origin("layer", "Tanh", "backward")):
        gradient = op.Tanh(x)
    with building(origin=Origin("w", "update", "update")):
        return [w - 1e-3 * gradient]


@pytest.mark.parametrize("fault", [lambda y: y * 1.05, lambda y: y / 0, lambda y: op.Slice(y, [0], [1])])
def test_a_wrong_gradient_shows_even_in_a_small_step(fault):
    with pytest.raises(ProviderError, match=r"Faulty and the CPU disagree, first at the backward pass of node 'layer'"):
        check(descent, [randn(50), randn(50, seed=1)], "Tanh", fault)


def test_rounding_passes_however_it_is_amplified():
    def centred_sum(x):  # zero but for rounding, as the gradient of attention's key bias is
        return [op.ReduceSum(op.Exp(x) - op.ReduceMean(op.Exp(x)))]

    def kink(x):
        return [op.Exp(x) > np.exp(randn(50))]

    assert check(centred_sum, [randn(50)], "Exp", lambda y: y * (1 + 3e-7 * randn(50, seed=1)))
    assert check(kink, [randn(50)], "Exp", lambda y: y * (1 + 3e-7))


def test_random_numbers_are_not_compared():
    assert check(lambda x: [x + op.RandomNormalLike(x)], [randn(50)], "RandomNormalLike", lambda y: -y)


def test_an_empty_batch_settles_nothing():
    assert not check(lambda x: [op.Tanh(x)], [randn(0, 3)], "Tanh", lambda y: -y)
