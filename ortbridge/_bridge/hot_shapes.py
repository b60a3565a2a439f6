"""Which input shapes get graphs of their own.

With static shapes, shape arithmetic folds away and more tuning applies, but each shape costs a build. The
choice depends on counts alone, so a rerun takes the same graphs and rounds the same way.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable

_FIRST_SHAPES = 2  # usually the batch and the short last batch; never dropped
_MOST_LATER_SHAPES = 6
_CALLS_TO_BE_HOT = 4
_MOST_COUNTED = 4096


class HotShapes:
    def __init__(self) -> None:
        self.first: set[Hashable] = set()
        self._later: OrderedDict[Hashable, None] = OrderedDict()
        self._calls: Counter[Hashable] = Counter()
        self._threshold = _CALLS_TO_BE_HOT

    def __contains__(self, shapes: Hashable) -> bool:
        return shapes in self.first or shapes in self._later

    def record(self, shapes: Hashable, *, at_once: bool = False) -> bool:
        """Count a call. Returns whether another shape was dropped to make room."""
        if len(self.first) < _FIRST_SHAPES:
            self.first.add(shapes)
        if shapes in self.first:
            return False
        if shapes in self._later:
            self._later.move_to_end(shapes)
            return False
        if len(self._calls) >= _MOST_COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1
        if self._calls[shapes] < self._threshold and not at_once:
            return False
        del self._calls[shapes]
        self._later[shapes] = None
        if not at_once:
            # Doubling keeps the number of builds logarithmic in the number of calls.
            self._threshold *= 2
        if len(self._later) <= _MOST_LATER_SHAPES:
            return False
        self._later.popitem(last=False)
        return True
