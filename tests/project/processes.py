"""Running scripts and the code of documentation pages as a user would."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import onnx

from tests.models import parse, randn

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def command(*arguments, cwd, env=None):
    """Its standard output; fails the test with everything it printed."""
    env = os.environ | {"MPLBACKEND": "Agg"} | (env or {})
    done = subprocess.run(list(map(str, arguments)), cwd=cwd, env=env, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout


def python(*arguments, **options):
    return command(sys.executable, *arguments, **options)


def script_of(page, blocks=None):
    """The page's first Python blocks (all by default), each on its own lines so that tracebacks fit the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in list(_BLOCK.finditer(text))[:blocks]:
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + textwrap.dedent(block[2])
    return script


def write_model(folder):
    """The `model.onnx` that the pages assume."""
    model = parse(
        """mlp (float[N, 4] X) => (float[N, 1] Y) {
            product = MatMul(X, W1)
            sum = Add(product, b1)
            hidden = Relu(sum)
            score = MatMul(hidden, W2)
            Y = Add(score, b2)
        }""",
        W1=0.5 * randn(4, 8),
        b1=0.1 * randn(8),
        W2=0.3 * randn(8, 1),
        b2=0.1 * randn(1),
    )
    onnx.save(model, folder / "model.onnx")
