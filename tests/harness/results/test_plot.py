import json
import sys
from dataclasses import asdict

import pytest
from shell import tilestep

from tilestep.harness.measure.bench import Result
from tilestep.harness.results.plot import draw
from tilestep.harness.results.stored import Run

pytest.importorskip("matplotlib")

RESULTS = [
    Result("conv", "short", 2.0, {"tilestep": 3.0, "vLLM": 8.0}),
    Result("conv", "costs $1_ or $2", 10.0, {"tilestep": 11.0}),
    Result("slots", "eager only", None, {}, {"tilestep": 30.0}),
    Result("moe", "on two ranks", None, {"MC2": 70.0}),
]


@pytest.fixture
def content():
    header = {"format": "tilestep-bench", "version": 1, "machine": {"device": "cuda:0 (Some Card)"}}
    return {**header, "results": [asdict(result) for result in RESULTS]}


def stored(folder, content, encoding="utf-8"):
    (folder / "run.json").write_bytes(json.dumps(content).encode(encoding))
    return folder / "run.json"


def test_each_time_is_drawn_against_its_own_limit():
    conv, moe = draw(Run("cuda:0 (Some Card)", RESULTS)).axes
    drawn = {line.get_label(): list(line.get_xdata()) for line in conv.lines}
    assert drawn == {"tilestep": [1.5, 1.1], "vLLM": [4.0], "limit": [1, 1]}
    assert [label.get_text() for label in conv.get_yticklabels()] == ["short", "costs $1_ or $2"]
    assert moe.get_xlabel() == "microseconds" and list(moe.lines[0].get_xdata()) == [70.0]


@pytest.mark.parametrize(("name", "start"), [("out.png", b"\x89PNG"), ("out.SVG", b"<?xml")])
def test_a_stored_run_is_shown_and_drawn_with_no_timing(tmp_path, content, monkeypatch, name, start):
    monkeypatch.delattr("tilestep.cli.bench.measure")
    code, text = tilestep("bench", "conv", "--from", stored(tmp_path, content, "utf-16"), "--plot", tmp_path / name)
    assert code == 0 and "Some Card" in text and "conv: device time" in text and "two ranks" not in text
    assert (tmp_path / name).read_bytes().startswith(start) and len(list(tmp_path.iterdir())) == 2


def test_a_fresh_run_is_drawn_and_can_be_read_back(tmp_path):
    files = ("--json", tmp_path / "run.json", "--plot", tmp_path / "first.png")
    assert tilestep("bench", "slots", "--quick", "--device", "cpu", *files)[0] == 0
    assert tilestep("bench", "--from", tmp_path / "run.json", "--plot", tmp_path / "again.png")[0] == 0
    assert (tmp_path / "first.png").read_bytes() == (tmp_path / "again.png").read_bytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run.pop("format"), "is not a tilestep-bench file"),
        (lambda run: run.update(version=2), "has format version 2"),
        (lambda run: run.pop("version"), 'no "version"'),
        (lambda run: run.update(unit="ms"), "\"unit\": 'ms'"),
        (lambda run: run.pop("machine"), "missing required field `machine`"),
        (lambda run: run.update(results=[]), 'list of "results" is empty'),
        (lambda run: run["results"].append(7), "got `int` - at `$.results[4]`"),
        (lambda run: run["results"][1].pop("times"), "field `times` - at `$.results[1]`"),
        (lambda run: run["results"][0].update(limit=0), '"limit" is 0; expected a positive number'),
        (lambda run: run["results"][0]["times"].update(vLLM="n/a"), "got `str` - at `$.results[0].times"),
        (lambda run: run["results"][0]["times"].pop("tilestep"), 'no time for "tilestep"'),
    ],
)
def test_a_damaged_run_is_named_and_the_old_picture_is_kept(tmp_path, content, damage, message):
    damage(content)
    (tmp_path / "out.png").write_text("old")
    code, text = tilestep("bench", "--from", stored(tmp_path, content), "--plot", tmp_path / "out.png")
    assert code == 2 and "run.json" in text and message in text
    assert (tmp_path / "out.png").read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--plot out.bmp", "ends in .png, .svg, .pdf"),
        ("--plot no/out.png", "does not exist"),
        ("--plot out.png --json out.png", "expected two files"),
        ("--from missing.json", "cannot read missing.json"),
        ("--from run.json --quick", "--quick does not go with --from"),
        ("--from run.json --match nothing", "no case's name contains"),
        ("--from run.json --match eager --plot out.png", "there are 0 timed cases to draw"),
    ],
)
def test_a_mistake_gets_a_message_before_any_timing(tmp_path, content, monkeypatch, arguments, message):
    monkeypatch.chdir(stored(tmp_path, content).parent)
    monkeypatch.delattr("tilestep.cli.bench.measure")
    code, text = tilestep("bench", *arguments.split())
    assert code == 2 and message in text and len(list(tmp_path.iterdir())) == 1


def test_a_missing_matplotlib_is_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    code, text = tilestep("bench", "--plot", tmp_path / "out.png")
    assert code == 2 and "pip install matplotlib" in text
