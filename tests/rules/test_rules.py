import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import ortbridge._autodiff.rules  # noqa: F401
from ortbridge._autodiff.custom import OWN_DOMAIN
from ortbridge._autodiff.registry import LOWERINGS, RULES
from ortbridge._ir.inference import _TYPE_RULES
from ortbridge._tracing.expansions.registry import EXPANSIONS
from tests.special import IS_OLD_RUNTIME

from . import harness
from .samples import SAMPLES, TESTED_ELSEWHERE

BUILT_IN = {key for key in (*RULES, *LOWERINGS, *EXPANSIONS) if key[0] != OWN_DOMAIN}


def _ids():
    seen = Counter()
    for sample in SAMPLES:
        seen[sample.op_type] += 1
        yield f"{sample.op_type}-{seen[sample.op_type]}"


every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=list(_ids()))


def test_every_rule_has_a_sample():
    sampled = {(sample.domain, sample.op_type) for sample in SAMPLES}
    assert {key for key in BUILT_IN - sampled if key[1] not in TESTED_ELSEWHERE} == set()


@pytest.mark.slow
@pytest.mark.skipif(IS_OLD_RUNTIME, reason="it lacks some of the operators")
@pytest.mark.parametrize("module", sorted(set(TESTED_ELSEWHERE.values())))
def test_rules_that_are_tested_elsewhere_run_there(module):
    here = Path(__file__).parent
    claimed = " ".join(op_type for op_type, place in TESTED_ELSEWHERE.items() if place == module)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.rules.recording", str((here / module).resolve())]
    environment = os.environ | {"RULES_TO_SEE": claimed}
    result = subprocess.run(command, cwd=here.parents[1], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-2000:]


def test_what_reading_a_model_needs_is_registered_by_the_graph_layer():
    """The rules are imported later, so a process's first model would be read differently."""
    modules = {function.__module__ for function in (*_TYPE_RULES.values(), *EXPANSIONS.values())}
    assert {module for module in modules if module.startswith("ortbridge._autodiff.")} == set()


@every_sample
@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_gradient(sample, shapes):
    harness.check_sample(sample, dynamic=shapes == "dynamic")


@every_sample
def test_second_order(sample):
    harness.check_second_order(sample)


@every_sample
@pytest.mark.parametrize("dtype", [np.float64, np.float16], ids=["float64", "float16"])
def test_precision(sample, dtype):
    harness.check_precision(sample, dtype)
