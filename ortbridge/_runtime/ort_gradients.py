"""Gradients from onnxruntime-training's graph builder, behind the interface of our own sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx import ModelProto

from .._ir.builder import emit, op
from .._ir.dims import is_static
from .._ir.graph import Node, Value, context, ordered_nodes, placeholder
from .._ir.rewriting import assume_shape, extract, replay, rewrite
from .._ir.tensors import along, zeros_like
from .._ir.types import type_from_proto
from .._ir.writing import write
from .._model.protos import label, printable
from .._model.source import Source
from .._tracing.tracer import Intercept, trace
from ..errors import InputError, ProviderError, UnsupportedOperatorError
from .installation import conflict_note, reinstall_advice
from .native import bindings

_Gradients = Sequence[Value | None]


def require_gradient_builder() -> None:
    if not hasattr(bindings, "OrtModuleGraphBuilder"):
        raise ProviderError(
            'gradients="onnxruntime" needs onnxruntime-training in place of onnxruntime: '
            f"{reinstall_advice('onnxruntime-training-cpu==1.19.2')}.{conflict_note()}"
        )


def vjp(
    of: Sequence[Value], wrt: Sequence[Value], *, also: Sequence[Value] = ()
) -> tuple[list[Value], Callable[[_Gradients], list[Value | None]]]:
    """See the sweep's `vjp`. All shapes must be static: the builder assumes that symbols never broadcast."""
    require_gradient_builder()
    operands = [value for node in ordered_nodes(of, stop=set(wrt)) for value in node.operands]
    leaves = list(dict.fromkeys([*wrt, *(v for v in (*operands, *of) if v.node is None and v.data is None)]))
    if not all(is_static(value.type.shape) for value in leaves):
        raise InputError('gradients="onnxruntime" needs the shapes of all inputs')
    names, results = [f"x:{i}" for i in range(len(leaves))], [f"y:{i}" for i in range(len(of))]
    forward = write(rewrite(extract(leaves, of), _as_the_builder_expects), names, results).model
    joint, seed_names, gradient_names = _build(forward, names[: len(wrt)], [leaf.shape for leaf in leaves])

    seeds = {name: placeholder(of[index].type) for index, name in seed_names.items()}
    source = Source.load(joint)
    source.opsets.update(context().opsets)
    tensors = trace(source, dict(zip(names, leaves, strict=True)) | seeds, intercept=_pool_gradients(joint))
    outputs = [_typed_like(tensors[name], value) for name, value in zip(results, of, strict=True)]
    gradients = [tensors.get(gradient_names.get(name, "")) for name in names[: len(wrt)]]
    forward_values = {value for node in ordered_nodes(outputs) for value in node.outputs}

    def pull_back(arriving: _Gradients) -> list[Value | None]:
        mapping = {
            seeds[name]: zeros_like(outputs[index]) if (g := arriving[index]) is None else g
            for index, name in seed_names.items()
        }
        replay(ordered_nodes([g for g in gradients if g is not None], stop=forward_values | set(leaves)), mapping)
        return [None if g is None else _typed_like(mapping.get(g, g), x) for g, x in zip(gradients, wrt, strict=True)]

    restated = dict(zip(of, outputs, strict=True))
    return [restated.get(value, value) for value in (*of, *also)], pull_back


def _as_the_builder_expects(node: Node) -> Sequence[Value] | None:
    if node.kind == "LayerNormalization":
        return emit(node.op_type, node.inputs, node.attrs, outputs=3)
    if node.kind == "BatchNormalization":  # the builder would put it in training mode
        x, scale, bias, mean, var = node.inputs
        gain = scale / op.Sqrt(var + node.attrs.get("epsilon", 1e-5))
        return [x * along(gain, 1, x.rank) + along(bias - mean * gain, 1, x.rank)]
    if node.kind == "Gelu":
        name = "FastGelu" if node.attrs.get("approximate") == "tanh" else "Gelu"
        return emit(name, node.inputs, {}, domain="com.microsoft", types=[node.outputs[0].type])
    return None


def _pool_gradients(joint: ModelProto) -> Intercept:
    """These kernels take their output shape from the graph, so the builder's declaration must survive."""
    declared = {item.name: item.type for item in (*joint.graph.value_info, *joint.graph.output)}
    types = {
        label(node): type_from_proto(declared[node.output[0]])
        for node in joint.graph.node
        if node.op_type.endswith("PoolGrad")
    }

    def intercept(op_type: str, inputs: list[Any], attrs: dict[str, Any], is_nested: bool) -> Sequence[Value] | None:
        origin = context().origin
        return emit(op_type, inputs, attrs, types=[types[origin.node]]) if origin and origin.node in types else None

    return intercept


def _typed_like(value: Value, peer: Value) -> Value:
    """ONNX cannot infer through the builder's own operators."""
    if value.dtype == peer.dtype:
        return assume_shape(value, peer.type.shape)
    return Node("Identity", [value], {}, [peer.type]).outputs[0]


def _build(forward: ModelProto, wrt: list[str], shapes: list[Any]) -> tuple[ModelProto, dict[int, str], dict[str, str]]:
    """The joint model, its gradient inputs by output position, and its gradient outputs by input name."""
    configuration = bindings.OrtModuleGraphBuilderConfiguration()
    configuration.input_names_require_grad = wrt
    configuration.build_gradient_graph = True
    configuration.loglevel = bindings.Severity.FATAL
    builder = bindings.OrtModuleGraphBuilder()
    try:
        builder.initialize(forward.SerializeToString(), configuration)
        builder.build(bindings.TrainingGraphTransformerConfiguration(), [list(shape) for shape in shapes])
    except Exception as error:
        raise UnsupportedOperatorError(
            f'onnxruntime-training cannot differentiate this model: {printable(str(error))} Try gradients="ortbridge".'
        ) from error
    joint = ModelProto.FromString(builder.get_gradient_model())
    # The builder pauses at a YieldOp, which hands out the outputs and receives their gradients.
    (pause,) = (node for node in joint.graph.node if node.op_type == "YieldOp")
    fixed = next((list(a.ints) for a in pause.attribute if a.name == "non_differentiable_outputs"), [])
    seeds = dict(zip((i for i in range(len(pause.input)) if i not in fixed), pause.output, strict=True))
    for position, name in seeds.items():
        joint.graph.input.add(name=name, type=forward.graph.output[position].type)
    joint.graph.node.remove(pause)
    return joint, seeds, dict(builder.get_graph_info().user_input_grad_names)
