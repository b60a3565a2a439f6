"""Writing tables as CSV and xlsx, with text that no spreadsheet takes for a formula."""

from __future__ import annotations

import csv
import io
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._model.protos import printable
from .._model.saving import replacing
from ..errors import InputError
from ._optional import require
from ._table import Table

_MOST_ROWS = 2**20 - 1
_FORMULA_STARTS = ("=", "+", "-", "@")


def export_table(table: Any, path: str | os.PathLike[str]) -> None:
    """Save a DataFrame as `.csv` or `.xlsx`, or a dictionary of them as the sheets of one `.xlsx`.

    Text stays text. CSV has no types, so there text that starts like a formula gets an apostrophe in front.
    """
    frames = table if isinstance(table, Mapping) else {"profile": table}
    sheets = {name: Table.from_frame(frame) for name, frame in frames.items()}
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".xlsx"):
        raise InputError(f"a table is saved as .csv or .xlsx, but got {os.fspath(path)!r}")
    if suffix == ".xlsx":
        write_xlsx(sheets, path)
    elif len(sheets) == 1:
        write_csv(next(iter(sheets.values())), path)
    else:
        raise InputError(f"a CSV file holds one table, but got {len(sheets)}; use .xlsx")


def _cells(table: Table) -> list[list[Any]]:
    rows = [list(table.columns), *([row[column] for column in table.columns] for row in table.rows)]
    return [[v if v is None or isinstance(v, numbers.Real) else printable(str(v)) for v in row] for row in rows]


def write_csv(table: Table, path: str | os.PathLike[str]) -> None:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [f"'{v}" if isinstance(v, str) and v.lstrip().startswith(_FORMULA_STARTS) else v for v in row]
        for row in _cells(table)
    )
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def write_xlsx(sheets: Mapping[str, Table], path: str | os.PathLike[str]) -> None:
    workbook = require("openpyxl").Workbook()
    workbook.remove(workbook.active)
    for name, table in sheets.items():
        if len(table.rows) > _MOST_ROWS:
            raise InputError(f"a sheet holds {_MOST_ROWS} rows, but {name!r} has {len(table.rows)}; use .csv")
        sheet = workbook.create_sheet(name)
        sheet.freeze_panes = "A2"
        for row in _cells(table):
            sheet.append(row)
        for column in sheet.columns:
            for cell in column:
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # openpyxl reads "=..." as a formula and "#N/A" as an error
            width = max(len(str(cell.value)) for cell in column)
            sheet.column_dimensions[column[0].column_letter].width = min(width + 2, 60)
    with replacing(path) as file:
        workbook.save(file)
