"""The float tensors that a model stores, each under one name, wherever it is kept."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from .._ir.dims import static_size
from .._ir.types import DOUBLE, FLOAT, FLOATS, Type
from .._ir.writing import Names
from .protos import defined_in, domain_of, names_in, scopes

COEFFICIENT_OPERATORS = ("LinearRegressor", "LinearClassifier")
_STATISTIC_INPUTS = {3: "running_mean", 4: "running_var"}


@dataclass(frozen=True, eq=False)
class Stored:
    """Where one tensor is kept. `reads_as` is the name under which nodes read it.

    A running statistic that an exporter merged with another tensor is an entry of its own: it has that
    tensor's holder, its name in `merged_with`, and in `reader` the BatchNormalization input it stands for.
    """

    name: str
    reads_as: str
    holder: TensorProto | AttributeProto
    scope: GraphProto | FunctionProto
    merged_with: str | None = None
    reader: tuple[NodeProto, int] | None = None

    @property
    def type(self) -> Type:
        if isinstance(self.holder, TensorProto):
            return Type(self.holder.data_type, tuple(self.holder.dims))
        return Type(FLOAT, (len(self.holder.floats),) if self.holder.type == AttributeProto.FLOATS else ())

    @property
    def size(self) -> int:
        return static_size(self.type.shape) or 0


def catalogue(model: ModelProto) -> dict[str, Stored]:
    """In graph order. A name that several scopes use gets a number from its second use on."""
    found: dict[str, Stored] = {}
    main = model.graph
    # No other entry may take a name of the main graph, where it would stand for another tensor.
    names = Names(defined_in(main))

    def add(name: str, holder: TensorProto | AttributeProto, scope: GraphProto | FunctionProto) -> None:
        if scope is main and (isinstance(holder, TensorProto) or holder.name.startswith("value")):
            unique = name
        else:
            unique = names.claim(f"{scope.name}.{name}" if isinstance(scope, FunctionProto) else name)
        found[unique] = Stored(unique, name, holder, scope)

    for scope in scopes(model):
        for tensor in scope.initializer if isinstance(scope, GraphProto) else ():
            if tensor.data_type in FLOATS:
                add(tensor.name, tensor, scope)
        for node in scope.node:
            for attribute in node.attribute if node.output else ():
                if attribute.ref_attr_name:
                    continue
                is_constant = node.op_type == "Constant" and not domain_of(node)
                if is_constant and attribute.t.data_type in FLOATS:
                    add(node.output[0], attribute.t, scope)
                elif is_constant and attribute.name in ("value_float", "value_floats"):
                    add(node.output[0], attribute, scope)
                elif (
                    node.op_type in COEFFICIENT_OPERATORS
                    and node.domain == "ai.onnx.ml"
                    and attribute.name in ("coefficients", "intercepts")
                    and attribute.floats
                ):
                    add(f"{node.output[0]}.{attribute.name}", attribute, scope)
    return found | _merged_statistics(model, found)


def _merged_statistics(model: ModelProto, stored: dict[str, Stored]) -> dict[str, Stored]:
    nodes = [node for node in model.graph.node if node.op_type == "BatchNormalization" and not domain_of(node)]
    if not nodes:
        return {}
    uses = Counter(name for scope in scopes(model) for node in scope.node for name in node.input)
    uses.update(output.name for output in model.graph.output)
    aliases = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type == "Identity" and n.input and n.output}
    names = Names(names_in(model) | set(stored))
    # Where a tensor serves as statistics only, its first direct reader keeps it.
    statistic_uses = Counter(name for node in nodes for name in node.input[3:5])
    alias_uses = Counter(source for name, source in aliases.items() if uses[name] == statistic_uses[name])
    unclaimed = {name for name, n in statistic_uses.items() if uses[name] == n + alias_uses[name]}
    separated = {}
    for node in nodes:
        for index, role in _STATISTIC_INPUTS.items():
            name = root = node.input[index] if index < len(node.input) else ""
            for _ in aliases:
                if root not in aliases:
                    break
                root = aliases[root]
            if root not in stored:
                continue
            if name == root and name in unclaimed:
                unclaimed.remove(name)
                continue
            own = name if name != root and uses[name] == 1 else names.claim(f"{node.output[0]}.{role}")
            separated[own] = replace(stored[root], name=own, reads_as=own, merged_with=root, reader=(node, index))
    return separated


def overwrite(holder: TensorProto | AttributeProto, array: np.ndarray) -> None:
    """Put new values into the field that held the old ones."""
    if isinstance(holder, AttributeProto):
        if holder.type == AttributeProto.FLOATS:
            holder.floats[:] = array.tolist()
        else:
            holder.f = float(array)
    elif holder.HasField("raw_data"):
        holder.raw_data = array.tobytes()
    elif holder.data_type == FLOAT:
        holder.float_data[:] = array.reshape(-1).tolist()
    elif holder.data_type == DOUBLE:
        holder.double_data[:] = array.reshape(-1).tolist()
    else:
        holder.int32_data[:] = array.reshape(-1).view(np.uint16).tolist()
