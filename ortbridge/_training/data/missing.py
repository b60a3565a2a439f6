"""Whether the model's Imputers fill in every NaN that the data holds."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ..._ir.graph import Graph, downstream, ordered_nodes, placeholder
from ..._model.source import Source
from ..._runtime.session import Session
from ..._runtime.target import Target
from ..._tracing.tracer import look_up, trace
from ...errors import InputError
from .columns import Column


class NanProbe:
    """Runs one row up to the first trained layers. Later, a Relu or a comparison could hide a NaN."""

    def __init__(self, source: Source, trained: Collection[str], target: Target) -> None:
        self._source, self._trained, self._target = source, trained, replace(target, tuned=False)
        self._passed: set[tuple[bytes | None, ...]] = set()

    def check(self, columns: Mapping[str, Column], names: list[str] | None, argument: str) -> None:
        """`columns` holds the model's inputs, and `names` those of the table's columns, if X was one."""
        gaps = {name: column.nan_entries for name, column in columns.items()}
        key = tuple(None if gap is None else gap.tobytes() for gap in gaps.values())
        if not any(key) or key in self._passed or not all(column.rows for column in columns.values()):
            return
        session = self._session(columns)
        first = {name: column.take(slice(1)) for name, column in columns.items()}
        clean = {name: np.nan_to_num(row, nan=1) if row.dtype.kind == "f" else row for name, row in first.items()}

        def lets_through(chosen: Mapping[str, np.ndarray | None]) -> bool:
            feeds = [
                row if (gap := chosen.get(name)) is None else np.where(gap.reshape(row.shape), np.nan, row)
                for name, row in clean.items()
            ]
            return any(np.isnan(result).any() for result in session.run(feeds))

        if session.output_names and lets_through(gaps) and not lets_through({}):
            for name, gap in gaps.items():
                for entry in () if gap is None else np.flatnonzero(gap):
                    if gap is not None and lets_through({name: np.arange(gap.size) == entry}):
                        is_named = names is not None and len(columns) == 1 and len(names) == gap.size
                        column = f" in column {names[entry] if names and is_named else int(entry)!r}" * (gap.size > 1)
                        raise InputError(
                            f"{argument} (input {name!r}) contains NaN{column}, which no Imputer of the model fills in"
                        )
        self._passed = {key, *list(self._passed)[:63]}

    def _session(self, columns: Mapping[str, Column]) -> Session:
        source = self._source
        inputs = {name: placeholder(column.type(1)) for name, column in columns.items()}
        others = {name: placeholder(type_) for name, type_ in source.inputs.items() if name not in inputs}
        others |= {name: placeholder(source.stored[name].type) for name in self._trained}
        tensors = trace(source, inputs | others)
        outputs = [look_up(tensors, name) for name in source.output_names]
        nodes = ordered_nodes(outputs)
        later = downstream(nodes, others.values())
        early = downstream(nodes, inputs.values()) - later
        entering = [x for node in nodes if node.outputs[0] in later for x in node.operands if x in early]
        entering = [x for x in dict.fromkeys(entering) if x.is_float and x.is_tensor]
        return Session(Graph(list(inputs.values()), entering, source.opsets), self._target)
