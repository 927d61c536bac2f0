import json
import sys

import pytest
import torch
from shell import tilestep
from tiny_models import transformers

from tilestep import FileError
from tilestep.harness.families.moe import cases as moe_cases
from tilestep.harness.measure.bench import Result
from tilestep.harness.models.config import Config
from tilestep.harness.models.experts import ExpertSizes
from tilestep.harness.models.formats import read_formats
from tilestep.harness.models.mixers import ConvSizes
from tilestep.harness.models.presets import PRESETS
from tilestep.harness.models.steps import Share, totals
from tilestep.harness.results.stored import Run

SMALL = {
    "_name_or_path": "café",
    "model_type": "qwen3_next",
    "num_hidden_layers": 8,
    "hidden_size": 32,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 8,
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 16,
    "intermediate_size": 99,
    "mlp_only_layers": [0],
}
LAYERS = ConvSizes(6, 64, 4), ExpertSizes(7, 32, 16, 8, 4)


def read_format(config):
    """The format that most layers' experts have, or None if the config has no scheme."""
    return next((key for key, _ in read_formats(config).most_common(1)), None)


def written(folder, values=SMALL, encoding="utf-8", ending="\n"):
    text = json.dumps(values, indent=1, ensure_ascii=False).replace("\n", ending)
    (folder / "config.json").write_bytes(text.encode(encoding))
    return str(folder / "config.json")


def layers_of(name, **sizes):
    share = Share.of(Config.find(name), **sizes)
    return share.convs, share.experts


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_next", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3_5_moe_text", {}),
        ("kimi_linear", {}),
        ("mixtral", {}),
        ("deepseek_v3", {}),
        ("ernie4_5_moe", {"moe_layer_interval": 2, "moe_layer_end_index": 5}),
        ("mamba2", {}),
        ("jamba", {}),
        ("bamba", {"attn_layer_indices": [2]}),
        ("falcon_h1", {}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 4}),
        ("lfm2_moe", {"layer_types": ["conv", "conv", "conv", "full_attention"] * 2}),
    ],
)
def test_a_config_gives_the_layers_that_transformers_builds(tmp_path, kind, options):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=8, **options)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        modules = list(transformers.AutoModelForCausalLM.from_config(config).modules())
    filters = [(module.in_channels, *module.kernel_size) for module in modules if isinstance(module, torch.nn.Conv1d)]
    banks = [tuple(module.down_proj.shape) for module in modules if hasattr(module, "is_concatenated")]
    convs, moe = layers_of(str(tmp_path))
    assert filters == ([(convs.dim, convs.width)] * convs.layers if convs else [])
    assert banks == ([(moe.experts, moe.hidden, moe.intermediate)] * moe.layers if moe else [])


def test_transformers_reads_a_familys_own_keys(tmp_path):
    sizes = {"model_type": "step3p5", "num_hidden_layers": 4, "hidden_size": 32, "moe_intermediate_size": 16}
    own = {"moe_num_experts": 4, "moe_top_k": 2, "moe_layers_enum": "1,2,3"}
    assert layers_of(written(tmp_path, sizes | own)) == (None, ExpertSizes(3, 32, 16, 4, 2))


@pytest.mark.parametrize("installed", [transformers, None], ids=["with transformers", "without"])
def test_a_nested_conv_is_sized(tmp_path, monkeypatch, installed):
    monkeypatch.setitem(sys.modules, "transformers", installed)
    full = [4, 8, 12, 16, 20, 24, 27]
    nested = {"full_attn_layers": full, "kda_layers": [layer for layer in range(1, 28) if layer not in full]}
    nested |= {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
    values = {"model_type": "kimi_linear", "num_hidden_layers": 27, "linear_attn_config": nested}
    assert layers_of(written(tmp_path, values)) == (ConvSizes(20, 12288, 4), None)
    del nested["head_dim"]
    with pytest.raises(FileError, match=r'"linear_attn_config" in .*config.json has no "head_dim"'):
        layers_of(written(tmp_path, values))


@pytest.mark.parametrize(("key", "named"), [("short_conv_kernel_size", True), ("modules_to_not_convert", False)])
def test_a_nested_conv_of_an_unknown_family_is_named(tmp_path, key, named):
    values = {"model_type": "unknown", "num_hidden_layers": 2, "outer": {"inner": {key: 4}}}
    lines = Share.of(Config.find(written(tmp_path, values))).describe()
    assert any(line.startswith("left out: the conv") for line in lines) == named


def test_the_usual_keys_are_read_without_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert layers_of(written(tmp_path)) == LAYERS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    assert layers_of(written(tmp_path, SMALL, encoding, ending)) == layers_of(str(tmp_path)) == LAYERS


def test_a_nested_text_config_is_read_and_its_code_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit('it ran')")
    outer = {"model_type": "other", "hidden_size": 7, "auto_map": {"AutoConfig": "custom.Config"}}
    assert layers_of(written(tmp_path, {**outer, "text_config": SMALL})) == LAYERS
    assert layers_of(written(tmp_path, {"thinker_config": {**outer, "text_config": SMALL}})) == LAYERS


@pytest.mark.parametrize("key", sorted(set(SMALL) - {"_name_or_path", "intermediate_size", "mlp_only_layers"}))
def test_a_missing_key_is_named_rather_than_guessed(tmp_path, key):
    with pytest.raises(FileError, match=f'config.json has no .*"{key}"'):
        layers_of(written(tmp_path, {name: value for name, value in SMALL.items() if name != key}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": "32"}, '"hidden_size": "32"; expected a whole number'),
        ({"hidden_size": 32.5}, '"hidden_size": 32.5'),
        ({"num_hidden_layers": True}, '"num_hidden_layers": true'),
        ({"num_experts": float("nan")}, '"num_experts": NaN'),
        ({"num_experts_per_tok": 9}, "from 1 to 8"),
        ({"layer_types": ["linear_attention"]}, "an entry for each of the 8 layers"),
        ({"mlp_only_layers": "0"}, "a list of layer numbers"),
        ({"model_type": "deepseek_v3", "mlp_only_layers": None}, 'has no "first_k_dense_replace"'),
    ],
)
def test_a_wrong_value_is_named(tmp_path, changes, message):
    with pytest.raises(FileError, match=message):
        layers_of(written(tmp_path, {**SMALL, **changes}))


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "not valid JSON"), (b'{"a": 1,}', "line 1"), (b"[]", "no JSON object"), (b'{"a": "\xe9"}', "as UTF-8")],
)
def test_a_file_that_is_no_config_is_named(tmp_path, data, message):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(FileError, match=f"config.json.*{message}"):
        Config.find(str(tmp_path))


def test_what_we_cannot_serve_is_left_out_by_name(tmp_path):
    share = Share.of(Config.find(written(tmp_path, {**SMALL, "model_type": "jetmoe"})))
    assert (share.convs, share.experts) == (None, None)
    assert [line.split(",")[0] for line in share.describe()] == ["left out: the conv", "left out: the experts"]


def test_presets_need_no_hub_and_other_names_fetch_only_configs(tmp_path, monkeypatch):
    asked = []

    def download(*arguments):
        asked.append(arguments)
        if arguments[0] == "owner/gone":
            raise OSError("404")
        if arguments[1] != "config.json":
            raise pytest.importorskip("huggingface_hub.errors").EntryNotFoundError("404")
        return written(tmp_path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert all(layers_of(name) == layers_of(preset.hub_name) for name, preset in PRESETS.items()) and not asked
    assert layers_of("Qwen3-Next") == (ConvSizes(36, 8192, 4), ExpertSizes(48, 2048, 512, 512, 10))
    files = ("config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json")
    assert layers_of("owner/model") == LAYERS and asked == [("owner/model", file) for file in files]
    with pytest.raises(FileError, match=r"owner/gone is no folder here.*404"):
        Config.find("owner/gone")


@pytest.mark.parametrize(
    ("tp", "ep", "dim", "experts", "intermediate"),
    [(2, 1, 32, 8, 8), (1, 2, 64, 4, 16), (2, 8, 32, 1, 16), (4, 2, 16, 4, 8)],
)
def test_a_rank_gets_its_share_of_the_weights_and_of_the_routes(tmp_path, tp, ep, dim, experts, intermediate):
    conv, _, moe = (part.case for part in Share.of(Config.find(written(tmp_path)), tp, ep).parts(4, 6, "int8")[:3])
    assert (conv.dim, moe.experts, moe.intermediate) == (dim, experts, intermediate)
    assert moe.tokens * moe.top_k * ep == 4 * 6 * 4 and moe.top_k <= moe.experts


def test_a_baseline_has_a_total_only_if_it_ran_every_operator(tmp_path):
    parts = Share.of(Config.find(written(tmp_path))).parts(1, 1, "int8")[:4]
    results = [
        Result("conv", "", 9, {"tilestep": 9}),  # The delta rule includes it.
        Result("slots", "", 10, {"tilestep": 20, "vLLM": 30}),
        Result("moe", "", 100, {"tilestep": 200, "vLLM": 400, "vLLM tuned": 300}),
        Result("delta", "", 1, {"tilestep": 2, "vLLM": 3, "fla": 4}),
    ]
    total = totals(parts, results)[-1]
    assert total.times == {"tilestep": 12 + 20 + 1400, "vLLM": 18 + 30 + 2800, "vLLM tuned": 18 + 30 + 2100}
    assert total.limit == 6 + 10 + 700


@pytest.fixture
def one_call_each(monkeypatch):
    """Run each timed call once. These tests are not about the times."""
    monkeypatch.setattr("tilestep.harness.measure.bench.time_calls", lambda calls, device: [calls[0](), 5.0][1])


def test_bench_totals_a_prefill_and_a_decode_step(tmp_path, one_call_each):
    options = ("--tp", 2, "--ep", 2, "--json", tmp_path / "out.json", "--device", "cpu")
    code, text = tilestep("bench", "--model", written(tmp_path), *options)
    assert code == 0 and "conv: 6 layers of 32 channels" in text and "vLLM was not timed" in text
    results = {result.case: result for result in Run.read(tmp_path / "out.json").results}
    assert not any(result.failures for result in results.values())
    for step in ("prefill 4 x 16", "decode 4 x 1"):
        assert results[f"{step}: total"].times == dict.fromkeys(("tilestep", "PyTorch"), 5 * (6 + 1 + 7))
        assert f"{step}: total" in text and {f"{step}: conv x 6", f"{step}: delta x 6"} <= set(results)


INT4_GROUP = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}}


@pytest.mark.parametrize(
    ("scheme", "key"),
    [
        (None, None),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "fp8_block 64 128"),
        ({"quant_method": "FP8"}, "fp8"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}, "int4 128 0"),
        ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}, "int4 64 1"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": INT4_GROUP}}, "int4 32 1"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "quantization": None}, "nvfp4"),
        ({"quant_method": "gptq", "bits": 4.0, "group_size": 64.0, "sym": "false"}, "int4 64 1"),
        ({"quant_method": "gptq", "group_size": 64, "sym": None}, "int4 64 0"),
        ({"quant_method": "awq", "group_size": 64, "zero_point": 0}, "int4 64 0"),
    ],
)
def test_a_config_gives_its_own_format(tmp_path, scheme, key):
    for inner in (SMALL, SMALL | {"quantization_config": None}):
        assert read_format(Config.find(written(tmp_path, {"text_config": inner, "quantization_config": scheme}))) == key


@pytest.mark.parametrize(
    ("file", "scheme", "key"),
    [
        ("hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}, "nvfp4"),
        ("quantize_config.json", {"bits": 4, "group_size": 64, "sym": True}, "int4 64 0"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}, "int4 32 1"),
    ],
)
def test_a_scheme_may_be_in_its_quantisers_own_file(tmp_path, file, scheme, key):
    (tmp_path / file).write_bytes(json.dumps(scheme).encode("utf-8-sig"))
    assert read_format(Config.find(written(tmp_path))) == read_format(Config.find(str(tmp_path))) == key
    assert read_format(Config.find(str((tmp_path / "config.json").rename(tmp_path / "another.json")))) is None
    assert (
        read_format(Config.find(written(tmp_path, SMALL | {"quantization_config": {"quant_method": "fp8"}}))) == "fp8"
    )


FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8_CODES = {"num_bits": 8, "type": "float"}
ATTENTION = {"targets": ["re:.*self_attn.*"], "weights": FP8_CODES, "input_activations": FP8_CODES}
NVFP4_GROUP = {"weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}}


def with_groups(*groups, **others):
    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups, **others}}


def mixed(name):
    layers = {name.format(layer): {"quant_algo": "NVFP4" if layer > 2 else "FP8"} for layer in range(1, 7)}
    return {
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    }


@pytest.mark.parametrize(
    ("changes", "formats"),
    [
        ({"expert_dtype": "fp4", "quantization_config": FP8_BLOCKS}, {"mxfp4": 7}),
        ({"expert_dtype": "fp8", "quantization_config": FP8_BLOCKS}, {"fp8_block 128 128": 7}),
        ({"quantization_config": FP8_BLOCKS | {"store_dtype": "mxfp4"}}, {"mxfp4": 7}),
        ({"expert_dtype": "fp4", "quantization_config": FP8_BLOCKS | {"moe_quant_algo": "NVFP4"}}, {"nvfp4": 7}),
        ({"quantization_config": {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}}, {"nvfp4": 7}),
        (
            {"quantization_config": FP8_BLOCKS | {"modules_to_not_convert": ["mlp.gate", "model.layers.1.mlp"]}},
            {"float": 1, "fp8_block 128 128": 6},
        ),
        (with_groups(ATTENTION, NVFP4_GROUP | {"targets": ["re:.*experts.*"]}), {"nvfp4": 7}),
        (with_groups(INT4_GROUP | {"targets": [r"re:.*mlp\.experts\.\d+\..*_proj$"]}, ATTENTION), {"int4 32 1": 7}),
        (with_groups(ATTENTION | {"targets": ["Linear"]}, INT4_GROUP | {"targets": ["re:.*mlp.*"]}), {"int4 32 1": 7}),
        (with_groups(ATTENTION, INT4_GROUP | {"targets": [r"re:.*\.experts$"]}), {"int4 32 1": 7}),
        (with_groups(ATTENTION, INT4_GROUP | {"targets": [r"re:.*block_sparse_moe.*w[123]$"]}), {"int4 32 1": 7}),
        (with_groups(ATTENTION), {"float": 7}),
        (with_groups(INT4_GROUP, ignore=["re:.*mlp.experts"]), {"float": 7}),
        (with_groups({"weights": {"num_bits": 8}, "input_activations": None}), {"int8_w8a16": 7}),
        (mixed("model.layers.{}.mlp.experts"), {"fp8": 2, "nvfp4": 4, "float": 1}),
        (mixed("model.language_model.layers.{}.mlp.experts.5.up_proj"), {"fp8": 2, "nvfp4": 4, "float": 1}),
        (mixed("backbone.layers.{}.mixer.experts"), {"fp8": 2, "nvfp4": 4, "float": 1}),
        (
            {"quantization_config": {"quant_method": "gptq", "sym": True, "dynamic": {".*down": {"group_size": 32}}}},
            {"int4 32 0": 7},
        ),
    ],
)
def test_each_layers_experts_have_their_own_format(tmp_path, changes, formats):
    assert read_formats(Config.find(written(tmp_path, {"text_config": SMALL} | changes))) == formats


def test_bench_times_each_format_for_its_own_layers(tmp_path, one_call_each):
    path = written(tmp_path, SMALL | mixed("model.layers.{}.mlp.experts"))
    code, text = tilestep("bench", "--model", path, "--device", "cpu", "--json", tmp_path / "out.json")
    assert code == 0 and all(f"top-4 {name}, 4 tokens" in text for name in ("fp8", "nvfp4", "bf16"))
    results = {result.case: result for result in Run.read(tmp_path / "out.json").results}
    assert results["decode 4 x 1: moe x 7"].times["tilestep"] == 5 * 7


@pytest.mark.parametrize("installed", [transformers, None], ids=["with transformers", "without"])
def test_an_unknown_model_type_is_read_by_its_architecture(tmp_path, monkeypatch, installed):
    monkeypatch.setitem(sys.modules, "transformers", installed)
    sizes = {"num_hidden_layers": 3, "hidden_size": 32, "moe_intermediate_size": 16, "n_routed_experts": 8}
    values = {"model_type": "deepseek_ref", "architectures": ["DeepseekV4ForCausalLM"], "num_experts_per_tok": 2}
    assert layers_of(written(tmp_path, sizes | values)) == (None, ExpertSizes(3, 32, 16, 8, 2))


def test_the_outer_scheme_of_a_multimodal_model_comes_first(tmp_path):
    inner = {"text_config": SMALL | with_groups(INT4_GROUP)}
    assert read_format(Config.find(written(tmp_path, inner))) == "int4 32 1"
    assert (
        read_format(Config.find(written(tmp_path, inner | {"quantization_config": {"quant_algo": "NVFP4"}}))) == "nvfp4"
    )


def test_a_malformed_scheme_is_named(tmp_path):
    scheme = {"quant_method": "compressed-tensors", "config_groups": [1]}
    with pytest.raises(FileError, match=r"config_groups \[1\]; expected an object"):
        read_format(Config.find(written(tmp_path, SMALL | {"quantization_config": scheme})))


def test_compressed_tensors_older_key_is_read(tmp_path):
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"a": INT4_GROUP}}
    assert read_format(Config.find(written(tmp_path, SMALL | {"compression_config": scheme}))) == "int4 32 1"


def test_a_flag_that_is_neither_true_nor_false_is_named(tmp_path):
    with pytest.raises(FileError, match="the sym 'no'"):
        read_format(
            Config.find(written(tmp_path, SMALL | {"quantization_config": {"quant_method": "gptq", "sym": "no"}}))
        )


def test_sizes_are_passed_on_as_integers_and_other_numbers_as_they_are(tmp_path):
    values = Config.find(written(tmp_path, SMALL | {"hidden_size": 32.0, "rope_theta": 1e4})).values
    assert json.dumps([values["hidden_size"], values["rope_theta"]]) == "[32, 10000.0]"


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"quantization_config": {"quant_method": "awq", "group_size": 16}}, (), "top-4 int4, 4 tokens"),
        ({"quantization_config": {"quant_method": "hqq"}}, ("--format", "FP8"), "top-4 fp8, 4 tokens"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, (), "top-4 mxfp4, 4 tokens"),
        ({}, ("--format", "BF16"), "top-4 bf16, 4 tokens"),
        ({"hidden_act": "RELU2"}, (), "top-4 int8, 4 tokens"),
    ],
)
def test_bench_times_that_format_unless_another_is_named(tmp_path, one_call_each, changes, options, expected):
    code, text = tilestep("bench", "--model", written(tmp_path, SMALL | changes), "--device", "cpu", *options)
    assert code == 0 and expected in text and "failed" not in text


def test_a_scheme_that_we_do_not_serve_is_named(tmp_path):
    code, text = tilestep(
        "bench", "--model", written(tmp_path, SMALL | {"quantization_config": {"quant_method": "hqq"}})
    )
    assert code == 2 and "quant_method 'hqq'" in " ".join(text.split())


def test_nemotrons_experts_are_not_gated(tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "n_routed_experts": 8, "num_experts_per_tok": 2}
    transformers.AutoConfig.for_model("nemotron_h", hybrid_override_pattern="ME*E", **sizes).save_pretrained(tmp_path)
    assert layers_of(str(tmp_path))[1] == ExpertSizes(2, 32, 16, 8, 2, "relu2", gated=False)


def test_a_wrong_result_gets_no_total(tmp_path, monkeypatch, one_call_each):
    right = moe_cases.fused_moe
    monkeypatch.setattr(moe_cases.MoeCase, "operator", staticmethod(lambda **arguments: right(**arguments) * 1.1))
    code, text = tilestep("bench", "--model", written(tmp_path), "--float", "--device", "cpu")
    assert code == 1 and "differs from the oracle" in text and ": total" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tp 2", "--tp needs --model"),
        ("--model granite --ranks 2", "--ranks does not go with --model"),
        ("conv --model granite", "leave out `conv`"),
        ("--model granite --ep 5", "--ep is 5, but the 32 experts do not divide"),
        ("--model qwen3-next --tp 3", "--tp is 3, but the 8192 conv channels"),
        ("--model qwen3-next --tp 4 --ep 6", "a multiple of the other"),
        ("--model granite --prompt-tokens 99999999 --device cpu", "expected up to"),
        ("--model granite --format int3", "--format is 'int3'"),
        ("--model granite --format fp8 --float", "--float does not go with"),
        ("--model granit", "or one of qwen3.5-35b, qwen3.5-27b"),
        ("--model some/config.json", "no such file or folder"),
        ("--model .", "cannot read config.json"),
    ],
)
def test_a_mistake_gets_a_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, text = tilestep("bench", *arguments.split())
    assert code == 2 and message in text


def test_a_layer_that_outsizes_the_host_is_refused_before_it_is_made(tmp_path):
    sizes = {"num_experts": 8192, "hidden_size": 100_000, "moe_intermediate_size": 100_000}
    code, text = tilestep("bench", "--model", written(tmp_path, {**SMALL, **sizes}), "--device", "cpu")
    assert code == 2 and "raise --ep or --tp" in text
