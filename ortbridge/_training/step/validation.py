"""The loss of whole batches in eval mode, for validation data that is a stream or computed features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..._compile.plan import load
from ..._ir.graph import Graph, building, placeholder
from ..._ir.rewriting import inline
from ..._tracing.modes import EVAL
from ..data.dataset import Dataset
from .batch_shapes import BuiltSessions, SessionChoice
from .definition import BatchTypes, StepDefinition
from .feeds import batch_weights, types_of
from .session import estimated_seconds


class _LossSession:
    """From the weights, the statistics and a batch, to its mean loss and its mean count."""

    def __init__(self, definition: StepDefinition, types: BatchTypes) -> None:
        definition = replace(definition, forward=replace(definition.forward, mode=EVAL), masks=0)
        with building(definition.objective.opsets):
            batch = definition.batch(types)
            objective = definition.objective_on(batch, with_penalty=False)
            state = [placeholder(value.type) for value in objective.inputs[: -len(batch.values)]]
            graph = Graph([*state, *batch.fed], inline(objective, [*state, *batch.values])[:2])
            self.seconds, self.session = estimated_seconds(graph), load(graph, definition.target)


class BatchLosses:
    """One pass over validation data. `state` holds the tensors of the weights, then those of the statistics."""

    def __init__(
        self, built: BuiltSessions, definition: StepDefinition, state: Sequence[np.ndarray], name: str
    ) -> None:
        is_static = definition.features is not None
        self._sessions = SessionChoice(built, _LossSession, definition, name, is_static=is_static, history=[])
        self._state, self._uploaded = state, None

    def sums(self, data: Dataset, rows: np.ndarray) -> tuple[float, float]:
        """Σ s·loss and Σ s·count."""
        weights = () if data.weights is None else batch_weights(self._sessions.definition, data.weights[rows])
        session = self._sessions.get(types_of(data, len(rows))).session
        self._uploaded = state = self._uploaded or session.upload(list(self._state))
        loss, count = map(float, session.run([*state, *data.take(rows), *map(np.asarray, weights)]))
        count *= len(rows) if data.weights is None else float(data.weights[rows].sum())
        return loss * count, count
