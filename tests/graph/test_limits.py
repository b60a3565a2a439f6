"""Past a limit the refusal is quick; below them, work grows in proportion to the graph."""

import sys
import time

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import ortbridge
from ortbridge._model.limits import DEEPEST_FUNCTION, DEEPEST_SUBGRAPH
from tests.models import parse, run

from .capped import run_capped

SIGNATURE = "g (float[2] X) => (float[2] Y)"
LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'
X = np.float32([1, 2])


def nested_calls(depth, calls=1, innermost="y = Neg(x)"):
    functions = [f"{LOCAL} f1 (x) => (y) {{ {innermost} }}"]
    for level in range(2, depth + 1):
        inner = f"local.f{level - 1}"
        body = f"y = {inner}(x)" if calls == 1 else f"a = {inner}(x) y = {inner}(a)"
        functions.append(f"{LOCAL} f{level} (x) => (y) {{ {body} }}")
    return parse(f"{SIGNATURE} {{ Y = local.f{depth}(X) }} {' '.join(functions)}", domains={"local": 1})


def nested_branches(depth):
    """Built in place, since protobuf copies only some dozens of levels."""
    model = parse("g (float[2] X, bool flag) => (float[2] Y) { Y = Neg(X) }")
    node = model.graph.node[0]
    for level in range(depth):
        node.op_type, node.input[:] = "If", ["flag"]
        for side in ("else", "then"):
            graph = node.attribute.add(name=f"{side}_branch", type=5).g
            graph.name = graph.output.add(name=f"{side}{level}").name
            graph.node.add(op_type="Neg", input=["X"], output=[graph.name])
        node = graph.node[0]
    return model


def nested_loops(depth, spare_nodes=0):
    body = f"y{depth} = Neg(x{depth}) " + " ".join(f"spare{n} = Neg(X)" for n in range(spare_nodes))
    for n in range(depth, 0, -1):
        inner = f"b (int64 i{n}, bool c{n}, float[2] x{n}) => (bool d{n}, float[2] y{n})"
        body = f'y{n - 1} = Loop(once, "", x{n - 1}) <body = {inner} {{ d{n} = Identity(c{n}) {body} }}>'
    return parse(f"{SIGNATURE} {{ x0 = Identity(X) {body} Y = Identity(y0) }}", once=1)


def repeated_constant():
    model = nested_calls(13, calls=2, innermost="c = Constant<value = float {1.0}>() y = Add(x, c)")
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.ones((2**17, 2), np.float32)))
    return model


def repeated_graph():
    """Each function uses the graph that it is given twice, in a graph that it passes on."""
    functions = [f"{LOCAL} f0 <b> (x) => (y) {{ y = If<then_branch: graph = @b, else_branch: graph = @b>(x) }}"]
    for level in range(1, 40):
        call = f"local.f{level - 1}<b: graph = @b>(x)"
        functions.append(f"{LOCAL} f{level} <b> (x) => (y) {{ a = {call} y = {call} }}")
    text = f"{SIGNATURE} {{ Y = local.f39<b = t () => (z) {{ z = Neg(X) }}>(X) }} {' '.join(functions)}"
    return parse(text, domains={"local": 1})


def sparse(as_attribute):
    model = parse(f"{SIGNATURE} {{ Y = Add(X, c) }}")
    values, indices = numpy_helper.from_array(X, "c"), numpy_helper.from_array(np.arange(2))
    tensor = helper.make_sparse_tensor(values, indices, [2**30, 2])
    if as_attribute:
        model.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=tensor))
    else:
        model.graph.sparse_initializer.append(tensor)
    return model


def declared_larger_than_stored(dtype):
    model = parse(f"{SIGNATURE} {{ c = Cast<to = 1>(w) Y = Add(X, c) }}")
    model.graph.initializer.add(name="w", data_type=dtype, dims=[2**36, 2], raw_data=bytes(8))
    return model


def huge(body):
    return parse(
        f"{SIGNATURE} {{ {body} s = ReduceSum<keepdims = 0>(big) Y = Mul(X, s) }}", size=[2**40], n=2**40, one=1
    )


REFUSED = {
    "calls": (lambda: nested_calls(DEEPEST_FUNCTION + 1), "64 levels of nested functions"),
    "many calls": (lambda: nested_calls(3000), "64 levels of nested functions"),
    "recursion": (lambda: nested_calls(2, innermost="y = local.f2(x)"), "calls itself"),
    "doubling calls": (lambda: nested_calls(60, calls=2), "1,000,000 nodes"),
    "doubling graphs": (repeated_graph, "1,000,000 nodes"),
    "large body in deep loops": (lambda: nested_loops(DEEPEST_SUBGRAPH, 300), "1,000,000 nodes"),
    "branches": (lambda: nested_branches(DEEPEST_SUBGRAPH + 1), "12 levels of nested subgraphs"),
    "many branches": (lambda: nested_branches(2000), "12 levels of nested subgraphs"),
    "repeated constant": (repeated_constant, "bytes of constants"),
    "sparse initializer": (lambda: sparse(False), "bytes of constants"),
    "sparse Constant": (lambda: sparse(True), "bytes of constants"),
    "declared floats": (lambda: declared_larger_than_stored(TensorProto.FLOAT), "does not fit its shape"),
    "declared nibbles": (lambda: declared_larger_than_stored(TensorProto.INT4), "does not fit its shape"),
    "declared input": (
        lambda: parse(f"g (float[{2**40}, {2**40}] X) => (Y) {{ Y = Neg(X) }}"),
        "elements in its input",
    ),
}

# Folding leaves these tensors to the runtime, so building takes no memory.
BUILT = {
    "ConstantOfShape": lambda: huge("big = ConstantOfShape(size)"),
    "Expand": lambda: huge("e = Expand(one, size) big = Cast<to = 1>(e)"),
    "Tile": lambda: huge("big = Tile(X, size)"),
    "Range": lambda: huge("r = Range(one, n, one) big = Cast<to = 1>(r)"),
    "doubling Concat": lambda: huge(
        "c0 = Shape(X) "
        + " ".join(f"c{i + 1} = Concat<axis = 0>(c{i}, c{i})" for i in range(40))
        + " big = Cast<to = 1>(c40)"
    ),
    "declared input": lambda: parse(
        f"g (float[{2**40}] X) => (Y) {{ Y = Slice(X, a, b, a, c) }}", a=[0], b=[2**39], c=[2]
    ),
    "calls": lambda: nested_calls(DEEPEST_FUNCTION),
    "branches": lambda: nested_branches(DEEPEST_SUBGRAPH),
}


def outcomes():
    def outcome(build):
        try:
            return ortbridge.gradient_model(build()).ByteSize()
        except ortbridge.ModelError as error:
            return str(error)

    return {name: outcome(build) for name, (build, _) in REFUSED.items()}, {n: outcome(b) for n, b in BUILT.items()}


def test_small_files_cannot_cause_large_work():
    refused, built = run_capped(outcomes, megabytes=300, seconds=20)
    for name, (_, cause) in REFUSED.items():
        assert cause in str(refused[name]), name
    for name, size in built.items():
        assert isinstance(size, int) and size < 100_000, (name, size)


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (nested_calls(DEEPEST_FUNCTION), {}),
        (nested_branches(DEEPEST_SUBGRAPH), {"flag": np.array(True)}),
        (nested_loops(3), {}),
        pytest.param(nested_loops(DEEPEST_SUBGRAPH), {}, marks=pytest.mark.slow),
    ],
    ids=["calls", "branches", "loops", "deepest loops"],
)
def test_a_model_at_the_limit_has_its_gradient(model, feeds):
    gradient = run(ortbridge.gradient_model(model), {"X": X, "Y_grad": X} | feeds)[1]
    np.testing.assert_array_equal(gradient, -X)


def large(count, layout):
    """Half of the nodes have a weight: one long chain, or many short ones that meet in a Sum."""
    model = parse("g (float[N, 2] X) => (float[N, 2] Y) { }")
    ends = ["X"]
    for index in range(count // 2):
        model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 1]), f"w{index}"))
        model.graph.node.add(
            op_type="Mul", input=[ends[-1] if layout == "chain" else "X", f"w{index}"], output=[f"p{index}"]
        )
        ends.append(model.graph.node.add(op_type="Relu", input=[f"p{index}"], output=[f"r{index}"]).output[0])
    model.graph.node.add(op_type="Sum", input=ends[-1:] if layout == "chain" else ends[1:], output=["Y"])
    return model


def test_a_chain_longer_than_the_recursion_limit():
    derived = ortbridge.gradient_model(large(2 * sys.getrecursionlimit(), "chain"), "w0")
    np.testing.assert_array_equal(run(derived, {"X": X[None], "Y_grad": X[None]})[1], X * X)


def cost(count, layout):
    import resource

    model = large(count, layout)
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    derived = ortbridge.gradient_model(model, "*")
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return len(derived.graph.node), round(time.process_time() - start, 1), round(megabytes)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["chain", "fan"])
def test_building_is_linear(layout, record_property):
    """The caps grow with the graph, and are several times what it needs. Quadratic work would exceed them."""
    for count in (5_000, 50_000):
        nodes, seconds, megabytes = run_capped(cost, count, layout, megabytes=100 + count // 40, seconds=count // 250)
        record_property(f"{count} nodes", f"{seconds} s, {megabytes} MB")
        assert count < nodes < 5 * count
