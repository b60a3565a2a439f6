"""Running the model in eval mode, without training it: predictions and losses, a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._compile.forward import Forward
from ..._compile.plan import load
from ..._compile.shapes import ShapeCache
from ..._ir.builder import op
from ..._ir.dims import Dim, fresh_dim, fresh_shape
from ..._ir.graph import Graph, Value, building, placeholder
from ..._ir.types import DOUBLE, Type, numpy_dtype
from ..._runtime.session import Session
from ..._runtime.target import Target
from ..._tracing.modes import EVAL
from ...errors import InputError, ModelError
from ..data.dataset import Dataset
from ..objectives.base import Objective
from ..objectives.targets import ClassWeights

_BYTES_PER_BLOCK = 2**20
_MOST_ROWS_PER_BLOCK = 1024
_SCORES_PER_BLOCK = 2**24
_MOST_KINDS_OF_DATA = 8

Weights = Mapping[str, Any]  # arrays of the model's types


class Evaluator:
    """It holds sessions and nothing of any fit, so trainers and threads may share it."""

    def __init__(self, objective: Objective, target: Target, padding_mask: str | None = None) -> None:
        self._objective, self._target, self._padding_mask = objective, target, padding_mask
        self._caches: dict[Any, ShapeCache[Session]] = {}

    def predictions(self, weights: Weights, data: Dataset, kind: str = "probabilities") -> list[np.ndarray]:
        """`kind` is one of CLASS_OUTPUTS, or "labels" for the number of the likeliest class."""
        return self._for_each_row(kind, weights, data)

    def row_losses(self, weights: Weights, data: Dataset) -> np.ndarray:
        if not self._objective.has_rows:
            raise ModelError(
                "the model does not record which tensor holds the loss of each row, as one from add_loss_output does"
            )
        return self._for_each_row("losses", weights, data)[0]

    def loss_sums(
        self, weights: Weights, data: Dataset, batch_size: int, class_weights: ClassWeights = ()
    ) -> tuple[float, float]:
        """The numerator and the denominator of the mean loss, which add up over datasets."""
        objective = self._objective
        shares = np.ones(data.columns[0].rows) if data.weights is None else data.weights
        if objective.has_rows:
            is_pooled = not objective.can_accumulate(class_weights)
            rows, *counts = self._for_each_row("parts" if is_pooled else "losses", weights, data, class_weights)
            shares = shares[data.order()]

            def total(values: np.ndarray) -> float:
                return float(shares[shares > 0] @ values[shares > 0])  # a row without weight may have any loss

            if is_pooled:  # each output's mean has a count of its own
                pairs = zip([rows, *counts[1::2]], counts[::2], strict=True)
                return sum(total(a) / (total(b) or 1) for a, b in pairs) * shares.sum(), float(shares.sum())
            return total(rows), total(counts[0]) if counts else float(shares.sum())
        # Such a loss may hold a penalty, which counts once for each batch, as it does in training.
        is_whole = len({column.rows for column in data.columns}) > 1
        summed, held = 0.0, None
        for block in [slice(None)] if is_whole else _blocks(data.order(), batch_size):
            feeds = [column.take(block) for column in data.columns]
            session = self._session("losses", weights, data, self._rows_of(len(feeds[0])), is_whole=is_whole)
            held = held or session.upload(list(weights.values()))
            (loss,) = session.run([*held, *feeds, *([] if objective.weight_type is None else [shares[block]])])
            summed += float(loss) * (shares[block].sum() if objective.total_is_mean else 1)
        return summed, float(shares[data.order()].sum())

    def try_batch(self, data: Dataset, size: int) -> None:
        """Run the model as it stands, so that a node that cannot take this many rows is named."""
        objective = self._objective
        objective.require_rows(size)
        rows, count = data.order()[:size], size if size == objective.fixed_rows else fresh_dim()
        columns = dict(zip([*objective.inputs, *(head.name for head in objective.heads)], data.columns, strict=True))
        feeds, given = [], {}
        for name, declared in objective.source.inputs.items():
            if name in columns:
                feeds.append(columns[name].take(rows))
                given[name] = placeholder(columns[name].type(count))
            elif name not in objective.all_inputs:  # the sample weights
                ones = [1] * (len(declared.shape or (1,)) - 1)
                feeds.append(np.ones((size, *ones), numpy_dtype(declared.dtype)))
                given[name] = placeholder(declared.with_shape((count, *ones)))
        outputs = objective.wanted(Forward(objective.source, EVAL)(given).tensors)
        try:
            Session(Graph(list(given.values()), outputs, objective.opsets), replace(self._target, tuned=False)).run(
                feeds
            )
        except InputError as error:
            raise InputError(f"the model cannot take a batch of {size} rows: {error}") from error

    def _rows_of(self, count: int) -> int | None:
        """The size to build for, or None for any."""
        objective = self._objective
        if objective.fixed_rows is None or objective.rows_mixed_by is None:
            return None
        objective.require_rows(count)
        return count

    def _for_each_row(
        self, what: str, weights: Weights, data: Dataset, class_weights: ClassWeights = ()
    ) -> list[np.ndarray]:
        """Where rows may affect each other, the model runs at its own batch size, or else on each row alone."""
        objective, order = self._objective, data.order()
        types = {
            name: placeholder(column.type(1)) for name, column in zip(objective.inputs, data.columns, strict=False)
        }
        rows, size = None, self._block_size(data)
        if objective.probe(types).mixed_by is not None:
            rows = size = objective.fixed_rows or 1
        session = self._session(what, weights, data, rows, class_weights)
        held, blocks = session.upload(list(weights.values())), []
        for block in _blocks(order, size):
            objective.require_rows(len(block))
            blocks.append(session.run([*held, *(column.take(block) for column in data.columns)]))
        return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]

    def _block_size(self, data: Dataset) -> int:
        """Tokens are small and their scores large, so both bound a block."""
        positions = math.prod(data.columns[0].row_shape)
        scores = [head.class_count * positions for head in self._objective.heads if len(head.type.shape or ()) == 2]
        limits = _BYTES_PER_BLOCK // data.row_bytes, _SCORES_PER_BLOCK // max([1, *scores])
        return max(1, min(_MOST_ROWS_PER_BLOCK, *limits))

    def _session(
        self,
        what: str,
        weights: Weights,
        data: Dataset,
        rows: int | None,
        class_weights: ClassWeights = (),
        *,
        is_whole: bool = False,
    ) -> Session:
        """For any number of rows, unless `rows` gives one. With `is_whole`, each column has a number of its own."""
        objective = self._objective
        types = [column.type() for column in data.columns]
        key = tuple((type_.dtype, len(type_.shape or ())) for type_ in types)
        if (cache := self._caches.get(key)) is None:
            open_types = [type_.with_shape(fresh_shape(len(type_.shape or ()))) for type_ in types]
            for position, declared in enumerate(objective.inputs.values()):
                if declared.shape and len(declared.shape) == key[position][1] + 1:
                    open_types[position] = declared.with_shape(declared.shape[1:])
            # The builder holds no evaluator, since a cycle would keep the sessions alive.
            cache = ShapeCache("evaluation", open_types, partial(_build, objective, self._target, self._padding_mask))
            self._caches = dict([*self._caches.items(), (key, cache)][-_MOST_KINDS_OF_DATA:])
        shapes: Any = tuple(types[position].shape for position in cache.dynamic)
        return cache.get(shapes, (what, tuple(weights), rows, class_weights, is_whole))


def _build(
    objective: Objective,
    target: Target,
    padding_mask: str | None,
    row_types: Sequence[Type],
    what: str,
    names: Sequence[str],
    fixed: int | None,
    class_weights: ClassWeights,
    is_whole: bool,
) -> Session:
    rows: Dim = fixed or fresh_dim()
    stored = {name: placeholder(objective.source.stored[name].type) for name in names}
    counts = [fresh_dim() if is_whole and position else rows for position in range(len(row_types))]
    columns = [placeholder(t.with_shape((n, *(t.shape or ())))) for t, n in zip(row_types, counts, strict=True)]
    given, targets = stored | dict(zip(objective.inputs, columns, strict=False)), columns[len(objective.inputs) :]
    own = [placeholder(Type(DOUBLE, (rows,)))] if objective.weight_type is not None and what == "losses" else []
    forward, traces = Forward(objective.source, EVAL, padding_mask=padding_mask), []

    def tracer(given: Mapping[str, Value]) -> Mapping[str, Value]:
        traces.append(forward(given))
        return traces[0].tensors

    with building(objective.opsets):
        outputs: list[Any]
        if what == "parts":
            outputs = [value for part in objective.parts(given, targets, class_weights, tracer) for value in part]
        elif what == "losses":
            losses = objective.losses(given, targets, own[0] if own else None, class_weights, tracer)
            outputs = [value for value in (losses.total, losses.rows, losses.counts) if value is not None]
        elif what == "labels":
            pairs = zip(objective.heads, objective.predictions(given, "probabilities", tracer), strict=True)
            outputs = [_likeliest(value) if head.kind == "classes" else value for head, value in pairs]
        else:
            outputs = objective.predictions(given, what, tracer)
        return load(Graph([*stored.values(), *columns, *own], traces[0].finished(outputs)), target)


def _likeliest(probabilities: Value) -> Value:
    return op.ArgMax(probabilities, axis=probabilities.rank - 1, keepdims=0)


def _blocks(order: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (order[start : start + size] for start in range(0, len(order), size))
