"""Constants exist once, and memory comes back. Resident sizes are read in processes of their own."""

import ml_dtypes
import numpy as np
import pytest
from onnx import ModelProto

from ortbridge._ir.builder import op
from ortbridge._ir.graph import Graph, Node, building, constant, placeholder
from ortbridge._ir.types import BOOL, FLOAT, Type
from ortbridge._runtime.binding import Binding, Buffer
from ortbridge._runtime.installation import RELEASE
from ortbridge._runtime.session import Session
from ortbridge._runtime.target import Device, Target
from tests.models import randn
from tests.project.processes import ROOT, python

linux_only = pytest.mark.skipif("sys.platform != 'linux'", reason="other allocators keep freed memory")


def product_with(weights, rows):
    x = placeholder(Type(FLOAT, (rows, len(weights))))
    return Session(Graph([x], [x @ constant(weights)]), Target())


def test_sessions_read_a_large_constant_where_it_is():
    weights = randn(128, 128)
    weights.flags.writeable = False
    for rows in (1, 2):
        session, x = product_with(weights, rows), randn(rows, 128)
        assert len(session.model_bytes) < 1000
        assert [value.data_ptr() for value in session.constants.values()] == [weights.ctypes.data]
        y = Buffer(np.empty_like(x), Device())
        Binding(session, [Buffer(x, Device())], [y]).run()
        np.testing.assert_allclose([*session.run([x]), y.read()], [x @ weights] * 2, atol=1e-4)


def test_a_subgraph_reads_a_shared_constant():
    weights, flag = randn(128, 128).T, placeholder(Type(BOOL, ()))
    branches = {"then_branch": Graph([], [-constant(weights)]), "else_branch": Graph([], [constant(weights)])}
    choice = Node("If", [flag], branches, [Type(FLOAT, weights.shape)])
    session = Session(Graph([flag], list(choice.outputs)), Target())
    assert len(session.model_bytes) < 1000
    np.testing.assert_array_equal(session.run([np.array(True)])[0], -weights)
    np.testing.assert_array_equal(session.run([np.array(False)])[0], weights)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16])
def test_types_that_numpy_lacks_are_shared_too(dtype):
    numbers = np.random.default_rng(0).integers(0, 8, (129, 129)).astype(dtype)
    with building({"": 21}):
        stored = constant(numbers)
        y = op.Cast(stored, to=FLOAT) if numbers.itemsize == 2 else op.DequantizeLinear(stored, np.float32(1))
        session = Session(Graph([], [y]), Target())
    np.testing.assert_array_equal(session.run([])[0], numbers.astype(np.float32))
    stored = ModelProto.FromString(session.model_bytes).graph.initializer
    assert RELEASE < (1, 20) or all(len(tensor.raw_data) < 100 for tensor in stored)


@pytest.mark.slow
def test_constants_beyond_two_gigabytes():
    table, index = np.zeros((2**19 + 1, 2**12), np.uint8), placeholder(Type(FLOAT, ()))
    table[-1] = 7
    session = Session(Graph([index], [op.Gather(constant(table), op.Cast(index, to=7))]), Target())
    assert (session.run([np.array(2**19, np.float32)])[0] == 7).all()


PRELUDE = """
import gc, numpy as np, onnxruntime as ort, psutil
from ortbridge import ProviderError
from ortbridge._ir.builder import op
from ortbridge._ir.graph import Graph, placeholder
from ortbridge._ir.types import INT64, Type
from ortbridge._runtime.session import Session
from ortbridge._runtime.target import Target

def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss >> 20

def filler():
    first, second = (placeholder(Type(INT64, (1,))) for _ in range(2))
    ones = op.Expand(np.float32(1), first)
    return Session(Graph([first, second], [op.Expand(op.ReduceSum(ones), second)]), Target())

def fill(session, first, second=1):
    return session.run([np.array([first]), np.array([second])])[0]

def runs_out(*arguments):
    try:
        fill(*arguments)
    except ProviderError:
        return True
"""


@linux_only
def test_memory_comes_back():
    script = """
small, large = filler(), filler()
start = megabytes()
fill(large, 2**25)
assert megabytes() > start + 100
del large
assert megabytes() < start + 30, "a session went, and another lives"

assert runs_out(small, 2**25, 2**58)
assert megabytes() < start + 30, "a step ran out of memory"

result = fill(small, 1, 2**25)
del small
del result
assert megabytes() < start + 30 or ort.__version__ < "1.20", "a result outlived the last session"
"""
    python("-c", PRELUDE + script, cwd=ROOT)


@pytest.mark.parametrize("before", ["", "first = filler()"])
def test_the_application_keeps_the_arena_that_it_registered(before):
    if before and RELEASE < (1, 20):
        pytest.skip("this runtime keeps the first arena")
    script = f"""
{before}
memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
ort.create_and_register_allocator(memory, ort.OrtArenaCfg({{"max_mem": 2**24}}))
first = None
for _ in range(2):
    assert runs_out(filler(), 2**23)
    gc.collect()
"""
    python("-c", PRELUDE + script, cwd=ROOT)
