"""Tables as plain rows, so that only a DataFrame needs pandas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._model.protos import printable
from ..errors import InputError
from ._optional import require

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: list[Row]

    @classmethod
    def from_frame(cls, frame: Any) -> Table:
        if not isinstance(frame, require("pandas").DataFrame):
            raise InputError(f"expected a DataFrame, but got {type(frame).__name__}")
        if any(name is not None for name in frame.index.names):
            frame = frame.reset_index()
        frame = frame.astype(object).where(frame.notna(), None).rename(columns=str)
        return cls(list(frame.columns), frame.to_dict("records"))

    def to_frame(self) -> Any:
        rows = [[_shown(row[column]) for column in self.columns] for row in self.rows]
        return require("pandas").DataFrame(rows, columns=list(self.columns))

    def records(self) -> list[Row]:
        return [{column: row[column] for column in self.columns} for row in self.rows]

    def sorted_by(self, column: str) -> Table:
        """Amounts go from the largest down; names and positions from the first up."""
        if column not in self.columns:
            raise InputError(f"cannot sort by {column!r}; the columns are {', '.join(self.columns)}")
        ascending = column in ("iteration", "start") or any(isinstance(row[column], str) for row in self.rows)
        return replace(self, rows=sorted(self.rows, key=lambda row: row[column], reverse=not ascending))

    def limited(self, limit: int | None, per: Sequence[str] = ()) -> Table:
        """The first `limit` rows of each group, with the rows of a group kept together."""
        if limit is not None and limit < 0:
            raise InputError(f"limit must not be negative, but got {limit}")
        groups: dict[tuple[Any, ...], list[Row]] = {}
        for row in self.rows:
            groups.setdefault(tuple(row[column] for column in per), []).append(row)
        return replace(self, rows=[row for rows in groups.values() for row in rows[:limit]])

    def to_text(self, formats: Mapping[str, str] = {}, widest: int = 60) -> str:
        """Aligned columns for a terminal. `formats` holds a format specification for some of them."""
        columns = []
        for name in self.columns:
            values = [row[name] for row in self.rows]
            cells = [name, *(shortened(format(value, formats.get(name, "")), widest) for value in values)]
            align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
            width = max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _shown(value: Any) -> Any:
    return printable(value) if isinstance(value, str) else value


def shortened(text: str, width: int) -> str:
    """Printable text of at most `width` characters. Names differ most at their end, so the middle goes."""
    text = printable(text)
    if len(text) <= width:
        return text
    head = max(width - 3, 0) // 3
    return (f"{text[:head]}..." + text[len(text) - max(width - 3 - head, 0) :])[:width]
