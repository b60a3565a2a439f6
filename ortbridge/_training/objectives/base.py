"""What every objective offers the trainers, and what it knows of its model's inputs and rows."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..._compile.forward import Forward
from ..._compile.optional_inputs import can_be_filled
from ..._ir.dims import Dim, fresh_shape
from ..._ir.graph import Node, Origin, Value, building, placeholder, values_read
from ..._ir.types import Type
from ..._model.protos import printable
from ..._model.source import Source
from ...errors import InputError
from .cross_entropy import Logits, RowLosses
from .losses import NegLogLearningLoss
from .reading import Reading
from .rows import Probe, Tensors, fixed_rows
from .targets import ClassWeights, Head

LOSS = Origin("loss", "Loss", "loss")

Tracer = Callable[[Tensors], Tensors]

# What a classifier can be asked for, and the record of each in a model from `add_loss_output`.
CLASS_OUTPUTS: dict[str, Callable[[Logits], Value]] = {
    "probabilities": Logits.probabilities,
    "log_probabilities": Logits.log_probabilities,
    "decisions": Logits.decisions,
}


class Losses(NamedTuple):
    """The loss of each row and perhaps a penalty; or, where the rows cannot be told apart, a `total`.

    With sample weights s, the objective is (Σ s·rows + penalty) / Σ s·counts. `counts` depends on the
    targets alone; None stands for ones.
    """

    rows: Value | None = None
    penalty: Value | None = None
    total: Value | None = None
    counts: Value | None = None


class Objective:
    """`given` holds the `inputs` and the weights by name; `targets` has a value for each of `heads`."""

    inputs: dict[str, Type]
    all_inputs: dict[str, Type]  # also those that X may leave out
    heads: list[Head]
    has_rows = True
    total_is_mean = False
    may_loop = True  # the gradient builder of onnxruntime-training cannot pass the Scan of a loss in chunks
    weight_type: Type | None = None  # that of the graph's own input for sample weights, if it has to be fed

    def __init__(self, source: Source) -> None:
        self._file = source
        self.opsets = source.opsets
        self._probes: dict[Any, Probe] = {}
        self._readings: dict[Any, Reading] = {}
        self._variants: dict[tuple[str, ...], Objective] = {}

    def losses(
        self,
        given: Tensors,
        targets: Sequence[Value],
        weights: Value | None,
        class_weights: ClassWeights,
        tracer: Tracer,
    ) -> Losses:
        """`tracer` applies the model to `given`."""
        raise NotImplementedError

    def predictions(self, given: Tensors, kind: str, tracer: Tracer) -> list[Value]:
        """For each head, its values; or for one with classes, that `kind` of CLASS_OUTPUTS."""
        raise NotImplementedError

    def parts(
        self, given: Tensors, targets: Sequence[Value], class_weights: ClassWeights, tracer: Tracer
    ) -> list[RowLosses]:
        """Unless it `can_accumulate`: the rows and the counts of each mean that is added up."""
        raise NotImplementedError

    def penalty(self, given: Tensors) -> Value | None:
        """The penalty that the model itself adds, from the weights alone."""
        return None

    def has_counts(self, class_weights: ClassWeights = ()) -> bool:
        return bool(class_weights) or any(head.ignore_index is not None for head in self.heads)

    def can_accumulate(self, class_weights: ClassWeights = ()) -> bool:
        """Whether the objective of several batches follows from the sums of their rows and counts."""
        return True

    def target_types(self, soft: Collection[str] = ()) -> list[Type]:
        """The heads' types, with whatever the model tells about their shapes. Those in `soft` get probabilities."""
        return [(head.name in soft and head.probability_type) or head.type for head in self.heads]

    @cached_property
    def source(self) -> Source:
        """The model, with the batch size that it is to be traced as having."""
        return self._file if fixed_rows(self._file.inputs) is None else self.probe().source

    @property
    def fixed_rows(self) -> int | None:
        """The batch size that the model declares, if it does."""
        return self.probe().fixed if fixed_rows(self.inputs) else None

    @property
    def rows_mixed_by(self) -> Node | None:
        """None where each row is shown to give in a batch what it gives alone."""
        return self.probe().mixed_by

    def require_rows(self, count: Dim, given: Tensors | None = None) -> None:
        """Refuse a batch size that a model with a fixed one is not shown to take."""
        if self.fixed_rows not in (None, count):
            self.probe(given).require_rows(count)

    def with_inputs(self, names: Collection[str] | None) -> Objective:
        """The same objective, with these `inputs` alone; with None, those that it cannot do without."""
        kept = tuple(self._required() if names is None else (name for name in self.all_inputs if name in names))
        if kept not in self._variants:
            variant = copy.copy(self)
            variant.inputs = {name: self.all_inputs[name] for name in kept}
            if missing := [name for name in self._needed if name not in (*kept, *can_be_filled(self._file, kept))]:
                raise InputError(f"X lacks {missing}; it has {list(names or ())}")
            variant._variants = {}  # a cycle would keep the model alive
            self._variants[kept] = variant
        return self._variants[kept]

    def _required(self) -> list[str]:
        kept: list[str] = []
        for name in self._needed:
            kept += [name] * (name not in can_be_filled(self._file, kept))
        # One that comes first, such as a mask, may follow from a later one.
        kept = [name for name in kept if name not in can_be_filled(self._file, set(kept) - {name})]
        return kept or list(self.all_inputs)

    @cached_property
    def _needed(self) -> list[str]:
        """The inputs that the losses read."""
        if len(self.all_inputs) < 2:
            return list(self.all_inputs)
        given = {name: placeholder(type_) for name, type_ in self._file.inputs.items()}
        read = values_read(self.wanted(Forward(self._file)(given).tensors))
        return [name for name in self.all_inputs if given[name] in read]

    def wanted(self, tensors: Tensors) -> list[Value]:
        """The tensors that the losses and the predictions are made from."""
        raise NotImplementedError

    @cached_property
    def _with_rows(self) -> list[str]:
        """All inputs but optional ones whose first axis is something else, as in use_cache_branch."""
        declared = self._file.inputs
        fixed = {name: fixed_rows({name: type_}) for name, type_ in declared.items()}
        if len(declared) < 2 or not any(fixed.values()):
            return list(declared)
        required = self._required()
        optional = can_be_filled(self._file, required)
        others = [n for n in optional if len(declared[n].shape or ()) < 2 or fixed[n] not in (None, fixed[required[0]])]
        return [name for name in declared if name not in others]

    def probe(self, given: Tensors | None = None) -> Probe:
        """`given` tells the ranks that the model leaves open."""
        declared, with_rows = self._file.inputs, self._with_rows
        types = {name: declared[name] for name in with_rows if name in self.inputs or name not in self.all_inputs}
        for name, type_ in types.items():
            if type_.shape is None and given is not None and name in given and given[name].type.shape:
                types[name] = type_.with_shape(fresh_shape(given[name].rank))
        key = tuple((name, len(type_.shape or ())) for name, type_ in types.items())
        if key not in self._probes:
            with building(self.opsets):
                self._probes[key] = Probe(self._file, types, self.wanted, with_rows, is_total=not self.has_rows)
        return self._probes[key]

    def _reading(
        self,
        name: str,
        loss: NegLogLearningLoss | None,
        given: Tensors | None = None,
        picks: str | None = None,
    ) -> Reading:
        probe = self.probe(given)
        key = (probe, name, loss and loss._reading())
        if key not in self._readings:
            with building(self.opsets):
                self._readings[key] = Reading.of(self._file, probe, name, loss, picks)
        return self._readings[key]

    def _traced(self, given: Tensors, batch: Value | None, tracer: Tracer) -> Tensors:
        if batch is not None:
            self.require_rows(batch.shape[0], given)
        return tracer(given)

    def warn_of_mixed_rows(self, batch_size: int) -> None:
        probe = self.probe()
        node = probe.mixed_by if self.has_rows and batch_size > 1 and probe.fixed is None else None
        if node is not None and probe.is_mixed_for_certain and "Quantize" not in node.op_type:
            warnings.warn(
                f"{printable(str(node.blamed))} mixes the rows of a batch, which are the first axis of X. Training "
                f"sees {batch_size} rows together, but predict runs each alone; batch_size=1 trains as it predicts",
                stacklevel=2,
            )
