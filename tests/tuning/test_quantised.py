"""MatMulNBits through the runtime's kernel for expanding weights, against the matrix that NumPy expands."""

import numpy as np
import pytest

from ortbridge._compile.forward import Forward
from ortbridge._compile.model_function import ModelFunction
from ortbridge._compile.plan import Plan, load
from ortbridge._model.source import Source
from ortbridge._runtime.installation import ort
from ortbridge._runtime.target import Target
from ortbridge._tuning import tune
from tests.models import parse, randn

ROWS, N, BLOCK = 40, 700, 32
HAS_THE_KERNEL = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32)  # older ones take fewer layouts


def packed(numbers, bits):
    numbers = np.pad(numbers, [(0, 0), (0, -numbers.shape[1] % (8 // bits))])
    return (numbers.reshape(len(numbers), -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def layer(K, bits, zero_points):
    """The model's graph and its matrix."""
    random, blocks = np.random.default_rng(0), -(-K // BLOCK)
    numbers, zeros = (random.integers(2**bits, size=(N, size)) for size in (blocks * BLOCK, blocks))
    scales = randn(N, blocks) / 2**bits
    stored = {"q": packed(numbers, bits).reshape(N, blocks, -1), "s": scales.ravel(), "b": randn(N)}
    if zero_points is None:
        zeros[:] = 2 ** (bits - 1)
    else:
        stored["z"] = (packed(zeros, bits) if zero_points == "packed" else zeros.astype(np.float32)).ravel()
    attributes = f"K={K}, N={N}, bits={bits}, block_size={BLOCK}"
    body = f"y = com.microsoft.MatMulNBits<{attributes}>(x, q, s, {'z' * ('z' in stored)}, , b)"
    model = parse(f"g (float[2,{ROWS // 2},{K}] x) => (y) {{ {body} }}", 20, 10, {"com.microsoft": 1}, **stored)
    matrix = ((numbers - zeros.repeat(BLOCK, 1)) * scales.repeat(BLOCK, 1))[:, :K]
    return ModelFunction(Forward(Source.load(model)), ["x"], [], ["y"]).graph, matrix


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize(
    ("K", "bits", "zero_points"),
    [(128, 4, "packed"), (96, 4, "packed"), (100, 4, None), (128, 4, "float"), (96, 8, "packed"), (128, 8, None)],
)
def test_both_passes_multiply_by_the_matrix(K, bits, zero_points, tuned):
    if bits == 8 and not HAS_THE_KERNEL:
        pytest.skip("the runtime may have no MatMulNBits for 8 bits")
    (graph, matrix), target, kinds = layer(K, bits, zero_points), Target(threads=1, tuned=tuned), []

    def loading(graph, target):
        kinds.append({node.op_type for node in tune(graph, target).all_nodes()})
        return load(graph, target)

    plan, x, seed = Plan(graph, [0], target, load=loading), randn(2, ROWS // 2, K), randn(2, ROWS // 2, N)
    results = plan.forward.run([x])
    np.testing.assert_allclose(results[0], x @ matrix.T + randn(N), atol=2e-4)
    np.testing.assert_allclose(plan.gradients([x], results, [seed])[0], seed @ matrix, atol=2e-4)
    assert plan.kept == []
    if HAS_THE_KERNEL:
        assert ["GatherBlockQuantized" in found for found in kinds] == [tuned and zero_points != "float"] * 2
