import re
import runpy

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [(page.name, code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page for page, _ in EXAMPLES])
def test_the_example_runs_as_written(page, code):
    assert "assert " in code, "an example shows its own result"
    exec(compile(code, page, "exec"), {})


def test_the_readme_has_an_example():
    assert "README.md" in dict(EXAMPLES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_performance_tables_are_the_stored_results():
    tool = runpy.run_path(str(ROOT / "tools" / "performance_tables.py"))
    page = tool["PAGE"].read_text()
    assert "| Case |" in page and tool["with_tables"](page) == page
