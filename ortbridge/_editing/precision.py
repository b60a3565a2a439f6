"""The same model in another float type."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from .._ir.attributes import schema_in
from .._ir.types import DOUBLE, FLOAT, FLOAT16, FLOATS, INT32, Type, dtype_name, numpy_dtype, onnx_dtype
from .._model.draft import Draft, Scope
from .._model.protos import domain_of, label, printable, scopes, subgraphs, tensors
from .._model.renaming import rename_graph
from .._model.source import Source
from .._model.stored import COEFFICIENT_OPERATORS
from .._model.weights import default_weights, running_statistics
from .._runtime.session import can_load
from ..errors import InputError, ModelError
from .float64 import in_float64
from .observing import NodeTypes, Observed, all_nodes
from .restating import Replacement, can_be_alone, has_kernel, replace_nodes, restated
from .settling import settled

_TYPE_ATTRIBUTES = {
    "Cast": "to",
    "DequantizeLinear": "output_dtype",
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), "output_datatype"),
    **dict.fromkeys(("Bernoulli", "EyeLike", "RandomNormal", "RandomUniform", "SequenceEmpty"), "dtype"),
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike"), "dtype"),
}
# Their float64 kernels load, and then refuse to run.
_RECURRENT = ("GRU", "LSTM", "RNN")
_TAKE_ANY_TYPE = ("Cast", "Shape", "Size")
# Masks and open bounds hold such numbers in place of infinity.
_AS_GOOD_AS_INFINITE = 1e9


def float_type(dtype: Any) -> int:
    """From a type of numpy's or torch's, its name, or ONNX's number."""
    with suppress(TypeError, ValueError):
        name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
        found = dtype if isinstance(dtype, int) else onnx_dtype(np.dtype(name))
        if dtype is not None and found in (FLOAT16, FLOAT, DOUBLE):
            return found
    raise InputError(f"the type must be float16, float32 or float64, not {dtype!r}")


def astype(source: Source, dtype: int, held: Collection[str] = ()) -> Source:
    """Stored tensors keep their names. A few keep their types too, so look each one's up in the result.

    `held` names the weights if the caller holds their values, as after `Source.release`. The result lacks them too.
    """
    if held:
        types: dict[str, Any] = {name: source.stored[name].type for name in held}
        zeros = {name: np.zeros(type_.shape, numpy_dtype(type_.dtype)) for name, type_ in types.items()}
        source = source.updated(zeros, copy=False)
    draft, weights = Draft(source), list(held) or [*default_weights(source), *running_statistics(source)]
    if dtype == FLOAT16 and weights and all(source.stored[name].type.dtype == dtype for name in weights):
        _convert_signature(draft, dtype)  # what such a file computes in float32, it does on purpose
    else:
        _Conversion(draft, dtype, weights).apply()
    result = settled(draft, source)
    result.release(held)
    return result


def widened(source: Source, dtype: int) -> Source:
    """With every float type changed and nothing else. Operators that insist on their old one leave it invalid."""
    draft = Draft(source)
    for scope in scopes(draft.proto):
        del scope.value_info[:]
        for item in (*scope.input, *scope.output) if isinstance(scope, GraphProto) else ():
            _set_element_type(item.type, dtype)
        for node in scope.node:
            _spell_out_zero(node)
            for attribute in node.attribute:
                if attribute.name in (*_TYPE_ATTRIBUTES.values(), "softmax_precision") and attribute.i in FLOATS:
                    attribute.i = dtype
    for tensor in (tensor for tensor in tensors(draft.proto) if tensor.data_type in FLOATS):
        draft.put(tensor, draft.read(tensor).astype(numpy_dtype(dtype)))
    return draft.finish()


def _spell_out_zero(node: NodeProto) -> None:
    if node.op_type == "ConstantOfShape" and not node.attribute:
        node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, np.float32))))


def _convert_signature(draft: Draft, dtype: int) -> None:
    graph = draft.graph
    stored, inputs = {tensor.name for tensor in graph.initializer}, {item.name for item in graph.input}
    items = [item for item in (*graph.input, *graph.output) if item.name not in stored]
    old = {i.name: i.type.tensor_type.elem_type for i in items if i.type.tensor_type.elem_type in FLOATS - {dtype}}
    inner = {name: draft.names.claim(f"{name}/{dtype_name(type_)}") for name, type_ in old.items()}
    outer = [item.name for item in items]
    rename_graph(graph, inner)
    for item, name in zip(items, outer, strict=True):
        item.name = name
        _set_element_type(item.type, dtype)
    for name, type_ in old.items():
        if name in inputs:
            draft.add_node("Cast", [name], [inner[name]], to=type_)
        else:
            draft.add_node("Cast", [inner[name]], [name], to=dtype)


class _Conversion:
    """First each node is given the types that it will read and write; then Casts go where these disagree."""

    def __init__(self, draft: Draft, dtype: int, weights: list[str]) -> None:
        self._draft, self._dtype = draft, dtype
        stored = draft.stored()
        self._weights = {stored[name].reads_as for name in weights}
        self._observed = Observed(draft)
        self._functions = {(function.domain, function.name) for function in draft.proto.functions}
        self._planned: dict[int, NodeTypes] = {}
        self._wanted: dict[str, set[int]] = defaultdict(set)
        self._replacements: list[Replacement] = []
        self._in_float32: list[NodeProto] = []

    def apply(self) -> None:
        draft = self._draft
        nodes = list(all_nodes(draft.proto))
        for scope, node in nodes:
            if (types := self._observed.at(node)) is not None:
                self._planned[id(node)] = self._plan(scope, node, types)
        self._keep_rescalings([node for _, node in nodes if id(node) in self._planned])
        if self._dtype == FLOAT16:
            self._keep_sizes_exact([node for _, node in nodes if id(node) in self._planned])
        for _, node in nodes:
            for name, type_ in zip(node.input, self._planned.get(id(node), NodeTypes([], [])).inputs, strict=False):
                if type_ is not None:
                    self._wanted[name].add(type_.dtype)
        for scope in (draft.graph, *draft.proto.functions):
            self._convert(scope, {})
        replace_nodes(draft, self._replacements)
        if self._dtype == DOUBLE and self._in_float32:
            kinds = ", ".join(sorted({node.op_type for node in self._in_float32}))
            message = f"ONNX Runtime has no float64 for {kinds}, so {len(self._in_float32)} node(s) compute in float32"
            warnings.warn(printable(f"{message}, such as {label(self._in_float32[0])!r}"), stacklevel=4)

    def _plan(self, scope: Scope, node: NodeProto, old: NodeTypes) -> NodeTypes:
        model = self._draft.proto
        wanted = self._retyped(node, old, self._dtype)
        is_call = (node.domain, node.op_type) in self._functions
        if node.op_type == "BitCast":
            return old
        if node.op_type in COEFFICIENT_OPERATORS:
            self._in_float32.append(node)
            return self._retyped(node, old, FLOAT)
        if is_call or node.op_type in ("Cast", "Constant", "ConstantOfShape") or not can_be_alone(node, old):
            return wanted
        if wanted == old or any(type_ and type_.containers for type_ in wanted.inputs):
            results = {type_.dtype for type_ in wanted.outputs if type_ and not type_.containers}
            if FLOAT in results and self._dtype not in results:
                self._in_float32.append(node)
            return wanted
        if not (self._dtype == DOUBLE and node.op_type in _RECURRENT):
            if has_kernel(_with_output_type(node, wanted), wanted, model):
                return wanted
            # The attributes of scikit-learn's operators would become stored tensors, and look like weights.
            has_formula = self._dtype == DOUBLE and node.domain != "ai.onnx.ml"
            with suppress(NotImplementedError, ModelError):
                if has_formula and can_load(formula := restated(node, wanted, model, change=in_float64)):
                    self._replacements.append(Replacement(scope, node, formula))
                    return wanted
        self._in_float32.append(node)
        single = self._retyped(node, old, FLOAT)
        return single if has_kernel(_with_output_type(node, single), single, model) else old

    def _retyped(self, node: NodeProto, old: NodeTypes, dtype: int) -> NodeTypes:
        """With `dtype` for each float, or float32 where the operator's definition does not allow that."""
        schema = schema_in(node.op_type, domain_of(node), self._observed.source.declared_opsets.get(domain_of(node), 0))

        def choose(type_: Type | None, formals: Any, index: int) -> Type | None:
            if type_ is None or type_.dtype not in FLOATS or any(kind.startswith("map") for kind in type_.containers):
                return type_
            allowed = None
            if schema and formals:  # onnx 1.20 cannot hand out a formal parameter's own `types`
                name = formals[min(index, len(formals) - 1)].type_str
                constraints = {c.type_param_str: c.allowed_type_strs for c in schema.onnx.type_constraints}
                allowed = " ".join(constraints.get(name, [name]))
            choices = (
                c for c in (dtype, FLOAT) if allowed is None or f"({TensorProto.DataType.Name(c).lower()})" in allowed
            )
            return type_._replace(dtype=next(choices, type_.dtype))

        return NodeTypes(
            [choose(type_, schema and schema.onnx.inputs, index) for index, type_ in enumerate(old.inputs)],
            [choose(type_, schema and schema.onnx.outputs, index) for index, type_ in enumerate(old.outputs)],
        )

    def _keep_rescalings(self, nodes: list[NodeProto]) -> None:
        """Sums of quantised products are too large for float16, and their scales too small.

        The runtime also fuses these nodes into one that has no float64.
        """
        writers = {name: node for node in nodes for name in node.output}

        def made_by(name: str, *op_types: str) -> list[NodeProto]:
            return [writers[name]] if name in writers and writers[name].op_type in op_types else []

        def is_integer_sum(name: str) -> bool:
            terms = [name, *(term for add in made_by(name, "Add") for term in add.input)]
            return any(made_by(term, "MatMulInteger", "ConvInteger") for term in terms)

        for node in nodes:
            steps = [step for name in node.input for step in made_by(name, "Cast", "Mul")]
            if node.op_type == "Mul" and any(s.op_type == "Cast" and is_integer_sum(s.input[0]) for s in steps):
                kept = [node, *steps]
            else:
                source = self._planned[id(node)].inputs[0] if node.op_type == "DequantizeLinear" else None
                kept = [node] if source and source.dtype == INT32 and self._dtype == FLOAT16 else []
            for step in kept:
                self._planned[id(step)] = self._retyped(step, self._planned[id(step)], FLOAT)

    def _keep_sizes_exact(self, nodes: list[NodeProto]) -> None:
        """Exporters compute sizes and scales in floats, and float16 cannot even count to 2,049."""
        data = self._weights | {item.name for item in self._draft.graph.input}
        results = {getattr(item, "name", item) for scope in scopes(self._draft.proto) for item in scope.output}
        readers = defaultdict(list)
        for node in nodes:
            pairs = list(zip(node.input, self._planned[id(node)].inputs, strict=True))
            if node.op_type not in ("Shape", "Size") and any(n in data and t and t.dtype in FLOATS for n, t in pairs):
                data.update(node.output)
            for index, name in enumerate(node.input):
                readers[name].append((node, index))

        def needs_exactness(reader: NodeProto, index: int) -> bool:
            inputs, outputs = self._planned[id(reader)]
            read, result = inputs[index], outputs[0]
            is_rounded = reader.op_type == "Cast" and result is not None and "int" in dtype_name(result.dtype)
            return is_rounded or (read is not None and read.dtype != FLOAT16)

        for node in reversed(nodes):
            floats = [
                n for n, t in zip(node.output, self._planned[id(node)].outputs, strict=True) if t and t.dtype in FLOATS
            ]
            uses = [use for name in floats for use in readers[name]]
            is_plain = not subgraphs(node) and (node.domain, node.op_type) not in self._functions
            is_size = is_plain and data.isdisjoint(floats) and results.isdisjoint(floats)
            if is_size and uses and all(needs_exactness(*use) for use in uses):
                self._planned[id(node)] = self._observed.at(node) or self._planned[id(node)]

    def _convert(self, scope: Scope, outer: dict[str, dict[int, str]]) -> None:
        """`versions` holds each float tensor's names by type; the first is the one that it was computed in."""
        versions = {name: dict(known) for name, known in outer.items()}
        results = {getattr(item, "name", item) for item in scope.output}
        if isinstance(scope, GraphProto):
            for item in (*scope.input, *scope.output):
                _set_element_type(item.type, self._dtype)
            versions.update(
                {i.name: {self._dtype: i.name} for i in scope.input if i.type.tensor_type.elem_type in FLOATS}
            )
            for tensor in (*scope.initializer, *(sparse.values for sparse in scope.sparse_initializer)):
                if tensor.data_type in FLOATS:
                    self._convert_stored(tensor, tensor.name, tensor.name in results)
                    versions[tensor.name] = {tensor.data_type: tensor.name}
        else:
            versions.update({name: {self._dtype: name} for name in scope.input})
        for node in list(scope.node):
            for graph in subgraphs(node):
                self._convert(graph, versions)
            inputs, outputs = self._planned.get(id(node), NodeTypes([], []))
            for index, type_ in enumerate(inputs):
                if type_ is not None and type_.dtype in FLOATS and (known := versions.get(node.input[index])):
                    takes_any = node.op_type in _TAKE_ANY_TYPE or type_.containers
                    node.input[index] = self._version(scope, known, next(iter(known)) if takes_any else type_.dtype)
            if node.op_type == "Constant" and not domain_of(node):
                outputs = [self._convert_constant(node, node.output[0] in results)]
            else:
                self._convert_attributes(node, outputs)
            for index, type_ in enumerate(outputs):
                if type_ is not None and type_.dtype in FLOATS and not type_.containers:
                    name = node.output[index]
                    # Coefficients are named after their node's output, so that one stays as it is.
                    is_named = scope is self._draft.graph and node.op_type in COEFFICIENT_OPERATORS and not index
                    if name in results and type_.dtype != self._dtype and not is_named:
                        node.output[index] = self._draft.names.claim(f"{name}/{dtype_name(type_.dtype)}")
                        self._draft.add_node("Cast", [node.output[index]], [name], scope, to=self._dtype)
                    versions[name] = {type_.dtype: node.output[index]}
        for item in scope.value_info:
            _set_element_type(
                item.type,
                next((t for t, name in versions.get(item.name, {}).items() if name == item.name), self._dtype),
            )

    def _version(self, scope: Scope, known: dict[int, str], dtype: int) -> str:
        if dtype not in known:
            original = next(iter(known.values()))
            known[dtype] = self._draft.names.claim(f"{original}/{dtype_name(dtype)}")
            self._draft.add_node("Cast", [original], [known[dtype]], scope, to=dtype)
        return known[dtype]

    def _convert_constant(self, node: NodeProto, is_result: bool) -> Type | None:
        (attribute,) = node.attribute
        if attribute.ref_attr_name:
            return self._planned[id(node)].outputs[0] if id(node) in self._planned else None
        if attribute.name in ("value_float", "value_floats") and self._dtype != FLOAT:
            array = np.array(helper.get_attribute_value(attribute), np.float32)
            attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
        tensor = attribute.sparse_tensor.values if attribute.name == "sparse_value" else attribute.t
        if tensor.data_type not in FLOATS:
            return None
        self._convert_stored(tensor, node.output[0], is_result)
        return Type(tensor.data_type)

    def _convert_stored(self, tensor: TensorProto, name: str, is_result: bool) -> None:
        old, wanted = tensor.data_type, self._wanted[name]
        would_lose = numpy_dtype(self._dtype).itemsize < numpy_dtype(old).itemsize
        stays = old in wanted and (would_lose or wanted == {old})
        if old != self._dtype and (is_result or name in self._weights or not stays):
            self._draft.put(tensor, _cast(self._draft.read(tensor), self._dtype, name, name in self._weights))

    def _convert_attributes(self, node: NodeProto, outputs: list[Type | None]) -> None:
        if not outputs:  # the node never runs, and only has to stay valid
            is_float = any(a.name == _TYPE_ATTRIBUTES.get(node.op_type) and a.i in FLOATS for a in node.attribute)
            outputs = [Type(self._dtype) if is_float else None]
        dtype = outputs[0].dtype if outputs[0] is not None and outputs[0].dtype in FLOATS else self._dtype
        _set_output_type(node, outputs[0])
        if dtype != FLOAT:
            _spell_out_zero(node)
        for attribute in node.attribute:
            if attribute.t.data_type in FLOATS - {dtype}:
                if node.op_type == "ConstantOfShape" or (node.domain, node.op_type) in self._functions:
                    self._draft.put(attribute.t, _cast(self._draft.read(attribute.t), dtype, label(node), False))
            elif attribute.type == AttributeProto.TYPE_PROTO:
                _set_element_type(attribute.tp, dtype)
            elif attribute.name == "softmax_precision" and dtype == DOUBLE:
                attribute.i = dtype


def _with_output_type(node: NodeProto, types: NodeTypes) -> NodeProto:
    copy = NodeProto.FromString(node.SerializeToString())
    _set_output_type(copy, types.outputs[0])
    return copy


def _set_output_type(node: NodeProto, type_: Type | None) -> None:
    name = _TYPE_ATTRIBUTES.get(node.op_type)
    if name is not None and type_ is not None and type_.dtype in FLOATS:
        if found := [attribute for attribute in node.attribute if attribute.name == name]:
            if not found[0].ref_attr_name:
                found[0].i = type_.dtype
        elif type_.dtype != FLOAT and node.op_type != "DequantizeLinear":
            node.attribute.append(helper.make_attribute(name, type_.dtype))


def _set_element_type(proto: TypeProto, dtype: int) -> None:
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, kind).elem_type
    if proto.tensor_type.elem_type in FLOATS:
        proto.tensor_type.elem_type = dtype


def _cast(array: np.ndarray, dtype: int, name: str, is_weight: bool) -> np.ndarray:
    """Outside weights, a number that stands for infinity becomes the largest one, and an epsilon stays above 0."""
    with np.errstate(over="ignore"):
        cast = array.astype(numpy_dtype(dtype))
    if cast.itemsize > array.itemsize:
        return cast
    limits, overflows = np.finfo(cast.dtype), np.isinf(cast) & np.isfinite(array)
    if overflows.any():
        smallest = float(np.abs(array[overflows]).min())
        if is_weight or smallest < _AS_GOOD_AS_INFINITE:
            raise ModelError(
                printable(f"the tensor {name!r} holds {smallest:.3g}, which is too large for {cast.dtype}")
            )
        cast = np.where(overflows, np.copysign(limits.max, cast), cast)
    if not is_weight and array.size == 1 and array != 0 and cast == 0:
        cast = np.copysign(limits.smallest_subnormal, cast)
    return np.asarray(cast)
