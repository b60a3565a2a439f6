"""`add_loss_output`: a copy of a model that ends in its loss."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

from onnx import ModelProto, helper

from ..._ir import traits
from ..._ir.builder import op
from ..._ir.graph import Value, building, ordered_nodes, placeholder, values_read
from ..._ir.rewriting import alias
from ..._ir.tensors import cast_like
from ..._ir.types import Type, type_to_proto
from ..._ir.writing import Names
from ..._model.draft import Draft
from ..._model.protos import names_in, unknown_name
from ..._model.reading import ModelLike
from ..._model.renaming import rename_model
from ..._model.source import Source
from ..._model.stored import COEFFICIENT_OPERATORS
from ..._model.weights import select_weights
from ...errors import InputError, ModelError
from ..step.parameters import MIRRORED_KEY, mirrored_weights
from .base import CLASS_OUTPUTS
from .classification import declared_classes, labelling
from .losses import ElasticLearningPenalty, GraphLoss, NegLogLearningLoss, resolve_loss
from .reading import Reading, default_output, float_tensor
from .rows import Probe
from .splicing import open_linear_nodes, splice
from .targets import Head

_MOVES = traits.VIEWS | {"Shape", "Transpose"}


def add_loss_output(
    model: ModelLike,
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
            `"elastic"`, `"huber"`, `"log"`, `"next_token"`, or a loss object. For the last two names the label
            holds int64 class numbers. The label has the rows on its first axis.
        loss_name: the name of the loss output.
        label_name: the name of the label input.
        weight_name: if given, the name of an input with one weight for each row.
        penalty: `{weight name or pattern: {"l1": a, "l2": b}}` adds a·Σ|w| + b·Σw².
        output_index: the position or name of the prediction; by default the one float output.
        **kwargs: options of the named loss: `l1_weight` and `l2_weight`, `delta`, or those of
            `NegLogLearningLoss`.
    """
    loss = resolve_loss(score_name, **kwargs)
    if isinstance(loss, GraphLoss):
        raise InputError("give a loss graph to OrtGradientForwardBackwardOptimizer, as learning_loss")
    source = Source.load(model)
    output = _chosen_output(source, output_index, isinstance(loss, NegLogLearningLoss))
    classes, mirrored = declared_classes(source, output), mirrored_weights(source)
    penalties = _penalties(source, penalty)
    # Done first, because opening a linear node frees names such as "label".
    draft = _bare_model(source, output, penalties)
    new_names = _claim_names(draft, [loss_name, label_name, *([] if weight_name is None else [weight_name])])
    loss_name, label_name = new_names[:2]
    weight_name = None if weight_name is None else new_names[2]
    bare = draft.finish()
    (prediction,) = bare.output_names
    with building({"": 20}):
        probe = Probe(
            bare, bare.inputs, lambda tensors: [float_tensor(tensors, prediction)], bare.inputs, may_group=False
        )
        log = loss if isinstance(loss, NegLogLearningLoss) else None
        reading = Reading.of(bare, probe, prediction, log, labelling(source, output))
        tensors, batch = probe.general
        names = {value: name for name, value in reversed(tensors.items()) if value.data is None}
        if log is not None:
            reading = _on_named_tensors(reading, probe, names)
            head = reading.classifier_head(label_name, source, output)
        elif (type_ := reading.row_type).shape is None:
            raise ModelError(f"the rank of {prediction!r} cannot be read from the model")
        else:
            head = Head(label_name, type_, *(() if classes is None else ("classes", len(classes), classes)))
        label = placeholder(head.type)
        inputs: dict[str, Value] = {label_name: label}
        parts: dict[str, Value] = {}
        if log is None:
            rows = loss._rows(reading.values(tensors, batch), label)
        else:
            logits = reading.logits(tensors, batch)
            rows, counts = log._formula()(logits, label)
            parts = {kind: alias(make(logits)) for kind, make in CLASS_OUTPUTS.items()}
            parts |= {} if counts is None else {"row_counts": alias(counts)}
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
        record = {key: draft.names.claim(f"{loss_name}/{key}") for key in parts}
        outputs = {loss_name: total} | {record[key]: value for key, value in parts.items()}
        read = values_read(outputs.values(), stop=names)
        splice(draft, inputs | {name: value for value, name in names.items() if value in read}, outputs)
    proto = draft.finish().to_proto()
    _declare(proto, {name: inputs[name].type for name in new_names[1:]}, loss_name, total.type)
    record |= {"loss": loss_name, "label": label_name, "prediction": prediction}
    record |= {} if weight_name is None else {"weight": weight_name}
    _record(proto, record, head, [name for name in mirrored if name in bare.stored])
    return proto


def _chosen_output(source: Source, index: int | str | None, classifies: bool) -> str:
    names = source.output_names
    if index is None:
        return default_output(source, "one with output_index", classifies)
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


def _bare_model(source: Source, output: str, penalised: Mapping[str, Any]) -> Draft:
    """A copy whose one output is the prediction, as a tensor, and in which the loss can reach what it needs."""
    draft = Draft(source)
    graph = draft.graph
    declared = next(item for item in source.proto.graph.output if item.name == output)
    if zipmap := next((node for node in graph.node if node.op_type == "ZipMap" and output in node.output), None):
        declared = helper.make_tensor_value_info(zipmap.input[0], 1, [None, None])
    del graph.output[:]
    graph.output.extend([declared, *map(helper.make_empty_tensor_value_info, penalised)])
    draft.drop_unread(name for node in graph.node for name in node.output if name)
    del graph.output[1:]
    draft.names = Names(names_in(draft.proto))  # the coefficients' names are about to become those of tensors
    classifiers = {node.output[0] for node in graph.node if node.op_type == "LinearClassifier"}
    open_linear_nodes(draft, classifiers | {name.rpartition(".")[0] for name in penalised})
    reachable = {tensor.name for tensor in graph.initializer} | {name for node in graph.node for name in node.output}
    if hidden := [name for name in penalised if name not in reachable]:
        raise ModelError(
            f"the weight {hidden[0]!r} is not a tensor of the main graph, so no node can read it for a penalty; "
            "use OrtGradientForwardBackwardOptimizer's learning_penalty"
        )
    return draft


def _claim_names(draft: Draft, wanted: list[str]) -> list[str]:
    """The wanted names, except where the model's inputs or weights depend on them. Other tensors give way."""
    if len(set(wanted)) < len(wanted) or not all(isinstance(name, str) and name for name in wanted):
        raise InputError(f"loss_name, label_name and weight_name must be different names, not {wanted}")
    kept = {item.name for item in draft.graph.input} | set(draft.stored())
    kept |= {node.output[0] for node in draft.graph.node if node.op_type in COEFFICIENT_OPERATORS}
    taken = names_in(draft.proto)
    draft.names = Names([*taken, *wanted])
    rename_model(draft.proto, {name: draft.names.claim(name) for name in wanted if name in taken - kept})
    return [draft.names.claim(name) if name in kept else name for name in wanted]


def _on_named_tensors(reading: Reading, probe: Probe, names: Mapping[Value, str]) -> Reading:
    """Logits inside a function have no name in the model, so the probabilities must serve."""
    scores, name = reading.scores(probe.general[0]), reading.name
    if all(node.kind in _MOVES for node in ordered_nodes([scores.value], stop=names)):
        return reading
    assert reading.loss is not None and reading.probed is not None
    if scores.link == "sigmoid" and not reading.probed.is_single:
        raise ModelError(f"the logits behind {name!r} are hidden in a function; inline it with onnx.inliner")
    return Reading.of(reading.source, probe, name, reading.loss, "probabilities")


def _free_part(weight: Value, is_mirrored: bool) -> Value:
    half = weight.dim(0) // 2 if is_mirrored else 0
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
        task = {key: getattr(head, key) for key in ("kind", "class_count", "class_axis", "ignore_index", "shifts")}
        entries["ortbridge.task"] = json.dumps(task | {"classes": classes})
    helper.set_model_props(proto, entries)
