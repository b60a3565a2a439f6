"""The recipes' page quotes the examples, which the slow tests run."""

import re

import pytest

from tests.project.processes import ROOT

SECTIONS = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8").split("\n## ")[1:]


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_each_quoted_line_is_in_its_example(section):
    example = (ROOT / re.search(r"examples/\w+\.py", section)[0]).read_text(encoding="utf-8")
    quoted = re.search(r"```py\n(.*?)```", section, re.DOTALL)[1]
    assert {line.strip() for line in quoted.splitlines()} - {line.strip() for line in example.splitlines()} <= {"..."}
