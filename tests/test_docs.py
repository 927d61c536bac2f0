import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import typer
from helpers import ROOT

from tilestep.cli import app

PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
USER_PAGES = {name: page for name, page in PAGES.items() if "contributing" not in name}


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


def needs_only_a_cpu(line):
    """The others need an engine, a GPU, a download, or a file that such a command writes."""
    return re.match(r"tilestep (check|bench|explain)\b", line) and "--layer" not in line


@pytest.mark.slow
def test_the_commands_that_need_only_a_cpu_run_as_written(tmp_path):
    lines = [line for name, code in blocks("sh") if name in USER_PAGES for line in code.splitlines()]
    commands = dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines if needs_only_a_cpu(line))
    assert commands
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    for command in commands:  # In order, since one reads the file of another.
        done = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, f"{shlex.join(command)}: {done.stderr.decode()}"


def test_the_manual_is_short():
    lengths = {name: len(page.read_text().splitlines()) for name, page in USER_PAGES.items()}
    assert sum(lengths.values()) <= 1500 and max(lengths.values()) <= 300, lengths


@pytest.mark.parametrize("name", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(name):
    page = ROOT / name
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_performance_tables_are_the_stored_results():
    tool = runpy.run_path(str(ROOT / "tools" / "performance_tables.py"))
    has_figures = re.compile(f"{tool['TABLE'].pattern}|{tool['MODEL_ROW'].pattern}").search
    assert set(tool["PAGES"]) == {page for page in PAGES.values() if has_figures(page.read_text())}
    for page in tool["PAGES"]:
        assert tool["with_tables"](page.read_text()) == page.read_text()
    assert tool["gains"]() == tool["GAINS"].read_text()
