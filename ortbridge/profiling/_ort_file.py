"""Reading the JSON profile that ONNX Runtime writes."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import InputError

Record = dict[str, Any]

KERNEL_SUFFIX = "_kernel_time"
RUN = "model_run"
# The runtime stops recording a session here. Newer releases add a record that says so.
EVENT_LIMIT = 1_000_000
TRUNCATION = "profile_truncated"

_GRAPH_RUN = "SequentialExecutor::Execute"
_RUNS_SUBGRAPHS = frozenset({"If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling"})
_RECORD = re.compile(
    r'\{"cat" : "(\w+)","pid" :(-?\d+),"tid" :(-?\d+),"dur" :(-?\d+),"ts" :(-?\d+),"ph" : "X",'
    r'"name" :"(.*)","args" : (\{.*\})\},?\s*',
    re.DOTALL,
)


def read_records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """The events of a profile in the order they ended, each with `self_dur`: its time outside subgraphs."""
    try:
        yield from _with_self_times(_records(path))
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{os.fspath(path)!r} is not a complete ONNX Runtime profile; the runtime writes one at end_profiling()"
        ) from error


def _records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """Older runtimes do not escape names, so their files may not be JSON; and a file may hold a gigabyte."""
    with open(path, encoding="utf-8", errors="replace", newline="\n") as file:
        opening = file.readline(8) + file.read(9)
        file.seek(0)
        if not re.fullmatch(r'\[\r?\n\{"cat" : ', opening):
            content = json.load(file)
            yield from content["traceEvents"] if isinstance(content, dict) else content
            return
        file.readline()
        text = ""
        for line in file:
            text += line
            if match := _RECORD.fullmatch(text):
                yield _parsed(match)
                text = ""
        if text.strip() != "]":
            yield from json.loads(f"[{text}")


def _parsed(match: re.Match[str]) -> Record:
    cat, pid, tid, dur, ts, name, args = match.groups()
    numbers = {"pid": int(pid), "tid": int(tid), "dur": int(dur), "ts": int(ts)}
    return {"cat": cat, **numbers, "ph": "X", "name": unescaped(name), "args": json.loads(args)}


def unescaped(name: str) -> str:
    try:
        return json.loads(f'"{name}"') if "\\" in name else name
    except ValueError:
        return name


def _with_self_times(records: Iterable[Record]) -> Iterator[Record]:
    graph_runs: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for record in records:
        start, own, finished = record["ts"], record.setdefault("dur", 0), graph_runs[record["tid"]]
        record.setdefault("args", {})
        if is_kernel(record) and record["args"].get("op_name") in _RUNS_SUBGRAPHS:
            while finished and finished[-1][0] >= start:
                own -= finished.pop()[1]
        elif record["name"] == _GRAPH_RUN:
            finished.append((start, own))
        elif record["name"] == RUN:
            finished.clear()
        record["self_dur"] = max(own, 0)
        yield record


def is_kernel(record: Record) -> bool:
    return record["cat"] == "Node" and record["name"].endswith(KERNEL_SUFFIX)


def describe_tensors(tensors: Any) -> str:
    """`[{"float": [2, 3]}]` as `float[2,3]`."""
    if not isinstance(tensors, list):
        return ""
    return " ".join(f"{kind}[{','.join(map(str, shape))}]" for tensor in tensors for kind, shape in tensor.items())
