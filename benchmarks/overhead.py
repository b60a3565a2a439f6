"""What the hooks cost while none is installed.

Two timings that differ by a fraction of a percent cannot be told apart, so this counts how often one
call asks about hooks, and times the asking by itself.
"""

import contextlib
import statistics
import sys
import time
import timeit
from dataclasses import replace
from unittest import mock

from ortbridge import _events

from .contenders import OURS, maker

_REPEATS = 7


class _CountedHooks(list):
    asked = 0

    def __bool__(self):
        self.asked += 1
        return False


def _count_questions(call):
    """How often `call` tests the hook list, and how often it enters a phase."""
    hooks, phase = _CountedHooks(), mock.Mock(return_value=contextlib.nullcontext())
    stand_ins = [(_events.hooks, hooks), (_events.phase, phase)]
    with contextlib.ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("ortbridge.")]:
            for name, value in list(vars(module).items()):
                for original, stand_in in stand_ins:
                    if value is original:
                        stack.enter_context(mock.patch.object(module, name, stand_in))
        call()
    return hooks.asked, phase.call_count


def _seconds(statement, method):
    timer = timeit.Timer(statement, timer=getattr(time, method.clock), globals=vars(_events))
    number = max(1, int(method.round_seconds / _REPEATS / max(timer.timeit(1), 1e-6)))
    return statistics.median(timer.repeat(_REPEATS, number)) / number


def overhead(workload, method, folder):
    settings = replace(method.settings, gradients="ortbridge")  # this process has the ordinary runtime
    contender = maker(OURS, workload)(workload, workload.prepare(folder), settings)
    contender.call()
    contender.warm_up()
    tests, phases = _count_questions(contender.call)
    if not tests + phases:
        raise RuntimeError(f"{workload.name} never asked about hooks, so the count has lost track of them")
    asking = tests * _seconds("if hooks: pass", method) + phases * _seconds("with phase('step', '', 0): pass", method)
    call = _seconds(contender.call, method)
    return {"workload": workload.name, "questions": tests + phases, "asking": asking, "call": call}
