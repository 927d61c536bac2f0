"""`tilestep explain` as a user meets it. The plugin's tests compare its counts with those of a real vLLM."""

import json
import shlex

import pytest
from shell import tilestep

from tilestep.harness.explain.flags import Flags, Speculation, read_flags
from tilestep.harness.models.presets import PRESETS

QWEN = "qwen3.5-35b"


@pytest.fixture
def explain(monkeypatch):
    """Return the exit status, and what was printed."""
    monkeypatch.delenv("TILESTEP_VLLM", raising=False)
    return lambda line: tilestep("explain", *shlex.split(line))


@pytest.fixture
def data(explain):
    def data(line):
        status, printed = explain(f"--json {'' if '--card' in line else '--card H100'} {line}")
        assert status == 0, printed
        return json.loads(printed)

    return data


def folder_with(tmp_path, **changes):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS[QWEN].config | changes))
    return tmp_path


def test_the_fp8_model_on_an_h100_is_served_whole(explain, data):
    whole = {"served": 40, "layers": 40, "reasons": []}
    parts = data(f"{QWEN} --format fp8_block")["parts"]
    assert parts["moe"] == {**whole, "blocks": whole} and parts["gdn"] == {"served": 30, "layers": 30, "reasons": []}
    assert "  layer: 40 of 40 layers, 110 of 110 projections\n" in explain(f"{QWEN} --format fp8_block --card H100")[1]


def test_tensor_parallelism_is_the_same_by_either_flag(data):
    parts = data(f"{QWEN} --tp 2")["parts"]
    assert parts == data(f"{QWEN} -- --tensor_parallel_size=2")["parts"]
    assert parts["gdn"]["served"] == 30 and parts["layer"]["served"] == 40
    assert "TILESTEP_VLLM_BACKEND=triton" in data(f"{QWEN} --format int4 --tp 2")["parts"]["moe"]["reasons"][0]


def test_the_plugins_variables_count(data, monkeypatch):
    monkeypatch.setenv("TILESTEP_VLLM", "moe")
    monkeypatch.setenv("TILESTEP_VLLM_BACKEND", "triton")
    parts = data(f"{QWEN} --format int4 --tp 2")["parts"]
    assert list(parts) == ["moe"] and parts["moe"]["served"] == 40


def test_a_multimodal_checkpoints_rules_hold_under_its_own_names(data, tmp_path):
    kept = [f"model.language_model.layers.{layer}.linear_attn" for layer in range(40)]
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": kept}
    outer = {"model_type": "qwen3_5_moe", "text_config": PRESETS[QWEN].config, "quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert data(f"{tmp_path} --card A100")["parts"]["layer"]["projections"]["served"] == 90  # It keeps no 4-bit copies.


@pytest.mark.parametrize(
    ("scheme", "named"),
    [({"quant_method": "hqq"}, "hqq"), ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "bits")],
)
def test_a_scheme_that_we_do_not_serve_is_a_reason_and_no_error(data, tmp_path, scheme, named):
    explained = data(str(folder_with(tmp_path, quantization_config=scheme)))
    (reason,) = explained["parts"]["moe"]["reasons"]
    assert named in reason and explained["parts"]["gdn"]["served"] == 30 and explained["gain"] is None


def test_a_model_with_nothing_for_us_is_no_error(explain, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 2}')
    status, printed = explain(str(tmp_path))
    assert status == 0 and "would serve nothing:" in printed and "measured no case" in printed


def test_an_unknown_family_is_called_an_estimate(data, tmp_path):
    explained = data(str(folder_with(tmp_path, model_type="qwen9_moe", architectures=["Qwen9ForCausalLM"])))
    assert explained["notes"][-1].startswith("This is an estimate") and "blocks" not in explained["parts"]["moe"]


def test_a_family_whose_experts_we_cannot_read_is_no_error(explain, data, tmp_path):
    folder = folder_with(tmp_path, model_type="other_moe", architectures=None, moe_intermediate_size=[512] * 40)
    assert "cannot read this family's layers" in data(str(folder))["parts"]["moe"]["reasons"][0]
    assert "moe:" not in explain(str(folder))[1]
    assert explain(str(folder_with(tmp_path, moe_intermediate_size=[512] * 40)))[0] == 2, "Qwen's has no such list"


def test_a_presets_hub_name_means_the_published_format(data):
    published, preset = (data(f"{name} --card A100") for name in ("deepseek-ai/DeepSeek-V3", "deepseek-v3"))
    assert published["model"].endswith("in fp8_block") and published["parts"]["moe"]["served"] == 0
    assert preset["model"].endswith("in bf16") and preset["parts"]["moe"]["served"] == 58


def test_a_checkpoint_that_quantises_only_its_kv_cache_has_float_experts(data, tmp_path):
    scheme = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder_with(tmp_path) / "hf_quant_config.json").write_text(json.dumps(scheme))
    assert data(str(tmp_path))["parts"] == data(QWEN)["parts"]


def test_it_says_where_vllm_would_not_start(data, tmp_path):
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
    for line in (f"{QWEN} --format fp8_block --tp 8", str(folder_with(tmp_path, quantization_config=scheme))):
        assert data(line)["notes"][0].startswith("vLLM itself would not start") and data(line)["gain"] is None
    assert data(f"{QWEN} --format fp8_block --tp 4")["notes"] == []


def test_the_gain_is_that_of_the_nearest_run_and_says_what_differs(data):
    flags = ("--use-replayssm", "--spec-method mtp")
    plain, drafts = (data(f"{QWEN} --format fp8_block --card H200 -- {each}")["gain"] for each in flags)
    assert (plain["engine"], plain["format"], plain["drafts"], plain["differences"]) == ("vLLM", "fp8_block", 0, [])
    assert (drafts["drafts"], drafts["differences"]) == (3, ["no ReplaySSM"])
    on_cards = [data(f"{QWEN} --format int8 --card {card}")["gain"]["differences"] for card in ("H100", "H200", "B200")]
    assert on_cards == [[], ["another card"], ["another card"]]
    assert [data(line)["gain"] for line in ("olmoe", f"{QWEN} --format nvfp4")] == [None] * 2
    assert "several ranks" in data(f"{QWEN} --tp 2")["gain"]["differences"]
    assert data(f"{QWEN} --format fp8_block -- --spec-method ngram")["gain"] is None


@pytest.mark.parametrize(
    ("preset", "format", "ranks"),
    [("qwen3.5-27b", "fp8_block", 1), ("qwen3.5-27b", "all_int4", 1), ("qwen3.5-397b", "fp8_block", 8),
     (QWEN, "all_nvfp4", 1), ("qwen4-35b", "fp8_block", 1)],
)  # fmt: skip
def test_another_measured_model_gets_its_own_run(explain, data, preset, format, ranks):
    line = f"{preset} --format {format} --tp {ranks} --card H200 -- --use-replayssm"
    gain = data(line)["gain"]
    assert (gain["preset"], gain["format"], gain["ranks"], gain["differences"]) == (preset, format, ranks, [])
    printed = " ".join(explain(line)[1].split())
    assert f"1 at once: {gain['loads'][0]['step']:.2f} x by the card's time" in printed
    assert ("without its all-reduce" in printed) == (ranks > 1)


def test_a_flag_is_advised_only_where_it_helps(data):
    def advised(line):
        return [flag["arguments"][0] for flag in data(line)["flags"]]

    assert advised(QWEN) == ["--compilation-config", "--speculative-config", "--use-replayssm"]
    assert advised(f"{QWEN} -- --enforce-eager --spec-method mtp --use-replayssm") == []
    assert advised(f"{QWEN} --card A100 -- --enforce-eager --spec-method mtp --use-replayssm") == ["--no-use-replayssm"]
    assert advised(f"{QWEN} --tp 2 -- --enforce-eager --spec-method mtp --use-replayssm") == advised("olmoe") == []


def test_a_flag_that_we_cannot_follow_is_named_and_no_value_is_printed(explain):
    status, printed = explain(f"{QWEN} -- -q fp8 --hf-token hf_secret")
    assert status == 0 and "does not take account of --quantization" in printed and "hf_secret" not in printed


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("--max-model-len 5 --trust-remote-code --chat-template {x", Flags()),
        ("--tensor-parallel 2 --use-replay --model x", Flags(tensor_parallel_size=2, use_replayssm=True)),
        ("-ep -dp=2 --enable_lora --no-enable-lora", Flags(enable_expert_parallel=True, data_parallel_size=2)),
        ("""-sc '{"method": "mtp"}' -sc.num_speculative_tokens 2""", Flags(speculative_config=Speculation("mtp", 2))),
    ],
)
def test_flags_are_read_in_each_of_vllms_spellings(line, flags):
    assert read_flags(shlex.split(line)) == (flags, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("no-such-model", "there is no such file or folder"),
        ("{folder}/missing", "there is no such file or folder"),
        ("{folder}", "config.json"),
        (f"{QWEN} --card H900", "--card is 'H900'; expected one of"),
        (f"{QWEN} --format int3", "--format is 'int3'; expected one of"),
        (f"{QWEN} --tp 3", "do not divide among 3 ranks"),
        (f"{QWEN} --tp 2 -- -tp 4", "give one of them"),
        (f"{QWEN} olmoe", "name one model"),
        (f"{QWEN} -- -tp two", "tensor_parallel_size"),
        (f"{QWEN} -- -tp -1", "tensor_parallel_size"),
        (f"{QWEN} -- -sc '{{{{'", "-sc is not valid JSON"),
    ],
)
def test_a_mistake_gets_a_clear_message(explain, tmp_path, line, message):
    status, printed = explain(line.format(folder=tmp_path))
    assert status == 2 and message in printed
