"""A real vLLM engine on the CPU, with and without the plugin."""

import json
import re
import subprocess
import sys

import engines
import psutil
import pytest
import torch
import transformers
from engines import assert_served
from safetensors.torch import load_file, save_file

from tilestep.formats.inputs import quantize_rows
from tilestep.harness.results.serving_file import ServingRun
from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.model import Model
from tilestep.harness.serving.server import ServerFailed
from tilestep.harness.serving.wave import send_wave
from tilestep.integrations.transformers import patch

pytestmark = pytest.mark.timeout(1800)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY = 128
ATTENTION = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
# Every token takes every expert, so that no rounding can flip a route.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "intermediate_size": 64}
# Four steps of bf16 at these logits' size. A conv that loses its history is off by more than 1.
BF16_NOISE = 0.125
CONV_AND_SLOTS = ("conv_layers", "causal_conv1d_fn", "causal_conv1d_update", "slot_layers", "compute_slot_mappings")
ENGINE = {"distributed_executor_backend": "uni", "enforce_eager": True, "max_model_len": 512, "max_num_seqs": 4}
SERVER = ("--enforce-eager", "--max-num-seqs=8", "--max-num-batched-tokens=256", "--distributed-executor-backend=uni")


def run_engine(folder, job, **changes):
    return engines.run_engine(folder, job, **engines.ON_CPU, VLLM_CACHE_ROOT=str(folder / "cache"), **changes)


def saved(config, folder, dtype):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def logprob_job(model):
    """Prompts that are cut into chunks, cross blocks and wait for a free row, so prefill and decode share steps.

    The next token is dictated, since a near tie would otherwise send two engines down different texts.
    """
    random = torch.Generator().manual_seed(1)
    engine = {"model": str(model), "skip_tokenizer_init": True, "max_logprobs": VOCABULARY}
    return {
        "engine": {**ENGINE, **engine, "max_num_batched_tokens": 160},
        "sampling": {"max_tokens": 6, "allowed_token_ids": [7], "logprobs": VOCABULARY, "detokenize": False},
        "waves": [[torch.randint(VOCABULARY, (n,), generator=random).tolist() for n in (5, 1, 400, 2, 37, 382)]],
    }


def assert_agree(ours, stock, tolerance):
    got, want = (torch.tensor([answer["steps"] for answer in side["answers"]])[..., 1] for side in (ours, stock))
    print(f"log probabilities: spread {want.std():.3f}, largest difference {(got - want).abs().max():.2g}")
    assert want.shape == (6, 6, VOCABULARY) and want.std() > 0.5
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A job for a tiny Qwen3-Next, and what stock vLLM makes of it. vLLM's CPU delta rule takes bf16 alone."""
    config = transformers.Qwen3NextConfig(
        **ATTENTION,
        **EXPERTS,
        num_hidden_layers=4,
        head_dim=64,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        shared_expert_intermediate_size=64,
        initializer_range=0.07,
    )
    folder = tmp_path_factory.mktemp("qwen3-next")
    job = logprob_job(saved(config, folder / "model", torch.bfloat16))
    return job, run_engine(folder, job)


def test_installing_changes_nothing(qwen):
    _, stock = qwen
    assert stock["counts"] is None and "tilestep is" not in stock["log"]


@pytest.mark.parametrize(
    "environment",
    [{"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, {"TILESTEP_VLLM_BACKEND": "triton"}],
    ids=["in a worker process", "with interpreted kernels"],
)
def test_qwen3_next_keeps_its_log_probabilities(qwen, tmp_path, environment):
    job, stock = qwen
    ours = run_engine(tmp_path, job, TILESTEP_VLLM="conv,slots", **environment)
    assert_served(ours, CONV_AND_SLOTS)
    assert set(ours["counts"]) == set(CONV_AND_SLOTS)
    assert_agree(ours, stock, BF16_NOISE)


def test_lfm2_keeps_its_log_probabilities_in_fp32(tmp_path):
    layers = ["conv", "full_attention", "conv"]
    config = transformers.Lfm2Config(
        **ATTENTION, intermediate_size=128, num_hidden_layers=3, layer_types=layers, initializer_range=0.1
    )
    config.conv_dim = config.block_dim = config.hidden_size  # vLLM reads these, and transformers does not.
    job = logprob_job(saved(config, tmp_path / "model", torch.float32))
    job["engine"]["dtype"] = "float32"
    stock, ours = run_engine(tmp_path, job), run_engine(tmp_path, job, TILESTEP_VLLM="all")
    assert_served(ours, CONV_AND_SLOTS)
    assert_agree(ours, stock, 1e-4)


def quantize_checkpoint(source, folder):
    """Write `source` with W8A8 experts in the compressed-tensors format, and round its own experts alike."""
    floats, packed = load_file(source / "model.safetensors"), {}
    for name, weight in floats.items():
        packed[name] = weight
        if ".experts." in name:
            packed[name], packed[f"{name}_scale"] = quantize_rows(weight)
            floats[name] = (packed[name] * packed[f"{name}_scale"]).to(weight.dtype)
    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["re:.*experts.*"],
        "weights": {**int8, "strategy": "channel", "dynamic": False},
        "input_activations": {**int8, "strategy": "token", "dynamic": True},
    }
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"experts": group}}
    config = {**json.loads((source / "config.json").read_text()), "quantization_config": scheme}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(packed, folder / "model.safetensors")
    save_file(floats, source / "model.safetensors")
    return folder


def test_a_w8a8_checkpoint_follows_its_float_twin(tmp_path):
    config = transformers.Qwen3MoeConfig(**ATTENTION, **EXPERTS, num_hidden_layers=2, initializer_range=0.07)
    floats = saved(config, tmp_path / "float", torch.bfloat16)
    int8 = quantize_checkpoint(floats, tmp_path / "int8")
    stock = run_engine(tmp_path, logprob_job(floats))
    ours = run_engine(tmp_path, logprob_job(int8), TILESTEP_VLLM="moe")
    assert_served(ours, ["moe_layers", "fused_moe"])
    assert_agree(ours, stock, BF16_NOISE)


def test_float_experts_are_served_on_request(tmp_path):
    config = transformers.Qwen3MoeConfig(**ATTENTION, **EXPERTS, num_hidden_layers=2, initializer_range=0.07)
    job = logprob_job(saved(config, tmp_path / "model", torch.bfloat16))
    stock, ours = (
        run_engine(tmp_path, job),
        run_engine(tmp_path, job, TILESTEP_VLLM="moe", TILESTEP_VLLM_BACKEND="torch"),
    )
    assert_served(ours, ["moe_layers", "fused_moe"])
    assert_agree(ours, stock, BF16_NOISE)


@pytest.mark.filterwarnings("ignore:transformers reads")
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_granite_answers_questions_after_it_is_quantised_and_saved(tmp_path, format):
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE)
    patch(model, format)
    model.save_pretrained(tmp_path / "model")
    del model
    assert_granite_answers(tmp_path, {"model": str(tmp_path / "model"), "tokenizer": GRANITE}, "torch")


def test_granite_with_int8_experts_answers_questions(tmp_path):
    assert_granite_answers(tmp_path, {"model": GRANITE, "quantization": "experts_int8"})


def assert_granite_answers(tmp_path, engine, backend=""):
    answers = {
        "What is the capital of France?": "Paris",
        "What is 12 times 12?": "144",
        "Which planet is the largest in our solar system?": "Jupiter",
    }
    job = {
        "engine": {**ENGINE, **engine, "max_num_batched_tokens": 256},
        "sampling": {"max_tokens": 20},
        "questions": list(answers),
    }
    ours = run_engine(tmp_path, job, TILESTEP_VLLM="all", TILESTEP_VLLM_BACKEND=backend)
    texts = [answer["text"] for answer in ours["answers"]]
    print(*map(repr, texts), sep="\n")
    assert_served(ours, ["moe_layers", "fused_moe", "compute_slot_mappings"])
    assert ours["counts"]["moe_layers"]["served"] == 24
    for text, answer in zip(texts, answers.values(), strict=True):
        assert answer in text


def serve_bench(folder, model, *options, **changes):
    command = [sys.executable, "-m", "tilestep", "serve-bench", model, "--json", folder / "run.json", *options]
    env = engines.environment(**engines.ON_CPU, VLLM_CACHE_ROOT=str(folder / "cache"), **changes)
    done = subprocess.run([*command, "--", *SERVER], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return ServingRun.read(folder / "run.json")


def test_serve_bench_runs_granites_real_weights(tmp_path):
    run = serve_bench(tmp_path, GRANITE, "--load", "2:16:4:2", "--repeats", "2")
    assert run.verdict.kind == "agree" and run.sides["stock"].parts == {}
    parts = run.sides["plugin"].parts
    assert parts["compute_slot_mappings"]["served"] > 0 and parts["moe_layers"]["declined"] == 24
    for side in run.sides.values():
        for repeat in side.loads["2:16:4:2"].repeats:
            assert 0 < repeat.median_ms["ttft"] < repeat.median_ms["e2el"] and repeat.cached_tokens == 0


@pytest.fixture
def sixteen_experts(tmp_path):
    sizes = {"num_experts": 16, "num_experts_per_tok": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config = transformers.Qwen3NextConfig(
        **ATTENTION | EXPERTS | sizes, head_dim=64, shared_expert_intermediate_size=64
    )
    config.to_json_file(tmp_path / "config.json")
    return tmp_path / "config.json"


def test_serve_bench_gives_both_sides_the_same_random_weights(tmp_path, sixteen_experts):
    options = ("--layers", "4", "--load", "2:16:3:2", "--repeats", "1")
    run = serve_bench(tmp_path, sixteen_experts, *options, TILESTEP_VLLM_BACKEND="torch")
    assert run.verdict.kind == "agree" and run.sides["plugin"].parts["moe_layers"]["served"] == 4


def test_serve_bench_gives_both_sides_drafts_and_says_what_the_routes_were(tmp_path, sixteen_experts):
    options = ("--layers", "4", "--load", "1:16:8:1", "--repeats", "1", "--drafts", "2")
    run = serve_bench(tmp_path, sixteen_experts, *options, TILESTEP_VLLM_BACKEND="torch")
    routing = run.sides["stock"].loads["1:16:8:1"].routing
    assert run.verdict.kind == "agree" and run.sides["plugin"].parts["gdn_speculative"]["served"] > 0
    assert routing.tokens == 3 and 4 < routing.experts < 12


def test_serve_bench_stops_before_stock_if_we_serve_nothing(tmp_path, sixteen_experts):
    """On a CPU, the delta rule is served only on request."""
    command = [sys.executable, "-m", "tilestep", "serve-bench", sixteen_experts, "--layers=4", "--logs", tmp_path]
    env = engines.environment(**engines.ON_CPU, TILESTEP_VLLM="gdn")
    done = subprocess.run(
        [*command, "--load=1:4:2", "--", *SERVER], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 2 and "serves no layer" in done.stderr and "TILESTEP_VLLM_BACKEND=torch" in done.stderr
    assert re.search("WARNING.* serves nothing:", (tmp_path / "plugin.log").read_text())
    assert not (tmp_path / "stock.log").exists()


@pytest.fixture
def server(tmp_path, sixteen_experts):
    arguments = [*Model.find(str(sixteen_experts), layers=4).server_arguments(tmp_path, 512), *SERVER]
    environment = engines.environment(**engines.ON_CPU, TILESTEP_VLLM="slots")
    with engines.plugin_server([*arguments, "--hf-token", "hf_hidden"], environment, tmp_path / "log") as server:
        server.wait_until_ready()
        yield server


def test_a_server_takes_whole_waves_and_is_ours_alone(server):
    send_wave(server, Load("wave", 6, 16, 3, 6), server.call("tilestep_describe")["vocabulary"], "wave")
    metrics = server._ask("/metrics").decode()
    assert (server.counter("prompt_tokens"), server.counter("generation_tokens")) == (6 * 16, 6 * 3)
    assert re.findall(r"^vllm:iteration_tokens_total_count\S* (\S+)$", metrics, re.MULTILINE) == ["3.0"]

    processes = psutil.Process(server._keeper.pid).children(recursive=True)
    listening = {
        each.laddr.ip for process in processes for each in process.net_connections() if each.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}
    assert "hf_hidden" not in server.log.read_text() + str([process.cmdline() for process in processes])

    shown = subprocess.run([sys.executable, "-m", "tilestep", "counts", "--json"], capture_output=True, check=True)
    (worker,) = (each for each in json.loads(shown.stdout) if each["pid"] == server.call("tilestep_process")["pid"])
    assert worker["counts"] == server.call("tilestep_counts") and worker["counts"]["slot_layers"]["served"] == 4

    server.headers = {}
    with pytest.raises(ServerFailed, match="refused /collective_rpc"):
        server.call("tilestep_counts")
