"""`serve-bench` up to the point where it would start a server, and from where the servers have ended."""

import errno
import json
import os
import random
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import matplotlib
import pytest
from shell import tilestep
from tiny_models import transformers

from tilestep import FileError
from tilestep.harness.results.serving_file import Profile, Repeat, Routing, ServingRun, Setup, Side, Timings, Variant
from tilestep.harness.results.serving_report import rows_of
from tilestep.harness.serving.agreement import LogProbs, judge
from tilestep.harness.serving.busy_time import busy_by_category, summarise
from tilestep.harness.serving.loads import LOADS, Load, default_loads
from tilestep.harness.serving.model import Model
from tilestep.harness.serving.run import run_sides
from tilestep.harness.serving.step_watchers import HostTimer, commonest_step

LOAD = Load("short", 2, 8, 4, 6)
SETUP = Setup("a model", ["--enforce-eager"], [LOAD], 3, False)
MACHINE = {"device": "a card", "vllm": "0.35.0"}


def log_probs(context=1.0, rounding=0.02, seed=0):
    """The same values on any side, but for each one's own rounding."""
    model, noise = random.Random(0), random.Random(seed + 1)
    true, other = [model.gauss(-9, 1) for _ in range(200)], [model.gauss(0, context) for _ in range(200)]
    lists = true, true, [a + b for a, b in zip(true, other, strict=True)]
    return LogProbs(*([value + noise.gauss(0, rounding) for value in values] for values in lists))


def side(speeds, busy, **changes):
    repeats = [Repeat(speed, {"ttft": 1000 / speed}, {"ttft": 2000 / speed}, 48, 12) for speed in speeds]
    timings = Timings(repeats, Profile(7, {"fused_moe_kernel": busy, "nvjet_tst": 2.0}))
    return replace(Side("2026-01-01", MACHINE, "1.0", {"short": timings}, log_probs(seed=speeds[0])), **changes)


PARTS = {"moe_layers": {"served": 3, "declined": 1, "reasons": {"LoRA is enabled": 1}}}
STOCK, PLUGIN = side([100, 200, 100], 6.0), side([150, 220, 200], 2.0, parts=PARTS)


def stored(path, setup=SETUP, **sides):
    ServingRun(setup, sides).write(path)
    return path


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_load_is_a_name_or_sizes():
    assert Load.parse(" Short") == Load("short", 40, 64, 10, 400)
    assert Load.parse("16:512:64") == Load("16:512:64", 16, 512, 64, 64)
    assert Load.parse("16:512:64:20").prompts == 20


def test_no_two_repeats_or_loads_share_a_seed():
    purposes = ["warm-up", "profile", *(f"repeat {number}" for number in range(50))]
    assert len({load.seed(purpose) for load in LOADS.values() for purpose in purposes}) == len(LOADS) * len(purposes)


def test_the_largest_loads_run_only_without_drafts():
    assert [load.concurrency for load in default_loads(False)] == [40, 1, 4, 32, 1, 128, 256]
    assert [load.concurrency for load in default_loads(True)] == [40, 1, 4, 32, 1]


def with_step(side, step_ms):
    timings = side.loads["short"]
    return replace(side, loads={"short": replace(timings, profile=replace(timings.profile, step_ms=step_ms))})


@pytest.mark.parametrize(
    ("speed", "step_ms", "speedups", "note"),
    [
        (50, 9.0, ("1.50", "2.00"), "best stock has the same flags."),
        (300, 3.0, ("0.67", "1.50"), "best stock adds --use-replayssm."),
        (
            50,
            3.0,
            ("1.50", "1.50"),
            "has the same flags by the wall clock, and adds --use-replayssm by the card's time",
        ),
    ],
)
def test_the_speedup_is_over_stocks_best_flags_and_they_are_named(tmp_path, speed, step_ms, speedups, note):
    variant = Variant(["--use-replayssm"], with_step(side([speed] * 3, 6.0), step_ms).loads)
    sides = {"stock": replace(with_step(STOCK, 4.0), variants=[variant]), "plugin": with_step(PLUGIN, 2.0)}
    rows = rows_of(ServingRun(SETUP, sides), LOAD)
    assert tuple(rows[label].describe_speedup()[:4] for label in ("output tokens/s", "median step, ms")) == speedups
    assert rows["median step, ms"].median("same flags") == 4
    code, text = tilestep("serve-bench", "--from", stored(tmp_path / "a.json", **sides))
    assert code == 0 and note in text


def test_flags_that_stock_could_not_run_with_are_named(tmp_path):
    stock = replace(STOCK, variants=[Variant(["--use-replayssm"], {}, "it needs fewer drafts")])
    code, text = tilestep("serve-bench", "--from", stored(tmp_path / "a.json", stock=stock, plugin=PLUGIN))
    assert code == 0 and "did not run with --use-replayssm: it needs fewer drafts" in text and "best stock" not in text


def test_the_hosts_time_and_the_distinct_experts_are_shown():
    def timed(side, host_ms, routing=None):
        repeats = [replace(repeat, host_step_ms=host_ms) for repeat in side.loads["short"].repeats]
        return replace(side, loads={"short": Timings(repeats, None, routing)})

    rows = rows_of(
        ServingRun(SETUP, {"stock": timed(STOCK, 3.0, Routing(4, 21.5)), "plugin": timed(PLUGIN, 2.0)}), LOAD
    )
    assert rows["host's time for a step, ms"].describe_speedup() == "1.50 (1.50-1.50)"
    assert rows["distinct experts in a step"].values == {"stock": [21.5]}


def test_the_hosts_time_for_a_step_leaves_out_its_waits(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)

    def taking(seconds):
        return lambda *_: vars(clock).update(now=clock.now + seconds)

    scheduler = type("Scheduler", (), {"schedule": taking(0.001), "update_from_output": taking(0.002)})
    worker = type("Worker", (), {"execute_model": taking(0.004), "sample_tokens": taking(0.008)})()
    timed = (scheduler, "schedule"), (scheduler, "update_from_output"), (worker, "execute_model")
    with HostTimer(*timed, (worker, "sample_tokens")) as timer:
        for _ in range(3):
            for call in (scheduler().schedule, worker.execute_model, worker.sample_tokens, taking(5)):
                call()
            scheduler().update_from_output()
    assert timer.median_ms() == 15 and not vars(worker)


def test_the_distinct_experts_are_those_of_the_commonest_step():
    assert commonest_step([(64, 90), (64, 92), (4, 20), (4, 23), (4, 22), (1, 8)]) == {"tokens": 4, "experts": 21.7}
    assert commonest_step([]) == {}


@pytest.mark.parametrize("value", ["NaN", '"nan"', "Infinity"])
def test_log_probabilities_that_are_not_finite_never_agree(tmp_path, value):
    odd = LogProbs([12345.5], [12345.5], [12345.5])
    path = stored(tmp_path / "a.json", stock=replace(STOCK, log_probs=odd), plugin=replace(PLUGIN, log_probs=odd))
    path.write_text(path.read_text().replace("12345.5", value))
    code, text = tilestep("serve-bench", "--from", path)
    assert code == 2 and "not finite" in text and "The sides agree" not in text


@pytest.mark.parametrize("name", ["16:100:64", "[bold]a[/bold]", "$x$", "$\\frac$"])
def test_a_name_stays_text_in_the_table_and_the_picture(tmp_path, name):
    setup = replace(SETUP, model=name, loads=[replace(LOAD, name=name)])
    sides = {key: replace(own, loads={name: own.loads["short"]}) for key, own in (("stock", STOCK), ("plugin", PLUGIN))}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        code, text = tilestep("serve-bench", "--from", stored(tmp_path / "a.json", setup, **sides), "--plot", "a.svg")
    picture = (tmp_path / "a.svg").read_text()
    assert code == 0 and text.count(name) == 2
    assert all(f">{label}<" in picture for label in (name, f"{name}: output tokens/s", f"{name}: stock"))


def test_the_table_is_printed_although_the_disk_is_full(tmp_path, monkeypatch):
    path = stored(tmp_path / "a.json", stock=STOCK, plugin=PLUGIN)
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    code, text = tilestep("serve-bench", "--from", path, "--json", "b.json")
    assert code == 2 and "1.50 (1.10-2.00)" in text and "No space left" in text
    assert list(tmp_path.iterdir()) == [path]


def test_a_secret_in_an_older_file_is_neither_printed_nor_stored_again(tmp_path):
    path = stored(tmp_path / "a.json", stock=STOCK, plugin=PLUGIN)
    path.write_text(path.read_text().replace('"--enforce-eager"', '"--hf-token", "hf_hidden"'))
    code, text = tilestep("serve-bench", "--from", path, "--json", "b.json")
    assert code == 0 and "--hf-token" in text and "hf_hidden" not in text + (tmp_path / "b.json").read_text()


def test_a_speedup_compares_the_sides_in_each_repeat():
    rows = rows_of(ServingRun(SETUP, {"stock": STOCK, "plugin": PLUGIN}), LOAD)
    for label in ("output tokens/s", "TTFT median, ms", "TTFT p99, ms"):
        assert rows[label].describe_speedup() == "1.50 (1.10-2.00)"
    assert rows["card busy, ms"].describe_speedup() == "2.00" and rows["  experts"].describe_speedup() == "3.00"
    assert rows["prompt tokens from the cache, %"].median("stock") == 25


def test_a_start_is_shown_if_it_was_timed(tmp_path):
    code, text = tilestep(
        "serve-bench", "--from", stored(tmp_path / "a.json", stock=STOCK, plugin=replace(PLUGIN, start_seconds=71.6))
    )
    assert code == 0 and "The plugin server took 72 s to start" in text and "The stock server took" not in text


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    stored(home / "a.json", stock=STOCK, plugin=PLUGIN)
    assert tilestep("serve-bench", "--from=~/a.json", "--json=~/b.json")[0] == 0
    assert ServingRun.read(home / "b.json") == ServingRun.read(home / "a.json")


def test_kernels_that_overlap_count_once():
    million = 10**6
    spans = [(0, 4, "a"), (1, 1, "inside"), (3, 3, "void b"), (10, 2, "a")]
    busy = summarise((start * million, length * million, name) for start, length, name in reversed(spans))
    assert busy == {"launches": 4, "kernel_ms": {"a": 6, "b": 2, "inside": 0}, "step_ms": 8}
    assert summarise([]) == {"launches": 0, "kernel_ms": {}}


@pytest.mark.parametrize("recurrence", ["delta_update", "fused_recurrent_gated_delta_rule_packed_decode_kernel"])
def test_the_median_step_and_its_delta_rule_layer_are_found(recurrence):
    def decode(experts):
        delta = [("projection", 10), (recurrence, 5), ("experts", experts)]
        return [*delta * 3, ("projection", 10), ("attention", 9), ("experts", experts), *delta * 3, ("head", 300)]

    steps = [[("prefill", 9000)], decode(40), decode(20), decode(21), decode(19)]
    kernels = [kernel for step in steps for kernel in [("at::cuda::spin_kernel(long)", 1), *step]]
    profile = Profile(**summarise((10**8 * i, 1000 * time, name) for i, (name, time) in enumerate(kernels)))
    assert (profile.step_ms, profile.layer_us, profile.layer_launches) == (0.556, 36, 3)
    assert profile.launches == 89 and profile.kernel_ms.keys() == {name for step in steps for name, _ in step}
    sides = {
        name: replace(STOCK, loads={"short": Timings(STOCK.loads["short"].repeats, own)})
        for name, own in (("stock", replace(profile, layer_us=72, layer_launches=9)), ("plugin", profile))
    }
    rows = rows_of(ServingRun(SETUP, sides), LOAD)
    labels = ("median step, ms", "delta-rule layer, us", "launches in that layer")
    assert [rows[label].describe_speedup() for label in labels] == ["1.00", "2.00", ""]


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("fused_moe_kernel", "experts"),
        ("moe_matmul", "experts"),
        ("conv_update", "delta rule and conv"),
        ("_scatter_states_kernel", "delta rule and conv"),
        ("kernel_cutlass_kernel_flashinfergdn_kernelsdelta_rule_dsldelta_rule_sm90", "delta rule and conv"),
        ("kernel_cutlass_kernel_flashinfernormkernelsfused_add_rmsnormFusedAddRMSNormKernel", "norms"),
        ("cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<", "attention"),
        ("tensorrt_llm::kernels::fp8_blockscale_gemm::scale_1x128_kernel<__nv_bfloat16", "quantising"),
        ("deep_gemm::sm90_fp8_gemm_1d2d_impl<(cute::UMMA::Major)0, 0u, 2048u", "dense matmuls"),
        ("nvjet_sm90_tst_64x8_64x16_1x1_h_bz_TNT", "dense matmuls"),
        ("never seen", "other"),
    ],
)
def test_a_kernel_is_known_by_its_name(name, category):
    assert {key: time for key, time in busy_by_category({name: 1.0}).items() if time} == {category: 1.0}


@pytest.mark.parametrize(
    ("stock", "plugin", "kind"),
    [
        (log_probs(), log_probs(seed=1), "agree"),
        (log_probs(rounding=0), log_probs(seed=1), "agree"),
        (log_probs(), log_probs(rounding=0.3), "disagree"),
        (log_probs(), log_probs(context=0), "disagree"),
        (log_probs(context=0.001, rounding=0.001), log_probs(0.001, 0.001, seed=1), "meaningless"),
        (log_probs(rounding=0.5), log_probs(rounding=0.5, seed=1), "meaningless"),
    ],
    ids=["rounding", "stock is exact", "wrong", "ignores its context", "idle layers", "all noise"],
)
def test_the_verdict_on_log_probabilities(stock, plugin, kind):
    assert judge(stock, plugin).kind == kind


@pytest.mark.parametrize("unmoved", [0, 100, 170])
def test_the_verdict_does_not_depend_on_how_many_requests_happened_to_share_a_step(unmoved):
    stock = log_probs(context=0.5, rounding=0.05)
    stock.alone[:unmoved] = stock.together[:unmoved]
    stock_again, wrong = log_probs(0.5, rounding=0.05, seed=1), log_probs(0.5, rounding=0.3, seed=1)
    assert judge(stock, stock_again).kind != "disagree" and judge(stock, wrong).kind == "disagree"
    assert judge(stock, stock_again).noise == pytest.approx(0.056, rel=0.25)


def test_two_sides_that_ran_apart_are_merged_shown_and_drawn(tmp_path):
    files = stored(tmp_path / "a.json", stock=STOCK), stored(tmp_path / "b.json", plugin=PLUGIN)
    code, text = tilestep("serve-bench", "--from", files[0])
    assert code == 0 and "The plugin side has not run" in text
    files[1].write_bytes(files[1].read_text().replace("\n", "\r\n").encode("utf-16"))
    code, text = tilestep("serve-bench", "--from", files[0], "--from", files[1], "--json=both.json", "--plot=both.png")
    assert code == 0 and "1.50 (1.10-2.00)" in text and "The sides agree" in text and "LoRA is enabled" in text
    assert ServingRun.read(tmp_path / "both.json") == ServingRun(SETUP, {"stock": STOCK, "plugin": PLUGIN})
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


def test_sides_that_disagree_exit_with_1_and_get_no_picture(tmp_path):
    path = stored(tmp_path / "a.json", stock=STOCK, plugin=replace(PLUGIN, log_probs=log_probs(rounding=1)))
    code, text = tilestep("serve-bench", "--from", path, "--plot", "a.png")
    assert code == 1 and "THE SIDES DISAGREE" in text and not (tmp_path / "a.png").exists()


@pytest.mark.parametrize(
    ("setup", "sides", "message"),
    [
        (SETUP, {"stock": STOCK}, "both hold the stock side"),
        (replace(SETUP, arguments=[]), {"plugin": PLUGIN}, "differ in their arguments"),
        (replace(SETUP, model="another"), {"plugin": PLUGIN}, "differ in their model"),
        (SETUP, {"plugin": replace(PLUGIN, machine={**MACHINE, "device": "another"})}, "differ in their device"),
    ],
)
def test_sides_of_different_runs_are_not_merged(tmp_path, setup, sides, message):
    with pytest.raises(FileError, match=message):
        ServingRun.merged([stored(tmp_path / "a.json", stock=STOCK), stored(tmp_path / "b.json", setup, **sides)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "format version 3"),
        ('"repeats": 3', '"repeats": 4', "lacks repeats"),
        ('"output_tokens_per_second": 200', '"output_tokens_per_second": -1', "a figure is -1"),
        ('"launches": 7', '"launches": 7.5', "launches"),
        ('"stock"', '"stok"', "stok"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, old, new, message):
    path = stored(tmp_path / "a.json", stock=STOCK)
    path.write_text(path.read_text().replace(old, new))
    code, text = tilestep("serve-bench", "--from", path)
    assert code == 2 and "a.json" in text and message in text


def test_a_random_model_is_the_configs_own_first_layers(tmp_path):
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    text = {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 8, "vocab_size": 8, "layer_types": kinds * 2}
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored": ["model.language_model.layers.0.a"]}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text, "quantization_config": scheme}))
    model = Model.find(str(tmp_path), layers=4)
    assert model.describe().endswith("4 layers of random fp8_block weights")
    folder, *options = model.server_arguments(tmp_path, 9000)
    written = json.loads((tmp_path / folder / "config.json").read_text())
    assert options[2:] == ["--load-format", "dummy"] and written["max_position_embeddings"] == 9000
    assert written["layer_types"] == kinds and written["architectures"] == ["Qwen3_5MoeForCausalLM"]
    assert written["quantization_config"]["ignored"] == ["model.layers.0.a"]
    assert "quantization_config" not in Model.find(str(tmp_path), format="bf16").config


def test_one_rank_has_its_share_of_the_heads_the_experts_and_the_vocabulary():
    model = Model.find("qwen3.5-397b", 8, "fp8_block", 8)
    assert model.describe() == "qwen3.5-397b, one rank of 8, 8 layers of random fp8_block weights"
    shares = {
        "linear_num_key_heads": 2, "linear_num_value_heads": 8, "num_attention_heads": 4, "num_key_value_heads": 1,
        "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "vocab_size": 31040,
        "hidden_size": 4096, "head_dim": 256, "num_experts": 512,
    }  # fmt: skip
    assert {key: model.config[key] for key in shares} == shares
    assert Model.find("qwen3.5-27b", ranks=2).config["intermediate_size"] == 8704


def test_a_random_models_prompt_is_as_long_as_text_as_it_is_as_ids(tmp_path):
    _, _, folder, *_ = Model.find("qwen3.5-35b").server_arguments(tmp_path, 512)
    tokenizer, ids = transformers.AutoTokenizer.from_pretrained(folder), list(range(248000, 248320))
    text = tokenizer.decode(ids)
    assert tokenizer.encode(text) == ids
    assert len(text) <= len(ids) * max(map(len, tokenizer.get_vocab())), "vLLM would refuse it as too long"


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "int4", "int8", "nvfp4", "all_int4", "all_nvfp4", "mixed"])
def test_a_preset_takes_each_format(format):
    assert Model.find("Qwen3.5-35B", format=format.upper()).describe() == (
        f"qwen3.5-35b, 40 layers of random {format} weights"
    )


def test_a_folder_with_weights_or_a_hub_name_is_served_as_it_is(tmp_path):
    (tmp_path / "model.safetensors").touch()
    for name in (str(tmp_path), "Qwen/Qwen3.5-35B-A3B"):
        assert Model.find(name).server_arguments(tmp_path, 1) == [name]
    with pytest.raises(FileError, match="pass its folder"):
        Model.find(str(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a model"),
        ("-- --enforce-eager", "name a model"),
        ("granit", "or one of qwen3.5-35b"),
        ("granite chat", "'chat' is no option of `vllm serve`"),
        (f"granite --logs {__file__}", "expected a folder"),
        ("granite --load fast", "expected one of short, single, few, chat, long, busy, peak"),
        ("granite --load 0:1:1", "sizes of at least 1"),
        ("granite --load 4:8:8:2", "a prompt for each request"),
        ("granite --rank-of 2", "knows how Qwen's models are split"),
        ("qwen3.5-27b --rank-of 16", 'does not divide the "num_attention_heads"'),
        ("qwen3.5-27b --format int4", "covers only experts"),
        ("owner/model --rank-of 2", "has weights"),
        ("granite --layers 25", "has 24"),
        ("granite --format fp4", "expected one of bf16"),
        ("owner/model --layers 2", "has weights"),
        ("granite --together", "--kv-cache-memory-bytes"),
        ("granite --side stock --plot a.png", "needs both sides"),
        ("granite -- --host=example", "--host cannot be passed on"),
        ("granite -- --api_key secret", "--api-key cannot be passed on"),
        ("granite --from a.json", "takes no model"),
        ("--from a.json --repeats 2", "does not go with --from"),
        ("granite --json nowhere/a.json", "does not exist"),
        ("granite -- --middleware a.B", "--middleware cannot be passed on"),
        ("granite --draft-head fp8", "--draft-head needs --drafts"),
        ("granite --drafts 2 --draft-head int3", "expected one of bf16, fp8, nvfp4"),
        ("granite --drafts 2 --acceptance-length 3.5", "expected 1 to 3"),
        ("granite --drafts 2 -- --speculative-config.method ngram", "give one of them"),
        ("granite", "pip install 'vllm==0.36.*'"),
    ],
)
def test_a_mistake_is_named_before_any_server_starts(arguments, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    code, text = tilestep("serve-bench", *arguments.split())
    assert code == 2 and message in " ".join(text.split())


def test_a_sides_timings_are_kept_before_its_routes_are_watched(monkeypatch):
    driver, kept = mock.Mock(server=SimpleNamespace(side="stock"), routing=mock.Mock(side_effect=KeyboardInterrupt)), []
    job = mock.MagicMock(setup=SETUP, sides=["stock"], logs=None, driver=lambda *_: driver)
    monkeypatch.setattr("tilestep.harness.serving.run.Worker", mock.MagicMock())
    monkeypatch.setattr("tilestep.harness.serving.run._measure_sides", lambda *_: {"stock": STOCK})
    with pytest.raises(KeyboardInterrupt):
        run_sides(job, lambda _: None, kept.append)
    assert [run.sides for run in kept] == [{"stock": STOCK}]
