"""Adding a loss's nodes to a draft of the user's model, in its own opset."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ..._ir.builder import op
from ..._ir.graph import Node, Value
from ..._ir.rewriting import extract, rewrite
from ..._ir.tensors import cast_like
from ..._ir.writing import write
from ..._model.draft import Draft, remove
from ..._model.protos import opset_of, reads
from ..._model.renaming import rename_graph

_OLDEST_USABLE_OPSET = 8  # Min and Max broadcast from here on, and nothing of opset 7 changes its meaning
_AXES_BECAME_AN_INPUT = 13
_SHAPE_TAKES_A_RANGE = 15
_WHERE_EXISTS = 9
_WEIGHTS = ("coefficients", "intercepts")
_POST_TRANSFORMS = {b"NONE": "Identity", b"LOGISTIC": "Sigmoid", b"SOFTMAX": "Softmax"}


def standard_opset(model: ModelProto) -> int:
    """The model's opset, raised or added if a loss could not be written in it."""
    for owner in (model, *model.functions):
        for opset in owner.opset_import:
            if opset.domain in ("", "ai.onnx"):
                opset.version = max(opset.version, _OLDEST_USABLE_OPSET)
    return opset_of(model) or model.opset_import.add(domain="", version=_AXES_BECAME_AN_INPUT).version


def splice(draft: Draft, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> None:
    """Append the nodes from `inputs`, which stand for the model's tensors of those names, to `outputs`."""
    opset = standard_opset(draft.proto)
    graph = rewrite(extract(list(inputs.values()), list(outputs.values())), partial(_in_older_operators, opset))
    part = write(graph, list(inputs), list(outputs)).model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in part.initializer}
    for node in part.node:
        if opset < _AXES_BECAME_AN_INPUT and node.op_type in ("ReduceSum", "Squeeze", "Unsqueeze") and node.input[1:]:
            node.attribute.append(helper.make_attribute("axes", constants[node.input.pop()].tolist()))
        # It is too new for most models, and matters only for empty batches.
        remove(node.attribute, [attribute for attribute in node.attribute if attribute.name == "allowzero"])
        node.name = draft.node_names.claim(f"loss/{node.op_type}")
    used = {name for node in part.node for name in node.input}
    names = {name: draft.add_tensor(f"loss/{name}", array) for name, array in constants.items() if name in used}
    names |= {y: draft.names.claim(f"loss/{y}") for node in part.node for y in node.output if y not in outputs}
    rename_graph(part, names)
    draft.graph.node.extend(part.node)


def _in_older_operators(opset: int, node: Node) -> Value | None:
    x = node.inputs[0]
    if node.kind == "Shape" and node.attrs and opset < _SHAPE_TAKES_A_RANGE:
        return op.Gather(op.Shape(x), list(range(x.rank))[node.attrs.get("start") : node.attrs.get("end")])
    if node.kind == "Where" and opset < _WHERE_EXISTS:  # the losses choose between a value and zero
        return node.inputs[1] * cast_like(x, node.inputs[1])
    if node.kind == "ConstantOfShape" and opset < _WHERE_EXISTS:
        return op.Expand(node.attrs["value"], x)
    return None


def open_linear_nodes(draft: Draft, wanted: Collection[str]) -> None:
    """Spell out the linear nodes whose first output is in `wanted`, as a Gemm on initializers.

    Their coefficients and logits are otherwise hidden inside the node. The weights keep their names.
    """
    graph = draft.graph
    read = {name for node in graph.node for name in reads(node)} | {output.name for output in graph.output}
    for node in list(graph.node):
        if node.op_type not in ("LinearRegressor", "LinearClassifier") or node.output[0] not in wanted:
            continue
        attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        activation = _POST_TRANSFORMS.get(attrs.get("post_transform", b"NONE"))
        is_classifier, width = node.op_type == "LinearClassifier", len(attrs.get("intercepts", ()))
        if not activation or not width or (is_classifier and (width == 1 or node.output[0] in read)):
            continue
        if not is_classifier and activation != "Identity":
            continue
        standard_opset(draft.proto)
        stem, x, y = node.output[0], node.input[0], node.output[-1]
        floats, matrix, logits = (draft.names.claim(f"{stem}.{part}") for part in ("input", "matrix", "logits"))
        shape = draft.add_tensor(f"{stem}.shape", np.array([width, -1], np.int64))
        flat, bias = (draft.add_tensor(f"{stem}.{part}", np.array(attrs[part], np.float32)) for part in _WEIGHTS)
        draft.add_node("Cast", [x], [floats], to=TensorProto.FLOAT)
        draft.add_node("Reshape", [flat, shape], [matrix])
        draft.add_node("Gemm", [floats, matrix, bias], [logits], transB=1).name = node.name
        draft.add_node(activation, [logits], [y])
        remove(graph.node, [node])
