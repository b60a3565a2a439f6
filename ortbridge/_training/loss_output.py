"""`add_loss_output`: a copy of a model that ends in its loss."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

from onnx import ModelProto, helper

from .._graph.builder import op
from .._graph.dims import forget_symbols, fresh_dim
from .._graph.ir import Value, building, placeholder
from .._graph.protos import names_in, unknown_name
from .._graph.reading import Model
from .._graph.renaming import onnx_rename_names
from .._graph.rewriting import alias
from .._graph.source import Source
from .._graph.stored import COEFFICIENT_OPERATORS, catalogue
from .._graph.tensors import cast_like
from .._graph.types import Type, type_to_proto
from .._graph.weights import select_weights
from .._graph.writing import Names
from ..errors import InputError, ModelError
from .classification import Scores, declared_classes, find_scores, labelling
from .losses import ElasticLearningPenalty, GraphLoss, NegLogLearningLoss, resolve_loss
from .objectives import Probe, default_output, float_tensor
from .parameters import MIRRORED_KEY, mirrored_weights
from .settings import choice
from .splicing import open_linear_nodes, prune, splice
from .targets import Head


def add_loss_output(
    model: Model,
    score_name: Any = "squared_error",
    loss_name: str = "loss",
    label_name: str = "label",
    weight_name: str | None = None,
    penalty: Mapping[str, Mapping[str, float]] | None = None,
    output_index: int | str | None = None,
    **kwargs: Any,
) -> ModelProto:
    """A copy of the model with a label input, whose outputs are the loss and the prediction.

    The loss is Σ weight·loss over the rows, plus the penalty. The metadata records its parts for
    `OrtGradientOptimizer`. An inner tensor or output that has one of the new names gets a number, as in
    `label2`; where an input or a weight has it, the new name gets the number.

    Args:
        model: a `ModelProto`, its bytes or its path.
        score_name: `"squared_error"` or `"l2"` (Σd²), `"half_squared_error"`, `"absolute_error"` or `"l1"`,
            `"elastic"`, `"huber"`, `"log"`, or a loss object. For `"log"` the label holds int64 class numbers.
        loss_name: the name of the loss output.
        label_name: the name of the label input.
        weight_name: if given, the name of an input with one weight for each row.
        penalty: `{weight name or pattern: {"l1": a, "l2": b}}` adds a·Σ|w| + b·Σw².
        output_index: the position or name of the prediction; by default the one float output.
        **kwargs: options of the named loss: `l1_weight` and `l2_weight`, `delta`, `from_logits`.
    """
    loss = resolve_loss(score_name, **kwargs)
    if isinstance(loss, GraphLoss):
        raise InputError("give a loss graph to OrtGradientForwardBackwardOptimizer, as learning_loss")
    source = Source.load(model)
    output = _chosen_output(source, output_index)
    classes, mirrored = declared_classes(source, output), mirrored_weights(source)
    penalties = _penalties(source, penalty)
    # Done first, because opening a linear node frees names such as "label".
    prediction, proto = _bare_model(source, output, penalties)
    new_names = _free_names(proto, [loss_name, label_name, *([] if weight_name is None else [weight_name])])
    loss_name, label_name = new_names[:2]
    weight_name = None if weight_name is None else new_names[2]
    proto, prediction = _make_room(proto, new_names, prediction)
    bare = Source.load(proto)
    probe = Probe(bare, list(penalties))
    free = Names([*names_in(proto), *new_names])
    inputs: dict[str, Value] = {}

    def tensor(name: str) -> Value:
        type_ = probe.tensors[name].type
        if type_.shape is None:
            raise ModelError(f"the rank of {name!r} cannot be read from the model")
        return inputs.setdefault(name, placeholder(type_.with_shape((fresh_dim(), *type_.shape[1:]))))

    parts: dict[str, Value] = {}
    predicted = float_tensor(probe.tensors, prediction)
    with building({"": 20}):
        if isinstance(loss, NegLogLearningLoss):
            from_logits = choice("from_logits", loss.from_logits, (None, True, False))
            scores = find_scores(bare, probe.tensors, prediction, from_logits, labelling(source, output))
            name, scores = _named(scores, probe, prediction)
            head = probe.classifier_head(label_name, scores.logits(), classes)
            logits = scores._replace(value=tensor(name)).logits()
            label = inputs[label_name] = placeholder(head.type.with_shape(forget_symbols(head.type.shape)))
            rows, parts["probabilities"] = logits.cross_entropy(label), logits.probabilities()
        else:
            type_ = Type(predicted.dtype, probe.batch_shape(predicted.type.shape))
            head = (
                Head(label_name, type_)
                if classes is None
                else Head(label_name, type_, "classes", len(classes), classes)
            )
            values = tensor(prediction)
            label = inputs[label_name] = placeholder(type_)
            rows = loss._rows(values, label)
        parts["row_losses"] = rows = alias(rows)
        if weight_name is not None:
            weights = inputs[weight_name] = placeholder(Type(rows.dtype, rows.shape))
            rows = rows * weights
        total = op.ReduceSum(rows, keepdims=0)
        if penalties:
            inputs |= {name: placeholder(bare.stored[name].type) for name in penalties}
            terms = [own._of(_free_part(inputs[name], name in mirrored)) for name, own in penalties.items()]
            parts["penalty"] = alias(reduce(op.Add, [cast_like(term, total) for term in terms]))
            total = total + parts["penalty"]
        record = {key: free.claim(f"{loss_name}/{key}") for key in parts}
        splice(proto, inputs, {loss_name: total} | {record[key]: value for key, value in parts.items()})
    _declare(proto, {name: inputs[name].type for name in new_names[1:]}, loss_name, total.type)
    record |= {"loss": loss_name, "label": label_name, "prediction": prediction}
    record |= {} if weight_name is None else {"weight": weight_name}
    _record(proto, record, head, [name for name in mirrored if name in bare.stored])
    return proto


def _chosen_output(source: Source, index: int | str | None) -> str:
    names = source.output_names
    if index is None:
        return default_output(source, "one with output_index")
    if isinstance(index, str):
        if index not in names:
            raise ModelError(unknown_name("output", index, names))
        return index
    if not isinstance(index, int) or not -len(names) <= index < len(names):
        raise InputError(f"output_index must be the name or position of one of {names}, not {index!r}")
    return names[index]


def _penalties(source: Source, penalty: Any) -> dict[str, ElasticLearningPenalty]:
    form = 'penalty must look like {weight name: {"l1": a, "l2": b}}'
    if not isinstance(penalty, Mapping | None):
        raise InputError(f"{form}, not {penalty!r}")
    found: dict[str, ElasticLearningPenalty] = {}
    for pattern, strengths in (penalty or {}).items():
        if not isinstance(strengths, Mapping) or not set(strengths) <= {"l1", "l2"}:
            raise InputError(f"{form}, but {pattern!r} has {strengths!r}")
        found |= dict.fromkeys(select_weights(source, pattern), ElasticLearningPenalty(**strengths))
    return found


def _bare_model(source: Source, output: str, penalised: Mapping[str, Any]) -> tuple[str, ModelProto]:
    """A copy whose one output is the prediction, as a tensor, and in which the loss can reach what it needs."""
    proto = source.with_values({})
    graph = proto.graph
    declared = next(item for item in graph.output if item.name == output).SerializeToString()
    del graph.output[:]
    if zipmap := next((node for node in graph.node if node.op_type == "ZipMap" and output in node.output), None):
        graph.output.append(helper.make_tensor_value_info(zipmap.input[0], 1, [None, None]))
    else:
        graph.output.add().ParseFromString(declared)
    prune(proto, [graph.output[0].name, *penalised])
    classifiers = {node.output[0] for node in graph.node if node.op_type == "LinearClassifier"}
    open_linear_nodes(proto, classifiers | {name.rpartition(".")[0] for name in penalised})
    reachable = {tensor.name for tensor in graph.initializer} | {name for node in graph.node for name in node.output}
    if hidden := [name for name in penalised if name not in reachable]:
        raise ModelError(
            f"the weight {hidden[0]!r} is not a tensor of the main graph, so no node can read it for a penalty; "
            "use OrtGradientForwardBackwardOptimizer's learning_penalty"
        )
    return graph.output[0].name, proto


def _free_names(proto: ModelProto, wanted: list[str]) -> list[str]:
    """The wanted names, except where the model's inputs or weights depend on them."""
    if len(set(wanted)) < len(wanted) or not all(isinstance(name, str) and name for name in wanted):
        raise InputError(f"loss_name, label_name and weight_name must be different names, not {wanted}")
    kept = {item.name for item in proto.graph.input} | set(catalogue(proto))
    kept |= {node.output[0] for node in proto.graph.node if node.op_type in COEFFICIENT_OPERATORS}
    free = Names([*names_in(proto), *wanted])
    return [free.claim(name) if name in kept else name for name in wanted]


def _make_room(proto: ModelProto, new_names: list[str], prediction: str) -> tuple[ModelProto, str]:
    taken = names_in(proto)
    free = Names([*taken, *new_names])
    renamed = {name: free.claim(name) for name in new_names if name in taken}
    return (onnx_rename_names(proto, renamed) if renamed else proto), renamed.get(prediction, prediction)


def _named(scores: Scores, probe: Probe, prediction: str) -> tuple[str, Scores]:
    """The scores' name in the model. Logits inside a function have none, so the probabilities must serve."""
    names = {value: name for name, value in reversed(probe.tensors.items())}
    if scores.value in names:
        return names[scores.value], scores
    probabilities = probe.tensors[prediction]
    if scores.link == "sigmoid" and scores.logits().width > 1:
        raise ModelError(f"the logits behind {prediction!r} are hidden in a function; inline it with onnx.inliner")
    return prediction, Scores(probabilities, "identity")


def _free_part(weight: Value, is_mirrored: bool) -> Value:
    half = int(weight.shape[0]) // 2 if is_mirrored else 0
    return op.Gather(weight, list(range(half, 2 * half))) if is_mirrored else weight


def _declare(proto: ModelProto, inputs: Mapping[str, Type], loss_name: str, loss_type: Type) -> None:
    for name, type_ in inputs.items():
        proto.graph.input.add(name=name, type=type_to_proto(type_, symbols=False))
    proto.graph.output.insert(0, helper.make_value_info(loss_name, type_to_proto(loss_type)))


def _record(proto: ModelProto, tensors: Mapping[str, str], head: Head, mirrored: list[str]) -> None:
    entries = {entry.key: entry.value for entry in proto.metadata_props if not entry.key.startswith("ortbridge.")}
    entries |= {f"ortbridge.{key}": name for key, name in tensors.items()}
    entries |= {f"{MIRRORED_KEY}.{position}": name for position, name in enumerate(mirrored)}
    if head.kind != "values":
        classes = None if head.declared_classes is None else head.declared_classes.tolist()
        entries["ortbridge.task"] = json.dumps({"kind": head.kind, "class_count": head.class_count, "classes": classes})
    helper.set_model_props(proto, entries)
