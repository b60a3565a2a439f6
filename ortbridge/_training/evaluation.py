"""Running the model without training it: predictions and losses, a block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._graph.dims import fresh_dim
from .._graph.ir import Graph, building, placeholder
from .._graph.tracing import look_up, trace
from .._graph.types import DOUBLE, Type, numpy_dtype
from .._runtime.session import Session
from .._runtime.target import Target
from .._runtime.tuning import tune
from ..errors import InputError, ModelError
from .data import Dataset
from .objectives import Objective

_BYTES_PER_BLOCK = 2**20
_MOST_ROWS_PER_BLOCK = 1024

Weights = Mapping[str, Any]  # arrays of the model's types


class Evaluator:
    def __init__(self, objective: Objective, target: Target) -> None:
        self._objective, self._target = objective, target
        self._sessions: dict[Any, Session] = {}

    def predictions(self, weights: Weights, data: Dataset) -> list[np.ndarray]:
        return self._for_each_row("predictions", weights, data)

    def row_losses(self, weights: Weights, data: Dataset) -> np.ndarray:
        if not self._objective.has_rows:
            raise ModelError(
                "the model does not record which tensor holds the loss of each row, as one from add_loss_output does"
            )
        return self._for_each_row("losses", weights, data)[0]

    def mean_loss(self, weights: Weights, data: Dataset, batch_size: int) -> float:
        shares = np.ones(data.columns[0].rows) if data.weights is None else data.weights
        if self._objective.has_rows:
            return float(np.average(self.row_losses(weights, data), weights=shares[data.order()]))
        # Such a loss may hold a penalty, which counts once for each batch, as it does in training.
        session, total = self._session("losses", weights, data), 0.0
        for rows in _blocks(data.order(), batch_size):
            own = [] if self._objective.weight_type is None else [shares[rows]]
            (loss,) = session.run([*weights.values(), *(column.take(rows) for column in data.columns), *own])
            total += float(loss) * (shares[rows].sum() if self._objective.total_is_mean else 1)
        return total / float(shares[data.order()].sum())

    def try_batch(self, data: Dataset, size: int) -> None:
        """Run the model as it stands, so that a node that cannot take this many rows is named."""
        objective = self._objective
        rows = data.order()[:size]
        columns = dict(zip([*objective.inputs, *(head.name for head in objective.heads)], data.columns, strict=True))
        feeds, types = [], {}
        for name, declared in objective.source.inputs.items():
            if name in columns:
                feeds.append(columns[name].take(rows))
                types[name] = columns[name].type(fresh_dim())
            else:
                types[name] = declared.with_shape((fresh_dim(), *[1] * (len(declared.shape or (1,)) - 1)))
                feeds.append(np.ones((size, *types[name].shape[1:]), numpy_dtype(declared.dtype)))  # type: ignore[index]
        given = {name: placeholder(type_) for name, type_ in types.items()}
        tensors = trace(objective.source, given)
        outputs = [look_up(tensors, name) for name in objective.source.output_names]
        graph = Graph(list(given.values()), outputs, objective.opsets)
        try:
            Session(graph, replace(self._target, tuned=False)).run(feeds)
        except InputError as error:
            raise InputError(f"the model cannot take a batch of {size} rows: {error}") from error

    def _for_each_row(self, what: str, weights: Weights, data: Dataset) -> list[np.ndarray]:
        session = self._session(what, weights, data)

        def run(size: int, pads: bool) -> list[np.ndarray]:
            blocks = []
            for rows in _blocks(data.order(), size):
                fed = np.resize(rows, size) if pads else rows
                results = session.run([*weights.values(), *(column.take(fed) for column in data.columns)])
                blocks.append([_by_row(result, len(fed))[: len(rows)] for result in results])
            return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]

        try:
            return run(max(1, min(_MOST_ROWS_PER_BLOCK, _BYTES_PER_BLOCK // data.row_bytes)), pads=False)
        except InputError:
            if self._objective.fixed_rows is None:
                raise
        return run(self._objective.fixed_rows, pads=True)

    def _session(self, what: str, weights: Weights, data: Dataset) -> Session:
        key = (what, tuple(weights), tuple(column.type() for column in data.columns))
        if key not in self._sessions:
            with building(self._objective.opsets):
                graph = tune(self._graph(what, list(weights), data), self._target)
            self._sessions[key] = Session(graph, self._target)
        return self._sessions[key]

    def _graph(self, what: str, names: Sequence[str], data: Dataset) -> Graph:
        objective, rows = self._objective, fresh_dim()
        stored = {name: placeholder(objective.source.stored[name].type) for name in names}
        columns = [placeholder(column.type(rows)) for column in data.columns]
        given = stored | dict(zip(objective.inputs, columns, strict=False))
        if what == "predictions":
            return Graph([*stored.values(), *columns], objective.predictions(given))
        own = [] if objective.weight_type is None else [placeholder(Type(DOUBLE, (rows,)))]
        losses = objective.losses(given, columns[len(objective.inputs) :], own[0] if own else None)
        loss = losses.total if losses.rows is None else losses.rows
        assert loss is not None
        return Graph([*stored.values(), *columns, *own], [loss])


def _blocks(order: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (order[start : start + size] for start in range(0, len(order), size))


def _by_row(result: np.ndarray, rows: int) -> np.ndarray:
    if result.shape[:1] == (rows,):
        return result
    if result.size % rows:
        raise InputError(f"for {rows} rows the model gives values of shape {list(result.shape)}")
    return result.reshape(rows, -1)
