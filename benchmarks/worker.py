"""One contender in a process of its own, so that its threads, memory and first call are its own."""

import contextlib
import gc
import importlib
import math
import os
import pickle
import resource
import subprocess
import sys
import time
import traceback
from importlib import metadata
from pathlib import Path

from .contenders import maker

_LIBRARIES = (
    *("ortbridge", "onnx", "onnxruntime", "onnxruntime-gpu", "onnxruntime-training-cpu"),
    *("numpy", "scikit-learn", "torch", "transformers", "jax"),
)


class WorkerError(Exception):
    """The contender failed; `details` holds its traceback."""

    def __init__(self, message, details=""):
        super().__init__(message)
        self.details = details


class Worker:
    """The runner's end: `ask` calls a method of `Bench` in the other process."""

    def __init__(self, python, threads, cache):
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parent.parent,
            env=os.environ | limits | {"TORCHINDUCTOR_CACHE_DIR": str(cache)},
        )
        if hasattr(os, "sched_setaffinity"):  # JAX has no other limit on its threads
            os.sched_setaffinity(self._process.pid, sorted(os.sched_getaffinity(0))[-threads:])

    def send(self, method, *arguments):
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()

    def receive(self):
        try:
            failure, answer = pickle.load(self._process.stdout)
        except EOFError:
            raise WorkerError(f"its process ended with status {self._process.wait()}") from None
        if failure:
            raise WorkerError(failure, answer)
        return answer

    def ask(self, method, *arguments):
        self.send(method, *arguments)
        return self.receive()

    def close(self):
        self._process.kill()
        self._process.communicate()


class Bench:
    def load(self, name, workload):
        """Import what the contender needs, which is neither timed nor counted as its memory."""
        self._make = maker(name, workload)
        for library in workload.torch_imports if name.startswith("torch") else ():
            importlib.import_module(library)
        self._after_imports = _peak_memory()
        versions = {}
        for library in _LIBRARIES:
            if library.split("-")[0].replace("scikit", "sklearn") in sys.modules:
                with contextlib.suppress(metadata.PackageNotFoundError):
                    versions[library] = metadata.version(library)
        return versions

    def first_call(self, workload, case, settings, clock):
        self._clock = getattr(time, clock)
        start = self._clock()
        self._contender = self._make(workload, case, settings)
        loaded = self._clock()
        self._outcome = self._contender.call()
        self._contender.wait()
        return {"first_call": self._clock() - start, "loading": loaded - start}

    def warm_up(self):
        start = self._clock()
        self._contender.warm_up()
        self._contender.wait()
        return self._clock() - start

    def round(self, seconds):
        """The mean time of as many calls as fill `seconds`."""
        call, calls, repeat = self._contender.call, 0, 1
        start = self._clock()
        while True:
            for _ in range(repeat):
                self._outcome = None  # or two calls' results would be alive at once
                self._outcome = call()
            self._contender.wait()
            calls += repeat
            elapsed = self._clock() - start
            if elapsed >= seconds:
                return elapsed / calls
            repeat = min(10 * calls, math.ceil((seconds - elapsed) * calls / max(elapsed, 1e-6)))

    def memory(self):
        peak = _peak_memory()
        return {"peak_memory": peak, "working_memory": peak - self._after_imports}

    def result(self):
        return self._contender.result(self._outcome)


def _peak_memory():
    """The most bytes that were ever resident."""
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss starts from the parent's size
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _let_threads_go_idle(pause=0.01, patience=1.0):
    """Thread pools spin for a while after their work, on the cores that the next contender needs."""
    for _ in range(int(patience / pause)):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    bench = Bench()
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = None, getattr(bench, method)(*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", traceback.format_exc()
        if method in ("load", "warm_up"):
            gc.collect()
        _let_threads_go_idle()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
