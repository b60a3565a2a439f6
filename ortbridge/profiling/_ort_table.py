"""Any ONNX Runtime profile as a DataFrame."""

from __future__ import annotations

import bisect
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ._ort_file import EVENT_LIMIT, KERNEL_SUFFIX, RUN, TRUNCATION, Record, describe_tensors, read_records
from ._table import Row, Table

_SUFFIXES = (KERNEL_SUFFIX, "_fence_before", "_fence_after")
_LEADING = ("cat", "pid", "tid", "dur", "ts", "ph", "name")
_ALWAYS = ("args_op_name", "args_node_index", "args_provider", "args_input_type_shape")
_TRAILING = ("op_name", "event_name", "iteration", "it==0", "self_dur")


def js_profile_to_dataframe(
    filename: str | os.PathLike[str],
    first_it_out: bool = False,
    agg: bool = False,
    agg_op_name: bool = False,
    with_shape: bool = False,
) -> Any:
    """The file that `InferenceSession.end_profiling()` names, with a row for each event.

    Times are in microseconds. `op_name` is the node's name and `args_op_name` its operator. `iteration`
    counts runs from 0, and is -1 outside any; `it==0` is 1 for exactly the first run. `self_dur` is `dur`
    without the time spent in the subgraphs of an If, Loop or Scan.

    Args:
        filename: the JSON profile.
        first_it_out: when aggregating, keep the first run, which is slower, apart from the others.
        agg: sum `dur`, `self_dur` and `calls` for each node.
        agg_op_name: when aggregating, sum for each operator type instead.
        with_shape: give shapes as text such as `float[2,3]`, and keep input shapes apart when aggregating.
    """
    records = list(read_records(filename))
    if len(records) >= EVENT_LIMIT or any(record["name"] == TRUNCATION for record in records):
        warnings.warn("the profile ends early: ONNX Runtime's event limit was reached", RuntimeWarning, stacklevel=2)
    rows = [_row(*pair, with_shape) for pair in zip(records, _iterations(records), strict=True)]
    arguments = {*_ALWAYS, *(key for row in rows for key in row if key.startswith("args_"))}
    columns = [*_LEADING, *sorted(arguments), *_TRAILING]
    frame = Table(columns, [dict.fromkeys(columns) | row for row in rows]).to_frame()
    if not agg:
        return frame
    keys = [
        *(["it==0"] if first_it_out else []),
        *(["cat", "args_op_name"] if agg_op_name else ["cat", "args_node_index", "op_name", "args_op_name"]),
        *("args_provider", "event_name"),
        *(["args_input_type_shape"] if with_shape else []),
    ]
    frame = frame.assign(calls=1, **{key: frame[key].fillna("") for key in keys})
    return frame.groupby(keys)[["dur", "self_dur", "calls"]].sum().sort_values("dur")


def _row(record: Record, iteration: int, with_shape: bool) -> Row:
    row = {key: record.get(key) for key in (*_LEADING, "self_dur")}
    for key, value in record["args"].items():
        row[f"args_{key}"] = describe_tensors(value) if with_shape and key.endswith("_type_shape") else value
    name = record["name"]
    suffix = next((suffix for suffix in _SUFFIXES if name.endswith(suffix)), None)
    row["op_name"], row["event_name"] = (name.removesuffix(suffix), suffix[1:]) if suffix else (None, name)
    return row | {"iteration": iteration, "it==0": int(iteration == 0)}


def _iterations(records: Sequence[Record]) -> list[int]:
    """The run that each event belongs to. Runs on different threads may overlap."""
    runs = sorted((r["ts"], r["ts"] + r["dur"], r["tid"]) for r in records if r["name"] == RUN)
    everywhere = [(start, end, number) for number, (start, end, _) in enumerate(runs)]
    by_thread = defaultdict(list)
    for run, (_, _, thread) in zip(everywhere, runs, strict=True):
        by_thread[thread].append(run)
    last_end = max((end for _, end, _ in runs), default=-1)

    def iteration(record: Record) -> int:
        candidates = by_thread.get(record["tid"], everywhere)
        position = bisect.bisect_right(candidates, record["ts"], key=lambda run: run[0])
        # Start and duration are each rounded down to a microsecond.
        if position and record["ts"] <= candidates[position - 1][1] + 1:
            return candidates[position - 1][2]
        is_cut_short = record["cat"] == "Node" and record["ts"] > last_end
        return len(runs) if is_cut_short else -1

    return list(map(iteration, records))
