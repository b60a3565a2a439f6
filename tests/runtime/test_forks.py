import multiprocessing
import threading

import pytest

from ortbridge._model.source import Source
from ortbridge._runtime.forks import ForkSafeLock, inside_runtime
from tests.models import parse

pytestmark = [
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def exit_code_of_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    code = child.exitcode
    child.kill()
    return code


def test_a_child_takes_the_locks_that_another_thread_held():
    lock, is_held, may_leave = ForkSafeLock(), threading.Event(), threading.Event()
    source = Source.load(parse("g (float[1] X) => (float[1] Y) { Y = Neg(X) }"))

    class Slow:
        @property
        def proto(self):
            is_held.set()
            may_leave.wait()
            return source.proto

    def hold():
        with lock:
            Source.output_names.__get__(Slow())  # a cached property, whose lock all instances share

    def use():
        with lock, inside_runtime:
            assert source.output_names == ["Y"]

    holder = threading.Thread(target=hold)
    holder.start()
    is_held.wait()
    try:
        assert exit_code_of_a_child(use) == 0
    finally:
        may_leave.set()
        holder.join()


def test_a_fork_waits_for_runs_in_other_threads():
    is_inside, finished = threading.Event(), []

    def run():
        with inside_runtime:
            is_inside.set()
            threading.Event().wait(0.2)
            with inside_runtime:
                finished.append(True)

    runner = threading.Thread(target=run)
    runner.start()
    is_inside.wait()
    assert exit_code_of_a_child(finished.pop) == 0
    runner.join()
