from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import ortbridge._autodiff.rules  # noqa: F401
from ortbridge._autodiff.registry import LOWERINGS, RULES
from ortbridge._graph.expansions.registry import EXPANSIONS
from ortbridge._graph.inference import _TYPE_RULES

from . import harness
from .samples import SAMPLES, TESTED_ELSEWHERE

BUILT_IN = {*RULES, *LOWERINGS, *EXPANSIONS}


def _ids():
    seen = Counter()
    for sample in SAMPLES:
        seen[sample.op_type] += 1
        yield f"{sample.op_type}-{seen[sample.op_type]}"


every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=list(_ids()))


def test_every_rule_has_a_sample():
    sampled = {(sample.domain, sample.op_type) for sample in SAMPLES}
    assert {key for key in BUILT_IN - sampled if key[1] not in TESTED_ELSEWHERE} == set()
    for op_type, module in TESTED_ELSEWHERE.items():
        assert op_type in (Path(__file__).parent / module).read_text()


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
