import re
import runpy
import shlex

import pytest
import typer
from helpers import ROOT

from tilestep.cli import app

PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.S)
    return [(name, code) for name, page in PAGES.items() for code in pattern.findall(page.read_text())]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


EXAMPLES = blocks("python")
COMMANDS = [line for _, code in blocks("sh") for line in re.findall(r"\btilestep (.*)", code.replace("\\\n", " "))]


@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page for page, _ in EXAMPLES])
def test_the_example_runs_as_written(page, code):
    assert "assert " in code, "an example shows its own result"
    exec(compile(code, page, "exec"), {})


@pytest.mark.parametrize("name", ["README.md", *(name for name in PAGES if "operators" in name)])
def test_the_readme_and_each_operator_show_an_example_before_any_signature(name):
    assert re.search(r"```(python|text)", PAGES[name].read_text())[1] == "python"


@pytest.mark.parametrize("line", COMMANDS)
def test_the_command_has_those_options(line):
    name, *arguments = shlex.split(line, comments=True)
    context = typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert context.params


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_performance_tables_are_the_stored_results():
    tool = runpy.run_path(str(ROOT / "tools" / "performance_tables.py"))
    assert set(tool["PAGES"]) == {page for page in PAGES.values() if tool["TABLE"].search(page.read_text())}
    for page in tool["PAGES"]:
        assert tool["with_tables"](page.read_text()) == page.read_text()
    assert tool["gains"]() == tool["GAINS"].read_text()
