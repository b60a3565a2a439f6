"""Editing a copy of the user's model in its own opset: adding nodes, and dropping what is not needed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from .._graph.ir import Graph, Value
from .._graph.protos import in_running_order, names_in, reads
from .._graph.writing import Names, write

_OLDEST_USABLE_OPSET = 8  # Min and Max broadcast from here on, and nothing of opset 7 changes its meaning
_AXES_BECAME_AN_INPUT = 13
_POST_TRANSFORMS = {b"NONE": "Identity", b"LOGISTIC": "Sigmoid", b"SOFTMAX": "Softmax"}


def standard_opset(model: ModelProto) -> int:
    """The model's opset, raised or added if a loss could not be written in it."""
    for owner in (model, *model.functions):
        for opset in owner.opset_import:
            if opset.domain in ("", "ai.onnx"):
                opset.version = max(opset.version, _OLDEST_USABLE_OPSET)
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    return versions[0] if versions else model.opset_import.add(domain="", version=_AXES_BECAME_AN_INPUT).version


def add_initializer(model: ModelProto, tensor: TensorProto) -> None:
    model.graph.initializer.append(tensor)
    if model.ir_version < 4:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def splice(model: ModelProto, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> None:
    """Append the nodes from `inputs`, which stand for the model's tensors of those names, to `outputs`."""
    opset = standard_opset(model)
    part = write(Graph(list(inputs.values()), list(outputs.values())), list(inputs), list(outputs)).model.graph
    free = Names([*names_in(model), *inputs, *outputs])
    inner = [*(tensor.name for tensor in part.initializer), *(name for node in part.node for name in node.output)]
    renamed = {name: free.claim(f"loss/{name}") for name in inner if name not in outputs}
    constants = {tensor.name: tensor for tensor in part.initializer}
    node_names = Names(node.name for node in model.graph.node)
    for node in part.node:
        if opset < _AXES_BECAME_AN_INPUT and node.op_type in ("ReduceSum", "Squeeze", "Unsqueeze") and node.input[1:]:
            axes = numpy_helper.to_array(constants[node.input.pop()])
            node.attribute.append(helper.make_attribute("axes", axes.tolist()))
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.name == "allowzero":  # too new for most models, and it matters only for empty batches
                del node.attribute[position]
        node.name = node_names.claim(f"loss/{node.op_type}")
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    model.graph.node.extend(part.node)
    used = {name for node in part.node for name in node.input}
    for tensor in part.initializer:
        tensor.name = renamed[tensor.name]
        if tensor.name in used:
            add_initializer(model, tensor)


def prune(model: ModelProto, wanted: Sequence[str]) -> None:
    """Drop the nodes that `wanted` do not need, and the initializers that only those read."""
    graph, needed, kept = model.graph, set(wanted), []
    was_read = {name for node in graph.node for name in reads(node)}
    for node in reversed(in_running_order(graph.node)):
        if needed.intersection(node.output):
            kept.append(node)
            needed |= reads(node) | set(node.output)
    dropped = {tensor.name for tensor in graph.initializer} & (was_read - needed)
    for field, items in (
        (graph.node, kept[::-1]),
        (graph.input, [item for item in graph.input if item.name not in dropped]),
        (graph.value_info, [item for item in graph.value_info if item.name in needed]),
    ):
        copies = [type(item).FromString(item.SerializeToString()) for item in items]
        del field[:]
        field.extend(copies)
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in dropped:
            del graph.initializer[position]


def open_linear_nodes(model: ModelProto, wanted: Collection[str]) -> None:
    """Spell out the linear nodes whose first output is in `wanted`, as a Gemm on initializers.

    Their coefficients and logits are otherwise hidden inside the node. The weights keep their names.
    """
    free, graph = Names(names_in(model)), model.graph
    read = {name for node in graph.node for name in reads(node)} | {output.name for output in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type not in ("LinearRegressor", "LinearClassifier") or node.output[0] not in wanted:
            continue
        attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        activation = _POST_TRANSFORMS.get(attrs.get("post_transform", b"NONE"))
        is_classifier, width = node.op_type == "LinearClassifier", len(attrs.get("intercepts", ()))
        if not activation or not width or (is_classifier and (width == 1 or node.output[0] in read)):
            continue
        if not is_classifier and activation != "Identity":
            continue
        standard_opset(model)
        stem, x, y = node.output[0], node.input[0], node.output[-1]
        shape, floats, matrix, logits = (free.claim(f"{stem}.{n}") for n in ("shape", "input", "matrix", "logits"))
        add_initializer(model, numpy_helper.from_array(np.array([width, -1], np.int64), shape))
        for part in ("coefficients", "intercepts"):
            add_initializer(model, numpy_helper.from_array(np.array(attrs[part], np.float32), f"{stem}.{part}"))
        nodes = [
            helper.make_node("Cast", [x], [floats], to=TensorProto.FLOAT),
            helper.make_node("Reshape", [f"{stem}.coefficients", shape], [matrix]),
            helper.make_node("Gemm", [floats, matrix, f"{stem}.intercepts"], [logits], node.name, transB=1),
            helper.make_node(activation, [logits], [y]),
        ]
        del graph.node[position]
        for new in reversed(nodes):
            graph.node.insert(position, new)
