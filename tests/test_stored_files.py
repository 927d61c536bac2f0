"""The files in `stored` are as earlier releases wrote them. They must keep opening, and must never be edited."""

import json
from dataclasses import asdict

import pytest
from helpers import ROOT

from tilestep import fused_moe
from tilestep._runtime.tuned import TunedTable
from tilestep.harness.families.moe.layer_file import Layer
from tilestep.harness.results import report
from tilestep.harness.results.serving_file import ServingRun
from tilestep.harness.results.stored import Run

STORED = ROOT / "tests" / "stored"


def test_a_benchmark_of_version_1_opens_whole():
    path = STORED / "bench-version-1.json"
    run = Run.read(path)
    assert [asdict(result) for result in run.results] == json.loads(path.read_text())["results"]
    assert run.card == "AMD EPYC, 2 threads" and len(report.tables(run.results, run.on_gpu)) == 3


def test_a_layer_of_version_1_gives_the_result_that_it_gave():
    layer = Layer.read(STORED / "layer-version-1.safetensors")
    assert (layer.name, layer.weights.format, layer.weights.num_experts) == ("layer 1", "int8", 4)
    result = fused_moe(layer.x, layer.weights, layer.topk_ids, layer.topk_weights)
    assert result[:, 0].tolist() == pytest.approx([-0.041748, -0.341797, 0.050293], rel=2**-7)


def test_a_layer_of_version_2_gives_the_result_that_it_gave():
    layer = Layer.read(STORED / "layer-version-2.safetensors")
    assert (layer.name, layer.weights.format, layer.activation.name) == ("layer 1", "int4", "gelu")
    result = fused_moe(layer.x, layer.weights, layer.topk_ids, layer.topk_weights, activation="gelu")
    assert result[:, 0].tolist() == pytest.approx([-0.089844, -0.921875, 0.21875], rel=2**-7)


def test_a_tuned_table_of_version_2_has_the_entries_of_its_version_1():
    old, new = (TunedTable.read(STORED / f"tuned-version-{version}.json") for version in (1, 2))
    assert new.entries and new.entries == old.entries


def assert_holds(read, stored):
    """Every stored value was read. A later version may have added fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(read[key], value)
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


@pytest.mark.parametrize("version", [1, 2])
def test_a_serving_benchmark_opens_whole(version):
    path = STORED / f"serving-version-{version}.json"
    read = {"format": "tilestep-serving", "version": version, **asdict(ServingRun.read(path))}
    assert_holds(read, json.loads(path.read_text()))
