"""Every example and every Python block of the documentation runs."""

import pytest

from .processes import ROOT, python, script_of, write_model

pytestmark = pytest.mark.slow

PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))) if script_of(page)]
EXAMPLES = sorted((ROOT / "examples").glob("[!_]*.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    script, folder = tmp_path / "page.py", tmp_path / "empty"
    script.write_text(script_of(page), encoding="utf-8")
    folder.mkdir()
    write_model(folder)
    python(script, cwd=folder)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_runs_and_writes_only_below_out(example, tmp_path):
    python(example, "--small", "--out", "results", cwd=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {"results"}
