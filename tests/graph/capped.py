"""Running a test's function in a process whose memory and processor time are capped."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

_CHILD = """
import importlib, json, resource, sys
import ortbridge, psutil

module, name, megabytes, seconds, arguments = json.loads(sys.argv[1])
function = getattr(importlib.import_module(module), name)
ortbridge.gradient_model
memory = psutil.Process().memory_info().vms + megabytes * 2**20
seconds += int(sum(psutil.Process().cpu_times()[:2])) + 1
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
print(json.dumps(function(*arguments)))
"""


def run_capped(function, *arguments, megabytes, seconds):
    """The function's result. The caps are on top of what the imports take; exceeding one fails the test."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces these caps")
    call = json.dumps([function.__module__, function.__name__, megabytes, seconds, arguments])
    child = subprocess.run(
        [sys.executable, "-c", _CHILD, call],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"MALLOC_ARENA_MAX": "2"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert child.returncode == 0, f"exit status {child.returncode}\n{child.stderr[-2000:]}"
    return json.loads(child.stdout)
