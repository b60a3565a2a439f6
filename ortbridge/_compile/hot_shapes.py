"""Which input shapes get graphs of their own.

With static shapes, shape arithmetic folds away and more tuning applies, but each shape costs a build. The
choice depends on counts alone, so a rerun takes the same graphs and rounds the same way.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Sequence

Shapes = tuple[Sequence[int], ...]

_MOST_LATER_SHAPES = 6
_MOST_COUNTED = 4096
# A build costs as much as a few calls, or some tens of them. It pays that back soon where a pass needs static
# sizes, as some convolutions' do. Otherwise it saves a few percent of each call.
_CALLS_TO_BE_HOT = {True: 4, False: 1024}


class HotShapes:
    def __init__(self) -> None:
        self.first: list[Shapes] = []  # those of the first call and of its short last batch; never dropped
        self.static_is_much_faster = False
        self._later: OrderedDict[Shapes, None] = OrderedDict()
        self._calls: Counter[Shapes] = Counter()
        self._patience = 1

    def __contains__(self, shapes: Shapes) -> bool:
        return shapes in self.first or shapes in self._later

    def record(self, shapes: Shapes, *, at_once: bool = False) -> bool:
        """Count a call. Returns whether another shape was dropped to make room."""
        if shapes in self._later:
            self._later.move_to_end(shapes)
        elif shapes not in self.first:
            if self.first and (len(self.first) > 1 or self._calls or not _differ_in_rows(shapes, self.first[0])):
                return self._count(shapes, at_once)
            self.first.append(shapes)
        return False

    def _count(self, shapes: Shapes, at_once: bool) -> bool:
        if len(self._calls) >= _MOST_COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1
        if not at_once:
            if self._calls[shapes] < self._patience * _CALLS_TO_BE_HOT[self.static_is_much_faster]:
                return False
            self._patience *= 2  # which keeps the number of builds logarithmic in the number of calls
        del self._calls[shapes]
        self._later[shapes] = None
        if len(self._later) <= _MOST_LATER_SHAPES:
            return False
        self._later.popitem(last=False)
        return True


def _differ_in_rows(a: Shapes, b: Shapes) -> bool:
    return all(tuple(p[1:]) == tuple(q[1:]) for p, q in zip(a, b, strict=True))
