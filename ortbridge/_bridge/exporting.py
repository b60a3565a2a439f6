"""A torch network around OnnxModules as one ONNX model.

The network runs once, to record each call of a module. torch then exports it with a placeholder node for each
call, and the modules' own graphs take the placeholders' places.
"""

from __future__ import annotations

import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from onnx import NodeProto, helper
from torch import nn

from .._compile.optional_inputs import filled_in
from .._editing.cutting import cut
from .._editing.dynamic_batch import with_dynamic_batch
from .._editing.evaluation_mode import in_evaluation_mode
from .._editing.joining import embed, then
from .._editing.model import Model
from .._editing.observing import all_nodes
from .._editing.precision import astype, float_type
from .._editing.restating import at_lowest_opset
from .._editing.settling import settled
from .._ir.dims import Dim, contradict, fresh_dim
from .._ir.graph import Graph, building, placeholder
from .._ir.types import Type
from .._ir.writing import write
from .._model.draft import Draft, remove
from .._model.source import Source
from .._tracing.tracer import placeholders, trace
from ..errors import InputError
from .arguments import by_input_name
from .crossing import TORCH_DTYPES
from .module import OnnxModule

_DOMAIN = "ortbridge.export"
# The placeholders for what torch.export must be told of an output's shape, and the operators that they become.
_HELPERS = {"Sizes": "Shape", "Sized": "Identity"}


class _Call(NamedTuple):
    """`source` takes the call's inputs, and gives outputs like the `examples`."""

    module: OnnxModule
    source: Source
    examples: tuple[torch.Tensor, ...]


def export_onnx(network: nn.Module, args: Any, path: str | os.PathLike[str] | None = None, **options: Any) -> Model:
    """`torch.onnx.export` for a network that contains `OnnxModule`s, whose graphs are inlined with their values.

    The network is exported in evaluation mode, and left as it was.

    Args:
        network: any `torch.nn.Module`.
        args: example inputs: a tensor, or a tuple of the arguments.
        path: where to save the result as well.
        options: those of `torch.onnx.export`, such as `input_names`, `dynamic_axes` or `opset_version`.
            `dynamo`, which needs onnxscript, is on by default only beside `dynamic_shapes`.
    """
    if not isinstance(network, nn.Module):
        raise InputError(f"the network must be a torch.nn.Module, not {type(network).__name__}")
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    options.setdefault("dynamo", options.get("dynamic_shapes") is not None)
    if options["dynamo"]:
        options.setdefault("verbose", False)
    calls: list[_Call] = []
    is_dynamic = bool(options.get("dynamic_axes") or options.get("dynamic_shapes"))
    with _evaluating(network), tempfile.TemporaryDirectory() as folder:
        with _calling(network, partial(_record, calls, is_dynamic)), torch.no_grad():
            network(*args, **options.get("kwargs") or {})
        numbers = itertools.cycle(range(len(calls)))  # an exporter may run the network more than once
        with _calling(network, partial(_stand_in, calls, numbers, options["dynamo"])):
            torch.onnx.export(network, args, str(Path(folder, "network.onnx")), **options)
        exported = Source.load(Path(folder, "network.onnx"))
    model = Model(_inlined(exported, calls))
    if path is not None:
        model.save(path)
    return model


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def _calling(network: nn.Module, substitute: Callable[[OnnxModule, dict[str, Any]], Sequence[Any]]) -> Iterator[None]:
    """Inside, the network's modules hand their inputs by name to `substitute`.

    The class is changed, not the instances, so that a subclass's own `forward` is exported too.
    """
    # torch.export calls a module that is registered twice through a proxy, which shares its attributes.
    modules, original = {id(vars(module)): module for module in network.modules()}, vars(OnnxModule)["forward"]

    def forward(module: OnnxModule, /, *inputs: Any, **by_name: Any) -> Any:
        if id(vars(module)) not in modules:
            return original.__get__(module)(*inputs, **by_name)
        module = cast(OnnxModule, modules[id(vars(module))])
        if "labels" not in module.input_names and by_name.pop("labels", None) is not None:
            raise InputError("a module's loss is not exported; call it without labels")
        outputs = substitute(module, by_input_name(module.input_names, module._defaulted, inputs, by_name))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    OnnxModule.forward = forward  # type: ignore[assignment]
    try:
        yield
    finally:
        OnnxModule.forward = original  # type: ignore[method-assign]


def _record(calls: list[_Call], is_dynamic: bool, module: OnnxModule, inputs: dict[str, Any]) -> Sequence[Any]:
    if module._padding_mask is not None:
        warnings.warn("the exported graph computes the padded positions, where the module gives zeros", stacklevel=2)
    outputs = module._run((), dict(inputs), None)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    source = _standing_alone(module, list(inputs))
    shapes = [(source.inputs[name].shape, tuple(tensor.shape)) for name, tensor in inputs.items()]
    has_fixed_rows = all(declared and isinstance(declared[0], int) for declared, found in shapes if found)
    if any(contradict(*pair) for pair in shapes) or (is_dynamic and has_fixed_rows and shapes):
        source = with_dynamic_batch(source)
    calls.append(_Call(module, source, tuple(output.clone() for output in outputs)))
    return outputs


def _standing_alone(module: OnnxModule, names: list[str]) -> Source:
    """What the module computes from these inputs, in the type that it computes in."""
    source = module._source
    if module._is_converted():
        source = astype(source, float_type(module._cast_dtype), held=module._keys)
    mapped = {node.output[0]: node.input[0] for node in source.proto.graph.node if node.op_type == "ZipMap"}
    source = cut(source.updated(module._arrays()), names, [mapped.get(name, name) for name in module.output_names])
    source = in_evaluation_mode(source)
    given = {name: value for name, value in placeholders(source).items() if name in names}
    if not (filled := filled_in(source, given)):
        return source
    with building(source.opsets):
        graph = Graph(list(given.values()), list(filled.values()))
    filler = at_lowest_opset(write(graph, list(given), list(filled)).model, source.declared_opsets[""])
    for item, declared in zip(filler.graph.input, source.proto.graph.input, strict=False):
        item.CopyFrom(declared)
    return then(Source.load(filler), source, {name: name for name in (*given, *filled)})


def _stand_in(
    calls: list[_Call], numbers: Iterator[int], is_dynamo: bool, module: OnnxModule, inputs: dict[str, Any]
) -> Sequence[Any]:
    number = next(numbers, None)
    if number is None or calls[number].module is not module or calls[number].source.inputs.keys() != inputs.keys():
        raise InputError("the network calls other modules while it is exported than it does otherwise")
    types = calls[number].source.inputs
    tensors = [inputs[name] for name in types]
    if any(tensor.dtype != TORCH_DTYPES[type_.dtype] for tensor, type_ in zip(tensors, types.values(), strict=True)):
        tensors = [tensor.to(TORCH_DTYPES[type_.dtype]) for tensor, type_ in zip(tensors, types.values(), strict=True)]
    return (_for_dynamo if is_dynamo else _for_torchscript)(number, calls[number], tensors)


def _for_torchscript(number: int, call: _Call, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    shapes = _output_shapes(call, list(call.source.inputs.values()))

    class Placeholder(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
            outputs = tuple(example.clone() for example in call.examples)
            return outputs if len(outputs) > 1 else outputs[0]

        @staticmethod
        def symbolic(graph: Any, *inputs: Any) -> Any:
            made = graph.op(f"{_DOMAIN}::Call", *inputs, number_i=number, outputs=len(shapes))
            for value, example, shape in zip(made if len(shapes) > 1 else [made], call.examples, shapes, strict=True):
                sizes = [size if isinstance(size, int) else None for size in shape]
                value.setType(inputs[0].type().with_dtype(example.dtype).with_sizes(sizes))
            return made

    outputs = Placeholder.apply(*tensors)
    return outputs if len(shapes) > 1 else [outputs]


def _for_dynamo(number: int, call: _Call, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    symbols = {str(size): fresh_dim() for tensor in tensors for size in tensor.shape if not isinstance(size, int)}
    sizes = {symbols[str(size)]: size for tensor in tensors for size in tensor.shape if not isinstance(size, int)}
    types = [
        type_.with_shape(tuple(symbols.get(str(size), size) for size in tensor.shape))
        for tensor, type_ in zip(tensors, call.source.inputs.values(), strict=True)
    ]
    shapes = [
        [size if isinstance(size, int) else sizes.get(str(size)) for size in s] for s in _output_shapes(call, types)
    ]
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::Call",
        tensors,
        {"number": number},
        dtypes=[example.dtype for example in call.examples],
        shapes=[[1 if size is None else size for size in shape] for shape in shapes],
        version=1,
    )
    return [_sized(output, shape) for output, shape in zip(outputs, shapes, strict=True)]


def _sized(output: torch.Tensor, shape: list[Any]) -> torch.Tensor:
    """The sizes that are None are left to be read when the model runs."""
    if all(size is not None for size in shape):
        return output
    found = torch.onnx.ops.symbolic(f"{_DOMAIN}::Sizes", [output], dtype=torch.int64, shape=[len(shape)], version=1)
    for axis in [axis for axis, size in enumerate(shape) if size is None]:
        shape[axis] = found[axis].item()
        torch._check(shape[axis] >= 1)
    return torch.onnx.ops.symbolic(f"{_DOMAIN}::Sized", [output], dtype=output.dtype, shape=shape, version=1)


def _output_shapes(call: _Call, types: Sequence[Type]) -> list[tuple[Dim, ...]]:
    source = call.source
    tensors = trace(source, {name: placeholder(type_) for name, type_ in zip(source.inputs, types, strict=True)})
    pairs = zip((tensors[name].type.shape for name in source.output_names), call.examples, strict=True)
    return [tuple(fresh_dim() for _ in example.shape) if shape is None else shape for shape, example in pairs]


def _inlined(exported: Source, calls: list[_Call]) -> Source:
    draft = Draft(exported)
    draft.has_side_file = False  # torch writes one for any size
    nodes = [(scope, node) for scope, node in all_nodes(draft.proto) if node.domain == _DOMAIN]
    stand_ins = [(scope, node, calls[_number(node)]) for scope, node in nodes if node.op_type == "Call"]
    for _, node in nodes:
        if node.op_type in _HELPERS:
            node.op_type, node.domain = _HELPERS[node.op_type], ""
    shared: dict[int, dict[str, str]] = {}  # a module that is called twice has one set of weights
    for scope, node, call in stand_ins:
        for name, example in zip(node.output, call.examples, strict=False):
            # Raising the opset needs the types of the placeholders that are still there.
            remove(scope.value_info, [item for item in scope.value_info if item.name == name])
            dtype = next(number for number, type_ in TORCH_DTYPES.items() if type_ == example.dtype)
            scope.value_info.append(helper.make_tensor_value_info(name, dtype, [None] * example.ndim))
    for scope, node, call in stand_ins:
        stored = {tensor.name for tensor in call.source.proto.graph.initializer} & call.module._source.stored.keys()
        known = shared.setdefault(id(call.module), {})
        feeds = {name: known[name] for name in stored & known.keys()} | dict(
            zip(call.source.inputs, node.input, strict=True)
        )
        part, names = embed(draft, call.source, feeds, scope)
        known |= {name: names[name] for name in stored}
        for item, name in zip(part.graph.output, node.output, strict=False):
            if name:
                draft.add_node("Identity", [item.name], [name], scope)
        remove(scope.node, [node])
    remove(draft.proto.opset_import, [opset for opset in draft.proto.opset_import if opset.domain == _DOMAIN])
    results = [name for _, node, _ in stand_ins for name in node.output]
    draft.drop_unread([*results, *(tensor.name for tensor in draft.graph.initializer)])
    return settled(draft, *(call.source for call in calls), reshaped=results)


def _number(node: NodeProto) -> int:
    return next(attribute.i for attribute in node.attribute if attribute.name == "number")
