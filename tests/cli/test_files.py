import json
import os
import shutil
from unittest import mock

import pytest
from helpers import ROOT, run_python
from shell import tilestep

from tilestep import FileError, load_tuned
from tilestep._core.files import read_json, write_json
from tilestep._core.tuned_file import read_entries
from tilestep.harness.measure.bench import Result
from tilestep.harness.results.serving_file import ServingRun
from tilestep.harness.results.stored import Run

STORED = ROOT / "docs" / "results" / "cpu.json"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "option", ["bench --json", "bench --from", "bench --layer", "tune --output", "compare m --text"]
)
@pytest.mark.parametrize("name", ["loop", "long" * 80, "."], ids=["loop", "long", "folder"])
def test_a_path_that_cannot_be_a_file_is_named(tmp_path, option, name):
    (tmp_path / "loop").symlink_to("loop")
    code, text = tilestep(*option.split(), name)
    assert code == 2 and name in text.partition("error:")[2]


def test_an_unknown_home_folder_is_named():
    with pytest.raises(FileError, match="cannot read ~no-such-user/tuned"):
        load_tuned("~no-such-user/tuned.json")


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    write_json(tmp_path / "link", "kind", 1, {})
    assert "kind" in (tmp_path / "real").read_text() and (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "kept").write_text("old")
    monkeypatch.setattr(os, "access", lambda path, mode: path.is_dir())  # Root may write whatever the mode.
    with pytest.raises(FileError, match="kept: it is read-only"):
        write_json(tmp_path / "kept", "kind", 1, {})
    assert (tmp_path / "kept").read_text() == "old"


@pytest.mark.parametrize("option", ["bench slots --quick --json", "compare m --save-layer", "tune --output"])
@pytest.mark.parametrize(
    "data", [b"notes", b'{"model_type": "mixtral"}', b"\2\0\0\0\0\0\0\0{}"], ids=["text", "config", "weights"]
)
def test_a_file_of_another_kind_is_not_replaced(tmp_path, option, data):
    (tmp_path / "mine").write_bytes(data)
    code, text = tilestep(*option.split(), "mine")
    assert code == 2 and "mine" in text and (tmp_path / "mine").read_bytes() == data


def test_a_picture_does_not_replace_its_own_input(tmp_path):
    shutil.copy(STORED, "run.png")
    code, text = tilestep("bench", "--from", "run.png", "--plot", tmp_path / "run.png")
    assert code == 2 and "also the input" in text and (tmp_path / "run.png").read_bytes() == STORED.read_bytes()


def test_an_interrupted_run_keeps_its_own_results_and_the_earlier_ones(tmp_path, monkeypatch):
    result, command = Result("conv", "new", 1.0, {"tilestep": 2.0}), ("bench", "--quick", "--device", "cpu", "--json")
    shutil.copy(STORED, "old.json")
    for name, kept in (("new.json", "new.json"), ("old.json", "old.json.partial")):
        monkeypatch.setattr("tilestep.cli.bench.measure", mock.Mock(side_effect=[result, KeyboardInterrupt]))
        assert tilestep(*command, name)[0] != 0 and Run.read(tmp_path / kept).results == [result]
        assert "this run is incomplete" in tilestep("bench", "conv", "--from", kept)[1]
    assert (tmp_path / "old.json").read_bytes() == STORED.read_bytes()

    monkeypatch.setattr("tilestep.cli.bench.measure", mock.Mock(return_value=result))
    assert tilestep(*command, "old.json")[0] == 0 and Run.read(tmp_path / "old.json").results[-1] == result
    assert not (tmp_path / "old.json.partial").exists()
    assert Run.read(tmp_path / "old.json").complete and Run.read(STORED).complete


def test_json_that_another_program_saved_is_read_or_named(tmp_path):
    text = '{"format": "kind", "version": 1.0, "card": "café"}'
    (tmp_path / "mine").write_text(text, "utf-16")
    assert read_json(tmp_path / "mine", "kind", 1, dict)[0]["card"] == "café"
    (tmp_path / "mine").write_text(text, "cp1252")
    with pytest.raises(FileError, match=r"mine is not Unicode text .* save it as UTF-8"):
        read_json(tmp_path / "mine", "kind", 1, dict)


def test_text_that_the_terminal_cannot_encode_is_escaped(tmp_path):
    (tmp_path / "run.json").write_text(STORED.read_text().replace("Granite", "岩"), "utf-8")
    done = run_python("-m", "tilestep", "bench", "--from", tmp_path / "run.json", PYTHONIOENCODING="ascii")
    assert done.returncode == 0 and r"\u5ca9 int8" in done.stdout


@pytest.mark.parametrize(
    "spelling", [{"parse_int": float}, {"parse_int": str, "parse_float": str}], ids=["12.0", "text"]
)
@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("tests/stored/bench-version-1.json", Run.read),
        ("tests/stored/tuned-version-1.json", read_entries),
        ("docs/results/serving/h200-fp8.json", ServingRun.read),
    ],
)
def test_numbers_that_another_tool_wrote_in_its_own_way_are_the_same(tmp_path, name, read, spelling):
    (tmp_path / "copy.json").write_text(json.dumps(json.loads((ROOT / name).read_text(), **spelling)))
    assert read(tmp_path / "copy.json") == read(ROOT / name)


def test_a_family_in_another_letter_case_is_still_that_family(tmp_path):
    stored = ROOT / "tests/stored/bench-version-1.json"
    (tmp_path / "copy.json").write_text(stored.read_text().replace('"conv"', '" Conv"'))
    assert Run.read(tmp_path / "copy.json") == Run.read(stored)
