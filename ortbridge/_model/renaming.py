"""Copies of a model with other tensor names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from onnx import GraphProto, ModelProto

from ..errors import ModelError
from .protos import names_in, subgraphs, unknown_name
from .reading import ModelLike
from .source import Source


def onnx_rename_names(model: ModelLike, replace: Mapping[str, str] | None = None) -> ModelProto:
    """A copy of the model in which tensors have the names that `replace` maps their old ones to."""
    proto = Source.load(model).with_values({})
    _check_names(proto, replace or {})
    rename_model(proto, replace or {})
    return proto


def onnx_rename_weights(model: ModelLike) -> ModelProto:
    """A copy of the model whose initializers are named `I<index>_<old name>`.

    Nothing in ortbridge needs this; it serves scripts written for onnxcustom.
    """
    source = Source.load(model)
    return onnx_rename_names(source, {t.name: f"I{i}_{t.name}" for i, t in enumerate(source.proto.graph.initializer)})


def _check_names(model: ModelProto, replace: Mapping[str, str]) -> None:
    names = names_in(model.graph)  # a function's names are its own
    for old, new in replace.items():
        if not isinstance(new, str):
            raise ModelError(f"the new name of {old!r} must be a string, not {type(new).__name__}")
        if old not in names:
            raise ModelError(unknown_name("tensor", old, sorted(names)))
    for name, times in Counter(replace.get(name, name) for name in names).items():
        if times > 1 or not name:
            raise ModelError(f"cannot rename a tensor to {name!r}: that name is taken or empty")


def rename_model(model: ModelProto, replace: Mapping[str, str]) -> None:
    names = names_in(model.graph)
    rename_graph(model.graph, replace)
    for entry in model.metadata_props:
        if entry.key.startswith("ortbridge."):  # add_loss_output records tensor names here
            output, _, attribute = entry.value.rpartition(".")
            if entry.value in replace:
                entry.value = replace[entry.value]
            elif entry.value not in names and output in replace:  # coefficients are named after an output
                entry.value = f"{replace[output]}.{attribute}"


def rename_graph(graph: GraphProto, replace: Mapping[str, str]) -> None:
    sparse = [tensor.values for tensor in graph.sparse_initializer]
    for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        item.name = replace.get(item.name, item.name)
    for annotation in graph.quantization_annotation:
        annotation.tensor_name = replace.get(annotation.tensor_name, annotation.tensor_name)
        for entry in annotation.quant_parameter_tensor_names:
            entry.value = replace.get(entry.value, entry.value)
    for node in graph.node:
        node.input[:] = [replace.get(name, name) for name in node.input]
        node.output[:] = [replace.get(name, name) for name in node.output]
        for subgraph in subgraphs(node):
            rename_graph(subgraph, replace)
