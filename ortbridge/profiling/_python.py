"""cProfile's results as text, as a table and as a call tree."""

from __future__ import annotations

import cProfile
import io
import itertools
import pstats
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import InputError
from ._phase_functions import require_free_profiler
from ._table import Table, shortened

_Key = tuple[str, int, str]
_CleanText = Callable[[str], str | None] | None


def profile(fn: Callable[[], object], sort: str = "cumulative") -> tuple[pstats.Stats, str]:
    """Run `fn()` under cProfile, and return the statistics with their usual report as text."""
    orders = sorted(pstats.Stats.sort_arg_dict_default)
    if sort not in orders:
        raise InputError(f"sort must be one of {', '.join(orders)}, but got {sort!r}")
    require_free_profiler()
    profiler = cProfile.Profile()
    profiler.runcall(fn)
    report = io.StringIO()
    pstats.Stats(profiler, stream=report).sort_stats(sort).print_stats()
    return pstats.Stats(profiler).sort_stats(sort), report.getvalue()


def _entries(stats: Any) -> dict[_Key, Any]:
    if not isinstance(stats, pstats.Stats):
        raise InputError(f"expected the pstats.Stats that profile() returns first, but got {type(stats).__name__}")
    return vars(stats)["stats"]


def _place(key: _Key, clean_text: _CleanText) -> str:
    file, line, _ = key
    cleaned = clean_text(file) if clean_text else None
    return f"{file if cleaned is None else cleaned}:{line}"


def profile2df(stats: pstats.Stats, clean_text: _CleanText = None) -> Any:
    """A DataFrame with a row for each function, the one with the most time of its own first.

    `ncalls1` leaves out recursive calls and `ncalls2` counts all. `tin` is the seconds in the function
    itself, and `tall` includes what it calls. `cum_tin` is the running sum of `tin` down the table.
    `cum_tall` equals `tall`, which is cumulative already: a sum would count a callee again for each caller.
    """
    rows = [
        {"fct": key[2], "file": _place(key, clean_text), "ncalls1": outer, "ncalls2": calls, "tin": tin, "tall": tall}
        for key, (outer, calls, tin, tall, _) in sorted(_entries(stats).items(), key=lambda item: -item[1][2])
    ]
    for row, total in zip(rows, itertools.accumulate(row["tin"] for row in rows), strict=True):
        row.update(cum_tin=total, cum_tall=row["tall"])
    return Table(("fct", "file", "ncalls1", "ncalls2", "tin", "cum_tin", "tall", "cum_tall"), rows).to_frame()


class Call(NamedTuple):
    """The part of a function's calls and time that one caller caused."""

    callee: CallNode
    ncalls1: int
    ncalls2: int
    tin: float
    tall: float


@dataclass(eq=False)
class CallNode:
    """A function, with the amounts of `profile2df` and the `calls` that it makes, slowest first."""

    fct: str
    file: str
    ncalls1: int
    ncalls2: int
    tin: float
    tall: float
    calls: list[Call] = field(default_factory=list, repr=False)

    def as_call(self) -> Call:
        return Call(self, self.ncalls1, self.ncalls2, self.tin, self.tall)

    def to_text(self, fct_width: int = 60) -> str:
        """The tree below this function. Each function is unfolded once; later mentions end in `+++`."""
        lines = [f"{'function':<{fct_width}} {'calls':>13} {'own':>10} {'total':>10}  file"]
        for depth, call, is_folded in self._walk():
            indent = "  " * min(depth, fct_width // 4)
            name = (
                shortened(_brief(call.callee.fct), max(fct_width - len(indent) - 4 * is_folded, 4)) + " +++" * is_folded
            )
            count = str(call.ncalls2) if call.ncalls1 == call.ncalls2 else f"{call.ncalls2}/{call.ncalls1}"
            amounts = f"{count:>13} {call.tin:10.6f} {call.tall:10.6f}"
            lines.append(f"{indent + name:<{fct_width}} {amounts}  {call.callee.file}".rstrip())
        return "\n".join(lines)

    def _walk(self) -> Iterator[tuple[int, Call, bool]]:
        unfolded: set[CallNode] = set()
        pending = [(0, self.as_call())]
        while pending:
            depth, call = pending.pop()
            is_repeat = call.callee in unfolded
            yield depth, call, is_repeat and bool(call.callee.calls)
            if not is_repeat:
                unfolded.add(call.callee)
                pending.extend((depth + 1, inner) for inner in reversed(call.callee.calls))


def _brief(name: str) -> str:
    """A built-in's dotted name, in place of cProfile's description."""
    name = re.sub(r"^<method '(\w+)' of '([\w.]+)' objects>$", r"\2.\1", name)
    return re.sub(r"^<built-in method ([\w.]+)>$", r"\1", name)


def profile2graph(stats: pstats.Stats, clean_text: _CleanText = None) -> tuple[CallNode, dict[_Key, CallNode]]:
    """The root of the call tree, and every function's node by `(file, line, name)`.

    `clean_text(file)` shortens file names; if it returns None the name stays as it is.
    """
    entries = {key: entry for key, entry in _entries(stats).items() if "_lsprof.Profiler" not in key[2]}
    nodes = {key: CallNode(key[2], _place(key, clean_text), *entry[:4]) for key, entry in entries.items()}
    for key, entry in entries.items():
        for caller, (calls, outer, tin, tall) in entry[4].items():  # here cProfile lists all calls first
            if caller in nodes:
                nodes[caller].calls.append(Call(nodes[key], outer, calls, tin, tall))
    for node in nodes.values():
        node.calls.sort(key=lambda call: -call.tall)
    # A function was entered from outside if its callers do not account for all of its calls.
    called = dict.fromkeys(nodes.values(), 0)
    for call in (call for node in nodes.values() for call in node.calls):
        called[call.callee] += call.ncalls2
    roots = sorted((node for node in nodes.values() if called[node] < node.ncalls2), key=lambda node: -node.tall)
    if len(roots) == 1:
        return roots[0], nodes
    return CallNode("<all>", "", 1, 1, 0.0, sum(r.tall for r in roots), [r.as_call() for r in roots]), nodes
