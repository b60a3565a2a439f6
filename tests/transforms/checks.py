"""Checking a batched model against a loop over the original, and forward mode against reverse mode."""

import numpy as np
import onnx

from ortbridge._batching import vmap
from ortbridge._compile.exports import gradient_model, tangent_model
from ortbridge._ir.dims import fresh_dim
from ortbridge._ir.graph import Graph, building, placeholder
from ortbridge._ir.writing import write
from ortbridge._model.source import Source
from ortbridge._tracing.tracer import look_up, placeholders, trace
from tests.models import session


def batched_model(model, names, size=None):
    """The model with a new first axis, of that size or of any, on the named inputs and on all outputs."""
    source, size = Source.load(model), size or fresh_dim()
    given = placeholders(source)
    stacks = {name: placeholder(given[name].type.with_shape((size, *given[name].shape))) for name in names}

    def function(examples):
        tensors = trace(source, given | dict(zip(names, examples, strict=True)))
        return [look_up(tensors, name) for name in source.output_names]

    with building(source.opsets):
        graph = Graph(list((given | stacks).values()), vmap(function, list(stacks.values())))
    return write(graph, list(given), [f"stack{index}" for index in range(len(graph.outputs))]).model


def assert_same(got, expected, tolerance=1e-4):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    tolerance = max(tolerance, 10 * np.finfo(expected.dtype).eps)
    scale = max(1.0, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def check_batched(model, feeds, examples, size=None, plain=None):
    """`examples` holds a list of arrays for each batched input. Returns the batched model."""
    plain = plain or session(model)
    rows = [dict(zip(examples, row, strict=True)) for row in zip(*examples.values(), strict=True)]
    expected = [np.stack(column) for column in zip(*(plain.run(None, feeds | row) for row in rows), strict=True)]
    batched = batched_model(model, list(examples), size)
    results = session(batched).run(None, feeds | {name: np.stack(arrays) for name, arrays in examples.items()})
    for got, wanted in zip(results, expected, strict=True):
        assert_same(got, wanted)
    return batched


def operators(model):
    """Those of its main graph."""
    return [node.op_type for node in model.graph.node]


def is_float(array):
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def like(arrays, seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.uniform(-1, 1, x.shape), x.dtype) for x in arrays if is_float(x)]


def with_vectors(derived, feeds, vectors):
    return feeds | dict(zip([item.name for item in derived.graph.input[len(feeds) :]], vectors, strict=True))


def check_forward_mode(model, feeds):
    """<J·t, g> = <t, Jᵀ·g>, for several t and g."""
    outputs = session(model).run(None, feeds)
    forward, reverse = tangent_model(model), gradient_model(model)
    onnx.checker.check_model(forward, full_check=True)
    sessions = session(forward), session(reverse)
    for seed in range(3):
        tangents, seeds = like(feeds.values(), seed), like(outputs, seed + 10)
        pushed = sessions[0].run(None, with_vectors(forward, feeds, tangents))[len(outputs) :]
        pulled = sessions[1].run(None, with_vectors(reverse, feeds, seeds))[len(outputs) :]
        assert [(t.shape, t.dtype) for t in pushed] == [(s.shape, s.dtype) for s in seeds]
        terms = [
            a.astype(float) * b for a, b in zip([*pushed, *pulled], [*seeds, *(-t for t in tangents)], strict=True)
        ]
        tolerance = 1e-2 if any(t.dtype == np.float16 for t in (*tangents, *seeds)) else 1e-5
        assert abs(sum(term.sum() for term in terms)) <= tolerance * max(1, sum(abs(term).sum() for term in terms))
