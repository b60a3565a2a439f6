"""A pytest plugin that ends the run, with status 0, once passing tests have used the rules of some operators.

The environment variable RULES_TO_SEE names those. If the tests end first, the status is 1.
"""

import os
from dataclasses import replace
from functools import wraps

import pytest

import ortbridge._autodiff.rules  # noqa: F401
from ortbridge._autodiff.registry import LOWERINGS, RULES
from ortbridge._tracing.expansions.registry import EXPANSIONS

_unseen = set(os.environ["RULES_TO_SEE"].split())
_used = set()


def _recorded(op_type, function):
    @wraps(function)
    def record(*arguments, **keywords):
        result = function(*arguments, **keywords)
        if result is not None:
            _used.add(op_type)
        return result

    return record


def pytest_configure():
    for key, rule in RULES.items():
        RULES[key] = replace(rule, function=_recorded(key[1], rule.function))
    for key in LOWERINGS.keys() - RULES.keys():
        LOWERINGS[key] = replace(LOWERINGS[key], function=_recorded(key[1], LOWERINGS[key].function))
    for key in EXPANSIONS.keys() - RULES.keys():
        EXPANSIONS[key] = _recorded(key[1], EXPANSIONS[key])


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _unseen.difference_update(_used)
    _used.clear()
    if not _unseen:
        pytest.exit("every rule has run", 0)


def pytest_sessionfinish(session):
    if _unseen:
        print("\nno passing test ran the rule of", *sorted(_unseen))
        session.exitstatus = 1
