import json
import os
import time
from dataclasses import asdict, replace

import pytest
import torch
from helpers import CPU, ROOT
from shell import tilestep

from tilestep import FileError, load_tuned
from tilestep._core import files
from tilestep._core.tuned_file import TunedKey
from tilestep._runtime import tuned
from tilestep._runtime.pipeline import Pipeline
from tilestep._runtime.target import INTERPRETER, kernel_target
from tilestep._runtime.tuned import TunedTable, active_table
from tilestep.formats.matmul.moe_tiles import MoeShape, MoeTiles
from tilestep.harness.cases import Mismatch
from tilestep.harness.families import FAMILIES
from tilestep.harness.families.base import TuneSizes, grid
from tilestep.harness.families.moe.cases import MoeCase
from tilestep.harness.measure import tune
from tilestep.harness.measure.machine import Machine
from tilestep.harness.measure.processes import JobFailed, Worker
from tilestep.moe import tiles as moe_tiles
from tilestep.moe.activations import Activation
from tilestep.moe.operands import PlannedExperts
from tilestep.recurrent.conv.tiles import ConvShape, choose_tiles

SHAPE = ConvShape("prefill", 512, 4, 2, "large")
SIZES = TuneSizes(torch.bfloat16, 1024, 4, 64, 32, 8, 2, 2, "int8", [3, 40], (1, 2, 16, 128))


@pytest.fixture(autouse=True)
def built_in_tiles_afterwards():
    yield
    load_tuned(None)


def small_searches(target):
    targets = {"conv": replace(target, cores=1), "slots": target, "moe": target}
    return [search for name, each in targets.items() for search in FAMILIES[name].searches(SIZES, each)]


@pytest.mark.parametrize("format", ["fp8", "fp8_block 128 128", "int4 32 0", "mxfp4", "nvfp4"])
def test_each_format_is_tuned_under_the_key_that_its_calls_look_up(format, tmp_path):
    (search,) = FAMILIES["moe"].searches(replace(SIZES, format=format, tokens=[7]), INTERPRETER)
    assert f"format={format.split()[0]} " in search.key.shape
    tune.store(tmp_path / "tuned.json", search.key, {"block_m": 128})
    load_tuned(tmp_path / "tuned.json")
    weights = search.case.weights(torch.device("cpu"))
    assert PlannedExperts.of(weights, Activation(), 7, 2, 8, INTERPRETER).tiles.block_m == 128


@pytest.mark.interpreter
def test_a_few_fp8_tokens_share_one_search_whose_tiles_reach_their_kernels(tmp_path, monkeypatch):
    launches = []
    monkeypatch.setattr(Pipeline, "build", lambda one: launches.extend(one.launches) or (lambda *_: None))
    (search,) = FAMILIES["moe"].searches(replace(SIZES, format="fp8", tokens=[1, 3]), INTERPRETER)
    tune.store(tmp_path / "tuned.json", search.key, {"up_warps": 1, "down_warps": 16})
    load_tuned(tmp_path / "tuned.json")
    search.case.run(search.case.arguments(torch.device("cpu"), "triton"))
    assert [launch.warps for launch in launches] == [1, 16]


@pytest.mark.interpreter
def test_the_delta_rule_is_tuned_under_the_keys_that_its_calls_look_up(tmp_path, monkeypatch):
    launches = []
    monkeypatch.setattr(Pipeline, "build", lambda one: launches.extend(one.launches) or (lambda *_: None))
    searches = FAMILIES["delta"].searches(SIZES, INTERPRETER)
    kinds = [search.key.kernel.removeprefix("delta-") for search in searches]
    assert kinds == ["update", "ring", "ring-decode", "scan", "scan"]
    # For each kind of key: the tiles to store, its kernel, and the warps that the kernel must then have.
    effects = {
        "delta-update": ({"warps": 4}, "delta_update", 4),
        "delta-ring": ({"warps": 16}, "delta_ring_apply", 16),  # So small a batch takes at least 8 in any case.
        "delta-ring-decode": ({"warps": 4}, "delta_ring_decode", 4),
        "delta-scan": ({"groups": 4}, "delta_scan", 16),
    }
    for search in searches:
        tiles, kernel, warps = effects[search.key.kernel]
        tune.store(path := tmp_path / f"{len(launches)}.json", search.key, tiles)
        load_tuned(path)
        search.case.run(search.case.arguments(torch.device("cpu"), "triton"))
        assert {launch.kernel.fn.__name__: launch.warps for launch in launches}[kernel] == warps


def test_a_table_changes_the_tiles_for_its_own_card_alone(tmp_path):
    path, default = tmp_path / "tuned.json", choose_tiles(SHAPE, INTERPRETER)
    tune.store(path, SHAPE.key(INTERPRETER), {"tokens": 32})
    tune.store(path, TunedKey("another card", "slots", "size=small"), {"tokens": 64})
    load_tuned(path)
    assert choose_tiles(SHAPE, INTERPRETER) == replace(default, tokens=32)
    assert choose_tiles(SHAPE, replace(INTERPRETER, name="another card")) == default
    assert len(active_table().entries) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_by_another_editor_reads_the_same(tmp_path, encoding):
    path = tmp_path / "tuned.json"
    tune.store(path, SHAPE.key(INTERPRETER), {"tokens": 32})
    before = TunedTable.read(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert TunedTable.read(path) == before


def entry(tiles, **changes):
    return {**SHAPE.key(INTERPRETER)._asdict(), "tiles": tiles, **changes}


def table_text(tiles, **changes):
    return json.dumps({"format": "tilestep-tuned", "version": 1, "entries": [entry(tiles)], **changes})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        (table_text({})[:-5], "not valid JSON"),
        ("[1]", "not a tilestep-tuned file"),
        (table_text({}, version=3), "format version 3"),
        (table_text({}, entries=None), r"Expected `array`, got `null` - at `\$.entries`"),
        (table_text({"tokens": "many"}), r"Expected `int`, got `str` - at `\$.entries\[0\].tiles"),
        (table_text({}, entries=[entry({}, card="NVIDIA H200 ")]), r"the card 'NVIDIA H200 ' - at `\$.entries\[0\]"),
        (table_text({}, entries=[entry({}, kernel="MoE")]), "no call has the kernel 'MoE'"),
        (table_text({}, entries=[entry({}, shape="dim=512\xa0width=4")]), "no call has the shape"),
        (table_text({}, entries=[entry({"tokens": 8}), entry({"tokens": 4})]), "entry 2 repeats an earlier one"),
        (table_text({}, entries=[entry({"tokens": 8}), entry({}, card="Interpreter")]), "entry 2 repeats"),
        (table_text({}, entries=[entry({"tokens": 24}, card="Interpreter")]), "tokens is 24"),
        (table_text({"tokens": 24}), "tokens is 24; expected a power of two"),
        (table_text({"colour": 1}), "colour"),
    ],
)
def test_a_damaged_table_is_named(tmp_path, text, message):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(FileError, match=f"mine.json.*{message}"):
        load_tuned(tmp_path / "mine.json")
        choose_tiles(SHAPE, INTERPRETER)


@pytest.mark.filterwarnings("error")
def test_a_card_may_be_typed_in_any_letter_case(tmp_path):
    path, key = tmp_path / "tuned.json", SHAPE.key(INTERPRETER)
    path.write_text(table_text({}, entries=[entry({"tokens": 32}, card=key.card.upper())]))
    load_tuned(path)
    assert choose_tiles(SHAPE, INTERPRETER).tokens == 32
    tune.store(path, key, {"tokens": 8})
    assert TunedTable.read(path).entries == {key: {"tokens": 8}}


def test_an_empty_file_becomes_a_table(tmp_path):
    (tmp_path / "tuned.json").touch()
    tune.store(tmp_path / "tuned.json", SHAPE.key(INTERPRETER), {"tokens": 8})
    assert TunedTable.read(tmp_path / "tuned.json").entries == {SHAPE.key(INTERPRETER): {"tokens": 8}}


def test_a_wrong_entry_for_a_later_batch_size_raises_at_the_first_call(tmp_path):
    (tmp_path / "mine.json").write_text(table_text({"tokens": 24}))
    load_tuned(tmp_path / "mine.json")
    with pytest.raises(FileError, match="size=large are wrong"):
        choose_tiles(replace(SHAPE, size="small"), INTERPRETER)


def test_a_table_of_version_1_still_reaches_every_kernel():
    """The file is as a user stored it, and must never be edited."""
    load_tuned(ROOT / "tests" / "stored" / "tuned-version-1.json")
    stored, found = active_table().entries, small_searches(INTERPRETER)
    assert {search.key for search in found} == set(stored)
    for search in found:
        assert stored[search.key].items() <= asdict(search.start).items()


def test_version_1_keeps_every_value_when_it_is_written_as_version_2(tmp_path):
    names = "tokens up_rows up_depth up_warps up_stages down_rows down_depth down_warps down_stages"
    values = (32, 64, 128, 2, 5, 256, 512, 8, 6, 16, 3, 2, 1, 0)
    tiles = dict(zip(f"{names} group early narrow keep discard".split(), values, strict=True))
    shapes = [f"hidden=64 intermediate=32 experts=8 top_k=2 itemsize={size} tokens=4" for size in (1, 2, 4)]
    path = tmp_path / "tuned.json"
    path.write_text(table_text({}, entries=[entry(tiles, kernel="moe", shape=shape) for shape in shapes]))
    tune.store(path, SHAPE.key(INTERPRETER), {"tokens": 32})
    assert json.loads(path.read_text())["version"] == 2
    load_tuned(path)
    for format, bits in (("int8", 8), ("float", 16), ("float", 32)):
        shape = MoeShape(64, 32, 8, 2, format, bits, 4)
        assert moe_tiles.choose_tiles(shape, INTERPRETER) == MoeTiles(*values)
    another_format = MoeShape(64, 32, 8, 2, "fp8", 8, 4)
    assert moe_tiles.choose_tiles(another_format, INTERPRETER) == moe_tiles.default_tiles(another_format, INTERPRETER)


def test_tune_does_not_overwrite_a_file_that_it_cannot_read(tmp_path):
    (tmp_path / "notes.json").write_text("{")
    code, text = tilestep("tune", "--output", tmp_path / "notes.json")
    assert code == 2 and "notes.json is damaged" in text
    assert (tmp_path / "notes.json").read_text() == "{"


def test_a_failed_write_leaves_the_old_table(tmp_path, monkeypatch):
    path = tmp_path / "tuned.json"
    tune.store(path, SHAPE.key(INTERPRETER), {"tokens": 32})
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", full_disk)
    with pytest.raises(FileError, match="No space left"):
        tune.store(path, SHAPE.key(INTERPRETER), {"tokens": 4})
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_the_environment_names_a_table(tmp_path, monkeypatch):
    tune.store(tmp_path / "tuned.json", SHAPE.key(INTERPRETER), {"tokens": 32})
    monkeypatch.setenv("TILESTEP_TUNED", str(tmp_path / "tuned.json"))
    monkeypatch.setattr(tuned, "_active", None)
    assert choose_tiles(SHAPE, INTERPRETER).tokens == 32


def test_every_key_that_tune_writes_reads_back(tmp_path):
    keys = {search.key for search in small_searches(replace(INTERPRETER, name="NVIDIA H100 80GB HBM3"))}
    TunedTable({key: {} for key in keys}).write(tmp_path / "tuned.json")
    assert set(TunedTable.read(tmp_path / "tuned.json").entries) == keys


def test_a_table_for_other_cards_warns(tmp_path):
    default = choose_tiles(SHAPE, INTERPRETER)
    (tmp_path / "mine.json").write_text(table_text({}, entries=[entry({"tokens": 32}, card="another card")]))
    load_tuned(tmp_path / "mine.json")
    with pytest.warns(UserWarning, match=r"mine.json has no tiles for .* only for 'another card'"):
        assert choose_tiles(SHAPE, INTERPRETER) == default


def test_info_reads_the_table_on_any_back_end(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESTEP_TUNED", str(tmp_path / "mine.json"))
    monkeypatch.setattr(tuned, "_active", None)
    code, text = tilestep("info", "--device", "cpu")
    assert code == 2 and "mine.json: No such file" in text
    (tmp_path / "mine.json").write_text(table_text({}))
    code, text = tilestep("info", "--device", "cpu")
    assert code == 0 and "is not used" in " ".join(text.split())


def test_a_worker_outlives_a_job_that_hangs_dies_or_raises():
    for function, argument, message in ((time.sleep, 600, "no answer within 1 s"), (os._exit, 1, "died")):
        with Worker(function, 1) as worker, pytest.raises(JobFailed, match=message):
            worker(argument)
    with Worker(int, 60) as worker:
        with pytest.raises(JobFailed, match="ValueError"):
            worker("seven")
        assert worker("7") == 7


def test_a_search_keeps_the_fastest_candidate_that_did_not_fail():
    search = FAMILIES["slots"].searches(SIZES, INTERPRETER)[0]

    def trial(case, machine, key, tiles):
        if tiles["tokens"] == 2048:
            raise JobFailed("hung")
        return 1 / tiles["tokens"] + tiles["windowed"]

    outcome = tune.run_search(search, Machine.find("cpu"), trial, lambda: None)
    assert outcome.tiles == {**asdict(search.start), "tokens": 1024}
    assert len(outcome.rejected) == 2


def test_a_candidate_is_checked_before_it_is_timed(monkeypatch):
    search = FAMILIES["slots"].searches(SIZES, INTERPRETER)[0]
    monkeypatch.setattr(type(search.case), "run", lambda self, arguments: arguments["tables"].slot_mappings)
    monkeypatch.setattr(tune, "time_calls", lambda *arguments: pytest.fail("timed a wrong candidate"))
    with pytest.raises(Mismatch):
        tune.time_candidate(search.case, Machine(CPU, "torch", ""), search.key, {})


def test_every_search_tunes_the_entry_that_its_case_reads(gpu_kernels):
    for search in small_searches(kernel_target("triton", gpu_kernels.device)):
        tuned.use_table(TunedTable({search.key: {"no_such_field": 1}}))
        with pytest.raises(FileError, match="no_such_field"):
            search.case.run(search.case.arguments(gpu_kernels.device, "triton"))


@pytest.mark.interpreter
def test_every_candidate_of_a_moe_search_is_right():
    search = small_searches(INTERPRETER)[-2]
    for change in (change for changes in search.rounds for change in changes[::3]):
        tuned.use_table(TunedTable({search.key: change}))
        search.case.verify(CPU, "triton")


def test_tune_writes_a_table_that_then_serves(gpu_kernels, tmp_path, monkeypatch):
    path = tmp_path / "tuned.json"
    # One candidate a round.
    monkeypatch.setattr("tilestep.harness.families.moe.tuning.grid", lambda **choices: grid(**choices)[-1:])
    sizes = ("--hidden", 32, "--intermediate", 16, "--experts", 2, "--top-k", 1, "--tokens", 1)
    code, text = tilestep("tune", "moe", *sizes, "--backend", "triton", "--output", path)
    assert code == 0 and "rejected" not in text, text
    load_tuned(path)
    assert [key.kernel for key in active_table().entries] == ["moe"]
    MoeCase("", 1, 32, 16, 2, 1).verify(gpu_kernels.device, "triton")
