"""`tilestep explain --engine sglang` as a user meets it. The plugin's tests compare its counts with a real SGLang's."""

import json
import shlex

import pytest
from shell import tilestep

QWEN = "qwen3.5-35b --format fp8_block"


@pytest.fixture(autouse=True)
def switched_off(monkeypatch):
    for name in ("TILESTEP_SGLANG", "TILESTEP_SGLANG_BACKEND"):
        monkeypatch.delenv(name, raising=False)


def explain(line, card="H100"):
    return tilestep("explain", "--engine", "sglang", "--card", card, *shlex.split(line))


def served(line, card="H100"):
    status, printed = explain(f"--json {line}", card)
    assert status == 0, printed
    return {name: part["served"] for name, part in json.loads(printed)["parts"].items()}


def test_the_fp8_model_is_served_whole_and_sglangs_own_gain_is_quoted():
    status, printed = explain(QWEN)
    assert status == 0 and "layer: 40 of 40 layers, 110 of 110 projections" in printed
    assert "in SGLang 1.0.1" in printed and "vLLM" not in printed and "Yours has" not in printed
    assert json.loads(explain(f"--json {QWEN}", "H200")[1])["gain"]["differences"] == ["another card"]


@pytest.mark.parametrize("line", ["qwen3.5-35b", f"{QWEN} --tp 2", f"{QWEN} -- --speculative-algorithm NEXTN"])
def test_no_gain_is_promised_for_a_case_that_we_measured_only_in_vllm_or_not_at_all(line):
    assert "We have measured no case like this one" in explain(line)[1]


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ("--mem-fraction-static 0.8", (40, 30, 40)),
        ("--speculative-algorithm NEXTN", (41, 30, 41)),
        ("--enable-lora", (0, 0, 0)),
        ("--enable-linear-replayssm --disable-radix-cache", (40, 0, 40)),
        ("--moe-runner-backend=deep_gemm", (0, 30, 40)),
        ("--tp 2 --ep 2", (0, 0, 0)),
    ],
)
def test_sglangs_flags_count(flags, counts):
    assert tuple(served(f"{QWEN} -- {flags}").values()) == counts


def test_the_plugins_variables_count(monkeypatch):
    assert served(f"{QWEN} --tp 2") == {"moe": 40, "gdn": 0, "layer": 0}
    monkeypatch.setenv("TILESTEP_SGLANG", " GDN, moe")
    monkeypatch.setenv("TILESTEP_SGLANG_BACKEND", "triton")
    assert served(f"{QWEN} --tp 2") == {"moe": 40, "gdn": 30}


def test_other_models_and_cards_are_left_to_sglang():
    assert not any(served(QWEN, "MI300X").values()) and not any(served("qwen3-30b").values())
    assert "serves only the Qwen3.5 family and Qwen3-Next" in explain("qwen3-30b")[1]


@pytest.mark.parametrize(
    ("line", "settings", "message"),
    [
        (f"{QWEN} other", {}, "'other' is no option of `sglang serve`"),
        (f"{QWEN} --tp 2 -- --tp-size 4", {}, "give one of them"),
        (f"{QWEN} -- --tp-size", {}, "--tp-size is True"),
        (f"{QWEN} --tp 3", {}, "SGLang"),
        (QWEN, {"TILESTEP_SGLANG": "conv"}, "some of moe, gdn, layer"),
        (QWEN, {"TILESTEP_SGLANG_BACKEND": "ascend"}, "expected torch or triton"),
    ],
)
def test_a_mistake_is_one_line(line, settings, message, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    status, printed = explain(line)
    assert status == 2 and printed.startswith("error:") and message in printed
