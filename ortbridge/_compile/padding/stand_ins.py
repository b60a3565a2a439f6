"""Keeping the masked elements finite, since a factor of zero or a bias does not silence a NaN.

They hold whatever follows from the zeros that unpacking wrote, such as a norm of zero. A node that may not be finite
there reads harmless numbers in their place, by a Where, which also passes no gradient back to them.
"""

from __future__ import annotations

from ..._ir import traits
from ..._ir.axis_labels import axis_labels
from ..._ir.builder import like, op
from ..._ir.graph import Node, Value
from ..._ir.tensors import along, arange, cast
from ..._ir.types import INT32, INT64
from ..._tuning.selections import PRODUCTS
from .biases import Biases

# At finite inputs these have finite results and gradients. So has every node that passes on a silence, but Div.
_FINITE = traits.COPYING | traits.CASTS | traits.COMPARISONS | PRODUCTS
_FINITE |= {"Add", "Einsum", "Mean", "Mul", "Neg", "Sub", "Sum", "Conv", "ConvTranspose", "CumSum", "Dropout"}
_FINITE |= {"Concat", "Gather", "GatherElements", "GatherND", "Pad", "Trilu", "Where", "IsInf", "IsNaN"}
_FINITE |= {"Abs", "Clip", "Cos", "Elu", "Erf", "Gelu", "LeakyRelu", "Max", "Min", "Relu", "Sigmoid", "Sin", "Tanh"}
_FINITE |= {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "DequantizeLinear", "QuantizeLinear"}


def needs_stand_in(node: Node, position: int, biases: Biases) -> bool:
    x = node.inputs[position]
    if node.kind in _FINITE or (node.kind == "Div" and position == 0):
        return False
    if node.kind == "Pow" and (exponent := node.inputs[1].data) is not None:
        return not ((exponent >= 1) & (exponent % 1 == 0)).all()
    if node.kind in ("LogSoftmax", "Softmax"):  # a mask that comes from the data may fill a row with -inf
        return not biases.of(x).is_complete
    return x.is_float or (node.kind in ("Div", "Mod") and x.dtype in (INT32, INT64))


def with_stand_in(node: Node, position: int, x: Value, is_real: Value) -> Value:
    """`x`, which the node reads at this position, with numbers that suit the node at its masked elements."""
    labels, numbers = axis_labels(node), like(0 if node.kind == "Atanh" else 1, x)
    for axis, label in enumerate(labels.inputs[position] or ()) if labels else ():
        if labels and label in labels.along:  # a normalisation divides by the variance
            numbers += along(cast(arange(x.dim(axis)) % 2, x.dtype), axis, x.rank)
    return op.Where(is_real, x, numbers)
