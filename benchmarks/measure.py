"""The method: one process for each contender, interleaved rounds, and no figure without agreement."""

import contextlib
import sys
import tempfile
import time
from dataclasses import asdict, dataclass

from .agreement import difference
from .contenders import OURS, TRAINING_RUNTIME, Settings
from .worker import Worker, WorkerError


@dataclass(frozen=True)
class Method:
    settings: Settings
    training_python: str
    clock: str = "perf_counter"
    round_seconds: float = 0.2
    fewest_rounds: int = 3
    most_rounds: int = 9
    enough_seconds: float = 6.0  # once the rounds have taken this long, the fewest will do

    def python_for(self, name):
        needs_training = name == TRAINING_RUNTIME or (name == OURS and self.settings.gradients == "onnxruntime")
        return self.training_python if needs_training else sys.executable


class Race:
    """ortbridge and some peers, each in a process that lives until the `with` block ends."""

    def __init__(self, peers, method):
        self._names, self._method = [OURS, *peers], method

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory())
            self._workers = {}
            for name in self._names:
                self._workers[name] = Worker(self._method.python_for(name), self._method.settings.threads, self._folder)
                stack.callback(self._workers[name].close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def run(self, workload):
        """The record of one workload. A contender that fails or disagrees gets an `error` and no times."""
        method = self._method
        figures = {name: {} for name in self._names}

        def running():
            return [name for name in self._names if "error" not in figures[name] and "error" not in figures[OURS]]

        def each(step, names=None):
            for name in names or running():
                try:
                    step(self._workers[name], figures[name])
                except WorkerError as error:
                    figures[name] = {"error": str(error), "traceback": error.details}

        for name, worker in self._workers.items():
            worker.send("load", name, workload)  # they import while the model is prepared
        case = workload.prepare(self._folder)
        each(lambda worker, own: own.update(versions=worker.receive(), times=[]))
        each(lambda w, own: own.update(w.ask("first_call", workload, case, method.settings, method.clock)))
        each(lambda worker, own: own.update(warm_up=worker.ask("warm_up")))
        deadline = time.monotonic() + method.enough_seconds
        for number in range(method.most_rounds):
            if number >= method.fewest_rounds and time.monotonic() > deadline:
                break
            order = running()[:: -1 if number % 2 else 1]
            each(lambda worker, own: own["times"].append(worker.ask("round", method.round_seconds)), order)
        each(lambda worker, own: own.update(worker.ask("memory")))
        each(lambda worker, own: own.update(result=worker.ask("result")))
        judge(figures, workload)
        return {"workload": workload.name, "kind": workload.kind, "definition": asdict(workload), "contenders": figures}


def judge(figures, workload):
    """Take the results out of `figures`, and the times of each peer whose result is not ours."""
    results = {name: own.pop("result") for name, own in figures.items() if "result" in own}
    for name, result in results.items():
        if workload.kind == "fit":
            figures[name]["losses"] = result["losses"]["curve"].tolist()
        if name != OURS and OURS in results:
            distance, where = difference(results[OURS], result)
            figures[name]["difference"] = distance
            if distance > workload.tolerance:
                figures[name] = {"error": f"disagrees with {OURS} by {distance:.2g} in {where}", "disagrees": True}
