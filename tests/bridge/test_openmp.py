"""Long runs release torch's idle OpenMP workers, and torch goes on as before."""

import os

import pytest

from ortbridge._bridge.openmp import _pause, is_worth_releasing
from ortbridge._ir.graph import Graph, placeholder
from ortbridge._ir.types import FLOAT, Type
from tests.project.processes import python

SCRIPT = """
import os, signal, time, torch
from ortbridge._bridge.openmp import release_idle_threads

def threads():
    return len(os.listdir("/proc/self/task"))

signal.alarm(120)
torch.set_num_threads(2)
x = torch.ones(2**20)
assert (x + x).sum() == 2**21
if not (child := os.fork()):
    signal.alarm(60)
    release_idle_threads()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
busy = threads()
release_idle_threads()
while threads() == busy:
    time.sleep(0.01)
assert (x + x).sum() == 2**21 and threads() == busy and torch.get_num_threads() == 2
print("done")
"""


def test_only_long_runs_on_several_threads_release_them():
    def worth(size, threads):
        x = placeholder(Type(FLOAT, (size, size)))
        return is_worth_releasing(Graph([x], [x @ x]), threads)

    assert [worth(512, 2), worth(64, 2), worth(512, 1), worth(512, 64)] == [True, False, False, False]


@pytest.mark.slow
@pytest.mark.skipif(_pause(os.getpid()) is None, reason="torch does not run on GNU OpenMP here")
def test_the_workers_end_and_come_back_and_a_forked_child_does_not_wait_for_them(tmp_path):
    assert python("-c", SCRIPT, cwd=tmp_path).strip() == "done"
