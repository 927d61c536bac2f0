"""The flags that `serve-bench` gives its servers, and the secrets among them."""

import json
import shlex

import pytest

from tilestep.harness.serving.flags import Speculation, shared_flags, stock_variants, with_sizes
from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.redaction import redacted, secrets_in, without_hub_token
from tilestep.harness.serving.run import environment_of


def test_one_rank_alone_gets_no_part_that_several_ranks_would_lack_unless_the_user_names_it(monkeypatch):
    monkeypatch.delenv("TILESTEP_VLLM", raising=False)
    whole, shard, stock = (
        environment_of(*side)["TILESTEP_VLLM"] for side in (("plugin", 1), ("plugin", 8), ("stock", 8))
    )
    assert (whole, stock) == ("all", "") and {"moe", "gdn", "layer"} <= set(shard.split(","))
    assert not {"all", "head", "draft", "router", "quant", "step"} & set(shard.split(","))
    monkeypatch.setenv("TILESTEP_VLLM", "head")
    assert environment_of("plugin", 8)["TILESTEP_VLLM"] == "head"


@pytest.mark.parametrize(
    ("together", "load", "own", "added"),
    [
        (False, "short", [], ["--max-num-seqs", "64"]),
        (False, "peak", [], ["--max-num-seqs", "256"]),
        (True, "100:8:8", [], ["--max-num-seqs", "100", "--gpu-memory-utilization", "0.05"]),
        (False, "short", ["--max_num_seqs=8"], []),
    ],
)
def test_a_server_takes_only_the_requests_that_the_loads_need(together, load, own, added):
    assert with_sizes(own, [Load.parse(load)], 512, together) == ["--max-model-len", "512", *added, *own]


@pytest.mark.parametrize("own", ["--enforce-eager", "-cc.mode=0", "--compilation_config {}", "--config a.yaml"])
def test_both_sides_get_large_graphs_unless_the_user_has_chosen(own):
    assert "8192" in shared_flags([], None, True, tuned=True)[1]
    assert shared_flags([], None, True, tuned=False) == []
    assert shared_flags(own.split(), None, True, tuned=True) == own.split()


@pytest.mark.parametrize(
    ("speculation", "random_weights", "tuned", "length", "head"),
    [
        (Speculation(3), True, True, 3.0, "fp8"),
        (Speculation(3), False, True, None, "fp8"),
        (Speculation(1, 1.5), False, False, 1.5, None),
        (Speculation(2, head="bf16"), True, True, 2.33, None),
        (Speculation(2, head="nvfp4"), False, False, None, "nvfp4"),
    ],
)
def test_speculation_is_dictated_only_where_it_must_be(speculation, random_weights, tuned, length, head):
    flag, text = shared_flags([], speculation, random_weights, tuned)[-2:]
    config = json.loads(text)
    assert (flag, config["method"], config["num_speculative_tokens"]) == (
        "--speculative-config",
        "mtp",
        speculation.drafts,
    )
    assert config.get("synthetic_acceptance_length") == length and config.get("draft_lm_head_quantization") == head
    assert ("rejection_sample_method" in config) == (length is not None)


def test_stock_is_tried_with_replayssm_if_it_has_it_and_does_not_already_use_it():
    assert stock_variants([], True) == [["--use-replayssm"]]
    assert stock_variants([], False) == stock_variants(["--use_replayssm"], True) == []


@pytest.mark.parametrize(
    "line",
    [
        "--hf-token SECRET --enforce-eager",
        "--hf_token=SECRET",
        "--hf-tok SECRET",
        "--model-loader-extra-config.s3_secret_access_key SECRET",
        "--model-loader-extra-config.s3_access_key_id=SECRET",
        """--kv-transfer-config '{"kv_connector_extra_config": {"password": "SECRET", "port": 1}}'""",
        """--hf-overrides '{"token":"SECRET"}'""",
        "--tokenizer https://example.org/a?sv=1&sig=SECRET",
        "--otlp-traces-endpoint https://SECRET@example.org/a",
        "--tokenizer 'https://example.org/a?b=1&X-Amz-Signature=SECRET&c=2'",
    ],
)
def test_a_secret_is_found_however_it_is_written(line):
    arguments = shlex.split(line)
    assert secrets_in(arguments) == ["SECRET"] and redacted(arguments) == shlex.split(line.replace("SECRET", "***"))


def test_ordinary_flags_are_no_secrets():
    arguments = shlex.split(
        "--max-num-batched-tokens 8 --tokenizer a --hf-token --hf-config-path b --long-prefill-token-threshold 3 "
        """-sc '{"method": "mtp", "num_speculative_tokens": 3}'"""
    )
    assert redacted(arguments) == arguments and without_hub_token(arguments) == (arguments, {})


@pytest.mark.parametrize("line", ["-a --hf-token SECRET -b", "-a --hf_token=SECRET -b"])
def test_the_hubs_token_leaves_the_command_line(line):
    assert without_hub_token(line.split()) == (["-a", "-b"], {"HF_TOKEN": "SECRET"})
