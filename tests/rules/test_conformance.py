import re
from collections import Counter

import onnx
import pytest

from . import conformance, operator_table

NEWEST_OPSET = operator_table.OPSETS[""]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < NEWEST_OPSET, reason="this onnx lacks some listed operators")
def test_operator_page_is_current():
    page = operator_table.PAGE.read_text(encoding="utf-8")
    assert page == operator_table.current_page(), "run: python -m tests.rules.operator_table"


@pytest.mark.slow
@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_onnx_node_cases(shapes):
    verdicts = [conformance.judge(case, dynamic=shapes == "dynamic") for case in conformance.cases()]
    assert {verdict.case: verdict.detail for verdict in verdicts if verdict.result == "wrong"} == {}
    listed = set(re.findall(r"`(test_\w+)`", operator_table.PAGE.read_text(encoding="utf-8")))
    judged = {verdict.case: verdict.result for verdict in verdicts if verdict.result in ("right", "refused")}
    # An older runtime or onnx has fewer cases to judge.
    assert {case for case, result in judged.items() if result == "refused"} == listed & judged.keys()
    counts = Counter(judged.values())
    assert counts["right"] >= max(500, 0.98 * counts.total())
