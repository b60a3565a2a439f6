"""What is worked out while a graph is built must be what the runtime computes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortbridge._ir.builder import op
from ortbridge._ir.dims import broadcast_dim, product
from ortbridge._ir.graph import Graph
from ortbridge._ir.writing import write
from tests.models import run


@pytest.mark.parametrize("keepdims", [None, 0, 1])
@pytest.mark.parametrize("axes", [None, [0], [1], [-1]])
def test_a_product_of_constants_keeps_to_its_axes(axes, keepdims):
    data = np.array([[2, 3], [5, 7]])
    (result,) = run(write(Graph([], [op.ReduceProd(data, axes, keepdims=keepdims)]), [], ["y"]).model, {})
    assert_array_equal(result, data.prod(axes and axes[0], keepdims=keepdims != 0), strict=True)


def test_nested_symbols_stay_apart():
    # With d1 = 2, d2 = 1, d3 = 3 and d4 = 1, the first is 6 and the second 3 or 2.
    nested = product([broadcast_dim(product([broadcast_dim("d1", "d2"), "d3"]), "d4")])
    assert nested != broadcast_dim(broadcast_dim("d1", product(["d2", "d3"])), "d4")
